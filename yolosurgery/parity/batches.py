"""A comparison feeds one image at a time, and a graph that takes a batch promises more."""

from collections.abc import Iterator

import torch
from torch import Tensor

from yolosurgery.errors import RunError
from yolosurgery.parity.differences import Tally
from yolosurgery.parity.pair import Side
from yolosurgery.parity.standards import STANDARDS, Standard


def batch_failures(graph: Side, image: Tensor, standard: Standard) -> Iterator[str]:
    """Each place in the batch must give what the first does for the same image. A free batch is tried with two."""
    if graph.runner.network or (size := graph.runner.facts.fixed_batch or 2) == 1:
        return
    two, tally, is_int8 = torch.cat([image, image.flip(3)]), Tally(), standard.precision == "int8"
    order = torch.arange(size) % 2
    try:
        together = graph(two[order])
    except RunError as error:
        yield f"It says that it takes a batch of {size}, and does not. {error}"
        return
    # Dynamic quantisation takes its ranges from the whole batch, so there both images are in every run.
    alone = [graph(two[(order + first) % 2] if is_int8 else two[first : first + 1]).image(0) for first in (0, 1)]
    for place in range(size):
        tally.add(alone[place % 2], together.image(place))
    for measure in tally.measures(STANDARDS["fp16"].tolerances if is_int8 else standard.tolerances):
        if not measure.passed:
            yield f"In a batch of {'two' if size == 2 else size}, the {tally.describe_excess(measure)}."
