"""Importing the packages that only some commands need, with the command to install one that is missing."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from yolosurgery.errors import RequestError, first_line

# The commands name the packages and not our extras, since only a clone can install those.
ONNX_INSTALL = "pip install onnx onnxruntime"
LITERT_INSTALL = "pip install ai-edge-litert"
_OPENVINO_INSTALL = "pip install openvino"
_PACKAGE_NAMES = {"ai_edge_litert": "ai-edge-litert"}  # where it differs from the module's
_OPENVINO_CONVERTER = "openvino.tools.ovc"


def require(name: str, install_command: str) -> Any:
    """Import a module, or raise a RequestError that tells the user to run `install_command`."""
    try:
        return import_module(name)
    except ImportError as error:
        raise RequestError(
            f"This needs {name}, which cannot be imported ({first_line(error)}). Run: {install_command}"
        ) from error


def require_extra(extra: str, *modules: str) -> None:
    """Raise a RequestError with the install command unless all of these modules are there. None is imported."""
    missing = [name for name in modules if not sys.modules.get(name) and (name in sys.modules or not find_spec(name))]
    if missing:
        packages = " ".join(_PACKAGE_NAMES.get(name, name) for name in missing)
        raise RequestError(
            f"This format needs {' and '.join(missing)}. Run: pip install {packages} "
            f'(or in a clone, pip install ".[{extra}]")'
        )


@contextmanager
def _hidden(name: str) -> Iterator[None]:
    """Make any import of a module fail inside this block, unless the host has imported it already."""
    if name in sys.modules:
        yield
        return
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]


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
    return require("ai_edge_litert.interpreter", LITERT_INSTALL)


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
    with _hidden(_OPENVINO_CONVERTER):  # openvino tolerates its absence
        library = require("openvino", _OPENVINO_INSTALL)
    vars(library).setdefault("__getattr__", _lazy_openvino_getattr)
    return library


def import_coremltools() -> Any:
    """Import coremltools without TensorFlow, which takes seconds, and without its warnings about other frameworks."""
    logger = logging.getLogger("coremltools")
    previous_level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with _hidden("tensorflow"), _hidden("sklearn"):
            return require("coremltools", "pip install coremltools")
    finally:
        logger.setLevel(previous_level)
