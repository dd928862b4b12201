"""What to run next in a toolchain, with this graph's values filled in."""

import re
from pathlib import Path
from typing import Any

from yolosurgery.deploy.form import GraphForm
from yolosurgery.deploy.onnx_writer import output_names
from yolosurgery.deploy.rendering import render
from yolosurgery.model.network import Network
from yolosurgery.nn.roots import IMAGENET
from yolosurgery.options import Toolchain
from yolosurgery.results import Calibration, NextStep
from yolosurgery.safety.files import PathLike

_HEADING = re.compile(r"^## (sh|python): (.*)\n", re.MULTILINE)


def _normalisation(network: Network, form: GraphForm, channels: int) -> tuple[list[float], list[float]]:
    """What the graph takes is (pixel − mean) / deviation, for pixels in 0..255."""
    if network.is_fed_normalised and not form.pixels:
        mean, deviation = ([round(255 * value, 3) for value in values] for values in IMAGENET)
        return mean, deviation
    return [0] * channels, [1 if "0-255" in form.pixels else 255] * channels


def next_steps(
    toolchain: Toolchain,
    network: Network,
    form: GraphForm,
    source: PathLike,
    graph: PathLike,
    calibration: Calibration | None,
    int8: bool,
) -> list[NextStep]:
    channels = 1 if "gray" in form.pixels else network.channels
    mean, deviation = _normalisation(network, form, channels)
    values: dict[str, Any] = {"form": form, "source": source, "graph": Path(graph), "calibration": calibration}
    values |= {"channels": channels, "mean": mean, "deviation": deviation, "is_bgr": "bgr" in form.pixels}
    values |= {"outputs": output_names(network, form), "int8": int8}
    values["fitted"] = "letterboxed" if network.head.is_detector else "cut to its middle and resized"
    values["scales"] = [round(1 / value, 8) for value in deviation]
    values["named"] = lambda ending: Path(graph).with_name(Path(graph).stem + ending)
    _, *parts = _HEADING.split(render(f"{toolchain}.jinja", **values))
    steps: Any = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    return [NextStep(purpose, language, code.strip()) for language, purpose, code in steps]
