"""Checks that each runner computes what its model really does."""

from collections.abc import Iterator, Sequence

from yolosurgery.backends.runner import Runner
from yolosurgery.parity.evidence import VerificationEvidence
from yolosurgery.parity.findings import doubt, limitation, note
from yolosurgery.results import Finding


def check_runners(runners: Sequence[Runner]) -> Iterator[Finding]:
    """Doubt a Focus whose order of pixel phases is unknown, and saved tensors that repeat for different images."""
    for runner in runners:
        if runner.focus_order_doubt:
            yield doubt("focus_order_unknown", path=runner.info.path, reason=runner.focus_order_doubt)
        if repeated := runner.repeated_outputs:
            yield doubt("outputs_repeat", files=list(repeated))


def check_b_is_faithful(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Run `check_runners` on B.

    Each doubt is a note too, so that it still shows beside a failure, which it may explain.
    """
    for finding in check_runners([evidence.pair.b.runner]):
        yield finding
        yield note(finding.code, **finding.values)


def check_runtime_was_real(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Limit the verdict on a file whose operators were only emulated."""
    if emulated := evidence.pair.a.runner.emulated or evidence.pair.b.runner.emulated:
        yield limitation("runtime_emulated", emulated=emulated)


def check_precision_is_known(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Note that a callable or a folder of tensors was held to fp32's limits, for want of any sign of its precision."""
    if evidence.pair.b.runner.is_precision_assumed:
        yield note("precision_assumed")
