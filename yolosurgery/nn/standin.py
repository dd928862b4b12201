"""Inert stand-ins for the classes and calls that a file names. They keep its state and run none of its code."""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

from torch import Tensor, nn

from yolosurgery.errors import InputError
from yolosurgery.nn.stock import recognise_state


class StandIn(nn.Module):
    """A module from a file. It runs only if its path and state are those of a stock block."""

    pickled_as: ClassVar[tuple[str, str]]

    def forward(self, x: Any) -> Any:
        block = recognise_state(self)
        if isinstance(block, str):
            raise InputError(f"{'.'.join(self.pickled_as)} cannot be run without its own code: {block}.")
        return block.forward(x)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "StandIn":
        """As in YOLOv5, `.float()` and `.to()` also reach `stride`, which is neither a parameter nor a buffer."""
        if isinstance(stride := vars(self).get("stride"), Tensor):
            vars(self)["stride"] = fn(stride)
        return super()._apply(fn, recurse)


class Unwired(StandIn):
    """A root that has stock's name and state, and layers that stock's forward could not run."""

    why_not_stock = "its layers do not fit together as stock code wires them, as when a fork takes two images"


class Opaque:
    """Any other object from a file. The class itself stands for a bare name."""

    pickled_as: ClassVar[tuple[str, str]]


@cache
def stand_in_class(module: str, name: str, base: type = StandIn) -> Any:
    return type(name, (base,), {"pickled_as": (module, name)})


class Attribute:
    """`getattr(owner, name)`, left undone. YOLOv5 pickles a fused Conv's `forward` this way."""

    def __init__(self, owner: Any, name: str) -> None:
        self.__self__ = owner
        self.__name__ = name

    def __call__(self, x: Any) -> Any:
        return StandIn.forward(self.__self__, x)


class RecordedCall:
    """A harmless call, left undone because its class is not ours to import."""

    def __init__(self, function: type, arguments: tuple[Any, ...]) -> None:
        self.function = function
        self.arguments = arguments
        self.state: dict[str, Any] | None = None
