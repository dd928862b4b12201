"""Kill `convert` at random moments: `python -m benchmarks.kill [COUNT]`. OLD must be intact, NEW absent or whole."""

import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests import material
from yolosurgery import convert  # noqa: F401  imported before forking, so that every kill lands in the work itself
from yolosurgery.cli import main as command
from yolosurgery.safety.files import sha256


def start(old, new):
    if pid := os.fork():
        return pid
    quiet = os.open(os.devnull, os.O_WRONLY)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    os.dup2(quiet, 1)
    os.dup2(quiet, 2)
    try:
        command(["convert", str(old), str(new)])
    finally:
        os._exit(0)


def main(count=100):
    rng, outcomes = random.Random(0), Counter()
    with tempfile.TemporaryDirectory() as name:
        tempfile.tempdir = name
        folder = Path(name)
        old, new = shutil.copyfile(material.checkpoint_path(material.YOLOV5S), folder / "old.pt"), folder / "new.pt"
        began = time.monotonic()
        os.waitpid(start(old, new), 0)
        duration, digests = time.monotonic() - began, (sha256(old), sha256(new))
        for kill in [signal.SIGKILL] * count + [signal.SIGINT, signal.SIGTERM, signal.SIGHUP] * (count // 4):
            new.unlink(missing_ok=True)
            pid = start(old, new)
            time.sleep(rng.uniform(0, duration * 1.15))
            os.kill(pid, kill)
            os.waitpid(pid, 0)
            leftovers = list(folder.glob(".yolosurgery-*"))
            state = "absent" if not new.exists() else "whole" if sha256(new) == digests[1] else "DAMAGED"
            state = state if sha256(old) == digests[0] else "DAMAGED"
            outcomes[f"{kill.name}: NEW {state}{', a temporary file left' * bool(leftovers)}"] += 1
            for path in leftovers:
                path.unlink()
    print(*(f"{times:4}  {outcome}" for outcome, times in sorted(outcomes.items())), sep="\n")
    return int(any("DAMAGED" in outcome for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
