"""Checks of a B that ends in NMS. Its detections are all that can be compared, so there must be enough of them."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import combinations

import torch

from yolosurgery.errors import RunError
from yolosurgery.parity.checks.accuracy import is_accuracy_validated, way_to_validate
from yolosurgery.parity.checks.graphs import resize_to_other_size
from yolosurgery.parity.checks.outputs import allowed_changes, check_rounding_noise, doubt_too_few_classes
from yolosurgery.parity.findings import cause, doubt, failure, limitation, note
from yolosurgery.parity.metrics.black_box_stats import MIN_CONFIDENT_BOXES, MIN_CONFIDENT_IMAGES
from yolosurgery.parity.nms_evidence import NmsEvidence
from yolosurgery.results import DetectionCounts, Finding

_MIN_DETECTIONS = 20  # in fp32, where each one is a sharp test
_MIN_IMAGES = 2
_BATCH_IMAGES = 2


def _differ(evidence: NmsEvidence, counts: DetectionCounts) -> bool:
    return counts.changed > allowed_changes(evidence, counts)


def check_rounding(evidence: NmsEvidence) -> Iterator[Finding]:
    """Doubt INT8 unless its accuracy, or the same graph without NMS, has been verified."""
    if evidence.verified_before != "nothing":
        return
    yield from check_rounding_noise(evidence)
    if evidence.profile.precision == "int8" and not is_accuracy_validated(evidence):
        yield doubt("int8_after_nms", remedy=way_to_validate(evidence))


def check_batch(evidence: NmsEvidence) -> Iterator[Finding]:
    """Fail a graph unless each position in its batch gives that image's detections. A free batch is tried with two."""
    graph = evidence.pair.b
    batch_size = graph.runner.metadata.fixed_batch or _BATCH_IMAGES
    if batch_size == 1:
        return
    image = max(evidence.detections.worst, key=lambda compared: compared.result.counts.matched).image.tensor
    inputs = [image.flip(3) if position % _BATCH_IMAGES else image for position in range(batch_size)]
    try:
        batch = graph(torch.cat(inputs))
    except RunError as error:
        yield failure("batch_crashed", batch=batch_size, error=str(error))
        return
    assert batch.boxes is not None
    nothing = batch.for_image(0).select_rows(torch.arange(0, device="cpu"))
    positions = sorted({0, 1, batch_size - 1})
    found = [batch.for_image(position) if position < len(batch.boxes) else nothing for position in positions]
    for position, detections in zip(positions, found, strict=True):
        counts = evidence.count_changes([inputs[position]], [detections])
        has_lost_all = counts.lost > 1 and not counts.matched
        if _differ(evidence, counts) or has_lost_all:
            yield failure("batch_detections_differ", batch=batch_size, counts=counts)
            return


def check_free_size(evidence: NmsEvidence) -> Iterator[Finding]:
    """Fail a graph that declares a free image size, and gives other detections than A at another one."""
    pair = evidence.pair
    if not pair.b.runner.declares_shapes or all(pair.b.runner.metadata.fixed_size):
        return
    inputs = [resize_to_other_size(pair.b, pair.a, image) for image in evidence.inputs]
    size = list(inputs[0].shape[2:])
    try:
        found = [pair.b(images).for_image(0) for images in inputs]
    except RunError as error:
        yield failure("other_size_crashed", size=size, error=str(error))
        return
    if not any(pair.a.runner.metadata.fixed_size) and _differ(evidence, evidence.count_changes(inputs, found)):
        yield failure("other_size_differs", path=pair.b.runner.info.path, size=size)


def check_enough_detections(evidence: NmsEvidence) -> Iterator[Finding]:
    """Doubt a comparison of too few detections, or of too few classes."""
    if evidence.verified_before == "candidates and NMS":
        return
    detections = evidence.compared_detections
    images = evidence.images_with_detections
    needed = _MIN_DETECTIONS
    needed_images = _MIN_IMAGES if evidence.verified_before == "nothing" else 1
    has_enough = detections >= needed and images >= needed_images
    if evidence.profile.precision != "fp32" and evidence.verified_before == "nothing":  # the statistics must decide
        needed = MIN_CONFIDENT_BOXES
        needed_images = MIN_CONFIDENT_IMAGES
        has_enough = evidence.confident_boxes.has_enough or (has_enough and is_accuracy_validated(evidence))
        detections, images = evidence.confident_boxes.counts
    if not has_enough:
        yield doubt(
            "too_few_detections", detections=detections, images=images, needed=needed, needed_images=needed_images
        )
    elif evidence.verified_before == "nothing":
        yield from doubt_too_few_classes(evidence, evidence.detected_classes, evidence.class_count)


def check_scope(evidence: NmsEvidence) -> Iterator[Finding]:
    """Limit the verdict to the detections, unless every candidate has been verified before."""
    if evidence.verified_before != "nothing":
        yield note("verified_before_nms", at_low_threshold=evidence.verified_before == "candidates and NMS")
        return
    yield limitation(
        "detections_only",
        detections=evidence.compared_detections,
        classes=len(evidence.detected_classes),
        of_classes=evidence.class_count,
        settings=evidence.settings,
        is_inferred=evidence.are_settings_inferred,
    )


def find_other_settings(evidence: NmsEvidence) -> Finding | None:
    """Return the fewest changes to the settings under which B's detections are right on the worst images.

    That is a cause if it contradicts what is stated, and else a doubt, since the user may have meant it.
    """
    counts = evidence.detections.counts
    boxes_are_right = all(measure.passed for _, measure in evidence.measures())
    if not (counts and boxes_are_right and evidence.compared_detections and _differ(evidence, counts)):
        return None
    found = [evidence.pair.b(images).for_image(0) for images in evidence.inputs]
    alternatives = asdict(replace(evidence.tightest_settings, agnostic=not evidence.settings.agnostic))
    names = ("agnostic", "conf", "iou", "max_det")
    for changed in (choice for count in range(1, len(names) + 1) for choice in combinations(names, count)):
        changes = {name: alternatives[name] for name in changed}
        if not _differ(evidence, evidence.count_changes(evidence.inputs, found, **changes)):
            settings = replace(evidence.settings, **changes)
            may_be_meant = "agnostic" not in changed and evidence.stated.keys().isdisjoint(changed)
            if may_be_meant:
                return doubt("unusual_nms_settings", settings=settings)
            return cause("other_nms_settings", settings=settings)
    return None
