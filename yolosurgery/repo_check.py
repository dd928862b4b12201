"""`convert --repo`: both files, run by the user's own code."""

from contextlib import closing

from yolosurgery.backends.repo import Repo, RepoFailure, RepoSubject
from yolosurgery.files import PathLike
from yolosurgery.nn.blocks import Block
from yolosurgery.operation import Operation
from yolosurgery.parity import in_repo
from yolosurgery.parity.conversion import LAYER_TOLERANCE, probes_for
from yolosurgery.parity.running import Runner, Trace
from yolosurgery.results import Conversion, ModelInfo, Parity


def _subject(repo: Repo, path: PathLike, shown_as: PathLike, network: Block) -> closing[RepoSubject]:
    return closing(RepoSubject(repo, path, ModelInfo(str(shown_as), None, "checkpoint", "fp32", ""), network))


def _expected(
    repo: Repo, old: PathLike, baseline: Block, operation: Operation, result: Conversion
) -> list[Trace] | None:
    """What NEW has to compute. OLD cannot say if a lossy option changed that, or if it is for another release."""
    if all(change.exact for change in result.changes) and not operation.release:
        with _subject(repo, old, old, baseline) as subject:
            return [subject.trace(batch) for batch in probes_for(baseline)]
    if result.unknown_blocks:
        result.notes.append(
            "In your repo's code the new file loads and runs. After a lossy change there is no more to compare."
        )
        return None
    result.notes.append("In your repo's code, the new file was compared with what stock YOLOv5 computes.")
    runner = Runner(baseline)
    return [runner.trace(batch) for batch in probes_for(baseline)]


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
    with _subject(repo, temporary, new, rewritten) as subject:
        expected = _expected(repo, old, baseline, operation, result)
        try:
            if expected is None:
                subject(probes_for(rewritten)[0])
                return
            result.repo_parity = in_repo.check(baseline, expected, subject.trace, operation.relation)
        except RepoFailure as failure:
            result.repo_parity = Parity(False, str(failure), False, None, "", "fp32", [], [], LAYER_TOLERANCE)
    result.passed = result.repo_parity.passed
