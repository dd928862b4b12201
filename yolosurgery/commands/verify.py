"""Is this file still my model, and if not, where did it change?"""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import get_args

from yolosurgery.backends.graph_runner import Overrides
from yolosurgery.backends.image_size import announce_assumed_size, checked_size
from yolosurgery.backends.open_model import (
    checked_device,
    is_black_box,
    is_path,
    model_file,
    open_closed_box,
    open_runner,
)
from yolosurgery.backends.repo.runner import Repo
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import ImageSize, images_under
from yolosurgery.data.probes import sample_photos
from yolosurgery.data.sources import named_images
from yolosurgery.errors import InputError, RequestError
from yolosurgery.flags import flag
from yolosurgery.options import PixelFormat, Progress, Words
from yolosurgery.parity.accuracy_gate import accuracy_report
from yolosurgery.parity.tolerances import UserTolerances
from yolosurgery.parity.verification import VerificationRun
from yolosurgery.report.command_line import command_line
from yolosurgery.report.page import write_verification_page
from yolosurgery.results import Precision, Verification
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike


def _check_sides(a: object, b: object, overrides: Overrides) -> None:
    if is_black_box(a):
        raise InputError(
            f"A must be the original model, not {a if is_path(a) else type(a).__name__}. "
            "Name its file; a folder of tensors or a callable can be B."
        )
    if overrides.precision not in (None, *get_args(Precision)):
        raise RequestError(
            f"{flag('--precision')} takes one of {', '.join(get_args(Precision))}, not {overrides.precision!r}."
        )
    if overrides.precision and not is_black_box(b):
        raise RequestError(
            f"{flag('--precision')} is for a folder of tensors or a callable. B shows its own: leave it out."
        )
    if overrides.pixels and not is_black_box(b) and not (is_path(b) and files.is_graph(b)):
        raise RequestError(
            f"{flag('--input')} says how an exported B takes its images. A checkpoint needs none: leave it out."
        )


def _check_is_about_accuracy(data: object, images: object, tolerances: UserTolerances) -> None:
    if data is None:
        raise RequestError(f"{flag('--accuracy-only', True)} needs labels to measure mAP on. Add {flag('--data')}.")
    others = {"images": images, **asdict(replace(tolerances, max_map_drop=None))}
    if given := [name for name, value in others.items() if value is not None]:
        raise RequestError(
            f"{flag('--accuracy-only', True)} compares nothing but mAP. Leave out --{given[0].replace('_', '-')}."
        )


def _default_images(b: object) -> list[Path]:
    if not (is_path(b) and is_black_box(b)):
        return sample_photos()
    if beside := images_under(Path(b)):
        return beside
    raise RequestError(
        f"{b} is a folder. If it holds a device's tensors, add {flag('--images')} with the folder that "
        f"{flag('--calibration')} wrote; else name the model's file in it."
    )


def verify(
    a: object,
    b: object,
    *,
    images: PathLike | Sequence[PathLike] | None = None,
    data: PathLike | None = None,
    accuracy_only: bool = False,
    imgsz: ImageSize | None = None,
    input: Words | None = None,
    precision: Precision | None = None,
    device: str | int = "cpu",
    box_tolerance: float | None = None,
    score_tolerance: float | None = None,
    max_changed: float | None = None,
    max_map_drop: float | None = None,
    repo: PathLike | None = None,
    python: PathLike | None = None,
    timeout: float | None = None,
    report: PathLike | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Verification:
    """Compare two of: a checkpoint, a live model, an .onnx, .tflite, .xml or .param file. Read `.passed` on the result.

    `b` may also be a folder of saved tensors, or a callable from a numpy batch of one image to arrays.
    A comparison that cannot be made raises, and so does one with too little evidence (UndecidedError).
    With `accuracy_only`, for models that are meant to differ, `passed` says only that the mAP on `data` has held.
    `progress` is called with the images done and their number.
    """
    tolerances = UserTolerances(box_tolerance, score_tolerance, max_changed, max_map_drop)
    tolerances.check_against(data)
    if accuracy_only:
        _check_is_about_accuracy(data, images, tolerances)
    a, b = model_file(a), model_file(b)
    overrides = Overrides(None if input is None else PixelFormat.parse(input), checked_size(imgsz), precision)
    _check_sides(a, b, overrides)
    own_code, where = Repo.named(repo, python, timeout), checked_device(device)
    if report:
        files.check_page_name(report)
        files.check_destination(report, force, [side for side in (a, b) if is_path(side)])
    dataset = Dataset.read(data) if data is not None else None
    paths = named_images(images) if images is not None else [] if dataset else _default_images(b)
    with ExitStack() as stack:
        first = stack.enter_context(closing(open_runner(a, where, own_code, Overrides(size=overrides.size))))
        if is_black_box(b):
            second = open_closed_box(b, first.metadata, [*paths, *(dataset.images if dataset else ())], overrides)
        else:
            second = stack.enter_context(closing(open_runner(b, where, own_code, overrides)))
        if accuracy_only and dataset:
            result, samples = accuracy_report(first, second, dataset, overrides.size, tolerances, progress), None
        else:
            run = VerificationRun(first, second, imgsz, tolerances)
            assumed = announce_assumed_size(first.info.path, [first.metadata, second.metadata], imgsz)
            result, samples = run.report(paths, dataset, progress), run.samples
            result = replace(result, notes=[*result.notes, *assumed])
    if report:
        given: dict[str, object] = {
            "images": images,
            "data": data,
            "accuracy_only": accuracy_only,
            "imgsz": imgsz,
            "input": input,
        }
        given |= {"precision": precision, "device": device, **asdict(tolerances), "repo": repo, "python": python}
        command = command_line("verify", [a, b], {**given, "report": report})
        write_verification_page(report, result, samples, (first.network, second.network), command, force)
    return result
