"""What a candidate is: a variant of the model, at some input size."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from yolosurgery.data.images import Size
from yolosurgery.errors import format_ranges, format_size
from yolosurgery.options import ChannelPrices, PrunedParts
from yolosurgery.parity.metrics.estimated_map import ESTIMATE_ERROR
from yolosurgery.results import Accuracy

_TIMING_DRIFT = 1.03


@dataclass(frozen=True)
class Changes:
    """The options of `convert` that make a variant's checkpoint. With none, it is the user's own."""

    stem: str | None = None
    spp: str | None = None
    strides: tuple[int, ...] | None = None
    act: str | None = None
    layers: tuple[int, ...] | None = None
    prune: float | None = None
    prune_only: PrunedParts | None = None
    prices: ChannelPrices | None = None
    # Of the recovery. Without `steps`, a lossy change is left unrecovered, which is enough to time it.
    imgsz: Size | None = None
    steps: int | None = None

    @property
    def given(self) -> dict[str, Any]:
        """The options that are set, by name."""
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not None}

    @property
    def is_lossy(self) -> bool:
        """Whether the checkpoint needs a recovery."""
        return bool(self.act or self.prune)


@dataclass(frozen=True)
class Variant:
    """All that decides a candidate but its input size."""

    changes: Changes = Changes()
    int8: bool = False
    float_layers: tuple[int, ...] = ()  # by their numbers in the user's checkpoint

    def with_changes(self, **changes: Any) -> "Variant":
        """Return a copy with more options for `convert`."""
        return replace(self, changes=replace(self.changes, **changes))

    def describe(self, size: Size) -> str:
        """Return a candidate's name in reports, such as "256 px, INT8"."""
        changes = self.changes
        words = [format_size(size)]
        if self.int8:
            words.append(f"INT8 except layer {format_ranges(self.float_layers)}" if self.float_layers else "INT8")
        if changes.stem:
            words.append(f"{changes.stem} stem")
        if changes.spp:
            words.append(changes.spp.upper())
        if changes.strides:
            words.append(f"strides {'/'.join(map(str, changes.strides))}")
        if changes.act:
            words.append(f"ReLU in layers {format_ranges(changes.layers)}" if changes.layers else "ReLU")
        if changes.prune:
            words.append(f"pruned by {changes.prune:.0%}")
        if changes.steps:
            words.append(f"{changes.steps} steps")
        return ", ".join(words)


@dataclass(frozen=True)
class Speed:
    """A graph's speed against the baseline's."""

    cost: float  # milliseconds under the load that the baseline was first timed in, or what `cost=` returned
    speedup: float
    interval: tuple[float, float]  # of the speed-up, at 95%

    @property
    def drift(self) -> float:
        """The factor by which a later timing may fall below the interval, under another load. A cost is exact."""
        low, high = self.interval
        return _TIMING_DRIFT if low < high else 1


@dataclass
class Trial:
    """A candidate that has been built, timed and scored."""

    variant: Variant
    size: Size
    speed: Speed
    accuracy: Accuracy = field(repr=False)  # on the images for selection
    file_bytes: int
    rejection: str | None = None  # why it cannot be written, although its figures here may meet the goal
    gain_from_confidence: float = 0  # already subtracted from its estimated drop; 0 with labels

    @property
    def description(self) -> str:
        """Its name in reports."""
        return self.variant.describe(self.size)

    @property
    def drop(self) -> float:
        """The accuracy that it loses against the baseline."""
        return -self.accuracy.overall.map50_95.difference

    @property
    def has_clear_gain(self) -> bool:
        """Whether it is more accurate than the baseline, by more than an estimate's error."""
        return self.drop < -ESTIMATE_ERROR

    @property
    def conservative_drop(self) -> float:
        """The drop that ranks it under a goal for speed. The gain from confidence counts only in a clear gain.

        That is the least certain part of an estimate, and it holds only for objects as large as the photos'.
        """
        return self.drop if self.has_clear_gain else self.drop + self.gain_from_confidence
