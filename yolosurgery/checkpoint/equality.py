"""Exact comparison of two checkpoints, or of any part of them."""

from inspect import isroutine
from typing import Any

import torch
from torch import Tensor, nn

from yolosurgery.checkpoint.pickler import to_portable
from yolosurgery.nn.block import class_path
from yolosurgery.nn.standin import MethodReference, Opaque, RecordedCall

_HERE = ""  # the path to a difference in the values themselves
_OMITTED_FROM_PATHS = ("_modules", "_parameters", "_buffers")  # as they are from a state dict's keys


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten().contiguous().view(torch.uint8)


def is_identical_tensor(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors have the same dtype, shape and values. NaNs with the same bits count as equal."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    return torch.equal(a, b) or torch.equal(_as_bytes(a), _as_bytes(b))


def _here_unless(is_same: bool) -> str | None:
    return None if is_same else _HERE


def _attributes(instance: Any, ignore: frozenset[str]) -> dict[str, Any]:
    return {name: value for name, value in vars(instance).items() if name not in ignore}


def _first_item_difference(a: dict[Any, Any], b: dict[Any, Any], ignore: frozenset[str]) -> str | None:
    """Return the path to the first difference between two dicts, or None."""
    if a.keys() != b.keys():
        return _HERE
    for key, item_a in a.items():
        item_b = b[key]
        if item_a is item_b:
            continue
        if type(item_a) is type(item_b) and isinstance(item_a, dict | set) and not item_a and not item_b:
            continue  # a shortcut for a module's many empty hook tables
        path = find_first_difference(item_a, item_b, ignore)
        if path is not None:
            return path if key in _OMITTED_FROM_PATHS else f".{key}{path}"
    return None


def find_first_difference(a: Any, b: Any, ignore: frozenset[str] = frozenset()) -> str | None:
    """Return the path to the first place where `a` and `b` differ, such as ".model.0.conv.weight", or None.

    The path is empty if they differ at the top. `b` comes from a file, and `a` may hold the live objects that were
    written to it. Attributes named in `ignore` are skipped.
    """
    a = to_portable(a)
    b = to_portable(b)
    if isinstance(a, Tensor):
        return _here_unless(isinstance(b, Tensor) and is_identical_tensor(a, b))

    # Methods, calls, classes and functions are read back as inert records, so only their names can be compared.
    if isinstance(b, MethodReference):
        return _here_unless(b.__name__ == getattr(a, "__name__", None))
    if isinstance(b, RecordedCall) and not isinstance(a, RecordedCall):
        return None
    if isinstance(a, type):
        return _here_unless(isinstance(b, type) and class_path(a) == class_path(b))
    if isroutine(a):  # a live block's `self.act = F.relu`
        return _here_unless(isinstance(b, type) and class_path(b)[1] == a.__name__)

    if class_path(a) != class_path(b) and not (isinstance(a, str) and isinstance(b, str)):
        return _HERE
    if isinstance(b, nn.Module | Opaque | RecordedCall):
        return _first_item_difference(_attributes(a, ignore), _attributes(b, ignore), ignore)
    if isinstance(a, list | tuple):
        return _first_item_difference(dict(enumerate(a)), dict(enumerate(b)), ignore)
    if isinstance(a, dict):
        return _first_item_difference(a, b, ignore)
    return _here_unless(a == b or (a != a and b != b))  # NaN is unequal to itself
