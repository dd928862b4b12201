"""Carrying optimizer state across a rewrite. YOLOv5 restores it by position, so order matters as much as content."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from yolosurgery.errors import RequestError
from yolosurgery.graph.maker import Derived
from yolosurgery.nn.block import Block, class_path

_SECOND_MOMENTS = ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "exp_inf", "sum")


def is_norm(module: Block) -> bool:
    home, name = class_path(module)
    return home.startswith("torch.nn.") and "Norm" in name


def roles(network: Block) -> dict[Tensor, str]:
    """Each parameter, in registration order, as "bias", "norm" or "weight"."""
    return {
        parameter: "bias" if name == "bias" else "norm" if is_norm(module) else "weight"
        for module in network.modules()
        for name, parameter in module.named_parameters(recurse=False)
    }


def carried_state(derived: Derived, state: Mapping[Tensor, dict[str, Any]]) -> dict[str, Any]:
    """The optimizer state of a new parameter: that of its sources, moved as their weights were."""
    known = [state.get(source) or {} for source in derived.sources]
    result = {}
    for key, example in next((entry for entry in known if entry), {}).items():
        if not isinstance(example, Tensor) or example.ndim == 0:
            result[key] = example.clone() if isinstance(example, Tensor) else example
            continue
        parts = [
            example.new_zeros(source.shape) if entry.get(key) is None else entry[key]
            for source, entry in zip(derived.sources, known, strict=True)
        ]
        value = derived.arrange(*parts).clone(memory_format=torch.contiguous_format)
        if key in _SECOND_MOMENTS:
            # A new element with no history, under a step count that has some, would take huge first steps.
            is_moved = derived.arrange(*map(torch.ones_like, parts)) != 0
            value = torch.where(is_moved, value.abs(), value[is_moved].abs().float().mean().to(value.dtype))
        result[key] = value
    return result


@dataclass
class TrainingState:
    """An optimizer's groups and per-parameter state. For a live optimizer these are its own objects."""

    groups: list[dict[str, Any]]
    state: MutableMapping[Tensor, dict[str, Any]]

    def follow(
        self,
        former: Mapping[Tensor, str],
        network: Block,
        lineage: Mapping[Tensor, Derived | None],
        neighbours: Mapping[Tensor, Sequence[Tensor]],
    ) -> None:
        """Swap the parameters that `network` no longer has (of those in `former`) for its new ones."""
        present = roles(network)
        group_of: dict[Tensor, int | None] = {p: n for n, group in enumerate(self.groups) for p in group["params"]}
        for parameter, derived in lineage.items():
            role = present.get(parameter)  # None if a later edit of the same step has replaced it again
            peers = derived.sources if derived else [p for p in neighbours[parameter] if former.get(p) == role]
            peers = peers or [p for p in former if former[p] == role]
            found = {group_of.get(peer) for peer in peers}
            if len(found) > 1 and not derived:
                found.discard(None)
            if len(found) > 1:
                raise RequestError(
                    "The optimizer keeps like parameters of one block in different groups, so we cannot tell "
                    "where a new one belongs. Rewrite the model before you build the optimizer."
                )
            group_of[parameter] = found.pop() if found else None
            if derived and (state := carried_state(derived, self.state)):
                self.state[parameter] = state
        for parameter in {*former, *lineage} - present.keys():
            self.state.pop(parameter, None)
        names = {parameter: name for name, parameter in network.named_parameters()}
        for number, group in enumerate(self.groups):
            foreign = [parameter for parameter in group["params"] if parameter not in former]
            named = dict(zip(group["params"], group.get("param_names", ()), strict=False))
            group["params"][:] = [parameter for parameter in present if group_of.get(parameter) == number] + foreign
            if "param_names" in group:
                group["param_names"] = [names.get(parameter) or named[parameter] for parameter in group["params"]]
