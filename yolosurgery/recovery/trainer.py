"""Running --recover: a layer-wise least-squares refit, then distillation, then the evaluation of the result.

The original model is the teacher, and the model that the lossy rewrites left is the student. There are no labels, so
the metric is their *agreement*: how much of the teacher's detections the student reproduces, from 0 to 1. It is
measured on held-out photos during the training, and the best weights seen are kept.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from yolosurgery.backends.image_size import announce_assumed_size, common_input_format, trained_size
from yolosurgery.backends.runner import ModelMetadata, Runner
from yolosurgery.backends.torch_runner import TorchRunner
from yolosurgery.data.images import PreprocessedImage, load_usable_images
from yolosurgery.errors import RunError, first_line
from yolosurgery.flags import flag
from yolosurgery.graph.interface import ClassSelection
from yolosurgery.model.network import Network, copy_with_tensors
from yolosurgery.options import RewriteOptions
from yolosurgery.parity.layer_mapping import LayerMapping
from yolosurgery.parity.metrics.agreement import AgreementMetric, selected_names
from yolosurgery.parity.metrics.detections import DetectionSummary
from yolosurgery.recovery.conditioning import rescale_high_curvature_filters
from yolosurgery.recovery.data_split import split_photos
from yolosurgery.recovery.device_trial import choose_arithmetic
from yolosurgery.recovery.distillation import Distillation, DistillationContext
from yolosurgery.recovery.estimate import estimate_accuracy
from yolosurgery.recovery.fused_model import FusedModel
from yolosurgery.recovery.importance import FisherImportance
from yolosurgery.recovery.loader import AugmentedLoader
from yolosurgery.recovery.loss import DistillationLoss
from yolosurgery.recovery.precision import Arithmetic
from yolosurgery.recovery.progress import InterruptHandler, ProgressReporter
from yolosurgery.recovery.refit import refit
from yolosurgery.recovery.smaller_size import notes_on_smaller_size
from yolosurgery.recovery.targets import HeadTargets
from yolosurgery.recovery.validation import Validator
from yolosurgery.results import AccuracyEstimate, Agreement, CurvePoint, Recovery, SkippedImage
from yolosurgery.safety.memory import translate_out_of_memory

_EVALUATIONS = 10  # of the agreement, during distillation
_MIN_STEPS_BETWEEN_EVALUATIONS = 50
_MAX_IMPORTANCE_SAMPLES = 256
_MILD_EPOCHS = 4  # at most, since a model soon overfits photos that are hardly augmented
_RESCALING_SAMPLES = 16
_MAX_SAMPLES_PER_PHOTO = 8  # more augmentations of one photo add nothing to a least-squares fit
_MAX_REFIT_SAMPLES = 512
_MIN_REFIT_SAMPLES = 128
_REFIT_PIXELS = 128 * 640 * 640  # in all of its samples
_MAX_REFIT_BATCH = 8
_REFIT_BATCH_PIXELS = 8 * 320 * 320


@dataclass
class TrainingResult:
    """What the training has reached."""

    before: Agreement  # of the student as it came
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # the best state dict; empty if none beat `before`
    best_step: int | None = None
    curve: list[CurvePoint] = field(default_factory=list)

    @property
    def steps(self) -> int:
        """The number of steps up to the last evaluation."""
        return self.curve[-1].step if self.curve else 0

    @property
    def best_score(self) -> float:
        """The highest agreement so far."""
        return max([self.before.score, *(point.score for point in self.curve)])


class RecoveryTrainer:
    """Trains a student to imitate `original`. Call `measure_importance` if pruning, then `train`, then `evaluate`."""

    def __init__(
        self, original: Network, options: RewriteOptions, teacher_classes: ClassSelection, interrupts: InterruptHandler
    ) -> None:
        """Choose the device and read the photos, so that any refusal comes before the training.

        `teacher_classes` are those of the original's classes that the result will keep.
        """
        self._options = options
        self._teacher_classes = teacher_classes
        self._interrupts = interrupts
        self._progress = ProgressReporter(options.progress, interrupts)
        metadata = [ModelMetadata.from_network(original)]
        self._input_format = common_input_format(metadata, options.imgsz)
        size = self._input_format.size
        self.notes = announce_assumed_size("The model", metadata, options.imgsz)

        self._arithmetic, device_notes = choose_arithmetic(original, options, size)
        self.notes += device_notes
        self._device = self._arithmetic.device
        self._evaluation_device = self._device
        self._original = self._make_runner(original, "The original model")

        self._validator = (
            Validator(options, self._original, size, teacher_classes, self._progress) if options.data else None
        )
        dataset = self._validator.dataset if self._validator else None
        self._data = split_photos(options, self._original, self._input_format, teacher_classes, dataset, self._progress)
        self.notes += self._data.notes
        self._agreement = AgreementMetric(self._original, self._data.held_out, teacher_classes)

        self._teacher = FusedModel(original, self._arithmetic, size)
        self._teacher.freeze()
        self._loss = DistillationLoss(original.head, self._device)
        self._generator = torch.Generator().manual_seed(options.seed)
        self._loader = AugmentedLoader(self._data.training, self._input_format, options.seed)

    @property
    def new_trained_size(self) -> int | None:
        """The size that the result should record, if --imgsz differs from the original's trained size."""
        side = max(self._input_format.size)
        recorded = trained_size([self._original.metadata])
        is_new = recorded is None or max(recorded) != side
        return side if self._options.imgsz and is_new else None

    def compare_with_smaller_size(self, delivered: Network) -> None:
        """Add a note if the original does better at a smaller size than a pruned model with all its classes does."""
        dataset = self._validator.dataset if self._validator else None
        self.notes += notes_on_smaller_size(
            self._make_runner(self._teacher.unfused, "The original model"),
            self._make_runner(delivered),
            self._input_format.size,
            self._data.held_out.paths,
            dataset,
            lambda *_: self._progress(0, 1, "comparing with a smaller size"),
        )

    def _make_runner(self, network: Network, name: str = "The new model") -> Runner:
        return replace(TorchRunner.named(name, network), device=self._evaluation_device, fused=network.is_from_file)

    @contextmanager
    def _augmented_batches(self, batch_size: int) -> Iterator[Iterator[Tensor]]:
        """Yield an endless iterator of training batches, with any autocast of the caller's turned off."""
        batches = self._loader.batches(batch_size, self._device)
        advice = (
            f"Lower {flag('--batch')} or {flag('--imgsz')}, close other programs, or choose another {flag('--device')}."
        )
        with translate_out_of_memory(advice), closing(batches), self._arithmetic.autocast(enabled=False):
            yield batches

    @property
    def _sample_count(self) -> int:
        """The number of augmented samples for the least-squares fit. A large image gives more positions."""
        by_size = max(_REFIT_PIXELS // math.prod(self._input_format.size), _MIN_REFIT_SAMPLES)
        return min(by_size, _MAX_REFIT_SAMPLES, _MAX_SAMPLES_PER_PHOTO * len(self._data.training))

    @property
    def _refit_batch_size(self) -> int:
        """The images in each batch of the refit. Few large ones fit the processor's cache better, and save memory."""
        fitting = _REFIT_BATCH_PIXELS // math.prod(self._input_format.size)
        return min(self._options.batch, max(fitting, 2), _MAX_REFIT_BATCH)

    def measure_importance(self) -> FisherImportance:
        """Measure the importance of the teacher's channels and bottlenecks on the photos, for --prune."""
        batch_size = self._refit_batch_size
        batch_count = max(min(self._sample_count, _MAX_IMPORTANCE_SAMPLES) // batch_size, 1)

        def with_progress(batches: Iterator[Tensor]) -> Iterator[Tensor]:
            for done in range(batch_count):
                self._progress(done, batch_count, "ranking the channels")
                yield next(batches)

        with self._augmented_batches(batch_size) as batches:
            return FisherImportance(self._teacher, with_progress(batches), self._loss, self._generator)

    def train(self, network: Network, mapping: LayerMapping, kept_channels: Mapping[str, Tensor]) -> TrainingResult:
        """Refit and distil a copy of `network`, and return its best weights.

        Args:
            network: The student. It is not changed.
            mapping: From the original's layers to the student's.
            kept_channels: For each convolution that was pruned, the original's output channels that it has.
        """
        before, _ = self._agreement.score_in_detail(self._make_runner(network), self._teacher_classes)
        student = FusedModel(network, self._arithmetic, self._input_format.size)
        targets = HeadTargets(self._teacher.unfused.head, network.head, mapping.interface)
        spans = mapping.spans_for_refit
        if not targets.is_identity:  # a head with other anchors has no counterpart to be fitted to
            spans = spans[:-1]
        context = DistillationContext(
            self._teacher, student, spans, kept_channels, self._loss, targets, self._generator
        )
        # These are drawn now, in case the photos become unreadable during a long run.
        rescaling_batches = self._draw_rescaling_batches()

        # From here on, Ctrl-C keeps the work. It lets the refit finish, since a half-fitted model is of no use.
        self._interrupts.install()
        if network.is_wired:
            with self._augmented_batches(self._refit_batch_size) as batches:
                refit(context, batches, self._sample_count, partial(self._progress, stage="refitting"))
        else:
            self.notes.append("This model has a custom forward(), so there was no refit. More --steps make up for it.")

        result = TrainingResult(before)
        try:
            with self._augmented_batches(self._options.batch) as batches:
                self._distil(Distillation(context, batches, self._options.steps), result)
        except Exception as error:  # whatever it is, the best weights so far are still valid
            # An error before any training was evaluated, such as too large a --batch, is for the user to fix.
            if not result.steps:
                raise
            self.notes.append(
                f"The training ended early, and its best weights until then were kept. {first_line(error)}"
            )

        if result.tensors:
            if size := self.new_trained_size:
                self.notes.append(
                    f"The new model records {size} px as its trained size, so other commands run it at that."
                )
            result.tensors = {**result.tensors, **self._rescale_filters(network, result.tensors, rescaling_batches)}
        return result

    def _distil(self, distillation: Distillation, result: TrainingResult) -> None:
        """Alternate evaluation and training until the last step or a Ctrl-C, and keep `result` up to date."""
        interval = max(distillation.steps // _EVALUATIONS, _MIN_STEPS_BETWEEN_EVALUATIONS)
        # A smaller student cannot match its teacher everywhere, so the training ends on samples like the real photos.
        mild_steps = min(distillation.steps // 2, _MILD_EPOCHS * len(self._data.training) // self._options.batch)
        while True:
            tensors = distillation.calibrate_and_snapshot()
            runner = self._make_runner(copy_with_tensors(distillation.student.unfused, tensors))
            score = self._agreement.score(runner, self._teacher_classes)
            if score > result.best_score:
                result.tensors = tensors
                result.best_step = distillation.steps_done
            result.curve.append(CurvePoint(distillation.steps_done, score))

            next_evaluation = min(result.steps + interval, distillation.steps)
            while distillation.steps_done < next_evaluation and not self._interrupts.stop_requested:
                self._loader.is_mild = distillation.steps - distillation.steps_done <= mild_steps
                distillation.step()
                self._progress(
                    distillation.steps_done, distillation.steps, f"distilling; agreement {result.best_score:.1%}"
                )
            has_trained_since_evaluation = distillation.steps_done > result.steps
            if not has_trained_since_evaluation:
                return

    def _draw_rescaling_batches(self) -> list[Tensor]:
        batch_size = min(max(self._options.batch // 2, 2), 4)  # these run in fp32, and BatchNorm needs two images
        # A separate loader, so that drawing these does not change the order of the training batches.
        loader = AugmentedLoader(self._data.training, self._input_format, seed=0)
        with closing(loader.batches(batch_size, "cpu")) as batches:
            return list(islice(batches, _RESCALING_SAMPLES // batch_size))

    def _rescale_filters(
        self, network: Network, tensors: Mapping[str, Tensor], batches: list[Tensor]
    ) -> dict[str, Tensor]:
        """Return rescaled tensors for the filters that would make train.py diverge (see `conditioning.py`).

        It tries the device, and then the CPU.
        """
        for device in dict.fromkeys([self._device, "cpu"]):
            try:
                with Arithmetic(device).autocast(enabled=False):
                    on_device = [images.to(device) for images in batches]
                    return rescale_high_curvature_filters(
                        copy_with_tensors(network, tensors), self._teacher.unfused, on_device
                    )
            except Exception as error:  # this step changes no output, so no failure in it is worth losing the training
                reason = first_line(error)
        self.notes.append(
            f"The trained filters could not be rescaled for fine-tuning ({reason}). The model predicts the same, but "
            "may need a lower learning rate than train.py's."
        )
        return {}

    def evaluate(
        self, result: TrainingResult, delivered: Network, student_classes: ClassSelection
    ) -> tuple[Recovery, DetectionSummary]:
        """Measure the model as it will be delivered, on the CPU if the device fails.

        `student_classes` are those of its classes that the original has too. The caller adds the judge's sentences.
        """
        try:
            return self._measure(result, delivered, student_classes)
        except (RuntimeError, RunError) as error:
            if self._evaluation_device == "cpu":
                raise
            self.notes.append(f"The result was measured on the CPU, since {self._device} failed. {first_line(error)}")
        self._evaluation_device = "cpu"
        self._agreement.original = self._make_runner(self._teacher.unfused, "The original model")
        return self._measure(result, delivered, student_classes)

    def _measure(
        self, result: TrainingResult, delivered: Network, student_classes: ClassSelection
    ) -> tuple[Recovery, DetectionSummary]:
        runner = self._make_runner(delivered)
        after, detections = self._agreement.score_in_detail(runner, student_classes)
        skipped = list(self._data.skipped)
        skipped += [SkippedImage(str(path), reason) for path, reason in sorted(self._loader.unreadable.items())]
        accuracy = None
        if self._validator:
            accuracy, unscored = self._validator.validate(runner, student_classes)
            skipped += unscored
        recovery = Recovery(
            sources=list(map(str, self._options.recover or ())),
            photos=len(self._data.training),
            held_out=len(self._data.held_out),
            skipped_images=skipped,
            image_size=list(self._input_format.size),
            batch=self._options.batch,
            seed=self._options.seed,
            device=self._device,
            arithmetic=self._arithmetic.dtype_name,
            steps=result.steps,
            planned_steps=self._options.steps,
            best_step=result.best_step,
            curve=result.curve,
            before=result.before,
            after=after,
            accuracy=accuracy,
            failure=None,
            estimate=self._estimate_accuracy(runner, student_classes),
        )
        return recovery, detections

    def _estimate_accuracy(self, runner: Runner, student_classes: ClassSelection) -> AccuracyEstimate:
        labelled = [path for path in self._data.training if path in self._data.pseudo_labels]

        def training_sample() -> Iterator[tuple[Path, PreprocessedImage]]:
            for done, photo in enumerate(load_usable_images(labelled, self._input_format), 1):
                yield photo
                self._progress(done, len(labelled), "estimating the accuracy")

        names = selected_names(self._original, self._teacher_classes)
        return estimate_accuracy(
            runner, student_classes, self._data.held_out, training_sample(), self._data.pseudo_labels, names
        )
