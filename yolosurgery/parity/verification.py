"""Comparing two runners over a set of images: tensors, detections, accuracy and metadata."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from yolosurgery.backends.runner import Runner
from yolosurgery.data import probes
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import ImageSize, Picture, UnusableImage, load_picture
from yolosurgery.errors import InputError, RequestError, UndecidedError
from yolosurgery.graph.interface import Kept
from yolosurgery.options import Progress
from yolosurgery.parity.accuracy import AccuracyTally
from yolosurgery.parity.detections import Sample, Samples, pair_predictions
from yolosurgery.parity.diagnosis import diagnose
from yolosurgery.parity.evidence import Evidence
from yolosurgery.parity.judge import Verdict, judge
from yolosurgery.parity.layers import changed_blocks
from yolosurgery.parity.metadata import compare_metadata, layout_notes, scope_of
from yolosurgery.parity.pair import Pair, input_format, pair_up
from yolosurgery.parity.standards import Standard, UserTolerances, precision_of
from yolosurgery.results import DetectionCounts, Detections, ImageResult, SkippedImage, Verification

_CLOSER_LOOK = 8  # inputs
# Below fp32, fewer images are made up to this many with views of them. A classifier gives one row for each.
_ENOUGH_INPUTS, _ENOUGH_FOR_A_CLASSIFIER = 16, 64
_UNMEASURED = "INT8 rounding has a cost in accuracy of its own, even with no fault. Only --data measures it."
_WITHOUT_COLOUR = "Both were given gray images. Only --data measures what the model loses without colour."
_IN_COLOUR = "A's mAP is on the images in colour, and B's on gray ones. All else was compared on gray images."
_MEANT_TO_DIFFER = "If they are meant to differ, --data with --accuracy-only compares just their mAP."


class VerificationRun:
    def __init__(
        self,
        a: Runner,
        b: Runner,
        imgsz: ImageSize | None = None,
        user: UserTolerances | None = None,
        kept: tuple[Kept, Kept] | None = None,
    ) -> None:
        """Classes pair by name, unless `kept` gives each side's."""
        self.a, self.b, self.user, self._kept = a, b, user or UserTolerances(), kept
        self.form = input_format([a.facts, b.facts], imgsz)
        self.pair: Pair | None = None
        self.samples = Samples()
        self.skipped: list[SkippedImage] = []
        self._notes: list[str] = []
        self._views = 0
        self._gathered: tuple[Evidence | None, AccuracyTally | None] = None, None

    @cached_property
    def standard(self) -> Standard:
        """Asked for after the first run, from which a callable or a folder may show its precision."""
        return self.user.standard(precision_of(self.a, self.b), max(self.form.size))

    def _accuracy_tally(self, pair: Pair, dataset: Dataset) -> AccuracyTally:
        if not {pair.a.layout.task, pair.b.layout.task} <= {"detect", "segment"}:
            raise RequestError(
                "--data measures box mAP, which needs two detectors whose outputs we know. Use --images."
            )
        names = pair.a.names or pair.b.names or dataset.names
        self._notes.extend(dataset.notes_on_unscored(names))
        return AccuracyTally(names, dataset.model_indices(names))

    def _load(self, path: Path, dataset: Dataset | None) -> tuple[Picture, Tensor | None]:
        picture = load_picture(path, self.form, as_in_validation=dataset is not None and not self.b.is_recording)
        if dataset is None and (picture.unpadded == picture.unpadded[:, :1, :1]).all():
            raise UnusableImage("it is all one colour, so it shows little of a model")
        return picture, dataset.labels(path) if dataset else None

    def _compare(
        self,
        runners: tuple[Runner, Runner],
        path: Path,
        picture: Picture,
        labels: Tensor | None,
        dataset: Dataset | None,
    ) -> None:
        (a, b), (evidence, accuracy), images = runners, self._gathered, picture.tensor
        b.expect(path, images)
        outputs = [b.run(images), a.run(images)][::-1]  # a runtime needs more room while it runs than a model does
        if evidence is None or evidence.pair is None:
            self.pair = pair_up(a, b, images, outputs, self._kept)
            evidence, self.samples.names = Evidence(self.standard, self.pair), (self.pair.a.names, self.pair.b.names)
            accuracy = self._accuracy_tally(self.pair, dataset) if dataset else None
            self._gathered = evidence, accuracy
        assert evidence.pair
        outputs = evidence.pair.narrowed(outputs)
        first, second, score_error = evidence.add(images, *outputs)
        pairing = pair_predictions(first, second, self.standard.score_margin)
        counts = pairing.counts if pairing else DetectionCounts()
        self.samples.add(Sample(ImageResult(str(path), counts, score_error), picture, pairing))
        if self.standard.precision == "int8":
            evidence.strays.add(path.name, first, second, counts.changed > 0)
        if accuracy and labels is not None:
            if b.facts.is_gray and not a.facts.is_gray:  # or its mAP would hide what the colours were worth
                first = evidence.pair.a(picture.as_seen_by(a.facts.channels, is_gray=False))
            accuracy.add((first, second), labels, picture.content)
        evidence.images += 1

    def gather(
        self,
        images: Sequence[Path],
        dataset: Dataset | None = None,
        progress: Progress | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Evidence:
        """`images` are compared; so are the data set's, which also give mAP."""
        a, b = (side if dtype == torch.float32 else side.in_dtype(dtype) or side for side in (self.a, self.b))
        self.samples, self.skipped, self._notes = Samples(), [], []
        if dataset:
            written, dataset = dataset.names, dataset.for_model(a.facts.names or [], a.facts.classes)
            if dataset.names != written:
                self._notes.append("The model has one class, so every label was scored as that, as with --single-cls.")
        work = [*((path, None) for path in images), *((path, dataset) for path in (dataset.images if dataset else ()))]
        self._gathered = None, None
        pictures: list[Picture] = []
        enough = _ENOUGH_FOR_A_CLASSIFIER if self.form.crops else _ENOUGH_INPUTS
        for done, (path, its_dataset) in enumerate(work, 1):
            try:
                picture, labels = self._load(path, its_dataset)
            except UnusableImage as problem:
                self.skipped.append(SkippedImage(str(path), str(problem)))
            else:
                self._compare((a, b), path, picture, labels, dataset)
                if len(pictures) < enough and self.standard.allowances and not b.is_recording:
                    pictures.append(picture)
            if progress:
                progress(done, len(work))
        evidence, accuracy = self._gathered
        if evidence is None:
            first_skipped = self.skipped[0]
            raise InputError(
                f"None of the {len(work)} images is usable ({first_skipped.path}: {first_skipped.reason}). "
                "Nothing was compared."
            )
        evidence.inputs = [sample.picture.tensor for sample in self.samples.worst]
        self._views = max(enough - evidence.images, 0) if pictures else 0
        for number, view in enumerate(probes.views(pictures, max(self._views, _CLOSER_LOOK)) if pictures else ()):
            if number < self._views:
                evidence.add(view, a.run(view), b.run(view))
            evidence.inputs += [view] if len(evidence.inputs) < _CLOSER_LOOK else []
        evidence.counts, evidence.skipped = self.samples.counts, len(self.skipped)
        if accuracy and dataset:
            evidence.accuracy = accuracy.result(self.standard.map_drop, [str(place) for place in dataset.places])
        return evidence

    def report(
        self, images: Sequence[Path], dataset: Dataset | None = None, progress: Progress | None = None
    ) -> Verification:
        """Raises UndecidedError if nothing differs, but the evidence is too thin to say so."""
        if self.a.doubt:
            raise UndecidedError(self.a.doubt)
        if self.a.facts.channels != self.b.facts.channels:
            return self._written_up(judge(lambda dtype: Evidence(self.standard), self.user))
        verdict = judge(lambda dtype: self.gather(images, dataset, progress, dtype), self.user)
        report = self._written_up(verdict)
        if self.b.is_precision_assumed and verdict.failures and not report.likely_cause:
            self._check_it_is_no_rounding(report, images, dataset)
        if report.passed and (doubts := [*filter(None, [self.b.doubt]), *dict.fromkeys(verdict.doubts)]):
            raise UndecidedError(f"No verdict. {' '.join(doubts)}")
        return report

    def _check_it_is_no_rounding(self, report: Verification, images: Sequence[Path], dataset: Dataset | None) -> None:
        """Coarser arithmetic touches every kind of output. So if one is exact, or INT8 fails too, B is wrong."""
        if any(measure.passed for measure in report.outputs):
            return
        coarse = VerificationRun(self.a, self.b, self.form.size, self.user, self._kept)
        coarse.standard = self.user.standard("int8", max(self.form.size))
        if not judge(lambda dtype: coarse.gather(images, dataset), self.user).failures:
            raise UndecidedError(
                f"No verdict. {report.failures[0]} That is a fault if B computes in fp32, but may be rounding if it "
                "does not, and its values do not show which. Pass --precision fp32, fp16 or int8."
            )

    def _written_up(self, verdict: Verdict) -> Verification:
        a, b, pair, evidence = self.a, self.b, self.pair, verdict.evidence
        metadata = compare_metadata(a.facts, b.facts, pair, not verdict.failures, b_is_graph=b.network is None)
        failures = [f"The {check.name} differ: {check.detail}." for check in metadata if check.same is False]
        cause = verdict.cause
        if verdict.failures and pair:
            cause = diagnose(pair, evidence.inputs[0], self.standard.precision, verdict.first_divergence) or cause
        changes = []
        if a.network and b.network and verdict.layer_tolerance is not None:
            changes = changed_blocks(a.network, b.network, verdict.layers, verdict.layer_tolerance)
        rewritten = {change.layers[-1] for change in changes}
        layers = [replace(layer, rewritten=layer.layer in rewritten) for layer in verdict.layers]
        worst = [sample.result for sample in self.samples.worst]
        passed = not failures and not verdict.failures
        is_unmeasured = passed and self.standard.precision == "int8" and not evidence.accuracy and not self.form.crops
        notes = [*a.notes, *b.notes, *filter(None, [b.doubt]), *(layout_notes(pair) if pair else ())]
        notes += [*self._notes, *verdict.notes]
        notes += ["B does not show its precision, and was held to fp32's."] if b.is_precision_assumed else []
        if b.facts.is_gray and not a.facts.is_gray:
            notes.append(_IN_COLOUR if evidence.accuracy else _WITHOUT_COLOUR)
        if not passed and a.network and b.network and a.facts.task == b.facts.task != "classify":
            notes.append(_MEANT_TO_DIFFER)
        return Verification(
            passed=passed,
            failures=failures + verdict.failures,
            likely_cause=cause,
            a=replace(a.info, layout=pair.a.layout.description) if pair else a.info,
            b=replace(b.info, layout=pair.b.layout.description) if pair else b.info,
            precision=self.standard.precision,
            image_size=list(self.form.size),
            images=evidence.images,
            skipped_images=self.skipped,
            metadata=metadata,
            outputs=verdict.outputs,
            layers=layers,
            layer_tolerance=verdict.layer_tolerance,
            first_divergence=layers[verdict.layers.index(first)] if (first := verdict.first_divergence) else None,
            changes=changes,
            detections=Detections(evidence.counts, verdict.allowed_changes, worst) if evidence.counts else None,
            accuracy=evidence.accuracy,
            notes=[*notes, _UNMEASURED] if is_unmeasured else notes,
            statistics=verdict.statistics,
            views=self._views,
            scope=scope_of(pair) if pair else None,
        )
