"""A checkpoint run by the user's own YOLOv5 code, in a subprocess with a time limit."""

import copy
import json
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from subprocess import PIPE, Popen  # by name, since a repo's code is given another
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends.runner import UNDECODED, ModelMetadata, Output, Runner
from yolosurgery.checkpoint import archive
from yolosurgery.errors import InputError, RequestError, RunError
from yolosurgery.flags import flag
from yolosurgery.model.network import Network
from yolosurgery.results import ModelInfo
from yolosurgery.safety.files import PathLike

DEFAULT_TIMEOUT = 300.0
_ENVIRONMENT = {
    "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "YOLOv5_AUTOINSTALL": "false",
    "PIP_NO_INDEX": "1",
}
_SETTINGS_FOLDERS = ("YOLOV5_CONFIG_DIR", "YOLO_CONFIG_DIR", "MPLCONFIGDIR")


@dataclass(frozen=True)
class Repo:
    folder: Path
    python: str
    timeout: float

    @classmethod
    def named(cls, folder: PathLike | None, python: PathLike | None, timeout: float | None) -> "Repo | None":
        if folder is None:
            if python or timeout:
                raise RequestError(
                    f"{flag('--python')} and {flag('--timeout')} belong to {flag('--repo')}. Add that, or leave them "
                    "out."
                )
            return None
        if not os.path.isdir(folder):
            raise RequestError(f"{flag('--repo', folder)} is not a folder. Name the one that holds `models/`.")
        executable = shutil.which(str(python or sys.executable))
        if executable is None:
            raise RequestError(
                f"{flag('--python', python)} is not a program. Name the interpreter of the repo's environment."
            )
        if timeout is not None and not 0 < timeout < 1e6:
            raise RequestError(f"{flag('--timeout')} takes a positive number of seconds.")
        return cls(Path(folder).resolve(), os.path.abspath(executable), timeout or DEFAULT_TIMEOUT)

    @property
    def has_own_python(self) -> bool:
        return self.python != os.path.abspath(sys.executable)

    @property
    def options(self) -> list[tuple[str, str]]:
        return [("--repo", str(self.folder)), *[("--python", self.python)] * self.has_own_python]

    @staticmethod
    def environment(scratch: Path) -> dict[str, str]:
        return {**os.environ, **_ENVIRONMENT, **dict.fromkeys(_SETTINGS_FOLDERS, str(scratch))}

    def too_slow(self, doing: str) -> InputError:
        return InputError(
            f"The code in {self.folder} took over {self.timeout:g} s to {doing}. Raise {flag('--timeout')} for more."
        )

    def failure(self, doing: str, problem: str) -> RunError:
        return RunError(
            f"The code in {self.folder} cannot {doing} ({problem[:300]}). Check {flag('--repo')}, use "
            f"{flag('--python')} if it has its own environment, or use {flag('--target')} if it is another release."
        )


def last_log_line(log: Path) -> str:
    return (log.read_text(errors="replace").strip().splitlines() or ["it ended without a word"])[-1]


class RepoRunner(Runner):
    """`network` is our own reading of `path`, which has already refused any file that would run code."""

    network: Network

    def __init__(self, repo: Repo, path: PathLike, info: ModelInfo, network: Network, device: str = "cpu") -> None:
        self.info, self.metadata, self.network = info, ModelMetadata.of(network), network
        self._repo, self._dtype = repo, torch.float32
        self._exchange = tempfile.TemporaryDirectory(prefix="yolosurgery-")
        self._folder = Path(self._exchange.name)
        worker = Path(__file__).with_name("worker.py")
        path = archive.for_torch(Path(path), self._folder / "packed.pt")
        with open(self._folder / "log", "wb") as log:
            self._process = Popen(
                [repo.python, str(worker), str(repo.folder), os.path.abspath(path), device, self._folder],
                cwd=repo.folder,
                env=repo.environment(self._folder),
                stdin=PIPE,
                stdout=PIPE,
                stderr=log,
                bufsize=0,
            )
        self._answers: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        self._loaded = threading.Event()  # shared with the copies that `with_dtype` makes

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as answers:
            for line in answers:
                self._answers.put(line)
        self._answers.put(b"")

    def _await(self, doing: str) -> None:
        doing = f"{doing} {self.info.path}"
        try:
            line = self._answers.get(timeout=self._repo.timeout)
        except Empty:
            raise self._repo.too_slow(doing) from None
        if line != b"null\n":
            raise self._repo.failure(
                doing, json.loads(line) if line.startswith(b'"') else last_log_line(self._folder / "log")
            )

    def with_dtype(self, dtype: torch.dtype) -> "RepoRunner":
        """It uses this runner's process."""
        other = copy.copy(self)
        other._dtype = dtype
        return other

    def run_with_taps(self, images: Tensor, injected: Mapping[int, Tensor]) -> Output:
        return self.run(images, True, injected)

    def run(self, images: Tensor, with_layers: bool = False, injected: Mapping[int, Tensor] | None = None) -> Output:
        if not self._loaded.is_set():
            self._await("load")
            self._loaded.set()
        batch = self.network.as_fed(images[:, : self.metadata.channels])
        np.save(self._folder / "input.npy", batch.to(self._dtype).numpy())
        handed: dict[str, Any] = {str(index): tensor.numpy() for index, tensor in (injected or {}).items()}
        np.savez(self._folder / "handed_on.npz", **handed)
        wanted = [
            "outputs",
            *(["layers"] if with_layers else []),
            *([UNDECODED] if self.metadata.gives_undecoded else []),
        ]
        assert self._process.stdin
        with suppress(OSError):  # it has died, and the missing answer will say why
            self._process.stdin.write(f"{' '.join(wanted)}\n".encode())
        self._await("run")
        with np.load(self._folder / "result.npz") as result:
            arrays = {name: torch.from_numpy(result[name]) for name in result.files}
        outputs = {name: array for name, array in arrays.items() if not name.startswith("layer")}
        if not outputs:
            raise RunError(f"The code in {self._repo.folder} returns no tensor for {self.info.path}.")
        return Output(outputs, {int(name[5:]): array for name, array in arrays.items() if name.startswith("layer")})

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()
        self._exchange.cleanup()
