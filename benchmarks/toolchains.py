"""Each format of `export` against YOLOv5's own route to it: `python -m benchmarks.toolchains [PART ...] [MODEL ...]`.

Prints the tables of docs/benchmarks.md. The parts are `floats`, `int8`, `export_time` and `predict`. Needs ../shared,
YOLOv5 v7.0 and the test extra; TensorFlow and rknn-toolkit2 get environments of their own. An hour on one core.
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median

import torch

import yolosurgery
from benchmarks.verdicts import table
from tests import environments, formats, material, stock
from tests.verdict_cases import CROPS
from yolosurgery.data.dataset import Dataset

RELEASE = "v7.0"
ROUNDS = 40
PHOTOS = 100  # as many as YOLOv5's own INT8 export reads
CHIP = "rk3588"
FORMATS = {
    "ONNX": "m.onnx",
    "TFLite": "m.tflite",
    "OpenVINO": "m_openvino_model",
    "ncnn": "m_ncnn_model",
    "Core ML": "m.mlpackage",
    "RKNN": "m.rknn",
}
INT8_FILES = {
    "ONNX": ("m.onnx", {}),
    "TFLite, decoded": ("m.tflite", {}),
    "TFLite, raw": ("m.tflite", {"for_": "litert"}),
    "OpenVINO": ("m_openvino_model", {}),
    "Core ML, weights only": ("m.mlpackage", {}),
    "RKNN": ("m.rknn", {}),
}


@dataclass
class Model:
    name: str
    path: Path
    size: int
    training_photos: Path
    data: Path
    work: Path

    def new_folder(self):
        return Path(tempfile.mkdtemp(prefix=f"{self.name}-", dir=self.work))

    @cached_property
    def photos(self):
        """A folder of calibration photos, with a data yaml beside it for YOLOv5."""
        (folder := self.new_folder() / "images").mkdir()
        for path in random.Random(0).sample(sorted(self.training_photos.rglob("*.jpg")), PHOTOS):
            shutil.copy(path, folder)
        data = {"train": str(folder), "val": str(folder), "names": ["any"]}
        folder.with_name("data.yaml").write_text(json.dumps(data))
        return folder

    def export_with_stock(self, file_format, int8=False):
        """Run YOLOv5's export.py, and return the folder that it wrote to."""
        folder = self.new_folder()
        arguments = [shutil.copyfile(self.path, folder / "m.pt"), self.size, file_format]
        if int8:
            arguments.append(self.photos.with_name("data.yaml"))
        python = environments.provided("onnx2tf") / "python" if file_format == "tflite" else sys.executable
        stock.run_script(RELEASE, stock.HERE / "traced_export.py", *arguments, cwd=folder, python=python)
        assert list(folder.glob(f"*.{file_format}")), "export.py logs a failure, and exits with 0"
        return folder

    @cached_property
    def stock_onnx(self):
        return self.export_with_stock("onnx") / "m.onnx"

    def stock_file(self, title):
        """Return YOLOv5's own file. Its OpenVINO export converts its ONNX file, and so does ncnn's guide."""
        if title == "TFLite":
            return self.export_with_stock("tflite") / "m-fp16.tflite"
        convert = {"ONNX": Path, "OpenVINO": formats.in_openvino, "ncnn": formats.in_ncnn}.get(title)
        return convert and convert(self.stock_onnx)


def options_for(output):
    if not output.endswith(".rknn"):
        return {}
    return {"chip": CHIP, "toolchain_python": environments.provided("rknn") / "python"}


def seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def run_ours(*arguments, **options):
    """Run a command as a whole process. It must pass."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    subprocess.run([sys.executable, "-m", "yolosurgery", *map(str, arguments), *flags], check=True, capture_output=True)


def inference_time(model, ours, theirs):
    def timings(*files):
        return yolosurgery.bench(*files, imgsz=model.size, rounds=ROUNDS).timings

    try:
        timing = timings(theirs, ours)[1]
    except yolosurgery.InputError:
        return f"{timings(ours)[0].median_ms:.1f} ms; stock's does not load"
    return f"{timing.median_ms:.1f} ms, {timing.ratio:.2f}×"


def floats(model):
    """Yield the time of each default export, and of its file against stock's."""
    for title, name in FORMATS.items():
        output = model.new_folder() / name
        taken = seconds(run_ours, "export", model.path, output, imgsz=model.size, **options_for(name))
        yield f"{title}: the command", f"{taken:.1f} s"
        if theirs := model.stock_file(title):
            yield f"{title}: inference, and against stock's", inference_time(model, output, theirs)


def int8(model):
    """Yield the mAP50-95 that each INT8 file loses."""
    for title, (name, options) in INT8_FILES.items():
        options = {"imgsz": model.size, "images": model.photos, "data": model.data, **options, **options_for(name)}
        try:
            report = yolosurgery.export(model.path, model.new_folder() / name, int8=True, **options)
        except yolosurgery.ParityError as error:
            report = error.report
        except yolosurgery.UndecidedError:
            yield f"{title}: INT8 loss", "no verdict"
            continue
        loss = round(-report.verification.accuracy.overall.map50_95.difference, 3) + 0
        yield f"{title}: INT8 loss", f"{loss:.3f}" + ("" if report.passed else " (FAIL)")


def export_time(model):
    """Yield the time to an INT8 TFLite file from the same photos, as whole processes. Only ours is verified."""
    output = model.new_folder() / "m.tflite"
    ours = seconds(run_ours, "export", model.path, output, "--int8", images=model.photos, imgsz=model.size)
    theirs = seconds(model.export_with_stock, "tflite", int8=True)
    yield "INT8 TFLite: the command, against export.py", f"{ours:.0f} s of {theirs:.0f} s, {ours / theirs:.2f}×"


def predict(model):
    """Yield the time to draw and label coco128, as whole processes: the median of three turns each."""
    photos = Dataset.read(material.COCO128 / "data.yaml").images[0].parent
    script = "segment/predict.py" if model.name == "segmenter" else "detect.py"
    arguments = ["--weights", model.path, "--source", photos, "--imgsz", model.size, "--save-txt", "--project", "out"]
    turns = [
        (
            seconds(run_ours, "predict", model.path, photos, imgsz=model.size, out=model.new_folder()),
            seconds(stock.run_script, RELEASE, script, *arguments, cwd=model.new_folder()),
        )
        for _ in range(3)
    ]
    ours, theirs = map(median, zip(*turns, strict=True))
    yield "`predict` on coco128, against detect.py", f"{ours:.1f} s of {theirs:.1f} s, {ours / theirs:.2f}×"


def build_segmenter(work):
    """Return a yolov5n-seg with the COCO yolov5n's weights. Its masks are untrained, so only its boxes are scored."""
    cfg = stock.root_of(RELEASE) / "models" / "segment" / "yolov5n-seg.yaml"
    detector = material.checkpoint_path(material.YOLOV5N)
    stock.run_script(RELEASE, stock.HERE / "make_segmenter.py", detector, cfg, work / "segmenter.pt", cwd=work)
    return work / "segmenter.pt"


def all_models(work):
    path = material.checkpoint_path
    coco = 640, material.COCO128 / "images", material.COCO128 / "data.yaml", work
    return [
        Model("crops_n", path("crops_n"), 320, CROPS / "train" / "images", CROPS / "data.yaml", work),
        Model("yolov5n", path(material.YOLOV5N), *coco),
        Model("yolov5s", path(material.YOLOV5S), *coco),
        Model("segmenter", build_segmenter(work), *coco),
    ]


def print_table(measurements, models):
    """Run each measurement on each model, and print a column for each model. Each figure is also logged."""
    rows = {}
    for measure in measurements:
        for model in models:
            for label, *cells in measure(model):
                print(model.name, label, *cells, sep="\t", file=sys.stderr)
                rows.setdefault(label, []).extend(cells)
    table(["", *(model.name for model in models)], [[label, *cells] for label, cells in rows.items()])


def chosen(candidates, name_of):
    """Return those that the command line names, or all if it names none of them."""
    return [each for each in candidates if name_of(each) in sys.argv[1:]] or candidates


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as work:
        parts = chosen([floats, int8, export_time, predict], lambda part: part.__name__)
        print_table(parts, chosen(all_models(Path(work)), lambda model: model.name))


if __name__ == "__main__":
    main()
