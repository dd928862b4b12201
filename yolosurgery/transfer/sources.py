"""Where each element of an edited model's tensors comes from.

A filter keeps its weight for every channel that is still there, wherever a concatenation has moved it, and has zero for
any other. So it gives what it gave, and its gradient for the new channels is not zero.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from yolosurgery.graph.channels import (
    NO_PRODUCER,
    ChannelSegment,
    ChannelTrace,
    has_running_stats,
    is_convolution,
    is_depthwise,
)
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.block import Block, layer_blocks
from yolosurgery.nn.convs import Focus
from yolosurgery.nn.heads import CACHED_GRIDS
from yolosurgery.nn.stock import as_stock
from yolosurgery.transfer.levels import LevelMatch
from yolosurgery.transfer.matching import key_modules

StemConversion = Callable[[Tensor], Tensor]  # between a Focus's kernel and a plain convolution's


class IndexMap(NamedTuple):
    """The entries that are copied along one dimension: `new[i]` of the new tensor takes `old[i]` of the old one."""

    new: list[int]
    old: list[int]
    gains: list[float] | None = None  # if they are input channels, the factor by which new modules have scaled each

    @classmethod
    def by_position(cls, new_size: int, old_size: int, is_centred: bool = False) -> "IndexMap":
        """Map as many entries as both sizes have, aligned at the start or, as for a kernel's sides, at the centre."""
        shift = (new_size - old_size + 1) // 2 if is_centred else 0
        old = [index for index in range(old_size) if 0 <= index + shift < new_size]
        return cls([index + shift for index in old], old)


def _outer_index(indices: Sequence[list[int]], device: torch.device) -> tuple[Tensor, ...]:
    """Return the index that selects every combination of these indices, as `numpy.ix_` does."""
    index = []
    for dimension, along in enumerate(indices):
        trailing_ones = [1] * (len(indices) - 1 - dimension)
        index.append(torch.tensor(along, dtype=torch.long, device=device).view(-1, *trailing_ones))
    return tuple(index)


@dataclass(frozen=True)
class TensorSource:
    """How one new tensor is made: `scale * convert_stem(old) + offset`, at the entries that `index_maps` give."""

    old_name: str
    old_shape: torch.Size
    new_shape: torch.Size
    index_maps: Sequence[IndexMap]  # one for each dimension
    filter_dimension: int | None = None  # of a weight: the one along which each entry is wholly old or wholly new
    scale: Tensor | float = 1.0
    offset: float = 0.0
    convert_stem: StemConversion | None = None

    @property
    def element_count(self) -> int:
        """The number of elements that come from the old tensor."""
        return math.prod(len(index_map.new) for index_map in self.index_maps)

    @property
    def is_unchanged(self) -> bool:
        """Whether the new tensor is the old one."""
        is_whole = self.old_shape == self.new_shape and self.element_count == math.prod(self.old_shape)
        is_in_place = all(index_map.new == index_map.old for index_map in self.index_maps)
        is_unscaled = isinstance(self.scale, float) and self.scale == 1 and self.offset == 0
        return is_whole and is_in_place and is_unscaled and self.convert_stem is None

    def _new_index(self, device: torch.device) -> tuple[Tensor, ...]:
        return _outer_index([index_map.new for index_map in self.index_maps], device)

    def arrange(self, old: Tensor) -> Tensor:
        """Return the old tensor's elements, scaled and in their new places, with zeros elsewhere."""
        if self.is_unchanged:
            return old
        result = old.new_zeros(self.new_shape)
        if self.convert_stem:
            old = self.convert_stem(old)
        old_index = _outer_index([index_map.old for index_map in self.index_maps], old.device)
        result[self._new_index(old.device)] = old[old_index] * torch.as_tensor(self.scale).to(old)
        return result

    def fresh_part(self, untrained: Tensor) -> Tensor:
        """Return what is added to the arranged tensor: the offset where that has values, and `untrained` elsewhere.

        An old filter gets nothing at all, so that its weights for new inputs are zero.
        """
        fresh = untrained.detach().clone()
        if self.filter_dimension is None:
            fresh[self._new_index(fresh.device)] = self.offset
        else:
            old_filters = self.index_maps[self.filter_dimension].new
            fresh.movedim(self.filter_dimension, 0)[old_filters] = 0
        return fresh


class ModulePair(NamedTuple):
    """A module of the new model, and the module of the old one whose tensors it takes."""

    new_name: str
    old_name: str
    new: Block
    old: Block
    convert_stem: StemConversion | None = None  # if just one of their layers is a Focus
    level: LevelMatch | None = None  # if it serves one level of a head
    listed_levels: Sequence[LevelMatch] = ()  # if it is a list with an entry for each level of a head


def _find_stem_conversion(old_layer: Block, new_layer: Block) -> StemConversion | None:
    """Return what converts the old layer's kernel to the new one's form, if just one of them is a Focus."""
    old = as_stock(layer_blocks(old_layer)[0])
    new = as_stock(layer_blocks(new_layer)[0])
    if isinstance(old, Focus):
        return None if isinstance(new, Focus) else old.order.depth_to_space
    if not isinstance(new, Focus):
        return None
    order = new.order

    def to_focus_kernel(kernel: Tensor) -> Tensor:
        padding_to_even = (0, kernel.shape[3] % 2, 0, kernel.shape[2] % 2)
        return order.space_to_depth(functional.pad(kernel, padding_to_even))

    return to_focus_kernel


def _pair_layer_modules(old: Network, new: Network, old_index: int, new_index: int) -> Iterator[ModulePair]:
    old_layer = old.layers[old_index]
    new_layer = new.layers[new_index]
    old_modules = key_modules(old_layer, f"model.{old_index}")
    convert_stem = _find_stem_conversion(old_layer, new_layer)
    for key, (new_name, new_module) in key_modules(new_layer, f"model.{new_index}").items():
        if key in old_modules:
            old_name, old_module = old_modules[key]
            yield ModulePair(new_name, old_name, new_module, old_module, convert_stem)


def _pair_head_modules(old: Network, new: Network, levels: Sequence[LevelMatch]) -> Iterator[ModulePair]:
    """Pair the heads' modules by name, but those in a list with an entry for each level by their strides."""
    old_modules = dict(old.head.module.named_modules())
    level_lists = new.head.per_level_list_names
    for key, module in new.head.module.named_modules():
        path = key.split(".")
        level = None
        old_key = key
        if len(path) > 1 and path[0] in level_lists:
            level = levels[int(path[1])]
            old_key = ".".join([path[0], str(level.old_level), *path[2:]])
        if old_key in old_modules:
            yield ModulePair(
                new_name=f"model.{len(new.layers) - 1}.{key}".rstrip("."),
                old_name=f"model.{len(old.layers) - 1}.{old_key}".rstrip("."),
                new=module,
                old=old_modules[old_key],
                level=level,
                listed_levels=levels if key in level_lists else (),
            )


def pair_modules(
    old: Network, new: Network, old_layer_of: Mapping[int, int], levels: Sequence[LevelMatch]
) -> list[ModulePair]:
    """Pair the modules inside each two matched layers. `old_layer_of` has the old index of each, the head's last."""
    pairs: list[ModulePair] = []
    for new_index, old_index in list(old_layer_of.items())[:-1]:
        pairs += _pair_layer_modules(old, new, old_index, new_index)
    pairs += _pair_head_modules(old, new, levels)
    return pairs


def align_channels(
    new: Sequence[ChannelSegment], old: Sequence[ChannelSegment], old_name_of: Mapping[str, str]
) -> IndexMap:
    """Map the channels of a new feature map to those of the old one. `old_name_of` pairs their producers.

    A segment follows its producer. One that now comes from elsewhere takes the place of one that is gone, by
    preference of the same width.
    """
    criteria: list[Callable[[ChannelSegment, ChannelSegment], bool]] = [
        lambda new_segment, old_segment: old_name_of.get(new_segment.producer) == old_segment.producer,
        lambda new_segment, old_segment: new_segment.width == old_segment.width,
        lambda new_segment, old_segment: True,
    ]
    matches: dict[int, int] = {}
    for is_match, new_index, old_index in product(criteria, range(len(new)), range(len(old))):
        are_unmatched = new_index not in matches and old_index not in matches.values()
        if are_unmatched and is_match(new[new_index], old[old_index]):
            matches[new_index] = old_index

    new_starts = list(accumulate((segment.width for segment in new), initial=0))
    old_starts = list(accumulate((segment.width for segment in old), initial=0))
    new_channels: list[int] = []
    old_channels: list[int] = []
    gains: list[float] = []
    for new_index, old_index in sorted(matches.items()):
        width = min(new[new_index].width, old[old_index].width)
        new_channels += range(new_starts[new_index], new_starts[new_index] + width)
        old_channels += range(old_starts[old_index], old_starts[old_index] + width)
        gains += [new[new_index].gain] * width
    return IndexMap(new_channels, old_channels, gains)


def _transferable_tensors(module: Block) -> dict[str, Tensor]:
    """Return a module's direct parameters and buffers, but for anchors and grids, which the plan sets itself."""
    tensors = {**module._parameters, **module._buffers}
    skipped = ("anchors", *CACHED_GRIDS)
    return {name: tensor for name, tensor in tensors.items() if tensor is not None and name not in skipped}


def _find_filter_dimension(module: Block, name: str, tensor: Tensor) -> int | None:
    """Return the dimension of a module's tensor that has its outputs, or None unless it is the weight."""
    if name != "weight" or tensor.ndim == 0:
        return None
    is_ungrouped_transposed = is_convolution(module) and module.transposed and module.groups == 1
    return 1 if is_ungrouped_transposed else 0


class TensorMatcher:
    """Finds the source of each tensor of the paired modules.

    Attributes:
        sources: The source of each new tensor that has one, by that tensor's name.
        old_name_of: The name of the old module for each paired new one.
    """

    def __init__(
        self, weights: Weights, pairs: Sequence[ModulePair], old_trace: ChannelTrace, new_trace: ChannelTrace
    ) -> None:
        self._weights = weights
        self._old_trace = old_trace
        self._new_trace = new_trace
        self._pairs = {pair.new_name: pair for pair in pairs}
        self.old_name_of = {NO_PRODUCER: NO_PRODUCER} | {pair.new_name: pair.old_name for pair in pairs}
        self.sources = {name: source for pair in pairs for name, source in self._match_tensors(pair)}
        for pair in pairs:
            self._undo_input_gains(pair)

    def _match_tensors(self, pair: ModulePair) -> Iterator[tuple[str, TensorSource]]:
        if is_convolution(pair.new) != is_convolution(pair.old):
            return
        old_tensors = _transferable_tensors(pair.old)
        for name, new in _transferable_tensors(pair.new).items():
            old_name = str(pair.listed_levels[int(name)].old_level) if pair.listed_levels else name
            old = old_tensors.get(old_name)
            if old is None or old.ndim != new.ndim:
                continue
            if source := self._match_tensor(pair, old_name, new, old):
                yield f"{pair.new_name}.{name}", source

    def _match_tensor(self, pair: ModulePair, name: str, new: Tensor, old: Tensor) -> TensorSource | None:
        """Return how `new` is made from the old module's tensor `name`, or None if their groups do not allow it."""
        module = pair.new
        is_kernel = is_convolution(module) and name == "weight"
        convert_stem = pair.convert_stem if is_kernel else None
        old_shape = convert_stem(old).shape if convert_stem else old.shape
        index_maps = [
            IndexMap.by_position(new_size, old_size, is_centred=is_kernel and dimension > 1)
            for dimension, (new_size, old_size) in enumerate(zip(new.shape, old_shape, strict=True))
        ]

        if is_kernel and not (is_depthwise(module) and is_depthwise(pair.old)):
            if module.groups == pair.old.groups == 1:
                input_dimension = 0 if module.transposed else 1
                index_maps[input_dimension] = self._align_inputs(pair) or index_maps[input_dimension]
            elif module.groups != pair.old.groups or new.shape[:2] != old_shape[:2]:
                return None
        elif index_maps and (is_depthwise(module) or has_running_stats(module)):
            # Such a module has an entry for each of its input channels. It leaves their gains to its consumers.
            channels = self._align_inputs(pair) or index_maps[0]
            index_maps[0] = channels._replace(gains=None)
        if pair.level and is_convolution(module) and self._weights.trained.head.is_anchored:
            index_maps[0] = self._align_anchor_rows(pair.level, len(new), len(old)) or index_maps[0]

        return TensorSource(
            old_name=f"{pair.old_name}.{name}",
            old_shape=old.shape,
            new_shape=new.shape,
            index_maps=index_maps,
            filter_dimension=_find_filter_dimension(module, name, new),
            convert_stem=convert_stem,
        )

    def _align_inputs(self, pair: ModulePair) -> IndexMap | None:
        """Map the input channels of the two modules by their producers, if both were traced."""
        old = self._old_trace.inputs.get(pair.old_name)
        new = self._new_trace.inputs.get(pair.new_name)
        if not old or not new or pair.convert_stem:
            return None
        return align_channels(new, old, self.old_name_of)

    def _align_anchor_rows(self, level: LevelMatch, new_size: int, old_size: int) -> IndexMap | None:
        """Map a dimension that has the same number of rows for each anchor, or return None if this one does not."""
        rows_per_anchor, remainder = divmod(new_size, len(level.old_anchors))
        if remainder or old_size != self._weights.trained.head.candidates_per_cell * rows_per_anchor:
            return None
        rows = IndexMap([], [])
        for new_anchor, old_anchor in level.kept_anchors.items():
            rows.new.extend(range(new_anchor * rows_per_anchor, (new_anchor + 1) * rows_per_anchor))
            rows.old.extend(range(old_anchor * rows_per_anchor, (old_anchor + 1) * rows_per_anchor))
        return rows

    def _undo_input_gains(self, pair: ModulePair) -> None:
        """Make a consumer compensate for the gains of its inputs, as where a new gate starts half open."""
        kernel_name = f"{pair.new_name}.weight"
        kernel = self.sources.get(kernel_name)
        if kernel is None:
            return
        for dimension, index_map in enumerate(kernel.index_maps):
            gains = index_map.gains
            if not gains or set(gains) == {1}:
                continue
            is_uniform = len(set(gains)) == 1
            if is_uniform and self._try_rescaling_norm(pair, gains[0]):
                continue
            trailing_ones = [1] * (3 - dimension)
            self.sources[kernel_name] = replace(kernel, scale=1 / torch.tensor(gains).view(-1, *trailing_ones))

    def _try_rescaling_norm(self, conv: ModulePair, gain: float) -> bool:
        """Absorb a gain in a Conv's BatchNorm statistics, so that no parameter changes. Return whether it can."""
        block_name, _, attribute = conv.new_name.rpartition(".")
        norm = self._pairs.get(f"{block_name}.bn")
        if attribute != "conv" or norm is None or conv.new.bias is not None:
            return False
        mean_name = f"{norm.new_name}.running_mean"
        variance_name = f"{norm.new_name}.running_var"
        if variance_name not in self.sources:
            return False
        offset = norm.old.eps * (gain**2 - 1)  # so that new variance + eps = gain² · (old variance + eps)
        for network in self._weights:
            least_variance = float(network.root.get_submodule(norm.old_name).running_var.min())
            if gain**2 * least_variance + offset < 0:
                return False
        self.sources[mean_name] = replace(self.sources[mean_name], scale=gain)
        self.sources[variance_name] = replace(self.sources[variance_name], scale=gain**2, offset=offset)
        return True
