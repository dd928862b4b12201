"""Keeping the result of a training, whatever fails after it."""

import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from yolosurgery.checkpoint.checkpoint import save
from yolosurgery.errors import OutputError, ParityError, YolosurgeryError
from yolosurgery.model.network import Network
from yolosurgery.notices import announce
from yolosurgery.safety import limits
from yolosurgery.safety.files import PathLike


class Backup:
    """Reserves the disk space for a recovered model, and saves that model elsewhere if its command fails."""

    def __init__(self, output: PathLike | None) -> None:
        self._output = None if output is None else Path(output)
        self._reserved: IO[bytes] | None = None
        self._trained: Callable[[], Network] | None = None

    def reserve(self, size: int) -> None:
        """Hold this many bytes beside the output until `release`, in a file that has no name."""
        if self._output is None:
            return
        try:
            self._reserved = tempfile.TemporaryFile(dir=self._output.parent, buffering=0)  # noqa: SIM115
            for _ in range(size // limits.MIB + 2):
                self._reserved.write(secrets.token_bytes(limits.MIB))  # zeros would take no room if compressed
        except OSError as error:
            self.release()
            raise OutputError(
                f"There is no room for {self._output} ({error.strerror}). Free some space or choose another path."
            ) from error

    def release(self) -> None:
        if self._reserved:
            self._reserved.close()
            self._reserved = None

    def keep(self, trained: Callable[[], Network]) -> None:
        """From now on, a failure saves the model that `trained` makes."""
        self._trained = trained

    def _folders(self) -> Iterator[Path]:
        if self._output:
            yield self._output.parent
        for find in (tempfile.gettempdir, Path.home):
            with suppress(OSError, RuntimeError):
                yield Path(find())

    def _saved(self, trained: Callable[[], Network]) -> Path | None:
        name = f"{self._output.stem[:100] if self._output else 'model'}.recovered-{secrets.token_hex(3)}.pt"
        for folder in self._folders():
            with suppress(Exception):  # the first failure is the one to report
                model: Any = trained().root
                save(model, folder / name)
                return folder / name
        return None

    def after(self, error: BaseException | None) -> None:
        """End the command. A second Ctrl-C, and a --max-map-drop that was exceeded, both mean to write nothing."""
        self.release()
        recovery = error.report.recovery if isinstance(error, ParityError) and error.report else None
        if self._trained is None or not isinstance(error, Exception) or (recovery and recovery.failure):
            return
        if path := self._saved(self._trained):
            message = f"The trained weights were saved, unchecked, as {path}. Convert that file to go on."
        else:
            message = "The trained weights could not be saved anywhere else either."
        if isinstance(error, YolosurgeryError):
            error.args = (f"{error} {message}",)
        if isinstance(error, ParityError) or not isinstance(error, YolosurgeryError):  # their text is not printed
            announce(message)
