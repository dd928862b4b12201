"""The two containers that torch.save has used: a zip archive and, before torch 1.6, a run of pickles.

torch.load is not used. It hands TorchScript to the JIT, reads the old header with an unrestricted
unpickler, and does not check the archive's checksums.
"""

import io
import struct
import zipfile
from pathlib import Path
from typing import IO, Any

import torch

from yolosurgery.checkpoint.allowed import Storage, StorageType
from yolosurgery.checkpoint.unpickler import Unpickler
from yolosurgery.errors import InputError, first_line
from yolosurgery.safety import limits

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_CHUNK = 4 * limits.MIB


def _other_format(start: bytes) -> str:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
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


def _read_zip(stream: IO[bytes], size: int) -> tuple[Any, int]:
    with zipfile.ZipFile(stream) as archive:
        entries = archive.infolist()
        limits.enforce(len(entries), limits.ARCHIVE_ENTRIES, "the number of entries in its archive")
        unpacked = sum(entry.file_size for entry in entries)
        allowance = min(limits.UNPACKED_BYTES, size * limits.UNPACKED_RATIO + limits.SLACK_BYTES)
        limits.enforce(unpacked, allowance, "its unpacked size in bytes")
        if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
            raise InputError("its archive uses a compression that torch does not. Get the original .pt file.")
        names = set(archive.namelist())
        pickles = [name for name in names if name.endswith("/data.pkl") and name.count("/") == 1]
        if len(pickles) != 1:
            raise InputError("this is a zip archive, but not a checkpoint. Unpack it and use the .pt file inside.")
        folder = pickles[0].removesuffix("data.pkl")
        if f"{folder}constants.pkl" in names:
            raise InputError("this is a TorchScript export, not a checkpoint. Use the .pt it was exported from.")
        if f"{folder}byteorder" in names and archive.open(f"{folder}byteorder").read(3) == b"big":
            raise InputError("it was saved on a big-endian machine. Load and save it with torch on this one.")
        limits.enforce(archive.getinfo(pickles[0]).file_size, limits.PICKLE_BYTES, "its pickle's size in bytes")
        storages = _Storages(unpacked)
        with archive.open(pickles[0]) as member:
            pickled = io.BytesIO(member.read(limits.PICKLE_BYTES))
        content = Unpickler(pickled, storages).load()
        for key, storage in storages.by_key.items():
            entry = archive.getinfo(f"{folder}data/{key}")
            if entry.file_size != storage.elements.nbytes:
                raise EOFError("a tensor's data has the wrong length")
            with archive.open(entry) as member:
                _fill(member, storage)
    return content, unpacked


def _read_legacy(stream: IO[bytes], size: int) -> tuple[Any, int]:
    storages, pickles = _Storages(size), io.BytesIO(stream.read(limits.PICKLE_BYTES))

    def next_pickle() -> Any:
        try:
            return Unpickler(pickles, storages).load()
        finally:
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
    return content, size


def read(path: Path) -> tuple[Any, int, bool]:
    """What the file holds, the bytes of data behind it, and whether it is in the old container."""
    with open(path, "rb") as stream:
        start = stream.read(256)
        stream.seek(0)
        legacy = start[:1] == b"\x80"
        if not legacy and start[:2] != b"PK":
            raise InputError(_other_format(start))
        try:
            return *(_read_legacy if legacy else _read_zip)(stream, path.stat().st_size), legacy
        except InputError:
            raise
        except Exception as error:  # broken bytes can make zipfile and pickle raise nearly anything
            raise InputError(
                f"the file is truncated or damaged ({first_line(error)}). Copy or download it again."
            ) from error
