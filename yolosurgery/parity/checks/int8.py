"""Checks for INT8, where the rounding of the whole model is as large as a small fault.

They look for faults where rounding is small: in one layer at a time, and in the weights. If the accuracy has been
validated on labels, what they find is only a note, since a toolchain may tune weights to make up for rounding.
"""

from collections.abc import Iterator

from torch import Tensor

from yolosurgery.parity.checks.accuracy import is_accuracy_validated, way_to_validate
from yolosurgery.parity.evidence import VerificationEvidence
from yolosurgery.parity.findings import doubt, failure, note
from yolosurgery.results import Finding

_MASK_SHIFTS = {"right": (0, 1), "left": (0, -1), "down": (1, 0), "up": (-1, 0)}  # in rows and columns
_MASK_INPUTS = 4
_MIN_MASK_IMPROVEMENT = 1.15  # how many times smaller the error must be after a shift


def check_layers_are_matched(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Doubt a quantised model whose layers could not be matched to the original's."""
    if not evidence.is_comparable_int8:
        return
    isolated = evidence.isolated_layers
    if isolated is None and not evidence.is_classification:
        return  # `check_hidden_layers` judges it by its confident boxes, which a classifier lacks
    if isolated is None or isolated.head is None:
        if is_accuracy_validated(evidence):
            yield note("layers_not_matched", remedy=None)
        else:
            yield doubt("layers_not_matched", remedy=way_to_validate(evidence))
    elif not evidence.pair.a.runner.network and not evidence.pair.b.runner.network:
        yield note("only_head_isolated")


def check_layer_noise(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Fail the first layer that adds more noise than rounding does, given the same input in both models."""
    if evidence.isolated_layers is None:
        return
    if noisy := evidence.layers_over_tolerance(evidence.isolated_layers.layers):
        report = note if is_accuracy_validated(evidence) else failure
        yield report("layer_too_noisy", layer=noisy[0], limit=evidence.profile.layer_tolerance)


def check_hidden_layers(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Doubt a detector whose layers cannot be seen, if some images are outliers or too few boxes are confident."""
    if not evidence.is_comparable_int8 or evidence.isolated_layers is not None or evidence.is_classification:
        return
    if outliers := evidence.outliers.names():
        yield doubt("outlier_images", images=outliers)
    if evidence.outputs[0].confident_boxes.has_enough or is_accuracy_validated(evidence):
        yield note("layers_hidden")
    else:
        yield doubt("too_few_confident_boxes", remedy=way_to_validate(evidence))


def check_kernels(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Doubt weights that are not a rounding of the checkpoint's. They may be another epoch's, a fault, or tuned."""
    if evidence.changed_kernel is None:
        return
    name, steps = evidence.changed_kernel
    if is_accuracy_validated(evidence):
        yield note("kernel_differs", name=name, steps=steps, remedy=None)
    else:
        yield doubt("kernel_differs", name=name, steps=steps, remedy=way_to_validate(evidence))


def check_mask_alignment(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Fail mask prototypes that fit A's better when those are shifted by one pixel.

    Prototypes are so smooth that such a shift adds no more error than rounding does.
    """
    pair = evidence.pair
    if not evidence.is_comparable_int8 or not pair.a.layout.task == pair.b.layout.task == "segment":
        return
    unshifted_error = 0.0
    shifted_errors = dict.fromkeys(_MASK_SHIFTS, 0.0)
    for images in evidence.typical_inputs[:_MASK_INPUTS]:
        a = pair.a(images).auxiliary["mask prototypes"]
        b = pair.b(images).auxiliary["mask prototypes"]
        unshifted_error += _inner_variance(b - a)
        for direction, shift in _MASK_SHIFTS.items():
            shifted_errors[direction] += _inner_variance(b - a.roll(shift, (2, 3)))
    best = min(shifted_errors, key=shifted_errors.__getitem__)
    if shifted_errors[best] * _MIN_MASK_IMPROVEMENT < unshifted_error:
        yield failure("masks_shifted", direction=best)


def _inner_variance(error: Tensor) -> float:
    """Return the summed variance of each channel, without the border that `roll` wraps round."""
    return float(error[..., 1:-1, 1:-1].var((2, 3)).sum())


def check_common_mistakes(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Fail a B that is closer to A with a common mistake made, such as BGR input, than to A itself."""
    if evidence.int8_mistake:
        yield failure("closer_with_mistake")
