"""NMS in torch, in place of an operator whose runtime is not here: Core ML's, and TensorRT's EfficientNMS plugin."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from yolosurgery.backends import ultralytics_tools as tools
from yolosurgery.backends.graph_runner import Arrays
from yolosurgery.backends.nms import non_max_suppression
from yolosurgery.errors import InputError
from yolosurgery.results import NmsSettings, TensorInfo
from yolosurgery.safety import dependencies

_NO_LIMIT = 30_000  # as many as ultralytics' NMS looks at
_PLUGIN = "EfficientNMS_TRT"
_PLUGIN_ATTRIBUTES = {"score_threshold", "iou_threshold", "max_output_boxes"}  # it has no defaults for these


def emulate_nms(boxes: np.ndarray, scores: np.ndarray, settings: NmsSettings) -> np.ndarray:
    """Return (detections, 6) of corners, score and class index, from centres and sizes and (candidates, classes)."""
    xywh, confidences = (torch.from_numpy(np.array(array, np.float32)) for array in (boxes, scores))
    limit = settings.max_det or _NO_LIMIT
    table, _ = non_max_suppression(
        xywh, confidences, settings.conf, settings.iou, settings.multi_label, limit, settings.agnostic
    )
    return table.numpy()


@dataclass(frozen=True)
class EfficientNms:
    """The plugin at the end of an ONNX graph. It gives a count, the boxes, the scores and the class indices."""

    inputs: Sequence[str]  # the boxes and the scores
    outputs: Sequence[str]
    attributes: dict[str, Any]

    @classmethod
    def cut_from(cls, model: Any) -> "EfficientNms | None":
        """Remove the plugin from an `onnx.ModelProto`, which then gives its inputs. Return None if it has none."""
        graph = model.graph
        node = next((node for node in graph.node if node.op_type == _PLUGIN), None)
        if node is None:
            return None
        helper = dependencies.import_onnx().helper
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        ends_the_graph = len(node.output) == 4 and set(node.output) == {output.name for output in graph.output}
        if not ends_the_graph or len(node.input) != 2 or not attributes.keys() >= _PLUGIN_ATTRIBUTES:
            raise InputError(
                f"its {_PLUGIN} does not simply end the graph, so only TensorRT can run it. Save the engine's outputs, "
                "and verify that folder."
            )
        plugin = cls(list(node.input), list(node.output), attributes)
        graph.node.remove(node)
        del graph.output[:]
        for name in plugin.inputs:
            graph.output.add().name = name
        return plugin

    @property
    def _settings(self) -> NmsSettings:
        attributes = self.attributes
        return NmsSettings(
            conf=min(max(attributes["score_threshold"], 0), 1),
            iou=min(max(attributes["iou_threshold"], 0), 1),
            max_det=min(max(attributes["max_output_boxes"], 1), _NO_LIMIT),
            agnostic=bool(attributes.get("class_agnostic")),
            multi_label=True,
        )

    def describe_outputs(self, batch: int | None) -> list[TensorInfo]:
        """Return the four outputs that TensorRT would give."""
        length = self._settings.max_det
        shapes = [batch, 1], [batch, length, 4], [batch, length], [batch, length]
        return list(map(TensorInfo, self.outputs, shapes, ("int32", "float32", "float32", "int32")))

    def run(self, arrays: Arrays) -> Arrays:
        """Return the plugin's outputs, from those of the graph that it was cut from."""
        boxes, scores = (np.array(arrays[name], np.float32) for name in self.inputs)
        boxes = boxes.reshape(*scores.shape[:2], 4)
        if not self.attributes.get("box_coding"):  # they are corners
            boxes = tools.xyxy_to_xywh(torch.from_numpy(boxes)).numpy()
        if self.attributes.get("score_activation"):
            scores = torch.from_numpy(scores).sigmoid().numpy()
        if (background := self.attributes.get("background_class", -1)) >= 0:
            scores[..., background] = 0

        settings = self._settings
        counts = np.zeros((len(scores), 1), np.int32)
        table = np.zeros((len(scores), settings.max_det or 0, 6), np.float32)
        for index in range(len(scores)):
            detections = emulate_nms(boxes[index], scores[index], settings)
            counts[index] = len(detections)
            table[index, : len(detections)] = detections
        outputs = counts, table[..., :4], table[..., 4], table[..., 5].astype(np.int32)
        return dict(zip(self.outputs, outputs, strict=True))
