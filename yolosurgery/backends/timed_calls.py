"""Prepare one forward pass of a model, on any runtime, as a call that `bench` can time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends import openvino
from yolosurgery.backends.graph_runner import GraphRunner
from yolosurgery.backends.onnx_runtime import open_session, runs_on_cpu_only
from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.model.copies import fused_eval_copy
from yolosurgery.model.network import Network
from yolosurgery.nn.block import catch_model_errors
from yolosurgery.nn.precision import disable_tf32
from yolosurgery.safety import dependencies

ForwardPass = Callable[[], Any]


@contextmanager
def match_onnxruntime_settings(device: str) -> Iterator[None]:
    """Give torch what our ONNX Runtime sessions have on CUDA: no TF32, and a search for the fastest convolution."""
    previous_benchmark = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = previous_benchmark or device.startswith("cuda")
    try:
        with disable_tf32():
            yield
    finally:
        torch.backends.cudnn.benchmark = previous_benchmark


def make_torch_forward(network: Network, images: Tensor, device: str) -> ForwardPass:
    """Return a call that runs a fused copy of the network, and waits for the device. It is tried once here."""
    model = fused_eval_copy(network.root, device)
    batch = images.to(device)

    def forward() -> Any:
        with torch.inference_mode():
            output = model(batch)
        if device == "mps":
            torch.mps.synchronize()
        elif device != "cpu":
            torch.cuda.synchronize(device)
        return output

    height, width = images.shape[2:]
    with catch_model_errors(
        f"The model cannot be run at {width}×{height}", f"Pass the {flag('--imgsz')} that it takes."
    ):
        forward()
    return forward


def _make_io_binding_forward(session: Any, input_name: str, batch: np.ndarray, device: str) -> ForwardPass:
    """Return a call that keeps a session's input and outputs on the device, as torch does, so that no copy is timed."""
    torch_device = torch.device(device)
    device_type = torch_device.type
    device_index = torch_device.index or 0
    binding = session.io_binding()
    batch_on_device = dependencies.import_onnxruntime().OrtValue.ortvalue_from_numpy(batch, device_type, device_index)

    def forward() -> list[Any]:
        binding.bind_ortvalue_input(input_name, batch_on_device)
        for output in session.get_outputs():  # bound each time, since an output's size may change from run to run
            binding.bind_output(output.name, device_type, device_index)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return list(binding.get_outputs())

    return forward


def _open_timed_session(path: Path, device: str) -> Any:
    """Return an ONNX Runtime session with its fastest settings. Raises RequestError if it cannot use the device."""
    session = open_session(path, device, threads=torch.get_num_threads(), use_memory_arena=True)
    if device == "mps":
        raise RequestError(f"ONNX Runtime is timed on the CPU or on CUDA. Use {flag('--device', 'cpu')}.")
    if device != "cpu" and runs_on_cpu_only(session):
        raise RequestError(
            f"This ONNX Runtime has no CUDA provider. Install onnxruntime-gpu, or use {flag('--device', 'cpu')}."
        )
    return session


def _make_openvino_forward(onnx_path: Path, batch: np.ndarray) -> ForwardPass:
    """Return a call that runs an ONNX file on OpenVINO, compiled for the shape of `batch`."""
    model = openvino.read_model(onnx_path)
    model.reshape(list(batch.shape))
    request = openvino.create_infer_request(model)
    return lambda: request.infer([batch], share_outputs=True)


def _make_opencv_forward(onnx_path: Path, batch: np.ndarray) -> ForwardPass:
    """Return a call that runs an ONNX file in OpenCV's DNN module."""
    net = dependencies.import_opencv().dnn.readNetFromONNX(np.fromfile(onnx_path, np.uint8))
    output_names = net.getUnconnectedOutLayersNames()

    def forward() -> Any:
        net.setInput(batch)
        return net.forward(output_names)

    return forward


@contextmanager
def limit_threads(threads: int) -> Iterator[None]:
    """Give this many threads to each runtime that is opened inside the block. All but OpenCV take torch's number."""
    cv2 = dependencies.import_opencv()
    previous_in_torch = torch.get_num_threads()
    previous_in_opencv = cv2.getNumThreads()
    torch.set_num_threads(threads)
    cv2.setNumThreads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(previous_in_torch)
        cv2.setNumThreads(previous_in_opencv)


def make_runtime_forward(graph: GraphRunner, runtime: str, images: Tensor, device: str) -> ForwardPass:
    """Return a call that runs a graph on a runtime, without the preprocessing.

    An ONNX file gets the runtime's fastest kernels. Any other file runs just as `verify` runs it.
    """
    batch = graph.preprocess(images)
    path = Path(graph.info.path)
    if runtime == "onnxruntime":
        session = _open_timed_session(path, device)
        graph.run(images)  # so that a failure is reported as a RunError
        return _make_io_binding_forward(session, graph.input.tensor.name, batch, device)
    if device != "cpu":
        raise RequestError(f"{runtime} is timed on the CPU only. Use {flag('--device', 'cpu')}.")
    if runtime == "opencv":
        return _make_opencv_forward(path, batch)
    if graph.info.format == "onnx":
        return _make_openvino_forward(path, batch)
    graph.run(images)  # so that a failure is reported as a RunError
    return lambda: graph.infer(batch)
