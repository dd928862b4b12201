"""Checks of what a graph promises beyond the compared images: other batches, other sizes and higher scores."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from yolosurgery.backends.image_size import size_step
from yolosurgery.errors import RunError
from yolosurgery.parity.checks.outputs import excess_values
from yolosurgery.parity.decoding.pairing import Predictor
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.evidence import VerificationEvidence
from yolosurgery.parity.findings import doubt, failure
from yolosurgery.parity.metrics.errors import CONFIDENT, ErrorAccumulator, distance
from yolosurgery.parity.tolerances import PROFILES, ToleranceProfile
from yolosurgery.results import Finding

_MAX_ERROR_GROWTH = 5  # times the error at the compared size. Rounding changes far less than that with the size
_INT8_CEILING = 0.7  # a calibration that saw what the model finds leaves room for higher scores
_FLOAT_CEILING = 0.95  # a sigmoid in floats reaches 1
_CEILING_MARGIN = 0.05


def check_batch(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Fail a graph unless each position in its batch gives what the first does. A free batch is tried with two."""
    for model in (evidence.pair.a, evidence.pair.b):
        batch_size = model.runner.metadata.fixed_batch or 2
        if model.runner.network is None and batch_size > 1:
            yield from _compare_batch_positions(model, evidence.inputs[0], batch_size, evidence.profile)


def _compare_batch_positions(
    graph: Predictor, image: Tensor, batch_size: int, profile: ToleranceProfile
) -> Iterator[Finding]:
    two_images = torch.cat([image, image.flip(3)])
    alternating = torch.arange(batch_size) % 2
    try:
        batch = graph(two_images[alternating])
    except RunError as error:
        yield failure("batch_crashed", batch=batch_size, error=str(error))
        return

    if profile.precision == "int8":
        # Dynamic quantisation takes its ranges from the whole batch, so both images are in every run.
        in_first_position = [graph(two_images[(alternating + first) % 2]).for_image(0) for first in (0, 1)]
        tolerances = PROFILES["fp16"].tolerances
    else:
        in_first_position = [graph(single).for_image(0) for single in two_images.split(1)]
        tolerances = profile.tolerances
    errors = ErrorAccumulator()
    for position in range(batch_size):
        errors.add(in_first_position[position % 2], batch.for_image(position))
    for measure in errors.measures(tolerances):
        if not measure.passed:
            yield failure("batch_output_differs", batch=batch_size, **excess_values(measure, errors))


def check_free_size(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Fail a graph that declares a free image size and is wrong at another one.

    Tracing can make its grid a constant.
    """
    pair = evidence.pair
    for graph, other in ((pair.a, pair.b), (pair.b, pair.a)):
        if graph.runner.declares_shapes and not all(graph.runner.metadata.fixed_size):
            yield from _compare_at_other_size(graph, other, evidence.inputs[0])


def resize_to_other_size(graph: Predictor, other: Predictor, image: Tensor) -> Tensor:
    """Return the image at another size that a graph with a free size has to take."""
    step = max(size_step([graph.runner.metadata, other.runner.metadata]), 32)
    fixed_height, fixed_width = graph.runner.metadata.fixed_size
    size = [fixed_height or image.shape[2] + step, fixed_width or image.shape[3] + 2 * step]
    return (functional.interpolate(image, size, mode="bilinear") * 255).round() / 255


def _compare_at_other_size(graph: Predictor, other: Predictor, image: Tensor) -> Iterator[Finding]:
    resized = resize_to_other_size(graph, other, image)
    size = list(resized.shape[2:])
    try:
        found = graph(resized)
    except RunError as error:
        yield failure("other_size_crashed", size=size, error=str(error))
        return

    if any(other.runner.metadata.fixed_size) or other.runner.is_recording:
        return
    try:
        expected = other(resized)
    except RunError:  # a callable, or a fork's code, may take only the one size
        return
    at_compared_size = other(image), graph(image)
    outputs_moved = distance(expected, found) > _MAX_ERROR_GROWTH * distance(*at_compared_size) + 1
    centres_moved = _centre_error(expected, found) > _MAX_ERROR_GROWTH * _centre_error(*at_compared_size) + 0.05
    if outputs_moved or centres_moved:
        yield failure("other_size_differs", path=graph.runner.info.path, size=size)


def _centre_error(a: Prediction, b: Prediction) -> float:
    """Return the mean absolute error of the boxes' centres, in pixels."""
    if a.boxes is None or b.boxes is None or a.boxes.shape != b.boxes.shape:
        return 0.0
    return float((a.boxes - b.boxes)[..., :2].abs().mean())


class _Ceiling(NamedTuple):
    """Classes whose scores a graph cuts off."""

    highest: float
    classes: list[str | int] | None  # their names, or their indices if those are unknown; None for all classes
    hides_detections: bool  # the images showed objects of such a class, which this graph can never report


def check_score_ceiling(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Fail or doubt a graph that cannot give high scores, because it clips them or was calibrated without objects."""
    seen = evidence.highest_scores
    if seen is None:
        return
    pair = evidence.pair
    for label, graph, other, scores in (("A", pair.a, pair.b, seen), ("B", pair.b, pair.a, seen.flip(0))):
        ceiling = _find_ceiling(graph, other, evidence.inputs[0], scores, evidence.has_few_detections)
        if ceiling and ceiling.hides_detections:
            yield failure(
                "score_ceiling_hides_detections", model=label, highest=ceiling.highest, classes=ceiling.classes
            )
        elif ceiling:
            yield doubt("score_ceiling", model=label, highest=ceiling.highest, classes=ceiling.classes)


def _class_ceilings(saturated: Prediction, on_worst_anchor: bool) -> Tensor:
    """Return the highest score of each class: over all candidates, or on the anchor where that is lowest."""
    assert saturated.confidences is not None
    scores = saturated.confidences[0]
    if not on_worst_anchor or not saturated.levels:
        return scores.amax(0)
    cells = [level.height * level.width for level in saturated.levels for _ in range(level.anchors)]
    return torch.stack([of_anchor.amax(0) for of_anchor in scores.split(cells)]).amin(0)


def _find_ceiling(
    graph: Predictor, other: Predictor, image: Tensor, seen: Tensor, has_few_detections: bool
) -> _Ceiling | None:
    """Saturate a graph's last convolutions, and find the classes whose scores then stay low.

    `seen` has each class's highest score in the images: a row for this graph, and one for the other model.
    """
    output = graph.runner.run_saturated(image) if graph.layout.task in ("detect", "segment") else None
    if output is None:
        return None
    saturated = graph.decode(output, image)
    ceilings = _class_ceilings(saturated, on_worst_anchor=False)
    if (seen[0] > ceilings + _CEILING_MARGIN).any():  # so this head does not score highest when it is saturated
        return None

    # A quantiser sets ranges by level, and a fork's head may scale each logit. There a lower ceiling is no fault.
    is_fork = other.runner.network is not None and other.runner.network.head.block is None
    is_detected = seen.amax(0) >= CONFIDENT
    if graph.runner.info.precision != "int8" and not is_fork:
        ceilings = _class_ceilings(saturated, on_worst_anchor=True)
        limit = _FLOAT_CEILING
    else:
        if is_fork:
            ceilings = ceilings.max().expand_as(ceilings)
        limit = _INT8_CEILING
        if (
            not has_few_detections and is_detected.any()
        ):  # the comparison has measured what those classes' ceiling costs
            limit = min(limit, float(ceilings[is_detected].max()) - _CEILING_MARGIN)

    is_low = ceilings < max(limit, CONFIDENT)
    if not is_low.any():
        return None
    names = graph.class_names or other.class_names or []
    low_classes = [names[index] if index < len(names) else index for index in is_low.nonzero()[:, 0].tolist()]
    return _Ceiling(
        highest=float(ceilings[is_low].max()),
        classes=None if is_low.all() else low_classes,
        hides_detections=bool((is_detected & (ceilings < CONFIDENT)).any()),
    )
