"""Writing a model yaml, from another yaml or from a checkpoint. A yaml has no weights, so there is nothing to judge."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from yolosurgery.backends.repo.loader import RepoLoader
from yolosurgery.errors import InputError, ParityError
from yolosurgery.graph import freezing
from yolosurgery.graph.engine import Draft
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.activations import SILU
from yolosurgery.options import ConvertOptions
from yolosurgery.pipeline.conversion_report import JudgedParts, build_report
from yolosurgery.pipeline.convert import open_source, rewrite_checkpoint
from yolosurgery.pipeline.job import Job
from yolosurgery.pipeline.recovery_stage import RecoveryStage
from yolosurgery.pipeline.stages import apply_rewrites, start_job
from yolosurgery.results import Conversion, FileInfo
from yolosurgery.safety import files
from yolosurgery.transfer.architecture import Config
from yolosurgery.yamls import build, text
from yolosurgery.yamls.model_yaml import ModelYaml
from yolosurgery.yamls.parser import module_name


def convert_yaml(options: ConvertOptions) -> Conversion:
    """Build the old yaml's model, rewrite it, and write its yaml."""
    with files.reading(options.old) as path:
        network = build.read(path)
    draft = Draft.from_weights(Weights(network), has_weights=False)
    job = apply_rewrites(start_job(draft, options, build.dialects_for(network.root.yaml)))
    with files.atomic_write(options.new, options.force) as temporary:
        if problems := _write_and_read_back(network.root.yaml, job, temporary):
            raise ParityError(f"The yaml that was written does not build the rewritten model. {problems[0]}")
        return _report(job, options, temporary)


def extract_yaml(options: ConvertOptions, loader: RepoLoader | None) -> Conversion:
    """Rewrite the weights that a checkpoint predicts with, and write their yaml."""
    source = open_source(options, loader)
    source.checkpoint.drop_training_copy()
    source.checkpoint.strip()
    job = rewrite_checkpoint(source, options, RecoveryStage(), loader)
    with files.atomic_write(options.new, options.force) as temporary:
        problems = ["It has no yaml that describes it, as is usual for a classifier."]
        if job.draft.model_yaml is not None:
            problems = _write_and_read_back(_current_config(job.draft.weights.trained), job, temporary)
        if problems:
            raise InputError(
                f"No yaml was written for {options.old}. {' '.join(problems)} `yolosurgery inspect` lists its layers."
            )
        return _report(job, options, temporary)


def _report(job: Job, options: ConvertOptions, temporary: Path) -> Conversion:
    report = build_report(job, JudgedParts(), FileInfo.of(options.old))
    return replace(report, output=FileInfo.of(options.new, temporary))


def _write_and_read_back(config: Config, job: Job, path: Path) -> list[str]:
    """Write a yaml, and return sentences on any rows that, read back, do not build the job's layers."""
    network = job.draft.weights.trained
    path.write_text(text.render(config), encoding="ascii", newline="\n")
    setattr(network.root, network.yaml_key or "yaml", text.read(path))
    dialects = [job.draft.model_yaml.dialect] if job.draft.model_yaml else []
    return yaml_problems(*ModelYaml.read(network, dialects, job.draft.input_numbers), network)


def yaml_problems(model_yaml: ModelYaml | None, notes: list[str], network: Network) -> list[str]:
    """Return the notes of `ModelYaml.read`, unless they concern only activations that no yaml could express."""
    if model_yaml and model_yaml.mismatched_layers <= set(model_yaml.layers_losing_activations(network)):
        return []
    return notes


def _current_config(network: Network) -> Config:
    """Return a model's yaml, with the anchors, classes and activation that it has now."""
    config = {key: deepcopy(value) for key, value in (network.yaml or {}).items() if key != freezing.KEY}
    for section in text.SECTIONS:
        config[section] = [[row[0], row[1], module_name(row), row[3]] for row in config[section]]
    if anchors := network.head.yaml_anchors:
        config["anchors"] = anchors
        config["nc"] = network.head.classes
        head_row = (config["head"] or config["backbone"])[-1]
        head_row[3][:2] = ["nc", "anchors"]
    if network.default_activation != SILU:
        config["activation"] = network.default_activation.yaml_text
    return config
