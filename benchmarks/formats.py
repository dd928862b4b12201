"""The faults of benchmarks/verdicts.py in every other format: `python -m benchmarks.formats [FORMAT ...]`.

Prints the table of docs/benchmarks.md, and exits 1 on a wrong verdict. Each verdict is logged on stderr. The model is
crops_n. Needs ../shared and the test extra; TensorFlow gets an environment of its own. 40 minutes on one core.
"""

import functools
import os
import random
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch

import yolosurgery
from benchmarks.verdicts import HARMFUL, table
from tests import formats
from tests.verdict_cases import CROPS, FAULTS, RIGHT, Bench, raw
from yolosurgery.backends.graph_runner import Overrides
from yolosurgery.backends.open_model import open_runner
from yolosurgery.data.dataset import Dataset
from yolosurgery.parity.verification import ImageComparison
from yolosurgery.safety.files import sha256

AS_ONNX = {"fp32": "fp32", "fp16": "fp16", "int8": "int8 static"}


def in_openvino(bench, case):
    for precision in AS_ONNX:
        calibration = bench.calibration if precision == "int8" else None
        yield precision, formats.in_openvino(bench.file(case, "fp32"), precision == "fp16", calibration), {}


def in_ncnn(bench, case):
    for precision in ("fp32", "fp16"):
        yield precision, formats.in_ncnn(bench.file(case, "fp32"), precision == "fp16"), {}


def in_litert(bench, case):
    """A decoding does not survive INT8 here, so every fault that lies before it is planted in raw heads."""
    is_decoded = case is RIGHT[0] or not (case.weights or case.levels or case.ending) or "beside" in case.name
    graph = bench.file(case if is_decoded or case.ending else replace(case, ending=raw), "fp32")
    has_rows = is_decoded or "decoded" in case.name
    for precision, path in formats.in_litert(graph, None if has_rows else bench.calibration).items():
        yield precision, path, {}


def as_callable(bench, case):
    for precision, kind in AS_ONNX.items():
        options = {"precision": precision, "images": bench.folder / "images", "imgsz": bench.size}
        yield precision, formats.as_callable(bench.file(case, kind)), options


def as_tensors(bench, case):
    for precision, kind in AS_ONNX.items():
        folder = formats.as_tensors(bench.file(case, kind), bench.folder / "images", bench.folder / "tensors")
        yield precision, folder, {"precision": precision, "images": bench.folder / "images"}


FORMATS = {
    "litert": in_litert,
    "openvino": in_openvino,
    "ncnn": in_ncnn,
    "callable": as_callable,
    "tensors": as_tensors,
}


@functools.cache
def _cost(bench, file, content):
    b = open_runner(file, overrides=Overrides(size=(320, 320)))
    comparison = ImageComparison(open_runner(bench.path), b, dataset=Dataset.read(bench.data), imgsz=(320, 320))
    overall = comparison.measure().accuracy.overall
    return -min(overall.map50.difference, overall.map50_95.difference)


def cost(bench, b):
    """Its drop in mAP50 or mAP50-95. A callable and a folder have that of the graph behind them."""
    file = b if isinstance(b, Path) and b.is_file() else bench.folder / "b.onnx"
    return _cost(bench, file, tuple(map(sha256, (file, *file.parent.glob("b*.bin")))))


def verdict(bench, b, options):
    try:
        return "pass" if yolosurgery.verify(bench.path, b, **{"imgsz": bench.size, **options}).passed else "FAIL"
    except yolosurgery.UndecidedError:
        return "undecided"
    except yolosurgery.InputError as error:
        print(error, file=sys.stderr)
        return "unreadable"


def measure(bench, name):
    """A row for each precision, and the number of wrong verdicts."""
    right, faulty, added, own_cost = defaultdict(list), defaultdict(list), defaultdict(list), {}
    cases = [case for case in (*RIGHT, *FAULTS) if "detect" in case.tasks and case.in_other_formats]
    # Only OpenVINO carries the metadata along, so elsewhere there is none to contradict.
    cases = [case for case in cases if name == "openvino" or "against" not in case.name]
    for case in cases:
        for precision, b, options in FORMATS[name](bench, case):
            word = verdict(bench, b, options)
            (right if case in RIGHT else faulty)[precision].append(word)
            if case in RIGHT and precision not in own_cost:
                own_cost[precision] = cost(bench, b)
            elif case not in RIGHT and word == "pass":
                added[precision].append(cost(bench, b) - own_cost[precision] if case.shows_in_map else 1.0)
                word += f", adds {added[precision][-1]:.3f}"
            print(name, precision, case.name, case.size, word, sep="\t", file=sys.stderr)
    rows = [
        [
            name,
            precision,
            f"{words.count('pass')} of {len(words)}",
            str(faulty[precision].count("FAIL")),
            str(faulty[precision].count("undecided") + faulty[precision].count("unreadable")),
            str(len(added[precision])),
            f"{round(max(added[precision]), 3) + 0:.3f}" if added[precision] else "",
        ]
        for precision, words in right.items()
    ]
    print(*rows, sep="\n", file=sys.stderr)
    return rows, sum(w.count("FAIL") for w in right.values()) + sum(a >= HARMFUL for v in added.values() for a in v)


def main():
    torch.set_num_threads(1)
    os.environ["CI"] = "true"  # turns off NNCF's usage reports
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench("crops_n", Path(folder))
        photos = random.Random(1).sample(sorted((CROPS / "valid" / "images").iterdir()), 16)
        yolosurgery.export(
            bench.path, bench.folder / "m.onnx", imgsz=320, images=photos, calibration=bench.folder / "images"
        )
        results = [measure(bench, name) for name in sys.argv[1:] or FORMATS]
    headers = ["Format", "", "Right files that pass", "Faulty: fail", "no verdict", "pass", "the most that one adds"]
    table(headers, [row for rows, _ in results for row in rows])
    return int(any(wrong for _, wrong in results))


if __name__ == "__main__":
    sys.exit(main())
