"""Reading the two containers that torch.save has used: a zip archive and, before torch 1.6, a sequence of pickles.

torch.load is not used. It hands TorchScript to the JIT, reads the legacy header with an unrestricted
unpickler, and does not check the archive's checksums.
"""

import io
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from yolosurgery.checkpoint import omegaconf_error
from yolosurgery.checkpoint.allowlist import GlobalName, Storage, StorageType
from yolosurgery.checkpoint.archive import Archive, ArchiveEntry, open_archive
from yolosurgery.checkpoint.unpickler import RestrictedUnpickler
from yolosurgery.errors import InputError, UnsafeFileError, first_line
from yolosurgery.safety import files, limits

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle of the legacy container
_CHUNK_BYTES = 4 * limits.MIB
_HEADER_BYTES = 256  # enough to recognise a format
_PICKLE_SIGNATURE = b"\x80"
_ZIP_SIGNATURE = b"PK"
_LFS_SIGNATURE = b"version https://git-lfs"
_UTF8_BOM = b"\xef\xbb\xbf"


class UnpickledFile(NamedTuple):
    """The object that a file holds, and facts about how it was stored."""

    content: Any
    stored_bytes: int  # unpacked
    is_legacy: bool  # in the container from before torch 1.6
    pickle_globals: frozenset[GlobalName]


def _other_format_error(header: bytes) -> InputError:
    """Return the error for a file that is no checkpoint, naming its format if its first bytes show that."""
    text = header.removeprefix(_UTF8_BOM).lstrip().lower()
    if text.startswith(_LFS_SIGNATURE):
        return InputError("this is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.")
    if text.startswith(b"<"):
        return InputError("this is an HTML page, not a checkpoint. Download the file again, from its raw link.")
    if header[:1] == b"\x08" and header[2:3] in (b"\x12", b"\x3a"):  # protobuf: the IR version, then a name or graph
        return InputError("this is an ONNX model, not a checkpoint. Use the .pt that it was exported from.")
    return InputError("this is not a PyTorch checkpoint. Use a .pt file that YOLOv5's training saved.")


def _fill_storage(storage: Storage, stream: IO[bytes]) -> None:
    """Read a storage's bytes straight into its memory."""
    memory = storage.elements.view(torch.uint8).numpy().data
    for start in range(0, len(memory), _CHUNK_BYTES):
        chunk = memory[start : start + _CHUNK_BYTES]
        if stream.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
            raise EOFError("a tensor's data ends early")


class _StorageAllocator:
    """Allocates the storages that a pickle refers to, but no more bytes in all than the file could fill."""

    def __init__(self, available_bytes: int) -> None:
        self.storages: dict[str, Storage] = {}  # by torch's key
        self._available_bytes = available_bytes

    def persistent_load(self, persistent_id: Any) -> Any:
        """Return the storage that one of torch's persistent ids refers to. Its data is read later."""
        if persistent_id[0] == "module":  # the legacy container stores each class with its source code
            return persistent_id[1]
        _tag, storage_type, key, _device, count, *view_metadata = persistent_id
        is_well_typed = isinstance(storage_type, StorageType) and type(count) is int and isinstance(key, str)
        if not is_well_typed or any(view_metadata):
            raise TypeError("a tensor's storage is of an unknown kind")
        if key not in self.storages:
            self._available_bytes -= count * storage_type.dtype.itemsize
            if self._available_bytes < 0:
                raise EOFError("its tensors need more data than it holds")
            self.storages[key] = Storage(torch.empty(count, dtype=storage_type.dtype))
        return self.storages[key]


def _find_storage_entry(entries: Mapping[str, ArchiveEntry], key: str, storage: Storage) -> ArchiveEntry:
    """Return the archive's entry with a storage's data, which must be of exactly the storage's size."""
    entry = entries.get(f"data/{key}")
    if entry is None:
        raise EOFError(f"the tensor data/{key[:40]} is missing")
    if entry.size != storage.elements.nbytes:
        raise EOFError(f"the tensor data/{key[:40]} has the wrong length")
    return entry


def _read_entry(entry: ArchiveEntry, max_bytes: int) -> bytes:
    with entry.open() as stream:
        return stream.read(max_bytes)


def _read_archive_pickle(entries: Mapping[str, ArchiveEntry]) -> bytes:
    """Return the bytes of data.pkl, if the archive is a checkpoint that we can read."""
    if "constants.pkl" in entries:
        raise InputError("this is a TorchScript export, not a checkpoint. Use the .pt it was exported from.")
    if "byteorder" in entries and _read_entry(entries["byteorder"], 3) == b"big":
        raise InputError("it was saved on a big-endian machine. Load and save it with torch on this one.")
    entry = entries[files.PICKLE_NAME]
    limits.enforce(entry.size, limits.PICKLE_BYTES, "its pickle's size in bytes")
    pickled = _read_entry(entry, limits.PICKLE_BYTES)
    if pickled.startswith(_LFS_SIGNATURE):
        raise _other_format_error(pickled)
    return pickled


def _read_archive(archive: Archive) -> UnpickledFile:
    """Read the zip container: data.pkl, and then one entry for each storage."""
    pickled = _read_archive_pickle(archive.entries)
    unpacked_bytes = sum(entry.size for entry in archive.entries.values())
    allocator = _StorageAllocator(unpacked_bytes)
    unpickler = RestrictedUnpickler(io.BytesIO(pickled), allocator.persistent_load)
    try:
        content = unpickler.load()
    except UnsafeFileError as error:
        raise omegaconf_error.explain_refusal(pickled) or error from None
    except (TypeError, ValueError, KeyError, AttributeError, RuntimeError) as error:
        if not archive.has_checksums:  # so it may well be damaged
            raise
        raise InputError(
            f"its checksums are right, but it holds something that we cannot read ({first_line(error)}). "
            "Load it where it was made, and save only the model."
        ) from error
    for key, storage in allocator.storages.items():
        if storage.elements.numel():  # some archivers leave out empty files
            with _find_storage_entry(archive.entries, key, storage).open() as stream:
                _fill_storage(storage, stream)
    return UnpickledFile(content, unpacked_bytes, is_legacy=False, pickle_globals=frozenset(unpickler.pickle_globals))


def _read_legacy(stream: IO[bytes], file_bytes: int) -> UnpickledFile:
    """Read the legacy container: five pickles, and then each storage's length and data."""
    allocator = _StorageAllocator(file_bytes)
    pickles = io.BytesIO(stream.read(limits.PICKLE_BYTES))
    pickle_globals: set[GlobalName] = set()

    def load_next_pickle() -> Any:
        unpickler = RestrictedUnpickler(pickles, allocator.persistent_load)
        try:
            return unpickler.load()
        finally:
            pickle_globals.update(unpickler.pickle_globals)
            if pickles.tell() == limits.PICKLE_BYTES:
                raise limits.exceeded_error(limits.PICKLE_BYTES, "its pickle's size in bytes")

    magic = load_next_pickle()
    if type(magic) is not int or magic != _LEGACY_MAGIC:
        raise InputError("this is a plain pickle, not a checkpoint. Save the model with torch.save.")
    load_next_pickle()  # the version of the format
    load_next_pickle()  # a description of the system
    content = load_next_pickle()
    storage_keys = load_next_pickle()
    if type(storage_keys) is not list or sorted(storage_keys) != sorted(allocator.storages):
        raise EOFError("its list of tensors is incomplete")

    stream.seek(pickles.tell())
    for key in storage_keys:
        (count,) = struct.unpack("<q", stream.read(8))
        storage = allocator.storages[key]
        if count != storage.elements.numel():
            raise EOFError("a tensor's data has the wrong length")
        _fill_storage(storage, stream)
    return UnpickledFile(content, file_bytes, is_legacy=True, pickle_globals=frozenset(pickle_globals))


def _read_either_container(path: Path) -> UnpickledFile:
    if not files.find_unzipped_checkpoint(path):
        with open(path, "rb") as stream:
            header = stream.read(_HEADER_BYTES)
            stream.seek(0)
            if header.startswith(_PICKLE_SIGNATURE):
                return _read_legacy(stream, path.stat().st_size)
        if not header.startswith(_ZIP_SIGNATURE):
            raise _other_format_error(header)
    with open_archive(path) as archive:
        return _read_archive(archive)


def unpickle_file(path: Path) -> UnpickledFile:
    """Read what torch.save wrote, without running any of its code. Raises InputError for a file that is unusable.

    The content is not safe to copy or recurse into until `content_checks` has passed it.
    """
    try:
        return _read_either_container(path)
    except (InputError, PermissionError):
        raise
    except Exception as error:  # broken bytes can make zipfile and pickle raise nearly anything
        raise InputError(
            f"the file is truncated or damaged ({first_line(error)}). Copy or download it again."
        ) from error
