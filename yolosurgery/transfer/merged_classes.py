"""The classes of a merged model, and what becomes of a name that several sources have."""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from yolosurgery.data.class_names import match_class_names, normalise_name
from yolosurgery.options import SharedClasses


class MergedClasses(NamedTuple):
    """The merged model's class names, and where each source's classes are among them."""

    names: list[str]
    class_maps: list[list[int | None]]  # for each class of each source, the merged model's, or None if it is dropped
    shared_names: list[str]  # the names that a later source repeats, as the first spells them


def _add_unused_suffix(name: str, first_suffix: int, taken: set[str]) -> str:
    candidates = (f"{name}_{suffix}" for suffix in count(first_suffix))
    return next(candidate for candidate in candidates if normalise_name(candidate) not in taken)


def merge_classes(sources: Sequence[Sequence[str]], choice: SharedClasses) -> MergedClasses:
    """Concatenate the sources' class names.

    A name that an earlier source has is the same class under `join`, and is dropped under `first`. Under `separate`,
    it gets the source's number as a suffix.
    """
    names: list[str] = []
    shared: dict[str, None] = {}  # as an ordered set
    taken = {normalise_name(name) for source in sources for name in source}
    class_maps = []
    for source_number, source in enumerate(sources, 1):
        earlier_index_of = match_class_names(source, names)
        shared.update(dict.fromkeys(names[index] for index in earlier_index_of.values()))
        class_map: list[int | None] = []
        for index, name in enumerate(source):
            is_shared = index in earlier_index_of
            if is_shared and choice != "separate":
                class_map.append(earlier_index_of[index] if choice == "join" else None)
                continue
            merged_name = _add_unused_suffix(name, source_number, taken) if is_shared else name
            class_map.append(len(names))
            names.append(merged_name)
            taken.add(normalise_name(merged_name))
        class_maps.append(class_map)
    return MergedClasses(names, class_maps, list(shared))
