"""Adapting a checkpoint to what one release expects. The releases' differences are in `releases.py`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from yolosurgery.checkpoint.checkpoint import MADE_FOR_KEY, Checkpoint
from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.graph.engine import Draft
from yolosurgery.model import trained_size
from yolosurgery.model.network import Network
from yolosurgery.model.origin import STOCK_ROOT_ATTRIBUTES, later_generation
from yolosurgery.model.wrappers import check_wrappers_transparent
from yolosurgery.nn import family
from yolosurgery.nn.activations import SILU
from yolosurgery.nn.block import ADAPTER_MODULE, Block, batch_norm_of, class_path, layer_blocks
from yolosurgery.nn.bottlenecks import FullBottleneckKind
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.pools import SPPF
from yolosurgery.nn.standin import UnwiredRoot, stand_in_class
from yolosurgery.nn.stock import as_stock
from yolosurgery.nn.torch_layers import TorchLayer
from yolosurgery.targets.releases import RELEASES, Release

# The root module's class, by task. A detector's depends on the release.
_ROOT_CLASSES = {"segment": "SegmentationModel", "classify": "ClassificationModel"}
_ADAPTER_ROOT_CLASSES = {"segment": "AnchorSegmentationModel", "classify": "NormalisingClassifier"}  # for ultralytics
# What the ultralytics package leaves on a root module that it has loaded.
_ULTRALYTICS_STATE = ("task", "args", "pt_path", "format", "shape", "strides", "max_det", "agnostic_nms", "xyxy")
# ultralytics needs these values, which not every model records.
_DEFAULT_STRIDE = 32.0
_DEFAULT_SIZE = 640
_DEFAULT_CLASSIFIER_SIZE = 224


def _find_missing_feature(release: Release, module: Block) -> str | None:
    """Return what the module needs that the release lacks, or None. An SPPF is rewritten where it must be."""
    block = as_stock(module)
    if block is None or isinstance(block, SPPF):
        return None
    if release.is_ultralytics and block.ultralytics_file is None:
        return block.name
    return block.missing_from(release.number)


def _suggest_another_release(network: Network, refused: Release) -> str:
    """Return advice for a model with a block that the release `refused` lacks."""
    modules = list(network.root.model.modules())
    advice = "No target can."
    for release in RELEASES.values():  # oldest first
        if not any(_find_missing_feature(release, module) for module in modules):
            advice = f"The oldest release that can run this model is {release.name}."
            break
    return f"That package lacks it. {advice}" if refused.is_ultralytics else advice


def _explain_unknown_part(network: Network, part: str) -> str:
    """Return why no release can run a model that has a part that is not stock, and what to do instead."""
    generation = later_generation(network)
    reason = f"no release can run {part}."
    if generation:
        reason = f"this is {generation}, and {reason}"
    if isinstance(network.root, UnwiredRoot):
        return f"{reason} Use it in its own repo."
    if network.is_from_file and not generation:
        reason += f" If its blocks are only renamed or pruned, {flag('--repo')} with its code can show that."
    return f"{reason} To run it elsewhere, use `yolosurgery export` with {flag('--repo')}."


def check_release_can_run(network: Network, release: Release, layer_labels: Sequence[int | str] = ()) -> None:
    """Raise RequestError unless the release has a class for each of the model's blocks.

    `layer_labels` gives the numbers that the user knows the layers by, if a rewrite has changed them.
    """
    target = flag("--target", release.name)
    if network.is_ultralytics_model:
        if release.is_ultralytics:
            return
        description = later_generation(network)
        if not description:
            description = "a model" if network.describe_non_stock() else "the anchor-free YOLOv5"
        raise RequestError(
            f"{target} is not possible: this is {description} of the ultralytics package, and no YOLOv5 release has "
            "its head. Use it with ultralytics, whose `yolo export` writes ONNX."
        )
    if unknown_parts := network.describe_non_stock(layer_labels):
        raise RequestError(f"{target} is not possible: {_explain_unknown_part(network, unknown_parts[0])}")
    if network.head.task == "unknown":
        raise RequestError(f"{target} is not possible: the model does not end in a Detect, Segment or Classify layer.")
    for layer in network.layers:
        for module in layer.modules():
            if missing := _find_missing_feature(release, module):
                label = layer_labels[layer.i] if layer_labels else layer.i
                advice = _suggest_another_release(network, release)
                raise RequestError(f"{target} cannot run {missing} (layer {label}). {advice}")


def _check_training_state(checkpoint: Checkpoint, release: Release) -> None:
    """Refuse an optimizer state or an EMA that the release would ignore or misuse."""
    has_separate_ema = checkpoint.weights.non_ema is not None
    if release.optimizer_layout is None and (checkpoint.has_optimizer or has_separate_ema):
        reason = "ultralytics trains a new, anchor-free head, and so cannot resume the run"
    elif has_separate_ema and not release.predicts_with_ema:
        reason = f"{release.name} knows no separate EMA, and would predict with the raw weights"
    else:
        return
    raise RequestError(
        f"The training state cannot be kept for {flag('--target', release.name)}: {reason}. "
        f"Pass {flag('--strip', True)} to keep the EMA weights and drop the rest."
    )


def _set_class(module: Block, path: tuple[str, str]) -> None:
    """Make the module an instance of the class that is pickled under `path`."""
    python_module, name = path
    if python_module.startswith("torch."):  # YOLOv5's own SiLU or Hardswish becomes torch's
        module.__class__ = getattr(nn, name)
        module.inplace = False
    else:
        module.__class__ = stand_in_class(python_module, name)


def _retarget_modules(network: Network, release: Release) -> None:
    """Give each module inside the layers the class and the attributes that it has in the release."""
    # A block is recognised by its class and its state, so all are looked up before either changes.
    modules = list(network.root.model.modules())
    blocks = [
        block for block in map(as_stock, modules) if block and not isinstance(block, TorchLayer | FullBottleneckKind)
    ]
    release_number = None if release.is_ultralytics else release.number
    class_paths = [block.in_yolov5().path_in(release_number) for block in blocks]
    convs = list(conv_blocks(network.root))

    for block in blocks:  # a fork's block that was shown to be stock may have more attributes
        for name in block.extras():
            delattr(block.module, name)
    network.head.adapt_state(release.anchor_grid_is_buffer, release.is_ultralytics)
    for block, path in zip(blocks, class_paths, strict=True):
        _set_class(block.module, path)
    for conv in convs:
        if batch_norm_of(conv) is None:
            conv._modules.pop("bn", None)  # an empty slot makes later releases try to fuse again
            family.use_fused_forward(conv, release.fused_forward)
    for module in modules:
        if isinstance(module, nn.SyncBatchNorm):  # it needs a process group, and old releases cannot fuse it
            module.__class__ = nn.BatchNorm2d  # type: ignore[assignment]
            vars(module).pop("process_group", None)
        elif isinstance(module, nn.Linear):  # attention's private subclass differs between torch versions
            module.__class__ = nn.Linear
    for layer in network.layers:
        layer.type = ".".join(class_path(layer_blocks(layer)[0]))


def _retarget_network(network: Network, release: Release) -> None:
    """Give the root module, and all below it, the class and the attributes that each has in the release."""
    root = network.root
    state = vars(root)
    task = network.head.task
    names = network.names

    root.nc = network.head.classes
    # The other records of the size are dropped below, and ultralytics is given a default where there is none.
    if network.trained_size or release.is_ultralytics:
        trained_size.record(root, network.trained_size)
    _retarget_modules(network, release)
    root.names = dict(enumerate(names)) if release.names_are_dict else names

    unwanted = set(_ULTRALYTICS_STATE)
    if not network.is_from_file:  # a fork's live root may hold anything
        unwanted |= state.keys() - STOCK_ROOT_ATTRIBUTES
    for name in unwanted:
        state.pop(name, None)
    if "md" in state:  # v1.0's name for the yaml
        state["yaml"] = state.pop("md")
    if task != "classify":
        state.setdefault("inplace", True)
        state.setdefault("stride", network.head.stride_tensor)
    if not release.has_transform_classes:
        state.pop("transforms", None)

    if release.is_ultralytics:
        root.task = task
        state.setdefault("stride", torch.tensor([_DEFAULT_STRIDE]))
        root.__class__ = stand_in_class(ADAPTER_MODULE, _ADAPTER_ROOT_CLASSES.get(task, "AnchorDetectionModel"))
    else:
        root.__class__ = stand_in_class("models.yolo", _ROOT_CLASSES.get(task, release.detection_root))


def _retarget_entries(entries: dict[Any, Any], release: Release, image_size: int | None) -> None:
    """Give the checkpoint dict the keys that the release's loader and train.py read."""
    entries.pop("train_args", None)
    entries.setdefault("epoch", -1)
    entries.setdefault("best_fitness", None)
    entries.setdefault("optimizer", None)
    if release.predicts_with_ema:
        entries.pop(MADE_FOR_KEY, None)
        entries.setdefault("ema", None)
    else:
        entries[MADE_FOR_KEY] = release.name
    if entries.get("ema") is not None:
        entries.setdefault("updates", 0)
    if release.is_ultralytics:
        task = entries["model"].task
        default_size = _DEFAULT_CLASSIFIER_SIZE if task == "classify" else _DEFAULT_SIZE
        entries["train_args"] = {"task": task, "imgsz": image_size or default_size}


def retarget(checkpoint: Checkpoint, release: Release) -> None:
    """Change the models' classes and state, and the checkpoint's keys, in place. No layer is added or removed."""
    _check_training_state(checkpoint, release)
    check_wrappers_transparent(checkpoint.model)
    image_size = checkpoint.weights.predicting.trained_size
    entries = dict(checkpoint.entries)
    if entries.get("model") is None:  # ultralytics saves only the EMA
        entries["model"] = entries["ema"]
        entries["ema"] = None
    checkpoint.content = entries
    checkpoint.legacy_container = False
    for network in checkpoint.weights:
        _retarget_network(network, release)
    _retarget_entries(entries, release, image_size)


def _make_wiring_portable(network: Network) -> None:
    """Make each single `from` relative, and the head's list of them absolute.

    v4.0 misreads an absolute `from` on most rows, and a relative one on the head's.
    """
    for index, layer in enumerate(network.layers):
        if isinstance(layer.f, int):
            layer.f = network.sources(index)[0] - index
        elif layer is network.head.module:
            layer.f = network.sources(index)
            network.root.save = sorted({*network.root.save, *layer.f})


def adapt_wiring_and_yaml(draft: Draft, release: Release) -> Draft:
    """Return the draft with a yaml that the release's parser reads correctly. Its models' wiring changes in place."""
    for network in draft.weights:
        _make_wiring_portable(network)
    model_yaml = draft.model_yaml
    if model_yaml is None:
        return draft

    trained = draft.weights.trained
    settings: dict[str, Any] = {}
    if anchors := trained.head.yaml_anchors:  # AutoAnchor leaves the yaml's stale
        settings["anchors"] = anchors
        settings["nc"] = trained.head.classes
    if trained.default_activation != SILU:
        settings["activation"] = trained.default_activation.yaml_text
    model_yaml = model_yaml.without_channel_multiple().for_dialect(release.dialect, trained).with_settings(settings)
    return replace(draft, model_yaml=model_yaml)
