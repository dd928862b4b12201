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
IN_CI = ("v5.0", "v6.0", "v7.0")


def root_of(release):
    """The folder that holds the release's `models` package, or None."""
    return next((root for root in (FOLDER / release, FOLDER / release / "yolov5") if (root / "models").is_dir()), None)


def newest():
    return "master" if root_of("master") else "v7.0"


@functools.cache
def offline_prefix():
    can_unshare = (
        shutil.which("unshare") and subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode == 0
    )
    return ["unshare", "-n"] if can_unshare else []


def command(release, script, *arguments, python=sys.executable):
    return [*offline_prefix(), python, str(HERE / "launch.py"), str(root_of(release)), *map(str, (script, *arguments))]


def run_script(release, script, *arguments, cwd):
    """Run one of the release's scripts (or any other, given as a Path) and return what it printed."""
    script = script if isinstance(script, Path) else root_of(release) / script
    result = subprocess.run(command(release, script, *arguments), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]
    return result.stdout + result.stderr


class StockError(Exception):
    pass


class Session:
    """Calls functions inside a release: `session.predict(...)` runs `predict` of `inside.py` there."""

    def __init__(self, release, python=sys.executable):
        self.release = release
        self.process = subprocess.Popen(
            command(release, HERE / "inside.py", python=python), stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def call(self, function, *arguments, **options):
        arguments = [str(argument) if isinstance(argument, Path) else argument for argument in arguments]
        pickle.dump((function, arguments, options), self.process.stdin, protocol=4)
        self.process.stdin.flush()
        succeeded, result = pickle.load(self.process.stdout)
        if not succeeded:
            raise StockError(f"in YOLOv5 {self.release}:\n{result}")
        return result

    def run(self, script, *arguments, cwd):
        """As `run_script`, but quicker."""
        script = script if isinstance(script, Path) else root_of(self.release) / script
        status, log = self.run_script(script, list(map(str, arguments)), cwd)
        assert status == 0, log[-4000:]
        return log

    def __getattr__(self, name):
        return functools.partial(self.call, f"inside.{name}")

    def close(self):
        self.process.stdin.close()
        self.process.wait()


# train.py's arguments for a run of a few seconds.
TRAINING = [
    "--img",
    64,
    "--batch-size",
    8,
    "--workers",
    0,
    "--noplots",
    "--noautoanchor",
    "--device",
    "cpu",
    "--name",
    "run",
]
