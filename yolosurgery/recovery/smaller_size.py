"""Comparing a pruned and recovered model with the simplest alternative: the original at a smaller input size."""

from collections.abc import Callable, Sequence
from pathlib import Path

from yolosurgery.backends.image_size import deployed_format, size_step, trained_size
from yolosurgery.backends.runner import Runner
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import Size
from yolosurgery.errors import InputError, format_size
from yolosurgery.graph import cost
from yolosurgery.nn.block import round_up
from yolosurgery.recovery.scoring import load_photos, make_scorer

_SIZE_STEP = 32  # for a classifier, which takes any size
_MAX_IMAGES = 256
_MAC_SLACK = 1.05  # a smaller size saves time in full, and pruning saves about a tenth less


def _count_macs(model: Runner) -> int:
    assert model.network
    return cost.sum_costs(cost.compute_layer_costs(model.network)).multiply_adds or 0


def _size_with_fraction(size: Size, fraction: float, step: int) -> Size | None:
    """Return the largest size of the same shape that has at most this fraction of the pixels."""
    for longest in range(max(size) // step * step - step, 0, -step):
        height, width = (round_up(side * longest / max(size), step) for side in size)
        if height * width <= fraction * size[0] * size[1]:
            return height, width
    return None


def notes_on_smaller_size(
    original: Runner,
    pruned: Runner,
    size: Size,
    held_out: Sequence[Path],
    dataset: Dataset | None,
    tick: Callable[..., None],
) -> list[str]:
    """Return a note if the original is as fast at some smaller size, and more accurate than `pruned` is at `size`."""
    metadata = [original.metadata]
    fraction = _MAC_SLACK * _count_macs(pruned) / max(_count_macs(original), 1)
    smaller = _size_with_fraction(size, fraction, max(size_step(metadata), _SIZE_STEP))
    if smaller is None:
        return []
    trained = trained_size(metadata) or size
    paths = dataset.images[:: len(dataset.images) // _MAX_IMAGES + 1] if dataset else held_out
    try:
        photos, _ = load_photos(paths, dataset, deployed_format(metadata, max(trained, size)), tick)
        scorer = make_scorer(photos, original, trained, None, tick, dataset)
        scorer.start(original)
        of_smaller = scorer.compare_resized(original, smaller).overall.map50_95
        of_pruned = scorer.compare(pruned, size).overall.map50_95
    except InputError:  # these photos cannot tell, which is no reason to lose the training
        return []
    if of_smaller.b <= of_pruned.b:
        return []
    loses = "loses" if dataset else "is estimated to lose"
    metric = "top-1 accuracy" if original.metadata.task == "classify" else "mAP50-95"
    return [
        f"A smaller input does better, with no training. The original is as fast or faster at {format_size(smaller)}, "
        f"and {loses} {max(-of_smaller.difference, 0):.3f} of {metric} there, against {-of_pruned.difference:.3f} for "
        "this model. `yolosurgery optimize` compares such choices by their measured time."
    ]
