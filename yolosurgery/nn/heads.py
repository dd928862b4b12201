"""The heads, and the decoding of their raw maps into boxes and scores.

A raw map is the (batch, channels, height, width) output of one level's last convolution. Grids are computed afresh
on every call, so a stale cache in a file cannot reach a result. Code outside `nn/` asks `model.head.Head` about heads.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from yolosurgery.nn import family
from yolosurgery.nn.block import (
    ADAPTER_MODULE,
    COMMON_MODULES,
    ULTRALYTICS_MODULES,
    YOLO_MODULES,
    Block,
    ConvLike,
    has_shape,
    is_count,
    make_sequential,
)
from yolosurgery.nn.convs import THREE_CONVS, build_conv, is_conv, is_conv2d
from yolosurgery.nn.row_types import Dialect, PartBuilder, RowBody, RowWriter
from yolosurgery.nn.standin import MethodReference, Opaque, stand_in_class
from yolosurgery.nn.stock import (
    Kind,
    MapOrWidth,
    Stock,
    Width,
    concat_maps,
    is_a,
    is_anything,
    is_sequence_of,
    is_small_count,
    run_through,
)
from yolosurgery.nn.torch_layers import Conv2d
from yolosurgery.safety import limits

# An anchored head's columns are x, y, width, height, objectness, the classes, and any mask coefficients.
OBJECTNESS_COLUMN = 4
FIRST_CLASS_COLUMN = 5

# What exporters and earlier runs leave on a head. None of it changes what we compute.
EXPORT_STATE = ("export", "dynamic", "onnx_dynamic", "format", "shape", "strides", "max_det", "agnostic_nms", "xyxy")
CACHED_GRIDS = ("grid", "anchor_grid")

_DFL_BINS = 16  # ultralytics' `reg_max`


def _is_class_count(value: object) -> bool:
    return is_count(value, 1, limits.CLASSES)


_EXPORT_PARTS = dict.fromkeys(EXPORT_STATE, is_anything)
_CACHE_PARTS = dict.fromkeys(EXPORT_STATE + CACHED_GRIDS, is_anything)
_DETECTOR_PARTS = {"nc": _is_class_count, "no": is_count, "nl": is_small_count, "stride": is_anything}
_ANCHORED_PARTS = {**_DETECTOR_PARTS, "na": is_small_count, "anchors": is_anything}
_LEVEL_PARTS = {"m": is_sequence_of("Conv2d")}
_MASK_PARTS = {"nm": is_count, "npr": is_count, "proto": is_a("Proto")}


def cell_grid(like: Tensor) -> Tensor:
    """Return the x and y index of each cell of a feature map, as (height, width, 2) in its dtype and on its device."""
    rows, columns = (torch.arange(size, device=like.device).to(like.dtype) for size in like.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y], 2)


def to_raw_map(by_anchor: Tensor) -> Tensor:
    """Turn a head's (batch, anchors, height, width, columns) back into the raw map that its convolution gave."""
    return by_anchor.permute(0, 1, 4, 2, 3).flatten(1, 2)


def decode_anchor_free(maps: Sequence[Tensor], strides: Tensor, bins: Tensor) -> Tensor:
    """Decode ultralytics' raw maps into (batch, 4 + classes, candidates), with xywh boxes in pixels.

    Each side of a box is given as logits over the distances in `bins`, counted in cells from the cell's centre.
    """
    levels = []
    bin_count = len(bins)
    box_channels = 4 * bin_count
    for level, raw in enumerate(maps):
        side_logits, class_logits = raw.flatten(2).split([box_channels, int(raw.shape[1]) - box_channels], 1)
        probabilities = side_logits.reshape(side_logits.shape[0], 4, bin_count, side_logits.shape[2]).softmax(2)
        distances = (probabilities * bins.view(1, 1, bin_count, 1)).sum(2)
        left_top, right_bottom = distances.chunk(2, 1)
        cell_centres = (cell_grid(raw) + 0.5).flatten(0, 1).T
        centre = cell_centres + (right_bottom - left_top) / 2
        size = left_top + right_bottom
        boxes = torch.cat([centre, size], 1) * strides[level].to(raw)
        levels.append(torch.cat([boxes, class_logits.sigmoid()], 1))
    return torch.cat(levels, 2)


def branch_input_width(branch: Block) -> int:
    """Return the input channels of a branch's first convolution."""
    first_kernel = next(parameter for parameter in branch.parameters() if parameter.ndim > 1)
    return first_kernel.shape[1]


def detect_forward_reference() -> MethodReference:
    """Return a stand-in for `Detect.forward`, which a Segment keeps under `detect`."""
    return MethodReference(stand_in_class("models.yolo", "Detect", Opaque), "forward")


class Proto(Stock):
    """The network that makes a segmenter's mask prototypes."""

    parts = {**THREE_CONVS, "upsample": is_a("Upsample", "ConvTranspose2d")}
    has_row = False
    since = 7.0

    cv1: ConvLike
    upsample: Block
    cv2: ConvLike
    cv3: ConvLike

    def forward(self, x: MapOrWidth) -> MapOrWidth:
        return run_through(x, self.cv1, self.upsample, self.cv2, self.cv3)


class Detector(Stock, is_base=True):
    """A head that predicts boxes from a feature map for each level."""

    takes_list = True

    nc: int  # classes
    no: int  # columns for each candidate
    nl: int  # levels
    stride: Tensor

    def has_proto(self) -> bool:
        """Return whether it makes mask prototypes."""
        return "proto" in self._modules

    def branches(self) -> Sequence[Block]:
        """Return the module that first reads each level's features. v1.0 has none: there they are separate layers."""
        return self._modules.get("m", ())

    def raw_maps(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Return each level's raw map. In v1.0, the head's inputs are the raw maps already."""
        maps = [branch(x) for branch, x in zip(self.branches(), features, strict=False)]
        return maps or list(features)

    def width(self, x: list[Width]) -> Width:
        for width, branch in zip(x, self.branches(), strict=False):
            run_through(width, branch)  # raises if the branch takes another width
        return None

    def input_width(self) -> Width:
        return None

    @classmethod
    def row_names(cls, dialect: Dialect) -> list[str]:
        # "Detect" is one head in YOLOv5's yamls, and another in ultralytics'.
        is_ultralytics_head = cls.python_modules == ULTRALYTICS_MODULES
        return [cls.name] if dialect.is_ultralytics == is_ultralytics_head else []

    def to_row(self, writer: RowWriter) -> RowBody:
        old_arguments = writer.old_row.arguments  # as much of [nc, anchors, masks, prototype width] as it takes
        last_arguments = old_arguments[3:]
        if self.has_proto():
            last_arguments = [writer.written_width(self.npr, old_arguments[3:4])]
        return writer.old_row._replace(arguments=["nc", *old_arguments[1:3], *last_arguments])


class Detect(Detector):
    """YOLOv5's anchor-based head."""

    python_modules: ClassVar[Sequence[str]] = YOLO_MODULES
    parts = _ANCHORED_PARTS
    optional_parts = {**_CACHE_PARTS, **_LEVEL_PARTS}
    settings = ("nc", "na", "nl")

    na: int  # anchors on each level
    anchors: Tensor  # (levels, anchors, 2), in cells

    def mask_count(self) -> int:
        """Return the number of mask coefficients for each candidate."""
        return getattr(self.module, "nm", 0)

    def scaled_anchors(self) -> Tensor:
        """Return the anchors that v6.0 and later decode with: (levels, anchors, 2), in pixels."""
        return self.anchors.float() * self.stride.float().to(self.anchors.device).view(-1, 1, 1)

    def pixel_anchors(self) -> Tensor:
        """Return the anchors that the release which saved it decodes with: (levels, anchors, 2), in pixels."""
        anchor_grid = self._buffers.get("anchor_grid")
        if anchor_grid is None:
            return self.scaled_anchors()
        return anchor_grid.float().reshape(self.nl, self.na, 2)

    def is_consistent(self) -> bool:
        anchor_grid = self._buffers.get("anchor_grid")
        convs = self._modules.get("m")
        return (
            self.no == self.nc + FIRST_CLASS_COLUMN + self.mask_count()
            and has_shape(self.anchors, self.nl, self.na, 2)
            and has_shape(self.stride, self.nl)
            and (anchor_grid is None or has_shape(anchor_grid, self.nl, 1, self.na, 1, 1, 2))
            and (convs is None or [level.out_channels for level in convs] == [self.na * self.no] * self.nl)
        )

    def split_by_anchor(self, raw: Tensor) -> Tensor:
        """Rearrange a raw map into (batch, anchors, height, width, columns)."""
        return raw.reshape(raw.shape[0], self.na, self.no, raw.shape[2], raw.shape[3]).permute(0, 1, 3, 4, 2)

    def decode(self, maps: Sequence[Tensor]) -> Tensor:
        """Decode the raw maps into (batch, candidates, columns), with xywh boxes in pixels."""
        anchors = self.pixel_anchors()
        first_mask_column = FIRST_CLASS_COLUMN + self.nc
        levels = []
        for level, raw in enumerate(maps):
            logits = self.split_by_anchor(raw)
            xy, wh, scores = logits[..., :first_mask_column].sigmoid().split([2, 2, 1 + self.nc], 4)
            centre = (2 * xy + (cell_grid(raw) - 0.5)) * self.stride[level].to(raw)
            size = (2 * wh) ** 2 * anchors[level].to(raw).view(1, self.na, 1, 1, 2)
            columns = [centre, size, scores]
            if self.no > first_mask_column:
                columns.append(logits[..., first_mask_column:])
            levels.append(torch.cat(columns, 4).flatten(1, 3))
        return torch.cat(levels, 1)

    def forward(self, x: list[Tensor]) -> tuple[Any, ...]:
        """Return, in YOLOv5's order for eval mode, the candidates, the prototypes if it segments, and the raw maps."""
        maps = self.raw_maps(x)
        candidates = self.decode(maps)
        if self.has_proto():
            return candidates, self.proto(x[0]), maps
        return candidates, maps

    def width(self, x: list[Width]) -> Width:
        proto = self._modules.get("proto")
        if proto:
            run_through(x[0], proto)  # raises if it takes another width
        return super().width(x)

    def free_widths(self) -> list[list[Block | None]]:
        return [[self.proto.cv1.conv, self.proto.cv2.conv]] if self.has_proto() else []

    @classmethod
    def from_row(cls, make: PartBuilder, name: str, count: int, arguments: list[Any], widths: list[int]) -> Block:
        return cls.build(make, widths, *arguments)

    @classmethod
    def build(cls, make: PartBuilder, widths: list[int], nc: int, anchors: Any, masks: int = 0) -> Block:
        """Build a head for inputs of these widths. Its strides are 1 until measured, and its anchors in pixels."""
        levels = len(widths)
        if is_small_count(anchors):  # only their number is given: training will choose them
            anchors = [list(range(2 * anchors))] * levels
        if not _is_class_count(nc):
            raise ValueError("`nc` must be the number of classes")
        pixel_anchors = torch.as_tensor(anchors, dtype=torch.float32).view(levels, -1, 2)
        head = family.new_module(
            stand_in_class(*cls.path_in(7)),
            nc=nc,
            no=nc + FIRST_CLASS_COLUMN + masks,
            nl=levels,
            na=pixel_anchors.shape[1],
            stride=torch.ones(levels),
            inplace=True,
        )
        head.grid = [torch.zeros(1) for _ in widths]
        head.anchor_grid = [torch.zeros(1) for _ in widths]
        head.register_buffer("anchors", pixel_anchors)
        if make.dialect.release >= 2:  # in v1.0, the convolutions are separate layers
            convs: list[Any] = [Conv2d.build(make, width, head.na * head.no, 1) for width in widths]
            head.m = nn.ModuleList(convs)
        return head

    @classmethod
    def path_in(cls, release: float | None) -> tuple[str, str]:
        return (ADAPTER_MODULE, "AnchorDetect") if release is None else ("models.yolo", cls.name)


class Segment(Detect):
    """YOLOv5's segmentation head: a Detect with mask coefficients and prototypes."""

    parts = {**_ANCHORED_PARTS, **_LEVEL_PARTS, **_MASK_PARTS}
    optional_parts = {**_CACHE_PARTS, "detect": lambda value: getattr(value, "__name__", None) == "forward"}
    since = 7.0
    same_as = "Detect"

    @classmethod
    def build(cls, make: PartBuilder, widths: list[int], nc: int, anchors: Any, masks: int, prototypes: Any) -> Block:
        head = super().build(make, widths, nc, anchors, masks)
        hidden = make.multiply_width(float(prototypes))
        head.nm = masks
        head.npr = hidden
        head.proto = make.block(
            Proto,
            cv1=build_conv(make, widths[0], hidden, 3),
            upsample=nn.Upsample(scale_factor=2),
            cv2=build_conv(make, hidden, hidden, 3),
            cv3=build_conv(make, hidden, masks),
        )
        head.detect = detect_forward_reference()
        return head


class AnchorDetect(Detect):
    """A Detect or Segment in a file for ultralytics: columns come first, and objectness is multiplied into scores."""

    python_modules = (ADAPTER_MODULE,)
    parts = {**_ANCHORED_PARTS, **_LEVEL_PARTS}
    optional_parts = {**_CACHE_PARTS, **_MASK_PARTS}
    has_row = False
    same_as = "Detect"

    def forward(self, x: list[Tensor]) -> tuple[Any, ...]:
        """Return the (batch, columns, candidates), paired with the prototypes if it segments, and the raw maps."""
        candidates, *prototypes, maps = super().forward(x)
        first_mask_column = FIRST_CLASS_COLUMN + self.nc
        boxes = candidates[..., :OBJECTNESS_COLUMN]
        objectness = candidates[..., OBJECTNESS_COLUMN:FIRST_CLASS_COLUMN]
        scores = objectness * candidates[..., FIRST_CLASS_COLUMN:first_mask_column]
        if not self.has_proto():
            return torch.cat([boxes, scores], 2).transpose(1, 2), maps
        coefficients = candidates[..., first_mask_column:]
        predictions = torch.cat([boxes, scores, coefficients], 2).transpose(1, 2)
        return (predictions, prototypes[0]), maps

    def in_yolov5(self) -> Kind:
        return Segment if self.has_proto() else Detect


class DFL(Stock):
    """ultralytics' layer that turns each box side's distribution over `c1` bins into its expected distance."""

    python_modules = ULTRALYTICS_MODULES
    parts = {"conv": is_conv2d, "c1": is_small_count}
    has_row = False

    c1: int

    def forward(self, x: Tensor) -> Tensor:
        probabilities = x.unflatten(1, (4, self.c1)).softmax(2)
        return self.conv(probabilities.transpose(1, 2)).squeeze(1)

    def width(self, x: Width) -> Width:
        return None


def _build_anchor_free_branches(make: PartBuilder, widths: list[int], hidden: int, outputs: int) -> nn.ModuleList:
    branches = [
        make_sequential(
            build_conv(make, width, hidden, 3),
            build_conv(make, hidden, hidden, 3),
            Conv2d.build(make, hidden, outputs, 1),
        )
        for width in widths
    ]
    return nn.ModuleList(branches)


class AnchorFreeDetect(Detector):
    """ultralytics' anchor-free head. On each level, `cv2` has a branch for boxes, and `cv3` one for classes."""

    name = "Detect"
    python_modules = ULTRALYTICS_MODULES
    parts = {
        **_DETECTOR_PARTS,
        "reg_max": is_small_count,
        "cv2": is_sequence_of("Sequential"),
        "cv3": is_sequence_of("Sequential"),
        "dfl": is_a("DFL"),
    }
    optional_parts = {**_EXPORT_PARTS, "anchors": is_anything, "legacy": is_anything, "_end2end": is_anything}
    fixes_input = True
    ultralytics_file = "head"

    def is_consistent(self) -> bool:
        if not has_shape(self.stride, self.nl):
            return False
        return [branch[-1].out_channels for branch in self.cv3] == [self.nc] * self.nl

    def branches(self) -> Sequence[Block]:
        return self.cv2

    def raw_maps(self, features: Sequence[Tensor]) -> list[Tensor]:
        levels = zip(self.cv2, self.cv3, features, strict=True)
        return [torch.cat([box_branch(x), class_branch(x)], 1) for box_branch, class_branch, x in levels]

    def forward(self, x: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the (batch, 4 + classes, candidates), and the raw maps."""
        maps = self.raw_maps(x)
        return decode_anchor_free(maps, self.stride, self.dfl.conv.weight.flatten()), maps

    @classmethod
    def from_row(cls, make: PartBuilder, name: str, count: int, arguments: list[Any], widths: list[int]) -> Block:
        (nc,) = arguments
        levels = len(widths)
        box_channels = 4 * _DFL_BINS
        columns = nc + box_channels
        # The hidden widths are those that ultralytics chooses.
        box_branches = _build_anchor_free_branches(make, widths, max(widths[0] // 4, box_channels), box_channels)
        class_branches = _build_anchor_free_branches(make, widths, max(widths[0], min(nc, 100)), nc)
        dfl = make.block(DFL, conv=Conv2d.build(make, _DFL_BINS, 1, 1, bias=False), c1=_DFL_BINS)
        return make.block(
            cls,
            nc=nc,
            nl=levels,
            reg_max=_DFL_BINS,
            no=columns,
            stride=torch.ones(levels),
            cv2=box_branches,
            cv3=class_branches,
            dfl=dfl,
        )

    def structure(self) -> object:
        # The hidden widths are left out, because ultralytics resizes them to fit what it loads.
        return self.name, self.nc, [branch_input_width(branch) for branch in self.cv2]


class Classify(Stock):
    """YOLOv5's classification head from v6.2 on: a Conv, global average pooling and a linear layer. It gives logits."""

    python_modules: ClassVar[Sequence[str]] = COMMON_MODULES
    parts = {"conv": is_conv, "pool": is_a("AdaptiveAvgPool2d"), "drop": is_a("Dropout"), "linear": is_a("Linear")}
    takes_list = None
    has_row = False
    since = 6.2
    ultralytics_file = "head"

    def output_layer(self) -> Block:
        """Return the layer whose weight has a row for each class."""
        return self.linear

    def forward(self, x: Tensor | list[Tensor]) -> Any:
        features = self.conv(torch.cat(x, 1) if isinstance(x, list) else x)
        return self.linear(self.drop(self.pool(features).flatten(1)))

    def width(self, x: Width | list[Width]) -> Width:
        input_width = concat_maps(*x) if isinstance(x, list) else x
        run_through(input_width, self.conv)  # raises if it takes another width
        return None


class SoftmaxClassify(Classify):
    """ultralytics' classification head, which gives the probabilities and then the logits."""

    name = "Classify"
    python_modules = ULTRALYTICS_MODULES
    optional_parts = _EXPORT_PARTS

    def forward(self, x: Tensor | list[Tensor]) -> tuple[Tensor, Tensor]:
        logits = super().forward(x)
        return logits.softmax(1), logits


class PooledClassify(Classify):
    """YOLOv5's classification head up to v6.1, which pools first and ends in a convolution."""

    name = "Classify"
    parts = {"aap": is_a("AdaptiveAvgPool2d"), "conv": is_conv2d, "flat": is_anything}
    since = 4.0
    until = 6.2

    def output_layer(self) -> Block:
        return self.conv

    def forward(self, x: Tensor | list[Tensor]) -> Tensor:
        inputs = x if isinstance(x, list) else [x]
        pooled = torch.cat([self.aap(features) for features in inputs], 1)
        return self.conv(pooled).flatten(1)

    def missing_from(self, release: float) -> str | None:
        return "the Classify of v6.1" if super().missing_from(release) else None
