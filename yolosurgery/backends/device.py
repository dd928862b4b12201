"""The value of --device, checked against what this machine has."""

import torch

from yolosurgery.errors import RequestError, first_line
from yolosurgery.flags import flag


def _check_mps_can_allocate(advice: str) -> None:
    """Refuse an Apple GPU that torch reports but cannot use, as in a virtual machine."""
    try:
        torch.ones(1, device="mps").cpu()
    except RuntimeError as error:
        raise RequestError(f"torch finds an Apple GPU, but cannot use it ({first_line(error)}). {advice}") from error


def resolve_device(name: str | int) -> str:
    """Return torch's name for a device that exists here. A bare number is a CUDA device, as in YOLOv5."""
    unknown = RequestError(f"{flag('--device')} takes cpu, cuda, cuda:N or mps, not {name!r}.")
    try:
        device = torch.device(f"cuda:{name}" if str(name).isdecimal() else name)
    except (RuntimeError, TypeError) as error:
        raise unknown from error
    if device.type not in ("cpu", "cuda", "mps"):
        raise unknown
    advice = f"Use {flag('--device', 'cpu')}."
    if device.type == "cuda" and not 0 <= (device.index or 0) < torch.cuda.device_count():
        raise RequestError(f"There is no CUDA device for {flag('--device', name)}. {advice}")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise RequestError(f"{flag('--device', 'mps')} needs an Apple GPU, and this torch finds none. {advice}")
    if device.type == "mps":
        _check_mps_can_allocate(advice)
    return str(device) if device.type == "cuda" else device.type
