"""The history of a model: what yolosurgery has done to it, step by step.

A history is stored as JSON text, together with a digest of the model that it describes. Other programs may carry that
text along as they change the model. The digest then no longer fits, and the history is read with a last step that has
no verdict. Nothing here is evidence: no check reads a history.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any, get_args

import torch

from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.block import class_name
from yolosurgery.options import Options
from yolosurgery.results import HistoryStep, VerdictWord
from yolosurgery.safety import limits
from yolosurgery.version import __version__

KEY = "yolosurgery_history"  # the attribute on a model's root, and the key in a graph's metadata
UNKNOWN_STEP = HistoryStep("unknown", source_sha256=[], options={}, version=None, verdict=None)

History = list[HistoryStep]

_FORMAT_VERSION = 1
_SHA256 = re.compile(r"[0-9a-f]{64}")


def add_step(history: History, command: str, source_sha256: Iterable[str | None], options: Options) -> History:
    """Return a history with one more step, which has no verdict yet. A source that is no file has None for its hash."""
    return [*history, HistoryStep(command, list(source_sha256), options.for_history(), __version__, verdict=None)]


def with_verdict(history: History, verdict: VerdictWord) -> History:
    """Return a history whose last step has this verdict."""
    return [*history[:-1], replace(history[-1], verdict=verdict)]


def join(histories: Sequence[History]) -> History:
    """Return the histories of the sources of a merge as one, in which each step names its source."""
    return [
        replace(step, branch=[number, *step.branch]) for number, history in enumerate(histories) for step in history
    ]


def encode(history: History, digest: str) -> str:
    """Return the text to store, for a model or a graph that has this digest."""
    content = {"format_version": _FORMAT_VERSION, "digest": digest, "steps": list(map(asdict, history))}
    return json.dumps(content, separators=(",", ":"))


def decode(text: object, compute_digest: Callable[[], str]) -> History:
    """Return the history in a stored text, or an empty one for None.

    It ends in `UNKNOWN_STEP` if the model has changed since. A text that cannot be read gives only that step.
    """
    if text is None:
        return []
    if not isinstance(text, str) or len(text) > limits.HISTORY_BYTES:
        return [UNKNOWN_STEP]
    try:
        content = json.loads(text)
        history = [_parse_step(step) for step in content["steps"]]
        digest = content["digest"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return [UNKNOWN_STEP]
    return history if digest == compute_digest() else [*history, UNKNOWN_STEP]


def _is_list_of(value: Any, is_item: Callable[[Any], object]) -> bool:
    return isinstance(value, list) and all(map(is_item, value))


def _is_option_value(value: Any) -> bool:
    """Return whether this is a plain value, or one list or dict of those."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return all(isinstance(item, str | int | float) for item in items)


def _parse_step(stored: Any) -> HistoryStep:
    """Validate one step from a file. Raises KeyError, TypeError or ValueError. Keys of later versions are ignored."""
    step = HistoryStep(**{name: stored[name] for name in asdict(UNKNOWN_STEP)})
    is_valid = (
        isinstance(step.command, str)
        and _is_list_of(step.source_sha256, lambda digest: digest is None or _SHA256.fullmatch(digest))
        and isinstance(step.options, dict)
        and all(map(_is_option_value, step.options.values()))
        and isinstance(step.version, str | None)
        and step.verdict in (None, *get_args(VerdictWord))
        and _is_list_of(step.branch, lambda number: type(number) is int)
    )
    if not is_valid:
        raise ValueError("not a step")
    return step


def _digest_of(network: Network) -> str:
    """Return the SHA-256 of a model's class names and tensors. Grids are left out, since they are only caches."""
    digest = hashlib.sha256(" ".join(map(class_name, network.root.model.modules())).encode(errors="replace"))
    for name, tensor in network.root.state_dict().items():
        is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor.is_meta
        if is_dense and not name.endswith("grid"):
            digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def of_network(network: Network) -> History:
    """Return the history that one model records."""
    return decode(vars(network.root).get(KEY), lambda: _digest_of(network))


def of_weights(weights: Weights) -> History:
    """Return the history of a model and its EMA. A change to either of them counts."""
    history = of_network(weights.predicting)
    if history and history[-1] != UNKNOWN_STEP and weights.non_ema and of_network(weights.non_ema) != history:
        return [*history, UNKNOWN_STEP]
    return history


def record(weights: Weights, history: History) -> None:
    """Store a history on a model and its EMA, as they are now."""
    for network in weights:
        vars(network.root)[KEY] = encode(history, _digest_of(network))
