"""Checks on the unpickled whole. They come last because a pickle can alter a container after handing it over."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from yolosurgery.checkpoint.allowed import refusal
from yolosurgery.errors import InputError
from yolosurgery.nn.standin import Attribute, Opaque, RecordedCall
from yolosurgery.safety import audit, limits
from yolosurgery.safety.audit import Size

_MEMBERS = {"_modules": nn.Module, "_parameters": Tensor, "_buffers": Tensor}
_BOOKKEEPING = {name: type(value) for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)}


def _damaged(what: str) -> InputError:
    return InputError(f"the file is damaged ({what}). Copy or download it again.")


def _open_module(module: nn.Module) -> list[Any]:
    state = vars(module)
    if not _BOOKKEEPING.keys() <= state.keys():
        raise _damaged("a module has no state")
    inside = []
    for name, value in state.items():
        is_own_method = isinstance(value, Attribute) and value.__self__ is module
        if name in _BOOKKEEPING:
            if not isinstance(value, set if _BOOKKEEPING[name] is set else dict):
                raise _damaged(f"a module's {name} is of the wrong type")
            if not value:
                continue
            if name.endswith("_hooks") and any(isinstance(hook, type | Attribute) for hook in state[name].values()):
                raise refusal("attaches a function to a module as a hook")
        elif name in ("forward", "_compiled_call_impl") and value is not None and not is_own_method:
            raise refusal("replaces a module's forward with other code")
        if name in _MEMBERS and not all(
            isinstance(key, str) and (member is None or isinstance(member, _MEMBERS[name]))
            for key, member in value.items()
        ):
            raise _damaged(f"a module's {name} holds something else")
        if not is_own_method:
            inside.append(value)
    return inside


def _open(value: Any) -> tuple[Size, Iterable[Any]]:
    if isinstance(value, Tensor):
        return Size(tensor_bytes=value.numel() * value.element_size()), ()
    if isinstance(value, nn.Module):
        return Size(modules=1), _open_module(value)
    if isinstance(value, Opaque | RecordedCall | Attribute):
        return Size(), vars(value).values()
    if isinstance(value, np.ndarray):
        return Size(values=value.size), ()
    if isinstance(value, type | range | slice | torch.dtype | torch.device):
        return Size(), ()
    raise refusal("keeps a function or a bare storage as a value")


def check(content: Any, stored_bytes: int) -> None:
    size = audit.measure(content, limits.VALUES, _open)
    limits.enforce(size.modules, limits.MODULES, "the number of modules")
    allowance = stored_bytes * limits.VIEWED_RATIO + limits.SLACK_BYTES
    limits.enforce(size.tensor_bytes, allowance, "the size in bytes that its tensors claim")
