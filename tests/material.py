"""The shared checkpoints and data, and comparison with what YOLOv5's own code recorded for them."""

from pathlib import Path

import numpy as np
import torch

import yolosurgery
from tests import built, tiny
from yolosurgery.model.copies import eval_copy
from yolosurgery.nn.block import tensors_in

PROJECT = Path(__file__).parents[1]
SHARED = PROJECT.parent / "shared"
COCO128 = SHARED / "coco128"

RELEASE_FILES = [f"v{number}" for number in ("1.0", "2.0", "3.1", "4.0", "5.0", "6.0", "6.1", "6.2", "7.0")]
RELEASE_FILES += ["v5.0_fused", "v5.0_p6", "v5.0_transformer", "v7.0_fused", "v7.0_ghost", "v7.0_seg"]
YOLOV5S, YOLOV5N, MIDRUN = "focus_c3_coco_yolov5s", "v61_coco_yolov5n", "current_midrun_focus"
CLASSIFIER, HELMET = "cls_yolov5n_user", "focus_csp_hardswish_helmet"
TRAINED_FILES = [YOLOV5S, HELMET, YOLOV5N, "user_windows_n", "user_tiny_sign", "c3x_dwconv_coco_n", CLASSIFIER]
WITH_REFERENCE = RELEASE_FILES + TRAINED_FILES
FORKS = ["focus_ghost_pose", "pruned_stock_c3", "not_v5_yolov7_lite_t"]


IS_THERE = (SHARED / "checkpoints").is_dir()


def checkpoint_path(name):
    if not IS_THERE and name in built.MODELS:
        return built.checkpoint_path(name)
    (path,) = (SHARED / "checkpoints").glob(f"*/{name}.pt")
    return path


def reference(name):
    """The input in 0..1, and the outputs that YOLOv5 computed for it. For a model that we built, our own."""
    if not IS_THERE:
        images = tiny.images(size=(128, 192)).numpy()
        return images, our_outputs(checkpoint_path(name), images)
    recorded = np.load(SHARED / "checkpoints" / "reference" / f"{name}.npz")
    return recorded["input"].astype(np.float32) / 255, [recorded[key] for key in ("output", "proto") if key in recorded]


def our_outputs(source, images):
    """What our forward computes for a file or model, in the layout of the recorded references."""
    model = eval_copy(source if isinstance(source, torch.nn.Module) else yolosurgery.load(source).model)
    output = model(torch.as_tensor(images))
    return [part.numpy() for part in tensors_in(output)][: 2 if "proto" in model.model[-1]._modules else 1]


def errors(found, expected):
    """The largest differences in boxes (pixels) and in everything else."""
    found, expected = ([np.asarray(part) for part in parts] for parts in (found, expected))
    assert [part.shape for part in found] == [part.shape for part in expected]
    first, *others = (np.abs(a - b) for a, b in zip(found, expected, strict=True))
    boxes, rest = (first[..., :4], first[..., 4:]) if first.ndim == 3 else (np.zeros(1), first)
    return float(boxes.max()), float(np.max([part.max() for part in (rest, *others)]))


def assert_agree(found, expected):
    boxes, scores = errors(found, expected)
    assert boxes <= 0.05, f"boxes differ by {boxes} px and scores by {scores}"
    assert scores <= 1e-4, f"boxes differ by {boxes} px and scores by {scores}"
