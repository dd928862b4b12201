"""Splitting a recovery's photos into a training set and a held-out set, and refusing photos that cannot teach."""

import os
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from yolosurgery.backends.image_size import common_input_format, trained_size
from yolosurgery.backends.runner import Runner
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import InputFormat, PreprocessedImage, load_image
from yolosurgery.data.sources import find_images
from yolosurgery.errors import InputError, format_count, format_names
from yolosurgery.flags import flag
from yolosurgery.graph.interface import ClassSelection
from yolosurgery.options import RewriteOptions, StageProgress
from yolosurgery.parity.metrics.agreement import pseudo_labels, selected_names
from yolosurgery.recovery.loader import find_usable_photos
from yolosurgery.results import SkippedImage

# All of these are numbers of photos.
_MIN_PHOTOS = 16
_MIN_HELD_OUT = 4
_MAX_HELD_OUT = 128
_MAX_PSEUDO_LABELLED = 256
_MIN_OF_A_CLASS = 5
_ALWAYS_READ = 10_000  # beyond these, only as many as the steps can use
_MIN_FRACTION_WITH_DETECTIONS = 0.1

DetectedClasses = Mapping[Path, set[int]]  # for each photo, the classes that the original finds in it


class HeldOut:
    """The held-out photos.

    They stay in memory as bytes, so the result can be measured whatever becomes of the files.
    """

    def __init__(self, paths: Sequence[Path], input_format: InputFormat) -> None:
        self.paths = paths
        self._images = {}
        for path in paths:
            image = load_image(path, input_format)
            self._images[path] = replace(image, rgb=(image.rgb * 255).round().byte())

    def __len__(self) -> int:
        return len(self._images)

    def __iter__(self) -> Iterator[tuple[Path, PreprocessedImage]]:
        return ((path, replace(image, rgb=image.rgb / 255)) for path, image in self._images.items())


@dataclass(frozen=True)
class DataSplit:
    """The photos of one recovery."""

    training: list[Path]
    held_out: HeldOut
    pseudo_labels: dict[Path, Tensor]  # the original's at its trained size, for the held-out photos and some others
    skipped: list[SkippedImage]
    notes: list[str]


def split_photos(
    options: RewriteOptions,
    teacher: Runner,
    input_format: InputFormat,
    classes: ClassSelection,
    dataset: Dataset | None,
    progress: StageProgress,
) -> DataSplit:
    """Find, check and split the photos of --recover. The images that `dataset` scores are left out if others suffice.

    Raises InputError if the photos cannot teach the model, or could not show that they had.
    """
    paths = sorted({path for source in options.recover or () for path in find_images(source)})
    paths, notes = _leave_out_scored(paths, dataset)
    usable_in_training = max(options.steps * options.batch, _ALWAYS_READ)
    paths = random.Random(options.seed).sample(paths, min(len(paths), usable_in_training))
    photos, skipped = find_usable_photos(paths, options.seed, progress)
    _check_enough_photos(photos, len(paths), skipped)

    def label(paths: list[Path], at: InputFormat) -> dict[Path, Tensor]:
        labels = {}
        for path, found in pseudo_labels(teacher, ((path, load_image(path, at)) for path in paths), classes):
            labels[path] = found
            progress(len(labels), len(paths), "trying the original")
        return labels

    labels = label(photos[:_MAX_PSEUDO_LABELLED], input_format)
    detected = {path: set(found[:, 0].long().tolist()) for path, found in labels.items()}
    _check_teacher_finds_something(detected, input_format, classes)
    held_out_count = min(max(len(photos) // 8, _MIN_HELD_OUT), _MAX_HELD_OUT)
    held_out = _choose_held_out(detected, held_out_count, is_classifier=input_format.is_centre_cropped)

    size = trained_size([teacher.metadata])
    if size not in (None, input_format.size):  # a loss that the image size causes is a loss
        labels = label(list(labels), common_input_format([teacher.metadata], size))
    notes += _notes_on_rare_classes(detected, selected_names(teacher, classes))
    training = [path for path in photos if path not in held_out]
    return DataSplit(training, HeldOut(held_out, input_format), labels, skipped, notes)


def _leave_out_scored(paths: list[Path], dataset: Dataset | None) -> tuple[list[Path], list[str]]:
    """Return the photos to use, and a note if some are also the data set's validation images."""
    if dataset is None:
        return paths, []
    scored = set(map(os.path.realpath, dataset.images))
    unscored = [path for path in paths if os.path.realpath(path) not in scored]
    if len(unscored) == len(paths):
        return paths, []
    overlap = format_count(len(paths) - len(unscored), "photo")
    if len(unscored) >= _MIN_PHOTOS:
        return unscored, [f"Recovery left out the {overlap} that --data scores, so that its mAP is fair."]
    return paths, [
        f"Recovery learned from the images that --data scores ({overlap}), so on new ones it will lose more."
    ]


def _check_enough_photos(photos: list[Path], file_count: int, skipped: list[SkippedImage]) -> None:
    if len(photos) >= _MIN_PHOTOS:
        return
    sentences = [
        f"{flag('--recover')} has {format_count(len(photos), 'usable photo')}, and needs at least {_MIN_PHOTOS}."
    ]
    sentences += [f"{image.path} is skipped: {image.reason}." for image in skipped[:5]]
    if len(skipped) > 5:
        sentences.append(f"So are {len(skipped) - 5} more.")
    if duplicates := file_count - len(skipped) - len(photos):
        sentences.append(f"It counts each picture once, and {duplicates} of the files repeat one.")
    sentences.append("Give it a few hundred like those that the model will see; they need no labels.")
    raise InputError(" ".join(sentences))


def _check_teacher_finds_something(
    detected: DetectedClasses, input_format: InputFormat, classes: ClassSelection
) -> None:
    with_detections = sum(map(bool, detected.values()))
    height, width = input_format.size
    photos = f"the {len(detected)} photos tried at {width}×{height}"
    if not with_detections:
        problem = f"finds {'nothing' if classes is None else 'none of the kept classes'} in any of {photos}"
    elif with_detections < max(_MIN_FRACTION_WITH_DETECTIONS * len(detected), 2 * _MIN_HELD_OUT):
        problem = f"finds {'something' if classes is None else 'a kept class'} in only {with_detections} of {photos}"
    elif input_format.is_centre_cropped and len(set().union(*detected.values())) == 1:
        problem = f"gives one answer for all of {photos}"
    else:
        return
    raise InputError(
        f"The original model {problem}, so the new model cannot learn from them. Give {flag('--recover')} photos "
        "of what "
        f"it was trained on, or another {flag('--imgsz')}."
    )


def _choose_held_out(detected: DetectedClasses, count: int, is_classifier: bool) -> list[Path]:
    """Take a stratified sample: at even intervals, with the photos sorted by whether, or by what, the original finds.

    At least _MIN_HELD_OUT of them have a detection, and a classifier's first and last answers are both among them.
    """
    ordered = sorted(detected, key=lambda path: (not detected[path], sorted(detected[path]) if is_classifier else []))
    sample = ordered[:: len(ordered) // count][:count]
    with_detections = [path for path in ordered if detected[path]]
    if not is_classifier and len(set(sample).intersection(with_detections)) >= _MIN_HELD_OUT:
        return sample
    last = len(with_detections) - 1
    guaranteed = [with_detections[last * number // (_MIN_HELD_OUT - 1)] for number in range(_MIN_HELD_OUT)]
    return list(dict.fromkeys([*guaranteed, *sample]))[:count]


def _notes_on_rare_classes(detected: DetectedClasses, names: Sequence[str]) -> list[str]:
    counts = Counter(index for classes in detected.values() for index in classes)
    rare = sorted((counts[index], name) for index, name in enumerate(names) if counts[index] < _MIN_OF_A_CLASS)
    if not rare:
        return []
    listed = format_names([f"{name} ({count})" for count, name in rare])
    return [
        f"These classes are in fewer than {_MIN_OF_A_CLASS} of the {len(detected)} photos that the original was tried "
        f"on: {listed}. They may be lost, and that cannot be measured without labels. Add photos of those that matter."
    ]
