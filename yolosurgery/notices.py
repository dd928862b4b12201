"""Notices that the user must see at once, and that cannot wait for the report at the end.

They go to the `yolosurgery` logger as warnings. Python prints those on stderr unless the host configures logging.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LOGGER = logging.getLogger("yolosurgery")


def announce(message: str) -> None:
    """Show a message now."""
    _LOGGER.warning("%s", message)


class _CallbackHandler(logging.Handler):
    """A logging handler that passes the text of each record to a function."""

    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        self._show(record.getMessage())


@contextmanager
def redirect(show: Callable[[str], None]) -> Iterator[None]:
    """Send notices to `show` inside this block, and not on to the root logger.

    This changes logging for the whole process, so it is only for one that we started, and never for a library call.
    """
    handler = _CallbackHandler(show)
    was_propagating = _LOGGER.propagate
    previous_level = _LOGGER.level
    _LOGGER.setLevel(logging.WARNING)  # a user's repo may have raised the root logger's level
    _LOGGER.addHandler(handler)
    _LOGGER.propagate = False
    try:
        yield
    finally:
        _LOGGER.setLevel(previous_level)
        _LOGGER.propagate = was_propagating
        _LOGGER.removeHandler(handler)
