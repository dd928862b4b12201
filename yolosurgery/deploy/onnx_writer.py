"""Export a model as an ONNX graph, with YOLOv5's tensor names and metadata."""

import io
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yolosurgery.deploy import onnx_passes
from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.constant_folding import fold_constants
from yolosurgery.deploy.preprocessing import make_example_input
from yolosurgery.deploy.traced_model import TracedModel
from yolosurgery.errors import RequestError, first_line
from yolosurgery.flags import flag
from yolosurgery.model import trained_size
from yolosurgery.model.network import Network
from yolosurgery.nn.block import catch_model_errors
from yolosurgery.options import DEFAULT_OPSET, OPSETS
from yolosurgery.safety import dependencies

_INPUT_NAME = "images"
_DEFAULT_STRIDE = 32
_LOGITS_RANK = 2  # (batch, classes)
_ROWS_RANK = 3  # (batch, candidates, columns), or ultralytics' transpose of that
_MAP_RANK = 4  # (batch, channels, height, width)

_DynamicAxes = dict[str, dict[int, str]]  # by tensor, the name of each free axis


class _Trace(NamedTuple):
    """What torch's exporter wrote, and the shapes that the outputs had while it ran."""

    serialised: bytes
    output_shapes: list[list[int]]


def decoding_metadata(network: Network, config: ExportConfig) -> dict[str, Any]:
    """Return what a program needs to turn the graph's outputs into boxes, as JSON values."""
    head = network.head
    entries: dict[str, Any] = {"strides": [int(stride) if stride.is_integer() else stride for stride in head.strides]}
    if head.anchors is not None:
        entries["anchors"] = head.anchors.tolist()
    if head.bins is not None:
        entries["bins"] = head.bins.tolist()
    if head.masks:
        entries["masks"] = head.masks
    if head.extra_columns:
        is_column_order_known = head.fork_probe is not None and head.fork_probe.classes_come_last is not None
        entries["extras"] = head.extra_columns
        entries["classes_come_last"] = config.has_classes_last(head) if is_column_order_known else None
    if config.raw and head.fork_probe and not head.fork_probe.decodes_as_stock:
        entries["decoding"] = "own"
    if config.normalised:
        entries["normalised"] = True
    if config.nms:
        entries["nms"] = {name: getattr(config.nms, name) for name in ("conf", "iou", "max_det")}
    elif config.layout != "yolov5" and not config.raw:
        entries["layout"] = config.layout
    if config.raw:
        entries["maps"] = [list(output_map.parts) for output_map in config.output_maps(head)]
    return entries


def graph_metadata(network: Network, config: ExportConfig) -> dict[str, Any]:
    """Return the graph's metadata: YOLOv5's two entries, then ours as text, then any that ultralytics reads."""
    head = network.head
    entries: dict[str, Any] = {
        "stride": int(network.largest_stride or _DEFAULT_STRIDE),
        "names": dict(enumerate(network.names)),
    }
    if network.trained_size:
        entries[trained_size.KEY] = str(network.trained_size)
    if head.task != "unknown":
        entries["values"] = config.output_values(head)
    if config.pixels:
        entries["input"] = str(config.pixels)
    if head.is_detector:
        for key, value in decoding_metadata(network, config).items():
            entries[key] = json.dumps(value)
    if config.is_for_ultralytics and not config.pixels:  # that package feeds only its own kind of pixels
        entries.update(task=head.task, batch=config.batch, imgsz=list(config.size), channels=network.channels)
    if config.is_for_ultralytics:
        entries["args"] = {"batch": config.batch, "dynamic": config.dynamic, "nms": bool(config.nms)}
    if config.nms:
        entries["args"].update(decoding_metadata(network, config)["nms"])
    return entries


def set_metadata(model: Any, network: Network, config: ExportConfig) -> None:
    """Give an `onnx.ModelProto` the metadata for this config, in place of any that it has."""
    entries = {key: str(value) for key, value in graph_metadata(network, config).items()}
    dependencies.import_onnx().helper.set_model_props(model, entries)


def _find_output_ranks(network: Network, config: ExportConfig, images: Tensor) -> list[int]:
    """Return the number of dimensions of each output. A fork that does its own decoding is run to find out."""
    head = network.head
    prototypes = [_MAP_RANK] if head.masks else []
    if config.raw:
        map_count = head.levels * len(config.output_maps(head))
        return [_MAP_RANK] * map_count + prototypes
    if not network.describe_non_stock():
        return [_ROWS_RANK if head.is_detector else _LOGITS_RANK, *prototypes]
    height, width = config.size
    with catch_model_errors(
        f"The model cannot be run at {width}×{height}", f"Pass the {flag('--imgsz')} that it takes."
    ):
        module = TracedModel(network, config).eval()
        return [output.ndim for output in module(images)]


def _name_dynamic_axes(network: Network, config: ExportConfig, output_ranks: Mapping[str, int]) -> _DynamicAxes:
    """Return `dynamic_axes` for torch's exporter: the batch, and every axis that follows the image size."""
    head = network.head
    height_axis = 1 if "nhwc" in config.pixels else 2
    candidate_axis = 2 if config.is_for_ultralytics else 1
    prototypes_name = list(output_ranks)[-1] if head.masks and output_ranks else None
    axes = {_INPUT_NAME: {0: "batch", height_axis: "height", height_axis + 1: "width"}}
    for name, rank in output_ranks.items():
        axes[name] = {0: "batch"}
        if rank == _ROWS_RANK:
            axes[name][candidate_axis] = "anchors" if name == "output0" else f"{name}_rows"
        elif rank >= _MAP_RANK:
            label = "mask" if name == prototypes_name else name
            axes[name].update({2: f"{label}_height", 3: f"{label}_width"})
    return axes


def _export_error(cause: BaseException, network: Network, config: ExportConfig) -> RequestError:
    """Return the error for a model that torch cannot export, with the options that may help."""
    remedies = []
    if config.opset < OPSETS[-1]:
        remedies.append(flag("--opset", OPSETS[-1] if config.opset >= DEFAULT_OPSET else DEFAULT_OPSET))
    if network.head.fork_probe and not config.raw:
        remedies.append(f"{flag('--raw-heads', True)}, which leaves out the fork's own decoding")
    if config.dynamic:
        remedies.append(f"a fixed size in place of {flag('--dynamic', True)}")
    advice = f"Try {'; or '.join(remedies)}." if remedies else "Write that call in another way."
    return RequestError(f"The model cannot be written in opset {config.opset} ({first_line(cause)}). {advice}")


def _trace(
    network: Network, config: ExportConfig, images: Tensor, output_names: list[str], dynamic_axes: _DynamicAxes
) -> _Trace:
    """Run torch's exporter. Raises RequestError if it cannot write a valid graph."""
    module = TracedModel(network, config).eval()
    output_shapes: list[list[int]] = []

    def record_shapes(_module: Any, _inputs: Any, outputs: Sequence[Tensor]) -> None:
        output_shapes.extend(list(map(int, output.shape)) for output in outputs)

    module.register_forward_hook(record_shapes)
    buffer: Any = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # verifying the result settles what the tracer warns of
        try:
            # The TorchScript exporter: unlike the dynamo one, it writes the old opsets that NPU toolchains take.
            torch.onnx.export(
                module,
                (images,),
                buffer,
                input_names=[_INPUT_NAME],
                output_names=output_names,
                dynamic_axes=dynamic_axes or None,
                opset_version=config.opset,
                dynamo=False,
            )
        except (RuntimeError, ValueError, TypeError) as error:
            raise _export_error(error, network, config) from error
    serialised = buffer.getvalue()
    if network.describe_non_stock():  # torch can write a fork's code as a graph that is not valid
        onnx = dependencies.import_onnx()
        try:
            onnx.checker.check_model(serialised, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise _export_error(error, network, config) from error
    return _Trace(serialised, output_shapes)


def _declare_static_sizes(graph: Any, output_shapes: Sequence[Sequence[int]], dynamic_axes: _DynamicAxes) -> None:
    """Give every output axis that is not dynamic its size. The exporter leaves some of them symbolic."""
    for output, shape in zip(graph.output, output_shapes, strict=True):
        for axis, dimension in enumerate(output.type.tensor_type.shape.dim):
            if axis not in dynamic_axes.get(output.name, ()):
                dimension.dim_value = shape[axis]


@torch.no_grad()
def build_onnx_model(network: Network, config: ExportConfig) -> Any:
    """Trace a copy of the network, and return it as an `onnx.ModelProto` that is not yet verified, and has no NMS."""
    onnx = dependencies.import_onnx()
    images = make_example_input(config.pixels, config.batch, network.channels, config.size)
    ranks = _find_output_ranks(network, config, images)
    output_ranks = {f"output{number}": rank for number, rank in enumerate(ranks)}
    dynamic_axes = _name_dynamic_axes(network, config, output_ranks) if config.dynamic else {}
    trace = _trace(network, config, images, list(output_ranks), dynamic_axes)
    model = onnx.load_model_from_string(trace.serialised)
    _declare_static_sizes(model.graph, trace.output_shapes, dynamic_axes)
    if not config.dynamic:
        fold_constants(model)
        onnx_passes.fuse_pads_into_convs(model)
    # Without TracedModel's own attribute, the names are those of YOLOv5's export, at which vendors' recipes cut.
    # Nodes outside the layers keep it, since they would otherwise share names with those of the preprocessing.
    onnx_passes.replace_name_prefix(model.graph, "/network/model.", "/model.")
    onnx_passes.replace_name_prefix(model.graph, "network.model.", "model.")
    if config.half:  # stem weights that were divided by 255 are too small for fp16
        onnx_passes.to_fp16(model, "0-255" in config.pixels, config.keeps_fp32_interface)
    set_metadata(model, network, replace(config, nms=None))
    return model
