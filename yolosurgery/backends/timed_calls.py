"""One forward pass of a model on each runtime, as a call that can be timed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends import openvino
from yolosurgery.backends.graph_runner import GraphRunner
from yolosurgery.backends.onnx_runtime import open_session
from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.model.copies import for_inference
from yolosurgery.model.network import Network
from yolosurgery.nn.block import running
from yolosurgery.nn.precision import true_fp32
from yolosurgery.safety import dependencies

ForwardPass = Callable[[], Any]


@contextmanager
def same_arithmetic(device: str) -> Iterator[None]:
    """Give torch what our ONNX Runtime sessions have on CUDA: no TF32, and a search for the fastest convolution."""
    searched = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = searched or device.startswith("cuda")
    try:
        with true_fp32():
            yield
    finally:
        torch.backends.cudnn.benchmark = searched


def _with_resident_data(session: Any, name: str, batch: np.ndarray, device: str) -> ForwardPass:
    """Keep the input and the outputs on the device, as torch does, so that no copy is timed."""
    place = torch.device(device)
    binding = session.io_binding()
    resident = dependencies.onnxruntime().OrtValue.ortvalue_from_numpy(batch, place.type, place.index or 0)

    def forward() -> list[Any]:
        binding.bind_ortvalue_input(name, resident)
        for output in session.get_outputs():  # again, since the size of an output may change from run to run
            binding.bind_output(output.name, place.type, place.index or 0)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return list(binding.get_outputs())

    return forward


def on_torch(network: Network, images: Tensor, device: str) -> ForwardPass:
    model, batch = for_inference(network.root, device), images.to(device)

    def forward() -> Any:
        with torch.inference_mode():
            output = model(batch)
        if device == "mps":
            torch.mps.synchronize()
        elif device != "cpu":
            torch.cuda.synchronize(device)
        return output

    with running(
        f"The model cannot be run at {images.shape[3]}×{images.shape[2]}", f"Pass the {flag('--imgsz')} that it takes."
    ):
        forward()
    return forward


def on_runtime(graph: GraphRunner, runtime: str, images: Tensor, device: str) -> ForwardPass:
    """An ONNX file gets ONNX Runtime's or OpenVINO's fastest kernels. Any other runs as it is verified."""
    batch, path = graph.batch_of(images), Path(graph.info.path)
    if runtime == "onnxruntime":
        session = open_session(path, device, torch.get_num_threads(), hoards_memory=True)
        if device == "mps":
            raise RequestError(f"ONNX Runtime is timed on the CPU or on CUDA. Use {flag('--device', 'cpu')}.")
        if device != "cpu" and len(session.get_providers()) == 1:
            raise RequestError(
                f"This ONNX Runtime has no CUDA provider. Install onnxruntime-gpu, or use {flag('--device', 'cpu')}."
            )
        graph.run(images)  # for its errors
        return _with_resident_data(session, graph.input.tensor.name, batch, device)
    if device != "cpu":
        raise RequestError(f"{runtime} is timed on the CPU only. Use {flag('--device', 'cpu')}.")
    if graph.info.format != "onnx":
        graph.run(images)  # for its errors
        return lambda: graph.infer(batch)
    model = openvino.read_model(path)
    model.reshape(list(batch.shape))
    request = openvino.request_for(model)
    return lambda: request.infer([batch], share_outputs=True)
