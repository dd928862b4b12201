"""The values of --repo, --python and --timeout, and the errors that name them."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from yolosurgery.errors import InputError, RequestError, RunError
from yolosurgery.flags import flag
from yolosurgery.options import RepoOptions
from yolosurgery.safety.files import is_path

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
    """A folder of the user's YOLOv5 code, and how to run it."""

    folder: Path
    python: str
    timeout: float  # in seconds, for each step of that code

    @classmethod
    def from_options(cls, options: RepoOptions, models: Sequence[object] = ()) -> "Repo | None":
        """Return the repo that the options name, or None. All of `models` must be files for it to load."""
        if options.repo is None:
            return None
        if not all(map(is_path, models)):
            raise RequestError(
                "A live model already runs its own code. Leave out `repo`, or give every model as a file."
            )
        if not os.path.isdir(options.repo):
            raise RequestError(f"{flag('--repo', options.repo)} is not a folder. Name the one that holds `models/`.")
        executable = shutil.which(str(options.python or sys.executable))
        if executable is None:
            raise RequestError(
                f"{flag('--python', options.python)} is not a program. Name the interpreter of the repo's environment."
            )
        return cls(Path(options.repo).resolve(), os.path.abspath(executable), options.timeout)

    @property
    def has_own_python(self) -> bool:
        """Whether --python names another interpreter than ours."""
        return self.python != os.path.abspath(sys.executable)

    @property
    def options(self) -> list[tuple[str, str]]:
        """The flags and values that name this repo in a printed command."""
        flags = [("--repo", str(self.folder))]
        if self.has_own_python:
            flags.append(("--python", self.python))
        return flags

    @staticmethod
    def environment(scratch: Path) -> dict[str, str]:
        """Return environment variables that keep the repo's code offline, and its settings files in `scratch`."""
        return {**os.environ, **_ENVIRONMENT, **dict.fromkeys(_SETTINGS_FOLDERS, str(scratch))}

    def timeout_error(self, action: str) -> InputError:
        """Return the error for a step, such as "load best.pt", that took too long."""
        return InputError(
            f"The code in {self.folder} took over {self.timeout:g} s to {action}. Raise {flag('--timeout')} for more."
        )

    def run_error(self, action: str, problem: str) -> RunError:
        """Return the error for a step that failed."""
        return RunError(
            f"The code in {self.folder} cannot {action} ({problem[:300]}). Check {flag('--repo')}, use "
            f"{flag('--python')} if it has its own environment, or use {flag('--target')} if it is another release."
        )
