"""The options and types that several commands share.

Each shared option is `option` with its arguments filled in. A command calls it with its own section of `--help`, and
may word the help for its own case.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from yolosurgery.options import parsers
from yolosurgery.options.declaration import Needs, Options, Parsed, option
from yolosurgery.options.pixel_format import PixelFormat
from yolosurgery.safety.files import PathLike

Target = Literal["v4.0", "v5.0", "v6.0", "v6.1", "v6.2", "v7.0", "ultralytics"]
SharedClasses = Literal["join", "first", "separate"]

Progress = Callable[[int, int], None]  # called with the number of items done, and their total
StageProgress = Callable[[int, int, str], None]  # the same within one stage, with a few words on that stage

ImageSources = PathLike | Sequence[PathLike]
ImageSizeOption = Parsed[int | tuple[int, int] | None, tuple[int, int] | None]
PixelFormatOption = Parsed[str | Iterable[str] | None, PixelFormat | None]
LayersOption = Parsed[Iterable[int] | int | str | None, Sequence[int] | None]

NEEDS_LABELS = Needs("data", "labels to measure mAP on")

imgsz = partial(
    option,
    None,
    help="The input size in pixels, or its height and width.",
    metavar="SIZE|H,W",
    shown_default="the size that the model was trained at",
    parse=parsers.parse_image_size,
    from_text=parsers.image_size_from_text,
)
images = partial(option, None, metavar="PATH", repeated="list")
data = partial(option, None, metavar="DATA.yaml", repeated="error")
max_map_drop = partial(
    option,
    None,
    help="Write nothing if mAP50 or mAP50-95 drops by more than this, compared with the original at its trained "
    "size. Write 0.02 for two points.",
    metavar="NUMBER",
    parse=parsers.parse_map_drop,
    needs=NEEDS_LABELS,
)
pixel_format = partial(option, None, metavar="WORDS", repeated="join", parse=lambda words, _: PixelFormat.parse(words))
_FRACTION = parsers.tolerance(1, "must be below 1. For 25%, write 0.25.")
conf = partial(option, help="The lowest score that a detection may have.", metavar="NUMBER", parse=_FRACTION)
iou = partial(option, help="The IoU above which NMS drops the weaker of two boxes.", metavar="NUMBER", parse=_FRACTION)
max_det = partial(option, help="The largest number of detections in one image.", parse=parsers.integer_in(1, 10_000))
layers = partial(option, None, repeated="join", parse=parsers.parse_layer_numbers)
# `backends.device.resolve_device` validates it, since that takes torch.
device = partial(option, help="The device to run on: cpu, cuda, cuda:N or mps.", metavar="DEVICE")
report = partial(
    option,
    None,
    "Also write an HTML page with the verdict and sample detections.",
    metavar="OUT.html",
    in_history=False,
)
force = partial(option, False, "Replace output files that exist.", in_history=False)

seed = partial(option, 0, "The random seed.", parse=parsers.integer_in(0, 2**32 - 1))

FORK_SECTION = "Forks of YOLOv5 with blocks of their own"


@dataclass(kw_only=True)
class RepoOptions(Options):
    """The options for running a fork's own code."""

    repo: PathLike | None = option(
        None, "The folder of the code that trained the model. This RUNS THAT CODE.", section=FORK_SECTION, metavar="DIR"
    )
    python: PathLike | None = option(
        None,
        "The Python interpreter for --repo, if that code has its own environment.",
        section=FORK_SECTION,
        metavar="EXE",
        in_history=False,
        belongs_to="repo",
    )
    timeout: Parsed[float | None, float] = option(
        300,
        "The time limit for each call into the code of --repo.",
        section=FORK_SECTION,
        metavar="SECONDS",
        parse=parsers.parse_timeout,
        in_history=False,
        belongs_to="repo",
    )
