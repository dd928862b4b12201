"""Matching an optimizer's state dict to a model's parameters, and renumbering it after a rewrite.

A state dict identifies parameters only by position, and each release builds its parameter groups in its own way.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.graph.optimizer import TrainingState, is_norm
from yolosurgery.model.network import Network
from yolosurgery.nn.block import Block, class_name


class ParameterInfo(NamedTuple):
    """A parameter, with all that any release looks at to choose its group."""

    path: str  # such as "model.0.bn.weight"
    name: str  # the last part of the path
    module: Block
    parameter: Tensor
    in_class_branch: bool  # of an anchor-free head


class ParamGroupLayout(NamedTuple):
    """How one release divides a model's parameters into the optimizer's groups."""

    roles: tuple[str, ...]  # one for each group, in the optimizer's order
    role_of: Callable[[ParameterInfo], str | None]  # None for a parameter that the release does not train


def _role_by_path(info: ParameterInfo) -> str:
    """Choose by substrings of the parameter's path."""
    if ".bias" in info.path:
        return "bias"
    return "weight" if ".weight" in info.path and ".bn" not in info.path else "norm"


def _role_by_attribute(info: ParameterInfo) -> str | None:
    """Take only each module's `weight` and `bias`. That misses others, such as attention's input projection."""
    if info.name == "weight":
        return "norm" if class_name(info.module) in ("BatchNorm2d", "SyncBatchNorm") else "weight"
    return "bias" if info.name == "bias" else None


def _role_by_module(info: ParameterInfo) -> str:
    """Take every parameter, and recognise any kind of normalisation layer."""
    if info.name == "bias":
        return "bias"
    return "norm" if info.name == "weight" and is_norm(info.module) else "weight"


def _role_in_ultralytics(info: ParameterInfo) -> str:
    if "bias" in info.path:
        return "bias"
    return "norm" if is_norm(info.module) else "weight"


def _role_in_musgd(info: ParameterInfo) -> str:
    """Give matrices and kernels to Muon. A "+" marks the class branches, which have a learning rate of their own."""
    role = "muon" if info.parameter.ndim in (2, 4) else _role_in_ultralytics(info)
    return f"{role}+" if info.in_class_branch else role


_MUSGD_ROLES = ("weight+", "weight", "norm+", "norm", "bias+", "bias", "muon+", "muon")
PARAM_GROUP_LAYOUTS = {
    "norm first": ParamGroupLayout(("norm", "weight", "bias"), _role_by_attribute),  # v4.0 to v6.1
    "bias first": ParamGroupLayout(("bias", "weight", "norm"), _role_by_module),  # v7.0 and later
    "norm first, by path": ParamGroupLayout(("norm", "weight", "bias"), _role_by_path),  # through v3.1
    "bias first, by attribute": ParamGroupLayout(("bias", "weight", "norm"), _role_by_attribute),  # v6.2
    "ultralytics": ParamGroupLayout(("weight", "norm", "bias"), _role_in_ultralytics),
    "ultralytics MuSGD": ParamGroupLayout(_MUSGD_ROLES, _role_in_musgd),
    "one group": ParamGroupLayout(("all",), lambda info: "all"),
}


def _iterate_parameters(network: Network) -> Iterator[ParameterInfo]:
    class_branches = set(network.head.class_branches())
    for prefix, module in network.root.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            yield ParameterInfo(f"{prefix}.{name}", name, module, parameter, in_class_branch=module in class_branches)


def group_parameters(network: Network, layout: ParamGroupLayout) -> list[list[Tensor]]:
    """Return the network's parameters in the groups, and in the order, that `layout` gives them."""
    groups: dict[str, list[Tensor]] = {role: [] for role in layout.roles}
    for info in _iterate_parameters(network):
        role = layout.role_of(info)
        if role is not None:
            groups[role].append(info.parameter)
    return list(groups.values())


def _is_well_formed(saved: Any) -> bool:
    """Return whether `saved` has the structure of an optimizer's state dict."""
    return (
        isinstance(saved, dict)
        and isinstance(saved.get("state"), dict)
        and all(isinstance(entry, dict) for entry in saved["state"].values())
        and isinstance(saved.get("param_groups"), list)
        and all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in saved["param_groups"])
        and all(type(key) is int for group in saved["param_groups"] for key in group["params"])
    )


def _pair_keys_with_parameters(saved: dict[str, Any], groups: list[list[Tensor]]) -> Iterator[tuple[int, Tensor]]:
    """Yield each key of the saved state, with the parameter at the same position in `groups`."""
    for saved_group, parameters in zip(saved["param_groups"], groups, strict=True):
        yield from zip(saved_group["params"], parameters, strict=True)


def _matches_groups(saved: Any, groups: list[list[Tensor]]) -> bool:
    """Return whether the saved groups have these sizes, and each state tensor has its parameter's shape."""
    if not _is_well_formed(saved):
        return False
    if [len(group["params"]) for group in saved["param_groups"]] != [len(group) for group in groups]:
        return False
    for key, parameter in _pair_keys_with_parameters(saved, groups):
        for value in saved["state"].get(key, {}).values():
            if isinstance(value, Tensor) and value.ndim > 0 and value.shape != parameter.shape:
                return False
    return True


class SavedOptimizer:
    """An optimizer's state dict, bound to the parameters of a network.

    `training` holds the groups and the state by parameter. The rewrite engine updates it as it replaces parameters.
    """

    def __init__(self, saved: Any, layout_name: str, groups: list[list[Tensor]]) -> None:
        self._saved = saved
        self._layout_name = layout_name
        bound_groups = [
            {**saved_group, "params": parameters}
            for saved_group, parameters in zip(saved["param_groups"], groups, strict=True)
        ]
        state = {
            parameter: saved["state"][key]
            for key, parameter in _pair_keys_with_parameters(saved, groups)
            if key in saved["state"]
        }
        self.training = TrainingState(bound_groups, state)

    @classmethod
    def from_state_dict(cls, saved: Any, network: Network) -> "SavedOptimizer | None":
        """Bind a state dict to the network's parameters.

        Returns None if no release's layout fits it, or if those that fit disagree on which parameter is which.
        """
        if saved is None:
            return None
        candidates = {name: group_parameters(network, layout) for name, layout in PARAM_GROUP_LAYOUTS.items()}
        matching = {name: groups for name, groups in candidates.items() if _matches_groups(saved, groups)}
        parameter_orders = {tuple(map(id, chain.from_iterable(groups))) for groups in matching.values()}
        if len(parameter_orders) != 1:
            return None
        layout_name = next(iter(matching))
        return cls(saved, layout_name, matching[layout_name])

    def state_dict(self, network: Network, layout_name: str | None = None) -> dict[str, Any]:
        """Return the state dict, numbered for the optimizer that a release will build for `network`.

        `layout_name` names that release's layout. The default is the one that the state was saved in.
        """
        layout = PARAM_GROUP_LAYOUTS[layout_name or self._layout_name]
        state = self.training.state
        settings_by_role = dict(zip(PARAM_GROUP_LAYOUTS[self._layout_name].roles, self.training.groups, strict=True))
        groups = group_parameters(network, layout)
        keys = {parameter: key for key, parameter in enumerate(chain.from_iterable(groups))}
        if settings_by_role.keys() != set(layout.roles) or not state.keys() <= keys.keys():
            raise RequestError(
                "The target's optimizer has no place for part of this training state. "
                f"Pass {flag('--strip', True)} to keep the EMA weights and drop the rest."
            )
        return {
            **self._saved,
            "state": {key: state[parameter] for parameter, key in keys.items() if parameter in state},
            "param_groups": [
                {**settings_by_role[role], "params": [keys[parameter] for parameter in group]}
                for role, group in zip(layout.roles, groups, strict=True)
            ],
        }
