"""A checkpoint that the user's own YOLOv5 code runs, in a subprocess with a time limit."""

import copy
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends.repo import worker
from yolosurgery.backends.repo.settings import Repo
from yolosurgery.backends.repo.transport import ChildEnded, ChildProcess
from yolosurgery.backends.runner import ModelMetadata, Output, Runner
from yolosurgery.checkpoint import archive
from yolosurgery.errors import RunError
from yolosurgery.model.network import Network
from yolosurgery.results import ModelInfo
from yolosurgery.safety.files import PathLike


class RepoRunner(Runner):
    """Drives `worker.py` under the repo's interpreter. Arrays travel as numpy files, which any version reads."""

    network: Network

    def __init__(self, repo: Repo, path: PathLike, info: ModelInfo, network: Network, device: str = "cpu") -> None:
        """Start loading `path`. `network` is our own reading of it, which has refused any file that would run code."""
        self.info = info
        self.network = network
        self.metadata = ModelMetadata.from_network(network)
        self._repo = repo
        self._dtype = torch.float32
        self._is_loaded = threading.Event()  # an object, so that the copies of `with_dtype` share it
        self._child = ChildProcess([repo.python, worker.__file__], repo.environment, cwd=repo.folder)
        try:
            readable = archive.make_torch_loadable(Path(path), self._child.folder / "packed.pt")
        except BaseException:
            self.close()
            raise
        self._child.send((str(repo.folder), os.path.abspath(readable), device, str(self._child.folder)))

    def _wait_for(self, verb: str) -> None:
        """Wait for the worker's answer, which is None or the text of an exception."""
        action = f"{verb} {self.info.path}"
        try:
            problem = self._child.receive(self._repo.timeout)
        except TimeoutError:
            raise self._repo.timeout_error(action) from None
        except ChildEnded as ended:
            problem = str(ended)
        if problem is not None:
            raise self._repo.run_error(action, problem)

    def with_dtype(self, dtype: torch.dtype) -> "RepoRunner":
        runner = copy.copy(self)  # on the same process
        runner._dtype = dtype
        return runner

    def run_with_taps(self, images: Tensor, injected: Mapping[int, Tensor]) -> Output:
        return self.run(images, True, injected)

    def run(self, images: Tensor, with_layers: bool = False, injected: Mapping[int, Tensor] | None = None) -> Output:
        if not self._is_loaded.is_set():
            self._wait_for("load")
            self._is_loaded.set()

        folder = self._child.folder
        batch = self.network.normalise_input(images[:, : self.metadata.channels])
        np.save(folder / "input.npy", batch.to(self._dtype).numpy())
        injected_arrays: dict[str, Any] = {str(index): tensor.numpy() for index, tensor in (injected or {}).items()}
        np.savez(folder / "injected.npz", **injected_arrays)
        self._child.send((with_layers, self.metadata.gives_undecoded))
        self._wait_for("run")

        arrays = _read_tensors(folder / "outputs.npz")
        if not arrays:
            raise RunError(f"The code in {self._repo.folder} returns no tensor for {self.info.path}.")
        layers = {int(index): tensor for index, tensor in _read_tensors(folder / "layers.npz").items()}
        return Output(arrays, layers)

    def close(self) -> None:
        self._child.close()


def _read_tensors(path: Path) -> dict[str, Tensor]:
    with np.load(path) as stored:
        return {name: torch.from_numpy(stored[name]) for name in stored.files}
