"""A checkpoint as a live model of its repo's own classes. Only the process that `repo_process` starts has one.

Our interpreter imports that code. With --python, it may borrow that environment's packages, and what they compute
there stays the reference for every verdict.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from traceback import extract_tb, format_exception_only
from typing import Any
from unittest.mock import MagicMock

from torch import nn

from yolosurgery.backends.repo import worker
from yolosurgery.backends.repo.runner import Repo
from yolosurgery.checkpoint import archive
from yolosurgery.checkpoint.checkpoint import Checkpoint, read
from yolosurgery.errors import RunError
from yolosurgery.flags import flag
from yolosurgery.model.network import Network
from yolosurgery.model.probing import probe_classes
from yolosurgery.nn.block import Block
from yolosurgery.nn.torch_layers import LATER_ATTRIBUTES
from yolosurgery.safety.files import PathLike

_PRINT_PATH = "import json, sys; print(json.dumps([entry for entry in sys.path if entry]))"
# What YOLOv5 imports for its plots, logs and data. Another Python's builds of these cannot be borrowed.
_NOT_FOR_MODELS = (
    "pandas",
    "seaborn",
    "matplotlib",
    "scipy",
    "IPython",
    "pkg_resources",
    "tensorboard",
    "git",
    "psutil",
)


class NotImportable(RunError):
    """By our interpreter. That of --python may still run it."""


class _Absent(MagicMock):
    __path__: list[str] = []
    __spec__ = None


class RepoLoader:
    def __init__(self, repo: Repo, step: Callable[[str], AbstractContextManager[None]]) -> None:
        """Each `step` has the time limit."""
        self.repo, self._step = repo, step
        if repo.has_own_python:
            with step("start"), Popen([repo.python, "-c", _PRINT_PATH], stdout=PIPE, stdin=DEVNULL) as other:
                printed = other.communicate()[0].splitlines()
            sys.path += json.loads(printed[-1]) if other.returncode == 0 and printed else []
        worker.enter(str(repo.folder))
        sys.path.append(sys.path.pop(0))

    def _done_without(self, error: Exception) -> bool:
        """Puts an inert object in place of the package that failed, if no model computes with that."""
        frames = [part for frame in extract_tb(error.__traceback__) for part in Path(frame.filename).parts]
        names = [*frames, str(getattr(error, "name", "")).partition(".")[0]]
        package = next((name for name in names if name in _NOT_FOR_MODELS), None)
        missing = getattr(error, "name", None) if isinstance(sys.modules.get(package or ""), _Absent) else package
        if not (self.repo.has_own_python and missing) or isinstance(sys.modules.get(missing), _Absent):
            return False
        sys.modules[missing] = _Absent()
        return True

    def _retried(self, work: Callable[[], Any]) -> Any:
        while True:
            try:
                return work()
            except Exception as error:
                if not self._done_without(error):
                    raise

    def _content(self, path: PathLike, shown_as: PathLike) -> Any:
        with tempfile.TemporaryDirectory(prefix="yolosurgery-") as scratch:
            readable = archive.for_torch(Path(path).absolute(), Path(scratch, "packed.pt"))
            return self._in_its_folder(partial(worker.unpickled, str(readable)), shown_as)

    def build(self, config: dict[Any, Any]) -> Block:
        """With the repo's parser."""
        return self._in_its_folder(lambda: import_module("models.yolo").Model(config), f"the yaml of {flag('--cfg')}")

    def _in_its_folder(self, work: Callable[[], Any], shown_as: PathLike) -> Any:
        here, folder = os.getcwd(), str(self.repo.folder)
        with self._step(f"load {shown_as}"):
            sys.path.insert(0, folder)  # only for now, or its `onnx` folder would hide the package from us
            os.chdir(folder)
            try:
                return self._retried(work)
            except (Exception, SystemExit) as error:
                problem = format_exception_only(error)[-1].strip()
                if not self.repo.has_own_python:
                    raise self.repo.failure(f"load {shown_as}", problem) from error
                raise NotImportable(
                    f"This command has to import the code in {folder} into yolosurgery's own Python, where it cannot "
                    f"load {shown_as} ({problem[:300]}). Check {flag('--repo')}, or install there what it lacks. "
                    f"`verify` needs only {flag('--python')}, so it can check the repo's own export."
                ) from error
            finally:
                os.chdir(here)
                sys.path.remove(folder)

    def load_with_repo_classes(self, checkpoint: Checkpoint, path: PathLike, shown_as: PathLike) -> Checkpoint:
        """`checkpoint` is our own reading of `path`, which has already refused any file that would run code."""
        live = Checkpoint(self._content(path, shown_as))
        live.standardise()
        for key in ("model", "ema"):
            if isinstance(checkpoint.content.get(key), nn.Module):
                checkpoint.content[key] = live.content[key]
                for part in live.content[key].modules():
                    vars(part).update({**LATER_ATTRIBUTES.get(type(part), {}), **vars(part)})
        return checkpoint

    def load(self, path: PathLike, size: tuple[int, int] | None = None) -> Checkpoint:
        """With the findings on its classes recorded."""
        checkpoint = self.load_with_repo_classes(read(path, is_fork=True), path, path)
        self._study(checkpoint.weights.predicting, path, size)
        return checkpoint

    def _study(self, network: Network, path: PathLike, size: tuple[int, int] | None) -> None:
        try:
            with self._step(f"run {path}"):
                probe_classes(network, size)
        except RunError as error:
            raise RunError(
                f"{path}: {error} If it takes two images, or only another size, we cannot check it. "
                f"Without {flag('--repo')}, it can still be inspected, stripped and renamed."
            ) from error
