"""What `optimize` and `--prune` reach: `python -m benchmarks.optimize [CASE ...] [--photos FOLDER] [--against COMMIT]`.

Prints the figures of docs/benchmarks.md, and exits 1 if one misses its floor. Candidates are timed in ONNX Runtime on
one thread. No search gets labels, and each written file is scored on labelled images that its search never saw. The
COCO models search on --photos and are scored on coco128, or else search on one half of it and are scored on the other.
Needs ../shared. All cases together take about an hour and a half of one core.
"""

import argparse
import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch.nn import functional

import yolosurgery
from tests import environments, material
from yolosurgery.backends.image_size import deployed_format
from yolosurgery.backends.open_model import open_runner
from yolosurgery.backends.timed_calls import limit_threads
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import LETTERBOX_GRAY, preprocess_pixels
from yolosurgery.data.sources import find_images
from yolosurgery.parity.decoding.single_model import find_predictor
from yolosurgery.parity.metrics.accuracy import MapMeter, average_precision
from yolosurgery.recovery.scoring import load_photos, make_scorer

CROPS = material.SHARED / "crops"
NOISE = 0.01  # of a difference in mAP on these images
STRIDE = 32
RECOVERED_CHANGES = {
    "ReLU in two layers": {"act": "relu", "layers": [1, 2]},
    "ReLU in six layers": {"act": "relu", "layers": [1, 2, 3, 4, 5, 6]},
}


class Subject(NamedTuple):
    """A model, the photos that a search may see, and the labelled images that it may not."""

    path: Path
    side: int
    photos: list
    dataset: Dataset

    @classmethod
    def named(cls, name, settings):
        path = material.checkpoint_path(name)
        if name == "crops_n":
            return cls(path, 320, find_images(CROPS / "train" / "images"), Dataset.read(CROPS / "data.yaml"))
        coco = Dataset.read(material.COCO128 / "data.yaml")
        if settings.photos:
            return cls(path, 640, find_images(settings.photos), coco)
        return cls(path, 640, coco.images[::2], replace(coco, images=coco.images[1::2]))

    def scorer(self, with_labels=True):
        """Return a scorer on the labelled images, which may be kept from their labels."""
        original = open_runner(self.path)
        size = self.side, self.side
        photos, _ = load_photos(self.dataset.images, self.dataset, deployed_format([original.metadata], size), ignore)
        scorer = make_scorer(photos, original, size, None, ignore, self.dataset if with_labels else None)
        scorer.start(original)
        return scorer


def ignore(*_):
    pass


def drops_of(scorers, path, size):
    """Return a file's drop by each scorer. It runs only once on each image."""
    runner = open_runner(path)
    run, outputs = runner.run, {}

    def run_once(images):
        key = zlib.crc32(images.numpy())
        if key not in outputs:
            outputs[key] = run(images)
        return outputs[key]

    runner.run = run_once if len(scorers) > 1 else run
    drops = [-scorer.compare(runner, tuple(size)).overall.map50_95.difference for scorer in scorers]
    outputs.clear()  # gigabytes, which a reference cycle would keep
    return drops


def drop_of(scorer, path, size):
    return drops_of([scorer], path, size)[0]


def speedup_of(baseline, path):
    with limit_threads(1):
        return 1 / yolosurgery.bench(baseline, path, runtimes=["onnxruntime"], rounds=40).timings[1].ratio


def best_of_the_grid(subject, scorer, baseline, goal, folder):
    """Return the least drop among the plain exports that are fast enough, chosen with the labels, and its name.

    Those are the largest square size in fp32 that is fast enough, and the two largest in INT8.
    """
    results = []
    for int8, wanted in ((False, 1), (True, 2)):
        side = subject.side if int8 else int(1.1 * subject.side / goal**0.5) // STRIDE * STRIDE
        while wanted:
            path = folder / f"grid-{side}-{int8}.onnx"
            options = {"int8": True, "images": subject.photos[:48]} if int8 else {}
            with suppress(yolosurgery.ParityError, yolosurgery.UndecidedError):
                yolosurgery.export(subject.path, path, imgsz=side, **options)
            speedup = speedup_of(baseline, path) if path.exists() else goal
            if speedup >= goal:
                wanted -= 1
            if speedup >= goal and path.exists():
                name = f"{side} px{', INT8' * int8} ({speedup:.2f}×)"
                results.append((drop_of(scorer, path, (side, side)), name))
            side = min(side - STRIDE, int(1.04 * side * (speedup / goal) ** 0.5) // STRIDE * STRIDE)
    return min(results)


def search(name, goal, floor, settings, folder):
    subject = Subject.named(name, settings)
    start = time.monotonic()
    report = yolosurgery.optimize(subject.path, folder / "fast.onnx", images=subject.photos, speedup=goal, threads=1)
    minutes = (time.monotonic() - start) / 60
    print(report, flush=True)

    baseline = folder / "baseline.onnx"
    yolosurgery.export(subject.path, baseline, imgsz=subject.side)
    scorer = subject.scorer()
    result = report.result
    drop = drop_of(scorer, report.output.path, result.image_size)
    speedup = speedup_of(baseline, report.output.path)
    print(
        f"{name} at {goal}×: {result.description}; loses {drop:.3f}, estimated {result.drop:.3f}; "
        f"{result.speedup:.2f}× reported, {speedup:.2f}× afterwards; {minutes:.1f} minutes",
        flush=True,
    )
    grid_drop, grid_name = best_of_the_grid(subject, scorer, baseline, goal, folder)
    print(f"  the grid's best: {grid_name}, which loses {grid_drop:.3f}", flush=True)
    return drop <= floor and drop <= grid_drop + NOISE and abs(speedup / result.speedup - 1) <= 0.1


def estimates(name, settings, folder, side=None):
    subject = Subject.named(name, argparse.Namespace(photos=settings.photos or material.COCO128))  # scored on all
    return compare_estimates(subject._replace(side=side or subject.side), folder)


def estimates_of_any_model(settings, folder):
    if not (settings.model and settings.data and settings.photos):
        print("estimates-any: needs --model, --data and --photos")
        return None
    side = yolosurgery.inspect(settings.model).trained_imgsz or 640
    return compare_estimates(
        Subject(settings.model, side, find_images(settings.photos), Dataset.read(settings.data)), folder
    )


def compare_estimates(subject, folder):
    """Both figures are from the same images, so they differ by the estimate's error and the labels' own noise."""
    scorers = subject.scorer(), subject.scorer(with_labels=False)
    side = subject.side
    candidates = [(subject.path, (round(side * tenths / 10 / STRIDE) * STRIDE,) * 2) for tenths in (9, 8, 7, 6)]
    candidates.append((subject.path, (side * 3 // 4 // STRIDE * STRIDE, side)))
    for strides in ("16,32", "8,16"):
        yolosurgery.convert(subject.path, folder / f"strides {strides}.pt", strides=strides)
        candidates.append((folder / f"strides {strides}.pt", (side, side)))
    for title, change in RECOVERED_CHANGES.items():
        path = folder / f"{title}.pt"
        yolosurgery.convert(subject.path, path, recover=subject.photos[:256], steps=0, imgsz=side, **change)
        candidates.append((path, (side, side)))
    with suppress(yolosurgery.ParityError):
        yolosurgery.export(subject.path, folder / "int8.onnx", imgsz=side, int8=True, images=subject.photos[:48])
        candidates.append((folder / "int8.onnx", (side, side)))
    errors = []
    for path, size in candidates:
        real, estimated = drops_of(scorers, path, size)
        print(f"  {path.stem} at {size}: {real:.3f}, estimated {estimated:.3f}", flush=True)
        errors += [abs(estimated - real)] * (real < 0.05)
    mean = sum(errors) / len(errors)
    print(f"{subject.path.stem}: {len(errors)} lose under 0.05; the error is {mean:.3f}, {max(errors):.3f} at most")
    return max(errors) <= 0.02


def label_noise(name, settings, folder):
    """How far the real mAP moves when the images are only shifted. No estimate can follow it more closely than that."""
    subject = Subject.named(name, argparse.Namespace(photos=material.COCO128))
    original = open_runner(subject.path)
    input_format = deployed_format([original.metadata], (subject.side, subject.side))
    photos, _ = load_photos(subject.dataset.images, subject.dataset, input_format, ignore)
    predictor = find_predictor(original, None, preprocess_pixels(photos[0].pixels, input_format).tensor)
    maps = []
    for shift in range(0, STRIDE, 4):
        meter = MapMeter(subject.dataset.map_classes_to_model(original.metadata.names))
        for photo in photos:
            image = preprocess_pixels(photo.pixels, input_format)
            padding = (shift, -shift % STRIDE) * 2
            shifted = functional.pad(image.tensor, padding, value=LETTERBOX_GRAY / 255)
            meter.add(predictor(shifted), photo.labels, image.content_box + shift)
        maps.append(average_precision([meter]).mean())
    print(
        f"{name}, shifted by 0, 4, … px:", *(f"{value:.3f}" for value in maps), f"; range {max(maps) - min(maps):.3f}"
    )


def pruning(settings, folder):
    """What a fraction saves depends on the processor, so a refit first finds one that leaves 0.67 of the time here."""
    old, new = material.checkpoint_path("crops_n"), folder / "pruned.pt"
    prune = partial(yolosurgery.convert, old, new, recover=CROPS / "train" / "images", force=True)
    for fraction in (0.3, 0.33, 0.36, 0.39, 0.42):
        prune(prune=fraction, steps=0)
        if 1 / speedup_of(old, new) <= 0.67:
            break
    report = prune(prune=fraction, data=CROPS / "data.yaml")
    kept = report.recovery.accuracy.overall.map50_95.b
    time_left = 1 / speedup_of(old, new)
    print(f"--prune {fraction}: mAP50-95 {kept:.3f} at {time_left:.2f} of the time", *report.notes, sep="\n")
    return kept >= 0.595 and time_left <= 0.68


_REFIT = """
import sys, time, resource, yolosurgery
from yolosurgery.recovery import trainer
refit = trainer.refit
def timed(*arguments):
    global seconds
    start = time.process_time()
    refit(*arguments)
    seconds = time.process_time() - start
trainer.refit = timed
old, new, photos, data = sys.argv[1:]
report = yolosurgery.convert(old, new, act="relu", recover=photos, steps=0, imgsz=640, device="cpu", data=data)
print(seconds, report.recovery.accuracy.overall.map50_95.b, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)
"""


def refit(settings, folder):
    """The refit of COCO's yolov5n to ReLU, in this version and in that of --against, side by side on a thread each."""
    if not (settings.against and settings.photos):
        print("refit: needs --against and --photos")
        return None
    archive = subprocess.check_output(["git", "archive", settings.against, "yolosurgery"], cwd=material.PROJECT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder)
    (folder / "photos.txt").write_text("\n".join(map(str, find_images(settings.photos)[:400])))
    processes = []
    for number, code in enumerate((folder, material.PROJECT)):
        arguments = [material.checkpoint_path(material.YOLOV5N), folder / f"{number}.pt", folder / "photos.txt"]
        command = [sys.executable, "-c", _REFIT, *arguments, material.COCO128 / "data.yaml"]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(code)}
        processes.append(subprocess.Popen(command, cwd=code, env=environment, stdout=subprocess.PIPE))
    before, after = ([float(word) for word in process.communicate()[0].split()] for process in processes)
    for title, (seconds, kept, gib) in ((settings.against, before), ("now", after)):
        print(f"refit, {title}: {seconds:.0f} CPU seconds, mAP50-95 {kept:.3f}, {gib:.1f} GiB at the peak")
    return after[0] <= 0.7 * before[0] and after[1] >= before[1] - NOISE


def first_table(settings, folder):
    arguments = ["optimize", material.checkpoint_path("crops_n"), folder / "fast.onnx", "--speedup", "2"]
    command = [sys.executable, "-m", "yolosurgery", *arguments, "--images", CROPS / "train" / "images"]
    start = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "candidates so far" in line)
        seconds = time.monotonic() - start
        process.terminate()
    print(f"first table: {seconds:.0f} s")
    return seconds <= 120


def vela_cycles(path):
    """Return Vela's estimate of the cycles on an Ethos-U55, or None if some operator would be left to the CPU."""
    log = environments.run(
        f"vela {path.name} --accelerator-config ethos-u55-256 --verbose-cycle-estimate", "sh", path.parent
    )
    return int(re.search(r"Total cycles +(\d+)", log)[1]) if "CPU operators = 0 " in log else None


def vela(settings, folder):
    subject = Subject.named("crops_n", settings)
    options = {"speedup": 2, "for_": "litert", "int8": True, "cost": vela_cycles}
    report = yolosurgery.optimize(subject.path, folder / "fast.tflite", images=subject.photos, **options)
    print(report)
    drop = drop_of(subject.scorer(), report.output.path, report.result.image_size)
    print(f"vela: {report.result.description} loses {drop:.3f}, estimated {report.result.drop:.3f}")
    return vela_cycles(folder / "fast.tflite") == report.result.cost


CASES = {
    "crops": partial(search, "crops_n", 2, 0.04),
    "yolov5n": partial(search, material.YOLOV5N, 2, 0.025),
    "yolov5s": partial(search, material.YOLOV5S, 2, 0.025),
    "yolov5n-3": partial(search, material.YOLOV5N, 3, 1),
    "yolov5s-3": partial(search, material.YOLOV5S, 3, 1),
    "estimates-crops": partial(estimates, "crops_n"),
    "estimates-yolov5n": partial(estimates, material.YOLOV5N),
    "estimates-yolov5s": partial(estimates, material.YOLOV5S),
    "estimates-c3x": partial(estimates, "c3x_dwconv_coco_n"),
    "estimates-crops-448": partial(estimates, "crops_n", side=448),
    "estimates-any": estimates_of_any_model,
    "noise-crops": partial(label_noise, "crops_n"),
    "noise-yolov5n": partial(label_noise, material.YOLOV5N),
    "noise-yolov5s": partial(label_noise, material.YOLOV5S),
    "noise-c3x": partial(label_noise, "c3x_dwconv_coco_n"),
    "prune": pruning,
    "refit": refit,
    "first-table": first_table,
    "vela": vela,
}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--photos", help="photos that the COCO models find objects in, and that are not coco128's")
    parser.add_argument("--model", type=Path, help="for estimates-any: a detector, which is refitted on --photos")
    parser.add_argument("--data", type=Path, help="for estimates-any: its data yaml")
    parser.add_argument("--against", help="the commit whose refit is timed beside this one's")
    settings = parser.parse_args()
    outcomes = []
    for name in settings.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            outcomes.append(CASES[name](settings, Path(folder)))
    sys.exit(False in outcomes)


if __name__ == "__main__":
    main()
