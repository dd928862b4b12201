"""One forward pass of a model on each runtime, as a call that can be timed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yolosurgery.backends import openvino
from yolosurgery.backends.graph_runner import GraphRunner
from yolosurgery.backends.onnx_runtime import open_session
from yolosurgery.errors import RequestError
from yolosurgery.model.copies import for_inference
from yolosurgery.model.network import Network
from yolosurgery.nn.block import running

ForwardPass = Callable[[], Any]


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

    with running(f"The model cannot be run at {images.shape[3]}×{images.shape[2]}", "Pass the --imgsz that it takes."):
        forward()
    return forward


def on_runtime(graph: GraphRunner, runtime: str, images: Tensor, device: str) -> ForwardPass:
    """An ONNX file gets ONNX Runtime's or OpenVINO's fastest kernels. Any other runs as it is verified."""
    batch, path = graph.batch_of(images), Path(graph.info.path)
    if runtime == "onnxruntime":
        session = open_session(path, device, torch.get_num_threads(), hoards_memory=True)
        if device == "mps":
            raise RequestError("ONNX Runtime is timed on the CPU or on CUDA. Use --device cpu.")
        if device != "cpu" and len(session.get_providers()) == 1:
            raise RequestError("This ONNX Runtime has no CUDA provider. Install onnxruntime-gpu, or use --device cpu.")
        return lambda: session.run(None, {graph.input.tensor.name: batch})
    if device != "cpu":
        raise RequestError(f"{runtime} is timed on the CPU only. Use --device cpu.")
    if graph.info.format != "onnx":
        graph.run(images)  # for its errors
        return lambda: graph.infer(batch)
    model = openvino.read_model(path)
    model.reshape(list(batch.shape))
    request = openvino.request_for(model)
    return lambda: request.infer([batch], share_outputs=True)
