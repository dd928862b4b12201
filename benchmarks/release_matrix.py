"""Print the table of docs/benchmarks.md: `python -m benchmarks.release_matrix`, with YOLOSURGERY_RELEASES set."""

import re
import sys
import tempfile
from pathlib import Path

from tests import stock
from tests.release_matrix import FILES, judge_cell
from yolosurgery import RequestError

COLUMNS = {**{name: name for name in ("v4.0", "v5.0", "v6.0", "v6.1", "v6.2", "v7.0")}, "master": "v7.0"}


def main():
    cells, worst = {}, (0.0, 0.0)
    releases = [release for release in COLUMNS if stock.root_of(release)]
    for release in releases:
        yolov5 = stock.Session(release)
        with tempfile.TemporaryDirectory() as folder:
            for name in FILES:
                try:
                    boxes, scores = judge_cell(name, COLUMNS[release], yolov5, Path(folder))
                except RequestError as refusal:
                    oldest = re.search(r"can run this model is (v\d\.\d)", str(refusal))
                    cells[name, release] = f"needs {oldest[1]}" if oldest else "needs `--strip`"
                    print(f"{name}: {refusal}", file=sys.stderr)
                else:
                    cells[name, release] = "ok" if boxes <= 0.05 and scores <= 1e-4 else "WRONG"
                    worst = max(worst[0], boxes), max(worst[1], scores)
        yolov5.close()
    print(f"| File | {' | '.join(releases)} |\n|{'---|' * (len(releases) + 1)}")
    for name in FILES:
        print(f"| `{name}` | {' | '.join(cells[name, release] for release in releases)} |")
    print(f"\nLargest errors: {worst[0]:.2g} px on boxes, {worst[1]:.2g} on scores, masks and logits.")
    return int("WRONG" in cells.values())


if __name__ == "__main__":
    sys.exit(main())
