"""How a rewritten model relates to its original: which layers correspond, and which classes, anchors and channels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from yolosurgery.backends.runner import Output, Runner
from yolosurgery.checkpoint.equality import find_first_difference
from yolosurgery.graph.interface import Interface
from yolosurgery.graph.splice import LayerOrigin
from yolosurgery.model.network import IMAGE, Network
from yolosurgery.nn.block import tensors_in
from yolosurgery.nn.heads import CACHED_GRIDS
from yolosurgery.parity.decoding.pairing import ModelPair, match_outputs

_RENUMBERED_ATTRIBUTES = frozenset(("i", "f", "type", *CACHED_GRIDS))  # these may change in a layer that is kept


@dataclass(frozen=True)
class Span:
    """Consecutive layers of the old model, and the layers of the new one that replace them."""

    old: range
    new: range
    rewritten: bool
    is_comparable: bool  # their outputs should be equal; False where a later layer changed with them


@dataclass(frozen=True)
class LayerMapping:
    """The correspondence between an old model and a new one."""

    origins: Sequence[LayerOrigin]  # for each new layer
    numbers: Sequence[int]  # for each old layer, the number that the user knows it by
    interface: Interface = Interface()
    is_new_architecture: bool = False  # from --cfg or a merge, so only the outputs can say whether it is the same
    substitutes: Mapping[int, int] = field(default_factory=dict)  # see `TransferPlan.substitutes`

    @property
    def spans(self) -> list[Span]:
        """The spans in the new model's order. An added layer is in none."""
        spans = []
        for old_layers, group in groupby(enumerate(self.origins), key=lambda item: item[1].old_layers):
            indices, origins = zip(*group, strict=True)
            if old_layers:
                is_rewritten = any(origin.is_rebuilt for origin in origins)
                spans.append(
                    Span(old_layers, range(indices[0], indices[-1] + 1), is_rewritten, origins[-1].is_comparable)
                )
        return spans

    @property
    def spans_for_refit(self) -> list[Span]:
        """The spans that run in the same order in both models. A substitute stands for the layer that it displaced."""
        substitutes = [
            Span(range(old, old + 1), range(new, new + 1), rewritten=True, is_comparable=False)
            for new, old in self.substitutes.items()
        ]
        spans: list[Span] = []
        for span in sorted([*self.spans, *substitutes], key=lambda span: span.new.start):
            if not spans or span.old.start >= spans[-1].old.start:
                spans.append(replace(span, rewritten=True) if self.is_new_architecture else span)
        return spans

    def match_outputs(self, old: Runner, new: Runner, images: Tensor, outputs: Sequence[Output]) -> ModelPair:
        """Pair up the two models' outputs, with only the classes and anchors that both have."""
        pair = match_outputs(old, new, images, outputs, self.interface.kept_classes)
        return pair.select_anchors(*self.interface.anchors) if self.interface.anchors else pair

    def silent_scores(self, pair: ModelPair, new_output: Output, images: Tensor) -> Iterator[Tensor]:
        """Yield the scores of the classes and anchors that only the new model has, which must be near zero.

        A class's score is not multiplied by objectness, since the probes give little of that.
        """
        all_classes = replace(pair.b, kept_classes=None)
        if self.interface.added_classes:
            scores = all_classes.decode(new_output, images).classes
            if scores is not None:
                yield scores[..., [index for index in self.interface.added_classes if index < scores.shape[-1]]]
        if self.interface.silent_anchors:
            added = replace(all_classes, kept_anchors=self.interface.silent_anchors).decode(new_output, images)
            yield from tensors_in(added.classes if added.objectness is None else added.objectness)

    def kept_head_inputs(self, old: Network, inputs: Sequence[Any]) -> list[Any]:
        """Return those of the old head's inputs, one for each level, whose level the new head keeps."""
        if self.interface.anchors is None:
            return list(inputs)
        kept_strides = self.interface.anchors[0]
        return [each for level, each in enumerate(inputs) if old.head.strides[level] in kept_strides]

    def find_miswired(self, old: Network, new: Network) -> Iterator[Span]:
        """Yield each span that does not read the counterparts of the layers that it read before."""
        if not old.is_wired or self.is_new_architecture:
            return
        new_index = {IMAGE: IMAGE, **{span.old[-1]: span.new[-1] for span in self.spans}}

        def counterpart(index: int) -> int:
            while index not in new_index:  # a layer that was moved into its consumer is replaced by its own input
                index = old.sources(index)[0]
            return new_index[index]

        for span in self.spans:
            sources = old.sources(span.old.start)
            if span.old.stop == len(old.layers):
                sources = self.kept_head_inputs(old, sources)
            if list(map(counterpart, sources)) != new.sources(span.new.start):
                yield span

    def find_changed(self, old: Network, new: Network) -> Iterator[Span]:
        """Yield each span that no rewrite touched, and that is still not as it was."""
        for span in self.spans:
            if span.rewritten:
                continue
            before: Any = old.layers[span.old.start]
            after: Any = new.layers[span.new.start]
            if not new.is_from_file:  # a live module has hooks and other state that cannot be compared
                before = before.state_dict()
                after = after.state_dict()
            if find_first_difference(before, after, _RENUMBERED_ATTRIBUTES) is not None:
                yield span

    def find_reweighted(self, old: Network, new: Network) -> Iterator[Span]:
        """Yield each span that keeps the names and shapes of all its tensors, as under --act, but not their values."""
        for span in self.spans:
            before = old.layers[span.old.start].state_dict()
            after = new.layers[span.new.start].state_dict()
            has_same_tensors = {name: t.shape for name, t in before.items()} == {
                name: t.shape for name, t in after.items()
            }
            if has_same_tensors and span.is_comparable and find_first_difference(before, after) is not None:
                yield span


class InputAdapter(Runner):
    """Runs an original on the images of a rewritten model that takes other channels (--channels)."""

    def __init__(self, original: Runner, interface: Interface) -> None:
        assert interface.mixing is not None
        self._original = original
        self._interface = interface
        self.info = original.info
        self.network = original.network
        self.metadata = replace(original.metadata, channels=interface.mixing.shape[1])

    def run(self, images: Tensor, with_layers: bool = False) -> Output:
        return self._original.run(self._interface.to_old_images(images), with_layers)

    def free_memory(self) -> None:
        self._original.free_memory()

    def with_dtype(self, dtype: torch.dtype) -> Runner | None:
        original = self._original.with_dtype(dtype)
        return original and InputAdapter(original, self._interface)


def adapt_input(original: Runner, interface: Interface) -> Runner:
    """Return a runner of the original that takes the rewritten model's images."""
    return original if interface.mixing is None else InputAdapter(original, interface)
