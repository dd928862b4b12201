"""A walk over everything that a file produced, so that later code can recurse and copy without fear."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from yolosurgery.errors import UnsafeFileError
from yolosurgery.safety import limits

_SCALARS = {type(None), bool, float}


class Size(NamedTuple):
    """A value's extent with sharing undone: what a copy, a print or a forward pass would visit."""

    values: int = 1
    depth: int = 0
    modules: int = 0
    tensor_bytes: int = 0


# For anything but plain data: its own size, and the values that it holds.
Opener = Callable[[Any], tuple[Size, Iterable[Any]]]


def measure(root: Any, max_values: int, open_other: Opener = lambda value: (Size(), ())) -> Size:
    """Raise if `root` is cyclic, too deep or too large once its shared parts are written out."""
    done: dict[int, Size | None] = {}

    def visit(value: Any, level: int) -> Size:
        if id(value) in done:
            known = done[id(value)]
            if known is None:
                raise UnsafeFileError(
                    "it contains itself, as no stock model does. If a fork's block keeps a reference to its parent, "
                    "delete that attribute where the file was made, and save it again."
                )
            return known
        limits.enforce(level, limits.NESTING, "its nesting depth")
        done[id(value)] = None
        inside: Iterable[Any]
        if isinstance(value, dict):
            own, inside = Size(), (*value.keys(), *value.values())
        elif isinstance(value, list | tuple | set | frozenset):
            own, inside = Size(), value
        else:
            own, inside = open_other(value)
        values, depth, modules, tensor_bytes = own
        for item in inside:
            cls = type(item)
            if cls is str or cls is bytes:
                values += 1 + len(item) // 64
            elif cls is int:
                limits.enforce(item.bit_length(), 128, "the length in bits of one number")
                values += 1
            elif cls in _SCALARS:
                values += 1
            else:
                size = visit(item, level + 1)
                values += size.values
                depth = max(depth, size.depth + 1)
                modules += size.modules
                tensor_bytes += size.tensor_bytes
        limits.enforce(values, max_values, "the number of values it expands to")
        limits.enforce(depth, limits.NESTING, "its nesting depth")
        size = done[id(value)] = Size(values, depth, modules, tensor_bytes)
        return size

    return visit([root], 0)
