"""--int8: calibrating on the user's images, and finding what the rounding costs."""

import math
import os
import random
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from torch import Tensor

from yolosurgery.backends.onnx_runtime import OnnxRunner
from yolosurgery.backends.runner import Runner
from yolosurgery.data import probes
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import InputFormat, usable_images
from yolosurgery.deploy.presets import PreparedModel
from yolosurgery.deploy.quantiser import Quantiser
from yolosurgery.errors import InputError, RequestError
from yolosurgery.flags import flag
from yolosurgery.nn.block import layer_name
from yolosurgery.options import StageProgress
from yolosurgery.parity.metrics.agreement import AgreementMetric
from yolosurgery.results import LayerLoss, Quantisation
from yolosurgery.safety import dependencies

_MOST_CALIBRATED, _MOST_CHECKED, _MOST_SCORED, _NAMED = 128, 48, 24, 3
ENOUGH_TO_HOLD_OUT = 32


def split_calibration(images: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return a seeded draw to calibrate on, and one to check on. With too few to hold some out, both are all."""
    if len(images) < ENOUGH_TO_HOLD_OUT:
        return sorted(images), sorted(images)
    shuffled = random.Random(0).sample(list(images), len(images))
    held_out = min(len(shuffled) // 4, _MOST_CHECKED)
    return sorted(shuffled[:-held_out][:_MOST_CALIBRATED]), sorted(shuffled[-held_out:])


def images_to_check(images: Sequence[Path], is_calibrated: bool) -> list[Path]:
    """Return those of --images that the graph is verified on."""
    if is_calibrated:
        return split_calibration(images)[1]
    return sorted(random.Random(0).sample(list(images), min(len(images), _MOST_CHECKED)))


def notes_on_overlap(images: Sequence[Path], dataset: Dataset | None) -> list[str]:
    """Return a note for each figure that is measured on images that were calibrated on."""
    calibrated, checked = split_calibration(images)
    notes = []
    if calibrated == checked:
        notes.append(
            "The agreement is measured on the calibration images themselves, so it may be lower on others. "
            f"With {ENOUGH_TO_HOLD_OUT} --images or more, a quarter are held out for it."
        )
    scored = set(map(os.path.realpath, dataset.images)) if dataset else set()
    if both := sum(os.path.realpath(path) in scored for path in calibrated):
        notes.append(f"It was calibrated on {both} of the images that --data scores, so on others it may lose more.")
    return notes


class Int8:
    def __init__(
        self,
        graph: Path,
        tailored: PreparedModel,
        original: Runner,
        images: Sequence[Path],
        form: InputFormat,
        show: StageProgress,
    ) -> None:
        """`graph` holds the fp32 export, and is written over."""
        self._graph, self._tailored, self._show, self._used = graph, tailored, show, 0
        self._layers = original.network.layers if original.network else []
        # A fork's head may be deep, and its root may compute too. Neither has an allowance for INT8's rounding.
        self._never = (
            (len(tailored.network.layers) - 1, None)
            if tailored.network.head.block is None or not tailored.network.has_stock_root
            else ()
        )
        floats, (calibrated, checked) = OnnxRunner(graph), split_calibration(images)
        self._has_held_out = calibrated != checked

        def tensors() -> Iterator[Tensor]:
            for _, picture in usable_images(calibrated, form):
                self._used += 1
                show(self._used, len(calibrated), "calibrating")
                yield picture.tensor
            if not self._used:
                raise InputError(f"None of {flag('--images')} can be read, such as {calibrated[0]}. Name other images.")

        full_range = floats.batch_of(probes.noise(1, form.channels, *form.size).round())
        model = dependencies.onnx().load_model_from_string(graph.read_bytes())
        self._quantiser = Quantiser(model, map(floats.batch_of, tensors()), full_range)
        self._yardstick = AgreementMetric(
            original, list(usable_images(checked[:: math.ceil(len(checked) / _MOST_SCORED)], form)), None
        )

    def _agreement(self, content: bytes) -> float:
        self._graph.write_bytes(content)
        return self._yardstick.score(OnnxRunner(self._graph), None)

    def _graph_layers(self) -> dict[int, list[int]]:
        """For each of the checkpoint's layers with weights, those that a preset has made of it."""
        numbers, layers = self._tailored.draft.numbers, [n for n in self._quantiser.layers if n not in self._never]
        return {
            number: [n for n, own in enumerate(numbers) if own == number] for number in (numbers[n] for n in layers)
        }

    def write(self, float_layers: Collection[int]) -> Quantisation:
        layers = self._graph_layers()
        if layers.keys() <= set(float_layers):
            raise RequestError(
                f"{flag('--float-layers')} leaves nothing to quantise. Name fewer, or leave out {flag('--int8', True)}."
            )
        kept = [index for index, number in enumerate(self._tailored.draft.numbers) if number in float_layers]
        agreement = self._agreement(self._quantiser.quantised(lambda layer: layer not in (*kept, *self._never)))
        measured = agreement if self._yardstick.has_findings else None
        return Quantisation(self._used, sorted(float_layers), measured, [], self._has_held_out)

    def costliest(self, float_layers: Collection[int]) -> list[LayerLoss]:
        losses = []
        candidates = {number: own for number, own in self._graph_layers().items() if number not in float_layers}
        for number, own in candidates.items() if self._yardstick.has_findings else ():
            agreement = self._agreement(self._quantiser.quantised(own.__contains__))
            losses.append(LayerLoss(number, layer_name(self._layers[number]), agreement))
            self._show(len(losses), len(candidates), "trying each layer alone")
        return sorted(losses, key=lambda loss: loss.agreement)[:_NAMED]
