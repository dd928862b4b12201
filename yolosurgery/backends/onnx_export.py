"""Writing a stock model as an ONNX graph, with YOLOv5's names and metadata."""

import io
import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from yolosurgery.backends.runner import Facts, tensors_in
from yolosurgery.errors import RequestError, first_line
from yolosurgery.nn import heads
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.copies import for_inference
from yolosurgery.nn.network import head_of, is_detector, strides_of, task_of
from yolosurgery.nn.stock import kind_of
from yolosurgery.safety import dependencies

_ULTRALYTICS_HEADS = ("AnchorDetect", "AnchorFreeDetect", "SoftmaxClassify")


class _Graph(nn.Module):
    def __init__(self, network: Block, raw_heads: bool) -> None:
        super().__init__()
        self.has_masks, self.levels = task_of(network) == "segment", len(strides_of(network)) if raw_heads else 1
        self.network = for_inference(network)
        head = head_of(self.network)

        def undecoded(features: list[Tensor]) -> list[Tensor]:
            return [*heads.raw_maps(head, features), *([head.proto(features[0])] if self.has_masks else [])]

        if raw_heads:
            head.__dict__["forward"] = undecoded

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensors_in(self.network(images)))[: self.levels + self.has_masks]


def decoding_facts(network: Block) -> dict[str, Any]:
    """What a consumer of raw heads needs to turn them into boxes."""
    facts, head = Facts.of(network), head_of(network)
    known: dict[str, Any] = {"strides": [int(s) if s.is_integer() else s for s in facts.strides or []]}
    if facts.anchors is not None:
        known["anchors"] = facts.anchors.tolist()
    else:
        known["bins"] = head.dfl.conv.weight.flatten().tolist()
    if facts.task == "segment":
        known["masks"] = head.nm
    return known


def _metadata(network: Block, size: tuple[int, int], raw_heads: bool) -> dict[str, str]:
    facts = Facts.of(network)
    entries = {
        "stride": str(int(max(strides_of(network), default=32))),
        "names": str(dict(enumerate(facts.names or []))),
    }
    if is_detector(network):
        entries["values"] = "logits" if raw_heads else "decoded"
        entries.update((key, json.dumps(value)) for key, value in decoding_facts(network).items())
    else:
        entries["values"] = "probabilities" if kind_of(head_of(network)) in _ULTRALYTICS_HEADS else "logits"
    if kind_of(head_of(network)) in _ULTRALYTICS_HEADS and not raw_heads:  # so that ultralytics opens it too
        entries.update(task=facts.task, batch="1", imgsz=str(list(size)), channels=str(facts.channels))
    return entries


def _dynamic_axes(network: Block, names: list[str], raw_heads: bool) -> dict[str, dict[int, str]]:
    axes = {"images": {0: "batch", 2: "height", 3: "width"}, **{name: {0: "batch"} for name in names}}
    if raw_heads:
        for name in names:
            axes[name].update({2: f"{name}_height", 3: f"{name}_width"})
    elif is_detector(network):
        axes[names[0]][2 if kind_of(head_of(network)) in _ULTRALYTICS_HEADS else 1] = "anchors"
    if task_of(network) == "segment":
        axes[names[-1]].update({2: "mask_height", 3: "mask_width"})
    return axes


def write_onnx(
    network: Block, path: Path, size: tuple[int, int], opset: int, dynamic: bool = False, raw_heads: bool = False
) -> Any:
    """Returns the graph that it wrote."""
    onnx = dependencies.onnx()
    module = _Graph(network, raw_heads).eval()
    names = [f"output{number}" for number in range(module.levels + module.has_masks)]
    images = torch.zeros(1, Facts.of(network).channels, *size)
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
                dynamic_axes=_dynamic_axes(network, names, raw_heads) if dynamic else None,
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
        varying = _dynamic_axes(network, names, raw_heads)[output.name] if dynamic else {}
        for axis, dimension in enumerate(output.type.tensor_type.shape.dim):
            if axis not in varying:
                dimension.dim_value = shape[axis]
    onnx.helper.set_model_props(graph, _metadata(network, size, raw_heads))
    path.write_bytes(graph.SerializeToString())
    return graph
