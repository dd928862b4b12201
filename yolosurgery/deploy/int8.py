"""--int8: static quantisation of an exported graph, calibrated on the user's images, and what it costs in agreement."""

import math
import os
import random
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from yolosurgery.backends.runner import Runner
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import InputFormat, load_usable_images
from yolosurgery.deploy.presets import PreparedModel
from yolosurgery.deploy.writers.base import LayerFilter, Writer
from yolosurgery.errors import InputError, RequestError
from yolosurgery.flags import flag
from yolosurgery.nn.block import layer_name
from yolosurgery.options import StageProgress
from yolosurgery.parity.metrics.agreement import AgreementMetric
from yolosurgery.results import LayerLoss, Quantisation

# All of these are numbers of images.
MAX_CHECKED = 48  # the most images that an export is verified on, unless --data gives a data set
_MAX_CALIBRATED = 128
_MAX_SCORED = 24  # for the agreement
_MIN_TO_HOLD_OUT = 32

_COSTLIEST_LAYERS = 3


class CalibrationSplit(NamedTuple):
    """The images to calibrate on, and those to check the result on."""

    calibration: list[Path]
    check: list[Path]

    @property
    def is_held_out(self) -> bool:
        """Whether the check's images are other ones."""
        return self.calibration != self.check

    def notes(self, dataset: Dataset | None) -> list[str]:
        """Return a note for each figure that is measured on calibration images."""
        notes = []
        if not self.is_held_out:
            notes.append(
                "The agreement is measured on the calibration images themselves, so it may be lower on others. With "
                f"{_MIN_TO_HOLD_OUT} --images or more, a quarter are held out for it."
            )
        scored = set(map(os.path.realpath, dataset.images)) if dataset else set()
        if overlap := sum(os.path.realpath(path) in scored for path in self.calibration):
            notes.append(
                f"It was calibrated on {overlap} of the images that --data scores, so on others it may lose more."
            )
        return notes


def split_calibration(images: Sequence[Path]) -> CalibrationSplit:
    """Split the images at random, with a fixed seed. With too few to hold some out, both parts have them all."""
    if len(images) < _MIN_TO_HOLD_OUT:
        return CalibrationSplit(sorted(images), sorted(images))
    shuffled = random.Random(0).sample(list(images), len(images))
    held_out = min(len(shuffled) // 4, MAX_CHECKED)
    return CalibrationSplit(sorted(shuffled[:-held_out][:_MAX_CALIBRATED]), sorted(shuffled[-held_out:]))


class Int8Export:
    """Quantises an fp32 graph, with any choice of layers left in floats."""

    def __init__(
        self,
        writer: Writer,
        prepared: PreparedModel,
        original: Runner,
        split: CalibrationSplit,
        input_format: InputFormat,
        progress: StageProgress,
    ) -> None:
        """Calibrate the writer. Both `write` and `costliest_layers` then replace its file."""
        assert original.network
        self._writer = writer
        self._original = original
        self._input_format = input_format
        self._original_layers = original.network.layers
        self._layer_numbers = prepared.draft.input_numbers  # for each of the graph's layers, the checkpoint's number
        self._split = split
        self._progress = progress
        # A fork's head may be deep, and its root may compute too. The judge has no limits for INT8 rounding there.
        # None stands for the nodes outside any layer.
        is_fork = prepared.network.head.block is None or not prepared.network.has_stock_root
        self._never_quantised = (len(prepared.network.layers) - 1, None) if is_fork else ()

        self._calibrated_images = 0
        writer.calibrate(self._calibration_images(input_format))

    @cached_property
    def _agreement(self) -> AgreementMetric:
        scored = self._split.check[:: math.ceil(len(self._split.check) / _MAX_SCORED)]
        return AgreementMetric(self._original, list(load_usable_images(scored, self._input_format)), None)

    def _calibration_images(self, input_format: InputFormat) -> Iterator[Tensor]:
        paths = self._split.calibration
        for _, image in load_usable_images(paths, input_format):
            self._calibrated_images += 1
            self._progress(self._calibrated_images, len(paths), "calibrating")
            yield image.tensor
        if not self._calibrated_images:
            raise InputError(f"None of {flag('--images')} can be read, such as {paths[0]}. Name other images.")

    def _graph_layers_of(self, numbers: Collection[int]) -> list[int]:
        """Return the graph's layers that some of the checkpoint's have become. A preset may have split one."""
        return [layer for layer, number in enumerate(self._layer_numbers) if number in numbers]

    def _quantisable_layers(self) -> list[int]:
        """Return the checkpoint's numbers of the layers that have weights to quantise."""
        layers = [layer for layer in self._writer.quantisable_layers if layer not in self._never_quantised]
        return list(dict.fromkeys(self._layer_numbers[layer] for layer in layers))

    def _write_and_score(self, takes_layer: LayerFilter) -> float:
        self._writer.write_int8(takes_layer)
        return self._agreement.score(self._writer.open(), None)

    def write_unscored(self, float_layers: Collection[int]) -> None:
        """Write the graph with all but `float_layers` quantised."""
        if set(self._quantisable_layers()) <= set(float_layers):
            raise RequestError(
                f"{flag('--float-layers')} leaves nothing to quantise. Name fewer, or leave out {flag('--int8', True)}."
            )
        in_floats = (*self._graph_layers_of(float_layers), *self._never_quantised)
        self._writer.write_int8(lambda layer: layer not in in_floats)

    def write(self, float_layers: Collection[int]) -> Quantisation:
        """Do as `write_unscored` does, and measure the graph's agreement with the checkpoint."""
        self.write_unscored(float_layers)
        agreement = self._agreement.score(self._writer.open(), None)
        return Quantisation(
            images=self._calibrated_images,
            float_layers=sorted(float_layers),
            agreement=agreement if self._agreement.has_detections else None,
            costliest=[],
            held_out=self._split.is_held_out or not self._calibrated_images,
        )

    def costliest_layers(self, float_layers: Collection[int]) -> list[LayerLoss]:
        """Quantise each remaining layer alone, and return those that lower the agreement most.

        Each trial overwrites the writer's file, so call this only once that file has been rejected.
        """
        if not self._agreement.has_detections or not self._writer.requantises_quickly:
            return []
        numbers = [number for number in self._quantisable_layers() if number not in float_layers]
        losses = []
        for number in numbers:
            agreement = self._write_and_score(self._graph_layers_of([number]).__contains__)
            losses.append(LayerLoss(number, layer_name(self._original_layers[number]), agreement))
            self._progress(len(losses), len(numbers), "trying each layer alone")
        return sorted(losses, key=lambda loss: loss.agreement)[:_COSTLIEST_LAYERS]
