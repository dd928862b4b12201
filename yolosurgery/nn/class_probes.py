"""The results of probing a live model's classes, which hold for the length of one command.

`model/probing.py` runs each class's own code and records here what it computes. Block recognition reads the results.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from yolosurgery.nn.block import Block, KindLike, class_name
from yolosurgery.nn.phases import STOCK_ORDER, PhaseOrder


@dataclass(frozen=True)
class ForkHead:
    """The probe result for a fork's head that keeps YOLOv5's anchors, training maps and rows of candidates."""

    classes_come_last: bool | None  # after its extra columns; None if its code treats both alike
    decodes_as_stock: bool  # whether its boxes and its objectness are stock's
    input_shapes: tuple[tuple[int, ...], ...]  # the shapes of the feature maps that it was probed with


@dataclass(frozen=True)
class ClassProbe:
    """The probe result for one class. The defaults say that nothing is known."""

    kind: KindLike | None = None  # the stock block whose forward it computes
    differs_from_stock: bool = False  # it has a stock block's name and state, and computes something else
    is_wired: bool = False  # it is a root that feeds each layer from its `f`, whatever else it does
    order: PhaseOrder = STOCK_ORDER  # in which a Focus stacks its pixel phases
    head: ForkHead | None = None
    activation_calls: frozenset[str] = frozenset()  # those that its own code calls as functions, such as "silu"
    formula_children: frozenset[str] = frozenset()  # its children that activate no feature map, as in relu6(x + 3) / 6


# A class, the names of its children, and the classes that its `m` repeats.
ClassKey = tuple[type, frozenset[str], frozenset[type]]
# A layer's class, the shapes of its parameters, and the channels of its inputs.
_LayerKey = tuple[ClassKey, tuple[torch.Size, ...], tuple[int | None, ...]]


@dataclass
class _ProbeResults:
    classes: dict[ClassKey, ClassProbe] = field(default_factory=dict)
    output_widths: dict[_LayerKey, int | None] = field(default_factory=dict)  # None where measurements disagree


_RESULTS: ContextVar[_ProbeResults | None] = ContextVar("probe_results", default=None)
_NOT_PROBED = ClassProbe()


@contextmanager
def probe_scope() -> Iterator[None]:
    """Keep the probe results that are recorded inside this block until it ends. Those of an outer scope still hold."""
    outer = _RESULTS.get() or _ProbeResults()
    token = _RESULTS.set(_ProbeResults(dict(outer.classes), dict(outer.output_widths)))
    try:
        yield
    finally:
        _RESULTS.reset(token)


def _results_in_scope() -> _ProbeResults:
    results = _RESULTS.get()
    if results is None:
        raise RuntimeError("A class probe can only be recorded inside `probe_scope()`.")
    return results


def class_key(module: Block) -> ClassKey:
    """Return the key under which modules share a probe result.

    One class may be several blocks, depending on its children and on what its `m` repeats. `bn` is left out, because
    fusing removes it.
    """
    repeats = getattr(module._modules.get("m"), "_modules", {}).values()
    child_names = module._modules.keys() - {"bn"}
    return type(module), frozenset(child_names), frozenset(map(type, repeats))


def record_probe(module: Block, probe: ClassProbe) -> None:
    """Record the probe result for a module's class."""
    _results_in_scope().classes[class_key(module)] = probe


def probe_of(module: Block) -> ClassProbe:
    """Return the probe result for a module's class, or an empty one if it was not probed."""
    results = _RESULTS.get()
    if results is None or not results.classes:
        return _NOT_PROBED
    return results.classes.get(class_key(module), _NOT_PROBED)


def stock_class_name(module: Block) -> str:
    """Return the name of the stock block that a probe showed the module to be, or else its own class name."""
    kind = probe_of(module).kind
    return kind.name if kind else class_name(module)


def _layer_key(layer: Block, input_widths: Sequence[int | None]) -> _LayerKey:
    shapes = tuple(parameter.shape for parameter in layer.parameters())
    return class_key(layer), shapes, tuple(input_widths)


def record_width(layer: Block, input_widths: Sequence[int | None], width: int) -> None:
    """Record a layer's output channels. If two layers that we cannot tell apart disagree, both become unknown."""
    output_widths = _results_in_scope().output_widths
    key = _layer_key(layer, input_widths)
    if output_widths.setdefault(key, width) != width:
        output_widths[key] = None


def measured_width(layer: Block, input_widths: Sequence[int | None]) -> int | None:
    """Return the output channels that such a layer gave for these inputs when it was probed, if known."""
    results = _RESULTS.get()
    if results is None or not results.output_widths:
        return None
    return results.output_widths.get(_layer_key(layer, input_widths))
