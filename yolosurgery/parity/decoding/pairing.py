"""Two runners made comparable: each one's layout, and which class is which."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from torch import Tensor

from yolosurgery.backends.runner import UNDECODED, ModelMetadata, Output, Runner
from yolosurgery.data.images import Size
from yolosurgery.errors import InputError, counted
from yolosurgery.graph.interface import Anchors, ClassSelection
from yolosurgery.parity.decoding import reduced_outputs
from yolosurgery.parity.decoding.layouts import Layout, is_in_unit_range, plain_layout, recognise
from yolosurgery.parity.decoding.overlap import find_overlap, shared_classes
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.decoding.tensor_layouts import Arrays
from yolosurgery.parity.metrics.errors import distance

_CLEARLY_CLOSER = 2  # for an unusual layout to be preferred


@dataclass(frozen=True, eq=False)
class Predictor:
    runner: Runner
    layout: Layout
    kept: ClassSelection = None
    anchors: Anchors | None = None  # if only some are compared

    def read(self, output: Output, images: Tensor) -> Prediction:
        prediction = self.layout.read(output.arrays, (images.shape[2], images.shape[3])).of_anchors(self.anchors)
        has_them = prediction.classes is not None and max(self.kept or [0]) < prediction.classes.shape[-1]
        return prediction.keeping(self.kept) if has_them else prediction

    @property
    def whole(self) -> "Predictor":
        """This side with all of its classes and anchors."""
        return Predictor(self.runner, self.layout)

    def __call__(self, images: Tensor) -> Prediction:
        return self.read(self.runner.run(images), images)

    @property
    def names(self) -> list[str] | None:
        names = self.runner.metadata.names
        return [names[index] for index in self.kept] if names and self.kept else names


@dataclass(frozen=True)
class ModelPair:
    a: Predictor
    b: Predictor
    further: Sequence["ModelPair"] = ()  # for a file that gives its predictions more than once
    unread: Sequence[str] = ()  # a file's outputs that belong to no layout

    def with_runners(self, a: Runner, b: Runner) -> "ModelPair":
        further = [pair.with_runners(a, b) for pair in self.further]
        return replace(self, a=replace(self.a, runner=a), b=replace(self.b, runner=b), further=further)

    def narrowed(self, outputs: Sequence[Output]) -> list[Output]:
        """Without the arrays that no layout reads."""
        names = [{name for pair in (self, *self.further) for name in (pair.a, pair.b)[n].layout.names} for n in (0, 1)]
        return [
            Output({name: output.arrays[name] for name in output.arrays if name in read})
            for output, read in zip(outputs, names, strict=True)
        ]

    def of_anchors(self, a: Anchors, b: Anchors) -> "ModelPair":
        further = [pair.of_anchors(a, b) for pair in self.further]
        return replace(self, a=replace(self.a, anchors=a), b=replace(self.b, anchors=b), further=further)

    def of_classes(self, a: ClassSelection, b: ClassSelection) -> "ModelPair":
        further = [pair.of_classes(a, b) for pair in self.further]
        return replace(self, a=replace(self.a, kept=a), b=replace(self.b, kept=b), further=further)


def check_has_no_nms(*runners: Runner) -> None:
    """Refuse a graph with NMS inside, before any image is run."""
    for runner in runners:
        if runner.metadata.has_nms:
            raise reduced_outputs.not_compared(runner, f"{reduced_outputs.NMS} (it has NMS built in)")


def _without_class_index(runner: Runner, arrays: Arrays, other: ModelMetadata) -> Arrays:
    """With one class, the best score is that class's, and the index says nothing. With more, the others are lost."""
    classes = runner.metadata.classes or other.classes
    if classes == 1 and (index := reduced_outputs.separate_class_index(arrays, classes)):
        kept = {name: array for name, array in arrays.items() if name != index}
        if all(array.ndim == 3 for array in kept.values()):
            return kept
    if reduced_outputs.gives_best_class(arrays, classes):
        raise reduced_outputs.not_compared(runner, f"what look like {reduced_outputs.BEST_CLASS}")
    return arrays


def _readings(
    runner: Runner, arrays: Arrays, size: Size, other: ModelMetadata, classes_come_last: bool
) -> Iterator[list[Layout]]:
    """For each set of outputs that holds the predictions, the layouts that it could have."""
    items, metadata = list(arrays.items()), runner.metadata
    classes_come_last = classes_come_last if metadata.classes_come_last is None else metadata.classes_come_last
    if runner.network is None:
        is_as_we_wrote_it = metadata.values == "decoded" and len(arrays) == 1
        arrays = arrays if metadata.values else _without_class_index(runner, arrays, other)
        yield from recognise(arrays, size, metadata, other, classes_come_last, is_as_we_wrote_it)
        return
    # A model's own forward keeps YOLOv5's order. It also returns what its loss needs, which is no prediction.
    undecoded = {name: array for name, array in items if name.startswith(UNDECODED)}
    items = items[-1:] if metadata.task == "classify" else items[:1] if metadata.bins is not None else items
    decoded = {name: array for name, array in items if name not in undecoded}
    sets = recognise(decoded, size, metadata, other, classes_come_last, is_usual=True)
    yield from (layouts[:1] for layouts in islice(sets, 1))
    if raw := [layouts[0] for layouts in chain(recognise(undecoded, size, metadata, other, classes_come_last), sets)]:
        yield raw


def _unreadable(runner: Runner, arrays: Arrays, other: ModelMetadata) -> InputError:
    shapes = ", ".join("×".join(map(str, array.shape)) for array in list(arrays.values())[:8])
    advice = "If NMS or other post-processing is built in, export it without; or use `yolosurgery export`."
    if any(array.ndim > 3 for array in arrays.values()) and other.anchors is None and runner.metadata.anchors is None:
        advice = "If they are raw heads, no anchors that fit them are known: compare it with its .pt."
    if runner.is_recording:
        advice = f"The images were taken to be those that the device saw ({runner.info.detail}); else pass --imgsz."
    expected = f" for {counted(other.classes, 'class')}" if other.classes else ""
    return InputError(
        f"{runner.info.path}: its outputs ({shapes}) are in no layout that we can read{expected}. {advice}"
    )


def _plain_pair(runners: Sequence[Runner], outputs: Sequence[Arrays], unknown: int) -> ModelPair:
    """`unknown` is the side that has no layout. Its own code says what it returns; a file has to match that."""
    count = min(map(len, outputs))
    shapes = [[array.shape for array in list(arrays.values())[:count]] for arrays in outputs]
    for index in (unknown, 1 - unknown):
        runner, other = runners[index], runners[1 - index]
        must_be_read = index == unknown and other.metadata.task != "unknown"
        if runner.network is None and (must_be_read or shapes[0] != shapes[1]):
            raise _unreadable(runner, outputs[index], other.metadata)
    has_boxes = count > 0 and len(shapes[0][0]) == 3 and any(runner.metadata.strides for runner in runners)
    a, b = (Predictor(r, plain_layout(list(o)[:count], has_boxes)) for r, o in zip(runners, outputs, strict=True))
    return ModelPair(a, b)


def _closest(options: Sequence[Sequence[Predictor]], outputs: Sequence[Output], images: Tensor) -> ModelPair:
    """Shapes cannot tell two arrays of one width apart, or one order of the rows from another. Values can."""
    firsts, seconds = options
    if len(firsts) == len(seconds) == 1:
        return ModelPair(firsts[0], seconds[0])
    ones, others = (
        [side.read(output, images) for side in sides] for sides, output in zip(options, outputs, strict=True)
    )
    gaps = {
        (i, j): distance(one, other) * _CLEARLY_CLOSER ** (bool(i) + bool(j))
        for i, one in enumerate(ones)
        for j, other in enumerate(others)
        # Two misreadings can shrink both sides' boxes alike, and so seem close.
        if firsts[i].layout.is_accepted or seconds[j].layout.is_accepted or (i, j) == (0, 0)
    }
    i, j = min(gaps, key=lambda choice: gaps[choice])
    for side in (firsts[i], seconds[j]):
        if not side.layout.is_accepted:
            raise InputError(
                f"{side.runner.info.path} gives its {side.layout.description}, where YOLOv5 gives a centre and a size "
                "in pixels. We do not compare that layout: export it without that step."
            )
    return ModelPair(firsts[i], seconds[j])


def _counterpart(options: Sequence[Predictor], sets: Sequence[Sequence[Predictor]]) -> Sequence[Predictor]:
    """Raw outputs meet raw ones where there are some, since only a fork's own code decodes its extra columns."""
    is_decoded = options[0].layout.values == "decoded"
    return next((other for other in sets if (other[0].layout.values == "decoded") == is_decoded), sets[0])


def _other_outputs(runners: Sequence[Runner], unread: Sequence[Arrays]) -> list[ModelPair]:
    """What a fork returns beside its boxes, such as a map of the road, where both sides give the same shapes."""
    if not any(runner.network and runner.network.unknown_parts() for runner in runners):
        return []
    kept = [{n: t.shape for n, t in side.items() if t.ndim != 5 and not n.startswith(UNDECODED)} for side in unread]
    if not kept[0] or list(kept[0].values()) != list(kept[1].values()):
        return []
    layouts = [replace(plain_layout(list(names), False), description="further outputs") for names in kept]
    return [ModelPair(Predictor(runners[0], layouts[0]), Predictor(runners[1], layouts[1]))]


def match_outputs(
    a: Runner,
    b: Runner,
    images: Tensor,
    outputs: Sequence[Output],
    kept: tuple[ClassSelection, ClassSelection] | None = None,
) -> ModelPair:
    """Find both layouts from `outputs`, which are for `images`. Classes pair by name unless `kept` says how."""
    runners, size = (a, b), (images.shape[2], images.shape[3])
    classes = kept or shared_classes(a.metadata, b.metadata)
    files = [index for index, runner in enumerate(runners) if runner.network is None]

    def sides(index: int, classes_come_last: bool, count: int | None) -> list[list[Predictor]]:
        found = _readings(runners[index], outputs[index].arrays, size, runners[1 - index].metadata, classes_come_last)
        return [[Predictor(runners[index], layout, classes[index]) for layout in each] for each in islice(found, count)]

    def both(classes_come_last: bool) -> list[list[list[Predictor]]]:
        """A model's raw maps are read only if a file has such outputs to meet them."""
        of_files = {index: sides(index, classes_come_last, None) for index in files}
        has_raw = any(options[0].layout.values != "decoded" for sets in of_files.values() for options in sets)
        return [of_files[n] if n in files else sides(n, classes_come_last, None if has_raw else 1) for n in (0, 1)]

    sets = both(False)
    for index in (0, 1):
        if not sets[index]:
            return _plain_pair(runners, [output.arrays for output in outputs], index)
        # Some forks put their landmarks before the class scores.
        scores = sets[index][0][0].read(outputs[index], images).classes if runners[index].metadata.extras else None
        if scores is not None and not is_in_unit_range(scores):
            sets = both(True)
    # Each set of a file's outputs is checked, since we cannot know which of them its user reads.
    if max(reversed(files), key=lambda index: len(sets[index]), default=1) == 0:
        pairs = [_closest((options, _counterpart(options, sets[1])), outputs, images) for options in sets[0]]
    else:
        pairs = [_closest((_counterpart(options, sets[0]), options), outputs, images) for options in sets[1]]
    read = [{name for pair in pairs for name in (pair.a, pair.b)[index].layout.names} for index in (0, 1)]
    others = _other_outputs(
        runners, [{n: t for n, t in o.arrays.items() if n not in r} for o, r in zip(outputs, read, strict=True)]
    )
    read[0].update(*(pair.a.layout.names for pair in others))
    read[1].update(*(pair.b.layout.names for pair in others))
    unread = [name for index in files for name in outputs[index].arrays if name not in read[index]]
    pair = replace(pairs[0], further=[*pairs[1:], *others], unread=unread)
    if not files and kept is not None:
        return pair
    first, second = pair.a.whole.read(outputs[0], images), pair.b.whole.read(outputs[1], images)
    for runner, found, expected in ((a, first, second), (b, second, first)):
        if runner.network is None and (what := reduced_outputs.reduction(runner, found, expected)):
            raise reduced_outputs.not_compared(runner, what)
    if kept is not None:
        return pair
    overlap = find_overlap(a, b, first, second)
    pair = pair.of_classes(*overlap.classes)
    return pair.of_anchors(*overlap.anchors) if overlap.anchors else pair
