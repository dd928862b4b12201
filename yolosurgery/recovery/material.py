"""The photos that a recovery learns from, and the photos and labels that it is measured on."""

import os
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from yolosurgery.backends.runner import Runner
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import InputFormat, Picture, load_picture
from yolosurgery.errors import InputError, counted, some_of
from yolosurgery.graph.interface import Kept
from yolosurgery.options import Recover, Stages
from yolosurgery.parity.agreement import classes_found, kept_names
from yolosurgery.recovery.photos import find_photos, usable
from yolosurgery.results import SkippedImage

FEWEST = 16
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 4, 128
_LOOKED_AT = 256
_LEAST_WITH_FINDINGS = 0.1  # of the photos
_ALWAYS_READ = 10_000  # photos; beyond these, only as many as the steps can use


class HeldOut:
    """Kept in memory, at the model's size, so that the result can be measured whatever becomes of the files."""

    def __init__(self, paths: Sequence[Path], form: InputFormat) -> None:
        pictures = ((path, load_picture(path, form)) for path in paths)
        self._in_bytes = {path: replace(picture, rgb=(picture.rgb * 255).round().byte()) for path, picture in pictures}

    def __len__(self) -> int:
        return len(self._in_bytes)

    def __iter__(self) -> Iterator[tuple[Path, Picture]]:
        return ((path, replace(picture, rgb=picture.rgb / 255)) for path, picture in self._in_bytes.items())


@dataclass(frozen=True)
class Material:
    photos: list[Path]
    held_out: HeldOut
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
        f"--recover has {counted(len(photos), 'usable photo')}, and needs at least {FEWEST}.{''.join(reasons)} "
        "Give it a few hundred like those that the model will see; they need no labels."
    )


def _check_findings(findings: Mapping[Path, set[int]], form: InputFormat, kept: Kept) -> None:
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
        "Give --recover photos of what it was trained on, or another --imgsz."
    )


def _held_out(findings: Mapping[Path, set[int]], count: int, by_class: bool) -> list[Path]:
    """At even intervals, so that each kind of photo has its share. But some must have something in them."""
    ordered = sorted(findings, key=lambda path: (not findings[path], sorted(findings[path]) if by_class else []))
    chosen, with_some = ordered[:: len(ordered) // count][:count], [path for path in ordered if findings[path]]
    if len(set(chosen).intersection(with_some)) >= _FEWEST_HELD_OUT and not by_class:
        return chosen
    ends = [with_some[(len(with_some) - 1) * n // (_FEWEST_HELD_OUT - 1)] for n in range(_FEWEST_HELD_OUT)]
    return list(dict.fromkeys([*ends, *chosen]))[:count]


def gather(
    wanted: Recover, teacher: Runner, form: InputFormat, kept: Kept, dataset: Dataset | None, progress: Stages
) -> Material:
    """Raises InputError if the photos cannot teach the model, or could not show that they had."""
    paths = sorted({path for source in wanted.sources for path in find_photos(source)})
    paths, notes = _apart_from(paths, dataset)
    paths = random.Random(wanted.seed).sample(paths, min(len(paths), max(wanted.steps * wanted.batch, _ALWAYS_READ)))
    photos, skipped = usable(paths, wanted.seed, progress)
    _check_enough(photos, len(paths), skipped)

    findings: dict[Path, set[int]] = {}
    for path, classes in zip(photos, classes_found(teacher, photos[:_LOOKED_AT], form, kept), strict=False):
        findings[path] = classes
        progress(len(findings), min(len(photos), _LOOKED_AT), "trying the original")
    _check_findings(findings, form, kept)
    held_out = _held_out(findings, min(max(len(photos) // 8, _FEWEST_HELD_OUT), _MOST_HELD_OUT), form.crops)
    seen = set().union(*findings.values())
    if unseen := [name for n, name in enumerate(kept_names(teacher, kept)) if n not in seen]:
        notes.append(
            f"In all {len(findings)} photos tried, the original finds no {some_of(unseen)}. The agreement says little "
            "about such classes, and they may have lost more. Add photos of them if they matter."
        )
    return Material([path for path in photos if path not in held_out], HeldOut(held_out, form), skipped, notes)
