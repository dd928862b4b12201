"""Adding NMS to an export, and verifying the result.

After NMS there are only detections to compare, and the images may show none. So the graph is first verified without
NMS, on every candidate. Its NMS is then verified at a threshold that many boxes pass in any image, and the final
file at the user's.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from yolosurgery.deploy.writers import Writer
from yolosurgery.parity.evidence import VerificationEvidence
from yolosurgery.parity.judge import Judgement
from yolosurgery.parity.nms_evidence import VerifiedBefore
from yolosurgery.parity.verification import ImageComparison
from yolosurgery.pipeline import verify
from yolosurgery.report.findings import require_decided
from yolosurgery.report.summaries import NOTHING_WRITTEN
from yolosurgery.results import NmsSettings, Verification

_TRIAL_CANDIDATES = 1000  # that pass the low threshold in an image, or half of a smaller model's
_TRIAL_DETECTIONS = 300


def _find_low_threshold(evidence: VerificationEvidence) -> float:
    """Return a score that many of the original's candidates exceed in at least one of the images that were kept."""
    thresholds = []
    for compared in evidence.detections.worst:
        scores = evidence.pair.a(compared.image.tensor).best_confidences[0]
        thresholds.append(float(scores.topk(min(_TRIAL_CANDIDATES, len(scores) // 2 + 1)).values[-1]))
    return 0.99 * max(thresholds)


class VerifiedNms(NamedTuple):
    """The comparison of a graph that ends in NMS."""

    comparison: ImageComparison
    judgement: Judgement[VerificationEvidence]
    report: Verification


def add_and_verify_nms(
    writer: Writer, settings: NmsSettings, without_nms: ImageComparison, evidence: VerificationEvidence
) -> VerifiedNms:
    """Have the writer add NMS to a graph that has passed. Return the comparison of the file, or of a trial that failed.

    Raises UndecidedError if there are too few detections.
    """
    before_nms = [replace(measure, name=f"before NMS: {measure.name}") for measure in evidence.reported_measures()]

    def write_and_verify(nms: NmsSettings, comparison: ImageComparison, verified_before: VerifiedBefore) -> VerifiedNms:
        writer.add_nms(nms)
        comparison = replace(comparison, b=writer.open(), verified_before=verified_before)
        judgement = verify.judge_comparison(comparison)
        require_decided(judgement.verdict, closing=[NOTHING_WRITTEN])
        report = verify.build_report(comparison, judgement)
        return VerifiedNms(comparison, judgement, replace(report, outputs=[*before_nms, *report.outputs]))

    if evidence.profile.precision == "int8":  # its rounding reorders the lowest scores, and it always has --images
        return write_and_verify(settings, without_nms, "candidates")

    low = replace(settings, conf=_find_low_threshold(evidence), max_det=settings.max_det and _TRIAL_DETECTIONS)
    images = [Path(compared.result.path) for compared in evidence.detections.worst]
    trial = write_and_verify(low, replace(without_nms, images=images, dataset=None), "candidates")
    return write_and_verify(settings, without_nms, "candidates and NMS") if trial.report.passed else trial
