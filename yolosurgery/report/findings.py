"""The sentence for each of the judge's findings.

Each function here has the name of a finding's code, and takes its values as keywords. A doubt ends up in an error
message, so its sentence names options through `flag`. The others go into reports, which always show flags.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from yolosurgery.backends.runner import Emulated
from yolosurgery.errors import UndecidedError, format_count, format_names, format_size
from yolosurgery.flags import flag
from yolosurgery.parity.checks.accuracy import MIN_CLASSIFIED_IMAGES, MIN_LABELLED_IMAGES, Remedy
from yolosurgery.parity.evidence import HEAD_SCOPE, MAIN_SCOPE
from yolosurgery.parity.judge import Verdict
from yolosurgery.parity.metrics.black_box_stats import CONFIDENT_SCOPE, MIN_CONFIDENT_IMAGES
from yolosurgery.parity.metrics.errors import SILENT_SCORES
from yolosurgery.parity.metrics.statistics import LOG_RATIO, OBJECTNESS
from yolosurgery.report.formatting import size_change
from yolosurgery.results import DetectionCounts, Finding, LayerDifference, Measure, NmsSettings, Severity, Statistic

Shapes = Sequence[Sequence[int] | None]
Sizes = Sequence[Sequence[int]]  # the image sizes that A and B were scored at

SENTENCES: dict[str, Callable[..., str]] = {}


def sentence(finding: Finding) -> str:
    """Return a finding as one or more sentences."""
    return SENTENCES[finding.code](**finding.values)


def sentences(verdict: Verdict, severity: Severity) -> list[str]:
    """Return the sentences for a verdict's findings of one severity, without repeats."""
    return list(dict.fromkeys(map(sentence, verdict.with_severity(severity))))


def first_sentence(verdict: Verdict, severity: Severity) -> str | None:
    """Return the sentence for the first finding of one severity, if there is any."""
    return next(iter(sentences(verdict, severity)), None)


def require_decided(verdict: Verdict, opening: str = "No verdict.", closing: Iterable[str] = ()) -> None:
    """Raise UndecidedError with the doubts, between the given sentences, if the verdict is undecided."""
    if verdict.is_undecided:
        raise UndecidedError(" ".join([opening, *sentences(verdict, "doubt"), *closing]), verdict.findings)


def _sentence(function: Callable[..., str]) -> Callable[..., str]:
    """Register a function as the sentence for the code of its name."""
    SENTENCES[function.__name__] = function
    return function


# Outputs


def _shapes(shapes: Shapes) -> str:
    return " against ".join("absent" if shape is None else "×".join(map(str, shape)) for shape in shapes)


def _excess(measure: Measure, shapes: Shapes | None) -> str:
    """Return a clause on an output that fails, such as "boxes differ by 2 px, over the tolerance of 0.05 px"."""
    if shapes:
        return f"{measure.name} differ in shape: {_shapes(shapes)}"
    if not math.isfinite(measure.worst):
        return f"{measure.name} hold NaN or infinity"
    if measure.name == SILENT_SCORES:
        return f"{measure.name} reach {measure.worst:.3g}, over the limit of {measure.tolerance:g}"
    unit = " px" if measure.unit == "px" else ""
    return f"{measure.name} differ by {measure.worst:.3g}{unit}, over the tolerance of {measure.tolerance:.3g}{unit}"


@_sentence
def output_differs(
    scope: str, measure: Measure, shapes: Shapes | None, subject: str | None = None, in_repo: bool = False
) -> str:
    place = None if scope == MAIN_SCOPE else f"the {scope}"
    if in_repo:
        place = f"{place} of your repo's code" if place else "your repo's code"
    elif subject:
        place = f"{place or 'the last layer'} of the {subject}"
    opening = f"In {place}, the" if place else "The"
    return f"{opening} {_excess(measure, shapes)}."


@_sentence
def detections_differ(counts: DetectionCounts, allowed: int) -> str:
    return (
        f"The detections differ: {counts.lost} lost, {counts.gained} gained and {counts.relabelled} relabelled, with "
        f"{allowed} changes allowed."
    )


@_sentence
def objectness_unresolved() -> str:
    return (
        "B rounds small scores to zero, and these images give it hardly any others, so its objectness went "
        f"unchecked. Pass {flag('--images')} or {flag('--data')} with what the model was trained to find."
    )


_STATISTIC_OPENINGS = {
    MAIN_SCOPE: "B's",
    HEAD_SCOPE: "Even when both heads get the same input, B's",
    CONFIDENT_SCOPE: "On the confident boxes, B's",
}


@_sentence
def statistic_over_limit(statistic: Statistic) -> str:
    opening = _STATISTIC_OPENINGS.get(statistic.scope, f"In its {statistic.scope}, B's")
    if statistic.aspect == "mix-up":
        return f"{opening} {statistic.name} are mixed up: it takes {statistic.where}."

    def amount(figure: float) -> str:
        return f"{math.expm1(figure):.2%}" if statistic.unit == LOG_RATIO else f"{figure:.3g} {statistic.unit}"

    value = statistic.value
    if statistic.aspect == "noise":
        effect = f"scatter around A's by {amount(value)}"
    elif statistic.aspect == "scale":
        effect = f"spread {'more' if value > 0 else 'less'} than A's by {amount(abs(value))}"
    else:
        effect = f"are off by {'+' if value > 0 else ''}{amount(value)} on average"
    name = "objectness scores" if statistic.name == OBJECTNESS else statistic.name
    where = f" ({statistic.where})" if statistic.where else ""
    return f"{opening} {name} {effect}{where}; rounding explains {amount(statistic.limit)}."


@_sentence
def noise_not_seen_by_map(statistic: Statistic) -> str:
    return (
        f"{statistic_over_limit(statistic)} That may be rounding, and box mAP cannot tell. Pass {flag('--images')} of "
        "what the model finds, or calibrate on more of them."
    )


def _what_to_pass(remedy: Remedy) -> str:
    if remedy == "accuracy_only":
        return f"{flag('--accuracy-only', True)} to verify, since B loses more mAP than rounding explains"
    if remedy == "more_images":
        return f"{flag('--images')} with {MIN_CLASSIFIED_IMAGES} or more of the model's kind"
    return f"{flag('--data')} with {MIN_LABELLED_IMAGES} images or more, and a third of the model's classes"


@_sentence
def int8_noisy(statistic: Statistic, remedy: Remedy) -> str:
    return (
        "B shows no fault, but is noisier than most INT8 models, and that may cost accuracy. "
        f"{statistic_over_limit(statistic)} Pass {_what_to_pass(remedy)}."
    )


# Precision and rounding


def _amplifies_rounding(rounding: Mapping[str, float]) -> str:
    amounts = ", ".join(f"its {name} by {error:.2g}" for name, error in rounding.items())
    return f"This model amplifies fp32 rounding, which alone moves {amounts}."


@_sentence
def compared_in_fp64(rounding: Mapping[str, float]) -> str:
    return f"{_amplifies_rounding(rounding)} So the two were compared in fp64."


@_sentence
def tolerances_raised(rounding: Mapping[str, float], factor: float) -> str:
    return f"{_amplifies_rounding(rounding)} Their tolerance is {factor} times that."


@_sentence
def precision_assumed() -> str:
    return "B does not show its precision, so the tolerances of fp32 were applied."


@_sentence
def precision_unknown(failure: Finding) -> str:
    return (
        f"{sentence(failure)} That is a fault if B computes in fp32, but may be rounding if it does not, and its "
        f"values do not show which. Pass {flag('--precision', 'fp32')}, fp16 or int8."
    )


# Accuracy


def _between(sizes: Sizes) -> str:
    return size_change(sizes[0], sizes[1], " from {a} to {b}")


@_sentence
def map_dropped(metric: str, drop: float, limit: float, sizes: Sizes) -> str:
    return f"{metric} drops by {drop:.4f}{_between(sizes)}, more than the {limit:g} allowed."


@_sentence
def class_ap_dropped(classes: Sequence[Mapping[str, Any]], limit: float, sizes: Sizes) -> str:
    listed = ["{name!r} ({metric} {a:.3f} to {b:.3f} on {instances} objects)".format(**entry) for entry in classes]
    opening = "These classes lose" if len(classes) > 1 else "This class loses"
    return f"{opening} far more than the {limit:g} allowed{_between(sizes)}: {format_names(listed, 4)}."


@_sentence
def most_images_skipped(skipped: int, total: int) -> str:
    return f"{skipped} of the {total} images were skipped, so the mAP proves little. Repair or remove those images."


@_sentence
def reference_map_too_low(reference: str, map50: float) -> str:
    return (
        f"The mAP50 of {reference} is only {map50:.4f}, so it could not drop. Use the data set that {reference} was "
        "trained for, with its classes under the same names."
    )


@_sentence
def map_limit_unreachable(reference: str, map50: float, limit: float) -> str:
    return (
        f"The mAP50 of {reference} is {map50:.4f}, so it could not drop by {limit:g}. Pass a smaller "
        f"{flag('--max-map-drop')}."
    )


@_sentence
def accuracy_only() -> str:
    return "Nothing else was compared, and their outputs may differ."


# INT8


@_sentence
def layers_not_matched(remedy: Remedy | None) -> str:
    problem = "Could not match the quantised model's layers to the original's, so a small fault would pass as rounding."
    if remedy is None:
        return problem
    return f"{problem} Compare it with the checkpoint that it came from, or pass {_what_to_pass(remedy)}."


@_sentence
def only_head_isolated() -> str:
    return "Between two graphs, only the head is given the same input in both. Against its .pt, every layer is."


@_sentence
def layer_too_noisy(layer: LayerDifference, limit: float) -> str:
    return (
        f"Given the same input, layer {layer.layer} ({layer.name}) differs by {layer.error:.0%} of its standard "
        f"deviation; rounding explains {limit:.0%}."
    )


@_sentence
def outlier_images(images: Sequence[str]) -> str:
    return (
        f"B is far further from A on {format_names(images)} than on the other images, as if those outputs were another "
        "image's. Run the device on them again."
    )


@_sentence
def layers_hidden() -> str:
    return "B's layers cannot be seen, so the verdict holds for what these images show."


@_sentence
def too_few_confident_boxes(remedy: Remedy) -> str:
    return (
        "B's layers cannot be seen, and these images have too few confident boxes to tell a small fault from "
        f"rounding. Pass {flag('--images')} with {MIN_CONFIDENT_IMAGES} or more of what the model finds, or "
        f"{_what_to_pass(remedy)}."
    )


@_sentence
def kernel_differs(name: str, steps: float, remedy: Remedy | None) -> str:
    problem = f"The quantised {name} is up to {steps:.3g} steps from the checkpoint's, and rounding explains one."
    if remedy is None:
        return problem
    return (
        f"{problem} Was it made from another checkpoint? If your toolchain tunes weights, pass {_what_to_pass(remedy)}."
    )


@_sentence
def masks_shifted(direction: str) -> str:
    return f"B's mask prototypes are moved {direction}."


@_sentence
def closer_with_mistake() -> str:
    return "B is closer to A with one of the usual mistakes made than to A itself."


# Layers, in a verification

_INPUT_INDEPENDENT = "A's output barely depends on the image, as when untrained"


@_sentence
def input_independent() -> str:
    return f"{_INPUT_INDEPENDENT}, so agreeing with it proves nothing. Compare a trained model."


@_sentence
def input_independent_layers_differ() -> str:
    return f"{_INPUT_INDEPENDENT}, so the layers decide, and they differ."


@_sentence
def input_independent_layers_agree() -> str:
    return f"{_INPUT_INDEPENDENT}, so the verdict rests on the layers."


@_sentence
def head_features_differ() -> str:
    return "The outputs agree on these images, but the features that the head reads differ."


@_sentence
def layer_differs_locally(layer: int) -> str:
    return f"Layer {layer} differs, but the models agree again after it."


# Graphs, runners and metadata


@_sentence
def batch_crashed(batch: int, error: str) -> str:
    return f"It says that it takes a batch of {batch}, and does not. {error}"


@_sentence
def batch_output_differs(batch: int, measure: Measure, shapes: Shapes | None) -> str:
    return f"In a batch of {'two' if batch == 2 else batch}, the {_excess(measure, shapes)}."


@_sentence
def other_size_crashed(size: Sequence[int], error: str) -> str:
    return f"At {format_size(size)}, {error}"


@_sentence
def other_size_differs(path: str, size: Sequence[int]) -> str:
    return (
        f"{path} declares a free image size, but at {format_size(size)} its outputs are wrong, as they are when a size "
        "was traced as a constant. Export it for one fixed size, or with `yolosurgery export --dynamic`."
    )


def _cannot_score(model: str, highest: float, classes: Sequence[str | int] | None) -> str:
    for_classes = f" for {_name_classes(classes)}" if classes else ""
    return f"{model} cannot give a score above {highest:.2f}{for_classes}"


@_sentence
def score_ceiling_hides_detections(model: str, highest: float, classes: Sequence[str | int] | None) -> str:
    return f"{_cannot_score(model, highest, classes)}, so it loses their detections."


@_sentence
def score_ceiling(model: str, highest: float, classes: Sequence[str | int] | None) -> str:
    return (
        f"{_cannot_score(model, highest, classes)}, as if it were clipped, or calibrated on images without them. "
        f"These images do not show what that costs. Pass {flag('--images')} or {flag('--data')} with such objects."
    )


@_sentence
def focus_order_unknown(path: str, reason: str) -> str:
    return f"{path}: {reason} Only its own code can run it: pass {flag('--repo')} with that folder."


@_sentence
def runtime_emulated(emulated: Emulated) -> str:
    if emulated == "efficient_nms":
        return "Its EfficientNMS plugin needs TensorRT, so NMS with the plugin's settings was run in torch."
    return (
        "Apple's runtime was not run, since it needs macOS: the file's operators were run in torch. Verify it on a "
        "Mac too."
    )


@_sentence
def outputs_repeat(files: Sequence[str]) -> str:
    return f"{files[0]} and {files[1]} hold the same outputs, for different images. Save them again."


@_sentence
def metadata_differs(name: str, detail: str) -> str:
    return f"The {name} differ: {detail}."


# Graphs that end in NMS


def describe_nms(settings: NmsSettings) -> str:
    """Return a phrase such as "NMS at conf 0.25 and IoU 0.45, up to 300 in an image"."""
    kind = "class-agnostic NMS" if settings.agnostic else "multi-label NMS" if settings.multi_label else "NMS"
    limit = f", up to {settings.max_det} in an image" if settings.max_det else ""
    return f"{kind} at conf {settings.conf:g} and IoU {settings.iou:g}{limit}"


def _name_classes(classes: Sequence[str | int]) -> str:
    return format_names([repr(each) if isinstance(each, str) else f"class {each}" for each in classes], 4)


@_sentence
def detections_only(detections: int, classes: int, of_classes: int, settings: NmsSettings, is_inferred: bool) -> str:
    source = " B does not record those settings, so they were inferred." if is_inferred else ""
    return (
        f"That covers only its {detections} detections on these images, in {classes} of its "
        f"{format_count(of_classes, 'class')}, after {describe_nms(settings)}.{source}"
    )


@_sentence
def verified_before_nms(at_low_threshold: bool) -> str:
    also = ", and so did its NMS at a threshold that many boxes pass" if at_low_threshold else ""
    return f"Before NMS was added, the graph passed on every candidate{also}."


@_sentence
def too_few_detections(detections: int, images: int, needed: int, needed_images: int) -> str:
    return (
        f"The graph ends in NMS, so there are only its detections to compare, and these images give {detections} in "
        f"{format_count(images, 'image')}. Pass {flag('--images')} of what the model finds: it takes {needed} "
        f"detections in {format_count(needed_images, 'image')} or more."
    )


@_sentence
def too_few_classes(missing: Sequence[str | int], seen: int, needed: int) -> str:
    return (
        f"The graph gives one class for each box, so only those are compared. These images show {seen} of the {needed} "
        f"classes that it takes, and none of {_name_classes(missing)}. Add {flag('--images')} of those, or pass "
        f"{_what_to_pass('labelled_data')}."
    )


@_sentence
def int8_after_nms(remedy: Remedy) -> str:
    return (
        "B shows no fault, but it is INT8 and ends in NMS, and in its detections alone a small fault looks like "
        f"rounding. Pass {_what_to_pass(remedy)}."
    )


@_sentence
def other_nms_settings(settings: NmsSettings) -> str:
    return f"B's boxes are right, but it acts as {describe_nms(settings)}."


@_sentence
def unusual_nms_settings(settings: NmsSettings) -> str:
    flags = [flag("--conf", settings.conf), flag("--iou", settings.iou)]
    if settings.max_det:
        flags.append(flag("--max-det", settings.max_det))
    return (
        f"{other_nms_settings(settings)} That is unusual, and B does not record it. If it is meant, pass "
        f"{format_names(flags)}."
    )


@_sentence
def batch_detections_differ(batch: int, counts: DetectionCounts) -> str:
    return (
        f"In a batch of {batch}, {counts.lost} detections are lost, {counts.gained} gained and {counts.relabelled} "
        "relabelled."
    )


# Conversions

_LAYER_PROBLEMS = {
    "other_shape": "gives another shape, {detail}",
    "not_finite": "gives NaN or infinity",
    "original_not_finite": "gives NaN or infinity in the original",
    "not_zero": "is not zero, as the original is",
    "crashes": "cannot be run once rewritten ({detail})",
    "constant": "gives the same output for every input, so comparing it proves nothing",
    "miswired": "reads from other layers than before",
    "changed": "was not carried through unchanged",
    "other_weights": "has other weights than before",
}


@_sentence
def layer_differs(
    layer: LayerDifference, tolerance: float, problem: str | None, detail: Any, subject: str, in_repo: bool
) -> str:
    if problem is None:
        what = f"differs by {layer.error:.2g} of its largest value, over the tolerance of {tolerance:g}"
    else:
        what = _LAYER_PROBLEMS[problem].format(detail=_shapes(detail) if problem == "other_shape" else detail)
    which = f"layer {layer.layer} ({layer.name})"
    if in_repo:
        return (
            f"In your repo's code, the first layer that fails is {which}: it {what}. The repo's {layer.name} does not "
            "compute what the stock one does, or gets another input."
        )
    return f"The first layer of the {subject} that fails is {which}: it {what}."


@_sentence
def layer_damaged(subject: str, layer: int, name: str, problem: str) -> str:
    return f"Layer {layer} ({name}) of the {subject} {_LAYER_PROBLEMS[problem]}."


@_sentence
def model_crashed(error: str) -> str:
    return error


@_sentence
def response_differs(subject: str, error: float) -> str:
    return f"The {subject}'s tiny response to its input differs by {error:.2g} of its size."


@_sentence
def whole_model_not_run(error: str | None) -> str:
    reason = "it has blocks that are not stock" if error is None else f"it does not take an image ({error})"
    return f"The whole model was not run, because {reason}."


@_sentence
def needs_whole_model(error: str | None) -> str:
    return f"Layers that change together can be checked only as a whole. {whole_model_not_run(error)}"


@_sentence
def output_ignores_input() -> str:
    return "The model's output barely depends on its input, as in an untrained model, so comparing it proves nothing."


@_sentence
def merged_untrained_model() -> str:
    return f"{output_ignores_input()} Merge trained models."


@_sentence
def nothing_to_compare() -> str:
    return "There is no original model to compare with."


@_sentence
def from_state_dict() -> str:
    return f"The changes keep what the state dict computes in this yaml. {nothing_to_compare()}"


@_sentence
def lossy_change() -> str:
    return "The model computes something else now, and needs training before use."


@_sentence
def distilled() -> str:
    return "This is another model, trained to imitate the original."


@_sentence
def some_classes_only(missing: Sequence[str | int], of_classes: int) -> str:
    return (
        f"That covers {of_classes - len(missing)} of its {of_classes} classes. It gives only each box's best class, "
        f"and on these images that was never {_name_classes(missing)}."
    )


@_sentence
def kept_levels_only() -> str:
    return "That is true of the detection levels that were kept."


@_sentence
def other_channels(channels: int) -> str:
    return "That is true for gray images." if channels == 1 else "It ignores the new channels."


# optimize


@_sentence
def too_slow(speedup: float, needed: float) -> str:
    return f"It is {speedup:.2f}× as fast, and has to be {needed:g}×."


@_sentence
def over_accuracy_budget(metric: str, drop: float, limit: float) -> str:
    return f"Its {metric} drops by {drop:.4f}, more than the {limit:g} allowed."


@_sentence
def most_accuracy_lost(metric: str, kept: float) -> str:
    return f"It keeps only {kept:.0%} of the {metric}."


@_sentence
def class_suffers(classes: Sequence[Mapping[str, Any]]) -> str:
    listed = ["{name!r} ({a:.2f} to {b:.2f})".format(**entry) for entry in classes]
    opening = "These classes lose" if len(classes) > 1 else "This class loses"
    return f"{opening} far more than the others: {format_names(listed, 4)}."


@_sentence
def goal_not_met(speedup: float | None, max_drop: float | None) -> str:
    speed = f"is {speedup:g}× as fast" if speedup else "is faster"
    accuracy = "and still usable" if max_drop is None else f"and loses no more than {max_drop:g}"
    return f"No candidate {speed} {accuracy}."


@_sentence
def another_model() -> str:
    return "It need not compute the same as the original."


# Recovery


@_sentence
def no_better_weights() -> str:
    return "Recovery found no better weights than those that it started from."


@_sentence
def map_not_recovered(kept: float, needed: float) -> str:
    return f"It keeps {kept:.1%} of the original's mAP50-95, and needs {needed:.0%}."


@_sentence
def estimate_too_low(kept: float, needed: float) -> str:
    return f"The estimate is below the {needed:.0%} that it needs."


@_sentence
def estimate_too_uncertain(at_least: float, needed: float) -> str:
    return f"From so few photos, the estimate does not show that it keeps {needed:.0%}."


@_sentence
def classes_lost(classes: Sequence[Mapping[str, Any]]) -> str:
    by_labels = "{name!r} (AP50 {ap50_a:.3f} to {ap50_b:.3f})"
    by_pseudo_labels = "{name!r} ({kept:.0%} of the original's {instances} detections)"
    listed = [(by_pseudo_labels if "kept" in entry else by_labels).format(**entry) for entry in classes]
    return f"It has lost nearly all detections of {format_names(listed, 5)}."


@_sentence
def masks_not_recovered(agreement: float) -> str:
    return f"Its agreement, which counts the masks, is only {agreement:.0%}."


# Likely causes


def _if_meant(word: str, can_declare: bool) -> str:
    return f" If that is meant, say so with --input {word}." if can_declare else ""


@_sentence
def bgr_input(can_declare: bool) -> str:
    return f"B takes its colour channels in the opposite order: BGR for RGB.{_if_meant('bgr', can_declare)}"


@_sentence
def normalised_twice() -> str:
    return "B normalises its input with ImageNet's mean and deviation once more than A."


@_sentence
def extra_division_by_255(can_declare: bool) -> str:
    return (
        "B expects pixels from 0 to 255 where A expects 0 to 1: it has a /255 that A "
        f"lacks.{_if_meant('0-255', can_declare)}"
    )


@_sentence
def missing_division_by_255() -> str:
    return "B acts as A does on pixels from 0 to 255: a /255 is missing."


@_sentence
def focus_phases_swapped(phases: Sequence[int]) -> str:
    return f"B's stem has Focus phases {phases[0]} and {phases[1]} swapped."


@_sentence
def raw_weights_for_ema(model: str, other: str) -> str:
    return f"{model} has the raw weights of {other}'s checkpoint, and YOLOv5 predicts with its EMA."


@_sentence
def other_batchnorm_eps(model: str, other: str, eps: float, other_eps: float) -> str:
    return f"{model} uses a BatchNorm eps of {eps:g} where {other} has {other_eps:g}."


@_sentence
def other_activation(model: str, other: str, activation: str, other_activation: str) -> str:
    return f"{model} uses {activation} where {other} has {other_activation}."


@_sentence
def bilinear_upsampling(model: str, other: str) -> str:
    return f"{model} upsamples bilinearly where {other} takes the nearest pixel."


@_sentence
def not_finite(model: str, tensor: str | None) -> str:
    where = f"weights, first in {tensor}" if tensor else "output"
    return f"{model} has NaN or infinity in its {where}."


@_sentence
def quantised_decoding(model: str, step: float, includes_scores: bool) -> str:
    how = f"to 8 bits: its boxes move in steps of {step:.2g} px"
    if includes_scores:
        how = f"with one scale for pixels and scores: steps of {step:.2g}, where scores run from 0 to 1"
    return (
        f"{model}'s decoded output is quantised {how}. Use `yolosurgery export --int8`; or quantise a graph from "
        "`export --for` your toolchain, or with --raw-heads, and decode in floats."
    )


@_sentence
def other_anchors() -> str:
    return "Only the boxes' sizes differ, so the two decode with different anchors."


@_sentence
def other_grid(shifts: Sequence[Sequence[float]]) -> str:
    listed = ", ".join(
        f"({round(x, 1) + 0:+.1f}, {round(y, 1) + 0:+.1f})" for x, y in shifts
    )  # + 0 turns -0.0 into 0.0
    return f"Only the boxes' centres differ, by {listed} px from the finest level on: the two use different grids."


@_sentence
def layer_activation(layer: int, a: str, b: str) -> str:
    return f"In layer {layer}, the activation is {a} in A and {b} in B."


@_sentence
def layer_batchnorm_eps(layer: int, a: float, b: float) -> str:
    return f"In layer {layer}, its BatchNorm eps is {a:g} in A and {b:g} in B."


@_sentence
def layer_weights(layer: int, tensor: str, channels: Sequence[int], other_tensors: int) -> str:
    where = f"channel {channels[0]}" if len(channels) == 1 else f"{len(channels)} channels"
    others = f", and so do {other_tensors} more of its tensors" if other_tensors else ""
    return f"In layer {layer}, {tensor} differs in {where}{others}."
