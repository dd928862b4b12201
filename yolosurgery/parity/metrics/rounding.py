"""How far fp32 rounding alone moves one model's outputs. An untrained model can amplify it past the tolerances."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from yolosurgery.data import probes
from yolosurgery.errors import RunError
from yolosurgery.parity.decoding.pairing import Predictor
from yolosurgery.parity.metrics.errors import (
    BOXES,
    CONFIDENT_BOXES,
    MIN_LAYER_SCALE,
    ErrorAccumulator,
    Tolerances,
    relative_error,
)
from yolosurgery.parity.tolerances import LAYERS

_FP32_EPSILON = 2**-23


def _change_last_bit(images: Tensor) -> Tensor:
    signs = probes.make_noise(*images.shape, signed=True).sign()
    return images + images * (_FP32_EPSILON * signs)


def measure_rounding_errors(model: Predictor, inputs: Sequence[Tensor]) -> dict[str, float]:
    """Return the worst rounding error of each output, by name, and of the layers, under LAYERS.

    That is the model's difference from itself in fp64, or on images that are changed in their last bit, whichever is
    larger. The second also serves for a graph, and for a fork whose code insists on fp32.
    """
    with_layers = model.runner.network is not None
    fp32_runner = model.runner.with_dtype(torch.float32) or model.runner
    baseline = [fp32_runner.run(images, with_layers) for images in inputs]
    variants = [[fp32_runner.run(_change_last_bit(images), with_layers) for images in inputs]]
    del fp32_runner  # one copy of the weights at a time
    with suppress(RunError):
        if fp64_runner := model.runner.with_dtype(torch.float64):
            variants.append([fp64_runner.run(images, with_layers) for images in inputs])

    accumulator = ErrorAccumulator()
    layer_error = 0.0
    for variant in variants:
        for images, expected, found in zip(inputs, baseline, variant, strict=True):
            accumulator.add(model.decode(found, images), model.decode(expected, images))
            for index, feature_map in found.layers.items():
                layer_error = max(layer_error, relative_error(feature_map, expected.layers[index], MIN_LAYER_SCALE))
    errors = {measure.name: measure.worst for measure in accumulator.measures(Tolerances())}
    return {**errors, CONFIDENT_BOXES: errors.get(BOXES, 0), LAYERS: layer_error}


def runs_in_fp64(model: Predictor, images: Tensor) -> bool:
    """Return whether the model can be run in fp64."""
    runner = model.runner.with_dtype(torch.float64)
    if runner is None:
        return False
    try:
        runner.run(images[:1])
    except RunError:
        return False
    return True
