"""The work of `export`, once its options are checked: tailor, write, verify against the checkpoint, publish."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from yolosurgery.backends.onnx_runtime import OnnxRunner
from yolosurgery.backends.own_code import OwnCode
from yolosurgery.backends.repo import Repo, RepoRunner
from yolosurgery.backends.runner import Runner
from yolosurgery.checkpoint.checkpoint import trained_size
from yolosurgery.data import probes
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import ImageSize, InputFormat, Size
from yolosurgery.deploy import calibration as calibration_set
from yolosurgery.deploy.decoder import decoder_sources
from yolosurgery.deploy.form import GraphForm
from yolosurgery.deploy.int8 import Int8, share_out
from yolosurgery.deploy.next_steps import next_steps
from yolosurgery.deploy.onnx_writer import onnx_model
from yolosurgery.deploy.request import ExportRequest
from yolosurgery.deploy.sidecar import sidecar_text
from yolosurgery.deploy.tailoring import NO_KNOWN_COLUMNS, Tailored, tailor
from yolosurgery.errors import InputError, ParityError, RequestError, RunError, UndecidedError
from yolosurgery.model.focus_order import check_code_trained_it, focus_order_doubt
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.options import Stages
from yolosurgery.parity.opening import is_path, module_runner, name_of, open_runnable
from yolosurgery.parity.pair import checked_size, input_format
from yolosurgery.parity.standards import UserTolerances
from yolosurgery.parity.verification import VerificationRun
from yolosurgery.report.wording import costliest_sentence, quantisation_advice
from yolosurgery.results import Export, FileInfo, ToolchainPlan, Verification
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike


@dataclass(frozen=True)
class ExportOrder:
    """All that was asked for."""

    model: object
    output: PathLike
    request: ExportRequest
    imgsz: ImageSize | None
    images: Sequence[Path]
    dataset: Dataset | None
    tolerances: UserTolerances
    calibration: PathLike | None
    has_json: bool
    force: bool


def _shapes(values: Any) -> dict[str, list[int | str]]:
    return {value.name: [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim] for value in values}


def _at_another_size(original: Runner, written: Runner, size: Size, tolerances: UserTolerances) -> Verification:
    """Tracing can turn a size that a fork's code computed into a constant."""
    step = int(max(32, original.facts.largest_stride or 0))
    run = VerificationRun(
        original, written, (size[0] + step, size[1] + 2 * step), replace(tolerances, max_map_drop=None)
    )
    try:
        return run.report(probes.sample_photos())
    except RunError as error:
        raise RequestError(f"The fork's code fixes the size of its input, so leave out --dynamic. {error}") from error


def _verified(
    graph: Path, order: ExportOrder, tailored: Tailored, original: Runner, form: InputFormat, show: Stages
) -> Export:
    """Writes `graph`. The result has no files in it yet."""
    request, model = order.request, onnx_model(tailored.network, tailored.form)
    graph.write_bytes(model.SerializeToString())
    if request.dynamic and tailored.network.unknown_parts():
        other = _at_another_size(original, OnnxRunner(graph, shown_as=order.output), form.size, order.tolerances)
        if not other.passed:
            raise ParityError(
                f"At another size the graph is wrong. {other.failures[0]} Leave out --dynamic. Nothing was written."
            )
    int8 = Int8(graph, tailored, original, order.images, form, show) if request.int8 else None
    quantisation = int8.write(request.float_layers) if int8 else None
    written = OnnxRunner(graph, shown_as=order.output)
    run = VerificationRun(original, written, form.size, order.tolerances)
    images = [] if order.dataset else share_out(order.images)[1] or probes.sample_photos()
    try:
        verification = run.report(images, order.dataset, lambda done, of: show(done, of, "verifying"))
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


def _check_decodable(head: Head, form: GraphForm) -> None:
    if not head.is_detector:
        why = "A classifier's answer is its largest output" if head.task == "classify" else NO_KNOWN_COLUMNS
        raise RequestError(f"--decoder is for detection and segmentation. {why}. Leave it out.")
    if head.own and form.raw and not head.own.decodes_as_stock:
        raise RequestError(
            "--decoder knows YOLOv5's formula for boxes, and this fork's head has its own. "
            "Leave out --for and the options for raw heads, so that the graph does the decoding."
        )


def _published(order: ExportOrder, network: Network, original: Runner, repo: Repo | None, show: Stages) -> Export:
    request, graph, force = order.request, Path(order.output), order.force
    form = replace(input_format([original.facts], order.imgsz), stride=None, is_gray="gray" in request.pixels)
    tailored = tailor(network, request, form.size)
    if request.has_decoder:
        _check_decodable(network.head, tailored.form)
    with ExitStack() as stack:
        temporary = stack.enter_context(files.staged(graph, force))
        result = _verified(temporary, order, tailored, original, form, show)
        if not result.passed:
            costliest = quantisation_advice(result)
            raise ParityError(" ".join([result.verification.failures[0], *costliest, "Nothing was written."]), result)
        result = replace(result, output=FileInfo.of(order.output, temporary))
        if order.has_json:
            text = sidecar_text(tailored.network, tailored.form, result.inputs, result.outputs)
            result = replace(result, sidecar=_staged_text(stack, graph.with_suffix(".json"), text, force))
        if request.has_decoder:
            sources = _decoders(tailored, request, graph, original).items()
            result = replace(result, decoders=[_staged_text(stack, *source, force) for source in sources])
        if order.calibration is not None:
            staged = calibration_set.staged_set(order.calibration, order.images, form, show)
            result = replace(result, calibration=stack.enter_context(staged))
    if not request.toolchain:
        return result
    steps = next_steps(request.toolchain, tailored.network, tailored.form, result, repo)
    return replace(result, toolchain=ToolchainPlan(request.toolchain, list(tailored.choices), steps))


def exported(order: ExportOrder, own: OwnCode | None, progress: Stages | None) -> Export:
    model = order.model
    checkpoint = open_runnable(model, own, checked_size(order.imgsz))
    network = checkpoint.weights.predicting
    trained_at = trained_size(network, checkpoint.entries)
    del checkpoint  # with its optimizer state
    if own:
        check_code_trained_it(network)
    if doubt := focus_order_doubt(network):
        raise InputError(f"{name_of(model)}: {doubt} {network.way_to_run}.")
    if network.head.task == "unknown" and not network.unknown_parts():
        raise RequestError(
            f"{name_of(model)} does not end in a Detect, Segment or Classify layer, so it has no standard outputs."
        )
    for name in filter(dict(network.root.named_parameters()).__contains__, network.broken_tensors()):
        raise InputError(f"{name_of(model)}: its {name} holds NaN or infinity. Use an earlier epoch.")
    network.check_has_layers(order.request.float_layers)
    original = module_runner(network, name_of(model), files.sha256(model) if is_path(model) else None)
    if own and own.repo.has_own_python and is_path(model):
        original = RepoRunner(own.repo, model, original.info, network)
    with closing(original):
        result = _published(order, network, original, own.repo if own else None, progress or (lambda *_: None))
    size = max(result.verification.image_size)
    if order.imgsz or order.request.dynamic or trained_at in (None, size):
        return result
    note = f"It was trained at {trained_at} px, and the graph takes {size}. --imgsz {trained_at} would match them."
    return replace(result, notes=[*result.notes, note])
