"""Opening a path or a live model as one side of a comparison."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from yolosurgery.backends.closed_box import CallableRunner
from yolosurgery.backends.formats import open_graph
from yolosurgery.backends.graph_runner import Hints
from yolosurgery.backends.repo import Repo, RepoRunner
from yolosurgery.backends.runner import Facts, Runner
from yolosurgery.backends.tensor_folder import TensorFolder
from yolosurgery.checkpoint.checkpoint import Checkpoint, load
from yolosurgery.errors import InputError, RequestError
from yolosurgery.graph.cost import layer_costs
from yolosurgery.model.focus_order import focus_order_doubt
from yolosurgery.model.network import Network, holders, unwrap
from yolosurgery.parity.module_runner import ModuleRunner, stored_precision
from yolosurgery.results import ModelInfo
from yolosurgery.safety import files


def checked_device(name: str | int) -> str:
    """Takes YOLOv5's spellings too, where a bare number is a GPU."""
    unknown = RequestError(f"--device takes cpu, cuda or cuda:N, not {name!r}.")
    try:
        device = torch.device(f"cuda:{name}" if str(name).isdecimal() else name)
    except (RuntimeError, TypeError) as error:
        raise unknown from error
    if device.type not in ("cpu", "cuda"):
        raise unknown
    if device.type == "cuda" and not 0 <= (device.index or 0) < torch.cuda.device_count():
        raise RequestError(f"There is no CUDA device for --device {name}. Use --device cpu.")
    return str(device) if device.type == "cuda" else "cpu"


def require_stock(network: Network, path: files.PathLike, advice: str) -> None:
    if unknown := network.unknown_parts():
        raise InputError(f"{path} cannot be run without its own code: it has {unknown[0]}. {advice}")
    layer_costs(network)  # refuses layers that do not fit together, or are past the limits, before any is run


def module_runner(
    network: Network, name: str, sha256: str | None, device: str = "cpu", raw_weights: Network | None = None
) -> Runner:
    detail = "its EMA" if raw_weights is not None else ""
    notes = tuple(f"{name}: {warning}" for warning in network.anchor_warnings())
    info = ModelInfo(name, sha256, "checkpoint" if sha256 else "live", stored_precision(network), detail)
    doubt = focus_order_doubt(network)
    doubt = doubt and f"{name}: {doubt} Only its own code can run it: pass --repo with that folder."
    return ModuleRunner(info, network, device, fused=bool(sha256), raw_weights=raw_weights, notes=notes, doubt=doubt)


def is_closed_box(given: Any) -> bool:
    """A folder of saved tensors, or a callable that is no YOLOv5 model."""
    if isinstance(given, str | os.PathLike):
        return os.path.isdir(given)
    try:
        return not isinstance(given, Checkpoint) and not holders(unwrap(given))
    except InputError:
        return callable(given)


def open_closed_box(given: Any, like: Facts, images: Sequence[Path], hints: Hints) -> Runner:
    return CallableRunner(given, like, hints) if callable(given) else TensorFolder(Path(given), images, like, hints)


def open_runner(given: Any, device: str = "cpu", repo: Repo | None = None, hints: Hints | None = None) -> Runner:
    if not isinstance(given, str | os.PathLike):
        model = given.model if isinstance(given, Checkpoint) else unwrap(given)
        return module_runner(Network.of(model), f"live {type(given).__name__}", None, device)
    if files.is_graph(given):
        return open_graph(given, device, hints)
    if files.is_yaml(given):
        raise InputError(f"{given} is a yaml, which has no weights. Name a checkpoint or an exported graph.")
    checkpoint = load(given)
    checkpoint.drop_training_copy()
    network = checkpoint.weights.predicting
    if repo is None:
        require_stock(network, given, "Pass --repo with the folder of its code.")
    runner = module_runner(network, str(given), files.sha256(given), device, checkpoint.weights.raw)
    return RepoRunner(repo, given, runner.info, network, device) if repo else runner
