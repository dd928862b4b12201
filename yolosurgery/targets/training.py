"""Where train.py, which rebuilds a model from its yaml, would get another function than the one in the file."""

import os
import shlex

from yolosurgery.checkpoint.checkpoint import Checkpoint
from yolosurgery.errors import layer_list, ranges
from yolosurgery.graph.engine import Draft
from yolosurgery.model.network import Network
from yolosurgery.nn.activations import SILU, Activation
from yolosurgery.nn.bottlenecks import BottleneckCSP
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.rows import NEWEST_FIRST, V1, Dialect
from yolosurgery.nn.stock import kind_of
from yolosurgery.options import RewriteOptions
from yolosurgery.rewrites import norm_eps
from yolosurgery.safety.files import PathLike
from yolosurgery.targets.releases import Release
from yolosurgery.targets.torch_versions import oldest_torch

_TRAINING_STRIDE = 32  # train.py pads images to at least this, whatever the head's strides


def notes_for(release: Release, network: Network) -> list[str]:
    if release.optimizer_layout is None:
        return ["ultralytics can predict, validate, track and export with this file. To train it, use --target v7.0."]
    notes = []
    if (activation := network.usual_activation) != SILU and not release.reads_yaml_activation:
        notes.append(
            f"{release.name} predicts with the file's {activation}, but fine-tuning there rebuilds it with SiLU, "
            "and no yaml can prevent it. --target v7.0 keeps the activation."
        )
    own = {Activation.of(part.act) for part in network.root.modules() if kind_of(part) is BottleneckCSP}
    if others := own - {release.csp_activation}:
        notes.append(
            f"Fine-tuning in {release.name} gives each BottleneckCSP {release.csp_activation} in place of its own "
            f"{others.pop()}, and no yaml can prevent it. Prediction is not affected."
        )
    acts = {Activation.of(conv.act) for conv in conv_blocks(network.root)}
    if unspelled := sorted(str(activation) for activation in acts if activation.in_yaml != activation):
        notes.append(
            f"No yaml can name {unspelled[0]}, so stock train.py rebuilds the model without it. To fine-tune, "
            "give Conv that activation in models/common.py, as for the first training. Prediction is not affected."
        )
    if network.is_fused:
        notes.append("The model is fused, so train.py would take few of its tensors. Fine-tune from the unfused file.")
    return notes


def notes_on_dropped_levels(network: Network, path: PathLike) -> list[str]:
    """Return how to fine-tune the file at `path`, which --strides has written."""
    head, deepest = network.head, network.largest_stride or 0
    if not head.is_anchored or head.is_for_ultralytics:
        return []
    if deepest > max(*head.strides, _TRAINING_STRIDE):
        return [
            f"Its images must be a multiple of {deepest:g} px, and train.py validates on multiples of "
            f"{_TRAINING_STRIDE}, which crashes in a Concat. Fine-tune the original, and drop the levels afterwards."
        ]
    script = "segment/train.py" if head.masks else "train.py"
    size = f" --img {network.trained_size}" if network.trained_size else ""
    note = (
        f"To fine-tune it, run `python {script} --weights {shlex.quote(os.fspath(path))} --data data.yaml{size} "
        "--noautoanchor`. Without the last flag, AutoAnchor replaces the trained anchors."
    )
    if deepest > max(head.strides):
        note += (
            f" train.py forgets that images must be a multiple of {deepest:g} px, so detect.py can crash in a Concat "
            "with its result. `yolosurgery convert best.pt tuned.pt --strip` restores that."
        )
    return [note]


def notes_on_tensorflow(options: RewriteOptions) -> list[str]:
    """Return a note if stock's TensorFlow exports cannot rebuild the activation that --act has put in."""
    ours = "`yolosurgery export --for litert` takes it."
    lead = (
        "YOLOv5's own export.py knows only SiLU, Hardswish and LeakyReLU(0.1) for TensorFlow, TFLite and the Edge TPU"
    )
    if options.act in ("relu", "relu6"):
        return [f"{lead}, and refuses ReLU. {ours}"]
    if options.act == "leaky" and options.slope not in (None, 0.1):
        return [f"{lead}, and would silently use that slope. {ours}"]
    return []


def notes_on_torch(release: Release, written: Checkpoint) -> list[str]:
    if (need := oldest_torch(written)).version <= release.oldest_torch:
        return []
    allowed = "{}.{}".format(*release.oldest_torch)
    return [
        f"{release.name} came with torch {allowed} or later, and this file needs torch {need.number}, for {need.why}."
    ]


def notes_on_rows(draft: Draft, options: RewriteOptions) -> list[str]:
    """For a changed model that is for no release in particular."""
    model_yaml, notes = draft.model_yaml, []
    if model_yaml and model_yaml.dialect is V1:
        notes.append("v1.0 loads this model, but its yaml parser may not read the new rows. To train, add --target.")
    if model_yaml and model_yaml.dialect in NEWEST_FIRST:
        if layers := model_yaml.unportable_layers(draft.weights.trained, NEWEST_FIRST):
            notes.append(
                f"Releases spell the new yaml row of {layer_list(sorted(set(layers)))} differently. It is for "
                f"{model_yaml.dialect.name}; to train in another release, add --target."
            )
        if options.act and not draft.weights.trained.unknown_parts():
            notes.append("Training keeps the new activation in v7.0 and later; earlier releases ignore it.")
    return notes


def notes_on_activations(draft: Draft) -> list[str]:
    layers = draft.model_yaml.with_lost_activations(draft.weights.trained) if draft.model_yaml else []
    note = (
        f"A yaml has one activation for all blocks but plain Convs, so train.py would rebuild layer {ranges(layers)} "
        "with another than it has now. Prediction and export are not affected. To fine-tune, first give every layer "
        "the same one, with --act and --recover."
    )
    return [note] if layers else []


def notes_on_eps(network: Network, own: Dialect) -> list[str]:
    """v1.0 rebuilds with the eps that its files have, and a fork may too."""
    if own not in NEWEST_FIRST or network.yaml is None or network.unknown_parts():
        return []
    return [
        f"The model has BatchNorm eps {norm.eps:g}, and stock train.py rebuilds it with {norm_eps.REBUILT_EPS:g}, "
        "which changes what it computes. --target rescales the weights so that it does not."
        for norm in norm_eps.other_norms(network.root)[:1]
    ]
