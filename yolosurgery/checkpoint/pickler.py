"""Writing a checkpoint: stand-ins go back under the names that they were read with, which are never imported."""

import pickle
import warnings
from collections import OrderedDict
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from yolosurgery.nn.standin import MethodReference, RecordedCall

_PythonPickler: Any = pickle._Pickler  # the C pickler insists on importing each class that it names
_PROTOCOL = 2  # torch.save's default
# These are never storages, so torch need not be asked for their persistent ids.
_PLAIN_TYPES = frozenset((str, int, float, bool, type(None), tuple, list, dict, set, OrderedDict))
_UNPORTABLE_TYPES = (PurePath, np.ndarray, np.generic)


def to_portable(value: Any) -> Any:
    """Turn a path into a string, and a numpy value into plain Python. Any other value is returned as it is.

    They would tie a file to one operating system or numpy version.
    """
    if not isinstance(value, _UNPORTABLE_TYPES):
        return value
    return str(value) if isinstance(value, PurePath) else value.tolist()


def keeps_numpy_arrays(module_state: dict[str, Any]) -> bool:
    """Return whether a module's numpy attributes stay arrays, and do not become lists.

    A fork's block may compute with one. Those on the root module, which alone has `save`, only record its training.
    """
    return "save" not in module_state


class _PortableArray(NamedTuple):
    """A numpy array that pickles as a call that every numpy version has."""

    values: np.ndarray

    def __reduce_ex__(self, protocol: Any) -> Any:
        native = self.values.astype(self.values.dtype.newbyteorder("="))
        type_code = native.dtype.str[1:]  # without the byte order
        return np.ndarray, (native.shape, type_code, bytearray(native.tobytes()))


def _reduce_module(module: torch.nn.Module) -> Any:
    """Return how to pickle a module that keeps numpy arrays, or NotImplemented for the usual way."""
    state = vars(module)
    arrays = {
        name: _PortableArray(value)
        for name, value in state.items()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject
    }
    if not (arrays and keeps_numpy_arrays(state)):
        return NotImplemented
    reduced: Any = module.__reduce_ex__(_PROTOCOL)
    constructor, arguments, pickled_state, *_ = reduced
    return constructor, arguments, pickled_state | arrays


class _StandInPickler(_PythonPickler):
    """A pickler that writes each stand-in as the class, attribute lookup or call that it stands for."""

    def save_global(self, obj: Any, name: str | None = None) -> None:
        if path := getattr(obj, "pickled_as", None):
            module, class_name = path
            self.write(pickle.GLOBAL + f"{module}\n{class_name}\n".encode())
            self.memoize(obj)
        else:
            super().save_global(obj, name)

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        # Most of a model's pickle is attribute names and empty hook tables, which can skip the general route.
        # An entry of the memo is (index, object).
        cls = type(obj)
        memo_entry = self.memo.get(id(obj))
        if memo_entry and (cls is str or cls is type):
            self.write(self.get(memo_entry[0]))
            return
        if cls is OrderedDict and not obj and not memo_entry:
            class_entry = self.memo.get(id(OrderedDict))
            if class_entry:
                self.write(self.get(class_entry[0]) + pickle.EMPTY_TUPLE + pickle.REDUCE)
                self.memoize(obj)
                return
        super().save(to_portable(obj), save_persistent_id and cls not in _PLAIN_TYPES)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is MethodReference:
            return getattr, (obj.__self__, obj.__name__)
        if type(obj) is RecordedCall:
            return obj.function, obj.arguments, obj.state
        if isinstance(obj, torch.nn.Module):
            return _reduce_module(obj)
        return NotImplemented


_PICKLE_MODULE: Any = SimpleNamespace(__name__="pickle", Pickler=_StandInPickler, dump=pickle.dump)


def write(content: Any, path: Path, legacy: bool) -> None:
    """Write `content` as torch.save would: in the zip container or, if `legacy`, in the one from before torch 1.6."""
    with open(path, "wb") as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Couldn't retrieve source code")  # the legacy container looks for it
        try:
            # Not torch.save, which ultralytics replaces.
            torch.serialization.save(
                content, stream, _PICKLE_MODULE, _PROTOCOL, _use_new_zipfile_serialization=not legacy
            )
        except RuntimeError as error:
            # When the disk fills, torch's writer fails again in closing and hides the first error.
            if isinstance(error.__context__, OSError | KeyboardInterrupt):
                raise error.__context__ from None
            raise
