"""Parse ncnn's .param and .bin files, whose layers and weights its Python package does not expose."""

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

_MAGIC = "7767517"  # the first line of a .param file
_SOURCE_TYPES = ("Input", "MemoryData")  # the layers that have no input
_CONV_TYPES = ("Convolution", "ConvolutionDepthWise")

# A .bin file is made of 4-byte words. Each block of weights starts with a tag for its type.
_WORD_BYTES = 4
_FP16_TAG = 0x01306B47
_INT8_TAG = 0x000D4B38

# A layer's parameters have numbers for keys. These are a convolution's, by ncnn's names.
_NUM_OUTPUT = 0
_KERNEL_W = 1
_BIAS_TERM = 5
_WEIGHT_DATA_SIZE = 6
_GROUP = 7
_INT8_SCALE_TERM = 8
_ACTIVATION_TYPE = 9
_KERNEL_H = 11
_RESHAPE_SIDES = (0, 1, 11, 2)  # a Reshape's w, h, d and c

_REQUANTISE_OFFSET = 100  # added to int8_scale_term if the output is int8 too


class KernelShape(NamedTuple):
    """The shape of a convolution's weights, in torch's order."""

    filters: int
    channels: int  # in one group
    height: int
    width: int


class NcnnLayer(NamedTuple):
    """One line of a .param file. It has the attributes of a `graph_runner.Node`."""

    layer_type: str
    input: Sequence[str]  # the names of blobs, which are ncnn's tensors
    output: Sequence[str]
    params: Mapping[str, str]

    def _int_param(self, key: int, default: int = 0) -> int:
        value = self.params.get(str(key), "")
        return int(value) if value.removeprefix("-").isdecimal() else default

    @property
    def op_type(self) -> str:
        """Its type, with every convolution called "Conv", as in ONNX."""
        return "Conv" if self.layer_type in _CONV_TYPES else self.layer_type

    @property
    def weight_count(self) -> int:
        """The number of a convolution's weights."""
        return self._int_param(_WEIGHT_DATA_SIZE)

    @property
    def kernel_shape(self) -> KernelShape:
        """The shape of a convolution's weights."""
        filters = self._int_param(_NUM_OUTPUT)
        width = self._int_param(_KERNEL_W)
        height = self._int_param(_KERNEL_H, default=width)
        channels = self.weight_count // max(filters * height * width, 1)
        return KernelShape(filters, channels, height, width)

    @property
    def bias_count(self) -> int:
        """The number of a convolution's biases."""
        return self._int_param(_NUM_OUTPUT) * self._int_param(_BIAS_TERM)

    @property
    def weight_scale_count(self) -> int:
        """The number of an INT8 convolution's weight scales: one for each filter or group, or just one."""
        if self.layer_type == "Convolution":
            return self._int_param(_NUM_OUTPUT)
        has_scale_per_group = self._int_param(_INT8_SCALE_TERM) % _REQUANTISE_OFFSET == 1
        return self._int_param(_GROUP) if has_scale_per_group else 1

    @property
    def has_fused_activation(self) -> bool:
        """Whether a convolution applies an activation function itself."""
        return self._int_param(_ACTIVATION_TYPE) != 0

    @property
    def is_quantised(self) -> bool:
        """Whether it is an INT8 convolution."""
        return self.op_type == "Conv" and self._int_param(_INT8_SCALE_TERM) > 0

    @property
    def requantises(self) -> bool:
        """Whether it is an INT8 convolution that gives int8 values, in the scale of the convolution that reads them."""
        return self.is_quantised and self._int_param(_INT8_SCALE_TERM) > _REQUANTISE_OFFSET

    @property
    def fixed_element_count(self) -> int | None:
        """The number of elements that a Reshape takes; None for one with a free side, and for any other layer."""
        sides = [self._int_param(key, default=1) for key in _RESHAPE_SIDES]
        if self.layer_type == "Reshape" and min(sides) > 0 and max(sides) > 1:
            return math.prod(sides)
        return None


class QuantisedConv(NamedTuple):
    """An INT8 convolution, with what the .bin file holds for it."""

    layer: NcnnLayer
    kernel: Kernel
    input_scale: float


def _parse_layer(fields: Sequence[str]) -> NcnnLayer:
    """Parse `TYPE NAME INPUT_COUNT OUTPUT_COUNT INPUTS... OUTPUTS... KEY=VALUE...`. Raises ValueError."""
    layer_type, _name, input_count, output_count, *rest = fields
    inputs_end = int(input_count)
    outputs_end = inputs_end + int(output_count)
    inputs = rest[:inputs_end]
    outputs = rest[inputs_end:outputs_end]
    if not outputs or not (inputs or layer_type in _SOURCE_TYPES):
        raise ValueError(f"a {layer_type} lacks an input or an output")
    params = dict(field.split("=", 1) for field in rest[outputs_end:])
    return NcnnLayer(layer_type, inputs, outputs, params)


def _parse_param_file(text: str) -> list[NcnnLayer]:
    """Parse the magic number, a line with the numbers of layers and blobs, and the layers. Raises ValueError."""
    lines = [line.split() for line in text.splitlines()]
    magic_line, counts_line, *layer_lines = (fields for fields in lines if fields)
    layer_count, _blob_count = counts_line
    if magic_line != [_MAGIC] or len(layer_lines) != int(layer_count):
        raise ValueError("the header is wrong")
    return [_parse_layer(fields) for fields in layer_lines]


def _check_no_pnnx_operators(layers: Sequence[NcnnLayer]) -> None:
    """Raise InputError for an operator that pnnx could not translate. It keeps torch's name, such as `Tensor.slice`."""
    for layer in layers:
        if "." not in layer.layer_type:
            continue
        if "slice" in layer.layer_type:
            advice = f"Export with {flag('--for', 'ncnn')}, which has no Focus."
        else:
            advice = f"Try export {flag('--for', 'ncnn')}."
        raise InputError(f"pnnx left `{layer.layer_type}` in it, which ncnn does not have. {advice}")


def read_layers(path: Path) -> list[NcnnLayer]:
    """Return the layers of a .param file. Raises InputError if it is damaged, or is not one that ncnn can run."""
    if path.name.endswith(".pnnx.param"):
        raise InputError("this is pnnx's own graph. Name the .ncnn.param beside it.")
    limits.enforce(path.stat().st_size, limits.PICKLE_BYTES, "its length")
    try:
        layers = _parse_param_file(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise InputError("this is not an ncnn .param file, or it is truncated. Convert it again.") from error
    _check_no_pnnx_operators(layers)
    return layers


def detect_precision(layers: Sequence[NcnnLayer], weights: Path) -> Precision:
    """Return "int8" if any convolution is quantised, and otherwise the type of the first block of weights."""
    if any(layer.is_quantised for layer in layers):
        return "int8"
    first_word = np.fromfile(weights, "<u4", count=1)
    return "fp16" if _FP16_TAG in first_word else "fp32"


def read_quantised_convs(layers: Sequence[NcnnLayer], weights: Path) -> Iterator[QuantisedConv]:
    """Yield each INT8 convolution with its kernel and its input's scale. Stops at one that does not fit the file.

    A convolution's block holds its int8 weights, any biases, the weights' inverse scales and the input's inverse
    scale. Blocks are found by their tag, since the weights of other kinds of layer lie between them.
    """
    words = np.fromfile(weights, "<u4")
    block_starts = iter((np.flatnonzero(words == _INT8_TAG) + 1).tolist())
    block_end = 0
    for layer in layers:
        if not layer.is_quantised:
            continue
        # A word inside the previous block may equal the tag by chance.
        block_start = next((start for start in block_starts if start > block_end), len(words))
        weight_words = round_up(layer.weight_count, _WORD_BYTES) // _WORD_BYTES
        scales_start = block_start + weight_words + layer.bias_count
        block_end = scales_start + layer.weight_scale_count + 1
        filters = layer.kernel_shape.filters
        if block_end > len(words) or filters % layer.weight_scale_count:
            return
        inverse_scales = words[scales_start:block_end].view("<f4")
        *weight_scales, input_scale = (1 / inverse_scales).tolist()
        scale = torch.tensor(weight_scales).repeat_interleave(filters // layer.weight_scale_count).view(-1, 1, 1, 1)
        int8_weights = words[block_start:scales_start].view("i1")[: layer.weight_count]
        quantised = torch.from_numpy(int8_weights.reshape(layer.kernel_shape))
        yield QuantisedConv(layer, Kernel(quantised * scale, scale), input_scale)
