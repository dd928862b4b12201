"""The options of `verify`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.options import parsers, shared
from yolosurgery.options.declaration import option
from yolosurgery.options.shared import ImageSizeOption, ImageSources, PixelFormatOption, Progress, RepoOptions
from yolosurgery.results import Precision
from yolosurgery.safety.files import PathLike

_INPUTS = "Images"
_ABOUT_B = "Settings that B does not record"
_LIMITS = "Tolerances, whose defaults depend on the precision"


@dataclass
class VerifyOptions(RepoOptions):
    """The arguments of `verify`. A is the reference, and B the model that is checked against it."""

    a: object
    b: object
    _: KW_ONLY

    images: ImageSources | None = shared.images(
        "The images to compare on. Give a folder, a file, a quoted glob, a .txt list or a data yaml.",
        section=_INPUTS,
        shown_default="two sample photos",
    )
    data: PathLike | None = shared.data(
        "Compare on this data set's validation images, and measure the mAP of both models.", section=_INPUTS
    )
    imgsz: ImageSizeOption = shared.imgsz(section=_INPUTS)
    device: str | int = shared.device("cpu", section=_INPUTS)

    input: PixelFormatOption = shared.pixel_format(
        "The form of the images that B takes: any of bgr, 0-255, gray, nhwc and uint8.", section=_ABOUT_B
    )
    precision: Precision | None = option(
        None, "The precision that a folder of tensors was computed in.", section=_ABOUT_B
    )
    conf: float | None = shared.conf(None, help="The score threshold that B's NMS should have.", section=_ABOUT_B)
    iou: float | None = shared.iou(None, help="The IoU threshold that B's NMS should have.", section=_ABOUT_B)
    max_det: int | None = shared.max_det(
        None, help="The largest number of detections that B's NMS should give.", section=_ABOUT_B
    )

    box_tolerance: float | None = option(
        None,
        "The largest error that a box coordinate may have.",
        section=_LIMITS,
        metavar="PIXELS",
        parse=parsers.tolerance(),
    )
    score_tolerance: float | None = option(
        None,
        "The largest error that a score may have, and the largest relative error of any other output.",
        section=_LIMITS,
        metavar="NUMBER",
        parse=parsers.tolerance(1, "must be below 1, since scores run from 0 to 1. For 5 points, write 0.05."),
    )
    max_changed: float | None = option(
        None,
        "The fraction of the detections that may be lost, gained or relabelled.",
        section=_LIMITS,
        metavar="FRACTION",
        parse=parsers.tolerance(1, "is a fraction of the boxes, and must be below 1. For 5%, write 0.05."),
    )
    max_map_drop: float | None = shared.max_map_drop(
        help="The largest drop in mAP50 or mAP50-95 that passes. Write 0.02 for two points.", section=_LIMITS
    )
    accuracy_only: bool = option(
        False,
        "Compare only the mAP. Use this for models that are meant to differ.",
        section=_LIMITS,
        needs=shared.NEEDS_LABELS,
    )

    report: PathLike | None = shared.report()
    force: bool = shared.force()
    progress: Progress | None = None

    @property
    def nms(self) -> dict[str, Any]:
        """The settings of B's NMS that were given, as fields of NmsSettings."""
        return {name: self.given[name] for name in ("conf", "iou", "max_det") if name in self.given}

    def check(self) -> None:
        for name in ("images", "box_tolerance", "score_tolerance", "max_changed"):
            if self.accuracy_only and name in self.given:
                raise RequestError(
                    f"{flag('--accuracy-only', True)} compares nothing but mAP. Leave out "
                    f"{self.declared()[name].in_messages}."
                )
