"""Which modules are stock YOLOv5. A class name proves nothing: path, children and attributes must all fit."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from yolosurgery.nn import activations, blocks, heads, leaves
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.full_bottleneck import FullBottleneck
from yolosurgery.nn.leaves import has_shape, is_count
from yolosurgery.safety import limits

ADAPTERS = "yolosurgery.backends.ultralytics_models"
FUSED_FORWARDS = ("fuseforward", "forward_fuse")

_ULTRALYTICS = tuple(f"ultralytics.nn.modules{part}" for part in ("", ".conv", ".block", ".head", ".transformer"))
_COMMON = tuple(f"{prefix}models.{part}" for prefix in ("", "yolov5.") for part in ("common", "experimental"))
_EVERYWHERE = _COMMON + _ULTRALYTICS
_YOLO = ("models.yolo", "yolov5.models.yolo")

# Set from outside, by parsers, loaders and the thop profiler. None of them changes what a block computes.
_INCIDENTAL = {*vars(nn.Module()), "i", "f", "type", "np", "inplace", "total_ops", "total_params"}


@dataclass(frozen=True)
class Spec:
    """One stock class. `parts` maps each child, tensor and attribute to a test of its value."""

    name: str
    homes: tuple[str, ...]
    compute: Callable[..., Any]
    parts: Mapping[str, Callable[[Any], bool]] = field(default_factory=dict)
    optional: Mapping[str, Callable[[Any], bool]] = field(default_factory=dict)
    consistent: Callable[[Block], bool] = lambda block: True
    is_root: bool = False  # training scripts hang what they like on a root, so its attributes are free


def class_path(thing: Any) -> tuple[str, str]:
    """The module and name under which a class, or an instance's class, is pickled."""
    cls = thing if isinstance(thing, type) else type(thing)
    return getattr(cls, "pickled_as", None) or (cls.__module__, cls.__qualname__)


def class_name(thing: Any) -> str:
    return class_path(thing)[1]


def _a(*names: str) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, nn.Module) and class_name(value) in names


def _run_of(*names: str) -> Callable[[Any], bool]:
    return lambda value: _a("Sequential", "ModuleList")(value) and len(value) > 0 and all(map(_a(*names), value))


def _anything(value: Any) -> bool:
    return True


def _flag(value: Any) -> bool:
    return isinstance(value, int)


def _small(value: Any) -> bool:
    return is_count(value, 1, 64)


def _fused_or_whole(conv: Block) -> bool:
    return ("forward" in vars(conv)) == (blocks.norm_of(conv) is None)


def _sound_anchor_head(head: Block) -> bool:
    stored = head._buffers.get("anchor_grid")
    convs = head._modules.get("m")
    return (
        head.no == head.nc + 5 + getattr(head, "nm", 0)
        and has_shape(head.anchors, head.nl, head.na, 2)
        and has_shape(head.stride, head.nl)
        and (stored is None or has_shape(stored, head.nl, 1, head.na, 1, 1, 2))
        and (convs is None or [conv.out_channels for conv in convs] == [head.na * head.no] * head.nl)
    )


def _sound_anchor_free_head(head: Block) -> bool:
    return has_shape(head.stride, head.nl) and [level[-1].out_channels for level in head.cv3] == [head.nc] * head.nl


_conv, _conv2d = _a("Conv", "DWConv"), _a("Conv2d")
_norm = _a("BatchNorm2d", "SyncBatchNorm")
_act = _a(*activations.NAMES)
_TWO_CONVS = {"cv1": _conv, "cv2": _conv}
_THREE_CONVS = {**_TWO_CONVS, "cv3": _conv}
_CSP = {"cv1": _conv, "cv2": _conv2d, "cv3": _conv2d, "cv4": _conv, "bn": _norm, "act": _act}
_FUSION = {
    "bn": lambda value: value is None or _norm(value),
    "forward": lambda value: getattr(value, "__name__", None) in FUSED_FORWARDS,
}
_GEOMETRY = dict.fromkeys([*vars(nn.ConvTranspose2d(1, 1, 1, device="meta")), "_padding_repeated_twice"], _anything)
_COUNTS = {"nc": lambda value: is_count(value, 1, limits.CLASSES), "no": is_count, "nl": _small, "stride": _anything}
_ANCHORED = {**_COUNTS, "na": _small, "anchors": _anything}
_EXPORT_FLAGS = dict.fromkeys(
    ("export", "dynamic", "onnx_dynamic", "format", "shape", "strides", "max_det", "agnostic_nms", "xyxy"), _anything
)
_CACHES = {**_EXPORT_FLAGS, "grid": _anything, "anchor_grid": _anything}
_LEVELS = {"m": _run_of("Conv2d")}
_MASKS = {"nm": is_count, "npr": is_count, "proto": _a("Proto")}
_CLASSIFY = {"conv": _conv, "pool": _a("AdaptiveAvgPool2d"), "drop": _a("Dropout"), "linear": _a("Linear")}
_ROOT = {"model": _a("Sequential"), "save": lambda value: isinstance(value, list)}


def _c3(name: str, inner: Callable[[Any], bool]) -> Spec:
    return Spec(name, _EVERYWHERE, blocks.c3, {**_THREE_CONVS, "m": inner})


def _root(name: str, homes: tuple[str, ...], compute: Callable[..., Any] = blocks.run_layers) -> Spec:
    return Spec(name, homes, compute, _ROOT, is_root=True)


# Keyed by kind. That is the class name, except where one name has meant different things.
SPECS: dict[str, Spec] = {
    **{
        name: Spec(name, _EVERYWHERE, blocks.conv, {"conv": _conv2d, "act": _act}, _FUSION, _fused_or_whole)
        for name in ("Conv", "DWConv")
    },
    "DWConvTranspose2d": Spec(
        "DWConvTranspose2d",
        _EVERYWHERE,
        blocks.transposed_conv,
        {"weight": _anything, "bias": _anything},
        _GEOMETRY,
        leaves.sound_convolution,
    ),
    "Focus": Spec("Focus", _EVERYWHERE, blocks.focus, {"conv": _conv}),
    "Bottleneck": Spec("Bottleneck", _EVERYWHERE, blocks.bottleneck, {**_TWO_CONVS, "add": _flag}),
    "CrossConv": Spec("CrossConv", _COMMON, blocks.bottleneck, {**_TWO_CONVS, "add": _flag}),
    "BottleneckCSP": Spec("BottleneckCSP", _EVERYWHERE, blocks.csp, {**_CSP, "m": _run_of("Bottleneck")}),
    "C3": _c3("C3", lambda inner: _run_of("Bottleneck")(inner) or _a("SPP")(inner)),
    "CrossCSP": Spec("C3", _COMMON, blocks.csp, {**_CSP, "m": _run_of("CrossConv")}),
    "C3x": _c3("C3x", _run_of("CrossConv", "Bottleneck")),
    "C3TR": _c3("C3TR", _a("TransformerBlock")),
    "C3SPP": _c3("C3SPP", _a("SPP")),
    "C3Ghost": _c3("C3Ghost", _run_of("GhostBottleneck")),
    "SPP": Spec("SPP", _EVERYWHERE, blocks.spp, {**_TWO_CONVS, "m": _run_of("MaxPool2d")}),
    "SPPF": Spec("SPPF", _EVERYWHERE, blocks.sppf, {**_TWO_CONVS, "m": _a("MaxPool2d")}, {"n": _small, "add": _flag}),
    "GhostConv": Spec("GhostConv", _EVERYWHERE, blocks.ghost_conv, _TWO_CONVS),
    "GhostBottleneck": Spec(
        "GhostBottleneck",
        _EVERYWHERE,
        blocks.ghost_bottleneck,
        {"conv": _run_of("GhostConv", "Conv", "DWConv", "Identity"), "shortcut": _a("Sequential", "Identity")},
    ),
    "TransformerLayer": Spec(
        "TransformerLayer",
        _EVERYWHERE,
        blocks.transformer_layer,
        {**dict.fromkeys(("q", "k", "v", "fc1", "fc2"), _a("Linear")), "ma": _a("MultiheadAttention")},
    ),
    "TransformerBlock": Spec(
        "TransformerBlock",
        _EVERYWHERE,
        blocks.transformer_block,
        {
            "conv": lambda value: value is None or _conv(value),
            "linear": _a("Linear"),
            "tr": _run_of("TransformerLayer"),
            "c2": is_count,
        },
    ),
    "MixConv2d": Spec("MixConv2d", _COMMON, blocks.mix_conv, {**_LEVELS, "bn": _norm, "act": _act}),
    "ConvPlus": Spec("ConvPlus", _COMMON, blocks.conv_plus, {"cv1": _conv2d, "cv2": _conv2d}),
    "Sum": Spec(
        "Sum",
        _COMMON,
        blocks.weighted_sum,
        {"weight": _flag, "iter": lambda value: isinstance(value, range)},
        {"w": lambda value: isinstance(value, Tensor)},
    ),
    "Contract": Spec("Contract", _COMMON, blocks.contract, {"gain": _small}),
    "Expand": Spec("Expand", _COMMON, blocks.expand, {"gain": _small}),
    "Concat": Spec("Concat", _EVERYWHERE, blocks.concat, {"d": lambda value: is_count(value, -3, 3)}),
    "Proto": Spec("Proto", _EVERYWHERE, blocks.proto, {**_THREE_CONVS, "upsample": _a("Upsample", "ConvTranspose2d")}),
    "FullBottleneck": Spec(
        "FullBottleneck",
        ("yolosurgery.nn",),
        FullBottleneck.forward,
        {
            **dict.fromkeys(("cv1", "cv2", "cv3"), lambda unit: list(unit._modules) == ["conv", "bn", "act"]),
            "add": _flag,
        },
        consistent=lambda block: all(_conv2d(unit.conv) and _act(unit.act) for unit in block.children()),
    ),
    "Detect": Spec("Detect", _YOLO, heads.detect, _ANCHORED, {**_CACHES, **_LEVELS}, _sound_anchor_head),
    "Segment": Spec(
        "Segment",
        _YOLO,
        heads.detect,
        {**_ANCHORED, **_LEVELS, **_MASKS},
        {**_CACHES, "detect": lambda value: getattr(value, "__name__", None) == "forward"},
        _sound_anchor_head,
    ),
    "AnchorDetect": Spec(
        "AnchorDetect",
        (ADAPTERS,),
        heads.detect_for_ultralytics,
        {**_ANCHORED, **_LEVELS},
        {**_CACHES, **_MASKS},
        _sound_anchor_head,
    ),
    "AnchorFreeDetect": Spec(
        "Detect",
        _ULTRALYTICS,
        heads.detect_anchor_free,
        {**_COUNTS, "reg_max": _small, "cv2": _run_of("Sequential"), "cv3": _run_of("Sequential"), "dfl": _a("DFL")},
        {**_EXPORT_FLAGS, "anchors": _anything, "legacy": _anything, "_end2end": _anything},
        _sound_anchor_free_head,
    ),
    "DFL": Spec("DFL", _ULTRALYTICS, lambda dfl, x: dfl.conv(x), {"conv": _conv2d, "c1": _small}),
    "Classify": Spec("Classify", _COMMON, heads.classify, _CLASSIFY),
    "SoftmaxClassify": Spec("Classify", _ULTRALYTICS, heads.classify_for_ultralytics, _CLASSIFY, _EXPORT_FLAGS),
    "PooledClassify": Spec(
        "Classify", _COMMON, heads.classify_pooled, {"aap": _a("AdaptiveAvgPool2d"), "conv": _conv2d, "flat": _anything}
    ),
    "Flatten": Spec("Flatten", _COMMON, lambda block, x: x.flatten(1)),
    **{name: _root(name, _YOLO) for name in ("Model", "DetectionModel", "SegmentationModel", "ClassificationModel")},
    "AnchorFreeModel": _root("DetectionModel", ("ultralytics.nn.tasks",)),
    **{name: _root(name, (ADAPTERS,)) for name in ("AnchorDetectionModel", "AnchorSegmentationModel")},
    "NormalisingClassifier": _root("NormalisingClassifier", (ADAPTERS,), blocks.run_normalised),
}

_KINDS_AT: dict[tuple[str, str], list[str]] = {}
for _kind, _spec in SPECS.items():
    for _home in _spec.homes:
        _KINDS_AT.setdefault((_home, _spec.name), []).append(_kind)


def _misfit(module: Block, spec: Spec) -> str | None:
    state = {**vars(module), **module._parameters, **module._buffers, **module._modules}
    own = {**module._parameters, **module._buffers, **module._modules} if spec.is_root else state
    if extra := sorted(own.keys() - spec.parts.keys() - spec.optional.keys() - _INCIDENTAL):
        return f"it holds `{extra[0]}`, which a stock {spec.name} does not"
    if missing := sorted(spec.parts.keys() - state.keys()):
        return f"it lacks the `{missing[0]}` of a stock {spec.name}"
    for name, fits in (*spec.parts.items(), *spec.optional.items()):
        if name in state and not fits(state[name]):
            return f"its `{name}` is not that of a stock {spec.name}"
    return None if spec.consistent(module) else f"its parts do not fit together as in a stock {spec.name}"


def recognise_state(module: Block) -> tuple[str | None, str | None]:
    """The kind that the module's state fits, or why it fits none. Its children are judged by name only."""
    try:
        if sound := leaves.SOUND.get(type(module)):
            if sound(module) and "forward" not in vars(module):
                return f"nn.{type(module).__name__}", None
            return None, "its settings or tensors are not ones that we run"
        reasons = []
        for kind in _KINDS_AT.get(class_path(module), ()):
            if (reason := _misfit(module, SPECS[kind])) is None:
                return kind, None
            reasons.append(reason)
    except blocks.RUN_ERRORS:  # the state comes from a file, and may be anything
        return None, "its state is incomplete"
    return None, reasons[0] if reasons else "no stock release has this class"


def _recognise(module: Block) -> tuple[str | None, str | None]:
    if module._forward_hooks or module._forward_pre_hooks:
        return None, "it has forward hooks"
    return recognise_state(module)


def kind_of(module: Block) -> str | None:
    return _recognise(module)[0]


def why_not_stock(module: Block) -> str | None:
    return _recognise(module)[1]


def foreign_parts(module: Block) -> Iterator[tuple[Block, str]]:
    """The outermost modules, from this one down, that are not stock, each with the reason."""
    if reason := why_not_stock(module):
        yield module, reason
    else:
        for child in module.children():
            yield from foreign_parts(child)


def stock_kind(module: Block) -> str | None:
    """The module's kind, if it and everything inside it are stock."""
    return None if next(foreign_parts(module), None) else kind_of(module)
