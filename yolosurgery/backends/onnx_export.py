"""Writing a stock model as an ONNX graph, with YOLOv5's names and metadata."""

import io
import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from yolosurgery.errors import RequestError, first_line
from yolosurgery.model.copies import for_inference
from yolosurgery.model.network import Network
from yolosurgery.nn.block import tensors_in
from yolosurgery.safety import dependencies


class _Graph(nn.Module):
    def __init__(self, network: Network, raw_heads: bool) -> None:
        super().__init__()
        self.outputs = (network.head.levels if raw_heads else 1) + (1 if network.head.masks else 0)
        self.network = for_inference(network.root)
        if raw_heads:
            Network(self.network).head.stop_decoding(network.head)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensors_in(self.network(images)))[: self.outputs]


def decoding_facts(network: Network) -> dict[str, Any]:
    """What a consumer of raw heads needs to turn them into boxes."""
    head = network.head
    known = {"anchors": head.anchors, "bins": head.bins}
    return {
        "strides": [int(stride) if stride.is_integer() else stride for stride in head.strides],
        **{name: tensor.tolist() for name, tensor in known.items() if tensor is not None},
        **({"masks": head.masks} if head.masks else {}),
    }


def _metadata(network: Network, size: tuple[int, int], raw_heads: bool) -> dict[str, str]:
    entries = {"stride": str(int(max(network.strides, default=32))), "names": str(dict(enumerate(network.names)))}
    if network.head.is_detector:
        entries["values"] = "logits" if raw_heads else "decoded"
        entries.update((key, json.dumps(value)) for key, value in decoding_facts(network).items())
    else:
        entries["values"] = "probabilities" if network.head.is_for_ultralytics else "logits"
    if network.head.is_for_ultralytics and not raw_heads:  # so that ultralytics opens it too
        entries.update(task=network.head.task, batch="1", imgsz=str(list(size)), channels=str(network.channels))
    return entries


def _dynamic_axes(network: Network, names: list[str], raw_heads: bool) -> dict[str, dict[int, str]]:
    axes = {"images": {0: "batch", 2: "height", 3: "width"}, **{name: {0: "batch"} for name in names}}
    if raw_heads:
        for name in names:
            axes[name].update({2: f"{name}_height", 3: f"{name}_width"})
    elif network.head.is_detector:
        axes[names[0]][2 if network.head.is_for_ultralytics else 1] = "anchors"
    if network.head.masks:
        axes[names[-1]].update({2: "mask_height", 3: "mask_width"})
    return axes


def write_onnx(
    network: Network, path: Path, size: tuple[int, int], opset: int, dynamic: bool = False, raw_heads: bool = False
) -> Any:
    """Returns the graph that it wrote."""
    onnx = dependencies.onnx()
    module = _Graph(network, raw_heads).eval()
    names = [f"output{number}" for number in range(module.outputs)]
    images = torch.zeros(1, network.channels, *size)
    axes = _dynamic_axes(network, names, raw_heads) if dynamic else {}
    buffer: Any = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer's doubts are settled by verifying the result
        try:
            # The tracing exporter: unlike its successor, it writes the old opsets that NPU toolchains take.
            torch.onnx.export(
                module,
                (images,),
                buffer,
                input_names=["images"],
                output_names=names,
                dynamic_axes=axes or None,
                opset_version=opset,
                dynamo=False,
            )
        except (RuntimeError, ValueError) as error:
            raise RequestError(
                f"The model cannot be written in opset {opset} ({first_line(error)}). Try --opset 17."
            ) from error
        shapes = [output.shape for output in module(images)]
    graph = onnx.load_model_from_string(buffer.getvalue())
    for output, shape in zip(graph.graph.output, shapes, strict=True):  # the exporter leaves some fixed sizes unnamed
        for axis, dimension in enumerate(output.type.tensor_type.shape.dim):
            if axis not in axes.get(output.name, ()):
                dimension.dim_value = shape[axis]
    onnx.helper.set_model_props(graph, _metadata(network, size, raw_heads))
    path.write_bytes(graph.SerializeToString())
    return graph
