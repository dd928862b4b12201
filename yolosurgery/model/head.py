"""A model's last layer, whatever its kind. Nothing else looks at a head's attributes."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from yolosurgery.nn import family, heads
from yolosurgery.nn.block import Block, has_shape, is_count, tensors_in
from yolosurgery.nn.class_probes import ForkHead, probe_of
from yolosurgery.nn.heads import FIRST_CLASS_COLUMN, OBJECTNESS_COLUMN
from yolosurgery.nn.stock import Stock, as_stock, kind_of
from yolosurgery.results import Task

SUPPRESSED_LOGIT = -7.0  # a logit whose score is under 0.001, the least that val.py counts
ColumnGroup = Literal[
    "box", "score", "extra", "mask"
]  # a group of a candidate's columns. "score" includes any objectness

_LAYER_ATTRIBUTES = ("i", "f", "type", "np")  # what YOLOv5's parser sets on each layer


def _select_filters(conv: Block, filters: list[int]) -> Block:
    """Return a frozen convolution that gives only these output channels of `conv`."""
    bias = None if conv.bias is None else nn.Parameter(conv.bias[filters], requires_grad=False)
    weight = nn.Parameter(conv.weight[filters], requires_grad=False)
    return family.make_conv2d(weight, bias, conv.stride, conv.padding)


def _empty_grids(levels: int, device: str | None = None) -> list[Tensor]:
    """Return a placeholder grid for each level, which makes YOLOv5 compute the real one on its next call."""
    return [torch.zeros(1, device=device) for _ in range(levels)]


class Head:
    """A view of a model's last layer: its task, levels, strides, anchors, classes and columns.

    The layer may be a stock head, a fork's head that was probed, or anything else.
    """

    def __init__(self, module: Block) -> None:
        self.module = module
        self._state = vars(module)

    # What kind of head it is.

    @cached_property
    def block(self) -> Stock | None:
        """The head as a stock block, or None if it is not stock."""
        return as_stock(self.module)

    @property
    def fork_probe(self) -> ForkHead | None:
        """The probe result of a fork's head that we understand, which runs in the fork's code. Otherwise None."""
        return probe_of(self.module).head

    @property
    def is_detector(self) -> bool:
        """Whether it is a head that we understand and that predicts boxes, with or without masks."""
        return isinstance(self.block, heads.Detector) or self.fork_probe is not None

    @property
    def is_anchored(self) -> bool:
        """Whether it is a head that we understand and that predicts boxes from anchors."""
        return isinstance(self.block, heads.Detect) or self.fork_probe is not None

    @property
    def is_for_ultralytics(self) -> bool:
        """Whether its output is in the layout of the ultralytics package."""
        return isinstance(self.block, heads.AnchorDetect | heads.AnchorFreeDetect | heads.SoftmaxClassify)

    @property
    def has_anchors(self) -> bool:
        """Whether it holds YOLOv5's counts, strides and anchors, even if it is a fork's that we do not understand."""
        counts = {name: self._state.get(name) for name in ("nl", "na", "nc", "no")}
        anchor_grid = self.module._buffers.get("anchor_grid")
        return (
            all(map(is_count, counts.values()))
            and has_shape(self.module._buffers.get("anchors"), counts["nl"], counts["na"], 2)
            and has_shape(self._state.get("stride"), counts["nl"])
            and (anchor_grid is None or anchor_grid.numel() == self.module.anchors.numel())
        )

    @property
    def holds_convs(self) -> bool:
        """Whether it is anything but a v1.0 detector, whose convolutions are separate layers before it."""
        return bool(self.module._modules) or not (self.is_anchored or self.stores_anchor_grid)

    @property
    def stores_anchors(self) -> bool:
        """Whether it has an `anchors` buffer."""
        return "anchors" in self.module._buffers

    @property
    def stores_anchor_grid(self) -> bool:
        """Whether it has an `anchor_grid` buffer, as in the releases up to v5.0."""
        return "anchor_grid" in self.module._buffers

    @property
    def may_be_from_v4(self) -> bool:
        """Whether v4.0 could have saved it. It then lacks the `inplace` flag, which came between v5.0 and v6.0."""
        return self.stores_anchor_grid and "inplace" not in self._state

    @property
    def task(self) -> Task:
        """What it predicts, or "unknown" for a head that we do not understand."""
        if self.is_detector:
            return "segment" if self.masks else "detect"
        return "classify" if isinstance(self.block, heads.Classify) else "unknown"

    # Its levels and anchors.

    @property
    def levels(self) -> int:
        """The number of feature maps that a detector predicts from."""
        return self.module.nl

    @property
    def strides(self) -> list[float]:
        """The stride of each level. A head without levels has none."""
        return self.module.stride.tolist() if self.is_detector or self.has_anchors else []

    @property
    def stride_tensor(self) -> Tensor:
        """The very tensor that holds its strides, which a root shares with its head."""
        return self.module.stride

    @property
    def anchors(self) -> Tensor | None:
        """The (levels, anchors, 2) sizes in pixels that the release which saved it decodes with, if it has any."""
        return heads.Detect(self.module).pixel_anchors() if self.has_anchors else None

    @property
    def v6_anchors(self) -> Tensor | None:
        """The sizes in pixels that v6.0 and later would decode with. An older file stores a second set."""
        return heads.Detect(self.module).scaled_anchors() if self.has_anchors else None

    @property
    def yaml_anchors(self) -> list[list[float]]:
        """The anchors as a yaml gives them: a flat list for each level, with whole numbers as ints."""
        anchors = self.anchors
        if anchors is None:
            return []
        return [[int(side) if side.is_integer() else side for side in level] for level in anchors.flatten(1).tolist()]

    @property
    def candidates_per_cell(self) -> int:
        """The number of boxes that a detector predicts at each position of a level."""
        return self.module.na if self.is_anchored else 1

    @property
    def input_widths(self) -> list[int]:
        """The channels that it takes on each level. The list is empty unless its weights say."""
        if not isinstance(self.block, heads.Detector):
            return []
        return [heads.branch_input_width(branch) for branch in self.block.branches()]

    @property
    def level_convs(self) -> Sequence[Block]:
        """The convolution that gives each level's raw map, in YOLOv5's own head. v1.0's and any other have none."""
        return self.block.branches() if isinstance(self.block, heads.Detect) else ()

    @property
    def per_level_list_names(self) -> list[str]:
        """The names of its lists that have a module or a parameter for each level."""
        return [
            name
            for name, child in self.module._modules.items()
            if isinstance(child, nn.ModuleList | nn.ParameterList) and len(child) == self.levels
        ]

    # Its columns.

    @property
    def classes(self) -> int | None:
        """The number of classes, or None if that is unknown."""
        if isinstance(self.block, heads.Classify):
            output_layer = self.block.output_layer()
            return len(output_layer.weight) if kind_of(output_layer) else None
        return self.module.nc if self.is_detector or self.has_anchors else None

    @property
    def bins(self) -> Tensor | None:
        """The distances of an anchor-free head's DFL bins, or None for any other head."""
        if not isinstance(self.block, heads.AnchorFreeDetect):
            return None
        return self.module.dfl.conv.weight.detach().flatten().float()

    @property
    def masks(self) -> int:
        """The number of mask coefficients for each candidate, which is 0 unless it segments."""
        return self.module.nm if "proto" in self.module._modules and is_count(self._state.get("nm")) else 0

    @property
    def extra_columns(self) -> int:
        """The number of further columns that a fork added, such as landmarks."""
        if not self.has_anchors:
            return 0
        return max(self.module.no - FIRST_CLASS_COLUMN - self.module.nc - self.masks, 0)

    @property
    def columns(self) -> dict[ColumnGroup, int]:
        """The size of each group of columns that a detector's convolutions give for a candidate, in stock's order."""
        bins = self.bins
        if bins is not None:
            return {"box": 4 * len(bins), "score": self.module.nc}
        columns: dict[ColumnGroup, int] = {
            "box": 4,
            "score": 1 + self.module.nc,
            "extra": self.extra_columns,
            "mask": self.masks,
        }
        return {part: count for part, count in columns.items() if count}

    @property
    def classes_come_last(self) -> bool:
        """Whether it is a fork's head that puts its extra columns between the objectness and the classes."""
        return bool(self.fork_probe and self.fork_probe.classes_come_last)

    def channels_of(self, parts: Sequence[ColumnGroup]) -> list[int]:
        """Return the channels of an anchored head's raw map that hold these groups, for each anchor in turn."""
        group_of_column = [part for part, count in self.columns.items() for _ in range(count)]
        if self.classes_come_last:
            after_objectness = group_of_column[FIRST_CLASS_COLUMN:]
            group_of_column[FIRST_CLASS_COLUMN:] = sorted(after_objectness, key=lambda part: part == "score")
        columns = [column for part in parts for column, group in enumerate(group_of_column) if group == part]
        return [anchor * len(group_of_column) + column for anchor in range(self.module.na) for column in columns]

    def class_rows(
        self, classes: Sequence[int | None], with_other_columns: bool = True
    ) -> list[tuple[Block, list[Any]]]:
        """Return each layer that scores classes, with the rows of its weight for these classes.

        A class of None gives a row of None. With `with_other_columns`, the rows of all that is not a class, such as
        the box, are listed too, in their places.
        """
        module = self.module
        if isinstance(self.block, heads.Classify):
            return [(self.block.output_layer(), list(classes))]
        if not self.is_anchored:
            return [(branch[-1], list(classes)) for branch in module.cv3]
        columns = [None if index is None else FIRST_CLASS_COLUMN + index for index in classes]
        if with_other_columns:
            columns = [*range(FIRST_CLASS_COLUMN), *columns, *range(FIRST_CLASS_COLUMN + module.nc, module.no)]
        rows = [
            None if column is None else anchor * module.no + column for anchor in range(module.na) for column in columns
        ]
        return [(conv, rows) for conv in module.m]

    def class_branches(self) -> list[Block]:
        """Return the modules that only score classes, which ultralytics can give a learning rate of their own."""
        return list(self.module.cv3.modules()) if isinstance(self.block, heads.AnchorFreeDetect) else []

    def run_as_in_training(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Run a live head's own code as in training, and return what its loss would get.

        Its children stay in the mode that they are in. The head itself is left in eval mode.
        """
        head_class: Any = type(self.module)
        self.module.training = True
        try:
            return list(tensors_in(head_class.forward(self.module, list(features))))
        finally:
            self.module.training = False

    # Changing its classes, levels and anchors, in place.

    def set_class_count(self, count: int) -> None:
        """Update a detector's counts of classes and columns, to match convolutions that were changed."""
        if self.is_detector:
            self.module.no = self.module.no - self.module.nc + count
            self.module.nc = count

    def keep_levels(self, levels: list[int]) -> None:
        """Keep only these levels, in this order."""
        module = self.module
        old_count = self.levels
        is_anchored = self.is_anchored
        for name in self.per_level_list_names:
            container = module._modules[name]
            setattr(module, name, type(container)([container[level] for level in levels]))
        per_level_attributes = ("stride", "anchors", "anchor_grid", "grid") if is_anchored else ("stride",)
        for name in per_level_attributes:
            value = getattr(module, name, None)
            if isinstance(value, Tensor) and len(value) == old_count:
                setattr(module, name, value[levels])
            elif isinstance(value, list) and len(value) == old_count:
                setattr(module, name, [value[level] for level in levels])
        module.nl = len(levels)
        if not is_anchored:
            self.clear_caches()

    def update_proto_width(self) -> None:
        """Update a segmenter's record of its prototype network's width, after that was pruned."""
        if self.masks:
            self.module.npr = self.module.proto.cv1.conv.out_channels

    def set_strides(self, strides: Tensor) -> None:
        """Set the strides of a head that was just built from a yaml, and convert its anchors from pixels to cells."""
        self.module.stride = strides
        if self.is_anchored:
            self.module.anchors = self.module.anchors / strides.view(-1, 1, 1)

    def set_anchors(self, pixels: Tensor) -> None:
        """Set the anchors from (levels, anchors, 2) sizes in pixels."""
        self.module.anchors = pixels / self.module.stride.to(pixels).view(-1, 1, 1)
        if self.stores_anchor_grid:
            self.module.anchor_grid = pixels.reshape(self.levels, 1, -1, 1, 1, 2).clone()

    def suppress_anchors(self, level: int, anchors: Sequence[int]) -> None:
        """Initialise these anchors of a level so that they detect nothing, but can be trained.

        They get zero weights, YOLOv5's initial class bias, and too little objectness to be counted. An anchor-free
        head has one candidate, whose class scores are suppressed if `anchors` is not empty.
        """
        level_modules = [self.module._modules[name][level] for name in self.per_level_list_names]
        if not self.is_anchored:
            if anchors:
                class_conv = self.module.cv3[level][-1]
                class_conv.weight.data.zero_()
                class_conv.bias.data.fill_(SUPPRESSED_LOGIT)
            return
        anchor_count = self.module.na
        columns = self.module.no
        bias = self._suppressed_bias()
        convs = [conv for part in level_modules if isinstance(part, nn.Module) for conv in part.modules()]
        for conv in convs:
            if isinstance(conv, nn.Conv2d) and conv.bias is not None and conv.out_channels == anchor_count * columns:
                conv.weight.data.unflatten(0, (anchor_count, columns))[list(anchors)] = 0
                conv.bias.data.view(anchor_count, columns)[list(anchors)] = bias.to(conv.bias)

    def _suppressed_bias(self) -> Tensor:
        """Return the bias, for each column, of an anchor that detects nothing."""
        classes = self.module.nc
        first_class = FIRST_CLASS_COLUMN + (self.extra_columns if self.classes_come_last else 0)
        bias = torch.zeros(self.module.no)
        bias[OBJECTNESS_COLUMN] = SUPPRESSED_LOGIT
        bias[first_class : first_class + classes] = math.log(0.6 / (classes - 0.99999))  # as in `_initialize_biases`
        return bias

    def adopt_convs(self, convs: Sequence[Any]) -> None:
        """Move into a v1.0 head the convolutions that were separate layers before it."""
        self.module.m = nn.ModuleList(convs)
        for conv in convs:
            for name in _LAYER_ATTRIBUTES:
                vars(conv).pop(name, None)

    # Changing what a copy of it returns, in place.

    def return_raw_outputs(self, original: "Head") -> None:
        """Make this copy of `original` return each level's raw map and any prototypes, or a classifier's logits."""
        if original.fork_probe:
            self._state["forward"] = self._run_fork_for_raw_outputs
            return
        assert original.block
        block = type(original.block)(self.module)
        if isinstance(block, heads.Detector):
            protos = self._protos()
            self._state["forward"] = lambda x: [*block.raw_maps(x), *(proto(x[0]) for proto in protos)]
        else:
            self._state["forward"] = lambda x: list(tensors_in(block.forward(x)))[-1:]

    def _protos(self) -> list[Block]:
        """Return a list that holds the prototype network, or is empty if the head does not segment."""
        return [self.module.proto] if self.masks else []

    def _run_fork_for_raw_outputs(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Return a fork's raw maps, with their channels in stock's order, and then any prototypes."""
        outputs = self.run_as_in_training(features)
        stock_order = self.channels_of(list(self.columns))
        maps = [heads.to_raw_map(level) for level in outputs[: self.levels]]
        if self.classes_come_last:
            maps = [level[:, stock_order] for level in maps]
        prototypes = outputs[-1:] if self.masks else []
        return maps + prototypes

    def return_split_outputs(self, original: "Head", groups: Sequence[Sequence[ColumnGroup]]) -> None:
        """Make this copy of `original` return, on each level, a raw map for each group, and then any prototypes.

        Each map comes from a convolution of its own. More than one group needs a stock head.
        """
        if len(groups) == 1:
            self.return_raw_outputs(original)
            return
        module = self.module
        protos = self._protos()
        branches_by_level: list[Any]
        if original.is_anchored:
            group_channels = [original.channels_of(group) for group in groups]
            branches_by_level = [[_select_filters(conv, channels) for channels in group_channels] for conv in module.m]
            module.m = nn.ModuleList(map(nn.ModuleList, branches_by_level))
        else:
            branches_by_level = list(zip(module.cv2, module.cv3, strict=True))

        def forward(x: Sequence[Tensor]) -> list[Tensor]:
            levels = zip(branches_by_level, x, strict=True)
            maps = [branch(features) for branches, features in levels for branch in branches]
            return maps + [proto(x[0]) for proto in protos]

        self._state["forward"] = forward

    def freeze_constants(self) -> None:
        """Keep an anchor-free head's DFL bins out of training. Any other module is left alone."""
        if "dfl" in self.module._modules:
            self.module.dfl.requires_grad_(False)

    def clear_export_flag(self) -> None:
        """Clear the `export` flag, which torch.hub's wrapper sets to drop the raw maps."""
        if self._state.get("export") is True:
            self.module.export = False

    # Fitting its state to the code that will run it, in place.

    def clear_caches(self, device: str = "cpu") -> None:
        """Clear a head's cached grids, which may be in fp16 or another release's. Any other module is left alone."""
        if self.stores_anchors and isinstance(self._state.get("grid"), list):
            self._state["grid"] = _empty_grids(len(self._state["grid"]), device)
            self._upgrade_state_for_its_class(device)
        if "dfl" in self.module._modules:
            self._state["shape"] = None

    def _upgrade_state_for_its_class(self, device: str) -> None:
        """Do what YOLOv5's loader does for a live head that older code saved. From v6.0, `anchor_grid` is a cache."""
        make_grid = getattr(type(self.module), "_make_grid", None)
        make_grid_code = getattr(make_grid, "__code__", None)
        if not make_grid_code:
            return
        self._state.setdefault("inplace", True)
        if "anchor_grid" in make_grid_code.co_varnames and self.stores_anchor_grid:
            del self.module.anchor_grid
            self._state["anchor_grid"] = _empty_grids(len(self._state["grid"]), device)

    def reset_grids(self) -> None:
        """Reset the cached grids before a file is written.

        Releases disagree on what a cached grid holds, and trust any that has the right size.
        """
        if not isinstance(self.block, heads.Detect) or self.is_for_ultralytics:
            return
        self.module.grid = _empty_grids(self.levels)
        if not self.stores_anchor_grid:
            # Later releases overwrite this list. Earlier ones decode with it, so it holds the real anchors.
            pixels = self.block.pixel_anchors()
            self.module.anchor_grid = [level.reshape(1, -1, 1, 1, 2).clone().cpu() for level in pixels]

    def adapt_state(self, anchor_grid_is_buffer: bool, for_ultralytics: bool) -> None:
        """Give it the state that another release's code expects. Releases up to v5.0 need `anchor_grid_is_buffer`."""
        module = self.module
        had_anchor_grid = self.stores_anchor_grid
        pixels = None
        if isinstance(self.block, heads.Detect):
            pixels = self.block.pixel_anchors().to(module.anchors.dtype)
        for name in ("detect", *heads.CACHED_GRIDS, *heads.EXPORT_STATE):
            if name in self._state or name in module._buffers:
                delattr(module, name)
        if pixels is None:
            return
        if had_anchor_grid:  # it, and not `anchors`, is what the old releases decoded with
            module.anchors = pixels / module.stride.to(pixels).view(-1, 1, 1)
        if anchor_grid_is_buffer:
            module.register_buffer("anchor_grid", pixels.reshape(module.nl, 1, module.na, 1, 1, 2).clone())
        else:
            self._state.setdefault("inplace", True)
        if self.masks and not for_ultralytics:
            module.detect = heads.detect_forward_reference()

    def match_release_of(self, other: "Head") -> None:
        """Give a stand-in that was just built from a yaml the class and state of the release that saved `other`."""
        self.module.__class__ = type(other.module)
        self.adapt_state(other.stores_anchor_grid, other.is_for_ultralytics)
        if other.may_be_from_v4:
            self._state.pop("inplace")
        if "export" in other._state:  # the first releases need it
            self.module.export = other.module.export
