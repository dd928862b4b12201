"""Input checks and atomic output, shared by every command."""

import hashlib
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeGuard

from yolosurgery.errors import InputError, OutputError, format_names
from yolosurgery.flags import flag
from yolosurgery.safety import limits

PathLike = str | os.PathLike[str]

PICKLE_NAME = "data.pkl"  # in a checkpoint's archive
RUNTIME_BY_SUFFIX = {
    ".onnx": "onnxruntime",
    ".tflite": "litert",
    ".xml": "openvino",
    ".param": "ncnn",
    ".mlpackage": "coreml",
    ".rknn": "rknn",
}
_UNZIPPED_SEARCH_DEPTH = 2  # how many folders above data.pkl a user may name
_TORCH_ARCHIVE_ENTRY = re.compile(r"\.?data/.*|data\.pkl|constants\.pkl|version|byteorder")


def is_path(given: object) -> TypeGuard[PathLike]:
    """Return whether an argument is a path, and not a live model or a callable."""
    return isinstance(given, str | os.PathLike)


def is_yaml(path: PathLike) -> bool:
    """Return whether `path` has a yaml suffix."""
    return Path(path).suffix.lower() in (".yaml", ".yml")


def is_onnx(path: PathLike) -> bool:
    """Return whether `path` has the suffix .onnx."""
    return Path(path).suffix.lower() == ".onnx"


def is_graph(path: PathLike) -> bool:
    """Return whether `path` has the suffix of an exported graph."""
    return Path(path).suffix.lower() in RUNTIME_BY_SUFFIX


def is_package(path: PathLike) -> bool:
    """Return whether `path` is a Core ML package, which is a folder."""
    return Path(path).suffix.lower() == ".mlpackage" and os.path.isdir(path)


def is_exported_model(path: Path) -> bool:
    """Return whether a file in an exporter's folder is the model, and not a by-product with the same suffix."""
    if not is_graph(path) or path.name.endswith((".pnnx.param", ".pnnx.onnx")):
        return False
    # Labels and manifests end in .xml too, and have no weights beside them.
    return path.suffix.lower() != ".xml" or path.with_suffix(".bin").exists()


def find_graph_in_folder(path: PathLike) -> PathLike:
    """Return the model in an exporter's folder, such as `best_openvino_model/`. Any other path is returned as it is."""
    if not os.path.isdir(path) or is_package(path):
        return path
    try:
        children = sorted(Path(path).iterdir())
    except OSError:
        return path
    if any(child.suffix.lower() == ".npz" for child in children):  # a device's outputs, perhaps beside its model
        return path
    graphs = [child for child in children if is_exported_model(child)]
    if len(graphs) > 1:
        raise InputError(f"{path} holds several models: {format_names([graph.name for graph in graphs], 4)}. Name one.")
    return graphs[0] if graphs else path


def find_unzipped_checkpoint(path: PathLike) -> Path | None:
    """Return the folder that holds data.pkl if `path` is a checkpoint that was unzipped, or else None.

    Browsers and archivers do that. `path` may be data.pkl, its folder, or a folder up to two levels above that.
    """
    path = Path(path)
    if path.name == PICKLE_NAME:
        pickles = [path]
    else:
        pickles = []
        for depth in range(_UNZIPPED_SEARCH_DEPTH + 1):
            pickles += sorted(path.glob("*/" * depth + PICKLE_NAME))
    folders = [file.parent for file in pickles if os.path.isfile(file) and os.path.isdir(file.parent / "data")]
    if len(folders) > 1:
        raise InputError(f"it holds several unzipped checkpoints, such as {folders[0]} and {folders[1]}. Name one.")
    return folders[0] if folders else None


def list_checkpoint_files(folder: Path) -> dict[str, Path]:
    """Return the files of an unzipped checkpoint, by the names that they had in its archive."""
    paths = sorted([*folder.iterdir(), *folder.glob("data/*"), *folder.glob(".data/*")])
    limits.enforce(len(paths), limits.ARCHIVE_ENTRIES, "the number of files in it")
    by_name = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    return {name: path for name, path in by_name.items() if _TORCH_ARCHIVE_ENTRY.fullmatch(name)}


def _check_input(path: Path) -> None:
    """Refuse anything but an unzipped checkpoint, or a file that is neither empty nor too large."""
    if not path.exists():
        raise InputError("there is no such file. Check the path.")
    if path.is_file():
        if path.stat().st_size == 0:
            raise InputError("the file is empty. Copy or download it again.")
    elif not is_package(path) and (is_yaml(path) or is_graph(path) or not find_unzipped_checkpoint(path)):
        raise InputError("this is a folder or a device. Name a file.")
    limits.enforce(path.stat().st_size, limits.FILE_BYTES, "the file's size in bytes")


@contextmanager
def reading(path: PathLike) -> Iterator[Path]:
    """Check an input file, and prefix its path to any error in reading it inside this block."""
    path = Path(path)
    try:
        _check_input(path)
        yield path
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: a name in it is not UTF-8. Export or download it again.") from error
    except OSError as error:
        raise InputError(f"{path}: it cannot be read ({error.strerror}). Check the path and permissions.") from error


def sha256(path: PathLike) -> str:
    """Return the hex SHA-256 of a file, or of the files of a package or an unzipped checkpoint one after another."""
    parts: Iterable[PathLike] = [path]
    if is_package(path):
        parts = sorted(part for part in Path(path).rglob("*") if part.is_file())
    elif folder := find_unzipped_checkpoint(path):
        parts = list_checkpoint_files(folder).values()
    digest = hashlib.sha256()
    for part in parts:
        with open(part, "rb") as stream:
            while chunk := stream.read(limits.MIB):
                digest.update(chunk)
    return digest.hexdigest()


def to_utf8_path(path: PathLike) -> str:
    """Return a path as a C++ runtime takes it: its bytes read as UTF-8, whatever the locale has made of them."""
    return os.fsencode(path).decode(errors="replace")


def _temporary_path_beside(path: Path) -> Path:
    return path.with_name(f".yolosurgery-{secrets.token_hex(6)}.tmp")


def _is_same_file(a: PathLike, b: PathLike) -> bool:
    """Return whether two paths lead to one file, through symbolic or hard links too. Neither has to exist."""
    if os.path.realpath(a) == os.path.realpath(b):
        return True
    return os.path.exists(a) and os.path.exists(b) and os.path.samefile(a, b)


def _already_exists_error(names: Sequence[str]) -> OutputError:
    force = flag("--force", True)
    if len(names) == 1:
        return OutputError(f"{names[0]} already exists. Pass {force} to replace it, or choose another name.")
    return OutputError(
        f"{', '.join(names[:-1])} and {names[-1]} already exist. "
        f"Pass {force} to replace all of them, or choose another name."
    )


def _check_writable(path: Path) -> None:
    """Create and delete a file beside `path`. Permissions alone do not tell, on Windows or for root."""
    try:
        with suppress(FileNotFoundError):
            path.lstat()  # fails on a name that the file system cannot have, such as one that is too long
        trial = _temporary_path_beside(path)
        try:
            trial.touch(exist_ok=False)
        finally:
            with suppress(OSError):
                trial.unlink()
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def check_destination(path: PathLike, force: bool, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse an output path that is one of `inputs`, cannot be written, or exists without `force`.

    Commands call this before they do any work.
    """
    path = Path(path)
    for source in inputs:
        if _is_same_file(path, source):
            raise OutputError(f"{path} and {source} are the same file. Choose another name for the output.")
    if not os.path.isdir(path.parent):
        raise OutputError(f"The folder {path.parent} does not exist. Create it, or choose another path.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise OutputError(f"{path} is a folder or a device. Name a file to write.")
    if os.path.lexists(path) and not force:
        raise _already_exists_error([str(path)])
    _check_writable(path)


def check_destinations(
    paths: Sequence[PathLike], force: bool, inputs: Sequence[PathLike], also_replaced: Sequence[str] = ()
) -> None:
    """Check several output paths, which must also differ from each other.

    A refusal lists everything that --force would replace: those of `paths` that exist, and `also_replaced`.
    """
    for index, path in enumerate(paths):
        check_destination(path, force=True, inputs=[*inputs, *paths[:index]])
    existing = [str(path) for path in paths if os.path.lexists(path)]
    replaced = [*existing, *also_replaced]
    if replaced and not force:
        raise _already_exists_error(replaced)


def check_report_suffix(path: PathLike) -> None:
    """Refuse a path for --report that does not have an HTML suffix."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise OutputError(f"{flag('--report')} writes a web page, so {path} must end in .html.")


@contextmanager
def reporting_write_errors(name: object, folder: Path) -> Iterator[None]:
    """Turn an OSError from writing in `folder` into an OutputError about `name`. One about another file passes."""
    try:
        yield
    except OSError as error:
        failed_path = Path(error.filename) if is_path(error.filename) else folder
        if not failed_path.absolute().is_relative_to(folder.absolute()):
            raise
        raise OutputError(f"Cannot write {name}: {error.strerror}. Free some space or choose another path.") from error


@contextmanager
def atomic_write(path: PathLike, force: bool) -> Iterator[Path]:
    """Write a file atomically: yield a temporary path, which becomes `path` only if the block ends without an error."""
    path = Path(path)
    check_destination(path, force)
    temporary = _temporary_path_beside(path)
    with reporting_write_errors(path, path.parent):
        temporary.touch(exist_ok=False)
        try:
            yield temporary
            with open(temporary, "r+b") as stream:
                os.fsync(stream.fileno())
            check_destination(path, force)  # it may have appeared while we worked
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
