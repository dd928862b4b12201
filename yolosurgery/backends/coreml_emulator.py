"""Run the operators of a saved Core ML program in torch, where Apple's runtime is not available.

That checks the file: its weights, its wiring and its operators' settings. It cannot show a fault in Apple's runtime.
Each operator is computed in fp32, and its result is then rounded to the type that the program declares for it.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from yolosurgery.errors import InputError, format_names


def _pads(pad_type: str, pad: Any) -> list[int]:
    """Return the padding in the order that `functional.pad` takes."""
    if pad_type not in ("custom", "valid"):
        raise NotImplementedError(f"{pad_type} padding is not emulated")
    top, bottom, left, right = pad if pad_type == "custom" else (0, 0, 0, 0)
    return [left, right, top, bottom]


def _conv(
    x: Tensor, weight: Tensor, strides: Any, pad_type: str, pad: Any, dilations: Any, groups: int, bias: Any = None
) -> Tensor:
    return functional.conv2d(functional.pad(x, _pads(pad_type, pad)), weight, bias, strides, 0, dilations, groups)


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    strides: Any,
    pad_type: str,
    pad: Any,
    dilations: Any,
    groups: int,
    bias: Any = None,
    **shape: Any,
) -> Tensor:
    whole = functional.conv_transpose2d(x, weight, bias, strides, groups=groups, dilation=dilations)
    return functional.pad(whole, [-side for side in _pads(pad_type, pad)])


def _max_pool(x: Tensor, kernel_sizes: Any, strides: Any, pad_type: str, pad: Any, ceil_mode: bool) -> Tensor:
    padded = functional.pad(x, _pads(pad_type, pad), value=-torch.inf)
    return functional.max_pool2d(padded, kernel_sizes, strides, ceil_mode=ceil_mode)


def _avg_pool(
    x: Tensor,
    kernel_sizes: Any,
    strides: Any,
    pad_type: str,
    pad: Any,
    ceil_mode: bool,
    exclude_padding_from_average: bool,
) -> Tensor:
    def mean(values: Tensor) -> Tensor:
        return functional.avg_pool2d(
            functional.pad(values, _pads(pad_type, pad)), kernel_sizes, strides, ceil_mode=ceil_mode
        )

    return mean(x) / mean(torch.ones_like(x)) if exclude_padding_from_average else mean(x)


def _upsample(mode: str) -> Callable[..., Tensor]:
    def upsample(x: Tensor, scale_factor_height: Any, scale_factor_width: Any, align_corners: Any = None) -> Tensor:
        factors = float(scale_factor_height), float(scale_factor_width)
        return functional.interpolate(x, scale_factor=factors, mode=mode, align_corners=align_corners)

    return upsample


def _slice_by_index(
    x: Tensor,
    begin: Any,
    end: Any,
    stride: Any = None,
    begin_mask: Any = None,
    end_mask: Any = None,
    squeeze_mask: Any = None,
) -> Tensor:
    index = []
    for axis in range(len(begin)):
        start = 0 if begin_mask and begin_mask[axis] else begin[axis]
        stop = None if end_mask and end_mask[axis] else end[axis]
        index.append(
            start if squeeze_mask and squeeze_mask[axis] else slice(start, stop, stride[axis] if stride else 1)
        )
    return x[tuple(index)]


def _split(x: Tensor, axis: int, split_sizes: Any = None, num_splits: int = 1) -> tuple[Tensor, ...]:
    return x.split(split_sizes, axis) if split_sizes else x.chunk(num_splits, axis)


def _concat(values: Any, axis: int, interleave: bool) -> Tensor:
    return (
        torch.stack(values, axis % values[0].ndim + 1).flatten(axis, axis + 1)
        if interleave
        else torch.cat(values, axis)
    )


def _pad(x: Tensor, pad: Any, mode: str, constant_val: Any) -> Tensor:
    last_axis_first = np.reshape(pad, (-1, 2))[::-1].ravel().tolist()
    return functional.pad(x, last_axis_first, mode, float(constant_val) if mode == "constant" else None)


def _matmul(x: Tensor, y: Tensor, transpose_x: bool, transpose_y: bool) -> Tensor:
    return (x.mT if transpose_x else x) @ (y.mT if transpose_y else y)


def _batch_norm(
    x: Tensor, mean: Tensor, variance: Tensor, epsilon: Tensor, gamma: Any = None, beta: Any = None
) -> Tensor:
    return functional.batch_norm(x, mean, variance, gamma, beta, eps=float(epsilon))


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, keep_dims, axes=(): function(x, axes, keepdim=keep_dims)


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(x)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x, y: function(x, y)


# Each function takes the operator's inputs under their names in MIL.
_OPERATORS: Mapping[str, Callable[..., Any]] = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "upsample_nearest_neighbor": _upsample("nearest"),
    "upsample_bilinear": _upsample("bilinear"),
    "batch_norm": _batch_norm,
    "linear": lambda x, weight, bias=None: functional.linear(x, weight, bias),
    "matmul": _matmul,
    **{name: _unary(getattr(functional, name)) for name in ("sigmoid", "silu", "relu", "relu6", "tanh", "softplus")},
    **{name: _unary(getattr(torch, name)) for name in ("exp", "sqrt", "abs", "square")},
    **{name: _binary(getattr(torch, name)) for name in ("add", "sub", "mul", "pow", "maximum", "minimum")},
    "real_div": _binary(torch.div),
    "greater_equal": _binary(torch.ge),
    "select": lambda cond, a, b: torch.where(cond, a, b),
    "squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes),
    "log": lambda x, epsilon: (x + epsilon).log(),
    "leaky_relu": lambda x, alpha: functional.leaky_relu(x, float(alpha)),
    "prelu": lambda x, alpha: functional.prelu(x, alpha),
    "sigmoid_hard": lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1),
    "clip": lambda x, alpha, beta: x.clamp(alpha, beta),
    "softmax": lambda x, axis: x.softmax(axis),
    "reduce_mean": _reduction(torch.mean),
    "reduce_max": _reduction(torch.amax),
    "reduce_sum": _reduction(torch.sum),
    "concat": _concat,
    "split": _split,
    "slice_by_index": _slice_by_index,
    "pad": _pad,
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, perm: x.permute(perm),
    "identity": _unary(torch.clone),
    "cast": lambda x, dtype: x,  # the rounding that follows every operator does it
}


def _constant(values: Any) -> Any:
    """Return a constant as the operators take it: floats as a tensor, and anything else as plain Python."""
    array = np.asarray(values)
    return torch.from_numpy(array.astype(np.float32)) if array.dtype.kind == "f" else array.tolist()


def _is_constant(operator: Any) -> bool:
    return operator.op_type == "const" or operator.op_type.startswith("constexpr_")


class Emulator:
    """The main function of a MIL program, ready to be run."""

    def __init__(self, program: Any, fp16: Any) -> None:
        """`fp16` is coremltools' type of that name."""
        self._function = program.functions["main"]
        self._fp16 = fp16
        self.operators = [operator for operator in self._function.operations if not _is_constant(operator)]
        self.counts = Counter(operator.op_type for operator in self.operators)
        self._constants = {}
        for operator in filter(_is_constant, self._function.operations):
            values = operator.outputs[0].val if operator.op_type == "const" else operator.materialized_val_inference()
            self._constants[operator.outputs[0]] = _constant(values)

    def check_can_run(self) -> None:
        """Raise InputError if the program has an operator that is not emulated."""
        if unknown := [op_type for op_type in self.counts if op_type not in _OPERATORS]:
            raise InputError(f"only Apple's runtime can run its {format_names(unknown)}. Use it on macOS.")

    def constant(self, variable: Any) -> Any:
        """Return the value of a constant of the program."""
        return self._constants[variable]

    @torch.no_grad()
    def run(self, image: Tensor, wanted: list[Any], replaced: Mapping[Any, float] | None = None) -> list[Tensor]:
        """Return the values of the `wanted` variables. Each variable in `replaced` is filled with a number instead."""
        (input_variable,) = self._function.inputs.values()
        values = {**self._constants, input_variable: image}
        uses_left = Counter(variable for operator in self.operators for variable in operator.get_flattened_inputs())
        for operator in self.operators:
            arguments = {
                name: [values[each] for each in variable] if isinstance(variable, tuple | list) else values[variable]
                for name, variable in operator.inputs.items()
            }
            results = _OPERATORS[operator.op_type](**arguments)
            for variable, result in zip(
                operator.outputs, [results] if isinstance(results, Tensor) else results, strict=True
            ):
                if replaced and variable in replaced:
                    result = torch.full_like(result, replaced[variable])
                values[variable] = result.half().float() if variable.dtype is self._fp16 else result
            for variable in operator.get_flattened_inputs():
                uses_left[variable] -= 1
                if not uses_left[variable] and not any(variable is each for each in wanted):
                    del values[variable]
        return [values[variable] for variable in wanted]

    @property
    def outputs(self) -> list[Any]:
        """The variables that the program returns."""
        return list(self._function.outputs)
