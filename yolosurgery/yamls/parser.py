"""Building one row's layer as a release's `parse_model` would. No string is ever evaluated."""

import math
from typing import Any, NamedTuple

from yolosurgery.errors import InputError, first_line
from yolosurgery.nn.activations import SILU, Activation
from yolosurgery.nn.block import Block, class_path, is_count
from yolosurgery.nn.heads import FIRST_CLASS_COLUMN
from yolosurgery.nn.row_types import Dialect
from yolosurgery.nn.rows import StandInBuilder
from yolosurgery.nn.stock import KINDS, Kind, non_stock_parts
from yolosurgery.safety import limits
from yolosurgery.yamls.text import SECTIONS

Row = list[Any]  # [from, number, module, args]

_DEFAULT_CHANNEL_MULTIPLE = 8


class BadRow(Exception):
    """The row builds nothing that we know."""


class YamlProblem(NamedTuple):
    """Why a yaml cannot be parsed at all."""

    cause: str  # a phrase, without a full stop
    advice: str = ""  # a sentence

    def to_error(self) -> InputError:
        """Return the error for a yaml that the user gave."""
        return InputError(f"{self.cause}. {self.advice}" if self.advice else f"{self.cause}.")


_BAD_SCALING = YamlProblem("`depth_multiple` and `width_multiple` (or `scales`) must be positive, unquoted numbers")


def _is_row(row: Any) -> bool:
    if not isinstance(row, list | tuple) or len(row) != 4:
        return False
    source, number, module, arguments = row
    sources = source if isinstance(source, list | tuple) else [source]
    return (
        all(type(index) is int for index in sources)
        and is_count(number, least=0)
        and isinstance(module, str | type)
        and isinstance(arguments, list)
    )


def find_row_problem(config: dict[Any, Any]) -> YamlProblem | None:
    """Return what is wrong with the form of a yaml's rows, if anything. Too many raise UnsafeFileError."""
    if not all(isinstance(config.get(section), list) for section in SECTIONS):
        return YamlProblem("this is not a model yaml: it needs `backbone` and `head` lists", "Is it a data yaml?")
    rows = config["backbone"] + config["head"]
    limits.enforce(len(rows), limits.LAYERS, "the number of layers")
    for index, row in enumerate(rows):
        if not _is_row(row):
            return YamlProblem(f"row {index} is not of the form [from, number, module, args]", "Correct it.")
    return None


def rows_of(config: dict[Any, Any]) -> list[Row]:
    """Return a shallow copy of each row of the backbone and the head. Raises InputError if one is malformed."""
    problem = find_row_problem(config)
    if problem:
        raise problem.to_error()
    return [list(row) for row in config["backbone"] + config["head"]]


def module_name(row: Row) -> str:
    """Return the name of a row's module, such as "C3" or "nn.Upsample". Some forks store the class itself there."""
    module = row[2]
    if isinstance(module, str):
        return module.removeprefix("torch.")
    python_module, name = class_path(module)
    return f"nn.{name}" if python_module.startswith("torch.nn.") else name


def scale_name(config: dict[Any, Any]) -> Any:
    """Return the key of the entry in ultralytics' `scales` that applies, or None if there are no scales."""
    scales = config.get("scales")
    if not isinstance(scales, dict) or not scales:
        return None
    return config.get("scale") or next(iter(scales))


class _Scaling(NamedTuple):
    """How a yaml's written numbers and widths become those of its layers."""

    depth_multiple: float
    width_multiple: float
    max_width: float
    channel_multiple: int


def _read_scaling(config: dict[Any, Any], dialect: Dialect) -> _Scaling | None:
    """Return the scaling that this dialect reads from a yaml, or None if its values cannot be used."""
    reads_channel_multiple = dialect.release >= 7 and not dialect.is_ultralytics
    try:
        scale = scale_name(config) if dialect.is_ultralytics else None
        if scale:
            depth, width, max_width = config["scales"][scale]
        else:
            depth = config.get("depth_multiple", 1)
            width = config.get("width_multiple", 1)
            max_width = math.inf
        channel_multiple = _DEFAULT_CHANNEL_MULTIPLE
        if reads_channel_multiple:
            channel_multiple = config.get("channel_multiple") or _DEFAULT_CHANNEL_MULTIPLE
        is_usable = 1e-3 < depth <= 100 and 1e-3 < width <= 100 and max_width > 0 and is_count(channel_multiple)
    except (TypeError, ValueError, KeyError, RuntimeError):  # the last is from a tensor in place of a number
        return None
    return _Scaling(depth, width, max_width, channel_multiple) if is_usable else None


def find_scaling_problem(config: dict[Any, Any], dialect: Dialect) -> YamlProblem | None:
    """Return why this dialect's parser cannot use the yaml's multiples, or None if it can."""
    return _BAD_SCALING if _read_scaling(config, dialect) is None else None


def _unscaled_width(config: dict[Any, Any]) -> int | None:
    """Return the head's width, anchors × (classes + 5), which YOLOv5 does not scale in any row."""
    anchors = config.get("anchors", 0)
    classes = config.get("nc", 0)
    if isinstance(anchors, list) and anchors and isinstance(anchors[0], list):
        anchors = len(anchors[0]) // 2
    return anchors * (classes + FIRST_CLASS_COLUMN) if is_count(anchors) and is_count(classes) else None


class Parser:
    """Builds the rows of one yaml in one dialect. Raises InputError if the yaml's multiples cannot be used.

    `activation` is the default of the YOLOv5 release that builds the model, for a yaml that names none.
    """

    def __init__(self, config: dict[Any, Any], dialect: Dialect, activation: Activation = SILU) -> None:
        scaling = _read_scaling(config, dialect)
        if scaling is None:
            raise _BAD_SCALING.to_error()
        default_activation = SILU if dialect.is_ultralytics else activation
        self.depth_multiple = scaling.depth_multiple
        self.builder = StandInBuilder(
            dialect=dialect,
            activation=Activation.parse(config.get("activation")) or default_activation,
            width_multiple=scaling.width_multiple,
            channel_multiple=scaling.channel_multiple,
            max_width=scaling.max_width,
            unscaled_width=None if dialect.is_ultralytics else _unscaled_width(config),
        )
        # The strings among a row's arguments that YOLOv5's `eval` would resolve.
        self._named_values = {
            "None": None,
            "True": True,
            "False": False,
            "nc": config.get("nc"),
            "anchors": config.get("anchors"),
        }
        self._kinds = {name: kind for kind in KINDS if kind.has_row for name in kind.row_names(dialect)}

    def scaled_count(self, written: int) -> int:
        """Return the number of repeats that a row's `number` gives after `depth_multiple`."""
        return max(round(written * self.depth_multiple), 1) if written > 1 else written

    def kind_of_row(self, row: Row) -> Kind | None:
        """Return the kind of block that a row names, or None if it is not stock."""
        return self._kinds.get(module_name(row))

    def build_layer(self, row: Row, widths: list[int]) -> Block:
        """Build a row's layer for inputs of these widths, with uninitialised weights. Raises BadRow if it cannot."""
        kind = self.kind_of_row(row)
        name = module_name(row)
        if kind is None:
            raise BadRow(f"{name} is not a stock block")
        arguments = [self._named_values.get(value, value) if isinstance(value, str) else value for value in row[3]]
        count = self.scaled_count(row[1])
        limits.enforce(count, limits.YAML_REPEATS, "the number of repeats in one row")
        try:
            layer = kind.from_row(self.builder, name, count, arguments, widths)
        except (TypeError, ValueError, IndexError, KeyError, RuntimeError, OverflowError) as error:
            raise BadRow(f"its arguments do not fit {name} ({first_line(error)})") from error
        if next(non_stock_parts(layer), None):
            raise BadRow(f"its arguments are out of range for {name}")
        return layer
