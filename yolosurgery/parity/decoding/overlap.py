"""Which classes and anchors two models have in common, after --classes, --add-classes or a merge.

Names and shapes come first. Values decide only what those leave open: which of a merged head's anchors belong to one
source model, and whether a class that only one model names is new or an old one renamed. A new class or anchor is
silent: it has not been trained, and scores near zero everywhere.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.backends.runner import ModelMetadata, Runner
from yolosurgery.data.class_names import match_class_names
from yolosurgery.graph.interface import Anchors, ClassSelection
from yolosurgery.parity.decoding.prediction import Prediction

_ClassMap = dict[int, int]  # from class indices of one model to those of the other

_SILENT_SCORE = 0.01  # a new class scores under 0.001, and rounding can raise that
_SUPPRESSED_SCORE = _SILENT_SCORE / 100  # below this, a merge may have switched a class off on one source's anchors
_SAME_CLASS_DISTANCE = 0.3  # two classes are the same up to this mean difference of their log scores
_SCORE_WEIGHT = 100  # of a difference in confidence against one in pixels, when anchors are matched


class Overlap(NamedTuple):
    """The classes and anchors of A and of B that are compared, in corresponding order. None means all of them."""

    classes: tuple[ClassSelection, ClassSelection]
    anchors: tuple[Anchors, Anchors] | None = None


class _Embedding(NamedTuple):
    """Where one model's head, the part, lies within a larger one, the whole."""

    class_map: _ClassMap  # from the part to the whole
    part_anchors: Anchors
    whole_anchors: Anchors


def _invert(class_map: _ClassMap) -> _ClassMap:
    return dict(sorted((second, first) for first, second in class_map.items()))


def _match_classes_by_name(a: ModelMetadata, b: ModelMetadata) -> _ClassMap:
    """Map the classes of A to those of B with the same names. It is empty unless both name all their classes."""
    if not a.names or not b.names:
        return {}
    if len(a.names) != a.classes or len(b.names) != b.classes:
        return {}
    return match_class_names(a.names, b.names)


def _to_selections(class_map: _ClassMap, a: ModelMetadata, b: ModelMetadata) -> tuple[ClassSelection, ClassSelection]:
    covers_all = a.classes == b.classes == len(class_map)
    is_identity = covers_all and all(first == second for first, second in class_map.items())
    if is_identity or not class_map:
        return None, None
    return list(class_map), list(class_map.values())


def shared_classes(a: ModelMetadata, b: ModelMetadata) -> tuple[ClassSelection, ClassSelection]:
    """Return the classes of A and of B that have a name in common. Both are None if all match in order, or none do."""
    return _to_selections(_match_classes_by_name(a, b), a, b)


def _is_merged_checkpoint(runner: Runner) -> bool:
    return runner.network is not None and runner.network.stems != [0]


def _values_by_anchor(prediction: Prediction, classes: Sequence[int]) -> dict[float, Tensor]:
    """Return the first image's boxes and these classes' scores, as (anchors, cells, columns) for each stride."""
    assert prediction.boxes is not None and prediction.confidences is not None
    # Two source models may have the same boxes, and then only the scores tell them apart.
    scores = _SCORE_WEIGHT * prediction.confidences[..., list(classes)]
    rows = torch.cat([prediction.boxes, scores], 2)[0]
    rows_by_level = rows.split([level.candidates for level in prediction.levels])
    return {
        level.stride: level_rows.unflatten(0, (level.anchors, -1))
        for level, level_rows in zip(prediction.levels, rows_by_level, strict=True)
    }


def _match_anchors(part: Prediction, whole: Prediction, class_map: _ClassMap) -> Anchors | None:
    """Greedily match each anchor of `part` to the closest of `whole`, if `whole` has all of those and more."""
    anchor_counts = {level.stride: level.anchors for level in whole.levels}
    has_enough = all(anchor_counts.get(level.stride, 0) >= level.anchors for level in part.levels)
    if not part.levels or not has_enough or list(part.levels) == list(whole.levels):
        return None

    whole_values = _values_by_anchor(whole, list(class_map.values()))
    matched = {}
    for stride, part_values in _values_by_anchor(part, list(class_map)).items():
        taken: list[int] = []
        for anchor_values in part_values:
            errors = (whole_values[stride] - anchor_values).abs().mean((1, 2))
            errors[taken] = torch.inf
            taken.append(int(errors.argmin()))
        matched[stride] = taken
    return matched


def _peak_class_scores(prediction: Prediction) -> Tensor:
    """Return each class's highest score over all images and candidates: (classes,)."""
    assert prediction.classes is not None
    return prediction.classes.flatten(0, -2).amax(0)


def _follow_merge_policy(
    class_map: _ClassMap, source: ModelMetadata, merged: ModelMetadata, on_source: Prediction, on_all: Prediction
) -> _ClassMap:
    """Correct a map from a source model's classes to a merged model's, for what --shared-classes did to them.

    `on_source` is the merged model's prediction on the source's anchors, and `on_all` that on all its anchors.
    """
    peaks = _peak_class_scores(on_source)
    peaks_anywhere = _peak_class_scores(on_all)
    corrected = {}
    for source_class, merged_class in class_map.items():
        peak = peaks[merged_class]
        # `separate` gives the class a numbered name, such as "cat_2".
        numbered_name = re.compile(re.escape((source.names or [])[source_class]) + r"(_\d+)+")
        renamed = [
            index
            for index, name in enumerate(merged.names or ())
            if numbered_name.fullmatch(name) and peaks[index] > peak
        ]
        # `first` switches the class off here, and leaves it to another source.
        is_still_predicted = peak >= _SUPPRESSED_SCORE or peaks_anywhere[merged_class] <= 2 * peak
        if peak < _SILENT_SCORE and renamed:
            corrected[source_class] = max(renamed, key=lambda index: float(peaks[index]))
        elif is_still_predicted:
            corrected[source_class] = merged_class
    return corrected


def _adds_only_new_classes(old: Prediction, new: Prediction, class_map: _ClassMap) -> bool:
    """Return whether each class that only `new` names is silent, and is none of those that only `old` names."""
    assert old.confidences is not None and new.confidences is not None
    if old.confidences.shape[:-1] != new.confidences.shape[:-1]:
        return False
    dropped = [index for index in range(old.confidences.shape[-1]) if index not in class_map]
    added = [index for index in range(new.confidences.shape[-1]) if index not in class_map.values()]
    if (_peak_class_scores(new)[added] >= _SILENT_SCORE).any():
        return False

    # A renamed class is silent too if the image has none of it, but its log scores then match a dropped class's.
    dropped_scores = (old.confidences[..., dropped].flatten(0, -2) + 1e-9).log()  # (candidates, classes)
    added_scores = (new.confidences[..., added].flatten(0, -2) + 1e-9).log()
    if not dropped_scores.numel():
        return True
    distances = ((dropped_scores - scores[:, None]).abs().mean(0).min() for scores in added_scores.T)
    return all(distance > _SAME_CLASS_DISTANCE for distance in distances)


def _find_embedding(
    part_runner: Runner, whole_runner: Runner, part: Prediction, whole: Prediction, class_map: _ClassMap
) -> _Embedding | None:
    """Find one model's anchors among another's. Unless that other is a merge, its remaining anchors must be silent."""
    matched = _match_anchors(part, whole, class_map)
    if matched is None:
        return None
    is_merge = _is_merged_checkpoint(whole_runner) or whole.levels[0].anchors > part.levels[0].anchors
    if not is_merge:
        unmatched = {
            level.stride: [anchor for anchor in range(level.anchors) if anchor not in matched.get(level.stride, ())]
            for level in whole.levels
        }
        if float(whole.select_anchors(unmatched).best_confidences.max()) >= _SILENT_SCORE:
            return None
    elif class_map:
        on_part = whole.select_anchors(matched)
        class_map = _follow_merge_policy(class_map, part_runner.metadata, whole_runner.metadata, on_part, whole)
    part_anchors = {level.stride: range(level.anchors) for level in part.levels}
    return _Embedding(class_map, part_anchors, matched)


def find_overlap(a: Runner, b: Runner, prediction_a: Prediction, prediction_b: Prediction) -> Overlap:
    """Return what to compare of two models, given their predictions for one image with all classes and anchors."""
    class_map = _match_classes_by_name(a.metadata, b.metadata)
    if prediction_a.classes is None or prediction_b.classes is None:
        return Overlap(_to_selections(class_map, a.metadata, b.metadata))
    output_classes = (prediction_a.classes.shape[-1], prediction_b.classes.shape[-1])
    if class_map and output_classes != (a.metadata.classes, b.metadata.classes):  # the names do not fit the outputs
        return Overlap(_to_selections(class_map, a.metadata, b.metadata))

    anchors = None
    if a_in_b := _find_embedding(a, b, prediction_a, prediction_b, class_map):
        class_map = a_in_b.class_map
        anchors = (a_in_b.part_anchors, a_in_b.whole_anchors)
    elif _is_merged_checkpoint(a):  # otherwise a B with fewer anchors has lost some, which is a fault
        b_in_a = _find_embedding(b, a, prediction_b, prediction_a, _invert(class_map))
        if b_in_a:
            class_map = _invert(b_in_a.class_map)
            anchors = (b_in_a.whole_anchors, b_in_a.part_anchors)
    if anchors:
        prediction_a = prediction_a.select_anchors(anchors[0])
        prediction_b = prediction_b.select_anchors(anchors[1])

    is_subset = len(class_map) == min(a.metadata.classes or 0, b.metadata.classes or 0)
    if class_map and not is_subset:  # each model names a class that the other does not
        b_extends_a = _adds_only_new_classes(prediction_a, prediction_b, class_map)
        if not b_extends_a and not _adds_only_new_classes(prediction_b, prediction_a, _invert(class_map)):
            class_map = {}  # a class was renamed, so all classes are compared in their order
    return Overlap(_to_selections(class_map, a.metadata, b.metadata), anchors)
