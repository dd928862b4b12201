"""The files for other people's programs: `python -m benchmarks.readers [PART ...]`.

The parts are `nms_time`, `nms_map`, `tensorrt`, `ultralytics_time` and `training`. They give the figures of
docs/benchmarks.md. Needs ../shared; TensorRT-RTX gets an environment of its
own. Half an hour on one core.
"""

import random
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

import onnxruntime
import torch
import yaml
from ultralytics import YOLO

import yolosurgery
from benchmarks.toolchains import PHOTOS, chosen
from benchmarks.verdicts import table
from tests import environments, material
from tests.verdict_cases import CROPS
from yolosurgery.checkpoint import ultralytics_form
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import InputFormat, load_image
from yolosurgery.model.network import Network

COCO_DATA = material.COCO128 / "data.yaml"
TIMED_PHOTOS = 64
TRAINING = {"epochs": 10, "imgsz": 224, "batch": 16, "nbs": 16, "warmup_epochs": 0, "mosaic": 0.0, "seed": 0}
TRAINING_PHOTOS = 480
BUILD_ENGINE = """
import tensorrt_rtx_libs, tensorrt_rtx_bindings as trt
logger = trt.Logger(trt.Logger.ERROR)
builder = trt.Builder(logger)
network = builder.create_network()
parser = trt.OnnxParser(network, logger)
is_parsed = parser.parse_from_file("m.onnx")
engine = is_parsed and builder.build_serialized_network(network, builder.create_builder_config())
print("builds" if engine else "is rejected")
"""


def photos_at(size):
    paths = random.Random(0).sample(Dataset.read(COCO_DATA).images, TIMED_PHOTOS)
    return [load_image(path, InputFormat((size, size), 3, None, False)).tensor for path in paths]


def time_in_turns(functions, inputs):
    """Return each function's median time in ms, and the median of its ratio to the first, which runs on each input."""
    for function in functions:
        function(inputs[0])
    rounds = []
    for number, batch in enumerate(inputs):
        times = [0.0] * len(functions)
        for turn in range(len(functions)):
            index = (number + turn) % len(functions)
            start = time.thread_time()
            functions[index](batch)
            times[index] = time.thread_time() - start
        rounds.append(times)
    return [
        f"{1000 * median(times[index] for times in rounds):.1f} ms, "
        f"{median(times[index] / times[0] for times in rounds):.2f}×"
        for index in range(len(functions))
    ]


def in_onnxruntime(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda images: session.run(None, {"images": images.numpy()})


def stock_and_adapted(name, work):
    """Return a model for ultralytics as it is stored, and with the anchor-based head class that 0.2.0 stored."""
    path = work / f"{name}_stock.pt"
    yolosurgery.convert(material.checkpoint_path(name), path, target="ultralytics", force=True)
    adapted = YOLO(shutil.copy(path, work / f"{name}_adapted.pt"))
    assert ultralytics_form.restore(Network(adapted.model))
    return YOLO(path), adapted


def nms_time(work):
    """Yield the time of yolov5n with NMS on coco128's photos. ultralytics gets the faster of the two heads."""
    checkpoint = material.checkpoint_path(material.YOLOV5N)
    _, adapted = stock_and_adapted(material.YOLOV5N, work)
    files = {"ultralytics' `nms=True`": adapted.export(format="onnx", imgsz=640, nms=True, conf=0.25, iou=0.45)}
    variants = {"`--nms`": {"nms": True}, "`--nms --conf 0.001`": {"nms": True, "conf": 0.001}, "No NMS at all": {}}
    for number, (label, options) in enumerate(variants.items()):
        files[label] = work / f"nms{number}.onnx"
        yolosurgery.export(checkpoint, files[label], imgsz=640, **options)
    yield from zip(files, time_in_turns([in_onnxruntime(path) for path in files.values()], photos_at(640)), strict=True)


def nms_map(work):
    """Yield the mAP of a graph with NMS, and of its checkpoint under our NMS with the same settings."""
    for name, data in ((material.YOLOV5N, COCO_DATA), ("crops_n", CROPS / "data.yaml")):
        options = {"nms": True, "conf": 0.001, "iou": 0.6, "data": data, "force": True}
        report = yolosurgery.export(material.checkpoint_path(name), work / "map.onnx", **options)
        both = report.verification.accuracy.overall.map50_95
        yield f"{name}: mAP50-95 without and with `--nms`", f"{both.a:.4f}, {both.b:.4f}"


def tensorrt(work):
    """Yield whether TensorRT-RTX builds each graph of crops_n, and what INT8 loses in ONNX Runtime."""
    photos = random.Random(0).sample(sorted((CROPS / "train" / "images").iterdir()), PHOTOS)
    int8 = {"int8": True, "images": photos}
    variants = {
        "`--for tensorrt`": {"for_": "tensorrt"},
        "`--for tensorrt --half`": {"for_": "tensorrt", "half": True},
        "`--for tensorrt --int8`": {"for_": "tensorrt", "data": CROPS / "data.yaml", **int8},
        "`--layout deepstream`": {"layout": "deepstream"},
        "`--layout deepstream --half`": {"layout": "deepstream", "half": True},
        "`--layout deepstream --int8`": {"layout": "deepstream", **int8},
        "`--int8` alone": int8,
    }
    for label, options in variants.items():
        folder = Path(tempfile.mkdtemp(dir=work))
        report = yolosurgery.export(material.checkpoint_path("crops_n"), folder / "m.onnx", **options)
        printed = environments.run(BUILD_ENGINE, "python", folder, "tensorrt-rtx")
        outcome = printed.splitlines()[0]
        if accuracy := report.verification.accuracy:
            outcome += f", and loses {-accuracy.overall.map50_95.difference:.3f}"
        yield label, outcome


def ultralytics_time(work):
    """Yield the time of ultralytics' fused forward pass with its own head class, against ours."""
    for name, size in ((material.YOLOV5N, 640), (material.YOLOV5S, 640), ("crops_n", 320)):
        models = [yolo.model.fuse(verbose=False) for yolo in reversed(stock_and_adapted(name, work))]
        with torch.inference_mode():
            yield f"{name}: in ultralytics' classes", time_in_turns(models, photos_at(size))[1]


def training(work):
    """Yield the mAP after `yolo train` from the converted crops_n, and from the same architecture's yaml."""
    photos = random.Random(0).sample(sorted((CROPS / "train" / "images").iterdir()), TRAINING_PHOTOS)
    for split, paths in (("train", photos), ("valid", sorted((CROPS / "valid" / "images").iterdir()))):
        for kind in ("images", "labels"):  # a copy, since ultralytics writes a cache beside the labels
            (work / split / kind).mkdir(parents=True)
        for path in paths:
            shutil.copy(path, work / split / "images")
            shutil.copy(CROPS / split / "labels" / f"{path.stem}.txt", work / split / "labels")
    data = work / "data.yaml"
    data.write_text(f"path: {work}\n{(CROPS / 'data.yaml').read_text()}")
    converted, _ = stock_and_adapted("crops_n", work)
    (work / "scratch.yaml").write_text(yaml.safe_dump(converted.model.yaml))
    options = {"data": data, "plots": False, "workers": 0, "device": "cpu", "project": work, "verbose": False}

    def describe(metrics):
        return f"{metrics.box.map50:.3f}, {metrics.box.map:.3f}"

    yield "Before training", describe(YOLO(converted.ckpt_path).val(imgsz=TRAINING["imgsz"], **options))
    for label, model in (("Trained from the converted file", converted), ("From scratch", YOLO(work / "scratch.yaml"))):
        yield label, describe(model.train(**TRAINING, **options, val=False, amp=False))


def main():
    torch.set_num_threads(1)
    rows = []
    for part in chosen([nms_time, nms_map, tensorrt, ultralytics_time, training], lambda part: part.__name__):
        with tempfile.TemporaryDirectory() as work:
            rows += part(Path(work))
    table(["", ""], rows)


if __name__ == "__main__":
    main()
