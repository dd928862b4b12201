"""Rewriting a model in memory, inside the user's own training code. On any failure, everything is put back."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from yolosurgery.checkpoint import ultralytics_form
from yolosurgery.errors import ParityError, RequestError, RunError
from yolosurgery.graph import freezing, live
from yolosurgery.graph.engine import Draft
from yolosurgery.graph.lint import lint
from yolosurgery.graph.maker import Derived
from yolosurgery.graph.optimizer import TrainingState, classify_parameters
from yolosurgery.model import history, one_class, prune_masks
from yolosurgery.model.copies import clone
from yolosurgery.model.network import Network
from yolosurgery.model.probing import probe_classes
from yolosurgery.model.weights import Weights
from yolosurgery.model.wrappers import refresh_wrappers, unwrap_ema, wrapper_chain
from yolosurgery.nn import class_probes
from yolosurgery.nn.block import Block
from yolosurgery.options import LiveRewriteOptions
from yolosurgery.options.rewrite import NOT_GIVEN
from yolosurgery.pipeline import preflight
from yolosurgery.pipeline.conversion_report import build_report, judge_rewrites
from yolosurgery.pipeline.job import Job
from yolosurgery.pipeline.recovery_stage import RecoveryStage
from yolosurgery.pipeline.stages import start_job
from yolosurgery.results import Conversion
from yolosurgery.safety.memory import translate_out_of_memory
from yolosurgery.targets.releases import guess_release, rank_dialects

_CLASSES_NOTE = (
    "The classes have changed. Before training goes on, rebuild all that knows the old ones: the labels and their "
    "data loaders, the loss (ComputeLoss keeps the class count), the class weights and the validation's names."
)
_LEVELS_NOTE = "The head has other levels or anchors. Build the loss anew: ComputeLoss keeps the old ones."


class LiveRewrite:
    """One call of `rewrite`: the user's model, its EMA and its optimizer."""

    def __init__(self, options: LiveRewriteOptions) -> None:
        """Check that the three belong together, and can be rewritten."""
        self._options = options
        self._modules = [unwrap_ema(options.model)]
        if options.ema is not None and options.ema is not NOT_GIVEN:
            self._modules.append(unwrap_ema(options.ema))
        for module in self._modules:
            live.check_rewritable(module)
        self._weights = Weights(*map(Network.of, self._modules))
        if self._weights.ema == self._weights.model:
            raise RequestError("rewrite takes a model and, as `ema`, a separate copy of it or None.")
        for network in self._weights:
            lint(network)
        self._network = self._weights.trained

        self._optimizer = None if options.optimizer is NOT_GIVEN else options.optimizer
        self._training = TrainingState(self._optimizer.param_groups, self._optimizer.state) if self._optimizer else None
        if self._training:
            optimized = {parameter for group in self._training.groups for parameter in group["params"]}
            if optimized.isdisjoint(self._network.root.parameters()):
                raise RequestError("The optimizer holds none of this model's parameters. Pass the one that trains it.")

    def run(self) -> Conversion:
        """Rewrite all three in place, and return the report. Raises ParityError if the judge fails the result."""
        with ultralytics_form.restored(self._weights):
            return self._run()

    def _run(self) -> Conversion:
        if self._options.recover:  # it replaces every parameter, so this need not wait for the training
            self._check_nothing_is_left_behind(self._network.root, ())
        steps = history.add_step(history.of_weights(self._weights), "rewrite", [None], self._options)
        submodules = [submodule for module in self._modules for submodule in module.modules()]
        with (
            RecoveryStage() as recovery,
            translate_out_of_memory(),
            live.roll_back_on_failure(submodules, self._optimizer),
            class_probes.probe_scope(),
        ):
            recovery.backup.history = steps
            with torch.inference_mode(False), torch.device("cpu"):
                job = self._rewrite(recovery)
                report = _judge(job, recovery)
            notes = self._prepare_for_training(job)
            for module in self._modules:
                refresh_wrappers(module)
                if report.changes:
                    live.forget_stale_state(wrapper_chain(module)[0])
            if report.changes:
                history.record(self._weights, history.with_verdict(steps, report.verdict))
        return replace(report, notes=report.notes + notes)

    def _rewrite(self, recovery: RecoveryStage) -> Job:
        network = self._network
        dialects = rank_dialects(guess_release(network)[1], True)
        as_given = clone(network.root)
        mask_notes = self._fold_prune_masks()
        if not network.is_from_file:
            with suppress(RunError):  # the report then says that the whole model was not run
                probe_classes(network, self._options.imgsz)
        freeze_notes = freezing.restore_frozen_layers(network)

        draft = replace(Draft.from_weights(self._weights), training=self._training, exact_dtype=None)
        job = recovery.apply_rewrites(start_job(draft, self._options, dialects))
        if job.changes or mask_notes:
            self._check_nothing_is_left_behind(as_given, network.root.parameters())
        freeze_notes = freeze_notes or freezing.record_frozen_layers(
            self._weights, job.original.trained, job.draft.layer_origins
        )
        return job.with_notes(*mask_notes, *freeze_notes)

    def _fold_prune_masks(self) -> list[str]:
        """Fold the masks of `torch.nn.utils.prune` into the weights, and return a note if there were any."""
        former_roles = classify_parameters(self._network.root)
        in_model, *in_ema = [prune_masks.fold_masks(network.root) for network in self._weights]
        if self._training and in_model:
            lineage = {new: Derived((old,), mask.to(old).mul) for new, (old, mask) in in_model.items()}
            self._training.replace_parameters(former_roles, self._network.root, lineage, {})
        return [prune_masks.NOTE] if in_model or any(in_ema) else []

    def _check_nothing_is_left_behind(self, original: Block, new_parameters: Iterable[Tensor]) -> None:
        """Refuse if an optimizer or an EMA that was not passed would keep the old layers."""
        if live.is_ultralytics_wrapper(self._modules[0]):  # it builds both anew for each run
            return
        if self._options.optimizer is NOT_GIVEN:
            live.check_no_optimizer_is_left_behind(original, new_parameters)
        if self._options.ema is NOT_GIVEN:
            live.check_no_ema_is_left_behind(original, self._network.root)

    def _prepare_for_training(self, job: Job) -> list[str]:
        """Keep a model of one class trainable, and return notes on what the training code has to rebuild."""
        notes = []
        is_in_training = self._training is not None or self._network.root.training
        if is_in_training and job.draft.interface.classes:
            notes.append(_CLASSES_NOTE)
        if is_in_training and job.draft.interface.anchors:
            notes.append(_LEVELS_NOTE)
        if (self._options.classes or self._options.add_classes) and one_class.needs_training_copy(self._network):
            optimizer_state = self._training.state if self._training else None
            notes.append(one_class.keep_live_model_trainable(self._weights, optimizer_state))
        return notes


def _judge(job: Job, recovery: RecoveryStage) -> Conversion:
    job = preflight.check_conversion(job, has_repo=False)  # only a model from `load` can be in doubt
    parts = judge_rewrites(job, job.draft.weights)
    if not parts.failed:
        parts.recovery = recovery.judge(job, job.draft.weights)
    report = build_report(job, parts, source=None)
    if not report.passed:
        raise ParityError(f"{report.failure} The model is unchanged.", report)
    return report
