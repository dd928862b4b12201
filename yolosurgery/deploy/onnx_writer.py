"""A model as an ONNX graph, with YOLOv5's names and metadata."""

import io
import json
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from yolosurgery.backends.onnx_runtime import open_session
from yolosurgery.deploy import onnx_passes
from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.preprocessing import example
from yolosurgery.deploy.request import OPSETS
from yolosurgery.deploy.traced_model import TracedModel
from yolosurgery.errors import InputError, RequestError, first_line
from yolosurgery.flags import flag
from yolosurgery.model import trained_size
from yolosurgery.model.network import Network
from yolosurgery.nn.block import running
from yolosurgery.options import DEFAULT_OPSET
from yolosurgery.safety import dependencies


def _output_ranks(network: Network, form: ExportConfig, images: Tensor) -> list[int]:
    head = network.head
    if form.raw:
        return [4] * (head.levels * len(form.maps(head)) + bool(head.masks))
    if not network.unknown_parts():
        return [3 if head.is_detector else 2, *[4] * bool(head.masks)]
    with running(
        f"The model cannot be run at {form.size[1]}×{form.size[0]}", f"Pass the {flag('--imgsz')} that it takes."
    ):
        return [output.ndim for output in TracedModel(network, form).eval()(images)]


def decoding_facts(network: Network, form: ExportConfig) -> dict[str, Any]:
    """What a consumer of the outputs needs to turn them into boxes."""
    head = network.head
    is_shown = head.own is not None and head.own.classes_come_last is not None
    known = {"anchors": head.anchors, "bins": head.bins}
    return {
        "strides": [int(stride) if stride.is_integer() else stride for stride in head.strides],
        **{name: tensor.tolist() for name, tensor in known.items() if tensor is not None},
        **({"masks": head.masks} if head.masks else {}),
        **(
            {"extras": head.extras, "classes_come_last": form.has_classes_last(head) if is_shown else None}
            if head.extras
            else {}
        ),
        **({"decoding": "own"} if form.raw and head.own and not head.own.decodes_as_stock else {}),
        **({"maps": [list(kind.parts) for kind in form.maps(head)]} if form.raw else {}),
    }


def _metadata(network: Network, form: ExportConfig) -> dict[str, str]:
    entries = {"stride": str(int(network.largest_stride or 32)), "names": str(dict(enumerate(network.names)))}
    if network.trained_size:
        entries[trained_size.KEY] = str(network.trained_size)
    if network.head.task != "unknown":
        entries["values"] = form.values(network.head)
    if form.pixels:
        entries["input"] = str(form.pixels)
    if network.head.is_detector:
        entries.update((key, json.dumps(value)) for key, value in decoding_facts(network, form).items())
    if network.head.is_for_ultralytics and not (form.raw or form.pixels):  # so that ultralytics opens it too
        entries.update(task=network.head.task, batch=str(form.batch), imgsz=str(list(form.size)))
        entries["channels"] = str(network.channels)
    return entries


def _dynamic_axes(network: Network, ranks: Mapping[str, int], form: ExportConfig) -> dict[str, dict[int, str]]:
    height = 1 if "nhwc" in form.pixels else 2
    axes = {"images": {0: "batch", height: "height", height + 1: "width"}, **{name: {0: "batch"} for name in ranks}}
    for name, rank in ranks.items():
        label = "mask" if network.head.masks and name == list(ranks)[-1] else name
        if rank == 3:
            axes[name][2 if network.head.is_for_ultralytics else 1] = "anchors" if name == "output0" else f"{name}_rows"
        elif rank > 3:
            axes[name].update({2: f"{label}_height", 3: f"{label}_width"})
    return axes


def _untraceable(error: BaseException, network: Network, form: ExportConfig) -> RequestError:
    ways = {
        f"{flag('--opset', OPSETS[-1] if form.opset >= DEFAULT_OPSET else DEFAULT_OPSET)}": form.opset < OPSETS[-1],
        f"{flag('--raw-heads', True)}, which leaves out the fork's own decoding": network.head.own and not form.raw,
        f"a fixed size in place of {flag('--dynamic', True)}": form.dynamic,
    }
    advice = f"Try {'; or '.join(filter(ways.get, ways))}." if any(ways.values()) else "Write that call in another way."
    return RequestError(f"The model cannot be written in opset {form.opset} ({first_line(error)}). {advice}")


@torch.no_grad()
def onnx_model(network: Network, form: ExportConfig) -> Any:
    onnx = dependencies.onnx()
    images = example(form.pixels, form.batch, network.channels, form.size)
    ranks = {f"output{number}": rank for number, rank in enumerate(_output_ranks(network, form, images))}
    module, names = TracedModel(network, form).eval(), list(ranks)
    axes = _dynamic_axes(network, ranks, form) if form.dynamic else {}
    buffer: Any = io.BytesIO()
    shapes: list[list[int]] = []
    module.register_forward_hook(lambda _, __, outputs: shapes.extend(list(map(int, o.shape)) for o in outputs))
    with warnings.catch_warnings():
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
        except (RuntimeError, ValueError, TypeError) as error:
            raise _untraceable(error, network, form) from error
    model = onnx.load_model_from_string(buffer.getvalue())
    try:
        if network.unknown_parts():  # torch can write a fork's code as a graph that is not valid
            open_session(buffer.getvalue(), optimised=False)
    except InputError as error:
        raise _untraceable(error.__cause__ or error, network, form) from error
    for output, shape in zip(model.graph.output, shapes, strict=True):  # the exporter leaves some fixed sizes unnamed
        for axis, dimension in enumerate(output.type.tensor_type.shape.dim):
            if axis not in axes.get(output.name, ()):
                dimension.dim_value = shape[axis]
    if not form.dynamic:
        onnx_passes.fold_constants(model, images.numpy())
        onnx_passes.pad_in_convolutions(model)
    if form.half:  # weights that were divided by 255 are too small for fp16
        onnx_passes.to_fp16(model, keeps_stem="0-255" in form.pixels)
    onnx.helper.set_model_props(model, _metadata(network, form))
    return model
