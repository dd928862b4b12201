"""The files that an export writes beside its graph without being given their names: OUT.json, the decoders and a yaml.

Each holds a checksum of its own text. That tells a file that is still as we wrote it from one that the user wrote or
edited, and only the first kind is ever replaced.
"""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from yolosurgery.backends.graph_metadata import read_export_json
from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.onnx_writer import decoding_metadata
from yolosurgery.errors import OutputError
from yolosurgery.flags import flag
from yolosurgery.model import history, trained_size
from yolosurgery.model.network import Network
from yolosurgery.results import FORMAT_VERSION, Export
from yolosurgery.safety import files, limits

CHECKSUM_PREFIX = "sha256:"  # the digest is inserted after its first occurrence in a text
_DIGEST = re.compile(rf"(?<={CHECKSUM_PREFIX})[0-9a-f]{{64}}")
_DECODER_EXTENSIONS = ("py", "h")
_DECODER_SIGNATURE = "Written by yolosurgery"  # in the first line of both templates
_SIGNATURE_SEARCH_LENGTH = 200
_DECODED_SUFFIX = re.compile(r"one exported (\.\w+) model")  # in the same line
YAML_HEADER = f"# {_DECODER_SIGNATURE}. {CHECKSUM_PREFIX}\n"


def json_path(graph: Path) -> Path:
    """Return the path of the JSON file that describes a graph."""
    return graph.with_suffix(".json")


def decoder_paths(graph: Path) -> list[Path]:
    """Return the paths of a graph's Python and C decoders."""
    return [graph.with_name(f"{graph.stem}_decode.{extension}") for extension in _DECODER_EXTENSIONS]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def add_checksum(text: str) -> str:
    """Return the text with its own digest written into it."""
    return text.replace(CHECKSUM_PREFIX, CHECKSUM_PREFIX + _digest(text), 1)


def read_text(path: Path) -> str:
    """Return a file's text, or "" if it cannot be read. Newlines are normalised, since git and Windows change them."""
    try:
        if not path.is_file() or path.stat().st_size >= limits.PICKLE_BYTES:
            return ""
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _has_valid_checksum(path: Path) -> bool:
    """Return whether a file is still exactly as an export wrote it."""
    text = read_text(path)
    digest = _DIGEST.search(text)
    if digest is None:
        return False
    text_without_digest = text[: digest.start()] + text[digest.end() :]
    return digest[0] == _digest(text_without_digest)


def is_from_an_export(path: Path) -> bool:
    """Return whether an export wrote this file, whatever has been done to it since."""
    if path.suffix == ".json":
        return read_export_json(path) is not None
    return _DECODER_SIGNATURE in read_text(path)[:_SIGNATURE_SEARCH_LENGTH]


def find_other_owner(path: Path, graph: Path) -> Path | None:
    """Return the graph that a side file describes, if that exists and is not `graph`.

    Graphs such as best.onnx and best.tflite have the same names for their side files.
    """
    if path.suffix == ".json":
        suffix = str((read_export_json(path) or {}).get("suffix", ""))
    else:
        match = _DECODED_SUFFIX.search(read_text(path)[:_SIGNATURE_SEARCH_LENGTH])
        suffix = match[1] if match else ""
    suffix = suffix or ".onnx"  # files from before there were other formats do not say
    if not is_from_an_export(path) or suffix == graph.suffix.lower() or suffix not in files.RUNTIME_BY_SUFFIX:
        return None
    owner = graph.with_suffix(suffix)
    return owner if os.path.lexists(owner) else None


def _explain_refusal(path: Path) -> str:
    """Return a sentence that says why a file without a valid checksum is not replaced."""
    if not is_from_an_export(path):
        return f"{path} was not written by yolosurgery."
    if _DIGEST.search(read_text(path)):
        return f"{path} was edited after it was written."
    return f"{path} has no checksum, so it may have been edited."


def check_replaceable(paths: Sequence[Path]) -> None:
    """Raise OutputError if any of these files exists and is not exactly as an export wrote it."""
    protected = [path for path in paths if os.path.lexists(path) and not _has_valid_checksum(path)]
    if protected:
        reasons = " ".join(map(_explain_refusal, protected))
        raise OutputError(
            f"This export would overwrite files that even {flag('--force', True)} does not replace. "
            f"{reasons} Move or delete what is there, or choose another name for the graph."
        )


def render_export_json(network: Network, config: ExportConfig, graph: Path, report: Export, history_text: str) -> str:
    """Return the text of OUT.json: what a program needs to preprocess the graph's input and to decode its outputs."""
    content = {
        "format_version": FORMAT_VERSION,
        "checksum": CHECKSUM_PREFIX,
        "suffix": graph.suffix.lower(),
        "names": network.names,
        **decoding_metadata(network, config),
        "values": config.output_values(network.head),
        "input": list(config.pixels.words),
        "imgsz": list(config.size),
        trained_size.KEY: network.trained_size,
        "inputs": report.inputs,
        "outputs": report.outputs,
        history.KEY: history_text,
    }
    return json.dumps(content, indent=2) + "\n"
