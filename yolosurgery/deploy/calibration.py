"""--calibration: the images as the model sees them, and the list that toolchains read."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image, PngImagePlugin

from yolosurgery.data.images import InputFormat, UnusableImage, calibration_names, load_image
from yolosurgery.errors import InputError, OutputError, RequestError, counted
from yolosurgery.flags import flag
from yolosurgery.options import StageProgress
from yolosurgery.results import Calibration, SkippedImage
from yolosurgery.safety.files import PathLike

LIST = "list.txt"
_MARK = "Software", "yolosurgery"  # in each image, so that no file of the user's is ever taken for ours


def _is_ours(path: Path) -> bool:
    try:
        with open(path, "rb") as stream:
            return "\0".join(_MARK).encode() in stream.read(100)
    except OSError:
        return False


def _earlier_set(folder: Path) -> list[Path]:
    """The images that we wrote there, and the list if it is as we wrote it: with each of those, and no others."""
    images = [path for path in folder.glob("*.png") if _is_ours(path)]
    lines = os.fsdecode((folder / LIST).read_bytes()).splitlines() if images and (folder / LIST).is_file() else []
    listed = {folder / Path(line).name for line in lines}
    is_unedited = all(line.endswith(".png") for line in lines) and set(filter(Path.exists, listed)) == set(images)
    return [*images, folder / LIST] if lines and is_unedited else images


def sources_for(folder: PathLike, images: Sequence[Path], outputs: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """Return `images` without an earlier set in `folder`, and words for that set if there is one to replace.

    Raises if writing there would cost any other file.
    """
    folder, real = Path(folder), os.path.realpath(folder)
    is_taken = (os.path.lexists(folder) and not folder.is_dir()) or real in map(os.path.realpath, outputs)
    if is_taken or not folder.absolute().parent.is_dir():
        raise OutputError(f"{folder} cannot be a folder: it is a file, or its parent is missing. Choose another path.")
    inside = {image for image in images if os.path.realpath(image.parent) == real}
    sources = [image for image in images if image not in inside]
    if inside and not (sources and all(map(_is_ours, inside))):
        raise OutputError(
            f"{folder} holds {min(inside).name}, one of {flag('--images')}. Choose another folder for "
            f"{flag('--calibration')}."
        )
    earlier = set(_earlier_set(folder))
    wanted = [folder / LIST, *(folder / f"{name}.png" for name in calibration_names(sources).values())]
    if other := next((path for path in wanted if os.path.lexists(path) and path not in earlier), None):
        raise OutputError(
            f"{other} is not from an earlier {flag('--calibration')}, or was edited, and would be replaced. "
            "Choose another folder."
        )
    if folder.is_dir() and any(folder.iterdir()) and not earlier:
        raise OutputError(f"{folder} is not empty. Choose another folder.")
    return sources, [f"the calibration set in {folder} ({counted(len(earlier), 'file')})"] if earlier else []


@contextmanager
def staged_set(
    folder: PathLike, images: Sequence[Path], form: InputFormat, progress: StageProgress
) -> Iterator[Calibration]:
    """The files appear only if the block ends without an error. They are PNG, since JPEG would change the pixels."""
    if form.channels not in (1, 3):
        raise RequestError(
            f"{flag('--calibration')} writes images, which cannot hold this model's {form.channels} channels."
        )
    folder, names, written, skipped = Path(folder), calibration_names(images), [], []
    mark = PngImagePlugin.PngInfo()
    mark.add_text(*_MARK)
    try:
        with TemporaryDirectory(prefix=".yolosurgery-", dir=folder.absolute().parent) as temporary:
            for done, (path, name) in enumerate(names.items(), 1):
                try:
                    pixels = (load_image(path, form).tensor[0] * 255).round().byte().permute(1, 2, 0).numpy()
                except UnusableImage as problem:
                    skipped.append(SkippedImage(str(path), str(problem)))
                    continue
                image = Image.fromarray(pixels[..., 0] if form.is_gray or form.channels == 1 else pixels)
                image.save(Path(temporary, f"{name}.png"), compress_level=1, pnginfo=mark)
                written.append(f"{name}.png")
                progress(done, len(names), "writing the calibration set")
            if not written:
                raise InputError(f"None of {flag('--images')} is usable ({skipped[0].path}: {skipped[0].reason}).")
            # Tools differ in where a relative path starts. RKNN's starts at the list, and it ends any path at a space.
            base = Path() if len(str(folder.absolute()).split()) > 1 else folder.absolute()
            Path(temporary, LIST).write_bytes(b"".join(os.fsencode(base / name) + b"\n" for name in written))
            yield Calibration(str(folder), str(folder / LIST), len(written), skipped)
            folder.mkdir(exist_ok=True)
            for path in _earlier_set(folder):
                path.unlink()
            for name in (*written, LIST):
                os.replace(Path(temporary, name), folder / name)
    except OSError as error:
        raise OutputError(
            f"Cannot write {folder}: {error.strerror}. Free some space or choose another path."
        ) from error
