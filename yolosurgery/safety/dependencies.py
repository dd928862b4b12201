"""Importing the packages that only some commands need, with the cure if one is missing."""

import os
import sys
from importlib import import_module
from typing import Any

from yolosurgery.errors import RequestError, first_line

ONNX_INSTALL = "pip install onnx onnxruntime"


def require(name: str, install: str) -> Any:
    """`install` is what to run if the package is missing."""
    try:
        return import_module(name)
    except ImportError as error:
        raise RequestError(
            f"This needs {name}, which cannot be imported ({first_line(error)}). Run: {install}"
        ) from error


def opencv() -> Any:
    """The build that ultralytics installs wants a desktop's libraries, which slim containers lack."""
    return require(
        "cv2", "apt-get install libgl1 libglib2.0-0, or pip install --force-reinstall opencv-python-headless"
    )


def onnx() -> Any:
    return require("onnx", ONNX_INSTALL)


def onnxruntime() -> Any:
    # Unless told so before it starts, ONNX Runtime stores a device identifier and uploads usage events.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return require("onnxruntime", ONNX_INSTALL)


def litert() -> Any:
    return require("ai_edge_litert.interpreter", "pip install ai-edge-litert")


def ncnn() -> Any:
    return require("ncnn", "pip install ncnn")


def openvino() -> Any:
    """Without its converter, which reports usage over the network as it is imported."""
    converter = "openvino.tools.ovc"
    is_blocked = converter not in sys.modules
    if is_blocked:
        sys.modules[converter] = None  # type: ignore[assignment]
    try:
        return require("openvino", "pip install openvino")
    finally:
        if is_blocked:
            del sys.modules[converter]
