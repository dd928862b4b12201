"""--layout deepstream: the labels.txt and the nvinfer config that go beside the graph."""

import os
import re
from pathlib import Path

from yolosurgery.deploy import side_files
from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.decoder import class_names
from yolosurgery.deploy.preprocessing import input_normalisation
from yolosurgery.deploy.rendering import render
from yolosurgery.errors import OutputError, RequestError
from yolosurgery.model.network import Network
from yolosurgery.results import NmsSettings

_LABELS_NAME = "labels.txt"
_BREAKS_A_LABEL = re.compile(r"[;\x00-\x1f]|^\s*$")  # nvinfer splits at semicolons, and skips empty lines
_BREAKS_A_VALUE = re.compile(r"[\\\x00-\x1f]|^\s")  # in the key file that nvinfer reads
_NETWORK_MODES = {"fp32": 0, "int8": 1, "fp16": 2}


def config_path(graph: Path) -> Path:
    """Return the path of a graph's nvinfer config."""
    return graph.with_name(f"config_infer_primary_{graph.stem}.txt")


def _precision(config: ExportConfig, is_int8: bool) -> str:
    if is_int8:
        return "int8"
    return "fp16" if config.half else "fp32"


def engine_path(graph: Path, config: ExportConfig, is_int8: bool) -> Path:
    """Return where a graph's TensorRT engine goes. For DeepStream, that is where nvinfer would save it."""
    if config.layout != "deepstream":
        return graph.with_suffix(".engine")
    return graph.with_name(f"{graph.name}_b{config.batch}_gpu0_{_precision(config, is_int8)}.engine")


def check_file_name(graph: Path) -> None:
    """Refuse a name for the graph that its config could not hold."""
    if _BREAKS_A_VALUE.search(graph.name):
        raise RequestError(
            f"DeepStream's config cannot hold the name {graph.name!r}. Choose a name with only letters, digits "
            "and underscores."
        )


def _render_labels(network: Network) -> str:
    names = class_names(network)
    if broken := [name for name in names if _BREAKS_A_LABEL.search(name)]:
        raise RequestError(
            f"DeepStream would misread the class name {broken[0]!r}, and shift the names after it. Rename it with "
            "`yolosurgery convert --rename-class`."
        )
    return "".join(f"{name}\n" for name in names)


def _listed_names(labels: str) -> list[str]:
    return [line.strip() for line in labels.splitlines() if line]  # nvinfer skips empty lines


def find_labels_to_write(graph: Path, network: Network) -> list[Path]:
    """Return the path of labels.txt, or nothing if that already lists these classes.

    The file cannot carry a checksum, and other graphs in its folder may rely on it. So it is never replaced.
    """
    path = graph.with_name(_LABELS_NAME)
    labels = _render_labels(network)
    if not os.path.lexists(path):
        return [path]
    if _listed_names(side_files.read_text(path)) != _listed_names(labels):
        raise OutputError(f"{path} lists other classes than this model's. Delete it, or export to another folder.")
    return []


def render_files(graph: Path, network: Network, config: ExportConfig, is_int8: bool) -> dict[Path, str]:
    """Return the text of labels.txt and of the nvinfer config, by their paths."""
    _, std = input_normalisation(network, config)
    if len(std) not in (1, 3):
        raise RequestError(f"DeepStream feeds gray or colour images, and this model takes {len(std)} channels.")
    text = render(
        "nvinfer.txt.jinja",
        checksum=side_files.CHECKSUM_PREFIX,
        config=config,
        graph=graph.name,
        engine=engine_path(graph, config, is_int8).name,
        labels=_LABELS_NAME,
        classes=network.head.classes,
        channels=len(std),
        scale=1 / std[0],
        network_mode=_NETWORK_MODES[_precision(config, is_int8)],
        nms=NmsSettings(),
    )
    return {graph.with_name(_LABELS_NAME): _render_labels(network), config_path(graph): side_files.add_checksum(text)}
