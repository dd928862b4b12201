"""What any block offers, whether it is a stand-in read from a file or an instance of the host's own class."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import extract_tb
from typing import Any, Protocol, TypeGuard

from torch import Tensor, nn

from yolosurgery.errors import InputError, RunError, YolosurgeryError, first_line

# The Python modules that stock classes are pickled under.
ADAPTERS = "yolosurgery.backends.ultralytics_models"
YOLO = ("models.yolo", "yolov5.models.yolo")
COMMON = tuple(f"{prefix}models.{part}" for prefix in ("", "yolov5.") for part in ("common", "experimental"))
ULTRALYTICS = tuple(f"ultralytics.nn.modules{part}" for part in ("", ".conv", ".block", ".head", ".transformer"))
_OUR_FOLDER = Path(__file__).parents[1]


class Block(Protocol):
    """A torch module. Which attributes it has is known only at run time, from its kind."""

    _modules: dict[str, Any]

    def modules(self) -> Iterator[Any]: ...
    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]: ...
    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: Any) -> None: ...

    @property
    def __call__(self) -> Any: ...


ConvBlock = Block  # YOLOv5's Conv: `conv`, a BatchNorm unless it is fused (`norm_of`), and `act`


def norm_of(conv: Block) -> Block | None:
    return conv._modules.get("bn")


def class_path(thing: object) -> tuple[str, str]:
    """The module and name under which a class, or an instance's class, is pickled."""
    cls = thing if isinstance(thing, type) else type(thing)
    return getattr(cls, "pickled_as", None) or (cls.__module__, cls.__qualname__)


def class_name(thing: object) -> str:
    return class_path(thing)[1]


def members(layer: Block) -> list[Block]:
    """The blocks of a layer: itself, or each repeat when its row's count made it a Sequential."""
    return list(layer._modules.values()) if type(layer) is nn.Sequential and layer._modules else [layer]


def layer_name(layer: Block) -> str:
    """The class that users know a layer by, looking through any repeats."""
    return class_name(members(layer)[0])


def sequence(*blocks: Any) -> nn.Sequential:
    return nn.Sequential(*blocks)


def repeated(blocks: list[Block]) -> Block:
    """The layer that a row with this many repeats builds."""
    return sequence(*blocks) if len(blocks) > 1 else blocks[0]


def is_count(value: object, least: int = 1, most: int = 1 << 24) -> TypeGuard[int]:
    return type(value) is int and least <= value <= most


def has_shape(value: object, *shape: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and tuple(value.shape) == shape


def pair(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, (tuple, list)) else (value, value)


def round_up(width: float, multiple: int = 8) -> int:
    return math.ceil(width / multiple) * multiple


def tensors_in(output: object) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, list | tuple | dict):
        for item in output.values() if isinstance(output, dict) else output:
            yield from tensors_in(item)


@contextmanager
def running(problem: str, advice: str = "", raises: type[InputError] = RunError) -> Iterator[None]:
    """The boundary round running a model. What torch or the model's own code raises is a RunError; our bugs are not."""
    try:
        yield
    except YolosurgeryError:
        raise
    except Exception as error:
        # A shape that a file brought about fails in the frame that uses it, which may be ours.
        is_ours = Path(extract_tb(error.__traceback__)[-1].filename).is_relative_to(_OUR_FOLDER)
        if is_ours and not isinstance(error, RuntimeError | IndexError | ValueError):
            raise
        raise raises(f"{problem} ({first_line(error)}). {advice}".strip()) from error
