"""A model's own fp32 rounding, measured against the same model in fp64.

A trained model's is far below the tolerances. An untrained one can amplify rounding past them, so
that it would fail against itself on another processor.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolosurgery.nn.blocks import RUN_ERRORS, Block
from yolosurgery.parity.running import Runner
from yolosurgery.parity.tensors import FAINT, FP32, Tally, relative_error

SPREAD = 10  # how far apart two sound fp32 runs may be, in units of one run's error
WORTH_MEASURING = 100  # tolerances; a larger difference is never put down to rounding


def rounding_errors(network: Block, inputs: Sequence[Tensor]) -> dict[str, float]:
    """The worst error for each kind of output, and under "layers" at any layer. Empty if the model insists on fp32."""
    tally, in_layers = Tally(), [0.0]
    try:
        # One copy of the weights at a time.
        doubles, singles = (
            list(map(Runner(network, dtype=dtype).trace, inputs)) for dtype in (torch.float64, torch.float32)
        )
        for double, single in zip(doubles, singles, strict=True):
            tally.add(double.prediction, single.prediction)
            in_layers += [relative_error(exact, single.layers[n], FAINT) for n, exact in double.layers.items()]
    except RUN_ERRORS:
        return {}
    errors = {"layers": max(in_layers), **{measure.name: measure.worst for measure in tally.measures(FP32)}}
    return {name: error for name, error in errors.items() if error < float("inf")}
