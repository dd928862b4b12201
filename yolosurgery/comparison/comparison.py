"""Comparing two subjects over a set of images: tensors, detections, accuracy and metadata."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from yolosurgery.comparison.accuracy import AccuracyTally
from yolosurgery.comparison.dataset import BadLabels, Dataset
from yolosurgery.comparison.detections import Pairing, pair_predictions
from yolosurgery.comparison.images import ImageSize, InputFormat, Picture, load_picture
from yolosurgery.comparison.metadata import compare_metadata
from yolosurgery.comparison.standards import STANDARDS, Limits, precision_of
from yolosurgery.comparison.verdict import Verdict
from yolosurgery.errors import InputError, RequestError
from yolosurgery.parity.prediction import Prediction
from yolosurgery.parity.probes import sample_photos
from yolosurgery.parity.subject import Subject
from yolosurgery.parity.tensors import Tally
from yolosurgery.results import DetectionCounts, Detections, ImageResult, SkippedImage, Verification

Progress = Callable[[int, int], None]
WORST_IMAGES = 4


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
        self.notes: list[str] = []

    def _accuracy_tally(self, dataset: Dataset) -> AccuracyTally:
        if not {self.a.facts.task, self.b.facts.task} <= {"detect", "segment"}:
            raise RequestError(
                "--data measures box mAP, which needs two models with a stock detection head. Use --images."
            )
        names = self.a.facts.names or self.b.facts.names or dataset.names
        indices = dataset.model_indices(names)
        if unscored := sorted(set(range(len(names))) - set(indices.tolist())):
            self.notes.append(
                f"The data set has no class called {', '.join(names[n] for n in unscored[:8])}: not scored."
            )
        return AccuracyTally(names, indices)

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
            notes=[*a.notes, *b.notes, *self.notes],
        )
        if findings.used:
            pictures = [sample.picture.tensor for sample in findings.worst]
            Verdict(a, b, result, pictures, self.limits).reach()
        result.passed = not result.failures
        return result

    def _detections(self) -> Detections | None:
        counts = self.findings.counts
        if counts is None:
            return None
        allowed = int(self.standard.changed_share * (counts.matched + counts.changed))
        return Detections(counts, allowed, [sample.result for sample in self.findings.worst])
