"""Measuring the object graph that a file produced, so that later code can safely recurse into it and copy it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from yolosurgery.errors import UnsafeFileError
from yolosurgery.safety import limits

_FIXED_SIZE_SCALARS = {type(None), bool, float}
_CHARACTERS_PER_VALUE = 64  # a long string counts as several values


class ExpandedSize(NamedTuple):
    """The size of a value, counting a shared part once for each reference to it.

    That is how much a copy, a print or a forward pass would visit.
    """

    values: int = 1
    depth: int = 0
    modules: int = 0
    tensor_bytes: int = 0


# Given a value that is not plain data, returns its size without its children, and those children.
Expander = Callable[[Any], tuple[ExpandedSize, Iterable[Any]]]


def _expand_as_leaf(value: Any) -> tuple[ExpandedSize, Iterable[Any]]:
    return ExpandedSize(), ()


def measure(root: Any, max_values: int, expand_other: Expander = _expand_as_leaf) -> ExpandedSize:
    """Return the size of `root`. Raises UnsafeFileError if it is cyclic, too deep, or has over `max_values` values.

    Each object is visited once, however often it is shared. `expand_other` handles all but scalars and built-in
    containers.
    """
    sizes: dict[int, ExpandedSize | None] = {}  # by id; None while the object's children are being visited

    def expand(value: Any) -> tuple[ExpandedSize, Iterable[Any]]:
        if isinstance(value, dict):
            return ExpandedSize(), (*value.keys(), *value.values())
        if isinstance(value, list | tuple | set | frozenset):
            return ExpandedSize(), value
        return expand_other(value)

    def visit(value: Any, level: int) -> ExpandedSize:
        if id(value) in sizes:
            known_size = sizes[id(value)]
            if known_size is None:
                raise UnsafeFileError(
                    "it contains itself, as no stock model does. If a fork's block keeps a reference to its parent, "
                    "delete that attribute where the file was made, and save it again."
                )
            return known_size
        limits.enforce(level, limits.NESTING, "its nesting depth")
        sizes[id(value)] = None

        shallow_size, children = expand(value)
        values, depth, modules, tensor_bytes = shallow_size
        for child in children:
            cls = type(child)
            if cls is str or cls is bytes:
                values += 1 + len(child) // _CHARACTERS_PER_VALUE
            elif cls is int:
                limits.enforce(child.bit_length(), limits.INTEGER_BITS, "the length in bits of one number")
                values += 1
            elif cls in _FIXED_SIZE_SCALARS:
                values += 1
            else:
                child_size = visit(child, level + 1)
                values += child_size.values
                depth = max(depth, child_size.depth + 1)
                modules += child_size.modules
                tensor_bytes += child_size.tensor_bytes
        limits.enforce(values, max_values, "the number of values it expands to")
        # `level` alone misses a shared object that was first met nearer the top.
        limits.enforce(depth, limits.NESTING, "its nesting depth")
        size = ExpandedSize(values, depth, modules, tensor_bytes)
        sizes[id(value)] = size
        return size

    return visit([root], 0)  # in a list, so that a scalar root is checked too
