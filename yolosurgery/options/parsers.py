"""Validation of single option values.

Each `parse_*` function takes a value that is not None, and the option's name for its messages. It returns the value
normalised, or raises RequestError. Each `*_from_text` function converts the command line's text, or raises ValueError.
"""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any

from yolosurgery.errors import RequestError
from yolosurgery.safety.files import PathLike

MAX_IMAGE_SIZE = 8192  # pixels
MAX_CHANNELS = 4096

Parser = Callable[[Any, str], Any]


def comma_separated(text: str) -> list[str]:
    """Split a comma-separated text into its items, without blanks."""
    return [item.strip() for item in text.split(",") if item.strip()]


def parse_list(value: object, name: str) -> list[Any]:
    """Return the items of a comma-separated text, an iterable or a single value."""
    items: list[Any]
    if isinstance(value, str):
        items = comma_separated(value)
    elif isinstance(value, Iterable):
        items = list(value)
    else:
        items = [value]
    if not items:
        raise RequestError(f"{name} is empty. Give a comma-separated list, or leave it out.")
    return items


def integer_in(low: int, high: int) -> Parser:
    """Return a parser for a whole number from `low` to `high`, both included."""

    def parse(value: object, name: str) -> int:
        if type(value) is not int or not low <= value <= high:
            raise RequestError(f"{name} takes a whole number from {low} to {high:,}.")
        return value

    return parse


def fraction_between_0_and_1(explanation: str) -> Parser:
    """Return a parser for a number above 0 and below 1. `explanation` follows the option's name in the error."""

    def parse(value: object, name: str) -> float:
        if not isinstance(value, int | float) or not 0 < value < 1:
            raise RequestError(f"{name} {explanation}")
        return value

    return parse


def number_above(low: float, explanation: str) -> Parser:
    """Return a parser for a finite number above `low`. `explanation` follows the option's name in the error."""

    def parse(value: object, name: str) -> float:
        if not isinstance(value, Real) or not low < float(value) < 1e6:
            raise RequestError(f"{name} {explanation}")
        return float(value)

    return parse


def tolerance(below: float = math.inf, explanation: str = "") -> Parser:
    """Return a parser for a limit that is not negative. At `below` or above, no model could exceed it."""

    def parse(value: object, name: str) -> Real:
        if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise RequestError(f"{name} must be a number that is not negative.")
        if float(value) >= below:
            raise RequestError(f"{name} {explanation}")
        return value

    return parse


def parse_map_drop(value: object, name: str) -> Real:
    """Validate a limit on the drop in mAP. A number such as 2 was probably meant as percentage points."""
    if isinstance(value, Real) and 0 <= float(value) < 1:
        return value
    points = float(value) if isinstance(value, Real) and 1 <= float(value) < 100 else 5.0
    raise RequestError(
        f"{name} is a difference in mAP, which runs from 0 to 1, so it must be at least 0 and below 1. "
        f"For {points:g} {'point' if points == 1 else 'points'}, write {points / 100:g}."
    )


def parse_image_size(value: object, name: str) -> tuple[int, int]:
    """Return one size, or a height and a width, as (height, width)."""
    sides = tuple(value) if isinstance(value, list | tuple) else (value, value)
    if len(sides) != 2 or not all(type(side) is int and 0 < side <= MAX_IMAGE_SIZE for side in sides):
        raise RequestError(
            f"{name} takes a size in pixels up to {MAX_IMAGE_SIZE}, or a height and a width such as 384,640."
        )
    return sides[0], sides[1]


def parse_layer_numbers(value: object, name: str) -> list[int]:
    """Return a list of layer numbers."""
    layers = parse_list(value, name)
    if not all(str(layer).isdecimal() for layer in layers):
        raise RequestError(f"{name} takes layer numbers, such as 2,4. `yolosurgery inspect` lists them.")
    return [int(layer) for layer in layers]


def parse_strides(value: Any, name: str) -> list[int]:
    """Return a list of strides. A model's `stride` tensor, which holds floats, is accepted too."""
    strides = parse_list(value.tolist() if hasattr(value, "tolist") else value, name)
    texts = [str(stride).removesuffix(".0") for stride in strides]
    if not all(text.isdecimal() and len(text) < 6 for text in texts):
        raise RequestError(f"{name} takes the strides of the levels to keep, such as 8,16.")
    return [int(text) for text in texts]


def parse_channels(value: object, name: str) -> int:
    """Validate a number of image channels."""
    if type(value) is not int or not 1 <= value <= MAX_CHANNELS:
        raise RequestError(f"{name} takes the number of the images' channels, from 1 to {MAX_CHANNELS:,}.")
    return value


def parse_classes(value: object, name: str) -> str | list[str | int]:
    """Return class names or indices. A text is split later, since a name of the model's may hold a comma."""
    classes = parse_list(value, name)
    return value if isinstance(value, str) else classes


def parse_new_class_names(value: object, name: str) -> list[str]:
    """Return a list of class names, none of them blank."""
    names = parse_list(value, name)
    if not all(isinstance(each, str) and each.strip() for each in names):
        raise RequestError(f"{name} takes the names of the new classes, such as drone,kite.")
    return names


def parse_renames(value: object, name: str) -> dict[str, str] | None:
    """Return a mapping from old class names to new ones, or None if it is empty."""
    if not isinstance(value, Mapping):
        raise RequestError(f"{name} takes a mapping from old names to new ones.")
    return dict(value) or None


def parse_model_yaml(value: Any, name: str) -> PathLike | Mapping[str, Any]:
    """Validate the path of a model yaml, or its content."""
    if not isinstance(value, str | os.PathLike | Mapping) or value in ("", {}):
        raise RequestError(f"{name} takes a model yaml.")
    return value


def parse_photo_sources(value: Any, name: str) -> list[PathLike]:
    """Return a list of the places that photos are read from."""
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    sources = list(value) if is_several else [value]
    if not sources or not all(isinstance(source, str | os.PathLike) and str(source) for source in sources):
        raise RequestError(f"{name} takes photos: a folder, a quoted glob, a list of them, or a data yaml.")
    return sources


def parse_functions(value: Any, name: str) -> tuple[Callable[[Any], Any], ...]:
    """Return the user's rewrite functions."""
    functions = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(map(callable, functions)):
        raise RequestError(f"{name} takes functions from a Site to an Edit or None.")
    return functions


def parse_chip(value: object, name: str) -> str:
    """Return the name of a chip in lower case. Its toolchain knows which exist."""
    if not isinstance(value, str) or not value.isalnum():
        raise RequestError(f"{name} takes a name such as rk3588, not {value!r}.")
    return value.lower()


def parse_timeout(value: float, name: str) -> float:
    """Validate a time limit in seconds."""
    if not isinstance(value, Real) or not 0 < value < 1e6:
        raise RequestError(f"{name} takes a positive number of seconds.")
    return value


def image_size_from_text(text: str) -> tuple[int, int]:
    """Convert `640` or `384,640` to a height and a width."""
    sides = [side.strip() for side in text.split(",")]
    if len(sides) > 2 or not all(side.isdecimal() and len(side) < 9 for side in sides):
        raise ValueError("write a size such as 640, or a height and a width such as 384,640")
    return int(sides[0]), int(sides[-1])


def fraction_from_text(text: str) -> float:
    """Convert `0.1` or `26/256` to a number."""
    try:
        return float(Fraction(text))
    except (ValueError, ZeroDivisionError, OverflowError) as error:
        raise ValueError("write a number, such as 0.1 or 26/256") from error


def renames_from_text(pairs: Sequence[str]) -> dict[str, str]:
    """Convert texts of the form `old=new` to a mapping."""
    renames = {}
    for pair in pairs:
        old, _, new = (part.strip() for part in pair.partition("="))
        if not old or not new or old in renames:
            raise ValueError("write each as old=new, and name each class once")
        renames[old] = new
    return renames
