"""Input checks and atomic output, shared by every command."""

import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from yolosurgery.errors import InputError, OutputError
from yolosurgery.safety import limits

PathLike = str | os.PathLike[str]


RUNTIMES = {".onnx": "onnxruntime", ".tflite": "litert", ".xml": "openvino", ".param": "ncnn"}


def is_yaml(path: PathLike) -> bool:
    return Path(path).suffix.lower() in (".yaml", ".yml")


def is_onnx(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def is_graph(path: PathLike) -> bool:
    return Path(path).suffix.lower() in RUNTIMES


@contextmanager
def reading(path: PathLike) -> Iterator[Path]:
    """Check that `path` is a file with something in it, and put its name on any error in reading it."""
    path = Path(path)
    try:
        if not path.exists():
            raise InputError("there is no such file. Check the path.")
        if not path.is_file():
            raise InputError("this is a folder or a device. Name a file.")
        if path.stat().st_size == 0:
            raise InputError("the file is empty. Copy or download it again.")
        limits.enforce(path.stat().st_size, limits.FILE_BYTES, "the file's size in bytes")
        yield path
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    except OSError as error:
        raise InputError(f"{path}: it cannot be read ({error.strerror}). Check the path and permissions.") from error


def sha256(path: PathLike) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as stream:
        while chunk := stream.read(limits.MIB):
            digest.update(chunk)
    return digest.hexdigest()


def check_destination(path: PathLike, force: bool, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse an output path before any work is done."""
    path = Path(path)
    for source in inputs:
        both_exist = os.path.exists(path) and os.path.exists(source)
        if os.path.realpath(path) == os.path.realpath(source) or (both_exist and os.path.samefile(path, source)):
            raise OutputError(f"{path} and {source} are the same file. Choose another name for the output.")
    if not os.path.isdir(path.parent):
        raise OutputError(f"The folder {path.parent} does not exist. Create it, or choose another path.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise OutputError(f"{path} is a folder or a device. Name a file to write.")
    if os.path.lexists(path) and not force:
        raise OutputError(f"{path} already exists. Pass --force to replace it, or choose another name.")
    if not os.access(path.parent, os.W_OK):
        raise OutputError(f"The folder {path.parent} is read-only. Choose another path.")


def check_page_destination(path: PathLike, force: bool, others: Iterable[PathLike]) -> None:
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise OutputError(f"--report writes a web page, so {path} must end in .html.")
    check_destination(path, force, others)


@contextmanager
def staged(path: PathLike, force: bool) -> Iterator[Path]:
    """Yield a temporary name beside `path`. It becomes `path` only if the block ends without an error."""
    path = Path(path)
    check_destination(path, force)
    temporary = path.with_name(f".yolosurgery-{secrets.token_hex(6)}.tmp")
    try:
        temporary.touch(exist_ok=False)
        try:
            yield temporary
            with open(temporary, "r+b") as stream:
                os.fsync(stream.fileno())
            check_destination(path, force)  # it may have appeared while we worked
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror}. Free some space or choose another path.") from error
