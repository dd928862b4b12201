"""The long run of the fuzzer for graphs and saved tensors: `python -m benchmarks.fuzz_exports FIRST_SEED COUNT`.

Each case runs in a fork, so that a runtime which crashes or hangs is counted. Linux only; needs ../shared.
"""

import multiprocessing
import os
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from tests import fuzz_exports
from yolosurgery.backends import ultralytics_tools
from yolosurgery.safety import dependencies

_SECONDS = 30


def attempt(folder, seed, answers):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        answers.put(fuzz_exports.run(folder, seed))
    except Exception as error:
        frame = [f for f in traceback.extract_tb(error.__traceback__) if "site-packages" not in f.filename][-1]
        answers.put(f"BUG at {frame.filename}:{frame.lineno}: {type(error).__name__}")


def main(first=0, count=2000):
    outcomes, forking = Counter(), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        (maker := forking.Process(target=fuzz_exports.write_seeds, args=(Path(name),))).start()
        maker.join()
        for load in (
            dependencies.import_onnx,
            dependencies.import_onnxruntime,
            dependencies.import_litert,
            dependencies.import_coremltools,
            ultralytics_tools._import_ultralytics,
        ):
            load()
        for command in ("verify", "inspect", "predict"):
            getattr(fuzz_exports.yolosurgery, command)
        for seed in range(first, first + count):
            (case := forking.Process(target=attempt, args=(Path(name), seed, answers := forking.SimpleQueue()))).start()
            case.join(_SECONDS)
            ending = "hung" if case.is_alive() else f"died with {case.exitcode}"
            case.kill()
            outcome = (
                f"BUG: {fuzz_exports.KINDS[seed % len(fuzz_exports.KINDS)]} {ending}"
                if answers.empty()
                else answers.get()
            )
            if outcome.startswith("BUG") and not outcomes[outcome]:
                print(f"seed {seed}: {outcome}", flush=True)
            outcomes[outcome] += 1
    print(*(f"{times:5}  {outcome}" for outcome, times in sorted(outcomes.items())), sep="\n")
    return int(any(outcome.startswith("BUG") for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
