"""Comparing two models layer by layer.

Layers are matched by their outputs, since a rewrite may have renumbered them.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise, product

from torch import Tensor

from yolosurgery.graph.describe import describe_layers, join_block_names
from yolosurgery.model.network import Network
from yolosurgery.nn.block import layer_name
from yolosurgery.parity.decoding.pairing import ModelPair
from yolosurgery.parity.metrics.errors import MIN_LAYER_SCALE, normalised_rms_error, relative_error
from yolosurgery.parity.metrics.layer_isolation import number_as_layers
from yolosurgery.results import Change, LayerDifference

_MAX_MATCH_ERROR = 0.3  # normalised RMS error; unrelated feature maps are about 1 apart
_LOOK_AHEAD = 16  # layers


def _match_layers(a: Mapping[int, Tensor], b: Mapping[int, Tensor]) -> list[tuple[int, int]]:
    """Return the numbers of A's and B's layers that give the same feature map, in order.

    If the models stop resembling each other, the last pair is where they diverge.
    """
    if {index: output.shape for index, output in a.items()} == {index: output.shape for index, output in b.items()}:
        return [(index, index) for index in sorted(a)]

    def error(layers: tuple[int, int]) -> float:
        return normalised_rms_error(a[layers[0]], b[layers[1]])

    matches: list[tuple[int, int]] = []
    while True:
        last_a, last_b = matches[-1] if matches else (-1, -1)
        next_in_a = [index for index in sorted(a) if index > last_a][:_LOOK_AHEAD]
        next_in_b = [index for index in sorted(b) if index > last_b][:_LOOK_AHEAD]
        earliest_first = sorted(product(next_in_a, next_in_b), key=sum)
        first = next((layers for layers in earliest_first if error(layers) < _MAX_MATCH_ERROR), None)
        if first is None:
            break
        # The layers inside a rewritten block can resemble its output, so take the best match for either layer.
        rivals = [layers for layers in earliest_first if layers[0] == first[0] or layers[1] == first[1]]
        matches.append(min(rivals, key=error))

    same_shape = [(i, j) for i, j in earliest_first if a[i].shape == b[j].shape]
    return matches + same_shape[:1]


def measure_layer_errors(pair: ModelPair, images: Tensor, search_unnamed: bool) -> list[LayerDifference]:
    """Run both models, and return the relative error at each pair of matching layers.

    A graph's layers are found by their names. With `search_unnamed`, a B that has none is searched by its values.
    """
    layers_a = pair.a.runner.run(images, with_layers=True).layers
    layers_b = pair.b.runner.run(images, with_layers=True).layers
    if search_unnamed and not layers_b:
        layers_b = number_as_layers(layers_a, pair.b.runner.run_with_conv_inputs(images).layers)
        layers_a = {index: layers_a[index] for index in layers_b}

    errors = []
    for i, j in _match_layers(layers_a, layers_b):
        if pair.a.runner.network:
            name = layer_name(pair.a.runner.network.layers[i])
        elif pair.b.runner.network:
            name = layer_name(pair.b.runner.network.layers[j])
        else:
            name = "unnamed"
        errors.append(LayerDifference(i, j, name, relative_error(layers_a[i], layers_b[j], MIN_LAYER_SCALE)))
    return errors


def find_changed_blocks(a: Network, b: Network, layers: Sequence[LayerDifference], tolerance: float) -> list[Change]:
    """Return the runs of layers, between two matching outputs, that are built differently in the two models."""
    blocks_a = describe_layers(a)
    blocks_b = describe_layers(b)
    image = LayerDifference(-1, -1, "", 0)
    changes = []
    for earlier, later in pairwise([image, *layers]):
        before = blocks_a[earlier.layer + 1 : later.layer + 1]
        after = blocks_b[earlier.other_layer + 1 : later.other_layer + 1]
        if before != after:
            change = Change(
                option="",
                exact=later.error <= tolerance,
                layers=list(range(earlier.layer + 1, later.layer + 1)),
                before=join_block_names(before),
                after=join_block_names(after),
                blocks_before=before,
                blocks_after=after,
            )
            changes.append(change)
    return changes
