"""ONNX files as other people's tools make them: in each precision, and with any ending after the raw heads."""

import copy
import io
import logging
import warnings

import onnx
import torch
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.onnx_writer import build_onnx_model
from yolosurgery.model.network import Network

PRECISIONS = ("fp32", "fp16", "int8 dynamic", "int8 static")


def exported(model, path, size=(64, 64), **form):
    """Our own graph of a model, unchecked."""
    onnx.save(graph := build_onnx_model(Network(model), ExportConfig(size, **form)), path)
    return graph


def quantised(path, output, calibration=None, **options):
    """Static and per channel with `calibration`, a list of input batches; else dynamic."""
    logging.disable(logging.WARNING)
    try:
        if calibration is None:
            quantization.quantize_dynamic(path, output, weight_type=quantization.QuantType.QUInt8, **options)
        else:
            feeds = ({"images": batch.numpy()} for batch in calibration)
            reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})
            quantization.quantize_static(path, output, reader(), **{"per_channel": True, **options})
    finally:
        logging.disable(logging.NOTSET)
    return onnx.load(output)


def halved(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return convert_float_to_float16(copy.deepcopy(model))


def traced(function, examples, names):
    module = torch.nn.Module()
    buffer = io.BytesIO()
    module.forward = function
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, tuple(examples), buffer, input_names=names, opset_version=17, dynamo=False)
    return onnx.load_model_from_string(buffer.getvalue())


def _zeros(value):
    tensor_type = value.type.tensor_type
    dtype = torch.float16 if tensor_type.elem_type == onnx.TensorProto.FLOAT16 else torch.float32
    return torch.zeros([dimension.dim_value for dimension in tensor_type.shape.dim], dtype=dtype)


def with_metadata(model, keys=("stride", "names"), **entries):
    """Only these keys are kept. The default is what YOLOv5's own export writes."""
    kept = {entry.key: entry.value for entry in model.metadata_props if entry.key in keys}
    onnx.helper.set_model_props(model, {**kept, **{key: str(value) for key, value in entries.items()}})
    return model


def with_free_size(model):
    """The graph only declares that it takes any height and width."""
    for dimension, name in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], ("height", "width"), strict=True):
        dimension.dim_param = name
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]
    return model


def with_ending(model, ending):
    """`ending` takes the model's outputs as a list, and gives a list of new ones."""
    model = copy.deepcopy(model)
    graph = model.graph
    names = [output.name for output in model.graph.output]
    tail = traced(lambda *outputs: [part + 0 for part in ending(list(outputs))], map(_zeros, graph.output), names)
    prefix = f"ending{len(graph.node)}/"  # a model may get several
    tail = onnx.compose.add_prefix_graph(tail.graph, prefix)
    graph.node.extend(onnx.helper.make_node("Identity", [name], [prefix + name]) for name in names)
    graph.node.extend(tail.node)
    graph.initializer.extend(tail.initializer)
    del graph.output[:]
    graph.output.extend(tail.output)
    return model


def with_input(model, example, beginning):
    """The model takes inputs like `example`, and `beginning` makes its own from them."""
    model = copy.deepcopy(model)
    graph = model.graph
    front = onnx.compose.add_prefix_graph(traced(beginning, [example], ["x"]).graph, "beginning/")
    nodes = [*front.node, onnx.helper.make_node("Identity", [front.output[0].name], ["images"]), *graph.node]
    nodes = copy.deepcopy(nodes)
    del graph.node[:], graph.input[:]
    graph.node.extend(nodes)
    graph.input.extend(front.input)
    graph.initializer.extend(front.initializer)
    return model


def by_anchor(raw, anchors=3):
    """A raw head as (batch, anchors, height, width, columns)."""
    _, channels, height, width = map(int, raw.shape)
    return raw.reshape(-1, anchors, channels // anchors, height, width).permute(0, 1, 3, 4, 2)


def rows_of(levels):
    return torch.cat([level.flatten(1, 3) for level in levels], 1)


def decoded_level(raw, stride, anchors, masks=0, offset=-0.5, reach=2.0, transposed_grid=False):
    """YOLOv5's decoding, written apart from the product's."""
    values = by_anchor(raw, len(anchors))
    height = int(values.shape[2])
    width = int(values.shape[3])
    end = int(values.shape[4]) - masks
    grid = torch.tensor([[[y, x] if transposed_grid else [x, y] for x in range(width)] for y in range(height)])
    chances = values[..., :end].sigmoid()
    centres = (reach * chances[..., :2] + (grid + offset).float()) * stride
    sizes = (2 * chances[..., 2:4]) ** 2 * anchors.view(-1, 1, 1, 2)
    return torch.cat([centres, sizes, chances[..., 4:], *([values[..., end:]] if masks else [])], 4)
