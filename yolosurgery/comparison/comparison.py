"""Comparing two subjects over a set of images: tensors, detections, accuracy and metadata."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from torch import Tensor

from yolosurgery.comparison import alignment
from yolosurgery.comparison.accuracy import AccuracyTally
from yolosurgery.comparison.dataset import BadLabels, Dataset
from yolosurgery.comparison.detections import Pairing, pair_predictions
from yolosurgery.comparison.diagnosis import diagnose
from yolosurgery.comparison.images import ImageSize, InputFormat, Picture, load_picture
from yolosurgery.comparison.metadata import compare_metadata
from yolosurgery.comparison.standards import STANDARDS, Limits, precision_of
from yolosurgery.errors import InputError, RequestError
from yolosurgery.parity import rounding
from yolosurgery.parity.prediction import Prediction
from yolosurgery.parity.probes import sample_photos
from yolosurgery.parity.subject import ModuleSubject, Subject
from yolosurgery.parity.tensors import FP32, Tally, describe_excess, tells_apart
from yolosurgery.results import Accuracy, DetectionCounts, Detections, ImageResult, SkippedImage, Verification

Progress = Callable[[int, int], None]
WORST_IMAGES = 4
_BLIND = "A's output barely depends on the image, as when untrained"


@dataclass(frozen=True)
class Sample:
    """One of the worst images, kept for the diagnosis and the report page."""

    result: ImageResult
    picture: Picture
    pairing: Pairing | None


@dataclass
class _Findings:
    tally: Tally = field(default_factory=Tally)
    counts: DetectionCounts | None = None
    worst: list[Sample] = field(default_factory=list)
    skipped: list[SkippedImage] = field(default_factory=list)
    used: int = 0

    def add(self, path: Path, picture: Picture, a: Prediction, b: Prediction, margin: float) -> None:
        self.used += 1
        score_error = self.tally.add(a, b)
        pairing = pair_predictions(a, b, margin)
        counts = pairing.counts if pairing else DetectionCounts()
        if pairing:
            totals = asdict(self.counts or DetectionCounts())
            self.counts = DetectionCounts(**{name: totals[name] + count for name, count in asdict(counts).items()})
        self.worst.append(Sample(ImageResult(str(path), counts, score_error), picture, pairing))
        self.worst.sort(key=lambda sample: (sample.result.counts.changed, sample.result.score_error), reverse=True)
        del self.worst[WORST_IMAGES:]


def _accuracy_failures(accuracy: Accuracy) -> list[str]:
    figures = (("mAP50", accuracy.overall.map50), ("mAP50-95", accuracy.overall.map50_95))
    return [
        f"{name} drops by {-figure.difference:.4f}, more than the {accuracy.max_drop:g} allowed."
        for name, figure in figures
        if -figure.difference > accuracy.max_drop
    ]


class Comparison:
    def __init__(self, a: Subject, b: Subject, imgsz: ImageSize | None = None, limits: Limits | None = None) -> None:
        self.a, self.b = a, b
        a.learn_from(b.facts)
        b.learn_from(a.facts)
        self.form = InputFormat.shared_by([a.facts, b.facts], imgsz)
        self.precision = precision_of(a, b)
        self.limits = limits or Limits()
        self.standard = self.limits.applied_to(STANDARDS[self.precision])
        self.findings = _Findings()

    def _accuracy_tally(self, dataset: Dataset) -> AccuracyTally:
        if not {self.a.facts.task, self.b.facts.task} <= {"detect", "segment"}:
            raise RequestError(
                "--data measures box mAP, which needs two models with a stock detection head. Use --images."
            )
        names = self.a.facts.names or self.b.facts.names or dataset.names
        return AccuracyTally(names, dataset.model_indices(names))

    def _look_at(self, path: Path, dataset: Dataset | None, accuracy: AccuracyTally | None) -> None:
        picture = load_picture(path, self.form, as_in_validation=dataset is not None)
        if picture is None:
            return self.findings.skipped.append(SkippedImage(str(path), "it cannot be read as an image"))
        try:
            labels = dataset.labels(path) if dataset else None
        except BadLabels as problem:
            return self.findings.skipped.append(SkippedImage(str(path), str(problem)))
        predictions = self.a(picture.tensor), self.b(picture.tensor)
        self.findings.add(path, picture, *predictions, self.standard.score_margin)
        if accuracy and labels is not None:
            accuracy.add(predictions, labels, picture.content)
        return None

    def look_at_photos(self, kept_classes: list[int] | None) -> None:
        """Gather detections on the sample photos, for showing. B has only `kept_classes` of A's."""
        if kept_classes:
            self.a.facts.names = self.b.facts.names
        for path in sample_photos():
            if picture := load_picture(path, self.form):
                predictions = self.a(picture.tensor).keeping(kept_classes), self.b(picture.tensor)
                self.findings.add(path, picture, *predictions, self.standard.score_margin)

    def run(
        self, images: Sequence[Path], dataset: Dataset | None = None, progress: Progress | None = None
    ) -> Verification:
        """`images` are compared; so are the data set's, which also give mAP."""
        a, b, findings = self.a, self.b, self.findings
        metadata = compare_metadata(a.facts, b.facts)
        accuracy = self._accuracy_tally(dataset) if dataset else None
        work = [*((path, None) for path in images), *((path, dataset) for path in (dataset.images if dataset else ()))]
        if a.facts.channels == b.facts.channels:
            for done, (path, its_dataset) in enumerate(work, 1):
                self._look_at(path, its_dataset, accuracy)
                if progress:
                    progress(done, len(work))
            if not findings.used:
                first = findings.skipped[0]
                raise InputError(
                    f"None of the {len(work)} images is usable ({first.path}: {first.reason}). Nothing was compared."
                )
        result = Verification(
            passed=False,
            failures=[f"The {check.name} differ: {check.detail}." for check in metadata if check.same is False],
            likely_cause=None,
            a=a.info,
            b=b.info,
            precision=self.precision,
            image_size=list(self.form.size),
            images=findings.used,
            skipped_images=findings.skipped,
            metadata=metadata,
            outputs=findings.tally.measures(self.standard.tolerances),
            layers=[],
            layer_tolerance=self.standard.tolerances.relative,
            first_divergence=None,
            changes=[],
            detections=self._detections(),
            accuracy=accuracy.result(self.standard.map_drop) if accuracy and findings.used else None,
            notes=[*a.notes, *b.notes],
        )
        if findings.used:
            self._judge(result)
        result.passed = not result.failures
        return result

    def _detections(self) -> Detections | None:
        counts = self.findings.counts
        if counts is None:
            return None
        allowed = int(self.standard.changed_share * (counts.matched + counts.changed))
        return Detections(counts, allowed, [sample.result for sample in self.findings.worst])

    def _allow_for_own_rounding(self, result: Verification) -> None:
        """No implementation can be held closer to a model than fp32 itself comes. The user's limits stand."""
        over = [measure for measure in result.outputs if not measure.passed]
        networks = [subject.network for subject in (self.a, self.b) if isinstance(subject, ModuleSubject)]
        is_small = all(measure.worst < rounding.WORTH_MEASURING * (measure.tolerance or 0) for measure in over)
        if not (over and networks and is_small and self.standard.tolerances is FP32):
            return
        own = rounding.rounding_errors(networks[0], [sample.picture.tensor for sample in self.findings.worst])
        floors = {measure.name: rounding.SPREAD * own.get(measure.name, 0) for measure in over}
        if all(measure.worst <= floors[measure.name] for measure in over):
            result.outputs = [replace(m, tolerance=floors.get(m.name, m.tolerance)) for m in result.outputs]
            result.notes.append(
                "This model amplifies fp32 rounding, as untrained ones do: it differs from itself in fp64 by "
                f"{own[over[0].name]:.2g} on {over[0].name}. The tolerance for {' and '.join(floors)} is "
                f"{rounding.SPREAD} times its own error."
            )

    def _compare_layers(self, result: Verification, images: Tensor) -> None:
        networks, tolerance = (self.a.network, self.b.network), result.layer_tolerance
        if tolerance is None:
            return
        result.layers = alignment.layer_errors(networks, self.a.trace(images).layers, self.b.trace(images).layers)
        result.first_divergence = next((layer for layer in result.layers if layer.error > tolerance), None)
        if all(network is not None for network in networks):
            result.changes = alignment.changed_blocks(*networks, result.layers, tolerance)
        rewritten = {change.layers[-1] for change in result.changes}
        result.layers = [replace(layer, rewritten=layer.layer in rewritten) for layer in result.layers]

    def _judge(self, result: Verification) -> None:
        self._allow_for_own_rounding(result)
        failures = [f"The {describe_excess(measure)}." for measure in result.outputs if not measure.passed]
        if (found := result.detections) and found.counts.changed > found.allowed_changes:
            counts = found.counts
            failures.append(
                f"The detections differ: {counts.lost} lost, {counts.gained} gained and {counts.relabelled} "
                f"relabelled, with {found.allowed_changes} changes allowed."
            )
        failures += _accuracy_failures(result.accuracy) if result.accuracy else []
        images = self.findings.worst[0].picture.tensor
        is_blind = not failures and not tells_apart(self.a(images), self.a(1 - images.flip(2, 3)))
        # Looking into an ONNX graph means loading it again, so that is left for when it matters.
        if failures or is_blind or "onnx" not in (self.a.info.format, self.b.info.format):
            self._compare_layers(result, images)
        if is_blind and result.first_divergence:
            failures.append(f"{_BLIND}, so the layers decide, and they differ.")
        if failures:
            result.likely_cause = diagnose(self.a, self.b, images, result.first_divergence)
        elif is_blind and not result.layers:
            failures.append(f"{_BLIND}, so agreeing with it proves nothing.")
        elif is_blind:
            result.notes.append(f"{_BLIND}, so the verdict rests on the layers.")
        elif self.precision == "int8" and not (found and found.counts.matched):
            failures.append("An INT8 model is judged by its detections, and there were none. Pass --images or --data.")
        result.failures += failures
