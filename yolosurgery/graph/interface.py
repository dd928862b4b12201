"""How a rewritten model's images and outputs stand to the original's. By default they are the same."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

Anchors = Mapping[float, Sequence[int]]  # for each stride, some of that level's anchors
ClassSelection = Sequence[int] | None  # some of a model's classes, or all


@dataclass(frozen=True)
class Interface:
    classes: Sequence[int | None] | None = None  # for each new class the old one, or None where it has to be silent
    anchors: tuple[Anchors, Anchors] | None = None  # those of the old head and of the new, in step
    silent_anchors: Anchors | None = None  # of the new head
    mixing: Tensor | None = None  # (old channels, new channels): makes the old model's image from the new one's

    def then(self, later: "Interface") -> "Interface":
        classes = later.classes or self.classes
        if later.classes and self.classes:
            classes = [None if index is None else self.classes[index] for index in later.classes]
        mixing = self.mixing if later.mixing is None else later.mixing
        return Interface(classes, later.anchors or self.anchors, later.silent_anchors or self.silent_anchors, mixing)

    @property
    def kept(self) -> tuple[ClassSelection, ClassSelection]:
        """The classes that both models have: the old one's and the new one's, in step."""
        if self.classes is None:
            return None, None
        pairs = {new: old for new, old in enumerate(self.classes) if old is not None}
        return list(pairs.values()), list(pairs) if self.added else None

    @property
    def added(self) -> list[int]:
        return [new for new, old in enumerate(self.classes or ()) if old is None]

    def old_images(self, images: Tensor) -> Tensor:
        if self.mixing is None:
            return images
        return (images.movedim(1, -1) @ self.mixing.to(images).T).movedim(-1, 1).contiguous()
