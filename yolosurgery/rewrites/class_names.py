"""Renaming classes, and finding the class that a user means. Only labels change."""

import difflib
from collections.abc import Sequence
from typing import Any

from yolosurgery.errors import RequestError, some_of
from yolosurgery.flags import flag
from yolosurgery.graph.edit import Already, Edit, Outcome, Site
from yolosurgery.options import RewriteOptions, comma_separated

_FEW = 12


def find_class(wanted: str | int, names: list[str]) -> int:
    """The index of a class given by name or by number."""
    named = [index for index, name in enumerate(names) if name == wanted]
    numbered = [int(wanted)] if str(wanted).isdecimal() and int(wanted) < len(names) else []
    if isinstance(wanted, str) and wanted[:1] == "#" and wanted[1:].isdecimal() and not named:
        return find_class(int(wanted[1:]), names)
    found = sorted({*named, *numbered})
    if len(found) == 1:
        return found[0]
    if found:
        choices = " or ".join(f"#{index} ({names[index]!r})" for index in found)
        raise RequestError(f"The class {wanted!r} is ambiguous. Write its index with a '#': {choices}.")
    if str(wanted).lstrip("-").isdecimal():
        raise RequestError(f"There is no class {wanted}: the indices run from 0 to {len(names) - 1}.")
    folded = {name.casefold(): name for name in names}
    key = str(wanted).casefold()
    near = [name for name in folded if key in name][:3] + difflib.get_close_matches(key, folded, 3, 0.4)
    hint = f"The nearest are {', '.join(repr(folded[name]) for name in list(dict.fromkeys(near))[:4])}."
    listed = f"It has {some_of(names, _FEW)}." if len(names) <= _FEW else "`yolosurgery inspect` lists them."
    raise RequestError(" ".join([f"There is no class {wanted!r}.", *[hint] * bool(near), listed]))


def listed_classes(wanted: str | Sequence[str | int], names: list[str]) -> list[str | int]:
    """A text is split at its commas, but for those inside a name."""
    if not isinstance(wanted, str):
        return list(wanted)
    pieces, listed = comma_separated(wanted), []
    with_commas = {tuple(comma_separated(name)): name for name in names if "," in name}
    while pieces:
        whole = max((key for key in with_commas if key == tuple(pieces[: len(key)])), key=len, default=())
        if whole and set(whole) <= set(names):
            index = names.index(with_commas[whole])
            raise RequestError(
                f"{with_commas[whole]!r} is one class, and also a list of others. Write #{index} for the one, "
                "or the indices of the others."
            )
        listed.append(with_commas[whole] if whole else pieces[0])
        pieces = pieces[max(len(whole), 1) :]
    return [*listed]


def name_updates(site: Site, names: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """What to set on the model and in its yaml, each in the container that it already uses."""
    network = site.network
    # A ModelEMA has only numbers for names until its first epoch ends.
    if site.weights.predicting.names not in (network.names, list(map(str, range(len(network.names))))):
        raise RequestError(
            f"The model and its EMA name their classes differently. Pass {flag('--strip', True)} to keep the EMA alone."
        )

    def like(container: Any) -> Any:
        return dict(enumerate(names)) if isinstance(container, dict) else list(names)

    in_yaml = {"names": like(network.yaml["names"])} if network.yaml and "names" in network.yaml else {}
    return {"names": like(vars(network.root).get("names"))}, in_yaml


def plan(site: Site, options: RewriteOptions) -> Outcome:
    present = site.network.names
    if not site.is_head or not present:
        return None
    if not site.has_weights and "names" not in (site.network.yaml or {}):
        raise RequestError("This yaml has no `names` to rename. Class names belong to the data yaml or a checkpoint.")
    names, original, done = list(present), list(site.original_names), []
    kept = list(site.interface.classes or range(len(original)))
    known = original + [present[index] for index in site.interface.added]
    for old, new in (options.rename_class or {}).items():
        if not isinstance(new, str) or not new.strip():
            raise RequestError(f"The new name for {old!r} is empty. Write {flag('--rename-class')} old=new.")
        is_near_a_name = difflib.get_close_matches(str(old), original, 1, 0.8) not in ([], [new])
        if old not in known and new in original and not is_near_a_name and not str(old).lstrip("#").isdecimal():
            done.append(f"there is a class {new!r} and none called {old!r}")
            continue
        if (index := find_class(old, known)) >= len(original):
            raise RequestError(
                f"{flag('--rename-class')} names {known[index]!r}, which is new. Name it so in {flag('--add-classes')}."
            )
        if index not in kept:
            raise RequestError(
                f"{flag('--rename-class')} names {original[index]!r}, which {flag('--classes')} drops. Leave one out."
            )
        names[kept.index(index)] = new
    renamed = [(old, new) for old, new in zip(present, names, strict=True) if old != new]
    if not renamed:
        return Already("; ".join(done) or "the classes have those names")
    if clash := next((new for _, new in renamed if names.count(new) > 1), None):
        raise RequestError(f"Two classes would be called {clash!r}. Renaming does not merge classes: choose another.")
    root, yaml = name_updates(site, names)
    summary = ", ".join(old for old, _ in renamed), ", ".join(new for _, new in renamed)
    note = f"--rename-class passed over some: {'; '.join(done)}." if done else None
    return Edit(lambda make: [make.layer], root=root, yaml=yaml, summary=summary, note=note)
