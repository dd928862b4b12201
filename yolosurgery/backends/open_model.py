"""Opening a path or a live model as one side of a comparison."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeGuard

import torch

from yolosurgery.backends.black_box import CallableRunner
from yolosurgery.backends.formats import open_graph
from yolosurgery.backends.graph_runner import Overrides
from yolosurgery.backends.repo.loader import RepoLoader
from yolosurgery.backends.repo.runner import Repo, RepoRunner
from yolosurgery.backends.runner import ModelMetadata, Runner
from yolosurgery.backends.tensor_folder import TensorFolder
from yolosurgery.backends.torch_runner import TorchRunner, stored_precision
from yolosurgery.checkpoint.checkpoint import Checkpoint, load, read
from yolosurgery.data.images import Size
from yolosurgery.errors import InputError, RequestError, RunError
from yolosurgery.flags import flag
from yolosurgery.graph.cost import layer_costs
from yolosurgery.model.copies import clone
from yolosurgery.model.focus_order import focus_order_doubt
from yolosurgery.model.network import Network
from yolosurgery.model.origin import later_yolo
from yolosurgery.model.probing import probe_classes
from yolosurgery.model.wrappers import check_is_all_there, holders, unwrap
from yolosurgery.nn.block import Block
from yolosurgery.results import ModelInfo
from yolosurgery.safety import files


def checked_device(name: str | int) -> str:
    """Takes YOLOv5's spellings too, where a bare number is a GPU."""
    unknown = RequestError(f"{flag('--device')} takes cpu, cuda, cuda:N or mps, not {name!r}.")
    try:
        device = torch.device(f"cuda:{name}" if str(name).isdecimal() else name)
    except (RuntimeError, TypeError) as error:
        raise unknown from error
    if device.type not in ("cpu", "cuda", "mps"):
        raise unknown
    if device.type == "cuda" and not 0 <= (device.index or 0) < torch.cuda.device_count():
        raise RequestError(f"There is no CUDA device for {flag('--device', name)}. Use {flag('--device', 'cpu')}.")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise RequestError(
            f"{flag('--device')} mps needs an Apple GPU, and this torch finds none. Use {flag('--device', 'cpu')}."
        )
    return str(device) if device.type == "cuda" else device.type


def require_stock(network: Network, path: files.PathLike) -> None:
    if (later := later_yolo(network)) and network.is_ultralytics_own:
        raise InputError(f"{path} is {later}, and no YOLOv5. Use the ultralytics package's own `yolo` command.")
    if unknown := network.unknown_parts():
        what = f"it is {later}, and has" if later else "it has"
        raise InputError(f"{path} cannot be run without its own code: {what} {unknown[0]}. {network.way_to_run}.")
    layer_costs(network)  # refuses layers that do not fit together, or are past the limits, before any is run


def module_runner(
    network: Network, name: str, sha256: str | None, device: str = "cpu", raw_weights: Network | None = None
) -> Runner:
    detail = "its EMA" if raw_weights is not None else ""
    notes = tuple(f"{name}: {warning}" for warning in network.anchor_warnings())
    notes += tuple(f"{name}: its {tensor} holds NaN or infinity." for tensor in network.broken_tensors()[:1])
    info = ModelInfo(name, sha256, "checkpoint" if sha256 else "live", stored_precision(network), detail)
    doubt = focus_order_doubt(network)
    doubt = doubt and f"{name}: {doubt} Only its own code can run it: pass --repo with that folder."
    fused = bool(sha256) and network.is_from_file
    return TorchRunner(info, network, device, fused=fused, raw_weights=raw_weights, notes=notes, doubt=doubt)


def is_path(given: object) -> TypeGuard[files.PathLike]:
    return isinstance(given, str | os.PathLike)


def model_file(given: Any) -> Any:
    """Return the graph in an exporter's folder. Anything else is returned as it is."""
    return files.graph_in_folder(given) if is_path(given) else given


def name_of(given: object) -> str:
    return str(given) if is_path(given) else f"live {type(given).__name__}"


def repo_for(
    models: Sequence[object], folder: files.PathLike | None, python: files.PathLike | None, timeout: float | None
) -> Repo | None:
    if folder is not None and not all(map(is_path, models)):
        raise RequestError("A live model already runs its own code. Leave out `repo`, or give every model as a file.")
    return Repo.named(folder, python, timeout)


def _live_model(given: object) -> Block:
    model = given.model if isinstance(given, Checkpoint) else unwrap(given)
    check_is_all_there(model)
    return model


def open_checkpoint(given: object, own: RepoLoader | None, size: Size | None = None) -> Checkpoint:
    """A file, or a copy of a live model. What its own code shows is recorded; `size` is an image that it must take."""
    if is_path(given):
        return own.load(given, size) if own else load(given)
    checkpoint = Checkpoint({"model": clone(_live_model(given))})
    checkpoint.standardise()
    if not checkpoint.weights.predicting.is_from_file:
        try:
            probe_classes(checkpoint.weights.predicting, size)
        except RunError as error:
            raise RunError(f"{name_of(given)}: {error} We handle models that take one image.") from error
    return replace(checkpoint, notes=())


def open_runnable(given: object, own: RepoLoader | None, size: Size | None) -> Checkpoint:
    if is_path(given) and (files.is_graph(given) or files.is_yaml(given)):
        raise RequestError(f"{given} is not a checkpoint. Name the .pt file.")
    checkpoint = open_checkpoint(given, own, size)
    check_is_all_there(checkpoint.model)
    network = checkpoint.weights.predicting
    if network.is_from_file:
        require_stock(network, name_of(given))
    return checkpoint


def is_black_box(given: Any) -> bool:
    """A folder of saved tensors, or a callable that is no YOLOv5 model."""
    if is_path(given):
        return os.path.isdir(given) and not files.unzipped_checkpoint(given)
    try:
        return not isinstance(given, Checkpoint) and not holders(unwrap(given))
    except InputError:
        return callable(given)


def open_closed_box(given: Any, like: ModelMetadata, images: Sequence[Path], overrides: Overrides) -> Runner:
    return (
        CallableRunner(given, like, overrides)
        if callable(given)
        else TensorFolder(Path(given), images, like, overrides)
    )


def open_runner(
    given: Any, device: str = "cpu", repo: Repo | None = None, overrides: Overrides | None = None
) -> Runner:
    if not is_path(given):
        return module_runner(Network.of(_live_model(given)), name_of(given), None, device)
    if files.is_graph(given):
        return open_graph(given, device, overrides)
    if files.is_yaml(given):
        raise InputError(f"{given} is a yaml, which has no weights. Name a checkpoint or an exported graph.")
    checkpoint = read(given, is_fork=repo is not None)
    check_is_all_there(checkpoint.model)
    checkpoint.drop_training_copy()
    network = checkpoint.weights.predicting
    if repo is None:
        require_stock(network, given)
    runner = module_runner(network, str(given), files.sha256(given), device, checkpoint.weights.raw)
    return RepoRunner(repo, given, runner.info, network, device) if repo else runner
