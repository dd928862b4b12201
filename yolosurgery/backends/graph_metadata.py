"""What a graph's metadata, and the files beside it, say of it."""

import ast
import json
import re
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from yolosurgery.backends.runner import ModelMetadata, Values
from yolosurgery.data.images import Size
from yolosurgery.errors import InputError, RequestError
from yolosurgery.flags import flag
from yolosurgery.model import trained_size
from yolosurgery.model.network import listed_names
from yolosurgery.options import PixelFormat
from yolosurgery.results import Task
from yolosurgery.safety import files, limits
from yolosurgery.yamls import text

# What pnnx, onnx2tf and the commands that `export --for` prints add to a graph's name.
_ADDED_TO_NAMES = re.compile(r"(\.ncnn|_float32|_float16|_int8|_dynamic_range_quant|(_full)?_integer_quant\w*)$")


def _literal(raw_metadata: dict[str, str], key: str) -> Any:
    """YOLOv5 writes metadata as Python literals."""
    if key not in raw_metadata:
        return None
    limits.enforce(len(raw_metadata[key]), limits.YAML_BYTES * 4, f"the length of its `{key}` metadata")
    try:
        return ast.literal_eval(raw_metadata[key])
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise InputError(f"its `{key}` metadata is not a plain value. Export it again.") from error


def _numbers(raw_metadata: dict[str, str], key: str) -> Tensor | None:
    value = _literal(raw_metadata, key)
    try:
        numbers = None if value is None else torch.tensor(value, dtype=torch.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"its `{key}` metadata does not hold numbers. Export it again.") from error
    if numbers is not None and not (numbers.numel() and ((numbers >= 0) & (numbers < 1e6)).all()):
        raise InputError(f"its `{key}` metadata is empty or out of range. Export it again.")
    return numbers


def exported_size(raw_metadata: dict[str, str]) -> Size | None:
    """Return the height and width in the `imgsz` entry, which ultralytics writes."""
    sides = [int(side) for side in re.findall(r"\d{1,5}", raw_metadata.get("imgsz", "")[:100])]
    if len(sides) > 2 or trained_size.longest_side(sides) is None:
        return None
    return sides[0], sides[-1]


def recorded_facts(raw_metadata: dict[str, str], task: Task, channels: int) -> ModelMetadata:
    keys = ("anchors", "strides", "stride", "bins", "masks", "extras")
    anchors, strides, largest, bins, masks, extras = (_numbers(raw_metadata, key) for key in keys)
    if anchors is not None:
        has_other_levels = strides is not None and anchors.ndim and len(anchors) != strides.numel()
        if anchors.ndim < 2 or anchors[0].numel() % 2 or has_other_levels:
            raise InputError("its `anchors` metadata is not a list of sizes for each level. Export it again.")
    names, values = listed_names(_literal(raw_metadata, "names")), raw_metadata.get("values")
    return ModelMetadata(
        channels,
        task,
        names,
        len(names) if names else None,
        None if strides is None else strides.flatten().tolist(),
        None if largest is None or task == "classify" else float(largest.max()),
        None if anchors is None else anchors.reshape(len(anchors), -1, 2),
        bins=None if bins is None else bins.flatten(),
        masks=0 if masks is None else int(masks.max()),
        extras=0 if extras is None else int(extras.max()),
        classes_come_last={"true": True, "false": False}.get(raw_metadata.get("classes_come_last", "").lower()),
        values=next((known for known in get_args(Values) if known == values), None),
        trained_size=trained_size.longest_side(_literal(raw_metadata, trained_size.KEY)),
        exported_size=exported_size(raw_metadata),
        has_nms="'nms': True" in raw_metadata.get("args", "") or raw_metadata.get("end2end") == "True",
    )


def recorded_pixels(words: Any) -> PixelFormat:
    try:
        return PixelFormat.parse(words or None)
    except RequestError as error:
        raise InputError(f"its recorded `input` is not one that {flag('--input')} writes. Export it again.") from error


def as_metadata(entries: object) -> dict[str, str]:
    """In the form of ONNX's, whose values are all text."""
    return {str(key): str(value) for key, value in entries.items()} if isinstance(entries, dict) else {}


def yaml_beside(graph: Path) -> dict[str, str]:
    """YOLOv5 names it after the graph, and ultralytics `raw_metadata.yaml`."""
    for path in (graph.with_suffix(".yaml"), graph.with_name("metadata.yaml")):
        if path.is_file():
            with files.reading(path):
                entries = as_metadata(text.read(path))
            if {"stride", "names"} <= entries.keys():
                return entries
    return {}


def export_json(path: Path) -> dict[str, Any] | None:
    """Its content, if an export wrote it. Any other file of that name is the user's own."""
    try:
        content = path.is_file() and path.stat().st_size < limits.PICKLE_BYTES and json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    keys = {"format_version", "strides", "inputs", "outputs"}
    return content if isinstance(content, dict) and content.keys() >= keys else None


def export_json_beside(graph: Path) -> tuple[Path, dict[str, Any]] | None:
    """Converters drop the metadata, but keep the name, and the export's JSON has that too."""
    stems = dict.fromkeys((graph.stem, _ADDED_TO_NAMES.sub("", graph.stem)))
    folders = [graph.parent, *([graph.absolute().parent.parent] if graph.with_name("saved_model.pb").exists() else [])]
    for path in (folder / f"{stem}.json" for folder in folders for stem in stems):
        if content := export_json(path):
            return path, content
    return None


def pixels_beside(graph: Path) -> tuple[PixelFormat, Path | None]:
    """Return the words of --input that the export's JSON records, and the path of that file."""
    if found := export_json_beside(graph):
        return recorded_pixels(found[1].get("input")), found[0]
    return PixelFormat(), None


def sizes_beside(graph: Path) -> dict[str, str]:
    """Return the trained and the exported size that the export's JSON records, as metadata."""
    found = export_json_beside(graph)
    content = found[1] if found else {}
    return as_metadata({key: content[key] for key in (trained_size.KEY, "imgsz") if key in content})
