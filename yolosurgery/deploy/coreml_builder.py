"""The primitives of `deploy.translation` as operators of Core ML's intermediate language, MIL."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from yolosurgery.deploy.translation import Binary, Reduction, Unary, UnsupportedOperator, Window

_BINARY_NAMES = {"div": "real_div", "max": "maximum", "min": "minimum"}  # the others have the same names


def _window_arguments(window: Window) -> dict[str, Any]:
    return {"strides": list(window.strides), "pad_type": "custom", "pad": np.ravel(window.pads).astype(np.int32)}


class MilBuilder:
    """Implements `translation.Builder`. It must be used inside a function that `mb.program` decorates."""

    def __init__(self, mb: Any) -> None:
        """`mb` is coremltools' own builder."""
        self.layer: int | None = None
        self._mb = mb
        self._count = 0

    def _add(self, op_type: str, **inputs: Any) -> Any:
        """Add an operator. Its name holds its layer's number, and does not depend on earlier exports."""
        self._count += 1
        prefix = "" if self.layer is None else f"model_{self.layer}_"
        return getattr(self._mb, op_type)(name=f"{prefix}{op_type}_{self._count}", **inputs)

    def shape(self, x: Any) -> Sequence[int]:
        return x.shape

    def to_float(self, x: Any) -> Any:
        return x

    def conv(self, x: Any, weight: np.ndarray, bias: np.ndarray, window: Window, groups: int) -> Any:
        arguments = _window_arguments(window)
        return self._add(
            "conv", x=x, weight=weight, bias=bias, dilations=list(window.dilations), groups=groups, **arguments
        )

    def conv_transpose(self, x: Any, weight: np.ndarray, bias: np.ndarray, strides: Sequence[int]) -> Any:
        return self._add("conv_transpose", x=x, weight=weight, bias=bias, strides=list(strides), pad_type="valid")

    def pool(self, kind: Literal["max", "mean"], x: Any, window: Window) -> Any:
        arguments = {"x": x, "kernel_sizes": list(window.kernel), **_window_arguments(window)}
        if kind == "max":
            return self._add("max_pool", **arguments)
        return self._add("avg_pool", exclude_padding_from_average=True, **arguments)

    def resize(self, x: Any, size: Sequence[int], is_bilinear: bool, align_corners: bool) -> Any:
        if np.mod(size, x.shape[2:]).any():
            raise UnsupportedOperator("by a factor that is no whole number")
        height, width = map(int, np.floor_divide(size, x.shape[2:]))
        arguments = {"x": x, "scale_factor_height": height, "scale_factor_width": width}
        if is_bilinear:
            return self._add("upsample_bilinear", align_corners=align_corners, **arguments)
        return self._add("upsample_nearest_neighbor", **arguments)

    def unary(self, kind: Unary, x: Any) -> Any:
        if kind == "hardswish":
            return self._add("mul", x=x, y=self._add("sigmoid_hard", x=x, alpha=1 / 6, beta=0.5))
        return self._add(kind, x=x)

    def leaky_relu(self, x: Any, slope: float) -> Any:
        return self._add("leaky_relu", x=x, alpha=slope)

    def binary(self, kind: Binary, a: Any, b: Any) -> Any:
        a, b = (value.astype(np.float32) if isinstance(value, np.ndarray) else value for value in (a, b))
        return self._add(_BINARY_NAMES.get(kind, kind), x=a, y=b)

    def reduce(self, kind: Reduction, x: Any, axes: Sequence[int]) -> Any:
        return self._add(f"reduce_{kind}", x=x, axes=list(axes), keep_dims=True)

    def softmax(self, x: Any, axis: int) -> Any:
        return self._add("softmax", x=x, axis=axis)

    def matmul(self, a: Any, b: Any) -> Any:
        return self._add("matmul", x=a, y=b)

    def concat(self, values: Sequence[Any], axis: int) -> Any:
        return self._add("concat", values=list(values), axis=axis)

    def slice(self, x: Any, ranges: Sequence[range]) -> Any:
        if [len(indices) for indices in ranges] == list(x.shape):
            return x
        begin, end, stride = zip(*((indices.start, indices.stop, indices.step) for indices in ranges), strict=True)
        return self._add("slice_by_index", x=x, begin=list(begin), end=list(end), stride=list(stride))

    def pad(self, x: Any, pads: Sequence[tuple[int, int]], fill: float) -> Any:
        return self._add("pad", x=x, pad=np.ravel(pads).astype(np.int32), mode="constant", constant_val=float(fill))

    def reshape(self, x: Any, shape: Sequence[int]) -> Any:
        return x if list(shape) == list(x.shape) else self._add("reshape", x=x, shape=list(map(int, shape)))

    def transpose(self, x: Any, order: Sequence[int]) -> Any:
        return self._add("transpose", x=x, perm=list(order))
