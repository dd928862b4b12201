"""Loading the user's photos: finding the usable ones, and drawing endless batches of augmented samples from them.

Decoded photos are cached, scaled down to the size that the samples need, within a fixed memory budget.
"""

import hashlib
import math
import random
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, count
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from yolosurgery.data.images import (
    LETTERBOX_GRAY,
    InputFormat,
    UnusableImageError,
    convert_channels,
    read_image,
    shrink_pixels,
)
from yolosurgery.errors import InputError
from yolosurgery.options import StageProgress
from yolosurgery.results import SkippedImage
from yolosurgery.safety import dependencies

# Each augmentation is drawn uniformly from plus or minus its limit.
_MAX_LOG_ZOOM = 0.25
_MAX_LOG_STRETCH = 0.07  # of the aspect ratio
_MAX_SHIFT = 0.07  # as a fraction of the image's side
_MAX_SATURATION_CHANGE = 0.3
_MAX_BRIGHTNESS_CHANGE = 0.2
_MAX_TINT = 0.03  # added to the gain of each colour

_SPLICE_PROBABILITY = 0.25
_MILD_STRENGTH = 0.35  # of the zoom and the colour jitter. Mild samples are never spliced
_MAX_READ_ATTEMPTS = 20
_MAX_WORKERS = 8
_CACHE_BUDGET_BYTES = 1 << 30
_FINGERPRINT_SIZE = (64, 64)  # a photo may be decoded as small as this
_PHOTOS_PER_PROGRESS_UPDATE = 64


def _thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_WORKERS))


def _fingerprint(path: Path) -> bytes | SkippedImage:
    """Return a hash of the photo's pixels, or the reason why it cannot be used."""
    try:
        image = read_image(path, at_least=_FINGERPRINT_SIZE)
    except UnusableImageError as problem:
        return SkippedImage(str(path), str(problem))
    ranges = (band.getextrema() for band in image.split())
    if all(low == high for low, high in ranges):
        return SkippedImage(str(path), "it is all one colour")
    return hashlib.sha256(image.tobytes()).digest()


def find_usable_photos(
    paths: Sequence[Path], seed: int, progress: StageProgress
) -> tuple[list[Path], list[SkippedImage]]:
    """Return the usable photos in shuffled order, and the files that were skipped.

    The order depends only on the seed and the pixels, so neither file names nor unusable files change the result.
    Duplicates count once, since a copy of a training photo among the held-out ones would flatter the model.
    """
    by_fingerprint: dict[bytes, Path] = {}
    skipped = []
    with _thread_pool() as pool:
        for start in range(0, len(paths), _PHOTOS_PER_PROGRESS_UPDATE):
            chunk = paths[start : start + _PHOTOS_PER_PROGRESS_UPDATE]
            for path, result in zip(chunk, pool.map(_fingerprint, chunk), strict=True):
                if isinstance(result, SkippedImage):
                    skipped.append(result)
                else:
                    by_fingerprint.setdefault(result, path)
            progress(start + len(chunk), len(paths), "reading the photos")
    distinct = [by_fingerprint[fingerprint] for fingerprint in sorted(by_fingerprint)]
    shuffled = random.Random(seed).sample(distinct, len(distinct))
    return shuffled, sorted(skipped, key=lambda image: image.path)


def _decode_for_cache(path: Path, input_format: InputFormat) -> np.ndarray:
    """Decode a photo, and scale it down to the largest size at which a sample can show it."""
    image = np.asarray(read_image(path, at_least=input_format.size))
    return shrink_pixels(image, input_format.scale_of(image) * math.exp(_MAX_LOG_ZOOM))


def _random_resize(image: np.ndarray, input_format: InputFormat, rng: random.Random, strength: float) -> np.ndarray:
    """Scale the image to the input size, with a random zoom and stretch."""
    cv2 = dependencies.import_opencv()
    height, width = image.shape[:2]
    base_scale = input_format.scale_of(image)
    min_log_zoom = 0 if input_format.is_centre_cropped else -_MAX_LOG_ZOOM
    scale = base_scale * math.exp(strength * rng.uniform(min_log_zoom, _MAX_LOG_ZOOM))
    stretch = math.exp(rng.uniform(-_MAX_LOG_STRETCH, _MAX_LOG_STRETCH))
    new_width = max(round(width * scale * stretch), 1)
    new_height = max(round(height * scale), 1)
    return cv2.resize(image, (new_width, new_height), interpolation=cv2.INTER_LINEAR)


def _random_shift_and_flip(image: np.ndarray, input_format: InputFormat, rng: random.Random) -> np.ndarray:
    """Place the image near the centre of a canvas of the input size, mirrored half of the time."""

    def offset(canvas_side: int, image_side: int) -> int:
        return (canvas_side - image_side) // 2 + round(canvas_side * rng.uniform(-_MAX_SHIFT, _MAX_SHIFT))

    cv2 = dependencies.import_opencv()
    height, width = image.shape[:2]
    canvas_height, canvas_width = input_format.size
    left = offset(canvas_width, width)
    top = offset(canvas_height, height)
    is_flipped = rng.choice([False, True])
    x_transform = [-1, 0, left + width - 1] if is_flipped else [1, 0, left]
    return cv2.warpAffine(
        image,
        np.array([x_transform, [0, 1, top]], np.float32),
        (canvas_width, canvas_height),
        flags=cv2.INTER_NEAREST,
        borderMode=cv2.BORDER_REFLECT if input_format.is_centre_cropped else cv2.BORDER_CONSTANT,
        borderValue=(LETTERBOX_GRAY,) * 3,
    )


def _random_colour_jitter(image: np.ndarray, rng: random.Random, strength: float) -> np.ndarray:
    """Change the saturation, brightness and tint, all with one 3×3 colour matrix."""
    saturation = 1 + strength * rng.uniform(-_MAX_SATURATION_CHANGE, _MAX_SATURATION_CHANGE)
    brightness = 1 + strength * rng.uniform(-_MAX_BRIGHTNESS_CHANGE, _MAX_BRIGHTNESS_CHANGE)
    gains = np.array([[brightness + rng.uniform(-_MAX_TINT, _MAX_TINT)] for _ in range(3)])
    saturation_matrix = saturation * np.eye(3) + (1 - saturation) / 3
    return dependencies.import_opencv().transform(image, gains * saturation_matrix)


class AugmentedLoader:
    """Draws samples, which are randomly augmented copies of the photos. The seed decides them, whatever the threads do.

    No labels have to follow the image, so any augmentation will do: zoom, shift, flip, colour jitter, and splicing in a
    part of another photo.
    """

    def __init__(self, paths: Sequence[Path], input_format: InputFormat, seed: int) -> None:
        self._paths = paths
        self._input_format = input_format
        self._rng = random.Random(seed)
        self.unreadable: dict[Path, str] = {}  # the photos that became unreadable while in use, each with the reason
        self.is_mild = False  # set it to draw samples that are closer to the photos
        self._cache: dict[Path, np.ndarray] = {}
        self._cached_bytes = 0
        self._cache_lock = threading.Lock()

    def _read(self, path: Path) -> np.ndarray:
        """Return a decoded photo. The cache evicts none, since photos come in random order and none is likelier."""
        if path in self._cache:
            return self._cache[path]
        image = _decode_for_cache(path, self._input_format)
        with self._cache_lock:
            if path not in self._cache and self._cached_bytes + image.nbytes <= _CACHE_BUDGET_BYTES:
                self._cache[path] = image
                self._cached_bytes += image.nbytes
        return image

    def _load_augmented(self, path: Path, rng: random.Random, strength: float = 1) -> np.ndarray:
        """Read and augment this photo or, if it has become unreadable, a random other one."""
        for _ in range(_MAX_READ_ATTEMPTS):
            try:
                image = self._read(path)
            except UnusableImageError:
                self.unreadable[path] = "it became unreadable during the run"
                path = rng.choice(self._paths)
                continue
            image = _random_resize(image, self._input_format, rng, strength)
            image = _random_shift_and_flip(image, self._input_format, rng)
            return _random_colour_jitter(image, rng, strength)
        raise InputError("The photos can no longer be read. Check that their folder is still there.")

    def _make_sample(self, path: Path, seed: int, is_mild: bool) -> np.ndarray:
        """Return one sample, as uint8 RGB of (height, width, 3)."""
        rng = random.Random(seed)
        if is_mild:
            return self._load_augmented(path, rng, _MILD_STRENGTH)
        sample = self._load_augmented(path, rng)
        if rng.random() < _SPLICE_PROBABILITY:
            width = sample.shape[1]
            seam = round(width * rng.uniform(0.3, 0.7))
            second_photo = self._load_augmented(rng.choice(self._paths), rng)
            sample[:, seam:] = second_photo[:, : width - seam]
        return sample

    def batches(self, batch_size: int, device: str) -> Generator[Tensor, None, None]:
        """Yield batches of (batch, channels, height, width) in 0..1, without end. The next one is prefetched."""
        epochs = (self._rng.sample(self._paths, len(self._paths)) for _ in count())
        paths = chain.from_iterable(epochs)
        channels = self._input_format.channels
        with _thread_pool() as pool:

            def submit_batch() -> list[Future[np.ndarray]]:
                return [
                    pool.submit(self._make_sample, next(paths), self._rng.getrandbits(64), self.is_mild)
                    for _ in range(batch_size)
                ]

            prefetched = submit_batch()
            while True:
                current = prefetched
                prefetched = submit_batch()
                pixels = torch.from_numpy(np.stack([sample.result() for sample in current])).to(device)
                rgb = pixels.permute(0, 3, 1, 2).float().div_(255)
                yield rgb if channels == 3 else convert_channels(rgb, channels)
