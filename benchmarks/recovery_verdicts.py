"""The verdict of a recovery with no labels, against its real mAP: `python -m benchmarks.recovery_verdicts`.

Prints the table of docs/benchmarks.md, and exits 1 if a model is called RECOVERED that the labels would not call so.
None of these cases was used to calibrate the estimate. Needs ../shared, and about 15 minutes on two cores.
"""

import multiprocessing
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

import yolosurgery
from benchmarks.recovery import CROPS, TRAIN
from benchmarks.verdicts import table
from tests import material
from yolosurgery.parity.evidence import RecoveryEvidence
from yolosurgery.parity.judge import judge_recovery
from yolosurgery.report.findings import sentences

SIZE = 320
COCO_PHOTOS = sorted((material.COCO128 / "images" / "train2017").iterdir())
# The model, the number of photos, and the options.
CASES = [
    ("crops_n", 400, {"prune": 0.25, "steps": 0}),
    ("crops_n", 400, {"prune": 0.6, "steps": 0}),
    ("crops_n", 160, {"act": "leaky", "steps": 0}),
    ("crops_n", 160, {"act": "relu", "prune": 0.3, "steps": 20}),
    ("crops_n", 64, {"prune": 0.2, "steps": 0}),
    ("crops_n", 64, {"prune": 0.45, "steps": 20}),
    ("crops_n", 48, {"prune": 0.5, "steps": 20, "imgsz": 192}),
    ("crops_n", 20, {"act": "relu6", "steps": 0}),
    ("yolov5n", 64, {"act": "hardswish", "steps": 0, "imgsz": SIZE}),
    ("yolov5n", 64, {"act": "leaky", "steps": 0, "imgsz": SIZE}),
    ("yolov5n", 64, {"prune": 0.1, "steps": 0, "imgsz": SIZE}),
    ("yolov5n", 64, {"prune": 0.25, "steps": 0, "imgsz": SIZE}),
]


def material_for(model, count, seed, folder):
    """The checkpoint, the photos to learn from, and a data yaml of other images."""
    if model == "crops_n":
        photos = random.Random(seed).sample(sorted(TRAIN.iterdir()), count)
        return material.checkpoint_path(model), photos, CROPS / "data.yaml"
    shuffled = random.Random(seed).sample(COCO_PHOTOS, len(COCO_PHOTOS))
    old = material.checkpoint_path(material.YOLOV5N)
    (folder / "val.txt").write_text("\n".join(map(str, shuffled[count:])))
    (folder / "data.yaml").write_text(f"val: val.txt\nnames: {yolosurgery.inspect(old).names}")
    return old, shuffled[:count], folder / "data.yaml"


def run(number):
    torch.set_num_threads(1)
    model, count, options = CASES[number]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        old, photos, data = material_for(model, count, 100 + number, folder)
        recovery = yolosurgery.convert(old, folder / "new.pt", recover=photos, data=data, **options).recovery
    by_labels, estimate, change = recovery.shortfalls, recovery.estimate, recovery.accuracy.overall.map50_95
    unlabelled = RecoveryEvidence(replace(recovery, accuracy=None), has_masks=False)
    without = sentences(judge_recovery(unlabelled), "shortfall")
    flags = " ".join(f"--{name} {value}" for name, value in options.items())
    row = [model, f"`{flags}`", str(count), f"{estimate.kept:.0%}, {estimate.at_least:.0%}"]
    row += ["CHANGED" if without else "RECOVERED", f"{change.b / change.a:.0%}"]
    row += ["CHANGED" if by_labels else "RECOVERED"]
    print(*row, *without, "|", *by_labels, sep="\t", file=sys.stderr)
    return row, bool(by_labels and not without)


def main():
    with multiprocessing.get_context("spawn").Pool(min(len(CASES), multiprocessing.cpu_count())) as pool:
        rows, are_wrong = zip(*pool.map(run, range(len(CASES)), chunksize=1), strict=True)
    table(["Model", "Options", "Photos", "Estimate, at least", "With no labels", "mAP50-95 kept", "With labels"], rows)
    print(f"Wrongly RECOVERED: {sum(are_wrong)}.")
    return int(any(are_wrong))


if __name__ == "__main__":
    sys.exit(main())
