"""Opening what the user names. `open_model` gives a model's modules, and `open_runner` anything that can be run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from yolosurgery.backends.black_box import CallableRunner
from yolosurgery.backends.formats import open_graph
from yolosurgery.backends.graph_runner import Overrides
from yolosurgery.backends.repo.loader import RepoLoader
from yolosurgery.backends.repo.runner import RepoRunner
from yolosurgery.backends.repo.settings import Repo
from yolosurgery.backends.runner import ModelMetadata, Runner
from yolosurgery.backends.tensor_folder import TensorFolder
from yolosurgery.backends.torch_runner import TorchRunner
from yolosurgery.checkpoint import ultralytics_form
from yolosurgery.checkpoint.checkpoint import Checkpoint, read
from yolosurgery.data.images import Size
from yolosurgery.errors import InputError, RequestError, RunError
from yolosurgery.graph.cost import compute_layer_costs
from yolosurgery.model.copies import clone
from yolosurgery.model.network import Network
from yolosurgery.model.origin import later_generation
from yolosurgery.model.probing import probe_classes
from yolosurgery.model.wrappers import check_wrappers_transparent, unwrap_ema, wrapper_chain
from yolosurgery.results import FileInfo
from yolosurgery.safety import files
from yolosurgery.safety.files import is_path


@dataclass
class OpenedModel:
    """A checkpoint file or a live model, once its modules are in memory."""

    source: object  # the path, or the user's object
    checkpoint: Checkpoint

    @property
    def name(self) -> str:
        """What messages call it."""
        return name_of(self.source)

    @property
    def network(self) -> Network:
        """The weights that predict: the EMA, if there is one."""
        return self.checkpoint.weights.predicting

    @cached_property
    def sha256(self) -> str | None:
        """The file's hash, or None for a live model."""
        return files.sha256(self.source) if is_path(self.source) else None

    @property
    def file_info(self) -> FileInfo:
        """Its entry in a report."""
        return FileInfo(self.name, self.sha256 or "")

    def require_runnable(self) -> None:
        """Refuse a model that this process cannot run, such as a fork's file without its code."""
        check_wrappers_transparent(self.checkpoint.model)
        network = self.network
        if not network.is_from_file:
            return
        later = later_generation(network)
        if later and network.is_ultralytics_model:
            raise InputError(f"{self.name} is {later}, not YOLOv5. Use the ultralytics package's own `yolo` command.")
        if unknown := network.describe_non_stock():
            it_has = f"it is {later}, and has" if later else "it has"
            raise InputError(
                f"{self.name} cannot be run without its own code: {it_has} {unknown[0]}. {network.run_advice}."
            )
        compute_layer_costs(
            network
        )  # refuses layers that do not fit together, or are past the limits, before any is run


def open_model(
    source: object,
    loader: RepoLoader | None = None,
    size: Size | None = None,
    *,
    is_fork: bool = False,
    only_to_run: bool = False,
) -> OpenedModel:
    """Open a checkpoint file or a live model.

    A live model is copied, and its classes are probed to find which of them compute stock blocks. So is a file that
    `loader` loads with its repo's classes. Probing needs a `class_probes.probe_scope()`.

    Args:
        source: A path, a live model in any wrapper, or a `Checkpoint`.
        loader: The repo whose classes a file is loaded with. Without one, no code of the user's runs.
        size: An image size for probing a model that does not take a small image.
        is_fork: The repo's code will run the file elsewhere, so its layers need not fit together as stock's do.
        only_to_run: Take a live model as it is, with no copy and no probing.
    """
    if is_path(source):
        checkpoint = loader.load(source, size) if loader else read(source, is_fork)
        return OpenedModel(source, checkpoint)

    root = source.model if isinstance(source, Checkpoint) else unwrap_ema(source)
    check_wrappers_transparent(root)
    if ultralytics_form.may_be_stored_form(Network.of(root)):
        root = clone(Network.of(root).root)
        ultralytics_form.restore(Network(root))
    if only_to_run:
        return OpenedModel(source, Checkpoint({"model": root}))
    checkpoint = Checkpoint({"model": clone(root)})
    checkpoint.standardise()
    network = checkpoint.weights.predicting
    if not network.is_from_file:
        try:
            probe_classes(network, size)
        except RunError as error:
            raise RunError(f"{name_of(source)}: {error} We handle models that take one image.") from error
    return OpenedModel(source, replace(checkpoint, notes=()))


def open_runner(
    source: Any, device: str = "cpu", repo: Repo | None = None, overrides: Overrides | None = None
) -> Runner:
    """Open a checkpoint, a live model or an exported graph for comparison. With `repo`, its code runs a checkpoint."""
    if is_graph(source):
        return open_graph(source, device, overrides)
    if is_path(source) and files.is_yaml(source):
        raise InputError(f"{source} is a yaml, which has no weights. Name a checkpoint or an exported graph.")

    model = open_model(source, is_fork=repo is not None, only_to_run=True)
    if is_path(source):
        check_wrappers_transparent(model.checkpoint.model)
        model.checkpoint.drop_training_copy()
        if repo is None:
            model.require_runnable()
    runner = TorchRunner.for_report(model.network, model.name, model.sha256, device, model.checkpoint.weights.non_ema)
    if repo and is_path(source):
        return RepoRunner(repo, source, runner.info, model.network, device)
    return runner


def open_black_box(source: Any, like: ModelMetadata, images: Sequence[Path], overrides: Overrides) -> Runner:
    """Open a callable or a folder of tensors. It is assumed to have the task and the channels of `like`."""
    if callable(source):
        return CallableRunner(source, like, overrides)
    return TensorFolder(Path(source), images, like, overrides)


def is_black_box(source: Any) -> bool:
    """Return whether this is a folder of saved tensors, or a callable that is not a YOLOv5 model."""
    if is_path(source):
        return os.path.isdir(source) and not files.is_package(source) and not files.find_unzipped_checkpoint(source)
    try:
        return not isinstance(source, Checkpoint) and not wrapper_chain(unwrap_ema(source))
    except InputError:
        return callable(source)


def is_graph(source: object) -> bool:
    """Return whether this is the path of an exported graph."""
    return is_path(source) and files.is_graph(source)


def require_checkpoint(source: object) -> None:
    """Refuse a graph or a yaml where a command needs trained torch modules."""
    if is_path(source) and (files.is_graph(source) or files.is_yaml(source)):
        raise RequestError(f"{source} is not a checkpoint. Name the .pt file.")


def resolve_export_folder(source: Any) -> Any:
    """Return the graph inside an exporter's folder. Anything else is returned as it is."""
    return files.find_graph_in_folder(source) if is_path(source) else source


def name_of(source: object) -> str:
    """Return what messages call a path or a live model."""
    return str(source) if is_path(source) else f"live {type(source).__name__}"
