"""Keeping some detection levels. No level reads another's predictions, so the kept ones are unchanged.

A layer goes too, if it fed a dropped level and feeds nothing that stays.
"""

from collections.abc import Iterable, Sequence
from functools import partial

import torch

from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.graph.edit import SEPARATE_CONVS, Already, Edit, Outcome, Refusal, Site
from yolosurgery.graph.interface import Interface
from yolosurgery.graph.maker import Maker
from yolosurgery.model.copies import clone
from yolosurgery.model.head import Head
from yolosurgery.model.network import IMAGE, Network
from yolosurgery.nn.block import Block
from yolosurgery.options import RewriteOptions

_NOTE = (
    "Objects that only the dropped levels found are lost. "
    "`yolosurgery verify OLD NEW --data data.yaml --accuracy-only` measures what that costs on yours."
)


def _listed(strides: Iterable[float]) -> str:
    return ", ".join(f"{stride:g}" for stride in strides)


def _feeding(network: Network, layers: Iterable[int]) -> set[int]:
    """These layers, and all that they depend on."""
    found = set(layers)
    for index in reversed(range(len(network.layers) - 1)):
        found.update(network.sources(index) if index in found else ())
    return found - {IMAGE}


def _dead(network: Network, levels: Sequence[int]) -> set[int]:
    last = len(network.layers) - 1
    inputs = network.sources(last)
    elsewhere = set(range(last)) - _feeding(network, inputs)  # such as a fork's second head
    return set(range(last)) - _feeding(network, [*elsewhere, *(inputs[level] for level in levels)])


def _build(levels: list[int], make: Maker) -> list[Block]:
    head = Head(clone(make.layer))
    head.keep_levels(levels)
    return [head.module]


def _why_not(site: Site, levels: Sequence[int]) -> str | None:
    network, head = site.network, site.network.head
    if head.task == "classify":
        return "a classifier has no detection levels"
    if not head.is_detector or not network.is_wired:
        return f"it is not known to be a YOLOv5 head that reads one layer for each level. {site.way_out}"
    if not site.has_weights and network.unknown_parts():
        return f"the strides of a yaml with a fork's rows are unknown. Convert the checkpoint, with {flag('--repo')}"
    if not head.has_own_convs:
        return SEPARATE_CONVS
    if head.masks and 0 not in levels:
        return f"its masks are made from the level of stride {head.strides[0]:g}. Keep that one"
    return None


def plan(site: Site, options: RewriteOptions) -> Outcome:
    network, head, wanted = site.network, site.network.head, options.strides or ()
    levels = [level for level, stride in enumerate(head.strides) if stride in wanted]
    if reason := _why_not(site, levels):
        return Refusal(reason) if site.is_head else None
    if missing := [stride for stride in wanted if stride not in head.strides]:
        raise RequestError(f"The model has no level of stride {missing[0]}. Choose from {_listed(head.strides)}.")
    kept = [head.strides[level] for level in levels]
    summary = f"strides {_listed(head.strides)}", _listed(kept)
    if not site.is_head:
        return Edit(lambda make: [], becomes=0, summary=summary) if site.index in _dead(network, levels) else None
    if len(levels) == head.levels:
        return Already("those are its strides")
    # YOLOv5 pads images to the root's largest stride, and the backbone may still go that deep.
    deepest = [stride for stride in [network.largest_stride or 0] if stride > max(kept)]
    note = _NOTE if site.has_weights else None
    anchors = dict.fromkeys(kept, range(head.candidates_per_cell))
    is_listed = head.is_anchored and isinstance((network.yaml or {}).get("anchors"), list)
    return Edit(
        partial(_build, levels),
        kept_inputs=levels,
        root={"stride": torch.tensor([*kept, *deepest], device=head.stride_tensor.device)},
        yaml={"anchors": [head.listed_anchors[level] for level in levels]} if is_listed else {},
        interface=Interface(anchors=(anchors, anchors)),
        summary=summary,
        note=note,
    )
