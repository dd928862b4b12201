"""Making a model into what one release expects. The releases' differences are in `releases.py`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from yolosurgery.checkpoint.checkpoint import MADE_FOR, Checkpoint
from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.graph.engine import Draft
from yolosurgery.model import trained_size
from yolosurgery.model.network import Network
from yolosurgery.model.origin import ROOT_STATE, later_yolo
from yolosurgery.model.wrappers import check_is_all_there
from yolosurgery.nn import family
from yolosurgery.nn.activations import SILU
from yolosurgery.nn.block import ADAPTERS, Block, class_path, members, norm_of
from yolosurgery.nn.bottlenecks import Textbook
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.pools import SPPF
from yolosurgery.nn.standin import Unwired, stand_in_class
from yolosurgery.nn.stock import as_stock
from yolosurgery.nn.torch_layers import TorchLayer
from yolosurgery.targets.releases import RELEASES, Release

_ROOTS = {"segment": "SegmentationModel", "classify": "ClassificationModel"}
_ADAPTER_ROOTS = {"segment": "AnchorSegmentationModel", "classify": "NormalisingClassifier"}
_ULTRALYTICS_STATE = ("task", "args", "pt_path", "format", "shape", "strides", "max_det", "agnostic_nms", "xyxy")


def _lacks(release: Release, module: Block) -> str | None:
    """What the module needs that the release does not have. An SPPF is rewritten where it must be."""
    block = as_stock(module)
    if block is None or isinstance(block, SPPF):
        return None
    is_absent = release.is_ultralytics and block.ultralytics_file is None
    return block.name if is_absent else block.missing_from(release.number)


def check_expressible(network: Network, release: Release, numbers: Sequence[int | str] = ()) -> None:
    target = flag("--target", release.name)
    if network.is_ultralytics_own:
        if release.is_ultralytics:
            return
        what = later_yolo(network) or ("a model" if network.unknown_parts() else "the anchor-free YOLOv5")
        raise RequestError(
            f"{target} is not possible: this is {what} of the ultralytics package, and no YOLOv5 release has its "
            "head. Use it with ultralytics, whose `yolo export` writes ONNX."
        )
    if unknown := network.unknown_parts(numbers):
        lead = f"this is {later}, and " if (later := later_yolo(network)) else ""
        advice = f"To run it elsewhere, use `yolosurgery export` with {flag('--repo')}."
        if isinstance(network.root, Unwired):
            advice = "Use it in its own repo."
        elif network.is_from_file and not later:
            advice = f"If its blocks are only renamed or pruned, {flag('--repo')} with its code can show that. {advice}"
        raise RequestError(f"{target} is not possible: {lead}no release can run {unknown[0]}. {advice}")
    if network.head.task == "unknown":
        raise RequestError(f"{target} is not possible: the model does not end in a Detect, Segment or Classify layer.")
    for layer in network.layers:
        for module in layer.modules():
            if missing := _lacks(release, module):
                parts = list(network.root.model.modules())
                able = (other.name for other in RELEASES.values() if not any(_lacks(other, part) for part in parts))
                oldest = next(able, None)
                advice = f"The oldest release that can run this model is {oldest}." if oldest else "No target can."
                advice = f"That package lacks it. {advice}" if release.is_ultralytics else advice
                raise RequestError(
                    f"{flag} cannot run {missing} (layer {numbers[layer.i] if numbers else layer.i}). {advice}"
                )


def _check_training_state(checkpoint: Checkpoint, release: Release) -> None:
    has_optimizer, has_ema = "optimizer" in checkpoint.training_state, checkpoint.weights.raw is not None
    if release.optimizer_layout is None and (has_optimizer or has_ema):
        reason = "ultralytics cannot train an anchor-based head"
    elif has_ema and not release.predicts_with_ema:
        reason = f"{release.name} knows no separate EMA, and would predict with the raw weights"
    else:
        return
    raise RequestError(
        f"The training state cannot cross to {flag('--target', release.name)}: {reason}. "
        f"Pass {flag('--strip', True)} to keep the EMA weights and drop the rest."
    )


def _become(module: Block, path: tuple[str, str]) -> None:
    if path[0].startswith("torch."):
        module.__class__ = getattr(nn, path[1])
        module.inplace = False
    else:
        module.__class__ = stand_in_class(*path)


def _retarget_modules(network: Network, release: Release) -> None:
    number, modules = None if release.is_ultralytics else release.number, list(network.root.model.modules())
    blocks = [block for block in map(as_stock, modules) if block and not isinstance(block, TorchLayer | Textbook)]
    paths, convs = [block.in_yolov5().path_in(number) for block in blocks], list(conv_blocks(network.root))
    for block in blocks:  # a fork's that was shown to be stock may hold more
        for name in block.extras():
            delattr(block.module, name)
    network.head.restate(release.anchor_grid_is_buffer, release.is_ultralytics)
    for block, path in zip(blocks, paths, strict=True):
        _become(block.module, path)
    for conv in convs:
        if norm_of(conv) is None:
            conv._modules.pop("bn", None)  # an empty slot makes later releases try to fuse again
            family.fuse_forward(conv, release.fused_forward)
    for module in modules:
        if isinstance(module, nn.SyncBatchNorm):  # it needs a process group, and old releases cannot fuse it
            module.__class__ = nn.BatchNorm2d  # type: ignore[assignment]
            vars(module).pop("process_group", None)
        elif isinstance(module, nn.Linear):  # attention's private subclass differs between torch versions
            module.__class__ = nn.Linear
    for layer in network.layers:
        layer.type = ".".join(class_path(members(layer)[0]))


def _wire_portably(network: Network) -> None:
    """v4.0 misreads an absolute `from` on most rows, and a relative one on the head's."""
    for index, layer in enumerate(network.layers):
        if isinstance(layer.f, int):
            layer.f = network.sources(index)[0] - index
        elif layer is network.head.module:
            layer.f = network.sources(index)
            network.root.save = sorted({*network.root.save, *layer.f})


def _retarget_network(network: Network, release: Release) -> None:
    root, state, task, names = network.root, vars(network.root), network.head.task, network.names
    root.nc = network.head.classes
    # The other records of the size are dropped below, and ultralytics is given a default where there is none.
    if network.trained_size or release.is_ultralytics:
        trained_size.record(root, network.trained_size)
    _retarget_modules(network, release)
    root.names = dict(enumerate(names)) if release.names_are_dict else names
    for name in (*_ULTRALYTICS_STATE, *(() if network.is_from_file else state.keys() - ROOT_STATE)):
        state.pop(name, None)
    if "md" in state:
        state["yaml"] = state.pop("md")
    if task != "classify":
        state.setdefault("inplace", True)
        state.setdefault("stride", network.head.stride_tensor)
    if not release.has_transform_classes:
        state.pop("transforms", None)
    if release.is_ultralytics:
        root.task = task
        state.setdefault("stride", torch.tensor([32.0]))
        root.__class__ = stand_in_class(ADAPTERS, _ADAPTER_ROOTS.get(task, "AnchorDetectionModel"))
    else:
        root.__class__ = stand_in_class("models.yolo", _ROOTS.get(task, release.detection_root))


def retarget(checkpoint: Checkpoint, release: Release) -> None:
    """Change the models' classes and state, and the checkpoint's keys. No layer is added or removed."""
    _check_training_state(checkpoint, release)
    check_is_all_there(checkpoint.model)
    entries, size = dict(checkpoint.entries), checkpoint.weights.predicting.trained_size
    if entries.get("model") is None:
        entries["model"], entries["ema"] = entries["ema"], None
    checkpoint.content = entries
    checkpoint.legacy_container = False
    for network in checkpoint.weights:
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
    if release.is_ultralytics:
        task = entries["model"].task
        entries["train_args"] = {"task": task, "imgsz": size or (224 if task == "classify" else 640)}


def fitted(draft: Draft, release: Release) -> Draft:
    """With the wiring and the yaml that the release's parser reads rightly."""
    network, model_yaml = draft.weights.trained, draft.model_yaml
    for each in draft.weights:
        _wire_portably(each)
    if model_yaml is None:
        return draft
    updates: dict[str, Any] = {}
    if anchors := network.head.listed_anchors:  # AutoAnchor leaves the yaml's stale
        updates["anchors"] = anchors
        updates["nc"] = network.head.classes
    if network.usual_activation != SILU:
        updates["activation"] = network.usual_activation.spelling
    model_yaml = model_yaml.without_channel_multiple() if release.optimizer_layout else model_yaml
    return replace(draft, model_yaml=model_yaml.for_parser(release.dialect, network).with_settings(updates))
