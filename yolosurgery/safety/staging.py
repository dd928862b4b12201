"""Publishing several files at once, so that they appear together or not at all."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from yolosurgery.safety.files import reporting_write_errors


class Staging:
    """A hidden folder in which files are written under their final names, and from which they are moved to `folder`."""

    def __init__(self, folder: Path, temporary: Path) -> None:
        self._folder = folder
        self._new = temporary / "new"
        self._old = temporary / "old"
        self._new.mkdir()
        self._old.mkdir()

    def path_for(self, final: Path) -> Path:
        """Return where to write the file or the folder that will become `final`."""
        return self._new / final.name

    def publish(self, paths: Sequence[Path]) -> None:
        """Move the staged files to `paths`, in place of any that are there. On an error, those are put back.

        The last of `paths` is the first to go and the last to arrive. So even if the process is killed, a graph that
        comes last never stands beside another graph's weights.
        """
        for path in self._new.rglob("*"):
            if path.is_file():
                with open(path, "r+b") as stream:
                    os.fsync(stream.fileno())
        if not os.path.lexists(self._folder):
            os.replace(self._new, self._folder)
            return
        replaced = [path for path in reversed(paths) if os.path.lexists(path)]
        if len(paths) == 1 and not os.path.isdir(paths[0]):
            replaced = []  # one rename replaces one file atomically
        moves = [(path, self._old / path.name) for path in replaced] + [(self.path_for(path), path) for path in paths]
        done: list[tuple[Path, Path]] = []
        try:
            for source, target in moves:
                os.replace(source, target)
                done.append((source, target))
        except BaseException:
            for source, target in reversed(done):
                with suppress(OSError):
                    os.replace(target, source)
            raise


@contextmanager
def staging_for(folder: Path, name: object) -> Iterator[Staging]:
    """Yield a Staging for files in `folder`, which need not exist yet. `name` is what an error calls the output."""
    parent = folder if os.path.isdir(folder) else folder.parent
    with reporting_write_errors(name, parent), TemporaryDirectory(prefix=".yolosurgery-", dir=parent) as temporary:
        yield Staging(folder, Path(temporary).absolute())
