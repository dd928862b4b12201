"""The torch modules that we run, and the checks that the state stored for one is valid."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from yolosurgery.nn import family
from yolosurgery.nn.activations import TORCH_NAMES, Activation, default_settings, is_valid_setting
from yolosurgery.nn.block import Block, as_pair, class_name, class_path, has_shape, is_count, layer_of_repeats
from yolosurgery.nn.row_types import Dialect, PartBuilder, RowBody, RowWriter, to_row_size
from yolosurgery.nn.stock import KINDS, NEVER, Stock, Width, WidthError, run_through, structure

# The attributes of a convolution or pool that a yaml row decides, beside its widths.
GEOMETRY = ("kernel_size", "stride", "padding", "dilation", "output_padding", "groups", "padding_mode", "ceil_mode")
# Attributes that torch 2 reads and that older versions did not store, with their defaults.
NEWER_TORCH_ATTRIBUTES: dict[type[nn.Module], dict[str, Any]] = {
    nn.Upsample: {"recompute_scale_factor": None},
    nn.Hardswish: {"inplace": False},
    nn.Hardsigmoid: {"inplace": False},
    nn.GELU: {"approximate": "none"},
    nn.MultiheadAttention: {"batch_first": False},
}
_MAX_EXTENT = 255  # of a kernel, stride, padding or scale factor


def _is_extent(value: object, least: int = 1) -> bool:
    """Return whether the value is a plausible kernel size, stride, dilation or padding, as one number or two."""
    sides = as_pair(value)
    return len(sides) == 2 and is_count(sides[0], least, _MAX_EXTENT) and is_count(sides[1], least, _MAX_EXTENT)


def _check_width(given: Width, expected: int, consumer: str) -> None:
    if given not in (None, expected):
        raise WidthError(f"gives {given} channels to {consumer} that takes {expected}")


def _check_groups(in_channels: int, out_channels: int, groups: int) -> None:
    if not is_count(groups) or in_channels % groups or out_channels % groups:
        raise ValueError("its groups do not divide its widths")


def kernel_label(module: Block) -> str:
    """Return the kernel size of a convolution or pool, with any stride above 1, such as "3×3/2"."""
    stride = as_pair(module.stride)[0]
    kernel = "{}×{}".format(*as_pair(module.kernel_size))
    return f"{kernel}/{stride}" if stride > 1 else kernel


class TorchLayer(Stock, is_base=True):
    """A module of one of torch's classes, which runs torch's own forward."""

    classes: ClassVar[Sequence[type[nn.Module]]]  # those that this kind stands for
    settings: ClassVar[Sequence[str]] = GEOMETRY
    scaled_since = NEVER
    since = 0

    @classmethod
    def class_paths(cls) -> list[tuple[str, str]]:
        return [class_path(torch_class) for torch_class in cls.classes]

    @classmethod
    def row_names(cls, dialect: Dialect) -> list[str]:
        return [f"nn.{torch_class.__name__}" for torch_class in cls.classes]

    def width(self, x: Any) -> Width:
        return x

    def extras(self) -> dict[str, Any]:
        return {}

    def find_mismatch(self, is_probed: bool = False) -> str | None:
        if type(self.module) in self.classes and self.is_consistent() and "forward" not in vars(self.module):
            return None
        return "its settings or tensors are not ones that we run"


def torch_classes() -> list[type[nn.Module]]:
    """Return all of torch's module classes that we run."""
    return [torch_class for kind in KINDS if issubclass(kind, TorchLayer) for torch_class in kind.classes]


class Convolution(Stock, is_base=True):
    """A module with the state of torch's 2-D convolution, plain or transposed."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    in_channels: int
    out_channels: int
    groups: int
    transposed: bool

    def is_consistent(self) -> bool:
        return self._has_valid_settings() and self._has_matching_tensors()

    # These two run for every convolution in every check, so they read the module without `Stock.__getattr__`.

    def _has_valid_settings(self) -> bool:
        conv = self.module
        return (
            all(map(is_count, (conv.in_channels, conv.out_channels, conv.groups)))
            and all(map(_is_extent, (conv.kernel_size, conv.stride, conv.dilation)))
            and _is_extent(conv.padding, least=0)
            and _is_extent(conv.output_padding, least=0)
            and conv.padding_mode in ("zeros", "reflect", "replicate", "circular")
            and conv.transposed is not isinstance(conv, nn.Conv2d)
        )

    def _has_matching_tensors(self) -> bool:
        conv = self.module
        if conv.transposed:
            channel_dims = (conv.in_channels, conv.out_channels // conv.groups)
        else:
            channel_dims = (conv.out_channels, conv.in_channels // conv.groups)
        if not has_shape(conv.weight, *channel_dims, *as_pair(conv.kernel_size)):
            return False
        bias = conv.bias
        return bias is None or has_shape(bias, conv.out_channels)

    def width(self, x: Width) -> Width:
        _check_width(x, self.in_channels, "a convolution")
        return self.out_channels

    def input_width(self) -> Width:
        return self.in_channels

    def label(self) -> str:
        return f"{self.name} {kernel_label(self.module)}"


class Conv2d(Convolution, TorchLayer):
    """torch's convolution."""

    classes = (nn.Conv2d,)

    @classmethod
    def is_scaled(cls, release: float) -> bool:
        return release < 2

    @classmethod
    def build(
        cls,
        make: PartBuilder,
        c1: int,
        c2: int,
        k: Any,
        s: Any = 1,
        p: Any = 0,
        d: Any = 1,
        g: int = 1,
        bias: bool = True,
    ) -> Block:
        _check_groups(c1, c2, g)
        if not all(is_count(side, 1, _MAX_EXTENT) for side in (*as_pair(k), *as_pair(d))):
            raise ValueError("its kernel size or dilation is out of range")
        weight = make.empty_parameter(c2, c1 // g, *as_pair(k))
        bias_parameter = make.empty_parameter(c2) if bias else None
        return family.make_conv2d(weight, bias_parameter, stride=s, padding=p, groups=g, dilation=d)


class ConvTranspose2d(Convolution, TorchLayer):
    """torch's transposed convolution."""

    classes = (nn.ConvTranspose2d,)
    scaled_since = 6.2

    @classmethod
    def build(
        cls,
        make: PartBuilder,
        c1: int,
        c2: int,
        k: Any,
        s: Any = 1,
        p: Any = 0,
        output_padding: Any = 0,
        g: int = 1,
        bias: bool = True,
    ) -> Block:
        _check_groups(c1, c2, g)
        weight = make.empty_parameter(c1, c2 // g, *as_pair(k))
        bias_parameter = make.empty_parameter(c2) if bias else None
        conv = family.make_conv2d(weight, bias_parameter, stride=s, padding=p, groups=g, transposed=True)
        conv.output_padding = as_pair(output_padding)
        return conv

    def to_row(self, writer: RowWriter) -> RowBody:
        if self.is_scaled(writer.builder.dialect.release):
            widths = [writer.written_width(self.out_channels)]
        else:
            widths = [self.in_channels, self.out_channels]
        sizes = map(to_row_size, (self.kernel_size, self.stride, self.padding, self.output_padding))
        has_bias = self.bias is not None
        return RowBody(writer.written_number(), "nn.ConvTranspose2d", [*widths, *sizes, self.groups, has_bias])


class BatchNorm2d(TorchLayer):
    """torch's BatchNorm, or the SyncBatchNorm that training on several GPUs leaves."""

    classes = (nn.BatchNorm2d, nn.SyncBatchNorm)

    num_features: int

    def is_consistent(self) -> bool:
        norm = self.module
        tensors = (norm.weight, norm.bias, norm.running_mean, norm.running_var)
        return (
            is_count(norm.num_features)
            and all(has_shape(tensor, norm.num_features) for tensor in tensors)
            and isinstance(norm.eps, float)
            and 0 < norm.eps < 1
            and isinstance(norm.momentum, float | None)
        )

    def width(self, x: Width) -> Width:
        _check_width(x, self.num_features, "a BatchNorm")
        return x

    def input_width(self) -> Width:
        return self.num_features

    @classmethod
    def row_names(cls, dialect: Dialect) -> list[str]:
        return ["nn.BatchNorm2d"]

    @classmethod
    def build(cls, make: PartBuilder, channels: int) -> Block:
        make.empty_parameter(channels)  # checks the width, and counts it against the limits
        return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03, device="cpu")

    @classmethod
    def from_row(cls, make: PartBuilder, name: str, count: int, arguments: list[Any], widths: list[int]) -> Block:
        # YOLOv5's parser replaces this row's arguments with the width of its input.
        return super().from_row(make, name, count, arguments=widths, widths=widths)


def batch_norms_in(module: Block) -> list[Block]:
    """Return every BatchNorm in a module, even one that we do not run."""
    return [part for part in module.modules() if "running_var" in part._buffers and hasattr(part, "eps")]


class Linear(TorchLayer):
    """torch's linear layer. We build only square ones, for transformers."""

    classes = (nn.Linear, NonDynamicallyQuantizableLinear)
    has_row = False

    in_features: int
    out_features: int

    def is_consistent(self) -> bool:
        if not has_shape(self.weight, self.out_features, self.in_features):
            return False
        return self.bias is None or has_shape(self.bias, self.out_features)

    def width(self, x: Width) -> Width:
        _check_width(x, self.in_features, "a Linear")
        return self.out_features

    @classmethod
    def build(cls, make: PartBuilder, width: int, bias: bool) -> Block:
        linear = nn.Linear(width, width, bias=False, device="meta")
        weight = make.empty_parameter(width, width)
        bias_parameter = make.empty_parameter(width) if bias else None
        linear._parameters.update(weight=weight, bias=bias_parameter)
        return linear


class MultiheadAttention(TorchLayer):
    """torch's attention layer."""

    classes = (nn.MultiheadAttention,)
    has_row = False
    settings = ("num_heads",)

    def is_consistent(self) -> bool:
        return is_count(self.embed_dim) and is_count(self.num_heads)


class Container(TorchLayer):
    """A Sequential or a ModuleList."""

    classes = (nn.Sequential, nn.ModuleList)
    has_row = False
    takes_list = None

    def is_consistent(self) -> bool:
        return None not in self._modules.values()

    def width(self, x: Any) -> Width:
        return run_through(x, *self._modules.values())

    def structure(self) -> object:
        return class_name(self.module), {name: structure(child) for name, child in self._modules.items()}


class Weightless(TorchLayer):
    """A torch module without weights, whose row gives torch's own arguments. By default it keeps its input's width."""

    classes: ClassVar[Sequence[type[nn.Module]]] = (nn.AvgPool2d, nn.ZeroPad2d, nn.Dropout)

    def is_consistent(self) -> bool:
        return not self._modules and not self._parameters

    @classmethod
    def from_row(cls, make: PartBuilder, name: str, count: int, arguments: list[Any], widths: list[int]) -> Block:
        torch_class = getattr(nn, name.removeprefix("nn."))
        return layer_of_repeats([torch_class(*arguments) for _ in range(max(count, 1))])

    def structure(self) -> object:
        return class_name(self.module), super().structure()


class WeightlessWithoutRow(Weightless):
    """A weightless module that we know only inside other blocks."""

    classes = (nn.AdaptiveAvgPool2d, nn.Dropout2d)
    has_row = False


class TorchFlatten(Weightless):
    """torch's Flatten, whose output is no feature map."""

    classes = (nn.Flatten,)
    has_row = False

    def width(self, x: Width) -> Width:
        return None


class PixelShuffle(Weightless):
    """torch's depth-to-space."""

    classes = (nn.PixelShuffle,)

    upscale_factor: int

    def is_consistent(self) -> bool:
        return super().is_consistent() and is_count(self.upscale_factor)

    def width(self, x: Width) -> Width:
        return x and x // self.upscale_factor**2


class TorchActivation(Weightless):
    """One of torch's activations. Only PReLU has weights."""

    classes = tuple(getattr(nn, name) for name in TORCH_NAMES)

    def is_consistent(self) -> bool:
        for name in default_settings(class_name(self.module)):
            value = getattr(self.module, name)
            if isinstance(value, Tensor) or not is_valid_setting(value):
                return False
        if isinstance(self.module, nn.PReLU):
            return has_shape(self.weight, self.num_parameters) and not self._modules
        return super().is_consistent()

    def to_row(self, writer: RowWriter) -> RowBody:
        activation = Activation.of(self.module)
        return RowBody(writer.written_number(), f"nn.{activation.name}", list(activation.settings))

    def structure(self) -> object:
        return Activation.of(self.module)


class GLU(Weightless):
    """torch's gated linear unit, which halves one dimension."""

    classes = (nn.GLU,)

    def width(self, x: Width) -> Width:
        halves_channels = self.dim in (1, -3)
        return x // 2 if x and halves_channels else x


class MaxPool2d(Weightless):
    """torch's max pool."""

    classes = (nn.MaxPool2d,)

    def is_consistent(self) -> bool:
        return (
            all(map(_is_extent, (self.kernel_size, self.stride, self.dilation)))
            and _is_extent(self.padding, least=0)
            and not self.return_indices
        )

    def label(self) -> str:
        return f"MaxPool2d {kernel_label(self.module)}"

    def to_row(self, writer: RowWriter) -> RowBody:
        arguments = [to_row_size(self.kernel_size), to_row_size(self.stride), to_row_size(self.padding)]
        return RowBody(writer.written_number(), "nn.MaxPool2d", arguments)


class Upsample(Weightless):
    """torch's interpolation, by a scale factor or to a fixed size."""

    classes = (nn.Upsample,)
    settings = ("scale_factor", "mode", "size")

    def is_consistent(self) -> bool:
        factors = as_pair(self.scale_factor) if self.size is None else ()
        if not isinstance(self.mode, str):
            return False
        return all(isinstance(factor, int | float) and 0 < factor <= _MAX_EXTENT for factor in factors)
