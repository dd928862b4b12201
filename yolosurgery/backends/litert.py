"""A .tflite file as a runner, on LiteRT."""

import ast
import json
import zipfile
from collections import Counter
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends.graph_metadata import as_metadata, yaml_beside
from yolosurgery.backends.graph_runner import (
    SATURATING_LOGIT,
    Arrays,
    GraphRunner,
    Node,
    Overrides,
    in_natural_order,
    last_convolutions,
    task_of,
)
from yolosurgery.backends.preprocessing import ImageInput
from yolosurgery.backends.runner import Kernel, Output
from yolosurgery.errors import InputError, first_line
from yolosurgery.results import Precision, TensorInfo
from yolosurgery.safety import dependencies, files, limits

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")


def _packed_metadata(path: Path) -> dict[str, str]:
    """YOLOv5 appends a zip archive with a Python literal in it, and ultralytics one with JSON."""
    if not zipfile.is_zipfile(path):
        return {}
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.filename.endswith(("meta.txt", "metadata.json")):
                    limits.enforce(entry.file_size, limits.YAML_BYTES * 4, "the length of its metadata")
                    parse: Any = json.loads if entry.filename.endswith(".json") else ast.literal_eval
                    return as_metadata(parse(archive.read(entry).decode()))
    except (zipfile.BadZipFile, ValueError, SyntaxError, TypeError, RecursionError) as error:
        raise InputError("the metadata that is packed with it is damaged. Convert it again.") from error
    return {}


def _described(name: str, details: dict[str, Any]) -> TensorInfo:
    scale, zero_point = details["quantization"]
    quantisation = (float(scale), int(zero_point)) if scale else ()
    return TensorInfo(name, details["shape"].tolist(), np.dtype(details["dtype"]).name, *quantisation)


def _values(interpreter: Any, details: dict[str, Any]) -> np.ndarray:
    array, (scale, zero_point) = interpreter.get_tensor(details["index"]), details["quantization"]
    return (array.astype(np.float32) - zero_point) * np.float32(scale) if scale else array


class LiteRunner(GraphRunner):
    runtime = "LiteRT"

    def __init__(self, path: files.PathLike, overrides: Overrides) -> None:
        self._library = dependencies.litert()
        with files.reading(path) as self._path:
            self._interpreter = self._opened(keeps_tensors=False)
            self._tensors = {details["index"]: details for details in self._interpreter.get_tensor_details()}
            operators = [op for op in self._interpreter._get_ops_details() if op["op_name"] != "DELEGATE"]
            self._nodes = [
                Node("Conv" if op["op_name"] in _CONVOLUTIONS else op["op_name"], op["inputs"], op["outputs"])
                for op in operators
            ]
            self.operators, self._outputs = Counter(op["op_name"] for op in operators), self._named_outputs()
            self.outputs = [_described(name, details) for name, details in self._outputs.items()]
            raw_metadata = _packed_metadata(self._path) or yaml_beside(self._path)
            inputs = [_described(details["name"], details) for details in self._interpreter.get_input_details()]
            image = ImageInput.of(inputs, self._find_pixels(self._path, raw_metadata, overrides))
            self._adopt(image, task_of(image, self.outputs), raw_metadata)
        self.metadata = replace(self.metadata, may_give_normalised_boxes=True)
        self._identify(self._path, "tflite", self._precision())

    def _opened(self, keeps_tensors: bool) -> Any:
        """The fast kernels work in memory of their own, so the plain ones are for looking inside."""
        resolvers = self._library.OpResolverType
        try:
            interpreter = self._library.Interpreter(
                model_content=self._path.read_bytes(),
                num_threads=torch.get_num_threads(),
                experimental_preserve_all_tensors=keeps_tensors,
                experimental_op_resolver_type=resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
                if keeps_tensors
                else resolvers.AUTO,
            )
            interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"LiteRT cannot load it ({first_line(error)}). Name a whole .tflite file, from before any compiler "
                "for an NPU such as Vela or the Edge TPU's."
            ) from error
        return interpreter

    def _named_outputs(self) -> dict[str, dict[str, Any]]:
        """By their names in the signature, if there is one: those are the ONNX graph's."""
        keys = list(self._interpreter.get_signature_list())
        named = {details["name"]: details for details in self._interpreter.get_output_details()}
        if len(keys) == 1:
            named = self._interpreter.get_signature_runner(keys[0]).get_output_details()
        return {name: named[name] for name in in_natural_order(named)}

    def _stored(self, index: int) -> int:
        """The tensor that holds a convolution's weights or bias, which may be widened on its way there."""
        return next((n.input[0] for n in self._nodes if n.op_type == "DEQUANTIZE" and index in n.output), index)

    def _kernel_tensors(self) -> list[dict[str, Any]]:
        return [self._tensors[self._stored(node.input[1])] for node in self._nodes if node.op_type == "Conv"]

    def _precision(self) -> Precision:
        types = {np.dtype(details["dtype"]) for details in self._kernel_tensors()}
        return "int8" if any(dtype.kind != "f" for dtype in types) else "fp16" if np.dtype("f2") in types else "fp32"

    def _infer(self, interpreter: Any, inner: list[int], batch: np.ndarray) -> tuple[Arrays, dict[int, np.ndarray]]:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], batch)
        interpreter.invoke()
        maps = (_values(interpreter, self._tensors[index]).transpose(0, 3, 1, 2) for index in inner)
        return {name: _values(interpreter, details) for name, details in self._outputs.items()}, dict(enumerate(maps))

    def infer(self, batch: np.ndarray) -> tuple[Arrays, dict[int, np.ndarray]]:
        return self._infer(self._interpreter, [], batch)

    @cached_property
    def _opened_up(self) -> Any:
        return self._opened(keeps_tensors=True)

    def run_with_conv_inputs(self, images: Tensor) -> Output:
        unpadded = {node.output[0]: node.input[0] for node in self._nodes if node.op_type in ("PAD", "PADV2")}
        read = (unpadded.get(node.input[0], node.input[0]) for node in self._nodes if node.op_type == "Conv")
        return self._run(partial(self._infer, self._opened_up, list(dict.fromkeys(read))), images)

    def kernels(self) -> list[Kernel]:
        kernels = []
        for details in self._kernel_tensors():
            quantisation = details["quantization_parameters"]
            if len(quantisation["scales"]) and quantisation["quantized_dimension"] == 0:
                step, zero = (torch.tensor(quantisation[key]).view(-1, 1, 1, 1) for key in ("scales", "zero_points"))
                levels = torch.tensor(self._opened_up.get_tensor(details["index"])).permute(0, 3, 1, 2)
                kernels.append(Kernel((levels - zero) * step, step))
        return kernels

    def run_saturated(self, images: Tensor) -> Output | None:
        interpreter = self._opened(keeps_tensors=True)
        for node in last_convolutions(self._nodes):
            if len(node.input) < 3 or node.input[2] < 0:
                return None
            bias = self._tensors[self._stored(node.input[2])]
            loud = (
                SATURATING_LOGIT / bias["quantization_parameters"]["scales"]
                if np.dtype(bias["dtype"]).kind != "f"
                else SATURATING_LOGIT
            )
            interpreter.set_tensor(bias["index"], np.full(bias["shape"], np.minimum(loud, 1 << 30), bias["dtype"]))
        return self._run(partial(self._infer, interpreter, []), images)
