"""Choosing where a recovery runs, by trying one training step there and comparing it with fp32 on the CPU.

A GPU can be visible and yet be unsupported by this torch, or full. Some, such as the GTX 16xx, give NaN or wrong values
in fp16 and raise no error.
"""

import gc
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from yolosurgery.backends.open_model import checked_device
from yolosurgery.data import probes
from yolosurgery.data.images import Size
from yolosurgery.errors import RequestError, first_line
from yolosurgery.flags import flag
from yolosurgery.model.network import Network
from yolosurgery.notices import announce
from yolosurgery.options import Recover
from yolosurgery.parity.metrics.errors import normalised_rms_error
from yolosurgery.recovery import precision
from yolosurgery.recovery.fused_model import FusedModel
from yolosurgery.recovery.precision import Arithmetic
from yolosurgery.safety.memory import is_out_of_memory

# As shares of their spread. bf16 moves a trained model's outputs by up to 0.03, and its gradients by up to 0.1.
_MOST_OUTPUT_ERROR = 0.1
_MOST_GRADIENT_ERROR = 0.5
_CPU = Arithmetic("cpu")


def _step(network: Network, arithmetic: Arithmetic, images: Tensor) -> tuple[Tensor, Tensor]:
    """Run a forward and a backward pass. Return the logits and the gradients, both for the first two images only."""
    model = FusedModel(network, arithmetic, (images.shape[2], images.shape[3]))
    parameters = [parameter for parameter in model.root.parameters() if parameter.requires_grad]
    with torch.enable_grad():
        with arithmetic.mixed():
            outputs = [output.float() for output in model.outputs(images)[-1]]
        loss = torch.stack([output[:2].square().mean() for output in outputs]).sum()
        gradients = torch.autograd.grad(loss * arithmetic.loss_scale, parameters, materialize_grads=True)
    flat_outputs = torch.cat([output[:2].detach().flatten().cpu() for output in outputs])
    flat_gradients = torch.cat([gradient.flatten().cpu() for gradient in gradients])
    return flat_outputs, flat_gradients / arithmetic.loss_scale


def _problem(network: Network, arithmetic: Arithmetic, images: Tensor, expected: tuple[Tensor, Tensor]) -> str | None:
    """Return what went wrong in one step, if anything did."""
    try:
        outputs, gradients = _step(network, arithmetic, images)
    except (RuntimeError, TypeError, AssertionError, MemoryError) as error:  # torch raises each of these for a device
        return "ran out of memory" if is_out_of_memory(error) else f"failed ({first_line(error)})"
    if not normalised_rms_error(expected[0], outputs) <= _MOST_OUTPUT_ERROR:
        return "gave other outputs than fp32 on the CPU"
    if not normalised_rms_error(expected[1], gradients) <= _MOST_GRADIENT_ERROR:
        return "gave other gradients than fp32 on the CPU"
    return None


def _default_device(network: Network) -> str:
    own = next(network.root.parameters()).device
    return str(own) if own.type == "cuda" else "cuda" if torch.cuda.is_available() else "cpu"


def _choices(device: str, may_use_cpu: bool) -> Iterator[Arithmetic]:
    """Yield the fastest first."""
    for place in dict.fromkeys([device, *(["cpu"] if may_use_cpu else [])]):
        try:
            half = precision.mixed_dtype(place)
        except (RuntimeError, AssertionError):  # CUDA does not start, which the step in fp32 will report
            half = None
        if half:
            yield Arithmetic(place, half)
        yield Arithmetic(place)


def choose_arithmetic(network: Network, wanted: Recover, size: Size) -> tuple[Arithmetic, list[str]]:
    """Return the first arithmetic that passes the trial, and a note if that is a fallback.

    Only a device that we chose ourselves falls back to the CPU.
    """
    is_ours = wanted.device is None
    device = _default_device(network) if wanted.device is None else checked_device(wanted.device)
    photos = functional.interpolate(probes.photo_batch(network.channels, 1)[:2], size)
    expected = None
    problems: list[str] = []
    for arithmetic in _choices(device, may_use_cpu=is_ours):
        problem = None
        if arithmetic != _CPU:
            expected = expected or _step(network, _CPU, photos)
            # A whole batch shows whether a GPU has the memory.
            count = 2 if arithmetic.device == "cpu" else max(wanted.batch, 2)
            problem = _problem(network, arithmetic, photos[torch.arange(count) % len(photos)], expected)
        if problem is None:
            notes = [f"{' '.join(problems)} So the recovery runs on {arithmetic}."] if problems else []
            for note in notes:
                announce(note)
            return arithmetic, notes
        problems.append(f"A trial step on {arithmetic} {problem}.")
        gc.collect()  # the failed step's tensors
    raise RequestError(
        f"{' '.join(problems)} Free its memory, lower {flag('--batch')} or {flag('--imgsz')}, or use "
        f"{flag('--device', 'cpu')}."
    )
