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
from yolosurgery.results import (
    Benchmark,
    Conversion,
    Document,
    Export,
    GraphInspection,
    Inspection,
    Merge,
    Optimization,
    Predictions,
    Verification,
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
    from yolosurgery.commands.merge import merge
    from yolosurgery.commands.optimize import optimize
    from yolosurgery.commands.predict import predict
    from yolosurgery.commands.rewrite import rewrite
    from yolosurgery.commands.verify import verify
    from yolosurgery.graph.edit import Edit, Refusal, Site
    from yolosurgery.graph.maker import Derived, Maker
    from yolosurgery.nn import register

_COMMANDS = (
    "convert",
    "rewrite",
    "merge",
    "inspect",
    "verify",
    "export",
    "optimize",
    "predict",
    "bench",
    "focus_phases",
)
# Imported on first use, so that `import yolosurgery` does not import torch.
_LAZY_MODULES = {
    **{name: f"commands.{name}" for name in _COMMANDS},
    "register": "nn",
    **dict.fromkeys(("Checkpoint", "load", "save"), "checkpoint.checkpoint"),
    **dict.fromkeys(("Edit", "Refusal", "Site"), "graph.edit"),
    **dict.fromkeys(("Derived", "Maker"), "graph.maker"),
}

__all__ = [
    "Benchmark",
    "Checkpoint",
    "Conversion",
    "Derived",
    "Edit",
    "Export",
    "GraphInspection",
    "InputError",
    "Inspection",
    "Maker",
    "Merge",
    "Optimization",
    "OutputError",
    "ParityError",
    "Predictions",
    "Refusal",
    "RequestError",
    "Site",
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
    "merge",
    "nn",
    "optimize",
    "predict",
    "register",
    "rewrite",
    "save",
    "verify",
]


def _format_report(report: Document, verbose: bool) -> str:
    from yolosurgery.report.terminal import as_text  # rich is imported only when a report is printed

    return as_text(report, verbose=verbose)


Document.formatter = _format_report


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("yolosurgery.nn")
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'yolosurgery' has no attribute {name!r}")
    found = getattr(import_module(f"yolosurgery.{_LAZY_MODULES[name]}"), name)
    if name in (*_COMMANDS, "load", "save"):
        found = import_module("yolosurgery.commands.entry_points").for_python(found)
        found.__module__ = __name__  # where pickle looks for it
        globals()[name] = found
    return found


def __dir__() -> list[str]:
    return __all__
