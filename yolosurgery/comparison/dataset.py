"""Data yamls as YOLOv5, ultralytics and Roboflow write them. Nothing is downloaded, cached or written."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yolosurgery import files, limits
from yolosurgery.architecture import text
from yolosurgery.comparison.images import images_under
from yolosurgery.errors import InputError
from yolosurgery.nn.leaves import is_count
from yolosurgery.nn.network import listed_names


class BadLabels(Exception):
    """One label file is unusable; its image is skipped and named."""


def _portable(path: Any) -> str:
    return str(path).replace("\\", "/")


def _locate(entry: str, base: str, folder: Path) -> Path:
    """Each tool resolves a relative path from somewhere else. Beside the yaml comes first."""
    beside = [folder / base / entry, folder / base / entry.removeprefix("../")]  # Roboflow's "../" is spurious
    roots = (folder.parent, Path.cwd(), Path.cwd() / "datasets", Path.cwd().parent / "datasets")
    for candidates in (beside, [root / base / entry for root in roots]):
        found = sorted(
            {os.path.realpath(c): Path(os.path.normpath(c)) for c in candidates if os.path.exists(c)}.values()
        )
        if len(found) > 1:
            raise InputError(f"its `val` could mean {found[0]} or {found[1]}. Write an absolute `path` in it.")
        if found:
            return found[0]
    raise InputError(
        f"its validation images are not at {os.path.normpath(beside[0])}. "
        "Write the data set's folder as an absolute `path` in it; `download` is never run."
    )


def _lines(path: Path) -> list[str]:
    return [
        line.strip() for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if line.strip()
    ]


def _listed_images(place: Path) -> list[Path]:
    if place.is_dir():
        return images_under(place)
    entries = [_portable(line) for line in _lines(place)]
    return [Path(e) if not e.startswith("./") and os.path.exists(e) else place.parent / e for e in entries]


def label_path(image: Path) -> Path:
    parts = list(image.with_suffix(".txt").parts)
    if "images" in parts[:-1]:
        parts[len(parts) - 2 - parts[-2::-1].index("images")] = "labels"
    return Path(*parts)


@dataclass(frozen=True)
class Dataset:
    images: list[Path]
    names: list[str]

    @classmethod
    def read(cls, path: files.PathLike) -> "Dataset":
        with files.reading(path) as readable:
            config = text.read(readable)
            split = config.get("val") or config.get("valid") or config.get("validation")
            entries = split if isinstance(split, list) else [split]
            if not all(isinstance(entry, str) and "\0" not in entry for entry in entries):
                raise InputError("it has no `val` entry that names the validation images. Is it a data yaml?")
            count = config.get("nc")
            names = listed_names(config.get("names"))
            if names is None and config.get("names") is None and is_count(count, 1, limits.CLASSES):
                names = [str(index) for index in range(count or 0)]
            if not names or count not in (None, len(names)):
                raise InputError("its `names` must list the classes from 0 on, as many as `nc` says. Correct it.")
            base = os.path.expanduser(_portable(config.get("path") or "").replace("\0", ""))
            places = [_locate(_portable(entry), base, readable.absolute().parent) for entry in entries]
            images = [image for place in places for image in _listed_images(place)]
            if not any(os.path.isfile(label_path(image)) for image in images):
                raise InputError(
                    f"there are no labelled images at {places[0]}. Labels belong in `labels`, beside `images`."
                )
        return cls(images, names)

    def labels(self, image: Path) -> Tensor:
        """(objects, 5): the class, then corners as shares of the image. A polygon gives its bounding box."""
        path = label_path(image)
        rows = set()
        try:
            lines = _lines(path) if os.path.exists(path) else []
        except OSError as error:
            raise BadLabels(f"its label file cannot be read ({error.strerror})") from error
        for number, line in enumerate(lines, 1):
            try:
                index, *values = map(float, line.split())
            except ValueError:
                index, values = -1, []
            is_sound = index in range(len(self.names)) and all(-0.01 <= value <= 1.01 for value in values)
            if not is_sound or len(values) < 4 or len(values) % 2:
                raise BadLabels(f"entry {number} of {path.name} is not a class index and coordinates from 0 to 1")
            xs, ys = values[::2], values[1::2]
            if len(values) == 4:
                xs, ys = ([centre - size / 2, centre + size / 2] for centre, size in (xs, ys))
            rows.add((index, min(xs), min(ys), max(xs), max(ys)))
        return torch.tensor(sorted(rows), dtype=torch.float32).view(-1, 5)

    def model_indices(self, names: list[str]) -> Tensor:
        """For each class here, its index in a model with these names, or -1 if the model lacks it."""
        is_unique = len(set(names)) == len(names) and len(set(self.names)) == len(self.names)
        positions = {name: index for index, name in enumerate(names)} if is_unique else {}
        indices = [positions.get(name, -1) for name in self.names]
        if len(names) == len(self.names):  # a class that is only spelled differently keeps its place
            taken = set(indices)
            indices = [own if index < 0 and own not in taken else index for own, index in enumerate(indices)]
        if max(indices) < 0:
            raise InputError(
                f"The model has {len(names)} classes and the data set {len(self.names)}, and no name is in both. "
                "Use a data yaml with the model's class names."
            )
        return torch.tensor(indices)
