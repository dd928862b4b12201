"""Rewriting a model in memory, inside the user's own training code."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from yolosurgery.checkpoint.releases import likely_release
from yolosurgery.errors import ParityError, RequestError
from yolosurgery.graph.lint import lint
from yolosurgery.graph.optimizer import TrainingState
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.network import holders, network_of, refresh_wrappers, unwrap
from yolosurgery.operation import Operation, candidate_dialects
from yolosurgery.options import Request
from yolosurgery.results import Conversion

_DISTRIBUTED = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def _check_rewritable(model: nn.Module) -> None:
    for part in model.modules():
        if isinstance(part, _DISTRIBUTED) or type(part).__name__ == "FullyShardedDataParallel":
            raise RequestError(
                f"The model is already wrapped in {type(part).__name__}, which has recorded its parameters. "
                "Rewrite it first, then wrap it."
            )
        if "_orig_mod" in part._modules:
            raise RequestError("The model is already compiled. Rewrite it first, then call torch.compile.")


@contextmanager
def _undone_on_failure(modules: Iterable[nn.Module], optimizer: torch.optim.Optimizer | None) -> Iterator[None]:
    """Rewrites replace objects and never alter a tensor, so restoring these containers restores everything."""
    containers: list[Any] = []
    for module in modules:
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
        raise


def _forget_stale_state(wrapper: Block) -> None:
    """ultralytics' YOLO caches a predictor, and trains from its yaml file unless it has a checkpoint."""
    if {"predictor", "ckpt"} <= vars(wrapper).keys():
        wrapper.predictor = None
        wrapper.ckpt = {**(wrapper.ckpt or {}), "epoch": -1, "ema": None, "optimizer": None}


def rewrite(
    model: Any, *, ema: Any = None, optimizer: torch.optim.Optimizer | None = None, **options: Any
) -> Conversion:
    """Rewrite a live model in place, with its EMA and optimizer. The options are the command line's.

    If anything fails, including the parity check, all three are left as they were.
    """
    request = Request.parse(options)
    if request.target or request.strip:
        raise RequestError("`target` and `strip` apply to files. Save the model, then use yolosurgery.convert.")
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
            operation = Operation(networks, request, parsers, training, exact_dtype=None)
            operation.run()
            operation.check_focus_order(in_own_code=False)  # only a model from `load` can be in doubt
            result = operation.report(networks, None)
        if result.parity and not result.passed:
            raise ParityError(f"{result.parity.failure} The model is unchanged.", result)
        for module in models.values():
            refresh_wrappers(module)
            if result.changes:
                _forget_stale_state(holders(module)[0])
    return result
