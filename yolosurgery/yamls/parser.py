"""What a release's parser would build from one row. No string is ever evaluated."""

from typing import Any

from yolosurgery.errors import InputError, first_line
from yolosurgery.nn.activations import SILU, Activation
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.leaves import is_count
from yolosurgery.nn.network import repeated
from yolosurgery.nn.stock import class_path, foreign_parts
from yolosurgery.nn.widths import round_up
from yolosurgery.safety import limits
from yolosurgery.yamls.constructors import Constructors
from yolosurgery.yamls.dialects import TAKE_THEIR_COUNT, Dialect
from yolosurgery.yamls.text import SECTIONS

Row = list[Any]  # [from, number, module, args]
HEADS = ("Detect", "Segment")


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


class Parser:
    """`activation` stands for the default of the release that builds the model, where the yaml names none."""

    def __init__(self, config: dict[Any, Any], dialect: Dialect, activation: Activation = SILU) -> None:
        self.config = config
        self.dialect = dialect
        named = Activation.parse(config.get("activation"))
        self.constructors = Constructors(dialect, named or (SILU if dialect.is_ultralytics else activation))
        scale = scale_of(config) if dialect.is_ultralytics else None
        multiple = config.get("channel_multiple") if dialect.has_dilation and not dialect.is_ultralytics else None
        self.multiple = multiple or 8
        self.max_width: float
        try:
            plain = config.get("depth_multiple", 1), config.get("width_multiple", 1), float("inf")
            self.depth, self.width, self.max_width = config["scales"][scale] if scale else plain
            is_usable = 0 < self.depth <= 100 and 0 < self.width <= 100 and self.max_width > 0
            is_usable &= self.depth > 1e-3 and self.width > 1e-3 and is_count(self.multiple)
        except (TypeError, ValueError, KeyError):
            is_usable = False
        if not is_usable:
            raise InputError("`depth_multiple` and `width_multiple` (or `scales`) must be positive, unquoted numbers.")

    def _output_width(self) -> int | None:
        """YOLOv5 leaves a width unscaled when it equals anchors × (classes + 5)."""
        anchors, nc = self.config.get("anchors", 0), self.config.get("nc", 0)
        if isinstance(anchors, list) and anchors and isinstance(anchors[0], list):
            anchors = len(anchors[0]) // 2
        return anchors * (nc + 5) if is_count(anchors) and is_count(nc) and not self.dialect.is_ultralytics else None

    def scaled_width(self, written: Any) -> int:
        if not isinstance(written, int | float) or not 0 < written < 1 << 24:
            raise ValueError("its first argument must be a positive width")
        if written == self._output_width():
            return int(written)
        return round_up(min(written, self.max_width) * self.width, self.multiple)

    def scaled_count(self, written: int) -> int:
        return max(round(written * self.depth), 1) if written > 1 else written

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        words = {"None": None, "True": True, "False": False, **{k: self.config.get(k) for k in ("nc", "anchors")}}
        return words.get(value, value)

    def knows(self, row: Row) -> bool:
        name = module_name(row)
        return name in self.constructors.by_name or name in (("Detect",) if self.dialect.is_ultralytics else HEADS)

    def layer(self, row: Row, widths: list[int]) -> Block:
        """The layer that `row` builds when its inputs have these widths."""
        if not self.knows(row):
            raise BadRow(f"{module_name(row)} is not a stock block")
        try:
            layer = self._build(module_name(row), self.scaled_count(row[1]), list(map(self._argument, row[3])), widths)
        except (TypeError, ValueError, IndexError, KeyError, RuntimeError, OverflowError) as error:
            raise BadRow(f"its arguments do not fit {module_name(row)} ({first_line(error)})") from error
        if next(foreign_parts(layer), None):
            raise BadRow(f"its arguments are out of range for {module_name(row)}")
        return layer

    def _build(self, name: str, count: int, arguments: list[Any], widths: list[int]) -> Block:
        limits.enforce(count, limits.YAML_REPEATS, "the number of repeats in one row")
        if name in HEADS:
            if self.dialect.is_ultralytics:
                return self.constructors.anchor_free_detect(widths, *arguments)
            if name == "Segment":
                arguments[3] = round_up(float(arguments[3]) * self.width, self.multiple)
            return self.constructors.detect(widths, *arguments)
        if name in self.dialect.scaled:
            (width,) = widths
            arguments = [width, self.scaled_width(arguments[0]), *arguments[1:]]
            if name in TAKE_THEIR_COUNT:
                arguments.insert(2, count)
                count = 1
        elif name == "nn.BatchNorm2d":
            arguments = widths
        return repeated([self.constructors.by_name[name](*arguments) for _ in range(max(count, 1))])
