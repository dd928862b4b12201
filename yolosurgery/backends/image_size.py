"""The image size that a command runs at. No command has a default of its own."""

from collections.abc import Sequence
from dataclasses import replace

from yolosurgery.backends.runner import ModelMetadata
from yolosurgery.data.images import ImageSize, InputFormat, Size
from yolosurgery.errors import RequestError, size_text
from yolosurgery.flags import flag
from yolosurgery.model.trained_size import LARGEST
from yolosurgery.nn.block import round_up
from yolosurgery.notices import announce

_USUAL_FOR_DETECTORS = 640
_USUAL_FOR_CLASSIFIERS = 224


def checked_size(wanted: ImageSize | None) -> Size | None:
    """Return --imgsz as a height and a width."""
    if wanted is None:
        return None
    sides = tuple(wanted) if isinstance(wanted, list | tuple) else (wanted, wanted)
    if len(sides) != 2 or not all(type(side) is int and 0 < side <= LARGEST for side in sides):
        raise RequestError(
            f"{flag('--imgsz')} takes a size in pixels up to {LARGEST}, or a height and a width such as 384,640."
        )
    return sides[0], sides[1]


def size_step(models: Sequence[ModelMetadata]) -> int:
    """Return the number that both sides of the models' images must be a multiple of."""
    if _are_classifiers(models):
        return 1
    return int(min(max(32, *(metadata.largest_stride or 0 for metadata in models)), 1024))


def _are_classifiers(models: Sequence[ModelMetadata]) -> bool:
    return all(metadata.task == "classify" for metadata in models)


def trained_size(models: Sequence[ModelMetadata]) -> Size | None:
    """Return the first trained size that the models record, rounded up to the stride as train.py rounds it."""
    for metadata in models:
        if metadata.trained_size:
            side = round_up(metadata.trained_size, size_step(models))
            return side, side
    return None


def _recorded_size(models: Sequence[ModelMetadata]) -> Size | None:
    exported = (metadata.exported_size for metadata in models if metadata.exported_size)
    return trained_size(models) or next(exported, None)


def _size(models: Sequence[ModelMetadata], wanted: Size | None) -> Size:
    step = size_step(models)
    usual = round_up(_USUAL_FOR_CLASSIFIERS if _are_classifiers(models) else _USUAL_FOR_DETECTORS, step)
    sides = list(_recorded_size(models) or (usual, usual))
    for axis, name in enumerate(("height", "width")):
        needed = {side for metadata in models if (side := metadata.fixed_size[axis])}
        if wanted:
            needed.add(wanted[axis])
        if len(needed) > 1:
            raise RequestError(
                f"The models must get the same image, but its {name} would have to be "
                f"{' and '.join(map(str, sorted(needed)))}. Leave out {flag('--imgsz')}, or export at one size."
            )
        if needed:
            sides[axis] = needed.pop()
    if any(side % step for side in sides):
        height, width = (round_up(side, step) for side in sides)
        nearest = height if height == width else (height, width)
        raise RequestError(f"The image size must be a multiple of the stride, {step}. Use {flag('--imgsz', nearest)}.")
    return sides[0], sides[1]


def common_input_format(models: Sequence[ModelMetadata], wanted: ImageSize | None) -> InputFormat:
    """Return the preprocessing for one input that all of these models take.

    The size is `wanted` or a graph's fixed one; else the first that a model records; else YOLOv5's default.
    """
    is_fixed = any(any(metadata.fixed_size) for metadata in models)
    channels = max(metadata.channels for metadata in models)
    return InputFormat(
        size=_size(models, checked_size(wanted)),
        channels=channels,
        stride=None if is_fixed else max(size_step(models), 32),
        crops=_are_classifiers(models),
        is_gray=channels > 1 and not all(metadata.sees_colour for metadata in models),
    )


def deployed_format(models: Sequence[ModelMetadata], wanted: ImageSize | None) -> InputFormat:
    """As `common_input_format`, but every image is padded to the whole size, as for an exported graph."""
    return replace(common_input_format(models, wanted), stride=None)


def is_size_assumed(models: Sequence[ModelMetadata], wanted: ImageSize | None) -> bool:
    """Return whether nothing but YOLOv5's default gives the size."""
    return not (wanted or _recorded_size(models) or any(all(metadata.fixed_size) for metadata in models))


def announce_assumed_size(
    name: str, models: Sequence[ModelMetadata], wanted: ImageSize | None, taken: Size | None = None
) -> list[str]:
    """Say at once if the size is assumed, and return that as a note. `taken` replaces YOLOv5's default."""
    if not is_size_assumed(models, wanted):
        return []
    note = (
        f"{name} does not record the image size that it was trained at, so {size_text(_size(models, taken))} is "
        "assumed. If it was trained at another size, pass that as --imgsz."
    )
    announce(note)
    return [note]
