"""Spatial pyramid pooling, side by side (SPP) or in a chain (SPPF)."""

from itertools import accumulate
from typing import Any

from torch import nn

from yolosurgery.nn.block import Block, pair
from yolosurgery.nn.convs import TWO_CONVS, conv
from yolosurgery.nn.rows import Builder, Speller, size
from yolosurgery.nn.stock import Flow, Stock, a, added, flag, run_of, small, stacked, through


def pool(side: int) -> nn.MaxPool2d:
    return nn.MaxPool2d(side, 1, side // 2)


def window(module: Block) -> int | None:
    """The size of a max pool that is square, odd and keeps the size of its input."""
    side = pair(module.kernel_size)[0]
    settings = (module.kernel_size, module.stride, module.padding, module.dilation)
    is_regular = list(map(pair, settings)) == list(map(pair, (side, 1, side // 2, 1)))
    return side if is_regular and side % 2 else None


class Pyramid(Stock, is_base=True):
    def pools(self) -> list[Block]:
        raise NotImplementedError

    def windows(self) -> list[int | None]:
        """What each pooled branch sees. None for a pool that is not regular."""
        raise NotImplementedError

    def adds_input(self) -> bool:
        return bool(getattr(self.module, "add", False))

    def free_widths(self) -> list[list[Block | None]]:
        return [[self.cv2.conv], [None, self.cv1.conv]]

    def label(self) -> str:
        return f"{self.name} {','.join(str(pair(part.kernel_size)[0]) for part in self.pools())}"


class SPP(Pyramid):
    parts = {**TWO_CONVS, "m": run_of("MaxPool2d")}

    def pools(self) -> list[Block]:
        return list(self.m)

    def windows(self) -> list[int | None]:
        return list(map(window, self.m))

    def forward(self, x: Flow) -> Flow:
        reduced = through(x, self.cv1)
        return through(stacked(reduced, *(through(reduced, part) for part in self.m)), self.cv2)

    @classmethod
    def build(cls, make: Builder, c1: int, c2: int, k: Any = (5, 9, 13)) -> Block:
        convs = {"cv1": conv(make, c1, c1 // 2), "cv2": conv(make, c1 // 2 * (len(k) + 1), c2)}
        return make.block(cls, **convs, m=nn.ModuleList(map(pool, k)))

    def spell(self, write: Speller) -> tuple[int, str, list[Any]]:
        return write.count(), "SPP", [write.width(self.cv2.conv.out_channels), [size(p.kernel_size) for p in self.m]]


class SPPF(Pyramid):
    """ultralytics added a count `n` and a shortcut `add`, and gives cv1 no activation in rows that set them."""

    parts, optional, since = {**TWO_CONVS, "m": a("MaxPool2d")}, {"n": small, "add": flag}, 6.0

    def pools(self) -> list[Block]:
        return [self.m]

    def stages(self) -> range:
        return range(1, getattr(self.module, "n", 3) + 1)

    def windows(self) -> list[int | None]:
        side = window(self.m)
        return [side and stage * (side - 1) + 1 for stage in self.stages()]

    def forward(self, x: Flow) -> Flow:
        maps = accumulate(self.stages(), lambda last, _: through(last, self.m), initial=through(x, self.cv1))
        y = through(stacked(*maps), self.cv2)
        return added(x, y) if self.adds_input() else y

    @classmethod
    def build(cls, make: Builder, c1: int, c2: int, k: int = 5, *later: Any) -> Block:
        count, shortcut = (*later, False)[:2] if later else (3, False)
        convs = {"cv1": conv(make, c1, c1 // 2, act=not later), "cv2": conv(make, c1 // 2 * (count + 1), c2)}
        extras = {"n": count, "add": bool(shortcut) and c1 == c2} if later else {}
        return make.block(cls, **convs, m=pool(k), **extras)

    def spell(self, write: Speller) -> tuple[int, str, list[Any]]:
        later = write.former[2][2:] if write.former[1] == "SPPF" else []
        return write.count(), "SPPF", [write.width(self.cv2.conv.out_channels), size(self.m.kernel_size), *later]

    def structure(self) -> object:
        return super().structure(), self.stages(), self.adds_input()
