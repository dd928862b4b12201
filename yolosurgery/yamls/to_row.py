"""Writing the row that would build a given layer. The row is a proposal: the caller builds it to find out."""

import math
from collections.abc import Sequence
from typing import Any

from yolosurgery.nn.block import Block, is_count, layer_blocks
from yolosurgery.nn.row_types import RowBody, RowWriter
from yolosurgery.nn.stock import as_stock
from yolosurgery.yamls.parser import Parser, Row, module_name

_ANCHORS_PER_LEVEL = 3


class LayerRowWriter(RowWriter):
    """Writes a layer's row for one parser, preferring the numbers of `old_row`, which stood in the layer's place."""

    def __init__(self, parser: Parser, old_row: Row, layer: Block) -> None:
        self.builder = parser.builder
        self.old_row = RowBody(number=old_row[1], module=module_name(old_row), arguments=old_row[3])
        self._parser = parser
        self._source = old_row[0]
        self._old_kind = parser.kind_of_row(old_row)
        self._blocks = layer_blocks(layer)

    def written_width(self, channels: int, preferred: Sequence[Any] = ()) -> int:
        builder = self._parser.builder
        candidates = list(preferred)
        if not preferred and self._old_kind and self._old_kind.is_scaled(builder.dialect.release):
            candidates = self.old_row.arguments[:1]
        exact = math.floor(channels / builder.width_multiple + 1e-9)
        # A multiple of the anchor count would stay unscaled for some number of classes, and fine-tuning
        # may choose that number. Widths round up, so one less gives the same layer.
        may_stay_unscaled = not builder.dialect.is_ultralytics and exact % _ANCHORS_PER_LEVEL == 0
        if may_stay_unscaled and builder.width_multiple != 1:
            candidates.append(exact - 1)
        candidates += [exact, exact - 1, channels]
        return next(
            (width for width in candidates if is_count(width) and builder.scaled_width(width) == channels), exact
        )

    def written_number(self, follows_depth: bool = False) -> int:
        repeats = len(self._blocks)
        keeps_old_number = follows_depth and self._old_kind and self._old_kind.takes_count
        if repeats == 1 and not keeps_old_number:
            return 1
        return self.written_count(repeats)

    def written_count(self, count: int) -> int:
        estimate = round(count / self._parser.depth_multiple)
        for number in (self.old_row.number, estimate, estimate + 1, estimate - 1):
            if number > 0 and self._parser.scaled_count(number) == count:
                return number
        return count

    def write_row(self) -> Row:
        """Return the layer's row, with the old row's `from`. A layer that is not stock keeps the old row."""
        block = as_stock(self._blocks[0])
        body = block.to_row(self) if block else self.old_row
        return [self._source, *body]
