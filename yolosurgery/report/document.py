"""The page's sections, in the order that a reader needs them: the verdict first."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yolosurgery.parity.comparison import Comparison
from yolosurgery.report import drawings, wording
from yolosurgery.report.markup import Markup, table, tag
from yolosurgery.report.stem import stem_section
from yolosurgery.results import (
    Accuracy,
    Change,
    Conversion,
    FileInfo,
    LayerError,
    Measure,
    ModelInfo,
    Statistic,
    Verification,
)
from yolosurgery.safety import files
from yolosurgery.version import __version__

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def _section(title: str, *content: Any) -> Markup | None:
    return tag("section", tag("h2", title), content) if any(content) else None


def _document(word: str, sentences: Sequence[str], sections: Sequence[Markup | None]) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", f"{word} · yolosurgery"),
        tag("style", Markup(Path(__file__).with_name("style.css").read_text(encoding="utf-8"))),
    )
    verdict = tag(
        "header", tag("h1", word), [tag("p", sentence) for sentence in sentences], class_=word.lower().replace(" ", "-")
    )
    body = tag("body", verdict, sections, tag("footer", f"Made by yolosurgery {__version__}"))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _file_row(label: str, info: FileInfo | ModelInfo) -> list[Any]:
    description = wording.model_line(info) if isinstance(info, ModelInfo) else info.path
    return [label, [tag("div", description), tag("code", f"SHA-256 {info.sha256}") if info.sha256 else None]]


def _mark(text: str) -> Markup:
    return tag("span", text, class_="bad" if text.isupper() else "ok" if text in ("ok", "same") else "hint")


def _measures(measures: Sequence[Measure]) -> Markup | None:
    rows = [[*row[:-1], _mark(row[-1])] for row in wording.measure_rows(measures)]
    return table(["", *wording.MEASURE_HEADERS], rows) if rows else None


def _statistics(statistics: Sequence[Statistic]) -> Markup | None:
    tables = [
        table(headers, [[*row[:-1], _mark(row[-1])] for row in rows])
        for headers, rows in wording.statistics_tables(statistics)
    ]
    legend = tag("p", wording.STATISTICS_LEGEND, class_="hint") if tables else None
    return _section("Over all candidates", legend, *tables)


def _notes(lines: Sequence[str]) -> Markup | None:
    return tag("ul", [tag("li", line) for line in lines]) if lines else None


def _changes(changes: Sequence[Change]) -> Markup | None:
    def row(change: Change) -> Markup:
        drawn = (
            drawings.blocks(change.blocks_before, "before"),
            tag("span", "→"),
            drawings.blocks(change.blocks_after, "after"),
        )
        content = drawn if change.blocks_before else f"{change.before} → {change.after}"
        return tag(
            "div", tag("span", f"layer {wording.ranges(change.layers)}", class_="hint"), content, class_="change"
        )

    return _section("Rewritten blocks", [row(change) for change in changes])


def _layers(layers: Sequence[LayerError], tolerance: float | None, is_in_step: bool = False) -> Markup | None:
    if not layers or tolerance is None:
        return None
    legend = "The largest difference at each layer, as a share of its largest value. Rewritten layers are blue."
    if is_in_step:
        legend = "The noise that each layer adds when both models give it the same input, as a share of its spread."
    return _section("Error by layer", tag("p", legend, class_="hint"), drawings.error_by_layer(layers, tolerance))


def _detections(comparison: Comparison | None, labels: tuple[str, str]) -> Markup | None:
    if comparison is None or comparison.pair is None or comparison.counts is None:
        return None
    a, b = comparison.pair.a.names, comparison.pair.b.names
    content: list[Any] = [tag("p", f"{wording.detection_line(comparison.counts)}. The worst images:")]
    for sample in comparison.worst:
        if sample.pairing:
            sides = zip(sample.pairing.boxes, (a or b or [], b or a or []), labels, strict=True)
            figures = [
                tag("figure", drawings.detections(sample.picture.rgb, boxes, names), tag("figcaption", label))
                for boxes, names, label in sides
            ]
            title = f"{Path(sample.result.path).name}: {wording.detection_line(sample.result.counts)}"
            content += [tag("h3", title), tag("div", figures, class_="pair")]
    return _section("Detections", content)


def _accuracy(accuracy: Accuracy | None) -> Markup | None:
    if accuracy is None:
        return None
    entries = [accuracy.overall, *sorted(accuracy.classes, key=lambda entry: entry.map50_95.difference)]
    rows = [
        [*wording.accuracy_row(entry), drawings.paired_bars(entry.map50_95.a, entry.map50_95.b)] for entry in entries
    ]
    legend = tag("p", "The classes that lose most come first. Bars show mAP50-95: A in gray, B in blue.", class_="hint")
    source = tag("p", wording.accuracy_source(accuracy))
    return _section("mAP by class", source, legend, table([*wording.ACCURACY_HEADERS, ""], rows))


def conversion_page(report: Conversion, networks: tuple[Any, Any], comparison: Comparison | None) -> str:
    """`networks` is the model before and after; `comparison` has their detections, if they could be run."""
    word, sentence = wording.conversion_verdict(report)
    named = [_file_row(label, info) for label, info in (("old", report.source), ("new", report.output)) if info]
    checks = [("Parity", report.parity), ("Parity in your repo's code", report.repo_parity)]
    charted = report.repo_parity or report.parity
    sections = [
        table(["", ""], [*named, *wording.cost_lines(report.cost_before, report.cost_after)]),
        _notes(wording.conversion_notes(report)),
        _changes(report.changes),
        _section("Change in the outputs", _measures(report.lossy_difference)),
        *(
            _section(
                title, tag("p", f"On {check.inputs}, in {check.precision}.", class_="hint"), _measures(check.outputs)
            )
            for title, check in checks
            if check and check.outputs
        ),
        _layers(charted.layers, charted.layer_tolerance) if charted else None,
        stem_section(*networks),
        _detections(comparison, ("old", "new")),
    ]
    return _document(word, [sentence], sections)


def verification_page(report: Verification, comparison: Comparison) -> str:
    word, sentences = wording.verification_verdict(report)
    metadata = [[name, _mark(state), detail] for name, state, detail in wording.metadata_rows(report)]
    sections = [
        table(["", ""], [_file_row("A", report.a), _file_row("B", report.b), ["inputs", wording.inputs_line(report)]]),
        _notes(wording.verification_notes(report, most=100)),
        _section("Outputs and metadata", _measures(report.outputs), table(["", "", ""], metadata)),
        _statistics(report.statistics),
        _changes(report.changes),
        _layers(report.layers, report.layer_tolerance, is_in_step=report.precision == "int8"),
        stem_section(comparison.a.network, comparison.b.network),
        _detections(comparison, ("A", "B")),
        _accuracy(report.accuracy),
    ]
    return _document(word, sentences, sections)


def write_page(path: files.PathLike, page: str, force: bool) -> None:
    with files.staged(path, force) as temporary:
        temporary.write_text(page, encoding="utf-8")
