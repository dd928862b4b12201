"""Rewriting a model inside the user's process: the checks before and after, and the rollback on failure."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from yolosurgery.errors import RequestError
from yolosurgery.nn.block import Block

_PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def check_rewritable(model: Block) -> None:
    """Raise RequestError if any part of a model is wrapped for several devices, compiled, or has a patched forward."""
    for module in model.modules():
        if isinstance(module, _PARALLEL_WRAPPERS) or type(module).__name__ == "FullyShardedDataParallel":
            raise RequestError(
                f"The model is already wrapped in {type(module).__name__}, which has recorded its parameters. "
                "Rewrite it first, then wrap it."
            )
        if "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None:
            raise RequestError("The model is already compiled. Rewrite it first, then compile it.")
        if "forward" in vars(module) and getattr(module.forward, "__self__", None) is not module:
            raise RequestError(
                f"The forward of a {type(module).__name__} is replaced, as by torch.compile, so a copy of it would run "
                "the original, and the check could not fail. Rewrite the model first."
            )


def is_ultralytics_wrapper(model: Block) -> bool:
    """Return whether this is an `ultralytics.YOLO`, which holds the model itself."""
    return {"predictor", "ckpt"} <= vars(model).keys()


def _find_live_objects(is_wanted: Callable[[type], bool]) -> list[Any]:
    """Return the reachable objects of some classes. A model holds no reference to its optimizer or its EMA."""
    if not any(is_wanted(type(candidate)) for candidate in gc.get_objects()):
        return []
    gc.collect()  # those found may be garbage
    return [candidate for candidate in gc.get_objects() if is_wanted(type(candidate))]


def _is_held_by_an_optimizer(parameters: set[nn.Parameter]) -> bool:
    optimizers = _find_live_objects(lambda cls: issubclass(cls, torch.optim.Optimizer))
    groups = [group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ())]
    return any(parameter in parameters for group in groups for parameter in group["params"])


def check_no_optimizer_is_left_behind(original: Block, new_parameters: Iterable[Tensor]) -> None:
    """Raise RequestError if an optimizer that we were not given may hold parameters that the rewrite replaces.

    `new_parameters` are those that the model has once rewritten.
    """
    trainable = {parameter for parameter in original.parameters() if parameter.requires_grad}
    if not trainable or set(original.parameters()) == set(new_parameters):
        return
    if original.training or _is_held_by_an_optimizer(trainable):
        raise RequestError(
            "The model is in training, and an optimizer built before the rewrite would never train its new "
            "parameters. Pass it as optimizer=, or pass optimizer=None if you build it afterwards."
        )


def _parameter_shapes(module: Block) -> list[tuple[str, torch.Size]]:
    return [(name, parameter.shape) for name, parameter in module.named_parameters()]


def check_no_ema_is_left_behind(original: Block, rewritten: Block) -> None:
    """Raise RequestError if a ModelEMA that we were not given has the `original` model's architecture."""
    if not any(parameter.requires_grad for parameter in original.parameters()):
        return
    for holder in _find_live_objects(lambda cls: cls.__name__ == "ModelEMA"):
        ema = vars(holder).get("ema")
        is_another_model = isinstance(ema, nn.Module) and ema is not rewritten
        if is_another_model and _parameter_shapes(holder.ema) == _parameter_shapes(original):
            raise RequestError(
                "There is a ModelEMA of this model, which is what gets validated and saved, and it would keep the old "
                "layers. Pass it as ema=, or pass ema=None if it is not to follow."
            )


@contextmanager
def roll_back_on_failure(modules: Iterable[nn.Module], optimizer: torch.optim.Optimizer | None) -> Iterator[None]:
    """Roll the modules and the optimizer back if the block raises.

    Rewrites replace objects and never alter a tensor, so it is enough to restore the dicts and lists that hold them,
    and each parameter's `requires_grad`.
    """
    containers: list[Any] = []
    was_trainable = {}
    for module in modules:
        containers += [vars(module), module._modules, module._parameters, module._buffers]
        for parameter in module.parameters(recurse=False):
            was_trainable[parameter] = parameter.requires_grad
    if optimizer:
        containers += [optimizer.state, *optimizer.param_groups]
        containers += [group["params"] for group in optimizer.param_groups]
    snapshots = [container.copy() for container in containers]
    try:
        yield
    except BaseException:
        for container, snapshot in zip(containers, snapshots, strict=True):
            container.clear()
            if isinstance(container, list):
                container.extend(snapshot)
            else:
                container.update(snapshot)
        for parameter, requires_grad in was_trainable.items():
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)
        raise


def forget_stale_state(wrapper: Block) -> None:
    """Make an `ultralytics.YOLO` use its rewritten model.

    It caches a predictor, and trains from its yaml file unless it has a checkpoint.
    """
    if is_ultralytics_wrapper(wrapper):
        wrapper.predictor = None
        wrapper.ckpt = {**(wrapper.ckpt or {}), "epoch": -1, "ema": None, "optimizer": None}
