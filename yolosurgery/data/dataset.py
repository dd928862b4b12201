"""Data yamls as YOLOv5, ultralytics and Roboflow write them. Nothing is downloaded, cached or written."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yolosurgery.data.class_names import are_placeholders, pair_names
from yolosurgery.data.images import UnusableImage, images_under
from yolosurgery.errors import InputError, some_of
from yolosurgery.model.network import listed_names
from yolosurgery.nn.block import is_count
from yolosurgery.safety import files, limits
from yolosurgery.yamls import text

_SPLITS = {"val": "validation", "train": "training"}


def _portable(path: Any) -> str:
    return str(path).replace("\\", "/")


def _locate(entry: str, base: str, yaml_path: Path, split: str) -> Path:
    """YOLOv5 starts a relative path from its own folder, usually the current one. Other tools start beside the yaml."""
    folder, here = yaml_path.absolute().parent, Path.cwd()
    entries = (entry, entry.removeprefix("../"))  # Roboflow's "../" is spurious
    likely = [root / base / e for root in (folder, yaml_path.resolve().parent) for e in entries] + [here / base / entry]
    others = [root / base / entry for root in (folder.parent, here / "datasets", here.parent / "datasets")]
    for candidates in (likely, others):
        # Links are followed before "..", as the system and YOLOv5 do.
        found = sorted({Path(os.path.realpath(path)) for path in candidates if os.path.exists(path)})
        if len(found) > 1:
            raise InputError(f"its `{split}` could mean {found[0]} or {found[1]}. Write an absolute `path` in it.")
        if found:
            return found[0]
    raise InputError(
        f"its {_SPLITS[split]} images are not at {os.path.realpath(likely[0])}. "
        "Write the data set's folder as an absolute `path` in it; `download` is never run."
    )


def _lines(path: Path) -> list[str]:
    content = path.read_text(encoding="utf-8-sig", errors="replace")
    return [line.strip() for line in content.splitlines() if line.strip()]


def listed_images(place: Path) -> list[Path]:
    if place.is_dir():
        return images_under(place)
    entries = [_portable(line) for line in _lines(place)]
    return [Path(e) if not e.startswith("./") and os.path.exists(e) else place.parent / e for e in entries]


def _entries(written: Any, split: str) -> list[str]:
    entries = written if isinstance(written, list) and written else [written]
    if not all(isinstance(entry, str) and "\0" not in entry for entry in entries):
        raise InputError(f"it has no `{split}` entry that names the {_SPLITS[split]} images. Is it a data yaml?")
    return list(map(_portable, entries))


def _base(config: dict[Any, Any]) -> str:
    return os.path.expanduser(_portable(config.get("path") or "").replace("\0", ""))


def _validation_entry(config: dict[Any, Any]) -> Any:
    return config.get("val") or config.get("valid") or config.get("validation")


def unlabelled_images(path: files.PathLike) -> list[Path]:
    """Return a data yaml's training images, or its validation images if it names no others."""
    with files.reading(path) as readable:
        config = text.read(readable)
        split, written = "train", config.get("train")
        if not written and _validation_entry(config):
            split, written = "val", _validation_entry(config)
        places = [_locate(entry, _base(config), readable, split) for entry in _entries(written, split)]
        return [image for place in places for image in listed_images(place)]


def label_path(image: Path) -> Path:
    parts = list(image.with_suffix(".txt").parts)
    if "images" in parts[:-1]:
        parts[len(parts) - 2 - parts[-2::-1].index("images")] = "labels"
    return Path(*parts)


@dataclass(frozen=True)
class Dataset:
    images: list[Path]
    names: list[str]
    places: list[Path]  # the folders or lists that `val` was taken to mean
    is_one_class: bool = False  # every label counts as class 0

    @classmethod
    def read(cls, path: files.PathLike) -> "Dataset":
        with files.reading(path) as readable:
            config = text.read(readable)
            entries = _entries(_validation_entry(config), "val")
            count, names = config.get("nc"), listed_names(config.get("names"))  # val.py, too, counts the names
            count = int(count) if isinstance(count, str) and count.strip().isdecimal() and len(count) < 9 else count
            if names is None and config.get("names") is None and is_count(count, 1, limits.CLASSES):
                names = [str(index) for index in range(count or 0)]
            if not names:
                raise InputError("its `names` must list the classes from 0 on. Correct it.")
            places = [_locate(entry, _base(config), readable, "val") for entry in entries]
            images = [image for place in places for image in listed_images(place)]
            if not any(os.path.isfile(label_path(image)) for image in images):
                raise InputError(
                    f"there are no labelled images at {places[0]}. Labels belong in `labels`, beside `images`."
                )
        return cls(images, names, places)

    def labels(self, image: Path) -> Tensor:
        """(objects, 5): the class, then corners as shares of the image. A polygon gives its bounding box."""
        path = label_path(image)
        rows = set()
        try:
            lines = _lines(path) if os.path.exists(path) else []
        except OSError as error:
            raise UnusableImage(f"its label file cannot be read ({error.strerror})") from error
        for number, line in enumerate(lines, 1):
            try:
                index, *values = map(float, line.split())
            except ValueError:
                index, values = -1.0, []
            index = 0 if self.is_one_class and index >= 0 and index.is_integer() else index
            is_sound = index in range(len(self.names)) and all(-0.01 <= value <= 1.01 for value in values)
            if not is_sound or len(values) < 4 or len(values) % 2:
                raise UnusableImage(f"entry {number} of {path.name} is not a class index and coordinates from 0 to 1")
            xs, ys = values[::2], values[1::2]
            if len(values) == 4:
                xs, ys = ([centre - size / 2, centre + size / 2] for centre, size in (xs, ys))
            rows.add((index, min(xs), min(ys), max(xs), max(ys)))
        return torch.tensor(sorted(rows), dtype=torch.float32).view(-1, 5)

    def for_model(self, names: list[str], classes: int | None) -> "Dataset":
        """As val.py's --single-cls, for a model whose one class is none of several here."""
        if classes != 1 or (len(names) == 1 < len(self.names) and pair_names(self.names, names)):
            return self
        return replace(self, names=names[:1] or ["0"], is_one_class=True)

    def model_indices(self, names: list[str]) -> Tensor:
        """For each class here, its index in a model with these names, or -1 if the model lacks it."""
        if self.is_one_class:
            return torch.zeros(1, dtype=torch.long)
        if len(names) == len(self.names) and (are_placeholders(names) or are_placeholders(self.names)):
            return torch.arange(len(names))
        pairs = pair_names(self.names, names)
        if not pairs:
            raise InputError(
                f"The model has {len(names)} classes and the data set {len(self.names)}, and no name is in both "
                f"(the first are {names[0]!r} and {self.names[0]!r}). Use a data yaml with the model's class names."
            )
        return torch.tensor([pairs.get(index, -1) for index in range(len(self.names))])

    def notes_on_unscored(self, names: list[str]) -> list[str]:
        indices = self.model_indices(names)
        unscored = [name for index, name in enumerate(names) if index not in indices and not self.is_one_class]
        return [f"The data set has no class called {some_of(unscored)}: not scored."] if unscored else []
