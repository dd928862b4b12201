"""The history in an exported graph's metadata, and the digest that ties it to that graph."""

import hashlib
import zipfile
from collections.abc import Mapping
from pathlib import Path

from yolosurgery.backends import coreml
from yolosurgery.model import history
from yolosurgery.safety import dependencies, files


def onnx_entry(text: str) -> bytes:
    """Return a history as a serialised metadata entry. Protobuf lets that be appended to an ONNX file as it is."""
    model = dependencies.import_onnx().ModelProto()
    model.metadata_props.add(key=history.KEY, value=text)
    return model.SerializeToString()


def _without_archive(path: Path) -> bytes:
    """Return a TFLite file without the zip archive that holds its metadata."""
    with zipfile.ZipFile(path) as archive:
        return path.read_bytes()[: archive.infolist()[0].header_offset]


def graph_digest(path: Path, text: str | None = None) -> str:
    """Return the SHA-256 of a graph and its weights. Storing the history `text` with them does not change it."""
    runtime = files.RUNTIME_BY_SUFFIX[path.suffix.lower()]
    if runtime == "onnxruntime" and text is not None:
        parts = path.read_bytes().rsplit(onnx_entry(text), maxsplit=1)  # the entry is at or near the end
    elif runtime == "litert":
        parts = [_without_archive(path)]
    elif runtime == "coreml":
        parts = coreml.read_without_metadata(path)
    elif runtime in ("onnxruntime", "rknn"):
        parts = [path.read_bytes()]
    else:
        parts = [path.read_bytes(), path.with_suffix(".bin").read_bytes()]
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def read_graph_history(path: Path, raw_metadata: Mapping[str, str]) -> history.History:
    """Return the history that a graph records."""
    text = raw_metadata.get(history.KEY)
    return history.decode(text, lambda: graph_digest(path, text))
