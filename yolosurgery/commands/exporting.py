"""The work of `export`, once its options are checked: tailor, write, verify against the checkpoint, publish."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from yolosurgery.backends.image_size import announce_assumed_size, checked_size, deployed_format
from yolosurgery.backends.onnx_runtime import OnnxRunner
from yolosurgery.backends.open_model import is_path, module_runner, name_of, open_runnable
from yolosurgery.backends.repo.loader import RepoLoader
from yolosurgery.backends.repo.runner import Repo, RepoRunner
from yolosurgery.backends.runner import Runner
from yolosurgery.data import probes
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import ImageSize, InputFormat, load_image
from yolosurgery.deploy import calibration as calibration_set
from yolosurgery.deploy import side_files
from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.decoder import decoder_sources
from yolosurgery.deploy.int8 import Int8, images_to_check, notes_on_overlap
from yolosurgery.deploy.next_steps import next_steps
from yolosurgery.deploy.onnx_writer import onnx_model
from yolosurgery.deploy.presets import NO_KNOWN_COLUMNS, PreparedModel, apply_preset
from yolosurgery.deploy.request import ExportRequest
from yolosurgery.errors import InputError, ParityError, RequestError, UndecidedError
from yolosurgery.flags import flag
from yolosurgery.model.focus_order import check_code_trained_it, focus_order_doubt
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.options import StageProgress
from yolosurgery.parity.tolerances import UserTolerances
from yolosurgery.parity.verification import VerificationRun
from yolosurgery.report.wording import costliest_sentence, quantisation_advice
from yolosurgery.results import Export, FileInfo, ToolchainPlan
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


def _verified(
    graph: Path, order: ExportOrder, tailored: PreparedModel, original: Runner, form: InputFormat, show: StageProgress
) -> Export:
    """Writes `graph`. The result has no files in it yet."""
    request, model = order.request, onnx_model(tailored.network, tailored.form)
    graph.write_bytes(model.SerializeToString())
    int8 = Int8(graph, tailored, original, order.images, form, show) if request.int8 else None
    quantisation = int8.write(request.float_layers) if int8 else None
    written = OnnxRunner(graph, shown_as=order.output)
    run = VerificationRun(original, written, order.imgsz, order.tolerances, gates_on_size=True)
    images = [] if order.dataset else images_to_check(order.images, request.int8) or probes.sample_photos()
    try:
        verification = run.report(images, order.dataset, lambda done, of: show(done, of, "verifying"))
    except UndecidedError as doubt:
        costliest = int8.costliest(request.float_layers) if int8 else []
        raise UndecidedError(
            " ".join([str(doubt), *costliest_sentence(costliest, request.float_layers), "Nothing was written."])
        ) from None
    if int8 and quantisation and run.models_differ:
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
        notes=[*tailored.notes, *(notes_on_overlap(order.images, order.dataset) if int8 else ())],
    )


def _decoders(
    tailored: PreparedModel, request: ExportRequest, graph: Path, written: Path, form: InputFormat
) -> dict[Path, str]:
    photo = load_image(probes.sample_photos()[0], form).tensor
    sample = list(OnnxRunner(written).run(photo).arrays.values())
    return decoder_sources(tailored.network, tailored.form, request.preset, graph, sample)


def _staged_side_file(stack: ExitStack, path: Path, text: str, force: bool) -> FileInfo:
    side_files.check_replaceable([path])  # it may have been edited while we worked
    staged = stack.enter_context(files.staged(path, force))
    staged.write_text(side_files.with_checksum(text), encoding="ascii")
    return FileInfo.of(path, staged)


def _check_decodable(head: Head, form: ExportConfig) -> None:
    if not head.is_detector:
        why = "A classifier's answer is its largest output" if head.task == "classify" else NO_KNOWN_COLUMNS
        raise RequestError(f"{flag('--decoder', True)} is for detection and segmentation. {why}. Leave it out.")
    if head.own and form.raw and not head.own.decodes_as_stock:
        raise RequestError(
            f"{flag('--decoder', True)} knows YOLOv5's formula for boxes, and this fork's head has its own. "
            f"Leave out {flag('--for')} and the options for raw heads, so that the graph does the decoding."
        )


def _published(
    order: ExportOrder, network: Network, original: Runner, repo: Repo | None, show: StageProgress
) -> Export:
    request, graph, force = order.request, Path(order.output), order.force
    form = replace(deployed_format([original.metadata], order.imgsz), is_gray="gray" in request.pixels)
    tailored = apply_preset(network, request, form.size)
    if request.has_decoder:
        _check_decodable(network.head, tailored.form)
    assumed = announce_assumed_size(original.info.path, [original.metadata], order.imgsz)
    tailored = replace(tailored, notes=(*assumed, *tailored.notes))
    with ExitStack() as stack:
        temporary = stack.enter_context(files.staged(graph, force))
        result = _verified(temporary, order, tailored, original, form, show)
        if not result.passed:
            costliest = quantisation_advice(result)
            raise ParityError(" ".join([result.verification.failures[0], *costliest, "Nothing was written."]), result)
        result = replace(result, output=FileInfo.of(order.output, temporary))
        if order.has_json:
            text = side_files.json_text(tailored.network, tailored.form, result.inputs, result.outputs)
            result = replace(result, sidecar=_staged_side_file(stack, side_files.json_path(graph), text, force))
        if request.has_decoder:
            sources = _decoders(tailored, request, graph, temporary, form).items()
            result = replace(result, decoders=[_staged_side_file(stack, *source, force) for source in sources])
        if order.calibration is not None:
            staged = calibration_set.staged_set(order.calibration, order.images, form, show)
            result = replace(result, calibration=stack.enter_context(staged))
    if not request.toolchain:
        return result
    steps = next_steps(request.toolchain, tailored.network, tailored.form, result, repo)
    return replace(result, toolchain=ToolchainPlan(request.toolchain, list(tailored.choices), steps))


def exported(order: ExportOrder, own: RepoLoader | None, progress: StageProgress | None) -> Export:
    model = order.model
    checkpoint = open_runnable(model, own, checked_size(order.imgsz))
    network = checkpoint.weights.predicting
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
        return _published(order, network, original, own.repo if own else None, progress or (lambda *_: None))
