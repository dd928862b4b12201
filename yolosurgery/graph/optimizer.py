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
    """Return whether a module is any of torch's normalisation layers."""
    python_module, name = class_path(module)
    return python_module.startswith("torch.nn.") and "Norm" in name


def _role_of(module: Block, parameter_name: str) -> str:
    if parameter_name == "bias":
        return "bias"
    return "norm" if is_norm(module) else "weight"


def classify_parameters(model: Block) -> dict[Tensor, str]:
    """Classify each parameter as "bias", "norm" or "weight", as YOLOv5 groups them, in registration order."""
    return {
        parameter: _role_of(module, name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
    }


def _derive_state(derived: Derived, state: Mapping[Tensor, dict[str, Any]]) -> dict[str, Any]:
    """Return the optimizer state of a new parameter: that of its sources, moved as their weights were."""
    source_states = [state.get(source) or {} for source in derived.sources]
    first_state = next((source_state for source_state in source_states if source_state), {})
    new_state = {}
    for key, example in first_state.items():
        if not isinstance(example, Tensor):
            new_state[key] = example
        elif example.ndim == 0:  # such as a step count
            new_state[key] = example.clone()
        else:
            buffers = [
                example.new_zeros(source.shape) if source_state.get(key) is None else source_state[key]
                for source, source_state in zip(derived.sources, source_states, strict=True)
            ]
            new_state[key] = _move_buffers(derived, buffers, is_second_moment=key in _SECOND_MOMENTS)
    return new_state


def _move_buffers(derived: Derived, buffers: Sequence[Tensor], is_second_moment: bool) -> Tensor:
    """Arrange one element-wise buffer of each source, such as its momentum, into the new parameter's."""
    moved = derived.arrange(*buffers).clone(memory_format=torch.contiguous_format)
    if not is_second_moment:
        return moved
    # A new element with no history, under a step count that has some, would take huge first steps.
    has_source = derived.arrange(*map(torch.ones_like, buffers)) != 0
    mean = moved[has_source].abs().float().mean().to(moved.dtype)
    return torch.where(has_source, moved.abs(), mean)


def _choose_group(peers: Sequence[Tensor], group_of: Mapping[Tensor, int | None], are_sources: bool) -> int | None:
    """Return the optimizer group of a new parameter's peers, or None if the optimizer holds none of them."""
    groups = {group_of.get(peer) for peer in peers}
    if len(groups) > 1 and not are_sources:
        groups.discard(None)
    if len(groups) > 1:
        raise RequestError(
            "The optimizer keeps like parameters of one block in different groups, so we cannot tell "
            "where a new one belongs. Rewrite the model before you build the optimizer."
        )
    return groups.pop() if groups else None


@dataclass
class TrainingState:
    """An optimizer's groups and per-parameter state. For a live optimizer these are its very objects, not copies."""

    groups: list[dict[str, Any]]
    state: MutableMapping[Tensor, dict[str, Any]]

    def replace_parameters(
        self,
        old_roles: Mapping[Tensor, str],
        model: Block,
        lineage: Mapping[Tensor, Derived | None],
        neighbours: Mapping[Tensor, Sequence[Tensor]],
    ) -> None:
        """Swap the parameters that a rewritten model no longer has for its new ones, in place.

        Args:
            old_roles: The role of each parameter that the model had before.
            model: The rewritten model.
            lineage: Each new parameter, with how it derives from old ones. It joins their group and gets their state.
            neighbours: For a new parameter with no sources, those of the layer that it replaces. It joins the group of
                the ones with its role.
        """
        new_roles = classify_parameters(model)
        group_of: dict[Tensor, int | None] = {
            parameter: number for number, group in enumerate(self.groups) for parameter in group["params"]
        }
        for parameter, derived in lineage.items():
            role = new_roles.get(parameter)  # None if a later edit of the same step has replaced it again
            if derived:
                peers = list(derived.sources)
            else:
                peers = [neighbour for neighbour in neighbours[parameter] if old_roles.get(neighbour) == role]
            if not peers:
                peers = [old for old, old_role in old_roles.items() if old_role == role]
            group_of[parameter] = _choose_group(peers, group_of, are_sources=derived is not None)
            if derived and (state := _derive_state(derived, self.state)):
                self.state[parameter] = state
        for parameter in {*old_roles, *lineage} - new_roles.keys():
            self.state.pop(parameter, None)

        model_names = {parameter: name for name, parameter in model.named_parameters()}
        for number, group in enumerate(self.groups):
            old_names = dict(zip(group["params"], group.get("param_names", ()), strict=False))
            in_model = [parameter for parameter in new_roles if group_of.get(parameter) == number]
            outside_model = [parameter for parameter in group["params"] if parameter not in old_roles]
            group["params"][:] = in_model + outside_model
            if "param_names" in group:
                group["param_names"] = [
                    model_names.get(parameter) or old_names[parameter] for parameter in group["params"]
                ]
