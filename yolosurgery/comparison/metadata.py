"""What must agree besides the tensors: a model with the right numbers and the wrong names is still wrong."""

import torch
from torch import Tensor

from yolosurgery.parity.subject import Facts
from yolosurgery.results import MetadataCheck

_UNRECORDED = "not recorded on both sides"


def _names(a: list[str] | None, b: list[str] | None) -> MetadataCheck:
    if a is None or b is None:
        return MetadataCheck("class names", None, _UNRECORDED)
    if a == b:
        return MetadataCheck("class names", True, f"{len(a)} class{'es' * (len(a) != 1)}")
    if len(a) != len(b):
        return MetadataCheck("class names", False, f"A has {len(a)} classes and B has {len(b)}")
    index = next(index for index, pair in enumerate(zip(a, b, strict=True)) if pair[0] != pair[1])
    order = "the same names in another order: " if sorted(a) == sorted(b) else ""
    return MetadataCheck("class names", False, f"{order}class {index} is {a[index]!r} in A and {b[index]!r} in B")


def _strides(a: Facts, b: Facts) -> MetadataCheck:
    first, second = (a.strides, b.strides) if a.strides and b.strides else ([a.largest_stride], [b.largest_stride])
    if None in first or None in second:
        return MetadataCheck("strides", None, _UNRECORDED)
    shown = [", ".join(f"{stride:g}" for stride in side) for side in (first, second)]
    return MetadataCheck(
        "strides", first == second, shown[0] if first == second else "{} in A and {} in B".format(*shown)
    )


def _anchors(a: Tensor | None, b: Tensor | None) -> MetadataCheck:
    if a is None or b is None:
        return MetadataCheck("anchors", None, _UNRECORDED)
    if a.shape != b.shape:
        return MetadataCheck("anchors", False, f"A has {a.numel() // 2} and B has {b.numel() // 2}")
    apart = (~torch.isclose(a, b, rtol=1e-3, atol=0)).any(2).nonzero()  # fp16 keeps three digits
    if not len(apart):
        return MetadataCheck("anchors", True, f"{a.numel() // 2} anchors")
    shown = ["{:.4g}×{:.4g}".format(*side[tuple(apart[0])].tolist()) for side in (a, b)]
    return MetadataCheck(
        "anchors", False, f"{len(apart)} differ; the first is {shown[0]} px in A and {shown[1]} px in B"
    )


def compare_metadata(a: Facts, b: Facts) -> list[MetadataCheck]:
    checks = [_names(a.names, b.names)]
    if "unknown" not in (a.task, b.task) and a.task != b.task:
        checks.append(MetadataCheck("tasks", False, f"A is for {a.task} and B for {b.task}"))
    if a.channels != b.channels:
        checks.append(MetadataCheck("input channels", False, f"A takes {a.channels} and B {b.channels}"))
    if "classify" in (a.task, b.task):
        return checks
    own, later = _anchors(a.anchors, b.anchors), _anchors(a.later_anchors, b.later_anchors)
    if own.same and later.same is False:
        own = MetadataCheck("anchors", False, f"of those that v6.0 and later use, {later.detail}")
    return [*checks, _strides(a, b), own]
