"""How a rewritten model's images, classes and anchors correspond to the original's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

Anchors = Mapping[float, Sequence[int]]  # for each stride, the indices of some of that level's anchors
ClassSelection = Sequence[int] | None  # the indices of some of a model's classes, or None for all


@dataclass(frozen=True)
class Interface:
    """The changes to a model's inputs and outputs that the parity check has to follow. None means no change.

    A class or an anchor that the original lacks must be silent: its scores must be too low to give a detection.
    """

    classes: Sequence[int | None] | None = None  # for each new class, the old one, or None if it was added
    anchors: tuple[Anchors, Anchors] | None = None  # the old head's, and the new head's that match them one by one
    silent_anchors: Anchors | None = None  # those added to the new head
    mixing: Tensor | None = None  # (old channels, new channels): makes the old model's image from the new one's

    def then(self, later: "Interface") -> "Interface":
        """Return the combined change of this rewrite and a later one."""
        if later.classes and self.classes:
            classes: Sequence[int | None] | None = [
                None if index is None else self.classes[index] for index in later.classes
            ]
        else:
            classes = later.classes or self.classes
        return Interface(
            classes,
            later.anchors or self.anchors,
            later.silent_anchors or self.silent_anchors,
            self.mixing if later.mixing is None else later.mixing,
        )

    @property
    def kept_classes(self) -> tuple[ClassSelection, ClassSelection]:
        """The classes that both models have: their indices in the old model, and the matching ones in the new."""
        if self.classes is None:
            return None, None
        in_old = [old for old in self.classes if old is not None]
        in_new = [new for new, old in enumerate(self.classes) if old is not None]
        return in_old, (in_new if self.added_classes else None)

    @property
    def added_classes(self) -> list[int]:
        """The indices of the classes that only the new model has."""
        return [new for new, old in enumerate(self.classes or ()) if old is None]

    def to_old_images(self, images: Tensor) -> Tensor:
        """Convert a batch for the new model, (N, C, H, W), to the equivalent batch for the old one."""
        if self.mixing is None:
            return images
        channels_last = images.movedim(1, -1)
        mixed = channels_last @ self.mixing.to(images).T
        return mixed.movedim(-1, 1).contiguous()
