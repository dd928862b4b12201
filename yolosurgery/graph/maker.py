"""Building replacement blocks, while recording where each new parameter comes from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from yolosurgery.errors import RequestError
from yolosurgery.model.copies import clone
from yolosurgery.model.network import Network
from yolosurgery.nn import family
from yolosurgery.nn.block import Block, ConvBlock, batch_norm_of
from yolosurgery.nn.class_probes import probe_of
from yolosurgery.nn.convs import Conv, conv_blocks
from yolosurgery.nn.stock import Kind


@dataclass(frozen=True)
class Derived:
    """A tensor made by moving the elements of `sources`, and perhaps negating them, with zeros elsewhere.

    The engine applies the same `arrange` to gradients and optimizer state. `fresh` is added to the
    parameter alone.
    """

    sources: tuple[Tensor, ...]
    arrange: Callable[..., Tensor]
    fresh: Tensor | None = None

    def value(self) -> Tensor:
        """Compute the tensor, in memory that it shares with none of the sources."""
        moved = self.arrange(*(source.detach() for source in self.sources))
        if self.fresh is None:
            return moved.clone(memory_format=torch.contiguous_format)
        return self.fresh + moved


class Piece(NamedTuple):
    """One assignment to a new tensor: `new[target_index] = sign * source[source_index]`."""

    target_index: Any
    source: Tensor
    source_index: Any = ...
    sign: int = 1


def assemble_pieces(fresh: Tensor, pieces: Sequence[Piece]) -> Derived | Tensor:
    """Describe the tensor that is `fresh` with the pieces written over it. `fresh` is zeroed there, in place."""
    if not pieces:
        return fresh
    shape = fresh.shape
    for piece in pieces:
        fresh[piece.target_index] = 0

    def arrange(*sources: Tensor) -> Tensor:
        result = sources[0].new_zeros(shape)
        for piece, source in zip(pieces, sources, strict=True):
            result[piece.target_index] = piece.sign * source[piece.source_index]
        return result

    return Derived(tuple(piece.source for piece in pieces), arrange, fresh)


def select_entries(source: Tensor, entries: Sequence[int | None], filler: Tensor, dimension: int = 0) -> Derived:
    """Describe the tensor that has these entries of `source` along one dimension, with `filler` for each None."""
    new_indices = [index for index, entry in enumerate(entries) if entry is not None]
    old_indices = [entry for entry in entries if entry is not None]

    def arrange(tensor: Tensor) -> Tensor:
        rows = tensor.movedim(dimension, 0)
        result = rows.new_zeros(len(entries), *rows.shape[1:])
        result[new_indices] = rows[old_indices]
        return result.movedim(0, dimension)

    if None not in entries:
        return Derived((source,), arrange)
    fresh_rows = arrange(source.detach()).movedim(dimension, 0)
    fresh_rows.copy_(filler)
    fresh_rows[new_indices] = 0
    return Derived((source,), arrange, fresh_rows.movedim(0, dimension).contiguous())


class Maker:
    """Makes the blocks that replace some layers, with the model's classes, device and dtype.

    Attributes:
        layers: The layers being replaced. `layer` is the first.
        exact_dtype: The dtype for constants that fp16 cannot hold. None keeps the model's.
        lineage: Each parameter made so far, with how it derives from old ones, or None if it is all new.
        neighbours: The parameters that a new one takes after, in being frozen and in its optimizer group.

    Without `has_weights`, as for a yaml, only the shapes of the weights are worked out.
    """

    def __init__(
        self,
        network: Network,
        layers: Sequence[Block],
        seed: int,
        exact_dtype: torch.dtype | None,
        has_weights: bool = True,
    ) -> None:
        self.network = network
        self.layers = layers
        self.layer = layers[0]
        self.exact_dtype = exact_dtype
        self.lineage: dict[Tensor, Derived | None] = {}
        layer_parameters = [parameter for layer in layers for parameter in layer.parameters()]
        self.neighbours: Sequence[Tensor] = layer_parameters or list(network.root.parameters())
        self._seed = seed
        self._has_weights = has_weights
        self._generator: torch.Generator | None = None

    @cached_property
    def _reference_weight(self) -> Tensor:
        """The nearest kernel or matrix, whose device and dtype new tensors get."""
        candidates = (*self.neighbours, *self.network.root.parameters())
        return next(parameter for parameter in candidates if parameter.ndim > 1)

    def _is_shared(self, act: Block) -> bool:
        """Return whether several blocks hold this very activation, as v7.0's Convs do."""
        return sum(module._modules.get("act") is act for module in self.network.root.modules()) > 1

    def block(self, kind: Kind, **parts: Any) -> Block:
        """Make a block of this kind from its children and attributes.

        Its class is the model's one that probing showed to be this kind, or else the one with the kind's name.
        """
        examples = [kind(module) for module in self.network.root.modules() if probe_of(module).kind is kind]
        if examples:
            return family.new_fork_block(examples, **parts)
        any_conv = next(conv_blocks(self.network.root), None)
        if any_conv is None:
            raise RequestError(
                f"This model has no stock Conv block to take its classes from. {self.network.run_advice}."
            )
        return family.ClassFamily(type(any_conv)).block(kind, **parts)

    def tensor(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return `values` on the model's device and in its dtype, or in `dtype` if that is wider."""
        reference = self._reference_weight
        values = values.to(torch.promote_types(dtype or reference.dtype, reference.dtype))
        return values if values.is_meta else values.to(reference.device)

    def zeros(self, *shape: int) -> Tensor:
        """Return zeros on the model's device and in its dtype."""
        return self.tensor(torch.zeros(shape, device="cpu" if self._has_weights else "meta"))

    def random_weights(self, *shape: int) -> Tensor:
        """Draw a kernel as torch initialises one. The generator is private, so the model and its EMA get the same."""
        if not self._has_weights:
            return self.zeros(*shape)
        if self._generator is None:
            self._generator = torch.Generator().manual_seed(self._seed)
        fan_in = shape[1] * shape[2] * shape[3]
        bound = fan_in**-0.5
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return self.tensor(values.uniform_(-bound, bound, generator=self._generator))

    def _compute_values(self, content: Derived | Tensor) -> Tensor:
        full_size = content.fresh if isinstance(content, Derived) else content
        if not self._has_weights and full_size is not None and full_size.ndim > 1:
            return torch.empty(full_size.shape, device="cpu")  # memory that is never written to costs none
        return content.value() if isinstance(content, Derived) else content

    def _is_trainable(self, derived: Derived | None) -> bool:
        """Return whether a new parameter requires a gradient: as its sources do, or else as any neighbour does."""
        if not (derived and derived.sources):
            return any(parameter.requires_grad for parameter in self.neighbours)
        if len({source.requires_grad for source in derived.sources}) > 1:
            raise RequestError(
                "A block is only partly frozen, and its tensors have to be merged. Freeze it after rewriting."
            )
        return derived.sources[0].requires_grad

    def parameter(self, content: Derived | Tensor) -> nn.Parameter:
        """Make a parameter, and record where it comes from. One that is a parameter already is returned as it is."""
        if isinstance(content, nn.Parameter):
            return content
        derived = content if isinstance(content, Derived) else None
        requires_grad = self._is_trainable(derived)
        parameter = nn.Parameter(self._compute_values(content), requires_grad)
        self.lineage[parameter] = derived
        return parameter

    def copy_layers(self) -> None:
        """Replace `layers` with deep copies, which a build may change in place."""

        @cache  # tied tensors stay tied
        def copy_tensor(tensor: Tensor) -> Tensor:
            if isinstance(tensor, nn.Parameter):
                return self.parameter(Derived((tensor,), lambda same: same))
            return tensor.detach().clone()

        self.layers = [clone(layer, copy_tensor) for layer in self.layers]
        self.layer = self.layers[0]

    def adopt(self, layer: Block) -> None:
        """Move a layer's tensors that were made without this Maker to the model's device, and record its parameters."""
        for module in layer.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter not in self.lineage:
                    setattr(module, name, self.parameter(self._move_to_model(parameter.detach())))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, self._move_to_model(buffer))

    def _move_to_model(self, values: Tensor) -> Tensor:
        """Return `values` on the model's device, and in its dtype too unless it may hold exact constants."""
        reference = self._reference_weight
        keeps_dtype = self.exact_dtype or not values.is_floating_point()
        return values.to(reference.device, values.dtype if keeps_dtype else reference.dtype)

    def norm(
        self, like: Block, weight: Derived | Tensor, bias: Derived | Tensor, mean: Tensor, variance: Tensor
    ) -> Block:
        """Make a BatchNorm with these tensors, and with the class and settings of `like`."""
        return family.make_batch_norm(self.parameter(weight), self.parameter(bias), mean, variance, like)

    def conv(
        self,
        like: ConvBlock,
        weight: Derived | Tensor,
        *,
        norm: Block | None,
        bias: Derived | Tensor | None,
        stride: Any = 1,
        padding: Any = 0,
        act: Block | None = None,
    ) -> ConvBlock:
        """Make a Conv block that is fused if `like` is, and has its activation unless given another."""
        bias = None if bias is None else self.parameter(bias)
        conv = family.make_conv2d(self.parameter(weight), bias, stride, padding)
        if act is None:
            act = like.act if self._is_shared(like.act) else clone(like.act)
        block = self.block(Conv, conv=conv)
        if norm is not None or "bn" in like._modules:  # v1.0 and v2.0 fuse by setting `bn` to None
            block.add_module("bn", norm)
        block.act = act
        if batch_norm_of(like) is None:
            family.use_fused_forward(block, like.forward.__name__)
        return block

    def conv_with_weight(self, like: ConvBlock, weight: Derived | Tensor, stride: Any, padding: Any) -> ConvBlock:
        """Make a Conv block with a new kernel, and with the very BatchNorm, bias and activation of `like`."""
        return self.conv(
            like, weight, norm=batch_norm_of(like), bias=like.conv.bias, stride=stride, padding=padding, act=like.act
        )
