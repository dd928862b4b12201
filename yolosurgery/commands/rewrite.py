"""Rewriting a model in memory, inside the user's own training code."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from yolosurgery.errors import ParityError, RequestError
from yolosurgery.graph import freezing
from yolosurgery.graph.lint import lint
from yolosurgery.graph.optimizer import TrainingState
from yolosurgery.nn import one_class
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.network import holders, network_of, refresh_wrappers, unwrap
from yolosurgery.options import Request
from yolosurgery.pipeline import Operation, candidate_dialects
from yolosurgery.report.wording import ranges
from yolosurgery.results import Conversion
from yolosurgery.targets.releases import is_loaded_with_ema, likely_release

_DISTRIBUTED = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_NOT_GIVEN: Any = object()
_CLASSES_NOTE = (
    "The classes are renumbered. Before training goes on, rebuild all that knows the old ones: the labels and their "
    "data loaders, the loss (ComputeLoss keeps the class count), the class weights and the validation's names."
)


def _check_rewritable(model: nn.Module) -> None:
    for part in model.modules():
        if isinstance(part, _DISTRIBUTED) or type(part).__name__ == "FullyShardedDataParallel":
            raise RequestError(
                f"The model is already wrapped in {type(part).__name__}, which has recorded its parameters. "
                "Rewrite it first, then wrap it."
            )
        if "_orig_mod" in part._modules or vars(part).get("_compiled_call_impl") is not None:
            raise RequestError("The model is already compiled. Rewrite it first, then compile it.")
        if "forward" in vars(part) and getattr(part.forward, "__self__", None) is not part:
            raise RequestError(
                f"The forward of a {type(part).__name__} is replaced, as by torch.compile, so a copy of it would run "
                "the original, and the check could not fail. Rewrite the model first."
            )


def _is_ultralytics_wrapper(model: Block) -> bool:
    return {"predictor", "ckpt"} <= vars(model).keys()


def _alive(is_wanted: Callable[[type], bool]) -> list[Any]:
    """Objects of the user's that we were not given. A model holds no reference to its optimizer or its EMA."""
    if any(is_wanted(type(thing)) for thing in gc.get_objects()):
        gc.collect()
        return [thing for thing in gc.get_objects() if is_wanted(type(thing))]
    return []


def _check_no_optimizer_is_left_behind(original: Block, network: Block) -> None:
    trained = {parameter for parameter in original.parameters() if parameter.requires_grad}
    if not trained or set(original.parameters()) == set(network.parameters()):
        return
    optimizers = () if original.training else _alive(lambda cls: issubclass(cls, torch.optim.Optimizer))
    groups = [group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ())]
    if original.training or any(parameter in trained for group in groups for parameter in group["params"]):
        raise RequestError(
            "The model is in training, and an optimizer built before the rewrite would never train its new "
            "parameters. Pass it as optimizer=, or pass optimizer=None if you build it afterwards."
        )


def _check_no_ema_is_left_behind(original: Block, network: Block) -> None:
    def outline(module: nn.Module) -> list[Any]:
        return [(name, parameter.shape) for name, parameter in module.named_parameters()]

    if not any(parameter.requires_grad for parameter in original.parameters()):
        return
    averages = [vars(ema).get("ema") for ema in _alive(lambda cls: cls.__name__ == "ModelEMA")]
    if any(isinstance(ema, nn.Module) and ema is not network and outline(ema) == outline(original) for ema in averages):
        raise RequestError(
            "There is a ModelEMA of this model, which is what gets validated and saved, and it would keep the old "
            "layers. Pass it as ema=, or pass ema=None if it is not to follow."
        )


@contextmanager
def _undone_on_failure(modules: Iterable[nn.Module], optimizer: torch.optim.Optimizer | None) -> Iterator[None]:
    """Rewrites replace objects and never alter a tensor, so restoring these containers restores everything."""
    containers: list[Any] = []
    trainable = {}
    for module in modules:
        trainable.update({parameter: parameter.requires_grad for parameter in module.parameters(recurse=False)})
        containers += [vars(module), module._modules, module._parameters, module._buffers]
    if optimizer:
        containers += [optimizer.state, *optimizer.param_groups, *(group["params"] for group in optimizer.param_groups)]
    saved = [(container, container.copy()) for container in containers]
    try:
        yield
    except BaseException:
        for container, content in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for parameter, flag in trainable.items():
            if parameter.requires_grad != flag:
                parameter.requires_grad_(flag)
        raise


def _forget_stale_state(wrapper: Block) -> None:
    """ultralytics' YOLO caches a predictor, and trains from its yaml file unless it has a checkpoint."""
    if _is_ultralytics_wrapper(wrapper):
        wrapper.predictor = None
        wrapper.ckpt = {**(wrapper.ckpt or {}), "epoch": -1, "ema": None, "optimizer": None}


def _freezing_notes(operation: Operation, restored: set[int] | None) -> list[str]:
    if restored:
        return [f"The run's --freeze has the old numbers of layers {ranges(sorted(restored))}, which are now frozen."]
    if means := freezing.record(operation.engine.networks, operation.originals["model"], operation.engine.places):
        return [
            f"The frozen layers are now {ranges(means)}, and the run's --freeze has their old numbers. "
            "Keep this call in place for --resume, and it will freeze the same layers again."
        ]
    return []


def _keep_trainable(networks: dict[str, Block], training: TrainingState | None) -> str:
    """For a model cut to one class. As in a file, the EMA predicts and the model trains."""
    model = networks["model"]
    if training and "EMA" in networks:
        one_class.hold_score_at_one(model, training.state)
        networks["EMA"].__dict__.pop(one_class.MARK, None)  # it will follow the model
        return (
            f"{one_class.WHY} After the check, that was done to the model, whose scores are now its objectness "
            "alone. The EMA predicts exactly."
        )
    further = "" if is_loaded_with_ema(model, set()) else ", convert that with --target v5.0 or later"
    return (
        f"{one_class.WHY} This model predicts exactly, but do not train it as it is. Either write it with "
        f"yolosurgery.save{further} and train from the file, or give rewrite both `ema` and `optimizer`."
    )


def rewrite(
    model: Any, *, ema: Any = _NOT_GIVEN, optimizer: torch.optim.Optimizer | None = _NOT_GIVEN, **options: Any
) -> Conversion:
    """Rewrite a live model in place, with its EMA and optimizer. The options are the command line's.

    A model in training needs `optimizer`, and one that has a ModelEMA needs `ema`, if only as None.
    If anything fails, including the parity check, all three are left as they were.
    """
    request = Request.parse(options)
    if request.target or request.strip:
        raise RequestError("`target` and `strip` apply to files. Save the model, then use yolosurgery.convert.")
    omits_ema, omits_optimizer = ema is _NOT_GIVEN, optimizer is _NOT_GIVEN
    ema, optimizer = None if omits_ema else ema, None if omits_optimizer else optimizer
    models = {label: unwrap(given) for label, given in (("model", model), ("EMA", ema)) if given is not None}
    for module in models.values():
        _check_rewritable(module)
    networks = {label: network_of(module) for label, module in models.items()}
    if "model" not in networks or networks.get("EMA") is networks["model"]:
        raise RequestError("rewrite takes a model and, as `ema`, a separate copy of it or None.")
    for network in networks.values():
        lint(network)
    training = None
    if optimizer is not None:
        training = TrainingState(optimizer.param_groups, optimizer.state)
        if {p for group in training.groups for p in group["params"]}.isdisjoint(networks["model"].parameters()):
            raise RequestError("The optimizer holds none of this model's parameters. Pass the one that trains it.")

    parsers = candidate_dialects(likely_release(networks["model"], set())[1], trains_where_it_is=True)
    with _undone_on_failure((part for module in models.values() for part in module.modules()), optimizer):
        with torch.inference_mode(False), torch.device("cpu"):
            restored = freezing.restore(networks["model"])
            operation = Operation(networks, request, parsers, training, exact_dtype=None)
            operation.run()
            operation.check_focus_order(in_own_code=False)  # only a model from `load` can be in doubt
            # ultralytics' wrapper builds both anew for each run.
            if operation.changes and not _is_ultralytics_wrapper(models["model"]):
                if omits_optimizer:
                    _check_no_optimizer_is_left_behind(operation.originals["model"], networks["model"])
                if omits_ema:
                    _check_no_ema_is_left_behind(operation.originals["model"], networks["model"])
            operation.notes += _freezing_notes(operation, restored)
            result = operation.report(networks, None)
        if result.parity and not result.passed:
            raise ParityError(f"{result.parity.failure} The model is unchanged.", result)
        if operation.engine.kept_classes and (training or networks["model"].training):
            result.notes.append(_CLASSES_NOTE)
        if request.classes and one_class.has_scoring_row(networks["model"]):
            result.notes.append(_keep_trainable(networks, training))
        for module in models.values():
            refresh_wrappers(module)
            if result.changes:
                _forget_stale_state(holders(module)[0])
    return result
