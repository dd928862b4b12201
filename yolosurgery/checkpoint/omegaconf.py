"""Files that pickle an omegaconf configuration, as the first YOLOv8 releases did.

We cannot read those, because the configuration refers to itself and to Python's own types. That is no sign of a hostile
file, so it gets a message of its own.
"""

import pickletools
from contextlib import suppress

from yolosurgery.checkpoint import allowed
from yolosurgery.errors import InputError
from yolosurgery.model.origin import generation_with

_OF_A_CONFIGURATION = {
    ("typing", "Any"),
    ("collections", "defaultdict"),
    *((module, name) for module in ("builtins", "__builtin__") for name in ("dict", "list", "int", "long", "str")),
}


def _names_in(pickled: bytes) -> set[tuple[str, str]] | None:
    """Return the classes and functions that a pickle names, with none of it run. None if they cannot all be seen."""
    names = set()
    with suppress(ValueError):
        for opcode, argument, _ in pickletools.genops(pickled):
            if opcode.name in ("STACK_GLOBAL", "INST"):
                return None
            if opcode.name == "GLOBAL":
                module, _, name = str(argument).partition(" ")
                names.add((module, name))
        return names
    return None


def refusal_for(pickled: bytes) -> InputError | None:
    """Return the error for a pickle in which only an omegaconf configuration names anything that we refuse."""
    names = _names_in(pickled) or set()
    if not any(module.startswith("omegaconf.") for module, _ in names):
        return None
    try:
        for module, name in names - _OF_A_CONFIGURATION:
            allowed.resolve(module, name)
    except InputError:
        return None
    if generation := generation_with({name for module, name in names if module.startswith("ultralytics.")}):
        return InputError(f"this is {generation}, and no YOLOv5. Use the ultralytics package's own `yolo` command.")
    return InputError(
        "it holds an omegaconf configuration, which we do not read. Load it where it was made, and save it without."
    )
