"""A checkpoint as ONNX: tailor, write, verify against the checkpoint, publish."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from yolosurgery.backends.onnx_runtime import OnnxRunner
from yolosurgery.backends.recorded import export_json
from yolosurgery.backends.runner import Runner
from yolosurgery.checkpoint.checkpoint import load
from yolosurgery.data import probes
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import ImageSize, InputFormat, named_images
from yolosurgery.deploy import calibration as calibration_set
from yolosurgery.deploy.decoder import decoder_paths, decoder_sources
from yolosurgery.deploy.int8 import Int8, share_out
from yolosurgery.deploy.next_steps import next_steps
from yolosurgery.deploy.onnx_writer import onnx_model
from yolosurgery.deploy.request import ExportRequest
from yolosurgery.deploy.sidecar import sidecar_text
from yolosurgery.deploy.tailoring import Tailored, tailor
from yolosurgery.errors import InputError, ParityError, RequestError, UndecidedError
from yolosurgery.model.focus_order import focus_order_doubt
from yolosurgery.model.network import Network
from yolosurgery.options import Pixels, Stages, Toolchain, Words, layer_numbers
from yolosurgery.parity.opening import module_runner, require_stock
from yolosurgery.parity.pair import input_format
from yolosurgery.parity.standards import UserTolerances
from yolosurgery.parity.verification import VerificationRun
from yolosurgery.report.wording import costliest_sentence, quantisation_advice
from yolosurgery.results import Export, FileInfo, ToolchainPlan
from yolosurgery.safety import dependencies, files
from yolosurgery.safety.files import PathLike


def exportable(path: PathLike) -> Network:
    if files.is_graph(path) or files.is_yaml(path):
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


@dataclass(frozen=True)
class _Check:
    """What a graph is measured on."""

    original: Runner
    form: InputFormat
    images: Sequence[Path]
    dataset: Dataset | None
    tolerances: UserTolerances
    progress: Stages


def _verified(graph: Path, shown_as: PathLike, tailored: Tailored, request: ExportRequest, check: _Check) -> Export:
    """Writes `graph`. The result has no files in it yet."""
    model, original = onnx_model(tailored.network, tailored.form), check.original
    graph.write_bytes(model.SerializeToString())
    int8 = Int8(graph, tailored, original, check.images, check.form, check.progress) if request.int8 else None
    quantisation = int8.write(request.float_layers) if int8 else None
    written = OnnxRunner(graph, shown_as=shown_as)
    run = VerificationRun(original, written, check.form.size, check.tolerances)
    images = [] if check.dataset else share_out(check.images)[1] or probes.sample_photos()
    try:
        verification = run.report(images, check.dataset, lambda done, of: check.progress(done, of, "verifying"))
    except UndecidedError as doubt:
        costliest = int8.costliest(request.float_layers) if int8 else []
        raise UndecidedError(
            " ".join([str(doubt), *costliest_sentence(costliest, request.float_layers), "Nothing was written."])
        ) from None
    if int8 and quantisation and not verification.passed:
        quantisation = replace(quantisation, costliest=int8.costliest(request.float_layers))
    return Export(
        verification.passed,
        FileInfo(original.info.path, original.info.sha256 or ""),
        None,
        None,
        tailored.form.opset,
        _shapes(model.graph.input),
        _shapes(model.graph.output),
        dict(Counter(written.operators).most_common()),
        verification,
        list(request.pixels.words),
        quantisation=quantisation,
        notes=list(tailored.notes),
    )


def _decoders(tailored: Tailored, request: ExportRequest, graph: Path, original: Runner) -> dict[Path, str]:
    prototypes: tuple[int, ...] = ()
    if tailored.network.head.masks:  # a dynamic graph does not say their size
        outputs = original.run(probes.noise(1, original.facts.channels, *tailored.form.size)).arrays
        prototypes = tuple(list(outputs.values())[1].shape[1:])
    is_last = bool(request.preset and request.preset.gives_channels_last)
    return decoder_sources(tailored.network, tailored.form, graph, prototypes, is_last)


def _staged_text(stack: ExitStack, path: Path, text: str, force: bool) -> FileInfo:
    staged = stack.enter_context(files.staged(path, force))
    staged.write_text(text, encoding="ascii")
    return FileInfo.of(path, staged)


def export(
    model: PathLike,
    output: PathLike,
    *,
    for_: Toolchain | None = None,
    imgsz: ImageSize | None = None,
    dynamic: bool = False,
    batch: int = 1,
    opset: int | None = None,
    half: bool = False,
    raw_heads: bool = False,
    split_heads: bool = False,
    sigmoid_heads: bool = False,
    input: Words | None = None,
    int8: bool = False,
    float_layers: Iterable[int] | int | str | None = None,
    images: PathLike | Sequence[PathLike] | None = None,
    data: PathLike | None = None,
    max_map_drop: float | None = None,
    calibration: PathLike | None = None,
    decoder: bool = False,
    force: bool = False,
    progress: Stages | None = None,
) -> Export:
    """Write `model` as ONNX. Raises ParityError, and writes nothing, if the graph does not compute the same.

    `for_` is the command line's --for. `progress` is called as in `convert`.
    """
    if not files.is_onnx(output):
        raise RequestError(f"The output {output} must end in .onnx. --for shows the way from there to other formats.")
    flags = {"--raw-heads": raw_heads, "--split-heads": split_heads, "--sigmoid-heads": sigmoid_heads}
    heads, kept = frozenset(filter(flags.get, flags)), layer_numbers(float_layers, "--float-layers") or []
    wanted = (for_, dynamic, batch, opset, half, heads, Pixels.parse(input), int8, kept)
    request = ExportRequest(*wanted, has_images=images is not None, has_calibration=calibration is not None)
    tolerances, paths = UserTolerances(max_map_drop=max_map_drop), [] if images is None else named_images(images)
    tolerances.check_against(data)
    dataset = None if data is None else Dataset.read(data)
    graph, beside = Path(output), Path(output).with_suffix(".json")
    has_json = bool(heads or for_ or request.pixels)
    is_stale = not has_json and export_json(beside) is not None
    for path in (graph, *[beside] * (has_json or is_stale), *decoder_paths(graph) * decoder):
        files.check_destination(path, force, [model])
    if calibration is not None:
        paths = calibration_set.sources_for(calibration, paths, force, [graph, beside, *decoder_paths(graph)])
    dependencies.onnx()
    dependencies.onnxruntime()

    network = exportable(model)
    if doubt := focus_order_doubt(network):
        raise InputError(
            f"{model}: {doubt} Use its own repo's export.py; or run convert with --repo, and export the result."
        )
    if decoder and not network.head.is_detector:
        raise RequestError("--decoder is for detection and segmentation. A classifier's answer is its largest output.")
    original = module_runner(network, str(model), files.sha256(model))
    form = replace(input_format([original.facts], imgsz), stride=None, is_gray="gray" in request.pixels)
    tailored, show = tailor(network, request, form.size), progress or (lambda *_: None)

    with ExitStack() as stack:
        temporary = stack.enter_context(files.staged(graph, force))
        result = _verified(
            temporary, output, tailored, request, _Check(original, form, paths, dataset, tolerances, show)
        )
        if not result.passed:
            costliest = quantisation_advice(result)
            raise ParityError(" ".join([result.verification.failures[0], *costliest, "Nothing was written."]), result)
        result = replace(result, output=FileInfo.of(output, temporary))
        if has_json:
            text = sidecar_text(tailored.network, tailored.form, result.inputs, result.outputs)
            result = replace(result, sidecar=_staged_text(stack, beside, text, force))
        if decoder:
            sources = _decoders(tailored, request, graph, original).items()
            result = replace(result, decoders=[_staged_text(stack, *source, force) for source in sources])
        if calibration is not None:
            staged = calibration_set.staged_set(calibration, paths, form, show)
            result = replace(result, calibration=stack.enter_context(staged))
    if for_:
        steps = next_steps(for_, tailored.network, tailored.form, model, graph, result.calibration, int8)
        result = replace(result, toolchain=ToolchainPlan(for_, list(tailored.choices), steps))
    if is_stale:
        beside.unlink(missing_ok=True)
    notes = [f"{beside} described the graph that was there before, and was removed."] * is_stale
    old = [str(path) for path in decoder_paths(graph) if path.exists() and not decoder]
    notes += [f"{' and '.join(old)} may not fit this graph. Export with --decoder to write them anew."] * bool(old)
    return replace(result, notes=[*result.notes, *notes])
