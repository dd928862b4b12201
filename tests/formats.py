"""An ONNX file in the other forms that `verify` takes, made by each toolchain's own converter."""

import contextlib
import io
import logging
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from tests import environments
from yolosurgery.backends.onnx_runtime import PORTABLE_INT8_SETTINGS, open_session
from yolosurgery.deploy.constant_folding import fold_constants
from yolosurgery.safety import dependencies


def in_openvino(graph, half=False, calibration=None):
    openvino = dependencies.import_openvino()
    model = openvino.Core().read_model(graph)
    if calibration:
        import nncf

        # As in the ONNX files, the ending stays in floats. A planted operator would otherwise add rounding of its own.
        ending = nncf.IgnoredScope(patterns=["ending/.*"], validate=False)
        nncf.set_log_level(logging.ERROR)
        with contextlib.redirect_stdout(io.StringIO()):  # its progress bars
            model = nncf.quantize(model, nncf.Dataset([image.numpy() for image in calibration]), ignored_scope=ending)
    openvino.save_model(model, graph.with_suffix(".xml"), compress_to_fp16=half)
    return graph.with_suffix(".xml")


def in_ncnn(graph, half=False):
    """pnnx's own launcher would import torch first."""
    program = Path(find_spec("pnnx").origin).with_name("pnnx" + ".exe" * (sys.platform == "win32"))
    subprocess.run([program, graph.name, f"fp16={int(half)}"], cwd=graph.parent, check=True, capture_output=True)
    return graph.with_suffix(".ncnn.param")


def in_litert(graph, calibration=None):
    """By precision."""
    model = onnx.load(graph)
    fold_constants(model)
    onnx.save(model, graph.with_name("folded.onnx"))
    command = f"python {Path(__file__).with_name('tensorflow_converter.py')} folded.onnx"
    if calibration:
        np.save(graph.with_name("calibration.npy"), [image[0].permute(1, 2, 0).numpy() for image in calibration])
    environments.run(command + " calibration.npy" * bool(calibration), "sh", graph.parent, "onnx2tf")
    return {name: graph.with_name(f"{name}.tflite") for name in ("fp32", "fp16", *["int8"] * bool(calibration))}


def as_callable(graph):
    session = open_session(graph, threads=1, settings=PORTABLE_INT8_SETTINGS)
    (taken,) = session.get_inputs()
    return lambda images: session.run(None, {taken.name: images.astype("f2") if "16" in taken.type else images})


def as_tensors(graph, images, folder):
    """What a device would save for a calibration set."""
    folder.mkdir(exist_ok=True)
    run = as_callable(graph)
    for path in images.glob("*.png"):
        np.savez(folder / f"{path.stem}.npz", *run(np.float32(Image.open(path)).transpose(2, 0, 1)[None] / 255))
    return folder
