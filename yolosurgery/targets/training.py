"""Notes for the user on fine-tuning or exporting a converted file with YOLOv5's own scripts.

train.py rebuilds a model from its yaml. Most of these notes say where it would then get another function than the one
in the file.
"""

import os
import re

from yolosurgery.checkpoint.checkpoint import Checkpoint
from yolosurgery.errors import format_layers, format_ranges
from yolosurgery.flags import quote_for_shell
from yolosurgery.graph.engine import Draft
from yolosurgery.model.network import Network
from yolosurgery.nn.activations import SILU, Activation
from yolosurgery.nn.bottlenecks import BottleneckCSP
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.rows import V1, YOLOV5_DIALECTS, Dialect
from yolosurgery.nn.stock import kind_of
from yolosurgery.options import RewriteOptions
from yolosurgery.rewrites import norm_eps
from yolosurgery.safety.files import PathLike
from yolosurgery.targets.releases import Release
from yolosurgery.targets.torch_versions import find_oldest_torch, format_version
from yolosurgery.yamls import ultralytics_yaml

_RESERVED_NAME = re.compile(r"[^u]*yolov5[nsmlx]6?\.pt")  # see ultralytics' `check_yolov5u_filename`
_TRAINING_STRIDE = 32  # train.py pads images to at least this, whatever the head's strides


def _notes_on_rebuilt_activations(release: Release, network: Network) -> list[str]:
    """Return a note on each kind of activation that the release's train.py would replace."""
    notes = []
    usual_activation = network.default_activation
    if usual_activation != SILU and not release.reads_yaml_activation:
        notes.append(
            f"{release.name} predicts with the file's {usual_activation}, but fine-tuning there rebuilds it with SiLU, "
            "and no yaml can prevent it. --target v7.0 keeps the activation."
        )

    csp_activations = {Activation.of(block.act) for block in network.root.modules() if kind_of(block) is BottleneckCSP}
    replaced = csp_activations - {release.csp_activation}
    if replaced:
        notes.append(
            f"Fine-tuning in {release.name} gives each BottleneckCSP {release.csp_activation} in place of its own "
            f"{replaced.pop()}, and no yaml can prevent it. Prediction is not affected."
        )

    conv_activations = {Activation.of(conv.act) for conv in conv_blocks(network.root)}
    inexpressible = [str(activation) for activation in conv_activations if activation.yaml_equivalent != activation]
    if inexpressible:
        notes.append(
            f"No yaml can name {min(inexpressible)}, so stock train.py rebuilds the model without it. To fine-tune, "
            "give Conv that activation in models/common.py, as for the first training. Prediction is not affected."
        )
    return notes


def _notes_on_yolo_train(network: Network) -> list[str]:
    """Return notes on what ultralytics' trainer keeps of the model, and what it learns anew."""
    works = "Stock ultralytics predicts, validates and exports with this file, and does not need yolosurgery."
    translation = ultralytics_yaml.for_ultralytics(network)
    if not translation.has_rows:
        return [f"{works} `yolo train` cannot use it, because it has no yaml that describes its layers."]

    if network.head.task == "classify":
        training = "`yolo train` keeps all its layers, and replaces the last only if the classes differ."
    else:
        learned = "an anchor-free head and the masks" if network.head.masks else "an anchor-free head"
        training = (
            f"`yolo train` keeps the backbone and neck (layers 0 to {len(network.layers) - 2}), and learns {learned} "
            "anew, so mAP starts near 0. To fine-tune the anchor-based head itself, use --target v7.0."
        )
    if network.is_fused:  # it has a note of its own
        return [works]
    if not translation.changed_layers:
        return [works, training]
    exception = (
        f"The exception is layer {format_ranges(translation.changed_layers)}, which ultralytics builds differently or "
        "not at all, so training loses some of its weights or stops."
    )
    return [works, f"{training} {exception}"]


def notes_on_fine_tuning(release: Release, network: Network) -> list[str]:
    """Return notes on what fine-tuning the model in `release` would lose."""
    notes = _notes_on_yolo_train(network) if release.is_ultralytics else []
    notes += _notes_on_rebuilt_activations(release, network)
    if network.is_fused:
        notes.append("The model is fused, so training would take few of its tensors. Fine-tune from the unfused file.")
    return notes


def notes_on_file_name(network: Network, path: PathLike) -> list[str]:
    """Return a note if ultralytics would take a file of this name for one of its own models."""
    name = os.path.basename(path)
    if not (network.head.is_for_ultralytics and _RESERVED_NAME.fullmatch(name)):
        return []
    return [
        f"Rename the file before you use it. Given {name}, ultralytics opens {name.removesuffix('.pt')}u.pt instead, "
        "and downloads its own COCO model if it has one of that name."
    ]


def notes_on_dropped_levels(network: Network, path: PathLike) -> list[str]:
    """Return a note on how to fine-tune the file at `path`, from which --strides has dropped detection levels."""
    head = network.head
    deepest_stride = network.largest_stride or 0  # the backbone's, which may now exceed the head's
    if not head.is_anchored or head.is_for_ultralytics:
        return []
    if deepest_stride > max(*head.strides, _TRAINING_STRIDE):
        return [
            f"Its images must be a multiple of {deepest_stride:g} px, and train.py validates on multiples of "
            f"{_TRAINING_STRIDE}, which crashes in a Concat. Fine-tune the original, and drop the levels afterwards."
        ]
    script = "segment/train.py" if head.masks else "train.py"
    size_argument = f" --img {network.trained_size}" if network.trained_size else ""
    weights = quote_for_shell(os.fspath(path))
    command = f"python {script} --weights {weights} --data data.yaml{size_argument} --noautoanchor"
    note = f"To fine-tune it, run `{command}`. Without the last flag, AutoAnchor replaces the trained anchors."
    if deepest_stride > max(head.strides):
        note += (
            f" train.py forgets that images must be a multiple of {deepest_stride:g} px, so detect.py can crash in a "
            "Concat with its result. `yolosurgery convert best.pt tuned.pt --strip` restores that."
        )
    return [note]


def notes_on_tensorflow(options: RewriteOptions) -> list[str]:
    """Return a note if stock YOLOv5's TensorFlow exports cannot rebuild the activation that --act has put in."""
    if options.act in ("relu", "relu6"):
        consequence = "refuses ReLU"
    elif options.act == "leaky" and options.slope not in (None, 0.1):
        consequence = "would silently use that slope"
    else:
        return []
    return [
        "YOLOv5's own export.py knows only SiLU, Hardswish and LeakyReLU(0.1) for TensorFlow, TFLite and the Edge TPU, "
        f"and {consequence}. `yolosurgery export --for litert` takes it."
    ]


def notes_on_torch(release: Release, written: Checkpoint) -> list[str]:
    """Return a note if the written file needs a newer torch than the oldest that `release` allows."""
    requirement = find_oldest_torch(written)
    if requirement.version <= release.oldest_torch:
        return []
    return [
        f"{release.name} came with torch {format_version(release.oldest_torch)} or later, and this file needs torch "
        f"{requirement.version_text}, for {requirement.needed_for}."
    ]


def notes_on_rows(draft: Draft, options: RewriteOptions) -> list[str]:
    """Return notes on which releases can train from the new yaml, for a model that was changed with no --target."""
    model_yaml = draft.model_yaml
    if not model_yaml:
        return []
    network = draft.weights.trained
    notes = []
    if model_yaml.dialect is V1:
        notes.append("v1.0 loads this model, but its yaml parser may not read the new rows. To train, add --target.")
    if model_yaml.dialect in YOLOV5_DIALECTS:
        if layers := model_yaml.unportable_layers(network, YOLOV5_DIALECTS):
            notes.append(
                f"Releases write the new yaml row of {format_layers(sorted(set(layers)))} differently. It is for "
                f"{model_yaml.dialect.name}; to train in another release, add --target."
            )
        if options.act and not network.describe_non_stock():
            notes.append("Training keeps the new activation in v7.0 and later; earlier releases ignore it.")
    return notes


def notes_on_activations(draft: Draft) -> list[str]:
    """Return a note if the model mixes activations in a way that its yaml cannot express."""
    layers = draft.model_yaml.layers_losing_activations(draft.weights.trained) if draft.model_yaml else []
    if not layers:
        return []
    return [
        "A yaml has one activation for all blocks but plain Convs, so train.py would rebuild layer "
        f"{format_ranges(layers)} with another activation than it has now. Prediction and export are not affected. To "
        "fine-tune, first give every layer the same one, with --act and --recover."
    ]


def notes_on_eps(network: Network, source_dialect: Dialect) -> list[str]:
    """Return a note if stock train.py would rebuild the model's BatchNorms with another eps.

    v1.0 rebuilds with the eps that its files have, and a fork may too, so those get no note.
    """
    if source_dialect not in YOLOV5_DIALECTS or network.yaml is None or network.describe_non_stock():
        return []
    norms = norm_eps.find_norms_with_other_eps(network.root)
    if not norms:
        return []
    return [
        f"The model has BatchNorm eps {norms[0].eps:g}, and stock train.py rebuilds it with {norm_eps.REBUILT_EPS:g}, "
        "which changes what it computes. --target rescales the weights so that it does not."
    ]
