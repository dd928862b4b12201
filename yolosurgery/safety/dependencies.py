"""Importing the packages that only some commands need, with the command to install one that is missing."""

import os
import sys
from importlib import import_module
from typing import Any

from yolosurgery.errors import RequestError, first_line

ONNX_INSTALL = "pip install onnx onnxruntime"
_OPENVINO_INSTALL = "pip install openvino"
_OPENVINO_CONVERTER = "openvino.tools.ovc"


def require(name: str, install_command: str) -> Any:
    """Import a module, or raise a RequestError that tells the user to run `install_command`."""
    try:
        return import_module(name)
    except ImportError as error:
        raise RequestError(
            f"This needs {name}, which cannot be imported ({first_line(error)}). Run: {install_command}"
        ) from error


def import_opencv() -> Any:
    """Import cv2. The build that ultralytics installs needs a desktop's libraries, which slim containers lack."""
    return require(
        "cv2", "apt-get install libgl1 libglib2.0-0, or pip install --force-reinstall opencv-python-headless"
    )


def import_onnx() -> Any:
    """Import onnx."""
    return require("onnx", ONNX_INSTALL)


def import_onnxruntime() -> Any:
    """Import onnxruntime, with its telemetry off."""
    # Unless told so before it starts, ONNX Runtime stores a device identifier and uploads usage events.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return require("onnxruntime", ONNX_INSTALL)


def import_litert() -> Any:
    """Import LiteRT's interpreter module."""
    return require("ai_edge_litert.interpreter", "pip install ai-edge-litert")


def import_ncnn() -> Any:
    """Import ncnn."""
    return require("ncnn", "pip install ncnn")


def _lazy_openvino_getattr(name: str) -> Any:
    """Import `openvino.convert_model` when it is first used. This becomes that module's `__getattr__`."""
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return import_module(_OPENVINO_CONVERTER).convert_model


def import_openvino() -> Any:
    """Import openvino without its converter, which reports usage over the network as it is imported.

    A host that uses `openvino.convert_model` later still gets it, imported at that point.
    """
    if sys.modules.get("openvino") or _OPENVINO_CONVERTER in sys.modules:
        return require("openvino", _OPENVINO_INSTALL)
    # None in sys.modules makes that import fail, which openvino tolerates.
    sys.modules[_OPENVINO_CONVERTER] = None  # type: ignore[assignment]
    try:
        library = require("openvino", _OPENVINO_INSTALL)
    finally:
        del sys.modules[_OPENVINO_CONVERTER]
    vars(library).setdefault("__getattr__", _lazy_openvino_getattr)
    return library
