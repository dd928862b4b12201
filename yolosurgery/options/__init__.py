"""The options of each command, as one dataclass.

Each option is declared once, as a field. Its command-line flag, Python keyword, help and validation all come from that
declaration. Nothing here imports torch, so `--help` is quick.
"""

from yolosurgery.options.bench import BenchOptions
from yolosurgery.options.declaration import Options
from yolosurgery.options.export import DEFAULT_OPSET, OPSETS, ExportOptions, Layout, Toolchain
from yolosurgery.options.inspect import InspectOptions
from yolosurgery.options.merge import MergeOptions
from yolosurgery.options.optimize import Lever, OptimizeOptions
from yolosurgery.options.parsers import comma_separated
from yolosurgery.options.pixel_format import InputWord, PixelFormat
from yolosurgery.options.predict import PredictOptions
from yolosurgery.options.prices import ChannelPrices
from yolosurgery.options.rewrite import (
    DEFAULT_BATCH,
    DEFAULT_STEPS,
    ConvertOptions,
    LiveRewriteOptions,
    PrunedParts,
    RewriteOptions,
    StemForm,
    forms_of,
)
from yolosurgery.options.shared import Progress, RepoOptions, SharedClasses, StageProgress, Target
from yolosurgery.options.verify import VerifyOptions

__all__ = [
    "DEFAULT_BATCH",
    "DEFAULT_OPSET",
    "DEFAULT_STEPS",
    "OPSETS",
    "BenchOptions",
    "ChannelPrices",
    "ConvertOptions",
    "ExportOptions",
    "InputWord",
    "InspectOptions",
    "Layout",
    "Lever",
    "LiveRewriteOptions",
    "MergeOptions",
    "OptimizeOptions",
    "Options",
    "PixelFormat",
    "PredictOptions",
    "Progress",
    "PrunedParts",
    "RepoOptions",
    "RewriteOptions",
    "SharedClasses",
    "StageProgress",
    "StemForm",
    "Target",
    "Toolchain",
    "VerifyOptions",
    "comma_separated",
    "forms_of",
]
