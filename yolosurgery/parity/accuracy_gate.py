"""`verify --accuracy-only`: the mAP of two models that are meant to differ. It says nothing else of them."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from yolosurgery.backends.image_size import announce_assumed_size, deployed_format, trained_size
from yolosurgery.backends.runner import Runner
from yolosurgery.data.class_names import are_placeholders, pair_names
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import InputFormat, Size
from yolosurgery.errors import InputError, RequestError, UndecidedError, some_of
from yolosurgery.flags import flag
from yolosurgery.options import Progress
from yolosurgery.parity.accuracy_checks import map_failures, why_map_proves_little
from yolosurgery.parity.decoding.pairing import ModelPair, check_has_no_nms, match_outputs
from yolosurgery.parity.metadata import layout_notes, note_on_unknown_trained_size
from yolosurgery.parity.metrics.accuracy import MapMeter, ScoredModel, compare_map, first_usable, score_models
from yolosurgery.parity.tolerances import UserTolerances, precision_of
from yolosurgery.results import Verification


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


def _formats(a: Runner, b: Runner, imgsz: Size | None) -> tuple[InputFormat, InputFormat]:
    """Return the preprocessing of A at its trained size, and of B at the size that it is deployed at."""
    if imgsz or any(b.metadata.fixed_size):
        size_b = deployed_format([b.metadata], imgsz).size
    elif all(a.metadata.fixed_size) and not b.metadata.trained_size:
        size_b = deployed_format([a.metadata], None).size
    else:
        size_b = deployed_format([b.metadata, replace(a.metadata, fixed_size=(None, None))], None).size
    size_a = None if any(a.metadata.fixed_size) else trained_size([a.metadata]) or size_b
    return deployed_format([a.metadata], size_a), deployed_format([b.metadata], size_b)


def _paired(a: Runner, b: Runner, sizes: tuple[Size, Size], dataset: Dataset) -> tuple[ModelPair, int]:
    """Find both layouts, from one image that both take if there is one. Also return how many classes B scores."""

    def pair_at(first: Runner, second: Runner, size: Size) -> tuple[ModelPair, int]:
        index, picture = first_usable(dataset, deployed_format([first.metadata, second.metadata], size))
        second.select_image(dataset.images[index], picture.tensor)
        outputs = first.run(picture.tensor), second.run(picture.tensor)
        pair = match_outputs(first, second, picture.tensor, outputs, (None, None))
        if not {pair.a.layout.task, pair.b.layout.task} <= {"detect", "segment"}:
            raise RequestError(
                f"{flag('--accuracy-only', True)} measures box mAP, which needs two detectors whose outputs we know."
            )
        scores = pair.b.read(outputs[1], picture.tensor).classes
        assert scores is not None
        return pair, scores.shape[2]

    for size in reversed(sizes):
        try:
            deployed_format([a.metadata, b.metadata], size)
        except RequestError:
            continue
        return pair_at(a, b, size)
    of_b, classes = pair_at(b, b, sizes[1])
    return ModelPair(pair_at(a, a, sizes[0])[0].a, of_b.b), classes


def accuracy_report(
    a: Runner, b: Runner, dataset: Dataset, imgsz: Size | None, user: UserTolerances, progress: Progress | None
) -> Verification:
    """Score A at its trained size and B at its own, and gate on the difference."""
    if doubt := a.doubt or b.doubt:
        raise UndecidedError(doubt)
    check_has_no_nms(a, b)
    form_a, form_b = _formats(a, b, imgsz)
    notes = announce_assumed_size(a.info.path, [a.metadata, b.metadata], imgsz)
    if not notes:
        notes += note_on_unknown_trained_size([a.metadata], a.info.path, form_a.size)
    names = (a.metadata.names or b.metadata.names or dataset.names)[: a.metadata.classes]
    dataset = dataset.for_model(a.metadata.names or [], a.metadata.classes)
    scored = dataset.model_indices(names)
    pair, classes_of_b = _paired(a, b, (form_a.size, form_b.size), dataset)
    of_b = _as_first(names, b.metadata.names, classes_of_b)

    first = ScoredModel(pair.a, form_a, MapMeter(form_a.size, scored))
    second = ScoredModel(pair.b, form_b, MapMeter(form_b.size, scored, of_b))
    skipped = score_models([first, second], dataset, progress)
    used = len(dataset.images) - len(skipped)
    precision = precision_of(a, b)
    accuracy = compare_map(
        first.meter, second.meter, names, dataset, user.standard(precision, max(form_b.size)).map_drop
    )
    failures = list(map_failures(accuracy))
    # A recording shows its repeated frames only once it has been through the images.
    if doubt := b.doubt or (None if failures else why_map_proves_little(accuracy, used, len(skipped))):
        raise UndecidedError(f"No verdict. {doubt}")

    notes += [*a.notes, *b.notes, *dataset.notes_on_unscored(names)]
    notes += [*layout_notes(pair), *_notes_on_classes(names, scored, of_b)]
    return Verification(
        passed=not failures,
        failures=failures,
        likely_cause=None,
        a=replace(a.info, layout=pair.a.layout.description),
        b=replace(b.info, layout=pair.b.layout.description),
        precision=precision,
        image_size=list(form_b.size),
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
