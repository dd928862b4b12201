"""Checking that a Focus stacks its pixel phases in the order that it was trained with.

The order is in its code, which a file lacks. But the weights show it: a trained kernel is smooth only when its
phases are interleaved in their true order.
"""

import math
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.model.network import Network
from yolosurgery.model.origin import find_fork_sign
from yolosurgery.nn.block import Block, as_pair
from yolosurgery.nn.convs import Focus
from yolosurgery.nn.phases import ORDERS, STOCK_ORDER, PhaseOrder
from yolosurgery.nn.standin import StandIn
from yolosurgery.nn.stock import as_stock, kind_of
from yolosurgery.nn.torch_layers import Conv2d

# Barely trained stems reach a margin of 4% in a wrong order; trained ones have 9% or more in the true one.
_MIN_MARGIN = 0.05
# The standard deviations by which the smoothest order must beat the median: a small random kernel wins by chance.
_MIN_Z_SCORE = 4.5


class OrderEvidence(NamedTuple):
    """What the smoothness of a Focus's kernel says about an assumed phase order."""

    alternative: PhaseOrder  # the smoothest of the other orders
    margin: float  # how much smoother the assumed order is, as a fraction of the rougher one; negative if it is rougher
    is_conclusive: bool


def _roughness(kernel: Tensor) -> float:
    """Return the sum of squared differences between adjacent taps."""
    return sum(float(kernel.diff(dim=dim).square().sum()) for dim in (2, 3))


def roughness_by_order(weight: Tensor) -> dict[PhaseOrder, float]:
    """Return the roughness of the full-resolution kernel that each order makes of a Focus's weight.

    `weight` is (filters, 4 × channels, height, width). Each filter is normalised first.
    """
    normalised = torch.nn.functional.normalize(weight.detach().cpu().float().flatten(1)).view(weight.shape)
    has_several_channels = weight.shape[1] > 4  # with one, grouping by channel gives the same orders again
    orders = [order for order in ORDERS if has_several_channels or not order.by_channel]
    return {order: _roughness(order.depth_to_space(normalised)) for order in orders}


def _count_adjacent_taps(weight: Tensor) -> int:
    """Return the number of pairs of adjacent taps in the full-resolution kernel."""
    filters, stacked_channels, half_height, half_width = weight.shape
    height = 2 * half_height
    width = 2 * half_width
    return filters * (stacked_channels // 4) * (2 * height * width - height - width)


def assess_order(weight: Tensor, assumed: PhaseOrder = STOCK_ORDER) -> OrderEvidence:
    """Compare the assumed order with the best other one. Random, zero and NaN weights are inconclusive."""
    roughness = roughness_by_order(weight)
    lowest = min(roughness.values())
    typical = median(roughness.values())
    assumed_roughness = roughness.pop(assumed, lowest)
    alternative = min(roughness, key=roughness.__getitem__)

    rougher = max(assumed_roughness, roughness[alternative])
    margin = (roughness[alternative] - assumed_roughness) / rougher if rougher > 0 else 0.0
    # With random weights, an order's roughness has a relative standard deviation of 1 / sqrt(adjacent taps).
    is_trained = lowest < typical * (1 - _MIN_Z_SCORE / math.sqrt(_count_adjacent_taps(weight)))
    return OrderEvidence(alternative, margin, is_conclusive=is_trained and abs(margin) >= _MIN_MARGIN)


def _can_be_assessed(focus: Block) -> bool:
    """Return whether the kernel's taps are adjacent pixels, and each filter sees every phase."""
    conv = focus.conv._modules.get("conv")
    if conv is None or kind_of(conv) is not Conv2d:
        return False
    return conv.groups == 1 and as_pair(conv.dilation) == (1, 1) and conv.in_channels % 4 == 0


def check_live_focus_order(network: Network) -> None:
    """Raise RequestError if a live model's Focus stem was trained in another order than its code has.

    It has the order of the code that loaded it, which may not be the code that trained it.
    """
    stem = as_stock(network.layers[0])
    if network.is_from_file or not isinstance(stem, Focus) or not _can_be_assessed(stem.module):
        return
    evidence = assess_order(stem.conv.conv.weight, stem.order)
    if evidence.is_conclusive and evidence.margin < 0:
        raise RequestError(
            f"The Focus in {flag('--repo')} stacks its pixel phases in the order {stem.order}, but the weights seem "
            f"to be trained in {evidence.alternative}. Name the code that trained them. If this is it, give our "
            "Python API the live model."
        )


def find_focus_order_problem(network: Network) -> str | None:
    """Return why a file's Focus cannot be taken for stock's without the code that trained it, or None if it can.

    A live model's Focus runs its own code, so it is never in doubt.
    """
    focuses: list[tuple[int, Block]] = [
        (index, part)
        for index, layer in enumerate(network.layers)
        for part in layer.modules()
        if isinstance(part, StandIn) and kind_of(part) is Focus
    ]
    if not focuses:
        return None

    # They share one class, so the first conclusive one decides for all. The stem sees pixels, and shows the most.
    for index, focus in focuses:
        if not _can_be_assessed(focus):
            continue
        evidence = assess_order(focus.conv.conv.weight)
        if not evidence.is_conclusive:
            continue
        if evidence.margin > 0:
            return None
        return (
            f"The Focus of layer {index} seems to come from a fork that stacks its pixel phases in another order: "
            f"its kernel is {-evidence.margin:.0%} smoother in the order {evidence.alternative} than in stock's "
            f"{STOCK_ORDER}."
        )

    sign = find_fork_sign(network)
    if sign is None:
        return None
    first_index, _ = focuses[0]
    return (
        f"The weights of the Focus of layer {first_index} do not show in which order it stacks its pixel phases, "
        f"and the file may come from a fork that changed it: {sign}."
    )
