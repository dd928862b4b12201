"""Exact comparison of two checkpoints, or of any part of them."""

from inspect import isroutine
from typing import Any

import torch
from torch import Tensor, nn

from yolosurgery.checkpoint.pickler import portable
from yolosurgery.nn.block import class_path
from yolosurgery.nn.standin import Attribute, Opaque, RecordedCall


def same_bits(a: Tensor, b: Tensor) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    return torch.equal(a, b) or torch.equal(*(t.detach().flatten().contiguous().view(torch.uint8) for t in (a, b)))


def first_difference(a: Any, b: Any, ignore: frozenset[str] = frozenset()) -> str | None:
    """The path to the first place where `a` and `b` differ. Attributes named in `ignore` are passed over.

    `b` comes from a file. `a` may hold the live objects that were written to it.
    """
    a, b = portable(a), portable(b)
    if isinstance(a, Tensor):
        return None if isinstance(b, Tensor) and same_bits(a, b) else ""
    if isinstance(b, Attribute):
        return None if b.__name__ == getattr(a, "__name__", None) else ""
    if isinstance(b, RecordedCall) and not isinstance(a, RecordedCall):
        return None
    if isinstance(a, type):
        return None if isinstance(b, type) and class_path(a) == class_path(b) else ""
    if isroutine(a):  # a live block's `self.act = F.relu`
        return None if isinstance(b, type) and class_path(b)[1] == a.__name__ else ""
    if class_path(a) != class_path(b) and not (isinstance(a, str) and isinstance(b, str)):
        return ""
    if isinstance(b, nn.Module | Opaque | RecordedCall):
        a, b = ({key: value for key, value in vars(side).items() if key not in ignore} for side in (a, b))
    elif isinstance(a, list | tuple):
        a, b = dict(enumerate(a)), dict(enumerate(b))
    elif not isinstance(a, dict):
        return None if a == b or (a != a and b != b) else ""  # NaN is unequal to itself
    if a.keys() != b.keys():
        return ""
    for key, value in a.items():
        other = b[key]
        if value is other or (type(value) is type(other) and isinstance(value, dict | set) and not value and not other):
            continue
        if (rest := first_difference(value, other, ignore)) is not None:
            return rest if key in ("_modules", "_parameters", "_buffers") else f".{key}{rest}"
    return None
