"""Drawing lines and tables in a terminal. All text is escaped, so a file's words stay words."""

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
    """A rich console, for a stream with the given encoding."""

    def __init__(self, console: Console, encoding: str) -> None:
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

    def caption(self, text: str) -> None:
        """Print a dim line under a table."""
        self.line(f"  {text}", "dim")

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
        self.line()
        coloured_word = self._text(word, f"bold {_VERDICT_COLOURS.get(word, 'yellow')}")
        self.line(coloured_word + self._text(f"  {sentences[0]}", "not bold default"))
        for sentence in sentences[1:]:
            self.line(" " * (len(word) + 2) + sentence)
