"""Generate the commands and code that are left to run after an export."""

import re
import sys
from pathlib import Path
from typing import Any

from yolosurgery.backends.repo.settings import Repo
from yolosurgery.deploy import deepstream
from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.destination import Destination
from yolosurgery.deploy.preprocessing import input_normalisation
from yolosurgery.deploy.rendering import render
from yolosurgery.model.network import Network
from yolosurgery.options import Toolchain
from yolosurgery.results import Export, NextStep

# In a toolchain's template, each step starts with a line "## LANGUAGE: PURPOSE", and its code follows.
_STEP_HEADING = re.compile(r"^## (sh|python): (.*)\n", re.MULTILINE)
_TOOLCHAINS_WITH_STEPS = ("onnxruntime", "opencv", "ncnn", "litert", "tensorrt")


def _split_into_steps(text: str) -> list[NextStep]:
    """Split a rendered template at its headings."""
    fields: list[Any] = _STEP_HEADING.split(text)[1:]  # language, purpose, code, language, ...
    steps = zip(fields[::3], fields[1::3], fields[2::3], strict=True)
    return [NextStep(purpose, language, code.strip()) for language, purpose, code in steps]


def render_next_steps(
    toolchain: Toolchain,
    network: Network,
    config: ExportConfig,
    export: Export,
    destination: Destination,
    repo: Repo | None,
) -> list[NextStep]:
    """Return what is left to run in `toolchain`, with the paths, size and normalisation of this export filled in."""
    if toolchain not in _TOOLCHAINS_WITH_STEPS:
        return []
    graph = destination.graph
    named = destination.folder or graph  # a second model goes beside an exporter's folder, which must hold only one
    mean, std = input_normalisation(network, config)
    text = render(
        f"{toolchain}.jinja",
        config=config,
        source=export.source.path if export.source.sha256 else "model.pt",  # a live model has no file yet
        repo_options=repo.options if repo else [],
        graph=graph,
        int8_graph=named.with_name(f"{named.stem}_int8{graph.suffix}"),
        engine=deepstream.engine_path(graph, config, export.quantisation is not None),
        is_converted=export.format != "onnx",
        output_names=list(export.outputs),
        is_int8=export.quantisation is not None,
        calibration=export.calibration,
        calibration_folder=export.calibration and Path(export.calibration.folder).absolute(),
        current_folder=Path.cwd(),
        change_folder="cd /d" if sys.platform == "win32" else "cd",
        channels=len(mean),
        is_bgr="bgr" in config.pixels,
        mean=mean,
        std=std,
        inverse_std=[round(1 / value, 8) for value in std],
        resizing="cut to its middle and resized" if network.head.task == "classify" else "letterboxed",
    )
    return _split_into_steps(text)
