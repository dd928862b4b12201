"""Generate the commands and code that take an exported graph through a toolchain."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from yolosurgery.backends.repo.runner import Repo
from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.rendering import render
from yolosurgery.model.network import Network
from yolosurgery.nn.roots import IMAGENET_MEAN_STD
from yolosurgery.options import Toolchain
from yolosurgery.results import Export, NextStep

# In a toolchain's template, each step starts with a line "## LANGUAGE: PURPOSE", and its code follows.
_STEP_HEADING = re.compile(r"^## (sh|python): (.*)\n", re.MULTILINE)


class _Normalisation(NamedTuple):
    """The graph takes (pixel − mean) / std in each channel, for pixels in 0..255."""

    mean: list[float]
    std: list[float]


def _input_normalisation(network: Network, config: ExportConfig, channels: int) -> _Normalisation:
    """Return the normalisation that is left to the graph's caller."""
    if network.expects_normalised and not config.pixels:
        mean, std = ([round(255 * value, 3) for value in values] for values in IMAGENET_MEAN_STD)
        return _Normalisation(mean, std)
    divisor = 1 if "0-255" in config.pixels else 255
    return _Normalisation(mean=[0] * channels, std=[divisor] * channels)


def _split_into_steps(text: str) -> list[NextStep]:
    """Split a rendered template at its headings."""
    fields: list[Any] = _STEP_HEADING.split(text)[1:]  # language, purpose, code, language, ...
    steps = zip(fields[::3], fields[1::3], fields[2::3], strict=True)
    return [NextStep(purpose, language, code.strip()) for language, purpose, code in steps]


def render_next_steps(
    toolchain: Toolchain, network: Network, config: ExportConfig, export: Export, repo: Repo | None
) -> list[NextStep]:
    """Return what to run next in `toolchain`, with the paths, size and normalisation of this export filled in."""
    assert export.output
    graph = Path(export.output.path)
    channels = config.pixels.channels_for(network.channels)
    mean, std = _input_normalisation(network, config, channels)
    text = render(
        f"{toolchain}.jinja",
        config=config,
        source=export.source.path if export.source.sha256 else "model.pt",  # a live model has no file yet
        repo_options=repo.options if repo else [],
        graph=graph,
        beside_graph=lambda suffix: graph.with_name(graph.stem + suffix),
        output_names=list(export.outputs),
        is_int8=export.quantisation is not None,
        calibration=export.calibration,
        channels=channels,
        is_bgr="bgr" in config.pixels,
        mean=mean,
        std=std,
        inverse_std=[round(1 / value, 8) for value in std],
        resizing="cut to its middle and resized" if network.head.task == "classify" else "letterboxed",
    )
    return _split_into_steps(text)
