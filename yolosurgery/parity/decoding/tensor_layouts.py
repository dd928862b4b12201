"""Finding a detector's table of candidates in a runner's arrays, by their shapes alone.

The table is (batch, candidates, columns), finest level first. Exporters hand it over whole as rows, or as a
map for each level; with the columns together or apart; and with channels first or last.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, permutations, product

import torch
from torch import Tensor

from yolosurgery.backends.runner import ModelMetadata
from yolosurgery.data.images import Size
from yolosurgery.parity.decoding.prediction import DetectionLevel

Arrays = Mapping[str, Tensor]
_STRIDES = (4.0, 8.0, 16.0, 32.0, 64.0, 128.0)
_MOST_PIECES = 4


@dataclass(frozen=True)
class Columns:
    """How many columns each part of a candidate has."""

    box: int
    objectness: int
    classes: int
    masks: int
    extras: int

    @property
    def total(self) -> int:
        return self.box + self.objectness + self.classes + self.masks + self.extras

    def orders(self, widths: Sequence[int]) -> list[tuple[int, ...]]:
        """The orders in which pieces of these widths make up a candidate, each cut between two parts."""
        start = self.box + self.objectness
        cuts = {2, self.box, start, start + self.classes, start + self.extras, self.total}
        orders = permutations(range(len(widths))) if sum(widths) == self.total and len(widths) <= _MOST_PIECES else ()
        return [order for order in orders if cuts.issuperset(accumulate(widths[piece] for piece in order))]


@dataclass(frozen=True)
class TensorLayout:
    table: Callable[[Arrays, Size], tuple[Tensor, list[DetectionLevel]]]
    columns: Columns
    names: Sequence[str]  # of the arrays that it reads
    strides: Sequence[float]  # in the order that they come in
    noun: str  # "rows" or "heads"
    remarks: Mapping[str, bool]  # each with whether it is so
    is_apart: bool


def spatial_axes(array: Tensor, size: Size) -> list[int]:
    """The axes that could be the height of a feature map, with its width after it."""
    (height, width), shape = size, array.shape
    axes = range(1, array.ndim - 1) if array.ndim in (4, 5) and array.numel() else ()
    return [a for a in axes if height % shape[a] == 0 and height // shape[a] * shape[a + 1] == width]


def channels_first(array: Tensor, axis: int) -> Tensor:
    return array.movedim((axis, axis + 1), (-2, -1)).flatten(1, -3)


def _levels(strides: Sequence[float], anchors: int, size: Size) -> list[DetectionLevel]:
    return [DetectionLevel(stride, anchors, int(size[0] // stride), int(size[1] // stride)) for stride in strides]


def _finest_first(parts: Sequence[Tensor], levels: Sequence[DetectionLevel]) -> tuple[Tensor, list[DetectionLevel]]:
    order = sorted(range(len(levels)), key=lambda index: levels[index].stride)
    return torch.cat([parts[index] for index in order], 1), [levels[index] for index in order]


def _possible_columns(own: ModelMetadata, other: ModelMetadata, masks: int, box: int = 4) -> list[Columns]:
    counts = dict.fromkeys(filter(None, (own.classes, other.classes)))
    extras = dict.fromkeys((own.extras, other.extras))
    return [Columns(box, has, count, masks, more) for count, has, more in product(counts, (1, 0), extras)]


def _geometry(count: int, size: Size, own: ModelMetadata, other: ModelMetadata) -> tuple[list[float], int] | None:
    """The strides, and the anchors on each, that give `count` candidates."""
    known = [metadata.strides for metadata in (own, other) if metadata.strides]
    usual = [list(_STRIDES[first : first + levels]) for levels in (3, 4, 2, 1, 5) for first in (1, 0, 2, 3)]
    for strides in (*known, *usual):
        cells = sum(level.candidates for level in _levels(strides, 1, size))
        if cells and count % cells == 0 and count // cells in (range(65) if strides in known else (1, 2, 3, 4)):
            return strides, count // cells
    return None


def _rows_table(
    pieces: Sequence[tuple[str, bool]],
    join: int,
    strides: Sequence[float],
    anchors: int,
    is_by_cell: bool,
    arrays: Arrays,
    size: Size,
) -> tuple[Tensor, list[DetectionLevel]]:
    parts = [arrays[name].transpose(1, 2) if is_transposed else arrays[name] for name, is_transposed in pieces]
    table, levels = torch.cat(parts, join) if len(parts) > 1 else parts[0], _levels(strides, anchors, size)
    if sum(level.candidates for level in levels) != table.shape[1]:
        return table, []
    if not is_by_cell and list(strides) == sorted(strides):
        return table, levels
    parts = list(table.split([level.candidates for level in levels], 1))
    if is_by_cell:
        parts = [part.unflatten(1, (-1, anchors)).transpose(1, 2).flatten(1, 2) for part in parts]
    return _finest_first(parts, levels)


def _ways_to_join(arrays: Arrays) -> Iterator[tuple[list[tuple[str, bool]], int, int, list[int]]]:
    """The arrays, each with whether it is transposed; the axis to join them on; the rows; and each one's columns."""
    shapes = {name: tuple(array.shape[1:]) for name, array in arrays.items()}
    for count in sorted(set(next(iter(shapes.values()))), reverse=True):
        if all(count in shape for shape in shapes.values()):
            widths = [shape[shape[0] == count] for shape in shapes.values()]
            yield [(name, shape[0] != count) for name, shape in shapes.items()], 2, count, widths
    if len(shapes) > 1 and len(widths := list({shape[1] for shape in shapes.values()})) == 1:  # one for each level
        longest_first = sorted(shapes, key=lambda name: -shapes[name][0])
        yield [(name, False) for name in longest_first], 1, sum(shape[0] for shape in shapes.values()), widths


def in_rows(arrays: Arrays, size: Size, own: ModelMetadata, other: ModelMetadata, masks: int) -> Iterator[TensorLayout]:
    """From arrays of three dimensions. The usual arrangement comes first."""
    for pieces, join, count, widths in _ways_to_join(arrays) if arrays else ():
        geometry, is_transposed = _geometry(count, size, own, other), pieces[0][1]
        possible = _possible_columns(own, other, masks)
        if not possible and sum(widths) > 5 - is_transposed + masks:  # neither side says how many classes there are
            possible = [Columns(4, int(not is_transposed), sum(widths) - 5 + is_transposed - masks, masks, 0)]
        columns = next((columns for columns in possible if columns.orders(widths)), None)
        if columns is None or (geometry is None and columns.classes != own.classes):
            continue
        if widths == [count] and not columns.objectness:  # a square table: those without objectness come transposed
            pieces, is_transposed = [(pieces[0][0], True)], True
        strides, anchors = geometry or ([], 0)
        sequences = [strides] if join == 1 or len(strides) < 2 else [strides, strides[::-1]]
        groupings = (False, True) if anchors > 1 else (False,)
        for order, sequence, is_by_cell in product(columns.orders(widths), sequences, groupings):
            ordered = pieces if join == 1 else [pieces[piece] for piece in order]
            coming = sorted(sequence) if join == 1 else sequence
            remarks = {
                "transposed": is_transposed,
                "one output for each level": join == 1,
                "columns apart": len(widths) > 1,
                "anchors side by side": is_by_cell,
            }
            table = partial(_rows_table, ordered, join, coming, anchors, is_by_cell)
            yield TensorLayout(table, columns, list(arrays), coming, "rows", remarks, len(widths) > 1)
        return


def _maps_table(
    groups: Sequence[Sequence[str]], axis: int, anchors: int, is_stacked: bool, arrays: Arrays, size: Size
) -> tuple[Tensor, list[DetectionLevel]]:
    parts, levels = [], []
    for names in groups:
        pieces = [channels_first(arrays[name], axis) for name in names]
        pieces = [torch.cat(pieces, 1)] if is_stacked else pieces
        whole = torch.cat([piece.unflatten(1, (anchors, -1)) for piece in pieces], 2)
        parts.append(whole.permute(0, 1, 3, 4, 2).flatten(1, 3))
        levels.append(DetectionLevel(size[0] / whole.shape[3], anchors, whole.shape[3], whole.shape[4]))
    return _finest_first(parts, levels)


def in_maps(arrays: Arrays, size: Size, own: ModelMetadata, other: ModelMetadata, masks: int) -> Iterator[TensorLayout]:
    """From a map, or several, for each level. Decoding them takes anchors or bins, from either side."""
    decoder = next(
        (metadata for metadata in (own, other) if metadata.anchors is not None or metadata.bins is not None), None
    )
    if decoder is None or len({array.ndim for array in arrays.values()}) != 1:
        return
    anchors = 1 if decoder.anchors is None else decoder.anchors.shape[1]
    box = 4 if decoder.bins is None else 4 * len(decoder.bins)
    possible = [c for c in _possible_columns(own, other, masks, box) if c.objectness == (decoder.bins is None)]
    common = set.intersection(*(set(spatial_axes(array, size)) for array in arrays.values()))
    for axis, columns in product(sorted(common, key=lambda axis: axis != 2), possible):
        channels = {name: channels_first(array, axis).shape[1] for name, array in arrays.items()}
        strides = {name: size[0] / array.shape[axis] for name, array in arrays.items()}
        groups = [[name] for name in arrays]
        if set(channels.values()) != {anchors * columns.total}:
            groups = [[name for name in arrays if strides[name] == s] for s in dict.fromkeys(strides.values())]
        if len({tuple(channels[name] for name in names) for names in groups}) > 1:  # a converter has shuffled them
            groups = [sorted(names, key=lambda name: channels[name]) for names in groups]
        widths = {tuple(channels[name] / anchors for name in names) for names in groups}
        if len(widths) > 1 or not all(width.is_integer() for width in min(widths)):
            continue
        is_apart = len(groups[0]) > 1
        remarks = {"channels last": axis == 1, "their convolutions apart": is_apart}
        # Keypoint forks stack the channels of their two convolutions, and only then tell the anchors apart.
        stackings = (False, True) if is_apart and columns.extras else (False,)
        for order, is_stacked in product(columns.orders([int(width) for width in min(widths)]), stackings):
            table = partial(_maps_table, [[names[n] for n in order] for names in groups], axis, anchors, is_stacked)
            coming = [strides[names[0]] for names in groups]
            yield TensorLayout(table, columns, list(arrays), coming, "heads", remarks, is_apart)


def _as_grid(array: Tensor, size: Size) -> Tensor | None:
    """Return (batch, anchors, cells, columns) with its cells as a grid, if some stride gives that many."""
    stride = round(math.sqrt(size[0] * size[1] / array.shape[2]))
    if stride not in _STRIDES or (size[0] // stride) * (size[1] // stride) != array.shape[2]:
        return None
    return array.unflatten(2, (size[0] // stride, size[1] // stride))


def _as_grids(arrays: Arrays, size: Size) -> dict[str, Tensor]:
    grids = {name: _as_grid(array, size) for name, array in arrays.items() if array.ndim == 4}
    return {name: grid for name, grid in grids.items() if grid is not None}


def _anchor_rows_table(of_grids: TensorLayout, arrays: Arrays, size: Size) -> tuple[Tensor, list[DetectionLevel]]:
    return of_grids.table(_as_grids(arrays, size), size)


def in_anchor_rows(
    arrays: Arrays, size: Size, own: ModelMetadata, other: ModelMetadata, masks: int
) -> Iterator[TensorLayout]:
    """From (batch, anchors, cells, columns) for each level, as ncnn's guides export it."""
    grids = _as_grids(arrays, size)
    for found in in_maps(grids, size, own, other, masks) if grids else ():
        remarks = {**found.remarks, "each as anchors × cells × columns": True}
        yield replace(found, table=partial(_anchor_rows_table, found), remarks=remarks)
