"""Translating a static ONNX graph into a few primitive operations, from which TFLite and Core ML models are built.

A `Builder` implements the primitives for one format. They have ONNX's semantics: feature maps are NCHW, and binary
operations broadcast as numpy does. A constant is a numpy array, and any other value is the builder's own.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from yolosurgery.backends.onnx_graph import layer_of
from yolosurgery.safety import dependencies

Value = Any
Unary = Literal["sigmoid", "relu", "relu6", "hardswish", "tanh", "exp", "log", "sqrt", "abs"]
Binary = Literal["add", "sub", "mul", "div", "pow", "max", "min"]
Reduction = Literal["mean", "max", "sum"]
Attributes = dict[str, Any]


class UnsupportedOperator(Exception):
    """The graph has an operator, or a form of one, that cannot be translated. The text names it."""


class Window(NamedTuple):
    """The geometry of a convolution or a pool. Each pair is for the height and the width."""

    kernel: Sequence[int]
    strides: Sequence[int]
    pads: Sequence[tuple[int, int]]  # before and after
    dilations: Sequence[int]


class Builder(Protocol):
    """The primitives. Each adds operators to a model, and returns the value that they compute."""

    layer: int | None  # the YOLOv5 layer that the next operators belong to

    def shape(self, x: Value) -> Sequence[int]: ...
    def to_float(self, x: Value) -> Value: ...
    def conv(self, x: Value, weight: np.ndarray, bias: np.ndarray, window: Window, groups: int) -> Value: ...
    def conv_transpose(self, x: Value, weight: np.ndarray, bias: np.ndarray, strides: Sequence[int]) -> Value: ...
    def pool(self, kind: Literal["max", "mean"], x: Value, window: Window) -> Value: ...
    def resize(self, x: Value, size: Sequence[int], is_bilinear: bool, align_corners: bool) -> Value: ...
    def unary(self, kind: Unary, x: Value) -> Value: ...
    def leaky_relu(self, x: Value, slope: float) -> Value: ...
    def binary(self, kind: Binary, a: Value, b: Value) -> Value: ...
    def reduce(self, kind: Reduction, x: Value, axes: Sequence[int]) -> Value: ...  # it keeps the axes
    def softmax(self, x: Value, axis: int) -> Value: ...
    def matmul(self, a: Value, b: Value) -> Value: ...
    def concat(self, values: Sequence[Value], axis: int) -> Value: ...
    def slice(self, x: Value, ranges: Sequence[range]) -> Value: ...  # one for each axis, with a positive step
    def pad(self, x: Value, pads: Sequence[tuple[int, int]], fill: float) -> Value: ...
    def reshape(self, x: Value, shape: Sequence[int]) -> Value: ...
    def transpose(self, x: Value, order: Sequence[int]) -> Value: ...


def _require(condition: object, form: str) -> None:
    if not condition:
        raise UnsupportedOperator(form)


def _scalar(value: float) -> np.ndarray:
    return np.array(value, np.float32)


def _is_constant(value: Value) -> bool:
    return isinstance(value, np.ndarray)


def _read_window(attributes: Attributes, kernel: Sequence[int]) -> Window:
    _require(len(kernel) == 2, "that is not two-dimensional")
    _require(attributes.get("auto_pad", b"NOTSET") == b"NOTSET", "with auto_pad")
    top, left, bottom, right = attributes.get("pads", [0] * 4)
    strides = attributes.get("strides", [1, 1])
    return Window(list(kernel), strides, [(top, bottom), (left, right)], attributes.get("dilations", [1, 1]))


class _Translator:
    """Has a method for each ONNX operator. It takes the node's attributes and inputs, and returns its output."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._binary = builder.binary

    def _shape(self, x: Value) -> list[int]:
        return list(x.shape if _is_constant(x) else self._builder.shape(x))

    def _axis(self, x: Value, axis: int) -> int:
        return int(axis) % len(self._shape(x))

    def _slice_axis(self, x: Value, axis: int, indices: range) -> Value:
        ranges = [range(length) for length in self._shape(x)]
        ranges[axis] = indices
        return x.take(indices, axis) if _is_constant(x) else self._builder.slice(x, ranges)

    def _per_channel(self, x: Value, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *[1] * (len(self._shape(x)) - 2))

    def _clip(self, x: Value, low: float, high: float) -> Value:
        if (low, high) == (0, 6):
            return self._builder.unary("relu6", x)
        if low > -math.inf:
            x = self._binary("max", x, _scalar(low))
        return self._binary("min", x, _scalar(high)) if high < math.inf else x

    # Convolutions, pools and resizing

    def conv(self, attributes: Attributes, x: Value, weight: Value, bias: Value = None) -> Value:
        _require(_is_constant(weight) and (bias is None or _is_constant(bias)), "whose weights are computed")
        bias = np.zeros(len(weight), np.float32) if bias is None else bias
        if weight.ndim == 3:  # a Conv1d, as in ECA attention, is one on an image of one row
            before, after = attributes.get("pads", [0, 0])
            as_2d = {name: [1, *attributes.get(name, [1])] for name in ("strides", "dilations")}
            as_2d.update(pads=[0, before, 0, after], group=attributes.get("group", 1))
            return self.squeeze(
                {"axes": [2]}, self.conv(as_2d, self.unsqueeze({"axes": [2]}, x), weight[:, :, None], bias)
            )
        window = _read_window(attributes, weight.shape[2:])
        return self._builder.conv(x, weight, bias, window, attributes.get("group", 1))

    def convtranspose(self, attributes: Attributes, x: Value, weight: Value, bias: Value = None) -> Value:
        _require(_is_constant(weight), "whose weights are computed")
        window = _read_window(attributes, weight.shape[2:])
        _require(set(window.dilations) == {1}, "with dilation")
        groups = attributes.get("group", 1)
        inputs, outputs = len(weight) // groups, weight.shape[1]
        dense = np.zeros((len(weight), groups * outputs, *window.kernel), np.float32)  # no format here has its groups
        for group in range(groups):
            rows = slice(group * inputs, (group + 1) * inputs)
            dense[rows, group * outputs : (group + 1) * outputs] = weight[rows]
        bias = np.zeros(groups * outputs, np.float32) if bias is None else bias
        result = self._builder.conv_transpose(x, dense, bias, window.strides)
        for axis, (before, after), extra in zip(
            (2, 3), window.pads, attributes.get("output_padding", [0, 0]), strict=True
        ):
            _require(extra <= after, "with more output_padding than padding")
            result = self._slice_axis(result, axis, range(before, self._shape(result)[axis] - after + extra))
        return result

    def _pool_window(self, attributes: Attributes, x: Value) -> Window:
        window = _read_window(attributes, attributes["kernel_shape"])
        _require(set(window.dilations) == {1}, "with dilation")
        if not attributes.get("ceil_mode"):
            return window
        pads = []  # a last, partial window is the same as more padding
        for length, kernel, stride, (before, after) in zip(self._shape(x)[2:], *window[:3], strict=True):
            last_start = math.ceil((length + before + after - kernel) / stride) * stride
            if last_start >= length + before:
                last_start -= stride
            pads.append((before, max(last_start + kernel - length - before, after)))
        return window._replace(pads=pads)

    def maxpool(self, attributes: Attributes, x: Value) -> Value:
        return self._builder.pool("max", x, self._pool_window(attributes, x))

    def averagepool(self, attributes: Attributes, x: Value) -> Value:
        window = self._pool_window(attributes, x)
        if attributes.get("count_include_pad"):
            declared = _read_window(attributes, window.kernel).pads
            x = self._builder.pad(x, [(0, 0), (0, 0), *declared], 0) if np.any(declared) else x
            window = window._replace(
                pads=[(0, after - own) for (_, after), (_, own) in zip(window.pads, declared, strict=True)]
            )
        return self._builder.pool("mean", x, window)

    def resize(
        self, attributes: Attributes, x: Value, roi: Value = None, scales: Value = None, sizes: Value = None
    ) -> Value:
        shape = self._shape(x)
        if sizes is None:
            sizes = np.multiply(shape, scales)
            _require((sizes == sizes.round()).all(), "to a size that its scale does not give exactly")
        _require(len(shape) == 4 and list(sizes[:2]) == shape[:2], "that is not of an image's height and width")
        mode = attributes.get("mode", b"nearest")
        coordinates = attributes.get("coordinate_transformation_mode", b"half_pixel")
        if mode == b"nearest":
            _require(
                coordinates == b"asymmetric" and attributes.get("nearest_mode") == b"floor", "that rounds to nearest"
            )
        else:
            _require(mode == b"linear" and coordinates != b"asymmetric", f"in {mode.decode()} mode")
        return self._builder.resize(
            x, [int(side) for side in sizes[2:]], mode == b"linear", coordinates == b"align_corners"
        )

    def batchnormalization(self, attributes: Attributes, x: Value, *parameters: np.ndarray) -> Value:
        weight, bias, mean, variance = parameters
        scale = weight / np.sqrt(variance + np.float32(attributes.get("epsilon", 1e-5)))
        scaled = self._binary("mul", x, self._per_channel(x, scale))
        return self._binary("add", scaled, self._per_channel(x, bias - mean * scale))

    # Activations and arithmetic

    def leakyrelu(self, attributes: Attributes, x: Value) -> Value:
        return self._builder.leaky_relu(x, attributes.get("alpha", 0.01))

    def prelu(self, attributes: Attributes, x: Value, slope: Value) -> Value:
        negative = self._binary("mul", self._binary("min", x, _scalar(0)), slope)
        return self._binary("add", self._builder.unary("relu", x), negative)

    def clip(self, attributes: Attributes, x: Value, low: Value = None, high: Value = None) -> Value:
        _require(all(bound is None or _is_constant(bound) for bound in (low, high)), "whose bounds are computed")
        return self._clip(x, -math.inf if low is None else float(low), math.inf if high is None else float(high))

    def hardsigmoid(self, attributes: Attributes, x: Value) -> Value:
        scaled = self._binary("mul", x, _scalar(attributes.get("alpha", 0.2)))
        return self._clip(self._binary("add", scaled, _scalar(attributes.get("beta", 0.5))), 0, 1)

    def softplus(self, attributes: Attributes, x: Value) -> Value:
        """Compute max(x, 0) + log(1 + exp(−|x|)), which cannot overflow."""
        unary = self._builder.unary
        decay = unary("exp", self.neg({}, unary("abs", x)))
        return self._binary("add", unary("relu", x), unary("log", self._binary("add", decay, _scalar(1))))

    def elu(self, attributes: Attributes, x: Value) -> Value:
        decay = self._binary("sub", self._builder.unary("exp", self._binary("min", x, _scalar(0))), _scalar(1))
        negative = self._binary("mul", decay, _scalar(attributes.get("alpha", 1)))
        return self._binary("add", self._builder.unary("relu", x), negative)

    def neg(self, attributes: Attributes, x: Value) -> Value:
        return self._binary("mul", x, _scalar(-1))

    def pow(self, attributes: Attributes, x: Value, exponent: Value) -> Value:
        if _is_constant(exponent) and exponent.size == 1 and exponent.item() == 2:
            return self._binary("mul", x, x)  # every delegate has that
        return self._binary("pow", x, exponent)

    def softmax(self, attributes: Attributes, x: Value) -> Value:
        return self._builder.softmax(x, self._axis(x, attributes.get("axis", -1)))

    def matmul(self, attributes: Attributes, a: Value, b: Value) -> Value:
        _require(min(len(self._shape(a)), len(self._shape(b))) > 1, "of a vector")
        return self._builder.matmul(a, b)

    def gemm(self, attributes: Attributes, x: Value, weight: Value, bias: Value = None) -> Value:
        """Compute a linear layer as a 1×1 convolution, which quantisers and NPUs handle best."""
        _require(_is_constant(weight) and not attributes.get("transA"), "whose weights are computed")
        _require(attributes.get("alpha", 1) == attributes.get("beta", 1) == 1, "with a scale")
        filters = weight if attributes.get("transB") else weight.T
        as_image = self._builder.reshape(x, [*self._shape(x), 1, 1])
        return self.flatten({}, self.conv({}, as_image, filters[:, :, None, None], bias))

    def _reduce(self, kind: Reduction, attributes: Attributes, x: Value, axes: Value = None) -> Value:
        listed = attributes.get("axes", range(len(self._shape(x)))) if axes is None else axes
        reduced = sorted(self._axis(x, axis) for axis in listed)
        result = self._builder.reduce(kind, x, reduced)
        return result if attributes.get("keepdims", 1) else self.squeeze({"axes": reduced}, result)

    def globalaveragepool(self, attributes: Attributes, x: Value) -> Value:
        return self._builder.reduce("mean", x, range(2, len(self._shape(x))))

    def cast(self, attributes: Attributes, x: Value) -> Value:
        _require(attributes["to"] == dependencies.import_onnx().TensorProto.FLOAT, "to another type than float")
        return self._builder.to_float(x)

    # Moving elements

    def identity(self, attributes: Attributes, x: Value) -> Value:
        return x

    def concat(self, attributes: Attributes, *values: Value) -> Value:
        parts = [value for value in values if math.prod(self._shape(value))]
        return parts[0] if len(parts) == 1 else self._builder.concat(parts, self._axis(parts[0], attributes["axis"]))

    def slice(
        self, attributes: Attributes, x: Value, starts: Value, ends: Value, axes: Value = None, steps: Value = None
    ) -> Value:
        ranges = [range(length) for length in self._shape(x)]
        axes = range(len(starts)) if axes is None else axes
        for axis, start, end, step in zip(
            axes, starts, ends, [1] * len(starts) if steps is None else steps, strict=True
        ):
            _require(step > 0, "that runs backwards")
            ranges[axis] = ranges[axis][int(start) : int(end) : int(step)]
        if not all(ranges):
            return np.zeros([len(indices) for indices in ranges], np.float32)
        return self._builder.slice(x, ranges)

    def split(self, attributes: Attributes, x: Value, lengths: Value) -> list[Value]:
        axis = self._axis(x, attributes.get("axis", 0))
        bounds = accumulate(lengths.tolist(), initial=0)
        return [self._slice_axis(x, axis, range(start, end)) for start, end in pairwise(bounds)]

    def _select(self, sources: Sequence[Value], axis: int, picks: Sequence[tuple[int, int]]) -> Value:
        """Join the entries along `axis` that `picks` name, each as a source and an index, in the fewest slices."""
        runs: list[tuple[int, range]] = []
        for source, index in picks:
            if runs and runs[-1][0] == source and runs[-1][1].stop == index:
                runs[-1] = source, range(runs[-1][1].start, index + 1)
            else:
                runs.append((source, range(index, index + 1)))
        return self.concat(
            {"axis": axis}, *(self._slice_axis(sources[source], axis, indices) for source, indices in runs)
        )

    def gather(self, attributes: Attributes, x: Value, indices: Value) -> Value:
        _require(_is_constant(indices), "whose indices are computed")
        shape = self._shape(x)
        axis = self._axis(x, attributes.get("axis", 0))
        gathered = self._select([x], axis, [(0, int(index) % shape[axis]) for index in indices.flat])
        return self._builder.reshape(gathered, [*shape[:axis], *indices.shape, *shape[axis + 1 :]])

    def scatternd(self, attributes: Attributes, x: Value, indices: Value, updates: Value) -> Value:
        """Translate `x[..., columns] = updates`, which is how a fork's head decodes in place."""
        shape = self._shape(x)
        is_by_element = (
            _is_constant(indices) and list(indices.shape[:-2]) == shape[:-1] and indices.shape[-1] == len(shape)
        )
        _require(is_by_element, "that does more than assign some columns")
        columns = indices[..., -1].reshape(-1, indices.shape[-2])
        rows = np.moveaxis(np.indices(indices.shape[:-1])[:-1], 0, -1)
        _require(
            (columns == columns[0]).all() and (indices[..., :-1] == rows).all(),
            "that does more than assign some columns",
        )
        positions = {int(column) % shape[-1]: position for position, column in enumerate(columns[0])}
        picks = [(1, positions[column]) if column in positions else (0, column) for column in range(shape[-1])]
        return self._select([x, updates], len(shape) - 1, picks)

    def expand(self, attributes: Attributes, x: Value, shape: Value) -> Value:
        expanded = np.broadcast_shapes(self._shape(x), shape.tolist())
        if math.prod(expanded) == math.prod(self._shape(x)):
            return self._builder.reshape(x, expanded)
        return self._binary("mul", x, np.ones(expanded, np.float32))

    def pad(self, attributes: Attributes, x: Value, pads: Value, fill: Value = None) -> Value:
        _require(attributes.get("mode", b"constant") == b"constant" and pads.min() >= 0, "that adds no constant border")
        before, after = pads.reshape(2, -1).tolist()
        return self._builder.pad(x, list(zip(before, after, strict=True)), 0.0 if fill is None else float(fill))

    def reshape(self, attributes: Attributes, x: Value, shape: Value) -> Value:
        old = self._shape(x)
        new = [length or old[axis] for axis, length in enumerate(shape.tolist())]
        if -1 in new:
            new[new.index(-1)] = math.prod(old) // -math.prod(new)
        return self._builder.reshape(x, new)

    def flatten(self, attributes: Attributes, x: Value) -> Value:
        shape = self._shape(x)
        axis = attributes.get("axis", 1)
        return self._builder.reshape(x, [math.prod(shape[:axis]), math.prod(shape[axis:])])

    def squeeze(self, attributes: Attributes, x: Value, axes: Value = None) -> Value:
        shape = self._shape(x)
        ones = [axis for axis, length in enumerate(shape) if length == 1]
        dropped = {self._axis(x, axis) for axis in (attributes.get("axes", ones) if axes is None else axes)}
        return self._builder.reshape(x, [length for axis, length in enumerate(shape) if axis not in dropped])

    def unsqueeze(self, attributes: Attributes, x: Value, axes: Value = None) -> Value:
        added = tuple(attributes["axes"] if axes is None else axes.tolist())
        return self._builder.reshape(x, np.expand_dims(np.broadcast_to(0, self._shape(x)), added).shape)

    def transpose(self, attributes: Attributes, x: Value) -> Value:
        return self._builder.transpose(x, attributes["perm"])

    def find(self, op_type: str) -> Callable[..., Value] | None:
        """Return the function that translates an operator, if there is one."""
        name: Any = op_type.lower()
        if name in ("sigmoid", "relu", "hardswish", "tanh", "exp", "log", "sqrt", "abs"):
            return lambda attributes, x: self._builder.unary(name, x)
        if name in ("add", "sub", "mul", "div", "max", "min"):
            return lambda attributes, *values: reduce(partial(self._binary, name), values)
        if name in ("reducemean", "reducemax", "reducesum"):
            return partial(self._reduce, name.removeprefix("reduce"))
        return getattr(self, name, None)


def translate(model: Any, builder: Builder, image: Value) -> dict[str, Value]:
    """Build a graph whose constants are folded on the builder's `image`, and return its outputs by name.

    Raises UnsupportedOperator.
    """
    onnx = dependencies.import_onnx()
    graph = model.graph
    values: dict[str, Value] = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    values[graph.input[0].name] = image
    values[""] = None  # an omitted input
    translator = _Translator(builder)
    for node in graph.node:
        builder.layer = layer_of(node)
        place = "" if builder.layer is None else f" in layer {builder.layer}"
        function = translator.find(node.op_type)
        if function is None:
            raise UnsupportedOperator(f"{node.op_type}{place}")
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        try:
            result = function(attributes, *(values[name] for name in node.input))
        except UnsupportedOperator as form:
            raise UnsupportedOperator(f"{node.op_type} {form}{place}") from form
        values.update(zip(node.output, result if isinstance(result, list) else [result], strict=False))
    builder.layer = None
    return {output.name: values[output.name] for output in graph.output}
