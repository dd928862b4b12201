"""The primitives of `deploy.translation` as TFLite operators.

ONNX has its channels first, and TFLite's convolutions want them last. So a value records in which order its tensor
stores the axes. A transpose then only changes that record, and a TRANSPOSE operator is added only where an operator
needs another order. A stock model needs none.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from yolosurgery.deploy.tflite.graph import CONVOLUTIONS, MAX_POOL_PADDING, Graph, Operator, Tensor
from yolosurgery.deploy.translation import Binary, Reduction, Unary, UnsupportedOperator, Window, translate

CHANNELS_LAST = (0, 2, 3, 1)
_SAME, _VALID = 0, 1  # the schema's Padding
_FUSED_ACTIVATIONS = {"RELU": 1, "RELU6": 3}  # the schema's ActivationFunctionType
_OP_TYPES = {"sigmoid": "LOGISTIC", "hardswish": "HARD_SWISH", "max": "MAXIMUM", "min": "MINIMUM"}  # else in capitals
_REDUCTIONS = {"mean": "MEAN", "max": "REDUCE_MAX", "sum": "SUM"}


class _Value(NamedTuple):
    """An activation. Axis i of its tensor holds axis `axes[i]` of the ONNX value."""

    tensor: Tensor
    axes: tuple[int, ...]


def _integers(values: Any) -> Tensor:
    return Tensor.constant(values, "int32")


def _output_size(sides: Sequence[int], window: Window) -> list[int]:
    return [
        (side + before + after - dilation * (kernel - 1) - 1) // stride + 1
        for side, kernel, stride, (before, after), dilation in zip(sides, *window, strict=True)
    ]


def _is_same_padding(sides: Sequence[int], window: Window) -> bool:
    """Return whether TFLite's SAME pads exactly as the window does.

    With a stride of 2, YOLOv5's padding is not that.
    """
    for side, kernel, stride, pads, dilation in zip(sides, *window, strict=True):
        total = max((math.ceil(side / stride) - 1) * stride + dilation * (kernel - 1) + 1 - side, 0)
        if tuple(pads) != (total // 2, total - total // 2):
            return False
    return True


class _Builder:
    """Implements `translation.Builder`."""

    def __init__(self) -> None:
        self.layer: int | None = None
        self.operators: list[Operator] = []
        self._reordered: dict[tuple[Tensor, tuple[int, ...]], Tensor] = {}

    def _add(self, op_type: str, inputs: Sequence[Tensor], shape: Sequence[int], **options: Any) -> Tensor:
        result = Tensor(
            tuple(map(int, shape)),
            "float32" if op_type == "CAST" else inputs[-1 if op_type == "TRANSPOSE_CONV" else 0].dtype,
        )
        self.operators.append(Operator(op_type, inputs, result, options, self.layer))
        return result

    def _reshaped(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return tensor if list(tensor.shape) == list(shape) else self._add("RESHAPE", [tensor, _integers(shape)], shape)

    def stored_as(self, x: Any, axes: Sequence[int]) -> Tensor:
        """Return a tensor that has the axes of a value or a constant in this order. Missing leading axes are added."""
        missing = len(axes) - len(self.shape(x))
        if isinstance(x, np.ndarray):
            return Tensor.constant(x[(np.newaxis,) * missing].transpose(axes))
        if missing:
            x = self.reshape(x, [1] * missing + self.shape(x))
        order = tuple(x.axes.index(axis) for axis in axes)
        if (x.tensor, order) not in self._reordered:
            shape = [x.tensor.shape[position] for position in order]
            moved = [position for position in order if x.tensor.shape[position] > 1]
            if moved == sorted(moved):  # only axes of length 1 move, so the elements keep their order
                self._reordered[x.tensor, order] = self._reshaped(x.tensor, shape)
            else:
                self._reordered[x.tensor, order] = self._add("TRANSPOSE", [x.tensor, _integers(order)], shape)
        return self._reordered[x.tensor, order]

    def shape(self, x: Any) -> list[int]:
        if isinstance(x, np.ndarray):
            return list(x.shape)
        return [x.tensor.shape[x.axes.index(axis)] for axis in range(len(x.axes))]

    def _common_axes(self, values: Sequence[Any]) -> tuple[int, ...]:
        """Return the order in which to combine some values: that of the largest one with all the axes."""
        rank = max(len(self.shape(value)) for value in values)
        complete = [value for value in values if isinstance(value, _Value) and len(value.axes) == rank]
        return max(complete, key=lambda value: math.prod(value.tensor.shape)).axes if complete else tuple(range(rank))

    def to_float(self, x: _Value) -> _Value:
        return x if x.tensor.dtype == "float32" else x._replace(tensor=self._add("CAST", [x.tensor], x.tensor.shape))

    def _windowed_input(self, x: _Value, window: Window, fill: float) -> tuple[Tensor, dict[str, int]]:
        """Return the input of a convolution or a pool, padded if SAME does not serve, and their common options."""
        is_padded = bool(np.any(window.pads))
        is_same = is_padded and _is_same_padding(self.shape(x)[2:], window)
        x = _Value(self.stored_as(x, CHANNELS_LAST), CHANNELS_LAST)
        if is_padded and not is_same:
            x = self.pad(x, [(0, 0), (0, 0), *window.pads], fill)
        options = {"padding": _SAME if is_same else _VALID, "strideH": window.strides[0], "strideW": window.strides[1]}
        return x.tensor, options

    def conv(self, x: _Value, weight: np.ndarray, bias: np.ndarray, window: Window, groups: int) -> _Value:
        batch, channels, *sides = self.shape(x)
        tensor, options = self._windowed_input(x, window, fill=0)
        options.update(dilationHFactor=window.dilations[0], dilationWFactor=window.dilations[1])
        op_type = "CONV_2D"
        filters = weight.transpose(CHANNELS_LAST)
        if groups == channels > 1:
            op_type = "DEPTHWISE_CONV_2D"
            filters = weight.transpose(1, 2, 3, 0)
            options["depthMultiplier"] = len(weight) // channels
        inputs = [tensor, Tensor.constant(filters), Tensor.constant(bias)]
        shape = [batch, *_output_size(sides, window), len(weight)]
        return _Value(self._add(op_type, inputs, shape, **options), CHANNELS_LAST)

    def conv_transpose(self, x: _Value, weight: np.ndarray, bias: np.ndarray, strides: Sequence[int]) -> _Value:
        batch, _, *sides = self.shape(x)
        size = [
            (side - 1) * stride + kernel for side, stride, kernel in zip(sides, strides, weight.shape[2:], strict=True)
        ]
        shape = [batch, *size, weight.shape[1]]
        filters = Tensor.constant(weight.transpose(1, 2, 3, 0))
        inputs = [_integers(shape), filters, self.stored_as(x, CHANNELS_LAST), Tensor.constant(bias)]
        result = self._add("TRANSPOSE_CONV", inputs, shape, padding=_VALID, strideH=strides[0], strideW=strides[1])
        return _Value(result, CHANNELS_LAST)

    def pool(self, kind: Literal["max", "mean"], x: _Value, window: Window) -> _Value:
        batch, channels, *sides = self.shape(x)
        if kind == "mean" and np.any(window.pads) and not _is_same_padding(sides, window):
            raise UnsupportedOperator("that leaves its padding out of the mean")
        tensor, options = self._windowed_input(x, window, fill=MAX_POOL_PADDING)
        options.update(filterHeight=window.kernel[0], filterWidth=window.kernel[1])
        op_type = "MAX_POOL_2D" if kind == "max" else "AVERAGE_POOL_2D"
        result = self._add(op_type, [tensor], [batch, *_output_size(sides, window), channels], **options)
        return _Value(result, CHANNELS_LAST)

    def resize(self, x: _Value, size: Sequence[int], is_bilinear: bool, align_corners: bool) -> _Value:
        batch, channels, *_ = self.shape(x)
        result = self._add(
            "RESIZE_BILINEAR" if is_bilinear else "RESIZE_NEAREST_NEIGHBOR",
            [self.stored_as(x, CHANNELS_LAST), _integers(size)],
            [batch, *size, channels],
            alignCorners=align_corners,
            halfPixelCenters=is_bilinear and not align_corners,
        )
        return _Value(result, CHANNELS_LAST)

    def unary(self, kind: Unary, x: _Value) -> _Value:
        return x._replace(tensor=self._add(_OP_TYPES.get(kind, kind.upper()), [x.tensor], x.tensor.shape))

    def leaky_relu(self, x: _Value, slope: float) -> _Value:
        return x._replace(tensor=self._add("LEAKY_RELU", [x.tensor], x.tensor.shape, alpha=slope))

    def binary(self, kind: Binary, a: Any, b: Any) -> _Value:
        axes = self._common_axes([a, b])
        inputs = [self.stored_as(a, axes), self.stored_as(b, axes)]
        shape = np.broadcast_shapes(*(tensor.shape for tensor in inputs))
        return _Value(self._add(_OP_TYPES.get(kind, kind.upper()), inputs, shape), axes)

    def reduce(self, kind: Reduction, x: _Value, axes: Sequence[int]) -> _Value:
        positions = sorted(x.axes.index(axis) for axis in axes)
        shape = [1 if position in positions else length for position, length in enumerate(x.tensor.shape)]
        return x._replace(tensor=self._add(_REDUCTIONS[kind], [x.tensor, _integers(positions)], shape, keepDims=True))

    def softmax(self, x: _Value, axis: int) -> _Value:
        axes = (*(other for other in x.axes if other != axis), axis)
        tensor = self.stored_as(x, axes)
        return _Value(self._add("SOFTMAX", [tensor], tensor.shape, beta=1.0), axes)

    def matmul(self, a: Any, b: Any) -> _Value:
        axes = tuple(range(max(len(self.shape(a)), len(self.shape(b)))))
        left = self.stored_as(a, axes)
        right = self.stored_as(b, axes)
        shape = [*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1]]
        return _Value(self._add("BATCH_MATMUL", [left, right], shape), axes)

    def concat(self, values: Sequence[Any], axis: int) -> _Value:
        axes = self._common_axes(values)
        tensors = [self.stored_as(value, axes) for value in values]
        position = axes.index(axis)
        shape = list(tensors[0].shape)
        shape[position] = sum(tensor.shape[position] for tensor in tensors)
        return _Value(self._add("CONCATENATION", tensors, shape, axis=position), axes)

    def slice(self, x: _Value, ranges: Sequence[range]) -> _Value:
        stored = [ranges[axis] for axis in x.axes]
        shape = [len(indices) for indices in stored]
        if shape == list(x.tensor.shape):
            return x
        starts = _integers([indices.start for indices in stored])
        if all(indices.step == 1 for indices in stored):
            return x._replace(tensor=self._add("SLICE", [x.tensor, starts, _integers(shape)], shape))
        ends = _integers([indices.stop for indices in stored])
        steps = _integers([indices.step for indices in stored])
        return x._replace(tensor=self._add("STRIDED_SLICE", [x.tensor, starts, ends, steps], shape))

    def pad(self, x: _Value, pads: Sequence[tuple[int, int]], fill: float) -> _Value:
        stored = [pads[axis] for axis in x.axes]
        shape = np.add(x.tensor.shape, np.sum(stored, 1))
        if fill == 0:
            return x._replace(tensor=self._add("PAD", [x.tensor, _integers(stored)], shape))
        return x._replace(tensor=self._add("PADV2", [x.tensor, _integers(stored), Tensor.constant(fill)], shape))

    def reshape(self, x: _Value, shape: Sequence[int]) -> _Value:
        old_shape = self.shape(x)
        if list(shape) == old_shape:
            return x
        long_axes = [axis for axis in x.axes if old_shape[axis] > 1]
        is_in_order = long_axes == sorted(long_axes)
        tensor = x.tensor if is_in_order else self.stored_as(x, range(len(old_shape)))
        return _Value(self._reshaped(tensor, shape), tuple(range(len(shape))))

    def transpose(self, x: _Value, order: Sequence[int]) -> _Value:
        return x._replace(axes=tuple(list(order).index(axis) for axis in x.axes))


def _fuse_activations(graph: Graph) -> Graph:
    """Move each RELU or RELU6 into the convolution that only it reads. In INT8, that saves a rounding."""
    consumers = graph.consumers()
    fused = set()
    operators = []
    for operator in graph.operators:
        readers = consumers[operator.result]
        is_fusable = operator.op_type in CONVOLUTIONS and len(readers) == 1 and readers[0].op_type in _FUSED_ACTIVATIONS
        if is_fusable and operator.result not in graph.outputs.values():
            options = {**operator.options, "fusedActivationFunction": _FUSED_ACTIVATIONS[readers[0].op_type]}
            operators.append(replace(operator, result=readers[0].result, options=options))
            fused.add(readers[0])
        elif operator not in fused:
            operators.append(operator)
    return replace(graph, operators=operators)


def build_graph(model: Any, image: Tensor, takes_channels_last: bool, gives_channels_last: bool) -> Graph:
    """Translate an ONNX model into a graph in fp32. Raises UnsupportedOperator.

    Args:
        model: A static `onnx.ModelProto`, with its constants folded.
        image: The graph's input, which always has its channels last.
        takes_channels_last: Whether the ONNX model's input has them there too.
        gives_channels_last: Whether outputs that are feature maps keep their channels last.
    """
    builder = _Builder()
    values = translate(model, builder, _Value(image, (0, 1, 2, 3) if takes_channels_last else CHANNELS_LAST))
    outputs: Mapping[str, Tensor] = {
        name: builder.stored_as(
            value, CHANNELS_LAST if gives_channels_last and len(value.axes) == 4 else range(len(value.axes))
        )
        for name, value in values.items()
    }
    graph = Graph(image, builder.operators, outputs)
    return _fuse_activations(replace(graph, operators=graph.upstream_of(list(outputs.values()))))
