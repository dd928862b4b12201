"""A checkpoint as an object, and loading and saving one."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from yolosurgery.checkpoint import container, contents, pickler
from yolosurgery.checkpoint.equality import first_difference
from yolosurgery.errors import InputError, OutputError, RequestError, UnsafeFileError
from yolosurgery.flags import flag
from yolosurgery.graph import freezing
from yolosurgery.graph.cost import layer_costs
from yolosurgery.graph.deepest_stride import restore_deepest_stride
from yolosurgery.graph.lint import lint
from yolosurgery.graph.splice import LayerOrigin
from yolosurgery.model import one_class, prune_masks, trained_size
from yolosurgery.model.copies import clone, like
from yolosurgery.model.network import Network, listed_names
from yolosurgery.model.origin import sign_of_a_fork
from yolosurgery.model.weights import Weights
from yolosurgery.model.wrappers import holders, only_wraps, unwrap
from yolosurgery.nn.block import Block, class_name, class_path
from yolosurgery.nn.standin import Unwired, stand_in_class
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike
from yolosurgery.yamls.text import refuse_code

MADE_FOR = "made_for"  # a key: a file written for v4.0 may otherwise look like a later one
_LABELS = {"model": "model", "ema": "EMA"}
_ENDINGS = (".pt", ".pth", ".ckpt", ".pkl", "")


@dataclass
class Checkpoint:
    """`content` is all that the file holds, as YOLOv5's checkpoint dict."""

    content: Any
    legacy_container: bool = False
    notes: tuple[str, ...] = ()  # on how that differs from what was stored
    named: frozenset[tuple[str, str]] = frozenset()  # the classes and functions that the file names

    @property
    def entries(self) -> dict[Any, Any]:
        return self.content if isinstance(self.content, dict) else {"model": self.content}

    @property
    def models(self) -> dict[str, nn.Module]:
        """Under "model" and "EMA", whichever are there."""
        found = {label: self.entries.get(key) for key, label in _LABELS.items()}
        return {label: module for label, module in found.items() if isinstance(module, nn.Module)}

    @property
    def model(self) -> nn.Module:
        """The weights that YOLOv5 predicts with: the EMA if there is one."""
        return self.models["EMA" if "EMA" in self.models else "model"]

    @property
    def weights(self) -> Weights:
        """`models`, without an EMA that is the model itself."""
        model, ema = (Network.of(self.models[label]) if label in self.models else None for label in _LABELS.values())
        return Weights(model, None if ema == model else ema)

    @property
    def is_loaded_with_ema(self) -> bool:
        """Whether the code that this file is for is v5.0 or later, which predicts with `ema` if there is one."""
        return MADE_FOR not in self.entries and ("ema" in self.entries or not self.weights.predicting.head.may_be_of_v4)

    @property
    def training_state(self) -> list[str]:
        """What the file holds that only a resumed run needs."""
        epoch = self.entries.get("epoch")
        found = {
            f"epoch {epoch}": type(epoch) is int and epoch >= 0,
            "EMA": "EMA" in self.models and not self.has_training_copy,
            "optimizer": self.entries.get("optimizer") is not None,
        }
        return [name for name, is_there in found.items() if is_there]

    @property
    def has_training_copy(self) -> bool:
        """Whether `model` is no more than the copy of `ema` for training (see `one_class`)."""
        model, ema = self.models.get("model"), self.weights.ema
        if model is None or ema is None or self.entries.get("optimizer") is not None:
            return False
        if ema.root is not self.model or not one_class.needs_training_copy(ema):
            return False
        return first_difference(one_class.training_copy(ema).root.state_dict(), model.state_dict()) is None

    def standardise(self) -> None:
        """Make it what YOLOv5's loader reads: a dict of models with no wrapper and no pruning masks."""
        notes = []
        if not isinstance(self.content, dict):
            self.content = {"epoch": -1, "best_fitness": None, "model": self.content, "optimizer": None}
            notes.append("The file is a model alone. It is read as the checkpoint dict that YOLOv5 loads.")
        for key, model in list(self.content.items()):
            if isinstance(model, nn.Module) and (key in _LABELS or only_wraps(model)):
                self.content[key] = _unwrapped(model)
                notes += [f"The model was taken out of its {class_name(model)}."] * (self.content[key] is not model)
                notes += [prune_masks.NOTE] * bool(prune_masks.fold_masks(self.content[key]))
        self.notes = tuple(dict.fromkeys([*self.notes, *notes]))
        for model in self.models.values():
            for root in holders(model)[-1:]:
                trained_size.copy_from_checkpoint(self.content, root)

    def update_trained_size(self) -> None:
        """Make the training options give the size that the model records, after a recovery has changed that."""
        size = self.weights.predicting.trained_size
        for key in ("opt", "train_args"):
            options = self.entries.get(key)
            if trained_size.in_options(options) not in (None, size):
                (options if isinstance(options, dict) else vars(options))["imgsz"] = size

    def drop_training_copy(self) -> None:
        if self.has_training_copy:
            self.content.update(model=self.model, ema=None, updates=None)

    def add_training_copy(self) -> bool:
        """Give a model its copy for training, if it needs one and the code that loads this file keeps the two apart.

        From v5.0 on, YOLOv5 predicts with `ema`, and `train.py --weights` starts from `model`.
        """
        network = self.weights.predicting
        is_plain = network.root is self.model and not self.training_state
        if not (is_plain and one_class.needs_training_copy(network)) or network.head.is_for_ultralytics:
            return False
        if not self.is_loaded_with_ema:
            return False
        # v5.0 to v6.1 restore the EMA even with --weights. At no updates, the first step overwrites it.
        self.content.update(
            model=one_class.training_copy(network).root, ema=network.root, updates=0, optimizer=None, epoch=-1
        )
        return True

    def strip(self, option: str = "--strip") -> list[str]:
        """Drop the training state as YOLOv5's `strip_optimizer` does, but round no weights. Gives a note on it."""
        model, dropped = self.model, self.training_state
        for parameter in model.parameters():
            parameter.requires_grad_(False)
        emptied = {key: None for key in ("ema", "updates", "best_fitness", "scaler") if key in self.content}
        self.content.update(emptied, model=model, optimizer=None, epoch=-1)
        if not dropped:
            return [f"{option} found no training state to drop."]
        return [f"{option} kept the weights that YOLOv5 predicts with, and dropped: {', '.join(dropped)}."]

    def check_run_is_over(self) -> None:
        state = self.training_state
        # A classifier records its epoch for good, and its train.py cannot resume.
        if self.weights.predicting.head.task == "classify":
            state = [part for part in state if not part.startswith("epoch")]
        if state:
            raise RequestError(
                f"The classes change, and this file is from the middle of a run ({', '.join(state)}): --resume would "
                f"train it against the old labels, and overwrite that run. Pass {flag('--strip', True)}, then "
                "fine-tune with --weights on labels in the new order."
            )

    def renumber_frozen_layers(self, original: Network, places: Sequence[LayerOrigin]) -> list[str]:
        """A resumed run freezes layers by number. Gives a note if the user has to follow suit."""
        notes = []
        for key in ("opt", "train_args"):  # YOLOv5's, and ultralytics'
            options = self.entries.get(key)
            if isinstance(options, dict) and (frozen := options.get("freeze")) is not None:
                options["freeze"] = freezing.renumbered(frozen, key == "opt", original, places)
                is_renumbered = options["freeze"] is not frozen and options["freeze"] != frozen
                if key == "opt" and is_renumbered and self.training_state:
                    notes.append(
                        "The run's frozen layers are renumbered. --resume prefers an opt.yaml in the run's folder to "
                        f"the file's own options, so set `freeze: {options['freeze']}` there."
                    )
        return notes


def _state_dict_in(content: Any) -> dict[str, Tensor] | None:
    """The whole of it, or what it holds. An EMA's comes first, as YOLOv5 predicts with that."""
    keys = sorted(content, key=lambda key: "ema" not in str(key)) if isinstance(content, dict) else []
    dicts = (d for d in (content, *(content[key] for key in keys)) if isinstance(d, dict) and d)
    return next((d for d in dicts if all(isinstance(k, str) and isinstance(v, Tensor) for k, v in d.items())), None)


def read_state_dict(path: PathLike) -> tuple[dict[Any, Any], dict[str, Tensor]] | None:
    """All that the file holds, and its weights. None unless it has those without a model."""
    with files.reading(path) as readable:
        stored = container.read(readable)
        contents.check(stored.content, stored.size)
    state = None if Checkpoint(stored.content).models else _state_dict_in(stored.content)
    return (stored.content, state) if state else None


def _without_model(content: Any) -> str:
    if _state_dict_in(content):
        return (
            "this is a bare state dict: weights with no architecture. Make a checkpoint of it with the yaml that it "
            "was trained with: `yolosurgery convert weights.pt model.pt --cfg model.yaml`."
        )
    return "it holds no model under `model` or `ema`. Use a .pt file that YOLOv5's training saved."


def _unwrapped(model: Block) -> Block:
    *wrappers, root = holders(model)
    if not wrappers or not all(map(only_wraps, wrappers)):
        return model
    network = Network(root)
    network.head.stop_exporting()
    names = vars(wrappers[0]).get("names")  # those that its user sees, and may have set
    if (listed := listed_names(names)) and len(listed) == network.head.classes and listed[0] not in ("0", "class0"):
        root.names = names
    return root


def _admit(network: Network, is_fork: bool) -> None:
    """A fork's root may wire its layers in any way, so in a fork's file what does not fit is no fault."""
    try:
        lint(network)
        if network.is_wired and sign_of_a_fork(network):
            layer_costs(network)
    except UnsafeFileError:
        raise
    except InputError:
        if not (network.is_wired and (is_fork or sign_of_a_fork(network) or network.has_second_stem)):
            raise
        network.root.__class__ = stand_in_class(*class_path(network.root), Unwired)


def _read(path: Path, is_fork: bool) -> Checkpoint:
    stored = container.read(path)
    contents.check(stored.content, stored.size)
    checkpoint = Checkpoint(stored.content, stored.is_legacy, named=stored.named)
    if not checkpoint.models:
        raise InputError(_without_model(stored.content))
    checkpoint.standardise()
    for network in checkpoint.weights:
        _admit(network, is_fork)
        refuse_code(network.yaml or {})
    fitness = checkpoint.entries.get("best_fitness")
    if isinstance(fitness, list) and len(fitness) == 1:  # was a numpy array, which compared like a number
        checkpoint.content["best_fitness"] = fitness[0]
    return checkpoint


def read(path: PathLike, is_fork: bool) -> Checkpoint:
    with files.reading(path) as readable:
        checkpoint = _read(readable, is_fork)
    for network in checkpoint.weights:
        checkpoint.notes = tuple(dict.fromkeys([*checkpoint.notes, *restore_deepest_stride(network)]))
    return checkpoint


def load(path: PathLike) -> Checkpoint:
    """Read a checkpoint without YOLOv5's code, and without running any of the file's."""
    return read(path, is_fork=False)


def write_and_reread(checkpoint: Checkpoint, path: Path, is_fork: bool = False) -> Checkpoint:
    """Write to `path`, and return what is then read from it, having checked that it is the same."""
    for network in checkpoint.weights:
        network.head.reset_grids()
    pickler.write(checkpoint.content, path, checkpoint.legacy_container)
    try:
        written = _read(path, is_fork)
    except InputError as error:
        raise OutputError(f"The checkpoint would not load again, so it was not saved: {error}") from error
    if (place := first_difference(checkpoint.content, written.content)) is not None:
        raise OutputError(f"The file read back differently at `{place.lstrip('.')}`, so it was not saved.")
    return written


def check_ending(path: PathLike) -> None:
    """Loaders choose by the ending, so a checkpoint under another format's would fail far from its cause."""
    name = Path(path).name.lower()
    if Path(name).suffix not in _ENDINGS or name.endswith(".torchscript.pt"):
        export = " For ONNX, run `yolosurgery export` on it afterwards." if files.is_onnx(path) else ""
        raise RequestError(
            f"A checkpoint is torch's pickle format, which {Path(path).name} does not promise. "
            f"Give it the ending .pt.{export}"
        )


def _around(model: Any) -> Checkpoint:
    """The checkpoint that YOLOv5 would have written for a finished model, whatever wraps it."""
    *wrappers, root = holders(unwrap(model))
    network = Network(root).clone()
    if "nc" not in vars(root) and network.head.classes:  # train.py sets it, and val.py reads it
        network.root.nc = network.head.classes
    if wrappers:
        network.head.stop_exporting()
    checkpoint = Checkpoint({"epoch": -1, "best_fitness": None, "model": network.root, "optimizer": None})
    checkpoint.add_training_copy()
    return checkpoint


def _on_cpu(value: Any) -> Any:
    """A copy of every module and plain container, around tensors that are all on the CPU."""
    if isinstance(value, nn.Module):
        return clone(value, _on_cpu)
    if isinstance(value, Tensor):
        return value if value.is_cpu else like(value, value.detach().cpu(), value.requires_grad)
    if isinstance(value, dict):
        moved = copy(value)
        moved.update({key: _on_cpu(item) for key, item in value.items()})
        return moved
    return type(value)(map(_on_cpu, value)) if type(value) in (list, tuple) else value


def save(checkpoint: Checkpoint | dict[str, Any] | nn.Module, path: PathLike, *, force: bool = False) -> None:
    """Write a checkpoint, a checkpoint dict or a model. The file appears only once it has read back the same."""
    check_ending(path)
    if isinstance(checkpoint, Checkpoint):
        source = checkpoint
    else:
        source = Checkpoint(checkpoint) if isinstance(checkpoint, dict) else _around(checkpoint)
    if not source.models:
        raise InputError(f"Nothing was saved: {_without_model(source.content)}")

    standard = Checkpoint(_on_cpu(source.content), source.legacy_container)
    standard.standardise()
    with files.staged(path, force) as temporary:
        write_and_reread(standard, temporary)
