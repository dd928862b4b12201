"""From the options of `export` to the model that is traced and the config of its graph.

A toolchain's preset adds exact rewrites. With --for, it also chooses the outputs and the opset unless the user has.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from yolosurgery.data.images import Size
from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.destination import Destination
from yolosurgery.deploy.paired_stem import can_pair_stem
from yolosurgery.deploy.preprocessing import check_pixel_format
from yolosurgery.errors import RequestError
from yolosurgery.flags import Label, flag
from yolosurgery.graph import engine
from yolosurgery.graph.edit import Edit, Outcome, Refusal
from yolosurgery.graph.engine import Draft
from yolosurgery.model.copies import eval_copy
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.options import DEFAULT_OPSET, ExportOptions, Layout, RewriteOptions
from yolosurgery.results import Choice, NmsSettings
from yolosurgery.rewrites import v1_head
from yolosurgery.rewrites.table import select_rewrites
from yolosurgery.targets import toolchains
from yolosurgery.targets.file_formats import ONNX, FileFormat, format_for
from yolosurgery.targets.toolchains import PRESETS, Preset

_RKNN_FLAGS = ("--chip", "--toolchain-python")


@dataclass(frozen=True)
class PreparedModel:
    """A copy of the model that is ready to trace, with the config of its graph."""

    draft: Draft
    config: ExportConfig
    choices: list[Choice] = field(default_factory=list)  # what a preset did, and why
    notes: list[str] = field(default_factory=list)

    @property
    def network(self) -> Network:
        """The model to trace."""
        return self.draft.weights.predicting

    def with_choice(self, what: str, why: str | None) -> "PreparedModel":
        """Return a copy that reports one more choice. One with no reason is not reported."""
        return replace(self, choices=[*self.choices, Choice(what, why)]) if why else self

    def with_notes(self, *notes: str) -> "PreparedModel":
        """Return a copy with more notes."""
        return replace(self, notes=[*self.notes, *notes])


def _refusable_options(options: ExportOptions) -> dict[str, str]:
    """Return the flags and the words of --input that were given, each with the way that a message names it."""
    given = {word: f"{word} of {flag('--input')}" for word in reversed(options.pixels.words)}
    for name in options.given:
        declared = options.declared()[name]
        if name != "batch" or options.batch > 1:
            given[declared.flag_name] = declared.in_messages
    return given


def _check_layout_fits_format(options: ExportOptions, destination: Destination) -> None:
    file_format = destination.format
    layout = flag("--layout", options.layout)
    if options.layout == "deepstream" and file_format is not ONNX:
        raise RequestError(f"DeepStream builds its engine from ONNX. End the output's name in .onnx for {layout}.")
    if options.layout == "ultralytics" and file_format.folder and not destination.folder:
        folder = destination.graph.with_name(destination.graph.stem + file_format.folder[0])
        raise RequestError(f"ultralytics opens this format only as a folder. For {layout}, name the output {folder}.")
    is_decoded = options.layout or options.nms
    if is_decoded and options.int8 and (file_format.name == "rknn" or options.for_ == "litert"):
        raise RequestError(
            f"For an NPU, {flag('--int8', True)} covers the outputs too, and 8 bits cannot hold both pixels and "
            f"scores. Leave out {layout if options.layout else flag('--nms', True)}, so that it ends in raw heads."
        )


def check_request(options: ExportOptions, destination: Destination) -> None:
    """Refuse options that the format or the toolchain cannot take. This needs no model, so it can come first."""
    file_format = destination.format
    given = _refusable_options(options)
    for name in given:
        if name in file_format.refuses:
            raise RequestError(f"{file_format.title} {file_format.refuses[name]}. Leave out {given[name]}.")
    if file_format.name == "rknn" and not options.chip:
        raise RequestError(f"An RKNN model is compiled for one chip. Name it, as in {flag('--chip', 'rk3588')}.")
    for name in _RKNN_FLAGS:
        if name in given and file_format.name != "rknn":
            raise RequestError(f"{given[name]} is for an output that ends in .rknn. Name one, or leave it out.")
    _check_layout_fits_format(options, destination)
    if options.for_ is None or options.for_ == file_format.toolchain:
        return
    preset = PRESETS[options.for_]
    if file_format is not ONNX:
        raise RequestError(
            f"{preset.title} loads no {file_format.suffix} file. End the output's name in "
            f"{format_for(options.for_).suffix}, or leave out {flag('--for', options.for_)}."
        )
    for name, reason in preset.refuses.items():
        if name in given:
            raise RequestError(f"{preset.title} {reason}. Leave out {given[name]}, or {flag('--for', options.for_)}.")


def choose_preset(options: ExportOptions, file_format: FileFormat) -> Preset | None:
    """Return the preset of --for, or else that of the format. Plain ONNX has none."""
    return PRESETS[options.for_] if options.for_ else file_format.preset


def prepare_model(original: Network, options: ExportOptions, file_format: FileFormat, size: Size) -> PreparedModel:
    """Check the options against the model, and return what to trace at this image size. `original` is not changed."""
    head = original.head
    if options.head_flags:
        _require_detector(head, flag(min(options.head_flags), True), "A classifier's output is raw")
    check_pixel_format(options.pixels, original)

    preset = choose_preset(options, file_format)
    layout = _choose_layout(head, options, file_format)
    wants_preset_heads = bool(options.for_ or file_format.has_raw_heads)
    has_own_choice = options.head_flags or options.layout or options.nms
    preset_heads = preset.heads if preset and wants_preset_heads and head.is_detector and not has_own_choice else None
    head_flags = {preset_heads[0]} if preset_heads else options.head_flags
    is_decoded = head.is_detector and not head_flags
    has_stock_decoding = is_decoded and original.has_stock_root and not head.fork_probe
    config = ExportConfig(
        size=size,
        opset=options.opset or (preset.opset[0] if preset else DEFAULT_OPSET),
        batch=options.batch,
        dynamic=options.dynamic,
        half=options.half and file_format is ONNX,  # the other formats' writers lower the precision themselves
        pixels=options.pixels,
        raw=bool(head_flags),
        split="--split-heads" in head_flags or (has_stock_decoding and options.int8 and file_format.quantises_head),
        sigmoid="--sigmoid-heads" in head_flags,
        normalised=is_decoded and file_format.has_normalised_boxes,
        takes_plain_pixels=file_format.takes_plain_pixels or layout == "ultralytics",
        layout=layout,
        nms=_choose_nms(options, file_format),
        keeps_fp32_interface=bool(preset and preset.keeps_fp32_interface),
    )
    if options.decoder:
        _check_decodable(head, config)

    prepared = PreparedModel(Draft.from_weights(Weights(Network(eval_copy(original.root)))), config)
    if (
        config.split or config.sigmoid or config.nms
    ):  # these work on the head's own convolutions, which v1.0 keeps outside it
        prepared = _apply_edits(prepared, engine.survey(prepared.draft, v1_head.plan), Label("--split-heads", True))
    prepared = prepared.with_notes(*_notes_on_fork_head(head, config, options.decoder))
    if options.layout == "ultralytics" and options.pixels:
        prepared = prepared.with_notes(
            f"ultralytics' YOLO() does not feed --input {options.pixels}, so this graph is only for a program that "
            "does."
        )
    if preset is None:
        return prepared.with_notes(*toolchains.notes_on_rejected_operators(original))

    prepared = _apply_preset(prepared, preset, options.int8, suggests_relu=bool(options.for_))
    if preset_heads:
        prepared = prepared.with_choice(*preset_heads)
    if file_format is not ONNX:
        return prepared
    if options.opset is None:
        prepared = prepared.with_choice(f"opset {config.opset}", preset.opset[1])
    if options.for_ and (native := format_for(options.for_)) is not ONNX:
        prepared = prepared.with_notes(
            f"To get the file that {preset.title} loads, converted and verified, end the output's name in "
            f"{native.suffix}."
        )
    return prepared


def _choose_layout(head: Head, options: ExportOptions, file_format: FileFormat) -> Layout:
    """Return the layout of the decoded outputs. Raises RequestError if this model cannot have what was asked for."""
    if options.nms:
        _require_detector(head, flag("--nms", True), "A classifier has no boxes")
        if file_format.name == "coreml" and (head.masks or head.extra_columns):
            raise RequestError(
                "Core ML's NMS passes on only boxes and scores, and this model gives more. Leave out "
                f"{flag('--nms', True)}."
            )
        return "ultralytics"
    own_layout: Layout = "ultralytics" if head.is_for_ultralytics else "yolov5"
    if options.layout in (None, own_layout):
        return own_layout

    asked = flag("--layout", options.layout)
    if head.task == "classify" and options.layout == "yolov5":
        raise RequestError(
            f"{asked} does not fit a classifier for ultralytics. First run `yolosurgery convert --target v7.0` on it."
        )
    if head.task != "classify" or options.layout == "deepstream":
        _require_detector(head, asked, "A classifier has no boxes")
    if head.extra_columns or (head.masks and options.layout == "deepstream"):
        lost = "extra columns" if head.extra_columns else "masks"
        raise RequestError(f"{asked} has no place for this model's {lost}. Leave it out.")
    return options.layout


def _choose_nms(options: ExportOptions, file_format: FileFormat) -> NmsSettings | None:
    if not options.nms:
        return None
    max_det = None if "--max-det" in file_format.refuses else options.max_det
    return NmsSettings(float(options.conf), float(options.iou), max_det)


def _require_detector(head: Head, option: str, reason_for_classifier: str) -> None:
    if head.is_detector:
        return
    reason = "This model's head does not give YOLOv5's maps and rows, so we do not know its columns"
    if head.task == "classify":
        reason = reason_for_classifier
    raise RequestError(f"{option} is for detection and segmentation. {reason}. Leave it out.")


def _check_decodable(head: Head, config: ExportConfig) -> None:
    _require_detector(head, flag("--decoder", True), "A classifier's answer is its largest output")
    if head.fork_probe and config.raw and not head.fork_probe.decodes_as_stock:
        raise RequestError(
            f"{flag('--decoder', True)} knows YOLOv5's formula for boxes, and this fork's head has its own. Leave out "
            f"{flag('--for')} and the options for raw heads, so that the graph does the decoding."
        )


def _notes_on_fork_head(head: Head, config: ExportConfig, has_decoder: bool) -> Iterator[str]:
    if head.fork_probe is None:
        return
    if config.raw and not head.fork_probe.decodes_as_stock:
        yield "This fork decodes its boxes in its own way. Follow its head's code, not YOLOv5's formula."
    if config.raw and head.extra_columns:
        yield f"The {head.extra_columns} extra columns are raw too: decode them as the fork's head does."
    if head.fork_probe.classes_come_last is None and (config.split or config.sigmoid or has_decoder):
        yield "Its code does not show whether the classes or the extra columns come first. We assume the classes."


def _apply_edits(prepared: PreparedModel, outcomes: dict[int, Outcome], label: Label) -> PreparedModel:
    """Apply a rewrite's edits to a copy, so that a preset can try one and then discard it."""
    if not outcomes:
        return prepared
    draft = replace(prepared.draft, weights=prepared.draft.weights.clone())
    draft, _ = engine.apply(draft, engine.accept_edits(draft, outcomes, label), label)
    return replace(prepared, draft=draft)


def _apply_rewrite(prepared: PreparedModel, option: str, form: str, why: str | None) -> PreparedModel:
    """Apply one form of a `convert` option. If a layer refuses it, the model stays as it is, with a note."""
    options = RewriteOptions.parse({option: form})
    (rewrite,) = select_rewrites(options)
    label = rewrite.label(options)
    outcomes = rewrite.survey(prepared.draft, options)
    for outcome in outcomes.values():
        if isinstance(outcome, Refusal):
            return prepared.with_notes(f"{label} was left out: {outcome.reason}.")
    if not any(isinstance(outcome, Edit) for outcome in outcomes.values()):
        return prepared
    return _apply_edits(prepared, outcomes, label).with_choice(str(label), why)


def _apply_preset(prepared: PreparedModel, preset: Preset, int8: bool, suggests_relu: bool) -> PreparedModel:
    keeps_stem = (
        # A classifier takes any size, and the stem's forms are the same only on whole blocks of pixels.
        any(side % 4 for side in prepared.config.size)
        or (int8 and preset.keeps_stem_in_int8)
        or (preset.keeps_narrow_stem and can_pair_stem(prepared.network))
    )
    if preset.paired_stem and not keeps_stem:
        with_conv_stem = _apply_rewrite(prepared, "stem", "conv", why=None)
        if can_pair_stem(with_conv_stem.network):
            prepared = replace(with_conv_stem, config=replace(prepared.config, paired_stem=True))
            prepared = prepared.with_choice("paired stem", preset.paired_stem)
            keeps_stem = True
    for (option, form), why in preset.rewrites.items():
        if option != "stem" or not keeps_stem:
            prepared = _apply_rewrite(prepared, option, form, why)
    if suggests_relu and preset.relu_pays and toolchains.has_silu(prepared.network):
        prepared = prepared.with_notes(
            f"{preset.relu_pays}. `yolosurgery convert --act relu --recover PHOTOS` trades some accuracy for those."
        )
    return prepared
