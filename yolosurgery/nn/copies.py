"""Cheap copies of a module tree: new modules around the same tensors, or around converted ones."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from yolosurgery.nn.blocks import Block, norm_of
from yolosurgery.nn.standin import Attribute, StandIn
from yolosurgery.nn.stock import SPECS, kind_of

_IMMUTABLE = frozenset((bool, int, float, str, tuple, type(None)))
_CONTAINERS = (dict, set)
_MEMBERS = ("_modules", "_parameters", "_buffers")


def clone(module: Block, convert: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Block:
    """Copy every module and its containers. Modules that were shared stay shared."""
    copies: dict[int, Block] = {}

    def copy_value(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return copy_module(value)
        return convert(value) if isinstance(value, Tensor) else value

    def copy_module(original: Block) -> Block:
        if id(original) in copies:
            return copies[id(original)]
        copy = copies[id(original)] = object.__new__(type(original))
        state = copy.__dict__
        state.update(vars(original))
        for name, value in vars(original).items():
            if type(value) in _IMMUTABLE:
                continue
            if name == "_compiled_call_impl" and not isinstance(value, Attribute):
                del state[name]  # what `.compile()` left would run the original, not the copy
                continue
            if isinstance(value, _CONTAINERS):
                value = value.copy()
                if name in _MEMBERS:
                    value.update((key, copy_value(item)) for key, item in vars(original)[name].items())
            elif type(value) is list:
                value = [copy_value(item) for item in value]
            elif isinstance(value, Attribute) and value.__self__ is original:
                value = Attribute(copy, value.__name__)
            elif isinstance(value, MethodType) and value.__self__ is original:
                value = MethodType(value.__func__, copy)
            else:
                value = copy_value(value)
            state[name] = value
        return copy

    root = copy_module(module)
    copies.clear()  # the two functions above form a cycle, which would hold every copied tensor until it is collected
    return root


def runnable(module: Block, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Block:
    """An fp32 copy in eval mode. Running it leaves the original's statistics and caches alone."""

    def convert(tensor: Tensor) -> Tensor:
        plain = tensor.detach().to(device, dtype if tensor.is_floating_point() else None)
        return nn.Parameter(plain, requires_grad=False) if isinstance(tensor, nn.Parameter) else plain

    copy = clone(module, convert)
    for part in copy.modules():
        part.training = False
        state = vars(part)
        # A live head's cached grid may have been computed in fp16.
        if "anchors" in part._buffers and isinstance(state.get("grid"), list):
            state["grid"] = [torch.zeros(1, device=device) for _ in state["grid"]]
        if "dfl" in part._modules:
            state["shape"] = None
    return copy


def folded(conv: Block, norm: Block) -> tuple[Tensor, Tensor]:
    """The weight and bias, in fp64, of one convolution that does the work of `conv` and then `norm`."""
    weight = conv.weight.detach().double()
    bias = weight.new_zeros(len(weight)) if conv.bias is None else conv.bias.detach().double()
    if norm is None:
        return weight, bias
    scale = norm.weight.detach().double() / (norm.running_var.double() + norm.eps).sqrt()
    return weight * scale.view(-1, 1, 1, 1), (bias - norm.running_mean.double()) * scale + norm.bias.detach().double()


def for_inference(network: Block, device: str = "cpu") -> Block:
    """A runnable copy of a stock model from a file, as YOLOv5 deploys it: BatchNorm folded into the convolutions."""
    copy = runnable(network, device)
    for part, kind in [(part, kind_of(part)) for part in copy.modules()]:
        if kind in ("Conv", "DWConv") and norm_of(part) is not None:
            weight, bias = (nn.Parameter(t.float(), requires_grad=False) for t in folded(part.conv, part.bn))
            part.conv = clone(part.conv)
            part.conv.weight, part.conv.bias = weight, bias
            part.bn = None
        if isinstance(part, StandIn) and kind:
            part.__dict__["forward"] = partial(SPECS[kind].compute, part)  # recognised once, not on every call
    return copy
