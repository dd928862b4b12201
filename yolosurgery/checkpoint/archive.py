"""The entries of torch's zip container: as torch wrote them, zipped again in any way, or unzipped into a folder."""

import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from io import FileIO
from pathlib import Path
from typing import IO, NamedTuple

from yolosurgery.errors import InputError
from yolosurgery.safety import files, limits
from yolosurgery.safety.files import PICKLE_NAME

_ENCRYPTED_FLAG = 0x1  # in a zip member's `flag_bits`
_ZIP64_BYTES = 1 << 31  # a member of this size or more needs the ZIP64 extension


class ArchiveEntry(NamedTuple):
    """One file of a checkpoint's archive."""

    size: int  # unpacked, in bytes
    open: Callable[[], IO[bytes]]


class Archive(NamedTuple):
    """The files of one checkpoint, whether they are in a zip file or in a folder."""

    entries: Mapping[str, ArchiveEntry]  # by their paths relative to the folder of data.pkl
    has_checksums: bool
    has_torch_layout: bool  # laid out as torch.save left it, so that torch.load reads it


def _select_checkpoint_entries(entries: Mapping[str, ArchiveEntry]) -> dict[str, ArchiveEntry]:
    """Return the entries under the folder that holds data.pkl, by their paths relative to it."""
    pickles = sorted(name for name in entries if name.rpartition("/")[2] == PICKLE_NAME)
    if not pickles:
        raise InputError("this is a zip archive, but not a checkpoint. Unpack it and use the .pt file inside.")
    folders = [name.removesuffix(PICKLE_NAME) for name in pickles]
    if len(folders) > 1:
        first, second = (folder or "its top" for folder in folders[:2])
        raise InputError(
            f"it holds several checkpoints, in {first} and {second}. Unzip it, and name one of those folders."
        )
    folder = folders[0]
    return {name.removeprefix(folder): entry for name, entry in entries.items() if name.startswith(folder)}


def _check_members(members: list[zipfile.ZipInfo], zip_bytes: int) -> None:
    """Refuse a zip bomb, a compression method that torch does not use, and encryption."""
    max_unpacked = min(limits.UNPACKED_BYTES, zip_bytes * limits.UNPACKED_RATIO + limits.SLACK_BYTES)
    limits.enforce(sum(member.file_size for member in members), max_unpacked, "its unpacked size in bytes")
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise InputError(
            "it was zipped again with a compression that torch does not use. Unzip it, and name the folder."
        )
    if any(member.flag_bits & _ENCRYPTED_FLAG for member in members):
        raise InputError("it was zipped again with a password. Unzip it, and name the folder.")


def _index_zip(zip_file: zipfile.ZipFile, zip_bytes: int) -> Archive:
    """List the checkpoint's entries in a zip file of `zip_bytes` bytes, without unpacking any."""
    limits.enforce(len(zip_file.infolist()), limits.ARCHIVE_ENTRIES, "the number of entries in its archive")
    members = [member for member in zip_file.infolist() if not member.is_dir()]
    _check_members(members, zip_bytes)

    has_checksums = any(member.CRC for member in members)  # torch can be told to write zeros
    if not has_checksums:
        for member in members:
            del member.CRC  # zipfile then checks none

    all_entries = {}
    for member in members:
        name = member.filename.replace("\\", "/")  # PowerShell zips with backslashes
        all_entries[name] = ArchiveEntry(member.file_size, partial(zip_file.open, member))
    entries = _select_checkpoint_entries(all_entries)

    stored_names = zip_file.namelist()
    top_folder = stored_names[0].partition("/")[0]
    has_torch_layout = stored_names == [f"{top_folder}/{name}" for name in entries]
    return Archive(entries, has_checksums, has_torch_layout)


def _index_folder(folder: Path) -> Archive:
    """List the entries of a checkpoint that was unzipped into `folder`."""
    entries = {
        name: ArchiveEntry(file.stat().st_size, partial(FileIO, file))
        for name, file in files.list_checkpoint_files(folder).items()
    }
    limits.enforce(sum(entry.size for entry in entries.values()), limits.UNPACKED_BYTES, "its size in bytes")
    return Archive(entries, has_checksums=False, has_torch_layout=False)


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    """Open a zipped or unzipped checkpoint, within the size limits."""
    if folder := files.find_unzipped_checkpoint(path):
        yield _index_folder(folder)
    else:
        with zipfile.ZipFile(path) as zip_file:
            yield _index_zip(zip_file, path.stat().st_size)


def _repack(archive: Archive, destination: Path) -> None:
    """Write the entries to a new zip file, in the layout of torch.save."""
    with zipfile.ZipFile(destination, "w") as zip_file:
        for name, entry in archive.entries.items():
            is_large = entry.size >= _ZIP64_BYTES
            with entry.open() as source, zip_file.open(f"archive/{name}", "w", force_zip64=is_large) as member:
                shutil.copyfileobj(source, member)
        if "version" not in archive.entries and ".data/version" not in archive.entries:
            zip_file.writestr("archive/version", "3\n")


def make_torch_loadable(path: Path, repacked_path: Path) -> Path:
    """Return a file that torch.load can read: `path` itself, or a repacked copy that is written to `repacked_path`."""
    if not (files.find_unzipped_checkpoint(path) or zipfile.is_zipfile(path)):
        return path
    with open_archive(path) as archive:
        if archive.has_torch_layout:
            return path
        _repack(archive, repacked_path)
    return repacked_path
