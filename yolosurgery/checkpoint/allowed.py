"""The fixed table through which a file's names resolve. Nothing is ever imported on a file's say-so."""

import re
import sys
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from operator import index
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from yolosurgery.errors import InputError, UnsafeFileError
from yolosurgery.nn import FullBottleneck
from yolosurgery.nn.block import class_path
from yolosurgery.nn.standin import Attribute, Opaque, StandIn, stand_in_class
from yolosurgery.nn.torch_layers import torch_classes
from yolosurgery.safety import limits


def refusal(what: str) -> UnsafeFileError:
    return UnsafeFileError(
        f"the file {what}, which no YOLOv5 checkpoint needs. None of it was run. "
        "If you trust it, load it where it was made and save only the model."
    )


@dataclass(frozen=True)
class Function:
    """Our own implementation of something that a file may call."""

    run: Callable[..., Any]


@dataclass(frozen=True)
class StorageType:
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Storage:
    elements: Tensor


@dataclass
class NumpyType:
    code: str
    byte_order: str = "="

    def values(self, data: bytes) -> np.ndarray:
        if not re.fullmatch(r"[biufU]\d{1,4}", self.code):
            raise refusal(f"holds numpy values of type {self.code[:20]}")
        return np.frombuffer(data, np.dtype(self.code).newbyteorder(">" if self.byte_order == ">" else "<"))


class PendingArray:
    """A numpy array whose contents are still to come. It ends as plain Python values, unless a block holds it."""


def array(data: Any, kind: NumpyType, shape: tuple[int, ...], fortran: bool) -> Any:
    if isinstance(data, list):  # an array of objects
        return data
    values = kind.values(data).reshape(shape, order="F" if fortran else "C")
    limits.enforce(values.size, limits.VALUES, "the size of a numpy array")
    return values if values.size else []


def _tensor(storage: Storage, offset: int, size: Any, stride: Any, requires_grad: bool = False, *_: Any) -> Tensor:
    tensor = storage.elements.as_strided(size, stride, offset).detach()  # torch checks the bounds
    limits.enforce(tensor.numel(), limits.TENSOR_ELEMENTS, "the number of elements in one tensor")
    return tensor.requires_grad_(requires_grad)


def _parameter(data: Tensor, requires_grad: bool, *_: Any) -> nn.Parameter:
    return nn.Parameter(data, requires_grad)


def _attribute(owner: Any, name: str) -> Attribute:
    is_class = isinstance(owner, type) and issubclass(owner, Opaque)
    is_forward = (is_class or isinstance(owner, Opaque | StandIn)) and re.fullmatch(r"[a-z_]*forward[a-z_]*", name)
    is_member = is_class and class_path(owner) == _INTERPOLATION and re.fullmatch(r"[A-Z][A-Z_]*", name)
    is_torchs = is_class and class_path(owner) == _TORCH_FUNCTIONS and name in _KEPT_BY_BLOCKS
    if name.startswith("__") or not (is_forward or is_member or is_torchs):
        raise refusal(f"looks up the attribute {name[:60]!r}")
    return Attribute(owner, name)


def _latin1(text: str, encoding: str) -> bytes:
    if encoding != "latin1":
        raise refusal("calls a codec")
    return text.encode("latin1")


def _of_list(cls: Callable[..., Any]) -> Callable[..., Any]:
    def build(items: Any = ()) -> Any:
        if not isinstance(items, list | tuple):  # a range or a tensor could be endless
            raise TypeError("expected a list")
        return cls(items)

    return build


_INTERPOLATION = ("torchvision.transforms.functional", "InterpolationMode")
_TORCH_FUNCTIONS = ("torch._C", "_VariableFunctionsClass")
_KEPT_BY_BLOCKS = ("sigmoid", "tanh", "relu", "softmax", "cat", "add", "mul", "mean", "max")  # `self.gate = torch.tanh`
_FUNCTIONS: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_parameter"): _parameter,
    # Attributes on tensors are dropped: torch before 2.0 cannot load them.
    ("torch._utils", "_rebuild_parameter_with_state"): _parameter,
    ("torch._tensor", "_rebuild_from_type_v2"): lambda rebuild, cls, arguments, state: _tensor(*arguments),
    ("torch", "Size"): _of_list(torch.Size),
    ("torch", "device"): lambda *name: torch.device(*name),
    ("torch.torch_version", "TorchVersion"): lambda version: "" + version,
    ("collections", "OrderedDict"): _of_list(OrderedDict),
    ("builtins", "set"): _of_list(set),
    ("builtins", "frozenset"): _of_list(frozenset),
    ("builtins", "range"): range,
    ("builtins", "xrange"): range,
    ("builtins", "slice"): lambda *ends: slice(*(end if end is None else index(end) for end in ends)),
    ("builtins", "bytes"): lambda: b"",
    ("builtins", "getattr"): _attribute,
    ("_codecs", "encode"): _latin1,
    ("dill._dill", "_load_type"): lambda name: {"set": Function(_of_list(set))}[name],  # ultralytics 8.0 used dill
    ("numpy", "ndarray"): lambda shape, code, data: array(data, NumpyType("" + code), shape, False),
    ("builtins", "bytearray"): lambda data, *encoding: _latin1(data, "latin1") if encoding else b"" + data,
    ("numpy", "dtype"): lambda code, *_: NumpyType("" + code),
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: PendingArray(),
    ("numpy.core.multiarray", "scalar"): lambda kind, data: kind.values(data).item(),
    ("numpy.core.numeric", "_frombuffer"): lambda data, kind, shape, order: array(data, kind, shape, order == "F"),
    **{("pathlib", name): lambda *parts: str(PurePosixPath(*parts)) for name in ("PosixPath", "PurePosixPath", "Path")},
    **{("pathlib", name): lambda *parts: str(PureWindowsPath(*parts)) for name in ("WindowsPath", "PureWindowsPath")},
}
_STORAGES = {
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
REAL_CLASSES = frozenset({*torch_classes(), FullBottleneck})
_NAMES: dict[tuple[str, str], Any] = {
    **{path: Function(run) for path, run in _FUNCTIONS.items()},
    **{("torch", f"{name}Storage"): StorageType(dtype) for name, dtype in _STORAGES.items()},
    **{("torch", str(dtype).removeprefix("torch.")): dtype for dtype in _STORAGES.values()},
    **{class_path(cls): cls for cls in REAL_CLASSES},
    ("torch.nn.modules.linear", "_LinearWithBias"): nn.Linear,  # gone from torch; a Linear loads everywhere
}
# Calls that we record and write back without making them.
HARMLESS_CALLS = {
    _INTERPOLATION,
    ("ultralytics.utils", "IterableSimpleNamespace"),
    ("ultralytics.yolo.utils", "IterableSimpleNamespace"),
    ("types", "SimpleNamespace"),
    ("datetime", "datetime"),
}
_SYNONYMS = {
    "__builtin__": "builtins",
    "pathlib._local": "pathlib",
    "numpy._core.multiarray": "numpy.core.multiarray",
    "numpy._core.numeric": "numpy.core.numeric",
}
_PLAIN_STANDARD_CLASSES = {("argparse", "Namespace"), *HARMLESS_CALLS}
_STANDARD_LIBRARY = {*sys.stdlib_module_names, "copy_reg", "commands", "cPickle"}  # with Python 2's names


_QUANTISED = re.compile(r"torch\.(QU?Int\w+Storage|_utils\._rebuild_qtensor|(ao\.)?nn\.(intrinsic\.)?quantized\..*)")


def resolve(module: str, name: str) -> Any:
    module = _SYNONYMS.get(module, module)
    if _QUANTISED.fullmatch(f"{module}.{name}"):
        raise InputError(
            "this model was quantised by torch, and its INT8 layers can be neither rewritten nor exported. "
            "Use the checkpoint that it was made from: `yolosurgery export --int8` quantises that."
        )
    if (module, name) in _NAMES:
        return _NAMES[module, name]
    is_standard = module.partition(".")[0] in _STANDARD_LIBRARY and (module, name) not in _PLAIN_STANDARD_CLASSES
    if is_standard or not all(part.isidentifier() for part in f"{module}.{name}".split(".")) or len(name) > 200:
        raise refusal(f"names {module[:60]}.{name[:60]}")
    if "." in name:  # protocol 4 spells `Detect.forward` as one name
        owner, _, member = name.partition(".")
        return _attribute(resolve(module, owner), member)
    return stand_in_class(module, name, Opaque)
