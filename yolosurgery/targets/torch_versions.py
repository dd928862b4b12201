"""The oldest torch that loads a file, from the classes and functions that it names."""

from typing import NamedTuple

from torch import nn

from yolosurgery.checkpoint.checkpoint import Checkpoint

_MODULES = "torch.nn.modules."
# What came after torch 1.4, the oldest that any YOLOv5 runs on: names, and whole packages.
_SINCE = {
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


class Need(NamedTuple):
    version: tuple[int, int]
    why: str

    @property
    def number(self) -> str:
        return "{}.{}".format(*self.version)


def oldest_torch(checkpoint: Checkpoint) -> Need:
    needs = [Need((1, 4), "any YOLOv5") if checkpoint.legacy_container else Need((1, 6), "its zip container")]
    for module, name in sorted(checkpoint.named):
        path = f"{module}.{name}".removeprefix(_MODULES)
        needs += [Need(version, name) for version, starts in _SINCE.items() if path.startswith(tuple(starts))]
    for part in (part for model in checkpoint.models.values() for part in model.modules()):
        if isinstance(part, nn.GELU) and part.approximate == "tanh":  # older ones load it, and compute the exact one
            needs.append(Need((1, 12), "GELU(tanh)"))
        if isinstance(part, nn.Upsample) and part.mode == "nearest-exact":
            needs.append(Need((1, 11), "Upsample's nearest-exact"))
    return max(needs, key=lambda need: need.version)


def portability_notes(checkpoint: Checkpoint) -> list[str]:
    modules = {module for module, _ in checkpoint.named}
    ties = {
        "Windows": any(name == "WindowsPath" for _, name in checkpoint.named),
        "Python 3.13": "pathlib._local" in modules,
        "a recent numpy": any(module.startswith("numpy._core") for module in modules),
    }
    needed = " and ".join(tie for tie, is_so in ties.items() if is_so)
    return [f"torch loads this file only with {needed}. Any conversion cures that, such as --strip."] if needed else []
