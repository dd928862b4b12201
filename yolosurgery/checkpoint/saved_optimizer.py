"""A saved optimizer names its parameters only by position. This works out which is which, and numbers them anew."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.graph.optimizer import TrainingState, is_norm
from yolosurgery.model.network import Network
from yolosurgery.nn.block import Block, class_name


class Slot(NamedTuple):
    path: str
    name: str
    module: Block
    parameter: Tensor
    in_class_branch: bool


class Layout(NamedTuple):
    order: tuple[str, ...]
    role: Callable[[Slot], str | None]  # None for a parameter that this release does not train


def _by_path(slot: Slot) -> str:
    if ".bias" in slot.path:
        return "bias"
    return "weight" if ".weight" in slot.path and ".bn" not in slot.path else "norm"


def _by_attribute(slot: Slot) -> str | None:
    if slot.name == "weight":
        return "norm" if class_name(slot.module) in ("BatchNorm2d", "SyncBatchNorm") else "weight"
    return "bias" if slot.name == "bias" else None


def _by_module(slot: Slot) -> str:
    return "bias" if slot.name == "bias" else "norm" if slot.name == "weight" and is_norm(slot.module) else "weight"


def _ultralytics(slot: Slot) -> str:
    return "bias" if "bias" in slot.path else "norm" if is_norm(slot.module) else "weight"


def _muon(slot: Slot) -> str:
    role = "muon" if slot.parameter.ndim in (2, 4) else _ultralytics(slot)
    return f"{role}+" if slot.in_class_branch else role


LAYOUTS = {
    "norm first": Layout(("norm", "weight", "bias"), _by_attribute),  # v4.0 to v6.1
    "bias first": Layout(("bias", "weight", "norm"), _by_module),  # v7.0 and later
    "norm first, by path": Layout(("norm", "weight", "bias"), _by_path),  # through v3.1
    "bias first, by attribute": Layout(("bias", "weight", "norm"), _by_attribute),  # v6.2
    "ultralytics": Layout(("weight", "norm", "bias"), _ultralytics),
    "ultralytics MuSGD": Layout(tuple(r + b for r in ("weight", "norm", "bias", "muon") for b in ("+", "")), _muon),
    "one group": Layout(("all",), lambda slot: "all"),
}


def _slots(network: Network) -> Iterator[Slot]:
    class_branch = set(network.head.class_branches())
    for prefix, module in network.root.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            yield Slot(f"{prefix}.{name}", name, module, parameter, module in class_branch)


def _grouped(network: Network, layout: Layout) -> list[list[Tensor]]:
    roles = [(layout.role(slot), slot.parameter) for slot in _slots(network)]
    return [[parameter for role, parameter in roles if role == wanted] for wanted in layout.order]


def _is_well_formed(saved: Any) -> bool:
    return (
        isinstance(saved, dict)
        and isinstance(saved.get("state"), dict)
        and all(isinstance(entry, dict) for entry in saved["state"].values())
        and isinstance(saved.get("param_groups"), list)
        and all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in saved["param_groups"])
        and all(type(key) is int for group in saved["param_groups"] for key in group["params"])
    )


def _fits(saved: dict[str, Any], groups: list[list[Tensor]]) -> bool:
    if not _is_well_formed(saved) or [len(g["params"]) for g in saved["param_groups"]] != list(map(len, groups)):
        return False
    return all(
        not isinstance(value, Tensor) or value.ndim == 0 or value.shape == parameter.shape
        for group, parameters in zip(saved["param_groups"], groups, strict=True)
        for key, parameter in zip(group["params"], parameters, strict=True)
        for value in saved["state"].get(key, {}).values()
    )


class SavedOptimizer:
    """An optimizer's state dict, bound to the parameters of `network`."""

    @classmethod
    def of(cls, saved: Any, network: Network) -> "SavedOptimizer | None":
        """None unless it is laid out as some release lays it out."""
        candidates = {name: _grouped(network, layout) for name, layout in LAYOUTS.items()} if saved is not None else {}
        fitting = {name: groups for name, groups in candidates.items() if _fits(saved, groups)}
        readings = {tuple(id(parameter) for group in groups for parameter in group) for groups in fitting.values()}
        return cls(saved, *next(iter(fitting.items()))) if len(readings) == 1 else None

    def __init__(self, saved: Any, layout: str, groups: list[list[Tensor]]) -> None:
        self.saved, self.layout = saved, layout
        bound = list(zip(saved["param_groups"], groups, strict=True))
        state = {
            parameter: saved["state"][key]
            for group, parameters in bound
            for key, parameter in zip(group["params"], parameters, strict=True)
            if key in saved["state"]
        }
        self.training = TrainingState([{**group, "params": parameters} for group, parameters in bound], state)

    def state_dict(self, network: Network, layout_name: str | None = None) -> dict[str, Any]:
        """Numbered as the optimizer that a release builds for `network` will be."""
        layout, state = LAYOUTS[layout_name or self.layout], self.training.state
        settings = dict(zip(LAYOUTS[self.layout].order, self.training.groups, strict=True))
        groups = _grouped(network, layout)
        numbers = {parameter: n for n, parameter in enumerate(p for group in groups for p in group)}
        if settings.keys() != set(layout.order) or not state.keys() <= numbers.keys():
            raise RequestError(
                "The target's optimizer has no place for part of this training state. "
                f"Pass {flag('--strip', True)} to keep the EMA weights and drop the rest."
            )
        return {
            **self.saved,
            "state": {number: state[parameter] for parameter, number in numbers.items() if parameter in state},
            "param_groups": [
                {**settings[role], "params": [numbers[parameter] for parameter in group]}
                for role, group in zip(layout.order, groups, strict=True)
            ],
        }
