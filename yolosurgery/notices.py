"""Notices that the user must see before the work starts, and so cannot wait for the report.

They go to the `yolosurgery` logger as warnings. Python prints those on stderr unless the host configures logging.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LOGGER = logging.getLogger("yolosurgery")


def announce(message: str) -> None:
    """Show a message now."""
    _LOGGER.warning("%s", message)


class _Forwarder(logging.Handler):
    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        self._show(record.getMessage())


@contextmanager
def redirected(show: Callable[[str], None]) -> Iterator[None]:
    """Send notices to `show` alone, in a process that is ours."""
    handler = _Forwarder(show)
    propagated = _LOGGER.propagate
    _LOGGER.addHandler(handler)
    _LOGGER.propagate = False
    try:
        yield
    finally:
        _LOGGER.propagate = propagated
        _LOGGER.removeHandler(handler)
