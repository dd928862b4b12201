"""The error for a file that pickles an omegaconf configuration, as the first YOLOv8 releases did.

We cannot read those, because the configuration refers to itself and to Python's own types. That is no sign of a hostile
file, so it gets a message of its own.
"""

import pickletools

from yolosurgery.checkpoint import allowlist
from yolosurgery.checkpoint.allowlist import GlobalName
from yolosurgery.errors import InputError
from yolosurgery.model.origin import generation_of_classes

# The globals that a pickled configuration needs, and that the allowlist refuses.
_CONFIGURATION_GLOBALS = {
    ("typing", "Any"),
    ("collections", "defaultdict"),
    *((module, name) for module in ("builtins", "__builtin__") for name in ("dict", "list", "int", "long", "str")),
}


def _scan_globals(pickled: bytes) -> set[GlobalName] | None:
    """Return the globals that a pickle names, with none of it run, or None if they cannot all be seen."""
    found = set()
    try:
        for opcode, argument, _position in pickletools.genops(pickled):
            if opcode.name in (
                "STACK_GLOBAL",
                "INST",
            ):  # these name globals too, in ways that this scan does not follow
                return None
            if opcode.name == "GLOBAL":
                module, _, name = str(argument).partition(" ")
                found.add((module, name))
    except ValueError:
        return None
    return found


def explain_refusal(pickled: bytes) -> InputError | None:
    """Return the error for a pickle whose only refused globals are an omegaconf configuration's, or else None."""
    pickle_globals = _scan_globals(pickled) or set()
    if not any(module.startswith("omegaconf.") for module, _ in pickle_globals):
        return None
    try:
        for module, name in pickle_globals - _CONFIGURATION_GLOBALS:
            allowlist.resolve_global(module, name)
    except InputError:
        return None  # it names something else that is unsafe, so the usual refusal stands
    ultralytics_classes = {name for module, name in pickle_globals if module.startswith("ultralytics.")}
    if generation := generation_of_classes(ultralytics_classes):
        return InputError(f"this is {generation}, not YOLOv5. Use the ultralytics package's own `yolo` command.")
    return InputError(
        "it holds an omegaconf configuration, which we do not read. "
        "Load it in the environment that made it, remove the configuration, and save it again."
    )
