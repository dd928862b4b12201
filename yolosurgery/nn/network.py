"""Reading a whole model: its layers, their wiring, and what it predicts."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from yolosurgery.errors import InputError
from yolosurgery.nn.activations import IDENTITY, SILU, Activation
from yolosurgery.nn.blocks import Block, norm_of
from yolosurgery.nn.heads import pixel_anchors, scaled_anchors
from yolosurgery.nn.stock import SPECS, class_name, class_path, foreign_parts, kind_of, why_not_stock

IMAGE = -1  # where the first layer's input comes from
ANCHORED_HEADS = ("Detect", "Segment", "AnchorDetect")
DETECTION_HEADS = (*ANCHORED_HEADS, "AnchorFreeDetect")
CLASSIFIER_HEADS = ("Classify", "SoftmaxClassify", "PooledClassify")


def unwrap(model: Any) -> nn.Module:
    """The module behind a ModelEMA, or the model itself."""
    model = model if isinstance(model, nn.Module) else getattr(model, "ema", model)
    if not isinstance(model, nn.Module):
        raise InputError(
            f"Expected a YOLOv5 model or its ModelEMA, not a {type(model).__name__}. Pass the module itself."
        )
    return model


def holders(model: Any) -> list[Any]:
    """From a model down to its network: torch.hub and ultralytics wrap it under `.model`, DDP under `.module`."""
    chain = [model]
    while isinstance(chain[-1], nn.Module):
        children = chain[-1]._modules
        inner = children.get("model", children.get("module"))
        if type(inner) is nn.Sequential and len(inner) > 0 and None not in inner._modules.values():
            return chain
        chain.append(inner)
    raise InputError(f"{class_path(model)[1]} is not a YOLOv5 model: it has no sequence of layers under `.model`.")


def network_of(model: Any) -> Block:
    return holders(model)[-1]


def refresh_wrappers(model: Any) -> None:
    """Wrappers keep their own copies of some of the network's attributes."""
    *wrappers, network = holders(model)
    for wrapper in wrappers:
        for name in {"names", "nc", "yaml"} & vars(wrapper).keys() & vars(network).keys():
            vars(wrapper)[name] = vars(network)[name]


def has_stock_root(network: Block) -> bool:
    kind = kind_of(network)
    return kind is not None and SPECS[kind].is_root


def is_ultralytics_own(network: Block) -> bool:
    return class_path(network)[0].startswith("ultralytics.")


def head_of(network: Block) -> Block:
    return network.model[-1]


def sources(raw: int | list[int], index: int) -> list[int]:
    """The absolute indices in a `from` entry of layer `index`."""
    return [source + index if source < 0 else source for source in ([raw] if isinstance(raw, int) else raw)]


def saved_layers(layers: list[Block]) -> list[int]:
    return sorted(
        source % index
        for index, layer in enumerate(layers)
        for source in ([layer.f] if isinstance(layer.f, int) else layer.f)
        if source != -1
    )


def members(layer: Block) -> list[Block]:
    """The blocks of a layer: itself, or each repeat when its row's count made it a Sequential."""
    return list(layer) if type(layer) is nn.Sequential and len(layer) else [layer]


def layer_name(layer: Block) -> str:
    """The class that users know a layer by, looking through any repeats."""
    return class_name(members(layer)[0])


def repeated(blocks: list[Block]) -> Block:
    """The layer that a row with this many repeats builds."""
    return nn.Sequential(*blocks) if len(blocks) > 1 else blocks[0]


def conv_blocks(module: Block) -> Iterator[Block]:
    return (part for part in module.modules() if "act" in part._modules and kind_of(part) in ("Conv", "DWConv"))


def is_fused(network: Block) -> bool:
    return any(norm_of(conv) is None for conv in conv_blocks(network))


def usual_activation(network: Block) -> Activation:
    found = Counter(Activation.of(conv.act) for conv in conv_blocks(network) if kind_of(conv.act))
    del found[IDENTITY]
    return found.most_common(1)[0][0] if found else SILU


def is_detector(network: Block) -> bool:
    return kind_of(head_of(network)) in DETECTION_HEADS


def task_of(network: Block) -> str:
    head = head_of(network)
    if is_detector(network):
        return "segment" if "proto" in head._modules else "detect"
    return "classify" if kind_of(head) in CLASSIFIER_HEADS else "unknown"


def class_count(network: Block) -> int | None:
    """From the head, because the root's `nc` can be stale."""
    head = head_of(network)
    if kind_of(head) in CLASSIFIER_HEADS:
        last = head._modules.get("linear", head.conv)
        return len(last.weight) if kind_of(last) else None
    return head.nc if kind_of(head) in DETECTION_HEADS else None


def listed_names(names: Any) -> list[str] | None:
    """Class names in index order, from the list or the dict that holds them."""
    if isinstance(names, dict):
        by_index = {str(index): name for index, name in names.items()}
        if by_index.keys() != set(map(str, range(len(names)))):
            return None
        names = [by_index[str(index)] for index in range(len(names))]
    return [str(name) for name in names] if isinstance(names, list | tuple) else None


def class_names(network: Block) -> list[str]:
    return listed_names(vars(network).get("names")) or [str(index) for index in range(class_count(network) or 0)]


def strides_of(network: Block) -> list[float]:
    holder = head_of(network) if is_detector(network) else network
    stride = vars(holder).get("stride")
    return stride.flatten().tolist() if isinstance(stride, Tensor) else []


def anchor_warnings(network: Block) -> list[str]:
    head = head_of(network)
    if kind_of(head) not in ANCHORED_HEADS or pixel_anchors(head).allclose(scaled_anchors(head), rtol=2e-3):
        return []
    return [
        "The file has two sets of anchors that disagree. Releases up to v5.0 decode with `anchor_grid`, as we do; "
        "later ones use `anchors`, and give other boxes. --target makes both the same."
    ]


def unknown_parts(network: Block) -> list[str]:
    """One line for each class in the model that is not stock, with the layers that hold it."""
    lines = []
    if not has_stock_root(network):
        lines.append(f"{'.'.join(class_path(network))} (the root): {why_not_stock(network) or 'it is not a root'}")
    places: dict[tuple[str, str], dict[int, None]] = {}
    for index, layer in enumerate(network.model):
        for part, reason in foreign_parts(layer):
            places.setdefault((".".join(class_path(part)), reason), {})[index] = None
    return lines + [f"{name} ({layer_list(list(layers))}): {reason}" for (name, reason), layers in places.items()]


def layer_list(indices: list[int]) -> str:
    return f"layer{'s' * (len(indices) > 1)} {', '.join(map(str, indices))}"
