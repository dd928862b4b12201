"""The HTML page of a conversion."""

from contextlib import suppress

from yolosurgery.backends.torch_runner import TorchRunner
from yolosurgery.data.probes import sample_photos
from yolosurgery.errors import InputError
from yolosurgery.model.weights import Weights
from yolosurgery.options import ConvertOptions
from yolosurgery.parity.layer_mapping import adapt_input
from yolosurgery.parity.metrics.detections import DetectionSummary
from yolosurgery.parity.verification import ImageComparison
from yolosurgery.pipeline.conversion_report import JudgedParts
from yolosurgery.pipeline.job import Job
from yolosurgery.report.page import write_page
from yolosurgery.results import Conversion


def write_conversion_page(
    options: ConvertOptions, report: Conversion, job: Job, written: Weights, parts: JudgedParts
) -> None:
    """Write the page of --report, with both models' detections."""
    if parts.recovery:
        detections: DetectionSummary | None = parts.recovery.detections
    else:
        detections = None if report.unknown_blocks else _sample_detections(job, written)
    write_page(report, [options.old, options.new], options, detections, (job.original.predicting, written.predicting))


def _sample_detections(job: Job, written: Weights) -> DetectionSummary | None:
    """Return both models' detections in the sample photos, for the page."""
    interface = job.draft.interface
    if interface.kept_classes[0] == []:  # they have no class in common
        return None
    old = adapt_input(TorchRunner.for_report(job.original.predicting, "old", None), interface)
    new = TorchRunner.for_report(written.predicting, "new", None)
    with suppress(InputError):  # a model that failed may not run at all
        return ImageComparison(old, new, sample_photos(), classes=interface.kept_classes).measure().detections
    return None
