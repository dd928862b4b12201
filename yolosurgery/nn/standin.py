"""Inert stand-ins for the classes and calls that a file names. They keep its state and run none of its code."""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

from torch import Tensor, nn

from yolosurgery.errors import InputError
from yolosurgery.nn.stock import recognise_ignoring_hooks


class StandIn(nn.Module):
    """A module read from a file. It runs only if its class path and state are those of a stock block."""

    pickled_as: ClassVar[tuple[str, str]]  # the module and name of the class that it stands for

    def forward(self, x: Any) -> Any:
        """Run the stock block that this module is. Raises InputError if it is none."""
        block_or_reason = recognise_ignoring_hooks(self)
        if isinstance(block_or_reason, str):
            raise InputError(f"{'.'.join(self.pickled_as)} cannot be run without its own code: {block_or_reason}.")
        return block_or_reason.forward(x)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "StandIn":
        """Let `.float()` and `.to()` reach `stride`, as YOLOv5 does. It is neither a parameter nor a buffer."""
        stride = vars(self).get("stride")
        if isinstance(stride, Tensor):
            vars(self)["stride"] = fn(stride)
        return super()._apply(fn, recurse)


class UnwiredRoot(StandIn):
    """A root that has stock's name and state, but layers that stock's forward could not run."""

    why_not_stock = "its layers do not fit together as stock code wires them, as when a fork takes two images"


class Opaque:
    """An object from a file that is not a module. The class itself stands for a bare reference to a name."""

    pickled_as: ClassVar[tuple[str, str]]


@cache
def stand_in_class(module: str, name: str, base: type = StandIn) -> Any:
    """Return the subclass of `base` that stands for the class `module.name`, and is pickled under that path."""
    return type(name, (base,), {"pickled_as": (module, name)})


class MethodReference:
    """A pickled `getattr(owner, name)` that is never evaluated. YOLOv5 pickles a fused Conv's `forward` this way.

    It looks like a bound method. Calling it runs the owner as the stock block that it is.
    """

    def __init__(self, owner: Any, name: str) -> None:
        self.__self__ = owner
        self.__name__ = name

    def __call__(self, x: Any) -> Any:
        return StandIn.forward(self.__self__, x)


class RecordedCall:
    """A harmless pickled call that is never made, because we do not import its class."""

    def __init__(self, function: type, arguments: tuple[Any, ...]) -> None:
        self.function = function
        self.arguments = arguments
        self.state: dict[str, Any] | None = None
