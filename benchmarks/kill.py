"""Kill each writer at random moments: `python -m benchmarks.kill [COUNT]`.

The input must stay intact. The output must be absent, or whole with all the files that belong to it. COUNT is the
number of SIGKILLs for each writer, and a quarter as many of each other signal follow. Linux only.
"""

import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import yolosurgery
from tests import tiny
from yolosurgery.backends import ultralytics_tools
from yolosurgery.cli import main as command
from yolosurgery.safety import dependencies
from yolosurgery.safety.files import sha256

# The command, the name of its output, and its options. A lossy conversion writes its file twice.
WRITERS = [
    ("convert", "new.pt"),
    ("convert", "new.pt", "--act=relu", "--allow-lossy"),
    ("export", "new.onnx", "--imgsz=64", "--raw-heads", "--decoder"),
    ("export", "new.tflite", "--imgsz=64"),
    ("export", "new.xml", "--imgsz=64"),
    ("export", "new_ncnn_model", "--imgsz=64"),
    ("export", "new.mlpackage", "--imgsz=64"),
]
CATCHABLE = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


def start(arguments):
    if pid := os.fork():
        return pid
    quiet = os.open(os.devnull, os.O_WRONLY)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    os.dup2(quiet, 1)
    os.dup2(quiet, 2)
    try:
        command(list(map(str, arguments)))
    finally:
        os._exit(0)


def digests(folder):
    """Return the hash of each published file. A Core ML manifest has random names in it, so it only has to be there."""
    paths = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    published = [path for path in paths if not path.parts[0].startswith(".yolosurgery-")]
    return {path: path.name == "Manifest.json" or sha256(folder / path) for path in published}


def kill_one_writer(old, folder, writer, count, rng):
    """Yield the outcome of each kill."""
    name, output, *options = writer
    arguments = [name, old, folder / output, *options]
    folder.mkdir()
    began = time.monotonic()
    os.waitpid(start(arguments), 0)
    duration = time.monotonic() - began
    old_digest = sha256(old)
    whole = digests(folder)
    assert whole, arguments
    for kill in [signal.SIGKILL] * count + CATCHABLE * (count // 4):
        shutil.rmtree(folder)
        folder.mkdir()
        pid = start(arguments)
        time.sleep(duration * 1.15 * rng.random() ** 0.5)  # the files are written late
        os.kill(pid, kill)
        os.waitpid(pid, 0)
        state = "absent" if not (folder / output).exists() else "whole" if digests(folder) == whole else "DAMAGED"
        if sha256(old) != old_digest:
            state = "DAMAGED"
        if any(folder.glob(".yolosurgery-*")):
            state += ", a temporary file left" if kill == signal.SIGKILL else ", DAMAGED by a temporary file"
        yield f"{kill.name}: {state}"
    shutil.rmtree(folder)


def main(count=20):
    # These are imported before forking, so that every kill lands in the work itself.
    for load in (dependencies.import_onnx, dependencies.import_coremltools, ultralytics_tools._import_ultralytics):
        load()
    for name in ("convert", "export"):
        getattr(yolosurgery, name)
    rng = random.Random(0)
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as name:
        tempfile.tempdir = name
        old = Path(name, "old.pt")
        if not (pid := os.fork()):  # torch's threads do not survive a fork, so this process runs no model
            yolosurgery.save(tiny.model(width_multiple=4.0), old)
            os._exit(0)
        os.waitpid(pid, 0)
        for writer in WRITERS:
            found = Counter(kill_one_writer(old, Path(name, "out"), writer, count, rng))
            print(*writer, dict(sorted(found.items())), flush=True)
            outcomes += found
    print(*(f"{times:4}  {outcome}" for outcome, times in sorted(outcomes.items())), sep="\n")
    return int(any("DAMAGED" in outcome for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
