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


_OPENVINO_CONVERTER = "openvino.tools.ovc"


def _openvino_attribute(name: str) -> Any:
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return import_module(_OPENVINO_CONVERTER).convert_model


def openvino() -> Any:
    """Import it without its converter, which reports usage over the network as it is imported.

    A host that uses `openvino.convert_model` later still gets it, imported at that point.
    """
    if sys.modules.get("openvino") or _OPENVINO_CONVERTER in sys.modules:
        return require("openvino", "pip install openvino")
    sys.modules[_OPENVINO_CONVERTER] = None  # type: ignore[assignment]
    try:
        library = require("openvino", "pip install openvino")
    finally:
        del sys.modules[_OPENVINO_CONVERTER]
    vars(library).setdefault("__getattr__", _openvino_attribute)
    return library
