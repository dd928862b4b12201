"""A TFLite graph in memory."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

WEIGHT_SLOT = 1  # among a convolution's inputs
MAX_POOL_PADDING = -65504.0  # the lowest fp16 value, so that it stays finite under a delegate that computes in fp16
CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")


class QuantisationParameters(NamedTuple):
    """real = scale × (stored − zero point). There is one scale, or one for each entry along `axis`."""

    scales: tuple[float, ...]
    zero_point: int = 0
    axis: int = 0


@dataclass(frozen=True, eq=False)
class Tensor:
    """An activation, or a constant if it has `data`."""

    shape: Sequence[int]
    dtype: str = "float32"
    data: np.ndarray | None = None
    quantisation: QuantisationParameters | None = None

    @classmethod
    def constant(
        cls, values: Any, dtype: str = "float32", quantisation: QuantisationParameters | None = None
    ) -> "Tensor":
        """Return a constant with these values."""
        data = np.asarray(values).astype(dtype)
        return cls(data.shape, dtype, data, quantisation)


@dataclass(frozen=True, eq=False)
class Operator:
    """A builtin operator."""

    op_type: str  # its name in the schema's BuiltinOperator
    inputs: Sequence[Tensor]
    result: Tensor
    options: Mapping[str, Any] = field(default_factory=dict)  # the fields of its options table in the schema
    layer: int | None = None  # the YOLOv5 layer that it belongs to
    more_results: Sequence[Tensor] = ()  # only NMS has any


@dataclass(frozen=True)
class Graph:
    """Operators in execution order, from one image input to named outputs."""

    input: Tensor
    operators: Sequence[Operator]
    outputs: Mapping[str, Tensor]

    def consumers(self) -> dict[Tensor, list[Operator]]:
        """Return the operators that read each tensor."""
        consumers = defaultdict(list)
        for operator in self.operators:
            for tensor in dict.fromkeys(operator.inputs):
                consumers[tensor].append(operator)
        return consumers

    def upstream_of(self, tensors: Sequence[Tensor]) -> list[Operator]:
        """Return the operators that these tensors are computed by, in execution order."""
        needed = set(tensors)
        found = []
        for operator in reversed(self.operators):
            if operator.result in needed:
                needed.update(operator.inputs)
                found.append(operator)
        return found[::-1]

    def downstream_of_convolutions(self) -> set[Tensor]:
        """Return the activations that any convolution has contributed to."""
        reached: set[Tensor] = set()
        for operator in self.operators:
            if operator.op_type in CONVOLUTIONS or not reached.isdisjoint(operator.inputs):
                reached.add(operator.result)
        return reached
