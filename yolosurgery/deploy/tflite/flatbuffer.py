"""Packing a graph as a .tflite file, with the schema that comes with LiteRT."""

import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from yolosurgery.deploy.tflite.graph import CONVOLUTIONS, WEIGHT_SLOT, Graph, Operator, Tensor
from yolosurgery.safety import dependencies

INPUT_NAME = "images"
_SCHEMA_VERSION = 3
_BUFFER_ALIGNMENT = 16  # the schema asks for it, and microcontrollers need it
_MAX_OLD_OPCODE = 127  # old runtimes read the opcode from a field of one byte
# The table in the schema that holds each operator's options.
_OPTIONS_TABLES = {
    "CONV_2D": "Conv2DOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "TRANSPOSE_CONV": "TransposeConvOptions",
    "RESIZE_NEAREST_NEIGHBOR": "ResizeNearestNeighborOptions",
    "RESIZE_BILINEAR": "ResizeBilinearOptions",
    "CONCATENATION": "ConcatenationOptions",
    "STRIDED_SLICE": "StridedSliceOptions",
    "LEAKY_RELU": "LeakyReluOptions",
    "ARG_MAX": "ArgMaxOptions",
    "GATHER": "GatherOptions",
    "SOFTMAX": "SoftmaxOptions",
    "BATCH_MATMUL": "BatchMatMulOptions",
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), "Pool2DOptions"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX"), "ReducerOptions"),
    **{name: f"{name.title()}Options" for name in ("ADD", "SUB", "MUL", "DIV")},
}


def _operator_version(operator: Operator) -> int:
    """Return the version that the operator needs, so that a runtime which is too old refuses it by name."""
    dtype = operator.inputs[0].dtype
    if operator.op_type == "CONV_2D" and operator.inputs[0].shape[3] != operator.inputs[WEIGHT_SLOT].shape[3]:
        return 6  # it has groups
    if operator.op_type == "TRANSPOSE_CONV" or operator.options.get("halfPixelCenters") or dtype == "float16":
        return 3
    if dtype != "int8" or operator.op_type in ("RESHAPE", "QUANTIZE", "HARD_SWISH"):
        return 1
    return 3 if operator.op_type in CONVOLUTIONS else 2


class _Packer:
    """Builds the schema's objects for one graph."""

    def __init__(self, graph: Graph) -> None:
        self._schema = schema = dependencies.require("ai_edge_litert.schema_py_generated", dependencies.LITERT_INSTALL)
        self._names = {**{tensor: name for name, tensor in graph.outputs.items()}, graph.input: INPUT_NAME}
        self._tensor_indices: dict[Tensor, int] = {}
        self._opcode_indices: dict[tuple[str, int], int] = {}
        self._subgraph = schema.SubGraphT(name="main", tensors=[])
        self.model = schema.ModelT(version=_SCHEMA_VERSION, description="yolosurgery", subgraphs=[self._subgraph])
        self.model.buffers = [schema.BufferT()]  # the first is always empty, for the activations
        self.model.operatorCodes = []

        self._subgraph.inputs = [self._index_of(graph.input)]
        self._subgraph.operators = [self._pack_operator(operator) for operator in graph.operators]
        self._subgraph.outputs = [self._index_of(tensor) for tensor in graph.outputs.values()]
        inputs = [schema.TensorMapT(INPUT_NAME, self._index_of(graph.input))]
        outputs = [schema.TensorMapT(name, self._index_of(tensor)) for name, tensor in graph.outputs.items()]
        self.model.signatureDefs = [schema.SignatureDefT(inputs, outputs, "serving_default")]

    def _add_buffer(self, data: np.ndarray) -> int:
        buffer = self._schema.BufferT(np.frombuffer(data.tobytes(), np.uint8))
        pack = buffer.Pack

        def pack_aligned(builder: Any) -> Any:
            builder.Prep(_BUFFER_ALIGNMENT, data.nbytes)
            return pack(builder)

        buffer.Pack = pack_aligned
        self.model.buffers.append(buffer)
        return len(self.model.buffers) - 1

    def _index_of(self, tensor: Tensor) -> int:
        if tensor not in self._tensor_indices:
            index = self._tensor_indices[tensor] = len(self._tensor_indices)
            packed = self._schema.TensorT(
                shape=list(tensor.shape),
                type=getattr(self._schema.TensorType, tensor.dtype.upper()),
                buffer=0 if tensor.data is None else self._add_buffer(tensor.data),
                name=self._names.get(tensor, f"t{index}"),
            )
            if parameters := tensor.quantisation:
                packed.quantization = self._schema.QuantizationParametersT(
                    scale=np.array(parameters.scales, np.float32),
                    zeroPoint=np.full(len(parameters.scales), parameters.zero_point, np.int64),
                    quantizedDimension=parameters.axis,
                )
            self._subgraph.tensors.append(packed)
        return self._tensor_indices[tensor]

    def _pack_operator(self, operator: Operator) -> Any:
        schema = self._schema
        version = _operator_version(operator)
        if (operator.op_type, version) not in self._opcode_indices:
            self._opcode_indices[operator.op_type, version] = len(self._opcode_indices)
            code = getattr(schema.BuiltinOperator, operator.op_type)
            self.model.operatorCodes.append(
                schema.OperatorCodeT(
                    deprecatedBuiltinCode=min(code, _MAX_OLD_OPCODE), version=version, builtinCode=code
                )
            )
        packed = schema.OperatorT(
            opcodeIndex=self._opcode_indices[operator.op_type, version],
            inputs=[self._index_of(tensor) for tensor in operator.inputs],
            outputs=[self._index_of(tensor) for tensor in (operator.result, *operator.more_results)],
        )
        if table := _OPTIONS_TABLES.get(operator.op_type):
            packed.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            packed.builtinOptions = getattr(schema, f"{table}T")(**operator.options)
        return packed


def with_fp16_weights(graph: Graph, keeps_fp32_stem: bool) -> Graph:
    """Return a graph that stores its convolutions' weights in fp16, as YOLOv5's does. It still computes in fp32."""
    operators = []
    keeps_fp32 = keeps_fp32_stem
    for operator in graph.operators:
        if operator.op_type in (*CONVOLUTIONS, "TRANSPOSE_CONV"):
            inputs = list(operator.inputs)
            for slot, tensor in enumerate(inputs):
                if tensor.data is not None and tensor.dtype == "float32" and not keeps_fp32:
                    inputs[slot] = Tensor(tensor.shape)
                    operators.append(Operator("DEQUANTIZE", [Tensor.constant(tensor.data, "float16")], inputs[slot]))
            operator = replace(operator, inputs=inputs)
            keeps_fp32 = False
        operators.append(operator)
    return replace(graph, operators=operators)


def serialise(graph: Graph) -> bytes:
    """Return the graph as a flatbuffer."""
    model = _Packer(graph).model
    size = sum(len(buffer.data) for buffer in model.buffers[1:])
    builder = dependencies.require("flatbuffers", dependencies.LITERT_INSTALL).Builder(size + (1 << 20))
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def with_metadata(content: bytes, metadata: Mapping[str, Any], for_ultralytics: bool) -> bytes:
    """Append a zip archive with the metadata: as JSON for ultralytics, and as a Python literal for YOLOv5."""
    name, text = ("metadata.json", json.dumps(metadata)) if for_ultralytics else ("meta.txt", ascii(dict(metadata)))
    stream = io.BytesIO(content)
    with zipfile.ZipFile(stream, "a") as archive:
        archive.writestr(zipfile.ZipInfo(name), text)  # ZipInfo has a fixed date
    return stream.getvalue()
