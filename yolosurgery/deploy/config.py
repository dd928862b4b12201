"""The settings that decide an exported graph's input, outputs and precision."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from yolosurgery.data.images import Size
from yolosurgery.model.head import ColumnGroup, Head
from yolosurgery.options import DEFAULT_OPSET, Layout, PixelFormat
from yolosurgery.results import NmsSettings


class OutputMap(NamedTuple):
    """One of the maps that each detection level gives: the columns that it holds, and whether a Sigmoid ends it."""

    parts: tuple[ColumnGroup, ...]
    has_sigmoid: bool


@dataclass(frozen=True)
class ExportConfig:
    """What an exported graph takes, and where it ends."""

    size: Size
    opset: int = DEFAULT_OPSET
    batch: int = 1
    dynamic: bool = False
    half: bool = False
    pixels: PixelFormat = PixelFormat()
    raw: bool = False  # the graph ends before the box decoding
    split: bool = False  # with one convolution each for boxes, scores and mask coefficients
    sigmoid: bool = False  # raw, with a Sigmoid at the end
    paired_stem: bool = False  # see paired_stem.py
    normalised: bool = False  # decoded as in YOLOv5's TFLite files: boxes over the image's size, and cell by cell
    takes_plain_pixels: bool = False  # even with no `pixels`
    layout: Layout = "yolov5"  # of decoded boxes. For a classifier, "ultralytics" ends in a softmax
    nms: NmsSettings | None = None  # a writer adds it to the graph, once that has been verified without
    keeps_fp32_interface: bool = False  # with `half`, the input, the decoding and the outputs stay in fp32

    @property
    def is_for_ultralytics(self) -> bool:
        """Whether the outputs are those that the ultralytics package expects."""
        return self.layout == "ultralytics" and not self.raw

    @property
    def takes_fp16(self) -> bool:
        """Whether the input is fp16. A stem that has the division by 255 folded in stays in fp32."""
        return self.half and not self.keeps_fp32_interface and "0-255" not in self.pixels

    @property
    def normalises_inside(self) -> bool:
        """Whether a classifier's ImageNet normalisation is part of the graph, and not left to its caller."""
        return bool(self.pixels) or self.takes_plain_pixels

    def output_maps(self, head: Head) -> list[OutputMap]:
        """Return the maps that each level of a detector gives, in order.

        Mask coefficients, extra columns and an anchor-free head's distances take no Sigmoid, so `sigmoid` also puts
        them in maps of their own.
        """
        parts = tuple(head.columns)
        if not (self.split or self.sigmoid):
            return [OutputMap(parts, has_sigmoid=False)]
        sigmoid_parts: tuple[ColumnGroup, ...] = ("box", "score") if head.is_anchored else ("score",)
        groups: list[tuple[ColumnGroup, ...]] = [(part,) for part in parts]
        if head.is_anchored and not self.split:
            groups = [sigmoid_parts, *groups[2:]]  # boxes and scores stay in one map
        return [OutputMap(group, has_sigmoid=self.sigmoid and group[0] in sigmoid_parts) for group in groups]

    def has_classes_last(self, head: Head) -> bool:
        """Return whether the class scores follow a fork's extra columns. Only an unsplit output keeps that order."""
        keeps_order = len(self.output_maps(head)) == 1 and (self.raw or self.layout == "yolov5")
        return head.classes_come_last and keeps_order

    def output_values(self, head: Head) -> Literal["decoded", "logits", "sigmoids", "probabilities"]:
        """Return what the graph's outputs hold, as the `values` entry of its metadata names it."""
        if not head.is_detector:
            return "probabilities" if self.is_for_ultralytics else "logits"
        if self.sigmoid:
            return "sigmoids"
        return "logits" if self.raw else "decoded"
