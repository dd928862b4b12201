"""The photos that a recovery learns from, and the photos and labels that it is measured on."""

import os
import random
from dataclasses import dataclass
from pathlib import Path

from yolosurgery.backends.runner import Runner
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import InputFormat
from yolosurgery.errors import InputError, counted
from yolosurgery.options import Recover, Stages
from yolosurgery.parity.agreement import classes_found
from yolosurgery.parity.pair import Kept
from yolosurgery.recovery.photos import find_photos, usable
from yolosurgery.results import SkippedImage

FEWEST = 16
_MOST_HELD_OUT = 128
_LOOKED_AT = 256
_LEAST_WITH_FINDINGS = 0.1  # of the photos
_ALWAYS_READ = 10_000  # photos; beyond these, only as many as the steps can use


@dataclass(frozen=True)
class Material:
    photos: list[Path]
    held_out: list[Path]
    skipped: list[SkippedImage]
    notes: list[str]


def _shown(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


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
    with_some, size = sum(map(bool, findings.values())), "{1}×{0}".format(*form.size)
    if with_some < max(_LEAST_WITH_FINDINGS * len(findings), 4):
        how_many = f"something in only {with_some}" if with_some else "nothing in any"
        raise InputError(
            f"The original model finds {how_many} of the {len(findings)} photos tried at {size}, so they cannot teach "
            "what it knows. Give --recover photos of what it was trained to find, or another --imgsz."
        )
    count = min(max(len(photos) // 8, 4), _MOST_HELD_OUT)
    # At even intervals, so that they have their share of the photos with something in them.
    held_out = sorted(findings, key=lambda path: not findings[path])[:: len(findings) // count][:count]
    names, seen = teacher.facts.names or [], set().union(*findings.values())
    if unseen := [name for n, name in enumerate([names[k] for k in kept] if kept else names) if n not in seen]:
        notes.append(
            f"In {len(findings)} of the photos, the original finds no {_shown(unseen)}. The agreement says little "
            "about such classes, and they may have lost more. Add photos of them if they matter."
        )
    return Material([path for path in photos if path not in held_out], held_out, skipped, notes)
