"""`verify --accuracy-only`: the mAP of two models that are meant to differ. It says nothing else of them."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from yolosurgery.backends.runner import Runner
from yolosurgery.data.class_names import are_placeholders, pair_names
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import ImageSize, UnusableImage, load_picture
from yolosurgery.errors import InputError, RequestError, UndecidedError, some_of
from yolosurgery.options import Progress
from yolosurgery.parity.accuracy import AccuracyTally
from yolosurgery.parity.judge import map_failures, why_map_proves_little
from yolosurgery.parity.metadata import layout_notes
from yolosurgery.parity.pair import Pair, input_format, pair_up
from yolosurgery.parity.standards import UserTolerances, precision_of
from yolosurgery.results import SkippedImage, Verification


def _as_first(first: list[str], second: list[str] | None, count: int) -> Tensor:
    """For each of B's `count` classes, A's of that name, or -1."""
    if count == len(first) and (not second or are_placeholders(second) or are_placeholders(first)):
        return torch.arange(count, dtype=torch.float32)
    if not (pairs := pair_names((second or [])[:count], first)):
        raise InputError(
            "A and B have no class name in common, so their mAP cannot be compared. Give them the same names."
        )
    return torch.tensor([float(pairs.get(index, -1)) for index in range(count)])


def _notes_on_classes(names: list[str], scored: Tensor, of_b: Tensor) -> Iterator[str]:
    if lacking := [names[index] for index in scored.tolist() if index >= 0 and index not in of_b]:
        yield f"B has no class called {some_of(lacking)}, and scores 0 there."
    if (of_b < 0).any():
        yield "Only A's classes are scored."


def accuracy_report(
    a: Runner, b: Runner, dataset: Dataset, imgsz: ImageSize | None, user: UserTolerances, progress: Progress | None
) -> Verification:
    if doubt := a.doubt or b.doubt:
        raise UndecidedError(doubt)
    form, names = input_format([a.facts, b.facts], imgsz), a.facts.names or b.facts.names or dataset.names
    dataset, names = dataset.for_model(a.facts.names or [], a.facts.classes), names[: a.facts.classes]
    scored, skipped, notes = dataset.model_indices(names), [], [*a.notes, *b.notes, *dataset.notes_on_unscored(names)]
    pair: Pair | None = None
    tally = None
    for done, path in enumerate(dataset.images, 1):
        try:
            picture, labels = load_picture(path, form, as_in_validation=not b.is_recording), dataset.labels(path)
        except UnusableImage as problem:
            skipped.append(SkippedImage(str(path), str(problem)))
            continue
        images = [picture.as_seen_by(side.facts.channels, side.facts.is_gray) for side in (a, b)]
        b.expect(path, images[1])
        outputs = a.run(images[0]), b.run(images[1])
        pair = pair or pair_up(a, b, images[0], outputs, (None, None))
        if not {pair.a.layout.task, pair.b.layout.task} <= {"detect", "segment"}:
            raise RequestError("--accuracy-only measures box mAP, which needs two detectors whose outputs we know.")
        first, second = pair.a.read(outputs[0], images[0]), pair.b.read(outputs[1], images[1])
        if tally is None:
            assert second.classes is not None
            of_b = _as_first(names, b.facts.names, second.classes.shape[2])
            tally, notes = (
                AccuracyTally(names, scored, of_b),
                [*notes, *layout_notes(pair), *_notes_on_classes(names, scored, of_b)],
            )
        tally.add((first, second), labels, picture.content)
        if progress:
            progress(done, len(dataset.images))
    if pair is None or tally is None:
        raise InputError(
            f"None of the images is usable ({skipped[0].path}: {skipped[0].reason}). Nothing was compared."
        )
    precision, used = precision_of(a, b), len(dataset.images) - len(skipped)
    accuracy = tally.result(user.standard(precision, max(form.size)).map_drop, list(map(str, dataset.places)))
    failures = map_failures(accuracy)
    if not failures and (doubt := why_map_proves_little(accuracy, used, len(skipped))):
        raise UndecidedError(f"No verdict. {doubt}")
    return Verification(
        passed=not failures,
        failures=failures,
        likely_cause=None,
        a=replace(a.info, layout=pair.a.layout.description),
        b=replace(b.info, layout=pair.b.layout.description),
        precision=precision,
        image_size=list(form.size),
        images=used,
        skipped_images=skipped,
        metadata=[],
        outputs=[],
        layers=[],
        layer_tolerance=None,
        first_divergence=None,
        changes=[],
        detections=None,
        accuracy=accuracy,
        notes=notes,
        accuracy_only=True,
    )
