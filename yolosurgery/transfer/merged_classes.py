"""The classes of a merged model, and what becomes of a name that several sources have."""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from yolosurgery.data.class_names import folded, pair_names
from yolosurgery.options import SharedClasses


class MergedClasses(NamedTuple):
    names: list[str]
    of_sources: list[list[int | None]]  # for each class of each source, the merged model's, or None if it is dropped
    shared: list[str]  # the names that a later source repeats, as the first spells them


def _unused_name(name: str, number: int, taken: set[str]) -> str:
    candidates = (f"{name}_{suffix}" for suffix in count(number))
    return next(candidate for candidate in candidates if folded(candidate) not in taken)


def merged_classes(sources: Sequence[Sequence[str]], choice: SharedClasses) -> MergedClasses:
    """List the sources' classes in order. `separate` appends the source's number to a name that is taken."""
    names: list[str] = []
    shared: dict[str, None] = {}
    taken = {folded(name) for source in sources for name in source}
    of_sources = []
    for number, source in enumerate(sources, 1):
        known = pair_names(source, names)
        shared.update(dict.fromkeys(names[index] for index in known.values()))
        places: list[int | None] = []
        for index, name in enumerate(source):
            if index in known and choice != "separate":
                places.append(known[index] if choice == "join" else None)
                continue
            places.append(len(names))
            names.append(_unused_name(name, number, taken) if index in known else name)
            taken.add(folded(names[-1]))
        of_sources.append(places)
    return MergedClasses(names, of_sources, list(shared))
