"""One forward pass of a model on each runtime, as a call that can be timed."""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yolosurgery.backends.onnx_runtime import ImageInput, open_session
from yolosurgery.errors import InputError, RequestError, first_line
from yolosurgery.model.copies import for_inference
from yolosurgery.model.network import Network

ForwardPass = Callable[[], Any]


def on_torch(network: Network, images: Tensor, device: str) -> ForwardPass:
    model, batch = for_inference(network.root, device), images.to(device)

    def forward() -> Any:
        with torch.inference_mode():
            output = model(batch)
        if device != "cpu":
            torch.cuda.synchronize(device)
        return output

    return forward


def on_onnxruntime(path: Path, images: Tensor, device: str, threads: int) -> ForwardPass:
    session = open_session(path, device, threads)
    if device != "cpu" and len(session.get_providers()) == 1:
        raise RequestError("This ONNX Runtime has no CUDA provider. Install onnxruntime-gpu, or use --device cpu.")
    taken = ImageInput.of(session)
    if taken.batch not in (None, 1):
        raise InputError(f"it takes batches of {taken.batch}, and bench times one image. Export it for one.")
    feed = taken.feed(images)
    return lambda: session.run(None, feed)


def _import_openvino() -> Any:
    """Without its converter, which reports usage over the network as it is imported."""
    if find_spec("openvino") is None:
        raise RequestError("--runtime openvino needs the openvino package. Run: pip install openvino")
    converter = "openvino.tools.ovc"
    is_blocked = converter not in sys.modules
    if is_blocked:
        sys.modules[converter] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        if is_blocked:
            del sys.modules[converter]
    return openvino


def on_openvino(path: Path, images: Tensor, device: str, threads: int) -> ForwardPass:
    if device != "cpu":
        raise RequestError("OpenVINO is timed on the CPU only. Use --device cpu.")
    core = _import_openvino().Core()
    (batch,) = ImageInput.of(open_session(path)).feed(images).values()
    # It would otherwise choose bf16 on some processors, which is not the model that was verified.
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    try:
        model = core.read_model(str(path))
        model.reshape(list(batch.shape))
        request = core.compile_model(model, "CPU", settings).create_infer_request()
    except RuntimeError as error:
        raise InputError(f"OpenVINO cannot load it ({first_line(error)}). Leave that runtime out.") from error
    return lambda: request.infer([batch], share_outputs=True)
