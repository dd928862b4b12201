"""Checks of a lossy rewrite.

Its result has nothing to equal, but it must leave the rest of the model alone, and run.
"""

from collections.abc import Iterator

from yolosurgery.parity.checks.outputs import excess_values
from yolosurgery.parity.evidence import MAIN_SCOPE, LossyEvidence
from yolosurgery.parity.findings import failure
from yolosurgery.parity.metrics.errors import Tolerances
from yolosurgery.results import Finding


def check_other_layers_are_kept(evidence: LossyEvidence) -> Iterator[Finding]:
    """Fail a layer whose settings, weights or wiring changed, although no rewrite declared that."""
    if damaged := evidence.damaged_layer:
        yield failure(
            "layer_damaged",
            subject=damaged.subject,
            layer=damaged.layer,
            name=damaged.name,
            problem=damaged.problem.kind,
        )


def check_outputs_are_usable(evidence: LossyEvidence) -> Iterator[Finding]:
    """Fail a model that raises an error, or whose outputs have another shape or are not finite."""
    if evidence.crash:
        yield failure("model_crashed", error=evidence.crash)
    for measure in evidence.errors.measures(Tolerances()):
        if not measure.passed:
            yield failure("output_differs", scope=MAIN_SCOPE, **excess_values(measure, evidence.errors))
