"""Stock YOLOv5 as the reference. Each release runs in a subprocess of its own, with no network.

YOLOSURGERY_RELEASES names a folder with one subfolder for each release (v4.0 ... v7.0, master). Each is a
YOLOv5 checkout, or a `pip install --target` of the PyPI package.
"""

import functools
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
FOLDER = Path(os.environ.get("YOLOSURGERY_RELEASES", HERE.parents[1] / ".releases")).resolve()
IN_CI = ("v5.0", "v6.0", "v7.0")  # the releases that CI installs
# train.py's arguments for a run of a few seconds.
TRAINING = ["--img=64", "--batch-size=8", "--workers=0", "--noplots", "--noautoanchor", "--device=cpu", "--name=run"]
# glibc would give each large tensor back to the system, and the next would then pay for every page again.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
_QUOTED_LOG_LENGTH = 4000


def root_of(release):
    """Return the folder that holds the release's `models` package, or None if it is not installed."""
    for root in (FOLDER / release, FOLDER / release / "yolov5"):
        if (root / "models").is_dir():
            return root
    return None


def newest():
    """Return the name of the newest release: master if that is installed, or else v7.0."""
    return "master" if root_of("master") else "v7.0"


@functools.cache
def _offline_prefix():
    """Return the start of a command line that runs a program with no network, where the system allows that."""
    if not shutil.which("unshare"):
        return []
    trial = subprocess.run(["unshare", "-n", "true"], capture_output=True)
    return ["unshare", "-n"] if trial.returncode == 0 else []


def _launch_command(release, script, *arguments, python=sys.executable):
    launch_arguments = [HERE / "launch.py", root_of(release), script, *arguments]
    return [*_offline_prefix(), python, *map(str, launch_arguments)]


def _script_path(release, script):
    return script if isinstance(script, Path) else root_of(release) / script


def run_script(release, script, *arguments, cwd, python=sys.executable):
    """Run one of the release's scripts (or any other, given as a Path) in a new process, and return what it printed."""
    command = _launch_command(release, _script_path(release, script), *arguments, python=python)
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    log = result.stdout + result.stderr
    assert result.returncode == 0, log[-_QUOTED_LOG_LENGTH:]
    return log


class StockError(Exception):
    """A function raised an exception inside a release. The message holds its traceback."""


class Session:
    """A subprocess with one release imported. `session.predict(...)` runs `predict` of `inside.py` there."""

    def __init__(self, release, python=sys.executable):
        self.release = release
        self.process = subprocess.Popen(
            _launch_command(release, HERE / "inside.py", python=python),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **_KEEP_FREED_MEMORY},
        )

    def call(self, function, *arguments, **options):
        """Call a function of this folder, named as "module.function", inside the release, and return its result."""
        arguments = [str(argument) if isinstance(argument, Path) else argument for argument in arguments]
        pickle.dump((function, arguments, options), self.process.stdin, protocol=4)
        self.process.stdin.flush()
        succeeded, result = pickle.load(self.process.stdout)
        if not succeeded:
            raise StockError(f"in YOLOv5 {self.release}:\n{result}")
        return result

    def run(self, script, *arguments, cwd):
        """Run a script as `run_script` does, but in a fork of this session, which has done its imports already."""
        if sys.platform != "linux":  # Windows has no fork, and on macOS it is unsafe once torch is imported
            return run_script(self.release, script, *arguments, cwd=cwd)
        script_path = _script_path(self.release, script)
        status, log = self.call("inside.run_script", script_path, list(map(str, arguments)), cwd)
        assert status == 0, log[-_QUOTED_LOG_LENGTH:]
        return log

    def __getattr__(self, name):
        return functools.partial(self.call, f"inside.{name}")

    def close(self):
        """End the subprocess."""
        self.process.stdin.close()
        self.process.wait()
