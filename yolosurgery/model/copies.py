"""Cheap copies of a module tree: new modules around the same tensors, or around converted ones."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from yolosurgery.model.head import Head
from yolosurgery.nn.block import Block, ConvBlock, batch_norm_of
from yolosurgery.nn.convs import Conv, fuse_conv_bn
from yolosurgery.nn.standin import MethodReference
from yolosurgery.nn.stock import Stock, as_stock, kind_of
from yolosurgery.nn.torch_layers import TorchLayer

_IMMUTABLE_TYPES = frozenset((bool, int, float, str, tuple, type(None)))
_SHALLOW_COPIED_TYPES = (dict, set)
_MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")
_CONV_ARGUMENT_COUNT = 7  # input, weight, bias, three geometry settings, and groups


class _Cloner:
    """Copies a module tree, and remembers each copy so that shared modules stay shared."""

    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._convert = convert
        self._copies: dict[int, Block] = {}

    def copy_module(self, original: Block) -> Block:
        """Return the copy of a module, making it on first sight."""
        if id(original) in self._copies:
            return self._copies[id(original)]
        copy = object.__new__(type(original))
        self._copies[id(original)] = copy
        state = copy.__dict__
        state.update(vars(original))
        for name, value in vars(original).items():
            if type(value) in _IMMUTABLE_TYPES:
                continue
            if name == "_compiled_call_impl" and not isinstance(value, MethodReference):
                del state[name]  # what `.compile()` left would run the original, not the copy
            elif isinstance(value, _SHALLOW_COPIED_TYPES):
                state[name] = value.copy()
                if value and name in _MODULE_REGISTRIES:
                    state[name].update((key, self._copy_value(item)) for key, item in vars(original)[name].items())
            elif type(value) is list:
                state[name] = [self._copy_value(item) for item in value]
            elif isinstance(value, MethodReference) and value.__self__ is original:
                state[name] = MethodReference(copy, value.__name__)
            elif isinstance(value, MethodType) and value.__self__ is original:
                state[name] = MethodType(value.__func__, copy)
            else:
                state[name] = self._copy_value(value)
        return copy

    def _copy_value(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return self.copy_module(value)
        return self._convert(value) if isinstance(value, Tensor) else value


def clone(module: Block, convert: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Block:
    """Copy every module and its containers, with each tensor passed through `convert`.

    By default the copy shares the original's tensors. Modules that were shared stay shared.
    """
    return _Cloner(convert).copy_module(module)


def wrap_like(tensor: Tensor, values: Tensor, requires_grad: bool = False) -> Tensor:
    """Return `values`, wrapped as a parameter if `tensor` is one."""
    return nn.Parameter(values, requires_grad) if isinstance(tensor, nn.Parameter) else values


def _move_and_cast(tensor: Tensor, device: str, dtype: torch.dtype) -> Tensor:
    """Move a tensor to the device, and cast it if it is floating-point."""
    if not tensor.is_floating_point():
        return tensor.to(device)
    # MPS has no float64, which old checkpoints keep their class weights in. So cast from it before a move, and to it
    # after one.
    if dtype == torch.float64:
        return tensor.to(device).to(dtype)
    return tensor.to(dtype).to(device)


def eval_copy(module: Block, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Block:
    """Return a copy in eval mode, without gradients. Running it leaves the original's statistics and caches alone."""
    copy = clone(module, lambda tensor: wrap_like(tensor, _move_and_cast(tensor.detach(), device, dtype)))
    for part in copy.modules():
        part.training = False
        Head(part).clear_caches(device)
    return copy


def stock_blocks(module: Block) -> list[Stock]:
    """Return the stock blocks in a module, parents first.

    Those inside a fork's block are left out, because its code may use their parts in any way. A fork's root is looked
    into, because a root only calls its layers.
    """
    block = as_stock(module)
    is_root = type(module._modules.get("model")) is nn.Sequential
    blocks = [block] if block else []
    if block or is_root:
        for child in module.children():
            blocks += stock_blocks(child)
    return blocks


def bind_stock_forwards(copy: Block) -> Block:
    """Bind each stock block of a copy to our `forward`, in place, and return the copy.

    A stand-in otherwise checks its state on every call.
    """
    for block in stock_blocks(copy):
        if not isinstance(block, TorchLayer):
            vars(block.module)["forward"] = block.forward
    return copy


def _fuse_in_place(conv: ConvBlock, device: str) -> None:
    weight, bias = fuse_conv_bn(conv.conv, conv.bn)
    conv.conv = clone(conv.conv)  # another Conv may share it
    conv.bn = None
    conv.conv.weight = nn.Parameter(weight.float().to(device), requires_grad=False)
    conv.conv.bias = nn.Parameter(bias.float().to(device), requires_grad=False)


def fused_eval_copy(module: Block, device: str = "cpu") -> Block:
    """Return an fp32 copy in eval mode as YOLOv5 deploys it, with each stock Conv's BatchNorm fused."""
    copy = eval_copy(module, device)
    # Listed first: once its `forward` is replaced, a Conv is no longer recognised.
    convs = dict.fromkeys(block.module for block in stock_blocks(copy) if isinstance(block, Conv))
    bind_stock_forwards(copy)
    for conv in convs:
        if batch_norm_of(conv) is not None and kind_of(conv.conv) and kind_of(conv.bn):
            _fuse_in_place(conv, device)
    return copy


def trainable_copy(module: Block, device: str = "cpu") -> Block:
    """Return an fp32 copy in train mode that shares no tensor with the original.

    A stand-in head decodes even in train mode; its raw maps are its last output.
    """

    def copy_tensor(tensor: Tensor) -> Tensor:
        values = _move_and_cast(tensor.detach(), device, torch.float32).clone()
        return wrap_like(tensor, values, requires_grad=tensor.is_floating_point())

    copy = clone(module, copy_tensor)
    for part in copy.modules():
        Head(part).freeze_constants()
        Head(part).clear_caches(device)
    return copy.train()


class ShapeOnlyMode(TorchFunctionMode):
    """A mode that makes convolutions on an empty batch cheap, for runs that only need shapes.

    torch would still copy each kernel. One channel of one filter is enough to find the output's size.
    """

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        is_convolution = function in (torch.conv2d, torch.conv_transpose2d) and len(arguments) >= _CONV_ARGUMENT_COUNT
        if is_convolution and len(arguments[0]) == 0:
            x, weight, _, *geometry, groups = arguments[:_CONV_ARGUMENT_COUNT]
            in_channels = weight.shape[1] * groups
            out_channels = len(weight)
            if function is torch.conv_transpose2d:
                in_channels, out_channels = out_channels, in_channels
            if x.shape[1] == in_channels:  # otherwise torch is left to raise its own error
                one_channel = function(x[:, :1], weight[:1, :1], None, *geometry, 1, *arguments[_CONV_ARGUMENT_COUNT:])
                return x.new_empty(0, out_channels, *one_channel.shape[2:])
        return function(*arguments, **(options or {}))


def shape_only_copy(layer: Block) -> Block:
    """Return a copy in eval mode that is good only for shapes. Its stock blocks run our `forward`.

    Each floating-point tensor is a view of one element, so the copy takes no memory for weights.
    """
    one = torch.ones(1, dtype=torch.float32, device="cpu")

    def expand_one(tensor: Tensor) -> Tensor:
        return one.expand(tensor.shape) if tensor.is_floating_point() and tensor.ndim else tensor

    copy = clone(layer, expand_one)
    for part in copy.modules():
        part.training = False
    return bind_stock_forwards(copy)
