"""Writing stand-ins back under the names that they were read with, without importing those names."""

import pickle
import warnings
from collections import OrderedDict
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from yolosurgery.nn.standin import Attribute, RecordedCall

_Python: Any = pickle._Pickler  # the C pickler insists on importing each class that it names
_PLAIN = frozenset((str, int, float, bool, type(None), tuple, list, dict, set, OrderedDict))
_UNPORTABLE = (PurePath, np.ndarray, np.generic)


def portable(value: Any) -> Any:
    """Paths and numpy values would tie a file to one operating system or numpy version."""
    if not isinstance(value, _UNPORTABLE):
        return value
    return str(value) if isinstance(value, PurePath) else value.tolist()


def keeps_arrays(state: dict[str, Any]) -> bool:
    """A fork's block may compute with one. Those on a root are only a record of its training."""
    return "save" not in state


class _Array(NamedTuple):
    """Pickles as a call that every numpy version has."""

    values: np.ndarray

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = self.values.astype(self.values.dtype.newbyteorder("="))
        return np.ndarray, (values.shape, values.dtype.str[1:], bytearray(values.tobytes()))


class _Pickler(_Python):
    def save_global(self, obj: Any, name: str | None = None) -> None:
        if path := getattr(obj, "pickled_as", None):
            self.write(pickle.GLOBAL + "{}\n{}\n".format(*path).encode())
            self.memoize(obj)
        else:
            super().save_global(obj, name)

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        # Most of a model's pickle is attribute names and empty hook tables, which can skip the general route.
        cls, known = type(obj), self.memo.get(id(obj))
        if known and (cls is str or cls is type):
            self.write(self.get(known[0]))
        elif cls is OrderedDict and not obj and not known and (made := self.memo.get(id(OrderedDict))):
            self.write(self.get(made[0]) + pickle.EMPTY_TUPLE + pickle.REDUCE)
            self.memoize(obj)
        else:
            super().save(portable(obj), save_persistent_id and cls not in _PLAIN)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Attribute:
            return getattr, (obj.__self__, obj.__name__)
        if type(obj) is RecordedCall:
            return obj.function, obj.arguments, obj.state
        state = vars(obj) if isinstance(obj, torch.nn.Module) else {}
        arrays = {k: _Array(v) for k, v in state.items() if isinstance(v, np.ndarray) and not v.dtype.hasobject}
        if arrays and keeps_arrays(state):
            create, arguments, stored, *_ = obj.__reduce_ex__(2)
            return create, arguments, stored | arrays
        return NotImplemented


_PICKLE: Any = SimpleNamespace(__name__="pickle", Pickler=_Pickler, dump=pickle.dump)


def write(content: Any, path: Path, legacy: bool) -> None:
    with open(path, "wb") as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Couldn't retrieve source code")  # the old container looks for it
        try:
            # Not torch.save, which ultralytics replaces.
            torch.serialization.save(content, stream, _PICKLE, 2, _use_new_zipfile_serialization=not legacy)
        except RuntimeError as error:
            # When the disk fills, torch's writer fails again in closing and hides the first error.
            if isinstance(error.__context__, OSError | KeyboardInterrupt):
                raise error.__context__ from None
            raise
