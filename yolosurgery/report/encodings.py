"""Our signs in a stream whose encoding lacks them, as a pipe's does on Windows."""

import codecs

PLAINLY = "yolosurgery-plainly"  # the name of an error handler, as "replace" is
_PLAIN = {"→": "->", "×": "x", "–": "-", "−": "-", "•": "*", "…": "...", "γ": "gamma", "β": "beta"}


def _plainly(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end]
    return "".join(_PLAIN.get(sign) or ascii(sign)[1:-1] for sign in lacking), error.end


def in_encoding(text: str, encoding: str) -> str:
    return text.encode(encoding, PLAINLY).decode(encoding)


codecs.register_error(PLAINLY, _plainly)
