"""Which layers of a rewritten model stand for which of the original's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from yolosurgery.checkpoint.equality import first_difference
from yolosurgery.graph.splice import Place
from yolosurgery.model.network import IMAGE, Network
from yolosurgery.nn.heads import CACHED_GRIDS

_RENUMBERING = frozenset(("i", "f", "type", *CACHED_GRIDS))


@dataclass(frozen=True)
class Span:
    """Layers of the old model, and the layers of the new one that stand for them."""

    old: range
    new: range
    rewritten: bool
    is_comparable: bool


@dataclass(frozen=True)
class Correspondence:
    places: Sequence[Place]
    numbers: Sequence[int]  # for each old layer, the number that the user knows it by
    kept_classes: list[int] | None = None

    @property
    def spans(self) -> list[Span]:
        spans = []
        for origin, group in groupby(enumerate(self.places), key=lambda item: item[1].origin):
            indices, places = zip(*group, strict=True)
            is_new = any(place.is_new for place in places)
            spans.append(Span(origin, range(indices[0], indices[-1] + 1), is_new, places[-1].is_comparable))
        return spans

    def miswired(self, old: Network, new: Network) -> Iterator[tuple[Span, str]]:
        moved = {IMAGE: IMAGE, **{span.old[-1]: span.new[-1] for span in self.spans}}

        def now_at(index: int) -> int:
            """A layer that was moved into another is replaced by its own input."""
            return moved[index] if index in moved else now_at(old.sources(index)[0])

        for span in self.spans if old.is_wired else ():
            if list(map(now_at, old.sources(span.old.start))) != new.sources(span.new.start):
                yield span, "reads from other layers than before"

    def not_carried(self, old: Network, new: Network) -> Iterator[tuple[Span, str]]:
        """The layers that nobody rewrote, and that are not as they were."""
        for span in self.spans:
            a, b = old.layers[span.old.start], new.layers[span.new.start]
            one, other = (a, b) if new.is_from_file else (a.state_dict(), b.state_dict())
            if not span.rewritten and first_difference(one, other, _RENUMBERING) is not None:
                yield span, "was not carried through unchanged"
