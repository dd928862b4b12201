"""The image size that a model was trained at.

Training scripts record it beside the model, in the checkpoint dict. We copy it onto the model's root, so that it
follows the model through every copy, rewrite and merge. train.py builds a new root, so a new training drops the copy.
"""

from collections.abc import Mapping
from typing import Any

from yolosurgery.nn.block import Block, class_name, is_count
from yolosurgery.options.parsers import MAX_IMAGE_SIZE

# The attribute on a root, and the key in a graph's metadata. None on a root overrides ultralytics' default size.
KEY = "trained_imgsz"


def longest_side(value: object) -> int | None:
    """Return the longest side of a recorded size, or None if the value is no size."""
    sides: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if not sides or not all(is_count(side, 1, MAX_IMAGE_SIZE) for side in sides):
        return None
    return int(max(sides))


def _as_mapping(settings: object) -> Mapping[str, Any]:
    """Return a dict as it is, or the attributes of an object such as the namespace that argparse made."""
    return settings if isinstance(settings, Mapping) else getattr(settings, "__dict__", {})


def in_options(settings: object) -> int | None:
    """Return the size in a training script's options, if they have one."""
    options = _as_mapping(settings)
    return longest_side(options.get("imgsz")) or longest_side(options.get("img_size"))


def _centre_crop_size(transforms: object) -> int | None:
    """Return the size of the centre crop in a classifier's preprocessing, which is YOLOv5's or torchvision's."""
    steps = _as_mapping(transforms).get("transforms")
    if not isinstance(steps, list):
        return None
    for step in steps:
        if class_name(step) == "CenterCrop":
            state = _as_mapping(step)
            return longest_side(state.get("size") or [state.get("h"), state.get("w")])
    return None


def in_model(root: Block) -> int | None:
    """Return the size that the model itself records, if any."""
    state = vars(root)
    if KEY in state:
        return longest_side(state[KEY])
    return in_options(state.get("args")) or _centre_crop_size(state.get("transforms"))


def record(root: Block, size: int | None) -> None:
    """Store the size on the model's root. None records that it is unknown."""
    vars(root)[KEY] = size


def copy_from_checkpoint(entries: Mapping[Any, Any], root: Block) -> None:
    """Store on a model the size that its checkpoint records.

    YOLOv5 writes it in `opt` from v6.2 on, and ultralytics in `train_args`.
    """
    size = in_options(entries.get("opt"))
    if size is None and KEY not in vars(root):  # ultralytics needs a size there, so ours may be only its default
        size = in_options(entries.get("train_args"))
    if size is not None:
        record(root, size)
