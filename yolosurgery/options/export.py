"""The options of `export`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.options import parsers, shared
from yolosurgery.options.declaration import Needs, Parsed, option
from yolosurgery.options.pixel_format import PixelFormat
from yolosurgery.options.shared import (
    ImageSizeOption,
    ImageSources,
    LayersOption,
    PixelFormatOption,
    RepoOptions,
    StageProgress,
)
from yolosurgery.results import NmsSettings
from yolosurgery.safety.files import PathLike

Toolchain = Literal["onnxruntime", "opencv", "openvino", "ncnn", "rknn", "litert", "tensorrt"]
Layout = Literal["yolov5", "ultralytics", "deepstream"]

OPSETS = range(11, 21)
DEFAULT_OPSET = 17
_PER_CHANNEL_OPSET = 13  # the first whose QuantizeLinear takes a scale for each filter
_NEEDS_IMAGES = Needs("images", "a hundred or so images like those that the model will see, with or without labels")

_TOOLCHAIN = "Toolchain"
_INPUT = "Input"
_OUTPUTS = "Outputs"
_PRECISION = "Precision"
_CHECK = "Verification"


@dataclass
class ExportOptions(RepoOptions):
    """The arguments of `export`. `deploy.presets.prepare_model` turns those that shape the graph into its config."""

    model: object
    output: PathLike
    _: KW_ONLY

    for_: Toolchain | None = option(
        None, "Use the outputs and rewrites that suit this toolchain best.", section=_TOOLCHAIN
    )
    chip: str | None = option(
        None,
        "The Rockchip NPU that an .rknn file is for, such as rk3588.",
        section=_TOOLCHAIN,
        metavar="NAME",
        repeated="error",
        parse=parsers.parse_chip,
    )
    toolchain_python: PathLike | None = option(
        None,
        "The Python interpreter that has rknn-toolkit2, for an .rknn file.",
        section=_TOOLCHAIN,
        metavar="EXE",
        shown_default="this one",
        in_history=False,
    )
    decoder: bool = option(
        False,
        "Also write OUT_decode.py and OUT_decode.h, which turn the graph's outputs into detections.",
        section=_TOOLCHAIN,
        in_history=False,
    )
    opset: int | None = option(
        None,
        "The ONNX opset version.",
        section=_TOOLCHAIN,
        shown_default=f"{DEFAULT_OPSET}, or that of --for",
        parse=parsers.integer_in(OPSETS[0], OPSETS[-1]),
    )

    imgsz: ImageSizeOption = shared.imgsz(section=_INPUT)
    batch: int = option(1, "The fixed batch size.", section=_INPUT, parse=parsers.integer_in(1, 1024))
    dynamic: bool = option(False, "Let the graph take any batch size and image size.", section=_INPUT)
    input: PixelFormatOption = shared.pixel_format(
        "Build the preprocessing into the graph, so that it takes images in this form. Give any of bgr, 0-255, "
        "gray, nhwc and uint8, separated by commas.",
        section=_INPUT,
    )

    layout: Layout | None = option(
        None,
        "Arrange the decoded boxes as this program expects them. deepstream also writes labels.txt and an nvinfer "
        "config.",
        section=_OUTPUTS,
        shown_default="yolov5, or ultralytics for a model of that package",
    )
    nms: bool = option(
        False,
        "Put NMS into the graph. It then gives the corners, score and class index of each detection.",
        section=_OUTPUTS,
    )
    conf: Parsed[float | None, float] = shared.conf(NmsSettings.conf, section=_OUTPUTS, belongs_to="nms")
    iou: Parsed[float | None, float] = shared.iou(NmsSettings.iou, section=_OUTPUTS, belongs_to="nms")
    max_det: Parsed[int | None, int] = shared.max_det(NmsSettings.max_det, section=_OUTPUTS, belongs_to="nms")
    raw_heads: bool = option(
        False,
        "End the graph at the head's convolutions, and write OUT.json with the anchors for decoding.",
        section=_OUTPUTS,
    )
    split_heads: bool = option(
        False, "Write raw heads, with the boxes and the scores in separate outputs.", section=_OUTPUTS
    )
    sigmoid_heads: bool = option(False, "Write raw heads, each followed by a Sigmoid.", section=_OUTPUTS)

    half: bool = option(
        False,
        "Use fp16 weights. An ONNX graph then takes and gives fp16 too, unless it is for TensorRT.",
        section=_PRECISION,
    )
    int8: bool = option(
        False, "Quantise the graph to INT8, with --images for calibration.", section=_PRECISION, needs=_NEEDS_IMAGES
    )
    float_layers: LayersOption = shared.layers(
        "Keep these layers in floating point when --int8 quantises the others.",
        section=_PRECISION,
        metavar="0,2",
        belongs_to="int8",
    )
    calibration: PathLike | None = option(
        None,
        "Write preprocessed copies of --images into this folder, to calibrate another tool's quantiser.",
        section=_PRECISION,
        metavar="DIR",
        repeated="error",
        needs=_NEEDS_IMAGES,
        in_history=False,
    )

    images: ImageSources | None = shared.images(
        "The images to calibrate and to verify on. Give a folder, a file, a quoted glob, a .txt list or a data yaml.",
        section=_CHECK,
        in_history=False,
    )
    data: PathLike | None = shared.data(
        "Verify on this data set's validation images, and measure the mAP.", section=_CHECK
    )
    max_map_drop: float | None = shared.max_map_drop(section=_CHECK)

    report: PathLike | None = shared.report(section=_CHECK)

    force: bool = shared.force()
    progress: StageProgress | None = None

    @property
    def pixels(self) -> PixelFormat:
        """The pixel format of --input, or the usual one."""
        return self.input or PixelFormat()

    @property
    def head_flags(self) -> set[str]:
        """The flags that were given of --raw-heads, --split-heads and --sigmoid-heads."""
        names = ("raw_heads", "split_heads", "sigmoid_heads")
        return {self.declared()[name].flag_name for name in names if getattr(self, name)}

    def implied(self) -> dict[str, Any]:
        return {"for_": "tensorrt"} if self.layout == "deepstream" else {}  # DeepStream builds a TensorRT engine

    def _check_outputs(self) -> None:
        """Refuse two options that each say how the graph ends."""
        raw = [flag(name, True) for name in sorted(self.head_flags)]
        decoded = [flag("--layout", self.layout)] if self.layout else []
        decoded += [flag("--nms", True)] if self.nms else []
        if raw and decoded:
            raise RequestError(f"{raw[0]} ends the graph before the boxes that {decoded[0]} needs. Choose one.")
        if self.decoder and (self.nms or self.layout == "deepstream"):
            raise RequestError(
                f"A graph with {decoded[-1]} needs no decoder of ours. Leave out {flag('--decoder', True)}."
            )
        if self.layout != "deepstream":
            return
        if self.nms:
            raise RequestError(f"DeepStream does its own NMS. Leave out {flag('--nms', True)}.")
        if self.for_ not in (None, "tensorrt"):
            raise RequestError(f"DeepStream runs on TensorRT. Leave out {flag('--for', self.for_)}.")
        if "nhwc" in self.pixels or "uint8" in self.pixels:
            raise RequestError(
                f"DeepStream feeds floats with their channels first. Leave nhwc and uint8 out of {flag('--input')}."
            )

    def check(self) -> None:
        self._check_outputs()
        if self.dynamic and self.batch > 1:
            raise RequestError(f"{flag('--dynamic', True)} and {flag('--batch')} contradict each other. Choose one.")
        if self.half and self.int8:
            raise RequestError(f"{flag('--half', True)} and {flag('--int8', True)} contradict each other. Choose one.")
        if self.int8 and self.opset is not None and self.opset < _PER_CHANNEL_OPSET:
            raise RequestError(
                f"{flag('--int8', True)} needs a scale for each filter, which takes "
                f"{flag('--opset', _PER_CHANNEL_OPSET)} or later."
            )
