"""--calibration: write the preprocessed images, and the list of them, that a toolchain's quantiser reads."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image, PngImagePlugin

from yolosurgery.data.images import InputFormat, UnusableImageError, assign_calibration_names, load_image
from yolosurgery.errors import InputError, OutputError, RequestError, format_count
from yolosurgery.flags import flag
from yolosurgery.options import StageProgress
from yolosurgery.results import Calibration, SkippedImage
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike

LIST_FILE = "list.txt"
# A PNG text chunk in each image, so that no file of the user's is ever mistaken for one that we wrote.
_MARKER_KEY = "Software"
_MARKER_VALUE = "yolosurgery"
_MARKER_SEARCH_BYTES = 100  # the chunk follows the PNG header


def _has_marker(path: Path) -> bool:
    """Return whether a file is an image from one of our calibration sets."""
    try:
        with open(path, "rb") as stream:
            return f"{_MARKER_KEY}\0{_MARKER_VALUE}".encode() in stream.read(_MARKER_SEARCH_BYTES)
    except OSError:
        return False


def _find_earlier_set(folder: Path) -> list[Path]:
    """Return the files of a calibration set that we wrote in `folder`.

    The list file counts only if it is as we wrote it: it names each of our images, and no other file that exists.
    """
    images = [path for path in folder.glob("*.png") if _has_marker(path)]
    list_file = folder / LIST_FILE
    if not images or not list_file.is_file():
        return images
    lines = os.fsdecode(list_file.read_bytes()).splitlines()
    if not all(line.endswith(".png") for line in lines):
        return images
    listed = {folder / Path(line).name for line in lines}
    if {path for path in listed if path.exists()} != set(images):
        return images
    return [*images, list_file]


def _check_can_be_folder(folder: Path, outputs: Sequence[Path]) -> None:
    """Raise OutputError if `folder` is a file, is one of the export's `outputs`, or has no parent."""
    is_file = os.path.lexists(folder) and not folder.is_dir()
    is_output = os.path.realpath(folder) in map(os.path.realpath, outputs)
    if is_file or is_output or not folder.absolute().parent.is_dir():
        raise OutputError(f"{folder} cannot be a folder: it is a file, or its parent is missing. Choose another path.")


def _exclude_earlier_set(folder: Path, images: Sequence[Path]) -> list[Path]:
    """Return the images that lie outside `folder`. Raise OutputError if none do, or if one inside is the user's."""
    real_folder = os.path.realpath(folder)
    inside = {image for image in images if os.path.realpath(image.parent) == real_folder}
    outside = [image for image in images if image not in inside]
    if inside and not (outside and all(map(_has_marker, inside))):
        raise OutputError(
            f"{folder} holds {min(inside).name}, one of {flag('--images')}. Choose another folder for "
            f"{flag('--calibration')}."
        )
    return outside


def plan_calibration_set(
    folder: PathLike, images: Sequence[Path], outputs: Sequence[Path]
) -> tuple[list[Path], list[str]]:
    """Check that a calibration set can be written to `folder`, and choose the images to make it from.

    `outputs` are the other files that the export will write. Returns `images` without those of an earlier set in
    `folder`, and a list that describes that set if there is one to replace. Raises OutputError if writing would
    replace any other file.
    """
    folder = Path(folder)
    _check_can_be_folder(folder, outputs)
    sources = _exclude_earlier_set(folder, images)
    earlier_set = set(_find_earlier_set(folder))
    image_paths = [folder / f"{name}.png" for name in assign_calibration_names(sources).values()]
    for path in (folder / LIST_FILE, *image_paths):
        if os.path.lexists(path) and path not in earlier_set:
            raise OutputError(
                f"{path} is not from an earlier {flag('--calibration')}, or was edited, and would be replaced. "
                "Choose another folder."
            )
    if folder.is_dir() and any(folder.iterdir()) and not earlier_set:
        raise OutputError(f"{folder} is not empty. Choose another folder.")
    if not earlier_set:
        return sources, []
    return sources, [f"the calibration set in {folder} ({format_count(len(earlier_set), 'file')})"]


def _write_image(source: Path, destination: Path, input_format: InputFormat) -> None:
    """Preprocess one image and save it with our marker. Raises UnusableImageError."""
    tensor = load_image(source, input_format).tensor[0]
    pixels = (tensor * 255).round().byte().permute(1, 2, 0).numpy()
    if input_format.is_gray or input_format.channels == 1:
        pixels = pixels[..., 0]
    marker = PngImagePlugin.PngInfo()
    marker.add_text(_MARKER_KEY, _MARKER_VALUE)
    Image.fromarray(pixels).save(destination, compress_level=1, pnginfo=marker)


def _format_list(folder: Path, file_names: Sequence[str]) -> bytes:
    """Return the content of the list file.

    Tools differ in where a relative path starts, so the paths are absolute. But RKNN ends any path at a space, so a
    folder with one gets bare names, which RKNN looks for beside the list.
    """
    has_space = len(str(folder.absolute()).split()) > 1
    base = Path() if has_space else folder.absolute()
    return b"".join(os.fsencode(base / name) + b"\n" for name in file_names)


def _publish(staging: Path, folder: Path, file_names: Sequence[str]) -> None:
    """Move the staged files into `folder`, in place of any earlier set."""
    folder.mkdir(exist_ok=True)
    for path in _find_earlier_set(folder):
        path.unlink()
    for name in file_names:
        os.replace(staging / name, folder / name)


@contextmanager
def stage_calibration_set(
    folder: PathLike, images: Sequence[Path], input_format: InputFormat, progress: StageProgress
) -> Iterator[Calibration]:
    """Write a calibration set, whose files appear in `folder` only if the `with` block ends without an error.

    The images are PNG, since JPEG would change the pixels.
    """
    if input_format.channels not in (1, 3):
        raise RequestError(
            f"{flag('--calibration')} writes images, which cannot hold this model's {input_format.channels} channels."
        )
    folder = Path(folder)
    names = assign_calibration_names(images)
    written: list[str] = []
    skipped: list[SkippedImage] = []
    parent = folder.absolute().parent
    with (
        files.reporting_write_errors(folder, parent),
        TemporaryDirectory(prefix=".yolosurgery-", dir=parent) as temporary,
    ):
        staging = Path(temporary)
        for done, (source, name) in enumerate(names.items(), 1):
            file_name = f"{name}.png"
            try:
                _write_image(source, staging / file_name, input_format)
            except UnusableImageError as problem:
                skipped.append(SkippedImage(str(source), str(problem)))
                continue
            written.append(file_name)
            progress(done, len(names), "writing the calibration set")
        if not written:
            raise InputError(f"None of {flag('--images')} is usable ({skipped[0].path}: {skipped[0].reason}).")
        (staging / LIST_FILE).write_bytes(_format_list(folder, written))
        yield Calibration(
            folder=str(folder), list_file=str(folder / LIST_FILE), images=len(written), skipped_images=skipped
        )
        _publish(staging, folder, [*written, LIST_FILE])
