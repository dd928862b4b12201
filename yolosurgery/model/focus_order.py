"""Whether a file's Focus stacks its pixel phases as stock's does. The order is in its code, which the file lacks.

The weights tell: a trained kernel is smooth only when its phases are interleaved in their true order.
"""

import math
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.model.network import Network
from yolosurgery.model.origin import sign_of_a_fork
from yolosurgery.nn.block import Block, pair
from yolosurgery.nn.convs import Focus
from yolosurgery.nn.phases import ORDERS, STOCK_ORDER, Order
from yolosurgery.nn.standin import StandIn
from yolosurgery.nn.stock import as_stock, kind_of
from yolosurgery.nn.torch_layers import Conv2d

LEAST_LEAD = 0.05  # barely trained stems reach 4% in a wrong order; trained ones lead by 9% or more in the true one
DEVIATIONS = 4.5  # how far the smoothest order must stand out from the rest: a small random kernel leads by chance


class Smoothness(NamedTuple):
    rival: Order  # the smoothest order but the supposed one
    lead: float  # how much smoother the supposed one is, as a share of the rougher one; negative if it is rougher
    is_telling: bool


def roughness(weight: Tensor) -> dict[Order, float]:
    """For each order, the squared differences between neighbours in the kernel it gives, each filter normalised."""
    unit = torch.nn.functional.normalize(weight.detach().cpu().float().flatten(1)).view(weight.shape)
    kernels = {order: order.interleaved(unit) for order in ORDERS if weight.shape[1] > 4 or not order.by_channel}
    return {order: sum(float(k.diff(dim=side).square().sum()) for side in (2, 3)) for order, k in kernels.items()}


def weigh(weight: Tensor, supposed: Order = STOCK_ORDER) -> Smoothness:
    """What a Focus's kernel says. Zeros and NaN say nothing."""
    others = roughness(weight)
    smoothest, usual = min(others.values()), median(others.values())
    own = others.get(supposed, smoothest)
    others.pop(supposed, None)
    rival = min(others, key=others.__getitem__)
    rougher = max(own, others[rival])
    lead = (others[rival] - own) / rougher if rougher > 0 else 0.0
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


def check_code_trained_it(network: Network) -> None:
    """A live Focus has the order of the code that loaded it, which may not be the code that trained it."""
    stem = as_stock(network.layers[0])
    if network.is_from_file or not isinstance(stem, Focus) or not _has_neighbours(stem.module):
        return
    rival, lead, is_telling = weigh(stem.conv.conv.weight, stem.order)
    if is_telling and lead < 0:
        raise RequestError(
            f"The Focus in {flag('--repo')} stacks its pixel phases in the order {stem.order}, but the weights seem "
            f"to be trained in {rival}. Name the code that trained them. If this is it, give our Python API the live "
            "model."
        )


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
                f"its kernel is {-lead:.0%} smoother in the order {rival} than in stock's {STOCK_ORDER}."
            )
    if found and (sign := sign_of_a_fork(network)):
        return (
            f"The weights of the Focus of layer {found[0][0]} do not show in which order it stacks its pixel phases, "
            f"and the file may come from a fork that changed it: {sign}."
        )
    return None
