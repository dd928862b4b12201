"""Floating-point arithmetic that differs between devices, and between torch's versions."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


def to_fp64(tensor: Tensor) -> Tensor:
    """Convert a tensor to fp64. It stays on its device, unless that is MPS, which has no fp64."""
    if tensor.device.type == "mps":
        tensor = tensor.cpu()
    return tensor.double()


def _restore_precision(operator: Any, value: str) -> None:
    """Restore an operator's `fp32_precision`. One that only inherited its value goes on inheriting it."""
    operator.fp32_precision = "none"
    if operator.fp32_precision != value:
        operator.fp32_precision = value


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Stop torch from using TF32 or bf16 in place of fp32 inside this block.

    Later versions of torch have a switch for each operator, and raise if the old switches are mixed in.
    """
    backends: Any = torch.backends
    has_operator_switches = hasattr(backends.cudnn, "conv")
    with ExitStack() as stack:
        if has_operator_switches:
            for operator in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv):
                if operator.fp32_precision not in ("none", "ieee"):
                    stack.callback(_restore_precision, operator, operator.fp32_precision)
                    operator.fp32_precision = "ieee"
        else:
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            torch.set_float32_matmul_precision("highest")
            backends.cudnn.allow_tf32 = False
        yield
