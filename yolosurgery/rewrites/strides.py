"""--strides: keep some detection levels. No level reads another's predictions, so the kept ones are unchanged.

A layer goes too, if it fed a dropped level and feeds nothing that stays.
"""

from collections.abc import Iterable, Sequence
from functools import partial

import torch

from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.graph.edit import Already, Edit, Outcome, Refusal, Site, refuse_non_stock, refuse_separate_head_convs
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


def _format_strides(strides: Iterable[float]) -> str:
    return ", ".join(f"{stride:g}" for stride in strides)


def _with_ancestors(network: Network, layers: Iterable[int]) -> set[int]:
    """Return these layers, and all that they depend on."""
    found = set(layers)
    for index in reversed(range(len(network.layers) - 1)):
        if index in found:
            found.update(network.sources(index))
    return found - {IMAGE}


def _find_dead_layers(network: Network, kept_levels: Sequence[int]) -> set[int]:
    """Return the layers that feed only the head's dropped levels."""
    head_index = len(network.layers) - 1
    body = set(range(head_index))
    head_inputs = network.sources(head_index)
    unrelated = body - _with_ancestors(network, head_inputs)  # such as a fork's second head
    kept_inputs = [head_inputs[level] for level in kept_levels]
    return body - _with_ancestors(network, [*unrelated, *kept_inputs])


def _build(kept_levels: list[int], make: Maker) -> list[Block]:
    head = Head(clone(make.layer))
    head.keep_levels(kept_levels)
    return [head.module]


def _refuse_head(site: Site, kept_levels: Sequence[int]) -> Refusal | None:
    """Return a refusal if the model's head cannot be cut to these levels."""
    network = site.network
    head = network.head
    if head.task == "classify":
        return Refusal("a classifier has no detection levels")
    if not head.is_detector or not network.is_wired:
        return refuse_non_stock(site, "it is not known to be a YOLOv5 head that reads one layer for each level")
    if not site.has_weights and network.describe_non_stock():
        return Refusal(
            "the strides of a yaml with a fork's rows are unknown", f"Convert the checkpoint, with {flag('--repo')}"
        )
    if not head.holds_convs:
        return refuse_separate_head_convs()
    if head.masks and 0 not in kept_levels:
        return Refusal(f"its masks are made from the level of stride {head.strides[0]:g}", "Keep that one")
    return None


def _plan_head(site: Site, kept_levels: list[int], summary: tuple[str, str]) -> Edit:
    network = site.network
    head = network.head
    kept_strides = [head.strides[level] for level in kept_levels]
    root_strides = list(kept_strides)
    # YOLOv5 pads images to the root's largest stride, and the backbone may still go that deep.
    deepest = network.largest_stride or 0
    if deepest > max(kept_strides):
        root_strides.append(deepest)
    yaml = {}
    if head.is_anchored and isinstance((network.yaml or {}).get("anchors"), list):
        yaml["anchors"] = [head.yaml_anchors[level] for level in kept_levels]
    kept_anchors = dict.fromkeys(kept_strides, range(head.candidates_per_cell))
    return Edit(
        partial(_build, kept_levels),
        kept_inputs=kept_levels,
        root={"stride": torch.tensor(root_strides, device=head.stride_tensor.device)},
        yaml=yaml,
        interface=Interface(anchors=(kept_anchors, kept_anchors)),
        summary=summary,
        note=_NOTE if site.has_weights else None,
    )


def plan(site: Site, options: RewriteOptions) -> Outcome:
    """Plan to drop levels from the head, or to remove a layer that only those levels need."""
    head = site.network.head
    wanted = options.strides or ()
    kept_levels = [level for level, stride in enumerate(head.strides) if stride in wanted]
    if refusal := _refuse_head(site, kept_levels):
        return refusal if site.is_head else None
    all_strides = _format_strides(head.strides)
    if missing := [stride for stride in wanted if stride not in head.strides]:
        raise RequestError(f"The model has no level of stride {missing[0]}. Choose from {all_strides}.")
    summary = (f"strides {all_strides}", _format_strides(head.strides[level] for level in kept_levels))
    if site.is_head:
        if len(kept_levels) == head.levels:
            return Already("those are its strides")
        return _plan_head(site, kept_levels, summary)
    if site.index in _find_dead_layers(site.network, kept_levels):
        return Edit(lambda make: [], becomes=0, summary=summary)
    return None
