"""The tables of docs/deployment.md, with the real tools: `python -m benchmarks.toolchains [PART ...]`.

Each toolchain gets its preset and the plain `--raw-heads` graph, and both go through the very commands that
`export --for` prints. The parts are `loading`, `ethos` and the toolchains' names. Needs ../shared, YOLOv5 v7.0 and
the test extra; the other tools get environments of their own. Half an hour on one core, with nothing else running.
"""

import json
import random
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

import yolosurgery
from benchmarks.verdicts import table
from tests import environments, material, opencv, stock
from tests.verdict_cases import CROPS
from yolosurgery.backends.graph_runner import Overrides
from yolosurgery.backends.open_model import open_black_box, open_runner
from yolosurgery.data.dataset import Dataset
from yolosurgery.parity.verification import ImageComparison

SIZE, ROUNDS = 320, 60
CHIPS = ("rk3588", "rk3576", "rk3566", "rv1106")
NPUS = ("ethos-u55-128", "ethos-u85-256")
ENVIRONMENTS = {"onnx2tf": "onnx2tf", "ai_edge_quantizer": "quantizer", "rknn.api": "rknn"}
SIMULATE = """
import numpy, pathlib, PIL.Image
assert rknn.init_runtime() == 0
pathlib.Path('tensors').mkdir()
for path in pathlib.Path({!r}).glob('*.png'):
    outputs = rknn.inference([numpy.array(PIL.Image.open(path))[None]], data_format='nhwc')
    numpy.savez(f'tensors/{{path.stem}}.npz', *outputs)
"""


@dataclass
class Model:
    name: str
    path: Path
    photos: Path
    data: Path
    work: Path

    @cached_property
    def images(self):
        return random.Random(0).sample(sorted(self.photos.rglob("*.jpg")), 100)

    @cached_property
    def validation(self):
        """As a calibration set, for a simulator to run."""
        folder = self.folder("validation")
        images = Dataset.read(self.data).images
        yolosurgery.export(self.path, folder / "m.onnx", imgsz=SIZE, images=images, calibration=folder / "images")
        return folder / "images"

    def folder(self, name):
        (folder := self.work / f"{self.name}-{name}").mkdir()
        # onnx2tf downloads these images unless they are there, and uses them only to check its own steps.
        noise = np.random.default_rng(0).random((20, 128, 128, 3), np.float32)
        np.save(folder / "calibration_image_sample_data_20x128x128x3_float32.npy", noise)
        return folder

    def pair(self, toolchain):
        """A folder with the plain graph, one with the preset's, and the steps, which fit both."""
        plain, preset = self.folder(f"{toolchain}-plain"), self.folder(toolchain)
        options = {"for_": toolchain, "imgsz": SIZE, "images": self.images, "calibration": preset / "images"}
        steps = yolosurgery.export(self.path, preset / "m.onnx", **options).toolchain.next_steps
        yolosurgery.export(self.path, plain / "m.onnx", imgsz=SIZE, raw_heads=True)
        return plain, preset, [(step.language, step.code.replace(f"{preset}/m", "m")) for step in steps]

    def loss(self, b):
        """In mAP50-95, and the verdict that `verify --data` gives."""
        try:
            report = yolosurgery.verify(self.path, b, data=self.data, imgsz=SIZE)
            word, accuracy = "PASS" if report.passed else "FAIL", report.accuracy
        except yolosurgery.UndecidedError:
            a, dataset = open_runner(self.path), Dataset.read(self.data)
            other = (
                open_black_box(b, a.metadata, dataset.images, Overrides(size=(SIZE, SIZE)))
                if b.is_dir()
                else open_runner(b)
            )
            word = "no verdict"
            accuracy = ImageComparison(a, other, dataset=dataset, imgsz=(SIZE, SIZE)).measure().accuracy
        return f"{-accuracy.overall.map50_95.difference:.3f}" + f" ({word})" * (word != "PASS")


def follow(steps, folder):
    """Our own checks are made afterwards, with labels."""
    for language, code in steps:
        lines = [line for line in code.split("\n") if not line.startswith(("yolosurgery", "vela", "ncnn2"))]
        name = next((name for word, name in ENVIRONMENTS.items() if word in code), None)
        if lines:
            environments.run("\n".join(lines), language, folder, name)


def times(files, **options):
    first, second = yolosurgery.bench(*files, imgsz=SIZE, rounds=ROUNDS, **options).timings
    return f"{first.median_ms:.1f} ms", f"{second.ratio:.2f}×"


def onnxruntime(model):
    plain, preset, _ = model.pair("onnxruntime")
    yield "ONNX Runtime, time", *times([plain / "m.onnx", preset / "m.onnx"])
    for folder, options in ((plain, {"raw_heads": True}), (preset, {"for_": "onnxruntime"})):
        yolosurgery.export(model.path, folder / "q.onnx", imgsz=SIZE, int8=True, images=model.images, **options)
    yield "ONNX Runtime, `--int8`, time", *times([plain / "q.onnx", preset / "q.onnx"])
    yield "ONNX Runtime, `--int8`, loss", model.loss(plain / "q.onnx"), model.loss(preset / "q.onnx")


def in_opencv(model):
    plain, preset, _ = model.pair("opencv")
    for version in (environments.OPENCV[0], environments.OPENCV[-1], None):
        shown, first, ratio = opencv.times([plain / "m.onnx", preset / "m.onnx"], SIZE, ROUNDS, version)
        yield f"OpenCV {shown}, time", f"{first:.1f} ms", f"{ratio:.2f}×"


def openvino(model):
    *folders, steps = model.pair("openvino")
    for folder in folders:
        follow(steps, folder)
    yield "OpenVINO, time", *times([folder / "m.xml" for folder in folders])
    yield "OpenVINO, INT8, time", *times([folder / "m_int8.xml" for folder in folders])
    yield "OpenVINO, INT8, loss", *(model.loss(folder / "m_int8.xml") for folder in folders)


def ncnn(model):
    *folders, steps = model.pair("ncnn")
    for folder in folders:
        follow(steps, folder)
    plain, preset = (folder / "m.ncnn.param" for folder in folders)
    assert yolosurgery.verify(model.path, preset, imgsz=SIZE).passed
    if "Tensor.slice" in plain.read_text():
        yield "ncnn, time", "does not load", times([preset, preset])[0]
    else:
        yield "ncnn, time", *times([plain, preset])


def compared(counts):
    return f"{counts[0] / 1e6:.2f}M", *(f"{count / 1e6:.2f}M ({count / counts[0] - 1:+.1%})" for count in counts[1:])


def rknn_cycles(code, folder, chip):
    """The calibration changes no cycle, so one image does."""
    (folder / "one.txt").write_text(f"{next(folder.parent.glob('*-rknn/images/*.png'))}\n")
    code = re.sub("dataset='.*'", "dataset='one.txt'", code.replace("RKNN()", "RKNN(verbose=True)"))
    log = environments.run(code.replace("rk3588", chip), "python", folder, "rknn")
    return sum(map(int, re.findall(r" \d+/\d+/(\d+) ", log)))


def rknn(model):
    *folders, ((_, code),) = model.pair("rknn")
    for chip in CHIPS:
        yield f"RKNN {chip}, cycles", *compared([rknn_cycles(code, folder, chip) for folder in folders])
    theirs, stocks = model.folder("rockchip"), model.folder("stock")
    yolosurgery.convert(model.path, theirs / "m.pt", stem="conv2-3", spp="pool3")
    yolosurgery.export(theirs / "m.pt", theirs / "m.onnx", imgsz=SIZE, sigmoid_heads=True)
    weights = shutil.copyfile(model.path, stocks / "m.pt")
    stock.run_script("v7.0", Path(stock.__file__).with_name("traced_export.py"), weights, SIZE, cwd=stocks)
    for name, folder in (("YOLOv5 v7.0's export", stocks), ("Rockchip's form", theirs)):
        counts = [rknn_cycles(code, each, CHIPS[0]) for each in (folder, folders[1])]
        yield f"RKNN {CHIPS[0]}, cycles, against {name}", *compared(counts)
    for folder in folders:
        environments.run(code + SIMULATE.format(str(model.validation)), "python", folder, "rknn")
    yield "RKNN's simulator, INT8, loss", *(model.loss(folder / "tensors") for folder in folders)
    page = (material.PROJECT / "docs" / "deployment.md").read_text()
    (lines,) = (block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "rknn.inference" in block)
    shutil.copyfile(model.path, folders[1] / "model.pt")
    (folders[1] / "calibration").symlink_to("images")
    environments.run(f"{code}\n{lines}", "python", folders[1], "rknn")


def vela_cycles(folder, npu):
    log = environments.run(f"vela m_int8.tflite --accelerator-config {npu} --verbose-cycle-estimate", "sh", folder)
    assert "CPU operators = 0 " in log, log
    return int(re.search(r"Total cycles +(\d+)", log)[1])


def litert(model):
    *folders, steps = model.pair("litert")
    for folder in folders:
        follow(steps, folder)
    assert yolosurgery.verify(model.path, folders[1] / "m_tf" / "m_float32.tflite").passed
    yield "LiteRT, INT8, time", *times([folder / "m_int8.tflite" for folder in folders])
    yield "LiteRT, INT8, loss", *(model.loss(folder / "m_int8.tflite") for folder in folders)
    for npu in NPUS:
        yield f"Vela {npu}, cycles", *compared([vela_cycles(folder, npu) for folder in folders])


def ethos(model):
    """The cycles follow from the architecture, so the refit stands for a whole recovery."""
    relu = Model("relu", model.work / "relu.pt", model.photos, model.data, model.work)
    yolosurgery.convert(model.path, relu.path, act="relu", recover=model.photos, steps=0, device="cpu")
    _, preset, steps = relu.pair("litert")
    plain = model.folder("ethos")
    yolosurgery.export(model.path, plain / "m.onnx", imgsz=SIZE, raw_heads=True)
    for folder in (plain, preset):
        follow(steps, folder)
    rows = [[npu, *compared([vela_cycles(folder, npu) for folder in (plain, preset)])] for npu in NPUS]
    table(["Cycles, with no operator on the CPU", "SiLU, `--raw-heads`", "ReLU, `--for litert`"], rows)
    print(f"INT8 loss of the ReLU model: {relu.loss(preset / 'm_int8.tflite')}\n")


def loading(model):
    """Whether each runtime loads the default export, with its converter's default options, and agrees."""
    rows = {}
    for name, options in (("decoded", {}), ("raw", {"raw_heads": True})):
        graph = model.folder(name) / "m.onnx"
        yolosurgery.export(model.path, graph, imgsz=SIZE, **options)
        environments.run("ovc m.onnx; pnnx m.onnx", "sh", graph.parent)
        environments.run("onnx2tf -i m.onnx -o tf", "sh", graph.parent, "onnx2tf")
        converted = {"OpenVINO": "m.xml", "ncnn": "m.ncnn.param", "LiteRT": "tf/m_float32.tflite"}
        verdicts = {
            k: yolosurgery.verify(model.path, graph.parent / v, imgsz=SIZE).passed for k, v in converted.items()
        }
        for version in (*environments.OPENCV, None):
            verdicts[f"OpenCV {version or 'newest'}"] = opencv.verify(model.path, graph, SIZE, version).passed
        code = "from rknn.api import RKNN\nrknn = RKNN()\nrknn.config(target_platform='rk3588')\n"
        code += "assert rknn.load_onnx('m.onnx') == rknn.build(do_quantization=False) == 0"
        environments.run(code, "python", graph.parent, "rknn")
        for runtime, passed in verdicts.items():
            rows.setdefault(runtime, []).append("agrees" if passed else "DIFFERS")
        rows.setdefault("RKNN", []).append("compiles")
    table([f"The default export of {model.name}", "Decoded", "Raw"], [[k, *v] for k, v in rows.items()])


TOOLCHAINS = {"onnxruntime": onnxruntime, "opencv": in_opencv, "openvino": openvino, "ncnn": ncnn}
TOOLCHAINS |= {"rknn": rknn, "litert": litert}


def main():
    torch.set_num_threads(1)
    parts = sys.argv[1:] or ["loading", *TOOLCHAINS, "ethos"]
    with tempfile.TemporaryDirectory() as work:
        path, coco = material.checkpoint_path, material.COCO128
        crops = Model("crops_n", path("crops_n"), CROPS / "train" / "images", CROPS / "data.yaml", Path(work))
        focus = Model("yolov5s", path(material.YOLOV5S), coco / "images", coco / "data.yaml", Path(work))
        rows = []
        for measure in (TOOLCHAINS[part] for part in parts if part in TOOLCHAINS):
            for (name, *first), (_, *second) in zip(measure(crops), measure(focus), strict=True):
                rows.append([name, *first, *second])
                print(json.dumps(rows[-1], ensure_ascii=False), file=sys.stderr)
        table(["", "crops_n, plain", "`--for`", "yolov5s, plain", "`--for`"], rows)
        for part in (loading, ethos):
            if part.__name__ in parts:
                part(crops)


if __name__ == "__main__":
    main()
