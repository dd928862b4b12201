"""What must agree besides the tensors: a model with the right numbers and the wrong names is still wrong."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from yolosurgery.backends.image_size import trained_size
from yolosurgery.backends.runner import ModelMetadata
from yolosurgery.data.class_names import pair_names
from yolosurgery.data.images import Size
from yolosurgery.errors import counted, size_text, some_of
from yolosurgery.graph.interface import Anchors, ClassSelection
from yolosurgery.parity.decoding.pairing import ModelPair
from yolosurgery.results import MetadataCheck

_Finding = tuple[bool | None, str]  # whether the two are the same, and in what way
_UNRECORDED = None, "not recorded on both sides"


def _names(first: ModelMetadata, second: ModelMetadata, kept: ClassSelection, outputs_agree: bool) -> _Finding:
    a, b = first.names, second.names
    if a is None or b is None:
        return _UNRECORDED
    pairs = pair_names(a, b)
    moved = [index for index in range(min(len(a), len(b))) if pairs.get(index) != index]
    if len(a) == len(b) and not moved:
        return True, counted(len(a), "class") + (", but for case and spacing" if a != b else "")
    if kept and (outputs_agree or len(a) != len(b)):
        return True, f"{counted(len(kept), 'class')} in both, paired by name"
    if len(a) != len(b):
        return False, f"A has {len(a)} classes and B has {len(b)}"
    index, order = moved[0], "the same names in another order: " if len(pairs) == len(a) else ""
    return False, f"{order}class {index} is {a[index]!r} in A and {b[index]!r} in B"


def _strides(a: ModelMetadata, b: ModelMetadata) -> _Finding:
    first: list[float | None] = [*sorted(a.strides)] if a.strides and b.strides else [a.largest_stride]
    second: list[float | None] = [*sorted(b.strides)] if a.strides and b.strides else [b.largest_stride]
    if None in first or None in second:
        return _UNRECORDED
    shown = [", ".join(f"{stride:g}" for stride in side) for side in (first, second)]
    return first == second, shown[0] if first == second else "{} in A and {} in B".format(*shown)


def _anchors(a: Tensor | None, b: Tensor | None) -> _Finding:
    if a is None or b is None:
        return _UNRECORDED
    if a.shape != b.shape:
        return False, f"A has {a.numel() // 2} and B has {b.numel() // 2}"
    apart = (~torch.isclose(a, b, rtol=1e-3, atol=0)).any(2).nonzero()  # fp16 keeps three digits
    if not len(apart):
        return True, f"{a.numel() // 2} anchors"
    shown = ["{:.4g}×{:.4g}".format(*side[tuple(apart[0])].tolist()) for side in (a, b)]
    return False, f"{len(apart)} differ; the first is {shown[0]} px in A and {shown[1]} px in B"


def _finest_first(anchors: Tensor | None, strides: Sequence[float] | None) -> Tensor | None:
    if anchors is None or not strides or len(strides) != len(anchors):
        return anchors
    return anchors[sorted(range(len(strides)), key=lambda level: strides[level])]


def _in_both(anchors: Anchors) -> str:
    return counted(sum(map(len, anchors.values())), "anchor")


def compare_metadata(a: ModelMetadata, b: ModelMetadata, pair: ModelPair, outputs_agree: bool) -> list[MetadataCheck]:
    """Names in another order are right if the outputs, paired by name, agree."""
    checks = [MetadataCheck("class names", *_names(a, b, pair.a.kept, outputs_agree))]
    tasks = pair.a.layout.task, pair.b.layout.task
    if "unknown" not in tasks and tasks[0] != tasks[1]:
        checks.append(MetadataCheck("tasks", False, "A is for {} and B for {}".format(*tasks)))
    if a.channels != b.channels:
        checks.append(MetadataCheck("input channels", None, f"A takes {a.channels} and B {b.channels}"))
    for label, side in (("A", pair.a), ("B", pair.b)):
        if side.layout.contradiction and side.runner.network is None:
            checks.append(MetadataCheck(f"outputs and metadata of {label}", False, side.layout.contradiction))
    if "classify" in tasks:
        return checks
    if pair.a.anchors:
        return [
            *checks,
            MetadataCheck("anchors", None, f"{_in_both(pair.a.anchors)} are in both, paired by their boxes"),
        ]
    orders = a.strides or pair.a.layout.strides, b.strides or pair.b.layout.strides
    own = _anchors(_finest_first(a.anchors, orders[0]), _finest_first(b.anchors, orders[1]))
    later = _anchors(_finest_first(a.later_anchors, orders[0]), _finest_first(b.later_anchors, orders[1]))
    anchors = (False, f"of those that v6.0 and later use, {later[1]}") if own[0] and later[0] is False else own
    return [*checks, MetadataCheck("strides", *_strides(a, b)), MetadataCheck("anchors", *anchors)]


def scope_of(pair: ModelPair) -> str | None:
    """If the two can be the same only in part."""
    a, b = pair.a.runner.metadata, pair.b.runner.metadata
    parts = []
    if a.sees_colour != b.sees_colour:
        parts.append("for gray images")
    elif a.sees_colour and a.channels != b.channels:
        parts.append(f"from the {min(a.channels, b.channels)} channels in both")
    if pair.a.anchors:
        parts.append(f"on the {_in_both(pair.a.anchors)} in both")
    if pair.a.kept and pair.b.kept:
        numbers = "" if list(pair.a.kept) == list(pair.b.kept) else " (under other numbers)"
        parts.append(f"on the {counted(len(pair.b.kept), 'class')} in both{numbers}")
    return ", ".join(parts) or None


def note_on_unknown_trained_size(models: Sequence[ModelMetadata], name: str, size: Size) -> list[str]:
    """Return a note if the original's mAP is at a size that may not be the one that it was trained at."""
    if trained_size(models) or any(models[0].fixed_size):
        return []
    return [
        f"{name} does not record the image size that it was trained at, so it was scored at {size_text(size)} too. "
        "If it was trained at another size, what this one costs is not counted."
    ]


def layout_notes(pair: ModelPair) -> Iterator[str]:
    """What the comparison took for granted, or left out."""
    for side in (pair.a, pair.b):
        if side.layout.borrows_anchors:
            path = side.runner.info.path
            yield f"{path} records no anchors, so it was decoded with the other model's. Check your decoder's."
    if pair.a.kept and pair.b.kept:
        counts = [len(side.runner.metadata.names or ()) for side in (pair.a, pair.b)]
        shown = ", ".join((pair.b.names or [])[:8]) + (", …" if len(pair.b.kept) > 8 else "")
        yield f"A has {counted(counts[0], 'class')} and B has {counts[1]}. These were compared, by name: {shown}."
        if left_out := [name for n, name in enumerate(pair.a.runner.metadata.names or ()) if n not in pair.a.kept]:
            yield f"These classes of A were neither compared nor scored: {some_of(left_out)}."
    if pair.a.anchors:
        yield (
            "One model has more anchors than the other, as after a merge. What those detect was not compared. "
            "With --data, the mAP counts every anchor."
        )
    if pair.unread:
        yield f"These outputs are no part of the predictions, and were not compared: {', '.join(pair.unread[:8])}."
