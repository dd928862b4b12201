"""Models of our own small fork, in `fork/`. Its classes are never left importable."""

import shutil
import sys
import textwrap
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path

import torch

import yolosurgery
from tests import tiny
from yolosurgery.commands.demo import seed_weights
from yolosurgery.model.network import Network
from yolosurgery.nn.block import class_name
from yolosurgery.nn.phases import STOCK_ORDER, PhaseOrder
from yolosurgery.nn.standin import StandIn

FOLDER = Path(__file__).with_name("fork")
ORDER = PhaseOrder(((0, 0), (0, 1), (1, 0), (1, 1)), by_channel=True)
ROWS = [
    [-1, 1, "Focus", [16, 3]],
    [-1, 1, "Conv", [16, 3, 2]],
    [-1, 1, "Conv", [16, 3, 2]],
    [-1, 1, "Stage", [16]],
    [-1, 1, "Conv", [16, 3, 2]],
    [-1, 1, "Attention", []],
    [-1, 1, "nn.Upsample", ["None", 2, "nearest"]],
    [[-1, 3], 1, "Fusion", [2]],
    [-1, 1, "Branches", []],
]
AS_STOCK = {5: [-1, 1, "SPPF", [16, 5]], 7: [[-1, 3], 1, "Concat", [1]], 8: [-1, 1, "Stage", [16, False]]}


@cache
def _modules():
    sys.path.insert(0, str(FOLDER))
    writes = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        import_module("models.yolo")
    finally:
        sys.path.remove(str(FOLDER))
        sys.dont_write_bytecode = writes
    return {name: sys.modules.pop(name) for name in ("models", "models.common", "models.yolo")}


@contextmanager
def importable():
    sys.modules.update(_modules())
    try:
        yield
    finally:
        for name in _modules():
            del sys.modules[name]


def cls(name):
    return getattr(_modules()["models.yolo"], name, None) or getattr(_modules()["models.common"], name)


def model(head="Detect", root="Model", replace=None):
    rows = [(replace or {}).get(index, row) for index, row in enumerate(ROWS)]
    config = tiny.config(backbone=rows, head=[[[8, 5], 1, head, ["nc", "anchors"]]])
    live = seed_weights(Network(cls(root)(config))).root
    live.names = ["cat", "dog", "bird"]
    return live.requires_grad_(False)


def of_trained(path):
    """A trained yolov5n in the fork's classes: with its Focus, and with a head that is not stock's."""
    live = yolosurgery.load(path).model.float()
    yolosurgery.rewrite(live, stem="focus", optimizer=None)
    stem = live.model[0].conv.conv.weight
    stem.data = ORDER.space_to_depth(STOCK_ORDER.depth_to_space(stem.data))
    for part in live.modules():
        if isinstance(part, StandIn):
            part.__class__ = cls(
                {"C3": "Stage", "Detect": "Pose", "DetectionModel": "Model"}.get(class_name(part), class_name(part))
            )
        if class_name(part) == "Conv":
            part.inputs = part.conv.in_channels
    head = live.model[-1]
    generator = torch.Generator().manual_seed(0)
    for conv in head.m:
        for tensor in conv.parameters():
            by_anchor = tensor.data.unflatten(0, (head.na, -1))
            tensor.data = torch.cat([by_anchor, by_anchor[:, :4] * torch.rand(1, generator=generator)], 1).flatten(0, 1)
        conv.out_channels = len(conv.weight)
    head.no = head.no + 4
    head.gains = torch.nn.ParameterList(torch.ones(1, len(conv.weight), 1, 1) for _ in head.m)
    return live.eval().requires_grad_(False)


def save(live, path, **entries):
    """As the fork itself would."""
    with importable():
        torch.save({"epoch": -1, "model": live, "optimizer": None, **entries}, path)
    return path


def load(path):
    with importable():
        return torch.load(path, weights_only=False)["model"].float().eval()


def rows(live, size=(64, 96)):
    with torch.no_grad():
        return live(tiny.images(size=size))[0]


def altered(folder, addition):
    """A copy of the fork, with more code at the end of its common.py."""
    shutil.copytree(FOLDER, folder)
    with open(folder / "models" / "common.py", "a") as stream:
        stream.write(textwrap.dedent(addition))
    return folder
