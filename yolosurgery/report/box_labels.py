"""Placing the labels of boxes so that they stay inside the image and do not overlap, for the page and `predict`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

_MAX_ROWS_AWAY = 3  # a label further from its box's edge would seem to belong to another


class Rectangle(NamedTuple):
    """An area of an image, in pixels."""

    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "Rectangle") -> bool:
        """Return whether the two share more than an edge."""
        share_columns = self.left < other.right and other.left < self.right
        return share_columns and self.top < other.bottom and other.top < self.bottom


def _candidate_places(box: Rectangle, width: float, height: float, image: Rectangle) -> Iterator[Rectangle]:
    """Yield the places for a label that touch its box, the usual one first. Each is moved into the image."""
    inside = [
        box.top + row * height for row in range(_MAX_ROWS_AWAY) if row == 0 or box.top + row * height < box.bottom
    ]
    for top in (box.top - height, *inside, box.bottom - height, box.bottom):
        for left in (box.left, box.right - width):
            x = max(min(left, image.right - width), 0)
            y = max(min(top, image.bottom - height), 0)
            yield Rectangle(x, y, x + width, y + height)


def place_labels(
    boxes: Sequence[Rectangle], widths: Sequence[float], height: float, image: Rectangle
) -> list[Rectangle | None]:
    """Return the area of each box's label, or None if there is no room for it. Earlier boxes are served first."""
    places: list[Rectangle | None] = []
    taken: list[Rectangle] = []
    for box, width in zip(boxes, widths, strict=True):
        fits = width <= image.right and height <= image.bottom
        candidates = _candidate_places(box, width, height, image) if fits else ()
        place = next((each for each in candidates if not any(map(each.overlaps, taken))), None)
        places.append(place)
        if place:
            taken.append(place)
    return places
