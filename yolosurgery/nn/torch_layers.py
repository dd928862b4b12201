"""The torch modules that we run, and what makes the stored state of one sound."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from yolosurgery.nn import activations, family
from yolosurgery.nn.block import Block, class_name, class_path, has_shape, is_count, pair, repeated
from yolosurgery.nn.rows import MAX_EXTENT, Builder, Dialect, Speller, kernel_label, size
from yolosurgery.nn.stock import KINDS, NEVER, Stock, Width, WidthError, structure, through

GEOMETRY = ("kernel_size", "stride", "padding", "dilation", "output_padding", "groups", "padding_mode", "ceil_mode")
# Attributes that today's torch reads and that older versions did not store.
LATER_ATTRIBUTES: dict[type[nn.Module], dict[str, Any]] = {
    nn.Upsample: {"recompute_scale_factor": None},
    nn.Hardswish: {"inplace": False},
    nn.Hardsigmoid: {"inplace": False},
    nn.GELU: {"approximate": "none"},
    nn.MultiheadAttention: {"batch_first": False},
}


def _extent(value: object, least: int = 1) -> bool:
    sides = pair(value)
    return len(sides) == 2 and is_count(sides[0], least, MAX_EXTENT) and is_count(sides[1], least, MAX_EXTENT)


def _check_width(given: Width, taken: int, what: str) -> None:
    if given not in (None, taken):
        raise WidthError(f"gives {given} channels to {what} that takes {taken}")


class TorchLayer(Stock, is_base=True):
    """One of torch's own classes, which runs its own forward."""

    classes: ClassVar[Sequence[type[nn.Module]]]
    settings: ClassVar[Sequence[str]] = GEOMETRY
    scaled_from, since = NEVER, 0

    @classmethod
    def paths(cls) -> list[tuple[str, str]]:
        return list(map(class_path, cls.classes))

    @classmethod
    def row_names(cls, dialect: Dialect) -> list[str]:
        return [f"nn.{torch_class.__name__}" for torch_class in cls.classes]

    def width(self, x: Any) -> Width:
        return x

    def extras(self) -> dict[str, Any]:
        return {}

    def misfit(self, by_its_code: bool = False) -> str | None:
        is_sound = type(self.module) in self.classes and self.fits() and "forward" not in vars(self.module)
        return None if is_sound else "its settings or tensors are not ones that we run"


def torch_classes() -> list[type[nn.Module]]:
    return [cls for kind in KINDS if issubclass(kind, TorchLayer) for cls in kind.classes]


class Convolution(Stock, is_base=True):
    def fits(self) -> bool:
        if not (
            all(map(is_count, (self.in_channels, self.out_channels, self.groups)))
            and all(map(_extent, (self.kernel_size, self.stride, self.dilation)))
            and _extent(self.padding, 0)
            and _extent(self.output_padding, 0)
            and self.padding_mode in ("zeros", "reflect", "replicate", "circular")
            and self.transposed is not isinstance(self.module, nn.Conv2d)
        ):
            return False
        first, second = (self.in_channels, self.out_channels)[:: 1 if self.transposed else -1]
        is_sound = has_shape(self.weight, first, second // self.groups, *pair(self.kernel_size))
        return is_sound and (self.bias is None or has_shape(self.bias, self.out_channels))

    def width(self, x: Width) -> Width:
        _check_width(x, self.in_channels, "a convolution")
        return self.out_channels

    def input_width(self) -> Width:
        return self.in_channels

    def label(self) -> str:
        return f"{self.name} {kernel_label(self.module)}"


def _check_groups(inputs: int, outputs: int, groups: int) -> None:
    if not is_count(groups) or inputs % groups or outputs % groups:
        raise ValueError("its groups do not divide its widths")


class Conv2d(Convolution, TorchLayer):
    classes = (nn.Conv2d,)

    @classmethod
    def is_scaled(cls, release: float) -> bool:
        return release < 2

    @classmethod
    def build(
        cls, make: Builder, c1: int, c2: int, k: Any, s: Any = 1, p: Any = 0, d: Any = 1, g: int = 1, bias: bool = True
    ) -> Block:
        _check_groups(c1, c2, g)
        if not all(is_count(side, 1, MAX_EXTENT) for side in (*pair(k), *pair(d))):
            raise ValueError("its kernel size or dilation is out of range")
        return family.convolution(make.empty(c2, c1 // g, *pair(k)), make.empty(c2) if bias else None, s, p, g, d)


class ConvTranspose2d(Convolution, TorchLayer):
    classes, scaled_from = (nn.ConvTranspose2d,), 6.2

    @classmethod
    def build(
        cls, make: Builder, c1: int, c2: int, k: Any, s: Any = 1, p: Any = 0, op: Any = 0, g: int = 1, bias: bool = True
    ) -> Block:
        _check_groups(c1, c2, g)
        weight = make.empty(c1, c2 // g, *pair(k))
        conv = family.convolution(weight, make.empty(c2) if bias else None, s, p, g, transposed=True)
        conv.output_padding = pair(op)
        return conv

    def spell(self, write: Speller) -> tuple[int, str, list[Any]]:
        is_scaled = self.is_scaled(write.make.dialect.release)
        widths = [write.width(self.out_channels)] if is_scaled else [self.in_channels, self.out_channels]
        sizes = map(size, (self.kernel_size, self.stride, self.padding, self.output_padding))
        return write.count(), "nn.ConvTranspose2d", [*widths, *sizes, self.groups, self.bias is not None]


class BatchNorm2d(TorchLayer):
    classes = (nn.BatchNorm2d, nn.SyncBatchNorm)

    def fits(self) -> bool:
        tensors = (self.weight, self.bias, self.running_mean, self.running_var)
        is_sound = is_count(self.num_features) and all(has_shape(tensor, self.num_features) for tensor in tensors)
        return is_sound and isinstance(self.eps, float) and 0 < self.eps < 1 and isinstance(self.momentum, float | None)

    def width(self, x: Width) -> Width:
        _check_width(x, self.num_features, "a BatchNorm")
        return x

    def input_width(self) -> Width:
        return self.num_features

    @classmethod
    def row_names(cls, dialect: Dialect) -> list[str]:
        return ["nn.BatchNorm2d"]

    @classmethod
    def build(cls, make: Builder, channels: int) -> Block:
        return nn.BatchNorm2d(len(make.empty(channels)), eps=1e-3, momentum=0.03, device="cpu")

    @classmethod
    def from_row(cls, make: Builder, name: str, count: int, arguments: list[Any], widths: list[int]) -> Block:
        return super().from_row(make, name, count, widths, widths)


def norms(module: Block) -> list[Block]:
    """Every BatchNorm in a module, even one that we do not run."""
    return [part for part in module.modules() if "running_var" in part._buffers and hasattr(part, "eps")]


class Linear(TorchLayer):
    classes, has_row = (nn.Linear, NonDynamicallyQuantizableLinear), False

    def fits(self) -> bool:
        is_sound = has_shape(self.weight, self.out_features, self.in_features)
        return is_sound and (self.bias is None or has_shape(self.bias, self.out_features))

    def width(self, x: Width) -> Width:
        _check_width(x, self.in_features, "a Linear")
        return self.out_features

    @classmethod
    def build(cls, make: Builder, width: int, bias: bool) -> Block:
        linear = nn.Linear(width, width, bias=False, device="meta")
        linear._parameters.update(weight=make.empty(width, width), bias=make.empty(width) if bias else None)
        return linear


class MultiheadAttention(TorchLayer):
    classes, has_row, settings = (nn.MultiheadAttention,), False, ("num_heads",)

    def fits(self) -> bool:
        return is_count(self.embed_dim) and is_count(self.num_heads)


class Container(TorchLayer):
    classes, has_row, takes_list = (nn.Sequential, nn.ModuleList), False, None

    def fits(self) -> bool:
        return None not in self._modules.values()

    def width(self, x: Any) -> Width:
        return through(x, *self._modules.values())

    def structure(self) -> object:
        return class_name(self.module), {key: structure(part) for key, part in self._modules.items()}


class Weightless(TorchLayer):
    """These keep their input's width, and their rows give torch's own arguments."""

    classes: ClassVar[Sequence[type[nn.Module]]] = (nn.AvgPool2d, nn.ZeroPad2d, nn.Dropout)

    def fits(self) -> bool:
        return not self._modules and not self._parameters

    @classmethod
    def from_row(cls, make: Builder, name: str, count: int, arguments: list[Any], widths: list[int]) -> Block:
        return repeated([getattr(nn, name.removeprefix("nn."))(*arguments) for _ in range(max(count, 1))])

    def structure(self) -> object:
        return class_name(self.module), super().structure()


class InsideBlocks(Weightless):
    classes, has_row = (nn.AdaptiveAvgPool2d, nn.Dropout2d), False


class TorchFlatten(Weightless):
    classes, has_row = (nn.Flatten,), False

    def width(self, x: Width) -> Width:
        return None


class PixelShuffle(Weightless):
    classes = (nn.PixelShuffle,)

    def fits(self) -> bool:
        return super().fits() and is_count(self.upscale_factor)

    def width(self, x: Width) -> Width:
        return x and x // self.upscale_factor**2


class Act(Weightless):
    classes = tuple(getattr(nn, name) for name in (*activations.NAMES, *activations.ACROSS_CHANNELS))

    def fits(self) -> bool:
        settings = (getattr(self.module, name) for name in activations.defaults(class_name(self.module)))
        if not all(not isinstance(value, Tensor) and activations.is_setting(value) for value in settings):
            return False
        if isinstance(self.module, nn.PReLU):
            return has_shape(self.weight, self.num_parameters) and not self._modules
        return super().fits()

    def spell(self, write: Speller) -> tuple[int, str, list[Any]]:
        activation = activations.Activation.of(self.module)
        return write.count(), f"nn.{activation.name}", list(activation.settings)

    def structure(self) -> object:
        return activations.Activation.of(self.module)


class GLU(Weightless):
    classes = (nn.GLU,)

    def width(self, x: Width) -> Width:
        return x and x // 2 if self.dim in (1, -3) else x


class MaxPool2d(Weightless):
    classes = (nn.MaxPool2d,)

    def fits(self) -> bool:
        sides = self.kernel_size, self.stride, self.dilation
        return all(map(_extent, sides)) and _extent(self.padding, 0) and not self.return_indices

    def label(self) -> str:
        return f"MaxPool2d {kernel_label(self.module)}"

    def spell(self, write: Speller) -> tuple[int, str, list[Any]]:
        return write.count(), "nn.MaxPool2d", [size(self.kernel_size), size(self.stride), size(self.padding)]


class Upsample(Weightless):
    classes, settings = (nn.Upsample,), ("scale_factor", "mode", "size")

    def fits(self) -> bool:
        factors = pair(self.scale_factor) if self.size is None else (1,)
        return isinstance(self.mode, str) and all(isinstance(f, int | float) and 0 < f <= MAX_EXTENT for f in factors)
