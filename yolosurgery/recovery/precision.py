"""The arithmetic that recovery runs in."""

import torch


def mixed_dtype(device: str) -> torch.dtype | None:
    """The 16-bit type that this device multiplies natively. Most processors have none."""
    if device == "mps":
        return None
    if device != "cpu":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    is_native = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()  # the older torch versions have no public test
    return torch.bfloat16 if is_native else None


def mixed(device: str, enabled: bool = True) -> torch.autocast:
    dtype = mixed_dtype(device) if enabled else None
    # Weights change inside these blocks, so their casts must not be cached.
    return torch.autocast(
        "cpu" if device == "mps" else torch.device(device).type, dtype, enabled=dtype is not None, cache_enabled=False
    )
