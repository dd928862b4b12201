"""Making a model into what one release expects. The releases' differences are in `releases.py`."""

from typing import Any

import torch
from torch import nn

from yolosurgery.checkpoint.checkpoint import Checkpoint
from yolosurgery.errors import RequestError
from yolosurgery.nn.activations import SILU, Activation
from yolosurgery.nn.blocks import Block, mix_conv_adds_input, norm_of
from yolosurgery.nn.family import fuse_forward, ultralytics_home
from yolosurgery.nn.heads import pixel_anchors
from yolosurgery.nn.leaves import pair
from yolosurgery.nn.network import (
    ANCHORED_HEADS,
    class_count,
    class_names,
    conv_blocks,
    head_of,
    is_fused,
    is_ultralytics_own,
    network_of,
    sources,
    task_of,
    unknown_parts,
    usual_activation,
)
from yolosurgery.nn.standin import Attribute, Opaque, StandIn, stand_in_class
from yolosurgery.nn.stock import ADAPTERS, SPECS, class_name, class_path, kind_of
from yolosurgery.targets.releases import MADE_FOR, RELEASES, Release

_ROOTS = {"segment": "SegmentationModel", "classify": "ClassificationModel"}
_ADAPTER_ROOTS = {
    "detect": "AnchorDetectionModel",
    "segment": "AnchorSegmentationModel",
    "classify": "NormalisingClassifier",
}
# ultralytics lacks these classes, but has others with the same state and forward.
_ULTRALYTICS_NAMES = {"CrossConv": "Bottleneck", "C3SPP": "C3"}
_ULTRALYTICS_STATE = ("task", "args", "pt_path", "format", "shape", "strides", "max_det", "agnostic_nms", "xyxy")
_REWRITTEN_AWAY = {"SPPF"}


def _yolov5_kind(module: Block) -> str:
    """The kind that the module has in YOLOv5, even in a file made for ultralytics."""
    kind = kind_of(module) or ""
    if kind == "AnchorDetect":
        return "Segment" if "proto" in module._modules else "Detect"
    if kind == "Bottleneck" and len(set(pair(module.cv1.conv.kernel_size))) > 1:
        return "CrossConv"
    if kind == "C3" and class_name(module.m) == "SPP":
        return "C3SPP"
    return "Classify" if kind == "SoftmaxClassify" else kind


def _lacks(release: Release, module: Block) -> str | None:
    """What the module needs that the release does not have."""
    kind = _yolov5_kind(module)
    if kind in SPECS and kind not in release.kinds | _REWRITTEN_AWAY:
        return {"CrossCSP": "the C3 of v2.0 to v3.1", "PooledClassify": "the Classify of v6.1"}.get(kind, kind)
    if kind in ("Conv", "DWConv") and norm_of(module) and pair(module.conv.dilation) != (1, 1):
        return None if release.fuses_dilation else "a dilated Conv"
    if kind == "MixConv2d" and mix_conv_adds_input(module) != release.mix_conv_adds_input:
        return f"a MixConv2d {'with' if mix_conv_adds_input(module) else 'without'} a residual"
    return None


def check_expressible(network: Block, release: Release) -> None:
    flag = f"--target {release.name}"
    if is_ultralytics_own(network):
        if release.name == "ultralytics":
            return
        raise RequestError(
            f"{flag} is not possible: this is the ultralytics package's own YOLOv5, and no YOLOv5 release has its "
            "anchor-free head. Use it with ultralytics, or export it to ONNX."
        )
    if unknown := unknown_parts(network):
        raise RequestError(f"{flag} is not possible: no release can run {unknown[0]}. Use it with its own fork.")
    if task_of(network) == "unknown":
        raise RequestError(f"{flag} is not possible: the model does not end in a Detect, Segment or Classify layer.")
    for layer in network.model:
        for module in layer.modules():
            if missing := _lacks(release, module):
                parts = list(network.model.modules())
                able = (other.name for other in RELEASES.values() if not any(_lacks(other, part) for part in parts))
                oldest = next(able, None)
                advice = f"The oldest release that can run this model is {oldest}." if oldest else "No target can."
                raise RequestError(f"{flag} cannot run {missing} (layer {layer.i}). {advice}")


def check_training_state(checkpoint: Checkpoint, release: Release) -> None:
    has_optimizer, has_ema = "optimizer" in checkpoint.training_state, len(checkpoint.networks) > 1
    if release.optimizer_layout is None and (has_optimizer or has_ema):
        reason = "ultralytics cannot train an anchor-based head"
    elif has_ema and not release.predicts_with_ema:
        reason = f"{release.name} knows no separate EMA, and would predict with the raw weights"
    else:
        return
    raise RequestError(
        f"The training state cannot cross to --target {release.name}: {reason}. "
        "Pass --strip to keep the EMA weights and drop the rest."
    )


def _class_for(module: Block, release: Release) -> type:
    kind = _yolov5_kind(module)
    name = SPECS[kind].name
    if release.name == "ultralytics":
        if kind in ("Detect", "Segment"):
            return stand_in_class(ADAPTERS, "AnchorDetect")
        name = _ULTRALYTICS_NAMES.get(name, name)
        return stand_in_class(ultralytics_home(name), name)
    home = "yolo" if kind in ("Detect", "Segment") else "experimental" if kind in release.experimental else "common"
    return stand_in_class(f"models.{home}", "Conv" if kind == "DWConv" and not release.has_dwconv_class else name)


def _retarget_head(head: Block, release: Release) -> None:
    pixels = pixel_anchors(head).to(head.anchors.dtype)
    if "anchor_grid" in head._buffers:  # it, and not `anchors`, is what the old releases decoded with
        head.anchors = pixels / head.stride.to(pixels).view(-1, 1, 1)
    for cache in ("anchor_grid", "grid", "detect", "export", "dynamic", "onnx_dynamic", *_ULTRALYTICS_STATE):
        if cache in vars(head) or cache in head._buffers:
            delattr(head, cache)
    if release.anchor_grid_is_buffer:
        head.register_buffer("anchor_grid", pixels.reshape(head.nl, 1, head.na, 1, 1, 2).clone())
    elif "inplace" not in vars(head):
        head.inplace = True
    if "proto" in head._modules and release.name != "ultralytics":
        head.detect = Attribute(stand_in_class("models.yolo", "Detect", Opaque), "forward")


def _retarget_modules(network: Block, release: Release) -> None:
    classes = {m: _class_for(m, release) for m in network.model.modules() if isinstance(m, StandIn)}
    for conv in conv_blocks(network):
        if norm_of(conv) is None:
            conv._modules.pop("bn", None)  # an empty slot makes later releases try to fuse again
            fuse_forward(conv, release.fused_forward)
    if kind_of(head_of(network)) in ANCHORED_HEADS:
        _retarget_head(head_of(network), release)
    else:
        for name in ("export", "format"):
            head_of(network).__dict__.pop(name, None)
    for module in network.model.modules():
        if module in classes:
            module.__class__ = classes[module]
        elif isinstance(module, nn.SyncBatchNorm):  # it needs a process group, and old releases cannot fuse it
            module.__class__ = nn.BatchNorm2d  # type: ignore[assignment]
            vars(module).pop("process_group", None)
        elif isinstance(module, nn.Linear):  # attention's private subclass differs between torch versions
            module.__class__ = nn.Linear
    for layer in network.model:
        layer.type = ".".join(class_path(layer[0] if type(layer) is nn.Sequential else layer))


def wire_portably(network: Block) -> None:
    """v4.0 misreads an absolute `from` on most rows, and a relative one on the head's."""
    for layer in network.model:
        if isinstance(layer.f, int):
            layer.f = sources(layer.f, layer.i)[0] - layer.i
        elif layer is head_of(network):
            layer.f = sources(layer.f, layer.i)
            network.save = sorted({*network.save, *layer.f})


def _retarget_network(network: Block, release: Release) -> None:
    task, names = task_of(network), class_names(network)
    network.nc = class_count(network)
    _retarget_modules(network, release)
    network.names = dict(enumerate(names)) if release.names_are_dict else names
    state = network.__dict__
    for name in _ULTRALYTICS_STATE:
        state.pop(name, None)
    if "md" in state:
        state["yaml"] = state.pop("md")
    if task != "classify":
        state.setdefault("inplace", True)
        state.setdefault("stride", head_of(network).stride)
    if not release.has_transform_classes:
        state.pop("transforms", None)
    if release.name == "ultralytics":
        network.task = task
        state.setdefault("stride", torch.tensor([32.0]))
        network.__class__ = stand_in_class(ADAPTERS, _ADAPTER_ROOTS[task])
    else:
        network.__class__ = stand_in_class("models.yolo", _ROOTS.get(task, release.detection_root))


def _image_size(entries: dict[Any, Any], task: str) -> int:
    options = entries.get("opt")
    size = options.get("imgsz") if isinstance(options, dict) else None
    return size if type(size) is int else 224 if task == "classify" else 640


def retarget(checkpoint: Checkpoint, release: Release) -> None:
    """Change the models' classes and state, and the checkpoint's keys. No layer is added or removed."""
    entries = {
        key: network_of(v) if key in ("model", "ema") and v is not None else v for key, v in checkpoint.entries.items()
    }
    if entries.get("model") is None:
        entries["model"], entries["ema"] = entries["ema"], None
    checkpoint.content = entries
    checkpoint.legacy_container = False
    for network in checkpoint.networks.values():
        _retarget_network(network, release)
    entries.pop("train_args", None)
    for key, value in (("epoch", -1), ("best_fitness", None), ("optimizer", None)):
        entries.setdefault(key, value)
    if release.predicts_with_ema:
        entries.pop(MADE_FOR, None)
        entries.setdefault("ema", None)
    else:
        entries[MADE_FOR] = release.name
    if entries.get("ema") is not None:
        entries.setdefault("updates", 0)
    if release.name == "ultralytics":
        task = entries["model"].task
        entries["train_args"] = {"task": task, "imgsz": _image_size(entries, task)}


def yaml_updates(network: Block, release: Release) -> dict[str, Any]:
    """The live anchors, which AutoAnchor leaves stale in the yaml, and the activation if it is not the default."""
    updates: dict[str, Any] = {}
    if kind_of(head_of(network)) in ANCHORED_HEADS:
        levels = pixel_anchors(head_of(network)).flatten(1).tolist()
        updates["anchors"] = [[int(side) if side.is_integer() else side for side in level] for level in levels]
        updates["nc"] = class_count(network)
    if usual_activation(network) != SILU:
        updates["activation"] = usual_activation(network).spelling
    return updates


def fine_tuning_notes(network: Block, release: Release) -> list[str]:
    """Where the release's train.py would rebuild another function than the one in the file."""
    if release.optimizer_layout is None:
        return ["ultralytics can predict, validate, track and export with this file. To train it, use --target v7.0."]
    notes = []
    if (activation := usual_activation(network)) != SILU and not release.reads_yaml_activation:
        notes.append(
            f"{release.name} predicts with the file's {activation}, but fine-tuning there rebuilds it with SiLU, "
            "and no yaml can prevent it. --target v7.0 keeps the activation."
        )
    own = {Activation.of(part.act) for part in network.modules() if kind_of(part) == "BottleneckCSP"}
    if others := own - {release.csp_activation}:
        notes.append(
            f"Fine-tuning in {release.name} gives each BottleneckCSP {release.csp_activation} in place of its own "
            f"{others.pop()}, and no yaml can prevent it. Prediction is not affected."
        )
    if is_fused(network):
        notes.append("The model is fused, so train.py would take few of its tensors. Fine-tune from the unfused file.")
    return notes
