"""What running a live model's own code has shown of its classes (`model.probe_classes`). It holds for one command."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from yolosurgery.nn.block import Block, class_name
from yolosurgery.nn.phases import STOCK_ORDER, Order

if TYPE_CHECKING:
    from yolosurgery.nn.stock import Kind


@dataclass(frozen=True)
class ForkHead:
    """A fork's head that keeps YOLOv5's anchors, its maps in training, and its rows of candidates."""

    classes_come_last: bool | None  # after its extra columns; None if its code treats both alike
    decodes_as_stock: bool  # its boxes and its objectness
    inputs: tuple[tuple[int, ...], ...]  # the shapes that it was tried on


@dataclass(frozen=True)
class ClassProbe:
    kind: "Kind | None" = None  # the stock block whose forward it has
    differs: bool = False  # from the stock block that its name and state promise
    is_wired: bool = False  # a root that was seen to feed each layer from its `f`, whatever else it does
    order: Order = STOCK_ORDER  # of a Focus
    head: ForkHead | None = None
    activations: frozenset[str] = frozenset()  # that its own code calls as functions
    in_formulas: frozenset[str] = frozenset()  # its children that activate no feature map, as in relu6(x + 3) / 6


_FOUND: ContextVar[dict[object, Any] | None] = ContextVar("findings", default=None)


def key(module: Block) -> object:
    """One class may be several blocks, by its children and by what its `m` repeats. Fusing takes away `bn`."""
    repeated = getattr(module._modules.get("m"), "_modules", {}).values()
    return type(module), frozenset(module._modules.keys() - {"bn"}), frozenset(map(type, repeated))


def probe_of(module: Block) -> ClassProbe:
    found = _FOUND.get()
    return (found and found.get(key(module))) or _NOTHING


def _current() -> dict[object, Any]:
    found = _FOUND.get()
    if found is None:
        raise RuntimeError("A class probe can only be recorded inside `probe_scope()`.")
    return found


def record(module: Block, finding: ClassProbe) -> None:
    _current()[key(module)] = finding


def _width_key(layer: Block, inputs: Sequence[int | None]) -> object:
    return key(layer), tuple(parameter.shape for parameter in layer.parameters()), tuple(inputs)


def record_width(layer: Block, inputs: Sequence[int | None], width: int) -> None:
    """Two layers that are alike in all that we see, and give other widths, leave both unknown."""
    found = _current()
    if found.setdefault(_width_key(layer, inputs), width) != width:
        found[_width_key(layer, inputs)] = None


def measured_width(layer: Block, inputs: Sequence[int | None]) -> int | None:
    found = _FOUND.get()
    return found.get(_width_key(layer, inputs)) if found else None


def known_name(module: Block) -> str:
    """The name of the stock class that it was shown to be, or else its own."""
    return kind.name if (kind := probe_of(module).kind) else class_name(module)


@contextmanager
def probe_scope() -> Iterator[None]:
    token = _FOUND.set(dict(_FOUND.get() or {}))
    try:
        yield
    finally:
        _FOUND.reset(token)


_NOTHING = ClassProbe()
