"""The options of `predict`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from yolosurgery.errors import RequestError
from yolosurgery.options import shared
from yolosurgery.options.declaration import option
from yolosurgery.options.shared import ImageSizeOption, PixelFormatOption, Progress, RepoOptions
from yolosurgery.results import NmsSettings
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike

_UNRECORDED = "Settings that a graph does not record"


@dataclass
class PredictOptions(RepoOptions):
    """The arguments of `predict`. Each source is an image, a folder, a glob, a .txt list or a list of those."""

    variadic = "sources"

    model: object
    sources: Sequence[Any] = ()
    _: KW_ONLY

    out: PathLike | None = option(
        None,
        "Write each image with its detections drawn into this folder, and YOLO label files into its labels/.",
        metavar="DIR",
    )
    conf: float = shared.conf(NmsSettings.conf)
    iou: float = shared.iou(NmsSettings.iou)
    imgsz: ImageSizeOption = shared.imgsz()
    device: str | int = shared.device("cpu")

    weights: Any = option(
        None,
        "Take the anchors and class names from this checkpoint, which the graph was exported from.",
        section=_UNRECORDED,
        metavar="FILE.pt",
    )
    input: PixelFormatOption = shared.pixel_format(
        "The form of the images that the graph takes: any of bgr, 0-255, gray, nhwc and uint8.", section=_UNRECORDED
    )

    force: bool = shared.force()
    progress: Progress | None = None

    @property
    def source_paths(self) -> list[PathLike]:
        """The sources, with any lists among them unpacked."""
        return [path for source in self.sources for path in (source if isinstance(source, list | tuple) else [source])]

    def check(self) -> None:
        if not self.source_paths or not all(map(files.is_path, self.source_paths)):
            raise RequestError("predict takes a model, and then paths: of images, folders, globs or .txt lists.")
