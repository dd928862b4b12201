"""A model in the form that is fitted: each BatchNorm folded into its convolution. And the way back from that."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from yolosurgery.data.images import Size
from yolosurgery.model.copies import eval_copy, stock_blocks, trainable_copy, with_our_forward
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.nn import family
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block, norm_of, pair
from yolosurgery.nn.convs import folded
from yolosurgery.nn.stock import Stock, kind_of
from yolosurgery.nn.torch_layers import BatchNorm2d, Conv2d
from yolosurgery.nn.yolo_activations import is_activation
from yolosurgery.recovery.conv_tracer import ConvBnActTracer
from yolosurgery.recovery.precision import Arithmetic

Positions = tuple[Tensor, Tensor, Tensor]  # in a batch of feature maps: the image, row and column of each


def at(maps: Tensor, places: Positions) -> Tensor:
    """(places, channels)"""
    return maps.permute(0, 2, 3, 1)[places]


@dataclass(frozen=True)
class FusedConv:
    """One convolution, as a matrix for each of its groups, and the activation that follows it."""

    conv: Block
    act: Block

    @property
    def is_pointwise(self) -> bool:
        """Whether its activation can be applied to a few places alone."""
        return is_activation(self.act) and Activation.of(self.act).is_pointwise

    def as_matrix(self, kernel: Tensor) -> Tensor:
        """(groups, outputs, taps × inputs)"""
        return kernel.permute(0, 2, 3, 1).reshape(self.conv.groups, len(kernel) // self.conv.groups, -1)

    def as_kernel(self, matrix: Tensor) -> Tensor:
        outputs, inputs, rows, columns = self.conv.weight.shape
        return matrix.reshape(outputs, rows, columns, inputs).permute(0, 3, 1, 2)

    def patches(self, x: Tensor, places: Positions) -> Tensor:
        """(groups, places, taps × inputs): what it multiplies for these places in its output."""
        conv, (top, left) = self.conv, pair(self.conv.padding)
        if top or left:
            x = functional.pad(x, (left, left, top, top), conv.padding_mode.replace("zeros", "constant"))
        geometry = zip(places[1:], *map(pair, (conv.kernel_size, conv.stride, conv.dilation)), strict=True)
        rows, columns = (p[:, None] * stride + torch.arange(k, device=p.device) * d for p, k, stride, d in geometry)
        found = at(x, (places[0][:, None, None], rows[:, :, None], columns[:, None]))
        return found.flatten(1, 2).unflatten(2, (conv.groups, -1)).movedim(2, 0).flatten(2)


class ChannelStats(NamedTuple):
    """Of each channel of a unit's output, before its activation."""

    mean: Tensor
    variance: Tensor


def _scaling(norm: Block) -> Block:
    """The convolution that does nothing, for a BatchNorm that follows no convolution of its own."""
    return family.convolution(nn.Parameter(torch.ones_like(norm.weight).view(-1, 1, 1, 1)), groups=len(norm.weight))


class _Reached(Exception):
    pass


def _up_to(root: Block, images: Tensor, register: Any) -> None:
    """A fork's root may go on to use what we have changed, so it is stopped at the hook that `register` adds."""

    def stop(*_: Any) -> None:
        raise _Reached

    with register(stop), suppress(_Reached):
        root(images)


def layer_outputs(root: Block, images: Tensor) -> list[Any]:
    """The last is the head's."""
    outputs: list[Any] = []
    with ExitStack() as hooks:
        for layer in root.model:
            hooks.enter_context(layer.register_forward_hook(lambda module, inputs, output: outputs.append(output)))
        _up_to(root, images, root.model[-1].register_forward_hook)
    return outputs


class _Link(NamedTuple):
    """A convolution or a BatchNorm of its own, with what follows it."""

    part: Block
    norm: Block | None
    act: Block | None


def _stock_links(blocks: Iterable[Stock]) -> Iterator[_Link]:
    for holder in dict.fromkeys(block.module for block in blocks):
        for key, part in holder._modules.items():
            is_folded = key == "bn" and "conv" in holder._modules
            if part is not None and kind_of(part) in (Conv2d, BatchNorm2d) and not is_folded:
                act = holder._modules.get("act") if key in ("conv", "bn") else None
                yield _Link(part, norm_of(holder) if key == "conv" else None, act)


def _own_links(network: Network, known: set[Block], size: Size) -> dict[str, tuple[str | None, str | None]]:
    """By name, for the parts that are not `known`."""
    copy = eval_copy(network.root)
    names = {part: name for name, part in copy.named_modules()}
    watched = [part for part in names if kind_of(part) in (Conv2d, BatchNorm2d) or is_activation(part)]
    chains = ConvBnActTracer(copy, watched, torch.zeros(1, network.channels, *size))
    plain = [part for part in watched if not is_activation(part) and chains.is_plain(part)]
    follows = {part: chains.after(part) for part in plain if kind_of(part) is Conv2d}
    norms = {conv: norm for conv, norm in follows.items() if norm in plain and kind_of(norm or conv) is BatchNorm2d}
    links = {}
    for part in plain:
        if part not in norms.values() and network.root.get_submodule(names[part]) not in known:
            act = chains.after(norms.get(part) or part)
            links[names[part]] = names.get(norms.get(part)), names[act] if act and is_activation(act) else None
    return links


class FusedModel:
    """It has fp32 tensors of its own, and a head that does not decode. Units go by their names in `source`."""

    def __init__(self, source: Network, arithmetic: Arithmetic, size: Size) -> None:
        self.source, self.arithmetic, self.device = source, arithmetic, arithmetic.device
        is_stock = not source.unknown_parts()
        is_channels_last = is_stock and arithmetic.takes_channels_last  # a fork may `view` its maps
        self._layout = torch.channels_last if is_channels_last else torch.contiguous_format
        self.root = trainable_copy(source.root, self.device).eval()
        in_layers = set(self.root.model.parameters())
        in_layers -= {
            p for part in self.root.modules() if is_activation(part) for p in part.parameters()
        }  # may be shared
        for parameter in set(self.root.parameters()) - in_layers:
            parameter.requires_grad_(False)
        links = list(_stock_links(stock_blocks(self.root)))
        known = {block.module for block in stock_blocks(source.root)}
        for name, others in () if is_stock else _own_links(source, known, size).items():
            links.append(
                _Link(self.root.get_submodule(name), *(self.root.get_submodule(n) if n else None for n in others))
            )
        with_our_forward(self.root)
        Head(self.root.model[-1]).stop_decoding(source.head)
        self.units: dict[str, FusedConv] = {}
        self._norms: dict[str, str] = {}  # the name of each unit's BatchNorm
        names = {part: name for name, part in self.root.named_modules()}
        for link in links:
            if link.part.weight.requires_grad:
                self._add_unit(link, names)
        for unit in self.units.values():  # not `root.to`, which a live model extends to its cached grids
            unit.conv.to(memory_format=self._layout)

    def _add_unit(self, link: _Link, names: Mapping[Block, str]) -> None:
        part, norm, act = link
        conv, norm = (_scaling(part), part) if kind_of(part) is BatchNorm2d else (part, norm)
        if norm is not None:
            conv.weight, conv.bias = (
                nn.Parameter(tensor.detach().float().to(self.device)) for tensor in folded(conv, norm)
            )
            self._norms[names[part]] = names[norm]
            self.root.set_submodule(names[norm], conv if norm is part else nn.Identity())
        self.units[names[part]] = FusedConv(conv, act or nn.Identity())

    def freeze(self) -> None:
        """Its convolutions' weights are rounded once, as they would be for every batch."""
        self.root.requires_grad_(False)
        for unit in self.units.values():
            unit.conv.to(self.arithmetic.half or torch.float32)

    def _fed(self, images: Tensor) -> Tensor:
        return self.source.as_fed(images.to(self.device)).contiguous(memory_format=self._layout)

    def first_input(self, images: Tensor) -> Tensor:
        """What the root hands to its first layer."""
        given, first = [], self.root.model[0]
        with first.register_forward_pre_hook(lambda module, inputs: given.append(inputs[0])):
            _up_to(self.root, self._fed(images), first.register_forward_pre_hook)
        return given[0]

    def layer_output(self, index: int, outputs: Mapping[int, Any]) -> Any:
        return self.root.model[index](self.source.input_of(index, outputs))

    def outputs(self, images: Tensor) -> list[Any]:
        """Of every layer. The last is the head's list of raw outputs."""
        return layer_outputs(self.root, self._fed(images))

    def tensors(self, spreads: Mapping[str, ChannelStats]) -> dict[str, Tensor]:
        """Its weights as a state dict for `source`.

        Each BatchNorm gets the true statistics of its input, so the model computes the same in train mode.
        """
        state = {name: parameter.detach().clone() for name, parameter in self.root.named_parameters()}
        for name, norm in self._norms.items():
            del state[f"{name}.bias"], state[f"{name}.weight"]
            state.update(self._unfolded(name, norm, spreads[name]))
        return state

    def _unfolded(self, name: str, norm: str, spread: ChannelStats) -> Iterator[tuple[str, Tensor]]:
        conv, former = self.units[name].conv, self.source.root.get_submodule(name)
        weight, shift = conv.weight.detach(), conv.bias.detach()
        if name == norm:
            gain = weight.flatten().where(weight.flatten().abs() > 1e-8, 1e-8)
        else:
            # Filters keep their former length, which sets how fast fine-tuning will move them.
            lengths = former.weight.detach().to(weight).flatten(1).norm(dim=1)
            gain = weight.flatten(1).norm(dim=1).clamp(min=1e-8) / lengths.clamp(min=lengths.mean() / 4 + 1e-3)
            gain = gain.maximum((spread.variance + (spread.mean - shift) ** 2).sqrt() / 100)  # fp16 has to hold it
            yield f"{name}.weight", weight / gain.view(-1, 1, 1, 1)
            if former.bias is not None:
                yield f"{name}.bias", torch.zeros_like(shift)
        variance = spread.variance / gain**2
        yield f"{norm}.running_mean", (spread.mean - shift) / gain
        yield f"{norm}.running_var", variance
        yield f"{norm}.weight", gain * (variance + self.source.root.get_submodule(norm).eps).sqrt()
        yield f"{norm}.bias", spread.mean
