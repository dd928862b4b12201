"""--prune: remove whole channels and bottlenecks, so that the model is faster and its yaml is still a stock one.

No identity holds. Every layer that produces or consumes a dropped channel changes, all in one edit.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from yolosurgery.errors import RequestError, format_count
from yolosurgery.flags import flag
from yolosurgery.graph.edit import Edit, NonStockRefusal, Outcome, Refusal, Site
from yolosurgery.graph.maker import Derived, Maker
from yolosurgery.model.copies import clone
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.nn.block import Block, batch_norm_of, layer_blocks, layer_name
from yolosurgery.nn.convs import fuse_conv_bn
from yolosurgery.nn.stock import as_stock
from yolosurgery.nn.torch_layers import batch_norms_in
from yolosurgery.options import RewriteOptions
from yolosurgery.results import LayerWidths
from yolosurgery.rewrites.pruning_planner import Importance, PruningPlanner, Ranking, Selection
from yolosurgery.rewrites.pruning_space import Consumer, PruningSpace

_LAST_RESORT = 1e9  # an importance above that of all channels together


def refuse_model(network: Network, has_weights: bool) -> Refusal | None:
    """Return a refusal if this model cannot be pruned at all."""
    if not has_weights:
        return Refusal("it chooses channels by their weights, and a yaml has none", "Lower its width_multiple instead")
    if unknown := network.describe_non_stock():
        return NonStockRefusal(f"we cannot follow the channels through {unknown[0]}", network.run_advice)
    return None


def floor_to_percent(fraction: float) -> float:
    """Round a fraction down to two decimals, so that a limit that we print can be reached."""
    return math.floor(fraction * 100) / 100


def find_layers(module_names: Iterable[str]) -> list[int]:
    """Return the sorted indices of the layers that hold these modules, whose names start with "model.INDEX"."""
    return sorted({int(name.split(".")[1]) for name in module_names})


def _norm_after(network: Network, conv_name: str) -> Block | None:
    """Return the BatchNorm that follows a convolution in its Conv block, if there is one."""
    parent_name, _, attribute = conv_name.rpartition(".")
    return batch_norm_of(network.root.get_submodule(parent_name)) if attribute == "conv" else None


class WeightImportance:
    """What the weights alone say of each part's importance, for pruning with no images."""

    knows_bottlenecks = False

    def __init__(self, network: Network) -> None:
        self._network = network

    def rank_channels(self, producers: Sequence[str], consumers: Sequence[Consumer]) -> Ranking:
        """Rank channels by their BatchNorm scale, times their fraction of each consumer's kernel."""
        network = self._network
        producer_norms = [norm for name in producers if (norm := _norm_after(network, name)) is not None]
        variances = sum(norm.weight.detach().cpu().double().square() for norm in producer_norms) + torch.tensor(1e-6)
        width = network.root.get_submodule(producers[0]).out_channels
        importance = torch.zeros(width, dtype=torch.float64)
        for name, channels in consumers:
            fused_weight, _ = fuse_conv_bn(network.root.get_submodule(name), _norm_after(network, name))
            energy = variances * fused_weight.cpu().square().sum((0, 2, 3))[channels]
            importance += energy / energy.sum().clamp(min=1e-30)
        ascending = importance.sort(stable=True)
        return Ranking(order=ascending.indices, importance=ascending.values)

    def cost_of_depth(self, stack: str, depth: int) -> float:
        """Return a cost above that of any channels, since the weights do not show what a bottleneck adds."""
        return _LAST_RESORT * (len(self._network.root.get_submodule(stack)) - depth)


def select(
    network: Network, options: RewriteOptions, has_weights: bool, importance: Importance | None = None
) -> Selection:
    """Choose what to keep so that --prune's fraction of the MACs goes. Without `importance`, the weights decide."""
    if refusal := refuse_model(network, has_weights):
        raise RequestError(f"{flag('--prune')} cannot be applied: {refusal.message}.")
    assert options.prune
    space = PruningSpace(network, options.prune_only)
    limit = space.max_fraction
    if options.prune > limit:
        advice = (
            f"The most is {flag('--prune', floor_to_percent(limit))}" if limit >= 0.01 else "It has nothing to prune"
        )
        raise RequestError(
            f"{flag('--prune', options.prune)} cannot be reached: a stock yaml can only narrow some of this model's "
            f"widths, to a multiple of 8. None is cut below a quarter, and each block keeps a bottleneck. {advice}."
        )
    planner = PruningPlanner(space, importance or WeightImportance(network), options.prices)
    return planner.select(planner.choose_architecture(options.prune))


def _keep_channels(kept_outputs: Tensor | None, kept_inputs: Tensor | None, tensor: Tensor) -> Tensor:
    """Index a kernel (outputs, inputs, height, width) or a vector (outputs). None keeps all."""
    if kept_outputs is not None:
        tensor = tensor[kept_outputs]
    if kept_inputs is not None and tensor.ndim > 1:
        tensor = tensor[:, kept_inputs]
    return tensor


def _build(selection: Selection, index: int, make: Maker) -> list[Block]:
    layer = clone(make.layer)
    batch_norms = set(batch_norms_in(layer))
    for module_name, module in layer.named_modules(prefix=f"model.{index}"):
        kept_outputs = selection.outputs.get(module_name)
        kept_inputs = selection.inputs.get(module_name)
        if kept_outputs is None and kept_inputs is None:
            continue
        narrow = partial(_keep_channels, kept_outputs, kept_inputs)
        for name, parameter in list(module.named_parameters()):
            setattr(module, name, make.parameter(Derived((parameter,), narrow)))
        if module in batch_norms:
            module.running_mean = narrow(module.running_mean)
            module.running_var = narrow(module.running_var)
            module.num_features = len(module.weight)
        else:
            module.out_channels, module.in_channels = module.weight.shape[:2]
    if depth := selection.depths.get(f"model.{index}.m"):
        del layer.m[depth:]
    Head(layer).update_proto_width()
    return [layer]


def _summarise(network: Network, selection: Selection) -> tuple[str, str]:
    """Describe the number of all convolutions' output channels, before and after."""
    dropped = tuple(
        f"{stack}.{index}."
        for stack, depth in selection.depths.items()
        for index in range(depth, len(network.root.get_submodule(stack)))
    )
    convs = {name: module for name, module in network.root.named_modules() if isinstance(module, nn.Conv2d)}
    before = sum(conv.out_channels for conv in convs.values())
    after = sum(
        len(selection.outputs[name]) if name in selection.outputs else conv.out_channels
        for name, conv in convs.items()
        if not name.startswith(dropped)
    )
    fewer_bottlenecks = f", without {format_count(len(dropped), 'bottleneck')}" if dropped else ""
    return f"{before:,} channels", f"{after:,}{fewer_bottlenecks}"


def plan(site: Site, selection: Selection) -> Outcome:
    """Plan to keep only the selected channels, as one edit of the first layer that changes."""
    first, *later = find_layers([*selection.outputs, *selection.inputs, *selection.depths])
    if site.index != first:
        return None
    return Edit(
        partial(_build, selection, first),
        readers={index: partial(_build, selection, index) for index in later},
        summary=_summarise(site.network, selection),
    )


def _row_widths(layer: Block) -> list[int]:
    """Return the present value of each width that a layer's yaml row sets."""
    block = as_stock(layer_blocks(layer)[0])
    if block is None:
        return []
    last_convs = [convs[-1] for convs in block.free_widths()]
    return [conv.out_channels for conv in last_convs if conv is not None]


def _depth(layer: Block) -> int | None:
    block = as_stock(layer)
    bottlenecks = block.bottlenecks() if block else None
    return None if bottlenecks is None else len(bottlenecks)


def compare_widths(before: Network, after: Network) -> list[LayerWidths]:
    """List the widths and the bottlenecks before and after pruning, for each layer whose row sets any."""
    return [
        LayerWidths(index, layer_name(old), _row_widths(old), _row_widths(new), _depth(old), _depth(new))
        for index, (old, new) in enumerate(zip(before.layers, after.layers, strict=True))
        if _row_widths(old)
    ]
