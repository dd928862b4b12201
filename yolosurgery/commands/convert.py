"""Converting a file."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from typing_extensions import Unpack

from yolosurgery import pipeline
from yolosurgery.backends.own_code import OwnCode
from yolosurgery.backends.repo import Repo
from yolosurgery.backends.repo_process import with_repo
from yolosurgery.checkpoint.checkpoint import check_ending
from yolosurgery.errors import InputError, ParityError, RequestError
from yolosurgery.options import FileOptions, Request, Stages, showing
from yolosurgery.recovery.onlooker import Onlooker
from yolosurgery.results import Conversion
from yolosurgery.rewrites.table import chosen
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike


def _rehearse(old: PathLike, new: PathLike, request: Request, own: OwnCode) -> None:
    """Whether the user's code can run the result is worth knowing before the training."""
    untaught = replace(request, recover=None, allow_lossy=True, strip=True)
    try:
        with (
            TemporaryDirectory(prefix="yolosurgery-") as folder,
            pipeline.converting(old, Path(folder, Path(new).name), untaught, False, own, Onlooker()),
        ):
            pass
    except ParityError as error:
        raise InputError(f"Before the training, --repo was tried on an unrecovered copy. {error}") from error


def _converted(
    old: PathLike,
    new: PathLike,
    request: Request,
    force: bool,
    report: PathLike | None,
    own: OwnCode | None,
    progress: Stages | None,
) -> Conversion:
    if own and request.recover:
        _rehearse(old, new, request, own)
    with Onlooker(progress) as onlooker, pipeline.converting(old, new, request, force, own, onlooker) as converted:
        if report:
            from yolosurgery.report.page import write_conversion_page  # a plain conversion does without its imports

            write_conversion_page(report, converted, force)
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
    progress: Stages | None = None,
    **options: Unpack[FileOptions],
) -> Conversion:
    """Rewrite the checkpoint or model yaml `old` as `new`. The options are the command line's.

    Raises ParityError, and writes no `new`, if the result does not compute the same, or drops more than `max_map_drop`.
    A recovery calls `progress` with what is done of its present stage, of how much, and a few words on it.
    """
    request = Request.parse(options)
    chosen(request)  # refuses a lossy option that is not allowed, before any file is read
    if files.is_yaml(old) != files.is_yaml(new):
        raise RequestError("A checkpoint converts to a checkpoint, and a yaml to a yaml. Give NEW the ending of OLD.")
    if not files.is_yaml(new):
        check_ending(new)
    with files.reading(old):
        files.check_destination(new, force, [old])
    if report:
        files.check_page_destination(report, force, [old, new])
    own_code = Repo.named(repo, python, timeout)
    if files.is_yaml(old):
        if report or own_code or request.recover:
            raise RequestError(
                "--recover, --report and --repo need weights to run, and a yaml has none. Leave them out."
            )
        if request.strip or request.target == "ultralytics":
            option = "--strip" if request.strip else "--target ultralytics"
            raise RequestError(f"{option} applies to a trained checkpoint, not to a yaml. Leave it out.")
        return pipeline.converted_yaml(old, new, request, force)
    return with_repo(own_code, partial(_converted, old, new, request, force, report), progress)
