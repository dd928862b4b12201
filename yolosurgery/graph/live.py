"""What a model inside the user's own process needs round a rewrite: guards before it, and a way back."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from yolosurgery.errors import RequestError
from yolosurgery.nn.block import Block

_DISTRIBUTED = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def check_rewritable(model: Block) -> None:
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


def is_ultralytics_wrapper(model: Block) -> bool:
    return {"predictor", "ckpt"} <= vars(model).keys()


def _alive(is_wanted: Callable[[type], bool]) -> list[Any]:
    """Objects of the user's that we were not given. A model holds no reference to its optimizer or its EMA."""
    if any(is_wanted(type(thing)) for thing in gc.get_objects()):
        gc.collect()
        return [thing for thing in gc.get_objects() if is_wanted(type(thing))]
    return []


def check_no_optimizer_is_left_behind(original: Block, parameters: Iterable[Tensor]) -> None:
    """`parameters` are those that the model has once rewritten."""
    trained = {parameter for parameter in original.parameters() if parameter.requires_grad}
    if not trained or set(original.parameters()) == set(parameters):
        return
    optimizers = () if original.training else _alive(lambda cls: issubclass(cls, torch.optim.Optimizer))
    groups = [group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ())]
    if original.training or any(parameter in trained for group in groups for parameter in group["params"]):
        raise RequestError(
            "The model is in training, and an optimizer built before the rewrite would never train its new "
            "parameters. Pass it as optimizer=, or pass optimizer=None if you build it afterwards."
        )


def check_no_ema_is_left_behind(original: Block, network: Block) -> None:
    def outline(module: Block) -> list[Any]:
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
def undone_on_failure(modules: Iterable[nn.Module], optimizer: torch.optim.Optimizer | None) -> Iterator[None]:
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


def forget_stale_state(wrapper: Block) -> None:
    """ultralytics' YOLO caches a predictor, and trains from its yaml file unless it has a checkpoint."""
    if is_ultralytics_wrapper(wrapper):
        wrapper.predictor = None
        wrapper.ckpt = {**(wrapper.ckpt or {}), "epoch": -1, "ema": None, "optimizer": None}
