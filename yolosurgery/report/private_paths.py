"""Keeping the folders of this machine off a page, which is made to be sent to others."""

import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePath

_PATH_KEYS = ("path", "sources", "folder", "list_file")  # in a report's JSON


def _paths_in(value: object, is_path: bool) -> Iterator[str]:
    """Yield the paths in nested values. `is_path` says whether a text here is one."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _paths_in(item, key in _PATH_KEYS)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _paths_in(item, is_path)
    elif is_path and isinstance(value, str | os.PathLike):
        yield os.fspath(value)


def _folders_above(path: str) -> Iterator[str]:
    """Yield each folder that an absolute path lies in, with a closing separator, as it may be spelled in a message."""
    for spelling in {path, os.path.abspath(path)}:
        if PurePath(spelling).anchor:
            for folder in PurePath(spelling).parents:
                yield str(folder).rstrip("/\\") + "/"


def make_path_filter(report: Mapping[str, object], given: Iterable[object]) -> Callable[[str], str]:
    """Return a function that removes the folders from each absolute path in a text, and leaves its last name.

    It knows the folders of the report's JSON, of the `given` arguments, and the usual ones of this process. So other
    text with slashes, such as an ONNX node's name or a class name, stays as it is.
    """
    usual = [os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir(), sys.prefix]
    arguments = list(_paths_in(list(given), is_path=True))
    paths = {*_paths_in(report, is_path=False), *arguments, *(os.path.join(folder, "name") for folder in usual)}
    paths |= {os.path.realpath(path) for path in arguments if os.path.exists(path)}
    folders = {folder for path in paths for folder in _folders_above(path)} - {"/"}
    # Windows takes either separator, and a Python traceback doubles its own.
    patterns = [r"[/\\]+".join(map(re.escape, re.split(r"[/\\]+", folder))) for folder in sorted(folders, key=len)]
    pattern = re.compile(rf"(?<![\w.~/\\-])(?:{'|'.join(reversed(patterns))})")
    return lambda text: pattern.sub("", text)
