"""A restricted unpickler, which builds data and runs none of the file's code.

It extends pickle's Python implementation, since the C one cannot tell us whether a class is being
called or merely given state, and so cannot refuse the first.
"""

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from yolosurgery.checkpoint import allowlist
from yolosurgery.checkpoint.allowlist import GlobalName, is_opaque_class, unsafe_file_error
from yolosurgery.checkpoint.pickler import keeps_numpy_arrays
from yolosurgery.nn.block import class_path
from yolosurgery.nn.standin import Opaque, RecordedCall, stand_in_class
from yolosurgery.nn.torch_layers import NEWER_TORCH_ATTRIBUTES
from yolosurgery.safety import limits

_PythonUnpickler: Any = pickle._Unpickler
_OpcodeHandler = Callable[[Any], None]  # it is given the unpickler

# A file may not shadow a module's methods, but for two. YOLOv5 gives each layer a `type` string, and each fused Conv a
# `forward`, which `content_checks` examines.
_MODULE_METHODS = {name for name in dir(nn.Module) if callable(getattr(nn.Module, name))} - {"type", "forward"}
_MAX_NESTED_TUPLES = 1000
_MEMO_SEARCH_DEPTH = 10_000  # how far back in the memo an array's placeholder is looked for
# DetectMultiBackend keeps every local variable of its constructor, such as `self`, `cuda` and `__class__`.
# None of those is restored, and loading goes on to take the model out of it.
_BACKEND_CLASSES = ("DetectMultiBackend", "AutoBackend")
_KEPT_BACKEND_STATE = ("_modules", "names")


# These two are looked up by an object's id. Each holds that object, so that the id cannot be reused.
class _ConvertedArray(NamedTuple):
    as_list: list[Any]
    array: np.ndarray


class _TupleNesting(NamedTuple):
    outer: tuple[Any, ...]
    nested_count: int  # of the tuples inside it at any depth, counting a shared one each time


def _describe_callee(callee: Any) -> str:
    return ".".join(class_path(callee)) if isinstance(callee, type) else "a computed value"


def _check_state(state: Any, is_module: bool) -> None:
    """Refuse any state but a plain dict of attributes that replaces no method."""
    if not isinstance(state, dict) or not all(isinstance(key, str) for key in state):
        raise unsafe_file_error("restores an object through that object's own code")
    for key in state:
        if key.startswith("__") or key == "pickled_as" or (is_module and key in _MODULE_METHODS):
            raise unsafe_file_error(f"replaces the method {key[:60]}")


class RestrictedUnpickler(_PythonUnpickler):
    """An unpickler that resolves globals through the allowlist, and checks each opcode that could run code."""

    dispatch: dict[int, _OpcodeHandler]  # set at the end of this module

    def __init__(self, stream: io.BytesIO, load_storage: Callable[[Any], Any]) -> None:
        """Prepare to read one pickle. `load_storage` resolves torch's persistent ids.

        The stream is in memory, so no length that the pickle claims can make us allocate more.
        """
        super().__init__(stream, encoding="utf-8")
        self.persistent_load = load_storage
        # The base class sets these in `load`, which is replaced below.
        self.read = stream.read
        self.readline = stream.readline
        self.metastack: list[list[Any]] = []
        self.stack: list[Any] = []
        self.append = self.stack.append

        self.pickle_globals: set[GlobalName] = set()  # all that it has named so far
        self._converted_arrays: dict[int, _ConvertedArray] = {}
        self._tuple_nesting: dict[int, _TupleNesting] = {}

    def load(self) -> Any:
        """Run the pickle to its STOP opcode, within the limit on steps, and return the result."""
        read = self.read
        dispatch = self.dispatch
        for _ in range(limits.PICKLE_STEPS):
            opcode = read(1)
            if opcode == pickle.STOP:
                return self.stack.pop()
            if not opcode:
                raise EOFError("its pickle ends early")
            dispatch[opcode[0]](self)
        raise limits.exceeded_error(limits.PICKLE_STEPS, "the number of steps in its pickle")

    def find_class(self, module: str, name: str) -> Any:
        """Record a global, and resolve it through the allowlist."""
        self.pickle_globals.add((module, name))
        return allowlist.resolve_global(module, name)

    def _convert_array(self, value: Any) -> Any:
        """Turn a numpy array into plain Python values, and remember it in case a block turns out to hold it."""
        if not isinstance(value, np.ndarray):
            return value
        as_list = value.tolist()
        if value.ndim:
            self._converted_arrays[id(as_list)] = _ConvertedArray(as_list, value)
        return as_list

    def _recover_array(self, value: Any) -> Any:
        """Undo `_convert_array`. Any other value is returned as it is."""
        converted = self._converted_arrays.get(id(value))
        return value if converted is None else converted.array

    def _call(self, callee: Any, arguments: Any) -> Any:
        """Run a safe function, or record a harmless call. Refuse any other."""
        if not isinstance(arguments, tuple):
            raise TypeError("a call's arguments are not a tuple")
        if isinstance(callee, allowlist.SafeFunction):
            return self._convert_array(callee.run(*arguments))
        if is_opaque_class(callee) and class_path(callee) in allowlist.RECORDED_CALLS:
            return RecordedCall(callee, arguments)
        raise unsafe_file_error(f"calls {_describe_callee(callee)}")

    def _load_reduce(self) -> None:
        """Handle REDUCE, which calls a function."""
        arguments = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], arguments)

    def _load_newobj(self) -> None:
        """Handle NEWOBJ by making an empty instance, without the class's `__new__`. With arguments it is a call."""
        arguments = self.stack.pop()
        cls = self.stack.pop()
        is_allowed_class = is_opaque_class(cls) or (isinstance(cls, type) and cls in allowlist.REAL_CLASSES)
        if is_allowed_class and arguments == ():
            self.append(object.__new__(cls))
        else:
            self.append(self._call(cls, arguments))

    def _load_build(self) -> None:
        """Handle BUILD, which gives state to the object on top of the stack."""
        state = self.stack.pop()
        target = self.stack[-1]
        if isinstance(target, allowlist.NumpyDtype):
            target.byte_order = state[1]
        elif isinstance(target, allowlist.PendingArray):
            _version, shape, dtype, is_fortran_order, data = state
            array = allowlist.build_array(data, dtype, shape, is_fortran_order)
            self._replace_placeholder(self._convert_array(array))
        elif isinstance(target, OrderedDict) and list(state) == ["_metadata"]:  # a state dict's version numbers
            return
        elif isinstance(target, RecordedCall):
            _check_state(state, is_module=False)
            target.state = state
        elif isinstance(target, Opaque | nn.Module) and not vars(target):
            self._restore_object(target, state)
        else:
            raise unsafe_file_error("sets state on something that is not a new object")

    def _restore_object(self, target: Any, state: Any) -> None:
        """Set the attributes of a new, empty object. Only its state shows whether an unknown class is a module."""
        if isinstance(target, nn.Module) or (isinstance(state, dict) and "_modules" in state):
            self._restore_module(target, state)
        else:
            _check_state(state, is_module=False)
            vars(target).update(state)

    def _restore_module(self, module: Any, state: Any) -> None:
        """Set the attributes of a new module. An instance of an unknown class becomes a stand-in module."""
        if class_path(module)[1] in _BACKEND_CLASSES:
            state = {key: state[key] for key in _KEPT_BACKEND_STATE if key in state}
        _check_state(state, is_module=True)
        if keeps_numpy_arrays(state):
            state = {key: self._recover_array(value) for key, value in state.items()}
        if isinstance(module, Opaque):
            module.__class__ = stand_in_class(*module.pickled_as)
        nn.Module.__init__(module)  # fills what newer torch expects of every module
        vars(module).update(NEWER_TORCH_ATTRIBUTES.get(type(module), {}))
        module.__setstate__(state)

    def _replace_placeholder(self, value: Any) -> None:
        """Replace the top of the stack with `value`, and its memo entry too, so that later references find `value`."""
        placeholder = self.stack[-1]
        self.stack[-1] = value
        newest_key = len(self.memo) - 1
        stop_key = max(len(self.memo) - _MEMO_SEARCH_DEPTH, -1)
        for key in range(newest_key, stop_key, -1):
            if self.memo.get(key) is placeholder:
                self.memo[key] = value
                return

    def _check_tuple_nesting(self) -> None:
        """Limit the number of tuples inside the one that was just built.

        Hashing a tuple visits all of it, so a deep or heavily shared one would hang or crash Python.
        """
        outer = self.stack[-1]
        nested_count = 0
        for item in outer:
            if type(item) is tuple:
                nesting = self._tuple_nesting.get(id(item))
                nested_count += 1 if nesting is None else 1 + nesting.nested_count
        if nested_count:
            limits.enforce(nested_count, _MAX_NESTED_TUPLES, "the nesting of its tuples")
            self._tuple_nesting[id(outer)] = _TupleNesting(outer, nested_count)

    def _load_frame(self) -> None:
        """Skip FRAME's length, which is only a hint for buffering."""
        self.read(8)

    def _load_bytearray8(self) -> None:
        """Handle BYTEARRAY8. pickle's own version allocates the claimed length before reading any of it."""
        length = int.from_bytes(self.read(8), "little")
        self.append(self.read(length))

    def _refuse_opcode(self) -> None:
        raise unsafe_file_error("uses a pickle instruction that calls or imports")


def _guard_tuple_opcode(opcode: bytes) -> _OpcodeHandler:
    """Return pickle's handler for an opcode that builds a tuple, followed by a check of the tuple's nesting."""
    handler = _PythonUnpickler.dispatch[opcode[0]]

    def guarded(unpickler: RestrictedUnpickler) -> None:
        handler(unpickler)
        unpickler._check_tuple_nesting()

    return guarded


def _guard_insert_opcode(opcode: bytes, allowed_types: tuple[type, ...], operands: int | None) -> _OpcodeHandler:
    """Return pickle's handler for an opcode that adds items to a container, restricted to `allowed_types`.

    Adding items calls the container's own methods, so it has to be a plain one. `operands` is the number of values
    above it on the stack, or None if they are all those since the last MARK.
    """
    handler = _PythonUnpickler.dispatch[opcode[0]]

    def guarded(unpickler: RestrictedUnpickler) -> None:
        container = unpickler.metastack[-1][-1] if operands is None else unpickler.stack[-1 - operands]
        if type(container) not in allowed_types:
            raise unsafe_file_error(f"fills a {class_path(container)[1]} through that class's own code")
        handler(unpickler)

    return guarded


def _build_dispatch_table() -> dict[int, _OpcodeHandler]:
    """Return pickle's table of opcode handlers, with each unsafe one replaced, guarded or refused."""
    overrides: dict[bytes, _OpcodeHandler] = {
        pickle.FRAME: RestrictedUnpickler._load_frame,
        pickle.BYTEARRAY8: RestrictedUnpickler._load_bytearray8,
        pickle.REDUCE: RestrictedUnpickler._load_reduce,
        pickle.NEWOBJ: RestrictedUnpickler._load_newobj,
        pickle.BUILD: RestrictedUnpickler._load_build,
        pickle.APPEND: _guard_insert_opcode(pickle.APPEND, (list,), operands=1),
        pickle.APPENDS: _guard_insert_opcode(pickle.APPENDS, (list,), operands=None),
        pickle.SETITEM: _guard_insert_opcode(pickle.SETITEM, (dict, OrderedDict), operands=2),
        pickle.SETITEMS: _guard_insert_opcode(pickle.SETITEMS, (dict, OrderedDict), operands=None),
        pickle.ADDITEMS: _guard_insert_opcode(pickle.ADDITEMS, (set,), operands=None),
    }
    for opcode in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3):
        overrides[opcode] = _guard_tuple_opcode(opcode)
    for name in ("NEXT_BUFFER", "INST", "OBJ", "NEWOBJ_EX", "EXT1", "EXT2", "EXT4", "PERSID"):
        overrides[getattr(pickle, name)] = RestrictedUnpickler._refuse_opcode
    return _PythonUnpickler.dispatch | {opcode[0]: handler for opcode, handler in overrides.items()}


RestrictedUnpickler.dispatch = _build_dispatch_table()
