"""Writing stand-ins back under the names that they were read with, without importing those names."""

import pickle
import warnings
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from yolosurgery.nn.standin import Attribute, Call

_Python: Any = pickle._Pickler  # the C pickler insists on importing each class that it names
_UNPORTABLE = (PurePath, np.ndarray, np.generic)


def portable(value: Any) -> Any:
    """Paths and numpy values would tie a file to one operating system or numpy version."""
    if not isinstance(value, _UNPORTABLE):
        return value
    return str(value) if isinstance(value, PurePath) else value.tolist()


class _Pickler(_Python):
    def save_global(self, obj: Any, name: str | None = None) -> None:
        if path := getattr(obj, "pickled_as", None):
            self.write(pickle.GLOBAL + "{}\n{}\n".format(*path).encode())
            self.memoize(obj)
        else:
            super().save_global(obj, name)

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        super().save(portable(obj), save_persistent_id)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Attribute:
            return getattr, (obj.__self__, obj.__name__)
        if type(obj) is Call:
            return obj.function, obj.arguments, obj.state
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
