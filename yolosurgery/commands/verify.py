"""The `verify` command."""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from yolosurgery.backends.device import resolve_device
from yolosurgery.backends.graph_runner import Overrides
from yolosurgery.backends.image_size import announce_assumed_size
from yolosurgery.backends.open_model import is_black_box, is_graph, open_black_box, open_runner, resolve_export_folder
from yolosurgery.backends.repo.settings import Repo
from yolosurgery.commands.entry_points import takes
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import find_images_in_folder
from yolosurgery.data.probes import sample_photos
from yolosurgery.data.sources import collect_images
from yolosurgery.errors import InputError, RequestError
from yolosurgery.flags import flag
from yolosurgery.options import VerifyOptions
from yolosurgery.parity.tolerances import UserTolerances
from yolosurgery.parity.verification import ImageComparison
from yolosurgery.pipeline.verify import build_report, judge_comparison, verify_accuracy
from yolosurgery.report.page import write_page
from yolosurgery.results import Verification
from yolosurgery.safety import files
from yolosurgery.safety.files import is_path


@takes(VerifyOptions)
def verify(options: VerifyOptions) -> Verification:
    """Compare two of: a checkpoint, a live model, an .onnx, .tflite, .xml or .param file. Read `.passed` on the result.

    `b` may also be a folder of saved tensors, or a callable from a numpy batch of one image to arrays.
    A comparison that cannot be made raises, and so does one with too little evidence (UndecidedError).
    With `accuracy_only`, for models that are meant to differ, `passed` says only that the mAP on `data` has held.
    `progress` is called with the images done and their number.
    """
    options = replace(options, a=resolve_export_folder(options.a), b=resolve_export_folder(options.b))
    _check_models(options)
    repo = Repo.from_options(options)
    device = resolve_device(options.device)
    if options.report:
        files.check_report_suffix(options.report)
        files.check_destination(options.report, options.force, list(filter(is_path, (options.a, options.b))))
    dataset = None if options.data is None else Dataset.read(options.data)
    images = _find_images(options)
    tolerances = UserTolerances(
        options.box_tolerance, options.score_tolerance, options.max_changed, options.max_map_drop
    )

    with ExitStack() as runners:
        a = runners.enter_context(closing(open_runner(options.a, device, repo, Overrides(size=options.imgsz))))
        overrides = Overrides(options.input, options.imgsz, options.precision)
        if is_black_box(options.b):
            b = open_black_box(options.b, a.metadata, [*images, *(dataset.images if dataset else ())], overrides)
        else:
            b = runners.enter_context(closing(open_runner(options.b, device, repo, overrides)))

        if options.accuracy_only:
            assert dataset
            report = verify_accuracy(a, b, dataset, options.imgsz, tolerances, options.nms, options.progress)
            detections = None
        else:
            comparison = ImageComparison(
                a, b, images, dataset, options.imgsz, tolerances, progress=options.progress, nms=options.nms
            )
            size_notes = announce_assumed_size(a.info.path, [a.metadata, b.metadata], options.imgsz)
            judgement = judge_comparison(comparison)
            report = build_report(comparison, judgement)
            report = replace(report, notes=report.notes + size_notes)
            detections = judgement.evidence.detections

    if options.report:
        write_page(report, [options.a, options.b], options, detections, (a.network, b.network))
    return report


def _check_models(options: VerifyOptions) -> None:
    """Refuse a black box as A, and options that describe another kind of B."""
    if is_black_box(options.a):
        name = options.a if is_path(options.a) else type(options.a).__name__
        raise InputError(
            f"A must be the original model, not {name}. Name its file; a folder of tensors or a callable can be B."
        )
    if is_black_box(options.b):
        return
    if options.precision:
        raise RequestError(
            f"{flag('--precision')} is for a folder of tensors or a callable. B shows its own: leave it out."
        )
    if options.input and not is_graph(options.b):
        raise RequestError(
            f"{flag('--input')} says how an exported B takes its images. A checkpoint needs none: leave it out."
        )


def _find_images(options: VerifyOptions) -> list[Path]:
    """Return the images of --images, or by default those in a folder of tensors, or else the sample photos."""
    if options.images is not None:
        return collect_images(options.images)
    if options.data is not None:
        return []
    if not (is_path(options.b) and is_black_box(options.b)):
        return sample_photos()
    if images := find_images_in_folder(Path(options.b)):
        return images
    raise RequestError(
        f"{options.b} is a folder. If it holds a device's tensors, add {flag('--images')} with the folder that "
        f"{flag('--calibration')} wrote; else name the model's file in it."
    )
