"""Figures and foreign text as people read them, in the terminal and on the report page alike."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import astuple
from itertools import groupby
from typing import get_args

from yolosurgery.errors import counted, ranges, size_text
from yolosurgery.results import (
    Accuracy,
    Aspect,
    ClassAccuracy,
    Conversion,
    Cost,
    DetectionCounts,
    Export,
    LayerLoss,
    LayerTransfer,
    LayerWidths,
    MapComparison,
    Measure,
    Merge,
    ModelInfo,
    Parity,
    Recovery,
    SkippedImage,
    Statistic,
    TensorInfo,
    Transfer,
    Verification,
)
from yolosurgery.safety.files import is_yaml

STOCK_LEGEND = "Stock means as in an official YOLOv5 release. Other blocks run only in their own code: see --repo."
_NO_ORIGINAL = "There is no original model to compare with."


def printable(text: object) -> str:
    """Text from a file, with anything that could steer a terminal or reorder a line spelled out."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp") else character
        for character in str(text)
    )


def quantity(count: int | None) -> str:
    if count is None:
        return "?"
    for size, suffix in ((10**9, "G"), (10**6, "M"), (10**4, "k")):
        if count >= size:
            return f"{count / (1000 if suffix == 'k' else size):.3g}{suffix}".replace("1e+03", "1000")
    return f"{count:,}"


def in_full(count: int | None) -> str:
    return "?" if count is None else f"{count:,}"


def error(value: float | None, unit: str = "") -> str:
    if value is None:
        return "–"
    if not math.isfinite(value):
        return "no match"
    return (f"{value:.1e}" if 0 < value < 1e-3 else f"{value:.3g}") + (" px" if unit == "px" else "")


def share(value: float) -> str:
    """Rounded down, so that only what is whole shows as 100%."""
    return f"{math.floor(value * 1000 + 1e-6) / 10:.1f}%"


def growth(before: int | None, after: int | None) -> str:
    if before is None or after is None:
        return "unknown"
    return f"{before:,} (unchanged)" if before == after else f"{before:,} → {after:,} ({after / max(before, 1):.2f}×)"


def cost_lines(before: Cost, after: Cost) -> list[tuple[str, str]]:
    return [
        ("parameters", growth(before.parameters, after.parameters)),
        ("multiply-adds at 640 px", growth(before.multiply_adds, after.multiply_adds)),
    ]


def _recovery_sentences(recovery: Recovery) -> list[str]:
    if recovery.accuracy:
        change = recovery.accuracy.overall.map50_95
        found = f"Its mAP50-95 is {change.b:.3f}, against the original's {change.a:.3f}{_sizes(recovery.accuracy)}."
    else:
        estimate = recovery.estimate
        found = (
            f"With no labels, it is estimated to keep {estimate.kept:.0%} of the original's accuracy, "
            f"or as little as {estimate.at_least:.0%}."
        )
    if not recovery.shortfalls:
        return [f"This is another model, trained to imitate the original. {found}"]
    lead = f"The model computes something else now, and does not count as recovered. {found}"
    return [lead, *recovery.shortfalls, f"What would help: {'; '.join(recovery.remedies)}."]


def _sizes(accuracy: Accuracy) -> str:
    if accuracy.image_size_a == accuracy.image_size_b:
        return ""
    return f" (at {size_text(accuracy.image_size_b)} against {size_text(accuracy.image_size_a)})"


def _in_what(report: Conversion) -> str:
    after = {change.option: change.after for change in report.changes}
    images = " for gray images" if after.get("--channels") == "1" else " from the channels that it had"
    return " on the kept levels" * ("--strides" in after) + images * ("--channels" in after)


def conversion_sentences(report: Conversion) -> list[str]:
    """Return the sentences that go with the verdict."""
    parity, in_repo = report.parity, report.repo_parity
    if report.verdict == "FAIL":
        return [f"{report.failure} Nothing was written."]
    if parity is None:
        is_of_state_dict = report.transfer and not report.transfer.layers
        if is_of_state_dict and not (report.output and is_yaml(report.output.path)):
            return [f"Every tensor of the state dict is in the new file. {_NO_ORIGINAL}"]
        return ["A yaml has no weights to compare. Its rows were read back, and build the model's layers."]
    if report.recovery:
        return _recovery_sentences(report.recovery)
    if report.verdict == "CHANGED":
        return ["The model computes something else now, and needs training before use."]
    if report.verdict == "DONE":
        return [f"The changes keep what the state dict computes in this yaml. {_NO_ORIGINAL}"]
    if report.verdict == "PASS":
        where = ", in your repo's code too" if in_repo else ""
        return [f"The new model computes the same{_in_what(report)}{where}."]
    checked = "Each rewritten block computes the same" if report.changes else "Every layer is unchanged"
    advice = " --repo runs it in your own code." if report.unknown_blocks and report.source and not in_repo else ""
    return [f"{checked}. {parity.limitation}{advice}"]


def _is_lossy(report: Conversion) -> bool:
    return any(not change.exact for change in report.changes)


def checks(report: Conversion) -> list[tuple[str, Parity]]:
    """Those worth showing, each with its title."""
    own, in_repo = report.parity, report.repo_parity
    has_exact_part = not _is_lossy(report) or any(change.exact for change in report.changes) or not report.passed
    title = "added by the exact changes" if _is_lossy(report) else "difference from the old"
    found = [(title, own)] if own and has_exact_part and own != in_repo else []
    return [*found, *([("difference in your repo's code", in_repo)] if in_repo else [])]


def what_was_compared(report: Conversion, parity: Parity) -> str:
    if _is_lossy(report):
        return (
            "The new file was compared with the model as the lossy options left it. "
            "So zero here does not mean that it equals the original."
        )
    if not parity.whole_model and report.unknown_blocks:
        return (
            "Each rewritten block was run on its own, beside the one that it replaces. "
            "Any boxes here are the head's alone, from random features."
        )
    return "The whole new model was run beside the original."


def conversion_notes(report: Conversion, most: int) -> list[str]:
    was_run = report.repo_parity or report.source is None
    carried = [
        f"Not stock{'' if was_run else ', carried through unchanged'}: {line}." for line in report.unknown_blocks
    ]
    carried += [STOCK_LEGEND] * bool(carried)
    numbering = [] if report.transfer else numbering_line(report.layer_map)
    return [
        *numbering,
        *carried,
        *report.notes,
        *_skipped(report.recovery.skipped_images if report.recovery else [], most),
    ]


def numbering_line(layer_map: Sequence[Sequence[int]]) -> list[str]:
    """Empty if no layer has another number."""

    def shift(item: tuple[int, Sequence[int]]) -> object:
        return item[1][0] - item[0] if len(item[1]) == 1 else str(item[1])

    parts = []
    for kind, group in groupby(enumerate(layer_map), shift):
        olds, news = zip(*group, strict=True)
        parts += [f"{ranges(olds)} → {ranges(n for new in news for n in new) or 'removed'}"] * (kind != 0)
    return [f"Layers go by their old numbers here. In the new model: {'; '.join(parts)}."] * bool(parts)


def transfer_lines(transfer: Transfer | None) -> list[tuple[str, str]]:
    if transfer is None:
        return []
    of_old = share(transfer.kept / max(transfer.kept + transfer.dropped, 1))
    return [
        ("kept", f"{transfer.kept:,}, {of_old} of the old"),
        ("new", f"{transfer.new:,}"),
        ("dropped", f"{transfer.dropped:,}"),
    ]


def transfer_rows(transfer: Transfer | None) -> list[list[str]]:
    """Adjacent layers that are kept whole share a row."""

    def kind(layer: LayerTransfer) -> object:
        is_whole = layer.old_layer is not None and layer.new_layer is not None and not (layer.new or layer.dropped)
        return (layer.new_layer or 0) - (layer.old_layer or 0) if is_whole else layer

    rows = []
    for _, group in groupby(transfer.layers if transfer else (), kind):
        run = list(group)
        numbers = [
            ranges(n for n in side if n is not None) or "–" for side in zip(*(astuple(r)[:2] for r in run), strict=True)
        ]
        counts = [
            f"{sum(column):,}" if sum(column) else "" for column in zip(*(astuple(r)[3:] for r in run), strict=True)
        ]
        rows.append([*numbers, "kept whole" if run[1:] else run[0].name, *counts])
    return rows


def merge_rows(report: Merge) -> list[list[str]]:
    def row(name: str, classes: str, layers: str, cost: Cost) -> list[str]:
        return [name, classes, layers, in_full(cost.parameters), quantity(cost.multiply_adds)]

    rows = [
        row(
            s.source.path,
            ranges(n for n in s.classes if n is not None),
            ranges(n for new in s.layer_map[:-1] for n in new),
            s.cost,
        )
        for s in report.sources
    ]
    shared = ranges(n for s in report.sources for old in s.shared_layers for n in s.layer_map[old])
    saving = [row("saved by sharing", "", shared, report.saved)] if report.saved.parameters else []
    return [*rows, *saving, row("merged", f"{len(report.names)} in all", "", report.cost)]


def width_rows(layers: Sequence[LayerWidths]) -> list[list[str]]:
    def shown(layer: LayerWidths) -> list[str]:
        return [str(a) if a == b else f"{a} → {b}" for a, b in zip(layer.before, layer.after, strict=True)]

    return [[str(layer.layer), layer.name, *shown(layer), ""][:4] for layer in layers]


def recovery_lines(recovery: Recovery) -> list[tuple[str, str]]:
    (height, width), steps = recovery.image_size, f"{counted(recovery.steps, 'step')} of {recovery.batch}"
    work = f"the refit, then {steps}" if recovery.steps else "the refit alone"
    work += (
        f" (stopped early: {recovery.planned_steps} were planned)" if recovery.steps < recovery.planned_steps else ""
    )
    kept = {None: "the unrecovered ones, which nothing beat", 0: "the refit's"}
    return [
        ("photos", f"{recovery.photos:,} to learn from and {recovery.held_out} held out, at {width}×{height}"),
        ("training", f"{work}, on {recovery.device} in {recovery.arithmetic}"),
        ("weights kept", kept.get(recovery.best_step, f"those after step {recovery.best_step}")),
    ]


def agreement_rows(recovery: Recovery) -> list[list[str]]:
    sides = {"before recovery": recovery.before, "after recovery": recovery.after}
    return [[when, share(side.score), *map(str, astuple(side.counts)[:4])] for when, side in sides.items()]


MEASURE_HEADERS = (">worst", ">mean", ">tolerance", "")
ACCURACY_HEADERS = ("class", ">objects", ">mAP50 A", ">B", ">B − A", ">mAP50-95 A", ">B", ">B − A")

TRANSFER_HEADERS = (">old layer", ">new layer", "block", ">kept", ">new", ">dropped")
WIDTH_HEADERS = (">layer", "block", ">channels out", ">inside")
AGREEMENT_HEADERS = ("on the held-out photos", ">agreement", ">matched", ">lost", ">gained", ">relabelled")
RECOVERED_ACCURACY_HEADERS = ("class", ">objects", ">mAP50 old", ">new", ">change", ">mAP50-95 old", ">new", ">change")
AGREEMENT_LEGEND = "Agreement is the share of the two models' scores that falls on shared objects, times their overlap."


def measure_rows(measures: Sequence[Measure]) -> list[list[str]]:
    several = len({measure.subject for measure in measures}) > 1
    return [
        [
            (f"{m.subject} {m.name}" if several else m.name) + (" (relative)" if m.unit == "relative" else ""),
            *(error(value, m.unit) for value in (m.worst, m.mean, m.tolerance)),
            "FAIL" if not m.passed else "" if m.tolerance is None else "ok",
        ]
        for m in measures
    ]


STATISTICS_LEGEND = "Each figure is for the worst column, and is followed by what rounding may cause."
_ASPECTS = get_args(Aspect)
_SCOPES = {"model": "over all candidates", "head": "given the same features", "confident": "on the confident boxes"}


def statistics_tables(statistics: Sequence[Statistic]) -> list[tuple[list[str], list[list[str]]]]:
    """Headers and rows for each scope, with a row for each kind of output."""
    tables = []
    for scope, in_scope in groupby(statistics, lambda statistic: statistic.scope):
        rows = []
        for name, group in groupby(in_scope, lambda statistic: statistic.name):
            found = {statistic.aspect: statistic for statistic in group}
            unit = found["noise"].unit
            cells = [f"{abs(s.value):.2g} / {s.limit:.2g}" if (s := found.get(aspect)) else "" for aspect in _ASPECTS]
            rows.append([f"{name} ({unit})", *cells, "ok" if all(s.passed for s in found.values()) else "OVER"])
        tables.append(([_SCOPES.get(scope, f"in its {scope}"), *(f">{aspect}" for aspect in _ASPECTS), ""], rows))
    return tables


def accuracy_source(accuracy: Accuracy) -> str:
    return f"The labelled images are those in {' and '.join(accuracy.sources)}."


def size_change(accuracy: Accuracy) -> str:
    """Return "320 px → 128 px" if the models were scored at different sizes."""
    first, second = map(size_text, (accuracy.image_size_a, accuracy.image_size_b))
    return "" if first == second else f"{first} → {second}"


def accuracy_sizes(accuracy: Accuracy, labels: Sequence[str]) -> str:
    """Return a sentence on the size that each model was scored at."""
    first, second = map(size_text, (accuracy.image_size_a, accuracy.image_size_b))
    if first == second:
        return f"Both were scored at {first}."
    return f"Scored at {first} for {labels[0]}, and at {second} for {labels[1]}."


def accuracy_rows(entries: Sequence[ClassAccuracy]) -> list[list[str]]:
    def figures(both: MapComparison) -> list[str]:
        return [f"{both.a:.3f}", f"{both.b:.3f}", f"{round(both.difference, 4) + 0:+.4f}"]

    return [[entry.name, str(entry.instances), *figures(entry.map50), *figures(entry.map50_95)] for entry in entries]


def model_line(info: ModelInfo) -> str:
    has_modules = info.format in ("checkpoint", "live")
    precision = f"{info.precision} weights run in fp32" if has_modules else info.precision
    layout = f": {info.layout}" if info.layout and not has_modules else ""
    return f"{info.path} ({', '.join(filter(None, (info.detail, precision)))}){layout}"


def inputs_line(report: Verification) -> str:
    height, width = report.image_size
    skipped = f" ({len(report.skipped_images)} skipped)" if report.skipped_images else ""
    views = f" and {report.views} crops" if report.views else ""
    images = f"{counted(report.images, 'image')}{skipped}{views}"
    return f"{images} at {width}×{height}" + f", judged as {report.precision}" * (not report.accuracy_only)


def detection_line(counts: DetectionCounts) -> str:
    line = f"{counts.matched} matched, {counts.lost} lost, {counts.gained} gained, {counts.relabelled} relabelled"
    return line + (f", {counts.borderline} borderline" if counts.borderline else "")


def metadata_rows(report: Verification) -> list[list[str]]:
    return [
        [check.name, {True: "same", False: "DIFFER", None: "–"}[check.same], check.detail] for check in report.metadata
    ]


def _skipped(images: Sequence[SkippedImage], most: int) -> list[str]:
    more = [f"Skipped {len(images) - most} more; --json lists them."] if len(images) > most else []
    return [*(f"Skipped {image.path}: {image.reason}." for image in images[:most]), *more]


def verification_notes(report: Verification, most: int) -> list[str]:
    return [*report.notes, *_skipped(report.skipped_images, most)]


def export_notes(report: Export, most: int) -> list[str]:
    skipped = report.calibration.skipped_images if report.calibration else []
    return [
        *report.notes,
        *_skipped([image for image in skipped if image not in report.verification.skipped_images], most),
    ]


def costliest_sentence(losses: Sequence[LayerLoss], kept: Sequence[int]) -> list[str]:
    named = ", ".join(f"layer {loss.layer} ({loss.name}) {share(loss.agreement)}" for loss in losses)
    option = f"--float-layers {','.join(map(str, sorted([*kept, *(loss.layer for loss in losses)])))}"
    return [
        f"With one layer alone in INT8, the agreement is lowest for {named}. {option} keeps those in floats."
    ] * bool(losses)


def quantisation_advice(report: Export) -> list[str]:
    return costliest_sentence(found.costliest, found.float_layers) if (found := report.quantisation) else []


def tensor_rows(tensors: Sequence[TensorInfo]) -> list[list[str]]:
    def quantisation(tensor: TensorInfo) -> str:
        return f"scale {tensor.scale:.6g}, zero point {tensor.zero_point}" if tensor.scale else ""

    return [[t.name, " × ".join(str(side or "any") for side in t.shape), t.dtype, quantisation(t)] for t in tensors]


def cost_of_size(report: Verification) -> list[str]:
    """Return a sentence on B's mAP against A's at its trained size, if they were compared at another."""
    if not (accuracy := report.accuracy_at_trained_size):
        return []
    change = accuracy.overall.map50_95
    return [
        f"Its mAP50-95 is {change.b:.3f} at {size_text(accuracy.image_size_b)}. "
        f"The original has {change.a:.3f} at its trained size, {size_text(accuracy.image_size_a)}."
    ]


def verification_sentences(report: Verification) -> list[str]:
    """Return the sentences that go with the verdict."""
    if report.passed and report.accuracy_only and report.accuracy:
        held = (
            f"On these images, B's mAP is no more than {report.accuracy.max_drop:g} below A's{_sizes(report.accuracy)}."
        )
        return [f"{held} Nothing else was compared, and their outputs may differ."]
    if report.passed:
        claim = f"computes the same as A {report.scope}" if report.scope else "is the same model as A"
        return [f"B {claim}, within the {report.precision} tolerances shown.", *cost_of_size(report)]
    sentences = [*report.failures]
    if layer := report.first_divergence:
        in_b = f", layer {layer.other_layer} in B" if layer.other_layer != layer.layer else ""
        sentences.append(f"The first layer that diverges is layer {layer.layer} ({layer.name}){in_b}.")
    return [*sentences, *([f"Likely cause: {report.likely_cause}"] if report.likely_cause else [])]
