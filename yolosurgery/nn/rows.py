"""The releases' yaml dialects, and the builder that makes a row's blocks as their parsers would."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from yolosurgery.nn.activations import IDENTITY, Activation
from yolosurgery.nn.block import Block, KindLike, is_count, round_up
from yolosurgery.nn.family import ClassFamily
from yolosurgery.nn.row_types import Dialect, PartBuilder
from yolosurgery.nn.standin import stand_in_class
from yolosurgery.safety import limits

V1 = Dialect("v1.0", 1)
V2 = Dialect("v2.0 to v6.1", 2)
V6_2 = Dialect("v6.2", 6.2)
V7 = Dialect("v7.0 and later", 7)
ULTRALYTICS_DIALECT = Dialect("ultralytics", 7, is_ultralytics=True)
YOLOV5_DIALECTS = (V7, V6_2, V2)

_WIDTH_LIMIT = 1 << 24


@dataclass
class StandInBuilder(PartBuilder):
    """Makes blocks as stand-ins, with one yaml's settings and in one dialect. Their weights are uninitialised."""

    dialect: Dialect
    activation: Activation
    width_multiple: float = 1
    channel_multiple: int = 8
    max_width: float = math.inf
    unscaled_width: int | None = None  # YOLOv5 leaves a width alone when it equals anchors × (classes + 5)

    def __post_init__(self) -> None:
        self._shared_activation = self.activation.build()
        conv_module = "ultralytics.nn.modules.conv" if self.dialect.is_ultralytics else "models.common"
        self._family = ClassFamily(stand_in_class(conv_module, "Conv"))
        self.reset_size_counters()

    def reset_size_counters(self) -> None:
        """Stop counting the parameters made so far against the size limits."""
        self._parameter_count = 0
        self._tensor_count = 0

    def block(self, kind: KindLike, **parts: Any) -> Block:
        return self._family.block(kind, **parts)

    def empty_parameter(self, *shape: int) -> nn.Parameter:
        if not all(map(is_count, shape)):
            raise ValueError("widths and kernel sizes must be positive whole numbers")
        elements = math.prod(shape)
        self._parameter_count += elements
        self._tensor_count += 1
        limits.enforce(elements, limits.TENSOR_ELEMENTS, "the number of elements in one tensor")
        limits.enforce(
            self._parameter_count, limits.YAML_PARAMETERS, "the number of parameters that the yaml describes"
        )
        limits.enforce(self._tensor_count, limits.MODULES, "the number of tensors that the yaml describes")
        return nn.Parameter(torch.empty(shape, dtype=torch.float32, device="cpu"))

    def build_activation(self, act: object) -> nn.Module:
        if act is True:
            return self._shared_activation
        # ultralytics does not evaluate a row's strings, so a module named there has no effect.
        if self.dialect.is_ultralytics or not isinstance(act, str):
            return IDENTITY.build()
        activation = Activation.parse(act)
        if activation is None:
            raise ValueError(f"the activation {act[:40]!r} is not one that we know")
        return activation.build()

    def multiply_width(self, written: float) -> int:
        return round_up(min(written, self.max_width) * self.width_multiple, self.channel_multiple)

    def scaled_width(self, written: object) -> int:
        if not isinstance(written, int | float) or not 0 < written < _WIDTH_LIMIT:
            raise ValueError("its first argument must be a positive width")
        if written == self.unscaled_width:
            return int(written)
        return self.multiply_width(written)
