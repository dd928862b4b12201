"""The stages of a conversion with --recover: a rehearsal, the lossy rewrites, the training, and the exact rewrites."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING

from torch import Tensor

from yolosurgery.flags import Label
from yolosurgery.graph import engine
from yolosurgery.model import trained_size
from yolosurgery.model.network import Network, copy_with_tensors
from yolosurgery.model.weights import Weights
from yolosurgery.parity.evidence import RecoveryEvidence
from yolosurgery.parity.judge import judge_recovery
from yolosurgery.pipeline import preflight, stages
from yolosurgery.pipeline.conversion_report import JudgedRecovery
from yolosurgery.pipeline.job import Job
from yolosurgery.recovery.backup import Backup
from yolosurgery.recovery.progress import InterruptHandler
from yolosurgery.report.findings import sentences
from yolosurgery.report.summaries import recovery_remedies
from yolosurgery.rewrites import load_tensors
from yolosurgery.safety.files import PathLike

if TYPE_CHECKING:
    from yolosurgery.recovery.trainer import RecoveryTrainer, TrainingResult


class RecoveryStage:
    """Runs a job's rewrites, with a recovery among them if its options ask for one.

    Use it as a context round the rest of the command. Inside, the first Ctrl-C only ends the training early, and a
    failure after the training saves the trained weights.
    """

    def __init__(self, output: PathLike | None = None, interrupts: InterruptHandler | None = None) -> None:
        """`output` is the file that the command will write, if any.

        `interrupts` is given by a search, which has to know of a Ctrl-C, and compares the input sizes itself.
        """
        self._compares_with_smaller_size = interrupts is None
        self.backup = Backup(output)
        self._interrupts = interrupts or InterruptHandler()
        self._trained: tuple[RecoveryTrainer, TrainingResult] | None = None
        self._exceeded_map_limit = False

    def __enter__(self) -> "RecoveryStage":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._interrupts.uninstall()
        self.backup.release()
        # A second Ctrl-C, which is no Exception, and an exceeded --max-map-drop both mean to write nothing.
        if isinstance(error, Exception) and not self._exceeded_map_limit:
            self.backup.rescue(error)

    def apply_rewrites(self, job: Job, try_delivery: Callable[[Job], None] | None = None) -> Job:
        """Run every stage after --cfg.

        They are first rehearsed on a copy with no training, so that no refusal has to wait for that. `try_delivery`
        extends the rehearsal to the command's later steps: it gets the rehearsed job, and raises if they fail.
        """
        if not job.options.recover:
            return stages.apply_rewrites(job)
        copy = replace(job.draft, weights=job.draft.weights.clone(), training=None)
        rehearsal = stages.apply_rewrites(replace(job, draft=copy))
        if rehearsal.to_baseline is None:
            return stages.apply_rewrites(job).with_notes(
                "--recover did not run, because no option changed what the model computes."
            )
        preflight.check_teacher(job.original.predicting)
        if try_delivery:
            try_delivery(rehearsal)
        tensors = [tensor for network in rehearsal.draft.weights for tensor in network.root.state_dict().values()]
        self.backup.reserve(sum(tensor.nbytes for tensor in tensors))
        kept_classes = rehearsal.draft.interface.kept_classes[0]
        del copy, rehearsal, tensors

        from yolosurgery.recovery.trainer import RecoveryTrainer  # a plain conversion does without its imports

        trainer = RecoveryTrainer(job.original.predicting, job.options, kept_classes, self._interrupts)
        importance = trainer.measure_importance() if job.options.prune else None
        job, kept_channels = stages.apply_lossy_rewrites(job, importance)
        job = stages.apply_exact_rewrites(self._train(job, trainer, kept_channels))
        self.backup.release()  # the output is about to take that space
        return job

    def _train(self, job: Job, trainer: "RecoveryTrainer", kept_channels: Mapping[str, Tensor]) -> Job:
        """Train the baseline, and give the draft and its EMA the best weights."""
        assert job.to_baseline
        result = trainer.train(job.baseline.predicting, job.to_baseline, kept_channels)
        self._trained = trainer, result
        if result.tensors:
            if size := trainer.new_trained_size:
                for network in (*job.draft.weights, job.baseline.predicting):
                    trained_size.record(network.root, size)
            self.backup.protect(partial(_trained_baseline, job, result.tensors))
        if job.draft.training:
            for parameter in job.draft.weights.trained.root.parameters():
                job.draft.training.state.pop(parameter, None)  # that optimizer state is the history of other weights

        label = Label("--recover")
        outcomes = engine.survey(job.draft, partial(load_tensors.plan, tensors=result.tensors))
        engine.apply(job.draft, engine.accept_edits(job.draft, outcomes, label), label)
        return replace(job, baseline=job.draft.weights.clone(), unrecovered=job.baseline).with_notes(*trainer.notes)

    def judge(self, job: Job, delivered: Weights) -> JudgedRecovery | None:
        """Measure the models as they will be delivered, and judge the recovery. Return None if there was none."""
        if self._trained is None:
            return None
        trainer, result = self._trained
        network = delivered.predicting
        recovery, detections = trainer.evaluate(result, network, job.draft.interface.kept_classes[1])
        # A smaller size is no substitute for another activation, which a device may need.
        is_only_pruned = job.options.prune and not job.options.act and not job.draft.interface.classes
        if is_only_pruned and self._compares_with_smaller_size:
            trainer.compare_with_smaller_size(network)
        verdict = judge_recovery(RecoveryEvidence(recovery, has_masks=bool(network.head.masks)))
        self._exceeded_map_limit = verdict.failed
        shortfalls = verdict.with_severity("shortfall")
        remedies = recovery_remedies(
            recovery, shortfalls, bool(job.options.prune), job.original.predicting.trained_size
        )
        recovery = replace(
            recovery,
            failure=" ".join(sentences(verdict, "failure")) or None,
            shortfalls=sentences(verdict, "shortfall"),
            remedies=list(remedies),
        )
        return JudgedRecovery(recovery, verdict, detections, trainer.notes)


def _trained_baseline(job: Job, tensors: Mapping[str, Tensor]) -> Network:
    """Return the model as the training left it, with a true yaml and none of the later stages."""
    network = copy_with_tensors(job.baseline.predicting, tensors)
    engine.write_yaml(replace(job.draft, weights=Weights(network)))
    return network
