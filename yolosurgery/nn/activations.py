"""Activations as comparable values, and their spelling in a yaml."""

import re
from typing import Any, NamedTuple

from torch import nn

PLAIN = ("SiLU", "ReLU", "ReLU6", "Hardswish", "Mish", "Sigmoid", "Tanh", "Hardsigmoid", "Identity")
NAMES = (*PLAIN, "LeakyReLU")
_SLOPE = r"(?:negative_slope=)?([\d.e-]+)(?:/([\d.]+))?"
_SPELLING = re.compile(rf"(?:torch\.)?nn\.(\w+)\((?:{_SLOPE})?,?(?:(?:inplace=)?(?:True|False))?\)")


class Activation(NamedTuple):
    name: str
    slope: float = 0.0

    @classmethod
    def of(cls, module: Any) -> "Activation":
        return cls(type(module).__name__, float(getattr(module, "negative_slope", 0.0)))

    @classmethod
    def parse(cls, text: object) -> "Activation | None":
        """Read `nn.LeakyReLU(0.1)` and the like, without evaluating it."""
        match = _SPELLING.fullmatch(text.replace(" ", "")) if isinstance(text, str) else None
        if not match or match[1] not in NAMES:
            return None
        if match[1] != "LeakyReLU":
            return cls(match[1])
        try:
            return cls("LeakyReLU", float(match[2] or 0.01) / float(match[3] or 1))
        except (ValueError, ZeroDivisionError):
            return None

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
