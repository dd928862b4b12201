"""`convert --repo`: both files, run by the user's own code."""

from contextlib import ExitStack, closing

from yolosurgery.backends.repo import Repo, RepoRunner
from yolosurgery.backends.runner import Runner
from yolosurgery.errors import RunError
from yolosurgery.nn.blocks import Block
from yolosurgery.parity.conversion import check_in_own_code, probes_for
from yolosurgery.parity.module_runner import ModuleRunner
from yolosurgery.pipeline import Operation
from yolosurgery.results import Conversion, ModelInfo, Parity
from yolosurgery.safety.files import PathLike


def check_in_repo(
    repo: Repo,
    paths: tuple[PathLike, PathLike, PathLike],
    operation: Operation,
    written: dict[str, Block],
    result: Conversion,
) -> None:
    """Adds its findings to `result`. `paths` is OLD, NEW, and the temporary file that holds NEW's bytes."""
    old, new, temporary = paths
    baseline, rewritten = (list(networks.values())[-1] for networks in (operation.baselines, written))
    with ExitStack() as stack:

        def in_repo(path: PathLike, shown_as: PathLike, network: Block) -> Runner:
            info = ModelInfo(str(shown_as), None, "checkpoint", "fp32", "")
            return stack.enter_context(closing(RepoRunner(repo, path, info, network)))

        after = in_repo(temporary, new, rewritten)
        # OLD cannot say what NEW has to compute if a lossy option changed that, or if it is for another release.
        if all(change.exact for change in result.changes) and not operation.release:
            result.repo_parity = check_in_own_code(in_repo(old, old, baseline), after, operation.relation)
        elif not result.unknown_blocks:
            result.notes.append("In your repo's code, the new file was compared with what stock YOLOv5 computes.")
            result.repo_parity = check_in_own_code(ModuleRunner.named(str(old), baseline), after, operation.relation)
        else:
            try:
                after.run(probes_for(rewritten)[0])
            except RunError as failure:
                result.repo_parity = Parity(False, str(failure), False, None, "", "fp32", [], [], 0)
            else:
                result.notes.append(
                    "In your repo's code the new file loads and runs. After a lossy change there is no more to compare."
                )
    result.passed = result.repo_parity is None or result.repo_parity.passed
