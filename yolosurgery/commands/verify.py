"""Is this file still my model, and if not, where did it change?"""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing

from yolosurgery.backends.repo import Repo
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import ImageSize, find_images
from yolosurgery.data.probes import sample_photos
from yolosurgery.errors import RequestError
from yolosurgery.options import Progress
from yolosurgery.parity.opening import checked_device, open_runner
from yolosurgery.parity.standards import UserTolerances
from yolosurgery.parity.verification import VerificationRun
from yolosurgery.report.page import write_verification_page
from yolosurgery.results import Verification
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike


def verify(
    a: object,
    b: object,
    *,
    images: PathLike | Sequence[PathLike] | None = None,
    data: PathLike | None = None,
    imgsz: ImageSize | None = None,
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
    """Compare two of: a checkpoint, an ONNX file, a live model. Read `.passed` on the result.

    A comparison that cannot be made raises, and so does one with too little evidence (UndecidedError).
    `progress` is called with the images done and their number.
    """
    tolerances = UserTolerances(box_tolerance, score_tolerance, max_changed, max_map_drop)
    if max_map_drop is not None and data is None:
        raise RequestError("--max-map-drop needs labels to measure mAP on. Add --data.")
    own_code, where = Repo.named(repo, python, timeout), checked_device(device)
    if report:
        files.check_page_destination(report, force, [side for side in (a, b) if isinstance(side, str | os.PathLike)])
    dataset = Dataset.read(data) if data is not None else None
    places = [images] if isinstance(images, str | os.PathLike) else images
    paths = [path for place in places or () for path in find_images(place)]
    if not paths and not dataset:
        if places is not None:
            raise RequestError("`images` is empty. Name some, or leave it out to use the sample photos.")
        paths = sample_photos()
    with ExitStack() as stack:
        first, second = (stack.enter_context(closing(open_runner(side, where, own_code))) for side in (a, b))
        run = VerificationRun(first, second, imgsz, tolerances)
        result = run.report(paths, dataset, progress)
    if report:
        write_verification_page(report, result, run, force)
    return result
