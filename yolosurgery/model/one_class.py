"""A model cut down to one class cannot be trained as it is.

With one class YOLOv5 has no class loss, so the class's row in the head never trains, yet its score still multiplies
objectness. As the features move, that score decays. A model that is to be trained needs the row held at a score of
one, which is how YOLOv5 starts a one-class model; a model that is to predict needs the row as it was.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from yolosurgery.model.copies import clone, like
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights

MARK = "kept_one_class"  # on the root. train.py builds a new root, so a model that it trained does not have it
CERTAIN = 11.0  # a logit whose sigmoid is 0.99998

_WHY = "YOLOv5 never trains the class score of a one-class model, so fine-tuning needs it held at 1."
_BOTH = (
    f"{_WHY} The file has the exact model as `ema`, which YOLOv5 predicts with from v5.0 on, and such a copy as "
    "`model`, which train.py starts from. Code of your own must predict with `ema`; for v4.0, use --target v4.0."
)
IN_A_FORKS_HEAD = f"{_WHY} This fork's head predicts exactly, but do not train it with one class."
_PREDICTS_ONLY = (
    f"{_WHY} This file predicts exactly, but do not train from it: the code that it is for cannot keep a second copy "
    "apart. To fine-tune, convert it with --target v7.0, or any other from v5.0 on."
)


def has_scoring_row(network: Network) -> bool:
    """Whether this is a one-class model whose row was trained among other classes."""
    head = network.head
    return vars(network.root).get(MARK) is True and head.is_anchored and head.classes == 1 and head.has_own_convs


def hold_score_at_one(network: Network, optimizer_state: Mapping[Tensor, dict[str, Any]]) -> None:
    """In place. The row's gradients and optimizer state go too, or they would move it again."""
    with torch.no_grad():
        for conv, rows in network.head.class_rows([0], with_the_rest=False):
            for parameter in conv.parameters():
                parameter[rows] = CERTAIN if parameter is conv.bias else 0
                for history in (parameter.grad, *optimizer_state.get(parameter, {}).values()):
                    if isinstance(history, Tensor) and history.shape == parameter.shape:
                        history[rows] = 0
    vars(network.root).pop(MARK, None)


def training_copy(network: Network) -> Network:
    """The model to train in place of `network`. All but the head's tensors share its storage, on disk too."""
    in_head = {parameter for conv, _ in network.head.class_rows([0]) for parameter in conv.parameters()}
    copy = clone(network.root, lambda t: like(t, t.detach().clone() if t in in_head else t.detach(), t.requires_grad))
    hold_score_at_one(Network(copy), {})
    return Network(copy)


def notes_on_file(network: Network, has_training_copy: bool) -> list[str]:
    return [_BOTH if has_training_copy else _PREDICTS_ONLY] if has_scoring_row(network) else []


def keep_live_model_trainable(weights: Weights, optimizer_state: Mapping[Tensor, dict[str, Any]] | None) -> str:
    """As in a file, the EMA predicts and the model trains. Gives a note on what was done, or is left to do."""
    if weights.ema and optimizer_state is not None:
        hold_score_at_one(weights.trained, optimizer_state)
        vars(weights.ema.root).pop(MARK, None)  # it will follow the model
        return (
            f"{_WHY} After the check, that was done to the model, whose scores are now its objectness "
            "alone. The EMA predicts exactly."
        )
    further = ", convert that with --target v5.0 or later" if weights.trained.head.may_be_of_v4 else ""
    return (
        f"{_WHY} This model predicts exactly, but do not train it as it is. Either write it with "
        f"yolosurgery.save{further} and train from the file, or give rewrite both `ema` and `optimizer`."
    )
