"""A model in the form that is fitted: each BatchNorm folded into its convolution. And the way back from that."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from yolosurgery.model.copies import recognised_once, trainable
from yolosurgery.model.head import Head
from yolosurgery.model.network import IMAGE, Network
from yolosurgery.nn import family
from yolosurgery.nn.block import Block, norm_of, pair
from yolosurgery.nn.convs import folded
from yolosurgery.recovery.precision import mixed_dtype

Places = tuple[Tensor, Tensor, Tensor]  # in a batch of feature maps: the image, row and column of each


def at(maps: Tensor, places: Places) -> Tensor:
    """(places, channels)"""
    return maps.permute(0, 2, 3, 1)[places]


@dataclass(frozen=True)
class Unit:
    """One convolution, as a matrix for each of its groups, and the activation that follows it."""

    conv: Block
    act: Block

    def as_matrix(self, kernel: Tensor) -> Tensor:
        """(groups, outputs, taps × inputs)"""
        return kernel.permute(0, 2, 3, 1).reshape(self.conv.groups, len(kernel) // self.conv.groups, -1)

    def as_kernel(self, matrix: Tensor) -> Tensor:
        outputs, inputs, rows, columns = self.conv.weight.shape
        return matrix.reshape(outputs, rows, columns, inputs).permute(0, 3, 1, 2)

    def patches(self, x: Tensor, places: Places) -> Tensor:
        """(groups, places, taps × inputs): what it multiplies for these places in its output."""
        conv, (top, left) = self.conv, pair(self.conv.padding)
        if top or left:
            x = functional.pad(x, (left, left, top, top), conv.padding_mode.replace("zeros", "constant"))
        geometry = zip(places[1:], *map(pair, (conv.kernel_size, conv.stride, conv.dilation)), strict=True)
        rows, columns = (p[:, None] * stride + torch.arange(k, device=p.device) * d for p, k, stride, d in geometry)
        found = at(x, (places[0][:, None, None], rows[:, :, None], columns[:, None]))
        return found.flatten(1, 2).unflatten(2, (conv.groups, -1)).movedim(2, 0).flatten(2)


class Spread(NamedTuple):
    """Of each channel of a unit's output, before its activation."""

    mean: Tensor
    variance: Tensor


def _is_norm(module: Block) -> bool:
    return "running_var" in module._buffers


def _scaling(norm: Block) -> Block:
    """The convolution that does nothing, for a BatchNorm that follows no convolution of its own."""
    return family.convolution(nn.Parameter(torch.ones_like(norm.weight).view(-1, 1, 1, 1)), groups=len(norm.weight))


class Folded:
    """It has fp32 tensors of its own, and a head that does not decode. Units go by their names in `source`."""

    def __init__(self, source: Network, device: str) -> None:
        self.source, self.device = source, device
        self.root = recognised_once(trainable(source.root, device).eval())
        self.units: dict[str, Unit] = {}
        self._norms: dict[str, str] = {}  # the name of each unit's BatchNorm
        Head(self.root.model[-1]).stop_decoding(source.head)
        for prefix, holder in list(self.root.named_modules()):
            for key in list(holder._modules):
                if isinstance(holder._modules[key], nn.Conv2d | nn.BatchNorm2d | nn.SyncBatchNorm):
                    self._add_unit(holder, prefix, key)
        for unit in self.units.values():  # not `root.to`, which a live model extends to its cached grids
            unit.conv.to(memory_format=torch.channels_last)

    def _add_unit(self, holder: Block, prefix: str, key: str) -> None:
        name, part = f"{prefix}.{key}", holder._modules[key]
        conv, norm = (_scaling(part), part) if _is_norm(part) else (part, norm_of(holder) if key == "conv" else None)
        if not conv.weight.requires_grad:
            return
        if norm is not None:
            conv.weight, conv.bias = (nn.Parameter(tensor.detach().float()) for tensor in folded(conv, norm))
            self._norms[name] = name if norm is part else f"{prefix}.bn"
            holder._modules.update({key: conv} if norm is part else {"bn": nn.Identity()})
        act = holder._modules.get("act") if key in ("conv", "bn") else None
        self.units[name] = Unit(conv, act or nn.Identity())

    def freeze(self) -> None:
        """Its convolutions' weights are rounded once, as they would be for every batch."""
        self.root.requires_grad_(False)
        for unit in self.units.values():
            unit.conv.to(mixed_dtype(self.device) or torch.float32)

    def fed(self, images: Tensor) -> Tensor:
        return self.source.as_fed(images.to(self.device)).contiguous(memory_format=torch.channels_last)

    def layer_output(self, index: int, outputs: Mapping[int, Any]) -> Any:
        return self.root.model[index](self.source.input_of(index, outputs))

    def outputs(self, images: Tensor) -> list[Any]:
        """Of every layer. The last is the head's list of raw outputs."""
        outputs = {IMAGE: self.fed(images)}
        for index in range(len(self.root.model)):
            outputs[index] = self.layer_output(index, outputs)
        return list(outputs.values())[1:]

    def tensors(self, spreads: Mapping[str, Spread]) -> dict[str, Tensor]:
        """Its weights as a state dict for `source`.

        Each BatchNorm gets the true statistics of its input, so the model computes the same in train mode.
        """
        state = {name: parameter.detach().clone() for name, parameter in self.root.named_parameters()}
        for name, norm in self._norms.items():
            del state[f"{name}.bias"], state[f"{name}.weight"]
            state.update(self._unfolded(name, norm, spreads[name]))
        return state

    def _unfolded(self, name: str, norm: str, spread: Spread) -> Iterator[tuple[str, Tensor]]:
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
