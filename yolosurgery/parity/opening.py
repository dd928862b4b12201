"""Opening a path or a live model as one side of a comparison."""

import os
from typing import Any

import torch

from yolosurgery.backends.onnx_runtime import OnnxRunner
from yolosurgery.backends.repo import Repo, RepoRunner
from yolosurgery.backends.runner import Runner
from yolosurgery.checkpoint.checkpoint import Checkpoint, load
from yolosurgery.errors import InputError, RequestError
from yolosurgery.graph.cost import layer_costs
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.focus_order import focus_order_doubt
from yolosurgery.nn.network import anchor_warnings, network_of, unknown_parts, unwrap
from yolosurgery.parity.module_runner import ModuleRunner, stored_precision
from yolosurgery.results import ModelInfo
from yolosurgery.safety import files


def checked_device(name: str | int) -> str:
    """Takes YOLOv5's spellings too, where a bare number is a GPU."""
    text = f"cuda:{name}" if str(name).isdecimal() else str(name)
    kind, _, index = text.partition(":")
    if kind not in ("cpu", "cuda") or not (index == "" or index.isdecimal()):
        raise RequestError(f"--device takes cpu, cuda or cuda:N, not {name!r}.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise RequestError(f"There is no CUDA device for --device {name}. Use --device cpu.")
    return text if kind == "cuda" else "cpu"


def require_stock(network: Block, path: files.PathLike, advice: str) -> None:
    if unknown := unknown_parts(network):
        raise InputError(f"{path} cannot be run without its own code: it has {unknown[0]}. {advice}")
    layer_costs(network)  # refuses layers that do not fit together, or are past the limits, before any is run


def module_runner(
    network: Block, name: str, sha256: str | None, device: str = "cpu", raw_weights: Block = None
) -> Runner:
    detail = "its EMA" if raw_weights is not None else ""
    notes = [f"{name}: {warning}" for warning in anchor_warnings(network)]
    info = ModelInfo(name, sha256, "checkpoint" if sha256 else "live", stored_precision(network), detail)
    doubt = focus_order_doubt(network)
    doubt = doubt and f"{name}: {doubt} Only its own code can run it: pass --repo with that folder."
    return ModuleRunner(
        info, network, device, fused=sha256 is not None, raw_weights=raw_weights, notes=tuple(notes), doubt=doubt
    )


def open_runner(given: Any, device: str = "cpu", repo: Repo | None = None) -> Runner:
    if not isinstance(given, str | os.PathLike):
        model = given.model if isinstance(given, Checkpoint) else unwrap(given)
        return module_runner(network_of(model), f"live {type(given).__name__}", None, device)
    if files.is_onnx(given):
        return OnnxRunner(given, device)
    if files.is_yaml(given):
        raise InputError(f"{given} is a yaml, which has no weights. Name a checkpoint or an ONNX file.")
    checkpoint = load(given)
    checkpoint.drop_training_copy()
    *raw, network = checkpoint.networks.values()
    if repo is None:
        require_stock(network, given, "Pass --repo with the folder of its code.")
    runner = module_runner(network, str(given), files.sha256(given), device, *raw)
    return RepoRunner(repo, given, runner.info, network, device) if repo else runner
