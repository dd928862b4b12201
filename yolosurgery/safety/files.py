"""Input checks and atomic output, shared by every command."""

import hashlib
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from yolosurgery.errors import InputError, OutputError, some_of
from yolosurgery.flags import flag
from yolosurgery.safety import limits

PathLike = str | os.PathLike[str]


PICKLE = "data.pkl"  # in a checkpoint's archive
RUNTIMES = {".onnx": "onnxruntime", ".tflite": "litert", ".xml": "openvino", ".param": "ncnn"}


def is_yaml(path: PathLike) -> bool:
    return Path(path).suffix.lower() in (".yaml", ".yml")


def is_onnx(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def is_graph(path: PathLike) -> bool:
    return Path(path).suffix.lower() in RUNTIMES


def graph_in_folder(path: PathLike) -> PathLike:
    """Return the model in an exporter's folder, such as `best_openvino_model/`. Any other path is returned as it is."""
    if not os.path.isdir(path):
        return path
    try:
        inside = sorted(Path(path).iterdir())
    except OSError:
        return path
    if any(each.suffix.lower() == ".npz" for each in inside):  # a device's outputs, perhaps beside its model
        return path
    graphs = [each for each in inside if is_graph(each) and not each.name.endswith((".pnnx.param", ".pnnx.onnx"))]
    # Labels and manifests end in .xml too, and have no weights beside them.
    graphs = [each for each in graphs if each.suffix.lower() != ".xml" or each.with_suffix(".bin").exists()]
    if graphs[1:]:
        raise InputError(f"{path} holds several models: {some_of([each.name for each in graphs], 4)}. Name one.")
    return graphs[0] if graphs else path


def unzipped_checkpoint(path: PathLike) -> Path | None:
    """The folder that holds the pickle, if `path` is what a browser or an archiver made of a checkpoint."""
    path = Path(path)
    patterns = ("*/" * depth + PICKLE for depth in range(3))
    found = [path] if path.name == PICKLE else [each for pattern in patterns for each in sorted(path.glob(pattern))]
    folders = [pickle.parent for pickle in found if os.path.isfile(pickle) and os.path.isdir(pickle.parent / "data")]
    if folders[1:]:
        raise InputError(f"it holds several unzipped checkpoints, such as {folders[0]} and {folders[1]}. Name one.")
    return folders[0] if folders else None


def under(folder: Path) -> dict[str, Path]:
    """The files of an unzipped checkpoint, by the names that they had in its archive."""
    found = sorted([*folder.iterdir(), *folder.glob("data/*"), *folder.glob(".data/*")])
    limits.enforce(len(found), limits.ARCHIVE_ENTRIES, "the number of files in it")
    is_torchs = re.compile(r"\.?data/.*|data\.pkl|constants\.pkl|version|byteorder").fullmatch
    names = {path.relative_to(folder).as_posix(): path for path in found if path.is_file()}
    return {name: path for name, path in names.items() if is_torchs(name)}


@contextmanager
def reading(path: PathLike) -> Iterator[Path]:
    """Check that `path` is a file with something in it, and put its name on any error in reading it."""
    path = Path(path)
    try:
        if not path.exists():
            raise InputError("there is no such file. Check the path.")
        if not path.is_file() and (is_yaml(path) or is_graph(path) or not unzipped_checkpoint(path)):
            raise InputError("this is a folder or a device. Name a file.")
        if path.is_file() and path.stat().st_size == 0:
            raise InputError("the file is empty. Copy or download it again.")
        limits.enforce(path.stat().st_size, limits.FILE_BYTES, "the file's size in bytes")
        yield path
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: a name in it is not UTF-8. Export or download it again.") from error
    except OSError as error:
        raise InputError(f"{path}: it cannot be read ({error.strerror}). Check the path and permissions.") from error


def sha256(path: PathLike) -> str:
    """For an unzipped checkpoint, of its files one after another."""
    digest, folder = hashlib.sha256(), unzipped_checkpoint(path)
    for each in under(folder).values() if folder else [path]:
        with open(each, "rb") as stream:
            while chunk := stream.read(limits.MIB):
                digest.update(chunk)
    return digest.hexdigest()


def for_runtime(path: PathLike) -> str:
    """C++ libraries take a name as UTF-8, whatever the locale has made of it."""
    return os.fsencode(path).decode(errors="replace")


def _temporary_beside(path: Path) -> Path:
    return path.with_name(f".yolosurgery-{secrets.token_hex(6)}.tmp")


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
        raise OutputError(f"{path} already exists. Pass {flag('--force', True)} to replace it, or choose another name.")
    try:  # permissions alone do not tell, on Windows or for root
        with suppress(FileNotFoundError):
            path.lstat()
        trial = _temporary_beside(path)
        try:
            trial.touch(exist_ok=False)
        finally:
            with suppress(OSError):
                trial.unlink()
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def check_destinations(
    paths: Sequence[PathLike], force: bool, inputs: Sequence[PathLike], also_replaced: Sequence[str] = ()
) -> None:
    """Check several outputs. A refusal lists everything that --force would replace, with `also_replaced`."""
    for number, path in enumerate(paths):
        check_destination(path, True, [*inputs, *paths[:number]])
    replaced = [*(str(path) for path in paths if os.path.lexists(path)), *also_replaced]
    if replaced and not force:
        if not replaced[1:]:
            raise OutputError(
                f"{replaced[0]} already exists. Pass {flag('--force', True)} to replace it, or choose another name."
            )
        raise OutputError(
            f"{', '.join(replaced[:-1])} and {replaced[-1]} already exist. "
            f"Pass {flag('--force', True)} to replace all of them, or choose another name."
        )


def check_page_name(path: PathLike) -> None:
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise OutputError(f"{flag('--report')} writes a web page, so {path} must end in .html.")


@contextmanager
def staged(path: PathLike, force: bool) -> Iterator[Path]:
    """Yield a temporary name beside `path`. It becomes `path` only if the block ends without an error."""
    path = Path(path)
    check_destination(path, force)
    temporary = _temporary_beside(path)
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
