"""Yaml files: reading within size limits, refusing code, and writing in YOLOv5's style of one row to a line."""

import builtins
import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from yolosurgery.errors import InputError, UnsafeFileError, first_line
from yolosurgery.nn.activations import MAX_EXPRESSION_LENGTH, Activation, parse_literal_call
from yolosurgery.safety import audit, limits

SECTIONS = ("backbone", "head")

_UTF16_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_REPLACEMENT_CHARACTER = "\ufffd"  # what decoding puts for bytes that are not text
_MODULE_NAME = re.compile(r"((torch\.)?nn\.|torchvision\.ops\.)?[A-Za-z_]\w{0,199}", re.ASCII)
_CLASS_NAME_OR_EMPTY = re.compile(r"(nn\.)?[A-Z]\w*|")


def _open_node(node: Any) -> tuple[audit.ExpandedSize, Any]:
    """Give `audit.measure` the children of one of PyYAML's nodes."""
    children = node.value if isinstance(node, yaml.CollectionNode) else ()
    return audit.ExpandedSize(), children


def _parse(raw: bytes) -> Any:
    """Parse a yaml document, and turn PyYAML's errors into ours."""
    encoding = "utf-16" if raw.startswith(_UTF16_BOMS) else "utf-8"
    try:
        loader = yaml.SafeLoader(raw.decode(encoding, "replace"))
        node = loader.get_single_node()
        # Measured before it is constructed, because merge keys multiply during construction.
        audit.measure(node, limits.YAML_VALUES * 2, _open_node)
        return loader.construct_document(node) if node else None
    except RecursionError as error:
        raise UnsafeFileError("the yaml is nested far deeper than any real one. Get a fresh copy.") from error
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"this is not valid yaml: {error.problem}{line}. Correct it and try again.") from error
    except yaml.reader.ReaderError as error:
        raise InputError(f"this is not UTF-8 text (at character {error.position}). Save it as UTF-8.") from error
    except (ValueError, KeyError, AttributeError, IndexError, OverflowError) as error:  # from PyYAML's constructors
        raise InputError(f"the yaml has a malformed value ({first_line(error)}). Correct it.") from error


def read(path: Path) -> dict[Any, Any]:
    """Read the mapping in a model or data yaml. Raises InputError if it is malformed or past a size limit."""
    limits.enforce(path.stat().st_size, limits.YAML_BYTES, "the yaml's size in bytes")
    content = _parse(path.read_bytes())
    if not isinstance(content, dict):
        raise InputError("the yaml does not hold `key: value` lines. Name a model or data yaml.")
    audit.measure(content, limits.YAML_VALUES)
    # Only values are checked: bytes of another encoding do not matter in a comment.
    for text in _strings_in(content):
        if _REPLACEMENT_CHARACTER in text:
            raise InputError(f"its value {text[:40]!r} is not UTF-8 text. Save it as UTF-8.")
    return content


def _strings_in(value: Any) -> Iterator[str]:
    """Yield the strings in nested lists, tuples and the values of dicts."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from _strings_in(item)


def _is_plain_value(text: str) -> bool:
    """Return whether the text is harmless to evaluate: it calls nothing, or only a class with literal arguments."""
    if len(text) > MAX_EXPRESSION_LENGTH:
        return False
    if Activation.parse(text):
        return True
    if any(token in text for token in ("__", "**", "'", '"')):
        return False
    if "(" not in text:
        return True
    call = parse_literal_call(text)
    return call is not None and bool(_CLASS_NAME_OR_EMPTY.fullmatch(call.callee))


def _is_plain_module(text: str) -> bool:
    """Return whether the text is a name that a row may call: not a builtin's, and not a dunder."""
    return bool(_MODULE_NAME.fullmatch(text)) and not hasattr(builtins, text) and "__" not in text


def _code_error(text: str) -> UnsafeFileError:
    return UnsafeFileError(
        f"the model yaml holds the expression {text[:60]!r}, which YOLOv5 would run when it trains. "
        "Replace it with a plain name or value."
    )


def refuse_code(config: dict[Any, Any]) -> None:
    """Raise UnsafeFileError unless a model yaml's rows and activation hold only plain names and values.

    YOLOv5 evaluates those strings when it builds a model, so we must not pass on any other.
    """
    rows = [row for section in SECTIONS if isinstance(config.get(section), list) for row in config[section]]
    modules = [row[2] for row in rows if isinstance(row, list | tuple) and len(row) > 2]
    for text in _strings_in(modules):
        if not _is_plain_module(text):
            raise _code_error(text)
    for text in _strings_in([rows, config.get("activation")]):
        if not _is_plain_value(text):
            raise _code_error(text)


class _Dumper(yaml.SafeDumper):
    """Writes a repeated value out in full, and booleans as `True` and `False`, as YOLOv5's yamls do."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(bool, lambda dumper, value: dumper.represent_scalar("tag:yaml.org,2002:bool", str(value)))


def _inline(value: Any) -> str:
    """Return a value as yaml on one line."""
    try:
        # Inside a list, even a scalar is written in flow style, with no document marker after it.
        line = yaml.dump([value], Dumper=_Dumper, default_flow_style=True, sort_keys=False, width=1 << 30)
    except yaml.representer.RepresenterError as error:
        raise InputError(
            "Its yaml holds a Python object, which no yaml file can. Use the one it was made from."
        ) from error
    return line.strip()[1:-1]


def _render_setting(key: Any, value: Any) -> list[str]:
    """Return the lines of a top-level key. A dict, or a list of lists such as the anchors, gets one for each item."""
    if isinstance(value, list) and value and all(isinstance(item, list) for item in value):
        return [f"{_inline(key)}:", *(f"  - {_inline(item)}" for item in value)]
    if isinstance(value, dict) and value:
        return [f"{_inline(key)}:", *(f"  {_inline(name)}: {_inline(item)}" for name, item in value.items())]
    return [f"{_inline(key)}: {_inline(value)}"]


def render(config: dict[Any, Any]) -> str:
    """Return a model yaml as text, with each row's index in a comment.

    Non-ASCII text is escaped, because YOLOv5 reads model yamls as ASCII.
    """
    lines = []
    for key, value in config.items():
        if key not in SECTIONS:
            lines += _render_setting(key, value)
    first_index = 0
    for section in SECTIONS:
        rows = config[section]
        heading = f"{section}:" if rows else f"{section}: []"
        lines += ["", heading, "  # [from, number, module, args]"]
        lines += [f"  - {_inline(row)}  # {index}" for index, row in enumerate(rows, first_index)]
        first_index += len(rows)
    return "\n".join(lines) + "\n"
