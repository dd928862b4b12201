"""Comparing two runners over a set of images: tensors, detections, accuracy and metadata."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from yolosurgery.backends.image_size import common_input_format, deployed_format, is_size_assumed, trained_size
from yolosurgery.backends.runner import Output, Runner
from yolosurgery.data import probes
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import ImageSize, InputFormat, PreprocessedImage, UnusableImage, load_image
from yolosurgery.errors import InputError, RequestError, UndecidedError, size_text
from yolosurgery.flags import flag
from yolosurgery.graph.interface import ClassSelection
from yolosurgery.options import Progress
from yolosurgery.parity.decoding.pairing import ModelPair, check_has_no_nms, match_outputs
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.diagnosis import diagnose
from yolosurgery.parity.evidence import Evidence
from yolosurgery.parity.judge import Verdict, judge
from yolosurgery.parity.metadata import compare_metadata, layout_notes, note_on_unknown_trained_size, scope_of
from yolosurgery.parity.metrics.accuracy import MapMeter, compare_map
from yolosurgery.parity.metrics.detections import Sample, Samples, pair_predictions
from yolosurgery.parity.metrics.layer_errors import changed_blocks
from yolosurgery.parity.tolerances import ToleranceProfile, UserTolerances, precision_of
from yolosurgery.results import DetectionCounts, Detections, ImageResult, SkippedImage, Verification

_CLOSER_LOOK = 8  # inputs
# Below fp32, fewer images are made up to this many with views of them. A classifier gives one row for each.
_ENOUGH_INPUTS, _ENOUGH_FOR_A_CLASSIFIER = 16, 64
_UNMEASURED = "INT8 rounding has a cost in accuracy of its own, even with no fault. Only --data measures it."
_WITHOUT_COLOUR = "Both were given gray images. Only --data measures what the model loses without colour."
_IN_COLOUR = "The colour model's mAP is on the images in colour. All else was compared on gray images."
_MEANT_TO_DIFFER = "If they are meant to differ, --data with --accuracy-only compares just their mAP."


class VerificationRun:
    def __init__(
        self,
        a: Runner,
        b: Runner,
        imgsz: ImageSize | None = None,
        user: UserTolerances | None = None,
        kept: tuple[ClassSelection, ClassSelection] | None = None,
        gates_on_size: bool = False,
    ) -> None:
        """Classes pair by name, unless `kept` gives each side's.

        With `gates_on_size`, the user's limit also holds for the mAP against A at its trained size.
        """
        self.a, self.b, self.user, self._kept = a, b, user or UserTolerances(), kept
        self._gates_on_size = gates_on_size
        self._is_size_assumed = is_size_assumed([a.metadata, b.metadata], imgsz)
        self.form = common_input_format([a.metadata, b.metadata], imgsz)
        self.pair: ModelPair | None = None
        self.samples = Samples()
        self.skipped: list[SkippedImage] = []
        self._notes: list[str] = []
        self.models_differ = False  # after `report`: whether it failed for more than the image size
        self._views = 0
        self._evidence: Evidence | None = None
        self._meters: list[MapMeter] = []  # of A and B; then of A at its trained size, if that is another

    @cached_property
    def standard(self) -> ToleranceProfile:
        """Asked for after the first run, from which a callable or a folder may show its precision."""
        is_normalised = bool(self.pair and (self.pair.a.layout.is_normalised or self.pair.b.layout.is_normalised))
        return self.user.standard(precision_of(self.a, self.b), max(self.form.size), is_normalised)

    @cached_property
    def _trained_form(self) -> InputFormat | None:
        """A's preprocessing at its trained size, if it can run at that and the comparison is at another."""
        size = trained_size([self.a.metadata, self.b.metadata])
        if size in (None, self.form.size) or any(self.a.metadata.fixed_size):
            return None
        return deployed_format([self.a.metadata], size)

    def _start(self, a: Runner, b: Runner, images: Tensor, outputs: Sequence[Output], dataset: Dataset | None) -> None:
        """Find the layouts, from the first image's outputs."""
        self.pair = pair = match_outputs(a, b, images, outputs, self._kept)
        self._evidence = Evidence(self.standard, pair)
        self.samples.names = pair.a.names, pair.b.names
        if dataset is None:
            return
        if not {pair.a.layout.task, pair.b.layout.task} <= {"detect", "segment"}:
            raise RequestError(
                f"{flag('--data')} measures box mAP, which needs two detectors whose outputs we know. Use "
                f"{flag('--images')}."
            )
        names = self._scored_names(dataset)
        self._notes.extend(dataset.notes_on_unscored(names))
        sizes = [self.form.size, self.form.size, *([self._trained_form.size] if self._trained_form else [])]
        self._meters = [MapMeter(size, dataset.model_indices(names)) for size in sizes]

    def _scored_names(self, dataset: Dataset) -> list[str]:
        assert self.pair
        return self.pair.a.names or self.pair.b.names or dataset.names

    def _load(self, path: Path, dataset: Dataset | None) -> tuple[PreprocessedImage, Tensor | None]:
        if dataset:
            return load_image(path, replace(self.form, stride=None)), dataset.labels(path)
        picture = load_image(path, self.form)
        if (picture.unpadded == picture.unpadded[:, :1, :1]).all():
            raise UnusableImage("it is all one colour, so it shows little of a model")
        return picture, None

    def _score(
        self,
        path: Path,
        picture: PreprocessedImage,
        labels: Tensor,
        outputs: Sequence[Output],
        compared: Sequence[Prediction],
    ) -> None:
        """Add one image to the mAP of each model as it is deployed: in colour, and with all of its anchors."""
        assert self.pair
        sides = [replace(side, anchors=None) for side in (self.pair.a, self.pair.b)]
        for side, output, prediction, meter in zip(sides, outputs, compared, self._meters, strict=False):
            if picture.in_colour is not None and side.runner.metadata.sees_colour:
                prediction = side(picture.as_seen_by(picture.channels, is_gray=False))
            elif self.pair.a.anchors:
                prediction = side.read(output, picture.tensor)
            meter.add(prediction, labels, picture.content)
        if self._trained_form:
            as_trained = load_image(path, self._trained_form)
            self._meters[2].add(sides[0](as_trained.tensor), labels, as_trained.content)

    def _compare(
        self,
        runners: tuple[Runner, Runner],
        path: Path,
        picture: PreprocessedImage,
        labels: Tensor | None,
        dataset: Dataset | None,
    ) -> None:
        (a, b), images = runners, picture.tensor
        b.select_image(path, images)
        outputs = [b.run(images), a.run(images)][::-1]  # a runtime needs more room while it runs than a model does
        if self._evidence is None:
            self._start(a, b, images, outputs, dataset)
        evidence = self._evidence
        assert evidence and evidence.pair
        outputs = evidence.pair.narrowed(outputs)
        first, second, score_error = evidence.add(images, *outputs)
        pairing = pair_predictions(first, second, self.standard.score_margin)
        counts = pairing.counts if pairing else DetectionCounts()
        self.samples.add(Sample(ImageResult(str(path), counts, score_error), picture, pairing))
        if self.standard.precision == "int8":
            evidence.strays.add(path.name, first, second, counts.changed > 0)
        if labels is not None:
            self._score(path, picture, labels, outputs, (first, second))
        evidence.images += 1

    def gather(
        self,
        images: Sequence[Path],
        dataset: Dataset | None = None,
        progress: Progress | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Evidence:
        """`images` are compared; so are the data set's, which also give mAP."""
        a, b = (side if dtype == torch.float32 else side.with_dtype(dtype) or side for side in (self.a, self.b))
        self.samples, self.skipped, self._notes = Samples(), [], []
        if dataset:
            written, dataset = dataset.names, dataset.for_model(a.metadata.names or [], a.metadata.classes)
            if dataset.names != written:
                self._notes.append("The model has one class, so every label was scored as that, as with --single-cls.")
        work = [*((path, None) for path in images), *((path, dataset) for path in (dataset.images if dataset else ()))]
        self._evidence = None
        pictures: list[PreprocessedImage] = []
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
        evidence = self._evidence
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
        if dataset:
            names = self._scored_names(dataset)
            of_a, of_b, *as_trained = self._meters
            evidence.accuracy = compare_map(of_a, of_b, names, dataset, self.standard.map_drop)
            if as_trained:
                limit = self.user.max_map_drop if self._gates_on_size else None
                evidence.accuracy_at_trained_size = compare_map(as_trained[0], of_b, names, dataset, limit)
        return evidence

    def report(
        self, images: Sequence[Path], dataset: Dataset | None = None, progress: Progress | None = None
    ) -> Verification:
        """Raises UndecidedError if nothing differs, but the evidence is too thin to say so."""
        if self.a.doubt:
            raise UndecidedError(self.a.doubt)
        check_has_no_nms(self.a, self.b)
        self.user.check_against_size(max(self.form.size))
        verdict = judge(lambda dtype: self.gather(images, dataset, progress, dtype), self.user)
        self.models_differ = bool(verdict.failures)
        if verdict.failures:
            self._check_a_is_finite(verdict.evidence)
        report = self._written_up(verdict)
        if self.b.is_precision_assumed and verdict.failures and not report.likely_cause:
            self._check_it_is_no_rounding(report, images, dataset)
        if report.passed and (doubts := [*filter(None, [self.b.doubt]), *dict.fromkeys(verdict.doubts)]):
            raise UndecidedError(f"No verdict. {' '.join(doubts)}")
        return report

    def _check_a_is_finite(self, evidence: Evidence) -> None:
        """An original that gives NaN is unusable input, and says nothing about B."""
        assert self.pair
        if not self.pair.a(evidence.inputs[0]).is_finite():
            broken = self.a.network.broken_tensors() if self.a.network else []
            where = f"its {broken[0]} holds" if broken else "its outputs hold"
            raise InputError(
                f"{self.a.info.path}: {where} NaN or infinity, so it is no reference. Use an earlier epoch."
            )

    def _notes_on_size(self, evidence: Evidence) -> list[str]:
        models = [self.a.metadata, self.b.metadata]
        if evidence.accuracy:
            if self._is_size_assumed:
                return []
            return note_on_unknown_trained_size(models, self.a.info.path, self.form.size)
        if not self._trained_form:
            return []
        measure = "" if self.form.crops else " --data measures what that costs."
        return [
            f"The model was trained at {size_text(self._trained_form.size)}, and here it runs at "
            f"{size_text(self.form.size)}, where it may be less accurate.{measure}"
        ]

    def _check_it_is_no_rounding(self, report: Verification, images: Sequence[Path], dataset: Dataset | None) -> None:
        """Coarser arithmetic touches every kind of output. So if one is exact, or INT8 fails too, B is wrong."""
        if any(measure.passed for measure in report.outputs):
            return
        coarse = VerificationRun(self.a, self.b, self.form.size, self.user, self._kept)
        coarse.standard = self.user.standard("int8", max(self.form.size))
        if not judge(lambda dtype: coarse.gather(images, dataset), self.user).failures:
            raise UndecidedError(
                f"No verdict. {report.failures[0]} That is a fault if B computes in fp32, but may be rounding if it "
                f"does not, and its values do not show which. Pass {flag('--precision', 'fp32')}, fp16 or int8."
            )

    def _written_up(self, verdict: Verdict) -> Verification:
        a, b, pair, evidence = self.a, self.b, self.pair, verdict.evidence
        assert pair
        metadata = compare_metadata(a.metadata, b.metadata, pair, not verdict.failures)
        failures = [f"The {check.name} differ: {check.detail}." for check in metadata if check.same is False]
        cause = verdict.cause
        if verdict.failures:
            cause = diagnose(pair, evidence.inputs[0], self.standard.precision, verdict.first_divergence) or cause
        changes = []
        if a.network and b.network and verdict.layer_tolerance is not None:
            changes = changed_blocks(a.network, b.network, verdict.layers, verdict.layer_tolerance)
        rewritten = {change.layers[-1] for change in changes}
        layers = [replace(layer, rewritten=layer.layer in rewritten) for layer in verdict.layers]
        worst = [sample.result for sample in self.samples.worst]
        failures += [*verdict.failures, *verdict.map_failures_of_size]
        passed = not failures
        is_unmeasured = passed and self.standard.precision == "int8" and not evidence.accuracy and not self.form.crops
        notes = [*a.notes, *b.notes, *filter(None, [b.doubt]), *layout_notes(pair)]
        notes += [*self._notes, *verdict.notes, *self._notes_on_size(evidence)]
        notes += ["B does not show its precision, and was held to fp32's."] if b.is_precision_assumed else []
        if a.metadata.sees_colour != b.metadata.sees_colour:
            notes.append(_IN_COLOUR if evidence.accuracy else _WITHOUT_COLOUR)
        if not passed and a.network and b.network and a.metadata.task == b.metadata.task != "classify":
            notes.append(_MEANT_TO_DIFFER)
        return Verification(
            passed=passed,
            failures=failures,
            likely_cause=cause,
            a=replace(a.info, layout=pair.a.layout.description),
            b=replace(b.info, layout=pair.b.layout.description),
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
            scope=scope_of(pair),
            accuracy_at_trained_size=evidence.accuracy_at_trained_size,
        )
