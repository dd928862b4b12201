"""The tables, the sentences and the plot of `optimize`, for the terminal and the page alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from yolosurgery.errors import format_count, format_size
from yolosurgery.parity.metrics.estimated_map import ESTIMATE_ERROR
from yolosurgery.report import summaries
from yolosurgery.report.findings import sentence
from yolosurgery.report.tables import Row
from yolosurgery.results import Candidate, Optimization, SearchSettings

REPRODUCTION_TITLE = "The same file can be made again with"
_RUNTIME_TITLES = {
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "opencv": "OpenCV",
    "litert": "LiteRT",
    "ncnn": "ncnn",
    "coreml": "Core ML",
}
_MAX_TICKS = 7


def _change(drop: float) -> str:
    return f"{round(-drop, 3) + 0:+.3f}"  # + 0 turns -0.0 into 0.0


def _cost(cost: float, settings: SearchSettings) -> str:
    if settings.runtime:
        return f"{cost:.1f} ms"
    return f"{cost:,.0f}" if cost >= 1000 else f"{cost:.3g}"


def metric_title(settings: SearchSettings) -> str:
    """Return the name of the accuracy, which says if it is an estimate."""
    return f"estimated {settings.metric}" if settings.is_estimate else settings.metric


def candidate_headers(settings: SearchSettings) -> list[str]:
    """Return the headers for `candidate_rows`."""
    timing = [">time", ">speed-up", ">95% interval"] if settings.runtime else [">cost", ">speed-up"]
    metric = settings.metric.removesuffix(" accuracy")
    return ["candidate", *timing, f">{'est. ' if settings.is_estimate else ''}{metric}", ">change", ">file", ""]


def candidate_rows(candidates: Sequence[Candidate], settings: SearchSettings, shows_all: bool = False) -> list[Row]:
    """Return a row for the baseline, which comes first, and for each candidate that is worth having."""
    rows: list[Row] = []
    for candidate in candidates:
        is_baseline = not rows
        if not (is_baseline or shows_all or candidate.is_worth_having):
            continue
        marks = {"baseline": is_baseline, "chosen": candidate.is_chosen, "rejected": bool(candidate.rejection)}
        row = [candidate.description, _cost(candidate.cost, settings), f"{candidate.speedup:.2f}×"]
        if settings.runtime:
            row.append("" if is_baseline else "{:.2f}–{:.2f}".format(*candidate.speedup_interval))
        row += [f"{candidate.accuracy:.3f}", _change(candidate.drop), f"{candidate.file_bytes / 1e6:.1f} MB"]
        rows.append([*row, next((mark for mark, applies in marks.items() if applies), "")])
    return rows


def class_rows(report: Optimization) -> list[Row]:
    """Return each class's accuracy before and after, with the largest loss first."""
    return [
        [each.name, str(each.instances), f"{each.before:.3f}", f"{each.after:.3f}", _change(each.before - each.after)]
        for each in sorted(report.classes, key=lambda each: each.after - each.before)
    ]


def _where(settings: SearchSettings) -> str:
    if settings.runtime is None:
        return "by your cost function"
    return f"in {_RUNTIME_TITLES[settings.runtime]} on {format_count(settings.threads, 'thread')} of this machine"


def method_caption(report: Optimization) -> str:
    """Return sentences on how the candidates were measured."""
    settings = report.settings
    candidates = format_count(len(report.candidates) - 1, "candidate")
    sentences = [
        f"The search scored {candidates} in {report.seconds:.0f} s.",
        f"Speed was measured {_where(settings)}.",
    ]
    if settings.runtime and settings.goal_speedup:
        sentences.append("A candidate is fast enough only if the low end of its interval is.")
    images = f"{settings.selection_images} images"
    if settings.metric == "top-1 accuracy":
        sentences.append(f"Accuracy was estimated on {images}, with the original's answers as their labels.")
    elif settings.is_estimate:
        sentences.append(f"Accuracy was estimated on {images}, with the original's detections as pseudo-labels.")
        sentences.append("Go by the change, since the estimated mAP itself is only a rough guide to the real one.")
    else:
        sentences.append(f"Accuracy was measured on {images} with their labels.")
    return " ".join(sentences)


def optimization_notes(report: Optimization, most: int) -> list[str]:
    """Return the notes, with the candidates that would have done but were rejected, and at most `most` images."""
    notes = []
    if report.stopped_by == "time":
        notes.append(f"The search ended at its limit of {report.settings.minutes:g} minutes. More --minutes may help.")
    elif report.stopped_by == "interrupt":
        notes.append("The search was interrupted.")
    chosen = next((candidate for candidate in report.candidates if candidate.is_chosen), None)
    rejected: dict[str, str] = {}
    for candidate in report.candidates:
        is_fast = candidate.speedup >= (report.settings.goal_speedup or (chosen.speedup if chosen else 1))
        is_accurate = chosen is None or candidate.drop <= (report.settings.goal_max_map_drop or chosen.drop)
        if candidate.rejection and is_fast and is_accurate:
            rejected.setdefault(candidate.rejection, candidate.description)
    notes += [f"Rejected {description}. {reason}" for reason, description in list(rejected.items())[:3]]
    if report.result and report.settings.is_estimate:
        notes.append(f"The real loss can differ from the estimate by {ESTIMATE_ERROR}.")
        if report.settings.metric == "mAP50-95":
            notes[-1] += " `yolosurgery verify OLD NEW --data data.yaml --accuracy-only` measures it with labels."
    if report.result:
        notes.append("Go by the figures at the top, which are the written file's. The table only compares candidates.")
    if report.checkpoint:
        notes.append(f"{report.checkpoint.path} is the changed checkpoint that the file was exported from.")
    if report.image_list:
        notes.append(f"{report.image_list.path} lists the photos that calibration and training could draw on.")
    export_notes = report.export.notes if report.export else []
    return [*notes, *report.notes, *export_notes, *summaries.skipped_notes(report.skipped_images, most)]


def optimization_summary(report: Optimization) -> list[str]:
    """Return the sentences that go with the verdict."""
    settings = report.settings
    loses = "is estimated to lose" if settings.is_estimate else "loses"
    if report.result is None:
        summary = [f"{sentence(report.findings[0])} {summaries.NOTHING_WRITTEN}"]
        if report.stopped_by:
            summary.append("The search ended early, so a longer one may still find one.")
        if nearest := report.nearest:
            summary.append(
                f"The nearest is {nearest.description}: it is {math.floor(nearest.speedup_interval[0] * 100) / 100:g}× "
                f"as fast, and {loses} {max(nearest.drop, 0):.3f} of {settings.metric}."
            )
        return summary

    assert report.export and report.output
    result = report.result
    low, high = result.speedup_interval
    interval = f" ({low:.2f}–{high:.2f})" if settings.runtime else ""
    before = result.accuracy + result.drop
    if settings.is_estimate and result.drop < -ESTIMATE_ERROR:
        change = f"It is estimated to gain {-result.drop:.3f} of {settings.metric}"
    elif settings.is_estimate:
        change = f"It is estimated to lose {max(result.drop, 0):.3f} of {settings.metric}"
    else:
        change = f"Its {settings.metric} is {result.accuracy:.3f} against {before:.3f} ({_change(result.drop)})"
    return [
        f"{report.output.path} is {result.speedup:.2f}×{interval} as fast as the baseline, {_where(settings)}.",
        f"{change}, on {settings.report_images} images that were kept apart from those of the table.",
        f"It takes images of {format_size(result.image_size)}. At that size, it was verified against "
        f"{'the changed checkpoint' if report.checkpoint else report.export.source.path}: {report.export.verdict}.",
    ]


class LinearAxis:
    """An axis with round ticks that covers some values, from the SVG coordinate `start` to `end`."""

    def __init__(self, values: Sequence[float], start: float, end: float, least_span: float) -> None:
        span = max(max(values) - min(values), least_span)
        power = 10 ** math.floor(math.log10(span / _MAX_TICKS))
        step = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= _MAX_TICKS)
        first = math.floor(min(values) / step)
        last = max(math.ceil(max(values) / step), first + 1)
        self.ticks = [round(step * index, 10) for index in range(first, last + 1)]
        self._start = start
        self._end = end

    def at(self, value: float) -> float:
        """Return the SVG coordinate of a value."""
        return self._start + (self._end - self._start) * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


class Plot(NamedTuple):
    """The geometry of the plot of accuracy against time."""

    x: LinearAxis
    y: LinearAxis
    points: list[tuple[float, float, Candidate]]  # with the baseline first
    goal_x: float | None
    goal_y: float | None


def plot(report: Optimization, left: float, right: float, bottom: float, top: float) -> Plot:
    """Place the candidates and the goal within the given SVG coordinates."""
    baseline = report.candidates[0]
    settings = report.settings
    goal_time = baseline.cost / settings.goal_speedup if settings.goal_speedup else None
    max_drop = settings.goal_max_map_drop
    goal_accuracy = None if max_drop is None else baseline.accuracy + baseline.drop - max_drop
    times = [candidate.cost for candidate in report.candidates]
    accuracies = [candidate.accuracy for candidate in report.candidates]
    x = LinearAxis([0, *times], left, right, least_span=0)
    y = LinearAxis([*accuracies, goal_accuracy or baseline.accuracy], bottom, top, least_span=0.01)
    points = [(x.at(time), y.at(each.accuracy), each) for time, each in zip(times, report.candidates, strict=True)]
    return Plot(x, y, points, x.at(goal_time) if goal_time else None, y.at(goal_accuracy) if goal_accuracy else None)
