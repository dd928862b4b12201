"""What `export --for` gains over the plain `--raw-heads` graph: `python -m benchmarks.presets [PART ...]`.

Prints the table of docs/benchmarks.md. The parts are `onnxruntime`, `in_opencv`, `rknn`, `ethos` and `loading`.
It needs what benchmarks/toolchains.py does, and takes a quarter of an hour on one core.
"""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import yolosurgery
from benchmarks.toolchains import all_models, chosen, print_table
from tests import environments, formats, opencv

SIZE = 320
ROUNDS = 60
CHIPS = ("rk3588", "rk3576", "rk3566", "rv1106")
NPUS = ("ethos-u55-128", "ethos-u85-256")
# The toolkit prints its estimate of each layer's cycles only in its verbose log. Calibration changes no cycle.
COMPILE_FOR_RKNN = """
from rknn.api import RKNN
open("one.txt", "w").write({photo!r})
rknn = RKNN(verbose=True)
rknn.config(mean_values=[[0] * 3], std_values=[[255] * 3], target_platform={chip!r})
assert rknn.load_onnx({graph!r}) == rknn.build(do_quantization=True, dataset="one.txt") == 0
"""


def exported(model, name="m.onnx", **options):
    output = model.new_folder() / name
    if options.get("int8"):
        options["images"] = model.photos
    yolosurgery.export(model.path, output, imgsz=SIZE, **options)
    return output


def plain_and_preset(model, toolchain, **options):
    return exported(model, raw_heads=True, **options), exported(model, for_=toolchain, **options)


def onnxruntime(model):
    for label, options in (("time", {}), ("time in INT8", {"int8": True})):
        graphs = plain_and_preset(model, "onnxruntime", **options)
        plain, preset = yolosurgery.bench(*graphs, rounds=ROUNDS).timings
        yield f"ONNX Runtime, {label}", f"{plain.median_ms:.1f} ms → {preset.ratio:.2f}×"


def in_opencv(model):
    graphs = plain_and_preset(model, "opencv")
    for version in (environments.OPENCV[0], environments.OPENCV[-1], None):
        shown, milliseconds, ratio = opencv.times(graphs, SIZE, ROUNDS, version)
        yield f"OpenCV {shown}, time", f"{milliseconds:.1f} ms → {ratio:.2f}×"


def format_cycles(before, after):
    return f"{before / 1e6:.2f}M → {after / before:.2f}×"


def rknn_cycles(model, graph, chip):
    code = COMPILE_FOR_RKNN.format(photo=str(min(model.photos.iterdir())), chip=chip, graph=str(graph))
    log = environments.run(code, "python", graph.parent, "rknn")
    return sum(map(int, re.findall(r" \d+/\d+/(\d+) ", log)))


def rknn(model):
    plain, preset = plain_and_preset(model, "rknn")
    cycles = {chip: rknn_cycles(model, preset, chip) for chip in CHIPS}
    for chip in CHIPS:
        yield f"RKNN {chip}, cycles", format_cycles(rknn_cycles(model, plain, chip), cycles[chip])
    rockchips = replace(model, path=model.new_folder() / "m.pt")
    yolosurgery.convert(model.path, rockchips.path, stem="conv2-3", spp="pool3")
    others = {"YOLOv5's export": model.stock_onnx, "Rockchip's form": exported(rockchips, sigmoid_heads=True)}
    for name, graph in others.items():
        theirs = rknn_cycles(model, graph, CHIPS[0])
        yield f"RKNN {CHIPS[0]}, cycles, from {name}", format_cycles(theirs, cycles[CHIPS[0]])


def vela_cycles(graph, npu):
    log = environments.run(f"vela {graph.name} --accelerator-config {npu} --verbose-cycle-estimate", "sh", graph.parent)
    assert "CPU operators = 0 " in log, log
    return int(re.search(r"Total cycles +(\d+)", log)[1])


def ethos(model):
    """The cycles follow from the architecture, so the refit stands for a whole recovery."""
    relu = replace(model, path=model.new_folder() / "relu.pt")
    yolosurgery.convert(model.path, relu.path, act="relu", recover=model.photos, imgsz=SIZE, steps=0, device="cpu")
    graphs = [exported(each, "m.tflite", for_="litert", int8=True) for each in (model, relu)]
    for npu in NPUS:
        yield f"Vela {npu}, cycles, SiLU → ReLU", format_cycles(*(vela_cycles(graph, npu) for graph in graphs))


def loading(model):
    """Whether the default ONNX file agrees in each OpenCV, and after each converter with its default options."""
    graph = exported(model)
    # onnx2tf downloads these images unless they are there, and uses them only to check its own steps.
    noise = np.random.default_rng(0).random((20, 128, 128, 3), np.float32)
    np.save(graph.with_name("calibration_image_sample_data_20x128x128x3_float32.npy"), noise)
    environments.run("onnx2tf -i m.onnx -o tf -osd", "sh", graph.parent, "onnx2tf")
    converted = {"OpenVINO": formats.in_openvino(graph), "onnx2tf": graph.parent / "tf" / "m_float32.tflite"}
    reports = {name: yolosurgery.verify(model.path, path, imgsz=SIZE) for name, path in converted.items()}
    for version in (*environments.OPENCV, None):
        reports[f"OpenCV {version or 'newest'}"] = opencv.verify(model.path, graph, SIZE, version)
    for name, report in reports.items():
        yield f"The default ONNX file in {name}", report.verdict


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as work:
        models = [replace(model, size=SIZE) for model in all_models(Path(work)) if model.name in ("crops_n", "yolov5s")]
        print_table(chosen([onnxruntime, in_opencv, rknn, ethos, loading], lambda part: part.__name__), models)


if __name__ == "__main__":
    main()
