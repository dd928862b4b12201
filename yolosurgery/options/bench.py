"""The options of `bench`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.options import shared
from yolosurgery.options.declaration import option
from yolosurgery.options.shared import ImageSizeOption, Progress, RepoOptions

Runtime = Literal["torch", "onnxruntime", "openvino", "litert", "ncnn"]

_MIN_ROUNDS = 6  # the fewest that give a 95% interval for a median
_TIMING = "Timing"


def _parse_runtimes(runtimes: Sequence[str], name: str) -> list[str]:
    known = get_args(Runtime)
    for runtime in runtimes:
        if runtime not in known:
            raise RequestError(f"There is no runtime {runtime!r}. Choose from {', '.join(known)}.")
    return list(dict.fromkeys(runtimes))


def _parse_rounds(rounds: int, name: str) -> int:
    if rounds < _MIN_ROUNDS:
        raise RequestError(f"{flag('--rounds', rounds)} is too few to show the spread. Use {_MIN_ROUNDS} or more.")
    return rounds


@dataclass
class BenchOptions(RepoOptions):
    """The arguments of `bench`."""

    variadic = "models"

    models: Sequence[object] = ()
    _: KW_ONLY
    runtimes: Sequence[Runtime] = option(
        (),
        "The runtime to time checkpoints and ONNX files in. You can repeat this option.",
        section=_TIMING,
        shown_default="torch, or onnxruntime beside any graph",
        repeated="list",
        parse=_parse_runtimes,
        flag_name="--runtime",
    )
    imgsz: ImageSizeOption = shared.imgsz(section=_TIMING)
    device: str | int = shared.device("cpu", section=_TIMING)
    rounds: int = option(
        30, "The number of timing rounds. Each round runs every model once.", section=_TIMING, parse=_parse_rounds
    )
    progress: Progress | None = None

    def check(self) -> None:
        if not self.models:
            raise RequestError("bench needs a model. Name one or more.")
