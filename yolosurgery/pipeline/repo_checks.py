"""`convert --repo`: whether the user's own code runs the new file rightly, and can still rebuild it from its yaml."""

from collections.abc import Callable, Sequence
from contextlib import closing
from copy import deepcopy
from typing import NamedTuple

from yolosurgery.backends.repo.loader import RepoLoader
from yolosurgery.backends.repo.runner import RepoRunner
from yolosurgery.backends.runner import Runner
from yolosurgery.backends.torch_runner import TorchRunner
from yolosurgery.checkpoint.checkpoint import read
from yolosurgery.errors import RunError, format_ranges
from yolosurgery.model.network import Network
from yolosurgery.model.probing import isolated_run
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block, catch_model_errors
from yolosurgery.nn.yolo_activations import is_activation
from yolosurgery.parity.conversion import ConversionComparison, probes_for
from yolosurgery.parity.evidence import LossyEvidence
from yolosurgery.parity.judge import judge_lossy_rewrites
from yolosurgery.pipeline.conversion_report import JudgedParity, judge_parity, parity_without_figures
from yolosurgery.pipeline.job import Job
from yolosurgery.results import ModelInfo
from yolosurgery.safety.files import PathLike


class ModelFile(NamedTuple):
    """A model, with the file that the repo can load it from."""

    network: Network
    display_path: PathLike
    path: PathLike | None  # None if no file holds this model for this repo, as after a lossy step or --target


def judge_in_repo(
    loader: RepoLoader, job: Job, old_path: PathLike, new: ModelFile, in_process: JudgedParity
) -> tuple[JudgedParity | None, list[str]]:
    """Run the new model in the repo's code, and return the comparison, if one is possible, and notes on it.

    `in_process` is the comparison that this process has made. If the models were live in it, that was the repo's code.
    """
    was_live = not job.original.predicting.is_from_file
    baseline_has_no_file = job.to_baseline is not None or job.is_from_state_dict
    if was_live and not baseline_has_no_file and not loader.repo.has_own_python:
        return in_process, []

    # --target takes a fork's model out of its repo, and a stock file into the repo.
    if job.release and was_live:
        new = new._replace(path=None)
    repo_reads_old_file = not baseline_has_no_file and (was_live or not job.release)
    old = ModelFile(job.baseline.predicting, old_path, old_path if repo_reads_old_file else None)

    with closing(_open_in_repo(loader, new)) as new_runner:
        if old.path is None and not old.network.can_run:
            return _judge_that_it_runs(new_runner, new.network)
        with closing(_open_in_repo(loader, old)) as old_runner:
            judged = judge_parity([ConversionComparison(old_runner, new_runner, job.from_baseline, in_repo=True)])
    if old.path is None and old.network.is_from_file:
        return judged, ["In your repo's code, the new file was compared with what stock YOLOv5 computes."]
    return judged, []


def _judge_that_it_runs(runner: Runner, network: Network) -> tuple[JudgedParity | None, list[str]]:
    try:
        runner.run(probes_for(network)[0])
    except RunError as error:
        return parity_without_figures(judge_lossy_rewrites(LossyEvidence(crash=str(error)))), []
    return None, [
        "In your repo's code the new file loads and runs. Its outputs were not compared, because the change is lossy."
    ]


def _open_in_repo(loader: RepoLoader, model: ModelFile) -> Runner:
    """Return a runner of the repo's code: under --python if that is given, and else in this process."""
    name = str(model.display_path)
    if model.path and loader.repo.has_own_python:
        return RepoRunner(loader.repo, model.path, ModelInfo(name, None, "checkpoint", "fp32", ""), model.network)
    if model.path and model.network.is_from_file:
        checkpoint = loader.load_with_repo_classes(read(model.path, is_fork=True), model.path, name)
        return TorchRunner.named(name, checkpoint.weights.predicting)
    return TorchRunner.named(name, model.network)


def _tensor_shapes(layer: Block) -> object:
    return {name: parameter.shape for name, parameter in layer.named_parameters() if "act" not in name.split(".")[:-1]}


def _activations(layer: Block) -> object:
    return {Activation.of(module) for module in layer.modules() if is_activation(module)}


def _rebuild_layers(network: Network) -> list[Block] | None:
    """Build a live model's yaml with its own class, as its train.py does. Return None if that fails."""
    try:
        with catch_model_errors("its parser fails"), isolated_run():
            return Network(type(network.root)(deepcopy(network.yaml))).layers  # type: ignore[call-arg]
    except (RunError, TypeError):  # its constructor may take other arguments
        return None


def notes_on_rebuilding(old: Network, new: Network, numbers: Sequence[int]) -> list[str]:
    """Return notes if the repo's parser builds the old live model from its yaml, but not the new one."""
    rebuilt_old = _rebuild_layers(old) if old.yaml and not old.is_fused else None

    def held_before(aspect: Callable[[Block], object]) -> bool:
        return rebuilt_old is not None and list(map(aspect, rebuilt_old)) == list(map(aspect, old.layers))

    if not held_before(_tensor_shapes):
        return []
    opening = "The model predicts correctly, but this repo's train.py rebuilds it from its yaml"
    rebuilt_new = _rebuild_layers(new)
    if rebuilt_new is None or len(rebuilt_new) != len(new.layers):
        return [f"{opening}, and its parser does not read the new rows. To fine-tune, train the loaded model itself."]
    notes = []
    for aspect, difference in ((_tensor_shapes, "other tensors"), (_activations, "other activations")):
        each_layer = zip(numbers, rebuilt_new, new.layers, strict=True)
        layers = [number for number, rebuilt, actual in each_layer if aspect(rebuilt) != aspect(actual)]
        if layers and held_before(aspect):
            notes.append(
                f"{opening}, which gives {difference} in layers {format_ranges(layers)}. Change its code before you "
                "fine-tune."
            )
    return notes
