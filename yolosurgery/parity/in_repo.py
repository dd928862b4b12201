"""`convert --repo`: both files, run by the user's own code."""

from contextlib import ExitStack, closing
from typing import NamedTuple

from yolosurgery.backends.repo import Repo, RepoRunner
from yolosurgery.backends.runner import Runner
from yolosurgery.errors import RunError
from yolosurgery.model.network import Network
from yolosurgery.parity.conversion import check_in_own_code, probes_for
from yolosurgery.parity.correspondence import Correspondence
from yolosurgery.parity.module_runner import ModuleRunner
from yolosurgery.results import ModelInfo, Parity
from yolosurgery.safety.files import PathLike


class Stored(NamedTuple):
    network: Network
    shown_as: PathLike
    path: PathLike | None  # None if no file holds this model for this repo: a lossy step or --target lies between


def check_in_repo(repo: Repo, old: Stored, new: Stored, relation: Correspondence) -> tuple[Parity | None, list[str]]:
    """Also gives notes on what was compared."""
    with ExitStack() as stack:

        def runner(side: Stored) -> Runner:
            if side.path is None:
                return ModuleRunner.named(str(side.shown_as), side.network)
            info = ModelInfo(str(side.shown_as), None, "checkpoint", "fp32", "")
            return stack.enter_context(closing(RepoRunner(repo, side.path, info, side.network)))

        after = runner(new)
        if old.path or not new.network.unknown_parts():
            note = "In your repo's code, the new file was compared with what stock YOLOv5 computes."
            return check_in_own_code(runner(old), after, relation), [] if old.path else [note]
        try:
            after.run(probes_for(new.network)[0])
        except RunError as failure:
            return Parity(False, str(failure), False, None, "", "fp32", [], [], 0), []
    return None, ["In your repo's code the new file loads and runs. After a lossy change there is no more to compare."]
