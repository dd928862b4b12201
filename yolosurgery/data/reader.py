"""The one loop over a command's images: decode each, read its labels, skip it if it is unusable, report progress."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import ImageFile, UnusableImageError
from yolosurgery.errors import InputError
from yolosurgery.options import Progress
from yolosurgery.results import SkippedImage


class LabelledImage(NamedTuple):
    """A decoded image, with its labels if it is a data set's."""

    file: ImageFile
    labels: Tensor | None


class ImageReader:
    """Iterates over unlabelled images, and then over those of a data set. Iterate only once."""

    def __init__(
        self, paths: Sequence[Path] = (), dataset: Dataset | None = None, progress: Progress | None = None
    ) -> None:
        self._sources: list[tuple[Path, Dataset | None]] = [(path, None) for path in paths]
        if dataset:
            self._sources += [(path, dataset) for path in dataset.images]
        self._progress = progress
        self.skipped: list[SkippedImage] = []

    def __iter__(self) -> Iterator[LabelledImage]:
        """Yield each usable image. Raises InputError at the end if all were skipped."""
        for done, (path, dataset) in enumerate(self._sources, 1):
            try:
                image = LabelledImage(ImageFile(path), dataset.read_labels(path) if dataset else None)
            except UnusableImageError as problem:
                self.skip(path, str(problem))
            else:
                yield image
            if self._progress:
                self._progress(done, len(self._sources))
        if not self.used:
            first = self.skipped[0]
            raise InputError(
                f"None of the {len(self._sources)} images is usable ({first.path}: {first.reason}). Name other images."
            )

    def skip(self, path: Path, reason: str) -> None:
        """Record that an image was not used."""
        self.skipped.append(SkippedImage(str(path), reason))

    @property
    def used(self) -> int:
        """The number of images that were not skipped, once the iteration is over."""
        return len(self._sources) - len(self.skipped)
