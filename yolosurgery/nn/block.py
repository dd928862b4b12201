"""Types and helpers for any torch module, whether it is a stand-in read from a file or of the user's own class."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import extract_tb
from typing import Any, Protocol, TypeGuard

from torch import Tensor, nn

from yolosurgery.errors import InputError, RunError, YolosurgeryError, first_line

# The Python modules that stock classes are pickled under. The `yolov5.` prefix is that of the PyPI package.
ADAPTER_MODULE = "yolosurgery.backends.ultralytics_models"
YOLO_MODULES = ("models.yolo", "yolov5.models.yolo")
COMMON_MODULES = ("models.common", "models.experimental", "yolov5.models.common", "yolov5.models.experimental")
ULTRALYTICS_MODULES = (
    "ultralytics.nn.modules",
    "ultralytics.nn.modules.conv",
    "ultralytics.nn.modules.block",
    "ultralytics.nn.modules.head",
    "ultralytics.nn.modules.transformer",
)

_PACKAGE_FOLDER = Path(__file__).parents[1]


class Block(Protocol):
    """Any torch module.

    The members listed here are those of `nn.Module`, and are type-checked. Any other attribute is `Any`, because a
    module's children and settings are known only at run time, from its kind.
    """

    training: bool
    _modules: dict[str, Any]
    _parameters: dict[str, nn.Parameter | None]
    _buffers: dict[str, Tensor | None]

    def modules(self) -> Iterator[Any]: ...
    def children(self) -> Iterator["Block"]: ...
    def named_children(self) -> Iterator[tuple[str, "Block"]]: ...
    def named_modules(self, *, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Any]]: ...
    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]: ...
    def buffers(self, recurse: bool = True) -> Iterator[Tensor]: ...
    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]: ...
    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]: ...
    def train(self, mode: bool = True) -> "Block": ...
    def eval(self) -> "Block": ...
    def requires_grad_(self, requires_grad: bool = True) -> "Block": ...
    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: Any) -> None: ...

    @property
    def __call__(self) -> Any: ...


# A module that the caller knows to be YOLOv5's Conv: `conv`, a BatchNorm unless it is fused, and `act`.
ConvBlock = Block


class Conv2dLike(Block, Protocol):
    """A torch convolution that is a child of a recognised block."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    in_channels: int
    out_channels: int
    groups: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


class ConvLike(Block, Protocol):
    """A YOLOv5 Conv that is a child of a recognised block. Its BatchNorm is absent if it is fused."""

    conv: Conv2dLike
    act: Block


class KindLike(Protocol):
    """A subclass of `Stock`, as seen by the modules that `stock.py` itself depends on."""

    @property
    def name(self) -> str:
        """The name of the block's class in YOLOv5."""

    def path_in(self, release: float | None) -> tuple[str, str]:
        """Return the module and name of the block's class in a YOLOv5 release or, for None, in ultralytics."""


def batch_norm_of(conv: Block) -> Block | None:
    """Return a Conv's BatchNorm, or None if it is fused."""
    return conv._modules.get("bn")


def class_path(thing: object) -> tuple[str, str]:
    """Return the module and name under which a class, or an instance's class, is pickled."""
    cls = thing if isinstance(thing, type) else type(thing)
    return getattr(cls, "pickled_as", None) or (cls.__module__, cls.__qualname__)


def class_name(thing: object) -> str:
    """Return the name under which a class, or an instance's class, is pickled."""
    return class_path(thing)[1]


def layer_blocks(layer: Block) -> list[Block]:
    """Return the blocks of a layer: itself, or each repeat if its row's count made it a Sequential."""
    if type(layer) is nn.Sequential and layer._modules:
        return list(layer._modules.values())
    return [layer]


def layer_name(layer: Block) -> str:
    """Return the class name that users know a layer by, looking through any repeats."""
    return class_name(layer_blocks(layer)[0])


def make_sequential(*blocks: Any) -> nn.Sequential:
    """Return an `nn.Sequential` of these blocks. Unlike the constructor, it is typed to accept a `Block`."""
    return nn.Sequential(*blocks)


def layer_of_repeats(blocks: list[Block]) -> Block:
    """Return the layer that a row with these repeats builds: a Sequential, or the block itself if it is alone."""
    return make_sequential(*blocks) if len(blocks) > 1 else blocks[0]


def is_count(value: object, least: int = 1, most: int = 1 << 24) -> TypeGuard[int]:
    """Return whether the value is an int, and not a bool, within these inclusive bounds."""
    return type(value) is int and least <= value <= most


def has_shape(value: object, *shape: object) -> bool:
    """Return whether the value is a floating-point tensor of this shape."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.shape == shape


def as_pair(value: Any) -> tuple[Any, ...]:
    """Return a setting such as a kernel size as a tuple. A scalar stands for both height and width."""
    return tuple(value) if isinstance(value, (tuple, list)) else (value, value)


def round_up(width: float, multiple: int = 8) -> int:
    """Round up to a multiple, as YOLOv5's `make_divisible` does."""
    return math.ceil(width / multiple) * multiple


def tensors_in(output: object) -> Iterator[Tensor]:
    """Yield the tensors in nested lists, tuples and dicts, in order."""
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, list | tuple | dict):
        items = output.values() if isinstance(output, dict) else output
        for item in items:
            yield from tensors_in(item)


@contextmanager
def catch_model_errors(problem: str, advice: str = "", raises: type[InputError] = RunError) -> Iterator[None]:
    """Turn what torch or a model's own code raises inside this block into an error for the user.

    The error is of class `raises`, and reads "problem (cause). advice". A bug of ours keeps its traceback.
    """
    try:
        yield
    except YolosurgeryError:
        raise
    except Exception as error:
        innermost_frame = extract_tb(error.__traceback__)[-1]
        is_from_our_code = Path(innermost_frame.filename).is_relative_to(_PACKAGE_FOLDER)
        # A wrong shape in a file fails in the frame that uses it, which may be ours.
        may_be_a_wrong_shape = isinstance(error, RuntimeError | IndexError | ValueError)
        if is_from_our_code and not may_be_a_wrong_shape:
            raise
        raise raises(f"{problem} ({first_line(error)}). {advice}".strip()) from error
