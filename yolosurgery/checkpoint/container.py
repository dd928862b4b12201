"""The two containers that torch.save has used: a zip archive and, before torch 1.6, a run of pickles.

torch.load is not used. It hands TorchScript to the JIT, reads the old header with an unrestricted
unpickler, and does not check the archive's checksums.
"""

import io
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from yolosurgery.checkpoint import omegaconf
from yolosurgery.checkpoint.allowed import Storage, StorageType
from yolosurgery.checkpoint.archive import Archive, Entry, opened
from yolosurgery.checkpoint.unpickler import Unpickler
from yolosurgery.errors import InputError, UnsafeFileError, first_line
from yolosurgery.safety import files, limits

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_CHUNK = 4 * limits.MIB
_LFS = b"version https://git-lfs"


class Stored(NamedTuple):
    content: Any
    size: int  # the bytes of data behind it
    is_legacy: bool  # in the old container
    named: frozenset[tuple[str, str]]  # the classes and functions that its pickle names


def _other_format(start: bytes) -> str:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(_LFS):
        return "this is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository."
    if text.startswith(b"<"):
        return "this is an HTML page, not a checkpoint. Download the file again, from its raw link."
    if start[:1] == b"\x08" and start[2:3] in (b"\x12", b"\x3a"):  # protobuf: the IR version, then a name or graph
        return "this is an ONNX model, not a checkpoint. Use the .pt that it was exported from."
    return "this is not a PyTorch checkpoint. Use a .pt file that YOLOv5's training saved."


def _fill(stream: IO[bytes], storage: Storage) -> None:
    target = storage.elements.view(torch.uint8).numpy().data
    for start in range(0, len(target), _CHUNK):
        chunk = target[start : start + _CHUNK]
        if stream.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
            raise EOFError("a tensor's data ends early")


class _Storages:
    """The storages that a pickle refers to, allocated only as far as the file can fill them."""

    def __init__(self, available: int) -> None:
        self.by_key: dict[str, Storage] = {}
        self.available = available

    def __call__(self, reference: Any) -> Any:
        if reference[0] == "module":  # the old container stores each class with its source code
            return reference[1]
        _, kind, key, _device, count, *view = reference
        if not isinstance(kind, StorageType) or type(count) is not int or not isinstance(key, str) or any(view):
            raise TypeError("a tensor's storage is of an unknown kind")
        if key not in self.by_key:
            self.available -= count * kind.dtype.itemsize
            if self.available < 0:
                raise EOFError("its tensors need more data than it holds")
            self.by_key[key] = Storage(torch.empty(count, dtype=kind.dtype))
        return self.by_key[key]


def _tensor_entry(entries: Mapping[str, Entry], key: str, storage: Storage) -> Entry:
    entry = entries.get(f"data/{key}")
    if entry is None:
        raise EOFError(f"the tensor data/{key[:40]} is missing")
    if entry.size != storage.elements.nbytes:
        raise EOFError(f"the tensor data/{key[:40]} has the wrong length")
    return entry


def _start_of(entry: Entry, length: int) -> bytes:
    with entry.open() as stream:
        return stream.read(length)


def _read_archive(archive: Archive) -> Stored:
    entries = archive.entries
    if "constants.pkl" in entries:
        raise InputError("this is a TorchScript export, not a checkpoint. Use the .pt it was exported from.")
    if "byteorder" in entries and _start_of(entries["byteorder"], 3) == b"big":
        raise InputError("it was saved on a big-endian machine. Load and save it with torch on this one.")
    limits.enforce(entries[files.PICKLE].size, limits.PICKLE_BYTES, "its pickle's size in bytes")
    unpacked, pickled = (
        sum(entry.size for entry in entries.values()),
        _start_of(entries[files.PICKLE], limits.PICKLE_BYTES),
    )
    if pickled.startswith(_LFS):
        raise InputError(_other_format(pickled))
    storages = _Storages(unpacked)
    unpickler = Unpickler(io.BytesIO(pickled), storages)
    try:
        content = unpickler.load()
    except UnsafeFileError as error:
        raise omegaconf.refusal_for(pickled) or error from None
    except (TypeError, ValueError, KeyError, AttributeError, RuntimeError) as error:
        if not archive.has_checksums:
            raise
        raise InputError(
            f"its checksums are right, but it holds something that we cannot read ({first_line(error)}). "
            "Load it where it was made, and save only the model."
        ) from error
    for key, storage in storages.by_key.items():
        if storage.elements.numel():  # some archivers leave out empty files
            with _tensor_entry(entries, key, storage).open() as member:
                _fill(member, storage)
    return Stored(content, unpacked, False, frozenset(unpickler.named))


def _read_legacy(stream: IO[bytes], size: int) -> Stored:
    storages, pickles = _Storages(size), io.BytesIO(stream.read(limits.PICKLE_BYTES))
    named: set[tuple[str, str]] = set()

    def next_pickle() -> Any:
        unpickler = Unpickler(pickles, storages)
        try:
            return unpickler.load()
        finally:
            named.update(unpickler.named)
            if pickles.tell() == limits.PICKLE_BYTES:
                raise limits.exceeded(limits.PICKLE_BYTES, "its pickle's size in bytes")

    magic = next_pickle()
    if type(magic) is not int or magic != _LEGACY_MAGIC:
        raise InputError("this is a plain pickle, not a checkpoint. Save the model with torch.save.")
    _version, _system, content, keys = (next_pickle() for _ in range(4))
    if type(keys) is not list or sorted(keys) != sorted(storages.by_key):
        raise EOFError("its list of tensors is incomplete")
    stream.seek(pickles.tell())
    for key in keys:
        (count,) = struct.unpack("<q", stream.read(8))
        if count != storages.by_key[key].elements.numel():
            raise EOFError("a tensor's data has the wrong length")
        _fill(stream, storages.by_key[key])
    return Stored(content, size, True, frozenset(named))


def _read(path: Path) -> Stored:
    if not files.unzipped_checkpoint(path):
        with open(path, "rb") as stream:
            start = stream.read(256)
            stream.seek(0)
            if start[:1] == b"\x80":
                return _read_legacy(stream, path.stat().st_size)
        if start[:2] != b"PK":
            raise InputError(_other_format(start))
    with opened(path) as archive:
        return _read_archive(archive)


def read(path: Path) -> Stored:
    try:
        return _read(path)
    except (InputError, PermissionError):
        raise
    except Exception as error:  # broken bytes can make zipfile and pickle raise nearly anything
        raise InputError(
            f"the file is truncated or damaged ({first_line(error)}). Copy or download it again."
        ) from error
