"""What measures best in each toolchain, and what each rejects or is slow at. docs/deployment.md has the figures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from yolosurgery.model.network import Network
from yolosurgery.nn.activations import SILU
from yolosurgery.nn.block import Block, pair
from yolosurgery.nn.class_probes import known_name
from yolosurgery.nn.convs import Focus
from yolosurgery.nn.stock import kind_of
from yolosurgery.nn.torch_layers import Conv2d
from yolosurgery.options import InputWord, Toolchain
from yolosurgery.results import Obstacle, RewriteStatus


class DeviceInput(NamedTuple):
    """How the input of a toolchain's compiled model differs from the ONNX graph's."""

    words: tuple[InputWord, ...] = ()
    remark: str = ""


@dataclass(frozen=True)
class Preset:
    """Each choice comes with its reason. A rewrite that does not apply to a model is left out."""

    title: str
    rewrites: Mapping[tuple[str, str], str]  # by the option and form of `convert`
    heads: tuple[str, str]
    opset: tuple[int, str]
    refuses: Mapping[str, str] = field(default_factory=dict)  # options, and words of --input
    paired_stem: str | None = None  # in place of the stem's rewrite, where it can be had
    keeps_stem_in_int8: bool = False
    keeps_narrow_stem: bool = False  # a 6×6 one that could be paired
    relu_pays: str | None = None
    gives_channels_last: bool = False
    channel_alignment: int = 1  # each channel of an output map starts at a multiple of this many bytes
    device_input: DeviceInput = DeviceInput()


_ONE_CONV = {("stem", "conv"): "one convolution is faster than slicing"}
_SPPF = {("spp", "sppf"): "three 5×5 pools are less work than 5×5, 9×9 and 13×13"}
_RAW = "--raw-heads", "only the few likely candidates then need decoding"
_USUAL_OPSET = 17, "it reads them all"
_STATIC = {"--dynamic": "compiles for one size"}
_CONVERTS_ITSELF = {
    **_STATIC,
    "--half": "starts from fp32, and narrows the weights itself",
    "--int8": "quantises by itself, from the folder that --calibration writes",
    "nhwc": "chooses the layout of its input itself",
    "uint8": "chooses the type of its input itself",
}

PRESETS: dict[Toolchain, Preset] = {
    "onnxruntime": Preset("ONNX Runtime", {**_ONE_CONV, **_SPPF}, _RAW, _USUAL_OPSET, keeps_stem_in_int8=True),
    "opencv": Preset(
        "OpenCV",
        {("stem", "conv2-3"): "OpenCV is slower at slicing, and at a wide 6×6 kernel on three channels", **_SPPF},
        _RAW,
        (12, "from 13 on, operators take as inputs what old OpenCV looks for in their attributes"),
        {
            "--dynamic": "4.7 to 4.11 cannot load a graph of no fixed size",
            "--half": "before 4.7 reads no fp16 tensors",
            "--int8": "before 4.7 reads no graph that is quantised this way",
            "nhwc": "makes its blobs with channels first",
            "uint8": "makes its blobs of floats",
        },
        keeps_narrow_stem=True,  # the others are faster only in OpenCV 5, and slower in 4.5
    ),
    "openvino": Preset("OpenVINO", {**_ONE_CONV, **_SPPF}, _RAW, _USUAL_OPSET),
    "ncnn": Preset(
        "ncnn",
        {("stem", "conv2-3"): "pnnx rejects a Focus, and ncnn has faster kernels for 3×3 than for 6×6", **_SPPF},
        _RAW,
        _USUAL_OPSET,
        {**_CONVERTS_ITSELF, "--batch": "runs one image at a time"},
        channel_alignment=16,
    ),
    "rknn": Preset(
        "RKNN",
        {("stem", "conv2-3"): "the NPU spends a cycle on each tap however few the channels: 13 for 36", **_SPPF},
        ("--sigmoid-heads", "RKNN fuses the Sigmoid, so the INT8 steps go where the scores and boxes are"),
        _USUAL_OPSET,
        _CONVERTS_ITSELF,
        paired_stem="two columns side by side fill the NPU's 32 channels, at half the pixels",
        device_input=DeviceInput(("uint8", "nhwc"), " The compiled model scales the pixels itself."),
    ),
    "litert": Preset(
        "LiteRT",
        {
            ("stem", "conv2-3"): "it is the fastest stem on Ethos-U and on the CPU, and needs no slicing",
            ("spp", "pool3"): "3×3 pools take Ethos-U the fewest cycles",
        },
        ("--split-heads", "boxes then have an INT8 scale of their own, and not the far wider one of the scores"),
        _USUAL_OPSET,
        _CONVERTS_ITSELF,
        relu_pays="Ethos-U runs each SiLU as two more operators, which are about 40% of its cycles",
        gives_channels_last=True,
        device_input=DeviceInput(
            ("nhwc",),
            " A quantised file takes int8 or uint8: round(value / scale) + zero point, with the input tensor's own.",
        ),
    ),
}


def _has(name: str) -> Callable[[Block], bool]:
    return lambda layer: name in map(known_name, layer.modules())


def _has_wide_first_kernel(layer: Block) -> bool:
    convs = (part for part in layer.modules() if kind_of(part) is Conv2d)
    return any(conv.in_channels <= 4 and conv.groups == 1 and min(pair(conv.kernel_size)) >= 6 for conv in convs)


class _Construct(NamedTuple):
    name: str
    is_in: Callable[[Block], bool]
    option: str
    rejected_by: list[str]
    slows: list[str]


_CONSTRUCTS = (
    _Construct("strided Slice", _has(Focus.name), "--stem conv", ["pnnx", "onnx2tf without onnxsim"], ["Ethos-U"]),
    _Construct("large first kernel", _has_wide_first_kernel, "--stem conv2-3", [], ["RKNN", "OpenCV", "ncnn"]),
    _Construct("SiLU", _has(SILU.name), "--act relu", [], ["Ethos-U"]),
)


def has_silu(network: Network) -> bool:
    return _has(SILU.name)(network.root)


def rejections(network: Network) -> list[str]:
    """For a graph that was exported as the model is."""
    return [
        f"{' and '.join(construct.rejected_by)} reject its {construct.name}. For those, export with --for ncnn or "
        f"--for litert, or first run `yolosurgery convert {construct.option}`."
        for construct in _CONSTRUCTS
        if construct.rejected_by and construct.is_in(network.root)
    ]


def obstacles(network: Network, statuses: Sequence[RewriteStatus]) -> list[Obstacle]:
    reach = {status.option: status.layers if status.status == "applies" else [] for status in statuses}
    found = []
    for name, is_in, option, rejected_by, slows in _CONSTRUCTS:
        layers = [index for index, layer in enumerate(network.layers) if is_in(layer)]
        remedy = f"{option} --recover PHOTOS" if option.startswith("--act") else option
        removable = [index for index in layers if index in reach[option]]
        stuck = [index for index in layers if index not in reach[option]]
        each = ((removable, remedy), (stuck, "none"))
        found += [Obstacle(name, where, how, rejected_by, slows) for where, how in each if where]
    if network.head.is_detector and network.can_run:
        last = [len(network.layers) - 1]
        quantisers = ["INT8 in RKNN, LiteRT and ONNX Runtime's own quantiser"]
        found.append(Obstacle("decoded output", last, "export --for or --int8", quantisers, ["Ethos-U"]))
    return found
