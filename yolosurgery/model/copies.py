"""Cheap copies of a module tree: new modules around the same tensors, or around converted ones."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from yolosurgery.model.head import Head
from yolosurgery.nn.block import Block, norm_of
from yolosurgery.nn.convs import Conv, folded
from yolosurgery.nn.standin import Attribute
from yolosurgery.nn.stock import Stock, as_stock, kind_of
from yolosurgery.nn.torch_layers import TorchLayer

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


def like(tensor: Tensor, values: Tensor, requires_grad: bool = False) -> Tensor:
    """`values`, as a parameter if `tensor` is one."""
    return nn.Parameter(values, requires_grad) if isinstance(tensor, nn.Parameter) else values


def _converted(tensor: Tensor, device: str, dtype: torch.dtype) -> Tensor:
    """MPS has no float64, which old checkpoints keep their class weights in. So that is never on the device."""
    if not tensor.is_floating_point():
        return tensor.to(device)
    return tensor.to(device).to(dtype) if dtype == torch.float64 else tensor.to(dtype).to(device)


def eval_copy(module: Block, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Block:
    """An fp32 copy in eval mode. Running it leaves the original's statistics and caches alone."""
    copy = clone(module, lambda tensor: like(tensor, _converted(tensor.detach(), device, dtype)))
    for part in copy.modules():
        part.training = False
        Head(part).forget_caches(device)
    return copy


def stock_blocks(module: Block) -> list[Stock]:
    """Not those inside a fork's own block, whose code may use their parts in any way. A root only calls layers."""
    block = as_stock(module)
    is_root = type(module._modules.get("model")) is nn.Sequential
    inside = [found for child in module.children() for found in stock_blocks(child)] if block or is_root else []
    return [block, *inside] if block else inside


def with_our_forward(copy: Block) -> Block:
    """For each stock block. A stand-in otherwise checks its state on every call."""
    for block in stock_blocks(copy):
        if not isinstance(block, TorchLayer):
            vars(block.module)["forward"] = block.forward
    return copy


def for_inference(module: Block, device: str = "cpu") -> Block:
    """A runnable copy as YOLOv5 deploys it: each stock Conv has its BatchNorm folded in."""
    copy = eval_copy(module, device)
    convs = {block.module: None for block in stock_blocks(copy) if isinstance(block, Conv)}
    with_our_forward(copy)
    for part in convs:
        if norm_of(part) is not None and kind_of(part.conv) and kind_of(part.bn):
            weight, bias = (nn.Parameter(t.float().to(device), requires_grad=False) for t in folded(part.conv, part.bn))
            part.conv, part.bn = clone(part.conv), None
            part.conv.weight, part.conv.bias = weight, bias
    return copy


def trainable_copy(module: Block, device: str = "cpu") -> Block:
    """An fp32 copy with tensors of its own, in train mode. A stand-in head still decodes; raw maps come last."""

    def own(tensor: Tensor) -> Tensor:
        values = _converted(tensor.detach(), device, torch.float32).clone()
        return like(tensor, values, requires_grad=tensor.is_floating_point())

    copy = clone(module, own)
    for part in copy.modules():
        Head(part).freeze_constants()
        Head(part).forget_caches(device)
    return copy.train()


class ShapesOnly(TorchFunctionMode):
    """On an empty batch, torch would still copy each kernel. One of its filters is enough to find the size."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function in (torch.conv2d, torch.conv_transpose2d) and len(arguments) >= 7 and not len(arguments[0]):
            x, weight, _, *geometry, groups = arguments[:7]
            is_plain = function is torch.conv2d
            if x.shape[1] == (weight.shape[1] * groups if is_plain else len(weight)):
                one = function(x[:, :1], weight[:1, :1], None, *geometry, 1, *arguments[7:])
                return x.new_empty(0, len(weight) if is_plain else weight.shape[1] * groups, *one.shape[2:])
        return function(*arguments, **(options or {}))


def shape_only_copy(layer: Block) -> Block:
    """A copy for shapes only: one element stands for each tensor, and our forward for a live block's own."""
    one = torch.ones(1, dtype=torch.float32, device="cpu")
    copy = clone(layer, lambda t: one.expand(t.shape) if t.is_floating_point() and t.ndim else t)
    for part in copy.modules():
        part.training = False
    return with_our_forward(copy)
