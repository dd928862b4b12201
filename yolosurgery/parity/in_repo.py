"""`convert --repo`: both files, run by the user's own code."""

from contextlib import ExitStack, closing
from typing import NamedTuple

from yolosurgery.backends.repo.loader import RepoLoader
from yolosurgery.backends.repo.runner import RepoRunner
from yolosurgery.backends.runner import Runner
from yolosurgery.backends.torch_runner import TorchRunner
from yolosurgery.checkpoint.checkpoint import read
from yolosurgery.errors import RunError
from yolosurgery.model.network import Network
from yolosurgery.parity.conversion import check_in_own_code, probes_for
from yolosurgery.parity.layer_mapping import LayerMapping
from yolosurgery.results import ModelInfo, Parity
from yolosurgery.safety.files import PathLike


class Stored(NamedTuple):
    network: Network
    shown_as: PathLike
    path: PathLike | None  # None if no file holds this model for this repo: a lossy step or --target lies between


def _runner(own: RepoLoader, side: Stored) -> Runner:
    name = str(side.shown_as)
    if side.path and own.repo.has_own_python:
        return RepoRunner(own.repo, side.path, ModelInfo(name, None, "checkpoint", "fp32", ""), side.network)
    if side.path and side.network.is_from_file:
        return TorchRunner.named(
            name, own.load_with_repo_classes(read(side.path, is_fork=True), side.path, name).weights.predicting
        )
    return TorchRunner.named(name, side.network)


def check_in_repo(own: RepoLoader, old: Stored, new: Stored, relation: LayerMapping) -> tuple[Parity | None, list[str]]:
    """Also gives notes on what was compared."""
    with ExitStack() as stack:
        after = stack.enter_context(closing(_runner(own, new)))
        if old.path or old.network.can_run:
            note = "In your repo's code, the new file was compared with what stock YOLOv5 computes."
            parity = check_in_own_code(stack.enter_context(closing(_runner(own, old))), after, relation)
            return parity, [note] if old.network.is_from_file and not old.path else []
        try:
            after.run(probes_for(new.network)[0])
        except RunError as failure:
            return Parity(False, str(failure), False, None, "", "fp32", [], [], 0), []
    return None, ["In your repo's code the new file loads and runs. After a lossy change there is no more to compare."]
