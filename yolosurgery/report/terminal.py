"""Each kind of report, as the terminal shows it.

A report starts with its verdict and what that covers. What happened to the detections and the mAP comes next.
Diagnostics are shown only with --verbose, or where they explain a failure.
"""

import io
import math
from collections.abc import Callable, Sequence
from functools import partial, singledispatch
from itertools import pairwise
from pathlib import PurePath
from typing import Any

from rich.console import Console

from yolosurgery.errors import format_count, format_ranges, format_size
from yolosurgery.report import history, optimization, summaries, tables
from yolosurgery.report.formatting import error, full_count, percent, short_count, size_change
from yolosurgery.report.screen import Screen
from yolosurgery.report.tables import MEASURE_HEADERS, Row, measure_rows
from yolosurgery.results import (
    Accuracy,
    Benchmark,
    Candidate,
    Change,
    Conversion,
    Document,
    Export,
    FileInfo,
    GraphInspection,
    HistoryStep,
    Inspection,
    LayerInfo,
    Merge,
    Optimization,
    Parity,
    Predictions,
    Recovery,
    RewriteStatus,
    SearchSettings,
    Timing,
    Verification,
)

_PIPED_WIDTH = 110
_MAX_SKIPPED_IMAGES = 10
_MAX_CLASSES = 5  # in a table of mAP
_MIN_SHOWN_AP_CHANGE = 5e-4
_MAX_NAMES = 100
_MAX_METADATA_LENGTH = 400
_NO_HEADERS = ["", ""]


def as_text(report: Document, encoding: str = "utf-8", like: Console | None = None, verbose: bool = False) -> str:
    """Return a report as text: with the width and the colours of `like` if that is a terminal, else as for a pipe."""
    return _capture(partial(_draw, report), encoding, like, verbose)


def candidates_as_text(candidates: Sequence[Candidate], settings: SearchSettings) -> str:
    """Return the table of `optimize`'s candidates, for a search that is still running."""
    return _capture(partial(_draw_candidates, candidates, settings), "utf-8", None, verbose=False)


def _capture(draw: Callable[[Screen], None], encoding: str, like: Console | None, verbose: bool) -> str:
    settings: dict[str, Any] = {"width": _PIPED_WIDTH, "force_terminal": False, "color_system": None}
    if like and like.is_terminal:
        colour_system = None if like.legacy_windows else like.color_system
        settings = {"width": like.width, "force_terminal": True, "color_system": colour_system}
    text = io.StringIO()
    console = Console(file=text, highlight=False, force_jupyter=False, legacy_windows=False, **settings)
    draw(Screen(console, encoding, verbose))
    return text.getvalue().strip("\n")


@singledispatch
def _draw(report: Document, screen: Screen) -> None:
    raise NotImplementedError(type(report))


def _draw_paths(screen: Screen, source: FileInfo | None, output: FileInfo | None) -> None:
    if source:
        screen.heading(" → ".join(info.path for info in (source, output) if info))


def _draw_parity(screen: Screen, title: str, parity: Parity) -> bool:
    """Draw a conversion's check as a table of diagnostics, and return whether that was shown."""
    rows = []
    for label, is_rewritten in (("rewritten blocks", True), ("other layers", False)):
        if errors := [layer.error for layer in parity.layers if layer.rewritten == is_rewritten]:
            mark = "ok" if max(errors) <= parity.layer_tolerance else "FAIL"
            rows.append([f"{label} (relative)", error(max(errors)), "", error(parity.layer_tolerance), mark])
    if parity.precision == "fp64":
        title += " (in fp64: this model amplifies fp32 rounding)"
    return screen.diagnostics([title, *MEASURE_HEADERS], rows + measure_rows(parity.outputs))


def _draw_accuracy(screen: Screen, accuracy: Accuracy | None, headers: Sequence[str], labels: Sequence[str]) -> None:
    if accuracy is None:
        return
    entries = sorted(accuracy.classes, key=lambda entry: -abs(entry.map50_95.difference))
    shown = "The classes that moved most come first."
    if not screen.is_verbose:
        entries = [entry for entry in entries[:_MAX_CLASSES] if abs(entry.map50_95.difference) >= _MIN_SHOWN_AP_CHANGE]
        shown = "These classes moved most; --verbose lists all."
    title = headers[0] + size_change(accuracy.image_size_a, accuracy.image_size_b, ", {a} → {b}")
    screen.table([title, *headers[1:]], tables.accuracy_rows(entries))
    screen.caption(shown if entries else f"No class moved by {_MIN_SHOWN_AP_CHANGE}.")
    screen.caption(f"{summaries.accuracy_caption(accuracy, labels)} It is in {' and '.join(accuracy.sources)}.")


def _change_row(change: Change) -> Row:
    def before_and_after(before: int | None, after: int | None) -> str:
        return short_count(before) if before == after else f"{short_count(before)} → {short_count(after)}"

    row = [format_ranges(change.layers), f"{change.before} → {change.after}"]
    if change.cost_before and change.cost_after:
        row.append(before_and_after(change.cost_before.parameters, change.cost_after.parameters))
        row.append(before_and_after(change.cost_before.multiply_adds, change.cost_after.multiply_adds))
    return row


def _draw_recovery(screen: Screen, recovery: Recovery) -> None:
    screen.table(_NO_HEADERS, tables.recovery_outcome_rows(recovery))
    screen.caption(tables.held_out_caption(recovery))
    screen.caption(tables.detections_legend(recovery.after.counts))
    _draw_accuracy(screen, recovery.accuracy, tables.RECOVERED_ACCURACY_HEADERS, ("the old", "the new"))
    screen.table(_NO_HEADERS, tables.recovery_rows(recovery))
    if screen.is_verbose:
        screen.table(tables.AGREEMENT_HEADERS, tables.agreement_rows(recovery))
        screen.caption(tables.AGREEMENT_LEGEND)


@_draw.register
def _draw_conversion(report: Conversion, screen: Screen) -> None:
    screen.verdict(report.verdict, summaries.conversion_summary(report))
    if report.recovery:
        _draw_recovery(screen, report.recovery)
    _draw_paths(screen, report.source, report.output)
    screen.table([">layer", "change", ">parameters", ">MACs"], map(_change_row, report.changes))
    screen.table(tables.TRANSFER_HEADERS, tables.transfer_rows(report.transfer))
    screen.table(_NO_HEADERS, tables.total_rows(report))
    if screen.is_verbose:
        screen.table(tables.WIDTH_HEADERS, tables.width_rows(report.widths))
    if screen.is_verbose and not report.recovery:
        without_tolerances = [row[:3] for row in measure_rows(report.lossy_difference)]
        screen.table(["change in the outputs", *MEASURE_HEADERS[:2]], without_tolerances)
    for title, parity in summaries.titled_parities(report):
        if _draw_parity(screen, title, parity) and (report.lossy_difference or not parity.whole_model):
            screen.caption(summaries.what_was_compared(report, parity))
    screen.notes(summaries.conversion_notes(report, _MAX_SKIPPED_IMAGES))


@_draw.register
def _draw_merge(report: Merge, screen: Screen) -> None:
    screen.verdict(report.verdict, summaries.merge_summary(report))
    output = f" → {report.output.path}" if report.output else ""
    screen.heading(" + ".join(part.source.path for part in report.sources) + output)
    screen.table(tables.MERGE_HEADERS, tables.merge_rows(report))
    for part in report.sources:
        _draw_parity(screen, f"difference from {part.source.path}", part.parity)
    screen.notes(report.notes)


def _anchor_rows(title: str, levels: list[list[float]] | None) -> list[Row]:
    rows: list[Row] = []
    for level in levels or ():
        sizes = "  ".join(f"{width:.4g}×{height:.4g}" for width, height in zip(level[::2], level[1::2], strict=False))
        rows.append(["" if rows else title, sizes])
    return rows


def _overview_rows(report: Inspection) -> list[Row]:
    names = ", ".join(report.names[:_MAX_NAMES])
    if len(report.names) > _MAX_NAMES:
        names += ", … (--json lists all)"
    rows = [
        ["likely release", report.release],
        ["task", f"{report.task}, {format_count(report.input_channels, 'input channel')}"],
        [f"classes ({len(report.names)})", names],
    ]
    if report.precision:  # a yaml has no weights
        rows.append(
            ["trained at", f"{report.trained_imgsz} px" if report.trained_imgsz else "a size that it does not record"]
        )
    weights = [*report.precision, "fused"] if report.fused else report.precision
    rows.append(["weights", ", ".join(weights) or "none"])
    rows.append(["training state", ", ".join(report.training_state) or "none"])
    if report.oldest_torch:
        rows.append(["oldest torch", report.oldest_torch])
    rows.append(["strides", ", ".join(f"{stride:g}" for stride in report.strides) or "unknown"])
    return rows + _anchor_rows("anchors (px)", report.anchors) + _anchor_rows("yaml disagrees", report.yaml_anchors)


def _layer_row(layer: LayerInfo) -> Row:
    reads_previous_layer = layer.inputs == [layer.index - 1]
    return [
        str(layer.index),
        "" if reads_previous_layer else ", ".join(map(str, layer.inputs)),
        layer.block.name if layer.stock else f"{layer.block.name} (not stock)",
        str(layer.block.channels_out or ""),
        full_count(layer.block.parameters),
        short_count(layer.multiply_adds),
    ]


def _rewrite_row(rewrite: RewriteStatus) -> Row:
    detail = rewrite.detail
    if rewrite.status == "applies":
        detail = f"{'layers' if len(rewrite.layers) > 1 else 'layer'} {format_ranges(rewrite.layers)}; {detail}"
    return [rewrite.option, rewrite.status, detail]


def _draw_history(screen: Screen, steps: Sequence[HistoryStep]) -> None:
    if steps:
        screen.table(history.HEADERS, history.rows(steps, has_whole_hashes=screen.is_verbose))
        screen.caption(history.caption(steps))


@_draw.register
def _draw_inspection(report: Inspection, screen: Screen) -> None:
    screen.line(report.source.path, "bold")
    screen.table(_NO_HEADERS, _overview_rows(report))
    _draw_history(screen, report.history)
    total = ["", "", "total, at 640 px", "", full_count(report.cost.parameters), short_count(report.cost.multiply_adds)]
    screen.table(
        [">layer", "from", "block", ">channels", ">parameters", ">MACs"], [*map(_layer_row, report.layers), total]
    )
    screen.table(["rewrite", "", ""], map(_rewrite_row, report.rewrites))
    obstacles = [
        [each.construct, format_ranges(each.layers), ", ".join(each.rejected_by), ", ".join(each.slows), each.remedy]
        for each in report.deployment
    ]
    screen.table(["in deployment", "layers", "fails in", "slows", "fixed by"], obstacles)
    if obstacles:
        screen.caption(
            "This table matters if you run those tools yourself. `yolosurgery export` makes the exact changes that "
            "its format needs. A decoded output is one in which the graph has already computed the boxes."
        )

    notes = [f"Not stock: {block}." for block in report.unknown_blocks]
    if report.unknown_blocks:
        notes.append(summaries.STOCK_LEGEND)
    if report.yaml_anchors:
        notes.append("The yaml's anchors are not the ones the model uses. In a decoder, use the model's.")
    screen.notes(notes + report.notes)


def _agreement_rows(report: Verification) -> list[Row]:
    """Return whether the metadata, the layers and the detections agree."""
    rows = tables.metadata_rows(report)
    if report.layers:
        figure = "noise from one layer" if report.precision == "int8" else "relative error"
        worst = error(max(layer.error for layer in report.layers))
        mark = "DIFFER" if report.first_divergence else "same"
        rows.append(["layers", mark, f"{len(report.layers)} compared, worst {figure} {worst}"])
    if detections := report.detections:
        mark = "ok" if detections.counts.matched else ""
        if detections.counts.changed > detections.allowed_changes:
            mark = "DIFFER"
        allowed = f"; {detections.allowed_changes} changes allowed" if detections.allowed_changes else ""
        rows.append(["detections", mark, tables.detection_line(detections.counts) + allowed])
    return rows


def _draw_outcome(screen: Screen, report: Verification) -> None:
    """Draw what happened to the detections and to the mAP."""
    screen.table(_NO_HEADERS, tables.outcome_rows(report))
    if report.detections:
        screen.caption(tables.detections_legend(report.detections.counts))
    _draw_accuracy(screen, report.accuracy, tables.ACCURACY_HEADERS, ("A", "B"))
    across_sizes = report.accuracy_at_trained_size
    if across_sizes and (screen.is_verbose or across_sizes.max_drop < math.inf):
        _draw_accuracy(screen, across_sizes, tables.ACCURACY_HEADERS, ("A", "B"))


def _draw_diagnostics(screen: Screen, report: Verification) -> None:
    if screen.diagnostics([tables.inputs_line(report), *MEASURE_HEADERS], measure_rows(report.outputs)):
        screen.caption(tables.measures_legend(report.outputs))
    were_shown = [screen.diagnostics(*table) for table in tables.statistics_tables(report.statistics)]
    if any(were_shown):
        screen.caption(tables.STATISTICS_LEGEND)
    screen.diagnostics(["", "", ""], _agreement_rows(report), mark_column=1)
    if report.detections and (screen.is_verbose or not report.passed):
        rows = [
            [PurePath(image.path).name, tables.detection_line(image.counts), error(image.score_error)]
            for image in report.detections.worst_images
        ]
        screen.table(["worst images", "", ">score error"], rows)


def _draw_models(screen: Screen, report: Verification) -> None:
    screen.heading(f"A  {tables.model_line(report.a)}")
    screen.line(f"B  {tables.model_line(report.b)}", "bold")


@_draw.register
def _draw_verification(report: Verification, screen: Screen) -> None:
    screen.verdict(report.verdict, summaries.verification_summary(report))
    _draw_models(screen, report)
    _draw_outcome(screen, report)
    screen.notes(summaries.verification_notes(report, _MAX_SKIPPED_IMAGES))
    _draw_diagnostics(screen, report)


def _operator_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


@_draw.register
def _draw_graph(report: GraphInspection, screen: Screen) -> None:
    screen.line(report.source.path, "bold")
    rows = [["format", report.format], ["precision", report.precision], ["layout", report.layout]]
    if report.opset:
        rows.append(["opset", f"{report.opset}, with IR version {report.ir_version}"])
    if report.input:
        rows.append(["made with --input", ",".join(report.input)])
    screen.table(_NO_HEADERS, [*rows, ["operators", _operator_counts(report.operators)]])
    _draw_history(screen, report.history)
    for title, tensors in (("input", report.inputs), ("output", report.outputs)):
        screen.table([title, "shape", "type", ""], tables.tensor_rows(tensors))
    metadata = [
        [key, value if screen.is_verbose or len(value) < _MAX_METADATA_LENGTH else f"{value[:_MAX_METADATA_LENGTH]} …"]
        for key, value in report.metadata.items()
    ]
    screen.table(["metadata", ""], metadata)
    screen.notes(
        report.notes
        if report.metadata
        else [*report.notes, "It has no metadata, so it records neither class names nor anchors."]
    )


def _export_rows(report: Export, is_verbose: bool) -> list[Row]:
    rows = [[name, " × ".join(map(str, shape))] for name, shape in {**report.inputs, **report.outputs}.items()]
    if report.input:
        rows.append(["takes", ", ".join(report.input)])
    if report.opset:
        rows.append(["opset", str(report.opset)])
    if report.operators and is_verbose:
        rows.append(["operators", _operator_counts(report.operators)])
    if report.companions:
        rows.append(["with", ", ".join(info.path for info in report.companions)])
    if int8 := report.quantisation:
        method = f"calibrated on {format_count(int8.images, 'image')}" if int8.images else "the weights only"
        in_floats = f", with layer {format_ranges(int8.float_layers)} in floats" if int8.float_layers else ""
        rows.append(["INT8", method + in_floats])
        if int8.agreement is None:
            rows.append(["agreement", "unknown: it finds nothing"])
        elif is_verbose or not report.passed:
            images = "held-out images" if int8.held_out else "the calibration images"
            rows.append(["agreement", f"{percent(int8.agreement)}, on {images}"])
    if side_files := [info.path for info in (report.sidecar, *report.decoders) if info]:
        rows.append(["for decoding", ", ".join(side_files)])
    if report.configs:
        rows.append(["for DeepStream", ", ".join(info.path for info in report.configs)])
    if calibration := report.calibration:
        rows.append(["calibration", f"{format_count(calibration.images, 'image')}, listed in {calibration.list_file}"])
    return rows


@_draw.register
def _draw_export(report: Export, screen: Screen) -> None:
    plan = report.toolchain
    screen.verdict(report.verdict, summaries.export_summary(report))
    if not report.passed:  # its sentences speak of A and B
        _draw_models(screen, report.verification)
    _draw_outcome(screen, report.verification)
    if report.passed:
        _draw_paths(screen, report.source, report.output)
    screen.table(_NO_HEADERS, _export_rows(report, screen.is_verbose))
    if plan:
        screen.table([f"applied for {plan.name}", "because"], [[choice.what, choice.why] for choice in plan.choices])
    screen.notes(summaries.export_notes(report, _MAX_SKIPPED_IMAGES))
    _draw_diagnostics(screen, report.verification)
    _draw_next_steps(screen, report)


def _draw_next_steps(screen: Screen, report: Export) -> None:
    plan = report.toolchain
    for number, step in enumerate(plan.next_steps if plan else (), 1):
        language = "In Python: " if step.language == "python" else ""
        screen.heading(f"{number}. {language}{step.purpose}.")
        screen.line()
        for line in step.code.split("\n"):
            screen.line(line)


def _draw_candidates(candidates: Sequence[Candidate], settings: SearchSettings, screen: Screen) -> None:
    screen.table(
        optimization.candidate_headers(settings), optimization.candidate_rows(candidates, settings, screen.is_verbose)
    )


@_draw.register
def _draw_optimization(report: Optimization, screen: Screen) -> None:
    screen.verdict(report.verdict, optimization.optimization_summary(report))
    _draw_paths(screen, report.source, report.output)
    _draw_candidates(report.candidates, report.settings, screen)
    screen.caption(optimization.method_caption(report))
    if not screen.is_verbose:
        screen.caption("A candidate is left out if another is both faster and more accurate. --verbose lists all.")
    screen.notes(optimization.optimization_notes(report, _MAX_SKIPPED_IMAGES))
    if report.commands:
        screen.heading(f"{optimization.REPRODUCTION_TITLE}:")
        for command in report.commands:
            screen.line(f"  {command}")
    if report.export:
        _draw_next_steps(screen, report.export)


@_draw.register
def _draw_predictions(report: Predictions, screen: Screen) -> None:
    screen.line(f"{report.model.path}, run at {format_size(report.image_size)}", "bold")
    if screen.is_verbose:
        screen.line(tables.model_line(report.model))
    screen.line()
    for image in report.images:
        screen.line(f"  {image.path}  {summaries.found_in(image)}")
        for detection in image.detections if screen.is_verbose else ():
            if detection.box:
                corners = ", ".join(f"{side:.0f}" for side in detection.box)
                screen.line(f"      {detection.name} {detection.score:.2f} at {corners}")
    screen.notes(summaries.prediction_notes(report, _MAX_SKIPPED_IMAGES))
    screen.line()
    screen.line(summaries.prediction_summary(report))


def _draw_timings(screen: Screen, timings: Sequence[Timing], shows_sizes: bool) -> None:
    """Draw the models that were timed together. The first is the reference for the ratios."""
    has_one_runtime = len({timing.runtime for timing in timings}) == 1
    rows: list[Row] = []
    for timing in timings:
        name = timing.model if has_one_runtime else f"{timing.model} ({timing.runtime})"
        if shows_sizes:
            name += f" at {format_size(timing.image_size)}"
        row = [name, f"{timing.median_ms:.1f} ms"]
        if screen.is_verbose:
            row.append("{:.1f}–{:.1f}".format(*timing.quartiles_ms))
        if rows:
            direction = "slower" if timing.ratio > 1 else "faster"
            row += [f"{timing.ratio:.2f}×", "{:.2f}–{:.2f}".format(*timing.ratio_interval)]
            row.append("within the noise" if timing.within_noise else direction)
        rows.append(row)
    headers = [timings[0].runtime if has_one_runtime else "", ">median"]
    if screen.is_verbose:
        headers.append(">25% to 75% of runs")
    if len(timings) > 1:
        headers += [">ratio", ">95% interval", ""]
    screen.table(headers, rows)


@_draw.register
def _draw_benchmark(report: Benchmark, screen: Screen) -> None:
    height, width = report.image_size
    device = f"the CPU, {format_count(report.threads, 'thread')}" if report.device == "cpu" else report.device
    has_one_size = all(timing.image_size == report.image_size for timing in report.timings)
    size = f" {width}×{height}" if has_one_size else ""
    screen.line(f"One{size} image on {device}; {report.rounds} interleaved rounds", "bold")
    # Each group starts with its reference, whose ratio to itself is exactly 1.
    starts = [number for number, timing in enumerate(report.timings) if timing.ratio_interval == (1, 1)]
    for start, end in pairwise([*starts, len(report.timings)]):
        _draw_timings(screen, report.timings[start:end], shows_sizes=not has_one_size)
    screen.notes(report.notes)
