"""The refit: solving each of the student's convolutions in turn, by least squares, to give its teacher's output.

Each convolution is fitted on the student's input to it, and not on the teacher's, so it corrects the errors of those
before it. This module carries the samples from layer to layer within a fixed memory budget. `layer_fit` refits one
layer, and `regression` solves one convolution.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, dropwhile, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yolosurgery.model.network import IMAGE
from yolosurgery.nn.block import tensors_in
from yolosurgery.options import Progress
from yolosurgery.recovery.distillation import DistillationContext
from yolosurgery.recovery.fused_model import FusedModel
from yolosurgery.recovery.importance import compute_saliency
from yolosurgery.recovery.layer_fit import LayerFit

_MIN_SAMPLES = 64  # the memory budget never cuts them to fewer
_CACHE_BUDGET_BYTES = 1 << 30  # for the feature maps that both models keep between layers
_MAX_LAYER_ELEMENTS = 1 << 25  # in the input or the output of the layer being fitted


class _ActivationCache:
    """One batch, part of the way through one model: the layer outputs that later layers still need."""

    def __init__(self, model: FusedModel, pixels: Tensor) -> None:
        self._model = model
        self._pixels = pixels  # uint8
        self._next_layer = 0
        self._outputs: dict[int, Any] = {}

    def advance_to(self, index: int) -> Any:
        """Run the layers before this one, which must have been fitted by now, and return its input."""
        network = self._model.unfused
        if not self._outputs and not self._next_layer:
            self._outputs = {IMAGE: self._model.first_layer_input(self._pixels / 255)}
        for layer in range(self._next_layer, index):
            self.store(layer, self._model.run_layer(layer, self._outputs))
        return network.input_of(index, self._outputs)

    def store(self, index: int, output: Any) -> None:
        """Take the output of the next layer, and drop those that no later layer needs."""
        network = self._model.unfused
        needed = {source for later in range(index + 1, len(network.layers)) for source in network.sources(later)}
        self._outputs = {
            source: value for source, value in {**self._outputs, index: output}.items() if source in needed
        }
        self._next_layer = index + 1


def _gather_input(index: int, caches: Sequence[_ActivationCache]) -> Any:
    """Return a layer's input for all of these batches, joined into one: a tensor, or a list if it reads several."""
    inputs = [cache.advance_to(index) for cache in caches]
    if isinstance(inputs[0], Tensor):
        return torch.cat(inputs)
    return [torch.cat(batches) for batches in zip(*inputs, strict=True)]


def _run_fit(run: Callable[[Any], Any], layers: range, caches: Sequence[_ActivationCache]) -> None:
    """Run one model's part of a layer's fit on these batches. They keep its output, so that it is not run again."""
    output = run(_gather_input(layers.start, caches))
    if len(layers) == 1 and isinstance(output, Tensor):
        for cache, batch in zip(caches, output.chunk(len(caches)), strict=True):
            cache.store(layers.start, batch)


class _Footprint(NamedTuple):
    """The memory that one image takes on its way through a model."""

    elements: dict[int, int]  # in each layer's output, and under IMAGE in the image itself
    element_bytes: int


def _measure_footprint(model: FusedModel, image: Tensor) -> _Footprint:
    with model.arithmetic.autocast():
        outputs = model.layer_outputs(image)
    elements = {index: sum(tensor.numel() for tensor in tensors_in(output)) for index, output in enumerate(outputs)}
    elements[IMAGE] = image.numel()
    return _Footprint(elements, outputs[0].element_size())


def _affordable_samples(teacher: FusedModel, footprint: _Footprint) -> int:
    """Return the number of samples whose cached feature maps, in both models, fit the memory budget."""
    saved_elements = sum(footprint.elements[index] for index in set(teacher.unfused.root.save))
    bytes_per_sample = 2 * footprint.element_bytes * max(saved_elements, footprint.elements[IMAGE])
    return max(_CACHE_BUDGET_BYTES // bytes_per_sample, _MIN_SAMPLES)


def _map_sizes(model: FusedModel, image: Tensor) -> list[list[torch.Size]]:
    """Return, for each layer, the height and width of each tensor in its output."""
    with model.arithmetic.autocast():
        return [[tensor.shape[2:] for tensor in tensors_in(output)] for output in model.layer_outputs(image)]


@torch.no_grad()
def refit(context: DistillationContext, batches: Iterator[Tensor], sample_count: int, progress: Progress) -> None:
    """Refit the student in place, from its first rewritten layer on, on about `sample_count` images from `batches`.

    Fewer are used if the memory budget demands it. A layer that does not correspond to the teacher's is left as it is.
    """
    teacher = context.teacher
    first_batch = next(batches)
    batch_size = len(first_batch)
    footprint = _measure_footprint(teacher, first_batch[:1])
    batch_count = math.ceil(min(sample_count, _affordable_samples(teacher, footprint)) / batch_size)
    progress_total = 4 * batch_count  # the saliency counts as the first quarter

    pixels = []
    saliency = []
    for images in islice(chain([first_batch], batches), batch_count):
        pixels.append((images * 255).round().byte())
        saliency.append(compute_saliency(teacher, images, context.teacher_loss, context.generator))
        progress(len(pixels), progress_total)

    teacher_caches = [_ActivationCache(teacher, batch) for batch in pixels]
    student_caches = [_ActivationCache(context.student, batch) for batch in pixels]
    teacher_sizes = _map_sizes(teacher, first_batch[:1])
    student_sizes = _map_sizes(context.student, first_batch[:1])
    spans = list(dropwhile(lambda span: not span.rewritten, context.spans))
    for done, span in enumerate(spans, 1):
        # The first layers have so many positions in each sample that a few batches are enough.
        layer_and_sources = [span.old.start, *teacher.unfused.sources(span.old.start)]
        largest_map = max(footprint.elements[index] for index in layer_and_sources)
        used_batches = max(_MAX_LAYER_ELEMENTS // (largest_map * batch_size), 1)
        layer_fit = LayerFit(context, span, saliency[:used_batches])
        if layer_fit.is_possible and teacher_sizes[span.old[-1]] == student_sizes[span.new[-1]]:
            with teacher.arithmetic.autocast():
                _run_fit(layer_fit.record_teacher, span.old, teacher_caches[:used_batches])
                _run_fit(layer_fit.fit_student, span.new, student_caches[:used_batches])
        progress(batch_count + 3 * batch_count * done // len(spans), progress_total)
