"""Single values as text, for the terminal and the HTML page alike."""

import math
import unicodedata
from collections.abc import Sequence

from yolosurgery.errors import format_size

_UNPRINTABLE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")


def printable(text: object) -> str:
    """Escape every character that could steer a terminal or reorder a line. Use it on any text from a file."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in _UNPRINTABLE_CATEGORIES else character
        for character in str(text)
    )


def short_count(count: int | None) -> str:
    """Format a count to three digits, such as 7.23M."""
    if count is None:
        return "?"
    if count < 10_000:
        return f"{count:,}"
    unit, suffix = next(pair for pair in ((10**9, "G"), (10**6, "M"), (10**3, "k")) if count >= pair[0])
    return f"{float(f'{count / unit:.3g}'):g}{suffix}"


def full_count(count: int | None) -> str:
    """Format a count with every digit."""
    return "?" if count is None else f"{count:,}"


def error(value: float | None, unit: str = "") -> str:
    """Format an error or a tolerance. One that is not finite comes from NaN, or from outputs of another shape."""
    if value is None:
        return "–"
    if not math.isfinite(value):
        return "no match"
    number = f"{value:.1e}" if 0 < value < 1e-3 else f"{value:.3g}"
    return f"{number} px" if unit == "px" else number


def percent(fraction: float) -> str:
    """Format a fraction as a percentage, rounded down so that only the whole shows as 100%."""
    return f"{math.floor(fraction * 1000 + 1e-6) / 10:.1f}%"


def count_change(before: int | None, after: int | None) -> str:
    """Format a count before and after a change, with their ratio."""
    if before is None or after is None:
        return "unknown"
    if before == after:
        return f"{before:,} (unchanged)"
    return f"{before:,} → {after:,} ({after / max(before, 1):.2f}×)"


def size_change(size_a: Sequence[int], size_b: Sequence[int], template: str = "{a} → {b}") -> str:
    """Format two image sizes with `template`, or return an empty text if they are the same."""
    return "" if size_a == size_b else template.format(a=format_size(size_a), b=format_size(size_b))
