"""--rename-class, and finding the class that a user means. Only labels change."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from yolosurgery.errors import RequestError, format_names
from yolosurgery.flags import flag
from yolosurgery.graph.edit import Already, Edit, Outcome, Site
from yolosurgery.options import RewriteOptions, comma_separated

_MOST_NAMES_LISTED = 12
_MOST_SUGGESTIONS = 4


def find_class(wanted: str | int, names: list[str]) -> int:
    """Return the index of a class given by name, by index, or as "#index". Raise unless exactly one fits."""
    matches = {index for index, name in enumerate(names) if name == wanted}
    if not matches and isinstance(wanted, str) and wanted.startswith("#") and wanted[1:].isdecimal():
        return find_class(int(wanted[1:]), names)
    if str(wanted).isdecimal() and int(wanted) < len(names):
        matches.add(int(wanted))
    if len(matches) == 1:
        return matches.pop()
    if matches:
        choices = " or ".join(f"#{index} ({names[index]!r})" for index in sorted(matches))
        raise RequestError(f"The class {wanted!r} is ambiguous. Write its index with a '#': {choices}.")
    if str(wanted).lstrip("-").isdecimal():
        raise RequestError(f"There is no class {wanted}: the indices run from 0 to {len(names) - 1}.")

    sentences = [f"There is no class {wanted!r}."]
    if suggestions := _find_similar_names(str(wanted), names):
        sentences.append(f"The nearest are {', '.join(map(repr, suggestions))}.")
    if len(names) <= _MOST_NAMES_LISTED:
        sentences.append(f"It has {format_names(names, _MOST_NAMES_LISTED)}.")
    else:
        sentences.append("`yolosurgery inspect` lists them.")
    raise RequestError(" ".join(sentences))


def _find_similar_names(wanted: str, names: list[str]) -> list[str]:
    """Return a few names that contain `wanted` or are spelled much like it, ignoring case."""
    by_key = {name.casefold(): name for name in names}
    wanted_key = wanted.casefold()
    containing = [key for key in by_key if wanted_key in key][:3]
    close = difflib.get_close_matches(wanted_key, by_key, n=3, cutoff=0.4)
    return [by_key[key] for key in dict.fromkeys(containing + close)][:_MOST_SUGGESTIONS]


def split_class_list(wanted: str | Sequence[str | int], names: list[str]) -> list[str | int]:
    """Return the classes that --classes lists. A text is split at its commas, but for those inside a class's name."""
    if not isinstance(wanted, str):
        return list(wanted)
    names_with_commas = {tuple(comma_separated(name)): name for name in names if "," in name}
    remaining = comma_separated(wanted)
    listed: list[str | int] = []
    while remaining:
        prefixes = [items for items in names_with_commas if items == tuple(remaining[: len(items)])]
        longest = max(prefixes, key=len, default=())
        if not longest:
            listed.append(remaining[0])
            remaining = remaining[1:]
            continue
        name = names_with_commas[longest]
        if set(longest) <= set(names):
            raise RequestError(
                f"{name!r} is one class, and also a list of others. Write #{names.index(name)} for the one, "
                "or the indices of the others."
            )
        listed.append(name)
        remaining = remaining[len(longest) :]
    return listed


class NameUpdates(NamedTuple):
    """The attributes to set on a model, and the keys to set in its yaml."""

    root: dict[str, Any]
    yaml: dict[str, Any]


def plan_name_updates(site: Site, names: list[str]) -> NameUpdates:
    """Return what gives a model these class names, as a list or a dict according to what each place has now."""
    network = site.network
    # A ModelEMA has only numbers for names until its first epoch ends.
    placeholders = [str(index) for index in range(len(network.names))]
    if site.weights.predicting.names not in (network.names, placeholders):
        raise RequestError(
            f"The model and its EMA name their classes differently. Pass {flag('--strip', True)} to keep the EMA alone."
        )

    def in_form_of(container: Any) -> Any:
        return dict(enumerate(names)) if isinstance(container, dict) else list(names)

    updates = NameUpdates(root={"names": in_form_of(vars(network.root).get("names"))}, yaml={})
    if network.yaml and "names" in network.yaml:
        updates.yaml["names"] = in_form_of(network.yaml["names"])
    return updates


def _was_renamed_before(old: str, new: str, original_names: list[str]) -> bool:
    """Return whether a rename from a name that no class has seems to have been made by an earlier run.

    It does not if `old` is an index, or looks like a misspelling of another class.
    """
    if new not in original_names or str(old).lstrip("#").isdecimal():
        return False
    return difflib.get_close_matches(str(old), original_names, n=1, cutoff=0.8) in ([], [new])


def _apply_renames(site: Site, renames: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Return the class names after the renames, and a phrase for each rename that had been made before.

    The renames refer to the input's classes, which --classes and --add-classes may have changed since.
    """
    names = list(site.network.names)
    original_names = list(site.original_names)
    original_indices = list(site.interface.classes or range(len(original_names)))
    known_names = original_names + [names[index] for index in site.interface.added_classes]
    skipped = []
    for old, new in renames.items():
        if not isinstance(new, str) or not new.strip():
            raise RequestError(f"The new name for {old!r} is empty. Write {flag('--rename-class')} old=new.")
        if old not in known_names and _was_renamed_before(old, new, original_names):
            skipped.append(f"there is a class {new!r} and none called {old!r}")
            continue
        index = find_class(old, known_names)
        if index >= len(original_names):
            raise RequestError(
                f"{flag('--rename-class')} names {known_names[index]!r}, which is new. Name it so in "
                f"{flag('--add-classes')}."
            )
        if index not in original_indices:
            raise RequestError(
                f"{flag('--rename-class')} names {original_names[index]!r}, which {flag('--classes')} drops. "
                "Leave one out."
            )
        names[original_indices.index(index)] = new
    return names, skipped


def plan(site: Site, options: RewriteOptions) -> Outcome:
    """Plan to rename classes, as an edit of the head that changes no layer."""
    old_names = site.network.names
    if not site.is_head or not old_names:
        return None
    if not site.has_weights and "names" not in (site.network.yaml or {}):
        raise RequestError("This yaml has no `names` to rename. Class names belong to the data yaml or a checkpoint.")
    names, skipped = _apply_renames(site, options.rename_class or {})
    changed = [index for index, name in enumerate(names) if name != old_names[index]]
    if not changed:
        return Already("; ".join(skipped) or "the classes have those names")
    for index in changed:
        if names.count(names[index]) > 1:
            raise RequestError(
                f"Two classes would be called {names[index]!r}. Renaming does not merge classes: choose another."
            )
    updates = plan_name_updates(site, names)
    before = ", ".join(old_names[index] for index in changed)
    after = ", ".join(names[index] for index in changed)
    return Edit(
        lambda make: [make.layer],
        root=updates.root,
        yaml=updates.yaml,
        summary=(before, after),
        note=f"--rename-class passed over some: {'; '.join(skipped)}." if skipped else None,
    )
