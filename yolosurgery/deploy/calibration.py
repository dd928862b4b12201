"""--calibration: the images as the model sees them, and the list that toolchains read."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from yolosurgery.data.images import InputFormat, UnusableImage, calibration_names, load_picture
from yolosurgery.errors import InputError, OutputError, RequestError
from yolosurgery.options import Stages
from yolosurgery.results import Calibration, SkippedImage
from yolosurgery.safety.files import PathLike

LIST = "list.txt"


def check_folder(folder: PathLike, images: Sequence[Path], force: bool) -> None:
    folder, real = Path(folder), Path(os.path.realpath(folder))
    if inside := next((image for image in images if Path(os.path.realpath(image.parent)) == real), None):
        raise OutputError(f"{folder} holds {inside.name}, one of --images. Choose another folder for --calibration.")
    if not folder.absolute().parent.is_dir() or (os.path.lexists(folder) and not folder.is_dir()):
        raise OutputError(f"{folder} cannot be a folder: it is a file, or its parent is missing. Choose another path.")
    if folder.is_dir() and any(folder.iterdir()) and not (force and (folder / LIST).is_file()):
        advice = "Pass --force to replace its set, or choose" if (folder / LIST).is_file() else "Choose"
        raise OutputError(f"{folder} is not empty. {advice} another folder.")


def _remove_last_set(folder: Path) -> None:
    """Only what its list names, and only there."""
    listed = os.fsdecode((folder / LIST).read_bytes()).splitlines() if (folder / LIST).is_file() else []
    for name in (Path(line).name for line in listed if line.endswith(".png")):
        (folder / name).unlink(missing_ok=True)


@contextmanager
def staged_set(folder: PathLike, images: Sequence[Path], form: InputFormat, progress: Stages) -> Iterator[Calibration]:
    """The files appear only if the block ends without an error. They are PNG, since JPEG would change the pixels."""
    if form.channels not in (1, 3):
        raise RequestError(f"--calibration writes images, which cannot hold this model's {form.channels} channels.")
    folder, names, written, skipped = Path(folder), calibration_names(images), [], []
    try:
        with TemporaryDirectory(prefix=".yolosurgery-", dir=folder.absolute().parent) as temporary:
            for done, (path, name) in enumerate(names.items(), 1):
                try:
                    pixels = (load_picture(path, form).tensor[0] * 255).round().byte().permute(1, 2, 0).numpy()
                except UnusableImage as problem:
                    skipped.append(SkippedImage(str(path), str(problem)))
                    continue
                image = Image.fromarray(pixels[..., 0] if form.is_gray or form.channels == 1 else pixels)
                image.save(Path(temporary, f"{name}.png"), compress_level=1)
                written.append(f"{name}.png")
                progress(done, len(names), "writing the calibration set")
            if not written:
                raise InputError(f"None of --images is usable ({skipped[0].path}: {skipped[0].reason}).")
            # Tools differ in where a relative path starts. RKNN's starts at the list, and it ends any path at a space.
            base = Path() if len(str(folder.absolute()).split()) > 1 else folder.absolute()
            Path(temporary, LIST).write_bytes(b"".join(os.fsencode(base / name) + b"\n" for name in written))
            yield Calibration(str(folder), str(folder / LIST), len(written), skipped)
            folder.mkdir(exist_ok=True)
            _remove_last_set(folder)
            for name in (*written, LIST):
                os.replace(Path(temporary, name), folder / name)
    except OSError as error:
        raise OutputError(
            f"Cannot write {folder}: {error.strerror}. Free some space or choose another path."
        ) from error
