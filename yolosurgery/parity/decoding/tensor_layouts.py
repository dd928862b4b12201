"""Finding a detector's table of candidates in a runner's output arrays, from their shapes alone.

The table is (batch, candidates, columns), with the finest level first. Exporters hand it over in three forms:

    rows          (batch, candidates, columns) or its transpose: whole, split by columns, or split by level
    maps          one or more feature maps for each level, with the channels first or last
    anchor rows   (batch, anchors, cells, columns) for each level

Shapes are often ambiguous, so each `find_*` function yields every tensor layout that fits, the usual one first. Each
takes `metadata`, of the model whose arrays these are, and `peer_metadata`, of the model that it is compared with. The
peer supplies what a file does not record, such as its number of classes.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, permutations, product
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from yolosurgery.backends.runner import ModelMetadata
from yolosurgery.data.images import Size
from yolosurgery.parity.decoding.prediction import DetectionLevel

Arrays = Mapping[str, Tensor]
OutputForm = Literal["rows", "heads"]  # a flat list of candidates, or a grid for each level

BOX_COLUMNS = 4
_STRIDES = (4.0, 8.0, 16.0, 32.0, 64.0, 128.0)
# Runs of consecutive strides, the likeliest first: three levels before four, and starting at 8 before starting at 4.
_USUAL_STRIDE_SETS = [list(_STRIDES[first : first + levels]) for levels in (3, 4, 2, 1, 5) for first in (1, 0, 2, 3)]
_MAX_ANCHORS_FOR_KNOWN_STRIDES = 64
_MAX_ANCHORS_FOR_GUESSED_STRIDES = 4
_MAX_PIECES = 4  # arrays that the columns may be split over


class CandidateTable(NamedTuple):
    """A detector's output in the common order, but not yet decoded."""

    values: Tensor  # (batch, candidates, columns)
    levels: list[DetectionLevel]  # finest first; empty if they are not known


@dataclass(frozen=True)
class Columns:
    """The number of columns in each part of a candidate."""

    box: int  # 4, or 4 × bins for a raw anchor-free head
    objectness: int  # 1 or 0
    classes: int
    masks: int
    extras: int

    @property
    def total(self) -> int:
        """The number of columns in a whole candidate."""
        return self.box + self.objectness + self.classes + self.masks + self.extras

    def piece_orders(self, widths: Sequence[int]) -> list[tuple[int, ...]]:
        """Return each order in which pieces of these widths make up a candidate, with every cut between two parts."""
        if sum(widths) != self.total or len(widths) > _MAX_PIECES:
            return []
        after_centre = 2
        after_objectness = self.box + self.objectness
        allowed_cuts = {
            after_centre,
            self.box,
            after_objectness,
            after_objectness + self.classes,
            after_objectness + self.extras,  # for forks that put their extra columns before the classes
            self.total,
        }
        return [
            order
            for order in permutations(range(len(widths)))
            if allowed_cuts.issuperset(accumulate(widths[piece] for piece in order))
        ]


@dataclass(frozen=True)
class TensorLayout:
    """One way in which a runner's arrays may hold the table of candidates."""

    read_table: Callable[[Arrays, Size], CandidateTable]  # from the arrays and the image size
    columns: Columns
    array_names: Sequence[str]  # those that it reads
    strides: Sequence[float]  # in the order that the arrays have them
    form: OutputForm
    details: Sequence[str]  # phrases for the report, such as "transposed"
    has_split_columns: bool  # whether the columns come in several arrays, each of which may have its own Sigmoid


def spatial_axes(array: Tensor, size: Size) -> list[int]:
    """Return the axes that could be the height of a feature map for images of this size, with its width on the next."""
    if array.ndim not in (4, 5) or not array.numel():
        return []
    height, width = size
    axes = []
    for axis in range(1, array.ndim - 1):
        stride, remainder = divmod(height, array.shape[axis])
        if remainder == 0 and stride * array.shape[axis + 1] == width:
            axes.append(axis)
    return axes


def to_channels_first(array: Tensor, height_axis: int) -> Tensor:
    """Reshape a feature map to (batch, channels, height, width). Any anchor axis is merged into the channels."""
    return array.movedim((height_axis, height_axis + 1), (-2, -1)).flatten(1, -3)


def stride_for_cells(cells: int, size: Size) -> int:
    """Return the stride, rounded, at which an image of this size has this many grid cells."""
    return round(math.sqrt(size[0] * size[1] / cells))


def can_decode(metadata: ModelMetadata) -> bool:
    """Return whether the metadata has the anchors or the bins that decoding a raw head takes."""
    return metadata.anchors is not None or metadata.bins is not None


def _make_levels(strides: Sequence[float], anchors: int, size: Size) -> list[DetectionLevel]:
    return [DetectionLevel(stride, anchors, int(size[0] // stride), int(size[1] // stride)) for stride in strides]


def _join_finest_first(parts: Sequence[Tensor], levels: Sequence[DetectionLevel]) -> CandidateTable:
    order = sorted(range(len(levels)), key=lambda index: levels[index].stride)
    return CandidateTable(torch.cat([parts[index] for index in order], 1), [levels[index] for index in order])


def _possible_columns(
    metadata: ModelMetadata, peer_metadata: ModelMetadata, masks: int, box: int = BOX_COLUMNS
) -> list[Columns]:
    """Return the ways to divide a candidate that either model suggests. There are none if neither has a class count."""
    class_counts = dict.fromkeys(count for count in (metadata.classes, peer_metadata.classes) if count)
    extra_counts = dict.fromkeys((metadata.extra_columns, peer_metadata.extra_columns))
    return [
        Columns(box, objectness, classes, masks, extras)
        for classes, objectness, extras in product(class_counts, (1, 0), extra_counts)
    ]


# Rows


class _Piece(NamedTuple):
    """One array of three dimensions that holds a part of the table."""

    name: str
    is_transposed: bool  # it is (batch, columns, candidates)


class _Join(NamedTuple):
    """One way to concatenate arrays of three dimensions into a table."""

    pieces: list[_Piece]
    is_by_level: bool  # each piece has one level's candidates. Otherwise each has some columns of all candidates
    candidates: int
    widths: list[int]  # the columns of each piece, or the one width of them all if they are joined by level


class _Grid(NamedTuple):
    """The levels that a list of candidates comes from."""

    strides: list[float]
    anchors: int  # in each cell


_UNKNOWN_GRID = _Grid([], 0)


@dataclass(frozen=True)
class _RowsReader:
    """Builds the table from arrays of three dimensions."""

    pieces: Sequence[_Piece]
    is_by_level: bool
    strides: Sequence[float]  # in the order that the rows have them
    anchors: int
    is_cell_major: bool  # a level's rows are ordered by cell and then anchor, where YOLOv5's are by anchor first

    def __call__(self, arrays: Arrays, size: Size) -> CandidateTable:
        parts = [arrays[name].transpose(1, 2) if is_transposed else arrays[name] for name, is_transposed in self.pieces]
        join_axis = 1 if self.is_by_level else 2
        values = torch.cat(parts, join_axis) if len(parts) > 1 else parts[0]
        levels = _make_levels(self.strides, self.anchors, size)
        level_sizes = [level.candidates for level in levels]
        if sum(level_sizes) != values.shape[1]:
            return CandidateTable(values, [])
        if not self.is_cell_major and list(self.strides) == sorted(self.strides):
            return CandidateTable(values, levels)
        parts = list(values.split(level_sizes, 1))
        if self.is_cell_major:
            parts = [part.unflatten(1, (-1, self.anchors)).transpose(1, 2).flatten(1, 2) for part in parts]
        return _join_finest_first(parts, levels)


def _possible_joins(arrays: Arrays) -> Iterator[_Join]:
    """Yield the ways to join all of the arrays: by columns, on any length that they share, and then by level."""
    shapes = {name: tuple(array.shape[1:]) for name, array in arrays.items()}
    first_shape = next(iter(shapes.values()))
    for candidates in sorted(set(first_shape), reverse=True):
        if all(candidates in shape for shape in shapes.values()):
            pieces = [_Piece(name, is_transposed=shape[0] != candidates) for name, shape in shapes.items()]
            widths = [shapes[name][0 if is_transposed else 1] for name, is_transposed in pieces]
            yield _Join(pieces, is_by_level=False, candidates=candidates, widths=widths)

    distinct_widths = {shape[1] for shape in shapes.values()}
    if len(shapes) > 1 and len(distinct_widths) == 1:
        longest_first = sorted(shapes, key=lambda name: -shapes[name][0])
        yield _Join(
            pieces=[_Piece(name, is_transposed=False) for name in longest_first],
            is_by_level=True,
            candidates=sum(shape[0] for shape in shapes.values()),
            widths=list(distinct_widths),
        )


def _infer_grid(candidates: int, size: Size, metadata: ModelMetadata, peer_metadata: ModelMetadata) -> _Grid | None:
    """Find the strides and the anchor count that give this many candidates. Recorded strides are tried first."""
    known = [strides for strides in (metadata.strides, peer_metadata.strides) if strides]
    for strides in (*known, *_USUAL_STRIDE_SETS):
        cells = sum(level.candidates for level in _make_levels(strides, 1, size))
        if not cells or candidates % cells:
            continue
        anchors = candidates // cells
        max_anchors = _MAX_ANCHORS_FOR_KNOWN_STRIDES if strides in known else _MAX_ANCHORS_FOR_GUESSED_STRIDES
        if anchors <= max_anchors:
            return _Grid(list(strides), anchors)
    return None


def fills_a_grid(candidates: int, size: Size, metadata: ModelMetadata, peer_metadata: ModelMetadata) -> bool:
    """Return whether a head could have this many candidates. One level alone counts only if a model records that."""
    grid = _infer_grid(candidates, size, metadata, peer_metadata) if candidates else None
    return grid is not None and (len(grid.strides) > 1 or grid.strides in (metadata.strides, peer_metadata.strides))


def _infer_row_columns(
    join: _Join, metadata: ModelMetadata, peer_metadata: ModelMetadata, masks: int
) -> Columns | None:
    """Return the first division of a candidate that the joined pieces fit."""
    possible = _possible_columns(metadata, peer_metadata, masks)
    if not possible:
        # Neither model records its classes. YOLOv5's rows have an objectness, and ultralytics' transposed ones do not.
        objectness = 0 if join.pieces[0].is_transposed else 1
        classes = sum(join.widths) - BOX_COLUMNS - objectness - masks
        if classes > 0:
            possible = [Columns(BOX_COLUMNS, objectness, classes, masks, extras=0)]
    return next((columns for columns in possible if columns.piece_orders(join.widths)), None)


def _describe_rows(join: _Join, is_cell_major: bool) -> list[str]:
    details = []
    if join.pieces[0].is_transposed:
        details.append("transposed")
    if join.is_by_level:
        details.append("one output for each level")
    if len(join.widths) > 1:
        details.append("columns apart")
    if is_cell_major:
        details.append("ordered by grid cell")
    return details


def _row_variants(join: _Join, columns: Columns, grid: _Grid, array_names: Sequence[str]) -> Iterator[TensorLayout]:
    """Yield a tensor layout for each order of the pieces, of the levels, and of the candidates within a level."""
    if join.is_by_level:
        stride_orders = [sorted(grid.strides)]  # the longest piece comes first
    elif len(grid.strides) > 1:
        stride_orders = [grid.strides, grid.strides[::-1]]
    else:
        stride_orders = [grid.strides]
    cell_major_options = (False, True) if grid.anchors > 1 else (False,)

    for order, strides, is_cell_major in product(columns.piece_orders(join.widths), stride_orders, cell_major_options):
        pieces = join.pieces if join.is_by_level else [join.pieces[index] for index in order]
        yield TensorLayout(
            read_table=_RowsReader(pieces, join.is_by_level, strides, grid.anchors, is_cell_major),
            columns=columns,
            array_names=array_names,
            strides=strides,
            form="rows",
            details=_describe_rows(join, is_cell_major),
            has_split_columns=len(join.widths) > 1,
        )


def find_row_layouts(
    arrays: Arrays, size: Size, metadata: ModelMetadata, peer_metadata: ModelMetadata, masks: int
) -> Iterator[TensorLayout]:
    """Yield the tensor layouts of arrays of three dimensions, for the first way of joining them that fits."""
    if not arrays:
        return
    for join in _possible_joins(arrays):
        columns = _infer_row_columns(join, metadata, peer_metadata, masks)
        if columns is None:
            continue
        grid = _infer_grid(join.candidates, size, metadata, peer_metadata)
        if grid is None and columns.classes != metadata.classes:
            continue  # neither the number of rows nor the file's metadata confirms this reading
        is_square = join.widths == [join.candidates]
        if is_square and not columns.objectness:  # the shape cannot tell, but rows with no objectness come transposed
            join = join._replace(pieces=[_Piece(join.pieces[0].name, is_transposed=True)])
        yield from _row_variants(join, columns, grid or _UNKNOWN_GRID, list(arrays))
        return


# Maps


@dataclass(frozen=True)
class _MapsReader:
    """Builds the table from feature maps."""

    names_by_level: Sequence[Sequence[str]]  # each level's arrays, in the order of their columns
    height_axis: int
    anchors: int
    concatenates_first: bool  # a level's arrays are concatenated before their channels are split into anchors

    def __call__(self, arrays: Arrays, size: Size) -> CandidateTable:
        parts = []
        levels = []
        for names in self.names_by_level:
            pieces = [to_channels_first(arrays[name], self.height_axis) for name in names]
            if self.concatenates_first:
                pieces = [torch.cat(pieces, 1)]
            by_anchor = torch.cat([piece.unflatten(1, (self.anchors, -1)) for piece in pieces], 2)
            height, width = by_anchor.shape[3:]  # after batch, anchors and columns
            parts.append(by_anchor.permute(0, 1, 3, 4, 2).flatten(1, 3))
            levels.append(DetectionLevel(size[0] / height, self.anchors, height, width))
        return _join_finest_first(parts, levels)


def _group_by_level(channels: Mapping[str, int], strides: Mapping[str, float], level_channels: int) -> list[list[str]]:
    """Return the names of each level's arrays, given each array's channels and stride, and a whole level's channels."""
    if set(channels.values()) == {level_channels}:
        return [[name] for name in channels]  # two levels may then have one stride
    groups = [[name for name in channels if strides[name] == stride] for stride in dict.fromkeys(strides.values())]
    is_shuffled = (
        len({tuple(channels[name] for name in names) for names in groups}) > 1
    )  # as some converters leave them
    if is_shuffled:
        return [sorted(names, key=lambda name: channels[name]) for names in groups]
    return groups


def _map_variants(
    arrays: Arrays, size: Size, height_axis: int, anchors: int, columns: Columns
) -> Iterator[TensorLayout]:
    """Yield a tensor layout for each way in which the maps of every level make up these columns."""
    channels = {name: to_channels_first(array, height_axis).shape[1] for name, array in arrays.items()}
    strides = {name: size[0] / array.shape[height_axis] for name, array in arrays.items()}
    groups = _group_by_level(channels, strides, anchors * columns.total)
    channels_by_level = [[channels[name] for name in names] for names in groups]
    piece_channels = channels_by_level[0]
    levels_are_alike = all(level_channels == piece_channels for level_channels in channels_by_level)
    if not levels_are_alike or any(count % anchors for count in piece_channels):
        return

    has_split_columns = len(piece_channels) > 1
    details = []
    if height_axis == 1:
        details.append("channels last")
    if has_split_columns:
        details.append("their convolutions apart")
    orders = columns.piece_orders([count // anchors for count in piece_channels])
    # Keypoint forks concatenate the channels of their two convolutions, and only then split them into anchors.
    concatenation_options = (False, True) if has_split_columns and columns.extras else (False,)
    for order, concatenates_first in product(orders, concatenation_options):
        names_by_level = [[names[index] for index in order] for names in groups]
        yield TensorLayout(
            read_table=_MapsReader(names_by_level, height_axis, anchors, concatenates_first),
            columns=columns,
            array_names=list(arrays),
            strides=[strides[names[0]] for names in groups],
            form="heads",
            details=details,
            has_split_columns=has_split_columns,
        )


def find_map_layouts(
    arrays: Arrays, size: Size, metadata: ModelMetadata, peer_metadata: ModelMetadata, masks: int
) -> Iterator[TensorLayout]:
    """Yield the tensor layouts of one or more feature maps for each level. Either model must give anchors or bins."""
    head = metadata if can_decode(metadata) else peer_metadata
    have_one_rank = len({array.ndim for array in arrays.values()}) == 1
    if not can_decode(head) or not have_one_rank:
        return
    anchors = 1 if head.anchors is None else head.anchors.shape[1]
    box = BOX_COLUMNS if head.bins is None else BOX_COLUMNS * len(head.bins)
    objectness = 1 if head.bins is None else 0
    possible = _possible_columns(metadata, peer_metadata, masks, box)
    possible = [columns for columns in possible if columns.objectness == objectness]
    common_axes = set.intersection(*(set(spatial_axes(array, size)) for array in arrays.values()))
    height_axes = sorted(common_axes, key=lambda axis: axis != 2)  # PyTorch's order first
    for height_axis, columns in product(height_axes, possible):
        yield from _map_variants(arrays, size, height_axis, anchors, columns)


# Anchor rows


def _unflatten_cells(arrays: Arrays, size: Size) -> dict[str, Tensor]:
    """Reshape (batch, anchors, cells, columns) to a map. Arrays whose cells no usual stride gives are left out."""
    maps = {}
    for name, array in arrays.items():
        if array.ndim != 4:
            continue
        cells = array.shape[2]
        stride = stride_for_cells(cells, size)
        if stride not in _STRIDES:
            continue
        height = size[0] // stride
        width = size[1] // stride
        if height * width == cells:
            maps[name] = array.unflatten(2, (height, width))
    return maps


def _read_anchor_rows(map_layout: TensorLayout, arrays: Arrays, size: Size) -> CandidateTable:
    return map_layout.read_table(_unflatten_cells(arrays, size), size)


def find_anchor_row_layouts(
    arrays: Arrays, size: Size, metadata: ModelMetadata, peer_metadata: ModelMetadata, masks: int
) -> Iterator[TensorLayout]:
    """Yield the tensor layouts of (batch, anchors, cells, columns) for each level, as ncnn's guides export it."""
    for map_layout in find_map_layouts(_unflatten_cells(arrays, size), size, metadata, peer_metadata, masks):
        yield replace(
            map_layout,
            read_table=partial(_read_anchor_rows, map_layout),
            details=[*map_layout.details, "each as anchors × cells × columns"],
        )
