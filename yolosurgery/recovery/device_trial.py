"""Choosing a recovery's device and precision, by trying one training step and comparing it with fp32 on the CPU.

A GPU can be visible and yet be unsupported by this torch, or full. Some, such as the GTX 16xx, give NaN or wrong values
in fp16 and raise no error.
"""

import gc
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from yolosurgery.backends.device import resolve_device
from yolosurgery.data import probes
from yolosurgery.data.images import Size
from yolosurgery.errors import RequestError, first_line
from yolosurgery.flags import flag
from yolosurgery.model.network import Network
from yolosurgery.notices import announce
from yolosurgery.options import RewriteOptions
from yolosurgery.parity.metrics.errors import normalised_rms_error
from yolosurgery.recovery import precision
from yolosurgery.recovery.fused_model import FusedModel
from yolosurgery.recovery.precision import Arithmetic
from yolosurgery.safety.memory import is_out_of_memory

# RMS errors, as fractions of the reference's standard deviation. bf16 moves a trained model's outputs by up to 0.03,
# and its gradients by up to 0.1.
_MAX_OUTPUT_ERROR = 0.1
_MAX_GRADIENT_ERROR = 0.5
_COMPARED_IMAGES = 2
_CPU_FP32 = Arithmetic("cpu")


class _StepResult(NamedTuple):
    """The results of a trial step, each flattened into one fp32 vector on the CPU."""

    logits: Tensor
    gradients: Tensor


def _run_trial_step(network: Network, arithmetic: Arithmetic, images: Tensor) -> _StepResult:
    """Run a forward and a backward pass on the whole batch. Only the first `_COMPARED_IMAGES` count in the result."""
    model = FusedModel(network, arithmetic, (images.shape[2], images.shape[3]))
    parameters = [parameter for parameter in model.root.parameters() if parameter.requires_grad]
    with torch.enable_grad():
        with arithmetic.autocast():
            outputs = [output.float() for output in model.layer_outputs(images)[-1]]
        compared = [output[:_COMPARED_IMAGES] for output in outputs]
        loss = torch.stack([output.square().mean() for output in compared]).sum()
        gradients = torch.autograd.grad(loss * arithmetic.loss_scale, parameters, materialize_grads=True)
    flat_logits = torch.cat([output.detach().flatten().cpu() for output in compared])
    flat_gradients = torch.cat([gradient.flatten().cpu() for gradient in gradients])
    return _StepResult(flat_logits, flat_gradients / arithmetic.loss_scale)


def _find_problem(network: Network, arithmetic: Arithmetic, images: Tensor, reference: _StepResult) -> str | None:
    """Run a trial step, and return what went wrong in it, if anything did."""
    try:
        result = _run_trial_step(network, arithmetic, images)
    except (RuntimeError, TypeError, AssertionError, MemoryError) as error:  # torch raises each of these for a device
        return "ran out of memory" if is_out_of_memory(error) else f"failed ({first_line(error)})"
    if not normalised_rms_error(reference.logits, result.logits) <= _MAX_OUTPUT_ERROR:
        return "gave other outputs than fp32 on the CPU"
    if not normalised_rms_error(reference.gradients, result.gradients) <= _MAX_GRADIENT_ERROR:
        return "gave other gradients than fp32 on the CPU"
    return None


def _default_device(network: Network) -> str:
    """Return the CUDA device that the model is on, else any CUDA device, else the CPU."""
    model_device = next(network.root.parameters()).device
    if model_device.type == "cuda":
        return str(model_device)
    return "cuda" if torch.cuda.is_available() else "cpu"


def _candidates(preferred_device: str, may_use_cpu: bool) -> Iterator[Arithmetic]:
    """Yield the devices and precisions to try, the fastest first."""
    devices = [preferred_device]
    if may_use_cpu and preferred_device != "cpu":
        devices.append("cpu")
    for device in devices:
        try:
            half_dtype = precision.native_half_dtype(device)
        except (RuntimeError, AssertionError):  # CUDA does not start, which the step in fp32 will report
            half_dtype = None
        if half_dtype:
            yield Arithmetic(device, half_dtype)
        yield Arithmetic(device)


def choose_arithmetic(network: Network, options: RewriteOptions, size: Size) -> tuple[Arithmetic, list[str]]:
    """Return the fastest device and precision that pass the trial, and a note if that is a fallback.

    A device that the user named never falls back to the CPU: if it fails, this raises RequestError.
    """
    device = _default_device(network) if options.device is None else resolve_device(options.device)
    photos = functional.interpolate(probes.make_photo_batch(network.channels, 1)[:_COMPARED_IMAGES], size)
    reference = None
    problems: list[str] = []
    for arithmetic in _candidates(device, may_use_cpu=options.device is None):
        if arithmetic == _CPU_FP32:
            break  # the reference itself needs no trial
        if reference is None:
            reference = _run_trial_step(network, _CPU_FP32, photos)
        # A whole batch shows whether a GPU has the memory.
        batch_size = _COMPARED_IMAGES if arithmetic.device == "cpu" else max(options.batch, _COMPARED_IMAGES)
        images = photos[torch.arange(batch_size) % len(photos)]
        problem = _find_problem(network, arithmetic, images, reference)
        if problem is None:
            break
        problems.append(f"A trial step on {arithmetic} {problem}.")
        gc.collect()  # frees the failed step's tensors
    else:
        raise RequestError(
            f"{' '.join(problems)} Free its memory, lower {flag('--batch')} or {flag('--imgsz')}, or use "
            f"{flag('--device', 'cpu')}."
        )

    if not problems:
        return arithmetic, []
    note = f"{' '.join(problems)} So the recovery runs on {arithmetic}."
    announce(note)
    return arithmetic, [note]
