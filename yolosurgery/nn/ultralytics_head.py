"""YOLOv5's anchor-based head, expressed in the classes of the ultralytics package and of torch alone.

ultralytics' `Detect` with `reg_max=1` takes from each level four distances, from the cell's centre to the box's sides,
and a logit for each class. We give it one level for each anchor, with branches that compute those exactly. With σ the
sigmoid, (x, y, w, h, o, c) YOLOv5's logits, and the anchor's width `a` in cells:

    left, right = ∓(2σ(x) − 1) + 2a·σ(w)², and likewise top and bottom
    logit(σ(o)·σ(c)) = o + log σ(c − softplus(o))

A GLU multiplies one half of its channels by the sigmoid of the other, so two of them give σ and σ². ultralytics'
GhostBottleneck returns `conv(x) + shortcut(x)`, and serves as the addition. Every constant is exact in fp16, and no
trained weight changes, so the head can be restored bit for bit.

This layout is a stored format: `restore` must go on reading it.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from yolosurgery.nn import family, heads
from yolosurgery.nn.block import ADAPTER_MODULE, Block, class_path, make_sequential
from yolosurgery.nn.heads import FIRST_CLASS_COLUMN, OBJECTNESS_COLUMN
from yolosurgery.nn.stock import as_stock, has_hooks

ClassFinder = Callable[[str, str], Any]  # returns the real class with this module and name, or a stand-in for it

_HEAD_MODULE = "ultralytics.nn.modules.head"
_ADDITION = ("ultralytics.nn.modules.block", "GhostBottleneck")
_INDEXING = ("ultralytics.nn.modules.conv", "Index")  # it returns `x[index]`
_OPEN_GATE = 20.0  # its sigmoid is 1 in fp32, so a GLU passes the other half unchanged
_BOX_COLUMNS = [0, 1, 2, 3]

# The channels of a box branch. A name is a logit or an earlier result, and a number is a constant.
_FIRST_GLU_INPUT: Sequence[str | float] = (1.0, 1.0, "w", "h", "x", "y", "w", "h", *[_OPEN_GATE] * 4)
_FIRST_GLU_OUTPUT = ("σ(w)", "σ(h)", "w", "h", "x", "y")
_SECOND_GLU_INPUT = (1.0, 1.0, "σ(w)", "σ(h)", "x", "y", "w", "h")  # its output is σ(x), σ(y), σ(w)², σ(h)²
_LOGITS = ("x", "y", "w", "h")


def _conv(weight: Tensor, bias: Tensor | None, like: Block | None = None) -> Block:
    """Return a frozen convolution with the stride, padding and dilation of `like`, or else a pointwise one."""
    geometry = {name: getattr(like, name) for name in ("stride", "padding", "dilation")} if like else {}
    frozen_bias = None if bias is None else nn.Parameter(bias.detach().clone(), requires_grad=False)
    frozen_weight = nn.Parameter(weight.detach().clone(), requires_grad=False)
    return family.make_conv2d(frozen_weight, frozen_bias, **geometry)


def _arrange_channels(
    weight: Tensor, bias: Tensor, names: Sequence[str], wanted: Sequence[str | float]
) -> tuple[Tensor, Tensor]:
    """Return a convolution's weight and bias for the `wanted` channels: each one of `names`, or a constant."""
    new_weight = weight.new_zeros(len(wanted), *weight.shape[1:])
    new_bias = bias.new_zeros(len(wanted))
    for channel, source in enumerate(wanted):
        if isinstance(source, str):
            new_weight[channel] = weight[names.index(source)]
            new_bias[channel] = bias[names.index(source)]
        else:
            new_bias[channel] = source
    return new_weight, new_bias


def _box_branch(weight: Tensor, bias: Tensor, like: Block, anchor: Tensor) -> Block:
    """Return the branch that gives the four distances, from the filters for x, y, w and h."""
    logits = _conv(*_arrange_channels(weight, bias, _LOGITS, _FIRST_GLU_INPUT), like)

    count = len(_FIRST_GLU_OUTPUT)
    identity = torch.eye(count).to(weight)[..., None, None]
    reorder = _conv(*_arrange_channels(identity, bias.new_zeros(count), _FIRST_GLU_OUTPUT, _SECOND_GLU_INPUT))

    sign = anchor.new_tensor([-1, -1, 1, 1])  # left, top, right, bottom
    axis = torch.eye(2).to(anchor).repeat(2, 1)
    distance_weight = torch.cat([2 * sign[:, None] * axis, 2 * anchor * axis], 1)
    distances = _conv(distance_weight[..., None, None], -sign)

    # ultralytics' trainer reads `branch[0].conv.in_channels`.
    first_layer: Any = OrderedDict(conv=logits)
    return make_sequential(nn.Sequential(first_layer), nn.GLU(1), reorder, nn.GLU(1), distances)


def _log_sigmoid(find_class: ClassFinder) -> list[Any]:
    """Return the modules that compute log σ(x), as the log-softmax of x and 0 along a new axis.

    On a CPU, that takes a third of the time of torch's LogSigmoid or Softplus, which would slow a yolov5n by a fifth.
    """
    first_axes = (slice(None),) * 3
    add_axis = family.new_module(find_class(*_INDEXING), index=(*first_axes, None))
    take_first = family.new_module(find_class(*_INDEXING), index=(*first_axes, 0))
    return [add_axis, nn.ZeroPad2d((0, 0, 0, 1)), nn.LogSoftmax(3), take_first]


def _score_branch(weight: Tensor, bias: Tensor, like: Block, find_class: ClassFinder) -> Block:
    """Return the branch that gives each class's logit, from the filters for the objectness and then the classes."""
    addition = find_class(*_ADDITION)
    negation = _conv(weight.new_full((1, 1, 1, 1), -1), None)
    offset = make_sequential(_conv(weight[:1], bias[:1], like), nn.Softplus(), negation)
    class_logits = family.new_module(addition, conv=_conv(weight[1:], bias[1:], like), shortcut=offset)
    log_sigmoids = make_sequential(class_logits, *_log_sigmoid(find_class))
    return family.new_module(addition, conv=log_sigmoids, shortcut=_conv(weight[:1], bias[:1], like))


def can_express(head: heads.Detect) -> bool:
    """Return whether each level's convolution can be split by anchor, as that of every stock release can."""
    return all(conv.groups == 1 and conv.padding_mode == "zeros" for conv in head.m)


def express(head: heads.Detect, find_class: ClassFinder) -> Block:
    """Return ultralytics' Detect or Segment for an anchor-based head. It takes each level's input once per anchor."""
    first_mask_column = FIRST_CLASS_COLUMN + head.nc
    scores = slice(OBJECTNESS_COLUMN, first_mask_column)
    box_branches: list[Any] = []
    score_branches: list[Any] = []
    mask_branches: list[Any] = []
    for conv, anchors in zip(head.m, head.anchors, strict=True):
        biases = conv.weight.new_zeros(conv.out_channels) if conv.bias is None else conv.bias
        by_anchor = zip(conv.weight.detach().chunk(head.na), biases.detach().chunk(head.na), anchors, strict=True)
        for weight, bias, anchor in by_anchor:
            box_branches.append(_box_branch(weight[_BOX_COLUMNS], bias[_BOX_COLUMNS], conv, anchor))
            score_branches.append(_score_branch(weight[scores], bias[scores], conv, find_class))
            if head.has_proto():
                mask_branches.append(_conv(weight[first_mask_column:], bias[first_mask_column:], conv))

    levels = len(box_branches)
    if head.na == 1:
        # The trainer would try to reuse the score branches of a head that has as many box branches as its own. One
        # more, which is never run, prevents that.
        box_branches.append(box_branches[0])
    expressed = family.new_module(
        find_class(_HEAD_MODULE, "Segment" if head.has_proto() else "Detect"),
        nc=head.nc,
        nl=levels,
        reg_max=1,
        no=4 + head.nc,
        stride=head.stride.repeat_interleave(head.na),
        cv2=nn.ModuleList(box_branches),
        cv3=nn.ModuleList(score_branches),
        dfl=nn.Identity(),
    )
    if head.has_proto():
        expressed.nm = head.nm
        expressed.npr = head.npr
        expressed.proto = head.proto
        expressed.cv4 = nn.ModuleList(mask_branches)
    for module in _branch_modules(expressed).values():
        module.training = head.training
    return expressed


def _branch_modules(expressed: Block) -> dict[str, Block]:
    """Return by name all the modules of an expressed head, itself included, but for the prototype network."""
    return {name: module for name, module in expressed.named_modules() if not name.startswith("proto")}


def _trained_filters(expressed: Block, level: int, name: str) -> Tensor:
    """Return YOLOv5's "weight" or "bias" for the anchor that became this level."""
    box_logits = getattr(expressed.cv2[level][0].conv, name)
    scores = expressed.cv3[level]
    parts = [
        box_logits[[_FIRST_GLU_INPUT.index(logit) for logit in _LOGITS]],
        getattr(scores.shortcut, name),
        getattr(scores.conv[0].conv, name),
    ]
    if "cv4" in expressed._modules:
        parts.append(getattr(expressed.cv4[level], name))
    return torch.cat(parts)


def _read_anchor_head(expressed: Block, anchor_count: int, find_class: ClassFinder) -> Block:
    """Take the trained weights and the anchors from where `express` puts them. Nothing is checked."""
    first_levels = range(0, expressed.nl, anchor_count)
    convs: list[Any] = []
    for first in first_levels:
        levels = range(first, first + anchor_count)
        weight = torch.cat([_trained_filters(expressed, level, "weight") for level in levels])
        bias = torch.cat([_trained_filters(expressed, level, "bias") for level in levels])
        convs.append(_conv(weight, bias, expressed.cv3[first].shortcut).train(expressed.training))
    anchors = [expressed.cv2[level][-1].weight.detach()[:2, 2:, 0, 0].diagonal() / 2 for level in range(expressed.nl)]

    head = family.new_module(
        find_class(ADAPTER_MODULE, heads.AnchorDetect.name),
        nc=expressed.nc,
        no=convs[0].out_channels // anchor_count,
        nl=len(convs),
        na=anchor_count,
        stride=expressed.stride[::anchor_count].clone(),
        inplace=True,
        training=expressed.training,
        m=nn.ModuleList(convs),
    )
    head._buffers["anchors"] = torch.stack(anchors).view(len(convs), anchor_count, 2)
    if "proto" in expressed._modules:
        head.nm = expressed.nm
        head.npr = expressed.npr
        head.proto = expressed.proto
    return head


def _computes_the_same(found: Block, expected: Block) -> bool:
    """Return whether two expressed heads have the same classes, settings and tensors."""

    def describe(head: Block) -> object:
        modules = [
            (name, class_path(part), part.extra_repr(), vars(part).get("index"))
            for name, part in _branch_modules(head).items()
        ]
        return modules, head.nc, head.nl, head.reg_max, head.stride.tolist(), list(head.state_dict())

    if describe(found) != describe(expected) or any(map(has_hooks, _branch_modules(found).values())):
        return False
    tensor_pairs = zip(found.state_dict().values(), expected.state_dict().values(), strict=True)
    return all(a.shape == b.shape and a.isclose(b.to(a), 0, 0, equal_nan=True).all() for a, b in tensor_pairs)


def restore(expressed: Block, anchor_count: int, find_class: ClassFinder) -> Block | None:
    """Return the anchor-based head that `express` turned into this module, or None if it is anything else.

    A module whose branches were edited or trained is something else.
    """
    if class_path(expressed)[0] != _HEAD_MODULE or vars(expressed).get("reg_max") != 1:
        return None
    try:
        head = _read_anchor_head(expressed, anchor_count, find_class)
        block = as_stock(head)
        if isinstance(block, heads.AnchorDetect) and _computes_the_same(expressed, express(block, find_class)):
            return head
    except (AttributeError, TypeError, ValueError, IndexError, KeyError, RuntimeError):
        pass  # it comes from a file, and may be anything
    return None


def _run_branch(branch: Any, x: Tensor) -> Tensor:
    """Run a branch as ultralytics does, although the modules of that package may be stand-ins."""
    if class_path(branch) == _ADDITION:
        return _run_branch(branch.conv, x) + _run_branch(branch.shortcut, x)
    if class_path(branch) == _INDEXING:
        return x[branch.index]
    if not isinstance(branch, nn.Sequential):
        return branch(x)
    for module in branch:
        x = _run_branch(module, x)
    return x


def predict(expressed: Block, features: Sequence[Tensor]) -> Tensor:
    """Return the (batch, columns, candidates) that ultralytics computes with an expressed head."""
    levels = []
    for level, x in enumerate(features):
        left_top, right_bottom = _run_branch(expressed.cv2[level], x).chunk(2, 1)
        centre = heads.cell_grid(left_top).permute(2, 0, 1) + 0.5 + (right_bottom - left_top) / 2
        boxes = torch.cat([centre, left_top + right_bottom], 1) * expressed.stride[level]
        columns = [boxes, _run_branch(expressed.cv3[level], x).sigmoid()]
        if "cv4" in expressed._modules:
            columns.append(expressed.cv4[level](x))
        levels.append(torch.cat(columns, 1).flatten(2))
    return torch.cat(levels, 2)
