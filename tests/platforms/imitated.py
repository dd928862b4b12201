"""A GPU imitated on the CPU: the values are real, and a mix-up of devices raises as it would there."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CPU = torch.device("cpu")
_ONLY_READ_METADATA = {"_parse_to", "size", "dim", "numel", "is_floating_point", "__len__", "__hash__"}
_MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "type_as", "expand_as", "view_as", "reshape_as"}


def tree_leaves(value):
    """Return what is inside any nest of lists, tuples and dicts. It is much faster than torch's pytree."""
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return [value]
    return [leaf for item in value for leaf in tree_leaves(item)]


class ImitatedDevice(TorchFunctionMode):
    """A tensor is on it if its storage is marked, so views and parameters follow by themselves."""

    def __init__(self, kind):
        super().__init__()
        self.device = torch.device(kind, 0)
        self.calls = 0

    def holds(self, tensor):
        return isinstance(tensor, Tensor) and getattr(tensor.untyped_storage(), "is_imitated", False)

    def marked(self, result):
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                if tensor.dtype == torch.float64 and self.device.type == "mps":
                    raise TypeError("MPS has no float64")
                tensor.untyped_storage().is_imitated, self.calls = True, self.calls + 1
        return result

    def moved(self, tensor, arguments, options):
        options = dict(options)
        is_there = self.holds(tensor)
        must_copy = options.pop("copy", False)
        device, dtype, _, layout = torch._C._nn._parse_to(*arguments, **options)
        if device is not None and device.type == "meta":
            return tensor.to(device)
        like = arguments[0] if arguments and isinstance(arguments[0], Tensor) else None
        goes = self.holds(like) if like is not None else is_there if device is None else device.type != "cpu"
        result = tensor.to(
            dtype or tensor.dtype, copy=must_copy or goes != is_there, memory_format=layout or torch.preserve_format
        )
        return self.marked(result) if goes else result

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, dict(options or {})
        first = arguments[0] if arguments else None
        if name == "__get__" and (attribute := function.__self__.__name__) in ("device", "is_cuda", "is_cpu"):
            device = self.device if self.holds(first) else first.device
            return device if attribute == "device" else device.type == attribute[3:]
        if name in _ONLY_READ_METADATA:
            return function(*arguments, **options)
        if name in ("to", "cuda", "cpu"):
            return self.moved(
                first,
                arguments[1:] if name == "to" else [self.device if name == "cuda" else _CPU],
                options if name == "to" else {},
            )
        if name in ("numpy", "__array__") and self.holds(first):
            raise TypeError(f"cannot convert a {self.device} tensor to numpy")
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
        is_there = any(map(self.holds, tensors))
        wanted = options.get("device")
        if name in ("__getitem__", "__setitem__"):  # an index may be on the CPU, and a slice may be copied into
            index = [leaf for leaf in tree_leaves(arguments[1]) if isinstance(leaf, Tensor | list)]
            is_copy = name == "__getitem__" or not index
            tensors = [
                first,
                *filter(self.holds, index),
                *([] if is_copy else [t for t in arguments[2:] if isinstance(t, Tensor)]),
            ]
            is_there = any(map(self.holds, tensors))
        if is_there and name not in _MAY_MIX and any(t.ndim and t.numel() and not self.holds(t) for t in tensors):
            raise RuntimeError(f"{name} got tensors on {self.device} and on the CPU")
        if wanted is not None:
            is_there = torch.device(wanted).type == self.device.type
            options["device"] = _CPU if is_there else wanted
        if is_there and options.get("generator") is not None:
            raise RuntimeError(f"{name} got a generator of the CPU for {self.device}")
        result = function(*arguments, **options)
        if wanted is not None and is_there and name == "as_tensor":
            result = result.clone()
        return self.marked(result) if is_there and name not in _MAY_MIX else result


@contextmanager
def imitating(kind):
    """Its 16-bit arithmetic is not imitated: torch turns autocast off where it finds no CUDA."""
    with (
        mock.patch("torch.cuda.device_count", lambda: int(kind == "cuda")),
        mock.patch("torch.cuda.get_device_capability", lambda device=None: (9, 0)),
        mock.patch("torch.backends.mps.is_available", cache(lambda: kind == "mps")),
        mock.patch(f"torch.{kind}.synchronize", lambda device=None: None),
        mock.patch("yolosurgery.recovery.precision.native_half_dtype", lambda device: None),
        ImitatedDevice(kind) as mode,
    ):
        yield mode
