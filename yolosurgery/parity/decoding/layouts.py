"""The one step from any runner's arrays to predictions.

Shapes say where the numbers are (arrangements.py). Their range says what they hold: logits, sigmoids or
pixels. That is never chosen by what agrees best with the other model, which would explain faults away.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from yolosurgery.backends.runner import ModelMetadata, Values
from yolosurgery.data.images import Size
from yolosurgery.nn import heads
from yolosurgery.parity.decoding.prediction import DetectionLevel, Prediction
from yolosurgery.parity.decoding.tensor_layouts import (
    Arrays,
    TensorLayout,
    channels_first,
    in_anchor_rows,
    in_maps,
    in_rows,
    spatial_axes,
)
from yolosurgery.results import Task

EXTRAS, RAW_EXTRAS = "extra columns", "raw extra columns"
_SLACK = 0.01  # how far quantising may push a sigmoid outside 0..1
_UNUSUAL_BOXES = {"corners": "corners", "shares": "shares of the image"}
_DESCRIPTIONS = {
    ("rows", "decoded"): "decoded rows",
    ("rows", "sigmoids"): "rows of sigmoids with no grid",
    ("rows", "logits"): "rows of logits with no grid",
    ("heads", "decoded"): "decoded heads",
    ("heads", "sigmoids"): "raw heads after a Sigmoid",
    ("heads", "logits"): "raw heads",
}


@dataclass(frozen=True)
class Layout:
    read: Callable[[Arrays, Size], Prediction]
    description: str
    task: Task
    values: Values
    names: Sequence[str]  # of the arrays that it reads
    contradiction: str | None = None  # of the file's own metadata
    strides: Sequence[float] = ()  # in the order that they come in
    is_accepted: bool = True  # False for one that we can name, but that no YOLOv5 decoder expects
    borrows_anchors: bool = False
    is_normalised: bool = False  # its boxes are divided by the image's size

    @property
    def name(self) -> str:
        return self.description.partition(",")[0]


def is_in_unit_range(values: Tensor) -> bool:
    return bool(((values >= -_SLACK) & (values <= 1 + _SLACK)).all())


def _listed(strides: Sequence[float]) -> str:
    return ", ".join(f"{stride:g}" for stride in strides)


def _contradiction(own: ModelMetadata, values: Values, strides: Sequence[float] = ()) -> str | None:
    if own.values not in (None, values):
        return f"its `values` metadata says {own.values}, but its outputs hold {values}"
    if own.strides and strides and list(strides) != own.strides and values != "decoded":
        return f"its metadata gives the strides as {_listed(own.strides)}, but its outputs have {_listed(strides)}"
    return None


@dataclass(frozen=True)
class _Reader:
    """Turns one arrangement's table into predictions."""

    arrangement: TensorLayout
    boxes: str  # what the box columns hold: one of Values, "corners" or "shares"
    scores_are_logits: bool
    anchors: Tensor | None  # finest level first
    bins: Tensor | None
    prototypes: tuple[str, int] | None  # the array's name, and the axis of its height
    classes_come_last: bool  # after a fork's extra columns

    def __call__(self, arrays: Arrays, size: Size) -> Prediction:
        table, levels = self.arrangement.table(arrays, size)
        columns = self.arrangement.columns
        rest = columns.masks + columns.extras
        widths = (rest, columns.classes) if self.classes_come_last else (columns.classes, rest)
        boxes, objectness, *tail = table.split([columns.box, columns.objectness, *widths], 2)
        classes, remainder = reversed(tail) if self.classes_come_last else tail
        if self.scores_are_logits:
            objectness, classes = objectness.sigmoid(), classes.sigmoid()
        others = {}
        if columns.extras:
            others[EXTRAS if self.boxes == "decoded" else RAW_EXTRAS] = remainder[..., : columns.extras]
        if self.prototypes:
            name, axis = self.prototypes
            others["mask coefficients"] = remainder[..., columns.extras :]
            others["mask prototypes"] = channels_first(arrays[name], axis)
        pixels = self._in_pixels(boxes, levels, size)
        return Prediction(pixels, classes, objectness if columns.objectness else None, others, levels)

    def _in_pixels(self, boxes: Tensor, levels: Sequence[DetectionLevel], size: Size) -> Tensor:
        if self.boxes == "decoded":
            return boxes
        if self.boxes == "shares":
            return boxes * boxes.new_tensor(size[::-1] * 2)
        if self.boxes == "corners":
            return torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], 2)
        parts = []
        for index, (level, part) in enumerate(zip(levels, boxes.split([n.candidates for n in levels], 1), strict=True)):
            if self.bins is not None:
                sides = part.transpose(1, 2).unflatten(2, (level.height, level.width))
                parts.append(heads.decode_anchor_free([sides], torch.tensor([level.stride]), self.bins).transpose(1, 2))
            elif self.anchors is not None:
                doubled = 2 * (part.sigmoid() if self.boxes == "logits" else part)
                sizes = self.anchors[index].repeat_interleave(level.height * level.width, 0)
                centres = (doubled[..., :2] + (level.cells() - 0.5)) * level.stride
                parts.append(torch.cat([centres, doubled[..., 2:] ** 2 * sizes], 2))
        return torch.cat(parts, 1)


def _anchors_for(levels: Sequence[DetectionLevel], found: Sequence[float], metadata: ModelMetadata) -> Tensor | None:
    """Anchors that are recorded without strides follow the order of the outputs."""
    if metadata.anchors is None or not levels or metadata.anchors.shape[1] != levels[0].anchors:
        return None
    left, chosen = list(zip(metadata.strides or found, metadata.anchors, strict=False)), []
    for level in levels:
        index = next((index for index, (stride, _) in enumerate(left) if stride == level.stride), None)
        if index is None:
            return None
        chosen.append(left.pop(index)[1])
    return torch.stack(chosen)


def _what_it_holds(table: Tensor, arrangement: TensorLayout, size: Size) -> tuple[Values, bool]:
    """For the boxes; and whether the scores are logits. One sigmoid covers all of an output, or none of it."""
    box = arrangement.columns.box
    boxes_fit, scores_fit = is_in_unit_range(table[..., :box]), is_in_unit_range(table[..., box])
    if box > 4:
        return "logits", not (arrangement.is_apart and scores_fit)
    centres = float(table[..., :2].nanmean())
    if centres > min(size) / 4 or (centres != centres and arrangement.noun == "rows"):
        return "decoded", False
    if boxes_fit and (scores_fit or arrangement.is_apart):
        return "sigmoids", not scores_fit
    # Logits of objectness can all lie in 0..1 by chance. Those of sizes are often negative, and no decoded size is.
    if scores_fit and not arrangement.is_apart and float((table[..., 2:4] < 0).float().mean()) < 0.01:
        return "decoded", False
    return "logits", not (scores_fit and arrangement.is_apart)


def _follow_the_grid(centres: Tensor, levels: Sequence[DetectionLevel], size: Size) -> bool:
    """Return whether normalised centres lie at their cells. Sigmoids with no grid do not grow along the rows."""
    if not levels or levels[0].height * levels[0].width < 16:
        return False
    finest = levels[0]
    in_cells = centres[0, : finest.candidates] * centres.new_tensor(size[::-1]) / finest.stride
    cells = finest.cells() + 0.5
    return bool((in_cells - cells).abs().mean() < (cells - cells.mean(0)).abs().mean() / 2)


def _detector_layouts(
    arrangements: Iterator[TensorLayout],
    arrays: Arrays,
    size: Size,
    metadata: tuple[ModelMetadata, ModelMetadata],
    prototypes: Sequence[tuple[str, int] | None],
    classes_come_last: bool,
) -> Iterator[Layout]:
    own, other = metadata
    decoder = own if own.anchors is not None or own.bins is not None else other
    for number, arrangement in enumerate(arrangements):
        table, levels = arrangement.table(arrays, size)
        values, scores_are_logits = _what_it_holds(table, arrangement, size)
        anchors, columns = _anchors_for(levels, arrangement.strides, decoder), arrangement.columns
        bins = decoder.bins if columns.box > 4 else None
        is_sorted = list(arrangement.strides) == sorted(arrangement.strides)
        remarks = {
            **arrangement.remarks,
            "scores after a Sigmoid": values == "logits" and not scores_are_logits,
            "scores as logits": values == "sigmoids" and scores_are_logits,
            "no objectness column": not columns.objectness and bins is None,
            f"strides {_listed(arrangement.strides)}": not is_sorted,
            f"{columns.extras} extra columns": columns.extras > 0,
            "mask prototypes": columns.masks > 0,
        }
        words = [_DESCRIPTIONS[arrangement.noun, values], *(remark for remark, is_so in remarks.items() if is_so)]
        for place in prototypes:
            reader = _Reader(arrangement, values, scores_are_logits, anchors, bins, place, classes_come_last)
            layout = Layout(
                reader,
                ", ".join(words),
                "segment" if place else "detect",
                values,
                [*arrangement.names, *(place[:1] if place else ())],
                _contradiction(own, values if bins is None or scores_are_logits else "sigmoids", arrangement.strides),
                arrangement.strides,
                borrows_anchors=values != "decoded" and decoder is other and bins is None,
            )
            normalised = replace(
                layout,
                read=replace(reader, boxes="shares"),
                description=", ".join(["decoded rows in shares of the image", *words[1:]]),
                values="decoded",
                borrows_anchors=False,
                is_normalised=True,
            )
            may_be_unusual = values != "logits" and own.values is None
            may_be_normalised = may_be_unusual and own.may_give_normalised_boxes and arrangement.noun == "rows"
            if may_be_normalised and _follow_the_grid(table[..., :2], levels, size):
                yield normalised
                continue
            if values == "decoded" or anchors is not None or bins is not None:
                yield layout
            if not may_be_unusual:
                continue
            if may_be_normalised:
                yield normalised
            for boxes, how in _UNUSUAL_BOXES.items() if number == 0 else ():
                yield replace(
                    layout, read=replace(reader, boxes=boxes), description=f"boxes as {how}", is_accepted=False
                )


def _prototypes(maps: Arrays, size: Size, masks: int, has_rows: bool) -> tuple[int, list[tuple[str, int] | None]]:
    """How many there are and where they could be: in a map that is twice as fine as any other."""
    places = [(name, axis) for name, array in maps.items() if array.ndim == 4 for axis in spatial_axes(array, size)]
    places.sort(key=lambda place: (-maps[place[0]].shape[place[1]], place[1] != 2))
    if not masks and not (has_rows and len({name for name, _ in places}) == 1):
        return 0, [None]
    counts = {place: channels_first(maps[place[0]], place[1]).shape[1] for place in places}
    finest = [p for p in places if p[0] == places[0][0] and counts[p] == (masks or counts[places[0]])]
    return (counts[finest[0]], list(finest)) if finest else (0, [None])


def _classifier_layouts(name: str, arrays: Arrays, own: ModelMetadata) -> list[Layout]:
    """A few logits can look like probabilities, so those may be either."""

    def read(values: Values, arrays: Arrays, size: Size) -> Prediction:
        rows = arrays[name].flatten(1)
        return Prediction.from_logits(rows) if values == "logits" else Prediction(classes=rows)

    rows = arrays[name].flatten(1)
    possible: list[Values] = ["logits"]
    if is_in_unit_range(rows) and ((rows.sum(1) - 1).abs() < 0.2).all():
        possible = ["logits", "probabilities"] if own.values == "logits" else ["probabilities", "logits"]
    return [Layout(partial(read, v), f"class {v}", "classify", v, [name], _contradiction(own, v)) for v in possible]


def plain_layout(names: Sequence[str], starts_with_boxes: bool) -> Layout:
    """For a head that we do not know. Its outputs are compared as they come."""

    def read(arrays: Arrays, size: Size) -> Prediction:
        if starts_with_boxes:
            return Prediction(arrays[names[0]][..., :4], others={"other outputs": arrays[names[0]][..., 4:]})
        return Prediction(others={f"output {number}": arrays[name].float() for number, name in enumerate(names)})

    return Layout(read, "outputs as they come", "unknown", "decoded", names)


def recognise(
    arrays: Arrays,
    size: Size,
    own: ModelMetadata,
    other: ModelMetadata,
    classes_come_last: bool = False,
    is_usual: bool = False,
) -> Iterator[list[Layout]]:
    """For each set of outputs that holds the predictions, the layouts that it could have, the usual one first.

    Some exports have two such sets: the decoded rows, and the raw maps beside them. With `is_usual`, the order of
    the rows and columns is known to be YOLOv5's.
    """
    arrays = {name: array for name, array in arrays.items() if array.is_floating_point() and array.numel()}
    if own.task == "classify":
        rows = (name for name, array in arrays.items() if array.ndim > 1 and set(array.shape[2:]) <= {1})
        yield from (_classifier_layouts(name, arrays, own) for name in rows)
        return
    if own.task == "unknown":
        return
    rows_in = {name: array for name, array in arrays.items() if array.ndim == 3}
    maps = {name: array for name, array in arrays.items() if spatial_axes(array, size)}
    masks, prototypes = _prototypes(maps, size, own.masks or other.masks, bool(rows_in))
    if masks and rows_in and next(in_rows(rows_in, size, own, other, masks), None) is None:
        masks, prototypes = 0, [None]  # some other map, then
    of_masks = {place[0] for place in prototypes if place}
    maps = {name: array for name, array in maps.items() if name not in of_masks}

    def layouts_of(arrangements: Iterator[TensorLayout]) -> list[Layout]:
        arrangements = islice(arrangements, 1) if is_usual else arrangements
        return list(_detector_layouts(arrangements, arrays, size, (own, other), prototypes, classes_come_last))

    if layouts := layouts_of(in_rows(rows_in, size, own, other, masks)):
        yield layouts
    others = {name: array for name, array in arrays.items() if name not in of_masks}
    layouts = layouts_of(in_maps(maps, size, own, other, masks))
    if layouts := layouts or layouts_of(in_anchor_rows(others, size, own, other, masks)):
        yield layouts
