"""The ResNet-style bottleneck (1×1, 3×3, 1×1) at full width."""

from collections import OrderedDict

from torch import Tensor, nn

from yolosurgery.nn.activations import ELEMENTWISE_NAMES, Activation

# torch's class name for each value of `activation`. PReLU has weights, and Threshold has no default settings.
_ACTIVATION_NAMES = {name.lower(): name for name in ELEMENTWISE_NAMES if name not in ("PReLU", "Threshold")}


class FullBottleneck(nn.Module):
    """A residual block, `x + 1×1(3×3(1×1 x))`, whose convolutions are all `channels` wide.

    Each is followed by BatchNorm and an activation. `activation` is the lower-case name of a torch activation with no
    weights; `slope` is for "leakyrelu". Without `shortcut`, `x` is not added.
    """

    __module__ = "yolosurgery.nn"  # the name that checkpoints store

    def __init__(self, channels: int, shortcut: bool = True, activation: str = "silu", slope: float = 0.1) -> None:
        super().__init__()
        if activation not in _ACTIVATION_NAMES:
            raise ValueError(f"activation must be one of {', '.join(_ACTIVATION_NAMES)}, not {activation!r}")
        settings = [slope] if activation == "leakyrelu" else []
        act = Activation.named(_ACTIVATION_NAMES[activation], *settings)
        self.cv1 = _build_conv_bn_act(channels, 1, act)
        self.cv2 = _build_conv_bn_act(channels, 3, act)
        self.cv3 = _build_conv_bn_act(channels, 1, act)
        self.add = shortcut

    def forward(self, x: Tensor) -> Tensor:
        """Return a feature map of the same shape as `x`."""
        y = self.cv3(self.cv2(self.cv1(x)))
        return x + y if self.add else y


def _build_conv_bn_act(channels: int, kernel: int, activation: Activation) -> nn.Sequential:
    parts: OrderedDict[str, nn.Module] = OrderedDict()
    parts["conv"] = nn.Conv2d(channels, channels, kernel, padding=kernel // 2, bias=False)
    parts["bn"] = nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)
    parts["act"] = activation.build()
    return nn.Sequential(parts)


def activation_arguments(activation: Activation) -> tuple[str, float]:
    """Return FullBottleneck's `activation` and `slope` for this activation, or SiLU's if it cannot take it."""
    name = activation.name.lower()
    if name not in _ACTIVATION_NAMES:
        return "silu", 0.0
    return name, activation.slope


def register() -> None:
    """Let the yaml parsers of YOLOv5 and ultralytics build `nn.FullBottleneck` rows.

    Both look such names up in `torch.nn`, so this works before or after either is imported.
    """
    nn.FullBottleneck = FullBottleneck  # type: ignore[attr-defined]
