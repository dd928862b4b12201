"""What a release's parser would build from one row. No string is ever evaluated."""

from typing import Any

from yolosurgery.errors import InputError, first_line
from yolosurgery.nn.activations import SILU, Activation
from yolosurgery.nn.block import Block, class_path, is_count
from yolosurgery.nn.rows import Builder, Dialect
from yolosurgery.nn.stock import KINDS, Kind, foreign_parts
from yolosurgery.safety import limits
from yolosurgery.yamls.text import SECTIONS

Row = list[Any]  # [from, number, module, args]


class BadRow(Exception):
    """The row builds nothing that we know."""


def _is_row(row: Any) -> bool:
    if not isinstance(row, list | tuple) or len(row) != 4:
        return False
    origin, count, module, arguments = row
    origins = origin if isinstance(origin, list | tuple) else [origin]
    return (
        all(type(source) is int for source in origins)
        and is_count(count, 0)
        and isinstance(module, str | type)
        and isinstance(arguments, list)
    )


def rows_of(config: dict[Any, Any]) -> list[Row]:
    if not all(isinstance(config.get(section), list) for section in SECTIONS):
        raise InputError("this is not a model yaml: it needs `backbone` and `head` lists. Is it a data yaml?")
    rows = config["backbone"] + config["head"]
    limits.enforce(len(rows), limits.LAYERS, "the number of layers")
    for index, row in enumerate(rows):
        if not _is_row(row):
            raise InputError(f"row {index} is not of the form [from, number, module, args]. Correct it.")
    return [list(row) for row in rows]


def module_name(row: Row) -> str:
    """Some forks store the class itself in the row."""
    if isinstance(row[2], str):
        return row[2].removeprefix("torch.")
    home, name = class_path(row[2])
    return f"nn.{name}" if home.startswith("torch.nn.") else name


def scale_of(config: dict[Any, Any]) -> Any:
    """The entry of ultralytics' `scales` that applies, or None."""
    scales = config.get("scales")
    if not isinstance(scales, dict) or not scales:
        return None
    return config.get("scale") or next(iter(scales))


def _unscaled_width(config: dict[Any, Any]) -> int | None:
    anchors, nc = config.get("anchors", 0), config.get("nc", 0)
    if isinstance(anchors, list) and anchors and isinstance(anchors[0], list):
        anchors = len(anchors[0]) // 2
    return anchors * (nc + 5) if is_count(anchors) and is_count(nc) else None


class Parser:
    """`activation` stands for the default of the release that builds the model, where the yaml names none."""

    def __init__(self, config: dict[Any, Any], dialect: Dialect, activation: Activation = SILU) -> None:
        has_multiple = dialect.release >= 7 and not dialect.is_ultralytics
        try:
            scale = scale_of(config) if dialect.is_ultralytics else None
            multiple = (has_multiple and config.get("channel_multiple")) or 8
            plain = config.get("depth_multiple", 1), config.get("width_multiple", 1), float("inf")
            self.depth, width, max_width = config["scales"][scale] if scale else plain
            is_usable = 1e-3 < self.depth <= 100 and 1e-3 < width <= 100 and max_width > 0 and is_count(multiple)
        except (TypeError, ValueError, KeyError, RuntimeError):  # the last is from a tensor in place of a number
            is_usable = False
        if not is_usable:
            raise InputError("`depth_multiple` and `width_multiple` (or `scales`) must be positive, unquoted numbers.")
        activation = Activation.parse(config.get("activation")) or (SILU if dialect.is_ultralytics else activation)
        unscaled = None if dialect.is_ultralytics else _unscaled_width(config)
        self.make = Builder(dialect, activation, width, multiple, max_width, unscaled)
        self._words = {"None": None, "True": True, "False": False, **{k: config.get(k) for k in ("nc", "anchors")}}
        self._kinds = {name: kind for kind in KINDS if kind.has_row for name in kind.row_names(dialect)}

    def scaled_count(self, written: int) -> int:
        return max(round(written * self.depth), 1) if written > 1 else written

    def kind(self, row: Row) -> Kind | None:
        return self._kinds.get(module_name(row))

    def layer(self, row: Row, widths: list[int]) -> Block:
        """The layer that `row` builds when its inputs have these widths."""
        kind, name = self.kind(row), module_name(row)
        if kind is None:
            raise BadRow(f"{name} is not a stock block")
        arguments = [self._words.get(value, value) if isinstance(value, str) else value for value in row[3]]
        limits.enforce(count := self.scaled_count(row[1]), limits.YAML_REPEATS, "the number of repeats in one row")
        try:
            layer = kind.from_row(self.make, name, count, arguments, widths)
        except (TypeError, ValueError, IndexError, KeyError, RuntimeError, OverflowError) as error:
            raise BadRow(f"its arguments do not fit {name} ({first_line(error)})") from error
        if next(foreign_parts(layer), None):
            raise BadRow(f"its arguments are out of range for {name}")
        return layer
