"""Splitting the photos in three: to choose a candidate on, to report the result on, and to calibrate and train on."""

import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from yolosurgery.data.dataset import Dataset
from yolosurgery.errors import InputError, format_count
from yolosurgery.flags import flag
from yolosurgery.options import OptimizeOptions
from yolosurgery.recovery.loader import find_usable_photos
from yolosurgery.results import SkippedImage
from yolosurgery.search.clock import Clock

# All of these are numbers of photos.
_MIN_PHOTOS = 16
MIN_TRAINING_PHOTOS = 64
_MIN_PART = 64  # neither scored part gives up photos for training below this
_MAX_PART = 256
_ALWAYS_READ = 3000
_READ_PER_MINUTE = 300


@dataclass(frozen=True)
class PhotoSplit:
    """The photos of one search. No photo of `report` is used for anything else."""

    selection: list[Path]
    report: list[Path]
    training: list[Path]
    dataset: Dataset | None  # that the first two are from
    skipped: list[SkippedImage]

    @property
    def can_train(self) -> bool:
        """Whether there are enough photos that no candidate is scored on."""
        return len(self.training) >= MIN_TRAINING_PHOTOS

    @property
    def calibration(self) -> list[Path]:
        """The photos for INT8. They are those for training, with those for selection if that leaves too few."""
        return self.training if self.can_train else [*self.training, *self.selection]


def split_photos(
    images: Sequence[Path], dataset: Dataset | None, options: OptimizeOptions, most_scored: int, clock: Clock
) -> PhotoSplit:
    """Split the photos at random. Copies of one photo count once, so that none is in two parts.

    `most_scored` is the number of photos that there is time to score each candidate on.
    """
    labelled = {os.path.realpath(path): path for path in (dataset.images if dataset else ())}
    others = sorted(path for path in images if os.path.realpath(path) not in labelled)
    most_read = max(_ALWAYS_READ, round(_READ_PER_MINUTE * options.minutes))
    rng = random.Random(options.seed)
    scored_sample = rng.sample(sorted(labelled.values()), min(len(labelled), 2 * _MAX_PART))
    sample = rng.sample(others, min(len(others), most_read))
    # Of two copies the first is kept, so that is the labelled one.
    photos, skipped = find_usable_photos([*scored_sample, *sample], options.seed, clock.tick)

    is_labelled = set(scored_sample).__contains__
    scorable = list(filter(is_labelled, photos)) if dataset else photos
    if len(scorable) < _MIN_PHOTOS:
        raise InputError(
            f"{flag('--data' if dataset else '--images')} has {format_count(len(scorable), 'usable image')}, and "
            f"optimize needs at least {_MIN_PHOTOS}. Give it a few hundred like those that the model will see."
        )
    half = len(scorable) // 2
    part = min(half if dataset else max(len(scorable) // 3, _MIN_PART), half, _MAX_PART)
    report = scorable[:part]
    selection = scorable[part : part + min(part, most_scored)]
    scored = {*report, *selection}
    training = [path for path in photos if path not in scored and not is_labelled(path)]
    return PhotoSplit(selection, report, training, dataset, skipped)
