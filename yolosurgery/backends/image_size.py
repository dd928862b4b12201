"""The image size that a command runs at. No command has a default of its own."""

from collections.abc import Sequence
from dataclasses import replace

from yolosurgery.backends.runner import ModelMetadata
from yolosurgery.data.images import InputFormat, Size
from yolosurgery.errors import RequestError, format_size
from yolosurgery.flags import flag
from yolosurgery.nn.block import round_up
from yolosurgery.notices import announce

_DETECTOR_DEFAULT = 640
_CLASSIFIER_DEFAULT = 224
_MIN_STRIDE = 32
_MAX_STRIDE = 1024


def _are_classifiers(models: Sequence[ModelMetadata]) -> bool:
    return all(model.task == "classify" for model in models)


def size_step(models: Sequence[ModelMetadata]) -> int:
    """Return the number that the height and the width of these models' images must be a multiple of."""
    if _are_classifiers(models):
        return 1
    largest_stride = max(model.largest_stride or 0 for model in models)
    return int(min(max(largest_stride, _MIN_STRIDE), _MAX_STRIDE))


def trained_size(models: Sequence[ModelMetadata]) -> Size | None:
    """Return the first trained size that the models record, rounded up to the stride as train.py rounds it."""
    for model in models:
        if model.trained_size:
            side = round_up(model.trained_size, size_step(models))
            return side, side
    return None


def _recorded_size(models: Sequence[ModelMetadata]) -> Size | None:
    exported = (model.exported_size for model in models if model.exported_size)
    return trained_size(models) or next(exported, None)


def _choose_size(models: Sequence[ModelMetadata], requested: Size | None) -> Size:
    step = size_step(models)
    default = round_up(_CLASSIFIER_DEFAULT if _are_classifiers(models) else _DETECTOR_DEFAULT, step)
    sides = list(_recorded_size(models) or (default, default))
    for axis, name in enumerate(("height", "width")):
        required = {side for model in models if (side := model.fixed_size[axis])}
        if requested:
            required.add(requested[axis])
        if len(required) > 1:
            raise RequestError(
                f"The models must get the same image, but its {name} would have to be "
                f"{' and '.join(map(str, sorted(required)))}. Leave out {flag('--imgsz')}, or export at one size."
            )
        if required:
            sides[axis] = required.pop()
    if any(side % step for side in sides):
        height, width = (round_up(side, step) for side in sides)
        nearest = height if height == width else (height, width)
        raise RequestError(f"The image size must be a multiple of the stride, {step}. Use {flag('--imgsz', nearest)}.")
    return sides[0], sides[1]


def common_input_format(models: Sequence[ModelMetadata], requested: Size | None) -> InputFormat:
    """Return the preprocessing for one input that all of these models take.

    The size is `requested` or a graph's fixed one; else the first that a model records; else YOLOv5's default.
    """
    has_fixed_side = any(any(model.fixed_size) for model in models)
    channels = max(model.channels for model in models)
    return InputFormat(
        size=_choose_size(models, requested),
        channels=channels,
        stride=None if has_fixed_side else max(size_step(models), _MIN_STRIDE),
        is_centre_cropped=_are_classifiers(models),
        is_gray=channels > 1 and not all(model.sees_colour for model in models),
    )


def deployed_format(models: Sequence[ModelMetadata], requested: Size | None) -> InputFormat:
    """Return `common_input_format`, but with every image padded to the whole size, as for an exported graph."""
    return replace(common_input_format(models, requested), stride=None)


def is_size_assumed(models: Sequence[ModelMetadata], requested: Size | None) -> bool:
    """Return whether nothing but YOLOv5's default gives the size."""
    return not (requested or _recorded_size(models) or any(all(model.fixed_size) for model in models))


def announce_assumed_size(
    name: str,
    models: Sequence[ModelMetadata],
    requested: Size | None,
    assumed: Size | None = None,
    option: str = "--imgsz",
) -> list[str]:
    """Say at once if the size is assumed, and return that as a note. `assumed` replaces YOLOv5's default.

    `option` is the command's flag for the size that a model was trained at.
    """
    if not is_size_assumed(models, requested):
        return []
    note = (
        f"{name} does not record the image size that it was trained at, so "
        f"{format_size(_choose_size(models, assumed))} is assumed. If it was trained at another size, pass that as "
        f"{option}."
    )
    announce(note)
    return [note]
