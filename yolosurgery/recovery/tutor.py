"""One recovery, from its photos to its report: refit, distil, and keep the best weights seen."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from yolosurgery.backends.runner import Runner
from yolosurgery.errors import InputError, RequestError, YolosurgeryError, first_line
from yolosurgery.graph.interface import Kept
from yolosurgery.model.copies import clone, like
from yolosurgery.model.focus_order import focus_order_doubt
from yolosurgery.model.network import Network
from yolosurgery.options import Recover
from yolosurgery.parity.agreement import Yardstick
from yolosurgery.parity.correspondence import Correspondence
from yolosurgery.parity.detections import Samples
from yolosurgery.parity.module_runner import ModuleRunner
from yolosurgery.parity.opening import checked_device
from yolosurgery.parity.pair import input_format
from yolosurgery.recovery.conditioning import steadied
from yolosurgery.recovery.distillation import Distillation
from yolosurgery.recovery.folded import Folded
from yolosurgery.recovery.loss import Loss
from yolosurgery.recovery.material import gather
from yolosurgery.recovery.onlooker import Onlooker
from yolosurgery.recovery.photos import Album
from yolosurgery.recovery.precision import mixed, mixed_dtype
from yolosurgery.recovery.pupil import Pupil
from yolosurgery.recovery.refit import MOST_VIEWS, refit
from yolosurgery.recovery.scoring import Scorer
from yolosurgery.recovery.sensitivity import Importance
from yolosurgery.recovery.targets import Targets
from yolosurgery.results import Agreement, CurvePoint, Recovery, SkippedImage
from yolosurgery.rewrites.narrowing import Rank

_CHECKS = 10  # of the agreement, during distillation
_LEAST_APART = 50  # steps between two of them
_RANKING_VIEWS = 256
_REFIT_BATCH = 8
_STEADYING_VIEWS = 16
_UNKNOWN_SIZE = (
    "The model does not record the image size that it was trained at, so recovery took the usual one. "
    "If you run it at another, recover with that --imgsz."
)


@dataclass(frozen=True)
class Course:
    """What came of the training."""

    tensors: Mapping[str, Tensor]  # the best; empty if none did better than the student's own
    before: Agreement
    curve: list[CurvePoint]
    best_step: int | None
    steps: int


def _check_teachable(original: Network) -> None:
    if not original.can_run:
        unknown = original.unknown_parts()[0]
        raise RequestError(f"--recover has to run the model, and cannot run {unknown}. {original.way_to_run}.")
    if doubt := focus_order_doubt(original):
        raise RequestError(f"{doubt} --recover would copy the wrong model. {original.way_to_run}.")
    if original.head.task == "unknown":
        raise RequestError(
            "--recover needs a head that gives YOLOv5's maps and rows, or classes. Use --allow-lossy instead."
        )
    if original.channels not in (1, 3):
        raise RequestError(f"--recover reads colour or gray photos, and this model takes {original.channels} channels.")
    for name in original.broken_tensors():
        raise InputError(f"The model has NaN or infinity in {name}, so it has nothing to teach. Use an earlier epoch.")


class Tutor:
    """Making one checks all that can be checked before the work starts. `kept` has the classes that will be left."""

    def __init__(self, original: Network, wanted: Recover, kept: Kept, onlooker: Onlooker) -> None:
        _check_teachable(original)
        self.wanted, self._kept, self._onlooker = wanted, kept, onlooker
        self.device = checked_device(wanted.device if wanted.device is not None else _best_device(original))
        self._original = self._runner(original, "The original model")
        self.form = input_format([self._original.facts], wanted.imgsz)
        self.notes = [] if wanted.imgsz else [_UNKNOWN_SIZE]
        self._scorer = Scorer(wanted, self._original, self.form.size, kept, onlooker.show) if wanted.data else None
        dataset = self._scorer.dataset if self._scorer else None
        self.material = gather(wanted, self._original, self.form, kept, dataset, onlooker.show)
        self.notes += self.material.notes
        self._yardstick = Yardstick(self._original, self.material.held_out, kept)
        self._teacher, self._loss = Folded(original, self.device, self.form.size), Loss(original.head, self.device)
        self._teacher.freeze()
        self._seeded = torch.Generator().manual_seed(wanted.seed)
        self._album = Album(self.material.photos, self.form, wanted.seed)

    def _runner(self, network: Network, name: str = "The new model") -> Runner:
        return replace(ModuleRunner.named(name, network), device=self.device, fused=network.is_from_file)

    @contextmanager
    def _views(self, batch: int) -> Iterator[Iterator[Tensor]]:
        """For work that chooses its own arithmetic, whatever autocast the caller is in."""
        batches = self._album.views(batch, self.device)
        try:
            with closing(batches), mixed(self.device, enabled=False):
                yield batches
        except torch.OutOfMemoryError as error:
            raise RequestError("The GPU ran out of memory. Lower --batch or --imgsz, or use --device cpu.") from error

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

    def teach(self, network: Network, relation: Correspondence, channels: Mapping[str, Tensor]) -> Course:
        """`relation` leads from the original's layers to those of `network`, which has only these of its `channels`."""
        before, _ = self._yardstick.agreement(self._runner(network), self._kept)
        student = Folded(network, self.device, self.form.size)
        targets = Targets(self._teacher.source.head, network.head, relation.interface)
        spans = relation.for_imitation[: None if targets.are_the_teachers else -1]
        pupil = Pupil(self._teacher, student, spans, channels, self._loss, targets, self._seeded)
        few = min(max(self.wanted.batch // 2, 2), 4)  # these run in fp32, and BatchNorm needs two
        with closing(Album(self.material.photos, self.form, 0).views(few, self.device)) as batches:
            for_steadying = list(islice(batches, _STEADYING_VIEWS // few))
        self._onlooker.listen()
        if network.is_wired:
            with self._views(min(self.wanted.batch, _REFIT_BATCH)) as batches:
                refit(pupil, batches, self._count(MOST_VIEWS), partial(self._onlooker.show, doing="refitting"))
        else:
            self.notes.append(
                "This fork's root wires the layers itself, so there was no refit. More --steps make up for it."
            )
        course = Course({}, before, [], None, 0)
        try:
            with self._views(self.wanted.batch) as batches:
                for so_far in self._distil(Distillation(pupil, batches, self.wanted.steps), course):
                    course = so_far
        except (YolosurgeryError, torch.linalg.LinAlgError) as error:
            if not course.steps:
                raise
            self.notes.append(
                f"The training ended early, and its best weights until then were kept. {first_line(error)}"
            )
        if not course.tensors:
            return course
        with mixed(self.device, enabled=False):
            steadier = steadied(_with(network, course.tensors), self._teacher.source, for_steadying)
        return replace(course, tensors={**course.tensors, **steadier})

    def _distil(self, training: Distillation, course: Course) -> Iterator[Course]:
        """Gives the course so far after each check."""
        best, interval = course.before.score, max(training.steps // _CHECKS, _LEAST_APART)
        while not course.curve or training.done > course.steps:
            tensors = training.snapshot()
            score = self._yardstick.score(self._runner(_with(training.student.source, tensors)), self._kept)
            course = replace(course, curve=[*course.curve, CurvePoint(training.done, score)], steps=training.done)
            if score > best:
                best, course = score, replace(course, tensors=tensors, best_step=training.done)
            yield course
            while training.done < min(course.steps + interval, training.steps) and not self._onlooker.wants_to_stop:
                training.step()
                self._onlooker.show(training.done, training.steps, f"distilling; agreement {best:.1%}")

    def report(self, course: Course, result: Network, kept: Kept) -> tuple[Recovery, Samples]:
        """`result` is the model as it will be delivered, exact rewrites and all. `kept` is its share of the classes."""
        (after, samples), dtype = self._yardstick.agreement(self._runner(result), kept), mixed_dtype(self.device)
        scored = self._scorer and self._scorer.score(self._runner(result), kept, self._onlooker.show)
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
            arithmetic=str(dtype or torch.float32).removeprefix("torch."),
            steps=course.steps,
            planned_steps=self.wanted.steps,
            best_step=course.best_step,
            curve=course.curve,
            before=course.before,
            after=after,
            accuracy=accuracy,
            failure=failure,
        )
        return recovery, samples


def _best_device(network: Network) -> str:
    own = next(network.root.parameters()).device
    return str(own) if own.type == "cuda" else "cuda" if torch.cuda.is_available() else "cpu"


def _with(network: Network, tensors: Mapping[str, Tensor]) -> Network:
    """A copy with these values, rounded as its own are."""
    new = {tensor: tensors[name] for name, tensor in network.root.state_dict(keep_vars=True).items() if name in tensors}
    return Network(clone(network.root, lambda t: like(t, new[t].to(t)) if t in new else t))
