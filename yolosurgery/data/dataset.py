"""Reading data yamls as YOLOv5, ultralytics and Roboflow write them. Nothing is downloaded, cached or written."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yolosurgery.data.class_names import are_placeholders, match_class_names
from yolosurgery.data.images import UnusableImageError, find_images_in_folder
from yolosurgery.errors import InputError, format_names
from yolosurgery.model.network import class_name_list
from yolosurgery.nn.block import is_count
from yolosurgery.safety import files, limits
from yolosurgery.yamls import text

_SPLIT_NAMES = {"val": "validation", "train": "training"}
_MAX_COUNT_DIGITS = 8  # of an `nc` that is written as a string
# Labels are normalised to 0..1, with some slack for rounding.
_MIN_COORDINATE = -0.01
_MAX_COORDINATE = 1.01


def _use_forward_slashes(path: Any) -> str:
    return str(path).replace("\\", "/")


def _read_lines(path: Path) -> list[str]:
    """Return the lines of a text file that are not blank, stripped."""
    content = path.read_text(encoding="utf-8-sig", errors="replace")
    return [line.strip() for line in content.splitlines() if line.strip()]


def _validation_entry(config: dict[Any, Any]) -> Any:
    return config.get("val") or config.get("valid") or config.get("validation")


def _parse_split_entry(entry: Any, split: str) -> list[str]:
    """Return the paths in a data yaml's `train` or `val`, which is one path or a list of them."""
    paths = entry if isinstance(entry, list) and entry else [entry]
    if not all(isinstance(path, str) and "\0" not in path for path in paths):
        raise InputError(f"it has no `{split}` entry that names the {_SPLIT_NAMES[split]} images. Is it a data yaml?")
    return [_use_forward_slashes(path) for path in paths]


def _parse_class_names(config: dict[Any, Any]) -> list[str]:
    """Return a data yaml's class names. As in val.py, `nc` counts only where there are no `names`."""
    names = class_name_list(config.get("names"))
    if names is None and config.get("names") is None:
        count = config.get("nc")
        if isinstance(count, str) and count.strip().isdecimal() and len(count) <= _MAX_COUNT_DIGITS:
            count = int(count)
        if is_count(count, 1, limits.CLASSES):
            names = [str(index) for index in range(count or 0)]
    if not names:
        raise InputError("its `names` must list the classes from 0 on. Correct it.")
    return names


def _resolve_split_path(split_path: str, config: dict[Any, Any], yaml_path: Path, split: str) -> Path:
    """Return the folder or list file that a path in `train` or `val` refers to. Refuse one that could mean two.

    YOLOv5 starts a relative path from its own folder, usually the current one. Other tools start beside the yaml.
    """
    base = os.path.expanduser(_use_forward_slashes(config.get("path") or "").replace("\0", ""))
    yaml_folder = yaml_path.absolute().parent
    current_folder = Path.cwd()

    variants = (split_path, split_path.removeprefix("../"))  # Roboflow's "../" is spurious
    likely = [root / base / variant for root in (yaml_folder, yaml_path.resolve().parent) for variant in variants]
    likely.append(current_folder / base / split_path)
    fallback_roots = (yaml_folder.parent, current_folder / "datasets", current_folder.parent / "datasets")
    fallbacks = [root / base / split_path for root in fallback_roots]

    for candidates in (likely, fallbacks):
        # Links are followed before "..", as the system and YOLOv5 do.
        found = sorted({Path(os.path.realpath(path)) for path in candidates if os.path.exists(path)})
        if len(found) > 1:
            raise InputError(f"its `{split}` could mean {found[0]} or {found[1]}. Write an absolute `path` in it.")
        if found:
            return found[0]
    raise InputError(
        f"its {_SPLIT_NAMES[split]} images are not at {os.path.realpath(likely[0])}. "
        "Write the data set's folder as an absolute `path` in it; `download` is never run."
    )


def list_images(source: Path) -> list[Path]:
    """Return the images under a folder, or those that a text file lists.

    A relative path in the list starts beside that file if it begins with "./", or is not in the current folder.
    """
    if source.is_dir():
        return find_images_in_folder(source)
    images = []
    for line in map(_use_forward_slashes, _read_lines(source)):
        is_usable_as_written = not line.startswith("./") and os.path.exists(line)
        images.append(Path(line) if is_usable_as_written else source.parent / line)
    return images


def list_training_images(path: files.PathLike) -> list[Path]:
    """Return a data yaml's training images, or its validation images if it names no others. No labels are needed."""
    with files.reading(path) as yaml_path:
        config = text.read(yaml_path)
        split = "train"
        entry = config.get("train")
        if not entry and _validation_entry(config):
            split = "val"
            entry = _validation_entry(config)
        split_paths = _parse_split_entry(entry, split)
        sources = [_resolve_split_path(split_path, config, yaml_path, split) for split_path in split_paths]
        return [image for source in sources for image in list_images(source)]


def label_path(image: Path) -> Path:
    """Return the path of an image's label file: the last `images` folder becomes `labels`, and the suffix .txt."""
    parts = list(image.with_suffix(".txt").parts)
    for index in reversed(range(len(parts) - 1)):
        if parts[index] == "images":
            parts[index] = "labels"
            break
    return Path(*parts)


class _Label(NamedTuple):
    """One labelled object: its class, and its box in normalised coordinates."""

    class_index: float
    left: float
    top: float
    right: float
    bottom: float


@dataclass(frozen=True)
class Dataset:
    """The validation split of a labelled data set."""

    images: list[Path]
    names: list[str]  # of its classes
    sources: list[Path]  # the folders or list files that `val` was taken to mean
    is_one_class: bool = False  # every label counts as class 0

    @classmethod
    def read(cls, path: files.PathLike) -> "Dataset":
        """Read a data yaml, and list its validation images. At least one of them must have a label file."""
        with files.reading(path) as yaml_path:
            config = text.read(yaml_path)
            split_paths = _parse_split_entry(_validation_entry(config), "val")
            names = _parse_class_names(config)
            sources = [_resolve_split_path(split_path, config, yaml_path, "val") for split_path in split_paths]
            images = [image for source in sources for image in list_images(source)]
            if not any(os.path.isfile(label_path(image)) for image in images):
                raise InputError(
                    f"there are no labelled images at {sources[0]}. Labels belong in `labels`, beside `images`."
                )
        return cls(images, names, sources)

    def _parse_label(self, line: str) -> _Label | None:
        """Parse `class x y width height`, or a class and the points of a polygon. Returns None for a bad line."""
        try:
            class_index, *coordinates = map(float, line.split())
        except ValueError:
            return None
        if self.is_one_class and class_index >= 0 and class_index.is_integer():
            class_index = 0
        if class_index not in range(len(self.names)):
            return None
        if len(coordinates) < 4 or len(coordinates) % 2:
            return None
        if not all(_MIN_COORDINATE <= value <= _MAX_COORDINATE for value in coordinates):
            return None
        if len(coordinates) == 4:
            centre_x, centre_y, width, height = coordinates
            xs = [centre_x - width / 2, centre_x + width / 2]
            ys = [centre_y - height / 2, centre_y + height / 2]
        else:
            xs = coordinates[::2]
            ys = coordinates[1::2]
        return _Label(class_index, min(xs), min(ys), max(xs), max(ys))

    def read_labels(self, image: Path) -> Tensor:
        """Read an image's labels as (objects, 5): the class, then left, top, right, bottom in normalised coordinates.

        A polygon gives its bounding box, and duplicates count once. Raises UnusableImageError for a bad label file.
        """
        path = label_path(image)
        try:
            lines = _read_lines(path) if os.path.exists(path) else []
        except OSError as error:
            raise UnusableImageError(f"its label file cannot be read ({error.strerror})") from error
        labels = set()
        for number, line in enumerate(lines, 1):
            label = self._parse_label(line)
            if label is None:
                raise UnusableImageError(
                    f"entry {number} of {path.name} is not a class index and coordinates from 0 to 1"
                )
            labels.add(label)
        return torch.tensor(sorted(labels), dtype=torch.float32).view(-1, 5)

    def adapt_to_model(self, model_names: list[str], class_count: int | None) -> "Dataset":
        """Return the data set to score a model on, which is this one unless the model has a single class.

        Every label then counts as that class, as with val.py's --single-cls, unless it is one of several here by name.
        """
        if class_count != 1:
            return self
        if len(model_names) == 1 and len(self.names) > 1 and match_class_names(self.names, model_names):
            return self
        return replace(self, names=model_names[:1] or ["0"], is_one_class=True)

    def map_classes_to_model(self, model_names: list[str]) -> Tensor:
        """Return the index in the model of each of the data set's classes, or -1 where the model lacks it."""
        if self.is_one_class:
            return torch.zeros(1, dtype=torch.long)
        if len(model_names) == len(self.names) and (are_placeholders(model_names) or are_placeholders(self.names)):
            return torch.arange(len(model_names))
        pairs = match_class_names(self.names, model_names)
        if not pairs:
            raise InputError(
                f"The model has {len(model_names)} classes and the data set {len(self.names)}, and no name is in both "
                f"(the first are {model_names[0]!r} and {self.names[0]!r}). "
                "Use a data yaml with the model's class names."
            )
        return torch.tensor([pairs.get(index, -1) for index in range(len(self.names))])

    def notes_on_unscored(self, model_names: list[str]) -> list[str]:
        """Return a note that names the model's classes that the data set lacks, if there are any."""
        if self.is_one_class:
            return []
        scored = self.map_classes_to_model(model_names)
        unscored = [name for index, name in enumerate(model_names) if index not in scored]
        return (
            [f"The data set has no class called {format_names(unscored)}, so that was not scored."] if unscored else []
        )
