"""The allowlist that resolves a pickle's globals. Nothing is ever imported because a file names it.

A global resolves to a safe reimplementation, to one of torch's own layer classes or dtypes, or to an inert stand-in
class. Otherwise the file is refused.
"""

import re
import sys
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from operator import index
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from yolosurgery.errors import InputError, UnsafeFileError
from yolosurgery.nn import FullBottleneck
from yolosurgery.nn.block import class_path
from yolosurgery.nn.standin import MethodReference, Opaque, StandIn, stand_in_class
from yolosurgery.nn.torch_layers import torch_classes
from yolosurgery.safety import limits

GlobalName = tuple[str, str]  # the module and name of a class or function, as a pickle gives them
T = TypeVar("T")

_MAX_NAME_LENGTH = 200
_INTERPOLATION_MODE = ("torchvision.transforms.functional", "InterpolationMode")
# torch pickles its native functions as attributes of this class. A block may keep one: `self.gate = torch.tanh`.
_TORCH_FUNCTION_OWNER = ("torch._C", "_VariableFunctionsClass")
_ALLOWED_TORCH_FUNCTIONS = ("sigmoid", "tanh", "relu", "softmax", "cat", "add", "mul", "mean", "max")


def unsafe_file_error(action: str) -> UnsafeFileError:
    """Return the error for a file that does something forbidden. `action` completes "the file ..."."""
    return UnsafeFileError(
        f"the file {action}, which no YOLOv5 checkpoint needs. None of it was run. "
        "If you trust it, load it where it was made and save only the model."
    )


@dataclass(frozen=True)
class SafeFunction:
    """A safe reimplementation of a function that a pickle may call. The unpickler calls nothing else."""

    run: Callable[..., Any]


@dataclass(frozen=True)
class StorageType:
    """A substitute for a storage class such as `torch.FloatStorage`."""

    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Storage:
    """A flat buffer that tensors are views of. It is filled after the pickle has been read."""

    elements: Tensor


@dataclass
class NumpyDtype:
    """A substitute for `numpy.dtype` that decodes only booleans, numbers and fixed-width strings."""

    code: str  # such as "f4"
    byte_order: str = "="

    def decode_array(self, data: bytes) -> np.ndarray:
        """Return the flat array that `data` encodes."""
        if not re.fullmatch(r"[biufU]\d{1,4}", self.code):
            raise unsafe_file_error(f"holds numpy values of type {self.code[:20]}")
        byte_order: Any = ">" if self.byte_order == ">" else "<"
        return np.frombuffer(data, np.dtype(self.code).newbyteorder(byte_order))


class PendingArray:
    """A placeholder for a numpy array, until a BUILD opcode supplies its contents.

    The array ends up as plain Python values, unless a block holds it as an attribute.
    """


def _require_type(value: Any, expected: type[T]) -> T:
    """Return an argument from a pickle if it has this type, and else raise TypeError.

    Check every argument before calling a method of it. A stand-in's attributes are the file's to choose, so the method
    could be the constructor of a torch layer, which allocates whatever it is told to.
    """
    if not isinstance(value, expected):
        raise TypeError(f"expected a {expected.__name__}")
    return value


def build_array(data: Any, dtype: NumpyDtype, shape: tuple[int, ...], is_fortran_order: bool) -> Any:
    """Decode a pickled numpy array. An array of objects, or an empty one, comes back as a list."""
    if isinstance(data, list):  # an array of objects
        return data
    values = _require_type(dtype, NumpyDtype).decode_array(data).reshape(shape, order="F" if is_fortran_order else "C")
    limits.enforce(values.size, limits.VALUES, "the size of a numpy array")
    return values if values.size else []


def is_opaque_class(value: Any) -> bool:
    """Return whether `value` is the inert class that a global outside the allowlist resolves to."""
    return isinstance(value, type) and issubclass(value, Opaque)


def _rebuild_tensor(
    storage: Storage, offset: int, size: Any, stride: Any, requires_grad: bool = False, *_: Any
) -> Tensor:
    elements = _require_type(storage, Storage).elements
    tensor = elements.as_strided(size, stride, offset).detach()  # torch checks the bounds
    limits.enforce(tensor.numel(), limits.TENSOR_ELEMENTS, "the number of elements in one tensor")
    return tensor.requires_grad_(requires_grad)


def _rebuild_parameter(data: Tensor, requires_grad: bool, *_: Any) -> nn.Parameter:
    return nn.Parameter(data, requires_grad)


def _record_getattr(owner: Any, name: str) -> MethodReference:
    """Record `getattr(owner, name)` without performing it, if it is one of the three lookups that real files make."""
    is_class = is_opaque_class(owner)
    is_stand_in = is_class or isinstance(owner, Opaque | StandIn)
    owner_path = class_path(owner) if is_class else None
    is_forward_method = is_stand_in and re.fullmatch(r"[a-z_]*forward[a-z_]*", name)
    is_enum_member = owner_path == _INTERPOLATION_MODE and re.fullmatch(r"[A-Z][A-Z_]*", name)
    is_torch_function = owner_path == _TORCH_FUNCTION_OWNER and name in _ALLOWED_TORCH_FUNCTIONS
    if name.startswith("__") or not (is_forward_method or is_enum_member or is_torch_function):
        raise unsafe_file_error(f"looks up the attribute {name[:60]!r}")
    return MethodReference(owner, name)


def _require_str(value: Any) -> str:
    """Return `value` if it is a string. The concatenation raises TypeError for anything else."""
    return "" + value


def _encode_latin1(text: str, encoding: str) -> bytes:
    """Convert text to bytes, which is how pickle protocol 2 stores them. No other codec is allowed."""
    if encoding != "latin1":
        raise unsafe_file_error("calls a codec")
    return _require_type(text, str).encode("latin1")


def _build_bytearray(data: Any, *encoding: Any) -> bytes:
    """Return the contents of a pickled bytearray. `bytearray(n)`, which would allocate, raises TypeError."""
    return _encode_latin1(data, "latin1") if encoding else b"" + data


def _build_slice(*bounds: Any) -> slice:
    """Build a slice whose bounds are integers or None."""
    return slice(*(bound if bound is None else index(bound) for bound in bounds))


def _list_only_constructor(container_type: Callable[..., Any]) -> Callable[..., Any]:
    """Return a constructor that takes its items only from a list or tuple. A range or a tensor could be endless."""

    def construct(items: Any = ()) -> Any:
        if not isinstance(items, list | tuple):
            raise TypeError("expected a list")
        return container_type(items)

    return construct


def _load_dill_type(name: str) -> SafeFunction:
    """Resolve the one type that ultralytics 8.0, which pickled with dill, stores by name."""
    return {"set": SafeFunction(_list_only_constructor(set))}[name]


def _join_posix_path(*parts: str) -> str:
    return str(PurePosixPath(*parts))


def _join_windows_path(*parts: str) -> str:
    return str(PureWindowsPath(*parts))


_SAFE_FUNCTIONS: dict[GlobalName, Callable[..., Any]] = {
    # torch
    ("torch._utils", "_rebuild_tensor_v2"): _rebuild_tensor,
    ("torch._utils", "_rebuild_parameter"): _rebuild_parameter,
    # These two drop the attributes on a tensor, which torch before 2.0 cannot load.
    ("torch._utils", "_rebuild_parameter_with_state"): _rebuild_parameter,
    ("torch._tensor", "_rebuild_from_type_v2"): lambda rebuild, cls, arguments, state: _rebuild_tensor(*arguments),
    ("torch", "Size"): _list_only_constructor(torch.Size),
    ("torch", "device"): lambda *arguments: torch.device(*arguments),
    ("torch.torch_version", "TorchVersion"): _require_str,
    # The standard library, and dill
    ("collections", "OrderedDict"): _list_only_constructor(OrderedDict),
    ("builtins", "set"): _list_only_constructor(set),
    ("builtins", "frozenset"): _list_only_constructor(frozenset),
    ("builtins", "range"): range,
    ("builtins", "xrange"): range,
    ("builtins", "slice"): _build_slice,
    ("builtins", "bytes"): lambda: b"",
    ("builtins", "bytearray"): _build_bytearray,
    ("builtins", "getattr"): _record_getattr,
    ("_codecs", "encode"): _encode_latin1,
    ("pathlib", "Path"): _join_posix_path,
    ("pathlib", "PosixPath"): _join_posix_path,
    ("pathlib", "PurePosixPath"): _join_posix_path,
    ("pathlib", "WindowsPath"): _join_windows_path,
    ("pathlib", "PureWindowsPath"): _join_windows_path,
    ("dill._dill", "_load_type"): _load_dill_type,
    # numpy
    ("numpy", "ndarray"): lambda shape, code, data: build_array(data, NumpyDtype(_require_str(code)), shape, False),
    ("numpy", "dtype"): lambda code, *_: NumpyDtype(_require_str(code)),
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: PendingArray(),
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: _require_type(dtype, NumpyDtype).decode_array(data).item(),
    ("numpy.core.numeric", "_frombuffer"): lambda data, dtype, shape, order: build_array(
        data, dtype, shape, order == "F"
    ),
}
_STORAGE_DTYPES = {
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
# The classes that are instantiated as themselves, though never through their constructors. All others get stand-ins.
REAL_CLASSES = frozenset({*torch_classes(), FullBottleneck})
_ALLOWED_GLOBALS: dict[GlobalName, Any] = {
    **{path: SafeFunction(function) for path, function in _SAFE_FUNCTIONS.items()},
    **{("torch", name): StorageType(dtype) for name, dtype in _STORAGE_DTYPES.items()},
    **{("torch", str(dtype).removeprefix("torch.")): dtype for dtype in _STORAGE_DTYPES.values()},
    **{class_path(cls): cls for cls in REAL_CLASSES},
    ("torch.nn.modules.linear", "_LinearWithBias"): nn.Linear,  # gone from torch; a Linear loads everywhere
}
# Harmless calls, which are recorded and written back without being made.
RECORDED_CALLS = {
    _INTERPOLATION_MODE,
    ("ultralytics.utils", "IterableSimpleNamespace"),
    ("ultralytics.yolo.utils", "IterableSimpleNamespace"),
    ("types", "SimpleNamespace"),
    ("datetime", "datetime"),
}
_MODULE_ALIASES = {
    "__builtin__": "builtins",
    "pathlib._local": "pathlib",
    "numpy._core.multiarray": "numpy.core.multiarray",
    "numpy._core.numeric": "numpy.core.numeric",
}
_STANDARD_LIBRARY = {*sys.stdlib_module_names, "copy_reg", "commands", "cPickle"}  # with Python 2's names
# The only names in the standard library that get a stand-in.
_STANDARD_DATA_CLASSES = {("argparse", "Namespace"), *RECORDED_CALLS}
_QUANTISED_GLOBAL = re.compile(
    r"torch\.(QU?Int\w+Storage|_utils\._rebuild_qtensor|(ao\.)?nn\.(intrinsic\.)?quantized\..*)"
)


def resolve_global(module: str, name: str) -> Any:
    """Return the allowed object or inert stand-in class for a pickle's global, without importing anything.

    Raises UnsafeFileError for a malformed name, and for most of the standard library.
    """
    module = _MODULE_ALIASES.get(module, module)
    dotted_name = f"{module}.{name}"
    if _QUANTISED_GLOBAL.fullmatch(dotted_name):
        raise InputError(
            "this model was quantised by torch, and its INT8 layers can be neither rewritten nor exported. "
            "Use the checkpoint that it was made from: `yolosurgery export --int8` quantises that."
        )
    if (module, name) in _ALLOWED_GLOBALS:
        return _ALLOWED_GLOBALS[module, name]
    package = module.partition(".")[0]
    is_forbidden = package in _STANDARD_LIBRARY and (module, name) not in _STANDARD_DATA_CLASSES
    is_well_formed = all(part.isidentifier() for part in dotted_name.split(".")) and len(name) <= _MAX_NAME_LENGTH
    if is_forbidden or not is_well_formed:
        raise unsafe_file_error(f"names {module[:60]}.{name[:60]}")
    if "." in name:  # protocol 4 stores `Detect.forward` as one name
        owner, _, attribute = name.partition(".")
        return _record_getattr(resolve_global(module, owner), attribute)
    return stand_in_class(module, name, Opaque)
