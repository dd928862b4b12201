"""Checks of the outputs themselves: their worst errors, the detections after NMS, and the statistics below fp32."""

import math
from collections.abc import Iterator
from typing import Any

from yolosurgery.parity.checks.accuracy import is_accuracy_validated, way_to_validate
from yolosurgery.parity.evidence import HEAD_SCOPE, ConversionEvidence, Evidence, VerificationEvidence
from yolosurgery.parity.findings import doubt, failure, limitation
from yolosurgery.parity.metrics.black_box_stats import CONFIDENT_SCOPE
from yolosurgery.parity.metrics.class_choice import CLASS_INDICES
from yolosurgery.parity.metrics.errors import SCORES, ErrorAccumulator
from yolosurgery.parity.metrics.statistics import CENTRES, CLASSES, LOGITS, OBJECTNESS, SIZES
from yolosurgery.results import DetectionCounts, Finding, Measure, Statistic

_MAX_ROUNDING_FACTOR = 2  # times its limit. Up to here, a statistic that may be INT8 rounding is only a doubt
_SEEN_BY_ACCURACY = (
    CENTRES,
    SIZES,
    OBJECTNESS,
    CLASSES,
    CLASS_INDICES,
    SCORES,
    LOGITS,
)  # box mAP does not see masks or landmarks
# Up to this many classes, one that is wrong costs 0.02 mAP, so each must be seen. A model with more needs only some.
_MAX_CLASSES_ALL_SEEN = 25
_MIN_CLASSES_SEEN = 10


def excess_values(measure: Measure, errors: ErrorAccumulator) -> dict[str, Any]:
    """Return a finding's values for an output whose worst error is too large."""
    return {"measure": measure, "shapes": errors.shape_mismatches.get(measure.name)}


def check_worst_errors(evidence: Evidence) -> Iterator[Finding]:
    """Fail each kind of output whose worst error is over its tolerance, or is not finite."""
    context = {}
    if isinstance(evidence, ConversionEvidence):
        context = {"subject": evidence.subject, "in_repo": evidence.in_repo}
    for outputs, measure in evidence.measures():
        if not measure.passed:
            yield failure("output_differs", scope=outputs.scope, **excess_values(measure, outputs.errors), **context)


def allowed_changes(evidence: VerificationEvidence, counts: DetectionCounts | None = None) -> int:
    """Return how many detections may be lost, gained or relabelled: of `counts`, or else of all that were compared."""
    counts = counts or evidence.detections.counts
    expected = evidence.profile.max_changed * (counts.matched + counts.changed) if counts else 0
    if evidence.profile.user.max_changed is not None:
        return int(expected)
    # The default is a rate, which a handful of boxes can exceed by chance. So three standard deviations are added.
    return int(expected + 3 * math.sqrt(expected))


def check_detections(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Fail if too many detections are lost, gained or relabelled after NMS."""
    counts = evidence.detections.counts
    allowed = allowed_changes(evidence)
    if counts and counts.changed > allowed:
        yield failure("detections_differ", counts=counts, allowed=allowed)


def _name_unseen_classes(evidence: VerificationEvidence, seen: set[int], count: int) -> list[str | int]:
    names = evidence.pair.a.class_names or evidence.pair.b.class_names or []
    return [names[index] if index < len(names) else index for index in range(count) if index not in seen]


def doubt_too_few_classes(evidence: VerificationEvidence, seen: set[int], count: int) -> Iterator[Finding]:
    """Doubt a B that gives one class for each box, if the images have shown too few of its `count` classes."""
    needed = count if count <= _MAX_CLASSES_ALL_SEEN else _MIN_CLASSES_SEEN
    if len(seen) < needed and not is_accuracy_validated(evidence):
        yield doubt(
            "too_few_classes", missing=_name_unseen_classes(evidence, seen, count), seen=len(seen), needed=needed
        )


def check_best_classes(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Limit the verdict on a B that gives only each box's best class to the classes that were ever the best."""
    pair = evidence.pair
    count = len(pair.a.kept_classes or ()) or pair.a.runner.metadata.classes or pair.b.runner.metadata.classes or 1
    seen = evidence.outputs[0].class_choice.seen_classes
    if not pair.a.keeps_best_class or count == 1 or len(seen) >= count:
        return
    if not pair.b.runner.is_our_own:  # our ending treats all classes alike, so those that were seen test it
        yield from doubt_too_few_classes(evidence, seen, count)
    yield limitation("some_classes_only", missing=_name_unseen_classes(evidence, seen, count), of_classes=count)


def check_objectness_resolution(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Doubt a comparison in which a model rounded nearly every objectness score to zero."""
    if evidence.are_comparable and not all(outputs.statistics.resolves_objectness for outputs in evidence.outputs):
        yield doubt("objectness_unresolved")


def _over_limit(evidence: VerificationEvidence) -> list[Statistic]:
    """Return the statistics that are over their limits, with the most telling last."""
    over = [statistic for statistic in evidence.statistics if not statistic.passed]
    return sorted(over, key=lambda statistic: (statistic.aspect == "mix-up", abs(statistic.value) / statistic.limit))


def _may_be_rounding(statistic: Statistic, evidence: VerificationEvidence) -> bool:
    """Return whether a right INT8 model that is noisier than most could give a statistic this far over its limit."""
    if evidence.profile.precision != "int8" or not abs(statistic.value) <= _MAX_ROUNDING_FACTOR * statistic.limit:
        return False
    isolated = evidence.isolated_layers
    if isolated is None:  # B's layers are hidden
        is_from_clipping = evidence.has_few_detections and statistic.aspect != "bias"
        return statistic.aspect == "noise" or statistic.scope == CONFIDENT_SCOPE or is_from_clipping
    if isolated.head is None:  # its layers are visible and do not match A's, so it is another network
        return False
    # Given the same features, the head has only its own rounding, which adds noise and nothing else.
    return statistic.scope != HEAD_SCOPE or statistic.aspect == "noise"


def check_statistics(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Fail each kind of output that has a statistic which rounding cannot explain, and report its worst one."""
    worst = {
        statistic.name: statistic for statistic in _over_limit(evidence) if not _may_be_rounding(statistic, evidence)
    }
    for statistic in worst.values():
        yield failure("statistic_over_limit", statistic=statistic)


def check_rounding_noise(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Doubt statistics that are over their limits but may be INT8 rounding, unless the accuracy has been validated."""
    borderline = [statistic for statistic in _over_limit(evidence) if _may_be_rounding(statistic, evidence)]
    for statistic in borderline:
        if statistic.name not in _SEEN_BY_ACCURACY:
            yield doubt("noise_not_seen_by_map", statistic=statistic)

    measurable = [statistic for statistic in borderline if statistic.name in _SEEN_BY_ACCURACY]
    is_from_outliers = evidence.isolated_layers is None and evidence.outliers.names()  # those are a doubt already
    if measurable and not is_from_outliers and not is_accuracy_validated(evidence):
        yield doubt("int8_noisy", statistic=measurable[-1], remedy=way_to_validate(evidence))
