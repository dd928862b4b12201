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
from yolosurgery.nn.block import Block, ConvBlock, norm_of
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
        moved = self.arrange(*(source.detach() for source in self.sources))
        return moved.clone(memory_format=torch.contiguous_format) if self.fresh is None else self.fresh + moved


class Piece(NamedTuple):
    """`sign * source[part]`, to be put at `region`."""

    region: Any
    source: Tensor
    part: Any = ...
    sign: int = 1


def placed(fresh: Tensor, pieces: Sequence[Piece]) -> Derived | Tensor:
    """`fresh`, with the pieces written over it."""
    shape = fresh.shape
    for piece in pieces:
        fresh[piece.region] = 0

    def arrange(*sources: Tensor) -> Tensor:
        result = sources[0].new_zeros(shape)
        for piece, source in zip(pieces, sources, strict=True):
            result[piece.region] = piece.sign * source[piece.part]
        return result

    return Derived(tuple(piece.source for piece in pieces), arrange, fresh) if pieces else fresh


def picked(source: Tensor, entries: Sequence[int | None], filler: Tensor, dimension: int = 0) -> Derived:
    """These entries of `source` along one dimension, with `filler` for each None."""
    known = [place for place, entry in enumerate(entries) if entry is not None]
    taken = [entry for entry in entries if entry is not None]

    def arrange(tensor: Tensor) -> Tensor:
        rows = tensor.movedim(dimension, 0)
        result = rows.new_zeros(len(entries), *rows.shape[1:])
        result[known] = rows[taken]
        return result.movedim(0, dimension)

    fresh = arrange(source.detach()).movedim(dimension, 0).copy_(filler)
    fresh[known] = 0
    return Derived((source,), arrange, fresh.movedim(0, dimension).contiguous() if None in entries else None)


class Maker:
    """Makes blocks in a model's own family, to stand where `layers` stand.

    `exact_dtype` is for constants that fp16 cannot hold; None keeps the model's own. For a yaml, only the shapes
    of the weights are worked out.
    """

    def __init__(
        self,
        network: Network,
        layers: Sequence[Block],
        seed: int,
        exact_dtype: torch.dtype | None,
        has_weights: bool = True,
    ) -> None:
        self.network, self.layers, self.layer, self.exact_dtype = network, layers, layers[0], exact_dtype
        self.lineage: dict[Tensor, Derived | None] = {}
        own = [parameter for layer in layers for parameter in layer.parameters()]
        self.neighbours: Sequence[Tensor] = own or list(network.root.parameters())
        self._seed, self._has_weights = seed, has_weights
        self._generator: torch.Generator | None = None

    @cached_property
    def _like(self) -> Tensor:
        return next(p for p in (*self.neighbours, *self.network.root.parameters()) if p.ndim > 1)

    def _is_shared(self, act: Block) -> bool:
        return sum(part._modules.get("act") is act for part in self.network.root.modules()) > 1

    def block(self, kind: Kind, **parts: Any) -> Block:
        """Of the class that was shown to be this kind, or else of the one that has its name."""
        if shown := [kind(part) for part in self.network.root.modules() if probe_of(part).kind is kind]:
            return family.like(shown, **parts)
        if (example := next(conv_blocks(self.network.root), None)) is None:
            raise RequestError(
                f"This model has no stock Conv block to take its classes from. {self.network.way_to_run}."
            )
        return family.Family(type(example)).block(kind, **parts)

    def tensor(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`values` on the model's device and in its dtype, or in `dtype` if that is wider."""
        values = values.to(torch.promote_types(dtype or self._like.dtype, self._like.dtype))
        return values if values.is_meta else values.to(self._like.device)

    def zeros(self, *shape: int) -> Tensor:
        return self.tensor(torch.zeros(shape, device="cpu" if self._has_weights else "meta"))

    def random_weights(self, *shape: int) -> Tensor:
        """Drawn as torch initialises a convolution, from a generator of our own: model and EMA get the same."""
        if not self._has_weights:
            return self.zeros(*shape)
        self._generator = self._generator or torch.Generator().manual_seed(self._seed)
        bound = (shape[1] * shape[2] * shape[3]) ** -0.5
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return self.tensor(values.uniform_(-bound, bound, generator=self._generator))

    def _values(self, content: Derived | Tensor) -> Tensor:
        sized = content.fresh if isinstance(content, Derived) else content
        if not self._has_weights and sized is not None and sized.ndim > 1:
            return torch.empty(sized.shape, device="cpu")  # memory that is never written to costs none
        return content.value() if isinstance(content, Derived) else content

    def parameter(self, content: Derived | Tensor) -> nn.Parameter:
        if isinstance(content, nn.Parameter):
            return content
        derived = content if isinstance(content, Derived) else None
        trainable = {source.requires_grad for source in derived.sources} if derived else set()
        if len(trainable) > 1:
            raise RequestError(
                "A block is only partly frozen, and its tensors have to be merged. Freeze it after rewriting."
            )
        is_trained = trainable.pop() if trainable else any(p.requires_grad for p in self.neighbours)
        parameter = nn.Parameter(self._values(content), is_trained)
        self.lineage[parameter] = derived
        return parameter

    def take_copies(self) -> None:
        """From here on, `layers` have tensors of their own, which a build may change in place."""

        @cache
        def own(tensor: Tensor) -> Tensor:
            is_learned = isinstance(tensor, nn.Parameter)
            return self.parameter(Derived((tensor,), lambda same: same)) if is_learned else tensor.detach().clone()

        self.layers = [clone(layer, own) for layer in self.layers]
        self.layer = self.layers[0]

    def adopt(self, layer: Block) -> None:
        """Puts the tensors that were made without this Maker where the model's are, and records its parameters."""
        for part in layer.modules():
            for name, parameter in list(part.named_parameters(recurse=False)):
                if parameter not in self.lineage:
                    setattr(part, name, self.parameter(self._placed(parameter.detach())))
            for name, buffer in list(part.named_buffers(recurse=False)):
                setattr(part, name, self._placed(buffer))

    def _placed(self, values: Tensor) -> Tensor:
        is_kept = self.exact_dtype or not values.is_floating_point()
        return values.to(self._like.device, values.dtype if is_kept else self._like.dtype)

    def norm(
        self, like: Block, weight: Derived | Tensor, bias: Derived | Tensor, mean: Tensor, variance: Tensor
    ) -> Block:
        return family.batch_norm(self.parameter(weight), self.parameter(bias), mean, variance, like)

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
        """A Conv block that is fused if `like` is, and has its activation unless given another."""
        bias = None if bias is None else self.parameter(bias)
        conv = family.convolution(self.parameter(weight), bias, stride, padding)
        if act is None:
            act = like.act if self._is_shared(like.act) else clone(like.act)
        keeps_empty_slot = "bn" in like._modules and norm is None  # as v1.0 and v2.0 fuse
        block = self.block(Conv, conv=conv)
        if norm is not None or keeps_empty_slot:
            block.add_module("bn", norm)
        block.act = act
        if norm_of(like) is None:
            family.fuse_forward(block, like.forward.__name__)
        return block

    def with_weight(self, like: ConvBlock, weight: Derived | Tensor, stride: Any, padding: Any) -> ConvBlock:
        """`like` with another kernel. Its BatchNorm, bias and activation carry over as they are."""
        return self.conv(
            like, weight, norm=norm_of(like), bias=like.conv.bias, stride=stride, padding=padding, act=like.act
        )
