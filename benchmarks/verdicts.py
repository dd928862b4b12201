"""Every planted fault and every right file, in each precision: `python -m benchmarks.verdicts [MODEL ...]`.

Prints the tables of docs/benchmarks.md, and exits 1 if a right file fails, or a fault passes that adds 0.02 mAP
or more to its cost. Each verdict is logged on stderr. Needs ../shared; all five models take half an hour on two cores.
"""

import multiprocessing
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch

from tests import graphs, verdict_cases
from tests.verdict_cases import FAULTS, MODELS, REDUCED, RIGHT, Bench, Case
from yolosurgery.backends.onnx_runtime import OnnxRunner
from yolosurgery.backends.open_model import open_runner
from yolosurgery.data.dataset import Dataset
from yolosurgery.parity.verification import ImageComparison

HARMFUL = 0.02
SIZES = {"crops_n": 320}  # the size that it was trained at; the other detectors run at 256


class Outcome(NamedTuple):
    model: str
    precision: str
    case: str
    size: str
    is_right: bool
    verdict: str  # "pass", "FAIL" or "undecided"
    closeness: float  # the figure that comes nearest to its limit, as a fraction of that
    cost: float | None  # of a file that passed


def closeness(report):
    figures = [(m.worst, m.tolerance) for m in report.outputs if m.tolerance]
    figures += [(abs(s.value), s.limit) for s in report.statistics]
    figures += [(layer.error, report.layer_tolerance) for layer in report.layers]
    return max(value / limit for value, limit in figures)


def cost(bench):
    """The last file's drop in mAP50-95 or mAP50, or the fraction of a classifier's answers that it changes."""
    a = open_runner(bench.path)
    b = OnnxRunner(bench.folder / "b.onnx")
    if bench.data is None:
        images = sorted(verdict_cases.material.COCO128.rglob("*.jpg"))
        return ImageComparison(a, b, images).measure().detections.counts.changed / len(images)
    overall = ImageComparison(a, b, dataset=Dataset.read(bench.data)).measure().accuracy.overall
    return -min(overall.map50.difference, overall.map50_95.difference)


def outcome(name, bench, case: Case, precision):
    report, is_right = bench.verdict(case, precision), case not in FAULTS
    verdict = "undecided" if isinstance(report, str) else "pass" if report.passed else "FAIL"
    lost = None
    if verdict == "pass" and (case is RIGHT[0] or not is_right):
        lost = cost(bench) if case.shows_in_map else 1.0
    nearest = float("nan") if isinstance(report, str) else closeness(report)
    found = Outcome(name, precision, case.name, case.size, is_right, verdict, nearest, lost)
    print(*found[:4], verdict, f"{nearest:.2f}", "" if lost is None else f"costs {lost:.3f}", sep="\t", file=sys.stderr)
    return found


def run(name):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(name, Path(folder), SIZES.get(name, 256))
        cases = [case for case in (*RIGHT, *REDUCED, *FAULTS) if bench.metadata.task in case.tasks]
        return [outcome(name, bench, case, precision) for case in cases for precision in graphs.PRECISIONS]


def table(headers, rows):
    for row in (headers, ["---"] * len(headers), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def right_cell(outcomes):
    passed = [o for o in outcomes if o.verdict == "pass"]
    nearest, lost = max((o.closeness for o in passed), default=0), next((o.cost for o in passed), None)
    return f"{len(passed)}/{len(outcomes)}, {nearest:.2f}" + ("" if lost is None else f", {round(lost, 3) + 0:.3f}")


def fault_cell(outcomes, added):
    """The smallest size from which it is stopped in every model, and the most that a smaller one added to the cost."""
    sizes, passed = list(dict.fromkeys(o.size for o in outcomes)), [o for o in outcomes if o.verdict == "pass"]
    first = max((sizes.index(o.size) + 1 for o in passed), default=0)
    stopped = [o for o in outcomes if o.size in sizes[first:]]
    cell = (sizes[first] or "yes") if stopped else f"{len(outcomes) - len(passed)} of {len(outcomes)}"
    cell += "*" * any(o.verdict == "undecided" for o in stopped or outcomes)
    return cell + (f" ({round(max(map(added, passed)), 3) + 0:.3f})" if passed else "")


def main():
    names = sys.argv[1:] or sorted(MODELS, key=lambda name: name != "yolov5s")  # the slowest first
    with multiprocessing.get_context("spawn").Pool(min(len(names), multiprocessing.cpu_count())) as pool:
        outcomes = [found for results in pool.imap(run, names) for found in results]
    right, faults, reduced = defaultdict(list), defaultdict(list), []
    for found in outcomes:
        if found.case in {case.name for case in REDUCED}:
            reduced.append(found)
        elif found.is_right:
            right[found.model, found.precision].append(found)
        else:
            faults[found.case, found.precision].append(found)

    def added(found):
        return found.cost - (right[found.model, found.precision][0].cost or 0)

    precisions = graphs.PRECISIONS
    table(["Right files", *precisions], [[n, *(right_cell(right[n, p]) for p in precisions)] for n in names])
    kinds = dict.fromkeys(kind for kind, _ in faults)
    table(["Fault", *precisions], [[k, *(fault_cell(faults[k, p], added) for p in precisions)] for k in kinds])
    wrong = [o for o in outcomes if o.is_right and o.verdict == "FAIL"]
    wrong += [o for o in outcomes if not o.is_right and o.verdict == "pass" and added(o) >= HARMFUL]
    wrong += [o for o in reduced if o.verdict == "pass"]
    counts = {
        word: sum(o.verdict == word for o in outcomes if not o.is_right) for word in ("FAIL", "undecided", "pass")
    }
    print(f"{sum(map(len, right.values()))} right files; {len(reduced)} with reduced outputs; faulty ones: {counts}.")
    print(f"Wrong verdicts: {len(wrong)}.")
    for found in wrong:
        print(found)
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
