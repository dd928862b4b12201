"""Measuring only the mAP of two models that are meant to differ (`verify --accuracy-only`).

A is scored at its trained size and B at the size that it is deployed at, so the two need not take the same image.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yolosurgery.backends.image_size import deployed_format, trained_size
from yolosurgery.backends.runner import Runner
from yolosurgery.data.class_names import are_placeholders, match_class_names
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import InputFormat, Size
from yolosurgery.data.reader import ImageReader
from yolosurgery.errors import InputError, RequestError
from yolosurgery.flags import flag
from yolosurgery.options import Progress
from yolosurgery.parity.decoding.pairing import ModelPair, match_outputs
from yolosurgery.parity.evidence import AccuracyEvidence
from yolosurgery.parity.metrics.accuracy import MapEvaluator, MapMeter, compare_map, evaluate
from yolosurgery.parity.nms_evidence import check_nms_is_comparable
from yolosurgery.parity.tolerances import UserTolerances, choose_profile, comparison_precision
from yolosurgery.results import NmsSettings, Precision, SkippedImage


@dataclass(frozen=True)
class AccuracyComparison:
    """The mAP of both models, and what the report says of how it was measured."""

    evidence: AccuracyEvidence
    pair: ModelPair
    precision: Precision
    skipped: list[SkippedImage]
    dataset: Dataset  # as it was scored
    names: list[str]  # of A's classes, which are the scored ones
    missing_in_b: list[str]  # those of them that have labels, and that B lacks
    b_has_other_classes: bool


def choose_input_formats(a: Runner, b: Runner, imgsz: Size | None) -> tuple[InputFormat, InputFormat]:
    """Return the preprocessing of A at its trained size, and of B at the size that it is deployed at."""
    if imgsz or any(b.metadata.fixed_size):
        size_b = deployed_format([b.metadata], imgsz).size
    elif all(a.metadata.fixed_size) and not b.metadata.trained_size:
        size_b = deployed_format([a.metadata], None).size
    else:
        size_b = deployed_format([b.metadata, replace(a.metadata, fixed_size=(None, None))], None).size
    size_a = None if any(a.metadata.fixed_size) else trained_size([a.metadata]) or size_b
    return deployed_format([a.metadata], size_a), deployed_format([b.metadata], size_b)


def compare_accuracy(
    a: Runner,
    b: Runner,
    dataset: Dataset,
    formats: tuple[InputFormat, InputFormat],
    user: UserTolerances,
    nms: Mapping[str, Any],
    progress: Progress | None,
) -> AccuracyComparison:
    """Score both models on A's classes, each with its own of `formats`. `nms` is what the user says of B's NMS."""
    format_a, format_b = formats
    names = (a.metadata.names or b.metadata.names or dataset.names)[: a.metadata.classes]
    dataset = dataset.adapt_to_model(a.metadata.names or [], a.metadata.classes)
    label_classes = dataset.map_classes_to_model(names)
    pair, class_count_b = _find_layouts(a, b, (format_a.size, format_b.size), dataset)
    pair = _with_same_nms(pair, nms)
    classes_of_b = _map_classes(names, b.metadata.names, class_count_b)

    evaluator_a = MapEvaluator(pair.a, format_a, MapMeter(label_classes))
    evaluator_b = MapEvaluator(pair.b, format_b, MapMeter(label_classes, classes_of_b))
    skipped = evaluate([evaluator_a, evaluator_b], dataset, progress)
    precision = comparison_precision(a, pair.b.runner)
    max_drop = choose_profile(precision, max(format_b.size), user).max_map_drop
    accuracy = compare_map(evaluator_a, evaluator_b, names, dataset, max_drop)
    return AccuracyComparison(
        evidence=AccuracyEvidence(accuracy, images=len(dataset.images) - len(skipped), skipped=len(skipped)),
        pair=pair,
        precision=precision,
        skipped=skipped,
        dataset=dataset,
        names=names,
        missing_in_b=[names[index] for index in label_classes.tolist() if index >= 0 and index not in classes_of_b],
        b_has_other_classes=bool((classes_of_b < 0).any()),
    )


def _with_same_nms(pair: ModelPair, given: Mapping[str, Any]) -> ModelPair:
    """Give A the NMS that B ends in, if it has one, since its thresholds change the mAP."""
    check_nms_is_comparable(pair, given)
    if not pair.b.layout.is_after_nms:
        return pair
    stated = {**pair.b.runner.metadata.recorded_nms, **given}
    if not stated.keys() >= {"conf", "iou"}:
        raise RequestError(
            f"{pair.b.runner.info.path} ends in NMS, and does not record its thresholds, which A must be scored with "
            f"too. Pass {flag('--conf')} and {flag('--iou')}."
        )
    return replace(pair, a=replace(pair.a, nms=NmsSettings(**stated)))


def _map_classes(names_a: list[str], names_b: list[str] | None, count_b: int) -> Tensor:
    """Return for each of B's classes the index of A's class of that name, or -1."""
    if count_b == len(names_a) and (not names_b or are_placeholders(names_b) or are_placeholders(names_a)):
        return torch.arange(count_b, dtype=torch.float32)
    pairs = match_class_names((names_b or [])[:count_b], names_a)
    if not pairs:
        raise InputError(
            "A and B have no class name in common, so their mAP cannot be compared. Give them the same names."
        )
    return torch.tensor([float(pairs.get(index, -1)) for index in range(count_b)])


class _Layouts(NamedTuple):
    pair: ModelPair
    class_count_b: int


def _find_layouts(a: Runner, b: Runner, sizes: Sequence[Size], dataset: Dataset) -> _Layouts:
    """Find both output layouts: from one image that both take if there is one, so that either can lend its anchors."""
    size_a, size_b = sizes
    for size in (size_b, size_a):
        try:
            deployed_format([a.metadata, b.metadata], size)
        except RequestError:
            continue
        return _find_layouts_at(a, b, size, dataset)
    of_b = _find_layouts_at(b, b, size_b, dataset)
    of_a = _find_layouts_at(a, a, size_a, dataset)
    a_as_b_is = replace(of_a.pair.a, keeps_best_class=of_b.pair.b.keeps_best_class)
    return _Layouts(ModelPair(a_as_b_is, of_b.pair.b), of_b.class_count_b)


def _find_layouts_at(a: Runner, b: Runner, size: Size, dataset: Dataset) -> _Layouts:
    file = next(iter(ImageReader(dataset=dataset))).file
    images = file.preprocess(deployed_format([a.metadata, b.metadata], size)).tensor
    b.select_image(file.path, images)
    outputs = a.run(images), b.run(images)
    pair = match_outputs(a, b, images, outputs, (None, None)).with_precision_of_b(outputs[1])
    if not {pair.a.layout.task, pair.b.layout.task} <= {"detect", "segment"}:
        raise RequestError(
            f"{flag('--accuracy-only', True)} measures box mAP, which needs two detectors whose outputs we know."
        )
    prediction = pair.b.decode(outputs[1], images)
    assert prediction.classes is not None
    if prediction.labels is None:
        return _Layouts(pair, prediction.classes.shape[2])
    return _Layouts(pair, b.metadata.classes or a.metadata.classes or len(dataset.names))
