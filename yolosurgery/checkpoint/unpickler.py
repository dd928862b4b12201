"""An unpickler that builds data and runs nothing.

It extends pickle's Python implementation, since the C one cannot tell us whether a class is being
called or merely given state, and so cannot refuse the first.
"""

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from yolosurgery.checkpoint import allowed
from yolosurgery.checkpoint.allowed import refusal
from yolosurgery.checkpoint.pickler import keeps_arrays
from yolosurgery.nn.block import class_path
from yolosurgery.nn.standin import Opaque, RecordedCall, stand_in_class
from yolosurgery.nn.torch_layers import LATER_ATTRIBUTES
from yolosurgery.safety import limits

_Python: Any = pickle._Unpickler
_METHODS = {name for name in dir(nn.Module) if callable(getattr(nn.Module, name))} - {"type", "forward"}
_TUPLE_OPCODES = (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
_TUPLE_WEIGHT = 1000
# DetectMultiBackend keeps every local variable of its constructor, such as `self`, `cuda` and `__class__`.
# None of those is restored, and loading goes on to take the model out of it.
_BACKENDS = ("DetectMultiBackend", "AutoBackend")
_KEPT_OF_A_BACKEND = ("_modules", "names")


def _is_stand_in_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Opaque)


def _name(value: Any) -> str:
    return ".".join(class_path(value)) if isinstance(value, type) else "a computed value"


def _check_state(state: Any, is_module: bool) -> None:
    if not isinstance(state, dict) or not all(isinstance(key, str) for key in state):
        raise refusal("restores an object through that object's own code")
    for key in state:
        if key.startswith("__") or key == "pickled_as" or (is_module and key in _METHODS):
            raise refusal(f"replaces the method {key[:60]}")


class Unpickler(_Python):
    dispatch = dict(_Python.dispatch)

    def __init__(self, stream: io.BytesIO, load_storage: Callable[[Any], Any]) -> None:
        """The stream is in memory, so no length that the pickle claims can make us allocate more."""
        super().__init__(stream, encoding="utf-8")
        self.read, self.readline = stream.read, stream.readline
        self.persistent_load = load_storage
        self.metastack: list[list[Any]] = []
        self.stack: list[Any] = []
        self.append = self.stack.append
        self.named: set[tuple[str, str]] = set()
        self._arrays: dict[int, tuple[Any, np.ndarray]] = {}  # by the list that stands for each
        self._tuple_weights: dict[int, tuple[tuple[Any, ...], int]] = {}

    def load(self) -> Any:
        read, dispatch = self.read, self.dispatch
        for _ in range(limits.PICKLE_STEPS):
            opcode = read(1)
            if opcode == pickle.STOP:
                return self.stack.pop()
            if not opcode:
                raise EOFError("its pickle ends early")
            dispatch[opcode[0]](self)
        raise limits.exceeded(limits.PICKLE_STEPS, "the number of steps in its pickle")

    def find_class(self, module: str, name: str) -> Any:
        self.named.add((module, name))
        return allowed.resolve(module, name)

    def _plain(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        values = value.tolist()
        if value.ndim:
            self._arrays[id(values)] = values, value
        return values

    def _call(self, function: Any, arguments: Any) -> Any:
        if not isinstance(arguments, tuple):
            raise TypeError("a call's arguments are not a tuple")
        if isinstance(function, allowed.Function):
            return self._plain(function.run(*arguments))
        if _is_stand_in_class(function) and class_path(function) in allowed.HARMLESS_CALLS:
            return RecordedCall(function, arguments)
        raise refusal(f"calls {_name(function)}")

    def _reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], arguments)

    def _new_object(self) -> None:
        arguments, cls = self.stack.pop(), self.stack.pop()
        is_class = _is_stand_in_class(cls) or (isinstance(cls, type) and cls in allowed.REAL_CLASSES)
        self.append(object.__new__(cls) if is_class and arguments == () else self._call(cls, arguments))

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, allowed.NumpyType):
            target.byte_order = state[1]
        elif isinstance(target, allowed.PendingArray):
            _, shape, kind, fortran, data = state
            self._replace_top(self._plain(allowed.array(data, kind, shape, fortran)))
        elif isinstance(target, OrderedDict) and list(state) == ["_metadata"]:  # a state dict's version numbers
            return
        elif isinstance(target, RecordedCall):
            _check_state(state, is_module=False)
            target.state = state
        elif isinstance(target, Opaque | nn.Module) and not vars(target):
            self._restore(target, state)
        else:
            raise refusal("sets state on something that is not a new object")

    def _restore(self, target: Any, state: Any) -> None:
        is_module = isinstance(target, nn.Module) or (isinstance(state, dict) and "_modules" in state)
        if is_module and class_path(target)[1] in _BACKENDS:
            state = {key: state[key] for key in _KEPT_OF_A_BACKEND if key in state}
        _check_state(state, is_module)
        if is_module and keeps_arrays(state):
            state = {key: self._arrays.get(id(value), (None, value))[1] for key, value in state.items()}
        if not is_module:
            vars(target).update(state)
            return
        if isinstance(target, Opaque):
            target.__class__ = stand_in_class(*target.pickled_as)
        nn.Module.__init__(target)  # fills what newer torch expects of every module
        vars(target).update(LATER_ATTRIBUTES.get(type(target), {}))
        target.__setstate__(state)

    def _replace_top(self, value: Any) -> None:
        placeholder, self.stack[-1] = self.stack[-1], value
        for key in range(len(self.memo) - 1, max(len(self.memo) - 10_000, -1), -1):
            if self.memo.get(key) is placeholder:
                self.memo[key] = value
                return

    def _weigh_tuple(self) -> None:
        """Hashing a tuple visits all of it, so a deep or heavily shared one would hang or crash Python."""
        made = self.stack[-1]
        inner = [self._tuple_weights.get(id(item), ((), 0))[1] + 1 for item in made if type(item) is tuple]
        if inner:
            limits.enforce(sum(inner), _TUPLE_WEIGHT, "the nesting of its tuples")
            self._tuple_weights[id(made)] = made, sum(inner)

    def _unsupported(self) -> None:
        raise refusal("uses a pickle instruction that calls or imports")


def _then_weigh(load: Callable[[Any], None]) -> Callable[[Unpickler], None]:
    def load_and_weigh(unpickler: Unpickler) -> None:
        load(unpickler)
        unpickler._weigh_tuple()

    return load_and_weigh


def _only_into(containers: tuple[type, ...], depth: int | None, load: Callable[[Any], None]) -> Callable[[Any], None]:
    """Adding items calls the target's own methods, so the target has to be a plain container."""

    def checked(unpickler: Unpickler) -> None:
        target = unpickler.metastack[-1][-1] if depth is None else unpickler.stack[-depth]
        if type(target) not in containers:
            raise refusal(f"fills a {class_path(target)[1]} through that class's own code")
        load(unpickler)

    return checked


_dispatch = Unpickler.dispatch
_dispatch[pickle.FRAME[0]] = lambda unpickler: unpickler.read(8)  # only a hint for buffering
_dispatch[pickle.REDUCE[0]] = Unpickler._reduce
_dispatch[pickle.NEWOBJ[0]] = Unpickler._new_object
_dispatch[pickle.BUILD[0]] = Unpickler._build
for _opcode in _TUPLE_OPCODES:
    _dispatch[_opcode[0]] = _then_weigh(_dispatch[_opcode[0]])
for _opcode, _containers, _depth in (
    (pickle.APPEND, (list,), 2),
    (pickle.APPENDS, (list,), None),
    (pickle.SETITEM, (dict, OrderedDict), 3),
    (pickle.SETITEMS, (dict, OrderedDict), None),
    (pickle.ADDITEMS, (set,), None),
):
    _dispatch[_opcode[0]] = _only_into(_containers, _depth, _dispatch[_opcode[0]])
for _refused in ("NEXT_BUFFER", "INST", "OBJ", "NEWOBJ_EX", "EXT1", "EXT2", "EXT4", "PERSID"):
    _dispatch[getattr(pickle, _refused)[0]] = Unpickler._unsupported


def _load_bytearray(unpickler: Unpickler) -> None:
    # pickle's own version allocates the claimed length before reading any of it.
    unpickler.append(unpickler.read(int.from_bytes(unpickler.read(8), "little")))


_dispatch[pickle.BYTEARRAY8[0]] = _load_bytearray
