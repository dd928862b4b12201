"""Writing a model yaml, from another or from a checkpoint."""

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
from yolosurgery.options import RewriteOptions
from yolosurgery.pipeline.convert import rewritten_file
from yolosurgery.pipeline.job import Job
from yolosurgery.pipeline.judging import judged
from yolosurgery.pipeline.stages import rewritten
from yolosurgery.recovery.onlooker import Onlooker
from yolosurgery.results import Conversion, FileInfo
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike
from yolosurgery.transfer.architecture import Config
from yolosurgery.yamls import build, text
from yolosurgery.yamls.model_yaml import ModelYaml
from yolosurgery.yamls.parser import module_name


def _write(config: Config, job: Job, path: Path) -> list[str]:
    """Gives a sentence if its rows, read back, do not build the job's layers."""
    network, model_yaml = job.draft.weights.trained, job.draft.model_yaml
    path.write_text(text.render(config), encoding="ascii")
    setattr(network.root, network.yaml_key or "yaml", text.read(path))
    reread, untrue = ModelYaml.read(network, [model_yaml.dialect] if model_yaml else [], job.draft.numbers)
    return [] if reread and reread.untrue <= set(reread.with_lost_activations(network)) else untrue


def converted_yaml(old: PathLike, new: PathLike, options: RewriteOptions, force: bool) -> Conversion:
    with files.reading(old) as path:
        network = build.read(path)
    draft = Draft.of(Weights(network), has_weights=False)
    job = rewritten(draft, options, build.dialects_for(network.root.yaml), Onlooker())
    with files.staged(new, force) as temporary:
        if untrue := _write(network.root.yaml, job, temporary):
            raise ParityError(f"The yaml that was written does not build the rewritten model. {untrue[0]}")
        return replace(judged(job, None, FileInfo.of(old)), output=FileInfo.of(new, temporary))


def _as_trained(network: Network) -> Config:
    """Its yaml, with what training or a release's code has decided since."""
    config = {key: deepcopy(value) for key, value in (network.yaml or {}).items() if key != freezing.KEY}
    for section in text.SECTIONS:
        config[section] = [[row[0], row[1], module_name(row), row[3]] for row in config[section]]
    if anchors := network.head.listed_anchors:
        config["anchors"], config["nc"] = anchors, network.head.classes
        config["head" if config["head"] else "backbone"][-1][3][:2] = ["nc", "anchors"]
    if network.usual_activation != SILU:
        config["activation"] = network.usual_activation.spelling
    return config


def extracted_yaml(
    old: PathLike, new: PathLike, options: RewriteOptions, force: bool, own: RepoLoader | None, progress: None
) -> Conversion:
    _, job = rewritten_file(old, replace(options, strip=True), own, Onlooker())
    network, untrue = job.draft.weights.trained, "It has no yaml that describes it, as is usual for a classifier."
    with files.staged(new, force) as temporary:
        if job.draft.model_yaml is None or (untrue := "".join(_write(_as_trained(network), job, temporary))):
            raise InputError(f"No yaml was written for {old}. {untrue} `yolosurgery inspect` lists its layers.")
        notes = [note for note in job.notes if not note.startswith("--strip")]
        return replace(judged(replace(job, notes=notes), None, FileInfo.of(old)), output=FileInfo.of(new, temporary))
