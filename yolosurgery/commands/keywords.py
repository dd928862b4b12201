"""Our messages name options as the command line does. For a caller in Python, this spells them as keywords."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any, get_args

from yolosurgery.errors import YolosurgeryError
from yolosurgery.options import FileOptions, InputWord, Runtime, SharedClasses, Toolchain, forms_of
from yolosurgery.results import Precision
from yolosurgery.safety.memory import plain_out_of_memory

SWITCHES = {
    *("allow_lossy", "strip", "force", "accuracy_only"),
    *("dynamic", "half", "raw_heads", "split_heads", "sigmoid_heads", "int8", "decoder"),
}
KEYWORDS = {
    *SWITCHES,
    *FileOptions.__annotations__,
    *("repo", "python", "timeout", "report", "images", "input", "precision", "box_tolerance", "score_tolerance"),
    *("max_changed", "for_", "opset", "float_layers", "calibration", "runtimes", "rounds", "shared_classes"),
}
_RENAMED = {"for": "for_", "runtime": "runtimes"}
_WORDS = {
    *(form for option in FileOptions.__annotations__ for form in forms_of(option)),
    *(word for words in (InputWord, Runtime, SharedClasses, Toolchain, Precision) for word in get_args(words)),
    "cpu",
}
# A command in backticks is for the shell, and stays as it is.
_FLAG = re.compile(r"`[^`]*`|(?<![^\s(])--([a-z][a-z\d]*(?:-[a-z]+)*)(?![\w/=-]|\.\w)( \w+(?:[-.,]\w+)*)?")


def _as_keyword(match: re.Match[str]) -> str:
    name, following = (match[1] or "").replace("-", "_"), match[2] or ""
    name, value = _RENAMED.get(name, name), following.strip()
    if name not in KEYWORDS:  # such as train.py's
        return match[0]
    if name in SWITCHES:
        return f"{name}=True{following}"
    if re.fullmatch(r"[\d.]+", value):
        return f"{name}={value}"
    if re.fullmatch(r"[\d,]+", value):
        return f"{name}=({value.replace(',', ', ')})"
    return f'{name}="{value}"' if value in _WORDS else f"{name}={following}"


def in_keywords(message: str) -> str:
    return _FLAG.sub(_as_keyword, message)


def for_python(command: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(command)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            with plain_out_of_memory():
                return command(*arguments, **options)
        except YolosurgeryError as error:
            error.args = (in_keywords(str(error)),)
            raise

    return call
