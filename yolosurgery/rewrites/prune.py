"""Whole channels removed, so that the model does less work and its yaml is still a stock one.

No identity holds. Every layer that makes or reads a dropped channel changes, all in one edit.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.graph.edit import Edit, Outcome, Site
from yolosurgery.graph.maker import Derived, Maker
from yolosurgery.model.copies import clone
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.nn.block import Block, layer_name, members, norm_of
from yolosurgery.nn.convs import folded
from yolosurgery.nn.stock import as_stock
from yolosurgery.results import LayerWidths
from yolosurgery.rewrites.narrowing import PruningPlanner, Rank, Ranking, Selection, Tap


def why_not(network: Network, has_weights: bool) -> str | None:
    if not has_weights:
        return "it chooses channels by their weights, and a yaml has none. Lower its width_multiple instead"
    if unknown := network.unknown_parts():
        return f"we cannot follow the channels through {unknown[0]}. {network.way_to_run}"
    return None


def rounded_down(share: float) -> float:
    return math.floor(share * 100) / 100


def layers_of(modules: Iterable[str]) -> list[int]:
    return sorted({int(name.split(".")[1]) for name in modules})


def by_weights(network: Network, makers: Sequence[str], taps: Sequence[Tap]) -> Ranking:
    """With no photos: a channel's BatchNorm scale, times its share of each kernel that reads it."""

    def with_norm(name: str) -> tuple[Block, Block | None]:
        holder, _, child = name.rpartition(".")
        return network.root.get_submodule(name), norm_of(
            network.root.get_submodule(holder)
        ) if child == "conv" else None

    norms = filter(None, (with_norm(name)[1] for name in makers))
    spread = sum(norm.weight.detach().cpu().double().square() for norm in norms) + torch.tensor(1e-6)
    harm = torch.zeros(with_norm(makers[0])[0].out_channels, dtype=torch.float64)
    for tap in taps:
        energy = spread * folded(*with_norm(tap.reader))[0].cpu().square().sum((0, 2, 3))[tap.lanes]
        harm += energy / energy.sum().clamp(min=1e-30)
    return Ranking(*reversed(harm.sort(stable=True)))


def select(network: Network, share: float, has_weights: bool, rank: Rank | None = None) -> Selection:
    if reason := why_not(network, has_weights):
        raise RequestError(f"{flag('--prune')} cannot be applied: {reason}.")
    narrowing = PruningPlanner(network)
    if share > (most := narrowing.most):
        advice = f"The most is {flag('--prune', rounded_down(most))}" if most >= 0.01 else "It has nothing to prune"
        raise RequestError(
            f"{flag('--prune', share)} cannot be reached: a stock yaml can only narrow some of this model's "
            f"widths, to a multiple of 8, and none is cut below a quarter. {advice}."
        )
    return narrowing.choose(share, rank or partial(by_weights, network))


def _narrowed(selection: Selection, index: int, make: Maker) -> list[Block]:
    layer = clone(make.layer)
    for name, part in layer.named_modules(prefix=f"model.{index}"):
        rows, columns = selection.outputs.get(name), selection.inputs.get(name)
        if rows is None and columns is None:
            continue

        def cut(tensor: Tensor, rows: Tensor | None = rows, columns: Tensor | None = columns) -> Tensor:
            tensor = tensor if rows is None else tensor[rows]
            return tensor if columns is None or tensor.ndim == 1 else tensor[:, columns]

        for key, parameter in list(part.named_parameters()):
            setattr(part, key, make.parameter(Derived((parameter,), cut)))
        if "running_var" in part._buffers:
            part.running_mean, part.running_var = cut(part.running_mean), cut(part.running_var)
            part.num_features = len(part.weight)
        else:
            part.out_channels, part.in_channels = part.weight.shape[:2]
    Head(layer).recount()
    return [layer]


def plan(site: Site, selection: Selection) -> Outcome:
    first, *others = layers_of(chain(*selection))
    if site.index != first:
        return None
    narrowed = ((site.network.root.get_submodule(name), kept) for name, kept in selection.outputs.items())
    dropped = sum(part.out_channels - len(kept) for part, kept in narrowed if isinstance(part, nn.Conv2d))
    before = sum(part.out_channels for part in site.network.root.modules() if isinstance(part, nn.Conv2d))
    summary = f"{before:,} channels", f"{before - dropped:,}"
    readers = {index: partial(_narrowed, selection, index) for index in others}
    return Edit(partial(_narrowed, selection, first), readers=readers, summary=summary)


def widths(before: Network, after: Network) -> list[LayerWidths]:
    """Of each layer that has any to prune."""

    def of(layer: Block) -> list[int]:
        block = as_stock(members(layer)[0])
        return [convs[-1].out_channels for convs in (block.free_widths() if block else ()) if convs[-1] is not None]

    each = enumerate(zip(before.layers, after.layers, strict=True))
    return [LayerWidths(index, layer_name(old), of(old), of(new)) for index, (old, new) in each if of(old)]
