"""Whether a file's Focus stacks its pixel phases as stock's does. The order is in its code, which the file lacks.

The weights tell: a trained kernel is smooth only when its phases are interleaved in their true order.
"""

import math
from collections.abc import Iterator
from itertools import permutations
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.model import one_class
from yolosurgery.model.network import Network
from yolosurgery.nn.block import Block, class_name, class_path, pair
from yolosurgery.nn.convs import CONV, PHASES, Focus
from yolosurgery.nn.standin import StandIn
from yolosurgery.nn.stock import KINDS, foreign_parts, kind_of
from yolosurgery.nn.torch_layers import Conv2d

LEAST_LEAD = 0.05  # barely trained stems reach 4% in a wrong order; trained ones lead by 9% or more in the true one
DEVIATIONS = 4.5  # how far the smoothest order must stand out from the rest: a small random kernel leads by chance

# What stock's constructors, training scripts and loaders leave on a model, and what its yamls hold.
_ROOT_STATE = {
    *vars(torch.nn.Module()),
    *("save", "stride", "names", "nc", "inplace", "yaml", "yaml_file", "md", "hyp", "gr", "class_weights"),
    *("transforms", "task", "args", "pt_path", "total_ops", "total_params", one_class.MARK),
}
_YAML_KEYS = {
    *("nc", "ch", "anchors", "backbone", "head", "depth_multiple", "width_multiple", "channel_multiple"),
    *("activation", "names", "freeze_renumbered"),
}
_FOCUS_ARGUMENTS = 6


class Order(NamedTuple):
    phases: tuple[tuple[int, int], ...]
    by_channel: bool  # each channel's four phases are adjacent, as pixel_unshuffle leaves them

    def __str__(self) -> str:
        offsets = ", ".join(f"({row},{column})" for row, column in self.phases)
        return f"{offsets} within each channel" if self.by_channel else offsets


STOCK = Order(PHASES, False)


class Smoothness(NamedTuple):
    rival: Order  # the smoothest order but stock's
    lead: float  # how much smoother stock's is than that, as a share of the rougher one; negative if it is rougher
    is_telling: bool


def roughness(weight: Tensor) -> dict[Order, float]:
    """For each order, the squared differences between neighbours in the kernel it gives, each filter normalised."""
    filters, channels, (rows, columns) = len(weight), weight.shape[1] // 4, weight.shape[2:]
    unit = torch.nn.functional.normalize(weight.detach().cpu().float().flatten(1)).view(weight.shape)
    groupings = {False: unit.unflatten(1, (4, channels)).unbind(1)}
    if channels > 1:
        groupings[True] = unit.unflatten(1, (channels, 4)).unbind(2)
    kernel, found = unit.new_zeros(filters, channels, 2 * rows, 2 * columns), {}
    for by_channel, groups in groupings.items():
        for phases in permutations(PHASES):
            for (row, column), group in zip(phases, groups, strict=True):
                kernel[..., row::2, column::2] = group
            found[Order(phases, by_channel)] = sum(float(kernel.diff(dim=side).square().sum()) for side in (2, 3))
    return found


def weigh(weight: Tensor) -> Smoothness:
    """What a Focus's kernel says. Zeros and NaN say nothing."""
    others = roughness(weight)
    smoothest, usual = min(others.values()), median(others.values())
    stock = others.pop(STOCK)
    rival = min(others, key=others.__getitem__)
    rougher = max(stock, others[rival])
    lead = (others[rival] - stock) / rougher if rougher > 0 else 0.0
    # With random weights, an order's roughness varies by 1 / sqrt(pairs of neighbours) of itself.
    rows, columns = (2 * side for side in weight.shape[2:])
    neighbours = len(weight) * (weight.shape[1] // 4) * (2 * rows * columns - rows - columns)
    is_trained = smoothest < usual * (1 - DEVIATIONS / math.sqrt(neighbours))
    return Smoothness(rival, lead, is_trained and abs(lead) >= LEAST_LEAD)


def _has_neighbours(focus: Block) -> bool:
    """Whether its kernel's taps are adjacent pixels, and each filter sees every phase."""
    conv = focus.conv._modules.get("conv")
    if conv is None or kind_of(conv) is not Conv2d:
        return False
    return conv.groups == 1 and pair(conv.dilation) == (1, 1) and conv.in_channels % 4 == 0


def _signs_of_a_fork(network: Network) -> Iterator[str]:
    if not network.is_wired:
        yield f"its root class {'.'.join(class_path(network.root))} is not stock"
    for index, layer in enumerate(network.layers):
        for part, _ in foreign_parts(layer):
            # Stock code can build any of torch's modules, and any of its own activations.
            act = part._modules.get("act") if CONV(part) else None
            odd = act if act is not None and kind_of(act) is None else part
            if not class_path(odd)[0].startswith(("torch.", "utils.activations")):
                yield f"the {class_name(odd)} of layer {index} is not stock"
    if network.is_ultralytics_own:  # the package adds attributes and yaml keys from one version to the next
        return
    for name in sorted(map(str, vars(network.root).keys() - _ROOT_STATE)):
        yield f"the model holds `{name}`, which stock's does not"
    config = network.yaml or {}
    for key in sorted(map(str, config.keys() - _YAML_KEYS)):
        yield f"its yaml has `{key}`, which stock does not read"
    sections = [rows for rows in (config.get("backbone"), config.get("head")) if isinstance(rows, list)]
    for index, row in enumerate(row for rows in sections for row in rows):
        if not isinstance(row, list | tuple) or len(row) != 4 or not isinstance(row[2], str):
            yield f"row {index} of its yaml is not of stock's form"
        elif row[2] not in [kind.name for kind in KINDS] and not row[2].startswith(("nn.", "torch.nn.")):
            yield f"row {index} of its yaml names {row[2][:40]}"
        elif row[2] == "Focus" and isinstance(row[3], list) and len(row[3]) > _FOCUS_ARGUMENTS:
            yield f"row {index} of its yaml gives Focus more arguments than stock's takes"


def focus_order_doubt(network: Network) -> str | None:
    """Why this file's Focus cannot be taken for stock's without the code that trained it, or None.

    A live model's Focus runs its own code, so it is never in doubt.
    """
    found: list[tuple[int, Block]] = [
        (index, part)
        for index, layer in enumerate(network.layers)
        for part in layer.modules()
        if isinstance(part, StandIn) and kind_of(part) is Focus
    ]
    # They share one class, so the first with something to say speaks for all. The stem sees pixels, and says most.
    for index, focus in found:
        if not _has_neighbours(focus):
            continue
        rival, lead, is_telling = weigh(focus.conv.conv.weight)
        if is_telling and lead > 0:
            return None
        if is_telling:
            return (
                f"The Focus of layer {index} seems to come from a fork that stacks its pixel phases in another order: "
                f"its kernel is {-lead:.0%} smoother in the order {rival} than in stock's {STOCK}."
            )
    if found and (sign := next(_signs_of_a_fork(network), None)):
        return (
            f"The weights of the Focus of layer {found[0][0]} do not show in which order it stacks its pixel phases, "
            f"and the file may come from a fork that changed it: {sign}."
        )
    return None
