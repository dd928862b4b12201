"""Loading a checkpoint as a live model of its repo's own classes.

This imports the repo's code into our interpreter, so it happens only in the child process of `process.run_with_repo`.
With --python, it may borrow that environment's packages. What the code computes there stays the reference for every
verdict.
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
from yolosurgery.backends.repo.settings import Repo
from yolosurgery.checkpoint import archive
from yolosurgery.checkpoint.checkpoint import Checkpoint, read
from yolosurgery.errors import RunError
from yolosurgery.flags import flag
from yolosurgery.model.probing import probe_classes
from yolosurgery.nn.block import Block
from yolosurgery.nn.torch_layers import NEWER_TORCH_ATTRIBUTES
from yolosurgery.safety.files import PathLike

_PRINT_SYS_PATH = "import json, sys; print(json.dumps([entry for entry in sys.path if entry]))"
# What YOLOv5 imports for its plots, logs and data. No model computes with these, so they can be mocked where another
# Python's builds of them cannot be borrowed.
_MOCKABLE_PACKAGES = (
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
    """Our interpreter cannot import the repo's code. That of --python may still run it."""


class _MockPackage(MagicMock):
    __path__: list[str] = []
    __spec__ = None


def _is_mocked(module_name: str) -> bool:
    return isinstance(sys.modules.get(module_name), _MockPackage)


def _mock_failed_import(error: Exception) -> bool:
    """Replace the mockable module that caused `error` with a mock, and return whether there was one."""
    failed_module = getattr(error, "name", None)  # of an ImportError
    path_parts = [part for frame in extract_tb(error.__traceback__) for part in Path(frame.filename).parts]
    suspects = [*path_parts, str(failed_module).partition(".")[0]]
    package = next((name for name in suspects if name in _MOCKABLE_PACKAGES), None)
    # The submodules of a mocked package fail to import in their turn.
    module_name = failed_module if package and _is_mocked(package) else package
    if not module_name or _is_mocked(module_name):
        return False
    sys.modules[module_name] = _MockPackage()
    return True


class RepoLoader:
    """Loads checkpoints and builds yamls with a repo's classes."""

    def __init__(self, repo: Repo, timed_step: Callable[[str], AbstractContextManager[None]]) -> None:
        """Make the repo importable. `timed_step(action)` puts a block of code under the time limit."""
        self.repo = repo
        self._timed_step = timed_step
        if repo.has_own_python:
            with timed_step("start"), Popen([repo.python, "-c", _PRINT_SYS_PATH], stdout=PIPE, stdin=DEVNULL) as python:
                printed = python.communicate()[0].splitlines()
            if python.returncode == 0 and printed:
                sys.path += json.loads(printed[-1])
        worker.enter_repo(str(repo.folder))
        # The repo comes first only while it loads, or its `onnx` folder would hide the package from us.
        sys.path.append(sys.path.pop(0))

    def load(self, path: PathLike, size: tuple[int, int] | None = None) -> Checkpoint:
        """Load a file with the repo's classes, and probe those. `size` is for a model that takes no small image."""
        checkpoint = self.load_with_repo_classes(read(path, is_fork=True), path, path)
        try:
            with self._timed_step(f"run {path}"):
                probe_classes(checkpoint.weights.predicting, size)
        except RunError as error:
            raise RunError(
                f"{path}: {error} If it takes two images, or only another size, we cannot check it. Without "
                f"{flag('--repo')}, it can still be inspected, stripped and renamed."
            ) from error
        return checkpoint

    def load_with_repo_classes(self, checkpoint: Checkpoint, path: PathLike, display_path: PathLike) -> Checkpoint:
        """Replace the models of `checkpoint` with live ones, unpickled from `path`, and return it.

        `checkpoint` is our own reading of `path`, which has already refused any file that would run code.
        """
        with tempfile.TemporaryDirectory(prefix="yolosurgery-") as scratch:
            readable = archive.make_torch_loadable(Path(path).absolute(), Path(scratch, "packed.pt"))
            live = Checkpoint(self._call_in_repo(partial(worker.unpickle, str(readable)), display_path))
        live.standardise()
        for key in ("model", "ema"):
            if isinstance(checkpoint.content.get(key), nn.Module):
                checkpoint.content[key] = live.content[key]
                for module in live.content[key].modules():
                    for name, default in NEWER_TORCH_ATTRIBUTES.get(type(module), {}).items():
                        vars(module).setdefault(name, default)
        return checkpoint

    def build(self, config: dict[Any, Any]) -> Block:
        """Build a model yaml with the repo's own parser."""
        return self._call_in_repo(lambda: import_module("models.yolo").Model(config), f"the yaml of {flag('--cfg')}")

    def _call_in_repo(self, function: Callable[[], Any], display_path: PathLike) -> Any:
        """Call a function that imports the repo's code, from the repo's folder and under the time limit."""
        previous_folder = os.getcwd()
        folder = str(self.repo.folder)
        with self._timed_step(f"load {display_path}"):
            sys.path.insert(0, folder)
            os.chdir(folder)
            try:
                return self._call_with_mocks(function)
            except (Exception, SystemExit) as error:
                problem = format_exception_only(error)[-1].strip()
                if not self.repo.has_own_python:
                    raise self.repo.run_error(f"load {display_path}", problem) from error
                raise NotImportable(
                    f"This command has to import the code in {folder} into yolosurgery's own Python, where it cannot "
                    f"load {display_path} ({problem[:300]}). Check {flag('--repo')}, or install there what it lacks. "
                    f"`verify` needs only {flag('--python')}, so it can check the repo's own export."
                ) from error
            finally:
                os.chdir(previous_folder)
                sys.path.remove(folder)

    def _call_with_mocks(self, function: Callable[[], Any]) -> Any:
        """Call a function until it succeeds, mocking each borrowed package that fails to import."""
        while True:
            try:
                return function()
            except Exception as error:
                if not (self.repo.has_own_python and _mock_failed_import(error)):
                    raise
