"""The device and the arithmetic that a recovery runs in."""

from dataclasses import dataclass

import torch

_FP16_LOSS_SCALE = 1024.0  # or small gradients vanish


def mixed_dtype(device: str) -> torch.dtype | None:
    """The 16-bit type that this device multiplies natively. Most processors have none."""
    if device == "mps":
        return None
    if device != "cpu":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    is_native = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()  # the older torch versions have no public test
    return torch.bfloat16 if is_native else None


@dataclass(frozen=True)
class Arithmetic:
    device: str
    half: torch.dtype | None = None  # for mixed precision; None is fp32 throughout

    def __str__(self) -> str:
        return f"{self.device} in {self.dtype_name}"

    @property
    def dtype_name(self) -> str:
        return str(self.half or torch.float32).removeprefix("torch.")

    @property
    def loss_scale(self) -> float:
        return _FP16_LOSS_SCALE if self.half == torch.float16 else 1.0

    @property
    def takes_channels_last(self) -> bool:
        """MPS has given wrong gradients for tensors in that layout."""
        return self.device != "mps"

    def mixed(self, enabled: bool = True) -> torch.autocast:
        """Return a context for mixed precision or, if not `enabled`, for fp32 whatever context it is inside."""
        dtype = self.half if enabled else None
        kind = "cpu" if self.device == "mps" else torch.device(self.device).type
        # Weights change inside these blocks, so their casts must not be cached.
        return torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False)
