"""A model cut down to one class cannot be trained as it is.

With one class YOLOv5 has no class loss, so the class's row in the head never trains, yet its score still multiplies
objectness. As the features move, that score decays. A model that is to be trained needs the row held at a score of
one, which is how YOLOv5 starts a one-class model; a model that is to predict needs the row as it was.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from yolosurgery.nn.blocks import Block
from yolosurgery.nn.copies import clone
from yolosurgery.nn.network import ANCHORED_HEADS, head_of
from yolosurgery.nn.stock import kind_of

MARK = "kept_one_class"  # on the root. train.py builds a new root, so a model that it trained does not have it
CERTAIN = 11.0  # a logit whose sigmoid is 0.99998

WHY = "YOLOv5 never trains the class score of a one-class model, so fine-tuning needs it held at 1."
BOTH_NOTE = (
    f"{WHY} The file has the exact model as `ema`, which YOLOv5 predicts with from v5.0 on, and such a copy as "
    "`model`, which train.py starts from. Code of your own must predict with `ema`; for v4.0, use --target v4.0."
)
PREDICTS_ONLY_NOTE = (
    f"{WHY} This file predicts exactly, but do not train from it: the code that it is for cannot keep a second copy "
    "apart. To fine-tune, convert it with --target v7.0, or any other from v5.0 on."
)


def has_scoring_row(network: Block) -> bool:
    """Whether this is a one-class model whose row was trained among other classes."""
    head = head_of(network)
    is_marked = vars(network).get(MARK) is True
    return is_marked and kind_of(head) in ANCHORED_HEADS and head.nc == 1 and "m" in head._modules


def hold_score_at_one(network: Block, optimizer_state: Mapping[Tensor, dict[str, Any]]) -> None:
    """In place. The row's gradients and optimizer state go too, or they would move it again."""
    head = head_of(network)
    rows = slice(5, None, head.no)
    with torch.no_grad():
        for conv in head.m:
            for parameter in conv.parameters():
                parameter[rows] = CERTAIN if parameter is conv.bias else 0
                for history in (parameter.grad, *optimizer_state.get(parameter, {}).values()):
                    if isinstance(history, Tensor) and history.shape == parameter.shape:
                        history[rows] = 0
    network.__dict__.pop(MARK, None)


def training_copy(network: Block) -> Block:
    """The model to train in place of `network`. All but the head's tensors share its storage, on disk too."""
    in_head = set(head_of(network).m.parameters())

    def own(tensor: Tensor) -> Tensor:
        data = tensor.detach().clone() if tensor in in_head else tensor.detach()
        return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data

    copy = clone(network, own)
    hold_score_at_one(copy, {})
    return copy
