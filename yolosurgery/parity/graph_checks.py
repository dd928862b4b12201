"""What a graph promises beyond the images that were compared: other batches, other sizes and higher scores."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from yolosurgery.backends.image_size import size_step
from yolosurgery.errors import RunError, size_text, some_of
from yolosurgery.parity.decoding.pairing import Predictor
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.metrics.errors import CONFIDENT, ErrorAccumulator, distance
from yolosurgery.parity.tolerances import PROFILES, ToleranceProfile

_MAX_ERROR_GROWTH = 5  # times the difference at the compared size. Rounding changes far less than that with the size
_INT8_CEILING = 0.7  # a calibration that saw what the model finds leaves room for higher scores
_FLOAT_CEILING = 0.95  # a sigmoid in floats reaches 1
_CEILING_MARGIN = 0.05


def batch_failures(graph: Predictor, image: Tensor, standard: ToleranceProfile) -> Iterator[str]:
    """Each place in the batch must give what the first does for the same image. A free batch is tried with two."""
    if graph.runner.network or (size := graph.runner.metadata.fixed_batch or 2) == 1:
        return
    two, tally, is_int8 = torch.cat([image, image.flip(3)]), ErrorAccumulator(), standard.precision == "int8"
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
    for measure in tally.measures(PROFILES["fp16"].tolerances if is_int8 else standard.tolerances):
        if not measure.passed:
            yield f"In a batch of {'two' if size == 2 else size}, the {tally.describe_excess(measure)}."


def _centre_error(a: Prediction, b: Prediction) -> float:
    if a.boxes is None or b.boxes is None or a.boxes.shape != b.boxes.shape:
        return 0.0
    return float((a.boxes - b.boxes)[..., :2].abs().mean())


def size_failures(graph: Predictor, other: Predictor, image: Tensor) -> Iterator[str]:
    """Run a graph that declares a free size at another one. Tracing can turn its grid into a constant."""
    fixed = graph.runner.metadata.fixed_size
    if not graph.runner.declares_shapes or all(fixed):
        return
    step = max(size_step([graph.runner.metadata, other.runner.metadata]), 32)
    size = (fixed[0] or image.shape[2] + step, fixed[1] or image.shape[3] + 2 * step)
    resized = (functional.interpolate(image, size, mode="bilinear") * 255).round() / 255
    try:
        found = graph(resized)
    except RunError as error:
        yield f"At {size_text(size)}, {error}"
        return
    if any(other.runner.metadata.fixed_size) or other.runner.is_recording:
        return
    try:
        expected = other(resized)
    except RunError:  # a callable, or a fork's code, may take only the one size
        return
    usual = other(image), graph(image)
    is_further = distance(expected, found) > _MAX_ERROR_GROWTH * distance(*usual) + 1
    if is_further or _centre_error(expected, found) > _MAX_ERROR_GROWTH * _centre_error(*usual) + 0.05:
        yield (
            f"{graph.runner.info.path} declares a free image size, but at {size_text(size)} its outputs are wrong, as "
            "they are when a size was traced as a constant. Export it for one fixed size, or with "
            "`yolosurgery export --dynamic`."
        )


class Ceiling(NamedTuple):
    """Classes whose scores a graph cuts off."""

    highest: float
    classes: str  # words that name them; empty for all
    hides_detections: bool  # the images showed objects of such a class, which this graph can never report

    def sentence(self, label: str) -> str:
        return f"{label} cannot give a score above {self.highest:.2f}{self.classes}"


def _ceilings(saturated: Prediction, by_anchor: bool) -> Tensor:
    """Return the highest score of each class: on its best anchor, or on its worst."""
    assert saturated.confidences is not None
    scores = saturated.confidences[0]
    if not by_anchor or not saturated.levels:
        return scores.amax(0)
    cells = [level.height * level.width for level in saturated.levels for _ in range(level.anchors)]
    return torch.stack([part.amax(0) for part in scores.split(cells)]).amin(0)


def score_ceiling(
    graph: Predictor, other: Predictor, image: Tensor, seen: Tensor, finds_nothing: bool
) -> Ceiling | None:
    """Saturate a graph's last convolutions, and find the classes whose scores then stay low.

    `seen` has each class's highest score in the images: a row for this graph, and one for the other model.
    """
    output = graph.runner.run_saturated(image) if graph.layout.task in ("detect", "segment") else None
    if output is None:
        return None
    saturated = graph.read(output, image)
    ceilings = _ceilings(saturated, by_anchor=False)
    if (seen[0] > ceilings + _CEILING_MARGIN).any():  # so this head does not score highest when it is saturated
        return None
    # A quantiser sets ranges by level, and a fork's head may scale each logit: there a lower ceiling is no fault.
    is_fork = other.runner.network is not None and other.runner.network.head.block is None
    is_exact = graph.runner.info.precision != "int8" and not is_fork
    if is_exact:
        ceilings = _ceilings(saturated, by_anchor=True)
    elif is_fork:
        ceilings = ceilings.max().expand_as(ceilings)
    is_shown = seen.amax(0) >= CONFIDENT
    limit = _FLOAT_CEILING if is_exact else _INT8_CEILING
    if not is_exact and not finds_nothing and is_shown.any():  # what that ceiling costs has been measured
        limit = min(limit, float(ceilings[is_shown].max()) - _CEILING_MARGIN)
    is_low = ceilings < max(limit, CONFIDENT)
    if not is_low.any():
        return None
    names = graph.names or other.names or []
    low = [repr(names[index]) if index < len(names) else f"class {index}" for index in is_low.nonzero()[:, 0].tolist()]
    return Ceiling(
        highest=float(ceilings[is_low].max()),
        classes="" if is_low.all() else f" for {some_of(low, 4)}",
        hides_detections=bool((is_shown & (ceilings < CONFIDENT)).any()),
    )
