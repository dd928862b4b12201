"""What to run next in a toolchain, with this graph's values filled in."""

import re
from pathlib import Path
from typing import Any

from yolosurgery.backends.repo.runner import Repo
from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.rendering import render
from yolosurgery.model.network import Network
from yolosurgery.nn.roots import IMAGENET
from yolosurgery.options import Toolchain
from yolosurgery.results import Export, NextStep

_HEADING = re.compile(r"^## (sh|python): (.*)\n", re.MULTILINE)


def _normalisation(network: Network, form: ExportConfig, channels: int) -> tuple[list[float], list[float]]:
    """What the graph takes is (pixel − mean) / deviation, for pixels in 0..255."""
    if network.is_fed_normalised and not form.pixels:
        mean, deviation = ([round(255 * value, 3) for value in values] for values in IMAGENET)
        return mean, deviation
    return [0] * channels, [1 if "0-255" in form.pixels else 255] * channels


def next_steps(
    toolchain: Toolchain, network: Network, form: ExportConfig, export: Export, repo: Repo | None
) -> list[NextStep]:
    assert export.output
    graph, channels = Path(export.output.path), form.pixels.channels_for(network.channels)
    mean, deviation = _normalisation(network, form, channels)
    source = export.source.path if export.source.sha256 else "model.pt"  # a live model has no file yet
    values: dict[str, Any] = {"form": form, "source": source, "graph": graph, "calibration": export.calibration}
    values |= {"channels": channels, "mean": mean, "deviation": deviation, "is_bgr": "bgr" in form.pixels}
    values |= {"outputs": list(export.outputs), "int8": export.quantisation is not None}
    values["repo"] = repo.options if repo else []
    values["fitted"] = "cut to its middle and resized" if network.head.task == "classify" else "letterboxed"
    values["scales"] = [round(1 / value, 8) for value in deviation]
    values["named"] = lambda ending: graph.with_name(graph.stem + ending)
    _, *parts = _HEADING.split(render(f"{toolchain}.jinja", **values))
    steps: Any = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    return [NextStep(purpose, language, code.strip()) for language, purpose, code in steps]
