"""The user's photos: which are usable, and endless random views of them. Only their paths are kept in memory."""

import hashlib
import math
import random
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, count, pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from yolosurgery.data.images import GRAY, InputFormat, UnusableImage, read_image, with_channels
from yolosurgery.errors import InputError
from yolosurgery.options import StageProgress
from yolosurgery.results import SkippedImage
from yolosurgery.safety import dependencies

_ZOOM, _STRETCH, _SHIFT = 0.25, 0.07, 0.07  # the first two are logarithms; the last is a share of the image
_SATURATION, _BRIGHTNESS, _TINT = 0.3, 0.2, 0.03
_SPLICED = 0.25  # of the views
_TRIES = 20


def _fingerprint(path: Path) -> bytes | str:
    """Or why it is of no use."""
    try:
        image = read_image(path, at_least=(64, 64))
    except UnusableImage as problem:
        return str(problem)
    is_blank = all(low == high for low, high in (band.getextrema() for band in image.split()))
    return "it is all one colour" if is_blank else hashlib.sha256(image.tobytes()).digest()


def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(torch.get_num_threads(), 8))


def usable(paths: Sequence[Path], seed: int, progress: StageProgress) -> tuple[list[Path], list[SkippedImage]]:
    """Shuffled by their pixels, so that neither their names nor the unusable ones change the result.

    A picture counts once: its copy among the held-out photos would flatter the model.
    """
    distinct: dict[bytes, Path] = {}
    skipped = []
    with _workers() as pool:
        for start in range(0, len(paths), 64):
            some = paths[start : start + 64]
            for path, found in zip(some, pool.map(_fingerprint, some), strict=True):
                if isinstance(found, str):
                    skipped.append(SkippedImage(str(path), found))
                else:
                    distinct.setdefault(found, path)
            progress(start + len(some), len(paths), "reading the photos")
    shuffled = random.Random(seed).sample([distinct[key] for key in sorted(distinct)], len(distinct))
    return shuffled, sorted(skipped, key=lambda image: image.path)


def _placed(image: np.ndarray, form: InputFormat, draw: random.Random) -> np.ndarray:
    cv2, (rows, columns) = dependencies.opencv(), form.size
    height, width = image.shape[:2]
    zoom, stretch = draw.uniform(0 if form.crops else -_ZOOM, _ZOOM), draw.uniform(-_STRETCH, _STRETCH)
    scale = (max if form.crops else min)(rows / height, columns / width) * math.exp(zoom)
    width, height = max(round(width * scale * math.exp(stretch)), 1), max(round(height * scale), 1)
    image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR)
    left, top = (
        (side - own) // 2 + round(side * draw.uniform(-_SHIFT, _SHIFT))
        for side, own in ((columns, width), (rows, height))
    )
    across = draw.choice([[1, 0, left], [-1, 0, left + width - 1]])
    border = cv2.BORDER_REFLECT if form.crops else cv2.BORDER_CONSTANT
    moved = np.array([across, [0, 1, top]], np.float32)
    image = cv2.warpAffine(image, moved, (columns, rows), None, cv2.INTER_NEAREST, border, (GRAY,) * 3)
    saturation, brightness = 1 + draw.uniform(-_SATURATION, _SATURATION), 1 + draw.uniform(-_BRIGHTNESS, _BRIGHTNESS)
    gains = np.array([[brightness + draw.uniform(-_TINT, _TINT)] for _ in range(3)])
    return cv2.transform(image, gains * (saturation * np.eye(3) + (1 - saturation) / 3))


class AugmentedLoader:
    def __init__(self, paths: Sequence[Path], form: InputFormat, seed: int) -> None:
        self._paths, self._form, self._draw = paths, form, random.Random(seed)
        self.lost: dict[Path, str] = {}  # photos that became unreadable while they were in use

    def _read(self, path: Path, draw: random.Random) -> np.ndarray:
        for _ in range(_TRIES):
            try:
                return _placed(np.asarray(read_image(path, at_least=self._form.size)), self._form, draw)
            except UnusableImage:
                self.lost[path], path = "it became unreadable during the run", draw.choice(self._paths)
        raise InputError("The photos can no longer be read. Check that their folder is still there.")

    def _view(self, path: Path, seed: int) -> np.ndarray:
        """No label has to follow, so anything goes: zoom, shift, flip, colour, and a part of another photo."""
        draw = random.Random(seed)
        view = self._read(path, draw)
        if draw.random() < _SPLICED:
            start = round(view.shape[1] * draw.uniform(0.3, 0.7))
            view[:, start:] = self._read(draw.choice(self._paths), draw)[:, : view.shape[1] - start]
        return view

    def views(self, batch: int, device: str) -> Generator[Tensor, None, None]:
        """Batches in 0..1, without end. The next one is prepared while this one is in use."""
        draw, channels = self._draw, self._form.channels
        order = chain.from_iterable(draw.sample(self._paths, len(self._paths)) for _ in count())
        with _workers() as pool:
            ordered = (
                [pool.submit(self._view, next(order), draw.getrandbits(64)) for _ in range(batch)] for _ in count()
            )
            for ready, _ in pairwise(ordered):
                pixels = torch.from_numpy(np.stack([view.result() for view in ready])).to(device)
                rgb = pixels.permute(0, 3, 1, 2).float().div_(255)
                yield rgb if channels == 3 else with_channels(rgb, channels)
