"""Which class in one list of names is which in another."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence


def folded(name: str) -> str:
    """Without case or spacing: "Green Chilli" is "green_chilli"."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def are_placeholders(names: Sequence[str]) -> bool:
    """What YOLOv5 fills in where it was given no names."""
    return all(folded(name) in (str(index), f"class{index}") for index, name in enumerate(names))


def pair_names(first: Sequence[str], second: Sequence[str]) -> dict[int, int]:
    """From indices in `first` to indices in `second`. A name that could be either of two classes stays unpaired."""
    pairs = {index: index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one == other}
    for key in (str, folded):  # exact matches first, since "a" and "A" may be two classes
        taken = set(pairs.values())
        left = {index: key(name) for index, name in enumerate(first) if index not in pairs}
        right = {index: key(name) for index, name in enumerate(second) if index not in taken}
        counts, place = (Counter(left.values()), Counter(right.values())), {name: i for i, name in right.items()}
        pairs.update((i, place[name]) for i, name in left.items() if counts[0][name] == counts[1][name] == 1)
    return dict(sorted(pairs.items()))
