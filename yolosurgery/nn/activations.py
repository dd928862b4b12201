"""Activations as comparable values, and their spelling in a yaml."""

import ast
from typing import NamedTuple

from torch import nn

NAMES = ("SiLU", "ReLU", "ReLU6", "Hardswish", "Mish", "Sigmoid", "Tanh", "Hardsigmoid", "Identity", "LeakyReLU")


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


class Activation(NamedTuple):
    name: str
    slope: float = 0.0

    @classmethod
    def of(cls, module: object) -> "Activation":
        return cls(type(module).__name__, float(getattr(module, "negative_slope", 0.0)))

    @classmethod
    def parse(cls, text: object) -> "Activation | None":
        """Read `nn.LeakyReLU(0.1)` and the like, without evaluating it."""
        callee, arguments = (isinstance(text, str) and plain_call(text)) or ("", {})
        name, slope = callee.removeprefix("nn."), arguments.get(0, arguments.get("negative_slope", 0.01))
        if name == callee or name not in NAMES or not arguments.keys() <= {0, 1, "negative_slope", "inplace"}:
            return None
        if name != "LeakyReLU":
            return cls(name)
        return cls(name, float(slope)) if isinstance(slope, int | float) else None

    def build(self) -> nn.Module:
        return nn.LeakyReLU(self.slope) if self.name == "LeakyReLU" else getattr(nn, self.name)()

    @property
    def spelling(self) -> str:
        return f"nn.LeakyReLU({self.slope!r})" if self.name == "LeakyReLU" else f"nn.{self.name}()"

    def __str__(self) -> str:
        return f"LeakyReLU({self.slope:g})" if self.name == "LeakyReLU" else self.name


SILU = Activation("SiLU")
IDENTITY = Activation("Identity")
OLD_LEAKY = Activation("LeakyReLU", 0.1)  # what YOLOv5 used before SiLU
