"""Bounds on what a file may ask for. Each is far above the largest real model (docs/security.md)."""

from yolosurgery.errors import UnsafeFileError

MIB = 1 << 20

FILE_BYTES = 8192 * MIB
UNPACKED_BYTES = 8192 * MIB
UNPACKED_RATIO = 20  # trained weights barely compress
SLACK_BYTES = 128 * MIB  # allowed on top of each ratio, so that small files are never near one
VIEWED_RATIO = 4  # bytes that tensors address, per byte stored
ARCHIVE_ENTRIES = 100_000
PICKLE_BYTES = 16 * MIB
PICKLE_STEPS = 2_000_000
NESTING = 64
VALUES = 1_000_000  # a shared value counts once for each place that holds it
MODULES = 20_000
LAYERS = 1_000
CLASSES = 100_000
TENSOR_ELEMENTS = 1 << 28
ACTIVATION_ELEMENTS = 1 << 30  # all feature maps of one 640-pixel image
YAML_BYTES = MIB
YAML_VALUES = 100_000
YAML_PARAMETERS = 1_000_000_000
YAML_REPEATS = 100


def exceeded(limit: float, what: str) -> UnsafeFileError:
    return UnsafeFileError(
        f"{what} is over the limit of {limit:,.0f}, which no real model comes near. "
        "The file is damaged or hostile: get a fresh copy."
    )


def enforce(amount: float, limit: float, what: str) -> None:
    if amount > limit:
        raise exceeded(limit, what)
