"""The images that --images and --recover name."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from yolosurgery.data.dataset import listed_images, unlabelled_images
from yolosurgery.data.images import SUFFIXES, images_under
from yolosurgery.errors import InputError, RequestError
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike


def find_images(source: PathLike) -> list[Path]:
    """Return the images of a folder and its subfolders, a glob, a text file that lists them, or a data yaml."""
    path = Path(source)
    if os.path.isdir(path):
        found = images_under(path)
    elif files.is_yaml(path):
        found = unlabelled_images(path)
    elif os.path.isfile(path) and path.suffix.lower() == ".txt":
        with files.reading(path):
            found = listed_images(path)
    elif os.path.isfile(path):
        found = [path]
    else:
        matches = map(Path, glob.iglob(str(source), recursive=True))
        found = sorted(match for match in matches if match.suffix.lower() in SUFFIXES)
    if not found:
        raise InputError(
            f"There are no images at {source}. Name a folder, an image, a quoted glob, a .txt list or a data yaml."
        )
    return found


def named_images(given: PathLike | Sequence[PathLike]) -> list[Path]:
    """Return each image that --images names, once."""
    places = [given] if isinstance(given, str | os.PathLike) else given
    if not places:
        raise RequestError("`images` is empty. Name some, or leave it out to use the sample photos.")
    return list(dict.fromkeys(path for place in places for path in find_images(place)))
