"""Images on which B is far further from A than on the others.

A graph computes the same way on every image. A device need not: it can drop a frame, or hand back an old buffer.
A few such images vanish in any figure over all of them.
"""

from statistics import median

from yolosurgery.parity.decoding.prediction import Prediction

_FAR = 3  # medians. Right INT8 stays within 1.7 on images of what it finds, and another image's outputs are beyond 3.2


class OutlierImages:
    def __init__(self) -> None:
        self._scatters: list[float] = []
        self._with_changes: dict[str, float] = {}

    def add(self, name: str, a: Prediction, b: Prediction, has_changes: bool) -> None:
        """Images unlike the model's own are noisy too, but have no detections to change."""
        if a.boxes is not None and b.boxes is not None and a.boxes.shape == b.boxes.shape:
            first, second = (side[..., 2:].clamp(min=0).log1p() for side in (a.boxes, b.boxes))
            self._scatters.append(float((first - second).abs().mean()))
            self._with_changes |= {name: self._scatters[-1]} if has_changes else {}

    def names(self) -> list[str]:
        limit = _FAR * median(self._scatters or [0])
        return [name for name, scatter in self._with_changes.items() if scatter > limit]
