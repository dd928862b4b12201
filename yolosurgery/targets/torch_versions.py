"""What `torch.load` needs to read a file, worked out from the classes and functions that its pickle names."""

from typing import NamedTuple

from torch import nn

from yolosurgery.checkpoint.checkpoint import Checkpoint

_LAYER_PREFIX = "torch.nn.modules."  # left off the names below
# What came after torch 1.4, the oldest that any YOLOv5 runs on: names, and whole packages.
_INTRODUCED_IN = {
    (1, 5): ["activation.Hardsigmoid"],
    (1, 6): ["activation.Hardswish", "linear._LinearWithBias"],
    (1, 7): ["activation.SiLU", "flatten.Unflatten"],
    (1, 8): ["pixelshuffle.PixelUnshuffle"],
    (1, 9): ["activation.Mish", "linear.NonDynamicallyQuantizableLinear", "torch.nn.utils.parametrize."],
    (1, 10): ["torch.torch_version.", "torch.ao."],
    (1, 11): ["torch._tensor._rebuild_from_type_v2"],
    (2, 0): ["torch._utils._rebuild_parameter_with_state"],
    (2, 1): ["padding.CircularPad2d"],
    (2, 4): ["normalization.RMSNorm"],
}


class TorchRequirement(NamedTuple):
    """A minimum version of torch, and the reason for it."""

    version: tuple[int, int]
    needed_for: str

    @property
    def version_text(self) -> str:
        """The version as text, such as "1.9"."""
        return format_version(self.version)


def format_version(version: tuple[int, int]) -> str:
    """Return a version as "major.minor"."""
    major, minor = version
    return f"{major}.{minor}"


def find_oldest_torch(checkpoint: Checkpoint) -> TorchRequirement:
    """Return the oldest torch that loads the file and computes the same with it."""
    if checkpoint.legacy_container:
        requirements = [TorchRequirement((1, 4), "any YOLOv5")]
    else:
        requirements = [TorchRequirement((1, 6), "its zip container")]
    for python_module, name in sorted(checkpoint.pickle_globals):
        path = f"{python_module}.{name}".removeprefix(_LAYER_PREFIX)
        for version, prefixes in _INTRODUCED_IN.items():
            if path.startswith(tuple(prefixes)):
                requirements.append(TorchRequirement(version, name))
    for model in checkpoint.models.values():
        for module in model.modules():
            # Older versions load this, and compute the exact GELU.
            if isinstance(module, nn.GELU) and module.approximate == "tanh":
                requirements.append(TorchRequirement((1, 12), "GELU(tanh)"))
            if isinstance(module, nn.Upsample) and module.mode == "nearest-exact":
                requirements.append(TorchRequirement((1, 11), "Upsample's nearest-exact"))
    return max(requirements, key=lambda requirement: requirement.version)


def notes_on_portability(checkpoint: Checkpoint) -> list[str]:
    """Return a note if `torch.load` reads the file only on one operating system, or with a recent Python or numpy."""
    python_modules = {module for module, _ in checkpoint.pickle_globals}
    needs = []
    if any(name == "WindowsPath" for _, name in checkpoint.pickle_globals):
        needs.append("Windows")
    if "pathlib._local" in python_modules:
        needs.append("Python 3.13")
    if any(module.startswith("numpy._core") for module in python_modules):
        needs.append("a recent numpy")
    if not needs:
        return []
    return [
        f"torch loads this file only with {' and '.join(needs)}. Any conversion removes that need, such as --strip."
    ]
