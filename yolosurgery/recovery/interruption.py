"""Ctrl-C as a request to finish early."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def first_interrupt_sets() -> Iterator[threading.Event]:
    """A second one raises KeyboardInterrupt as usual. A host that handles or ignores the signal is left to do so."""
    asked, usual = threading.Event(), signal.default_int_handler
    is_ours = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) is usual

    def once(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)
        asked.set()

    if is_ours:
        signal.signal(signal.SIGINT, once)
    try:
        yield asked
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, usual)
