"""What --recover gets back: `python -m benchmarks.recovery [CASE ...]`.

Prints the figures of docs/benchmarks.md, and exits 1 if one is under its floor. Stock val.py does the scoring. Needs
../shared and a YOLOv5 install; all cases together take about two hours of one core.
"""

import math
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
import yaml

import yolosurgery
from tests import material, stock
from yolosurgery.data.dataset import label_path
from yolosurgery.model.copies import bind_stock_forwards, trainable_copy
from yolosurgery.model.network import Network
from yolosurgery.options import DEFAULT_BATCH, DEFAULT_STEPS
from yolosurgery.recovery.precision import Arithmetic, native_half_dtype

CROPS, SIZE = material.SHARED / "crops", 320
TRAIN, RELU = CROPS / "train" / "images", {"act": "relu"}


class Case(NamedTuple):
    options: dict
    floor: float = 0
    photos: int | None = None


CASES = {
    "relu-refit": Case({**RELU, "steps": 0}, 0.48),
    "relu-200": Case({**RELU, "steps": 200}, 0.54),
    "relu": Case(RELU, 0.58),
    "prune-35": Case({"prune": 0.35}, 0.58),
    "prune-50": Case({"prune": 0.5, "steps": 2000}, 0.53),
    "fresh": Case({"c3": "full-fresh"}, 0.45),
    "relu-100-photos": Case(RELU, photos=100),
}


def data_set(folder, train, val, names):
    """YOLOv5 writes its caches beside the labels, so it gets links to the files."""
    for split, images in (("train", train), ("val", val)):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for image in images:
            (folder / "images" / split / image.name).symlink_to(image)
            if (label := label_path(image)).exists():
                (folder / "labels" / split / label.name).symlink_to(label)
    settings = {"path": str(folder), "train": "images/train", "val": "images/val", "nc": len(names), "names": names}
    (folder / "data.yaml").write_text(yaml.safe_dump(settings))
    return folder / "data.yaml"


def crops(folder):
    names = yaml.safe_load((CROPS / "data.yaml").read_text())["names"]
    return data_set(folder / "crops", TRAIN.iterdir(), (CROPS / "valid" / "images").iterdir(), names)


def scored(weights, data, size=SIZE, release=None):
    """mAP50 and mAP50-95."""
    arguments = ["--weights", weights, "--data", data, "--img", size, "--batch-size", 8, "--workers", 0]
    log = stock.run_script(release or stock.newest(), "val.py", *arguments, "--project", data.parent, cwd=data.parent)
    return tuple(map(float, re.findall(r"\ball\s+\d+\s+\d+\s+\S+\s+\S+\s+(\S+)\s+(\S+)", log)[-1]))


def shown(figures):
    return "mAP50 {:.3f}, mAP50-95 {:.3f}".format(*figures)


def recovered(name, folder):
    case, new, old = CASES[name], folder / "new.pt", material.checkpoint_path("crops_n")
    photos = random.Random(0).sample(sorted(TRAIN.iterdir()), case.photos) if case.photos else TRAIN
    start = time.process_time()
    report = yolosurgery.convert(old, new, recover=photos, **case.options)
    minutes, figures = (time.process_time() - start) / 60, scored(new, crops(folder))
    work = report.cost_after.multiply_adds / report.cost_before.multiply_adds
    curve = " ".join(f"{point.score:.3f}" for point in report.recovery.curve)
    print(f"{name}: {shown(figures)}; {work:.3f} of the multiply-adds; {minutes:.1f} CPU minutes; agreement {curve}")
    if "prune" in case.options:
        timings = yolosurgery.bench(old, new, runtimes=["onnxruntime"], imgsz=SIZE, rounds=300).timings
        print(
            f"  ONNX Runtime: {timings[1].median_ms:.2f} ms against {timings[0].median_ms:.2f}, {timings[1].ratio:.2f}×"
        )
    return figures[1] >= case.floor


def original(folder):
    print(f"original: {shown(scored(material.checkpoint_path('crops_n'), crops(folder)))}")


def with_labels(folder):
    """Stock train.py from the unrecovered ReLU model, for the whole epochs that cover the default steps."""
    data, start = crops(folder), folder / "relu.pt"
    yolosurgery.convert(material.checkpoint_path("crops_n"), start, **RELU, allow_lossy=True)
    each = math.ceil(len(list(TRAIN.iterdir())) / DEFAULT_BATCH)
    epochs = math.ceil(DEFAULT_STEPS / each)
    arguments = ["--weights", start, "--data", data, "--img", SIZE, "--batch-size", DEFAULT_BATCH, "--epochs", epochs]
    quiet = ["--workers", 0, "--noplots", "--noautoanchor", "--project", folder, "--name", "run"]
    stock.run_script(stock.newest(), "train.py", *arguments, *quiet, cwd=folder)
    print(f"train.py, {epochs * each} steps: {shown(scored(folder / 'run' / 'weights' / 'best.pt', data))}")


def coco(folder):
    """yolov5n learns from one half of coco128, and is scored on the other."""
    old, new, images = (
        material.checkpoint_path(material.YOLOV5N),
        folder / "new.pt",
        sorted(material.COCO128.rglob("*.jpg")),
    )
    data = data_set(folder / "coco", [], images[1::2], yolosurgery.inspect(old).names)
    report = yolosurgery.convert(old, new, **RELU, recover=images[::2], imgsz=SIZE)
    curve = " ".join(f"{point.score:.3f}" for point in report.recovery.curve)
    print(f"coco: {shown(scored(new, data))}; the original has {shown(scored(old, data))}; agreement {curve}")


def step_time(folder):
    """Whole steps, with their photos, optimizer and checks. A bare step runs after each, so both meet the same load."""
    old, ends, bare = material.checkpoint_path("crops_n"), [], []
    yolosurgery.convert(old, folder / "relu.pt", **RELU, allow_lossy=True)
    teacher, student = (
        bind_stock_forwards(trainable_copy(yolosurgery.load(path).model).eval()).to(memory_format=torch.channels_last)
        for path in (old, folder / "relu.pt")
    )
    for model in (teacher, student):
        Network(model).head.return_raw_outputs(yolosurgery.load(old).weights.predicting.head)
    images = torch.rand(DEFAULT_BATCH, 3, SIZE, SIZE).contiguous(memory_format=torch.channels_last)

    def after_each(done, total, doing):
        if doing.startswith("distilling"):
            start = time.process_time()
            with Arithmetic("cpu", native_half_dtype("cpu")).autocast():
                with torch.no_grad():
                    teacher(images)
                maps = student(images)
            sum(level.float().mean() for level in maps).backward()
            student.zero_grad()
            ends.append(time.process_time())
            bare.append(ends[-1] - start)
            if done > DEFAULT_STEPS // 10:  # one check of the agreement is now among them
                signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    report = yolosurgery.convert(old, folder / "new.pt", **RELU, recover=TRAIN, device="cpu", progress=after_each)
    whole = [end - start - its_own for (start, end), its_own in zip(pairwise(ends), bare[1:], strict=True)]
    ratio = statistics.mean(whole) / statistics.mean(bare[1:])
    times = f"{statistics.mean(whole) * 1000:.0f} ms against {statistics.mean(bare[1:]) * 1000:.0f}"
    print(f"step-time: {times} in {report.recovery.arithmetic}, {ratio:.2f}×")
    return ratio <= 1.3


def memory(folder):
    for count in (240, 2400):
        (folder / "photos.txt").write_text("\n".join(map(str, sorted(TRAIN.iterdir())[::-1][:: 2400 // count][:count])))
        command = [
            "convert",
            material.checkpoint_path("crops_n"),
            folder / f"{count}.pt",
            "--act",
            "relu",
            "--steps",
            20,
        ]
        arguments = [sys.executable, "-m", "yolosurgery", *map(str, command), "--recover", folder / "photos.txt"]
        process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        print(f"memory: {usage.ru_maxrss / 1024:.0f} MiB with {count} photos")


MEASUREMENTS = {"original": original, **{name: partial(recovered, name) for name in CASES}}
MEASUREMENTS.update({"train.py": with_labels, "coco": coco, "step-time": step_time, "memory": memory})


def main(names):
    if not set(names) <= MEASUREMENTS.keys():
        sys.exit(f"The cases are {', '.join(MEASUREMENTS)}.")
    outcomes = []
    for name in names or MEASUREMENTS:
        with tempfile.TemporaryDirectory() as folder:
            outcomes.append(MEASUREMENTS[name](Path(folder)))
    sys.exit(False in outcomes)


if __name__ == "__main__":
    main(sys.argv[1:])
