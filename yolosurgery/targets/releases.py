"""What each release expects of a checkpoint, and which release a checkpoint came from.

Which blocks a release has is in each block's entry, in `nn/`.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from yolosurgery.model.network import Network
from yolosurgery.model.origin import later_yolo
from yolosurgery.nn.activations import OLD_LEAKY, SILU, Activation
from yolosurgery.nn.block import ADAPTERS, class_name, class_path
from yolosurgery.nn.bottlenecks import C3
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.rows import NEWEST_FIRST, ULTRALYTICS_PARSER, V1, V2, V6_2, V7, Dialect
from yolosurgery.options import Target


@dataclass(frozen=True)
class Release:
    name: Target
    number: float
    dialect: Dialect = V2
    optimizer_layout: str | None = "norm first"  # None if it cannot train the model
    fused_forward: str = "fuseforward"
    detection_root: str = "Model"
    anchor_grid_is_buffer: bool = True
    predicts_with_ema: bool = False
    names_are_dict: bool = False
    reads_yaml_activation: bool = False
    csp_activation: Activation = OLD_LEAKY
    has_transform_classes: bool = False
    oldest_torch: tuple[int, int] = (1, 7)  # that its requirements allow

    @property
    def is_ultralytics(self) -> bool:
        return self.name == "ultralytics"


_V4 = Release("v4.0", 4.0)
_V5 = replace(_V4, name="v5.0", number=5.0, predicts_with_ema=True)
_V6 = replace(_V5, name="v6.0", number=6.0, fused_forward="forward_fuse", anchor_grid_is_buffer=False)
_V6_1 = replace(_V6, name="v6.1", number=6.1, csp_activation=SILU)
_V6_2 = replace(
    _V6_1,
    name="v6.2",
    number=6.2,
    dialect=V6_2,
    optimizer_layout="bias first, by attribute",
    detection_root="DetectionModel",
)
_V7 = replace(
    _V6_2,
    name="v7.0",
    number=7.0,
    dialect=V7,
    optimizer_layout="bias first",
    names_are_dict=True,
    reads_yaml_activation=True,
    has_transform_classes=True,
)
# The yaml stays YOLOv5's, for the way back: ultralytics' parser has no anchor-based head.
_ULTRALYTICS = replace(_V7, name="ultralytics", optimizer_layout=None, has_transform_classes=False, oldest_torch=(2, 5))
RELEASES = {release.name: release for release in (_V4, _V5, _V6, _V6_1, _V6_2, _V7, _ULTRALYTICS)}


def likely_release(network: Network, keys: Collection[str] = ()) -> tuple[str, Dialect]:
    """A label and a parser, from the marks that each release leaves. `keys` are those of the checkpoint dict."""
    head, (home, root), activation = network.head, class_path(network.root), network.usual_activation
    later = later_yolo(network)
    if network.is_ultralytics_own:
        return f"{later}, of the ultralytics package" if later else "the ultralytics package", ULTRALYTICS_PARSER
    if later:
        return f"{later}, or a fork with its head", V2
    if home == ADAPTERS:
        return "made for ultralytics by yolosurgery", V7
    if network.yaml_key == "md" or (head.stores_anchor_grid and not head.has_own_convs):
        return "v1.0", V1
    if head.stores_anchor_grid:
        if not head.may_be_of_v4:
            return "between v5.0 and v6.0", V2
        if activation.name == "Hardswish":
            return "v3.1", V2
        if activation == OLD_LEAKY and C3.name not in map(class_name, network.layers):
            return "v2.0 or v3.0", V2
        return "v5.0" if "ema" in keys else "v4.0 or v5.0", V2
    convs = list(conv_blocks(network.root))
    activations = [conv.act for conv in convs]
    if "git" in keys or len(set(activations)) < len(activations) or any(hasattr(conv, "default_act") for conv in convs):
        return "v7.0 or later", V7
    if root in ("DetectionModel", "ClassificationModel") or "opt" in keys:
        return "v6.2", V6_2
    return "v6.1" if "date" in keys else "v6.0 or v6.1", V2


def candidate_dialects(own: Dialect, trains_where_it_is: bool) -> list[Dialect]:
    """The parsers to write new rows for, best first. A finished model is most likely fine-tuned in today's code."""
    if own not in NEWEST_FIRST:
        return [own]
    return list(dict.fromkeys([*([own] if trains_where_it_is else []), *NEWEST_FIRST]))
