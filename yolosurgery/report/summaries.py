"""The sentences that follow each report's verdict, and its notes."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from yolosurgery.errors import format_count, format_names, format_ranges, format_size
from yolosurgery.flags import flag
from yolosurgery.options import DEFAULT_STEPS
from yolosurgery.parity.checks.recovery import MIN_MAP_RATIO, trusted_accuracy
from yolosurgery.parity.metrics.errors import CONFIDENT_BOXES, SILENT_SCORES
from yolosurgery.report.findings import describe_nms, sentence
from yolosurgery.report.formatting import error, percent, size_change
from yolosurgery.results import (
    Accuracy,
    Conversion,
    Export,
    Finding,
    ImagePredictions,
    LayerLoss,
    Measure,
    Merge,
    Parity,
    Predictions,
    Recovery,
    SkippedImage,
    Verification,
)
from yolosurgery.safety.files import is_yaml

STOCK_LEGEND = "Stock means as in an official YOLOv5 release. Other blocks run only in their own code: see --repo."
NOTHING_WRITTEN = "Nothing was written."
_PLENTY_OF_PHOTOS = 500
_PRECISION_NAMES = {"fp16": "fp16", "int8": "INT8"}


def _find(findings: Sequence[Finding], code: str) -> Finding | None:
    return next((finding for finding in findings if finding.code == code), None)


def _at_sizes(accuracy: Accuracy) -> str:
    return size_change(accuracy.image_size_a, accuracy.image_size_b, " (at {b} against {a})")


def skipped_notes(images: Sequence[SkippedImage], most: int) -> list[str]:
    """Return a note for each of the first `most` skipped images, and one for the rest."""
    notes = [f"Skipped {image.path}: {image.reason}." for image in images[:most]]
    if len(images) > most:
        notes.append(f"Skipped {len(images) - most} more; --json lists them.")
    return notes


def conversion_summary(report: Conversion) -> list[str]:
    """Return the sentences that go with a conversion's verdict."""
    if report.verdict == "FAIL":
        return [f"{report.failure} {NOTHING_WRITTEN}"]
    if uncompared := _find(report.findings, "nothing_to_compare"):
        is_yaml_output = report.output is not None and is_yaml(report.output.path)
        if is_yaml_output:
            return ["A yaml has no weights to compare. Its rows were read back, and build the model's layers."]
        return [f"Every tensor of the state dict is in the new file. {sentence(uncompared)}"]
    if report.recovery:
        return _recovery_summary(report.recovery)
    if limitation := _find(report.findings, "lossy_change") or _find(report.findings, "from_state_dict"):
        return [sentence(limitation)]
    if report.verdict == "PASS":
        in_repo = ", in your repo's code too" if report.repo_parity else ""
        scope = [_find(report.findings, code) for code in ("kept_levels_only", "other_channels")]
        claim = " ".join([f"The new model computes the same{in_repo}.", *map(sentence, filter(None, scope))])
        parity = report.repo_parity or report.parity
        assert parity
        return [claim, f"Both models were run on {parity.inputs}.", *_largest_errors(parity.outputs)]

    assert report.parity
    checked = "Each rewritten block computes the same" if report.changes else "Every layer is unchanged"
    repo_would_help = report.unknown_blocks and report.source and not report.repo_parity
    advice = " --repo runs it in your own code." if repo_would_help else ""
    return [f"{checked}.", f"{report.parity.limitation}{advice}"]


def _largest_errors(measures: Sequence[Measure]) -> list[str]:
    """Return a sentence on the worst error of each kind of output that has a tolerance, if any has."""
    worst: dict[str, Measure] = {}
    for measure in sorted(measures, key=lambda measure: measure.worst):  # of the model and of its EMA
        worst[measure.name] = measure
    decisive = dict.fromkeys(measure.name for measure in measures if measure.tolerance is not None)
    names = [name for name in decisive if name not in (SILENT_SCORES, CONFIDENT_BOXES)]
    errors = [f"{error(worst[name].worst, worst[name].unit)} in the {name}" for name in names]
    if not errors:
        return []
    listed = " and ".join(filter(None, (", ".join(errors[:-1]), errors[-1])))
    return [f"They differ by at most {listed}."]


def _coverage(report: Verification) -> list[str]:
    """Return sentences on the images that a verification ran on, and in fp32 on how closely the models agree."""
    images = f"Both were run on {format_count(report.images, 'image')} at {format_size(report.image_size)}."
    return [images, *_largest_errors(report.outputs)] if report.precision == "fp32" else [images]


def _recovery_summary(recovery: Recovery) -> list[str]:
    if recovery.accuracy:
        mean_ap = recovery.accuracy.overall.map50_95
        result = (
            f"Its mAP50-95 is {mean_ap.b:.3f}, against the original's {mean_ap.a:.3f}{_at_sizes(recovery.accuracy)}."
        )
    else:
        result = (
            f"With no labels, it is estimated to keep {recovery.estimate.kept:.0%} of the original's accuracy, or as "
            f"little as {recovery.estimate.at_least:.0%}."
        )
    if not recovery.shortfalls:
        return [sentence(Finding("distilled", "limitation")), result]
    return [
        "The model computes something else now, and does not count as recovered.",
        result,
        *recovery.shortfalls,
        f"What would help: {'; '.join(recovery.remedies)}.",
    ]


def recovery_remedies(
    recovery: Recovery, shortfalls: Sequence[Finding], is_pruned: bool, trained_size: int | None
) -> Iterator[str]:
    """Yield what would help a model that does not count as recovered, the most specific first."""
    if not shortfalls:
        return
    if not trusted_accuracy(recovery) and recovery.estimate.kept >= MIN_MAP_RATIO:
        yield "--data with labelled images, to measure it"
    if lost := _find(shortfalls, "classes_lost"):
        yield f"more photos of {format_names([entry['name'] for entry in lost.values['classes']], 5)}"
    if trained_size and max(recovery.image_size) < trained_size:
        yield f"the trained size, --imgsz {trained_size}"
    if recovery.photos < _PLENTY_OF_PHOTOS:
        yield f"more photos than {recovery.photos + recovery.held_out}"
    yield f"--steps {max(DEFAULT_STEPS, 2 * recovery.steps)}"
    yield "a smaller --prune" if is_pruned else "fine-tuning on labels with train.py"


def _is_lossy(report: Conversion) -> bool:
    return any(not change.exact for change in report.changes)


def titled_parities(report: Conversion) -> list[tuple[str, Parity]]:
    """Return the comparisons of a conversion that are worth showing, each with its title."""
    shown = []
    is_only_lossy = _is_lossy(report) and not any(change.exact for change in report.changes)
    if report.parity and report.parity != report.repo_parity and not (is_only_lossy and report.passed):
        shown.append(("added by the exact changes" if _is_lossy(report) else "difference from the old", report.parity))
    if report.repo_parity:
        shown.append(("difference in your repo's code", report.repo_parity))
    return shown


def what_was_compared(report: Conversion, parity: Parity) -> str:
    """Return a sentence on what one of a conversion's comparisons covers."""
    if _is_lossy(report):
        return (
            "The new file was compared with the model as the lossy options left it. So zero here does not mean that "
            "it equals the original."
        )
    if not parity.whole_model and report.unknown_blocks:
        return (
            "Each rewritten block was run on its own, beside the one that it replaces. Any boxes here are the head's "
            "alone, from random features."
        )
    return "The whole new model was run beside the original."


def conversion_notes(report: Conversion, most: int) -> list[str]:
    """Return all of a conversion's notes, with at most `most` skipped images."""
    notes = [] if report.transfer else _renumbering_notes(report.layer_map)
    was_run = report.repo_parity or report.source is None
    opening = "Not stock" if was_run else "Not stock, carried through unchanged"
    notes += [f"{opening}: {block}." for block in report.unknown_blocks]
    if report.unknown_blocks:
        notes.append(STOCK_LEGEND)
    notes += report.notes
    if report.recovery:
        notes += skipped_notes(report.recovery.skipped_images, most)
    return notes


def _renumbering_notes(layer_map: Sequence[Sequence[int]]) -> list[str]:
    """Return a note on the new layer numbers, unless every layer keeps its own."""

    def shift(old: int) -> object:
        """Return what consecutive layers have in common if they are listed together."""
        new = layer_map[old]
        return new[0] - old if len(new) == 1 else tuple(new)

    runs = []
    for key, group in groupby(range(len(layer_map)), shift):
        if key != 0:
            old_layers = list(group)
            new_layers = [new for old in old_layers for new in layer_map[old]]
            runs.append(f"{format_ranges(old_layers)} → {format_ranges(new_layers) or 'removed'}")
    return [f"Layers go by their old numbers here. In the new model: {'; '.join(runs)}."] if runs else []


def merge_summary(report: Merge) -> list[str]:
    """Return the sentences that go with a merge's verdict."""
    if not report.passed:
        return [f"{report.failure} {NOTHING_WRITTEN}"]
    measures = [measure for part in report.sources for measure in part.parity.outputs]
    return [
        "The merged model gives each model's boxes and scores, on that model's anchors.",
        *_largest_errors(measures),
    ]


def verification_summary(report: Verification) -> list[str]:
    """Return the sentences that go with a verification's verdict."""
    if not report.passed:
        summary = list(report.failures)
        if layer := report.first_divergence:
            in_b = f", layer {layer.other_layer} in B" if layer.other_layer != layer.layer else ""
            summary.append(f"The first layer that diverges is layer {layer.layer} ({layer.name}){in_b}.")
        if report.likely_cause:
            summary.append(f"Likely cause: {report.likely_cause}")
        return summary
    if (limitation := _find(report.findings, "accuracy_only")) and report.accuracy:
        held = (
            f"On these images, B's mAP is no more than {report.accuracy.max_drop:g} below "
            f"A's{_at_sizes(report.accuracy)}."
        )
        return [f"{held} {sentence(limitation)}"]
    claim = f"computes the same as A {report.scope}" if report.scope else "is the same model as A"
    coverage = []
    if limitation := _find(report.findings, "detections_only"):
        claim = f"finds what A finds {report.scope or ''}".rstrip()
        coverage = [sentence(limitation)]
    opening = f"B {claim}{_but_for_rounding(report)}."
    return [opening, *_coverage(report), *coverage, *_limitations(report), *_cost_of_size(report)]


def _but_for_rounding(report: Verification) -> str:
    return "" if report.precision == "fp32" else f", apart from {_PRECISION_NAMES[report.precision]} rounding"


def _limitations(report: Verification) -> list[str]:
    found = (_find(report.findings, code) for code in ("some_classes_only", "runtime_emulated"))
    return [sentence(finding) for finding in found if finding]


def _cost_of_size(report: Verification) -> list[str]:
    """Return a sentence on B's mAP against A's at its trained size, if they were compared at another."""
    accuracy = report.accuracy_at_trained_size
    if accuracy is None:
        return []
    mean_ap = accuracy.overall.map50_95
    sentences = [
        f"Its mAP50-95 is {mean_ap.b:.3f} at {format_size(accuracy.image_size_b)}. The original has {mean_ap.a:.3f} at "
        f"its trained size, {format_size(accuracy.image_size_a)}."
    ]
    if accuracy.max_drop == math.inf:
        sentences.append("The verdict does not cover what the other size costs. `verify --accuracy-only` judges that.")
    return sentences


def verification_notes(report: Verification, most: int) -> list[str]:
    """Return all of a verification's notes, with at most `most` skipped images."""
    return [*report.notes, *skipped_notes(report.skipped_images, most)]


def export_summary(report: Export) -> list[str]:
    """Return the sentences that go with an export's verdict."""
    verification = report.verification
    if not report.passed:
        quantisation = report.quantisation
        advice = float_layers_advice(quantisation.costliest, quantisation.float_layers) if quantisation else []
        return [*verification_summary(verification), *advice, NOTHING_WRITTEN]
    scope = f" {verification.scope}" if verification.scope else ""
    where = "" if _find(verification.findings, "runtime_emulated") else f" in {report.runtime}"
    claim = f"The graph computes the same as the checkpoint{scope}{where}{_but_for_rounding(verification)}."
    if verification.nms:
        claim += f" It ends in {describe_nms(verification.nms)}."
    return [claim, *_coverage(verification), *_limitations(verification), *_cost_of_size(verification)]


def float_layers_advice(costliest: Sequence[LayerLoss], float_layers: Sequence[int]) -> list[str]:
    """Return a sentence on the layers that lose most in INT8, if any were measured."""
    if not costliest:
        return []
    listed = ", ".join(f"layer {loss.layer} ({loss.name}) {percent(loss.agreement)}" for loss in costliest)
    layers = tuple(sorted([*float_layers, *(loss.layer for loss in costliest)]))
    return [
        f"With one layer alone in INT8, the agreement is lowest for {listed}. {flag('--float-layers', layers)} keeps "
        "those in floats."
    ]


def export_notes(report: Export, most: int) -> list[str]:
    """Return the notes of an export and of its verification, with the calibration images that were skipped."""
    skipped = report.calibration.skipped_images if report.calibration else []
    unnamed = [image for image in skipped if image not in report.verification.skipped_images]
    return [*verification_notes(report.verification, most), *report.notes, *skipped_notes(unnamed, most)]


def found_in(image: ImagePredictions) -> str:
    """Return what was found in one image: how many of each class, or a classifier's answers with their scores."""
    if any(detection.box is None for detection in image.detections):
        return ", ".join(f"{detection.name} {detection.score:.2f}" for detection in image.detections)
    counts = Counter(detection.name for detection in image.detections)
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "nothing"


def prediction_notes(report: Predictions, most: int) -> list[str]:
    """Return the notes of `predict`, with at most `most` skipped images."""
    return [*report.notes, *skipped_notes(report.skipped_images, most)]


def prediction_summary(report: Predictions) -> str:
    """Return the last line of `predict`."""
    images = format_count(len(report.images), "image")
    found = format_count(sum(len(image.detections) for image in report.images), "detection")
    totals = f"{images} classified." if report.task == "classify" else f"{found} above {report.conf:g} in {images}."
    return f"{totals} The drawings and label files are in {report.out}." if report.out else totals


def accuracy_caption(accuracy: Accuracy, labels: Sequence[str]) -> str:
    """Return sentences on the limit, the image sizes and the images of a mAP. `labels` name the two models."""
    limit = ""
    if accuracy.max_drop < math.inf:
        limit = f"The mean may drop by {accuracy.max_drop:g}, a limit that --max-map-drop sets. "
        if len(accuracy.classes) > 1:
            limit += "A single class may drop by up to three times that, or by more if it has few objects. "
    template = f"Scored at {{a}} for {labels[0]}, and at {{b}} for {labels[1]}."
    sizes = size_change(accuracy.image_size_a, accuracy.image_size_b, template)
    sizes = sizes or f"Both were scored at {format_size(accuracy.image_size_a)}."
    return f"{limit}{sizes} The labelled images are the data yaml's validation set."
