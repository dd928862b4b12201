"""Arithmetic that differs between devices, and between torch's versions."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


def in_fp64(tensor: Tensor) -> Tensor:
    """On its own device, unless that is Apple's, which has no fp64."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def _restore(setting: Any, value: str) -> None:
    """One that only followed a wider setting goes on following it."""
    setting.fp32_precision = "none"
    if setting.fp32_precision != value:
        setting.fp32_precision = value


@contextmanager
def true_fp32() -> Iterator[None]:
    """No TF32 or bf16 in place of fp32. Later torch has new switches for that, and raises if old ones are mixed in."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        if hasattr(backends.cudnn, "conv"):
            for setting in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv):
                if setting.fp32_precision not in ("none", "ieee"):
                    stack.callback(_restore, setting, setting.fp32_precision)
                    setting.fp32_precision = "ieee"
        else:
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            torch.set_float32_matmul_precision("highest")
            backends.cudnn.allow_tf32 = False
        yield
