"""The file formats that `export` writes: how each is named, which preset it uses, and what it cannot hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from yolosurgery.options import Toolchain
from yolosurgery.results import Format
from yolosurgery.targets.toolchains import CORE_ML, PRESETS, Preset


@dataclass(frozen=True)
class FileFormat:
    """One format that the name of `export`'s output can choose."""

    name: Format
    title: str  # in messages
    suffix: str
    # The preset whose exact rewrites every file gets.
    preset: Preset | None = None
    # The only toolchain that --for may name. ONNX serves them all.
    toolchain: Toolchain | None = None
    # The end of a folder's name that asks for this format, and the graph's name in it. {stem} is the rest of that name.
    folder: tuple[str, str] | None = None
    # Whether the weights are in a .bin, and the metadata in a yaml, beside the graph.
    has_companions: bool = False
    # Whether a detector ends as its toolchain's preset says even without --for, because that project's samples do.
    has_raw_heads: bool = False
    # Whether decoded boxes are divided by the image's size, as in YOLOv5's own TFLite files.
    has_normalised_boxes: bool = False
    # Whether --int8 quantises the head's convolutions too. Boxes and scores then need one each, for their own scales.
    quantises_head: bool = False
    # Whether the runtime hands over plain pixels, so that a classifier has to normalise them inside the graph.
    takes_plain_pixels: bool = False
    # Whether nothing in the file can be read without the device, so that OUT.json is always written.
    needs_json: bool = False
    # What it cannot hold, as {flag of `export` or word of --input: reason}. The reason follows `title` in a sentence.
    refuses: Mapping[str, str] = field(default_factory=dict)


_NO_OPSET = {"--opset": "has no ONNX opset"}
_ONE_SIZE = {"--dynamic": "is compiled for one input size"}

ONNX = FileFormat("onnx", "ONNX", ".onnx")
FILE_FORMATS = (
    ONNX,
    FileFormat(
        "tflite",
        "A TFLite file",
        ".tflite",
        preset=PRESETS["litert"],
        toolchain="litert",
        has_normalised_boxes=True,
        quantises_head=True,
        refuses={**_NO_OPSET, **_ONE_SIZE},
    ),
    FileFormat(
        "openvino",
        "An OpenVINO model",
        ".xml",
        preset=PRESETS["openvino"],
        toolchain="openvino",
        folder=("_openvino_model", "{stem}.xml"),
        has_companions=True,
        refuses=_NO_OPSET,
    ),
    FileFormat(
        "ncnn",
        "An ncnn model",
        ".param",
        preset=PRESETS["ncnn"],
        toolchain="ncnn",
        folder=("_ncnn_model", "model.ncnn.param"),
        has_companions=True,
        has_raw_heads=True,
        refuses={
            **_NO_OPSET,
            "--dynamic": "declares no shapes, and with raw heads takes any size already",
            "--batch": "runs one image at a time",
            "--nms": "has no operator for NMS, which its app does",
            "--int8": "is quantised by ncnn's own tools, whose commands are printed if you write a calibration set",
            "nhwc": "takes an ncnn::Mat, which has its channels first",
            "uint8": "takes floats, which ncnn::Mat::from_pixels makes from bytes",
        },
    ),
    FileFormat(
        "coreml",
        "A Core ML model",
        ".mlpackage",
        preset=CORE_ML,
        takes_plain_pixels=True,
        refuses={
            **_NO_OPSET,
            **_ONE_SIZE,
            "--batch": "takes an image, and an image input has no batch",
            "--max-det": "returns all that its NMS keeps",
            **dict.fromkeys(("nhwc", "uint8", "0-255"), "takes an image, whose pixels Core ML unpacks by itself"),
        },
    ),
    FileFormat(
        "rknn",
        "An RKNN model",
        ".rknn",
        preset=PRESETS["rknn"],
        toolchain="rknn",
        folder=("_rknn_model", "{stem}.rknn"),
        has_raw_heads=True,
        needs_json=True,
        refuses={
            **_NO_OPSET,
            **_ONE_SIZE,
            "--nms": "has no operator for NMS, which its app does",
            "--float-layers": "is quantised as a whole by rknn-toolkit2",
            **dict.fromkeys(("nhwc", "uint8", "0-255"), "always takes bytes with their channels last"),
        },
    ),
)


def format_for(toolchain: Toolchain) -> FileFormat:
    """Return the format that a toolchain's runtime loads."""
    return next((each for each in FILE_FORMATS if each.toolchain == toolchain), ONNX)
