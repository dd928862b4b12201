"""The section on a stem rewrite: a photo's four Focus phases, and the learned kernels in both forms."""

import torch
from PIL import Image
from torch import Tensor

from yolosurgery.commands.focus_phases import focus_phases
from yolosurgery.data.images import read_image
from yolosurgery.data.probes import sample_photos
from yolosurgery.graph.edit import Site
from yolosurgery.nn.blocks import PHASES, Block
from yolosurgery.report.drawings import as_image
from yolosurgery.report.markup import Markup, data_url, tag
from yolosurgery.rewrites.stem import Stem, recognise, split_phases

_SHOWN = 32


def _stem_of(network: Block) -> Stem | None:
    stem = recognise(Site(network, 0, 0, None, True, None)) if network is not None else None
    return stem if isinstance(stem, Stem) else None


def _pixels(image: Image.Image, alt: str) -> Markup:
    return tag("img", src=data_url(image, "png"), alt=alt, class_="pixels")


def _kernels(stem: Stem) -> Markup:
    """Each filter as a colour patch, scaled by its largest weight. A sliced stem has four patches for each."""
    stored = stem.trained.conv.weight.detach().float().cpu()[:_SHOWN]
    is_sliced = stem.form in ("focus", "conv2-3")
    weights = split_phases(stem.merged(stored)) if is_sliced else stored
    weights = torch.nan_to_num(weights / weights.abs().amax((1, 2, 3), keepdim=True)) / 2 + 0.5

    def patch(kernel: Tensor) -> Markup:
        return _pixels(as_image(kernel[:3] if len(kernel) >= 3 else kernel[:1].expand(3, -1, -1)), "")

    def tile(kernel: Tensor) -> Markup:
        groups = [kernel.chunk(4)[group] for group in (0, 2, 1, 3)] if is_sliced else [kernel]  # as they lie in a cell
        return tag("div", map(patch, groups), class_="kernel four" if is_sliced else "kernel")

    size = "{}×{}".format(*stored.shape[2:])
    caption = (
        f"{stem.form}: four {size} patches for each filter"
        if is_sliced
        else f"{stem.form}: one {size} patch for each filter"
    )
    return tag("figure", tag("div", map(tile, weights), class_="kernels"), tag("figcaption", caption))


def stem_section(first: Block, second: Block) -> Markup | None:
    a, b = _stem_of(first), _stem_of(second)
    if a is None or b is None or a.form == b.form:
        return None
    photo = read_image(sample_photos()[-1])
    photo.thumbnail((128, 128))  # small enough for single pixels to show
    phases = [
        tag(
            "figure",
            _pixels(phase, f"Focus phase {offset}"),
            tag("figcaption", f"rows from {offset[0]}, columns from {offset[1]}"),
        )
        for phase, offset in zip(focus_phases(photo), PHASES, strict=True)
    ]
    return tag(
        "section",
        tag("h2", "The stem"),
        tag("p", "Focus takes every second pixel, from four starting points, and stacks the four half-size images."),
        tag("div", phases, class_="phases"),
        tag("p", "One strided convolution reads the same pixels with the same weights, interleaved."),
        tag("div", _kernels(a), _kernels(b), class_="pair"),
        id="stem",
    )
