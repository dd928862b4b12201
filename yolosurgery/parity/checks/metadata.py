"""Checks of what must agree besides the tensors. A model with the right numbers and the wrong names is still wrong."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from yolosurgery.backends.runner import ModelMetadata
from yolosurgery.data.class_names import match_class_names
from yolosurgery.errors import format_count
from yolosurgery.graph.interface import ClassSelection
from yolosurgery.parity.decoding.pairing import ModelPair
from yolosurgery.parity.evidence import VerificationEvidence
from yolosurgery.parity.findings import failure
from yolosurgery.results import Finding, MetadataCheck

_UNRECORDED = "not recorded on both sides"
_ANCHOR_RTOL = 1e-3  # fp16 keeps three digits


def check_metadata(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Fail class names, tasks, strides or anchors that differ, and metadata that a graph's own outputs contradict."""
    for row in compare_metadata(evidence.pair, outputs_agree=True):
        if row.same is False:
            yield failure("metadata_differs", name=row.name, detail=row.detail)


def check_reordered_names(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Fail class names that are in another order.

    That is right if the outputs agree, so this runs only if they differ.
    """
    pair = evidence.pair
    if_agreeing, if_differing = (
        _compare_names(pair.a.runner.metadata, pair.b.runner.metadata, pair.a.kept_classes, agree)
        for agree in (True, False)
    )
    if if_agreeing.same and not if_differing.same:
        yield failure("metadata_differs", name=if_differing.name, detail=if_differing.detail)


def compare_metadata(pair: ModelPair, outputs_agree: bool) -> list[MetadataCheck]:
    """Return the rows of the report's metadata table. `outputs_agree` is with the classes paired by name."""
    a = pair.a.runner.metadata
    b = pair.b.runner.metadata
    rows = [_compare_names(a, b, pair.a.kept_classes, outputs_agree)]
    tasks = pair.a.layout.task, pair.b.layout.task
    if "unknown" not in tasks and tasks[0] != tasks[1]:
        rows.append(MetadataCheck("tasks", False, f"A is for {tasks[0]} and B for {tasks[1]}"))
    if a.channels != b.channels:
        rows.append(MetadataCheck("input channels", None, f"A takes {a.channels} and B {b.channels}"))
    for label, model in (("A", pair.a), ("B", pair.b)):
        if model.layout.contradiction and model.runner.network is None:
            rows.append(MetadataCheck(f"outputs and metadata of {label}", False, model.layout.contradiction))
    if "classify" in tasks:
        return rows
    if pair.a.kept_anchors:
        shared = format_count(sum(map(len, pair.a.kept_anchors.values())), "anchor")
        return [*rows, MetadataCheck("anchors", None, f"{shared} are in both, paired by their boxes")]
    return [*rows, _compare_strides(a, b), _compare_all_anchors(pair)]


def _compare_names(a: ModelMetadata, b: ModelMetadata, compared: ClassSelection, outputs_agree: bool) -> MetadataCheck:
    def row(same: bool | None, detail: str) -> MetadataCheck:
        return MetadataCheck("class names", same, detail)

    if a.names is None or b.names is None:
        return row(None, _UNRECORDED)
    is_same_count = len(a.names) == len(b.names)
    pairs = match_class_names(a.names, b.names)
    moved = [index for index in range(min(len(a.names), len(b.names))) if pairs.get(index) != index]
    if is_same_count and not moved:
        spelling = "" if a.names == b.names else ", but for case and spacing"
        return row(True, format_count(len(a.names), "class") + spelling)
    if compared and (outputs_agree or not is_same_count):
        return row(True, f"{format_count(len(compared), 'class')} in both, paired by name")
    if not is_same_count:
        return row(False, f"A has {len(a.names)} classes and B has {len(b.names)}")
    first = moved[0]
    reordered = "the same names in another order: " if len(pairs) == len(a.names) else ""
    return row(False, f"{reordered}class {first} is {a.names[first]!r} in A and {b.names[first]!r} in B")


def _compare_strides(a: ModelMetadata, b: ModelMetadata) -> MetadataCheck:
    """Compare every stride if both models record them, and else the largest."""
    if a.strides and b.strides:
        strides = sorted(a.strides), sorted(b.strides)
    elif a.largest_stride is not None and b.largest_stride is not None:
        strides = [a.largest_stride], [b.largest_stride]
    else:
        return MetadataCheck("strides", None, _UNRECORDED)
    text_a, text_b = (", ".join(f"{stride:g}" for stride in side) for side in strides)
    if strides[0] == strides[1]:
        return MetadataCheck("strides", True, text_a)
    return MetadataCheck("strides", False, f"{text_a} in A and {text_b} in B")


def _finest_first(anchors: Tensor | None, strides: Sequence[float] | None) -> Tensor | None:
    if anchors is None or not strides or len(strides) != len(anchors):
        return anchors
    return anchors[sorted(range(len(strides)), key=strides.__getitem__)]


def _compare_all_anchors(pair: ModelPair) -> MetadataCheck:
    """Compare the anchors in use, and then the second set that an old file holds for later releases."""
    a = pair.a.runner.metadata
    b = pair.b.runner.metadata
    strides_a = a.strides or pair.a.layout.strides
    strides_b = b.strides or pair.b.layout.strides
    in_use = _compare_anchors(_finest_first(a.anchors, strides_a), _finest_first(b.anchors, strides_b))
    later = _compare_anchors(_finest_first(a.v6_anchors, strides_a), _finest_first(b.v6_anchors, strides_b))
    if in_use.same and later.same is False:
        return MetadataCheck("anchors", False, f"of those that v6.0 and later use, {later.detail}")
    return in_use


def _compare_anchors(a: Tensor | None, b: Tensor | None) -> MetadataCheck:
    if a is None or b is None:
        return MetadataCheck("anchors", None, _UNRECORDED)
    if a.shape != b.shape:
        return MetadataCheck("anchors", False, f"A has {a.numel() // 2} and B has {b.numel() // 2}")
    differing = (~torch.isclose(a, b, rtol=_ANCHOR_RTOL, atol=0)).any(2).nonzero()
    if not len(differing):
        return MetadataCheck("anchors", True, f"{a.numel() // 2} anchors")
    size_a, size_b = ("{:.4g}×{:.4g}".format(*side[tuple(differing[0])].tolist()) for side in (a, b))
    return MetadataCheck(
        "anchors", False, f"{len(differing)} differ; the first is {size_a} px in A and {size_b} px in B"
    )
