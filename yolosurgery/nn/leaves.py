"""The torch modules that we run, and what makes the stored state of one sound."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from yolosurgery.nn import activations
from yolosurgery.nn.blocks import Block

MAX_EXTENT = 255  # of a kernel, stride, padding or scale factor


def is_count(value: Any, least: int = 1, most: int = 1 << 24) -> bool:
    return type(value) is int and least <= value <= most


def has_shape(value: Any, *shape: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and tuple(value.shape) == shape


def pair(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value, value)


def _extent(value: Any, least: int = 1) -> bool:
    return len(pair(value)) == 2 and all(is_count(side, least, MAX_EXTENT) for side in pair(value))


def sound_convolution(conv: Block) -> bool:
    if not (
        all(map(is_count, (conv.in_channels, conv.out_channels, conv.groups)))
        and all(map(_extent, (conv.kernel_size, conv.stride, conv.dilation)))
        and _extent(conv.padding, 0)
        and _extent(conv.output_padding, 0)
        and conv.padding_mode in ("zeros", "reflect", "replicate", "circular")
        and conv.transposed is not isinstance(conv, nn.Conv2d)
    ):
        return False
    first, second = (conv.in_channels, conv.out_channels) if conv.transposed else (conv.out_channels, conv.in_channels)
    return has_shape(conv.weight, first, second // conv.groups, *pair(conv.kernel_size)) and (
        conv.bias is None or has_shape(conv.bias, conv.out_channels)
    )


def _sound_norm(norm: Block) -> bool:
    tensors = (norm.weight, norm.bias, norm.running_mean, norm.running_var)
    return (
        is_count(norm.num_features)
        and all(has_shape(tensor, norm.num_features) for tensor in tensors)
        and isinstance(norm.eps, float)
        and 0 < norm.eps < 1
        and isinstance(norm.momentum, float | None)
    )


def _sound_linear(linear: Block) -> bool:
    return has_shape(linear.weight, linear.out_features, linear.in_features) and (
        linear.bias is None or has_shape(linear.bias, linear.out_features)
    )


def _sound_pool(pool: Block) -> bool:
    return all(map(_extent, (pool.kernel_size, pool.stride, pool.dilation))) and _extent(pool.padding, 0)


def _sound_upsample(upsample: Block) -> bool:
    factors = pair(upsample.scale_factor) if upsample.size is None else (1,)
    return isinstance(upsample.mode, str) and all(isinstance(f, int | float) and 0 < f <= MAX_EXTENT for f in factors)


def _sound_container(container: Block) -> bool:
    return all(child is not None for child in container._modules.values())


def _stateless(module: Block) -> bool:
    return not module._modules and not module._parameters


SOUND: dict[type[nn.Module], Callable[[Block], bool]] = {
    nn.Conv2d: sound_convolution,
    nn.ConvTranspose2d: sound_convolution,
    nn.BatchNorm2d: _sound_norm,
    nn.SyncBatchNorm: _sound_norm,
    nn.Linear: _sound_linear,
    NonDynamicallyQuantizableLinear: _sound_linear,
    nn.MultiheadAttention: lambda attention: is_count(attention.embed_dim) and is_count(attention.num_heads),
    nn.MaxPool2d: _sound_pool,
    nn.Upsample: _sound_upsample,
    nn.LeakyReLU: lambda act: isinstance(act.negative_slope, int | float) and abs(act.negative_slope) < 1e3,
    nn.Sequential: _sound_container,
    nn.ModuleList: _sound_container,
    **dict.fromkeys((nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.ZeroPad2d, nn.Flatten, nn.PixelShuffle), _stateless),
    **dict.fromkeys((nn.Dropout, nn.Dropout2d), _stateless),
    **{getattr(nn, name): _stateless for name in activations.PLAIN},
}

# Attributes that today's torch reads and that older versions did not store.
LATER_ATTRIBUTES: dict[type[nn.Module], dict[str, Any]] = {
    nn.Upsample: {"recompute_scale_factor": None},
    nn.Hardswish: {"inplace": False},
    nn.MultiheadAttention: {"batch_first": False},
}
