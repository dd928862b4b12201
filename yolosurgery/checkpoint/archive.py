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
from yolosurgery.safety.files import PICKLE


class Entry(NamedTuple):
    size: int
    open: Callable[[], IO[bytes]]


class Archive(NamedTuple):
    entries: Mapping[str, Entry]  # by their names beside the pickle
    has_checksums: bool
    is_as_saved: bool  # so that torch.load reads it


def _beside_the_pickle(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    pickles = sorted(name for name in entries if name.rpartition("/")[2] == PICKLE)
    if not pickles:
        raise InputError("this is a zip archive, but not a checkpoint. Unpack it and use the .pt file inside.")
    if pickles[1:]:
        first, second = (name.removesuffix(PICKLE) or "its top" for name in pickles[:2])
        raise InputError(f"it holds several checkpoints, in {first} and {second}. Unzipped, each folder can be named.")
    folder = pickles[0].removesuffix(PICKLE)
    return {name.removeprefix(folder): entry for name, entry in entries.items() if name.startswith(folder)}


def _of_zip(archive: zipfile.ZipFile, size: int) -> Archive:
    limits.enforce(len(archive.infolist()), limits.ARCHIVE_ENTRIES, "the number of entries in its archive")
    members = [member for member in archive.infolist() if not member.is_dir()]
    allowance = min(limits.UNPACKED_BYTES, size * limits.UNPACKED_RATIO + limits.SLACK_BYTES)
    limits.enforce(sum(member.file_size for member in members), allowance, "its unpacked size in bytes")
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise InputError(
            "it was zipped again with a compression that torch does not use. Unzip it, and name the folder."
        )
    if any(member.flag_bits & 1 for member in members):
        raise InputError("it was zipped again with a password. Unzip it, and name the folder.")
    has_checksums = any(member.CRC for member in members)  # torch can be told to write zeros
    for member in () if has_checksums else members:
        del member.CRC  # zipfile then checks none
    names = {member.filename.replace("\\", "/"): member for member in members}  # PowerShell zips with backslashes
    entries = _beside_the_pickle({name: Entry(m.file_size, partial(archive.open, m)) for name, m in names.items()})
    top = archive.namelist()[0].partition("/")[0]
    return Archive(entries, has_checksums, archive.namelist() == [f"{top}/{name}" for name in entries])


@contextmanager
def opened(path: Path) -> Iterator[Archive]:
    if folder := files.unzipped_checkpoint(path):
        found = {name: Entry(file.stat().st_size, partial(FileIO, file)) for name, file in files.under(folder).items()}
        limits.enforce(sum(entry.size for entry in found.values()), limits.UNPACKED_BYTES, "its size in bytes")
        yield Archive(found, has_checksums=False, is_as_saved=False)
    else:
        with zipfile.ZipFile(path) as archive:
            yield _of_zip(archive, path.stat().st_size)


def for_torch(path: Path, spare: Path) -> Path:
    """A file that torch.load reads: `path` itself, or its entries packed at `spare`."""
    if not (files.unzipped_checkpoint(path) or zipfile.is_zipfile(path)):
        return path
    with opened(path) as archive:
        if archive.is_as_saved:
            return path
        with zipfile.ZipFile(spare, "w") as packed:
            for name, entry in archive.entries.items():
                with (
                    entry.open() as source,
                    packed.open(f"archive/{name}", "w", force_zip64=entry.size >> 31 > 0) as copy,
                ):
                    shutil.copyfileobj(source, copy)
            if "version" not in archive.entries and ".data/version" not in archive.entries:
                packed.writestr("archive/version", "3\n")
    return spare
