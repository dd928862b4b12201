"""The refit: each convolution in turn is solved to give its teacher's output, from the student's own input.

So each corrects the errors of those before it. This file brings the views to each layer, within a fixed memory.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, dropwhile, islice
from typing import Any

import torch
from torch import Tensor

from yolosurgery.model.network import IMAGE
from yolosurgery.nn.block import tensors_in
from yolosurgery.options import Progress
from yolosurgery.parity.layer_mapping import Span
from yolosurgery.recovery.fused_model import FusedModel
from yolosurgery.recovery.importance import saliency
from yolosurgery.recovery.layer_fit import LayerFit
from yolosurgery.recovery.pupil import DistillationContext

MOST_VIEWS, _FEWEST_VIEWS = 512, 64
_WAITING_BYTES = 1 << 30  # for the feature maps that wait between layers
_LAYER_ELEMENTS = 1 << 25  # in the input or the output of the layer being fitted


class _ActivationCache:
    """One batch, part of the way through one model."""

    def __init__(self, model: FusedModel, pixels: Tensor) -> None:
        self.model, self.pixels, self.reached = model, pixels, 0
        self.outputs: dict[int, Any] = {}

    def input_of(self, index: int) -> Any:
        """Runs the layers before that one, which must have been fitted."""
        network = self.model.source
        self.outputs = self.outputs or {IMAGE: self.model.first_input(self.pixels / 255)}
        for layer in range(self.reached, index):
            self.outputs[layer] = self.model.layer_output(layer, self.outputs)
            needed = {source for later in range(layer + 1, len(network.layers)) for source in network.sources(later)}
            self.outputs = {number: output for number, output in self.outputs.items() if number in needed}
        self.reached = index
        return network.input_of(index, self.outputs)


def _input_of(index: int, journeys: Sequence[_ActivationCache]) -> Any:
    inputs = [journey.input_of(index) for journey in journeys]
    return torch.cat(inputs) if isinstance(inputs[0], Tensor) else list(map(torch.cat, zip(*inputs, strict=True)))


def _sizes(model: FusedModel, images: Tensor) -> tuple[dict[int, int], int]:
    """The elements in each layer's output for one image, and the bytes of each."""
    with model.arithmetic.mixed():
        outputs = model.outputs(images[:1])
    sizes = {index: sum(map(Tensor.numel, tensors_in(output))) for index, output in enumerate(outputs)}
    return {IMAGE: images[0].numel(), **sizes}, outputs[0].element_size()


@torch.no_grad()
def refit(pupil: DistillationContext, batches: Iterator[Tensor], views: int, progress: Progress) -> None:
    teacher, first = pupil.teacher, next(batches)
    sizes, element_bytes = _sizes(teacher, first)
    waiting = 2 * element_bytes * max(sum(sizes[n] for n in set(teacher.source.root.save)), sizes[IMAGE])
    count = math.ceil(min(views, max(_WAITING_BYTES // waiting, _FEWEST_VIEWS)) / len(first))
    pixels, maps = [], []
    for images in islice(chain([first], batches), count):
        pixels.append((images * 255).round().byte())
        maps.append(saliency(teacher, images, pupil.loss, pupil.seeded))
        progress(len(pixels), 4 * count)
    theirs, ours = ([_ActivationCache(model, batch) for batch in pixels] for model in (teacher, pupil.student))
    with teacher.arithmetic.mixed():
        grids = [
            [[x.shape[2:] for x in tensors_in(output)] for output in model.outputs(first[:1])]
            for model in (teacher, pupil.student)
        ]

    def keeps_its_size(span: Span) -> bool:
        return grids[0][span.old[-1]] == grids[1][span.new[-1]]

    spans = list(dropwhile(lambda span: not span.rewritten, pupil.spans))
    for done, span in enumerate(spans, 1):
        # The first layers have so many places in each view that a few views are enough.
        largest = max(sizes[n] for n in [span.old.start, *teacher.source.sources(span.old.start)])
        used = max(_LAYER_ELEMENTS // (largest * len(first)), 1)
        if (layer := LayerFit(pupil, span, maps[:used])).is_possible and keeps_its_size(span):
            with teacher.arithmetic.mixed():
                layer.watch(_input_of(span.old.start, theirs[:used]))
                layer.follow(_input_of(span.new.start, ours[:used]))
        progress(count + 3 * count * done // len(spans), 4 * count)
