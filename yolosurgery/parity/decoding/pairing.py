"""Making two runners, A and B, comparable: choosing each one's output layout, and matching their classes and anchors.

A runner is either a PyTorch model, whose `network` we can see, or a file: anything, such as a graph, of which we see
only the outputs. Those may hold the predictions more than once, as decoded rows and as raw maps. Each such output set
may fit several layouts, and the other runner's values decide among those that shapes cannot tell apart.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, product

import torch
from torch import Tensor

from yolosurgery.backends.runner import UNDECODED, ModelMetadata, Output, Runner
from yolosurgery.data.images import Size
from yolosurgery.errors import InputError, format_count
from yolosurgery.graph.interface import Anchors, ClassSelection
from yolosurgery.nn.block import catch_model_errors
from yolosurgery.parity.decoding import reduced_outputs
from yolosurgery.parity.decoding.labelled_boxes import find_best_class_layouts, find_detection_layout
from yolosurgery.parity.decoding.layouts import OutputLayout, is_in_unit_range, passthrough_layout, recognise_layouts
from yolosurgery.parity.decoding.overlap import find_overlap, shared_classes
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.decoding.tensor_layouts import Arrays
from yolosurgery.parity.metrics.errors import distance
from yolosurgery.results import NmsSettings

_UNUSUAL_LAYOUT_PENALTY = 2  # an unusual layout must be this many times closer to be preferred
_MAX_SHAPES_SHOWN = 8


def _image_size(images: Tensor) -> Size:
    return images.shape[2], images.shape[3]


@dataclass(frozen=True, eq=False)
class Predictor:
    """A runner with its output layout. Calling it gives a prediction for the compared classes and anchors."""

    runner: Runner
    layout: OutputLayout
    kept_classes: ClassSelection = None  # the classes that are compared; None for all
    kept_anchors: Anchors | None = None  # the anchors that are compared; None for all
    keeps_best_class: bool = False  # as the other model does
    nms: NmsSettings | None = None  # to apply to each image, as the other model does

    def __call__(self, images: Tensor) -> Prediction:
        return self.decode(self.runner.run(images), images)

    def decode(self, output: Output, images: Tensor) -> Prediction:
        """Decode an output that the runner has given for `images`.

        If it lacks a compared class, all its classes stay, and the comparison reports the difference in shape.
        """
        with catch_model_errors(f"{self.runner.info.path}: its outputs no longer fit the layout of its first ones"):
            prediction = self.layout.decode(output.arrays, _image_size(images)).select_anchors(self.kept_anchors)
        highest_class = max(self.kept_classes or [0])
        class_count = 0 if prediction.classes is None else prediction.classes.shape[-1]
        if prediction.labels is not None or highest_class < class_count:
            prediction = prediction.select_classes(self.kept_classes)
        if self.keeps_best_class:
            prediction = prediction.keep_best_class()
        return prediction.apply_nms(self.nms) if self.nms else prediction

    @property
    def class_names(self) -> list[str] | None:
        """The names of the compared classes, if the model records any."""
        names = self.runner.metadata.names
        return [names[index] for index in self.kept_classes] if names and self.kept_classes else names


@dataclass(frozen=True)
class ModelPair:
    """Two predictors whose predictions correspond element by element, unless one of them ends in NMS."""

    a: Predictor
    b: Predictor
    # One for each additional output set, such as raw maps beside the decoded rows.
    secondary_pairs: Sequence["ModelPair"] = ()
    unread_outputs: Sequence[str] = ()  # the names of a file's outputs that belong to no layout

    def with_runners(self, a: Runner, b: Runner) -> "ModelPair":
        """Return the same pairing for two other runners with the same outputs, such as copies in another precision."""
        further = [pair.with_runners(a, b) for pair in self.secondary_pairs]
        return replace(self, a=replace(self.a, runner=a), b=replace(self.b, runner=b), secondary_pairs=further)

    def with_precision_of_b(self, output: Output) -> "ModelPair":
        """Return the pair with B's precision inferred from its output, if it declares none."""
        if self.b.layout.is_after_nms:  # a few boxes cannot show it
            return self
        return self.with_runners(self.a.runner, self.b.runner.with_precision_from(output))

    def select_anchors(self, a: Anchors, b: Anchors) -> "ModelPair":
        """Return a pair that compares only these anchors of A and of B."""
        further = [pair.select_anchors(a, b) for pair in self.secondary_pairs]
        return replace(
            self, a=replace(self.a, kept_anchors=a), b=replace(self.b, kept_anchors=b), secondary_pairs=further
        )

    def select_classes(self, a: ClassSelection, b: ClassSelection) -> "ModelPair":
        """Return a pair that compares only these classes of A and of B."""
        further = [pair.select_classes(a, b) for pair in self.secondary_pairs]
        return replace(
            self, a=replace(self.a, kept_classes=a), b=replace(self.b, kept_classes=b), secondary_pairs=further
        )

    def drop_unread_arrays(self, outputs: Sequence[Output]) -> list[Output]:
        """Return the outputs of A and of B with only the arrays that some layout reads."""
        read_names = _names_read_by([self, *self.secondary_pairs])
        return [
            Output({name: array for name, array in output.arrays.items() if name in names})
            for output, names in zip(outputs, read_names, strict=True)
        ]


def _names_read_by(pairs: Sequence[ModelPair]) -> tuple[set[str], set[str]]:
    """Return the names of the arrays of A, and of B, that these pairs' layouts read."""
    names_a = {name for pair in pairs for name in pair.a.layout.array_names}
    names_b = {name for pair in pairs for name in pair.b.layout.array_names}
    return names_a, names_b


# The layouts that one runner may have

_OutputSet = Sequence[Predictor]  # one for each layout that a set of arrays may have, the usual one first


def _is_file(runner: Runner) -> bool:
    return runner.network is None


def _is_decoded(output_set: _OutputSet) -> bool:
    return output_set[0].layout.values == "decoded"


def _file_layouts(
    runner: Runner, arrays: Arrays, size: Size, peer_metadata: ModelMetadata, classes_come_last: bool
) -> Iterator[list[OutputLayout]]:
    """Yield the possible layouts of each of a file's output sets."""
    metadata = runner.metadata
    # Our normalised rows are in the order of YOLOv5's TFLite files, unless a fork's own code decodes them.
    has_stock_order = metadata.values == "decoded" and len(arrays) == 1 and not metadata.gives_normalised_boxes
    if best_class_layouts := find_best_class_layouts(arrays, size, metadata, peer_metadata):
        return iter([best_class_layouts])
    return recognise_layouts(arrays, size, metadata, peer_metadata, classes_come_last, has_stock_order)


def _torch_layouts(
    runner: Runner, arrays: Arrays, size: Size, peer_metadata: ModelMetadata, classes_come_last: bool
) -> Iterator[list[OutputLayout]]:
    """Yield the one layout of a PyTorch model's predictions, and then the layouts of any raw maps that it returns.

    Its forward keeps YOLOv5's order. It may also return what its loss needs, which is no prediction.
    """
    metadata = runner.metadata
    names = list(arrays)
    if metadata.task == "classify":
        names = names[-1:]
    elif metadata.bins is not None:
        names = names[:1]
    returned = {name: arrays[name] for name in names if not name.startswith(UNDECODED)}
    undecoded = {name: array for name, array in arrays.items() if name.startswith(UNDECODED)}

    returned_sets = recognise_layouts(returned, size, metadata, peer_metadata, classes_come_last, has_stock_order=True)
    if first_set := next(returned_sets, None):
        yield first_set[:1]
    undecoded_sets = recognise_layouts(undecoded, size, metadata, peer_metadata, classes_come_last)
    raw_layouts = [layouts[0] for layouts in chain(undecoded_sets, returned_sets)]
    if raw_layouts:
        yield raw_layouts


def _unreadable_error(runner: Runner, arrays: Arrays, peer_metadata: ModelMetadata) -> InputError:
    """Return the error for a file whose outputs fit no layout."""
    has_maps = any(array.ndim > 3 for array in arrays.values())
    if runner.is_recording:
        advice = f"The images were taken to be those that the device saw ({runner.info.detail}); else pass --imgsz."
    elif has_maps and peer_metadata.anchors is None and runner.metadata.anchors is None:
        advice = "If they are raw heads, no anchors that fit them are known: compare it with its .pt."
    else:
        advice = "If it has post-processing built in, export it without; or use `yolosurgery export`."
    shapes = ", ".join("×".join(map(str, array.shape)) for array in islice(arrays.values(), _MAX_SHAPES_SHOWN))
    expected = f" for {format_count(peer_metadata.classes, 'class')}" if peer_metadata.classes else ""
    return InputError(
        f"{runner.info.path}: its outputs ({shapes}) are in no layout that we can read{expected}. {advice}"
    )


# Choosing among them


def _counterpart(output_set: _OutputSet, peer_sets: Sequence[_OutputSet]) -> _OutputSet:
    """Return the peer's output set to compare this one with.

    Raw outputs meet raw ones where the peer has some, since only a fork's code can decode its extra columns.
    """
    return next((peer_set for peer_set in peer_sets if _is_decoded(peer_set) == _is_decoded(output_set)), peer_sets[0])


def _auxiliary_shapes(output: Output, read_names: set[str]) -> dict[str, torch.Size]:
    """Return the shapes of the arrays that no layout reads, other than a head's raw maps."""
    return {
        name: array.shape
        for name, array in output.arrays.items()
        if name not in read_names and array.ndim != 5 and not name.startswith(UNDECODED)
    }


class _LayoutMatcher:
    """Chooses the layouts of two runners from their outputs for the same images. Index 0 is A, and index 1 is B."""

    def __init__(
        self, runners: Sequence[Runner], images: Tensor, outputs: Sequence[Output], classes: Sequence[ClassSelection]
    ) -> None:
        self._runners = runners
        self._images = images
        self._outputs = outputs
        self._classes = classes
        self._file_indices = [index for index, runner in enumerate(runners) if _is_file(runner)]

    def _output_sets(self, index: int, classes_come_last: bool) -> Iterator[_OutputSet]:
        """Yield one runner's output sets. Its metadata overrides `classes_come_last`."""
        runner = self._runners[index]
        peer_metadata = self._runners[1 - index].metadata
        if runner.metadata.classes_come_last is not None:
            classes_come_last = runner.metadata.classes_come_last
        find_layouts = _file_layouts if _is_file(runner) else _torch_layouts
        arrays = self._outputs[index].arrays
        for layouts in find_layouts(runner, arrays, _image_size(self._images), peer_metadata, classes_come_last):
            yield [Predictor(runner, layout, self._classes[index]) for layout in layouts]

    def _output_sets_of_both(self, classes_come_last: bool) -> list[list[_OutputSet]]:
        """Return the output sets of A and of B. A PyTorch model's raw maps are read only if a file has raw outputs."""
        sets = {index: list(self._output_sets(index, classes_come_last)) for index in self._file_indices}
        has_raw_outputs = not all(_is_decoded(output_set) for output_set in chain.from_iterable(sets.values()))
        for index in (0, 1):
            if index not in sets:
                sets[index] = list(islice(self._output_sets(index, classes_come_last), None if has_raw_outputs else 1))
        return [sets[0], sets[1]]

    def _misreads_extras_as_scores(self, index: int, predictor: Predictor) -> bool:
        """Return whether the class scores are out of range because a fork has put its extra columns before them."""
        if not predictor.runner.metadata.extra_columns:
            return False
        scores = predictor.decode(self._outputs[index], self._images).classes
        return scores is not None and not is_in_unit_range(scores)

    def find_output_sets(self) -> tuple[list[list[_OutputSet]], int | None]:
        """Return the output sets of A and of B, and the index of the first runner that has none, if there is one."""
        sets = self._output_sets_of_both(classes_come_last=False)
        for index in (0, 1):
            if not sets[index]:
                return sets, index
            usual_predictor = sets[index][0][0]
            if self._misreads_extras_as_scores(index, usual_predictor):
                sets = self._output_sets_of_both(classes_come_last=True)
        return sets, None

    def pair_as_they_come(self, unrecognised: int) -> ModelPair:
        """Pair the arrays as they come, since the runner with this index has no layout.

        That is allowed for a PyTorch model, whose code says what it returns. A file has to match that in shape.
        """
        count = min(len(output.arrays) for output in self._outputs)
        shapes_a = [array.shape for array in islice(self._outputs[0].arrays.values(), count)]
        shapes_b = [array.shape for array in islice(self._outputs[1].arrays.values(), count)]
        for index in (unrecognised, 1 - unrecognised):
            runner = self._runners[index]
            peer_metadata = self._runners[1 - index].metadata
            needs_layout = index == unrecognised and peer_metadata.task != "unknown"
            if _is_file(runner) and (needs_layout or shapes_a != shapes_b):
                raise _unreadable_error(runner, self._outputs[index].arrays, peer_metadata)

        starts_with_rows = count > 0 and len(shapes_a[0]) == 3
        starts_with_boxes = starts_with_rows and any(runner.metadata.strides for runner in self._runners)
        predictors = [
            Predictor(
                runner, passthrough_layout("outputs as they come", list(output.arrays)[:count], starts_with_boxes)
            )
            for runner, output in zip(self._runners, self._outputs, strict=True)
        ]
        return ModelPair(predictors[0], predictors[1])

    def _closest_pair(self, set_a: _OutputSet, set_b: _OutputSet) -> ModelPair:
        """Return the two layouts whose predictions are closest, or raise InputError if one of those is unsupported.

        Shapes cannot tell two arrays of one width apart, or one order of the rows from another. Values can.
        """
        if set_a[0].layout.gives_best_class or set_b[0].layout.gives_best_class:
            set_a, set_b = ([replace(each, keeps_best_class=True) for each in side] for side in (set_a, set_b))
        if len(set_a) == len(set_b) == 1:
            return ModelPair(set_a[0], set_b[0])
        predictions_a = [predictor.decode(self._outputs[0], self._images) for predictor in set_a]
        predictions_b = [predictor.decode(self._outputs[1], self._images) for predictor in set_b]
        distances = {}
        for i, j in product(range(len(set_a)), range(len(set_b))):
            unusual_layouts = int(i > 0) + int(j > 0)
            both_unsupported = not set_a[i].layout.is_supported and not set_b[j].layout.is_supported
            if both_unsupported and unusual_layouts:
                continue  # two misreadings can shrink both models' boxes alike, and so seem close
            distances[i, j] = distance(predictions_a[i], predictions_b[j]) * _UNUSUAL_LAYOUT_PENALTY**unusual_layouts

        i, j = min(distances, key=lambda choice: distances[choice])
        for predictor in (set_a[i], set_b[j]):
            if not predictor.layout.is_supported:
                raise InputError(
                    f"{predictor.runner.info.path} gives its {predictor.layout.description}, where YOLOv5 gives a "
                    "centre and a size in pixels. We do not compare that layout: export it without that step."
                )
        return ModelPair(set_a[i], set_b[j])

    def _pair_auxiliary_outputs(self, pairs: Sequence[ModelPair]) -> ModelPair | None:
        """Pair what a fork returns beside its boxes, such as a map of the road, if both give the same shapes."""
        a, b = self._runners
        if not any(runner.network and runner.network.describe_non_stock() for runner in (a, b)):
            return None
        names_a, names_b = _names_read_by(pairs)
        shapes_a = _auxiliary_shapes(self._outputs[0], names_a)
        shapes_b = _auxiliary_shapes(self._outputs[1], names_b)
        if not shapes_a or list(shapes_a.values()) != list(shapes_b.values()):
            return None
        return ModelPair(
            Predictor(a, passthrough_layout("further outputs", list(shapes_a))),
            Predictor(b, passthrough_layout("further outputs", list(shapes_b))),
        )

    def pair_output_sets(self, sets_a: Sequence[_OutputSet], sets_b: Sequence[_OutputSet]) -> ModelPair:
        """Pair every output set of the file that has more of them, since we cannot know which its user reads."""
        a, b = self._runners
        if _is_file(a) and (not _is_file(b) or len(sets_a) > len(sets_b)):
            pairs = [self._closest_pair(set_a, _counterpart(set_a, sets_b)) for set_a in sets_a]
        else:
            pairs = [self._closest_pair(_counterpart(set_b, sets_a), set_b) for set_b in sets_b]
        if auxiliary_pair := self._pair_auxiliary_outputs(pairs):
            pairs.append(auxiliary_pair)

        read_names = _names_read_by(pairs)
        unread = [
            name
            for index in self._file_indices
            for name in self._outputs[index].arrays
            if name not in read_names[index]
        ]
        return replace(pairs[0], secondary_pairs=pairs[1:], unread_outputs=unread)


def _check_not_reduced(runner: Runner, prediction: Prediction, peer_prediction: Prediction) -> None:
    if not _is_file(runner):
        return
    if description := reduced_outputs.describe_reduction(runner, prediction, peer_prediction):
        raise reduced_outputs.reduced_outputs_error(runner, description)


def _find_nms_layout(runner: Runner, output: Output, images: Tensor, peer: Runner) -> OutputLayout | None:
    if not _is_file(runner):
        return None
    return find_detection_layout(runner.info.path, output.arrays, _image_size(images), runner.metadata, peer.metadata)


def _pair_with_nms(
    runners: Sequence[Runner], images: Tensor, outputs: Sequence[Output], classes: Sequence[ClassSelection]
) -> ModelPair | None:
    """Return the pair if either runner ends in NMS. Their rows do not correspond, so each is then read by itself."""
    layouts = [_find_nms_layout(runners[index], outputs[index], images, runners[1 - index]) for index in (0, 1)]
    if not any(layouts):
        return None
    a, b = (
        Predictor(runner, layout or match_outputs(runner, runner, images, [output] * 2, (None, None)).a.layout, kept)
        for runner, layout, output, kept in zip(runners, layouts, outputs, classes, strict=True)
    )
    return ModelPair(
        a, b, unread_outputs=[name for name in outputs[1].arrays if layouts[1] and name not in b.layout.array_names]
    )


def match_outputs(
    a: Runner,
    b: Runner,
    images: Tensor,
    outputs: Sequence[Output],
    kept: tuple[ClassSelection, ClassSelection] | None = None,
) -> ModelPair:
    """Find the layouts of two runners from their `outputs` for `images`, and return them as a pair.

    `kept` gives the classes of A and of B to compare. Without it, the classes and anchors that the two have in common
    are worked out from their names and values. Raises InputError for outputs that cannot be compared.
    """
    classes = kept or shared_classes(a.metadata, b.metadata)
    if pair_with_nms := _pair_with_nms((a, b), images, outputs, classes):
        return pair_with_nms
    matcher = _LayoutMatcher((a, b), images, outputs, classes)
    sets, unrecognised = matcher.find_output_sets()
    if unrecognised is not None:
        return matcher.pair_as_they_come(unrecognised)
    pair = matcher.pair_output_sets(sets[0], sets[1])
    if kept is not None and not _is_file(a) and not _is_file(b):
        return pair

    # These have all of each model's classes and anchors.
    prediction_a = pair.a.layout.decode(outputs[0].arrays, _image_size(images))
    prediction_b = pair.b.layout.decode(outputs[1].arrays, _image_size(images))
    _check_not_reduced(a, prediction_a, prediction_b)
    _check_not_reduced(b, prediction_b, prediction_a)
    if kept is not None or pair.a.keeps_best_class:
        return pair
    overlap = find_overlap(a, b, prediction_a, prediction_b)
    pair = pair.select_classes(*overlap.classes)
    return pair.select_anchors(*overlap.anchors) if overlap.anchors else pair
