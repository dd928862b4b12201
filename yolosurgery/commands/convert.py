"""Converting a file."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from typing_extensions import Unpack

from yolosurgery.backends.open_model import is_path
from yolosurgery.backends.repo.loader import RepoLoader
from yolosurgery.backends.repo.process import with_repo
from yolosurgery.backends.repo.runner import Repo
from yolosurgery.checkpoint.checkpoint import check_ending
from yolosurgery.errors import InputError, OutputError, ParityError, RequestError
from yolosurgery.flags import flag
from yolosurgery.options import FileOptions, RewriteOptions, StageProgress, showing
from yolosurgery.pipeline.convert import Converted, converting
from yolosurgery.pipeline.model_yamls import converted_yaml, extracted_yaml
from yolosurgery.recovery.onlooker import Onlooker
from yolosurgery.report.command_line import command_line
from yolosurgery.results import Conversion
from yolosurgery.rewrites.table import chosen
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike
from yolosurgery.safety.memory import plain_out_of_memory


def _rehearse(old: PathLike, new: PathLike, request: RewriteOptions, own: RepoLoader) -> None:
    """Whether the user's code can run the result is worth knowing before the training."""
    untaught = replace(request, recover=None, allow_lossy=True, strip=True)
    try:
        with (
            TemporaryDirectory(prefix="yolosurgery-") as folder,
            converting(old, Path(folder, Path(new).name), untaught, False, own, Onlooker()),
        ):
            pass
    except ParityError as error:
        raise InputError(f"Before the training, {flag('--repo')} was tried on an unrecovered copy. {error}") from error


def _write_page(page: tuple[PathLike, str], converted: Converted, force: bool) -> None:
    """`page` is its path, and the command that it shows."""
    from yolosurgery.report.page import write_conversion_page  # a plain conversion does without its imports

    write_conversion_page(page[0], converted, page[1], force)


def _converted(
    old: PathLike,
    new: PathLike,
    request: RewriteOptions,
    force: bool,
    page: tuple[PathLike, str] | None,
    own: RepoLoader | None,
    progress: StageProgress | None,
) -> Conversion:
    if own and request.recover:
        _rehearse(old, new, request, own)
    with (
        Onlooker(progress, new) as onlooker,
        plain_out_of_memory(),
        converting(old, new, request, force, own, onlooker) as converted,
    ):
        if page and not converted.report.passed:
            _write_page(page, converted, force)
    if page:
        try:
            _write_page(page, converted, force)
        except OutputError as error:
            raise OutputError(f"{new} passed and was written, but its page was not. {error}") from error
    return converted.report


@showing(FileOptions)
def convert(
    old: PathLike,
    new: PathLike,
    *,
    force: bool = False,
    report: PathLike | None = None,
    repo: PathLike | None = None,
    python: PathLike | None = None,
    timeout: float | None = None,
    progress: StageProgress | None = None,
    **options: Unpack[FileOptions],
) -> Conversion:
    """Rewrite the checkpoint or model yaml `old` as `new`. The options are the command line's.

    Raises ParityError, and writes no `new`, if the result does not compute the same, or drops more than `max_map_drop`.
    A recovery calls `progress` with what is done of its present stage, of how much, and a few words on it.
    """
    for path in (old, new):
        if not is_path(path):
            raise RequestError(f"convert takes two paths, not a {type(path).__name__}. For a live model, use rewrite.")
    request = RewriteOptions.parse(options, "conv" if files.is_yaml(old) or not files.is_yaml(new) else None)
    chosen(request)  # refuses a lossy option that is not allowed, before any file is read
    if files.is_yaml(old) and not files.is_yaml(new):
        raise RequestError(
            f"A yaml has no weights, and converts to a yaml. To put weights in it, name it with {flag('--cfg')}."
        )
    if not files.is_yaml(new):
        check_ending(new)
    if report:
        files.check_page_name(report)
    with files.reading(old):
        inputs = [old, *([request.cfg] if is_path(request.cfg) else [])]
        files.check_destinations([new, *([report] if report else [])], force, inputs)
    own_code = Repo.named(repo, python, timeout)
    if own_code and (request.rewrites or request.lossy_rewrites):
        raise RequestError(
            f"Your own rewrites cannot follow into the process of {flag('--repo')}. Load the model, and use rewrite."
        )
    if files.is_yaml(new):
        needs_weights: dict[str, object] = {"--recover": request.recover, "--report": report, "--strip": request.strip}
        needs_weights |= {"--target ultralytics": request.target == "ultralytics"}
        needs_weights |= {"--repo": own_code, "--cfg": request.cfg} if files.is_yaml(old) else {}
        if option := next((option for option, is_given in needs_weights.items() if is_given), None):
            raise RequestError(f"{option} applies to a trained checkpoint, and a yaml has no weights. Leave it out.")
        if files.is_yaml(old):
            return converted_yaml(old, new, request, force)
        return with_repo(own_code, partial(extracted_yaml, old, new, request, force))
    given = {**options, "repo": repo, "python": python, "timeout": timeout, "report": report, "force": force}
    page = (report, command_line("convert", [old, new], given)) if report else None
    return with_repo(own_code, partial(_converted, old, new, request, force, page), progress)
