"""Activations as comparable values, and their spelling in a yaml."""

import ast
from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Any, NamedTuple

from torch import nn

from yolosurgery.nn.block import Block
from yolosurgery.nn.class_probes import known_name

NAMES = (  # torch's that treat each value alone
    *("SiLU", "ReLU", "ReLU6", "Hardswish", "Mish", "Sigmoid", "Tanh", "Hardsigmoid", "Identity", "LeakyReLU", "GELU"),
    *("ELU", "CELU", "SELU", "PReLU", "RReLU", "Softplus", "Softsign", "Hardtanh", "LogSigmoid", "Threshold"),
    *("Tanhshrink", "Hardshrink", "Softshrink"),
)
ACROSS_CHANNELS = ("Softmax", "Softmin", "LogSoftmax", "Softmax2d")
# Those classes of YOLOv5's utils/activations.py that compute the same as one of torch's under another name.
TWINS = {"Swish": "SiLU", "MemoryEfficientSwish": "SiLU", "HardSwish": "Hardswish", "MemoryEfficientMish": "Mish"}
_NO_SETTINGS = ("inplace", "init", "device", "dtype", "min_value", "max_value", "args", "kwargs")


def _plain_value(node: ast.expr) -> object:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):  # slopes are often written as 26/256
        return ast.literal_eval(node.left) / ast.literal_eval(node.right)
    return ast.literal_eval(node)


def plain_call(text: str) -> tuple[str, dict[int | str | None, object]] | None:
    """The callee and the arguments, by position or name, of a call with only literals in it. Nothing is evaluated.

    For a bare literal, the callee is empty.
    """
    try:
        node = ast.parse(text.strip()[:500], mode="eval").body
        if not isinstance(node, ast.Call):
            return "", {0: _plain_value(node)}
        given = [*enumerate(node.args), *((keyword.arg, keyword.value) for keyword in node.keywords)]
        return ast.unparse(node.func).removeprefix("torch."), {key: _plain_value(value) for key, value in given}
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError):
        return None


@cache
def defaults(name: str) -> dict[str, object]:
    """The settings of one of torch's activations. Empty for any other name."""
    parameters = signature(getattr(nn, name)).parameters.values() if name in (*NAMES, *ACROSS_CHANNELS) else ()
    return {p.name: p.default for p in parameters if p.name not in _NO_SETTINGS}


def is_setting(value: object) -> bool:
    return value is None or (isinstance(value, int | float) and abs(value) < 1e6) or value in ("none", "tanh")


class Activation(NamedTuple):
    name: str
    settings: tuple[Any, ...] = ()  # all that torch's class takes, in its order

    @classmethod
    def named(cls, name: str, *settings: object) -> "Activation":
        return cls(name, (*settings, *list(defaults(name).values())[len(settings) :]))

    @classmethod
    def of(cls, module: Block) -> "Activation":
        name = TWINS.get(known_name(module), known_name(module))
        found = (vars(module).get(key, default) for key, default in defaults(name).items())
        return cls(name, tuple(v if isinstance(v, int | float | str) else None for v in found))

    @classmethod
    def parse(cls, text: object) -> "Activation | None":
        """Read `nn.LeakyReLU(0.1)` and the like, without evaluating it."""
        callee, arguments = (isinstance(text, str) and plain_call(text)) or ("", {})
        name = callee.removeprefix("nn.")
        if name == callee or name not in (*NAMES, *ACROSS_CHANNELS):
            return None
        settings = tuple(
            arguments.pop(n, arguments.pop(key, usual)) for n, (key, usual) in enumerate(defaults(name).items())
        )
        is_plain = arguments.keys() <= {len(settings), "inplace", "init"} and all(
            map(is_setting, [*settings, *arguments.values()])
        )
        return cls(name, settings) if is_plain else None

    @property
    def slope(self) -> float:
        return self.settings[0] if self.name == "LeakyReLU" else 0.0

    @property
    def is_pointwise(self) -> bool:
        """Whether one function of a number serves all channels."""
        return self.name in NAMES and (self.name != "PReLU" or self.settings == (1,))

    @property
    def in_yaml(self) -> "Activation":
        """A yaml cannot name one that is sized to its Conv, or one of a fork's. Its rows then say nothing of it."""
        return self if self.is_pointwise or self.name in ACROSS_CHANNELS else SILU

    def build(self) -> nn.Module:
        return getattr(nn, self.name)(*self.settings)

    def _shown(self, spell: Callable[[Any], str]) -> str:
        is_usual = self == self.named(self.name) and self.name != "LeakyReLU"
        return "" if is_usual else ", ".join(map(spell, self.settings))

    @property
    def spelling(self) -> str:
        return f"nn.{self.name}({self._shown(repr)})"

    def __str__(self) -> str:
        shown = self._shown(lambda value: f"{value:g}" if isinstance(value, float) else str(value))
        return f"{self.name}({shown})" if shown else self.name


SILU = Activation("SiLU")
IDENTITY = Activation("Identity")
OLD_LEAKY = Activation("LeakyReLU", (0.1,))  # what YOLOv5 used before SiLU
