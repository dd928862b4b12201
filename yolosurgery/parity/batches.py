"""A comparison feeds one image at a time, and a graph that takes a batch promises more."""

from collections.abc import Iterator

import torch
from torch import Tensor

from yolosurgery.parity.differences import Tally
from yolosurgery.parity.pair import Side
from yolosurgery.parity.standards import STANDARDS, Standard


def batch_failures(graph: Side, image: Tensor, size: int, standard: Standard) -> Iterator[str]:
    """Each place in the batch must give what the first does for the same image."""
    two, tally, is_int8 = torch.cat([image, image.flip(3)]), Tally(), standard.precision == "int8"
    order = torch.arange(size) % 2
    together = graph(two[order])
    # Dynamic quantisation takes its ranges from the whole batch, so there both images are in every run.
    alone = [graph(two[(order + first) % 2] if is_int8 else two[first : first + 1]).image(0) for first in (0, 1)]
    for place in range(size):
        tally.add(alone[place % 2], together.image(place))
    for measure in tally.measures(STANDARDS["fp16"].tolerances if is_int8 else standard.tolerances):
        if not measure.passed:
            yield f"In a batch of {'two' if size == 2 else size}, the {tally.describe_excess(measure)}."
