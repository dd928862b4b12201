"""The `Checkpoint` class, and loading and saving one."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from yolosurgery.checkpoint import container, pickler, ultralytics_form
from yolosurgery.checkpoint.allowlist import GlobalName
from yolosurgery.checkpoint.content_checks import check_content
from yolosurgery.checkpoint.equality import find_first_difference
from yolosurgery.errors import InputError, OutputError, RequestError, UnsafeFileError
from yolosurgery.flags import flag
from yolosurgery.graph import freezing
from yolosurgery.graph.cost import compute_layer_costs
from yolosurgery.graph.deepest_stride import restore_deepest_stride
from yolosurgery.graph.lint import lint
from yolosurgery.graph.splice import LayerOrigin
from yolosurgery.model import history, one_class, prune_masks, trained_size
from yolosurgery.model.copies import clone, wrap_like
from yolosurgery.model.network import Network, class_name_list
from yolosurgery.model.origin import find_fork_sign
from yolosurgery.model.weights import Weights
from yolosurgery.model.wrappers import is_transparent_wrapper, unwrap_ema, wrapper_chain
from yolosurgery.nn.block import Block, class_name, class_path
from yolosurgery.nn.standin import UnwiredRoot, stand_in_class
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike
from yolosurgery.yamls.text import refuse_code

# Names the target release in a file written for v4.0, which may otherwise look like a later one.
MADE_FOR_KEY = "made_for"
_MODEL_LABELS = {"model": "model", "ema": "EMA"}  # by the key of the checkpoint dict
_TRAINING_OPTION_KEYS = ("opt", "train_args")  # YOLOv5's, and ultralytics'
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl", "")


@dataclass
class Checkpoint:
    """A loaded checkpoint. `content` is all that the file holds, as YOLOv5's checkpoint dict."""

    content: Any
    legacy_container: bool = False  # torch's format from before 1.6
    notes: tuple[str, ...] = ()  # on how `content` differs from what was stored
    pickle_globals: frozenset[GlobalName] = frozenset()  # the classes and functions that the file's pickle names

    @property
    def entries(self) -> dict[Any, Any]:
        """The checkpoint dict. A model that was saved alone appears under "model"."""
        return self.content if isinstance(self.content, dict) else {"model": self.content}

    @property
    def models(self) -> dict[str, nn.Module]:
        """The modules that the file holds, under the labels "model" and "EMA". Either may be absent."""
        found = {label: self.entries.get(key) for key, label in _MODEL_LABELS.items()}
        return {label: module for label, module in found.items() if isinstance(module, nn.Module)}

    @property
    def model(self) -> nn.Module:
        """The module that YOLOv5 predicts with: the EMA if there is one."""
        return self.models["EMA" if "EMA" in self.models else "model"]

    @property
    def weights(self) -> Weights:
        """The model and its EMA as networks. An EMA that is the model itself is left out."""
        networks = {label: Network.of(module) for label, module in self.models.items()}
        model = networks.get("model")
        ema = networks.get("EMA")
        return Weights(model, None if ema == model else ema)

    @property
    def has_optimizer(self) -> bool:
        """Whether the file holds an optimizer's state."""
        return self.entries.get("optimizer") is not None

    @property
    def training_state(self) -> list[str]:
        """A description of each thing in the file that only a resumed run needs: "epoch 3", "EMA", "optimizer"."""
        return self._describe_training_state(include_epoch=True)

    @property
    def has_training_copy(self) -> bool:
        """Whether `model` is only the copy of `ema` that a one-class model needs for training (see `one_class`)."""
        model = self.models.get("model")
        ema = self.weights.ema
        if model is None or ema is None or self.has_optimizer:
            return False
        if ema.root is not self.model or not one_class.needs_training_copy(ema):
            return False
        expected = one_class.training_copy(ema).root.state_dict()
        return find_first_difference(expected, model.state_dict()) is None

    @property
    def _loader_prefers_ema(self) -> bool:
        """Whether the code that this file is for is v5.0 or later, which predicts with `ema` if there is one."""
        if MADE_FOR_KEY in self.entries:
            return False
        return "ema" in self.entries or not self.weights.predicting.head.may_be_from_v4

    def _describe_training_state(self, include_epoch: bool) -> list[str]:
        parts = []
        epoch = self.entries.get("epoch")
        if include_epoch and type(epoch) is int and epoch >= 0:
            parts.append(f"epoch {epoch}")
        if "EMA" in self.models and not self.has_training_copy:
            parts.append("EMA")
        if self.has_optimizer:
            parts.append("optimizer")
        return parts

    def _add_notes(self, notes: Sequence[str]) -> None:
        self.notes = tuple(dict.fromkeys([*self.notes, *notes]))

    def standardise(self) -> None:
        """Make `content` what YOLOv5's loader reads: a dict of models with no wrapper and no pruning masks.

        The trained image size is also copied from the training options to each model.
        """
        notes = []
        if not isinstance(self.content, dict):
            self.content = _finished_checkpoint_dict(self.content)
            notes.append("The file holds a model with no checkpoint dict around it. We add the dict that YOLOv5 loads.")
        for key, value in list(self.content.items()):
            if not (isinstance(value, nn.Module) and (key in _MODEL_LABELS or is_transparent_wrapper(value))):
                continue
            model = _remove_wrappers(value)
            self.content[key] = model
            if model is not value:
                notes.append(f"The model was taken out of its {class_name(value)}.")
            had_masks = prune_masks.fold_masks(model)
            if had_masks:
                notes.append(prune_masks.NOTE)
        self._add_notes(notes)
        for model in self.models.values():
            root = wrapper_chain(model)[-1]
            trained_size.copy_from_checkpoint(self.content, root)

    def update_trained_size(self) -> None:
        """Make the training options give the size that the model records, after a recovery has changed that."""
        size = self.weights.predicting.trained_size
        for key in _TRAINING_OPTION_KEYS:
            options = self.entries.get(key)
            if trained_size.in_options(options) not in (None, size):
                fields = options if isinstance(options, dict) else vars(options)  # a dict, or a namespace
                fields["imgsz"] = size

    def drop_training_copy(self) -> None:
        """Undo `add_training_copy`, leaving only the model that predicts."""
        if self.has_training_copy:
            self.content.update(model=self.model, ema=None, updates=None)

    def add_training_copy(self) -> bool:
        """Give a one-class model its copy for training if it needs one, and return whether it got one.

        The code that loads the file must keep the two apart: from v5.0 on, YOLOv5 predicts with `ema`, and
        `train.py --weights` starts from `model`.
        """
        network = self.weights.predicting
        is_wrapped = network.root is not self.model
        if is_wrapped or self.training_state:
            return False
        if not one_class.needs_training_copy(network) or network.head.is_for_ultralytics:
            return False
        if not self._loader_prefers_ema:
            return False
        # v5.0 to v6.1 restore the EMA even with --weights. At no updates, the first step overwrites it.
        self.content.update(
            model=one_class.training_copy(network).root, ema=network.root, updates=0, optimizer=None, epoch=-1
        )
        return True

    def strip(self, option: str = "--strip") -> list[str]:
        """Drop the training state as YOLOv5's `strip_optimizer` does, but round no weights to fp16.

        Returns a note on what was dropped, which names `option` as the cause.
        """
        model = self.model
        dropped = self.training_state
        for parameter in model.parameters():
            parameter.requires_grad_(False)
        for key in ("ema", "updates", "best_fitness", "scaler"):
            if key in self.content:
                self.content[key] = None
        self.content.update(model=model, optimizer=None, epoch=-1)
        if not dropped:
            return [f"{option} found no training state to drop."]
        return [f"{option} kept the weights that YOLOv5 predicts with, and dropped: {', '.join(dropped)}."]

    def check_not_resumable(self) -> None:
        """Refuse a change of classes if the file's training run could still be resumed."""
        # A classifier keeps its epoch after training ends, and its train.py cannot resume.
        is_classifier = self.weights.predicting.head.task == "classify"
        state = self._describe_training_state(include_epoch=not is_classifier)
        if state:
            raise RequestError(
                f"The classes change, and this file is from the middle of a run ({', '.join(state)}): --resume would "
                f"train it against the old labels, and overwrite that run. Pass {flag('--strip', True)}, then "
                "fine-tune with `train.py --weights` on labels in the new order."
            )

    def renumber_frozen_layers(self, original: Network, origins: Sequence[LayerOrigin]) -> list[str]:
        """Update `freeze` in the training options, since a resumed run freezes layers by number.

        `origins` says which layers of `original` each present layer comes from. Returns a note if the user has to make
        the same change in the run's opt.yaml.
        """
        notes = []
        for key in _TRAINING_OPTION_KEYS:
            options = self.entries.get(key)
            if not isinstance(options, dict) or options.get("freeze") is None:
                continue
            is_yolov5 = key == "opt"
            old_freeze = options["freeze"]
            new_freeze = freezing.renumber_freeze_option(old_freeze, is_yolov5, original, origins)
            options["freeze"] = new_freeze
            has_changed = new_freeze is not old_freeze and new_freeze != old_freeze
            if is_yolov5 and has_changed and self.training_state:
                notes.append(
                    "The run's frozen layers are renumbered. --resume prefers an opt.yaml in the run's folder to "
                    f"the file's own options, so set `freeze: {new_freeze}` there."
                )
        return notes


class StateDictFile(NamedTuple):
    """A file that holds weights, but no model."""

    content: dict[Any, Any]  # all that it holds
    state_dict: dict[str, Tensor]


def _finished_checkpoint_dict(model: Any) -> dict[str, Any]:
    """Return the dict that YOLOv5 saves for a model whose training is over."""
    return {"epoch": -1, "best_fitness": None, "model": model, "optimizer": None}


def _remove_wrappers(model: Block) -> Block:
    """Return the root module inside wrappers such as AutoShape, or `model` itself if a wrapper may compute."""
    *wrappers, root = wrapper_chain(model)
    if not wrappers or not all(map(is_transparent_wrapper, wrappers)):
        return model
    network = Network(root)
    network.head.clear_export_flag()
    wrapper_names = vars(wrappers[0]).get("names")  # those that its user sees, and may have set
    names = class_name_list(wrapper_names)
    if names and len(names) == network.head.classes and names[0] not in ("0", "class0"):  # not placeholders
        root.names = wrapper_names
    return root


def _unpickle_and_check(path: Path) -> container.UnpickledFile:
    unpickled = container.unpickle_file(path)
    check_content(unpickled.content, unpickled.stored_bytes)
    return unpickled


def _is_state_dict(value: Any) -> bool:
    if not isinstance(value, dict) or not value:
        return False
    return all(isinstance(key, str) and isinstance(tensor, Tensor) for key, tensor in value.items())


def _find_state_dict(content: Any) -> dict[str, Tensor] | None:
    """Return `content` if it is a state dict, or else one that it holds, or None.

    An EMA's is preferred, as YOLOv5 predicts with that.
    """
    if not isinstance(content, dict):
        return None
    if _is_state_dict(content):
        return content
    ema_keys_first = sorted(content, key=lambda key: "ema" not in str(key))
    return next((content[key] for key in ema_keys_first if _is_state_dict(content[key])), None)


def read_state_dict(path: PathLike) -> StateDictFile | None:
    """Read a file that holds a state dict. Returns None if it holds a model, or no state dict."""
    with files.reading(path) as readable:
        content = _unpickle_and_check(readable).content
    if Checkpoint(content).models:
        return None
    state_dict = _find_state_dict(content)
    return StateDictFile(content, state_dict) if state_dict else None


def _explain_missing_model(content: Any) -> str:
    if _find_state_dict(content):
        return (
            "this is a bare state dict: weights with no architecture. Make a checkpoint of it with the yaml that it "
            "was trained with: `yolosurgery convert weights.pt model.pt --cfg model.yaml`."
        )
    return "it holds no model under `model` or `ema`. Use a .pt file that YOLOv5's training saved."


def _check_wiring(network: Network, is_fork: bool) -> None:
    """Lint a loaded network. A fork that fails is marked as `UnwiredRoot`, and not refused.

    A fork's root may wire its layers in any way, so layers that do not fit together are no fault in its file.
    """
    try:
        lint(network)
        if network.is_wired and find_fork_sign(network):
            compute_layer_costs(network)  # raises if the feature maps do not fit together
    except UnsafeFileError:
        raise
    except InputError:
        may_be_wired_by_a_fork = network.is_wired and (is_fork or find_fork_sign(network) or network.has_second_stem)
        if not may_be_wired_by_a_fork:
            raise
        network.root.__class__ = stand_in_class(*class_path(network.root), UnwiredRoot)


def _read_as_stored(path: Path, is_fork: bool) -> Checkpoint:
    """Unpickle a checkpoint, standardise it, and check the wiring and the yaml of its models."""
    unpickled = _unpickle_and_check(path)
    checkpoint = Checkpoint(
        unpickled.content, legacy_container=unpickled.is_legacy, pickle_globals=unpickled.pickle_globals
    )
    if not checkpoint.models:
        raise InputError(_explain_missing_model(unpickled.content))
    checkpoint.standardise()
    for network in checkpoint.weights:
        _check_wiring(network, is_fork)
        refuse_code(network.yaml or {})
    fitness = checkpoint.entries.get("best_fitness")
    if isinstance(fitness, list) and len(fitness) == 1:  # was a numpy array, which compared like a number
        checkpoint.content["best_fitness"] = fitness[0]
    return checkpoint


def _restore_models(checkpoint: Checkpoint) -> None:
    """Give any model that was stored for ultralytics its anchor-based head again."""
    for network in checkpoint.weights:
        if ultralytics_form.restore(network):
            lint(network)


def read(path: PathLike, is_fork: bool) -> Checkpoint:
    """Read a checkpoint as `load` does. With `is_fork`, its layers need not fit together as stock code wires them."""
    with files.reading(path) as readable:
        checkpoint = _read_as_stored(readable, is_fork)
        _restore_models(checkpoint)
    for network in checkpoint.weights:
        checkpoint._add_notes(restore_deepest_stride(network))
    return checkpoint


def load(path: PathLike) -> Checkpoint:
    """Read a checkpoint without YOLOv5's code, and without running any of the file's."""
    return read(path, is_fork=False)


def write_and_reread(checkpoint: Checkpoint, path: Path, is_fork: bool = False) -> Checkpoint:
    """Write to `path`, and return what is then read from it, having checked that it is the same."""
    for network in checkpoint.weights:
        network.head.reset_grids()
    content = ultralytics_form.to_stored_content(checkpoint.content)
    pickler.write(content, path, checkpoint.legacy_container)
    try:
        written = _read_as_stored(path, is_fork)
        difference = find_first_difference(content, written.content)
        _restore_models(written)
    except InputError as error:
        raise OutputError(f"The checkpoint would not load again, so it was not saved: {error}") from error
    if difference is not None:
        raise OutputError(f"The file read back differently at `{difference.lstrip('.')}`, so it was not saved.")
    return written


def replace_history(path: Path, steps: history.History, is_fork: bool) -> None:
    """Give a checkpoint that has just been written another history. All else in it is checked to stay the same."""
    checkpoint = _read_as_stored(path, is_fork)
    _restore_models(checkpoint)
    history.record(checkpoint.weights, steps)
    write_and_reread(checkpoint, path, is_fork)


def check_checkpoint_suffix(path: PathLike) -> None:
    """Refuse to write a checkpoint under another format's suffix.

    Loaders choose by the suffix, so such a file would fail far from the cause.
    """
    name = Path(path).name.lower()
    if Path(name).suffix not in _CHECKPOINT_SUFFIXES or name.endswith(".torchscript.pt"):
        export_hint = " For ONNX, run `yolosurgery export` on it afterwards." if files.is_onnx(path) else ""
        raise RequestError(
            f"{Path(path).name} has the suffix of another format, and a checkpoint is a torch pickle. "
            f"Give it the suffix .pt.{export_hint}"
        )


def _checkpoint_from_model(model: Any) -> Checkpoint:
    """Return the checkpoint that YOLOv5 would have written for a finished model, whatever wraps it."""
    *wrappers, root = wrapper_chain(unwrap_ema(model))
    network = Network(root).clone()
    if "nc" not in vars(root) and network.head.classes:  # train.py sets it, and val.py reads it
        network.root.nc = network.head.classes
    if wrappers:
        network.head.clear_export_flag()
    checkpoint = Checkpoint(_finished_checkpoint_dict(network.root))
    checkpoint.add_training_copy()
    return checkpoint


def _copy_to_cpu(value: Any) -> Any:
    """Copy every module and plain container, with all tensors on the CPU. Those that are there already are shared."""
    if isinstance(value, nn.Module):
        return clone(value, _copy_to_cpu)
    if isinstance(value, Tensor):
        return value if value.is_cpu else wrap_like(value, value.detach().cpu(), value.requires_grad)
    if isinstance(value, dict):
        copied = copy(value)
        copied.update({key: _copy_to_cpu(item) for key, item in value.items()})
        return copied
    if type(value) in (list, tuple):
        return type(value)(map(_copy_to_cpu, value))
    return value


def save(checkpoint: Checkpoint | dict[str, Any] | nn.Module, path: PathLike, *, force: bool = False) -> None:
    """Write a checkpoint, a checkpoint dict or a model. The file appears only once it has read back the same."""
    check_checkpoint_suffix(path)
    if isinstance(checkpoint, Checkpoint):
        source = checkpoint
    elif isinstance(checkpoint, dict):
        source = Checkpoint(checkpoint)
    else:
        source = _checkpoint_from_model(checkpoint)
    if not source.models:
        raise InputError(f"Nothing was saved: {_explain_missing_model(source.content)}")

    standardised = Checkpoint(_copy_to_cpu(source.content), source.legacy_container)
    standardised.standardise()
    with files.atomic_write(path, force) as temporary:
        write_and_reread(standardised, temporary)
