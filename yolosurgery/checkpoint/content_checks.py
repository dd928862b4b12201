"""Checks on the whole of an unpickled object.

They run after unpickling, because a pickle can alter a container after it has handed it to a module.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from yolosurgery.checkpoint.allowlist import unsafe_file_error
from yolosurgery.errors import InputError
from yolosurgery.nn.standin import MethodReference, Opaque, RecordedCall
from yolosurgery.safety import audit, limits
from yolosurgery.safety.audit import ExpandedSize

# The containers that every nn.Module has, such as `_parameters` and `_forward_hooks`, with the type that each must be.
_REGISTRY_TYPES = {
    name: set if isinstance(value, set) else dict
    for name, value in vars(nn.Module()).items()
    if isinstance(value, dict | set)
}
_MEMBER_TYPES = {"_modules": nn.Module, "_parameters": Tensor, "_buffers": Tensor}
_FORWARD_ATTRIBUTES = ("forward", "_compiled_call_impl")  # calling a module runs these


def _damaged_error(problem: str) -> InputError:
    return InputError(f"the file is damaged ({problem}). Copy or download it again.")


def _check_registry(name: str, registry: Any) -> None:
    """Check what one of a module's containers holds: no function as a hook, and members of the right type."""
    if name.endswith("_hooks") and any(isinstance(hook, type | MethodReference) for hook in registry.values()):
        raise unsafe_file_error("attaches a function to a module as a hook")
    if name in _MEMBER_TYPES:
        for key, member in registry.items():
            is_valid_member = member is None or isinstance(member, _MEMBER_TYPES[name])
            if not (isinstance(key, str) and is_valid_member):
                raise _damaged_error(f"a module's {name} holds something else")


def _check_module(module: nn.Module) -> list[Any]:
    """Check a module's attributes, and return those that are still to be visited."""
    state = vars(module)
    if not _REGISTRY_TYPES.keys() <= state.keys():
        raise _damaged_error("a module has no state")
    children = []
    for name, value in state.items():
        if name in _REGISTRY_TYPES:
            if not isinstance(value, _REGISTRY_TYPES[name]):
                raise _damaged_error(f"a module's {name} is of the wrong type")
            if value:
                _check_registry(name, value)
                children.append(value)
        elif isinstance(value, MethodReference) and value.__self__ is module:
            continue  # its own bound method, as a fused Conv's `forward` is; following it would look like a cycle
        elif name in _FORWARD_ATTRIBUTES and value is not None:
            raise unsafe_file_error("replaces a module's forward with other code")
        else:
            children.append(value)
    return children


def _expand(value: Any) -> tuple[ExpandedSize, Iterable[Any]]:
    """Return the size and the children of a value that is not plain data. Refuse a type that no checkpoint stores."""
    if isinstance(value, Tensor):
        return ExpandedSize(tensor_bytes=value.numel() * value.element_size()), ()
    if isinstance(value, nn.Module):
        return ExpandedSize(modules=1), _check_module(value)
    if isinstance(value, Opaque | RecordedCall | MethodReference):
        return ExpandedSize(), vars(value).values()
    if isinstance(value, np.ndarray):
        return ExpandedSize(values=value.size), ()
    if isinstance(value, type | range | slice | torch.dtype | torch.device):
        return ExpandedSize(), ()
    raise unsafe_file_error("keeps a function or a bare storage as a value")


def check_content(content: Any, stored_bytes: int) -> None:
    """Refuse content that is cyclic, malformed or too large, or that attaches code to a module.

    Tensors are views, and so could address far more than the `stored_bytes` that the file holds.
    """
    size = audit.measure(content, limits.VALUES, _expand)
    limits.enforce(size.modules, limits.MODULES, "the number of modules")
    max_tensor_bytes = stored_bytes * limits.VIEWED_RATIO + limits.SLACK_BYTES
    limits.enforce(size.tensor_bytes, max_tensor_bytes, "the size in bytes that its tensors claim")
