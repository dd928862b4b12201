"""Which layers of a rewritten model stand for which of the original's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from torch import Tensor

from yolosurgery.backends.runner import Output, Runner
from yolosurgery.checkpoint.equality import first_difference
from yolosurgery.graph.interface import Interface
from yolosurgery.graph.splice import LayerOrigin
from yolosurgery.model.network import IMAGE, Network
from yolosurgery.nn.block import tensors_in
from yolosurgery.nn.heads import CACHED_GRIDS
from yolosurgery.parity.decoding.pairing import ModelPair, match_outputs

_RENUMBERING = frozenset(("i", "f", "type", *CACHED_GRIDS))


@dataclass(frozen=True)
class Span:
    """Layers of the old model, and the layers of the new one that stand for them."""

    old: range
    new: range
    rewritten: bool
    is_comparable: bool


@dataclass(frozen=True)
class LayerMapping:
    places: Sequence[LayerOrigin]
    numbers: Sequence[int]  # for each old layer, the number that the user knows it by
    interface: Interface = Interface()
    is_rewired: bool = False  # on purpose, so only the outputs can say whether it is the same
    substitutes: Mapping[int, int] = field(default_factory=dict)  # added layers that are read in place of an old one

    @property
    def spans(self) -> list[Span]:
        spans = []
        for origin, group in groupby(enumerate(self.places), key=lambda item: item[1].origin):
            indices, places = zip(*group, strict=True)
            is_new = any(place.is_new for place in places)
            spans.append(Span(origin, range(indices[0], indices[-1] + 1), is_new, places[-1].is_comparable))
        return [span for span in spans if span.old]

    @property
    def for_imitation(self) -> list[Span]:
        """In the order that both models run, with each substitute standing for the layer that it displaced."""
        standing_in = [
            Span(range(old, old + 1), range(new, new + 1), True, False) for new, old in self.substitutes.items()
        ]
        spans: list[Span] = []
        for span in sorted([*self.spans, *standing_in], key=lambda span: span.new.start):
            if not spans or span.old.start >= spans[-1].old.start:
                spans.append(replace(span, rewritten=True) if self.is_rewired else span)
        return spans

    def pair(self, a: Runner, b: Runner, images: Tensor, outputs: Sequence[Output]) -> ModelPair:
        """With only what both models have."""
        pair = match_outputs(a, b, images, outputs, self.interface.kept)
        return pair.of_anchors(*self.interface.anchors) if self.interface.anchors else pair

    def silent_scores(self, pair: ModelPair, output: Output, images: Tensor) -> Iterator[Tensor]:
        """Of what only the new model has. A class's score stands alone, since probes give little objectness."""
        interface = self.interface
        if interface.added and (scores := replace(pair.b, kept=None).read(output, images).classes) is not None:
            yield scores[..., [index for index in interface.added if index < scores.shape[-1]]]
        if interface.silent_anchors:
            found = replace(pair.b, kept=None, anchors=interface.silent_anchors).read(output, images)
            yield from tensors_in(found.classes if found.objectness is None else found.objectness)

    def kept_inputs(self, old: Network, inputs: Sequence[Any]) -> list[Any]:
        """Of the old head's, one for each level, those that the new head has."""
        anchors = self.interface.anchors
        return [x for n, x in enumerate(inputs) if anchors is None or old.head.strides[n] in anchors[0]]

    def miswired(self, old: Network, new: Network) -> Iterator[tuple[Span, str]]:
        moved = {IMAGE: IMAGE, **{span.old[-1]: span.new[-1] for span in self.spans}}

        def now_at(index: int) -> int:
            """A layer that was moved into another is replaced by its own input."""
            return moved[index] if index in moved else now_at(old.sources(index)[0])

        for span in self.spans if old.is_wired and not self.is_rewired else ():
            sources = old.sources(span.old.start)
            sources = self.kept_inputs(old, sources) if span.old.stop == len(old.layers) else sources
            if list(map(now_at, sources)) != new.sources(span.new.start):
                yield span, "reads from other layers than before"

    def not_carried(self, old: Network, new: Network) -> Iterator[tuple[Span, str]]:
        """The layers that nobody rewrote, and that are not as they were."""
        for span in self.spans:
            a, b = old.layers[span.old.start], new.layers[span.new.start]
            one, other = (a, b) if new.is_from_file else (a.state_dict(), b.state_dict())
            if not span.rewritten and first_difference(one, other, _RENUMBERING) is not None:
                yield span, "was not carried through unchanged"
