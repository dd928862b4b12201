"""A stock model as an ONNX graph, with YOLOv5's names and metadata."""

import io
import json
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from yolosurgery.deploy import onnx_passes
from yolosurgery.deploy.beginnings import beginning, example
from yolosurgery.deploy.endings import ending
from yolosurgery.deploy.form import GraphForm
from yolosurgery.deploy.paired_stem import pair_columns
from yolosurgery.errors import RequestError, first_line
from yolosurgery.model.copies import for_inference
from yolosurgery.model.network import Network
from yolosurgery.nn.block import pair, tensors_in
from yolosurgery.safety import dependencies


class _Graph(nn.Module):
    def __init__(self, network: Network, form: GraphForm) -> None:
        super().__init__()
        self.head, self.form, self.network = network.head, form, for_inference(network.root)
        self.prepare = beginning(network, Network(self.network), form.pixels)
        if form.paired_stem:
            pair_columns(Network(self.network))
        if self.head.is_detector:
            Network(self.network).head.end_in_parts(self.head, [kind.parts for kind in form.maps(self.head)])
        for part in self.network.modules():
            # For a whole factor the flag changes nothing, but is traced as arithmetic on shapes.
            if isinstance(part, nn.Upsample) and all(f and f == int(f) for f in pair(part.scale_factor)):
                part.recompute_scale_factor = None

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs = list(tensors_in(self.network(self.prepare(images))))
        return tuple(ending(outputs, self.head, self.form) if self.head.is_detector else outputs[:1])


def output_names(network: Network, form: GraphForm) -> list[str]:
    head = network.head
    count = head.levels * len(form.maps(head)) if form.raw else 1
    return [f"output{number}" for number in range(count + bool(head.masks))]


def decoding_facts(network: Network, form: GraphForm) -> dict[str, Any]:
    """What a consumer of the outputs needs to turn them into boxes."""
    head = network.head
    known = {"anchors": head.anchors, "bins": head.bins}
    return {
        "strides": [int(stride) if stride.is_integer() else stride for stride in head.strides],
        **{name: tensor.tolist() for name, tensor in known.items() if tensor is not None},
        **({"masks": head.masks} if head.masks else {}),
        **({"maps": [list(kind.parts) for kind in form.maps(head)]} if form.raw else {}),
    }


def _metadata(network: Network, form: GraphForm) -> dict[str, str]:
    entries = {"stride": str(int(max(network.strides, default=32))), "names": str(dict(enumerate(network.names)))}
    entries["values"] = form.values(network.head)
    if form.pixels:
        entries["input"] = str(form.pixels)
    if network.head.is_detector:
        entries.update((key, json.dumps(value)) for key, value in decoding_facts(network, form).items())
    if network.head.is_for_ultralytics and not (form.raw or form.pixels):  # so that ultralytics opens it too
        entries.update(task=network.head.task, batch=str(form.batch), imgsz=str(list(form.size)))
        entries["channels"] = str(network.channels)
    return entries


def _dynamic_axes(network: Network, names: list[str], form: GraphForm) -> dict[str, dict[int, str]]:
    height = 1 if "nhwc" in form.pixels else 2
    axes = {"images": {0: "batch", height: "height", height + 1: "width"}, **{name: {0: "batch"} for name in names}}
    if form.raw:
        for name in names:
            axes[name].update({2: f"{name}_height", 3: f"{name}_width"})
    elif network.head.is_detector:
        axes[names[0]][2 if network.head.is_for_ultralytics else 1] = "anchors"
    if network.head.masks:
        axes[names[-1]].update({2: "mask_height", 3: "mask_width"})
    return axes


def onnx_model(network: Network, form: GraphForm) -> Any:
    onnx = dependencies.onnx()
    module, names = _Graph(network, form).eval(), output_names(network, form)
    images = example(form.pixels, form.batch, network.channels, form.size)
    axes = _dynamic_axes(network, names, form) if form.dynamic else {}
    buffer: Any = io.BytesIO()
    shapes: list[list[int]] = []
    module.register_forward_hook(lambda _, __, outputs: shapes.extend(list(map(int, o.shape)) for o in outputs))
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
                opset_version=form.opset,
                dynamo=False,
            )
        except (RuntimeError, ValueError) as error:
            raise RequestError(
                f"The model cannot be written in opset {form.opset} ({first_line(error)}). Try --opset 17."
            ) from error
    model = onnx.load_model_from_string(buffer.getvalue())
    for output, shape in zip(model.graph.output, shapes, strict=True):  # the exporter leaves some fixed sizes unnamed
        for axis, dimension in enumerate(output.type.tensor_type.shape.dim):
            if axis not in axes.get(output.name, ()):
                dimension.dim_value = shape[axis]
    if not form.dynamic:
        onnx_passes.fold_constants(model, images.numpy())
        onnx_passes.pad_in_convolutions(model)
    if form.half:  # weights that were divided by 255 are too small for fp16
        onnx_passes.halve(model, keeps_stem="0-255" in form.pixels)
    onnx.helper.set_model_props(model, _metadata(network, form))
    return model
