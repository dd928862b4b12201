"""C3 as stock Conv, Bottleneck and Conv rows with no branch, computing the same.

C3 is cv3(cat(m(cv1 x), cv2 x)). The first Conv stacks cv1 and cv2 into main lanes and bypass lanes b.
Main lanes keep their weights and read only main lanes, and b travels beside them:

1. With shortcuts the residual carries b, so the 3×3 outputs zero on those lanes. This needs act(0) = 0.
2. Without, b has to pass each activation. act(b) − act(−b) is b for SiLU, GELU and Hardswish and
   (1 + slope)·b for LeakyReLU, so both are carried and the next convolution subtracts them.
   ReLU leaves its own output as it is, so there one copy is enough.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from yolosurgery.graph.edit import Edit, Outcome, Refusal, Site
from yolosurgery.graph.maker import Maker
from yolosurgery.model.copies import eval_copy
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block, ConvBlock, norm_of, repeated, round_up
from yolosurgery.nn.bottlenecks import Bottleneck
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.yolo_activations import is_activation
from yolosurgery.options import RewriteOptions
from yolosurgery.rewrites.c3 import for_chosen_c3
from yolosurgery.rewrites.lanes import Lanes, reading_lanes, span, why_not_plain

_POINTS = torch.linspace(-50, 50, 1001, dtype=torch.float64, device="cpu")


def _function(act: Block) -> Callable[[Tensor], Tensor]:
    """In fp64, of values in any shape."""
    copy = eval_copy(act, dtype=torch.float64)
    return lambda values: copy(values.reshape(-1, 1).clone()).detach().view(values.shape)


def _passage(act: Block) -> tuple[tuple[int, ...], float] | None:
    """The sign of each copy of b that has to pass this activation, and the gain that makes their sum b again."""
    function = _function(act)
    if torch.equal(function(function(_POINTS)), function(_POINTS)):
        return (1,), 1.0
    difference = function(_POINTS) - function(-_POINTS)
    slope = float(difference[-1] / _POINTS[-1])
    return ((1, -1), 1 / slope) if slope > 0.1 and torch.allclose(difference, slope * _POINTS, 0, 1e-7) else None


def _bypass_statistics(conv: ConvBlock) -> tuple[Tensor, Tensor]:
    """The mean and variance of a Conv's output if its BatchNorm's input is Gaussian, by quadrature."""
    norm = norm_of(conv)
    if norm is None:
        return torch.zeros(0), torch.zeros(0)
    scale, shift, variance = (t.detach().cpu().double()[:, None] for t in (norm.weight, norm.bias, norm.running_var))
    points = torch.linspace(-6, 6, 121, dtype=torch.float64, device="cpu")
    chances = (-(points**2) / 2).softmax(0)
    values = _function(conv.act)(shift + scale * (variance / (variance + norm.eps)).sqrt() * points)
    mean = values @ chances
    return mean, (values - mean[:, None]) ** 2 @ chances


def _build(make: Maker) -> list[Block]:
    block = make.layer
    has_shortcuts = bool(block.m[0].add)
    main = max(conv.conv.out_channels for conv in (block.cv1, *conv_blocks(block.m)))
    bypass = block.cv2.conv.out_channels
    signs, gain = (not has_shortcuts and _passage(block.cv1.act)) or ((1,), 1.0)
    copies = [(main + n * bypass, sign) for n, sign in enumerate(signs)]  # the first lane and the sign of each
    width = round_up(main + len(copies) * bypass)
    mean, variance = _bypass_statistics(block.cv2)

    entry = Lanes(make, block.cv1, width, block.cv1.conv.in_channels)
    entry.take(0, block.cv1)
    entry.take(main, block.cv2)
    first = entry.build()

    held, bottlenecks = copies[:1], []  # the lanes whose signed sum is b
    for unit in block.m:
        convs = {}
        for name, kernel in (("cv1", 1), ("cv2", 3)):
            lanes = Lanes(make, getattr(unit, name), width, width, kernel)
            lanes.take(0, getattr(unit, name))
            if not has_shortcuts:  # case 2
                for start, sign in copies:
                    reads = [(source, sign * its_sign) for source, its_sign in held]
                    lanes.pass_through(span(start, bypass), reads, (sign * mean, variance), gain)
                held = copies
            elif name == "cv2":  # case 1
                lanes.silence(span(main, bypass))
            convs[name] = lanes.build()
        bottlenecks.append(make.block(Bottleneck, **convs, add=has_shortcuts))

    outputs = block.m[-1].cv2.conv.out_channels
    pieces = [(0, span(0, outputs), 1), *((start, span(outputs, bypass), sign) for start, sign in copies)]
    return [first, repeated(bottlenecks), reading_lanes(make, block.cv3, width, pieces)]


def _why_not(block: Block) -> str | None:
    inner = [(conv, kernel) for unit in block.m for conv, kernel in ((unit.cv1, 1), (unit.cv2, 3))]
    for conv, kernel in ((block.cv1, 1), (block.cv2, 1), (block.cv3, 1), *inner):
        if reason := why_not_plain(conv, kernel):
            return reason
    merged = [block.cv1, block.cv2, *(conv for conv, _ in inner)]
    activations = {Activation.of(conv.act) for conv in merged}
    if len(activations) > 1:
        return f"it mixes the activations {' and '.join(sorted(map(str, activations)))}, and a Conv has only one"
    if len({(getattr(norm_of(conv), "eps", None), conv.conv.bias is None) for conv in merged}) > 1:
        return "its convolutions differ in BatchNorm eps or in being fused, so they cannot be stacked"
    if len({bool(unit.add) for unit in block.m}) > 1:
        return "only some of its bottlenecks have a shortcut"
    (activation,) = activations
    if not all(activation.is_pointwise and is_activation(conv.act) for conv in merged):
        return f"its activation {activation} is not known to treat every channel alike, which the wider Convs need"
    if not all(torch.equal(_function(conv.act)(_POINTS), _function(block.cv1.act)(_POINTS)) for conv in merged):
        return f"its Convs have each learned another {activation}, and a Conv has only one"
    if block.m[0].add and _function(block.cv1.act)(_POINTS.new_zeros(1)) != 0:
        return f"its activation {activation} is not zero at zero, which the channels that bypass its bottlenecks need"
    if not block.m[0].add and not _passage(block.cv1.act):
        return (
            f"it has no shortcuts, and its activation {activation} cannot pass a value through unchanged "
            "(SiLU, GELU, Hardswish and the ReLUs can). --layers can choose the blocks that have shortcuts"
        )
    return None


def _plan(site: Site) -> Outcome:
    reason = next(filter(None, map(_why_not, site.versions)), None)
    return Refusal(reason) if reason else Edit(_build, becomes=3)


def plan(site: Site, options: RewriteOptions) -> Outcome:
    return for_chosen_c3(site, options, _plan)
