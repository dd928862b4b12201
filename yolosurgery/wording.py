"""Figures and foreign text as people read them, in the terminal and on the report page alike."""

import math
import unicodedata
from itertools import groupby

from yolosurgery.results import Conversion, Cost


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


def error(value: float | None, unit: str = "") -> str:
    if value is None:
        return "–"
    if not math.isfinite(value):
        return "not finite"
    return (f"{value:.1e}" if 0 < value < 1e-3 else f"{value:.3g}") + (" px" if unit == "px" else "")


def ranges(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)


def growth(before: int | None, after: int | None) -> str:
    if before is None or after is None:
        return "unknown"
    return f"{before:,} (unchanged)" if before == after else f"{before:,} → {after:,} ({after / max(before, 1):.2f}×)"


def cost_lines(before: Cost, after: Cost) -> list[tuple[str, str]]:
    return [
        ("parameters", growth(before.parameters, after.parameters)),
        ("multiply-adds at 640 px", growth(before.multiply_adds, after.multiply_adds)),
    ]


def conversion_verdict(report: Conversion) -> tuple[str, str]:
    """A word in capitals, and the sentence that goes with it."""
    parity, in_repo = report.parity, report.repo_parity
    for check in (parity, in_repo):
        if check and not check.passed:
            return "FAIL", f"{check.failure} Nothing was written."
    if parity is None:
        return "DONE", "A yaml has no weights to compare. Its rows were read back, and build the rewritten layers."
    if any(not change.exact for change in report.changes):
        return "CHANGED", "The model computes something else now, and needs training before use."
    if parity.whole_model or (in_repo and in_repo.whole_model):
        return "PASS", "The new model computes the same" + (", in your repo's code too." if in_repo else ".")
    checked = "Each rewritten block computes the same" if report.changes else "Every layer is unchanged"
    advice = " --repo runs it in your own code." if report.unknown_blocks and report.source and not in_repo else ""
    return "PASS (blocks only)", f"{checked}. {parity.limitation}{advice}"
