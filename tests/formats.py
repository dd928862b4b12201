"""An ONNX file in the other forms that `verify` takes, made by each toolchain's own converter."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

from tests import environments
from yolosurgery.backends.onnx_runtime import ON_ANY_HOST, open_session
from yolosurgery.safety import dependencies

_QUANTISE = """
import numpy
from ai_edge_quantizer import quantizer, recipe
tool = quantizer.Quantizer("tf/{0}_float32.tflite")
tool.load_quantization_recipe(recipe.static_wi8_ai8())
ranges = tool.calibrate(dict(serving_default=[dict(images=image[None]) for image in numpy.load("calibration.npy")]))
tool.quantize(ranges).export_model("tf/{0}_int8.tflite", overwrite=True)
"""


def in_openvino(graph, half=False, calibration=None):
    openvino = dependencies.openvino()
    model = openvino.Core().read_model(graph)
    if calibration:
        import nncf

        model = nncf.quantize(model, nncf.Dataset([image.numpy() for image in calibration]))
    openvino.save_model(model, graph.with_suffix(".xml"), compress_to_fp16=half)
    return graph.with_suffix(".xml")


def in_ncnn(graph, half=False):
    """pnnx's own launcher would import torch first."""
    program = Path(find_spec("pnnx").origin).with_name("pnnx" + ".exe" * (sys.platform == "win32"))
    subprocess.run([program, graph.name, f"fp16={int(half)}"], cwd=graph.parent, check=True, capture_output=True)
    return graph.with_suffix(".ncnn.param")


def prepare_for_onnx2tf(folder):
    """It downloads these images unless they are there, and uses them only to check its own steps."""
    noise = np.random.default_rng(0).random((20, 128, 128, 3), np.float32)
    np.save(folder / "calibration_image_sample_data_20x128x128x3_float32.npy", noise)


def in_litert(graph, calibration=None):
    """By precision."""
    prepare_for_onnx2tf(graph.parent)
    environments.run(f"onnx2tf -i {graph.name} -o tf -osd -n -nuo -dsm", "sh", graph.parent, "onnx2tf")
    endings = {"fp32": "float32", "fp16": "float16"}
    if calibration:
        np.save(graph.with_name("calibration.npy"), [image[0].permute(1, 2, 0).numpy() for image in calibration])
        environments.run(_QUANTISE.format(graph.stem), "python", graph.parent, "quantizer")
        endings["int8"] = "int8"
    return {precision: graph.parent / "tf" / f"{graph.stem}_{ending}.tflite" for precision, ending in endings.items()}


def as_callable(graph):
    session = open_session(graph, threads=1, settings=ON_ANY_HOST)
    (taken,) = session.get_inputs()
    return lambda images: session.run(None, {taken.name: images.astype("f2") if "16" in taken.type else images})


def as_tensors(graph, images, folder):
    """What a device would save for a calibration set."""
    folder.mkdir(exist_ok=True)
    run = as_callable(graph)
    for path in images.glob("*.png"):
        np.savez(folder / f"{path.stem}.npz", *run(np.float32(Image.open(path)).transpose(2, 0, 1)[None] / 255))
    return folder
