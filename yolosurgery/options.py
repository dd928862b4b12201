"""The rewrite options, as the command line and the Python API both take them."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict, TypeVar, get_args

from yolosurgery.errors import RequestError

StemForm = Literal["conv", "focus", "conv7", "conv2-3"]
C3Form = Literal["full", "full-fresh"]
SppForm = Literal["sppf", "spp", "pool3"]
UpsampleForm = Literal["deconv"]
ActForm = Literal["relu", "leaky", "hardswish"]
Target = Literal["v4.0", "v5.0", "v6.0", "v6.1", "v6.2", "v7.0", "ultralytics"]
Runtime = Literal["torch", "onnxruntime", "openvino"]
DEFAULT_OPSET = 17

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Options(TypedDict, total=False):
    """As a caller gives them."""

    stem: StemForm | None
    c3: C3Form | None
    layers: Iterable[int] | int | str | None
    spp: SppForm | None
    upsample: UpsampleForm | None
    classes: Iterable[str | int] | int | None
    rename_class: Mapping[str, str] | None
    act: ActForm | None
    slope: float | None
    allow_lossy: bool


class FileOptions(Options, total=False):
    target: Target | None
    strip: bool


def forms_of(option: str) -> list[str]:
    """The words that an option takes. Empty if it takes a value of the user's."""
    choices = get_args(FileOptions.__annotations__[option])
    return [form for choice in choices for form in get_args(choice) if type(form) is str]


def showing(options: type) -> Callable[[_Function], _Function]:
    """Spell out a function's `**options` for help() and notebooks, which do not read Unpack."""

    def decorate(function: _Function) -> _Function:
        own = inspect.signature(function)
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=getattr(Request, name), annotation=hint)
            for name, hint in options.__annotations__.items()
        ]
        vars(function)["__signature__"] = own.replace(parameters=[*list(own.parameters.values())[:-1], *added])
        return function

    return decorate


def _listed(value: object, option: str) -> list[Any]:
    if isinstance(value, str):
        items: list[Any] = [item.strip() for item in value.split(",") if item.strip()]
    else:
        items = list(value) if isinstance(value, Iterable) else [value]
    if not items:
        raise RequestError(f"{option} is empty. Give a comma-separated list, or leave it out.")
    return items


@dataclass(frozen=True)
class Request:
    """The options once they are checked."""

    stem: StemForm | None = None
    c3: C3Form | None = None
    layers: Sequence[int] | None = None
    spp: SppForm | None = None
    upsample: UpsampleForm | None = None
    classes: Sequence[str | int] | None = None
    rename_class: Mapping[str, str] | None = None
    act: ActForm | None = None
    slope: float | None = None
    target: Target | None = None
    strip: bool = False
    allow_lossy: bool = False

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "Request":
        known = list(cls.__annotations__)
        if unknown := sorted(options.keys() - set(known)):
            raise RequestError(f"There is no option {unknown[0]!r}. The options are {', '.join(known)}.")
        request = cls(**options)._normalised()
        request._check()
        return replace(request, stem="conv") if request == cls(allow_lossy=request.allow_lossy) else request

    def _normalised(self) -> "Request":
        layers = None if self.layers is None else _listed(self.layers, "--layers")
        if layers and not all(str(layer).isdecimal() for layer in layers):
            raise RequestError("--layers takes layer numbers, such as 2,4. `yolosurgery inspect` lists them.")
        if not isinstance(self.rename_class, Mapping | None):
            raise RequestError("rename_class takes a mapping from old names to new ones.")
        classes = None if self.classes is None else _listed(self.classes, "--classes")
        layers, renames = layers and list(map(int, layers)), self.rename_class or None
        return replace(self, layers=layers, classes=classes, rename_class=renames, strip=bool(self.strip))

    def _check(self) -> None:
        for option, value in vars(self).items():
            if (forms := forms_of(option)) and value not in (None, *forms):
                raise RequestError(f"--{option} takes one of {', '.join(forms)}, not {value!r}.")
        if self.layers and not self.c3:
            raise RequestError("--layers chooses which C3 blocks to rewrite. Add --c3, or leave it out.")
        if self.slope is not None and self.act != "leaky":
            raise RequestError("--slope is the slope of --act leaky. Add that, or leave it out.")
        if self.slope is not None and not (isinstance(self.slope, int | float) and 0 < self.slope < 1):
            raise RequestError("--slope must be between 0 and 1, such as 0.1 or 26/256.")
