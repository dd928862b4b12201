"""Finding the images that --images and --recover name."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from yolosurgery.data.dataset import list_images, list_training_images
from yolosurgery.data.images import IMAGE_SUFFIXES, find_images_in_folder
from yolosurgery.errors import InputError, RequestError
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike


def find_images(source: PathLike) -> list[Path]:
    """Return the images at `source`: a folder with its subfolders, a data yaml, a .txt list, one image, or a glob."""
    path = Path(source)
    if os.path.isdir(path):
        found = find_images_in_folder(path)
    elif files.is_yaml(path):
        found = list_training_images(path)
    elif os.path.isfile(path) and path.suffix.lower() == ".txt":
        with files.reading(path):
            found = list_images(path)
    elif os.path.isfile(path):
        found = [path]
    else:
        matches = map(Path, glob.iglob(str(source), recursive=True))
        found = sorted(match for match in matches if match.suffix.lower() in IMAGE_SUFFIXES)
    if not found:
        raise InputError(
            f"There are no images at {source}. Name a folder, an image, a quoted glob, a .txt list or a data yaml."
        )
    return found


def collect_images(given: PathLike | Sequence[PathLike]) -> list[Path]:
    """Return the images at one source or several, as --images gives them, without duplicates."""
    sources = [given] if isinstance(given, str | os.PathLike) else given
    if not sources:
        raise RequestError("`images` is empty. Name some, or leave it out to use the sample photos.")
    return list(dict.fromkeys(path for source in sources for path in find_images(source)))
