"""The textbook bottleneck at full width."""

from collections import OrderedDict

from torch import Tensor, nn

from yolosurgery.nn.activations import NAMES, Activation

_BY_LOWER_CASE = {name.lower(): name for name in NAMES if name not in ("PReLU", "Threshold")}


class FullBottleneck(nn.Module):
    """`x + 1×1(3×3(1×1 x))`, each convolution `channels` wide and followed by BatchNorm and an activation.

    `activation` is the lower-case name of a torch activation with no weights; `slope` is for "leakyrelu".
    """

    __module__ = "yolosurgery.nn"  # the name that checkpoints store

    def __init__(self, channels: int, shortcut: bool = True, activation: str = "silu", slope: float = 0.1) -> None:
        super().__init__()
        if activation not in _BY_LOWER_CASE:
            raise ValueError(f"activation must be one of {', '.join(_BY_LOWER_CASE)}, not {activation!r}")

        def unit(kernel: int) -> nn.Sequential:
            parts: OrderedDict[str, nn.Module] = OrderedDict()
            parts["conv"] = nn.Conv2d(channels, channels, kernel, padding=kernel // 2, bias=False)
            parts["bn"] = nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)
            parts["act"] = Activation.named(_BY_LOWER_CASE[activation], *[slope] * (activation == "leakyrelu")).build()
            return nn.Sequential(parts)

        self.cv1, self.cv2, self.cv3 = unit(1), unit(3), unit(1)
        self.add = shortcut

    def forward(self, x: Tensor) -> Tensor:
        y = self.cv3(self.cv2(self.cv1(x)))
        return x + y if self.add else y


def nearest_it_takes(activation: Activation) -> tuple[str, float]:
    """FullBottleneck's `activation` and `slope`."""
    name = activation.name.lower()
    return (name, activation.slope) if name in _BY_LOWER_CASE else ("silu", 0.0)


def register() -> None:
    """Let the yaml parsers of YOLOv5 and ultralytics build `nn.FullBottleneck` rows.

    Both look such names up in `torch.nn`, so this works before or after either is imported.
    """
    nn.FullBottleneck = FullBottleneck  # type: ignore[attr-defined]
