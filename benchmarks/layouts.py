"""The planted faults in other people's layouts: `python -m benchmarks.layouts [MODEL ...]`.

Prints the table of docs/benchmarks.md, and exits 1 if a right file fails, or a fault passes that costs 0.02 mAP.
Each verdict is logged on stderr. Needs ../shared; each of the two models takes a quarter of an hour on one core.
"""

import functools
import itertools
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import onnx
import torch

import yolosurgery
from benchmarks.verdicts import HARMFUL, SIZES, cost, table
from tests import endings, graphs
from tests.verdict_cases import FAULTS, RIGHT, Bench
from yolosurgery.data.dataset import Dataset

MODELS = ("crops_n", "yolov5n")
PRECISIONS = ("fp32", "fp16", "int8 static")
# Enough for the confident boxes that a verdict below fp32 needs. Without images, `verify` uses its sample photos.
IMAGE_COUNTS = {"crops_n": 80, "yolov5n": 40}
INTENDED = {"conf": 0.25, "iou": 0.45}
WRONG_SETTINGS = [{"conf": 0.5}, {"conf": 0.3}, {"iou": 0.2}, {"iou": 0.9}, {"max_det": 3}, {"agnostic": True}]


class Outcome(NamedTuple):
    layout: str
    is_right: bool
    verdict: str  # "pass", "FAIL" or "undecided"
    cost: float  # what a fault that passed adds to the mAP lost


class LayoutBench:
    def __init__(self, name, folder):
        self.bench = Bench(name, folder, SIZES.get(name, 256))
        self.path = folder / "layout.onnx"
        self.images = random.Random(0).sample(Dataset.read(self.bench.data).images, IMAGE_COUNTS[name])
        self.cost = functools.cache(self._cost)
        self.cases = {(case.name, case.size): case for case in (RIGHT[0], *FAULTS)}

    def _cost(self, key, precision):
        """The loss of mAP does not depend on the layout, so it is measured on the decoded rows."""
        self.bench.file(self.cases[key], precision)
        return cost(self.bench)

    def write(self, case, precision, layout, **settings):
        if layout in endings.AFTER_NMS:
            model = endings.AFTER_NMS[layout](onnx.load(self.bench.file(case, precision)), **settings)
        else:  # the layout is then computed in fp16 too
            rows = onnx.load(self.bench.file(case, "fp32" if precision == "fp16" else precision))
            model = graphs.with_ending(rows, lambda outputs: endings.EVERY_CANDIDATE[layout](outputs[0]))
            model = graphs.halved(model) if precision == "fp16" else model
        onnx.save(model, self.path)

    def verdict(self, layout, precision="fp32", **options):
        needs_detections = layout in endings.AFTER_NMS or (layout.startswith("best class") and "int8" in precision)
        images = self.images if needs_detections else None
        try:
            report = yolosurgery.verify(self.bench.path, self.path, images=images, **options)
        except yolosurgery.UndecidedError:
            return "undecided"
        return "pass" if report.passed else "FAIL"

    def plant(self, case, precision, layout):
        self.write(case, precision, layout)
        verdict = self.verdict(layout, precision)
        is_right = case is RIGHT[0]
        added = 0.0
        if verdict == "pass" and not is_right:
            added = self.cost((case.name, case.size), precision) - self.cost((RIGHT[0].name, ""), precision)
        print(layout, precision, case.name, case.size, verdict, f"{added:.3f}", sep="\t", file=sys.stderr)
        return Outcome(layout, is_right, verdict, added)

    def plant_in_nms(self, settings, layout, is_stated):
        """The user either says which settings were meant, or leaves them to be inferred."""
        self.write(RIGHT[0], "fp32", layout, **settings)
        verdict = self.verdict(layout, **(INTENDED if is_stated else {}))
        added = 0.0
        if verdict == "pass":
            options = {"data": self.bench.data, "accuracy_only": True, "imgsz": self.bench.size, **INTENDED}
            overall = yolosurgery.verify(self.bench.path, self.path, **options).accuracy.overall
            added = -min(overall.map50.difference, overall.map50_95.difference)
        print(
            layout, settings, "stated" if is_stated else "inferred", verdict, f"{added:.3f}", sep="\t", file=sys.stderr
        )
        return Outcome(layout, False, verdict, added)


def run(name):
    """Plant each fault once in each layout. The precisions take turns, so each fault meets them all in either kind."""
    with tempfile.TemporaryDirectory() as folder:
        bench = LayoutBench(name, Path(folder))
        layouts = [*endings.EVERY_CANDIDATE, *endings.AFTER_NMS]
        faults = [case for case in FAULTS if "detect" in case.tasks and case.shows_in_map and not case.ending]
        for layout, precision in itertools.product(layouts, PRECISIONS):
            yield bench.plant(RIGHT[0], precision, layout)
        for number, case in enumerate(faults):
            for turn, layout in enumerate(layouts, number):
                yield bench.plant(case, PRECISIONS[turn % len(PRECISIONS)], layout)
        for number, settings in enumerate(WRONG_SETTINGS):
            for turn, layout in enumerate(endings.AFTER_NMS, number):
                yield bench.plant_in_nms(settings, layout, is_stated=turn % 2 == 0)


def summarise(outcomes):
    right = Counter(outcome.verdict for outcome in outcomes if outcome.is_right)
    faulty = Counter(outcome.verdict for outcome in outcomes if not outcome.is_right)
    counts = [" / ".join(str(each[verdict]) for verdict in ("pass", "undecided", "FAIL")) for each in (right, faulty)]
    return [*counts, f"{round(max(outcome.cost for outcome in outcomes), 3) + 0:.3f}"]


def main():
    torch.set_num_threads(1)
    outcomes = [outcome for name in sys.argv[1:] or MODELS for outcome in run(name)]
    layouts = dict.fromkeys(outcome.layout for outcome in outcomes)
    rows = [[layout, *summarise([each for each in outcomes if each.layout == layout])] for layout in layouts]
    table(["Layout", "Right files: pass / no verdict / FAIL", "Faulty files", "Most that one which passed costs"], rows)
    wrong = [each for each in outcomes if (each.verdict == "FAIL" if each.is_right else each.cost >= HARMFUL)]
    print(f"Wrong verdicts: {len(wrong)}.")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
