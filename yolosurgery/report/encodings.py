"""ASCII replacements for our symbols, in a stream whose encoding lacks them, as a pipe's does on Windows."""

import codecs

ASCII_FALLBACK = "yolosurgery-ascii"  # the name of an error handler, as "replace" is
_REPLACEMENTS = {"→": "->", "×": "x", "–": "-", "−": "-", "•": "*", "…": "...", "γ": "gamma", "β": "beta"}


def _replace_with_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    unencodable = error.object[error.start : error.end]
    return "".join(_REPLACEMENTS.get(symbol) or ascii(symbol)[1:-1] for symbol in unencodable), error.end


def in_encoding(text: str, encoding: str) -> str:
    """Return the text with every character that `encoding` lacks replaced."""
    return text.encode(encoding, ASCII_FALLBACK).decode(encoding)


codecs.register_error(ASCII_FALLBACK, _replace_with_ascii)
