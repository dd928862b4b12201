"""The output layers, and the decoding of their convolutions into boxes and scores.

Grids are computed afresh on every call, so a stale cache in a file cannot reach a result. Code outside `nn/`
asks `model.head.Head` about these.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from yolosurgery.nn import family
from yolosurgery.nn.block import ADAPTERS, COMMON, ULTRALYTICS, YOLO, Block, has_shape, is_count, sequence
from yolosurgery.nn.bottlenecks import THREE_CONVS
from yolosurgery.nn.convs import CONV, CONV2D, conv
from yolosurgery.nn.rows import Builder, Dialect, Speller
from yolosurgery.nn.standin import Attribute, Opaque, stand_in_class
from yolosurgery.nn.stock import Flow, Kind, Stock, Width, a, anything, run_of, small, stacked, through
from yolosurgery.nn.torch_layers import Conv2d
from yolosurgery.safety import limits

EXPORT_STATE = ("export", "dynamic", "onnx_dynamic", "format", "shape", "strides", "max_det", "agnostic_nms", "xyxy")
_EXPORT_FLAGS = dict.fromkeys(EXPORT_STATE, anything)
_COUNTS = {"nc": lambda value: is_count(value, 1, limits.CLASSES), "no": is_count, "nl": small, "stride": anything}
_ANCHORED = {**_COUNTS, "na": small, "anchors": anything}
CACHED_GRIDS = ("grid", "anchor_grid")
_CACHES = dict.fromkeys(EXPORT_STATE + CACHED_GRIDS, anything)
_LEVELS, _MASKS = {"m": run_of("Conv2d")}, {"nm": is_count, "npr": is_count, "proto": a("Proto")}


def cells(like: Tensor) -> Tensor:
    """(height, width, 2): the x and y of each cell of a feature map."""
    rows, columns = (torch.arange(size, device=like.device).to(like.dtype) for size in like.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y], 2)


def as_map(by_anchor: Tensor) -> Tensor:
    """The convolution's output again, from the (batch, anchors, height, width, columns) that a head makes of it."""
    return by_anchor.permute(0, 1, 4, 2, 3).flatten(1, 2)


def decode_anchor_free(maps: Sequence[Tensor], strides: Tensor, bins: Tensor) -> Tensor:
    """(batch, 4 + classes, boxes), from each side's distribution over the distances in `bins`."""
    levels = []
    count = len(bins)
    for level, raw in enumerate(maps):
        sides, scores = raw.flatten(2).split([4 * count, int(raw.shape[1]) - 4 * count], 1)
        chances = sides.reshape(sides.shape[0], 4, count, sides.shape[2]).softmax(2)
        near, far = (chances * bins.view(1, 1, count, 1)).sum(2).chunk(2, 1)
        centre = (cells(raw) + 0.5).flatten(0, 1).T + (far - near) / 2
        boxes = torch.cat([centre, near + far], 1) * strides[level].to(raw)
        levels.append(torch.cat([boxes, scores.sigmoid()], 1))
    return torch.cat(levels, 2)


def input_width(branch: Block) -> int:
    return next(parameter for parameter in branch.parameters() if parameter.ndim > 1).shape[1]


def detect_forward() -> Attribute:
    """What a Segment keeps under `detect`."""
    return Attribute(stand_in_class("models.yolo", "Detect", Opaque), "forward")


class Proto(Stock):
    parts, has_row, since = {**THREE_CONVS, "upsample": a("Upsample", "ConvTranspose2d")}, False, 7.0

    def forward(self, x: Flow) -> Flow:
        return through(x, self.cv1, self.upsample, self.cv2, self.cv3)


class Detector(Stock, is_base=True):
    takes_list = True

    def branches(self) -> Sequence[Block]:
        """What first reads each level's features. v1.0 keeps those as layers of their own, and has none."""
        return self._modules.get("m", ())

    def raw_maps(self, features: Sequence[Tensor]) -> list[Tensor]:
        """The 4-D output of each level's convolutions."""
        return [branch(x) for branch, x in zip(self.branches(), features, strict=False)] or list(features)

    def width(self, x: list[Width]) -> Width:
        for width, branch in zip(x, self.branches(), strict=False):
            through(width, branch)
        return None

    def input_width(self) -> Width:
        return None

    @classmethod
    def row_names(cls, dialect: Dialect) -> list[str]:
        return [cls.name] if dialect.is_ultralytics == (cls.homes == ULTRALYTICS) else []

    def spell(self, write: Speller) -> tuple[int, str, list[Any]]:
        count, name, arguments = write.former
        prototypes = [write.width(self.npr, arguments[3:4])] if "proto" in self._modules else arguments[3:]
        return count, name, ["nc", *arguments[1:3], *prototypes]


class Detect(Detector):
    homes: ClassVar[Sequence[str]] = YOLO
    parts, optional, settings = _ANCHORED, {**_CACHES, **_LEVELS}, ("nc", "na", "nl")

    def masks(self) -> int:
        return getattr(self.module, "nm", 0)

    def scaled_anchors(self) -> Tensor:
        """The anchors that v6.0 and later decode with, in pixels."""
        return self.anchors.float() * self.stride.float().to(self.anchors.device).view(-1, 1, 1)

    def pixel_anchors(self) -> Tensor:
        """The anchors that its own release decodes with: (levels, anchors, 2), in pixels."""
        stored = self._buffers.get("anchor_grid")
        return self.scaled_anchors() if stored is None else stored.float().reshape(self.nl, self.na, 2)

    def fits(self) -> bool:
        stored, convs = self._buffers.get("anchor_grid"), self._modules.get("m")
        return (
            self.no == self.nc + 5 + self.masks()
            and has_shape(self.anchors, self.nl, self.na, 2)
            and has_shape(self.stride, self.nl)
            and (stored is None or has_shape(stored, self.nl, 1, self.na, 1, 1, 2))
            and (convs is None or [part.out_channels for part in convs] == [self.na * self.no] * self.nl)
        )

    def by_anchor(self, raw: Tensor) -> Tensor:
        return raw.reshape(raw.shape[0], self.na, self.no, raw.shape[2], raw.shape[3]).permute(0, 1, 3, 4, 2)

    def decoded(self, maps: Sequence[Tensor]) -> Tensor:
        anchors, end, levels = self.pixel_anchors(), 5 + self.nc, []
        for level, raw in enumerate(maps):
            values = self.by_anchor(raw)
            centre, size, scores = values[..., :end].sigmoid().split([2, 2, end - 4], 4)
            centre = (2 * centre + (cells(raw) - 0.5)) * self.stride[level].to(raw)
            size = (2 * size) ** 2 * anchors[level].to(raw).view(1, self.na, 1, 1, 2)
            coefficients = [values[..., end:]] if self.no > end else []
            levels.append(torch.cat([centre, size, scores, *coefficients], 4).flatten(1, 3))
        return torch.cat(levels, 1)

    def forward(self, x: list[Tensor]) -> tuple[Any, ...]:
        """As YOLOv5 returns it in eval mode: rows of candidates, prototypes if it segments, then the raw maps."""
        rows = self.decoded(maps := self.raw_maps(x))
        return (rows, self.proto(x[0]), maps) if "proto" in self._modules else (rows, maps)

    def width(self, x: list[Width]) -> Width:
        through(x[0], *filter(None, [self._modules.get("proto")]))
        return super().width(x)

    def free_widths(self) -> list[list[Block | None]]:
        return [[self.proto.cv1.conv, self.proto.cv2.conv]] if "proto" in self._modules else []

    @classmethod
    def from_row(cls, make: Builder, name: str, count: int, arguments: list[Any], widths: list[int]) -> Block:
        return cls.build(make, widths, *arguments)

    @classmethod
    def build(cls, make: Builder, widths: list[int], nc: int, anchors: Any, masks: int = 0) -> Block:
        if is_count(anchors, 1, 64):  # only their number: training will choose them
            anchors = [list(range(2 * anchors))] * len(widths)
        if not is_count(nc, 1, limits.CLASSES):
            raise ValueError("`nc` must be the number of classes")
        pixels = torch.as_tensor(anchors, dtype=torch.float32).view(len(widths), -1, 2)
        counts = {"nc": nc, "no": nc + 5 + masks, "nl": len(widths), "na": pixels.shape[1]}
        head = family.instance(stand_in_class(*cls.path_in(7)), **counts, stride=torch.ones(len(widths)), inplace=True)
        head.grid, head.anchor_grid = ([torch.zeros(1) for _ in widths] for _ in range(2))
        head.register_buffer("anchors", pixels)
        if make.dialect.release >= 2:
            convs: list[Any] = [Conv2d.build(make, width, head.na * head.no, 1) for width in widths]
            head.m = nn.ModuleList(convs)
        return head

    @classmethod
    def path_in(cls, release: float | None) -> tuple[str, str]:
        return (ADAPTERS, "AnchorDetect") if release is None else ("models.yolo", cls.name)


class Segment(Detect):
    parts, same_as, since = {**_ANCHORED, **_LEVELS, **_MASKS}, "Detect", 7.0
    optional = {**_CACHES, "detect": lambda value: getattr(value, "__name__", None) == "forward"}

    @classmethod
    def build(cls, make: Builder, widths: list[int], nc: int, anchors: Any, masks: int, prototypes: Any) -> Block:
        head, hidden = super().build(make, widths, nc, anchors, masks), make.multiplied(float(prototypes))
        head.nm, head.npr = masks, hidden
        first = {"cv1": conv(make, widths[0], hidden, 3), "upsample": nn.Upsample(scale_factor=2)}
        head.proto = make.block(Proto, **first, cv2=conv(make, hidden, hidden, 3), cv3=conv(make, hidden, masks))
        head.detect = detect_forward()
        return head


class AnchorDetect(Detect):
    """Either of those in a file for ultralytics: channels first, and objectness folded into the scores."""

    homes, parts, optional = (ADAPTERS,), {**_ANCHORED, **_LEVELS}, {**_CACHES, **_MASKS}
    has_row, same_as = False, "Detect"

    def forward(self, x: list[Tensor]) -> tuple[Any, ...]:
        rows, *rest = super().forward(x)
        parts = [rows[..., :4], rows[..., 4:5] * rows[..., 5 : 5 + self.nc]]
        if "proto" in self._modules:
            return (torch.cat([*parts, rows[..., 5 + self.nc :]], 2).transpose(1, 2), rest[0]), rest[1]
        return torch.cat(parts, 2).transpose(1, 2), rest[0]

    def in_yolov5(self) -> Kind:
        return Segment if "proto" in self._modules else Detect


class DFL(Stock):
    homes, parts, has_row = ULTRALYTICS, {"conv": CONV2D, "c1": small}, False

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x.unflatten(1, (4, self.c1)).softmax(2).transpose(1, 2)).squeeze(1)

    def width(self, x: Width) -> Width:
        return None


class AnchorFreeDetect(Detector):
    name, homes, ultralytics_file, fixes_input = "Detect", ULTRALYTICS, "head", True
    parts = {**_COUNTS, "reg_max": small, "cv2": run_of("Sequential"), "cv3": run_of("Sequential"), "dfl": a("DFL")}
    optional = {**_EXPORT_FLAGS, "anchors": anything, "legacy": anything, "_end2end": anything}

    def fits(self) -> bool:
        return has_shape(self.stride, self.nl) and [level[-1].out_channels for level in self.cv3] == [self.nc] * self.nl

    def branches(self) -> Sequence[Block]:
        return self.cv2

    def raw_maps(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [torch.cat([box(x), cls(x)], 1) for box, cls, x in zip(self.cv2, self.cv3, features, strict=True)]

    def forward(self, x: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        maps = self.raw_maps(x)
        return decode_anchor_free(maps, self.stride, self.dfl.conv.weight.flatten()), maps

    @classmethod
    def from_row(cls, make: Builder, name: str, count: int, arguments: list[Any], widths: list[int]) -> Block:
        (nc,), bins = arguments, 16

        def branches(hidden: int, outputs: int) -> nn.ModuleList:
            firsts = ((conv(make, width, hidden, 3), conv(make, hidden, hidden, 3)) for width in widths)
            return nn.ModuleList(sequence(*convs, Conv2d.build(make, hidden, outputs, 1)) for convs in firsts)

        counts = {"nc": nc, "nl": len(widths), "reg_max": bins, "no": nc + 4 * bins, "stride": torch.ones(len(widths))}
        boxes, classes = branches(max(widths[0] // 4, 4 * bins), 4 * bins), branches(max(widths[0], min(nc, 100)), nc)
        dfl = make.block(DFL, conv=Conv2d.build(make, bins, 1, 1, bias=False), c1=bins)
        return make.block(cls, **counts, cv2=boxes, cv3=classes, dfl=dfl)

    def structure(self) -> object:
        """ultralytics resizes the hidden layers of this head to fit what it loads."""
        return self.name, self.nc, list(map(input_width, self.cv2))


class Classify(Stock):
    parts = {"conv": CONV, "pool": a("AdaptiveAvgPool2d"), "drop": a("Dropout"), "linear": a("Linear")}
    homes, takes_list, has_row, since, ultralytics_file = COMMON, None, False, 6.2, "head"

    def last(self) -> Block:
        """The layer that has a row for each class."""
        return self.linear

    def forward(self, x: Tensor | list[Tensor]) -> Any:
        features = self.conv(torch.cat(x, 1) if isinstance(x, list) else x)
        return self.linear(self.drop(self.pool(features).flatten(1)))

    def width(self, x: Width | list[Width]) -> Width:
        through(stacked(*x) if isinstance(x, list) else x, self.conv)
        return None


class SoftmaxClassify(Classify):
    name, homes, optional = "Classify", ULTRALYTICS, _EXPORT_FLAGS

    def forward(self, x: Tensor | list[Tensor]) -> tuple[Tensor, Tensor]:
        logits = super().forward(x)
        return logits.softmax(1), logits


class PooledClassify(Classify):
    name, parts, since, until = "Classify", {"aap": a("AdaptiveAvgPool2d"), "conv": CONV2D, "flat": anything}, 4.0, 6.2

    def last(self) -> Block:
        return self.conv

    def forward(self, x: Tensor | list[Tensor]) -> Tensor:
        return self.conv(torch.cat([self.aap(part) for part in (x if isinstance(x, list) else [x])], 1)).flatten(1)

    def missing_from(self, release: float) -> str | None:
        return super().missing_from(release) and "the Classify of v6.1"
