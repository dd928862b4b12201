"""The commands as Python calls them."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from yolosurgery.flags import spelled_as_keywords
from yolosurgery.safety.memory import plain_out_of_memory


def for_python(command: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a command so that its errors name keyword arguments, and not flags."""

    @wraps(command)
    def call(*arguments: Any, **options: Any) -> Any:
        with spelled_as_keywords(), plain_out_of_memory():
            return command(*arguments, **options)

    return call
