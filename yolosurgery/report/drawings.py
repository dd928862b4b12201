"""The pixels and the geometry that the page's templates draw."""

import base64
import io
import math
from collections.abc import Iterator, Sequence

import torch
from PIL import Image
from torch import Tensor

from yolosurgery.data.images import as_tensor, read_image
from yolosurgery.data.probes import sample_photos
from yolosurgery.graph.edit import Site
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.block import round_up
from yolosurgery.nn.phases import PHASES, STOCK_ORDER
from yolosurgery.results import LayerDifference
from yolosurgery.rewrites.stem import Stem, recognise

_FILTERS_SHOWN = 32


def data_url(rgb: Tensor, kind: str = "png") -> str:
    buffer = io.BytesIO()
    pixels = (rgb.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).contiguous()
    Image.fromarray(pixels.numpy()).save(buffer, kind, quality=82)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


class LogAxis:
    """From 1e-9 at `bottom` up to the largest error or the tolerance."""

    def __init__(self, layers: Sequence[LayerDifference], tolerance: float, bottom: float) -> None:
        values = [value for value in (tolerance, *(layer.error for layer in layers)) if value > 0]
        self.low, self.high = -9, max([-3, *(math.ceil(math.log10(min(value, 10))) for value in values)])
        self.bottom, self.exponents = bottom, range(self.low, self.high + 1, 1 if self.high - self.low < 8 else 2)

    def y(self, value: float) -> float:
        exponent = min(max(math.log10(value), self.low), self.high) if value > 0 else self.low
        return 8 + (self.bottom - 8) * (self.high - exponent) / (self.high - self.low)


class ShareAxis:
    """Just the part of 0 to 100% that holds the values, from `bottom` up."""

    def __init__(self, values: Sequence[float], bottom: float) -> None:
        step = next(step for step in (1, 2, 5, 10, 20) if max(values) - min(values) <= step * 0.05)
        low = min(math.floor(min(values) * 100 / step) * step, 100 - step)
        self.bottom, self.ticks = bottom, range(low, max(round_up(max(values) * 100, step), low + step) + 1, step)

    def y(self, value: float) -> float:
        return 8 + (self.bottom - 8) * (self.ticks[-1] - value * 100) / (self.ticks[-1] - self.ticks[0])


def changed_stems(networks: Sequence[Network | None]) -> list[Stem]:
    """Both models' stems, if they are of different forms."""
    stems = [stem for network in networks if network and isinstance(stem := recognise(Site(Weights(network))), Stem)]
    return stems if len({stem.form for stem in stems}) == 2 else []


def photo_phases() -> Iterator[tuple[tuple[int, int], Tensor]]:
    photo = read_image(sample_photos()[-1])
    photo.thumbnail((128, 128))  # small enough for single pixels to show
    pixels = as_tensor(photo)
    return (((row, column), pixels[:, row::2, column::2]) for row, column in PHASES)


def filters(stem: Stem) -> list[list[Tensor]]:
    """Each as a colour patch, scaled by its largest weight. A sliced stem has four for each, as they lie in a cell."""
    stored = stem.trained.conv.weight.detach().float().cpu()[:_FILTERS_SHOWN]
    is_sliced = stem.form in ("focus", "conv2-3")
    weights = STOCK_ORDER.stacked(stem.merged(stored)) if is_sliced else stored
    weights = torch.nan_to_num(weights / weights.abs().amax((1, 2, 3), keepdim=True)) / 2 + 0.5
    groups = [[kernel.chunk(4)[n] for n in (0, 2, 1, 3)] if is_sliced else [kernel] for kernel in weights]
    return [[patch[:3] if len(patch) >= 3 else patch[:1].expand(3, -1, -1) for patch in group] for group in groups]
