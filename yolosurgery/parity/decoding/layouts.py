"""Output layouts: the one step from any runner's arrays to predictions.

The arrays' shapes say where the numbers are (tensor_layouts.py). Their range says what they hold: logits, sigmoids or
pixels. That is never chosen by what agrees best with the other model, which would explain faults away.

As in tensor_layouts.py, `metadata` belongs to the model whose arrays these are, and `peer_metadata` to the model that
it is compared with.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from yolosurgery.backends.runner import ModelMetadata, Values
from yolosurgery.backends.ultralytics_tools import xyxy_to_xywh
from yolosurgery.data.images import Size
from yolosurgery.nn import heads
from yolosurgery.parity.decoding.prediction import DetectionLevel, Prediction
from yolosurgery.parity.decoding.tensor_layouts import (
    BOX_COLUMNS,
    Arrays,
    CandidateTable,
    OutputForm,
    TensorLayout,
    can_decode,
    find_anchor_row_layouts,
    find_map_layouts,
    find_row_layouts,
    spatial_axes,
    to_channels_first,
)
from yolosurgery.results import Task

# What a table's box columns hold. Their range tells these three apart: "decoded" is in pixels.
_BoxValues = Literal["decoded", "logits", "sigmoids"]
# Decoded boxes are a centre and a size, or else corners. The range cannot tell normalised coordinates from "sigmoids".
_BoxEncoding = Literal[_BoxValues, "corners", "normalised"]

# The names in a prediction of a fork's extra columns, after and before its code has decoded them.
EXTRA_COLUMNS = "extra columns"
RAW_EXTRA_COLUMNS = "raw extra columns"

_SIGMOID_SLACK = 0.01  # how far quantisation may push a sigmoid outside 0..1
_PROBABILITY_SUM_SLACK = 0.2  # how far from 1 a classifier's probabilities may sum
_MAX_NEGATIVE_SIZES = 0.01  # the fraction of decoded box sizes that may be below zero
_MAX_MIDPOINT_OFFSET = 0.2  # of all boxes' mean from the image's centre, as a fraction of its side
_MIN_ORDERED_CORNERS = 0.999  # the fraction of boxes whose last two columns must reach the first two, to be corners
_MIN_CELLS_FOR_GRID_TEST = 16

_LAYOUT_NAMES: dict[tuple[OutputForm, _BoxValues], str] = {
    ("rows", "decoded"): "decoded rows",
    ("rows", "sigmoids"): "rows of sigmoids with no grid",
    ("rows", "logits"): "rows of logits with no grid",
    ("heads", "decoded"): "decoded heads",
    ("heads", "sigmoids"): "raw heads after a Sigmoid",
    ("heads", "logits"): "raw heads",
}


@dataclass(frozen=True)
class OutputLayout:
    """One way to read a runner's arrays as a prediction."""

    decode: Callable[[Arrays, Size], Prediction]  # from the arrays and the image size
    name: str  # such as "raw heads"
    task: Task
    values: Values  # what the arrays hold
    array_names: Sequence[str]  # those that it reads
    details: Sequence[str] = ()  # how it departs from the plain layout of that name, such as "channels last"
    contradiction: str | None = None  # how the outputs contradict the file's metadata, if they do
    strides: Sequence[float] = ()  # in the order that the arrays have them
    is_supported: bool = True  # False for one that we can name, but that no YOLOv5 decoder expects
    borrows_anchors: bool = False  # it is decoded with the anchors of the model that it is compared with
    is_normalised: bool = False  # its boxes are divided by the image's size
    has_corners: bool = False  # its candidates' boxes are corners, where YOLOv5 gives a centre and a size
    gives_best_class: bool = False  # each box has one score and a class index
    is_after_nms: bool = False  # it holds final detections, and not every candidate

    @property
    def description(self) -> str:
        """The name and the details, as reports give them."""
        return ", ".join([self.name, *self.details])


def is_in_unit_range(values: Tensor) -> bool:
    """Return whether all values lie in 0..1, give or take quantisation error."""
    return bool(((values >= -_SIGMOID_SLACK) & (values <= 1 + _SIGMOID_SLACK)).all())


def _format_strides(strides: Sequence[float]) -> str:
    return ", ".join(f"{stride:g}" for stride in strides)


def _find_contradiction(metadata: ModelMetadata, values: Values, strides: Sequence[float] = ()) -> str | None:
    """Return how the values and strides that the outputs have contradict the metadata, if they do."""
    if metadata.values not in (None, values):
        return f"its `values` metadata says {metadata.values}, but its outputs hold {values}"
    if metadata.strides and strides and list(strides) != metadata.strides and values != "decoded":
        recorded = _format_strides(metadata.strides)
        return f"its metadata gives the strides as {recorded}, but its outputs have {_format_strides(strides)}"
    return None


class _PrototypeArray(NamedTuple):
    """Where a segmenter's mask prototypes are."""

    name: str
    height_axis: int


class _Prototypes(NamedTuple):
    """The number of mask prototypes, and each way to read them from the outputs. A square array may have several."""

    masks: int
    readings: Sequence[_PrototypeArray]


_NO_PROTOTYPES = _Prototypes(0, ())


@dataclass(frozen=True)
class _Decoder:
    """Decodes one tensor layout's table of candidates into a prediction."""

    tensor_layout: TensorLayout
    box_encoding: _BoxEncoding
    scores_are_logits: bool
    anchors: Tensor | None  # (levels, anchors, 2) in pixels, finest level first
    bins: Tensor | None  # for a raw anchor-free head
    classes_come_last: bool  # after a fork's extra columns
    prototypes: _PrototypeArray | None

    def __call__(self, arrays: Arrays, size: Size) -> Prediction:
        table, levels = self.tensor_layout.read_table(arrays, size)
        columns = self.tensor_layout.columns
        rest_width = columns.extras + columns.masks
        if self.classes_come_last:
            boxes, objectness, rest, classes = table.split(
                [columns.box, columns.objectness, rest_width, columns.classes], 2
            )
        else:
            boxes, objectness, classes, rest = table.split(
                [columns.box, columns.objectness, columns.classes, rest_width], 2
            )
        if self.scores_are_logits:
            objectness = objectness.sigmoid()
            classes = classes.sigmoid()

        auxiliary = {}
        if columns.extras:
            extras_name = RAW_EXTRA_COLUMNS if self.box_encoding in ("logits", "sigmoids") else EXTRA_COLUMNS
            auxiliary[extras_name] = rest[..., : columns.extras]
        if self.prototypes:
            auxiliary["mask coefficients"] = rest[..., columns.extras :]
            auxiliary["mask prototypes"] = to_channels_first(arrays[self.prototypes.name], self.prototypes.height_axis)
        return Prediction(
            boxes=self._decode_boxes(boxes, levels, size),
            classes=classes,
            objectness=objectness if columns.objectness else None,
            auxiliary=auxiliary,
            levels=levels,
        )

    def _decode_boxes(self, boxes: Tensor, levels: Sequence[DetectionLevel], size: Size) -> Tensor:
        """Turn the box columns into centres and sizes in pixels: (batch, candidates, 4)."""
        if self.box_encoding == "decoded":
            return boxes
        if self.box_encoding == "normalised":
            height, width = size
            return boxes * boxes.new_tensor([width, height, width, height])
        if self.box_encoding == "corners":
            return xyxy_to_xywh(boxes)
        raw_levels = boxes.split([level.candidates for level in levels], 1)
        return torch.cat([self._decode_level(raw_levels[index], level, index) for index, level in enumerate(levels)], 1)

    def _decode_level(self, raw: Tensor, level: DetectionLevel, index: int) -> Tensor:
        """Apply the head's decoding to the raw box columns of the level with this index."""
        if self.bins is not None:
            raw_map = raw.transpose(1, 2).unflatten(2, (level.height, level.width))
            return heads.decode_anchor_free([raw_map], torch.tensor([level.stride]), self.bins).transpose(1, 2)
        assert self.anchors is not None
        sigmoids = raw.sigmoid() if self.box_encoding == "logits" else raw
        doubled = 2 * sigmoids
        anchor_sizes = self.anchors[index].repeat_interleave(level.height * level.width, 0)
        centres = (doubled[..., :2] + (level.cell_indices() - 0.5)) * level.stride
        sizes = doubled[..., 2:] ** 2 * anchor_sizes
        return torch.cat([centres, sizes], 2)


def _anchors_by_level(
    levels: Sequence[DetectionLevel], output_strides: Sequence[float], metadata: ModelMetadata
) -> Tensor | None:
    """Return the metadata's anchors in the order of `levels`, or None unless it has some for each.

    Anchors that are recorded without strides are taken to follow the order of the outputs, `output_strides`.
    """
    if metadata.anchors is None or not levels or metadata.anchors.shape[1] != levels[0].anchors:
        return None
    unused = list(zip(metadata.strides or output_strides, metadata.anchors, strict=False))
    chosen = []
    for level in levels:
        unused_strides = [stride for stride, _ in unused]
        if level.stride not in unused_strides:
            return None
        _, anchors = unused.pop(unused_strides.index(level.stride))
        chosen.append(anchors)
    return torch.stack(chosen)


class _Contents(NamedTuple):
    """What a table of candidates holds."""

    boxes: _BoxValues
    scores_are_logits: bool


def _infer_contents(table: Tensor, tensor_layout: TensorLayout, size: Size) -> _Contents:
    """Judge from their range what the boxes and the scores are.

    A Sigmoid covers all of an array or none of it. So raw boxes and scores can differ only if they come in two arrays.
    """
    box_columns = tensor_layout.columns.box
    is_split = tensor_layout.has_split_columns
    scores_in_range = is_in_unit_range(table[..., box_columns])  # the objectness, or else the first class
    has_separate_sigmoid_scores = is_split and scores_in_range
    if box_columns > BOX_COLUMNS:  # an anchor-free head's bins
        return _Contents("logits", scores_are_logits=not has_separate_sigmoid_scores)

    mean_centre = float(table[..., :2].nanmean())
    centres_are_pixels = mean_centre > min(size) / 4
    if centres_are_pixels or (math.isnan(mean_centre) and tensor_layout.form == "rows"):
        return _Contents("decoded", scores_are_logits=False)
    if is_in_unit_range(table[..., :box_columns]) and (scores_in_range or is_split):
        return _Contents("sigmoids", scores_are_logits=not scores_in_range)
    if scores_in_range and not is_split:
        # Objectness logits can all lie in 0..1 by chance. But size logits are often negative, and no decoded size is.
        negative_sizes = float((table[..., 2:4] < 0).float().mean())
        if negative_sizes < _MAX_NEGATIVE_SIZES:
            return _Contents("decoded", scores_are_logits=False)
    return _Contents("logits", scores_are_logits=not has_separate_sigmoid_scores)


def _centres_follow_grid(table: CandidateTable, size: Size) -> bool:
    """Return whether the box centres, read as normalised coordinates, lie near their cells on the finest level.

    That tells normalised boxes from sigmoids with no grid, which also lie in 0..1 but do not grow along the rows.
    """
    if not table.levels:
        return False
    finest = table.levels[0]
    if finest.height * finest.width < _MIN_CELLS_FOR_GRID_TEST:
        return False
    height, width = size
    normalised = table.values[0, : finest.candidates, :2]
    centres = normalised * normalised.new_tensor([width, height]) / finest.stride  # in cells
    cell_centres = finest.cell_indices() + 0.5
    error = (centres - cell_centres).abs().mean()
    error_of_constant = (cell_centres - cell_centres.mean(0)).abs().mean()
    return bool(error < error_of_constant / 2)


def _are_corners(table: CandidateTable, size: Size) -> bool:
    """Return whether decoded boxes are corners: the second lies beyond the first, and their midpoints cover the image.

    A size lies beyond its centre everywhere only if all boxes are as large as the image. Their midpoints then do not.
    """
    first, second = table.values[..., :BOX_COLUMNS].split(2, 2)
    are_ordered = float((second >= first).all(2).float().mean()) >= _MIN_ORDERED_CORNERS
    mean_midpoint = (first + second).nanmean((0, 1)) / 2 / first.new_tensor(size[::-1])
    return are_ordered and float((mean_midpoint - 0.5).abs().max()) < _MAX_MIDPOINT_OFFSET


def _describe_details(tensor_layout: TensorLayout, contents: _Contents, has_bins: bool) -> list[str]:
    columns = tensor_layout.columns
    details = list(tensor_layout.details)
    if contents.boxes == "logits" and not contents.scores_are_logits:
        details.append("scores after a Sigmoid")
    if contents.boxes == "sigmoids" and contents.scores_are_logits:
        details.append("scores as logits")
    if not columns.objectness and not has_bins:
        details.append("no objectness column")
    if list(tensor_layout.strides) != sorted(tensor_layout.strides):
        details.append(f"strides {_format_strides(tensor_layout.strides)}")
    if columns.extras > 0:
        details.append(f"{columns.extras} extra columns")
    if columns.masks > 0:
        details.append("mask prototypes")
    return details


@dataclass(frozen=True)
class _DetectorOutputs:
    """A detector's arrays and all that is known about them, from which its possible layouts are built."""

    arrays: Arrays
    size: Size
    metadata: ModelMetadata
    peer_metadata: ModelMetadata
    prototypes: _Prototypes
    classes_come_last: bool
    has_stock_order: bool

    def layouts(self, tensor_layouts: Iterator[TensorLayout]) -> list[OutputLayout]:
        """Return the output layouts that these tensor layouts allow, the usual one first."""
        if self.has_stock_order:
            tensor_layouts = islice(tensor_layouts, 1)
        prototype_readings: Sequence[_PrototypeArray | None] = self.prototypes.readings or (None,)
        layouts: list[OutputLayout] = []
        for index, tensor_layout in enumerate(tensor_layouts):
            table = tensor_layout.read_table(self.arrays, self.size)
            contents = _infer_contents(table.values, tensor_layout, self.size)
            for prototypes in prototype_readings:
                layouts.extend(self._box_readings(tensor_layout, table, contents, prototypes, is_first=index == 0))
        return layouts

    def _box_readings(
        self,
        tensor_layout: TensorLayout,
        table: CandidateTable,
        contents: _Contents,
        prototypes: _PrototypeArray | None,
        is_first: bool,
    ) -> Iterator[OutputLayout]:
        """Yield a layout for each encoding that the boxes of one table may have, the likeliest first."""
        head = self.metadata if can_decode(self.metadata) else self.peer_metadata
        decoder = _Decoder(
            tensor_layout=tensor_layout,
            box_encoding=contents.boxes,
            scores_are_logits=contents.scores_are_logits,
            anchors=_anchors_by_level(table.levels, tensor_layout.strides, head),
            bins=head.bins if tensor_layout.columns.box > BOX_COLUMNS else None,
            classes_come_last=self.classes_come_last,
            prototypes=prototypes,
        )
        layout = self._standard_layout(decoder, contents, uses_peer_head=head is self.peer_metadata)
        normalised_layout = replace(
            layout,
            decode=replace(decoder, box_encoding="normalised"),
            name="decoded rows in normalised coordinates",
            values="decoded",
            borrows_anchors=False,
            is_normalised=True,
        )

        if self.metadata.gives_normalised_boxes and tensor_layout.form == "rows":
            yield replace(normalised_layout, contradiction=None)
            return
        may_be_corners = self.metadata.gives_best_class or not (self.has_stock_order or self.metadata.values)
        if contents.boxes == "decoded" and may_be_corners and _are_corners(table, self.size):
            decode = replace(decoder, box_encoding="corners")
            yield replace(layout, decode=decode, details=[*layout.details, "boxes as corners"], has_corners=True)
            return
        is_ambiguous = contents.boxes != "logits" and self.metadata.values is None
        may_be_normalised = is_ambiguous and self.metadata.may_give_normalised_boxes and tensor_layout.form == "rows"
        if may_be_normalised and _centres_follow_grid(table, self.size):
            yield normalised_layout
            return
        if contents.boxes == "decoded" or decoder.anchors is not None or decoder.bins is not None:
            yield layout
        if may_be_normalised:
            yield normalised_layout
        if is_ambiguous and is_first:
            # If this fits best, the file is refused with its name, and not failed.
            name = "boxes in normalised coordinates"
            yield replace(layout, decode=normalised_layout.decode, name=name, details=(), is_supported=False)

    def _standard_layout(self, decoder: _Decoder, contents: _Contents, uses_peer_head: bool) -> OutputLayout:
        """Return the layout that takes the boxes for what their range suggests."""
        tensor_layout = decoder.tensor_layout
        has_bins = decoder.bins is not None
        array_names = list(tensor_layout.array_names)
        if decoder.prototypes:
            array_names.append(decoder.prototypes.name)
        # An anchor-free head's bins are always logits, so there the `values` metadata is about the scores.
        expected_values: Values = "sigmoids" if has_bins and not contents.scores_are_logits else contents.boxes
        return OutputLayout(
            decode=decoder,
            name=_LAYOUT_NAMES[tensor_layout.form, contents.boxes],
            task="segment" if decoder.prototypes else "detect",
            values=contents.boxes,
            array_names=array_names,
            details=_describe_details(tensor_layout, contents, has_bins),
            contradiction=_find_contradiction(self.metadata, expected_values, tensor_layout.strides),
            strides=tensor_layout.strides,
            borrows_anchors=uses_peer_head and contents.boxes != "decoded" and not has_bins,
        )


def _find_prototypes(maps: Arrays, size: Size, known_masks: int, has_rows: bool) -> _Prototypes:
    """Look for mask prototypes in the finest of the maps.

    If neither model records masks, a map is taken for prototypes only if it is the one map beside rows of candidates.
    """
    readings = [
        _PrototypeArray(name, axis)
        for name, array in maps.items()
        if array.ndim == 4
        for axis in spatial_axes(array, size)
    ]
    is_one_map_beside_rows = has_rows and len({reading.name for reading in readings}) == 1
    if not readings or not (known_masks or is_one_map_beside_rows):
        return _NO_PROTOTYPES

    def channels(reading: _PrototypeArray) -> int:
        return to_channels_first(maps[reading.name], reading.height_axis).shape[1]

    # The greatest height first, and then PyTorch's order of the axes.
    readings.sort(key=lambda reading: (-maps[reading.name].shape[reading.height_axis], reading.height_axis != 2))
    finest = readings[0]
    masks = known_masks or channels(finest)
    matching = [reading for reading in readings if reading.name == finest.name and channels(reading) == masks]
    return _Prototypes(masks, matching) if matching else _NO_PROTOTYPES


def _decode_class_scores(name: str, values: Values, arrays: Arrays, size: Size) -> Prediction:
    scores = arrays[name].flatten(1)
    return Prediction.from_logits(scores) if values == "logits" else Prediction(classes=scores)


def _classifier_layouts(name: str, array: Tensor, metadata: ModelMetadata) -> list[OutputLayout]:
    """Return the layouts of one array of class scores. A few logits can look like probabilities, so those get both."""
    scores = array.flatten(1)
    sums_to_one = bool(((scores.sum(1) - 1).abs() < _PROBABILITY_SUM_SLACK).all())
    possible: list[Values]
    if not (is_in_unit_range(scores) and sums_to_one):
        possible = ["logits"]
    elif metadata.values == "logits":
        possible = ["logits", "probabilities"]
    else:
        possible = ["probabilities", "logits"]
    return [
        OutputLayout(
            decode=partial(_decode_class_scores, name, values),
            name=f"class {values}",
            task="classify",
            values=values,
            array_names=[name],
            contradiction=_find_contradiction(metadata, values),
        )
        for values in possible
    ]


def passthrough_layout(name: str, array_names: Sequence[str], starts_with_boxes: bool = False) -> OutputLayout:
    """Return a layout that decodes nothing, for outputs whose meaning we do not know.

    With `starts_with_boxes`, only the first array is read, and its first four columns are compared as boxes.
    """

    def decode(arrays: Arrays, size: Size) -> Prediction:
        if starts_with_boxes:
            rows = arrays[array_names[0]]
            return Prediction(rows[..., :BOX_COLUMNS], auxiliary={"other outputs": rows[..., BOX_COLUMNS:]})
        return Prediction(auxiliary={f"output {index}": arrays[key].float() for index, key in enumerate(array_names)})

    return OutputLayout(decode, name, task="unknown", values="decoded", array_names=array_names)


def recognise_layouts(
    arrays: Arrays,
    size: Size,
    metadata: ModelMetadata,
    peer_metadata: ModelMetadata,
    classes_come_last: bool = False,
    has_stock_order: bool = False,
) -> Iterator[list[OutputLayout]]:
    """Yield, for each set of arrays that holds the predictions, the layouts that it could have, the usual one first.

    Some exports have two such sets: the decoded rows, and the raw maps beside them. With `has_stock_order`, the order
    of the rows and columns is known to be YOLOv5's, so no other is offered.
    """
    arrays = {name: array for name, array in arrays.items() if array.is_floating_point() and array.numel()}
    if metadata.task == "unknown":
        return
    if metadata.task == "classify":
        for name, array in arrays.items():
            if array.ndim > 1 and all(length == 1 for length in array.shape[2:]):
                yield _classifier_layouts(name, array, metadata)
        return

    rows = {name: array for name, array in arrays.items() if array.ndim == 3}
    maps = {name: array for name, array in arrays.items() if spatial_axes(array, size)}
    prototypes = _find_prototypes(maps, size, metadata.masks or peer_metadata.masks, has_rows=bool(rows))
    if prototypes.masks and rows:
        layout_with_masks = next(find_row_layouts(rows, size, metadata, peer_metadata, prototypes.masks), None)
        if layout_with_masks is None:  # the rows have no mask coefficients, so that map is something else
            prototypes = _NO_PROTOTYPES
    outputs = _DetectorOutputs(
        arrays=arrays,
        size=size,
        metadata=metadata,
        peer_metadata=peer_metadata,
        prototypes=prototypes,
        classes_come_last=classes_come_last,
        has_stock_order=has_stock_order,
    )
    prototype_names = {reading.name for reading in prototypes.readings}

    def layouts_from(find: Callable[..., Iterator[TensorLayout]], source: Arrays) -> list[OutputLayout]:
        without_prototypes = {name: array for name, array in source.items() if name not in prototype_names}
        return outputs.layouts(find(without_prototypes, size, metadata, peer_metadata, prototypes.masks))

    if row_layouts := layouts_from(find_row_layouts, rows):
        yield row_layouts
    head_layouts = layouts_from(find_map_layouts, maps) or layouts_from(find_anchor_row_layouts, arrays)
    if head_layouts:
        yield head_layouts
