"""The layouts that other exporters give YOLOv5's decoded rows, written apart from the product's."""

import functools

import onnx
import torch
import torchvision

from tests import graphs

CLASS_SHIFT = 4096  # pixels


def corners_of(rows):
    centres, sizes = rows[..., :2], rows[..., 2:4]
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def confidences_of(rows):
    return rows[..., 4:5] * rows[..., 5:]


def transposed(rows):
    return [torch.cat([rows[..., :4], confidences_of(rows)], 2).transpose(1, 2)]


def corners(rows):
    return [torch.cat([corners_of(rows), rows[..., 4:]], 2)]


def best_class_apart(rows):
    """As DeepStream-Yolo's older exporter writes it, with a centre and a size."""
    scores, labels = confidences_of(rows).max(2, keepdim=True)
    return [rows[..., :4], scores, labels.float()]


def best_class(rows):
    return [torch.cat([corners_of(rows), *best_class_apart(rows)[1:]], 2)]


def variable_rows(rows, conf=0.25, iou=0.45, max_det=300, agnostic=False):
    table = best_class(rows)[0][0]
    table = table[table[:, 4] > conf]
    shifted = table[:, :4] + table[:, 5:] * (0 if agnostic else CLASS_SHIFT)
    return [table[torchvision.ops.nms(shifted, table[:, 4], iou)[:max_det]]]


def padded_rows(rows, max_det=300, **settings):
    (table,) = variable_rows(rows, max_det=max_det, **settings)
    return [torch.cat([table, torch.zeros(max_det, 6)])[None, :max_det]]


def indexed_rows(rows, **settings):
    """As YOLOv7's exporter writes it: the image's number, the corners, the class and then the score."""
    (table,) = variable_rows(rows, **settings)
    return [torch.cat([table[:, :1] * 0, table[:, :4], table[:, 5:], table[:, 4:5]], 1)]


def three_outputs(rows, **settings):
    """As yolort writes them: the scores, the labels and the boxes."""
    (table,) = variable_rows(rows, **settings)
    return [table[:, 4], table[:, 5].long(), table[:, :4]]


def _in_fp32(ending):
    return lambda outputs: ending(outputs[0].float())


def _with_nms(ending, model, **settings):
    model = graphs.with_ending(model, _in_fp32(functools.partial(ending, **settings)))
    for output in model.graph.output:  # the trace saw no detections
        output.type.tensor_type.ClearField("shape")
    return model


def with_efficient_nms(model, conf=0.25, iou=0.45, max_det=100, agnostic=False):
    model = graphs.with_ending(model, _in_fp32(lambda rows: [rows[..., :4], confidences_of(rows)]))
    graph = model.graph
    outputs = ["num_dets", "det_boxes", "det_scores", "det_classes"]
    attributes = {"score_threshold": conf, "iou_threshold": iou, "max_output_boxes": max_det, "box_coding": 1}
    inputs = [output.name for output in graph.output]
    plugin = onnx.helper.make_node(
        "EfficientNMS_TRT", inputs, outputs, domain="TRT", class_agnostic=int(agnostic), **attributes
    )
    graph.node.append(plugin)
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    model.opset_import.append(onnx.helper.make_opsetid("TRT", 1))
    return model


# Each takes decoded rows, and gives a list of outputs.
EVERY_CANDIDATE = {
    "ultralytics": transposed,
    "corners": corners,
    "best class": best_class,
    "best class, in three outputs": best_class_apart,
}
# Each takes an ONNX model that gives decoded rows, and any of `conf`, `iou`, `max_det` and `agnostic`.
AFTER_NMS = {
    "NMS as padded rows": functools.partial(_with_nms, padded_rows),
    "NMS as rows of variable length": functools.partial(_with_nms, variable_rows),
    "NMS in three outputs": functools.partial(_with_nms, three_outputs),
    "EfficientNMS": with_efficient_nms,
}
