"""The options of `export`, checked against each other before any file is read."""

from collections.abc import Sequence
from dataclasses import dataclass

from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.options import PixelFormat, Toolchain
from yolosurgery.targets.toolchains import PRESETS, Preset

OPSETS = range(11, 21)
_PER_CHANNEL_OPSET, _MOST_BATCH = 13, 1024


@dataclass(frozen=True)
class ExportRequest:
    toolchain: Toolchain | None
    dynamic: bool
    batch: int
    opset: int | None
    half: bool
    heads: frozenset[str]  # the flags that were given
    pixels: PixelFormat
    int8: bool
    float_layers: Sequence[int]
    has_images: bool
    has_calibration: bool
    has_decoder: bool

    @property
    def preset(self) -> Preset | None:
        return PRESETS[self.toolchain] if self.toolchain else None

    def __post_init__(self) -> None:
        if self.toolchain not in (None, *PRESETS):
            raise RequestError(f"{flag('--for')} takes one of {', '.join(PRESETS)}, not {self.toolchain!r}.")
        if self.opset not in (None, *OPSETS):
            raise RequestError(f"{flag('--opset')} takes {OPSETS[0]} to {OPSETS[-1]}.")
        if type(self.batch) is not int or not 1 <= self.batch <= _MOST_BATCH:
            raise RequestError(f"{flag('--batch')} takes a whole number from 1 to {_MOST_BATCH:,}.")
        given = {"--dynamic": self.dynamic, "--batch": self.batch > 1, "--half": self.half, "--int8": self.int8}
        for one, other in (("--dynamic", "--batch"), ("--half", "--int8")):
            if given[one] and given[other]:
                raise RequestError(f"{one} and {other} contradict each other. Choose one.")
        for name, reason in self.preset.refuses.items() if self.preset else ():
            if self.preset and (given.get(name) or name in self.pixels.words):
                option = name if name in given else f"{name} of --input"
                raise RequestError(
                    f"{self.preset.title} {reason}. Leave out {option}, or {flag('--for', self.toolchain)}."
                )
        if (self.int8 or self.has_calibration) and not self.has_images:
            raise RequestError(
                f"{'--int8' if self.int8 else '--calibration'} needs {flag('--images')}: a hundred or so like those "
                "that the model will see. They need no labels."
            )
        if self.int8 and (self.opset or _PER_CHANNEL_OPSET) < _PER_CHANNEL_OPSET:
            raise RequestError(
                f"{flag('--int8', True)} needs a scale for each filter, which takes "
                f"{flag('--opset', _PER_CHANNEL_OPSET)} or later."
            )
        if self.float_layers and not self.int8:
            raise RequestError(
                f"{flag('--float-layers')} belongs to {flag('--int8', True)}. Add that, or leave it out."
            )
