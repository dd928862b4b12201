"""What each release expects of a checkpoint, and which release a checkpoint came from.

Which blocks a release has is in each block's entry, in `nn/`.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from yolosurgery.model.network import Network
from yolosurgery.model.origin import later_generation
from yolosurgery.nn.activations import LEGACY_LEAKY_RELU, SILU, Activation
from yolosurgery.nn.block import ADAPTER_MODULE, class_name, class_path
from yolosurgery.nn.bottlenecks import C3
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.rows import ULTRALYTICS_DIALECT, V1, V2, V6_2, V7, YOLOV5_DIALECTS, Dialect
from yolosurgery.options import Target


@dataclass(frozen=True)
class Release:
    """What one `--target` expects of a checkpoint. The defaults are those of v4.0."""

    name: Target
    number: float  # for comparing releases
    dialect: Dialect = V2  # how its parser reads a yaml's rows
    optimizer_layout: str | None = "norm first"  # as `saved_optimizer` names it; None if it cannot resume a run
    fused_forward: str = "fuseforward"  # the name of Conv's forward method once its BatchNorm is fused
    detection_root: str = "Model"  # the class of a detector's root module, in models/yolo.py
    anchor_grid_is_buffer: bool = True  # in Detect; later releases compute it from `anchors`
    predicts_with_ema: bool = False  # its loader prefers the checkpoint's `ema` to its `model`
    names_are_dict: bool = False  # `model.names` is {index: name}, and not a list
    reads_yaml_activation: bool = False  # its parser obeys the yaml's `activation` key
    csp_activation: Activation = LEGACY_LEAKY_RELU  # the one that it builds a BottleneckCSP with
    has_transform_classes: bool = False  # those that a classifier's pickled `transforms` name
    oldest_torch: tuple[int, int] = (1, 7)  # that its requirements allow

    @property
    def is_ultralytics(self) -> bool:
        """Whether this is the ultralytics package, and no release of YOLOv5's repository."""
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
# The yaml stays YOLOv5's until the file is written: see `checkpoint/ultralytics_form.py`.
_ULTRALYTICS = replace(_V7, name="ultralytics", optimizer_layout=None, has_transform_classes=False, oldest_torch=(2, 5))
RELEASES = {release.name: release for release in (_V4, _V5, _V6, _V6_1, _V6_2, _V7, _ULTRALYTICS)}


class ReleaseGuess(NamedTuple):
    """The release that a model most likely came from."""

    description: str  # for the user, such as "v6.0 or v6.1"
    dialect: Dialect


def _describe_release_before_v6(network: Network, checkpoint_keys: Collection[str]) -> str:
    """Tell apart the releases from v2.0 on whose Detect keeps `anchor_grid` as a buffer."""
    if not network.head.may_be_from_v4:
        return "between v5.0 and v6.0"
    activation = network.default_activation
    if activation.name == "Hardswish":
        return "v3.1"
    if activation == LEGACY_LEAKY_RELU and C3.name not in map(class_name, network.layers):
        return "v2.0 or v3.0"
    return "v5.0" if "ema" in checkpoint_keys else "v4.0 or v5.0"


def _has_default_activation(network: Network) -> bool:
    """Return whether the Convs show v7.0's `default_act`: by that name, or by sharing one activation module."""
    convs = list(conv_blocks(network.root))
    activations = [conv.act for conv in convs]
    return len(set(activations)) < len(activations) or any(hasattr(conv, "default_act") for conv in convs)


def guess_release(network: Network, checkpoint_keys: Collection[str] = ()) -> ReleaseGuess:
    """Guess the release that saved a model, from the traces that each leaves in it and in the checkpoint dict."""
    head = network.head
    root_module, root_class = class_path(network.root)
    generation = later_generation(network)
    if network.is_ultralytics_model:
        if generation:
            return ReleaseGuess(f"{generation}, of the ultralytics package", ULTRALYTICS_DIALECT)
        return ReleaseGuess("the ultralytics package", ULTRALYTICS_DIALECT)
    if generation:
        return ReleaseGuess(f"{generation}, or a fork with its head", V2)
    if root_module == ADAPTER_MODULE:
        return ReleaseGuess("made for ultralytics by yolosurgery", V7)
    if network.yaml_key == "md" or (head.stores_anchor_grid and not head.holds_convs):
        return ReleaseGuess("v1.0", V1)
    if head.stores_anchor_grid:
        return ReleaseGuess(_describe_release_before_v6(network, checkpoint_keys), V2)
    if "git" in checkpoint_keys or _has_default_activation(network):
        return ReleaseGuess("v7.0 or later", V7)
    if root_class in ("DetectionModel", "ClassificationModel") or "opt" in checkpoint_keys:
        return ReleaseGuess("v6.2", V6_2)
    return ReleaseGuess("v6.1" if "date" in checkpoint_keys else "v6.0 or v6.1", V2)


def rank_dialects(source_dialect: Dialect, stays_in_release: bool) -> list[Dialect]:
    """Return the yaml dialects to write new rows in, best first.

    A model that goes on training in the release that it came from prefers that release's dialect. A finished model is
    most likely fine-tuned in v7.0 or master. v1.0's and ultralytics' dialects have no alternative.
    """
    if source_dialect not in YOLOV5_DIALECTS:
        return [source_dialect]
    preferred = [source_dialect] if stays_in_release else []
    return list(dict.fromkeys([*preferred, *YOLOV5_DIALECTS]))
