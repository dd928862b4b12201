"""How the yaml parsers of different releases read the same row."""

from dataclasses import dataclass, replace

_SCALED = frozenset(
    ("Conv", "DWConv", "Focus", "Bottleneck", "BottleneckCSP", "CrossConv", "MixConv2d", "SPP", "SPPF")
    + ("GhostConv", "GhostBottleneck", "C3", "C3TR", "C3SPP", "C3Ghost")
)
TAKE_THEIR_COUNT = frozenset(("BottleneckCSP", "C3", "C3x", "C3TR", "C3Ghost"))


@dataclass(frozen=True)
class Dialect:
    name: str
    scaled: frozenset[str]  # rows that are given their input width, and whose first argument is multiplied
    has_dilation: bool = False  # Conv and DWConv take it just before `act`
    separate_head_convs: bool = False
    is_ultralytics: bool = False


V1 = Dialect("v1.0", _SCALED | {"nn.Conv2d", "ConvPlus"}, separate_head_convs=True)
V2 = Dialect("v2.0 to v6.1", _SCALED)
V6_2 = Dialect("v6.2", _SCALED | {"C3x", "nn.ConvTranspose2d", "DWConvTranspose2d"})
V7 = replace(V6_2, name="v7.0 and later", has_dilation=True)
ULTRALYTICS = replace(V7, name="ultralytics", is_ultralytics=True)

NEWEST_FIRST = (V7, V6_2, V2)
