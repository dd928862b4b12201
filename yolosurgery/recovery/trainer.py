"""One recovery, from its photos to its report: refit, distil, and keep the best weights seen."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from yolosurgery.backends.image_size import announce_assumed_size, common_input_format, trained_size
from yolosurgery.backends.runner import ModelMetadata, Runner
from yolosurgery.backends.torch_runner import TorchRunner
from yolosurgery.data.images import PreprocessedImage, usable_images
from yolosurgery.errors import InputError, RequestError, RunError, first_line
from yolosurgery.flags import flag
from yolosurgery.graph.interface import ClassSelection
from yolosurgery.model.focus_order import focus_order_doubt
from yolosurgery.model.network import Network, with_tensors
from yolosurgery.options import RewriteOptions
from yolosurgery.parity.layer_mapping import LayerMapping
from yolosurgery.parity.metrics.agreement import AgreementMetric, kept_names
from yolosurgery.parity.metrics.detections import Samples
from yolosurgery.recovery import outcome
from yolosurgery.recovery.conditioning import steadied
from yolosurgery.recovery.data_split import gather
from yolosurgery.recovery.device_trial import choose_arithmetic
from yolosurgery.recovery.distillation import Distillation
from yolosurgery.recovery.estimate import estimate_accuracy
from yolosurgery.recovery.fused_model import FusedModel
from yolosurgery.recovery.importance import Importance
from yolosurgery.recovery.loader import AugmentedLoader
from yolosurgery.recovery.loss import Loss
from yolosurgery.recovery.onlooker import Onlooker
from yolosurgery.recovery.precision import Arithmetic
from yolosurgery.recovery.pupil import DistillationContext
from yolosurgery.recovery.refit import MOST_VIEWS, refit
from yolosurgery.recovery.scoring import Scorer
from yolosurgery.recovery.targets import Targets
from yolosurgery.results import AccuracyEstimate, Agreement, CurvePoint, Recovery, SkippedImage
from yolosurgery.rewrites.narrowing import Rank
from yolosurgery.safety.memory import plain_out_of_memory

_CHECKS = 10  # of the agreement, during distillation
_LEAST_APART = 50  # steps between two of them
_RANKING_VIEWS = 256
_REFIT_BATCH = 8
_STEADYING_VIEWS = 16


@dataclass(frozen=True)
class TrainingResult:
    """What came of the training."""

    tensors: Mapping[str, Tensor]  # the best; empty if none did better than the student's own
    before: Agreement
    curve: list[CurvePoint]
    best_step: int | None
    steps: int


def _check_teachable(original: Network) -> None:
    if not original.can_run:
        unknown = original.unknown_parts()[0]
        raise RequestError(
            f"{flag('--recover')} has to run the model, and cannot run {unknown}. {original.way_to_run}."
        )
    if doubt := focus_order_doubt(original):
        raise RequestError(f"{doubt} {flag('--recover')} would copy the wrong model. {original.way_to_run}.")
    if original.head.task == "unknown":
        raise RequestError(
            f"{flag('--recover')} needs a head that gives YOLOv5's maps and rows, or classes. Use "
            f"{flag('--allow-lossy', True)} instead."
        )
    if original.channels not in (1, 3):
        raise RequestError(
            f"{flag('--recover')} reads colour or gray photos, and this model takes {original.channels} channels."
        )
    for name in original.broken_tensors():
        raise InputError(f"The model has NaN or infinity in {name}, so it has nothing to teach. Use an earlier epoch.")


class RecoveryTrainer:
    """Making one checks all that can be checked before the work starts. `kept` has the classes that will be left."""

    def __init__(self, original: Network, options: RewriteOptions, kept: ClassSelection, onlooker: Onlooker) -> None:
        _check_teachable(original)
        assert options.recover
        self.wanted = wanted = options.recover
        self._is_pruned, self._kept, self._onlooker = bool(options.prune), kept, onlooker
        metadata = [ModelMetadata.of(original)]
        self.form = common_input_format(metadata, wanted.imgsz)
        self.notes = announce_assumed_size("The model", metadata, wanted.imgsz)
        self.arithmetic, fallback = choose_arithmetic(original, wanted, self.form.size)
        self.notes += fallback
        self.device = self._measuring_device = self.arithmetic.device
        self._original = self._runner(original, "The original model")
        self._scorer = Scorer(wanted, self._original, self.form.size, kept, onlooker.show) if wanted.data else None
        dataset = self._scorer.dataset if self._scorer else None
        self.material = gather(wanted, self._original, self.form, kept, dataset, onlooker.show)
        self.notes += self.material.notes
        self._yardstick = AgreementMetric(self._original, self.material.held_out, kept)
        self._teacher = FusedModel(original, self.arithmetic, self.form.size)
        self._teacher.freeze()
        self._loss = Loss(original.head, self.device)
        self._seeded = torch.Generator().manual_seed(wanted.seed)
        self._album = AugmentedLoader(self.material.photos, self.form, wanted.seed)

    @property
    def new_trained_size(self) -> int | None:
        """The size that the result should record, if --imgsz made it another than the original's."""
        side = max(self.form.size)
        recorded = trained_size([self._original.metadata])
        return side if self.wanted.imgsz and (recorded is None or max(recorded) != side) else None

    def _runner(self, network: Network, name: str = "The new model") -> Runner:
        return replace(TorchRunner.named(name, network), device=self._measuring_device, fused=network.is_from_file)

    @contextmanager
    def _views(self, batch: int) -> Iterator[Iterator[Tensor]]:
        """For work that chooses its own arithmetic, whatever autocast the caller is in."""
        batches = self._album.views(batch, self.device)
        advice = (
            f"Lower {flag('--batch')} or {flag('--imgsz')}, close other programs, or choose another {flag('--device')}."
        )
        with plain_out_of_memory(advice), closing(batches), self.arithmetic.mixed(enabled=False):
            yield batches

    def _count(self, most: int) -> int:
        """Of the views for a closed form. More than a few of each photo add nothing."""
        return min(most, 8 * len(self.material.photos))

    def ranking(self) -> Rank:
        batch = min(self.wanted.batch, _REFIT_BATCH)
        count = max(self._count(_RANKING_VIEWS) // batch, 1)

        def counting(batches: Iterator[Tensor]) -> Iterator[Tensor]:
            for done in range(count):
                self._onlooker.show(done, count, "weighing the channels")
                yield next(batches)

        with self._views(batch) as batches:
            return Importance(self._teacher, counting(batches), self._loss, self._seeded).rank

    def teach(self, network: Network, relation: LayerMapping, channels: Mapping[str, Tensor]) -> TrainingResult:
        """`relation` leads from the original's layers to those of `network`, which has only these of its `channels`."""
        before, _ = self._yardstick.agreement(self._runner(network), self._kept)
        student = FusedModel(network, self.arithmetic, self.form.size)
        targets = Targets(self._teacher.source.head, network.head, relation.interface)
        spans = relation.for_imitation[: None if targets.are_the_teachers else -1]
        pupil = DistillationContext(self._teacher, student, spans, channels, self._loss, targets, self._seeded)
        few = min(max(self.wanted.batch // 2, 2), 4)  # these run in fp32, and BatchNorm needs two
        with closing(AugmentedLoader(self.material.photos, self.form, 0).views(few, "cpu")) as batches:
            for_steadying = list(islice(batches, _STEADYING_VIEWS // few))
        self._onlooker.listen()
        if network.is_wired:
            with self._views(min(self.wanted.batch, _REFIT_BATCH)) as batches:
                refit(pupil, batches, self._count(MOST_VIEWS), partial(self._onlooker.show, doing="refitting"))
        else:
            self.notes.append(
                "This fork's root wires the layers itself, so there was no refit. More --steps make up for it."
            )
        course = TrainingResult({}, before, [], None, 0)
        try:
            with self._views(self.wanted.batch) as batches:
                for so_far in self._distil(Distillation(pupil, batches, self.wanted.steps), course):
                    course = so_far
        except Exception as error:  # whatever it is, the weights so far are sound
            if not course.steps:
                raise
            self.notes.append(
                f"The training ended early, and its best weights until then were kept. {first_line(error)}"
            )
        if not course.tensors:
            return course
        if size := self.new_trained_size:
            self.notes.append(f"The new model records {size} px as its trained size, so other commands run it at that.")
        steadier = self._steadied(network, course.tensors, for_steadying)
        return replace(course, tensors={**course.tensors, **steadier})

    def _steadied(self, network: Network, tensors: Mapping[str, Tensor], batches: list[Tensor]) -> dict[str, Tensor]:
        """Rescale the trained filters for fine-tuning: on the device, else on the CPU, else not at all."""
        for device in dict.fromkeys([self.device, "cpu"]):
            try:
                with Arithmetic(device).mixed(enabled=False):
                    placed = [images.to(device) for images in batches]
                    return steadied(with_tensors(network, tensors), self._teacher.source, placed)
            except Exception as error:  # this step changes no output, so nothing here is worth the training
                reason = first_line(error)
        self.notes.append(
            f"The trained filters could not be rescaled for fine-tuning ({reason}). The model predicts the same, but "
            "may need a lower learning rate than train.py's."
        )
        return {}

    def _distil(self, training: Distillation, course: TrainingResult) -> Iterator[TrainingResult]:
        """Gives the course so far after each check."""
        best, interval = course.before.score, max(training.steps // _CHECKS, _LEAST_APART)
        while not course.curve or training.done > course.steps:
            tensors = training.snapshot()
            score = self._yardstick.score(self._runner(with_tensors(training.student.source, tensors)), self._kept)
            course = replace(course, curve=[*course.curve, CurvePoint(training.done, score)], steps=training.done)
            if score > best:
                best, course = score, replace(course, tensors=tensors, best_step=training.done)
            yield course
            while training.done < min(course.steps + interval, training.steps) and not self._onlooker.wants_to_stop:
                training.step()
                self._onlooker.show(training.done, training.steps, f"distilling; agreement {best:.1%}")

    def report(self, course: TrainingResult, result: Network, kept: ClassSelection) -> tuple[Recovery, Samples]:
        """`result` is the model as it will be delivered, exact rewrites and all. `kept` is its share of the classes."""
        try:
            return self._report(course, result, kept)
        except (RuntimeError, RunError) as error:
            if self._measuring_device == "cpu":
                raise
            self.notes.append(f"The result was measured on the CPU, since {self.device} failed. {first_line(error)}")
        self._measuring_device = "cpu"
        self._yardstick.use_original(self._runner(self._teacher.source, "The original model"))
        return self._report(course, result, kept)

    def _estimate(self, result: Runner, kept: ClassSelection) -> AccuracyEstimate:
        material, names = self.material, kept_names(self._original, self._kept)
        others = [path for path in material.photos if path in material.pseudo_labels]

        def counted_photos() -> Iterator[tuple[Path, PreprocessedImage]]:
            for done, photo in enumerate(usable_images(others, self.form), 1):
                yield photo
                self._onlooker.show(done, len(others), "estimating the accuracy")

        return estimate_accuracy(result, kept, material.held_out, counted_photos(), material.pseudo_labels, names)

    def _report(self, course: TrainingResult, result: Network, kept: ClassSelection) -> tuple[Recovery, Samples]:
        runner = self._runner(result)
        after, samples = self._yardstick.agreement(runner, kept)
        scored = self._scorer and self._scorer.score(runner, kept, self._onlooker.show)
        accuracy, skipped, failure = scored or (None, [], None)
        lost = [SkippedImage(str(path), reason) for path, reason in sorted(self._album.lost.items())]
        recovery = Recovery(
            sources=list(map(str, self.wanted.sources)),
            photos=len(self.material.photos),
            held_out=len(self.material.held_out),
            skipped_images=[*self.material.skipped, *lost, *skipped],
            image_size=list(self.form.size),
            batch=self.wanted.batch,
            seed=self.wanted.seed,
            device=self.device,
            arithmetic=self.arithmetic.dtype_name,
            steps=course.steps,
            planned_steps=self.wanted.steps,
            best_step=course.best_step,
            curve=course.curve,
            before=course.before,
            after=after,
            accuracy=accuracy,
            failure=failure,
            estimate=self._estimate(runner, kept),
        )
        shortfalls = list(outcome.shortfalls(recovery, has_masks=bool(result.head.masks)))
        remedies = (
            outcome.remedies(recovery, self._is_pruned, self._original.metadata.trained_size) if shortfalls else ()
        )
        return replace(recovery, shortfalls=shortfalls, remedies=list(remedies)), samples
