"""The photos that a recovery learns from, and the photos and labels that it is measured on."""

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
from yolosurgery.errors import InputError, counted, some_of
from yolosurgery.flags import flag
from yolosurgery.graph.interface import ClassSelection
from yolosurgery.options import Recover, StageProgress
from yolosurgery.parity.metrics.agreement import kept_names, pseudo_labels
from yolosurgery.recovery.loader import usable
from yolosurgery.results import SkippedImage

FEWEST = 16
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 4, 128
_LOOKED_AT = 256
_ENOUGH_OF_A_CLASS = 5  # photos
_LEAST_WITH_FINDINGS = 0.1  # of the photos
_ALWAYS_READ = 10_000  # photos; beyond these, only as many as the steps can use


class HeldOut:
    """Kept in memory, at the model's size, so that the result can be measured whatever becomes of the files."""

    def __init__(self, paths: Sequence[Path], form: InputFormat) -> None:
        pictures = ((path, load_image(path, form)) for path in paths)
        self._in_bytes = {path: replace(picture, rgb=(picture.rgb * 255).round().byte()) for path, picture in pictures}

    def __len__(self) -> int:
        return len(self._in_bytes)

    def __iter__(self) -> Iterator[tuple[Path, PreprocessedImage]]:
        return ((path, replace(picture, rgb=picture.rgb / 255)) for path, picture in self._in_bytes.items())


@dataclass(frozen=True)
class DataSplit:
    photos: list[Path]
    held_out: HeldOut
    pseudo_labels: dict[Path, Tensor]  # the original's at its trained size, for the held-out photos and some others
    skipped: list[SkippedImage]
    notes: list[str]


def _apart_from(paths: list[Path], dataset: Dataset | None) -> tuple[list[Path], list[str]]:
    scored = set(map(os.path.realpath, dataset.images)) if dataset else set()
    others = [path for path in paths if os.path.realpath(path) not in scored] if scored else paths
    both = counted(len(paths) - len(others), "photo")
    if len(others) == len(paths):
        return paths, []
    if len(others) >= FEWEST:
        return others, [f"Recovery left out the {both} that --data scores, so that its mAP is fair."]
    return paths, [f"Recovery learned from the images that --data scores ({both}), so on new ones it will lose more."]


def _check_enough(photos: list[Path], found: int, skipped: list[SkippedImage]) -> None:
    if len(photos) >= FEWEST:
        return
    copies = found - len(skipped) - len(photos)
    reasons = [f" {image.path} is skipped: {image.reason}." for image in skipped[:5]]
    reasons += [f" So are {len(skipped) - 5} more."] if skipped[5:] else []
    reasons += [f" It counts each picture once, and {copies} of the files repeat one."] if copies else []
    raise InputError(
        f"{flag('--recover')} has {counted(len(photos), 'usable photo')}, and needs at least "
        f"{FEWEST}.{''.join(reasons)} Give it a few hundred like those that the model will see; they need no labels."
    )


def _check_findings(findings: Mapping[Path, set[int]], form: InputFormat, kept: ClassSelection) -> None:
    with_some, tried = (
        sum(map(bool, findings.values())),
        f"the {len(findings)} photos tried at {form.size[1]}×{form.size[0]}",
    )
    if with_some < max(_LEAST_WITH_FINDINGS * len(findings), 2 * _FEWEST_HELD_OUT):
        what = ("something", "nothing") if kept is None else ("a kept class", "none of the kept classes")
        problem = (
            f"finds {what[0]} in only {with_some} of {tried}" if with_some else f"finds {what[1]} in any of {tried}"
        )
    elif form.crops and len(set().union(*findings.values())) == 1:
        problem = f"gives one answer for all of {tried}"
    else:
        return
    raise InputError(
        f"The original model {problem}, so they cannot teach what it knows. "
        f"Give {flag('--recover')} photos of what it was trained on, or another {flag('--imgsz')}."
    )


def _held_out(findings: Mapping[Path, set[int]], count: int, by_class: bool) -> list[Path]:
    """At even intervals, so that each kind of photo has its share. But some must have something in them."""
    ordered = sorted(findings, key=lambda path: (not findings[path], sorted(findings[path]) if by_class else []))
    chosen, with_some = ordered[:: len(ordered) // count][:count], [path for path in ordered if findings[path]]
    if len(set(chosen).intersection(with_some)) >= _FEWEST_HELD_OUT and not by_class:
        return chosen
    ends = [with_some[(len(with_some) - 1) * n // (_FEWEST_HELD_OUT - 1)] for n in range(_FEWEST_HELD_OUT)]
    return list(dict.fromkeys([*ends, *chosen]))[:count]


def _notes_on_rare_classes(findings: Mapping[Path, set[int]], names: Sequence[str]) -> list[str]:
    counts = Counter(index for classes in findings.values() for index in classes)
    rare = sorted((counts[index], name) for index, name in enumerate(names) if counts[index] < _ENOUGH_OF_A_CLASS)
    if not rare:
        return []
    listed = some_of([f"{name} ({count})" for count, name in rare])
    return [
        f"These classes are in fewer than {_ENOUGH_OF_A_CLASS} of the {len(findings)} photos that the original was "
        f"tried on: {listed}. They may be lost, and that cannot be measured without labels. Add photos of those that "
        "matter."
    ]


def gather(
    wanted: Recover,
    teacher: Runner,
    form: InputFormat,
    kept: ClassSelection,
    dataset: Dataset | None,
    progress: StageProgress,
) -> DataSplit:
    """Raises InputError if the photos cannot teach the model, or could not show that they had."""
    paths = sorted({path for source in wanted.sources for path in find_images(source)})
    paths, notes = _apart_from(paths, dataset)
    paths = random.Random(wanted.seed).sample(paths, min(len(paths), max(wanted.steps * wanted.batch, _ALWAYS_READ)))
    photos, skipped = usable(paths, wanted.seed, progress)
    _check_enough(photos, len(paths), skipped)

    def labelled(paths: list[Path], at: InputFormat) -> dict[Path, Tensor]:
        labels = {}
        for path, found in pseudo_labels(teacher, ((path, load_image(path, at)) for path in paths), kept):
            labels[path] = found
            progress(len(labels), len(paths), "trying the original")
        return labels

    labels = labelled(photos[:_LOOKED_AT], form)
    findings = {path: set(found[:, 0].long().tolist()) for path, found in labels.items()}
    _check_findings(findings, form, kept)
    held_out = _held_out(findings, min(max(len(photos) // 8, _FEWEST_HELD_OUT), _MOST_HELD_OUT), form.crops)
    if (size := trained_size([teacher.metadata])) not in (None, form.size):  # a loss that the size causes is a loss
        labels = labelled(list(labels), common_input_format([teacher.metadata], size))
    notes += _notes_on_rare_classes(findings, kept_names(teacher, kept))
    learned_from = [path for path in photos if path not in held_out]
    return DataSplit(learned_from, HeldOut(held_out, form), labels, skipped, notes)
