"""Matching the classes of two models, or of a model and a data set, by name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence


def normalise_name(name: str) -> str:
    """Return a class name without case or separators, so that "Green Chilli" equals "green_chilli"."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def are_placeholders(names: Sequence[str]) -> bool:
    """Return whether these are the names that YOLOv5 fills in where it was given none: "0" or "class0", and so on."""
    return all(normalise_name(name) in (str(index), f"class{index}") for index, name in enumerate(names))


def _index_unique_names(names: dict[int, str]) -> dict[str, int]:
    """Return the index of each name that occurs only once."""
    counts = Counter(names.values())
    return {name: index for index, name in names.items() if counts[name] == 1}


def match_class_names(first: Sequence[str], second: Sequence[str]) -> dict[int, int]:
    """Map indices in `first` to the indices of the same names in `second`.

    A name that could be either of two classes stays unpaired, unless it is at the same index in both lists.
    """
    pairs = {index: index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one == other}
    for to_key in (str, normalise_name):  # exact matches first, since "a" and "A" may be two classes
        taken = set(pairs.values())
        unpaired_first = {index: to_key(name) for index, name in enumerate(first) if index not in pairs}
        unpaired_second = {index: to_key(name) for index, name in enumerate(second) if index not in taken}
        second_indices = _index_unique_names(unpaired_second)
        for key, index in _index_unique_names(unpaired_first).items():
            if key in second_indices:
                pairs[index] = second_indices[key]
    return dict(sorted(pairs.items()))
