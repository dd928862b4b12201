"""What each release expects of a checkpoint, and which release a checkpoint came from."""

from dataclasses import dataclass, replace

from yolosurgery.nn.activations import OLD_LEAKY, SILU, Activation
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.network import conv_blocks, head_of, is_ultralytics_own, usual_activation
from yolosurgery.nn.stock import ADAPTERS, class_name, class_path
from yolosurgery.yamls import dialects
from yolosurgery.yamls.dialects import Dialect


@dataclass(frozen=True)
class Release:
    name: str
    dialect: Dialect
    kinds: frozenset[str]  # the blocks that it has
    experimental: frozenset[str]  # of those, the ones in models.experimental
    optimizer_layout: str | None = "norm first"  # None if it cannot train the model
    fused_forward: str = "fuseforward"
    detection_root: str = "Model"
    anchor_grid_is_buffer: bool = True
    has_dwconv_class: bool = False
    predicts_with_ema: bool = False
    names_are_dict: bool = False
    fuses_dilation: bool = False
    mix_conv_adds_input: bool = True
    reads_yaml_activation: bool = False
    csp_activation: Activation = OLD_LEAKY
    has_transform_classes: bool = False


MADE_FOR = "made_for"  # a checkpoint key: a file written for v4.0 may otherwise look like a later one


def _after(
    earlier: Release, name: str, gains: str = "", loses: str = "", moves: str = "", **changes: object
) -> Release:
    kinds = (earlier.kinds | set(gains.split())) - set(loses.split())
    experimental = earlier.experimental - set(moves.split())
    return replace(earlier, name=name, kinds=kinds, experimental=experimental, **changes)  # type: ignore[arg-type]


_V4 = Release(
    "v4.0",
    dialects.V2,
    kinds=frozenset(
        ("Conv", "DWConv", "Focus", "Bottleneck", "BottleneckCSP", "C3", "SPP", "Concat", "Contract", "Expand")
        + ("CrossConv", "MixConv2d", "Sum", "Detect", "PooledClassify", "FullBottleneck")
    ),
    experimental=frozenset(("CrossConv", "MixConv2d", "Sum", "GhostConv", "GhostBottleneck")),
)
_V5 = _after(_V4, "v5.0", "GhostConv GhostBottleneck C3TR TransformerBlock TransformerLayer", predicts_with_ema=True)
_V6 = _after(
    _V5,
    "v6.0",
    "SPPF C3SPP C3Ghost",
    moves="GhostConv GhostBottleneck",
    fused_forward="forward_fuse",
    anchor_grid_is_buffer=False,
    has_dwconv_class=True,
)
_V6_1 = _after(_V6, "v6.1", mix_conv_adds_input=False, csp_activation=SILU)
_V6_2 = _after(
    _V6_1,
    "v6.2",
    "C3x DWConvTranspose2d Classify",
    loses="PooledClassify",
    moves="CrossConv",
    dialect=dialects.V6_2,
    optimizer_layout="bias first, by attribute",
    detection_root="DetectionModel",
)
_V7 = _after(
    _V6_2,
    "v7.0",
    "Segment Proto",
    dialect=dialects.V7,
    optimizer_layout="bias first",
    names_are_dict=True,
    fuses_dilation=True,
    reads_yaml_activation=True,
    has_transform_classes=True,
)
# The yaml stays YOLOv5's, for the way back: ultralytics' parser has no anchor-based head.
_ULTRALYTICS = _after(
    _V7, "ultralytics", loses="MixConv2d Sum Contract Expand", optimizer_layout=None, has_transform_classes=False
)
RELEASES = {release.name: release for release in (_V4, _V5, _V6, _V6_1, _V6_2, _V7, _ULTRALYTICS)}


def is_loaded_with_ema(network: Block, keys: set[str]) -> bool:
    """Whether the code that this file is for is v5.0 or later, which predicts with `ema` if there is one."""
    head = head_of(network)
    return MADE_FOR not in keys and ("ema" in keys or "anchor_grid" not in head._buffers or "inplace" in vars(head))


def likely_release(network: Block, keys: set[str]) -> tuple[str, Dialect]:
    """A label and a parser, from the marks that each release leaves. `keys` are those of the checkpoint dict."""
    head, root = head_of(network), class_name(network)
    if is_ultralytics_own(network):
        return "the ultralytics package", dialects.ULTRALYTICS
    if class_path(network)[0] == ADAPTERS:
        return "made for ultralytics by yolosurgery", dialects.V7
    if "md" in vars(network) or ("anchor_grid" in head._buffers and "m" not in head._modules):
        return "v1.0", dialects.V1
    if "anchor_grid" in head._buffers:
        if "inplace" in vars(head):
            return "between v5.0 and v6.0", dialects.V2
        if usual_activation(network).name == "Hardswish":
            return "v3.1", dialects.V2
        if usual_activation(network) == OLD_LEAKY and not any(class_name(layer) == "C3" for layer in network.model):
            return "v2.0 or v3.0", dialects.V2
        return "v5.0" if "ema" in keys else "v4.0 or v5.0", dialects.V2
    convs = list(conv_blocks(network))
    activations = [conv.act for conv in convs]
    if "git" in keys or len(set(activations)) < len(activations) or any(hasattr(conv, "default_act") for conv in convs):
        return "v7.0 or later", dialects.V7
    if root in ("DetectionModel", "ClassificationModel") or "opt" in keys:
        return "v6.2", dialects.V6_2
    return "v6.1" if "date" in keys else "v6.0 or v6.1", dialects.V2
