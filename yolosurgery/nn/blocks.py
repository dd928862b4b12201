"""The forward pass of each stock block, as a function of the block's stored state."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Blocks are duck-typed: one may be a stand-in read from a file or an instance of the host's own class.
Block = Any

# What torch raises when layers do not fit together.
RUN_ERRORS = (RuntimeError, TypeError, ValueError, AttributeError, IndexError, AssertionError, ZeroDivisionError)

PHASES = ((0, 0), (1, 0), (0, 1), (1, 1))  # (row, column) offsets, in the order that Focus stacks them


def norm_of(conv: Block) -> Block:
    """The BatchNorm of a Conv block, or None once it is fused."""
    return conv._modules.get("bn")


def conv(block: Block, x: Tensor) -> Tensor:
    x = block.conv(x)
    return block.act(x if norm_of(block) is None else block.bn(x))


def transposed_conv(block: Block, x: Tensor) -> Tensor:
    return functional.conv_transpose2d(
        x, block.weight, block.bias, block.stride, block.padding, block.output_padding, block.groups, block.dilation
    )


def phases(x: Tensor) -> list[Tensor]:
    return [x[..., row::2, column::2] for row, column in PHASES]


def focus(block: Block, x: Tensor) -> Tensor:
    return block.conv(torch.cat(phases(x), 1))


def bottleneck(block: Block, x: Tensor) -> Tensor:
    y = block.cv2(block.cv1(x))
    return x + y if block.add else y


def csp(block: Block, x: Tensor) -> Tensor:
    branches = [block.cv3(block.m(block.cv1(x))), block.cv2(x)]
    return block.cv4(block.act(block.bn(torch.cat(branches, 1))))


def c3(block: Block, x: Tensor) -> Tensor:
    branches = [block.m(block.cv1(x)), block.cv2(x)]
    return block.cv3(torch.cat(branches, 1))


def spp(block: Block, x: Tensor) -> Tensor:
    reduced = block.cv1(x)
    return block.cv2(torch.cat([reduced, *(pool(reduced) for pool in block.m)], 1))


def sppf(block: Block, x: Tensor) -> Tensor:
    stages = [block.cv1(x)]
    for _ in range(getattr(block, "n", 3)):  # `n` and `add` are ultralytics' additions
        stages.append(block.m(stages[-1]))
    y = block.cv2(torch.cat(stages, 1))
    return x + y if getattr(block, "add", False) else y


def ghost_conv(block: Block, x: Tensor) -> Tensor:
    half = block.cv1(x)
    return torch.cat([half, block.cv2(half)], 1)


def ghost_bottleneck(block: Block, x: Tensor) -> Tensor:
    return block.shortcut(x) + block.conv(x)


def transformer_layer(block: Block, tokens: Tensor) -> Tensor:
    tokens = tokens + block.ma(block.q(tokens), block.k(tokens), block.v(tokens))[0]
    return tokens + block.fc2(block.fc1(tokens))


def transformer_block(block: Block, x: Tensor) -> Tensor:
    if block.conv is not None:
        x = block.conv(x)
    tokens = x.flatten(2).permute(2, 0, 1)
    tokens = block.tr(tokens + block.linear(tokens))
    return tokens.permute(1, 2, 0).reshape(x.shape)


def mix_conv_adds_input(block: Block) -> bool:
    """The release that dropped MixConv2d's residual also changed its activation, so the state tells."""
    return isinstance(block.act, nn.LeakyReLU)


def mix_conv(block: Block, x: Tensor) -> Tensor:
    y = block.act(block.bn(torch.cat([branch(x) for branch in block.m], 1)))
    return x + y if mix_conv_adds_input(block) else y


def conv_plus(block: Block, x: Tensor) -> Tensor:
    return block.cv1(x) + block.cv2(x)


def weighted_sum(block: Block, inputs: list[Tensor]) -> Tensor:
    total = inputs[0]
    for position in block.iter:
        term = inputs[position + 1]
        total = total + (term * (2 * block.w[position].sigmoid()) if block.weight else term)
    return total


def contract(block: Block, x: Tensor) -> Tensor:
    offsets = range(block.gain)
    return torch.cat([x[..., row :: block.gain, column :: block.gain] for row in offsets for column in offsets], 1)


def expand(block: Block, x: Tensor) -> Tensor:
    by_channel = x.unflatten(1, (block.gain**2, x.shape[1] // block.gain**2)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(by_channel, block.gain)


def concat(block: Block, inputs: list[Tensor]) -> Tensor:
    return torch.cat(inputs, block.d)


def proto(block: Block, x: Tensor) -> Tensor:
    for step in (block.cv1, block.upsample, block.cv2, block.cv3):
        x = step(x)
    return x


def run_layers(root: Block, x: Any) -> Any:
    """Run the top-level layers, feeding each from its `f` and keeping only the outputs that `save` lists."""
    kept: list[Any] = []
    for layer in root.model:
        if isinstance(layer.f, int):
            x = x if layer.f == -1 else kept[layer.f]
        else:
            x = [x if source == -1 else kept[source] for source in layer.f]
        x = layer(x)
        kept.append(x if layer.i in root.save else None)
    return x


def imagenet_normalised(images: Tensor) -> Tensor:
    """What YOLOv5's classifiers are fed, from RGB in 0..1."""
    mean = images.new_tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1)
    deviation = images.new_tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1)
    return (images - mean) / deviation


def run_normalised(root: Block, images: Tensor) -> Any:
    return run_layers(root, imagenet_normalised(images))
