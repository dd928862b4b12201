"""The shape of an exported graph: what it takes, and where it ends."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from yolosurgery.data.images import Size
from yolosurgery.model.head import Head, Part
from yolosurgery.options import DEFAULT_OPSET, PixelFormat


class Map(NamedTuple):
    """One output of each level."""

    parts: tuple[Part, ...]
    has_sigmoid: bool


@dataclass(frozen=True)
class ExportConfig:
    size: Size
    opset: int = DEFAULT_OPSET
    batch: int = 1
    dynamic: bool = False
    half: bool = False
    pixels: PixelFormat = PixelFormat()
    raw: bool = False  # it ends before the decoding
    split: bool = False  # raw, with a convolution each for boxes, scores and mask coefficients
    sigmoid: bool = False  # raw, after a Sigmoid
    paired_stem: bool = False

    def maps(self, head: Head) -> list[Map]:
        """Mask coefficients, extra columns and an anchor-free head's distances take no Sigmoid, so they go apart."""
        parts = tuple(head.columns)
        if not (self.split or self.sigmoid):
            return [Map(parts, False)]
        squashed: tuple[Part, ...] = ("box", "score") if head.is_anchored else ("score",)
        groups: list[tuple[Part, ...]] = [(part,) for part in parts]
        if head.is_anchored and not self.split:
            groups[:2] = [squashed]
        return [Map(group, self.sigmoid and group[0] in squashed) for group in groups]

    def has_classes_last(self, head: Head) -> bool:
        """One output keeps a fork's own order of columns."""
        return head.classes_come_last and len(self.maps(head)) == 1

    def values(self, head: Head) -> Literal["decoded", "logits", "sigmoids", "probabilities"]:
        if not head.is_detector:
            return "probabilities" if head.is_for_ultralytics else "logits"
        return "sigmoids" if self.sigmoid else "logits" if self.raw else "decoded"
