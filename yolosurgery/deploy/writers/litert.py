"""Writing a .tflite file."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch

from yolosurgery.deploy.tflite import flatbuffer, nms
from yolosurgery.deploy.tflite.builder import build_graph
from yolosurgery.deploy.tflite.graph import Graph, Tensor
from yolosurgery.deploy.tflite.quantiser import Quantiser
from yolosurgery.deploy.translation import UnsupportedOperator
from yolosurgery.deploy.writers.base import LayerFilter, Writer
from yolosurgery.model import history
from yolosurgery.options import ExportOptions
from yolosurgery.results import NmsSettings
from yolosurgery.safety import dependencies

_FLOAT_INTERFACE_NOTE = (
    "Its output is in floats, where YOLOv5's own INT8 files have uint8, since 8 bits are too coarse for decoded boxes. "
    "detect.py reads either. In an app that has a switch for quantised models, leave that off."
)
_ONNX2TF_ROUTE = (
    "onnx2tf knows more operators. Export to .onnx for litert, run `onnx2tf -i MODEL.onnx -o FOLDER -osd` in an "
    "environment of its own, and check its file with `yolosurgery verify`."
)


class LiteRtWriter(Writer):
    """Writes a graph that takes its images with their channels last, as YOLOv5's own TFLite files do."""

    requantises_quickly = True

    @classmethod
    def require_packages(cls, options: ExportOptions) -> None:
        dependencies.require_extra("litert", "onnx", "ai_edge_litert")

    @cached_property
    def _graph(self) -> Graph:
        config = self.config
        image = Tensor((config.batch, *config.size, self.channels), "uint8" if "uint8" in config.pixels else "float32")
        try:
            return build_graph(self.model, image, "nhwc" in config.pixels, config.raw or config.is_for_ultralytics)
        except UnsupportedOperator as operator:
            raise self.unsupported(operator, _ONNX2TF_ROUTE) from operator

    def _write_graph(self, graph: Graph) -> None:
        self._without_nms = graph
        self._save(graph)

    def _save(self, graph: Graph) -> None:
        self._flatbuffer = flatbuffer.serialise(graph)
        self._save_with_metadata(self.metadata)

    def _save_with_metadata(self, metadata: dict[str, Any]) -> None:
        self.path.write_bytes(flatbuffer.with_metadata(self._flatbuffer, metadata, self.config.is_for_ultralytics))

    def _store_history(self, text: str) -> None:
        self._save_with_metadata({**self.metadata, history.KEY: text})

    def _write_with_nms(self, settings: NmsSettings) -> None:
        self._save(nms.add_nms(self._without_nms, self.network.head.classes or 0, settings))

    def write(self) -> None:
        graph = self._graph
        if self.options.half:  # stem weights that were divided by 255 are too small for fp16
            graph = flatbuffer.with_fp16_weights(graph, keeps_fp32_stem="0-255" in self.config.pixels)
        self._write_graph(graph)

    def calibrate(self, images: Iterable[torch.Tensor]) -> None:
        self.write()
        preprocess = self.open().preprocess
        full_range = preprocess(self.full_range_image())
        self._quantiser = Quantiser(self._graph, map(preprocess, images), full_range, self._is_all_int8)

    @property
    def _is_all_int8(self) -> bool:
        """Whether the INT8 file is integer throughout, which one with raw heads or for an NPU is."""
        return self.config.raw or bool(self.options.for_)

    @property
    def quantisable_layers(self) -> list[int]:
        return self._quantiser.quantisable_layers

    def write_int8(self, takes_layer: LayerFilter) -> None:
        head = self.network.head
        # The boxes' convolutions are narrow, so floats cost little time there, and save half of the mAP that is lost.
        has_float_boxes = self.config.split and not self._is_all_int8
        box_channels = head.candidates_per_cell * head.columns["box"] if has_float_boxes else None
        self._write_graph(self._quantiser.quantise(takes_layer, box_channels))
        self.notes = [_FLOAT_INTERFACE_NOTE] if self.config.normalised and self.config.layout == "yolov5" else []
