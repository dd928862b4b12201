"""Bounds on what a file may ask for. Each is far above the largest real model (docs/security.md)."""

from yolosurgery.errors import UnsafeFileError

MIB = 1 << 20

# The file and its archive
FILE_BYTES = 8192 * MIB
UNPACKED_BYTES = 8192 * MIB
UNPACKED_RATIO = 20  # unpacked bytes per byte of the file; trained weights barely compress
SLACK_BYTES = 128 * MIB  # allowed on top of each ratio, so that small files are never near one
VIEWED_RATIO = 4  # bytes that tensors address, per byte stored
ARCHIVE_ENTRIES = 100_000

# The pickle, and the objects that it builds
PICKLE_BYTES = 16 * MIB
PICKLE_STEPS = 2_000_000  # opcodes executed
NESTING = 64  # the depth of objects inside objects
INTEGER_BITS = 128
VALUES = 1_000_000  # a shared value counts once for each place that holds it

# The model
MODULES = 20_000
LAYERS = 1_000
CLASSES = 100_000
TENSOR_ELEMENTS = 1 << 28  # in one tensor
ACTIVATION_ELEMENTS = 1 << 30  # all feature maps of one 640-pixel image
HISTORY_BYTES = 4 * MIB  # a longer one is not read

# A yaml
YAML_BYTES = MIB
YAML_VALUES = 100_000  # once aliases are expanded
YAML_PARAMETERS = 1_000_000_000  # of the model that it describes
YAML_REPEATS = 100  # of the block in one row


def exceeded_error(limit: float, what: str) -> UnsafeFileError:
    """Return the error for a quantity that is over its limit. `what` names it, as in "the number of modules"."""
    return UnsafeFileError(
        f"{what} is over the limit of {limit:,.0f}, which no real model comes near. "
        "The file is damaged or hostile: get a fresh copy."
    )


def enforce(amount: float, limit: float, what: str) -> None:
    """Raise UnsafeFileError if `amount` is over `limit`. `what` names the quantity."""
    if amount > limit:
        raise exceeded_error(limit, what)
