"""A folder of tensors that a device saved, one .npz for each image, as a runner."""

import hashlib
import math
import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from yolosurgery.backends.black_box import BlackBoxRunner, as_batch_of_one
from yolosurgery.backends.graph_runner import Arrays, Overrides, in_natural_order
from yolosurgery.backends.runner import ModelMetadata
from yolosurgery.data.images import Size, calibration_names, read_image
from yolosurgery.errors import InputError, counted, first_line, some_of
from yolosurgery.flags import flag
from yolosurgery.safety import files, limits


def _read(path: Path) -> Arrays:
    with files.reading(path):
        try:
            with zipfile.ZipFile(path) as archive:
                unpacked = sum(entry.file_size for entry in archive.infolist())
            limits.enforce(unpacked, 4 * limits.TENSOR_ELEMENTS, "its unpacked size in bytes")
            with np.load(path, allow_pickle=False) as stored:
                arrays = {name: np.asarray(stored[name]) for name in in_natural_order(stored.files)}
        except (InputError, PermissionError):
            raise
        except Exception as error:  # broken bytes can make zipfile and numpy's parser raise nearly anything
            raise InputError(f"it cannot be read ({first_line(error)}). Save it again with numpy.savez.") from error
        return as_batch_of_one(arrays, "it")


def _contents(path: Path) -> str:
    return ", ".join(f"{name} {'×'.join(map(str, array.shape))}" for name, array in _read(path).items())


def _files_for(images: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Every image needs one, and all of them the same arrays."""
    saved = {path.stem: path for path in folder.iterdir() if path.suffix.lower() == ".npz"}
    if not saved:
        raise InputError(f"{folder} is a folder with no .npz files. Name a model's file, or a folder of saved outputs.")
    names = calibration_names(images)
    stems = Counter(image.stem for image in names)
    found = {
        image: saved.get(name) or saved.get(image.name) or (saved.get(image.stem) if stems[image.stem] == 1 else None)
        for image, name in names.items()
    }
    if missing := [f"{names[image]}.npz" for image, path in found.items() if path is None]:
        raise InputError(
            f"{folder} lacks {some_of(missing)}. Save the device's outputs for every image, or name fewer "
            f"{flag('--images')}."
        )
    contents = {path: _contents(path) for path in found.values() if path}
    usual = Counter(contents.values()).most_common(1)[0][0]
    if odd := [path for path, held in contents.items() if held != usual]:
        more = f", and {counted(len(odd) - 1, 'other file')} differ too" if odd[1:] else ""
        raise InputError(f"{odd[0]} holds {contents[odd[0]]}, where most hold {usual}{more}. Save it again.")
    return {image: path for image, path in found.items() if path}


def _own_size(images: Sequence[Path], like: ModelMetadata) -> Size:
    """A calibration set has the model's."""
    sizes = set()
    for path in images[:: math.ceil(len(images) / 8)]:
        with files.reading(path):
            sizes.add(read_image(path).size[::-1])
    if len(sizes) > 1 or (like.task != "classify" and any(side % 32 for side in min(sizes))):
        raise InputError(
            f"Saved tensors do not say what size the device saw. Give {flag('--images')} the folder that "
            f"{flag('--calibration')} wrote, or pass {flag('--imgsz')}."
        )
    return min(sizes)


class TensorFolder(BlackBoxRunner):
    is_recording = True

    def __init__(self, folder: Path, images: Sequence[Path], like: ModelMetadata, overrides: Overrides) -> None:
        self._files = _files_for(images, folder)
        super().__init__(
            str(folder), "tensors", like, replace(overrides, size=overrides.size or _own_size(images, like))
        )
        self._seen: dict[bytes, Path] = {}
        self._first_with: dict[bytes, tuple[Path, bytes]] = {}
        if spare := sum(path.suffix.lower() == ".npz" for path in folder.iterdir()) - len(set(self._files.values())):
            self.notes = (f"{folder} has {counted(spare, 'more file')} that no image is named after: not compared.",)

    def select_image(self, path: Path, images: Tensor) -> None:
        file, pixels = self._files[path], hashlib.sha256(self.batch_of(images).data).digest()
        self._seen[pixels] = file
        outputs = hashlib.sha256(b"".join(array.tobytes() for array in _read(file).values())).digest()
        twin, its_pixels = self._first_with.setdefault(outputs, (file, pixels))
        if its_pixels != pixels and self.metadata.task != "classify":  # a classifier's few outputs can saturate
            self.doubt = f"{twin.name} and {file.name} hold the same outputs, for different images. Save them again."

    def infer(self, batch: np.ndarray) -> tuple[Arrays, dict[int, np.ndarray]]:
        return _read(self._seen[hashlib.sha256(batch.data).digest()]), {}
