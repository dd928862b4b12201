"""The export preset of each toolchain, and the operators that toolchains reject or run slowly.

Each preset holds the choices that measured best. docs/benchmarks.md has the figures.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from yolosurgery.model.network import Network
from yolosurgery.nn.activations import SILU
from yolosurgery.nn.block import Block, as_pair
from yolosurgery.nn.class_probes import stock_class_name
from yolosurgery.nn.convs import Focus
from yolosurgery.nn.stock import kind_of
from yolosurgery.nn.torch_layers import Conv2d
from yolosurgery.options import InputWord, Toolchain
from yolosurgery.results import Obstacle, RewriteStatus


class DeviceInput(NamedTuple):
    """How the input of a toolchain's compiled model differs from the ONNX graph's."""

    words: tuple[InputWord, ...] = ()  # as --input takes them
    remark: str = ""  # appended to the generated decoder's description of the input, so it starts with a space


@dataclass(frozen=True)
class Preset:
    """What `export --for TOOLCHAIN` chooses and refuses. Each choice comes with the reason that the report prints."""

    # The toolchain's name in messages.
    title: str
    # The exact rewrites to apply, as {(option of `convert`, its value): reason}. One that does not fit is left out.
    rewrites: Mapping[tuple[str, str], str]
    # The format of a detector's outputs, as (flag of `export`, reason). The user's own choice overrides it.
    heads: tuple[str, str] | None  # None for decoded boxes
    # The ONNX opset, as (number, reason). The user's own choice overrides it.
    opset: tuple[int, str]
    # What it cannot take in ONNX, as {flag of `export` or word of --input: reason}. The reason follows `title` in a
    # sentence.
    refuses: Mapping[str, str] = field(default_factory=dict)
    # The reason to use the paired stem in place of the stem's rewrite, where the model allows it. None for never.
    paired_stem: str | None = None
    # Whether to skip the stem's rewrite with --int8.
    keeps_stem_in_int8: bool = False
    # Whether to skip the stem's rewrite for a 6×6 stem that is narrow enough to be paired.
    keeps_narrow_stem: bool = False
    # Whether --half leaves the input, the decoding and the outputs in fp32.
    keeps_fp32_interface: bool = False
    # The reason to suggest ReLU for a model with SiLU. None for no such note.
    relu_pays: str | None = None
    # Whether the compiled model's outputs are NHWC. The generated decoder needs this and the next two.
    gives_channels_last: bool = False
    # Each channel of an output map starts at a multiple of this many bytes.
    channel_alignment: int = 1
    # The compiled model's input.
    device_input: DeviceInput = DeviceInput()


_CONV_STEM = {("stem", "conv"): "one convolution is faster than Focus's slicing"}
_SPPF = {("spp", "sppf"): "three 5×5 pools take fewer operations than 5×5, 9×9 and 13×13"}
_RAW_HEADS = ("--raw-heads", "only the few candidates above the confidence threshold then need decoding")
_DEFAULT_OPSET = (17, "the default; this runtime supports every opset that we write")
# In an .onnx file, a toolchain with a converter of its own needs a plain fp32 graph of fixed size.
_REFUSED_BY_CONVERTERS = {
    "--dynamic": "compiles for one input size",
    "--half": "takes an fp32 graph, and lowers the weights' precision itself",
    "--int8": "quantises the model itself, from the folder that --calibration writes",
    "--nms": "has a converter that does not take ONNX's NMS",
    "nhwc": "chooses the layout of its input itself",
    "uint8": "chooses the data type of its input itself",
}

PRESETS: dict[Toolchain, Preset] = {
    "onnxruntime": Preset(
        title="ONNX Runtime",
        rewrites={**_CONV_STEM, **_SPPF},
        heads=_RAW_HEADS,
        opset=_DEFAULT_OPSET,
        keeps_stem_in_int8=True,
    ),
    "opencv": Preset(
        title="OpenCV",
        rewrites={
            ("stem", "conv2-3"): "OpenCV is slower at slicing, and at a wide 6×6 convolution on three input channels",
            **_SPPF,
        },
        heads=_RAW_HEADS,
        opset=(12, "opset 13 turned some operators' attributes into inputs, which old OpenCV versions cannot read"),
        refuses={
            "--dynamic": "4.7 to 4.11 cannot load a graph with dynamic shapes",
            "--half": "before 4.7 cannot read fp16 tensors",
            "--int8": "before 4.7 cannot read a graph that is quantised this way",
            "--nms": "cannot load a graph whose shapes depend on the image",
            "nhwc": "makes its input blobs in NCHW layout",
            "uint8": "makes its input blobs as floats",
        },
        keeps_narrow_stem=True,  # the others are faster only in OpenCV 5, and slower in 4.5
    ),
    "openvino": Preset(
        title="OpenVINO",
        rewrites={**_CONV_STEM, **_SPPF},
        heads=_RAW_HEADS,
        opset=_DEFAULT_OPSET,
    ),
    "ncnn": Preset(
        title="ncnn",
        rewrites={
            ("stem", "conv2-3"): "pnnx rejects a Focus, and ncnn has faster kernels for 3×3 than for 6×6",
            **_SPPF,
        },
        heads=_RAW_HEADS,
        opset=_DEFAULT_OPSET,
        refuses={**_REFUSED_BY_CONVERTERS, "--batch": "runs one image at a time"},
        channel_alignment=16,
    ),
    "rknn": Preset(
        title="RKNN",
        rewrites={
            ("stem", "conv2-3"): (
                "the NPU takes a cycle for each kernel position, however few the channels: 2×2 and 3×3 have 13, "
                "and 6×6 has 36"
            ),
            **_SPPF,
        },
        heads=("--sigmoid-heads", "RKNN fuses the Sigmoid, so the INT8 range covers 0 to 1 and not the wider logits"),
        opset=_DEFAULT_OPSET,
        refuses=_REFUSED_BY_CONVERTERS,
        paired_stem="packing each two neighbouring columns into the channels fills the NPU's 32, at half the pixels",
        device_input=DeviceInput(("uint8", "nhwc"), " The compiled model scales the pixels itself."),
    ),
    "litert": Preset(
        title="LiteRT",
        rewrites={
            ("stem", "conv2-3"): "it is the fastest stem on Ethos-U and on the CPU, and needs no slicing",
            ("spp", "pool3"): "3×3 pools take the fewest cycles on Ethos-U",
        },
        heads=("--split-heads", "boxes then get their own INT8 scale, and not the much coarser one of the scores"),
        opset=_DEFAULT_OPSET,
        refuses=_REFUSED_BY_CONVERTERS,
        relu_pays="Ethos-U runs each SiLU as two more operators, which are about 40% of its cycles",
        gives_channels_last=True,
        device_input=DeviceInput(
            ("nhwc",),
            " A quantised file takes int8 or uint8: round(value / scale) + zero point, with the input tensor's own.",
        ),
    ),
    "tensorrt": Preset(
        title="TensorRT",
        rewrites={**_CONV_STEM, **_SPPF},
        heads=None,
        opset=(17, "the default, which TensorRT reads from 8.6 on"),
        keeps_fp32_interface=True,
    ),
}

# For an .mlpackage. Core ML reads no ONNX, so --for has no word for it.
CORE_ML = Preset(title="Core ML", rewrites={**_CONV_STEM, **_SPPF}, heads=None, opset=_DEFAULT_OPSET)


def _contains_focus(block: Block) -> bool:
    return Focus.name in map(stock_class_name, block.modules())


def _contains_silu(block: Block) -> bool:
    return SILU.name in map(stock_class_name, block.modules())


def _contains_large_first_kernel(block: Block) -> bool:
    """Return whether the block has a kernel of 6×6 or more on an input with as few channels as an image."""
    convs = (module for module in block.modules() if kind_of(module) is Conv2d)
    return any(conv.in_channels <= 4 and conv.groups == 1 and min(as_pair(conv.kernel_size)) >= 6 for conv in convs)


class _Construct(NamedTuple):
    """Something in a model that some toolchains reject or run slowly, and the rewrite that removes it."""

    name: str
    is_in: Callable[[Block], bool]
    option: str  # the rewrite, as `RewriteStatus.option` names it
    rejected_by: list[str]
    slows: list[str]
    changes_stem: bool = False
    needs_recovery: bool = False  # the rewrite is lossy

    def format_remedy(self, stem_needs_repo: bool) -> str:
        """Return the arguments of `convert` that remove the construct."""
        arguments = [self.option]
        if self.needs_recovery:
            arguments.append("--recover PHOTOS")
        if self.changes_stem and stem_needs_repo:
            arguments.append("--repo")
        return " ".join(arguments)


_CONSTRUCTS = (
    _Construct(
        name="strided Slice",
        is_in=_contains_focus,
        option="--stem conv",
        rejected_by=["pnnx", "onnx2tf without onnxsim"],
        slows=["Ethos-U"],
        changes_stem=True,
    ),
    _Construct(
        name="large first kernel",
        is_in=_contains_large_first_kernel,
        option="--stem conv2-3",
        rejected_by=[],
        slows=["RKNN", "OpenCV", "ncnn"],
        changes_stem=True,
    ),
    _Construct(
        name="SiLU",
        is_in=_contains_silu,
        option="--act relu",
        rejected_by=[],
        slows=["Ethos-U"],
        needs_recovery=True,
    ),
)


def has_silu(network: Network) -> bool:
    """Return whether any of the model's activations is a SiLU."""
    return _contains_silu(network.root)


def notes_on_rejected_operators(network: Network) -> list[str]:
    """Return a note on each construct that some converters will reject, if the model is exported with no preset."""
    return [
        f"{' and '.join(construct.rejected_by)} reject its {construct.name}. For those, export to .param or "
        f".tflite, or first run `yolosurgery convert {construct.option}`."
        for construct in _CONSTRUCTS
        if construct.rejected_by and construct.is_in(network.root)
    ]


def find_obstacles(
    network: Network, statuses: Sequence[RewriteStatus], stem_needs_repo: bool = False
) -> list[Obstacle]:
    """List what stands in the way of deploying the model, with the layers concerned and the remedy.

    `statuses` says which layers each rewrite applies to; in any other layer, the construct has no remedy. With
    `stem_needs_repo`, a remedy that changes the stem also asks for --repo.
    """
    rewritable_layers = {status.option: status.layers if status.status == "applies" else [] for status in statuses}
    found = []
    for construct in _CONSTRUCTS:
        layers = [index for index, layer in enumerate(network.layers) if construct.is_in(layer)]
        removable = [index for index in layers if index in rewritable_layers[construct.option]]
        remaining = [index for index in layers if index not in removable]
        if removable:
            remedy = construct.format_remedy(stem_needs_repo)
            found.append(Obstacle(construct.name, removable, remedy, construct.rejected_by, construct.slows))
        if remaining:
            found.append(Obstacle(construct.name, remaining, "none", construct.rejected_by, construct.slows))
    if network.head.is_detector and network.can_run:
        found.append(
            Obstacle(
                construct="decoded output",
                layers=[len(network.layers) - 1],
                remedy="yolosurgery export --int8",
                rejected_by=["the INT8 quantisers of RKNN, LiteRT and ONNX Runtime"],
                slows=["Ethos-U"],
            )
        )
    return found
