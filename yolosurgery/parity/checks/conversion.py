"""Checks of a rewritten model against the one before it, and of how much such a comparison can claim."""

from collections.abc import Iterator

from yolosurgery.parity.evidence import ConversionEvidence, ConversionScope
from yolosurgery.parity.findings import doubt, failure, limitation
from yolosurgery.parity.metrics.sensitivity import measure_response_error
from yolosurgery.results import Finding


def check_rewritten_layers(evidence: ConversionEvidence) -> Iterator[Finding]:
    """Fail the first layer whose output differs from the original's."""
    differing = evidence.layers_over_tolerance(evidence.layers)
    if differing:
        problem = evidence.layer_problems.get(differing[0].layer)
        yield failure(
            "layer_differs",
            layer=differing[0],
            tolerance=evidence.profile.layer_tolerance,
            problem=problem.kind if problem else None,
            detail=problem.detail if problem else None,
            subject=evidence.subject,
            in_repo=evidence.in_repo,
        )


def check_new_model_runs(evidence: ConversionEvidence) -> Iterator[Finding]:
    """Fail a new model that raises an error on an input that the original takes."""
    if evidence.crash:
        yield failure("model_crashed", error=evidence.crash)


def check_whole_model_was_run(evidence: ConversionEvidence) -> Iterator[Finding]:
    """Limit the verdict to the rewritten blocks if the original cannot be run. Doubt it if they changed together."""
    if evidence.was_run_whole:
        return
    yield limitation("whole_model_not_run", error=evidence.original_error)
    if evidence.needs_whole_run:
        yield doubt("needs_whole_model", error=evidence.original_error)


def check_sensitivity(evidence: ConversionEvidence) -> Iterator[Finding]:
    """Limit the verdict to the rewritten blocks if the original's output barely depends on its input.

    A new architecture has no block that was checked alone, so its response to the input is compared in fp64 instead.
    """
    if not evidence.is_input_independent:
        return
    assert evidence.pair
    error = measure_response_error(evidence.pair, evidence.inputs[0]) if evidence.is_new_architecture else None
    if error is None:
        yield limitation("output_ignores_input")
        if evidence.is_merge:
            yield doubt("merged_untrained_model")
    elif error > (evidence.profile.layer_tolerance or 0):
        yield failure("response_differs", subject=evidence.subject, error=error)


def check_scope(scope: ConversionScope) -> Iterator[Finding]:
    """Limit the verdict of a conversion that was meant to change the model, or that has no original."""
    if not scope.is_compared:
        yield limitation("nothing_to_compare")
    if scope.is_recovered:
        yield limitation("distilled")
    if scope.is_lossy:
        yield limitation("lossy_change")
    if scope.is_from_state_dict:
        yield limitation("from_state_dict")
    if scope.drops_levels:
        yield limitation("kept_levels_only")
    if scope.channels is not None:
        yield limitation("other_channels", channels=scope.channels)
