"""Models that predict exactly but cannot be trained as they are, because of how YOLOv5 treats a single class.

With one class YOLOv5 has no class loss, so the class's row in the head never trains, yet its score still multiplies
objectness. It starts that row at a score of one. Two changes then need other rows for training than for prediction:

- A model that is cut down to one class has a real row, whose score would decay as the features move. To train, it needs
  the row held at one.
- A class that was trained alone, and gains others, has a bias of 11. Training takes too long to bring that down, and
  meanwhile the old class wins every box. To train, it needs a lower bias.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from yolosurgery.model.copies import clone, wrap_like
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.block import Block

# The root's attributes that mark those two cases. train.py builds a new root, so a model that it trained has neither.
KEPT_ONE_CLASS = "kept_one_class"
HAD_ONE_CLASS = "had_one_class"

_SATURATED_LOGIT = 11.0  # its sigmoid is 0.99998
_TRAINABLE_LOGIT = 3.0  # its sigmoid is 0.95

_WHY_HELD = "YOLOv5 never trains the class score of a one-class model, so fine-tuning needs it held at 1."
_WHY_LOWERED = (
    "A class that was trained alone scores 1 for every box, and fine-tuning beside other classes needs its bias "
    f"lowered to {_TRAINABLE_LOGIT:g}."
)
FORK_ONE_CLASS_NOTE = f"{_WHY_HELD} This fork's head predicts exactly, but do not train it with one class."
FORK_SATURATED_BIAS_NOTE = (
    f"{_WHY_LOWERED} This fork's head predicts exactly: lower that bias yourself before you train it."
)


def _class_rows(head: Head) -> list[tuple[Block, list[Any]]]:
    """Return each of the head's convolutions, with the rows of all its classes."""
    return head.class_rows(range(head.classes or 0), with_other_columns=False)


def has_trained_class_row(network: Network) -> bool:
    """Return whether this is a one-class model whose class row was trained among other classes."""
    head = network.head
    return (
        vars(network.root).get(KEPT_ONE_CLASS) is True and head.is_anchored and head.classes == 1 and head.holds_convs
    )


def has_saturated_row(network: Network) -> bool:
    """Return whether one of this model's several classes was trained alone, and still has the bias from then."""
    head = network.head
    if vars(network.root).get(HAD_ONE_CLASS) is not True or head.block is None or not head.is_anchored:
        return False
    if head.classes == 1 or not head.holds_convs:
        return False
    return any(conv.bias is not None and conv.bias[rows].max() > _TRAINABLE_LOGIT for conv, rows in _class_rows(head))


def needs_training_copy(network: Network) -> bool:
    """Return whether training needs other class rows than the model predicts with."""
    return has_trained_class_row(network) or has_saturated_row(network)


def _explain_training_copy(network: Network) -> str:
    return _WHY_HELD if has_trained_class_row(network) else _WHY_LOWERED


def _clear_marks(network: Network) -> None:
    for mark in (KEPT_ONE_CLASS, HAD_ONE_CLASS):
        vars(network.root).pop(mark, None)


def _hold_score_at_one(network: Network, optimizer_state: Mapping[Tensor, dict[str, Any]]) -> None:
    """Set the only class's score to one, and zero its gradients and optimizer state, which would move it again."""
    for conv, rows in _class_rows(network.head):
        for parameter in conv.parameters():
            parameter[rows] = _SATURATED_LOGIT if parameter is conv.bias else 0
            for buffer in (parameter.grad, *optimizer_state.get(parameter, {}).values()):
                if isinstance(buffer, Tensor) and buffer.shape == parameter.shape:
                    buffer[rows] = 0


@torch.no_grad()
def _make_trainable(network: Network, optimizer_state: Mapping[Tensor, dict[str, Any]]) -> None:
    """Give the model the class rows that training needs, in place."""
    if has_trained_class_row(network):
        _hold_score_at_one(network, optimizer_state)
    else:
        for conv, rows in _class_rows(network.head):
            conv.bias[rows] = conv.bias[rows].clamp(max=_TRAINABLE_LOGIT)
    _clear_marks(network)


def training_copy(network: Network) -> Network:
    """Return the model to train in place of `network`. All but the head's tensors share its storage, on disk too."""
    head_parameters = {parameter for conv, _ in network.head.class_rows([0]) for parameter in conv.parameters()}

    def copy_tensor(tensor: Tensor) -> Tensor:
        values = tensor.detach().clone() if tensor in head_parameters else tensor.detach()
        return wrap_like(tensor, values, tensor.requires_grad)

    copy = Network(clone(network.root, copy_tensor))
    _make_trainable(copy, optimizer_state={})
    return copy


def training_notes(network: Network, has_training_copy: bool) -> list[str]:
    """Return a note on how to train from a file of this model, if it needs a training copy."""
    if not needs_training_copy(network):
        return []
    why = _explain_training_copy(network)
    if has_training_copy:
        return [
            f"{why} The file has the exact model as `ema`, which YOLOv5 predicts with from v5.0 on, and such "
            "a copy as `model`, which train.py starts from. Code of your own must predict with `ema`; for v4.0, use "
            "--target v4.0."
        ]
    return [
        f"{why} This file predicts exactly, but do not train from it: the code that it is for cannot keep a "
        "second copy apart. To fine-tune, convert it with --target v7.0, or any other from v5.0 on."
    ]


def keep_live_model_trainable(weights: Weights, optimizer_state: Mapping[Tensor, dict[str, Any]] | None) -> str:
    """Make a live model trainable in place, if it has an optimizer, and an EMA that goes on predicting exactly.

    Return a note on what was done, or on what is left to do.
    """
    why = _explain_training_copy(weights.trained)
    if weights.ema and optimizer_state is not None:
        effect = "now its objectness alone" if has_trained_class_row(weights.trained) else "now slightly lower"
        _make_trainable(weights.trained, optimizer_state)
        _clear_marks(weights.ema)  # it will follow the model
        return (
            f"{why} After the check, that was done to the model, whose scores are {effect}. The EMA predicts exactly."
        )
    conversion_step = ", convert that with --target v5.0 or later" if weights.trained.head.may_be_from_v4 else ""
    return (
        f"{why} This model predicts exactly, but do not train it as it is. Either write it with "
        f"yolosurgery.save{conversion_step} and train from the file, or give rewrite both `ema` and `optimizer`."
    )
