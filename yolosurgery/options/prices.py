"""The latency model by which --prune weighs one saving against another."""

import math
from dataclasses import dataclass
from typing import Any

from yolosurgery.errors import RequestError

MULTIPLES = (8, 16, 32)


@dataclass(frozen=True)
class ChannelPrices:
    """What a convolution's channels cost in some runtime, in units of the time of one MAC.

    `optimize` fits both numbers to times that it measures. The defaults are those of ONNX Runtime with AVX-512.
    """

    multiple: int = 16  # the runtime computes channels in blocks of this many
    activation_cost: float = 10  # of each output value: its activation function, and moving it through memory

    def __str__(self) -> str:
        return f"{self.multiple},{self.activation_cost:g}"

    @classmethod
    def parse(cls, value: Any, name: str) -> "ChannelPrices":
        """Validate a text such as "16,40", or a pair of numbers."""
        try:
            multiple, activation_cost = map(float, value.split(",") if isinstance(value, str) else value)
        except (TypeError, ValueError):
            multiple = activation_cost = math.nan
        if multiple not in MULTIPLES or not 0 <= activation_cost < math.inf:
            raise RequestError(
                f"{name} takes a channel multiple of 8, 16 or 32, and the cost of an output value in MACs: {cls()}."
            )
        return cls(int(multiple), activation_cost)
