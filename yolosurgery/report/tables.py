"""The headers and rows of the tables that the terminal and the HTML page share.

A header that starts with ">" marks a right-aligned column of numbers.
"""

from collections.abc import Sequence
from dataclasses import astuple
from itertools import groupby
from typing import get_args

from yolosurgery.errors import format_count, format_ranges, format_size
from yolosurgery.parity.evidence import HEAD_SCOPE, MAIN_SCOPE
from yolosurgery.parity.metrics.black_box_stats import CONFIDENT_SCOPE
from yolosurgery.report.formatting import count_change, error, full_count, percent, short_count
from yolosurgery.results import (
    Accuracy,
    Aspect,
    ClassAccuracy,
    Conversion,
    Cost,
    DetectionCounts,
    LayerTransfer,
    LayerWidths,
    MapComparison,
    Measure,
    Merge,
    ModelInfo,
    Recovery,
    Statistic,
    TensorInfo,
    Transfer,
    Verification,
)

Row = list[str]

BAD_MARKS = ("FAIL", "OVER", "DIFFER")  # the words in a table's status column that are shown in red

MEASURE_HEADERS = (">worst", ">mean", ">tolerance", "")
ACCURACY_HEADERS = ("class", ">objects", ">mAP50 A", ">B", ">B − A", ">mAP50-95 A", ">B", ">B − A")
RECOVERED_ACCURACY_HEADERS = ("class", ">objects", ">mAP50 old", ">new", ">change", ">mAP50-95 old", ">new", ">change")
TRANSFER_HEADERS = (">old layer", ">new layer", "block", ">kept", ">new", ">dropped")
WIDTH_HEADERS = (">layer", "block", ">channels out", ">hidden", ">bottlenecks")
MERGE_HEADERS = ("model", "its new classes", "its new layers", ">parameters", ">MACs")
AGREEMENT_HEADERS = ("on the held-out photos", ">agreement", ">matched", ">lost", ">gained", ">relabelled")
AGREEMENT_LEGEND = "Agreement is the part of the two models' scores that goes to the same objects, weighted by IoU."
STATISTICS_LEGEND = (
    "Each cell has the error of the worst output column, and then the most that rounding may cause. Bias is the mean "
    "error, and local bias is that of one anchor on one level. Scale is the change in the standard deviation, and "
    "noise is the standard deviation of the error. Mix-up is high if two columns have changed places."
)

_SCOPE_TITLES = {
    MAIN_SCOPE: "over all candidates",
    HEAD_SCOPE: "in the head, given the same input",
    CONFIDENT_SCOPE: "on the confident boxes",
}


def total_rows(report: Conversion) -> list[Row]:
    """Return the parameters and MACs before and after a conversion, and what --cfg did with the parameters."""
    rows = [
        ["parameters", count_change(report.cost_before.parameters, report.cost_after.parameters)],
        ["MACs at 640 px", count_change(report.cost_before.multiply_adds, report.cost_after.multiply_adds)],
    ]
    if transfer := report.transfer:
        of_old = percent(transfer.kept / max(transfer.kept + transfer.dropped, 1))
        rows.append(["kept", f"{transfer.kept:,}, {of_old} of the old"])
        rows.append(["new", f"{transfer.new:,}"])
        rows.append(["dropped", f"{transfer.dropped:,}"])
    return rows


def transfer_rows(transfer: Transfer | None) -> list[Row]:
    """Return a row for each layer of --cfg. Adjacent layers that are kept whole share one."""

    def group_key(layer: LayerTransfer) -> object:
        if layer.old_layer is None or layer.new_layer is None or layer.new or layer.dropped:
            return layer
        return layer.new_layer - layer.old_layer

    def count(number: int) -> str:
        return f"{number:,}" if number else ""

    rows = []
    for _, group in groupby(transfer.layers if transfer else (), group_key):
        layers = list(group)
        row = [
            format_ranges(layer.old_layer for layer in layers if layer.old_layer is not None) or "–",
            format_ranges(layer.new_layer for layer in layers if layer.new_layer is not None) or "–",
            "kept whole" if len(layers) > 1 else layers[0].name,
            count(sum(layer.kept for layer in layers)),
            count(sum(layer.new for layer in layers)),
            count(sum(layer.dropped for layer in layers)),
        ]
        rows.append(row)
    return rows


def merge_rows(report: Merge) -> list[Row]:
    """Return a row for each source, one for what sharing layers saved, and one for the merged model."""

    def row(name: str, classes: str, layers: str, cost: Cost) -> Row:
        return [name, classes, layers, full_count(cost.parameters), short_count(cost.multiply_adds)]

    rows = []
    shared_layers = []
    for part in report.sources:
        classes = format_ranges(index for index in part.classes if index is not None)
        layers = format_ranges(
            layer for new_layers in part.layer_map[:-1] for layer in new_layers
        )  # the last is the head
        rows.append(row(part.source.path, classes, layers, part.cost))
        shared_layers += [layer for old in part.shared_layers for layer in part.layer_map[old]]
    if report.saved.parameters:
        rows.append(row("saved by sharing", "", format_ranges(shared_layers), report.saved))
    return [*rows, row("merged", f"{len(report.names)} in all", "", report.cost)]


def width_rows(layers: Sequence[LayerWidths]) -> list[Row]:
    """Return each pruned layer's output width, and its hidden width and its bottlenecks if it has those."""

    def change(old: int | None, new: int | None) -> str:
        return str(old or "") if old == new else f"{old} → {new}"

    rows = []
    for layer in layers:
        output, *hidden = map(change, layer.before, layer.after)
        bottlenecks = change(layer.bottlenecks_before, layer.bottlenecks_after)
        rows.append([str(layer.layer), layer.name, output, hidden[0] if hidden else "", bottlenecks])
    return rows


def recovery_rows(recovery: Recovery) -> list[Row]:
    """Return how a recovery ran."""
    training = "the refit alone"
    if recovery.steps:
        training = f"the refit, then {format_count(recovery.steps, 'step')} of {recovery.batch}"
    if recovery.steps < recovery.planned_steps:
        training += f" (stopped early: {recovery.planned_steps} were planned)"
    special_steps = {None: "the unrecovered ones, which nothing beat", 0: "the refit's"}
    height, width = recovery.image_size
    return [
        ["photos", f"{recovery.photos:,} to learn from and {recovery.held_out} held out, at {width}×{height}"],
        ["training", f"{training}, on {recovery.device} in {recovery.arithmetic}"],
        ["weights kept", special_steps.get(recovery.best_step, f"those after step {recovery.best_step}")],
    ]


def agreement_rows(recovery: Recovery) -> list[Row]:
    """Return the agreement with the original, before and after a recovery."""
    rows = []
    for title, agreement in (("before recovery", recovery.before), ("after recovery", recovery.after)):
        counts = agreement.counts
        rows.append(
            [
                title,
                percent(agreement.score),
                *map(str, (counts.matched, counts.lost, counts.gained, counts.relabelled)),
            ]
        )
    return rows


def measure_rows(measures: Sequence[Measure]) -> list[Row]:
    """Return each output's worst and mean error, its tolerance, and whether it passed."""
    has_ema = len({measure.subject for measure in measures}) > 1
    rows = []
    for measure in measures:
        title = f"{measure.subject} {measure.name}" if has_ema else measure.name
        if measure.unit == "relative":
            title += " (relative)"
        mark = "" if measure.tolerance is None else "ok"
        figures = [error(value, measure.unit) for value in (measure.worst, measure.mean, measure.tolerance)]
        rows.append([title, *figures, mark if measure.passed else "FAIL"])
    return rows


def statistics_tables(statistics: Sequence[Statistic]) -> list[tuple[Row, list[Row]]]:
    """Return the headers and the rows of one table for each scope, with a row for each kind of output."""
    aspects = get_args(Aspect)
    tables = []
    for scope, in_scope in groupby(statistics, lambda statistic: statistic.scope):
        rows = []
        for name, group in groupby(in_scope, lambda statistic: statistic.name):
            by_aspect = {statistic.aspect: statistic for statistic in group}
            cells = {aspect: f"{abs(each.value):.2g} / {each.limit:.2g}" for aspect, each in by_aspect.items()}
            mark = "ok" if all(statistic.passed for statistic in by_aspect.values()) else "OVER"
            title = f"{name} ({by_aspect['noise'].unit})" if "noise" in by_aspect else name
            rows.append([title, *(cells.get(aspect, "") for aspect in aspects), mark])
        headers = [_SCOPE_TITLES.get(scope, f"in its {scope}"), *(f">{aspect}" for aspect in aspects), ""]
        tables.append((headers, rows))
    return tables


def accuracy_rows(entries: Sequence[ClassAccuracy]) -> list[Row]:
    """Return each class's AP in both models."""

    def figures(ap: MapComparison) -> Row:
        return [f"{ap.a:.3f}", f"{ap.b:.3f}", f"{round(ap.difference, 4) + 0:+.4f}"]  # + 0 turns -0.0 into 0.0

    return [[entry.name, str(entry.instances), *figures(entry.map50), *figures(entry.map50_95)] for entry in entries]


def metadata_rows(report: Verification) -> list[Row]:
    """Return whether the class names, strides and anchors are the same."""
    marks = {True: "same", False: "DIFFER", None: "–"}
    return [[check.name, marks[check.same], check.detail] for check in report.metadata]


def tensor_rows(tensors: Sequence[TensorInfo]) -> list[Row]:
    """Return the name, shape, type and quantisation of a graph's inputs or outputs."""
    rows = []
    for tensor in tensors:
        shape = " × ".join(str(size or "any") for size in tensor.shape)
        quantisation = f"scale {tensor.scale:.6g}, zero point {tensor.zero_point}" if tensor.scale else ""
        rows.append([tensor.name, shape, tensor.dtype, quantisation])
    return rows


def model_line(info: ModelInfo) -> str:
    """Describe one of the two models of a verification."""
    is_torch_model = info.format in ("checkpoint", "live")
    precision = f"{info.precision} weights run in fp32" if is_torch_model else info.precision
    layout = f": {info.layout}" if info.layout and not is_torch_model else ""
    return f"{info.path} ({', '.join(filter(None, (info.detail, precision)))}){layout}"


def inputs_line(report: Verification) -> str:
    """Describe the images of a verification."""
    line = format_count(report.images, "image")
    if report.skipped_images:
        line += f" ({len(report.skipped_images)} skipped)"
    if report.views:
        line += f" and {report.views} crops"
    height, width = report.image_size
    line += f" at {width}×{height}"
    return line if report.accuracy_only else f"{line}, judged as {report.precision}"


def detection_line(counts: DetectionCounts) -> str:
    """Describe how the detections paired up."""
    line = f"{counts.matched} matched, {counts.lost} lost, {counts.gained} gained, {counts.relabelled} relabelled"
    return f"{line}, {counts.borderline} borderline" if counts.borderline else line


def detections_legend(counts: DetectionCounts) -> str:
    """Return sentences on counts that need explaining, or an empty text."""
    if not any(astuple(counts)):
        return (
            "Neither model finds an object in these images, but all of their raw outputs were compared. To compare "
            "detections too, pass --images that show your objects."
        )
    if not counts.borderline:
        return ""
    return "Borderline ones pass the threshold or NMS in only one model, by no more than rounding explains."


def measures_legend(measures: Sequence[Measure]) -> str:
    """Return a sentence on the errors that have no tolerance, or an empty text if all have one."""
    if all(measure.tolerance is not None for measure in measures):
        return ""
    return "Rows with no tolerance do not decide. The worst error is mostly in a box that scores too low to be kept."


def detection_rows(counts: DetectionCounts) -> list[Row]:
    """Return the row that says what happened to the detections."""
    return [["detections", detection_line(counts)]]


def _map_rows(accuracy: Accuracy | None, names_size: bool = False) -> list[Row]:
    if accuracy is None:
        return []
    sizes = f", both at {format_size(accuracy.image_size_a)}" if names_size else ""
    if accuracy.image_size_a != accuracy.image_size_b:
        sizes = f", from {format_size(accuracy.image_size_a)} to {format_size(accuracy.image_size_b)}"
    return [
        [title, f"{ap.a:.3f} → {ap.b:.3f} ({round(ap.difference, 3) + 0:+.3f}){sizes}"]  # + 0 turns -0.0 into 0.0
        for title, ap in (("mAP50", accuracy.overall.map50), ("mAP50-95", accuracy.overall.map50_95))
    ]


def outcome_rows(report: Verification) -> list[Row]:
    """Return what happened to the detections and to the mAP, from A to B."""
    rows = detection_rows(report.detections.counts) if report.detections else []
    across_sizes = _map_rows(report.accuracy_at_trained_size)
    return rows + _map_rows(report.accuracy, names_size=bool(across_sizes)) + across_sizes


def recovery_outcome_rows(recovery: Recovery) -> list[Row]:
    """Return what happened to the detections and to the mAP, from the original to the recovered model."""
    return detection_rows(recovery.after.counts) + _map_rows(recovery.accuracy)


def held_out_caption(recovery: Recovery) -> str:
    """Return a sentence on the photos that a recovery's detections were counted on."""
    return f"The detections were counted on {recovery.held_out} photos that the model did not learn from."
