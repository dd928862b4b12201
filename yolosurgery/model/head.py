"""A model's last layer. Nothing else looks at a head's attributes."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor, nn

from yolosurgery.nn import family, heads
from yolosurgery.nn.block import Block, has_shape, is_count, tensors_in
from yolosurgery.nn.class_probes import ForkHead, probe_of
from yolosurgery.nn.stock import Stock, as_stock, kind_of
from yolosurgery.results import Task

QUIET = -7.0  # a logit whose score is under 0.001, the least that val.py counts
Part = Literal["box", "score", "extra", "mask"]  # of a candidate's columns. The scores start with any objectness


def _some_filters(conv: Block, rows: list[int]) -> Block:
    bias = None if conv.bias is None else nn.Parameter(conv.bias[rows], False)
    return family.convolution(nn.Parameter(conv.weight[rows], False), bias, conv.stride, conv.padding)


class Head:
    def __init__(self, module: Block) -> None:
        self.module, self._state = module, vars(module)

    @cached_property
    def block(self) -> Stock | None:
        """None unless it is stock."""
        return as_stock(self.module)

    @property
    def own(self) -> ForkHead | None:
        """What a fork's head was shown to do. It runs in its own code."""
        return probe_of(self.module).head

    @property
    def is_detector(self) -> bool:
        return isinstance(self.block, heads.Detector) or self.own is not None

    @property
    def is_anchored(self) -> bool:
        return isinstance(self.block, heads.Detect) or self.own is not None

    @property
    def is_for_ultralytics(self) -> bool:
        """Whether its output is in that package's layout."""
        return isinstance(self.block, heads.AnchorDetect | heads.AnchorFreeDetect | heads.SoftmaxClassify)

    @property
    def has_anchors(self) -> bool:
        """True of a fork's head too, if it keeps YOLOv5's counts, strides and anchors."""
        levels, count, classes, columns = (self._state.get(name) for name in ("nl", "na", "nc", "no"))
        stored = self.module._buffers.get("anchor_grid")
        return (
            all(map(is_count, (levels, count, classes, columns)))
            and has_shape(self.module._buffers.get("anchors"), levels, count, 2)
            and has_shape(self._state.get("stride"), levels)
            and (stored is None or stored.numel() == self.module.anchors.numel())
        )

    @property
    def has_own_convs(self) -> bool:
        """v1.0 keeps a detector's convolutions as layers of their own."""
        return bool(self.module._modules) or not (self.is_anchored or self.stores_anchor_grid)

    @property
    def stores_anchors(self) -> bool:
        return "anchors" in self.module._buffers

    @property
    def stores_anchor_grid(self) -> bool:
        """As releases up to v5.0 do."""
        return "anchor_grid" in self.module._buffers

    @property
    def may_be_of_v4(self) -> bool:
        """The `inplace` flag came between v5.0 and v6.0."""
        return self.stores_anchor_grid and "inplace" not in self._state

    @property
    def task(self) -> Task:
        if self.is_detector:
            return "segment" if self.masks else "detect"
        return "classify" if isinstance(self.block, heads.Classify) else "unknown"

    @property
    def classes(self) -> int | None:
        if isinstance(self.block, heads.Classify):
            return len(self.block.last().weight) if kind_of(self.block.last()) else None
        return self.module.nc if self.is_detector or self.has_anchors else None

    @property
    def levels(self) -> int:
        return self.module.nl

    @property
    def strides(self) -> list[float]:
        return self.module.stride.tolist() if self.is_detector or self.has_anchors else []

    @property
    def stride_tensor(self) -> Tensor:
        """Which a root shares with its head."""
        return self.module.stride

    @property
    def anchors(self) -> Tensor | None:
        """(levels, anchors, 2) in pixels, as its own release decodes."""
        return heads.Detect(self.module).pixel_anchors() if self.has_anchors else None

    @property
    def later_anchors(self) -> Tensor | None:
        """As v6.0 and later decode. An old file stores both."""
        return heads.Detect(self.module).scaled_anchors() if self.has_anchors else None

    @property
    def bins(self) -> Tensor | None:
        """The distances that an anchor-free head chooses among."""
        is_anchor_free = isinstance(self.block, heads.AnchorFreeDetect)
        return self.module.dfl.conv.weight.detach().flatten().float() if is_anchor_free else None

    @property
    def masks(self) -> int:
        return self.module.nm if "proto" in self.module._modules and is_count(self._state.get("nm")) else 0

    @property
    def extras(self) -> int:
        """A fork's further columns, such as landmarks."""
        return max(self.module.no - 5 - self.module.nc - self.masks, 0) if self.has_anchors else 0

    @property
    def columns(self) -> dict[Part, int]:
        """How many of each a detector's convolutions give for one candidate, in stock's order."""
        if self.bins is not None:
            return {"box": 4 * len(self.bins), "score": self.module.nc}
        columns: dict[Part, int] = {"box": 4, "score": 1 + self.module.nc, "extra": self.extras, "mask": self.masks}
        return {part: count for part, count in columns.items() if count}

    @property
    def classes_come_last(self) -> bool:
        """Some forks put their extra columns between the objectness and the classes."""
        return bool(self.own and self.own.classes_come_last)

    def channels_of(self, parts: Sequence[Part]) -> list[int]:
        """In an anchored head's map: for each anchor in turn, those of these parts."""
        kinds = [part for part, count in self.columns.items() for _ in range(count)]
        if self.classes_come_last:
            kinds[5:] = sorted(kinds[5:], key=lambda part: part == "score")
        columns = [column for part in parts for column, kind in enumerate(kinds) if kind == part]
        return [anchor * len(kinds) + column for anchor in range(self.module.na) for column in columns]

    def training_outputs(self, features: Sequence[Tensor]) -> list[Tensor]:
        """What a live head's own code gives its loss. Its parts stay in the mode that they are in."""
        self.module.training = True
        try:
            return list(tensors_in(type(self.module).forward(self.module, list(features))))  # type: ignore[attr-defined]
        finally:
            self.module.training = False

    @property
    def candidates_per_cell(self) -> int:
        return self.module.na if self.is_anchored else 1

    @property
    def input_widths(self) -> list[int]:
        """The channels that it takes on each level, if its weights say."""
        branches = self.block.branches() if isinstance(self.block, heads.Detector) else ()
        return list(map(heads.input_width, branches))

    def class_rows(self, classes: Sequence[int | None], with_the_rest: bool = True) -> list[tuple[Block, list[Any]]]:
        """Each layer that scores classes, with its rows for these and for all that is no class. None stays None."""
        head = self.module
        if isinstance(self.block, heads.Classify):
            return [(self.block.last(), list(classes))]
        if not self.is_anchored:
            return [(branch[-1], list(classes)) for branch in head.cv3]
        columns = [None if index is None else 5 + index for index in classes]
        columns = [*range(5), *columns, *range(5 + head.nc, head.no)] if with_the_rest else columns
        rows = [None if n is None else anchor * head.no + n for anchor in range(head.na) for n in columns]
        return [(conv, rows) for conv in head.m]

    @property
    def listed_anchors(self) -> list[list[float]]:
        """As a yaml gives them."""
        levels = [] if self.anchors is None else self.anchors.flatten(1).tolist()
        return [[int(side) if side.is_integer() else side for side in level] for level in levels]

    @property
    def level_parts(self) -> list[str]:
        """The names of its lists that have a module or a parameter for each level."""
        lists = (nn.ModuleList, nn.ParameterList)
        return [
            name for name, part in self.module._modules.items() if isinstance(part, lists) and len(part) == self.levels
        ]

    def class_branches(self) -> list[Block]:
        """The modules that do nothing but score classes, which ultralytics can train at a rate of their own."""
        return list(self.module.cv3.modules()) if isinstance(self.block, heads.AnchorFreeDetect) else []

    # What follows changes the head in place.

    def set_class_count(self, count: int) -> None:
        if self.is_detector:
            self.module.no, self.module.nc = self.module.no - self.module.nc + count, count

    def keep_levels(self, levels: list[int]) -> None:
        head, count, is_anchored = self.module, self.levels, self.is_anchored
        for name in self.level_parts:
            setattr(head, name, type(head._modules[name])([head._modules[name][level] for level in levels]))
        for name in ("stride", "anchors", "anchor_grid", "grid") if is_anchored else ("stride",):
            value = getattr(head, name, None)
            if isinstance(value, Tensor | list) and len(value) == count:
                setattr(head, name, value[levels] if isinstance(value, Tensor) else [value[n] for n in levels])
        head.nl = len(levels)
        if not is_anchored:
            self.forget_caches()

    def recount(self) -> None:
        """After its convolutions were narrowed."""
        if self.masks:
            self.module.npr = self.module.proto.cv1.conv.out_channels

    def set_strides(self, strides: Tensor) -> None:
        """For a head just built from a yaml, whose anchors are still in pixels."""
        self.module.stride = strides
        if self.is_anchored:
            self.module.anchors = self.module.anchors / strides.view(-1, 1, 1)

    def set_anchors(self, pixels: Tensor) -> None:
        self.module.anchors = pixels / self.module.stride.to(pixels).view(-1, 1, 1)
        if self.stores_anchor_grid:
            self.module.anchor_grid = pixels.reshape(self.levels, 1, -1, 1, 1, 2).clone()

    def take_form_of(self, other: "Head") -> None:
        """For a stand-in just built from a yaml: the class and the state that the release of `other` has."""
        self.module.__class__ = type(other.module)
        self.restate(other.stores_anchor_grid, other.is_for_ultralytics)
        if other.may_be_of_v4:
            self._state.pop("inplace")
        if "export" in other._state:  # the first releases need it
            self.module.export = other.module.export

    def silence(self, level: int, anchors: Sequence[int]) -> None:
        """Start these as YOLOv5 does, but with no weights and too little objectness to be counted."""
        parts = [self.module._modules[name][level] for name in self.level_parts]
        if not self.is_anchored:
            for conv in [self.module.cv3[level][-1]] if anchors else ():
                conv.weight.data.zero_()
                conv.bias.data.fill_(QUIET)
            return
        count, columns, classes = self.module.na, self.module.no, self.module.nc
        start = torch.zeros(columns)
        start[4], start[5 + self.extras * self.classes_come_last :][:classes] = (
            QUIET,
            math.log(0.6 / (classes - 0.99999)),
        )
        convs = (conv for part in parts if isinstance(part, nn.Module) for conv in part.modules())
        for conv in convs:
            if isinstance(conv, nn.Conv2d) and conv.bias is not None and conv.out_channels == count * columns:
                conv.weight.data.unflatten(0, (count, columns))[list(anchors)] = 0
                conv.bias.data.view(count, columns)[list(anchors)] = start.to(conv.bias)

    def take_convs(self, convs: Sequence[Any]) -> None:
        self.module.m = nn.ModuleList(convs)
        for conv, label in product(convs, ("i", "f", "type", "np")):  # they were layers
            vars(conv).pop(label, None)

    def stop_decoding(self, original: "Head") -> None:
        """For a copy of `original`: it returns each level's raw map, then any prototypes; or else its logits alone."""
        if original.own:
            self._state["forward"] = self._own_raw_outputs
            return
        assert original.block
        block, masks = type(original.block)(self.module), [self.module.proto] if self.masks else []
        if isinstance(block, heads.Detector):
            self._state["forward"] = lambda x: [*block.raw_maps(x), *(proto(x[0]) for proto in masks)]
        else:
            self._state["forward"] = lambda x: list(tensors_in(block.forward(x)))[-1:]

    def _own_raw_outputs(self, features: Sequence[Tensor]) -> list[Tensor]:
        outputs, channels = self.training_outputs(features), self.channels_of(list(self.columns))
        maps = list(map(heads.as_map, outputs[: self.levels]))
        return [
            *(level[:, channels] if self.classes_come_last else level for level in maps),
            *outputs[-1:] * bool(self.masks),
        ]

    def end_in_parts(self, original: "Head", groups: Sequence[Sequence[Part]]) -> None:
        """As `stop_decoding`, but each level of a stock head gives a map for each group, from its own convolution."""
        if len(groups) == 1:
            return self.stop_decoding(original)
        head, masks = self.module, [self.module.proto] if self.masks else []
        if original.is_anchored:
            rows = list(map(original.channels_of, groups))
            levels: list[Any] = [[_some_filters(conv, chosen) for chosen in rows] for conv in head.m]
            head.m = nn.ModuleList(map(nn.ModuleList, levels))
        else:
            levels = list(zip(head.cv2, head.cv3, strict=True))
        self._state["forward"] = lambda x: [
            *(branch(features) for level, features in zip(levels, x, strict=True) for branch in level),
            *(proto(x[0]) for proto in masks),
        ]
        return None

    def freeze_constants(self) -> None:
        if "dfl" in self.module._modules:
            self.module.dfl.requires_grad_(False)

    def stop_exporting(self) -> None:
        """torch.hub's wrapper sets this flag, to drop the raw maps."""
        if self._state.get("export") is True:
            self.module.export = False

    def forget_caches(self, device: str = "cpu") -> None:
        """A live head's cached grid may be in fp16, or another release's. Any other module is left alone."""
        if self.stores_anchors and isinstance(self._state.get("grid"), list):
            self._state["grid"] = [torch.zeros(1, device=device) for _ in self._state["grid"]]
            self._fit_to_its_code(device)
        if "dfl" in self.module._modules:
            self._state["shape"] = None

    def _fit_to_its_code(self, device: str) -> None:
        """What YOLOv5's own loader does for a head that older code saved. From v6.0, `anchor_grid` is a cache."""
        make_grid = getattr(getattr(type(self.module), "_make_grid", None), "__code__", None)
        if make_grid:
            self._state.setdefault("inplace", True)
        if make_grid and "anchor_grid" in make_grid.co_varnames and self.stores_anchor_grid:
            del self.module.anchor_grid
            self._state["anchor_grid"] = [torch.zeros(1, device=device) for _ in self._state["grid"]]

    def reset_grids(self) -> None:
        """For a file. Releases disagree on what a cached grid holds, and trust any that has the right size."""
        if not isinstance(self.block, heads.Detect) or self.is_for_ultralytics:
            return
        self.module.grid = [torch.zeros(1) for _ in range(self.levels)]
        if not self.stores_anchor_grid:
            # Later releases overwrite this list. Earlier ones decode with it, so it holds the real anchors.
            self.module.anchor_grid = [n.reshape(1, -1, 1, 1, 2).clone().cpu() for n in self.block.pixel_anchors()]

    def restate(self, anchor_grid_is_buffer: bool, for_ultralytics: bool) -> None:
        """Give it the state that another release's code expects."""
        head, block, stored_grid = self.module, self.block, self.stores_anchor_grid
        pixels = block.pixel_anchors().to(head.anchors.dtype) if isinstance(block, heads.Detect) else None
        for cache in ("detect", *heads.CACHED_GRIDS, *heads.EXPORT_STATE):
            if cache in self._state or cache in head._buffers:
                delattr(head, cache)
        if pixels is None:
            return
        if stored_grid:  # it, and not `anchors`, is what the old releases decoded with
            head.anchors = pixels / head.stride.to(pixels).view(-1, 1, 1)
        if anchor_grid_is_buffer:
            head.register_buffer("anchor_grid", pixels.reshape(head.nl, 1, head.na, 1, 1, 2).clone())
        else:
            self._state.setdefault("inplace", True)
        if self.masks and not for_ultralytics:
            head.detect = heads.detect_forward()
