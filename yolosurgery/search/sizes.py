"""The input sizes to try: squares, and rectangles that suit the photos' aspect ratios."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from yolosurgery.data.images import Size

_LEAST_FRACTION = 0.25  # of the trained side, for the longer side of any size
_SMALLEST_SIDE = 64
# A size's efficiency is the pixels that it puts on the photos for each pixel of its own, relative to a square's.
_MIN_RECTANGLE_GAIN = 1.03  # for rectangles to be tried at all
_MAX_RECTANGLE_GAIN = 1.25  # for squares to be tried beside them
_MIN_EFFICIENCY = 0.93  # of the best rectangle's

Ladder = list[Size]  # from the largest area down


def area(size: Size) -> int:
    """Return a size's number of pixels."""
    return math.prod(size)


class Sizes:
    """The sizes up to the trained one, as multiples of `step`. `photo_sizes` are the heights and widths of some."""

    def __init__(self, trained: Size, step: int, photo_sizes: Sequence[Size]) -> None:
        self.trained = trained
        self._step = step
        self._photo_sizes = np.array(photo_sizes)

    def _scales(self, size: Size) -> np.ndarray:
        return (np.array(size) / self._photo_sizes).min(1)

    def zoom(self, size: Size) -> float:
        """Return how large the photos are at this size, relative to the trained size. It is a geometric mean."""
        return float(np.exp(np.log(self._scales(size) / self._scales(self.trained)).mean()))

    def _efficiency(self, size: Size) -> float:
        return self.zoom(size) ** 2 * area(self.trained) / area(size)

    def ladders(self, may_shrink: bool, may_reshape: bool) -> list[Ladder]:
        """Return the squares, the rectangles, or both if it is not clear which are better."""
        longest = max(self.trained)
        shortest_allowed = min(max(_LEAST_FRACTION * longest, _SMALLEST_SIDE), longest) if may_shrink else longest
        sides = range(longest, self._step - 1, -self._step)
        squares = [(side, side) for side in sides if side >= shortest_allowed]
        if not may_reshape:
            return [squares] if may_shrink else [[self.trained]]
        shapes = [(height, width) for height, width in product(sides, sides) if max(height, width) >= shortest_allowed]
        best = max(map(self._efficiency, shapes))
        if best < _MIN_RECTANGLE_GAIN:
            return [squares]
        rectangles: Ladder = []
        for size in sorted(shapes, key=lambda size: (area(size), -self.zoom(size))):
            shows_more = not rectangles or self.zoom(size) > self.zoom(rectangles[-1]) + 1e-9
            if shows_more and self._efficiency(size) >= _MIN_EFFICIENCY * best:
                rectangles.append(size)
        if best > _MAX_RECTANGLE_GAIN:
            return [[self.trained, *reversed(rectangles)]]
        return [squares, rectangles[::-1]]
