"""Rewriting a model in memory, inside the user's own training code."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from yolosurgery.backends.image_size import checked_size
from yolosurgery.errors import RequestError, RunError
from yolosurgery.graph import freezing, live
from yolosurgery.graph.engine import Draft
from yolosurgery.graph.lint import lint
from yolosurgery.graph.maker import Derived
from yolosurgery.graph.optimizer import TrainingState, roles
from yolosurgery.model import one_class, prune_masks
from yolosurgery.model.copies import clone
from yolosurgery.model.network import Network
from yolosurgery.model.probing import probe_classes
from yolosurgery.model.weights import Weights
from yolosurgery.model.wrappers import holders, refresh_wrappers, unwrap
from yolosurgery.nn import class_probes
from yolosurgery.nn.block import Block
from yolosurgery.options import Options, RewriteOptions, StageProgress, showing
from yolosurgery.pipeline.judging import judged_live
from yolosurgery.pipeline.stages import rewritten
from yolosurgery.recovery.onlooker import Onlooker
from yolosurgery.results import Conversion
from yolosurgery.safety.memory import plain_out_of_memory
from yolosurgery.targets.releases import candidate_dialects, likely_release

_NOT_GIVEN: Any = object()
_CLASSES_NOTE = (
    "The classes have changed. Before training goes on, rebuild all that knows the old ones: the labels and their "
    "data loaders, the loss (ComputeLoss keeps the class count), the class weights and the validation's names."
)
_LEVELS_NOTE = "The head has other levels or anchors. Build the loss anew: ComputeLoss keeps the old ones."


def _fold_masks(weights: Weights, training: TrainingState | None) -> list[str]:
    former = roles(weights.trained.root)
    folded, *of_ema = (prune_masks.fold_masks(network.root) for network in weights)
    if training and folded:
        lineage = {new: Derived((old,), mask.to(old).mul) for new, (old, mask) in folded.items()}
        training.follow(former, weights.trained.root, lineage, {})
    return [prune_masks.NOTE] if folded or any(of_ema) else []


@showing(Options)
def rewrite(
    model: object,
    *,
    ema: object = _NOT_GIVEN,
    optimizer: torch.optim.Optimizer | None = _NOT_GIVEN,
    progress: StageProgress | None = None,
    **options: Unpack[Options],
) -> Conversion:
    """Rewrite a live model in place, with its EMA and optimizer. The options are the command line's.

    A model in training needs `optimizer`, and one that has a ModelEMA needs `ema`, if only as None.
    If anything fails, including the parity check, all three are left as they were.
    """
    request = RewriteOptions.parse(options)
    if request.target or request.strip:
        raise RequestError("`target` and `strip` apply to files. Save the model, then use yolosurgery.convert.")
    modules = [unwrap(model), *([] if ema is None or ema is _NOT_GIVEN else [unwrap(ema)])]
    for module in modules:
        live.check_rewritable(module)
    weights = Weights(*map(Network.of, modules))
    if weights.ema == weights.model:
        raise RequestError("rewrite takes a model and, as `ema`, a separate copy of it or None.")
    for network in weights:
        lint(network)
    network, stepper = weights.trained, None if optimizer is _NOT_GIVEN else optimizer
    training = TrainingState(stepper.param_groups, stepper.state) if stepper else None
    if training and {p for group in training.groups for p in group["params"]}.isdisjoint(network.root.parameters()):
        raise RequestError("The optimizer holds none of this model's parameters. Pass the one that trains it.")

    def check_none_is_left_behind(original: Block, parameters: Iterable[Tensor]) -> None:
        if live.is_ultralytics_wrapper(modules[0]):  # which builds both anew for each run
            return
        if optimizer is _NOT_GIVEN:
            live.check_no_optimizer_is_left_behind(original, parameters)
        if ema is _NOT_GIVEN:
            live.check_no_ema_is_left_behind(original, network.root)

    if request.recover:  # it replaces every parameter, so this need not wait for the training
        check_none_is_left_behind(network.root, ())
    parsers = candidate_dialects(likely_release(network)[1], trains_where_it_is=True)
    parts = [part for module in modules for part in module.modules()]
    with (
        Onlooker(progress) as onlooker,
        plain_out_of_memory(),
        live.undone_on_failure(parts, stepper),
        class_probes.probe_scope(),
    ):
        with torch.inference_mode(False), torch.device("cpu"):
            as_given = clone(network.root)
            unmasked = _fold_masks(weights, training)
            if not network.is_from_file:
                with suppress(RunError):  # the parity check then says that it was not run
                    probe_classes(network, checked_size(request.imgsz))
            restored = freezing.restore(network)
            job = rewritten(replace(Draft.of(weights), training=training, exact_dtype=None), request, parsers, onlooker)
            original = job.original.trained
            if job.changes or unmasked:
                check_none_is_left_behind(as_given, network.root.parameters())
            frozen = restored or freezing.record(weights, original, job.draft.places)
            report = judged_live(job.noting(*unmasked, *frozen))
        notes = [_CLASSES_NOTE] if job.draft.interface.classes and (training or network.root.training) else []
        if job.draft.interface.anchors and (training or network.root.training):
            notes.append(_LEVELS_NOTE)
        if (request.classes or request.add_classes) and one_class.needs_training_copy(network):
            notes.append(one_class.keep_live_model_trainable(weights, training.state if training else None))
        for module in modules:
            refresh_wrappers(module)
            if report.changes:
                live.forget_stale_state(holders(module)[0])
    return replace(report, notes=report.notes + notes)
