"""Which classes and anchors two models have in common, after --classes, --add-classes or a merge.

Names and shapes come first. Values decide only what those leave open: which of a merged head's anchors are one
source's, and whether a class that only one side names is new and silent, or an old one renamed.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.backends.runner import ModelMetadata, Runner
from yolosurgery.data.class_names import pair_names
from yolosurgery.graph.interface import Anchors, ClassSelection
from yolosurgery.parity.decoding.prediction import Prediction

_SILENT = 0.01  # a new class scores under 0.001, and rounding can raise that
_ALIKE = 0.3  # mean difference of two classes' log scores


class Overlap(NamedTuple):
    """What to compare on each side, in step. None is everything."""

    classes: tuple[ClassSelection, ClassSelection]
    anchors: tuple[Anchors, Anchors] | None = None


def _paired_by_name(a: ModelMetadata, b: ModelMetadata) -> dict[int, int]:
    if not a.names or not b.names or (len(a.names), len(b.names)) != (a.classes, b.classes):
        return {}
    return pair_names(a.names, b.names)


def _as_kept(pairs: dict[int, int], a: ModelMetadata, b: ModelMetadata) -> tuple[ClassSelection, ClassSelection]:
    is_whole = a.classes == b.classes == len(pairs) and all(first == second for first, second in pairs.items())
    return (None, None) if is_whole or not pairs else (list(pairs), list(pairs.values()))


def shared_classes(a: ModelMetadata, b: ModelMetadata) -> tuple[ClassSelection, ClassSelection]:
    """Return each side's classes that have a name in common, unless the two lists are in step as they are."""
    return _as_kept(_paired_by_name(a, b), a, b)


def _is_merged(runner: Runner) -> bool:
    return runner.network is not None and runner.network.stems != [0]


def _by_anchor(prediction: Prediction, values: Tensor) -> dict[float, Tensor]:
    """Split (batch, candidates, columns) into (anchors, cells, columns) for each stride, for the first image."""
    parts = values[0].split([level.candidates for level in prediction.levels])
    levels = zip(prediction.levels, parts, strict=True)
    return {level.stride: part.unflatten(0, (level.anchors, -1)) for level, part in levels}


def _matched_anchors(part: Prediction, whole: Prediction, pairs: dict[int, int]) -> Anchors | None:
    """Return the anchors of `whole` that come closest to each of `part`, if it has all of those and more."""
    anchors = {level.stride: level.anchors for level in whole.levels}
    has_room = all(anchors.get(level.stride, 0) >= level.anchors for level in part.levels)
    if not part.levels or not has_room or list(part.levels) == list(whole.levels):
        return None

    def table(prediction: Prediction, classes: Sequence[int]) -> dict[float, Tensor]:
        assert prediction.boxes is not None and prediction.confidences is not None
        # Two sources may have the same boxes, and then only the scores tell them apart.
        scores = 100 * prediction.confidences[..., list(classes)]
        return _by_anchor(prediction, torch.cat([prediction.boxes, scores], 2))

    others = table(whole, list(pairs.values()))
    matched: dict[float, list[int]] = {}
    for stride, own in table(part, list(pairs)).items():
        matched[stride] = []
        for values in own:
            errors = (others[stride] - values).abs().mean((1, 2))
            errors[matched[stride]] = torch.inf
            matched[stride].append(int(errors.argmin()))
    return matched


def _highest(prediction: Prediction) -> Tensor:
    assert prediction.classes is not None
    return prediction.classes.flatten(0, -2).amax(0)


def _in_a_merge(
    part: ModelMetadata, whole: ModelMetadata, pairs: dict[int, int], own: Prediction, every: Prediction
) -> dict[int, int]:
    """Follow --shared-classes. `own` is the merged prediction on one source's anchors, and `every` on all of them."""
    here, anywhere = _highest(own), _highest(every)
    followed = {}
    for index, other in pairs.items():
        pattern = re.compile(re.escape((part.names or [])[index]) + r"(_\d+)+")
        renamed = [n for n, name in enumerate(whole.names or ()) if pattern.fullmatch(name) and here[n] > here[other]]
        if here[other] < _SILENT and renamed:  # `separate`
            followed[index] = max(renamed, key=lambda n: float(here[n]))
        elif here[other] >= _SILENT / 100 or anywhere[other] <= 2 * here[other]:  # else `first` left it to another
            followed[index] = other
    return followed


def _has_only_new_classes(a: Prediction, b: Prediction, pairs: dict[int, int]) -> bool:
    """Return whether each class that only `b` names is silent, and is none of those that only `a` names."""
    assert a.confidences is not None and b.confidences is not None
    if a.confidences.shape[:-1] != b.confidences.shape[:-1]:
        return False
    dropped = [index for index in range(a.confidences.shape[-1]) if index not in pairs]
    added = [index for index in range(b.confidences.shape[-1]) if index not in pairs.values()]
    if (_highest(b)[added] >= _SILENT).any():
        return False
    old = (a.confidences[..., dropped].flatten(0, -2) + 1e-9).log()
    new = (b.confidences[..., added].flatten(0, -2) + 1e-9).log()
    return not old.numel() or all((old - column[:, None]).abs().mean(0).min() > _ALIKE for column in new.T)


def _inverse(pairs: dict[int, int]) -> dict[int, int]:
    return dict(sorted((second, first) for first, second in pairs.items()))


def _inside(
    runners: Sequence[Runner], predictions: Sequence[Prediction], pairs: dict[int, int]
) -> tuple[dict[int, int], Anchors, Anchors] | None:
    """Find the first model inside the second. Return the pairs of classes, and the anchors of each."""
    part, whole = predictions
    matched = _matched_anchors(part, whole, pairs)
    if matched is None:
        return None
    others = {n.stride: [k for k in range(n.anchors) if k not in matched.get(n.stride, ())] for n in whole.levels}
    is_merge = _is_merged(runners[1]) or whole.levels[0].anchors > part.levels[0].anchors
    if not is_merge and float(whole.of_anchors(others).best.max()) >= _SILENT:
        return None
    if is_merge and pairs:
        pairs = _in_a_merge(runners[0].metadata, runners[1].metadata, pairs, whole.of_anchors(matched), whole)
    return pairs, {level.stride: range(level.anchors) for level in part.levels}, matched


def find_overlap(a: Runner, b: Runner, first: Prediction, second: Prediction) -> Overlap:
    """Return what to compare of two models, given all that each predicts for one image."""
    pairs = _paired_by_name(a.metadata, b.metadata)
    widths = [None if side.classes is None else side.classes.shape[-1] for side in (first, second)]
    if None in widths or (pairs and widths != [a.metadata.classes, b.metadata.classes]):
        return Overlap(shared_classes(a.metadata, b.metadata))

    anchors = None
    if found := _inside((a, b), (first, second), pairs):
        pairs, anchors = found[0], (found[1], found[2])
    # A graph that has lost anchors is a fault, so the other way round A has to be a merged checkpoint.
    elif _is_merged(a) and (found := _inside((b, a), (second, first), _inverse(pairs))):
        pairs, anchors = _inverse(found[0]), (found[2], found[1])
    if anchors:
        first, second = first.of_anchors(anchors[0]), second.of_anchors(anchors[1])

    is_subset = len(pairs) == min(a.metadata.classes or 0, b.metadata.classes or 0)
    if pairs and not is_subset:
        is_extended = _has_only_new_classes(first, second, pairs)
        if not is_extended and not _has_only_new_classes(second, first, _inverse(pairs)):
            pairs = {}  # a class was renamed, so the names are compared as they stand
    return Overlap(_as_kept(pairs, a.metadata, b.metadata), anchors)
