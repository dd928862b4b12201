"""Rewrite trained YOLOv5 checkpoints without retraining, and measure that they compute the same."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from yolosurgery.errors import (
    InputError,
    OutputError,
    ParityError,
    RequestError,
    UndecidedError,
    UnsafeFileError,
    YolosurgeryError,
)
from yolosurgery.version import __version__

if TYPE_CHECKING:
    from yolosurgery import nn
    from yolosurgery.checkpoint.checkpoint import Checkpoint, load, save
    from yolosurgery.commands.bench import bench
    from yolosurgery.commands.convert import convert
    from yolosurgery.commands.export import export
    from yolosurgery.commands.focus_phases import focus_phases
    from yolosurgery.commands.inspect import inspect
    from yolosurgery.commands.rewrite import rewrite
    from yolosurgery.commands.verify import verify
    from yolosurgery.nn import register
    from yolosurgery.results import Benchmark, Conversion, Export, GraphInspection, Inspection, Verification

_COMMANDS = ("convert", "rewrite", "inspect", "verify", "export", "bench", "focus_phases")
# Imported on first use, so that `import yolosurgery` does not import torch.
_HOMES = {
    **{name: f"commands.{name}" for name in _COMMANDS},
    "register": "nn",
    **dict.fromkeys(("Checkpoint", "load", "save"), "checkpoint.checkpoint"),
    **dict.fromkeys(("Benchmark", "Conversion", "Export", "GraphInspection", "Inspection", "Verification"), "results"),
}

__all__ = [
    "Benchmark",
    "Checkpoint",
    "Conversion",
    "Export",
    "GraphInspection",
    "InputError",
    "Inspection",
    "OutputError",
    "ParityError",
    "RequestError",
    "UndecidedError",
    "UnsafeFileError",
    "Verification",
    "YolosurgeryError",
    "__version__",
    "bench",
    "convert",
    "export",
    "focus_phases",
    "inspect",
    "load",
    "nn",
    "register",
    "rewrite",
    "save",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("yolosurgery.nn")
    if name not in _HOMES:
        raise AttributeError(f"module 'yolosurgery' has no attribute {name!r}")
    return getattr(import_module(f"yolosurgery.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
