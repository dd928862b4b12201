"""Recognising out-of-memory errors, which are a limit of the machine and no bug of ours."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from yolosurgery.errors import RequestError, YolosurgeryError
from yolosurgery.flags import flag

# Only CUDA and numpy have a class for it. torch's CPU and MPS allocators, cuDNN, cuBLAS, OpenCV and the C++ runtimes
# raise their general error.
_OUT_OF_MEMORY_PHRASES = re.compile(
    r"out of memory|(can't|cannot|failed to) allocate|not enough memory|insufficient memory|alloc_failed|bad_alloc",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether another library's exception says that an allocation failed."""
    if isinstance(error, YolosurgeryError):
        return False
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return bool(_OUT_OF_MEMORY_PHRASES.search(str(error)))


@contextmanager
def translate_out_of_memory(advice: str | None = None) -> Iterator[None]:
    """Turn a failed allocation inside this block into a RequestError. `advice` replaces the usual next step."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        advice = advice or f"Close other programs, or lower {flag('--imgsz')} or {flag('--batch')}."
        raise RequestError(f"The work ran out of memory. {advice}") from error
