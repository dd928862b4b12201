"""Keeping the trained weights of a recovery, whatever fails after the training."""

import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from yolosurgery.checkpoint.checkpoint import save
from yolosurgery.errors import OutputError, ParityError, YolosurgeryError
from yolosurgery.model import history
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.notices import announce
from yolosurgery.safety import limits
from yolosurgery.safety.files import PathLike


class Backup:
    """Reserves the disk space for a recovered model, and saves that model elsewhere if its command fails."""

    def __init__(self, output: PathLike | None) -> None:
        """`output` is the file that the command will write, or None for a live model."""
        self.history: history.History = []  # for a model that has to be rescued
        self._output = None if output is None else Path(output)
        self._reservation: IO[bytes] | None = None
        self._build_trained: Callable[[], Network] | None = None

    def reserve(self, size: int) -> None:
        """Hold this many bytes beside the output until `release`, in a file that has no name."""
        if self._output is None:
            return
        try:
            self._reservation = tempfile.TemporaryFile(dir=self._output.parent, buffering=0)  # noqa: SIM115
            for _ in range(size // limits.MIB + 2):
                self._reservation.write(secrets.token_bytes(limits.MIB))  # zeros would take no room if compressed
        except OSError as error:
            self.release()
            raise OutputError(
                f"There is no room for {self._output} ({error.strerror}). Free some space or choose another path."
            ) from error

    def release(self) -> None:
        """Give the reserved space back."""
        if self._reservation:
            self._reservation.close()
            self._reservation = None

    def protect(self, build_trained: Callable[[], Network]) -> None:
        """Register the function that builds the trained model, for `rescue` to save."""
        self._build_trained = build_trained

    def rescue(self, error: Exception) -> None:
        """Save the trained model, if there is one, and tell the user where: in `error`, or as a notice."""
        if self._build_trained is None:
            return
        message = "The trained weights could not be saved anywhere else either."
        if path := self._save_somewhere(self._build_trained):
            message = f"The trained weights were saved, unchecked, as {path}. Convert that file to go on."
        if isinstance(error, YolosurgeryError):
            error.add_sentence(message)
        # The command prints a ParityError's report in place of its text, and a bug's traceback.
        if isinstance(error, ParityError) or not isinstance(error, YolosurgeryError):
            announce(message)

    def _folders(self) -> Iterator[Path]:
        if self._output:
            yield self._output.parent
        for find_folder in (tempfile.gettempdir, Path.home):
            with suppress(OSError, RuntimeError):
                yield Path(find_folder())

    def _save_somewhere(self, build_trained: Callable[[], Network]) -> Path | None:
        stem = self._output.stem[:100] if self._output else "model"
        name = f"{stem}.recovered-{secrets.token_hex(3)}.pt"
        for folder in self._folders():
            with suppress(Exception):  # the first failure is the one to report
                network = build_trained()
                history.record(Weights(network), self.history)
                model: Any = network.root
                save(model, folder / name)
                return folder / name
        return None
