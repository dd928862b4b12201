"""Reports in the terminal. Every string passes through `_text`, so a file's words stay words."""

import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from functools import singledispatch
from itertools import pairwise
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from yolosurgery.errors import counted, ranges, size_text
from yolosurgery.report import wording
from yolosurgery.report.encodings import in_encoding
from yolosurgery.report.wording import MEASURE_HEADERS, error, measure_rows, quantity
from yolosurgery.results import (
    Accuracy,
    Benchmark,
    Change,
    Conversion,
    Document,
    Export,
    GraphInspection,
    Inspection,
    Merge,
    Parity,
    Verification,
)

_COLOURS = {"PASS": "green", "DONE": "green", "FAIL": "red"}
_PIPED_WIDTH = 110


def _text(value: object, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(wording.printable(value), style)


class Screen:
    def __init__(self, console: Console, encoding: str) -> None:
        self.console, self._encoding = console, encoding

    def _fitting(self, value: object, style: str = "") -> Text:
        """Before the layout, since a stand-in for a sign may be wider."""
        return _text(value if isinstance(value, Text) else in_encoding(str(value), self._encoding), style)

    def line(self, value: object = "", style: str = "") -> None:
        self.console.print(self._fitting(value, style), soft_wrap=True)

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """A header that starts with '>' marks a right-aligned column. With no header text, none is shown."""
        table = Table(box=None, pad_edge=False, show_header=any(headers), header_style="dim")
        for header in headers:
            title = self._fitting(header.lstrip(">"))
            table.add_column(title, justify="right" if header[:1] == ">" else "left", overflow="fold")
        for row in rows:
            table.add_row(*map(self._fitting, row))
        if table.row_count:
            self.line()
            for line in self.console.render_lines(Padding(table, (0, 0, 0, 2), expand=False), pad=False):
                text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
                text.rstrip()
                self.line(text)

    def notes(self, lines: Iterable[str]) -> None:
        self.table(["", ""], [("•", line) for line in lines])

    def verdict(self, word: str, sentence: str, *more: str) -> None:
        self.line()
        self.line(
            _text(word, f"bold {_COLOURS.get(word, 'yellow')}") + self._fitting(f"  {sentence}", "not bold default")
        )
        for line in more:
            self.line(" " * (len(word) + 2) + line)


def _marked(rows: Iterable[Sequence[str]], column: int = -1) -> list[list[object]]:
    """The rows, with the word in one column coloured."""
    marked: list[list[object]] = [list(row) for row in rows]
    for row in marked:
        row[column] = _text(row[column], "bold red" if str(row[column]).isupper() else "green")
    return marked


def _show_parity(screen: Screen, title: str, parity: Parity) -> None:
    rows = []
    for label, rewritten in (("rewritten blocks", True), ("other layers", False)):
        if errors := [layer.error for layer in parity.layers if layer.rewritten == rewritten]:
            mark = "ok" if max(errors) <= parity.layer_tolerance else "FAIL"
            rows.append([f"{label} (relative)", error(max(errors)), "", error(parity.layer_tolerance), mark])
    title += " (in fp64: fp32 rounding swamps this model)" if parity.precision == "fp64" else ""
    screen.table([title, *MEASURE_HEADERS], _marked(rows + measure_rows(parity.outputs)))


def _show_accuracy(screen: Screen, accuracy: Accuracy | None, headers: Sequence[str], labels: Sequence[str]) -> None:
    if accuracy:
        moved = [entry for entry in accuracy.classes if abs(entry.map50_95.difference) >= 5e-4]
        most = sorted(moved, key=lambda entry: -abs(entry.map50_95.difference))[:5]
        sizes = wording.size_change(accuracy)
        title = f"class, {sizes}" if sizes else headers[0]
        screen.table([title, *headers[1:]], wording.accuracy_rows([accuracy.overall, *most]))
        allowed = f"A drop of {accuracy.max_drop:g} is allowed. " if accuracy.max_drop < math.inf else ""
        listed = "The classes that moved most are shown" if most else "No class moved by 0.0005"
        screen.line(f"  {allowed}{listed}; --json and --report list all.", "dim")
        screen.line(f"  {wording.accuracy_sizes(accuracy, labels)} {wording.accuracy_source(accuracy)}", "dim")


def _change_row(change: Change) -> list[str]:
    def pair(before: int | None, after: int | None) -> str:
        return quantity(before) if before == after else f"{quantity(before)} → {quantity(after)}"

    old, new = change.cost_before, change.cost_after
    figures = [pair(old.parameters, new.parameters), pair(old.multiply_adds, new.multiply_adds)] if old and new else []
    return [ranges(change.layers), f"{change.before} → {change.after}", *figures]


@singledispatch
def _draw(report: Document, screen: Screen) -> None:
    raise NotImplementedError(type(report))


def as_text(report: Document, encoding: str = "utf-8", like: Console | None = None) -> str:
    """With the width and the colours of the terminal that it is `like`, or else as for a pipe."""
    text, is_terminal = io.StringIO(), bool(like and like.is_terminal)
    colours: Any = like.color_system if like and is_terminal and not like.legacy_windows else None
    width = like.width if like and is_terminal else _PIPED_WIDTH
    settings: dict[str, Any] = {"highlight": False, "force_jupyter": False, "legacy_windows": False}
    console = Console(file=text, width=width, force_terminal=is_terminal, color_system=colours, **settings)
    _draw(report, Screen(console, encoding))
    return text.getvalue().strip("\n")


@_draw.register
def _conversion(report: Conversion, screen: Screen) -> None:
    screen.line(" → ".join(info.path for info in (report.source, report.output) if info), "bold")
    screen.table([">layer", "change", ">parameters", ">multiply-adds"], map(_change_row, report.changes))
    screen.table(wording.TRANSFER_HEADERS, wording.transfer_rows(report.transfer))
    totals = wording.cost_lines(report.cost_before, report.cost_after) + wording.transfer_lines(report.transfer)
    screen.table(["", ""], totals)
    screen.table(wording.WIDTH_HEADERS, wording.width_rows(report.widths))
    if recovery := report.recovery:
        screen.table(["", ""], wording.recovery_lines(recovery))
        screen.table(wording.AGREEMENT_HEADERS, wording.agreement_rows(recovery))
        screen.line(f"  {wording.AGREEMENT_LEGEND}", "dim")
        _show_accuracy(screen, recovery.accuracy, wording.RECOVERED_ACCURACY_HEADERS, ("the old", "the new"))
    else:
        moved = [row[:3] for row in measure_rows(report.lossy_difference)]
        screen.table(["change in the outputs", *MEASURE_HEADERS[:2]], moved)
    for title, parity in wording.checks(report):
        _show_parity(screen, title, parity)
        if (parity.layers or parity.outputs) and (report.lossy_difference or not parity.whole_model):
            screen.line(f"  {wording.what_was_compared(report, parity)}", "dim")
    screen.notes(wording.conversion_notes(report, most=10))
    screen.verdict(report.verdict, *wording.conversion_sentences(report))


@_draw.register
def _merge(report: Merge, screen: Screen) -> None:
    output = f" → {report.output.path}" if report.output else ""
    screen.line(" + ".join(part.source.path for part in report.sources) + output, "bold")
    screen.table(
        ["model", "its new classes", "its new layers", ">parameters", ">multiply-adds"], wording.merge_rows(report)
    )
    for part in report.sources:
        _show_parity(screen, f"difference from {part.source.path}", part.parity)
    screen.notes(report.notes)
    if report.passed:
        screen.verdict("PASS", "The merged model gives each model's boxes and scores, on that model's anchors.")
    else:
        screen.verdict("FAIL", f"{report.failure} Nothing was written.")


def _anchors(levels: list[list[float]]) -> list[str]:
    return ["  ".join(f"{w:.4g}×{h:.4g}" for w, h in zip(level[::2], level[1::2], strict=False)) for level in levels]


@_draw.register
def _inspection(report: Inspection, screen: Screen) -> None:
    screen.line(report.source.path, "bold")
    weights = ", ".join([*report.precision, *(["fused"] if report.fused else [])])
    shown = ", ".join(report.names[:100]) + (", … (--json lists all)" if len(report.names) > 100 else "")
    trained_at = f"{report.trained_imgsz} px" if report.trained_imgsz else "a size that it does not record"
    metadata: list[tuple[str, object]] = [
        ("likely release", report.release),
        ("task", f"{report.task}, {counted(report.input_channels, 'input channel')}"),
        (f"classes ({len(report.names)})", shown),
        *([("trained at", trained_at)] if report.precision else []),
        ("weights", weights or "none"),
        ("training state", ", ".join(report.training_state) or "none"),
        *([("oldest torch", report.oldest_torch)] if report.oldest_torch else []),
        ("strides", ", ".join(f"{stride:g}" for stride in report.strides) or "unknown"),
    ]
    for label, levels in (("anchors (px)", report.anchors), ("yaml disagrees", report.yaml_anchors)):
        metadata += [("" if number else label, line) for number, line in enumerate(_anchors(levels or []))]
    screen.table(["", ""], metadata)

    rows = [
        [
            layer.index,
            "" if layer.inputs == [layer.index - 1] else ", ".join(map(str, layer.inputs)),
            layer.block.name + ("" if layer.stock else " (not stock)"),
            layer.block.channels_out or "",
            wording.in_full(layer.block.parameters),
            quantity(layer.multiply_adds),
        ]
        for layer in report.layers
    ]
    totals = [wording.in_full(report.cost.parameters), quantity(report.cost.multiply_adds)]
    rows.append(["", "", "total, at 640 px", "", *totals])
    screen.table([">layer", "from", "block", ">channels", ">parameters", ">multiply-adds"], rows)

    def detail(status: str, layers: list[int], text: str) -> str:
        return f"{'layers' if len(layers) > 1 else 'layer'} {ranges(layers)}; {text}" if status == "applies" else text

    screen.table(
        ["rewrite", "", ""], [(r.option, r.status, detail(r.status, r.layers, r.detail)) for r in report.rewrites]
    )
    screen.table(
        ["in deployment", "layers", "fails in", "slows", "removed by"],
        [
            (o.construct, ranges(o.layers), ", ".join(o.rejected_by), ", ".join(o.slows), o.remedy)
            for o in report.deployment
        ],
    )
    stale = ["The yaml's anchors are not the ones the model uses. Copy the live ones."] if report.yaml_anchors else []
    legend = [wording.STOCK_LEGEND] * bool(report.unknown_blocks)
    screen.notes([*(f"Not stock: {line}." for line in report.unknown_blocks), *legend, *stale, *report.notes])


def _show_findings(screen: Screen, report: Verification, more_notes: Sequence[str] = ()) -> None:
    if report.accuracy_only:
        screen.table([""], [[wording.inputs_line(report)]])
    screen.table([wording.inputs_line(report), *MEASURE_HEADERS], _marked(measure_rows(report.outputs)))
    for headers, rows in wording.statistics_tables(report.statistics):
        screen.table(headers, _marked(rows))
    if report.statistics:
        screen.line(f"  {wording.STATISTICS_LEGEND}", "dim")
    rows = wording.metadata_rows(report)
    if report.layers:
        measure = "noise from one layer" if report.precision == "int8" else "relative error"
        worst = f"{len(report.layers)} compared, worst {measure} {error(max(n.error for n in report.layers))}"
        rows.append(["layers", "DIFFER" if report.first_divergence else "same", worst])
    if found := report.detections:
        mark = "DIFFER" if found.counts.changed > found.allowed_changes else "ok" if found.counts.matched else ""
        allowed = f"; {found.allowed_changes} changes allowed" if found.allowed_changes else ""
        rows.append(["detections", mark, wording.detection_line(found.counts) + allowed])
    screen.table(["", "", ""], _marked(rows, 1))
    if found and (found.counts.changed or not report.passed):
        rows = [[i.path, wording.detection_line(i.counts), error(i.score_error)] for i in found.worst_images]
        screen.table(["worst images", "", ">score error"], rows)
    for accuracy in (report.accuracy, report.accuracy_at_trained_size):
        _show_accuracy(screen, accuracy, wording.ACCURACY_HEADERS, "AB")
    screen.notes([*wording.verification_notes(report, most=10), *more_notes])


@_draw.register
def _verification(report: Verification, screen: Screen) -> None:
    screen.line(f"A  {wording.model_line(report.a)}", "bold")
    screen.line(f"B  {wording.model_line(report.b)}", "bold")
    _show_findings(screen, report)
    screen.verdict(report.verdict, *wording.verification_sentences(report))


def _operators(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


@_draw.register
def _graph(report: GraphInspection, screen: Screen) -> None:
    screen.line(report.source.path, "bold")
    metadata = [("format", report.format), ("precision", report.precision), ("layout", report.layout)]
    metadata += [("opset", f"{report.opset}, with IR version {report.ir_version}")] if report.opset else []
    metadata += [("made with --input", ",".join(report.input))] if report.input else []
    screen.table(["", ""], [*metadata, ("operators", _operators(report.operators))])
    for title, tensors in (("input", report.inputs), ("output", report.outputs)):
        screen.table([title, "shape", "type", ""], wording.tensor_rows(tensors))
    shortened = [(key, value if len(value) < 400 else f"{value[:400]} …") for key, value in report.metadata.items()]
    screen.table(["metadata", ""], shortened)
    screen.notes(report.notes if report.metadata else [*report.notes, "It has no metadata: no names, and no anchors."])


def _export_rows(report: Export) -> list[tuple[str, str]]:
    rows = [(name, " × ".join(map(str, shape))) for name, shape in {**report.inputs, **report.outputs}.items()]
    rows += [("takes", ", ".join(report.input))] if report.input else []
    rows.append((f"opset {report.opset}", _operators(report.operators)))
    if quantised := report.quantisation:
        kept = f"layer {ranges(quantised.float_layers)} and the head" if quantised.float_layers else "the head"
        rows.append(("INT8", f"calibrated on {counted(quantised.images, 'image')}, with {kept} in floats"))
        agreement = "unknown: it finds nothing" if quantised.agreement is None else wording.share(quantised.agreement)
        where = "on held-out images" if quantised.held_out else "on the calibration images"
        rows.append(("agreement", agreement if quantised.agreement is None else f"{agreement}, {where}"))
    if beside := [info.path for info in (report.sidecar, *report.decoders) if info]:
        rows.append(("for decoding", ", ".join(beside)))
    if written := report.calibration:
        rows.append(("calibration", f"{counted(written.images, 'image')}, listed in {written.list_file}"))
    return rows


@_draw.register
def _export(report: Export, screen: Screen) -> None:
    plan = report.toolchain
    screen.line(" → ".join(info.path for info in (report.source, report.output) if info), "bold")
    screen.table([f"--for {plan.name}" if plan else "", "because"], map(astuple, plan.choices if plan else ()))
    screen.table(["", ""], _export_rows(report))
    _show_findings(screen, report.verification, wording.export_notes(report, most=10))
    if not report.passed:
        costliest = wording.quantisation_advice(report)
        screen.verdict("FAIL", *wording.verification_sentences(report.verification), *costliest, "Nothing was written.")
        return
    rounding = "" if report.verification.precision == "fp32" else f" but for {report.verification.precision} rounding"
    scope = f" {report.verification.scope}" if report.verification.scope else ""
    claim = f"The graph computes the same as the checkpoint{scope}{rounding}, on ONNX Runtime."
    screen.verdict(report.verdict, claim, *wording.cost_of_size(report.verification))
    for number, step in enumerate(plan.next_steps if plan else (), 1):
        screen.line()
        screen.line(f"{number}. {'In Python: ' * (step.language == 'python')}{step.purpose}.", "bold")
        screen.line()
        for line in step.code.split("\n"):
            screen.line(line)


@_draw.register
def _benchmark(report: Benchmark, screen: Screen) -> None:
    height, width = report.image_size
    where = f"the CPU, {counted(report.threads, 'thread')}" if report.device == "cpu" else report.device
    is_one_size = all(timing.image_size == report.image_size for timing in report.timings)
    size = f" {width}×{height}" if is_one_size else ""
    screen.line(f"One{size} image on {where}; {report.rounds} interleaved rounds", "bold")
    starts = [number for number, timing in enumerate(report.timings) if timing.ratio_interval == (1, 1)]  # references
    for start, end in pairwise([*starts, len(report.timings)]):
        rows, runtime = [], ", ".join(dict.fromkeys(timing.runtime for timing in report.timings[start:end]))
        for position, timing in enumerate(report.timings[start:end]):
            name = timing.model if timing.runtime == runtime else f"{timing.model} ({timing.runtime})"
            name += "" if is_one_size else f" at {size_text(timing.image_size)}"
            rows.append([name, f"{timing.median_ms:.1f} ms", "{:.1f}–{:.1f}".format(*timing.quartiles_ms)])
            if position:
                finding = "within the noise" if timing.within_noise else "slower" if timing.ratio > 1 else "faster"
                rows[-1] += [f"{timing.ratio:.2f}×", "{:.2f}–{:.2f}".format(*timing.ratio_interval), finding]
        screen.table(
            [runtime * ("," not in runtime), ">median", ">25% to 75% of runs", ">ratio", ">95% interval", ""][
                : len(rows[-1])
            ],
            rows,
        )
    screen.notes(report.notes)
