"""Which modules are stock YOLOv5. A class name proves nothing: path, children and attributes must all fit."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from yolosurgery.errors import InputError
from yolosurgery.nn.block import COMMON, ULTRALYTICS, Block, class_name, class_path, is_count, pair, repeated
from yolosurgery.nn.class_probes import known_name, probe_of

if TYPE_CHECKING:
    from yolosurgery.nn.rows import Builder, Dialect, Speller

Width = int | None  # channels; None where a block that is not stock hides them
Flow = TypeVar("Flow", Tensor, Width)
Test = Callable[[Any], bool]
Kind = type["Stock"]

NEVER = math.inf  # as a release's number
KINDS: list[Kind] = []
# Set from outside, by parsers, loaders and the thop profiler. None of them changes what a block computes.
_INCIDENTAL = {*vars(nn.Module()), "i", "f", "type", "np", "inplace", "total_ops", "total_params"}


class WidthError(InputError):
    """A block is given another number of channels than its weights take."""


class Stock:
    """A kind of block. Each subclass says how to recognise, run, size, build and spell one, and who has it.

    An instance is a module seen as that kind, and hands on any attribute that it lacks: `self.cv1` is the module's.
    Multiply-adds are counted by running `forward`.
    """

    name: ClassVar[str]  # of the class; the subclass's own unless it says otherwise
    homes: ClassVar[Sequence[str]] = COMMON + ULTRALYTICS  # the Python modules that the class may be pickled under
    parts: ClassVar[Mapping[str, Test]] = {}  # each child, tensor and attribute, with a test of its value
    optional: ClassVar[Mapping[str, Test]] = {}
    settings: ClassVar[Sequence[str]] = ()  # the attributes that its yaml row decides
    takes_list: ClassVar[bool | None] = False  # of inputs; None if it takes either
    is_root: ClassVar[bool] = False  # training scripts hang what they like on a root, so its attributes are free

    has_row: ClassVar[bool] = True  # whether a yaml can name it; if so, it has `build`
    scaled_from: ClassVar[float] = 0  # the release from which its row gets the input's width, and a scaled output width
    takes_count: ClassVar[bool] = False  # the row's number is an argument, in place of repeating the block
    row_follows_input: ClassVar[bool] = False  # its groups or its shortcut depend on the width of its input
    fixes_input: ClassVar[bool] = False  # narrowing its first input would make its row build other layers too

    since: ClassVar[float] = 4.0  # the first release that --target can write it for
    until: ClassVar[float] = NEVER  # the first that no longer has it
    experimental_until: ClassVar[float] = 0  # before this release, it is in models.experimental
    ultralytics_file: ClassVar[str | None] = "block"  # None if that package lacks it
    same_as: ClassVar[str | None] = None  # a class with the same state and forward, which ultralytics has instead

    def __init_subclass__(cls, is_base: bool = False) -> None:
        cls.name = vars(cls).get("name", cls.__name__)
        if not is_base:
            KINDS.append(cls)
            _kinds_by_path.cache_clear()

    def __init__(self, module: Block) -> None:
        self.module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def fits(self) -> bool:
        """Whether the parts, each of which has passed its own test, belong together."""
        return True

    def forward(self, x: Any) -> Any:
        """If written with `through`, `stacked` and `added` alone, it runs on widths too."""
        raise NotImplementedError

    def width(self, x: Any) -> Width:
        """`forward` on channel counts in place of tensors. Raises WidthError."""
        return self.forward(x)

    def input_width(self) -> Width:
        """The channels that it takes, if its weights fix them."""
        widths = (block.input_width() for child in self.children() if (block := as_stock(child)))
        return next(filter(None, widths), None)

    def free_widths(self) -> list[list[Block | None]]:
        """For each width that its row can set, the convolutions that keep in proportion to it. None is its input."""
        return []

    def label(self) -> str:
        return class_name(self.module)

    @classmethod
    def build(cls, make: "Builder", *arguments: Any, **named: Any) -> Block:
        """With YOLOv5's order of arguments, and weights left empty. Raises ValueError or TypeError on bad ones."""
        raise NotImplementedError

    @classmethod
    def row_names(cls, dialect: "Dialect") -> list[str]:
        return [cls.name]

    @classmethod
    def is_scaled(cls, release: float) -> bool:
        return release >= cls.scaled_from

    @classmethod
    def from_row(cls, make: "Builder", name: str, count: int, arguments: list[Any], widths: list[int]) -> Block:
        if cls.is_scaled(make.dialect.release):
            (width,) = widths
            arguments = [width, make.scaled_width(arguments[0]), *arguments[1:]]
        if cls.takes_count:
            return cls.build(make, *arguments[:2], count, *arguments[2:])
        return repeated([cls.build(make, *arguments) for _ in range(max(count, 1))])

    def spell(self, write: "Speller") -> tuple[int, str, list[Any]]:
        """A row's number, module and arguments. A kind that no rewrite makes keeps its row, but for the width."""
        count, name, arguments = write.former
        width = self.width(None) if self.is_scaled(write.make.dialect.release) else None
        return count, name, [write.width(width), *arguments[1:]] if width else arguments

    def structure(self) -> object:
        """What a yaml row decides. Two layers with equal structure take each other's tensors."""
        shapes = {key: value.shape for key, value in self._parameters.items() if value is not None}
        # No yaml can set a block's own activation.
        parts = {key: part for key, part in self._modules.items() if key not in ("act", *self.extras())}
        children = {key: structure(part) for key, part in parts.items() if part is not None}
        return self.same_as or self.name, [pair(vars(self.module).get(key)) for key in self.settings], shapes, children

    def in_yolov5(self) -> Kind:
        """The kind that it has in YOLOv5, even in a file made for ultralytics."""
        return type(self)

    def missing_from(self, release: float) -> str | None:
        """What it needs that the release lacks."""
        kind = self.in_yolov5()
        return None if kind.since <= release < kind.until else kind.name

    @classmethod
    def path_in(cls, release: float | None) -> tuple[str, str]:
        """Of its class, in a YOLOv5 release or, for None, in ultralytics."""
        if release is None:
            return f"ultralytics.nn.modules.{cls.ultralytics_file}", cls.same_as or cls.name
        return "models.experimental" if release < cls.experimental_until else "models.common", cls.name

    @classmethod
    def paths(cls) -> list[tuple[str, str]]:
        return [(home, cls.name) for home in cls.homes]

    def extras(self) -> dict[str, Any]:
        """What it holds beyond its kind's parts."""
        module = self.module
        state = {**({} if self.is_root else vars(module)), **module._parameters, **module._buffers, **module._modules}
        return {name: state[name] for name in state.keys() - _INCIDENTAL - self.parts.keys() - self.optional.keys()}

    def misfit(self, by_its_code: bool = False) -> str | None:
        """Where its own code decides, it may hold anything more that is not learned."""
        module = self.module
        state = {**vars(module), **module._parameters, **module._buffers, **module._modules}
        if extra := [name for name, value in self.extras().items() if not by_its_code or _is_learned(value)]:
            return f"it holds `{min(extra)}`, which a stock {self.name} does not"
        if missing := self.parts.keys() - state.keys():
            return f"it lacks the `{min(missing)}` of a stock {self.name}"
        for name, test in (*self.parts.items(), *self.optional.items()):
            if name in state and not test(state[name]):
                return f"its `{name}` is not that of a stock {self.name}"
        return None if self.fits() else f"its parts do not fit together as in a stock {self.name}"


def _is_learned(value: object) -> bool:
    return bool(value.state_dict()) if isinstance(value, nn.Module) else isinstance(value, nn.Parameter)


def a(*names: str) -> Test:
    return lambda value: isinstance(value, nn.Module) and known_name(value) in names


def any_module(value: object) -> bool:
    return isinstance(value, nn.Module)


def run_of(*names: str) -> Test:
    return lambda value: a("Sequential", "ModuleList")(value) and len(value) > 0 and all(map(a(*names), value))


def anything(value: object) -> bool:
    return True


def flag(value: object) -> bool:
    return isinstance(value, int)


def small(value: object) -> bool:
    return is_count(value, 1, 64)


@cache
def _kinds_by_path() -> dict[tuple[str, str], list[Kind]]:
    found: dict[tuple[str, str], list[Kind]] = {}
    for kind in KINDS:
        for path in kind.paths():
            found.setdefault(path, []).append(kind)
    return found


def as_one_of(module: Block, kinds: Sequence[Kind], by_its_code: bool = False) -> Stock | str:
    """The module as the first kind that its state fits, or why it fits none. Its children are judged by name only."""
    reasons = []
    for kind in kinds:
        block = kind(module)
        try:
            reason = block.misfit(by_its_code)
        except (AttributeError, TypeError, ValueError, IndexError, ZeroDivisionError, RuntimeError):
            return "its state is incomplete"  # it comes from a file, and may be anything
        if reason is None:
            return block
        reasons.append(reason)
    return reasons[0] if reasons else _unknown_class(module)


def _unknown_class(module: Block) -> str:
    is_torchs = class_path(module)[0].startswith("torch.")
    return "it is one of torch's that no stock block uses" if is_torchs else "no stock release has this class"


def by_path(module: Block) -> Stock | str:
    """As its class's name and its state promise, whatever its code does."""
    return getattr(type(module), "why_not_stock", None) or as_one_of(
        module, _kinds_by_path().get(class_path(module), ())
    )


def recognise_state(module: Block) -> Stock | str:
    finding = probe_of(module)
    if finding.kind:
        return as_one_of(module, [finding.kind], by_its_code=True)
    return "its code computes something else than stock's" if finding.differs else by_path(module)


def has_hooks(module: Block) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def recognise(module: Block) -> Stock | str:
    return "it has forward hooks" if has_hooks(module) else recognise_state(module)


def as_stock(module: Block) -> Stock | None:
    return found if isinstance(found := recognise(module), Stock) else None


def kind_of(module: Block) -> Kind | None:
    return type(found) if isinstance(found := recognise(module), Stock) else None


def foreign_parts(module: Block, but_activations: bool = False) -> Iterator[tuple[Block, str]]:
    """The outermost modules, from this one down, that are not stock, each with the reason."""
    if isinstance(found := recognise(module), str):
        yield module, found
        return
    passed_over = {*found.extras(), *(["act"] if but_activations else [])}
    for child in dict.fromkeys(part for name, part in module._modules.items() if name not in passed_over):
        yield from foreign_parts(child, but_activations) if child is not None else ()


def stock_kind(module: Block, but_activations: bool = False) -> Kind | None:
    """The module's kind, if it and everything inside it are stock."""
    return None if next(foreign_parts(module, but_activations), None) else kind_of(module)


def structure(module: Block) -> object:
    block = as_stock(module)
    return block.structure() if block else class_name(module)


def through(x: Any, *modules: Block) -> Any:
    """A feature map, or its width, after these modules in turn."""
    for module in modules:
        if isinstance(x, Tensor):
            x = module(x)
        elif (block := as_stock(module)) and block.takes_list not in (None, isinstance(x, list)):
            raise WidthError("takes a list of inputs" if block.takes_list else "takes one input, not a list")
        else:
            x = block and block.width(x)
    return x


def stacked(*parts: Any) -> Any:
    if isinstance(parts[0], Tensor):
        return torch.cat(parts, 1)
    return None if None in parts else sum(parts)


def added(*parts: Any) -> Any:
    if isinstance(parts[0], Tensor):
        return sum(parts[1:], parts[0])
    known = sorted(set(filter(None, parts)))
    if len(set(known) - {1}) > 1:  # one channel broadcasts
        raise WidthError(f"adds {known[-2]} channels to {known[-1]}")
    return max(known, default=None)
