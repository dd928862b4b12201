"""A folder of tensors that a device saved, one .npz for each image, as a runner."""

import hashlib
import math
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from yolosurgery.backends.black_box import BlackBoxRunner, add_batch_axis
from yolosurgery.backends.graph_runner import Arrays, Overrides, sort_naturally
from yolosurgery.backends.runner import ModelMetadata
from yolosurgery.data.images import Size, assign_calibration_names, read_image
from yolosurgery.errors import InputError, first_line, format_count, format_names
from yolosurgery.flags import flag
from yolosurgery.safety import files, limits

_DETECTION_COLUMNS = range(4, 8)  # a box alone, up to a box with its score, class and image
_MAX_DETECTION_VALUES = 7000  # in one array

_Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # each array's name and shape


class _Summary(NamedTuple):
    """What is kept of one .npz file between its validation and its use."""

    shapes: _Shapes
    digest: bytes | None  # of the values; None if all are zero, as after NMS in an image with no objects


def _read_arrays(path: Path) -> Arrays:
    with files.reading(path):
        try:
            with zipfile.ZipFile(path) as archive:
                unpacked = sum(entry.file_size for entry in archive.infolist())
            limits.enforce(unpacked, 4 * limits.TENSOR_ELEMENTS, "its unpacked size in bytes")
            with np.load(path, allow_pickle=False) as stored:
                arrays = {name: np.asarray(stored[name]) for name in sort_naturally(stored.files)}
        except (InputError, PermissionError):
            raise
        except Exception as error:  # broken bytes can make zipfile and numpy's parser raise nearly anything
            raise InputError(f"it cannot be read ({first_line(error)}). Save it again with numpy.savez.") from error
        return add_batch_axis(arrays, "it")


def _match_files(images: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Return each image's .npz file, which is named after its copy in a calibration set or after the image itself."""
    saved = {path.stem: path for path in folder.iterdir() if path.suffix.lower() == ".npz"}
    if not saved:
        raise InputError(f"{folder} is a folder with no .npz files. Name a model's file, or a folder of saved outputs.")
    names = assign_calibration_names(images)
    stem_counts = Counter(image.stem for image in names)
    matched = {}
    missing = []
    for image, name in names.items():
        file = saved.get(name) or saved.get(image.name)
        if file is None and stem_counts[image.stem] == 1:
            file = saved.get(image.stem)
        if file is None:
            missing.append(f"{name}.npz")
        else:
            matched[image] = file
    if missing:
        raise InputError(
            f"{folder} lacks {format_names(missing)}. Save the device's outputs for every image, or name fewer "
            f"{flag('--images')}."
        )
    return matched


def _may_be_detections(shapes: _Shapes) -> bool:
    """Return whether the arrays are as small as detections after NMS, and hold boxes."""
    has_boxes = any(0 < len(shape) < 4 and shape[-1] in _DETECTION_COLUMNS for _, shape in shapes)
    return has_boxes and all(math.prod(shape) <= _MAX_DETECTION_VALUES for _, shape in shapes)


def _without_lengths(summary: _Summary) -> _Summary:
    """Return a summary with the arrays' names alone, since the number of detections varies by right."""
    return summary._replace(shapes=tuple((name, ()) for name, _ in summary.shapes))


def _summarise_files(paths: Iterable[Path]) -> dict[Path, _Summary]:
    """Read each file once, and refuse any whose arrays have other names or shapes than most."""
    summaries = {}
    for path in paths:
        arrays = _read_arrays(path)
        shapes = tuple((name, array.shape) for name, array in arrays.items())
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays.values())).digest()
        are_numbers = all(array.dtype.kind in "fiu" for array in arrays.values())
        is_blank = (
            are_numbers and _may_be_detections(shapes) and not any((array > 0).any() for array in arrays.values())
        )
        summaries[path] = _Summary(shapes, None if is_blank else digest)

    if all(_may_be_detections(summary.shapes) for summary in summaries.values()):
        summaries = {path: _without_lengths(summary) for path, summary in summaries.items()}
    usual = Counter(summary.shapes for summary in summaries.values()).most_common(1)[0][0]
    odd = [path for path, summary in summaries.items() if summary.shapes != usual]
    if odd:
        others = f", and {format_count(len(odd) - 1, 'other file')} differ too" if odd[1:] else ""
        raise InputError(
            f"{odd[0]} holds {_describe(summaries[odd[0]].shapes)}, where most hold {_describe(usual)}{others}. Save "
            "it again."
        )
    return summaries


def _describe(shapes: Iterable[tuple[str, tuple[int, ...]]]) -> str:
    return ", ".join(f"{name} {'×'.join(map(str, shape))}".rstrip() for name, shape in shapes)


def _size_of_calibration_set(images: Sequence[Path], like: ModelMetadata) -> Size:
    """Return the size that a sample of the images share. In a calibration set, that is the model's input size."""
    sizes = set()
    for path in images[:: math.ceil(len(images) / 8)]:
        with files.reading(path):
            sizes.add(read_image(path).size[::-1])
    size = min(sizes)
    fits_the_stride = like.task == "classify" or all(side % 32 == 0 for side in size)
    if len(sizes) > 1 or not fits_the_stride:
        raise InputError(
            f"Saved tensors do not say what size the device saw. Give {flag('--images')} the folder that "
            f"{flag('--calibration')} wrote, or pass {flag('--imgsz')}."
        )
    return size


class TensorFolder(BlackBoxRunner):
    """Replays saved outputs.

    `select_image` ties an input to its file, and `infer` looks that up by the input's hash.
    """

    is_recording = True

    def __init__(self, folder: Path, images: Sequence[Path], like: ModelMetadata, overrides: Overrides) -> None:
        self._file_of_image = _match_files(images, folder)
        self._summaries = _summarise_files(self._file_of_image.values())
        size = overrides.size or _size_of_calibration_set(images, like)
        super().__init__(str(folder), "tensors", like, replace(overrides, size=size))
        self._file_of_input: dict[bytes, Path] = {}
        self._input_of_file: dict[Path, bytes] = {}
        unused = sum(path.suffix.lower() == ".npz" for path in folder.iterdir()) - len(self._summaries)
        if unused:
            self.notes = (
                f"{folder} has {format_count(unused, 'more file')} that no image is named after, so those were "
                "not compared.",
            )

    def select_image(self, path: Path, images: Tensor) -> None:
        file = self._file_of_image[path]
        digest = hashlib.sha256(self.preprocess(images).data).digest()
        self._file_of_input[digest] = file
        self._input_of_file[file] = digest

    @property
    def repeated_outputs(self) -> tuple[str, str] | None:
        if self.metadata.task == "classify":  # its few outputs can saturate, and then repeat by right
            return None
        first_file_with: dict[bytes, Path] = {}
        for file, input_digest in self._input_of_file.items():
            digest = self._summaries[file].digest
            first = file if digest is None else first_file_with.setdefault(digest, file)
            if self._input_of_file[first] != input_digest:
                return first.name, file.name
        return None

    def infer(self, batch: np.ndarray) -> tuple[Arrays, dict[int, np.ndarray]]:
        return _read_arrays(self._file_of_input[hashlib.sha256(batch.data).digest()]), {}
