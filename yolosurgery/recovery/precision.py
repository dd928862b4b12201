"""The device that a recovery runs on, and its mixed precision. Trained weights always stay in fp32."""

from dataclasses import dataclass

import torch

_FP16_LOSS_SCALE = 1024.0  # without loss scaling, small gradients underflow in fp16
_FIRST_CUDA_CAPABILITY_WITH_BF16 = 8  # Ampere


def native_half_dtype(device: str) -> torch.dtype | None:
    """Return the 16-bit type that the device multiplies natively, or None. Most CPUs have none."""
    if device == "mps":
        return None
    if device == "cpu":
        # Older torch versions have no public test for this.
        supports_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
        return torch.bfloat16 if supports_bf16() else None
    capability = torch.cuda.get_device_capability(device)[0]
    return torch.bfloat16 if capability >= _FIRST_CUDA_CAPABILITY_WITH_BF16 else torch.float16


@dataclass(frozen=True)
class Arithmetic:
    """A device, and the precision to compute in on it."""

    device: str
    half_dtype: torch.dtype | None = None  # the autocast type for mixed precision; None is fp32 throughout

    def __str__(self) -> str:
        return f"{self.device} in {self.dtype_name}"

    @property
    def dtype(self) -> torch.dtype:
        """The type that convolutions and matrix products run in."""
        return self.half_dtype or torch.float32

    @property
    def dtype_name(self) -> str:
        """The name of `dtype` as reports give it, such as "bfloat16"."""
        return str(self.dtype).removeprefix("torch.")

    @property
    def loss_scale(self) -> float:
        """The factor to multiply the loss by before the backward pass. Only fp16 needs one."""
        return _FP16_LOSS_SCALE if self.half_dtype == torch.float16 else 1.0

    @property
    def supports_channels_last(self) -> bool:
        """Whether the channels-last memory format is safe here. MPS has given wrong gradients with it."""
        return self.device != "mps"

    def autocast(self, enabled: bool = True) -> torch.autocast:
        """Return a context for mixed precision or, if not `enabled`, for fp32 whatever context it is inside."""
        dtype = self.half_dtype if enabled else None
        device_type = "cpu" if self.device == "mps" else torch.device(self.device).type
        # Weights change inside these contexts, so their casts must not be cached.
        return torch.autocast(device_type, dtype, enabled=dtype is not None, cache_enabled=False)
