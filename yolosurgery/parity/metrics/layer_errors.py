"""Pairing the layers of two models by what they output, since a rewrite may have renumbered them."""

from itertools import pairwise

from torch import Tensor

from yolosurgery.graph.describe import block_infos, in_a_line
from yolosurgery.model.network import Network
from yolosurgery.nn.block import layer_name
from yolosurgery.parity.metrics.errors import MIN_LAYER_SCALE, normalised_rms_error, relative_error
from yolosurgery.results import Change, LayerDifference

_RESEMBLES = 0.3  # unrelated feature maps are about 1 apart
_LOOK_AHEAD = 16


def _pairs(a: dict[int, Tensor], b: dict[int, Tensor]) -> list[tuple[int, int]]:
    if {index: output.shape for index, output in a.items()} == {index: output.shape for index, output in b.items()}:
        return [(index, index) for index in sorted(a)]
    pairs = [(-1, -1)]
    while True:
        ahead = [
            [n for n in sorted(side) if n > last][:_LOOK_AHEAD] for side, last in zip((a, b), pairs[-1], strict=True)
        ]
        nearest_first = sorted(((i, j) for i in ahead[0] for j in ahead[1]), key=sum)
        found = next(
            (pair for pair in nearest_first if normalised_rms_error(a[pair[0]], b[pair[1]]) < _RESEMBLES), None
        )
        if found is None:
            break
        # The layers inside a rewritten block can resemble its output, so take the best match along either side.
        in_line = [pair for pair in nearest_first if pair[0] == found[0] or pair[1] == found[1]]
        pairs.append(min(in_line, key=lambda pair: normalised_rms_error(a[pair[0]], b[pair[1]])))
    # Past the last resemblance, the next layers of one shape are where the two part.
    parting = next(((i, j) for i, j in nearest_first if a[i].shape == b[j].shape), None)
    return pairs[1:] + ([parting] if parting else [])


def layer_errors(
    networks: tuple[Network | None, Network | None], a: dict[int, Tensor], b: dict[int, Tensor]
) -> list[LayerDifference]:
    """`networks` supply the names. An ONNX file has None."""

    def name(*indices: int) -> str:
        known = (network.layers[index] for network, index in zip(networks, indices, strict=True) if network is not None)
        return next((layer_name(layer) for layer in known), "unnamed")

    return [LayerDifference(i, j, name(i, j), relative_error(a[i], b[j], MIN_LAYER_SCALE)) for i, j in _pairs(a, b)]


def changed_blocks(first: Network, second: Network, layers: list[LayerDifference], tolerance: float) -> list[Change]:
    """Runs of layers that are built differently in the two models, between outputs that correspond."""
    a, b = block_infos(first), block_infos(second)
    changes = []
    for earlier, later in pairwise([LayerDifference(-1, -1, "", 0), *layers]):
        old, new = a[earlier.layer + 1 : later.layer + 1], b[earlier.other_layer + 1 : later.other_layer + 1]
        if old != new:
            numbers = list(range(earlier.layer + 1, later.layer + 1))
            changes.append(Change("", later.error <= tolerance, numbers, in_a_line(old), in_a_line(new), old, new))
    return changes
