"""The files beside a graph, which the user did not name: OUT.json and the decoders.

Each holds a checksum of its own text. That tells a file that is still as we wrote it from one that the user wrote or
edited, and only the first kind is ever replaced.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from yolosurgery.backends.graph_metadata import export_json
from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.onnx_writer import decoding_facts
from yolosurgery.errors import OutputError
from yolosurgery.flags import flag
from yolosurgery.model import trained_size
from yolosurgery.model.network import Network
from yolosurgery.results import FORMAT_VERSION
from yolosurgery.safety import limits

Shapes = Mapping[str, list[int | str]]
CHECKSUM = "sha256:"  # the first place where a text has this gets the digest
_DIGEST = re.compile(rf"(?<={CHECKSUM})[0-9a-f]{{64}}")
_LANGUAGES = ("py", "h")


def json_path(graph: Path) -> Path:
    return graph.with_suffix(".json")


def decoder_paths(graph: Path) -> list[Path]:
    return [graph.with_name(f"{graph.stem}_decode.{ending}") for ending in _LANGUAGES]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def with_checksum(text: str) -> str:
    """Return the text with its own digest written into it."""
    return text.replace(CHECKSUM, CHECKSUM + _digest(text), 1)


def _text_of(path: Path) -> str:
    """Line endings are not part of the text, since git and Windows change them."""
    try:
        is_readable = path.is_file() and path.stat().st_size < limits.PICKLE_BYTES
        return path.read_text(encoding="utf-8", errors="replace") if is_readable else ""
    except OSError:
        return ""


def _is_unedited(path: Path) -> bool:
    text = _text_of(path)
    found = _DIGEST.search(text)
    return found is not None and found[0] == _digest(text[: found.start()] + text[found.end() :])


def is_from_an_export(path: Path) -> bool:
    """Return whether an export wrote this file, whatever has been done to it since."""
    if path.suffix == ".json":
        return export_json(path) is not None
    return "Written by yolosurgery" in _text_of(path)[:200]


def _why_kept(path: Path) -> str:
    if not is_from_an_export(path):
        return f"{path} was not written by yolosurgery."
    if _DIGEST.search(_text_of(path)):
        return f"{path} was edited after it was written."
    return f"{path} has no checksum, so it may have been edited."


def check_replaceable(paths: Sequence[Path]) -> None:
    """Raise if any of these files exists and is not exactly as an export wrote it."""
    if reasons := [_why_kept(path) for path in paths if os.path.lexists(path) and not _is_unedited(path)]:
        raise OutputError(
            f"This export would overwrite files that even {flag('--force', True)} does not replace. "
            f"{' '.join(reasons)} Move or delete what is there, or choose another name for the graph."
        )


def json_text(network: Network, form: ExportConfig, inputs: Shapes, outputs: Shapes) -> str:
    """Return OUT.json: what a program needs to feed the graph and to decode its outputs."""
    content = {
        "format_version": FORMAT_VERSION,
        "checksum": CHECKSUM,
        "names": network.names,
        **decoding_facts(network, form),
        "values": form.values(network.head),
        "input": list(form.pixels.words),
        "imgsz": list(form.size),
        trained_size.KEY: network.trained_size,
        "inputs": inputs,
        "outputs": outputs,
    }
    return json.dumps(content, indent=2) + "\n"
