"""Reading ncnn's .param and .bin, of which its Python package shows nothing."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from yolosurgery.backends.runner import Kernel
from yolosurgery.errors import InputError
from yolosurgery.flags import flag
from yolosurgery.nn.block import round_up
from yolosurgery.results import Precision
from yolosurgery.safety import limits

_MAGIC = "7767517"
_FP16_TAG, _INT8_TAG = 0x01306B47, 0x000D4B38  # each block of weights starts with its type
_SOURCES = ("Input", "MemoryData")
_CONVOLUTIONS = ("Convolution", "ConvolutionDepthWise")


class Layer(NamedTuple):
    kind: str
    input: Sequence[str]
    output: Sequence[str]
    settings: Mapping[str, str]

    @property
    def op_type(self) -> str:
        return "Conv" if self.kind in _CONVOLUTIONS else self.kind

    def number(self, key: int, default: int = 0) -> int:
        value = self.settings.get(str(key), "")
        return int(value) if value.removeprefix("-").isdecimal() else default

    @property
    def kernel(self) -> tuple[int, int, int, int]:
        """A convolution's: filters, channels, rows and columns."""
        filters, rows, columns = self.number(0), self.number(11, self.number(1)), self.number(1)
        return filters, self.number(6) // max(filters * rows * columns, 1), rows, columns

    @property
    def fixed_count(self) -> int | None:
        """The values that a Reshape takes, if it has no free side."""
        sides = [self.number(key, 1) for key in (0, 1, 11, 2)]
        return math.prod(sides) if self.kind == "Reshape" and min(sides) > 0 and max(sides) > 1 else None

    @property
    def is_quantised(self) -> bool:
        return self.op_type == "Conv" and self.number(8) > 0

    @property
    def requantises(self) -> bool:
        """Whether a quantised convolution gives int8 levels, in the scale of the convolution that reads them."""
        return self.number(8) > 100


def read_layers(path: Path) -> list[Layer]:
    if path.name.endswith(".pnnx.param"):
        raise InputError("this is pnnx's own graph. Name the .ncnn.param beside it.")
    limits.enforce(path.stat().st_size, limits.PICKLE_BYTES, "its length")
    try:
        (magic,), (count, _), *rows = filter(None, map(str.split, path.read_text(encoding="utf-8").splitlines()))
        layers = []
        for kind, _, inputs, outputs, *rest in rows:
            reads, end = int(inputs), int(inputs) + int(outputs)
            layers.append(Layer(kind, rest[:reads], rest[reads:end], dict(s.split("=", 1) for s in rest[end:])))
        if (
            magic != _MAGIC
            or len(layers) != int(count)
            or not all(n.output and (n.input or n.kind in _SOURCES) for n in layers)
        ):
            raise ValueError(magic)
    except ValueError as error:
        raise InputError("this is not an ncnn .param file, or it is truncated. Convert it again.") from error
    if foreign := next((layer.kind for layer in layers if "." in layer.kind), None):
        cure = (
            f"Export with {flag('--for', 'ncnn')}, which has no Focus."
            if "slice" in foreign
            else f"Try export {flag('--for', 'ncnn')}."
        )
        raise InputError(f"pnnx left `{foreign}` in it, which ncnn does not have. {cure}")
    return layers


def precision_of(layers: Sequence[Layer], weights: Path) -> Precision:
    if any(layer.is_quantised for layer in layers):
        return "int8"
    return "fp16" if _FP16_TAG in np.fromfile(weights, "<u4", count=1) else "fp32"


def quantised_convolutions(layers: Sequence[Layer], weights: Path) -> Iterator[tuple[Layer, Kernel, float]]:
    """Each with its kernel, and the step to which it rounds its input.

    Blocks are found by their tag, since other kinds of layer lie between them. After a kernel's levels come any
    biases, the levels per unit of each filter, and those of the input.
    """
    words, end = np.fromfile(weights, "<u4"), 0
    starts = iter((np.flatnonzero(words == _INT8_TAG) + 1).tolist())
    for layer in (layer for layer in layers if layer.is_quantised):
        start, count, filters = next((s for s in starts if s > end), len(words)), layer.number(6), layer.number(0)
        scales = {"Convolution": filters}.get(layer.kind, layer.number(7) if layer.number(8) % 100 == 1 else 1)
        first = start + round_up(count, 4) // 4 + filters * layer.number(5)
        if (end := first + scales + 1) > len(words) or filters % scales:
            return
        *per_filter, per_input = (1 / words[first:end].view("<f4")).tolist()
        step = torch.tensor(per_filter).repeat_interleave(filters // scales).view(-1, 1, 1, 1)
        levels = torch.from_numpy(words[start:first].view("i1")[:count].reshape(layer.kernel))
        yield layer, Kernel(levels * step, step), per_input
