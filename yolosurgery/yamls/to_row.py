"""The row that would build a given layer. It is a proposal: the caller builds it to find out."""

import math
from collections.abc import Sequence
from typing import Any

from yolosurgery.nn.block import Block, is_count, members
from yolosurgery.nn.stock import as_stock
from yolosurgery.yamls.parser import Parser, Row, module_name


class Speller:
    """Chooses the numbers for `layer`'s row. It prefers those of `former`, the row that stood in its place."""

    def __init__(self, parser: Parser, former: Row, layer: Block) -> None:
        self.make, self.former = parser.make, (former[1], module_name(former), former[3])
        self._parser, self._origin = parser, former[0]
        self._former_kind, self._blocks = parser.kind(former), members(layer)

    def width(self, channels: int, former: Sequence[Any] = ()) -> int:
        """A written width that scales to `channels`."""
        make = self.make
        if self._former_kind and self._former_kind.is_scaled(make.dialect.release):
            former = former or self.former[2][:1]
        exact = math.floor(channels / make.width_multiple + 1e-9)
        # A multiple of the anchor count would stay unscaled for some number of classes, and fine-tuning
        # may choose that number. Widths round up, so one less gives the same layer.
        is_risky = make.width_multiple != 1 and not make.dialect.is_ultralytics and exact % 3 == 0
        candidates = [*former, *([exact - 1] if is_risky else []), exact, exact - 1, channels]
        return next((w for w in candidates if is_count(w) and make.scaled_width(w) == channels), exact)

    def count(self, follows_depth: bool = False) -> int:
        """With `follows_depth`, one block keeps the number of a row that held such blocks, for deeper models' sake."""
        repeats = len(self._blocks)
        if repeats == 1 and not (follows_depth and self._former_kind and self._former_kind.takes_count):
            return 1
        guess = round(repeats / self._parser.depth)
        candidates = (self.former[0], guess, guess + 1, guess - 1)
        return next((n for n in candidates if n > 0 and self._parser.scaled_count(n) == repeats), repeats)

    def row(self) -> Row:
        block = as_stock(self._blocks[0])
        return [self._origin, *(block.spell(self) if block else self.former)]
