"""What a file shows of the code that made it: a fork of YOLOv5, or another YOLO altogether."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from yolosurgery.model import history, one_class, trained_size
from yolosurgery.model.network import Network
from yolosurgery.nn.block import class_name, class_path
from yolosurgery.nn.stock import KINDS, non_stock_parts

# The attributes that stock's constructors, training scripts and loaders leave on a root, and those that we do.
STOCK_ROOT_ATTRIBUTES = {
    *vars(nn.Module()),
    *("save", "stride", "names", "nc", "inplace", "yaml", "yaml_file", "md", "hyp", "gr", "class_weights"),
    *("transforms", "task", "args", "pt_path", "total_ops", "total_params"),
    *(one_class.KEPT_ONE_CLASS, one_class.HAD_ONE_CLASS, trained_size.KEY, history.KEY),
}
_STOCK_YAML_KEYS = {
    *("nc", "ch", "anchors", "backbone", "head", "depth_multiple", "width_multiple", "channel_multiple"),
    *("activation", "names", "freeze_renumbered"),
}
_MAX_FOCUS_ARGUMENTS = 6

# The blocks that each generation in the ultralytics package added. The newest is first, as it keeps older blocks too.
_ULTRALYTICS_BLOCKS_BY_GENERATION = {
    "RT-DETR": {"RTDETRDecoder"},
    "YOLO12": {"A2C2f"},
    "YOLO11 or YOLO26": {"C3k2", "C2PSA"},
    "YOLOv10": {"v10Detect", "SCDown"},
    "YOLOv9": {"RepNCSPELAN4"},
    "YOLOv8": {"C2f", "C2"},
}
# Generations with a repo of their own. Forks of YOLOv5 borrow their blocks, so only their heads identify them.
_HEADS_BY_GENERATION = {
    "YOLOv9": {"DDetect", "DualDetect", "DualDDetect", "TripleDDetect"},
    "YOLOv7": {"IDetect", "IAuxDetect", "IKeypoint", "IBin", "ISegment"},
}


def _fork_signs_in_classes(network: Network) -> Iterator[str]:
    if not network.is_wired:
        yield f"its root class {'.'.join(class_path(network.root))} is not stock"
    for index, layer in enumerate(network.layers):
        for part, _ in non_stock_parts(layer):
            if not class_path(part)[0].startswith("torch."):  # stock code can build any of torch's modules
                yield f"the {class_name(part)} of layer {index} is not stock"


def _fork_sign_in_row(row: Any) -> str | None:
    if not isinstance(row, list | tuple) or len(row) != 4 or not isinstance(row[2], str):
        return "is not of stock's form"
    _, _, module, arguments = row
    is_stock_name = any(kind.name == module for kind in KINDS)
    if not is_stock_name and not module.startswith(("nn.", "torch.nn.")):
        return f"names {module[:40]}"
    if module == "Focus" and isinstance(arguments, list) and len(arguments) > _MAX_FOCUS_ARGUMENTS:
        return "gives Focus more arguments than stock's takes"
    return None


def _fork_signs_in_yaml(config: dict[Any, Any]) -> Iterator[str]:
    for key in sorted(map(str, config.keys() - _STOCK_YAML_KEYS)):
        yield f"its yaml has `{key}`, which stock does not read"
    sections = [section for section in (config.get("backbone"), config.get("head")) if isinstance(section, list)]
    rows = [row for section in sections for row in section]
    for index, row in enumerate(rows):
        sign = _fork_sign_in_row(row)
        if sign:
            yield f"row {index} of its yaml {sign}"


def _fork_signs(network: Network) -> Iterator[str]:
    yield from _fork_signs_in_classes(network)
    if network.is_ultralytics_model:  # the package adds attributes and yaml keys from one version to the next
        return
    for name in sorted(map(str, vars(network.root).keys() - STOCK_ROOT_ATTRIBUTES)):
        yield f"the model holds `{name}`, which stock's does not"
    yield from _fork_signs_in_yaml(network.yaml or {})


def find_fork_sign(network: Network) -> str | None:
    """Return a phrase for the first sign that a fork made this model, or None if there is none."""
    return next(_fork_signs(network), None)


def generation_of_classes(class_names: set[str]) -> str | None:
    """Return the generation after YOLOv5 that these classes of the ultralytics package belong to, if any."""
    generations = _ULTRALYTICS_BLOCKS_BY_GENERATION.items()
    return next((generation for generation, blocks in generations if class_names & blocks), None)


def later_generation(network: Network) -> str | None:
    """Return the name of the generation after YOLOv5 that the model belongs to, if any."""
    if network.is_ultralytics_model:
        return generation_of_classes(set(map(class_name, network.root.modules())))
    head_name = class_name(network.head.module)
    return next((generation for generation, heads in _HEADS_BY_GENERATION.items() if head_name in heads), None)
