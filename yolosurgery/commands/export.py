"""A checkpoint as ONNX: write, verify against the checkpoint, publish."""

import json
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from yolosurgery.backends.onnx_export import decoding_facts, write_onnx
from yolosurgery.backends.onnx_runtime import OnnxRunner
from yolosurgery.checkpoint.checkpoint import load
from yolosurgery.data.images import ImageSize
from yolosurgery.data.probes import sample_photos
from yolosurgery.errors import InputError, ParityError, RequestError
from yolosurgery.model.focus_order import focus_order_doubt
from yolosurgery.model.network import Network
from yolosurgery.options import DEFAULT_OPSET
from yolosurgery.parity.batches import batch_failures
from yolosurgery.parity.opening import module_runner, require_stock
from yolosurgery.parity.pair import input_format
from yolosurgery.parity.verification import VerificationRun
from yolosurgery.results import FORMAT_VERSION, Export, FileInfo
from yolosurgery.safety import dependencies, files, limits
from yolosurgery.safety.files import PathLike

OPSETS = range(11, 21)


def exportable(path: PathLike) -> Network:
    if files.is_onnx(path) or files.is_yaml(path):
        raise RequestError(f"{path} is not a checkpoint. Name the .pt file.")
    network = load(path).weights.predicting
    require_stock(network, path, "Use its own repo's export.py, then `yolosurgery verify --repo`.")
    if network.head.task == "unknown":
        raise RequestError(
            f"{path} does not end in a Detect, Segment or Classify layer, so it has no standard outputs."
        )
    return network


def _shapes(values: Any) -> dict[str, list[int | str]]:
    return {value.name: [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim] for value in values}


def _sidecar(network: Network, result: Export) -> str:
    content = {"format_version": FORMAT_VERSION, "names": network.names, **decoding_facts(network)}
    return json.dumps({**content, "inputs": result.inputs, "outputs": result.outputs}, indent=2) + "\n"


def _is_sidecar(path: Path) -> bool:
    """Whether an earlier export wrote it. Any other file of that name is the user's own."""
    try:
        content = path.is_file() and path.stat().st_size < limits.PICKLE_BYTES and json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(content, dict) and content.keys() >= {"format_version", "strides", "inputs", "outputs"}


def export(
    model: PathLike,
    output: PathLike,
    *,
    imgsz: ImageSize | None = None,
    dynamic: bool = False,
    opset: int = DEFAULT_OPSET,
    raw_heads: bool = False,
    force: bool = False,
) -> Export:
    """Write `model` as ONNX. Raises ParityError, and writes nothing, if the graph does not compute the same."""
    if not files.is_onnx(output):
        raise RequestError(f"The output {output} must end in .onnx.")
    if opset not in OPSETS:
        raise RequestError(f"--opset takes {OPSETS[0]} to {OPSETS[-1]}.")
    beside = Path(output).with_suffix(".json")
    sidecar, is_stale = beside if raw_heads else None, not raw_heads and _is_sidecar(beside)
    for path in (output, beside) if raw_heads or is_stale else (output,):
        files.check_destination(path, force, [model])
    dependencies.onnx()
    dependencies.onnxruntime()
    network = exportable(model)
    if doubt := focus_order_doubt(network):
        raise InputError(
            f"{model}: {doubt} Use its own repo's export.py; or run convert with --repo, and export the result."
        )
    if raw_heads and not network.head.is_detector:
        raise RequestError("--raw-heads is for detection and segmentation. A classifier's output is raw already.")
    source = FileInfo.of(model)
    original = module_runner(network, source.path, source.sha256)
    size = input_format([original.facts], imgsz).size

    with ExitStack() as stack:
        temporary = stack.enter_context(files.staged(output, force))
        graph = write_onnx(network, temporary, size, opset, dynamic, raw_heads).graph
        run = VerificationRun(original, OnnxRunner(temporary, shown_as=output), size)
        verification = run.report(sample_photos())
        if dynamic and verification.passed and run.pair:
            failures = list(batch_failures(run.pair.b, run.samples.worst[0].picture.tensor, 2, run.standard))
            verification = replace(verification, passed=not failures, failures=failures)
        operators = dict(Counter(node.op_type for node in graph.node if node.op_type != "Constant").most_common())
        shapes = _shapes(graph.input), _shapes(graph.output)
        result = Export(verification.passed, source, None, None, opset, *shapes, operators, verification)
        if not result.passed:
            raise ParityError(f"{verification.failures[0]} Nothing was written.", result)
        result = replace(result, output=FileInfo.of(output, temporary))
        if sidecar:
            staged = stack.enter_context(files.staged(sidecar, force))
            staged.write_text(_sidecar(network, result), encoding="ascii")
            result = replace(result, sidecar=FileInfo.of(sidecar, staged))
    if is_stale:
        beside.unlink(missing_ok=True)
        notes = [*verification.notes, f"{beside} described the graph that was there before, and was removed."]
        return replace(result, verification=replace(verification, notes=notes))
    return result
