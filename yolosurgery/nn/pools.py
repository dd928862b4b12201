"""Spatial pyramid pooling, with the pools side by side (SPP) or in a chain (SPPF)."""

from typing import Any

from torch import nn

from yolosurgery.nn.block import Block, ConvLike, as_pair
from yolosurgery.nn.convs import TWO_CONVS, build_conv
from yolosurgery.nn.row_types import PartBuilder, RowBody, RowWriter, to_row_size
from yolosurgery.nn.stock import (
    MapOrWidth,
    Stock,
    add_maps,
    concat_maps,
    is_a,
    is_flag,
    is_sequence_of,
    is_small_count,
    run_through,
)

_SPPF_STAGES = 3  # in YOLOv5, and by default in ultralytics


def make_max_pool(side: int) -> nn.MaxPool2d:
    """Create a max pool of stride 1 that keeps the size of its input."""
    return nn.MaxPool2d(side, 1, side // 2)


def regular_pool_size(module: Block) -> int | None:
    """Return a max pool's kernel size if it is regular: square, odd and size-keeping. Otherwise return None."""
    side = as_pair(module.kernel_size)[0]
    settings = (module.kernel_size, module.stride, module.padding, module.dilation)
    regular_settings = (side, 1, side // 2, 1)
    is_regular = list(map(as_pair, settings)) == list(map(as_pair, regular_settings))
    return side if is_regular and side % 2 else None


class Pyramid(Stock, is_base=True):
    """A Conv, max pools of growing windows, and a Conv on the concatenation of all their outputs."""

    cv1: ConvLike
    cv2: ConvLike

    def pools(self) -> list[Block]:
        """Return its max-pool modules."""
        raise NotImplementedError

    def windows(self) -> list[int | None]:
        """Return the receptive field of each pooled branch, or None for one whose pool is not regular."""
        raise NotImplementedError

    def adds_input(self) -> bool:
        """Return whether it has a residual, as only ultralytics' SPPF can."""
        return bool(getattr(self.module, "add", False))

    def free_widths(self) -> list[list[Block | None]]:
        return [[self.cv2.conv], [None, self.cv1.conv]]

    def label(self) -> str:
        sizes = [str(as_pair(module.kernel_size)[0]) for module in self.pools()]
        return f"{self.name} {','.join(sizes)}"


class SPP(Pyramid):
    """Spatial pyramid pooling with a pool for each window."""

    parts = {**TWO_CONVS, "m": is_sequence_of("MaxPool2d")}

    def pools(self) -> list[Block]:
        return list(self.m)

    def windows(self) -> list[int | None]:
        return [regular_pool_size(module) for module in self.m]

    def forward(self, x: MapOrWidth) -> MapOrWidth:
        reduced = run_through(x, self.cv1)
        pooled = [run_through(reduced, module) for module in self.m]
        return run_through(concat_maps(reduced, *pooled), self.cv2)

    @classmethod
    def build(cls, make: PartBuilder, c1: int, c2: int, k: Any = (5, 9, 13)) -> Block:
        hidden = c1 // 2
        cv1 = build_conv(make, c1, hidden)
        cv2 = build_conv(make, hidden * (len(k) + 1), c2)
        return make.block(cls, cv1=cv1, cv2=cv2, m=nn.ModuleList(map(make_max_pool, k)))

    def to_row(self, writer: RowWriter) -> RowBody:
        width = writer.written_width(self.cv2.conv.out_channels)
        sizes = [to_row_size(module.kernel_size) for module in self.m]
        return RowBody(writer.written_number(), "SPP", [width, sizes])


class SPPF(Pyramid):
    """Spatial pyramid pooling that applies one pool several times.

    ultralytics added a count `n` and a shortcut `add`, and gives cv1 no activation in rows that set them.
    """

    parts = {**TWO_CONVS, "m": is_a("MaxPool2d")}
    optional_parts = {"n": is_small_count, "add": is_flag}
    since = 6.0

    m: Block

    def stage_count(self) -> int:
        """Return how many times the pool is applied."""
        return getattr(self.module, "n", _SPPF_STAGES)

    def pools(self) -> list[Block]:
        return [self.m]

    def windows(self) -> list[int | None]:
        side = regular_pool_size(self.m)
        if side is None:
            return [None] * self.stage_count()
        return [stage * (side - 1) + 1 for stage in range(1, self.stage_count() + 1)]

    def forward(self, x: MapOrWidth) -> MapOrWidth:
        stages = [run_through(x, self.cv1)]
        for _ in range(self.stage_count()):
            stages.append(run_through(stages[-1], self.m))
        y = run_through(concat_maps(*stages), self.cv2)
        return add_maps(x, y) if self.adds_input() else y

    @classmethod
    def build(cls, make: PartBuilder, c1: int, c2: int, k: int = 5, *count_and_shortcut: Any) -> Block:
        count = _SPPF_STAGES
        ultralytics_parts = {}
        if count_and_shortcut:
            count = count_and_shortcut[0]
            shortcut = count_and_shortcut[1] if len(count_and_shortcut) > 1 else False
            ultralytics_parts = {"n": count, "add": bool(shortcut) and c1 == c2}
        hidden = c1 // 2
        cv1 = build_conv(make, c1, hidden, act=not count_and_shortcut)
        cv2 = build_conv(make, hidden * (count + 1), c2)
        return make.block(cls, cv1=cv1, cv2=cv2, m=make_max_pool(k), **ultralytics_parts)

    def to_row(self, writer: RowWriter) -> RowBody:
        old_row = writer.old_row
        count_and_shortcut = old_row.arguments[2:] if old_row.module == "SPPF" else []
        width = writer.written_width(self.cv2.conv.out_channels)
        return RowBody(writer.written_number(), "SPPF", [width, to_row_size(self.m.kernel_size), *count_and_shortcut])

    def structure(self) -> object:
        return super().structure(), self.stage_count(), self.adds_input()
