"""What a file shows of the code that made it: a fork of YOLOv5, or another YOLO altogether."""

from collections.abc import Iterator

from torch import nn

from yolosurgery.model import one_class, trained_size
from yolosurgery.model.network import Network
from yolosurgery.nn.block import class_name, class_path
from yolosurgery.nn.stock import KINDS, foreign_parts

# What stock's constructors, training scripts and loaders leave on a model, and what its yamls hold.
ROOT_STATE = {
    *vars(nn.Module()),
    *("save", "stride", "names", "nc", "inplace", "yaml", "yaml_file", "md", "hyp", "gr", "class_weights"),
    *("transforms", "task", "args", "pt_path", "total_ops", "total_params"),
    *(one_class.MARK, one_class.WAS_ALONE, trained_size.KEY),
}
_YAML_KEYS = {
    *("nc", "ch", "anchors", "backbone", "head", "depth_multiple", "width_multiple", "channel_multiple"),
    *("activation", "names", "freeze_renumbered"),
}
_FOCUS_ARGUMENTS = 6
# Each generation's own blocks, the newest first: it keeps those of the ones before.
_OF_THE_PACKAGE = {
    "RT-DETR": {"RTDETRDecoder"},
    "YOLO12": {"A2C2f"},
    "YOLO11 or YOLO26": {"C3k2", "C2PSA"},
    "YOLOv10": {"v10Detect", "SCDown"},
    "YOLOv9": {"RepNCSPELAN4"},
    "YOLOv8": {"C2f", "C2"},
}
# Forks of YOLOv5 borrow these generations' blocks, so only their heads tell.
_BY_HEAD = {
    "YOLOv9": {"DDetect", "DualDetect", "DualDDetect", "TripleDDetect"},
    "YOLOv7": {"IDetect", "IAuxDetect", "IKeypoint", "IBin", "ISegment"},
}


def _signs_of_a_fork(network: Network) -> Iterator[str]:
    if not network.is_wired:
        yield f"its root class {'.'.join(class_path(network.root))} is not stock"
    for index, layer in enumerate(network.layers):
        for part, _ in foreign_parts(layer):
            if not class_path(part)[0].startswith("torch."):  # stock code can build any of torch's modules
                yield f"the {class_name(part)} of layer {index} is not stock"
    if network.is_ultralytics_own:  # the package adds attributes and yaml keys from one version to the next
        return
    for name in sorted(map(str, vars(network.root).keys() - ROOT_STATE)):
        yield f"the model holds `{name}`, which stock's does not"
    config = network.yaml or {}
    for key in sorted(map(str, config.keys() - _YAML_KEYS)):
        yield f"its yaml has `{key}`, which stock does not read"
    sections = [rows for rows in (config.get("backbone"), config.get("head")) if isinstance(rows, list)]
    for index, row in enumerate(row for rows in sections for row in rows):
        if not isinstance(row, list | tuple) or len(row) != 4 or not isinstance(row[2], str):
            yield f"row {index} of its yaml is not of stock's form"
        elif row[2] not in [kind.name for kind in KINDS] and not row[2].startswith(("nn.", "torch.nn.")):
            yield f"row {index} of its yaml names {row[2][:40]}"
        elif row[2] == "Focus" and isinstance(row[3], list) and len(row[3]) > _FOCUS_ARGUMENTS:
            yield f"row {index} of its yaml gives Focus more arguments than stock's takes"


def sign_of_a_fork(network: Network) -> str | None:
    return next(_signs_of_a_fork(network), None)


def generation_with(class_names: set[str]) -> str | None:
    """Return the generation after YOLOv5 that these classes of the ultralytics package belong to, if any."""
    return next((name for name, blocks in _OF_THE_PACKAGE.items() if class_names & blocks), None)


def later_yolo(network: Network) -> str | None:
    """Its name, if the model is of a generation after YOLOv5."""
    if not network.is_ultralytics_own:
        return next((name for name, heads in _BY_HEAD.items() if class_name(network.head.module) in heads), None)
    return generation_with(set(map(class_name, network.root.modules())))
