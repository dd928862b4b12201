"""Verifying one runner against another: having them measured and judged, and writing the report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from yolosurgery.backends.graph_runner import GraphRunner
from yolosurgery.backends.image_size import announce_assumed_size, is_size_assumed, trained_size
from yolosurgery.backends.runner import ModelMetadata, Runner
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import Size
from yolosurgery.errors import RequestError, format_count, format_names, format_size
from yolosurgery.flags import flag
from yolosurgery.model import history
from yolosurgery.options import Progress
from yolosurgery.parity.accuracy_comparison import choose_input_formats, compare_accuracy
from yolosurgery.parity.checks.metadata import compare_metadata
from yolosurgery.parity.checks.outputs import allowed_changes
from yolosurgery.parity.decoding.pairing import ModelPair, Predictor
from yolosurgery.parity.evidence import VerificationEvidence
from yolosurgery.parity.judge import Judgement, judge_accuracy, judge_runners, judge_verification
from yolosurgery.parity.metrics.layer_errors import find_changed_blocks
from yolosurgery.parity.nms_evidence import NmsEvidence
from yolosurgery.parity.tolerances import UserTolerances
from yolosurgery.parity.verification import ImageComparison
from yolosurgery.pipeline import preflight
from yolosurgery.report.findings import describe_nms, first_sentence, require_decided, sentences
from yolosurgery.results import Detections, ModelInfo, Verification


def judge_comparison(comparison: ImageComparison) -> Judgement[VerificationEvidence]:
    """Refuse what cannot be compared, then measure both models and have them judged. The verdict may be undecided."""
    require_decided(judge_runners(comparison.a))
    longest_side = max(comparison.input_format.size)
    if (comparison.user_tolerances.box_tolerance or 0) >= longest_side:
        raise RequestError(
            f"{flag('--box-tolerance')} is in pixels, and must be below the image's {longest_side}, or any box would "
            f"pass. To compare nothing but mAP, use {flag('--accuracy-only', True)}."
        )
    judgement = judge_verification(comparison)
    if judgement.outputs_differ:
        preflight.check_reference(judgement.evidence)
    return judgement


def build_report(comparison: ImageComparison, judgement: Judgement[VerificationEvidence]) -> Verification:
    """Return the report of a comparison. Raises UndecidedError if nothing differs, but the evidence is too thin."""
    verdict = judgement.verdict
    require_decided(verdict)
    evidence = judgement.evidence
    pair = evidence.pair
    tolerance = evidence.profile.layer_tolerance

    layers = evidence.layer_errors(judgement.outputs_differ)
    changes = []
    if comparison.a.network and comparison.b.network and tolerance is not None:
        changes = find_changed_blocks(comparison.a.network, comparison.b.network, layers, tolerance)
    rewritten = {change.layers[-1] for change in changes}
    layers = [replace(layer, rewritten=layer.layer in rewritten) for layer in layers]

    detections = None
    if counts := evidence.detections.counts:
        detections = Detections(
            counts, allowed_changes(evidence), [image.result for image in evidence.detections.worst]
        )
    return Verification(
        verdict=verdict.word,
        findings=list(verdict.findings),
        failures=sentences(verdict, "failure"),
        likely_cause=first_sentence(verdict, "cause"),
        a=_model_info(pair.a),
        b=_model_info(pair.b),
        precision=evidence.profile.precision,
        image_size=list(comparison.input_format.size),
        images=evidence.images,
        skipped_images=evidence.skipped,
        metadata=compare_metadata(pair, outputs_agree=not judgement.outputs_differ),
        outputs=evidence.reported_measures(),
        layers=layers,
        layer_tolerance=tolerance,
        first_divergence=next(iter(evidence.layers_over_tolerance(layers)), None),
        changes=changes,
        detections=detections,
        accuracy=evidence.accuracy,
        notes=list(_notes(comparison, judgement)),
        statistics=evidence.statistics,
        views=evidence.crops,
        scope=_scope(pair),
        accuracy_at_trained_size=evidence.accuracy_at_trained_size,
        nms=evidence.settings if isinstance(evidence, NmsEvidence) else None,
    )


def verify_accuracy(
    a: Runner,
    b: Runner,
    dataset: Dataset,
    imgsz: Size | None,
    user: UserTolerances,
    nms: Mapping[str, Any],
    progress: Progress | None,
) -> Verification:
    """Gate on the mAP alone, with A at its trained size and B at its own (--accuracy-only)."""
    require_decided(judge_runners(a, b))
    formats = choose_input_formats(a, b, imgsz)
    notes = announce_assumed_size(a.info.path, [a.metadata, b.metadata], imgsz)
    notes = notes or _notes_on_unknown_trained_size([a.metadata], a.info.path, formats[0].size)
    measured = compare_accuracy(a, b, dataset, formats, user, nms, progress)
    require_decided(judge_runners(b))  # a recording shows its repeated outputs only once it has been through the images
    verdict = judge_accuracy(measured.evidence)
    require_decided(verdict)

    notes += [
        *a.notes,
        *b.notes,
        *measured.dataset.notes_on_unscored(measured.names),
        *_notes_on_pairing(measured.pair),
    ]
    if measured.missing_in_b:
        notes.append(f"B has no class called {format_names(measured.missing_in_b)}, and scores 0 there.")
    if measured.b_has_other_classes:
        notes.append("Only A's classes are scored.")
    return Verification(
        verdict=verdict.word,
        findings=list(verdict.findings),
        failures=sentences(verdict, "failure"),
        likely_cause=None,
        a=_model_info(measured.pair.a),
        b=_model_info(measured.pair.b),
        precision=measured.precision,
        image_size=list(formats[1].size),
        images=measured.evidence.images,
        skipped_images=measured.skipped,
        metadata=[],
        outputs=[],
        layers=[],
        layer_tolerance=None,
        first_divergence=None,
        changes=[],
        detections=None,
        accuracy=measured.evidence.accuracy,
        notes=notes,
        accuracy_only=True,
        nms=measured.pair.a.nms,
    )


def _model_info(model: Predictor) -> ModelInfo:
    return replace(model.runner.info, layout=model.layout.description)


def _scope(pair: ModelPair) -> str | None:
    """Return words such as "for gray images", if the two models can be the same only in part."""
    a = pair.a.runner.metadata
    b = pair.b.runner.metadata
    limits = []
    if a.sees_colour != b.sees_colour:
        limits.append("for gray images")
    elif a.sees_colour and a.channels != b.channels:
        limits.append(f"from the {min(a.channels, b.channels)} channels in both")
    if pair.a.kept_anchors:
        limits.append(f"on the {format_count(sum(map(len, pair.a.kept_anchors.values())), 'anchor')} in both")
    if pair.a.kept_classes and pair.b.kept_classes:
        renumbered = "" if list(pair.a.kept_classes) == list(pair.b.kept_classes) else " (under other numbers)"
        limits.append(f"on the {format_count(len(pair.b.kept_classes), 'class')} in both{renumbered}")
    return ", ".join(limits) or None


def _records_a_conversion(model: Runner) -> bool:
    """Return whether a graph's history says that its checkpoint was changed before the export."""
    text = model.raw_metadata.get(history.KEY) if isinstance(model, GraphRunner) else None
    steps = history.decode(text, compute_digest=lambda: "")  # only for a hint, so the file is not hashed
    return any(step.command == "convert" for step in steps)


def _notes(comparison: ImageComparison, judgement: Judgement[VerificationEvidence]) -> Iterator[str]:
    a = comparison.a
    b = comparison.b
    evidence = judgement.evidence
    yield from (*a.notes, *b.notes, *_notes_on_pairing(evidence.pair))
    if comparison.dataset and comparison.scored_dataset:
        if comparison.scored_dataset.names != comparison.dataset.names:
            yield "The model has one class, so every label was scored as that, as with --single-cls."
        yield from comparison.scored_dataset.notes_on_unscored(comparison.scored_names(evidence.pair))
    if isinstance(evidence, NmsEvidence) and evidence.accuracy:
        yield "Both models were scored after the same NMS. Above a conf of 0.001, that gives a lower mAP than val.py's."
    yield from sentences(judgement.verdict, "note")
    yield from _notes_on_size(comparison)

    if a.metadata.sees_colour != b.metadata.sees_colour:
        if evidence.accuracy:
            yield "The colour model's mAP is on the images in colour. All else was compared on gray images."
        else:
            yield "Both were given gray images. Only --data measures what the model loses without colour."
    if judgement.verdict.failed:
        may_be_meant_to_differ = evidence.are_torch_models or _records_a_conversion(b)
        if may_be_meant_to_differ and a.metadata.task == b.metadata.task != "classify":
            yield "If they are meant to differ, --data with --accuracy-only compares just their mAP."
    elif (
        evidence.profile.precision == "int8" and not evidence.accuracy and not comparison.input_format.is_centre_cropped
    ):
        yield "INT8 rounding costs some accuracy even in a correct file. Pass --data to measure how much."


def _notes_on_pairing(pair: ModelPair) -> Iterator[str]:
    """Yield what the comparison took for granted, or left out."""
    for model in (pair.a, pair.b):
        if model.layout.borrows_anchors:
            yield (
                f"{model.runner.info.path} records no anchors, so it was decoded with the other model's. Check your "
                "decoder's."
            )
        if model.layout.has_corners and not model.layout.gives_best_class:
            yield (
                f"{model.runner.info.path} gives corners, which YOLOv5's detect.py would take for a centre and a size."
            )
    if pair.a.keeps_best_class and not pair.b.layout.is_after_nms:
        yield (
            "Only each box's best class is given, so the scores of its other classes were neither compared nor scored."
        )
    if pair.a.nms:
        yield f"Both models were scored after {describe_nms(pair.a.nms)}."
    if pair.a.kept_classes and pair.b.kept_classes:
        names_a = pair.a.runner.metadata.names or []
        names_b = pair.b.runner.metadata.names or []
        compared = ", ".join((pair.b.class_names or [])[:8]) + (", …" if len(pair.b.kept_classes) > 8 else "")
        yield (
            f"A has {format_count(len(names_a), 'class')} and B has {len(names_b)}. These were compared, by name: "
            f"{compared}."
        )
        if left_out := [name for index, name in enumerate(names_a) if index not in pair.a.kept_classes]:
            yield f"These classes of A were neither compared nor scored: {format_names(left_out)}."
    if pair.a.kept_anchors:
        yield (
            "One model has more anchors than the other, as after a merge. What those detect was not compared. With "
            "--data, the mAP counts every anchor."
        )
    if pair.unread_outputs:
        yield (
            "These outputs are no part of the predictions, and were not compared: "
            f"{', '.join(pair.unread_outputs[:8])}."
        )


def _notes_on_size(comparison: ImageComparison) -> list[str]:
    """Return a note if the models ran at a size that A was not, or may not have been, trained at."""
    models = [comparison.a.metadata, comparison.b.metadata]
    size = comparison.input_format.size
    if comparison.dataset:
        if is_size_assumed(models, comparison.imgsz):  # the command has said so already
            return []
        return _notes_on_unknown_trained_size(models, comparison.a.info.path, size)
    if comparison.trained_format is None:
        return []
    advice = "" if comparison.input_format.is_centre_cropped else " --data measures what that costs."
    return [
        f"The model was trained at {format_size(comparison.trained_format.size)}, and here it runs at "
        f"{format_size(size)}, where it may be less accurate.{advice}"
    ]


def _notes_on_unknown_trained_size(models: Sequence[ModelMetadata], name: str, size: Size) -> list[str]:
    if trained_size(models) or any(models[0].fixed_size):
        return []
    return [
        f"{name} does not record the image size that it was trained at, so it was scored at {format_size(size)} too. "
        "If it was trained at another size, what this one costs is not counted."
    ]
