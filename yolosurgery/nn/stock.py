"""Recognising the blocks of stock YOLOv5.

A class name proves nothing: a module's class path, children and attributes must all fit a subclass of `Stock`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor, nn

from yolosurgery.errors import InputError
from yolosurgery.nn.block import (
    COMMON_MODULES,
    ULTRALYTICS_MODULES,
    Block,
    as_pair,
    class_name,
    class_path,
    is_count,
    layer_of_repeats,
)
from yolosurgery.nn.class_probes import probe_of, stock_class_name
from yolosurgery.nn.row_types import Dialect, PartBuilder, RowBody, RowWriter

Width = int | None  # a number of channels; None where a block that is not stock hides it
MapOrWidth = TypeVar("MapOrWidth", Tensor, Width)  # a feature map, or only its number of channels
PartCheck = Callable[[Any], bool]  # whether a child, tensor or attribute has a value that a stock block could have
Kind = type["Stock"]

NEVER = math.inf  # the number of a release that never comes
KINDS: list[Kind] = []  # every kind of block, in the order of definition

# Set from outside, by parsers, loaders and the thop profiler. None of them changes what a block computes.
_INCIDENTAL_ATTRIBUTES = {*vars(nn.Module()), "i", "f", "type", "np", "inplace", "total_ops", "total_params"}


class WidthError(InputError):
    """A block is given another number of channels than its weights take."""


class Stock:
    """A kind of stock block: how to recognise, run, size and build one, write its row, and which releases have it.

    Defining a subclass registers it, unless it passes `is_base=True`. An instance is a module seen as that kind, and
    forwards any attribute that it lacks: `self.cv1` is the module's. So a subclass's bare annotations, such as
    `cv1: ConvLike`, give the types of the module's attributes. MACs are counted by running `forward`.
    """

    # How it is recognised.
    name: ClassVar[str]  # of the block's class; the subclass's own name unless it sets this
    python_modules: ClassVar[Sequence[str]] = COMMON_MODULES + ULTRALYTICS_MODULES  # that it may be pickled under
    parts: ClassVar[Mapping[str, PartCheck]] = {}  # each child, tensor and attribute, with a check of its value
    optional_parts: ClassVar[Mapping[str, PartCheck]] = {}
    takes_list: ClassVar[bool | None] = False  # whether its input is a list of feature maps; None if it takes either
    is_root: ClassVar[bool] = False  # training scripts set what they like on a root, so its attributes are not checked

    # Its yaml row.
    has_row: ClassVar[bool] = True  # whether a yaml can name it; if so, it has `build` or `from_row`
    settings: ClassVar[Sequence[str]] = ()  # the attributes that its row decides
    scaled_since: ClassVar[float] = 0  # the first release whose parser adds its input's width, and scales its output's
    takes_count: ClassVar[bool] = False  # the row's number is an argument, in place of repeating the block
    row_follows_input: ClassVar[bool] = False  # its groups or its shortcut depend on the width of its input
    fixes_input: ClassVar[bool] = False  # narrowing its first input would make its row build other layers too

    # The releases that have it.
    since: ClassVar[float] = 4.0  # the first release that --target can write it for
    until: ClassVar[float] = NEVER  # the first that no longer has it
    experimental_until: ClassVar[float] = 0  # before this release, it is in models.experimental
    ultralytics_file: ClassVar[str | None] = "block"  # in ultralytics/nn/modules; None if that package lacks it
    same_as: ClassVar[str | None] = None  # a class with the same state and forward, which ultralytics has instead

    _expected_names: ClassVar[frozenset[str]]  # of all that its module may hold

    def __init_subclass__(cls, is_base: bool = False) -> None:
        cls.name = vars(cls).get("name", cls.__name__)
        cls._expected_names = frozenset({*_INCIDENTAL_ATTRIBUTES, *cls.parts, *cls.optional_parts})
        if not is_base:
            KINDS.append(cls)
            _kinds_by_path.cache_clear()

    def __init__(self, module: Block) -> None:
        self.module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    # Recognising it.

    @classmethod
    def class_paths(cls) -> list[tuple[str, str]]:
        """Return each module and name that its class may be pickled under."""
        return [(module, cls.name) for module in cls.python_modules]

    def is_consistent(self) -> bool:
        """Return whether the parts, each of which has passed its own check, belong together."""
        return True

    def extras(self) -> dict[str, Any]:
        """Return the children, tensors and attributes that the module holds beyond its kind's parts."""
        module = self.module
        expected = self._expected_names
        attributes = {} if self.is_root else vars(module)
        extras = {}
        for state in (attributes, module._parameters, module._buffers, module._modules):
            if not expected.issuperset(state):
                extras.update({name: value for name, value in state.items() if name not in expected})
        return extras

    def find_mismatch(self, is_probed: bool = False) -> str | None:
        """Return why the module's state is not of this kind, or None if it is.

        With `is_probed`, running its code decides what it is, so it may hold extras, as long as they have no weights.
        """
        module = self.module
        state = {**vars(module), **module._parameters, **module._buffers, **module._modules}
        unexpected = [name for name, value in self.extras().items() if not is_probed or _has_weights(value)]
        if unexpected:
            return f"it holds `{min(unexpected)}`, which a stock {self.name} does not"
        missing = self.parts.keys() - state.keys()
        if missing:
            return f"it lacks the `{min(missing)}` of a stock {self.name}"
        for name, check in (*self.parts.items(), *self.optional_parts.items()):
            if name in state and not check(state[name]):
                return f"its `{name}` is not that of a stock {self.name}"
        if not self.is_consistent():
            return f"its parts do not fit together as in a stock {self.name}"
        return None

    # Running and sizing it.

    def forward(self, x: Any) -> Any:
        """Compute the block's output.

        One that is written only with this module's three helpers for running, concatenating and adding also runs on
        widths. Any other needs its own `width`.
        """
        raise NotImplementedError

    def width(self, x: Any) -> Width:
        """Return the output's channels, given those of the input or inputs. Raises WidthError if they do not fit."""
        return self.forward(x)

    def input_width(self) -> Width:
        """Return the channels that it takes, if its weights fix them."""
        for child in self.children():
            block = as_stock(child)
            width = block.input_width() if block else None
            if width:
                return width
        return None

    def free_widths(self) -> list[list[Block | None]]:
        """Return, for each width that its row can set, the convolutions whose outputs keep in proportion to it.

        None stands for the block's input. Pruning may narrow only these widths.
        """
        return []

    def bottlenecks(self) -> nn.Sequential | None:
        """Return its `m`, if that is a Sequential whose length its row sets. Pruning may shorten it."""
        return None

    def label(self) -> str:
        """Return its name in a report, such as "Conv 3×3/2"."""
        return class_name(self.module)

    # Its yaml row.

    @classmethod
    def row_names(cls, dialect: Dialect) -> list[str]:
        """Return the names by which a row in this dialect asks for it."""
        return [cls.name]

    @classmethod
    def is_scaled(cls, release: float) -> bool:
        """Return whether this release's parser passes it the input's width, and scales its output width."""
        return release >= cls.scaled_since

    @classmethod
    def build(cls, make: PartBuilder, *arguments: Any, **named: Any) -> Block:
        """Build one block with uninitialised weights. Raises ValueError or TypeError on bad arguments.

        The arguments are those of YOLOv5's constructor, in its order and mostly by its names: `c1` and `c2` are the
        input and output channels, then `k` kernel, `s` stride, `p` padding, `g` groups, `d` dilation, `e` expansion.
        """
        raise NotImplementedError

    @classmethod
    def from_row(cls, make: PartBuilder, name: str, count: int, arguments: list[Any], widths: list[int]) -> Block:
        """Build the layer of a row, as YOLOv5's `parse_model` does.

        `name` is the row's module, `count` its number after `depth_multiple`, and `widths` its inputs' channels.
        """
        if cls.is_scaled(make.dialect.release):
            (input_width,) = widths
            arguments = [input_width, make.scaled_width(arguments[0]), *arguments[1:]]
        if cls.takes_count:
            return cls.build(make, *arguments[:2], count, *arguments[2:])
        return layer_of_repeats([cls.build(make, *arguments) for _ in range(max(count, 1))])

    def to_row(self, writer: RowWriter) -> RowBody:
        """Return the row that would build this block.

        By default that is the old row with the block's present width, which is enough for a kind that no rewrite makes.
        """
        old_row = writer.old_row
        width = self.width(None) if self.is_scaled(writer.builder.dialect.release) else None
        if not width:
            return old_row
        return old_row._replace(arguments=[writer.written_width(width), *old_row.arguments[1:]])

    def structure(self) -> object:
        """Return a comparable value for all that a row decides. Layers of equal structure take each other's tensors."""
        shapes = {name: parameter.shape for name, parameter in self._parameters.items() if parameter is not None}
        ignored = {"act", *self.extras()}  # no yaml can set a block's own activation
        children = {
            name: structure(child) for name, child in self._modules.items() if name not in ignored and child is not None
        }
        settings = [as_pair(vars(self.module).get(name)) for name in self.settings]
        return self.same_as or self.name, settings, shapes, children

    # The releases that have it.

    def in_yolov5(self) -> Kind:
        """Return the kind that it has in YOLOv5, even if it comes from a file made for ultralytics."""
        return type(self)

    def missing_from(self, release: float) -> str | None:
        """Return a name for what it needs and this release lacks, or None if the release can run it."""
        kind = self.in_yolov5()
        return None if kind.since <= release < kind.until else kind.name

    @classmethod
    def path_in(cls, release: float | None) -> tuple[str, str]:
        """Return the module and name of its class in a YOLOv5 release or, for None, in ultralytics."""
        if release is None:
            return f"ultralytics.nn.modules.{cls.ultralytics_file}", cls.same_as or cls.name
        module = "models.experimental" if release < cls.experimental_until else "models.common"
        return module, cls.name


def _has_weights(value: object) -> bool:
    if isinstance(value, nn.Module):
        return bool(value.state_dict())
    return isinstance(value, nn.Parameter)


# Checks for `Stock.parts`.


def is_a(*names: str) -> PartCheck:
    """Return a check for a module of one of these classes. Only the name is compared."""
    return lambda value: isinstance(value, nn.Module) and stock_class_name(value) in names


def is_sequence_of(*names: str) -> PartCheck:
    """Return a check for a non-empty Sequential or ModuleList that holds only modules of these classes."""
    is_container = is_a("Sequential", "ModuleList")
    is_member = is_a(*names)
    return lambda value: is_container(value) and len(value) > 0 and all(map(is_member, value))


def is_module(value: object) -> bool:
    """Accept any torch module."""
    return isinstance(value, nn.Module)


def is_anything(value: object) -> bool:
    """Accept any value."""
    return True


def is_flag(value: object) -> bool:
    """Accept a bool, or an int in its place."""
    return isinstance(value, int)


def is_small_count(value: object) -> bool:
    """Accept an int from 1 to 64, such as a number of levels or anchors."""
    return is_count(value, 1, 64)


# Recognition. A function that returns `Stock | str` gives the module as its kind, or the reason why it has none.


@cache
def _kinds_by_path() -> dict[tuple[str, str], list[Kind]]:
    kinds: dict[tuple[str, str], list[Kind]] = {}
    for kind in KINDS:
        for path in kind.class_paths():
            kinds.setdefault(path, []).append(kind)
    return kinds


def recognise_among(module: Block, kinds: Sequence[Kind], is_probed: bool = False) -> Stock | str:
    """Return the module as the first of these kinds that its state fits, or why it fits none.

    Its children are checked by name only. `is_probed` is as in `Stock.find_mismatch`.
    """
    reasons = []
    for kind in kinds:
        block = kind(module)
        try:
            reason = block.find_mismatch(is_probed)
        except (AttributeError, TypeError, ValueError, IndexError, ZeroDivisionError, RuntimeError):
            return "its state is incomplete"  # it comes from a file, and may be anything
        if reason is None:
            return block
        reasons.append(reason)
    if reasons:
        return reasons[0]
    if class_path(module)[0].startswith("torch."):
        return "it is one of torch's that no stock block uses"
    return "no stock release has this class"


def recognise_by_path(module: Block) -> Stock | str:
    """Recognise a module by its class path and state alone, whatever its code does."""
    reason = getattr(type(module), "why_not_stock", None)
    if reason:
        return reason
    return recognise_among(module, _kinds_by_path().get(class_path(module), ()))


def recognise_ignoring_hooks(module: Block) -> Stock | str:
    """Recognise a module by the probe of its class if there is one, and otherwise by its class path."""
    probe = probe_of(module)
    if probe.kind:
        return recognise_among(module, [cast(Kind, probe.kind)], is_probed=True)
    if probe.differs_from_stock:
        return "its code computes something else than stock's"
    return recognise_by_path(module)


def has_hooks(module: Block) -> bool:
    """Return whether the module has forward hooks, which may change what it computes."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def recognise(module: Block) -> Stock | str:
    """Return the module as the stock block that it is, or the reason why it is not stock."""
    return "it has forward hooks" if has_hooks(module) else recognise_ignoring_hooks(module)


def as_stock(module: Block) -> Stock | None:
    """Return the module as the stock block that it is, or None. Its children are checked by name only."""
    block = recognise(module)
    return block if isinstance(block, Stock) else None


def kind_of(module: Block) -> Kind | None:
    """Return the module's kind, or None if it is not stock. Its children are checked by name only."""
    block = recognise(module)
    return type(block) if isinstance(block, Stock) else None


def non_stock_parts(module: Block, ignore_activations: bool = False) -> Iterator[tuple[Block, str]]:
    """Yield the outermost modules, from this one down, that are not stock, each with the reason.

    With `ignore_activations`, a block's `act` may be anything.
    """
    block_or_reason = recognise(module)
    if isinstance(block_or_reason, str):
        yield module, block_or_reason
        return
    skipped = set(block_or_reason.extras())
    if ignore_activations:
        skipped.add("act")
    distinct_children = dict.fromkeys(child for name, child in module._modules.items() if name not in skipped)
    for child in distinct_children:
        if child is not None:
            yield from non_stock_parts(child, ignore_activations)


def fully_stock_kind(module: Block, ignore_activations: bool = False) -> Kind | None:
    """Return the module's kind if it and everything inside it are stock, and otherwise None."""
    if next(non_stock_parts(module, ignore_activations), None):
        return None
    return kind_of(module)


def structure(module: Block) -> object:
    """Return a comparable value for all that a row decides about a module. If it is not stock, that is its name."""
    block = as_stock(module)
    return block.structure() if block else class_name(module)


# Operations that take feature maps or their widths, so that one `forward` gives both.


def run_through(x: Any, *modules: Block) -> Any:
    """Run a feature map, or its width, through these modules in turn."""
    for module in modules:
        x = module(x) if isinstance(x, Tensor) else _width_after(module, x)
    return x


def _width_after(module: Block, widths: Width | list[Width]) -> Width:
    block = as_stock(module)
    if block is None:
        return None
    if block.takes_list not in (None, isinstance(widths, list)):
        raise WidthError("takes a list of inputs" if block.takes_list else "takes one input, not a list")
    return block.width(widths)


def concat_maps(*parts: Any) -> Any:
    """Concatenate feature maps along their channels, or return the width that this would give."""
    if isinstance(parts[0], Tensor):
        return torch.cat(parts, 1)
    return None if None in parts else sum(parts)


def add_maps(*parts: Any) -> Any:
    """Add feature maps, or return the width that this would give. Raises WidthError if known widths differ."""
    if isinstance(parts[0], Tensor):
        return sum(parts[1:], parts[0])
    known_widths = sorted({width for width in parts if width})
    if len(set(known_widths) - {1}) > 1:  # one channel broadcasts
        raise WidthError(f"adds {known_widths[-2]} channels to {known_widths[-1]}")
    return max(known_widths, default=None)
