"""Yaml files: bounded reading, and writing in YOLOv5's one-row-a-line style."""

import builtins
import codecs
import re
from collections.abc import Iterator
from itertools import chain, filterfalse
from pathlib import Path
from typing import Any

import yaml

from yolosurgery.errors import InputError, UnsafeFileError, first_line
from yolosurgery.nn.activations import Activation, plain_call
from yolosurgery.safety import audit, limits

SECTIONS = ("backbone", "head")
_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_MODULE_NAME = re.compile(r"((torch\.)?nn\.|torchvision\.ops\.)?[A-Za-z_]\w{0,199}", re.ASCII)
_CLASS_NAME = re.compile(r"(nn\.)?[A-Z]\w*|")


def _open_node(node: Any) -> tuple[audit.Size, Any]:
    return audit.Size(), node.value if isinstance(node, yaml.CollectionNode) else ()


def read(path: Path) -> dict[Any, Any]:
    """The mapping in a model or data yaml."""
    limits.enforce(path.stat().st_size, limits.YAML_BYTES, "the yaml's size in bytes")
    stored = path.read_bytes()
    try:
        loader = yaml.SafeLoader(stored.decode("utf-16" if stored.startswith(_UTF16) else "utf-8", "replace"))
        node = loader.get_single_node()
        # Measured before it is constructed, because merge keys multiply during construction.
        audit.measure(node, limits.YAML_VALUES * 2, _open_node)
        content = loader.construct_document(node) if node else None
    except RecursionError as error:
        raise UnsafeFileError("the yaml is nested far deeper than any real one. Get a fresh copy.") from error
    except yaml.MarkedYAMLError as error:
        place = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"this is not valid yaml: {error.problem}{place}. Correct it and try again.") from error
    except yaml.reader.ReaderError as error:
        raise InputError(f"this is not UTF-8 text (at character {error.position}). Save it as UTF-8.") from error
    except (ValueError, KeyError, AttributeError, IndexError, OverflowError) as error:  # from PyYAML's constructors
        raise InputError(f"the yaml has a malformed value ({first_line(error)}). Correct it.") from error
    if not isinstance(content, dict):
        raise InputError("the yaml does not hold `key: value` lines. Name a model or data yaml.")
    audit.measure(content, limits.YAML_VALUES)
    if garbled := next((text for text in _strings(content) if "\ufffd" in text), None):  # in a comment, it does no harm
        raise InputError(f"its value {garbled[:40]!r} is not UTF-8 text. Save it as UTF-8.")
    return content


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _is_plain_value(text: str) -> bool:
    if len(text) <= 500 and Activation.parse(text):
        return True
    if len(text) > 500 or any(mark in text for mark in ("__", "**", "'", '"')):
        return False
    call = plain_call(text)
    return "(" not in text or bool(call and _CLASS_NAME.fullmatch(call[0]))


def _is_plain_module(text: str) -> bool:
    return bool(_MODULE_NAME.fullmatch(text)) and not hasattr(builtins, text) and "__" not in text


def refuse_code(config: dict[Any, Any]) -> None:
    """YOLOv5 evaluates these strings when it builds a model, so we pass on only plain names and values."""
    rows = [row for key in SECTIONS if isinstance(config.get(key), list) for row in config[key]]
    modules = _strings([row[2] for row in rows if isinstance(row, list | tuple) and len(row) > 2])
    values = _strings([rows, config.get("activation")])
    for text in chain(filterfalse(_is_plain_module, modules), filterfalse(_is_plain_value, values)):
        raise UnsafeFileError(
            f"the model yaml holds the expression {text[:60]!r}, which YOLOv5 would run when it trains. "
            "Replace it with a plain name or value."
        )


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(bool, lambda dumper, value: dumper.represent_scalar("tag:yaml.org,2002:bool", str(value)))


def _inline(value: Any) -> str:
    try:
        line = yaml.dump([value], Dumper=_Dumper, default_flow_style=True, sort_keys=False, width=1 << 30)
    except yaml.representer.RepresenterError as error:
        raise InputError(
            "Its yaml holds a Python object, which no yaml file can. Use the one it was made from."
        ) from error
    return line.strip()[1:-1]


def render(config: dict[Any, Any]) -> str:
    """Non-ASCII text is escaped, because YOLOv5 reads model yamls as ASCII."""
    lines = []
    for key, value in config.items():
        if key in SECTIONS:
            continue
        if isinstance(value, list) and value and all(isinstance(item, list) for item in value):
            lines += [f"{_inline(key)}:", *(f"  - {_inline(item)}" for item in value)]
        elif isinstance(value, dict) and value:
            lines += [f"{_inline(key)}:", *(f"  {_inline(name)}: {_inline(item)}" for name, item in value.items())]
        else:
            lines.append(f"{_inline(key)}: {_inline(value)}")
    first = 0
    for section in SECTIONS:
        rows = config[section]
        lines += ["", f"{section}:{'' if rows else ' []'}", "  # [from, number, module, args]"]
        lines += [f"  - {_inline(row)}  # {index}" for index, row in enumerate(rows, first)]
        first += len(rows)
    return "\n".join(lines) + "\n"
