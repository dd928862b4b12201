"""The long run of the fuzzer: `python -m benchmarks.fuzz FIRST_SEED COUNT`."""

import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from tests.fuzz import Fuzzer, UltralyticsFuzzer


def main(first=0, count=20_000):
    outcomes, slowest, places = Counter(), 0.0, set()
    with tempfile.TemporaryDirectory() as folder:
        fuzzers = [Fuzzer(Path(folder))] * 9 + [UltralyticsFuzzer(Path(folder))]
        for seed in range(first, first + count):
            start = time.process_time()
            try:
                outcomes[fuzzers[seed % len(fuzzers)].run(seed)] += 1
            except Exception as error:
                outcomes["BUG"] += 1
                frame = [f for f in traceback.extract_tb(error.__traceback__) if "site-packages" not in f.filename][-1]
                if (frame.filename, frame.lineno) not in places:
                    places.add((frame.filename, frame.lineno))
                    print(f"seed {seed}: {frame.filename}:{frame.lineno}: {error!r:.150}", flush=True)
            slowest = max(slowest, time.process_time() - start)
    print(f"{dict(outcomes)}; the slowest case took {slowest:.1f} s")
    return int("BUG" in outcomes)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
