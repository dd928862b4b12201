"""Read what a graph's metadata, and the files beside it, say of the model.

"Raw metadata" is a dict of strings, as ONNX stores it. The entries of other formats are brought to that form first.
"""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from yolosurgery.backends.runner import ModelMetadata, Values
from yolosurgery.data.images import Size
from yolosurgery.errors import InputError, RequestError
from yolosurgery.flags import flag
from yolosurgery.model import trained_size
from yolosurgery.model.network import class_name_list
from yolosurgery.options import PixelFormat
from yolosurgery.results import Task
from yolosurgery.safety import files, limits
from yolosurgery.yamls import text

# What pnnx, onnx2tf and the commands that `export --for` prints add to a graph's name.
_CONVERTER_SUFFIX = re.compile(r"(\.ncnn|_float32|_float16|_int8|_dynamic_range_quant|(_full)?_integer_quant\w*)$")
_EXPORT_JSON_KEYS = {"format_version", "strides", "inputs", "outputs"}  # a JSON file with all of these is an export's
_NUMBER_LIMIT = 1e6  # above any real stride, anchor or count
_MAX_IMGSZ_LENGTH = 100  # characters
_BOOLEANS = {"true": True, "false": False}


class ExportJson(NamedTuple):
    """The JSON file that an export wrote beside its graph."""

    path: Path
    content: dict[str, Any]


def _parse_literal(raw_metadata: dict[str, str], key: str) -> Any:
    """Return an entry's value, or None if it is absent. YOLOv5 writes its metadata as Python literals."""
    if key not in raw_metadata:
        return None
    limits.enforce(len(raw_metadata[key]), limits.YAML_BYTES * 4, f"the length of its `{key}` metadata")
    try:
        return ast.literal_eval(raw_metadata[key])
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise InputError(f"its `{key}` metadata is not a plain value. Export it again.") from error


def _parse_numbers(raw_metadata: dict[str, str], key: str) -> Tensor | None:
    """Return an entry that holds a number, or nested lists of them, as a tensor; or None if it is absent."""
    value = _parse_literal(raw_metadata, key)
    if value is None:
        return None
    try:
        numbers = torch.tensor(value, dtype=torch.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"its `{key}` metadata does not hold numbers. Export it again.") from error
    is_in_range = (numbers >= 0) & (numbers < _NUMBER_LIMIT)
    if not numbers.numel() or not is_in_range.all():
        raise InputError(f"its `{key}` metadata is empty or out of range. Export it again.")
    return numbers


def _reshape_anchors(anchors: Tensor, strides: Tensor | None) -> Tensor:
    """Return the anchors as (levels, anchors, 2). Raises InputError unless each stride has a list of pairs."""
    has_pairs = anchors.ndim >= 2 and anchors[0].numel() % 2 == 0
    if not has_pairs or (strides is not None and len(anchors) != strides.numel()):
        raise InputError("its `anchors` metadata is not a list of sizes for each level. Export it again.")
    return anchors.reshape(len(anchors), -1, 2)


def parse_exported_size(raw_metadata: dict[str, str]) -> Size | None:
    """Return the height and width in the `imgsz` entry, which ultralytics writes."""
    entry = raw_metadata.get("imgsz", "")[:_MAX_IMGSZ_LENGTH]
    sides = [int(side) for side in re.findall(r"\d{1,5}", entry)]
    if len(sides) > 2 or trained_size.longest_side(sides) is None:
        return None
    return sides[0], sides[-1]


def _parse_export_arguments(raw_metadata: dict[str, str]) -> dict[str, Any]:
    """Return the `args` entry, in which ultralytics records its export's options. Other tools put anything there."""
    with suppress(InputError):
        if isinstance(arguments := _parse_literal(raw_metadata, "args"), dict):
            return arguments
    return {}


def _read_nms_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return those fields of NmsSettings that an export's options give valid values for."""
    settings = {}
    for name in ("conf", "iou"):
        if isinstance(arguments.get(name), int | float) and 0 <= arguments[name] <= 1:
            settings[name] = arguments[name]
    if type(arguments.get("max_det")) is int and 0 < arguments["max_det"] < _NUMBER_LIMIT:
        settings["max_det"] = arguments["max_det"]
    if arguments.get("agnostic_nms") is True:
        settings["agnostic"] = True
    return settings


def parse_metadata(raw_metadata: dict[str, str], task: Task, channels: int) -> ModelMetadata:
    """Interpret the entries that YOLOv5, ultralytics and our export write. Raises InputError for a malformed one."""
    anchors = _parse_numbers(raw_metadata, "anchors")
    strides = _parse_numbers(raw_metadata, "strides")
    largest_stride = _parse_numbers(raw_metadata, "stride")
    bins = _parse_numbers(raw_metadata, "bins")
    masks = _parse_numbers(raw_metadata, "masks")
    extras = _parse_numbers(raw_metadata, "extras")
    if anchors is not None:
        anchors = _reshape_anchors(anchors, strides)
    names = class_name_list(_parse_literal(raw_metadata, "names"))
    values: Any = raw_metadata.get("values")
    arguments = _parse_export_arguments(raw_metadata)
    return ModelMetadata(
        channels=channels,
        task=task,
        names=names,
        classes=len(names) if names else None,
        strides=None if strides is None else strides.flatten().tolist(),
        largest_stride=None if largest_stride is None or task == "classify" else float(largest_stride.max()),
        anchors=anchors,
        bins=None if bins is None else bins.flatten(),
        masks=0 if masks is None else int(masks.max()),
        extra_columns=0 if extras is None else int(extras.max()),
        classes_come_last=_BOOLEANS.get(raw_metadata.get("classes_come_last", "").lower()),
        gives_normalised_boxes=raw_metadata.get("normalised") == "true",
        has_own_decoding=raw_metadata.get("decoding") == json.dumps("own"),
        values=values if values in get_args(Values) else None,
        trained_size=trained_size.longest_side(_parse_literal(raw_metadata, trained_size.KEY)),
        exported_size=parse_exported_size(raw_metadata),
        has_nms=arguments.get("nms") is True or raw_metadata.get("end2end") == "True",
        recorded_nms=_read_nms_settings(arguments) if arguments.get("nms") is True else {},
        gives_best_class=raw_metadata.get("layout") == json.dumps("deepstream"),
    )


def parse_pixel_format(recorded: Any) -> PixelFormat:
    """Parse the `input` entry of a graph's metadata or of an export's JSON. Raises InputError if it is malformed."""
    try:
        return PixelFormat.parse(recorded or None)
    except RequestError as error:
        raise InputError(f"its recorded `input` is not one that {flag('--input')} writes. Export it again.") from error


def to_raw_metadata(entries: object) -> dict[str, str]:
    """Return a dict with its keys and values as strings. Anything but a dict gives no entries."""
    if not isinstance(entries, dict):
        return {}
    return {str(key): str(value) for key, value in entries.items()}


def read_yaml_metadata(graph: Path) -> dict[str, str]:
    """Return the raw metadata in a yaml beside a graph: YOLOv5's, named after it, or ultralytics' `metadata.yaml`."""
    for path in (graph.with_suffix(".yaml"), graph.with_name("metadata.yaml")):
        if path.is_file():
            with files.reading(path):
                entries = to_raw_metadata(text.read(path))
            if "stride" in entries and "names" in entries:
                return entries
    return {}


def read_export_json(path: Path) -> dict[str, Any] | None:
    """Return a JSON file's content if an export wrote it, and None for any other file, which is the user's."""
    try:
        if not path.is_file() or path.stat().st_size >= limits.PICKLE_BYTES:
            return None
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) and content.keys() >= _EXPORT_JSON_KEYS else None


def find_export_json(graph: Path) -> ExportJson | None:
    """Find the JSON of the export that a graph came from. Converters drop the metadata, but keep the file's name."""
    stems = dict.fromkeys((graph.stem, _CONVERTER_SUFFIX.sub("", graph.stem)))
    folders = [graph.parent]
    if graph.with_name("saved_model.pb").exists():  # onnx2tf writes into a folder of its own
        folders.append(graph.absolute().parent.parent)
    for folder in folders:
        for stem in stems:
            path = folder / f"{stem}.json"
            if content := read_export_json(path):
                return ExportJson(path, content)
    return None


def read_export_sizes(graph: Path) -> dict[str, str]:
    """Return the trained and the exported image size that the export's JSON records, as raw metadata."""
    export_json = find_export_json(graph)
    if export_json is None:
        return {}
    content = export_json.content
    return to_raw_metadata({key: content[key] for key in (trained_size.KEY, "imgsz") if key in content})
