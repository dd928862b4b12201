"""The module that is traced into a graph: a model between the beginning and the ending that were asked for."""

from functools import partial
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.own_maps import own_maps
from yolosurgery.deploy.paired_stem import pair_columns
from yolosurgery.deploy.postprocessing import ending
from yolosurgery.deploy.preprocessing import beginning
from yolosurgery.model.copies import clone, for_inference
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.nn.block import Block, pair, tensors_in


def _along_one_side(pool: Block, x: Tensor) -> Tensor:
    side = 2 + pair(pool.output_size).index(1)
    return x.mean(side, keepdim=True) if isinstance(pool, nn.AdaptiveAvgPool2d) else x.max(side, keepdim=True).values


def _without_fast_path(attention: Any, *arguments: Any, **options: Any) -> Any:
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        return type(attention).forward(attention, *arguments, **options)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _make_traceable(part: Block) -> None:
    """Each computes the same as before, in a form that the exporter takes."""
    if isinstance(part, nn.Upsample) and all(f and f == int(f) for f in pair(part.scale_factor)):
        part.recompute_scale_factor = None  # it is traced as arithmetic on shapes
    elif isinstance(part, nn.AdaptiveAvgPool2d | nn.AdaptiveMaxPool2d) and set(pair(part.output_size)) == {None, 1}:
        vars(part)["forward"] = partial(_along_one_side, part)
    elif isinstance(part, nn.MultiheadAttention | nn.TransformerEncoderLayer):
        vars(part)["forward"] = partial(_without_fast_path, part)
    elif isinstance(part, nn.RReLU):
        vars(part)["forward"] = partial(functional.leaky_relu, negative_slope=(part.lower + part.upper) / 2)
    elif isinstance(part, nn.Threshold):
        vars(part)["forward"] = lambda x: torch.where(x > part.threshold, x, torch.full_like(x, part.value))


class _TracePatches(TorchFunctionMode):
    """Forks use `x.data`, which the exporter takes for a constant, and assign to lists of columns, which it cannot."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if getattr(function, "__self__", None) is Tensor.data and function.__name__ == "__get__":
            return arguments[0]
        match arguments:
            case (Tensor() as target, (EllipsisType(), list() as columns), Tensor() as values) if (
                function is Tensor.__setitem__
            ):
                for place, column in enumerate(columns):
                    target[..., column : column + 1 or None] = values.expand_as(target[..., columns])[
                        ..., place : place + 1
                    ]
                return None
        return function(*arguments, **(options or {}))


class TracedModel(nn.Module):
    """A fork's blocks run their own code. So does the decoding, if the head or the root is the fork's own."""

    def __init__(self, network: Network, form: ExportConfig) -> None:
        super().__init__()
        self.head, self.form, self.network = network.head, form, for_inference(network.root)
        copy, groups = (
            Network(self.network),
            [kind.parts for kind in form.maps(self.head)] if self.head.is_detector else [],
        )
        self.prepare = beginning(network, copy, form.pixels)
        if form.paired_stem:
            pair_columns(copy)
        for part in self.network.modules():
            _make_traceable(part)
        copy.head.stop_exporting()
        self.has_our_ending = bool(groups) and (form.raw or (network.has_stock_root and not self.head.own))
        self.is_classifier = self.head.task == "classify" and network.has_stock_root
        # A fork's root may go on to use what its head returns, so there a second head gives the maps.
        self.second_head = None if network.has_stock_root else clone(copy.head.module)
        raw = copy.head if self.second_head is None else Head(self.second_head)
        if self.second_head is not None:
            vars(copy.head.module).pop("forward", None)
        if self.has_our_ending and self.head.own:
            vars(raw.module)["forward"] = partial(own_maps, raw, groups)
        elif self.has_our_ending:
            raw.end_in_parts(self.head, groups)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features: list[Tensor] = []
        with (
            Network(self.network).head.module.register_forward_pre_hook(lambda _, x: features.extend(tensors_in(x))),
            _TracePatches(),
        ):
            outputs = list(tensors_in(self.network(self.prepare(images))))
        if self.has_our_ending:
            maps = outputs if self.second_head is None else self.second_head(features)
            return tuple(ending(maps, self.head, self.form))
        if self.is_classifier:
            return tuple(outputs[:1])
        return tuple(output for output in outputs if output.ndim != 5 or not self.head.is_detector)
