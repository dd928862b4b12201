"""Drawing lines and tables in a terminal. All text is escaped, so a file's words stay words."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from yolosurgery.report.encodings import in_encoding
from yolosurgery.report.formatting import printable
from yolosurgery.report.tables import BAD_MARKS

_VERDICT_COLOURS = {"PASS": "green", "DONE": "green", "OPTIMIZED": "green", "FAIL": "red"}  # any other is yellow


class Screen:
    """A rich console, for a stream with the given encoding. `is_verbose` says whether diagnostics are wanted."""

    def __init__(self, console: Console, encoding: str, is_verbose: bool) -> None:
        self.is_verbose = is_verbose
        self._console = console
        self._encoding = encoding

    def _text(self, value: object, style: str = "") -> Text:
        """Escape a value, and replace signs that the encoding lacks. That changes widths, so it precedes the layout."""
        if isinstance(value, Text):
            return value
        return Text(printable(in_encoding(str(value), self._encoding)), style)

    def line(self, value: object = "", style: str = "") -> None:
        """Print one line, without wrapping it."""
        self._console.print(self._text(value, style), soft_wrap=True)

    def _wrap(self, text: str, indent: int) -> list[str]:
        """Break text between words to fit a terminal. A pipe gets one line, which a program can search."""
        if not self._console.is_terminal:
            return [text]
        width = max(self._console.width - indent, 1)
        return textwrap.wrap(self._text(text).plain, width, break_long_words=False, break_on_hyphens=False)

    def caption(self, text: str) -> None:
        """Print a dim line under a table, unless the text is empty."""
        for line in self._wrap(text, indent=2) if text else ():
            self.line(f"  {line}", "dim")

    def heading(self, text: str) -> None:
        """Print a bold line after an empty one."""
        self.line()
        self.line(text, "bold")

    def diagnostics(self, headers: Sequence[str], rows: Sequence[Sequence[str]], mark_column: int = -1) -> bool:
        """Print a table of checks if one failed, or if diagnostics are wanted. Return whether it was printed."""
        is_shown = any(self.is_verbose or row[mark_column] in BAD_MARKS for row in rows)
        if is_shown:
            self.table(headers, rows, mark_column)
        return is_shown

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[object]], mark_column: int | None = None) -> None:
        """Print a table, unless it has no rows. `mark_column` holds words such as "ok" or "FAIL", which are coloured.

        A header that starts with ">" marks a right-aligned column. If every header is empty, none is shown.
        """
        table = Table(box=None, pad_edge=False, show_header=any(headers), header_style="dim")
        for header in headers:
            justify: Any = "right" if header.startswith(">") else "left"
            table.add_column(self._text(header.lstrip(">")), justify=justify, overflow="fold")
        for row in rows:
            cells = [self._text(cell) for cell in row]
            if mark_column is not None:
                cells[mark_column] = self._text(
                    row[mark_column], "bold red" if row[mark_column] in BAD_MARKS else "green"
                )
            table.add_row(*cells)
        if not table.row_count:
            return
        self.line()
        indented = Padding(table, (0, 0, 0, 2), expand=False)
        for segments in self._console.render_lines(indented, pad=False):
            text = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            text.rstrip()
            self.line(text)

    def notes(self, lines: Iterable[str]) -> None:
        """Print a bulleted list."""
        self.table(["", ""], [("•", line) for line in lines])

    def verdict(self, word: str, sentences: Sequence[str]) -> None:
        """Print the verdict's word, with its sentences aligned beside it."""
        coloured_word = self._text(word, f"bold {_VERDICT_COLOURS.get(word, 'yellow')}")
        indent = len(word) + 2
        first_line, *other_lines = (line for sentence in sentences for line in self._wrap(sentence, indent))
        self.line(coloured_word + self._text(f"  {first_line}", "not bold default"))
        for line in other_lines:
            self.line(" " * indent + line)
