"""Activations as comparable values, and their text in a yaml."""

import ast
from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Any, NamedTuple

from torch import nn

from yolosurgery.nn.block import Block
from yolosurgery.nn.class_probes import stock_class_name

# torch's activations that treat each element alone.
ELEMENTWISE_NAMES = (
    *("SiLU", "ReLU", "ReLU6", "Hardswish", "Mish", "Sigmoid", "Tanh", "Hardsigmoid", "Identity", "LeakyReLU", "GELU"),
    *("ELU", "CELU", "SELU", "PReLU", "RReLU", "Softplus", "Softsign", "Hardtanh", "LogSigmoid", "Threshold"),
    *("Tanhshrink", "Hardshrink", "Softshrink"),
)
CROSS_CHANNEL_NAMES = ("Softmax", "Softmin", "LogSoftmax", "Softmax2d")
TORCH_NAMES = (*ELEMENTWISE_NAMES, *CROSS_CHANNEL_NAMES)

# The classes of YOLOv5's utils/activations.py that compute the same as one of torch's under another name.
TORCH_EQUIVALENTS = {
    "Swish": "SiLU",
    "MemoryEfficientSwish": "SiLU",
    "HardSwish": "Hardswish",
    "MemoryEfficientMish": "Mish",
}

MAX_EXPRESSION_LENGTH = 500  # in characters
_SETTING_LIMIT = 1e6
_NOT_SETTINGS = ("inplace", "init", "device", "dtype", "min_value", "max_value", "args", "kwargs")


class LiteralCall(NamedTuple):
    """A call whose arguments are all literals, or a bare literal."""

    callee: str  # without any `torch.`; empty for a bare literal
    arguments: dict[int | str | None, object]  # by position or by keyword


def _evaluate_literal(node: ast.expr) -> object:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):  # slopes are often written as 26/256
        return ast.literal_eval(node.left) / ast.literal_eval(node.right)
    return ast.literal_eval(node)


def parse_literal_call(text: str) -> LiteralCall | None:
    """Parse text such as `nn.LeakyReLU(0.1)` without running it. Return None if it holds anything but literals."""
    try:
        node = ast.parse(text.strip()[:MAX_EXPRESSION_LENGTH], mode="eval").body
        if not isinstance(node, ast.Call):
            return LiteralCall("", {0: _evaluate_literal(node)})
        callee = ast.unparse(node.func).removeprefix("torch.")
        keywords = [(keyword.arg, keyword.value) for keyword in node.keywords]
        arguments = [*enumerate(node.args), *keywords]
        return LiteralCall(callee, {key: _evaluate_literal(value) for key, value in arguments})
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError):
        return None


@cache
def default_settings(name: str) -> dict[str, object]:
    """Return the settings of one of torch's activations, with their defaults. Any other name has none."""
    if name not in TORCH_NAMES:
        return {}
    parameters = signature(getattr(nn, name)).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.name not in _NOT_SETTINGS}


def is_valid_setting(value: object) -> bool:
    """Return whether the value could be an activation's setting. The two words are GELU's `approximate`."""
    if isinstance(value, int | float):
        return abs(value) < _SETTING_LIMIT
    return value is None or value in ("none", "tanh")


def _format_briefly(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


class Activation(NamedTuple):
    """An activation's class name and settings, without any weights."""

    name: str
    settings: tuple[Any, ...] = ()  # all that torch's class takes, in its order

    @classmethod
    def named(cls, name: str, *settings: object) -> "Activation":
        """Return the activation with these first settings, and torch's defaults for the rest."""
        defaults = list(default_settings(name).values())
        return cls(name, (*settings, *defaults[len(settings) :]))

    @classmethod
    def of(cls, module: Block) -> "Activation":
        """Return the activation that a module computes, under torch's name for it if there is one."""
        name = stock_class_name(module)
        name = TORCH_EQUIVALENTS.get(name, name)
        values = [vars(module).get(key, default) for key, default in default_settings(name).items()]
        return cls(name, tuple(value if isinstance(value, int | float | str) else None for value in values))

    @classmethod
    def parse(cls, text: object) -> "Activation | None":
        """Read text such as `nn.LeakyReLU(0.1)` without evaluating it. Return None if it is no known activation."""
        call = parse_literal_call(text) if isinstance(text, str) else None
        if call is None or not call.callee.startswith("nn."):
            return None
        name = call.callee.removeprefix("nn.")
        if name not in TORCH_NAMES:
            return None

        unused = dict(call.arguments)
        settings = []
        for position, (keyword, default) in enumerate(default_settings(name).items()):
            by_keyword = unused.pop(keyword, default)
            settings.append(unused.pop(position, by_keyword))
        # `inplace`, or PReLU's `init`, may follow the settings, by position or by keyword.
        if not unused.keys() <= {len(settings), "inplace", "init"}:
            return None
        if not all(map(is_valid_setting, [*settings, *unused.values()])):
            return None
        return cls(name, tuple(settings))

    @property
    def slope(self) -> float:
        """The negative slope of a LeakyReLU, or 0 for any other activation."""
        return self.settings[0] if self.name == "LeakyReLU" else 0.0

    @property
    def is_pointwise(self) -> bool:
        """Whether it applies one scalar function to all channels."""
        has_channel_weights = self.name == "PReLU" and self.settings != (1,)
        return self.name in ELEMENTWISE_NAMES and not has_channel_weights

    @property
    def yaml_equivalent(self) -> "Activation":
        """The activation that a yaml gives in its place.

        A yaml cannot name one that is sized to its Conv, or a fork's. Its rows then say nothing, which means SiLU.
        """
        return self if self.is_pointwise or self.name in CROSS_CHANNEL_NAMES else SILU

    @property
    def yaml_text(self) -> str:
        """The text that names it in a yaml, such as `nn.LeakyReLU(0.1)`."""
        return f"nn.{self.name}({self._format_settings(repr)})"

    def build(self) -> nn.Module:
        """Create the torch module."""
        return getattr(nn, self.name)(*self.settings)

    def _format_settings(self, format_value: Callable[[Any], str]) -> str:
        """Return the settings as arguments, or nothing if they are the defaults. A LeakyReLU always shows its slope."""
        if self == self.named(self.name) and self.name != "LeakyReLU":
            return ""
        return ", ".join(map(format_value, self.settings))

    def __str__(self) -> str:
        settings = self._format_settings(_format_briefly)
        return f"{self.name}({settings})" if settings else self.name


SILU = Activation("SiLU")
IDENTITY = Activation("Identity")
LEGACY_LEAKY_RELU = Activation("LeakyReLU", (0.1,))  # what YOLOv5 used before SiLU
