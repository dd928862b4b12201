"""Seeded models and data in the form of the shared ones, for a checkout that lacks those. They are not trained."""

import contextlib
import random
import tempfile
from functools import cache, partial
from pathlib import Path
from unittest import mock

import yaml
from PIL import Image

import yolosurgery
from tests import edits, tiny
from yolosurgery.checkpoint.saved_optimizer import PARAM_GROUP_LAYOUTS, group_parameters
from yolosurgery.commands.demo import model_yamls, seed_weights
from yolosurgery.data.probes import sample_photos
from yolosurgery.model.network import Network
from yolosurgery.yamls.build import build

_FOLDER = tempfile.TemporaryDirectory()
COCO = yaml.safe_load((sample_photos()[0].parents[1] / "cfg" / "datasets" / "coco128.yaml").read_bytes())["names"]
CROPS = ["banana", "carrot", "green_chilli", "orange", "soya", "tomato"]
OLD = {0: [-1, 1, "Focus", [64, 3]], 8: [-1, 1, "SPP", [1024, [5, 9, 13]]], 9: [-1, 3, "C3", [1024, False]]}
CSP = {**OLD, **{n: [-1, 3, "BottleneckCSP", [width]] for n, width in ((2, 128), (4, 256), (6, 512))}}


def _model(rows, names, **settings):
    config = yaml.safe_load((model_yamls() / "yolov5n_conv.yaml").read_text())
    model = seed_weights(build(edits.with_rows(config, rows, nc=len(names), **settings)), len(names)).root
    model.names = list(names)
    return model.requires_grad_(False)


def _narrow(rows=None, **settings):
    return _model(rows or {}, ["a", "b", "c"], width_multiple=0.125, **settings)


def _midrun():
    model = _narrow(OLD).half()
    ema = _narrow(OLD).half()
    groups = group_parameters(Network(model), PARAM_GROUP_LAYOUTS["bias first"])
    numbers = {parameter: n for n, parameter in enumerate(p for group in groups for p in group)}
    state = {n: {"momentum_buffer": parameter.detach().float()} for parameter, n in numbers.items()}
    optimizer = {"state": state, "param_groups": [{"params": [numbers[p] for p in group]} for group in groups]}
    return {"epoch": 1, "model": model, "ema": ema, "updates": 1, "optimizer": optimizer}


# For each name, what makes the model, and the release to write it for.
MODELS = {
    **{name: (partial(_narrow, OLD), name) for name in ("v4.0", "v5.0")},
    **{name: (_narrow, name) for name in ("v6.0", "v6.1", "v6.2", "v7.0")},
    "v5.0_fused": (lambda: tiny.fuse(_narrow(OLD)), "v5.0"),
    "v5.0_transformer": (partial(_narrow, {**OLD, 9: [-1, 3, "C3TR", [1024, False]]}), "v5.0"),
    "v7.0_fused": (lambda: tiny.fuse(_narrow()), "v7.0"),
    "v7.0_ghost": (partial(_narrow, {3: [-1, 1, "GhostConv", [256, 3, 2]], 4: [-1, 6, "C3Ghost", [256]]}), "v7.0"),
    "v7.0_seg": (partial(_narrow, {24: [[17, 20, 23], 1, "Segment", ["nc", "anchors", 32, 256]]}), "v7.0"),
    "focus_c3_coco_yolov5s": (partial(_model, OLD, COCO.values()), "v5.0"),
    "focus_csp_hardswish_helmet": (partial(_model, CSP, ["person", "hat"], activation="nn.Hardswish()"), "v4.0"),
    "v61_coco_yolov5n": (partial(_model, {}, COCO.values()), "v6.1"),
    "crops_n": (partial(_model, {}, CROPS), "v7.0"),
    "user_windows_n": (partial(_model, {}, ["left", "right"]), "v7.0"),
    "user_tiny_sign": (partial(_model, {0: [-1, 1, "Conv", [64, 3, 2]]}, ["sign"]), "v7.0"),
    "c3x_dwconv_coco_n": (
        partial(_model, {3: [-1, 1, "DWConv", [256, 3, 2]], 4: [-1, 6, "C3x", [256]]}, COCO.values()),
        "v7.0",
    ),
    "cls_yolov5n_user": (
        lambda: yolosurgery.load(Path(__file__).with_name("stored") / "0.1.0_classify.pt").model,
        "v7.0",
    ),
    "current_midrun_focus": (_midrun, "v7.0"),
}


@cache
def checkpoint_path(name):
    (make, release) = MODELS[name]
    path = Path(_FOLDER.name, f"{name}.pt")
    content = make()
    yolosurgery.save(
        content if isinstance(content, dict) else content.half(), made := path.with_stem("made"), force=True
    )
    yolosurgery.convert(made, path, target=release)
    return path


def crops_of_the_sample_photos(folder, count):
    draw = random.Random(0)
    sources = [Image.open(path).reduce(4) for path in sample_photos()]
    for number in range(count):
        left = draw.randrange(100)
        top = draw.randrange(100)
        sources[number % 2].crop((left, top, left + 96, top + 80)).save(folder / f"{number:02}.jpg")
    return folder


def labelled_images(folder, count):
    """In coco128's layout, with arbitrary labels. Gives the lines of its data yaml."""
    for path in crops_of_the_sample_photos(folder / "images" / "train2017", count).iterdir():
        (folder / "labels" / "train2017" / f"{path.stem}.txt").write_text(f"{int(path.stem) % 3} 0.5 0.5 0.4 0.6\n")
    return yaml.safe_dump({"train": "images/train2017", "val": "images/train2017", "names": COCO})


@contextlib.contextmanager
def briefly():
    """Make a recovery draw fewer samples from its photos."""
    with (
        mock.patch.multiple(
            "yolosurgery.recovery.trainer", _MAX_REFIT_SAMPLES=48, _MAX_IMPORTANCE_SAMPLES=16, _RESCALING_SAMPLES=4
        ),
        mock.patch("yolosurgery.recovery.distillation._SNAPSHOT_SAMPLES", 16),
    ):
        yield
