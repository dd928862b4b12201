"""Faults to plant in a rewrite, or in a copy of a real checkpoint."""

import torch

from yolosurgery.model.copies import clone
from yolosurgery.rewrites import stem


def plant_in_stem(monkeypatch, fault, only_call=None):
    build = stem._build
    calls = []

    def faulty(*arguments):
        (layer,) = build(*arguments)
        calls.append(layer)
        if only_call in (None, len(calls)):
            layer.bn = clone(layer.bn)
            with torch.no_grad():
                fault(layer)
        return [layer]

    monkeypatch.setattr(stem, "_build", faulty)


def swap_phases(layer):
    weight = layer.conv.weight
    weight[..., 1::2, ::2], weight[..., ::2, 1::2] = weight[..., ::2, 1::2].clone(), weight[..., 1::2, ::2].clone()


def bgr(model):
    weight = model.model[0].conv.weight
    weight.copy_(weight.flip(1))


def missing_255(model):
    model.float().model[0].conv.weight.mul_(255)


def wrong_eps(model):
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eps = 1e-5


def default_anchors(model):
    head = model.model[-1]
    head.anchors = torch.tensor(model.yaml["anchors"]).view(3, 3, 2).to(head.anchors) / head.stride.view(3, 1, 1)


def permuted_names(model):
    model.names = [model.names[1], model.names[0], *model.names[2:]]


# The fault, the checkpoint that it goes into, and the words that must point at it.
FAULTS = {
    "swapped Focus phases": (lambda m: swap_phases(m.model[0]), "v61_coco_yolov5n", "Focus phases 1 and 2 swapped"),
    "BGR for RGB": (bgr, "v61_coco_yolov5n", "BGR for RGB"),
    "a missing /255": (missing_255, "v61_coco_yolov5n", "a /255 is missing"),
    "wrong BatchNorm eps": (wrong_eps, "v61_coco_yolov5n", "BatchNorm eps of 1e-05"),
    "default anchors": (default_anchors, "user_windows_n", "The anchors differ"),
    "permuted class names": (permuted_names, "v61_coco_yolov5n", "the same names in another order"),
    "one channel in the neck": (
        lambda m: m.model[20].cv3.conv.weight[7].mul_(1.05),
        "v61_coco_yolov5n",
        "first layer that diverges is layer 20 (C3)",
    ),
    "NaN weights": (lambda m: m.model[13].cv1.conv.weight[0].fill_(torch.nan), "v61_coco_yolov5n", "B has NaN"),
}
