"""The block that each kind of row stands for. Argument order and defaults are YOLOv5's; weights are left empty."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from yolosurgery.nn import activations, family
from yolosurgery.nn.activations import IDENTITY, Activation
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.full_bottleneck import FullBottleneck
from yolosurgery.nn.leaves import MAX_EXTENT, is_count, pair
from yolosurgery.nn.standin import Attribute, Opaque, stand_in_class
from yolosurgery.safety import limits
from yolosurgery.yamls.dialects import Dialect

_WITHOUT_WEIGHTS = ("Upsample", "MaxPool2d", "AvgPool2d", "ZeroPad2d", "PixelShuffle", "Dropout", *activations.NAMES)


def same_padding(kernel: Any, dilation: Any = 1) -> tuple[int, ...]:
    return tuple((d * (k - 1) + 1) // 2 for k, d in zip(pair(kernel), pair(dilation), strict=True))


def _check_groups(inputs: int, outputs: int, groups: int) -> None:
    if not is_count(groups) or inputs % groups or outputs % groups:
        raise ValueError("its groups do not divide its widths")


class Constructors:
    """Each raises ValueError or TypeError on arguments that make no block."""

    def __init__(self, dialect: Dialect, activation: Activation) -> None:
        self.dialect = dialect
        self.activation = activation
        self._shared_activation = activation.build()
        self._parameters = 0
        self._tensors = 0
        home = family.ultralytics_home("Conv") if dialect.is_ultralytics else "models.common"
        self.block = family.Family(stand_in_class(home, "Conv")).block
        self.by_name: dict[str, Callable[..., Block]] = {
            "Conv": self.conv if dialect.has_dilation else self.old_conv,
            "DWConv": self.dw_conv if dialect.has_dilation else self.old_dw_conv,
            "DWConvTranspose2d": self.dw_conv_transpose,
            "Focus": self.focus,
            "Bottleneck": self.ultralytics_bottleneck if dialect.is_ultralytics else self.bottleneck,
            "BottleneckCSP": self.csp,
            "CrossConv": self.cross_conv,
            "C3": self._c3("C3", lambda c, shortcut, g: self.bottleneck(c, c, shortcut, g, 1.0)),
            "C3x": self._c3("C3x", lambda c, shortcut, g: self.cross_conv(c, c, 3, 1, g, 1.0, shortcut)),
            "C3Ghost": self._c3("C3Ghost", lambda c, shortcut, g: self.ghost_bottleneck(c, c)),
            "C3TR": self.c3_transformer,
            "C3SPP": self.c3_spp,
            "SPP": self.spp,
            "SPPF": self.sppf,
            "GhostConv": self.ghost_conv,
            "GhostBottleneck": self.ghost_bottleneck,
            "MixConv2d": self.mix_conv,
            "Concat": lambda dimension=1: self.block("Concat", d=dimension),
            "Contract": lambda gain=2: self.block("Contract", gain=gain),
            "Expand": lambda gain=2: self.block("Expand", gain=gain),
            "nn.Conv2d": self.conv2d,
            "nn.ConvTranspose2d": self.conv_transpose2d,
            "nn.BatchNorm2d": self.norm,
            "nn.FullBottleneck": self.full_bottleneck,
            **{f"nn.{name}": getattr(nn, name) for name in _WITHOUT_WEIGHTS},
        }

    def _empty(self, *shape: Any) -> nn.Parameter:
        if not all(map(is_count, shape)):
            raise ValueError("widths and kernel sizes must be positive whole numbers")
        self._parameters += math.prod(shape)
        self._tensors += 1
        limits.enforce(math.prod(shape), limits.TENSOR_ELEMENTS, "the number of elements in one tensor")
        limits.enforce(self._parameters, limits.YAML_PARAMETERS, "the number of parameters that the yaml describes")
        limits.enforce(self._tensors, limits.MODULES, "the number of tensors that the yaml describes")
        return nn.Parameter(torch.empty(shape, dtype=torch.float32, device="cpu"))

    def start_counting_anew(self) -> None:
        self._parameters = self._tensors = 0

    def conv2d(
        self, c1: int, c2: int, k: Any, s: Any = 1, p: Any = 0, d: Any = 1, g: int = 1, bias: bool = True
    ) -> Block:
        _check_groups(c1, c2, g)
        if not all(is_count(side, 1, MAX_EXTENT) for side in (*pair(k), *pair(d))):
            raise ValueError("its kernel size or dilation is out of range")
        return family.convolution(self._empty(c2, c1 // g, *pair(k)), self._empty(c2) if bias else None, s, p, g, d)

    def conv_transpose2d(
        self, c1: int, c2: int, k: Any, s: Any = 1, p: Any = 0, extra: Any = 0, g: int = 1, bias: bool = True
    ) -> Block:
        _check_groups(c1, c2, g)
        weight = self._empty(c1, c2 // g, *pair(k))
        conv = family.convolution(weight, self._empty(c2) if bias else None, s, p, g, transposed=True)
        conv.output_padding = pair(extra)
        return conv

    def dw_conv_transpose(self, c1: int, c2: int, k: Any = 1, s: Any = 1, p: Any = 0, extra: Any = 0) -> Block:
        block = self.block("DWConvTranspose2d")
        block.__dict__.update(vars(self.conv_transpose2d(c1, c2, k, s, p, extra, math.gcd(c1, c2))))
        return block

    def norm(self, channels: int) -> Block:
        return nn.BatchNorm2d(len(self._empty(channels)), eps=1e-3, momentum=0.03, device="cpu")

    def _act(self, act: Any) -> nn.Module:
        if act is True:
            return self._shared_activation
        # ultralytics does not evaluate a row's strings, so a module named there has no effect.
        named = IDENTITY if self.dialect.is_ultralytics or not isinstance(act, str) else Activation.parse(act)
        if named is None:
            raise ValueError(f"the activation {act[:40]!r} is not one that we know")
        return named.build()

    def conv(
        self, c1: int, c2: int, k: Any = 1, s: Any = 1, p: Any = None, g: int = 1, d: Any = 1, act: Any = True
    ) -> Block:
        conv = self.conv2d(c1, c2, k, s, same_padding(k, d) if p is None else p, d, g, bias=False)
        return self.block("Conv", conv=conv, bn=self.norm(c2), act=self._act(act))

    def old_conv(self, c1: int, c2: int, k: Any = 1, s: Any = 1, p: Any = None, g: int = 1, act: Any = True) -> Block:
        return self.conv(c1, c2, k, s, p, g, 1, act)

    def dw_conv(self, c1: int, c2: int, k: Any = 1, s: Any = 1, d: Any = 1, act: Any = True) -> Block:
        return self.block("DWConv", **self.conv(c1, c2, k, s, None, math.gcd(c1, c2), d, act)._modules)

    def old_dw_conv(self, c1: int, c2: int, k: Any = 1, s: Any = 1, act: Any = True) -> Block:
        return self.dw_conv(c1, c2, k, s, 1, act)

    def focus(self, c1: int, c2: int, *rest: Any) -> Block:
        return self.block("Focus", conv=self.old_conv(4 * c1, c2, *rest))

    def ultralytics_bottleneck(
        self, c1: int, c2: int, shortcut: bool = True, g: int = 1, k: Any = (3, 3), e: float = 0.5
    ) -> Block:
        hidden = int(c2 * float(e))
        first, second = self.conv(c1, hidden, k[0]), self.conv(hidden, c2, k[1], g=g)
        return self.block("Bottleneck", cv1=first, cv2=second, add=bool(shortcut) and c1 == c2)

    def bottleneck(self, c1: int, c2: int, shortcut: bool = True, g: int = 1, e: float = 0.5) -> Block:
        return self.ultralytics_bottleneck(c1, c2, shortcut, g, (1, 3), e)

    def cross_conv(
        self, c1: int, c2: int, k: int = 3, s: int = 1, g: int = 1, e: float = 1.0, shortcut: bool = False
    ) -> Block:
        hidden = int(c2 * float(e))
        across, down = self.conv(c1, hidden, (1, k), (1, s)), self.conv(hidden, c2, (k, 1), (s, 1), g=g)
        name = "Bottleneck" if self.dialect.is_ultralytics else "CrossConv"
        return self.block(name, cv1=across, cv2=down, add=bool(shortcut) and c1 == c2)

    def csp(self, c1: int, c2: int, n: int = 1, shortcut: bool = True, g: int = 1, e: float = 0.5) -> Block:
        hidden = int(c2 * float(e))
        return self.block(
            "BottleneckCSP",
            cv1=self.conv(c1, hidden),
            cv2=self.conv2d(c1, hidden, 1, bias=False),
            cv3=self.conv2d(hidden, hidden, 1, bias=False),
            cv4=self.conv(2 * hidden, c2),
            bn=self.norm(2 * hidden),
            act=nn.SiLU(),
            m=nn.Sequential(*(self.bottleneck(hidden, hidden, shortcut, g, 1.0) for _ in range(n))),
        )

    def _around(self, name: str, c1: int, c2: int, e: float, inner: Callable[[int], Block]) -> Block:
        hidden = int(c2 * float(e))
        convs = {"cv1": self.conv(c1, hidden), "cv2": self.conv(c1, hidden), "cv3": self.conv(2 * hidden, c2)}
        return self.block(name, **convs, m=inner(hidden))

    def _c3(self, name: str, unit: Callable[[int, bool, int], Block]) -> Callable[..., Block]:
        def build(c1: int, c2: int, n: int = 1, shortcut: bool = True, g: int = 1, e: float = 0.5) -> Block:
            return self._around(name, c1, c2, e, lambda c: nn.Sequential(*(unit(c, shortcut, g) for _ in range(n))))

        return build

    def c3_spp(
        self, c1: int, c2: int, k: Any = (5, 9, 13), n: int = 1, shortcut: bool = True, g: int = 1, e: float = 0.5
    ) -> Block:
        return self._around("C3SPP", c1, c2, e, lambda c: self.spp(c, c, k))

    def _linear(self, width: int, bias: bool) -> Block:
        linear = nn.Linear(width, width, bias=False, device="meta")
        linear.weight = self._empty(width, width)
        linear.register_parameter("bias", self._empty(width) if bias else None)
        return linear

    def _transformer_layer(self, width: int) -> Block:
        if width % 4:
            raise ValueError("a transformer's width must be a multiple of 4")
        attention: Block = nn.MultiheadAttention(width, 4, device="meta")
        attention.in_proj_weight, attention.in_proj_bias = self._empty(3 * width, width), self._empty(3 * width)
        attention.out_proj = self._linear(width, True)
        q, k, v, fc1, fc2 = (self._linear(width, False) for _ in range(5))
        return self.block("TransformerLayer", q=q, k=k, v=v, ma=attention, fc1=fc1, fc2=fc2)

    def c3_transformer(self, c1: int, c2: int, n: int = 1, shortcut: bool = True, g: int = 1, e: float = 0.5) -> Block:
        def inner(width: int) -> Block:
            layers = nn.Sequential(*(self._transformer_layer(width) for _ in range(n)))
            return self.block("TransformerBlock", conv=None, linear=self._linear(width, True), tr=layers, c2=width)

        return self._around("C3TR", c1, c2, e, inner)

    def spp(self, c1: int, c2: int, k: Any = (5, 9, 13)) -> Block:
        pools = nn.ModuleList(nn.MaxPool2d(size, 1, size // 2) for size in k)
        return self.block("SPP", cv1=self.conv(c1, c1 // 2), cv2=self.conv(c1 // 2 * (len(k) + 1), c2), m=pools)

    def sppf(self, c1: int, c2: int, k: int = 5, *later: Any) -> Block:
        """ultralytics added a count and a shortcut, and gives cv1 no activation in rows that set them."""
        count, shortcut = (*later, False)[:2] if later else (3, False)
        convs = {"cv1": self.conv(c1, c1 // 2, act=not later), "cv2": self.conv(c1 // 2 * (count + 1), c2)}
        extras = {"n": count, "add": bool(shortcut) and c1 == c2} if later else {}
        return self.block("SPPF", **convs, m=nn.MaxPool2d(k, 1, k // 2), **extras)

    def ghost_conv(self, c1: int, c2: int, k: int = 1, s: int = 1, g: int = 1, act: Any = True) -> Block:
        half = c2 // 2
        cheap = self.conv(half, half, 5, g=half, act=act)
        return self.block("GhostConv", cv1=self.conv(c1, half, k, s, g=g, act=act), cv2=cheap)

    def ghost_bottleneck(self, c1: int, c2: int, k: int = 3, s: int = 1) -> Block:
        half = c2 // 2
        middle: Block = nn.Identity()
        shortcut: Block = nn.Identity()
        if s == 2:
            middle = self.dw_conv(half, half, k, s, act=False)
            shortcut = nn.Sequential(self.dw_conv(c1, c1, k, s, act=False), self.conv(c1, c2, act=False))
        main = nn.Sequential(self.ghost_conv(c1, half), middle, self.ghost_conv(half, c2, act=False))
        return self.block("GhostBottleneck", conv=main, shortcut=shortcut)

    def mix_conv(self, c1: int, c2: int, k: Any = (1, 3), s: int = 1) -> Block:
        norm = self.norm(c2)
        shares = torch.linspace(0, len(k) - 1e-6, c2).long().bincount().tolist()
        branches = (
            self.conv2d(c1, share, size, s, size // 2, g=math.gcd(c1, share), bias=False)
            for size, share in zip(k, shares, strict=True)
        )
        return self.block("MixConv2d", m=nn.ModuleList(branches), bn=norm, act=nn.SiLU())

    def full_bottleneck(self, channels: int, *rest: Any) -> Block:
        self._empty(channels, channels, 11)  # counts its weights against the limits
        with torch.device("meta"):
            block = FullBottleneck(channels, *rest)
        return block.to_empty(device="cpu")

    def detect(self, widths: list[int], nc: int, anchors: Any, masks: int = 0, prototypes: int = 0) -> Block:
        if is_count(anchors, 1, 64):  # only their number: training will choose them
            anchors = [list(range(2 * anchors))] * len(widths)
        if not is_count(nc, 1, limits.CLASSES):
            raise ValueError("`nc` must be the number of classes")
        pixels = torch.as_tensor(anchors, dtype=torch.float32).view(len(widths), -1, 2)
        levels, count, columns = len(widths), pixels.shape[1], nc + 5 + masks
        cls = stand_in_class("models.yolo", "Segment" if masks else "Detect")
        head = family.instance(cls, nc=nc, no=columns, nl=levels, na=count, stride=torch.ones(levels), inplace=True)
        head.grid, head.anchor_grid = ([torch.zeros(1) for _ in widths] for _ in range(2))
        head.register_buffer("anchors", pixels)
        if not self.dialect.separate_head_convs:
            head.m = nn.ModuleList(self.conv2d(width, count * columns, 1) for width in widths)
        if masks:
            head.nm, head.npr = masks, prototypes
            head.proto = self.block(
                "Proto",
                cv1=self.conv(widths[0], prototypes, 3),
                upsample=nn.Upsample(scale_factor=2),
                cv2=self.conv(prototypes, prototypes, 3),
                cv3=self.conv(prototypes, masks),
            )
            head.detect = Attribute(stand_in_class("models.yolo", "Detect", Opaque), "forward")
        return head

    def anchor_free_detect(self, widths: list[int], nc: int) -> Block:
        bins = 16

        def branches(hidden: int, outputs: int) -> Block:
            return nn.ModuleList(
                nn.Sequential(self.conv(c, hidden, 3), self.conv(hidden, hidden, 3), self.conv2d(hidden, outputs, 1))
                for c in widths
            )

        return self.block(
            "Detect",
            nc=nc,
            nl=len(widths),
            reg_max=bins,
            no=nc + 4 * bins,
            stride=torch.ones(len(widths)),
            cv2=branches(max(widths[0] // 4, 4 * bins), 4 * bins),
            cv3=branches(max(widths[0], min(nc, 100)), nc),
            dfl=self.block("DFL", conv=self.conv2d(bins, 1, 1, bias=False), c1=bins),
        )
