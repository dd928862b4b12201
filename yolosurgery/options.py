"""The rewrite options, as the command line and the Python API both take them."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, TypedDict, TypeVar, get_args

from yolosurgery.errors import RequestError
from yolosurgery.safety.files import PathLike

StemForm = Literal["conv", "focus", "conv7", "conv2-3"]
C3Form = Literal["full", "full-fresh"]
SppForm = Literal["sppf", "spp", "pool3"]
UpsampleForm = Literal["deconv"]
ActForm = Literal["relu", "relu6", "leaky", "hardswish"]
Target = Literal["v4.0", "v5.0", "v6.0", "v6.1", "v6.2", "v7.0", "ultralytics"]
Runtime = Literal["torch", "onnxruntime", "openvino", "litert", "ncnn"]
Toolchain = Literal["onnxruntime", "opencv", "openvino", "ncnn", "rknn", "litert"]
SharedClasses = Literal["join", "first", "separate"]
InputWord = Literal["bgr", "0-255", "gray", "nhwc", "uint8"]
Words = str | Iterable[str]  # comma-separated, or one by one
DEFAULT_OPSET = 17
DEFAULT_STEPS, DEFAULT_BATCH = 2000, 8
UserRewrite = Callable[[Any], Any]  # from a Site to an Edit, a Refusal or None
Progress = Callable[[int, int], None]  # what is done, and of how much
StageProgress = Callable[[int, int, str], None]  # the same within one stage, and a few words on that stage

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Options(TypedDict, total=False):
    """As a caller gives them."""

    stem: StemForm | None
    c3: C3Form | None
    layers: Iterable[int] | int | str | None
    spp: SppForm | None
    upsample: UpsampleForm | None
    classes: Iterable[str | int] | int | None
    add_classes: Words | None
    rename_class: Mapping[str, str] | None
    strides: Iterable[int] | int | str | None
    channels: int | None
    cfg: PathLike | Mapping[str, Any] | None
    rewrites: Iterable[UserRewrite] | UserRewrite | None
    lossy_rewrites: Iterable[UserRewrite] | UserRewrite | None
    act: ActForm | None
    slope: float | None
    prune: float | None
    allow_lossy: bool
    recover: PathLike | Sequence[PathLike] | None
    steps: int | None
    batch: int | None
    imgsz: int | tuple[int, int] | None
    device: str | int | None
    seed: int | None
    data: PathLike | None
    max_map_drop: float | None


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
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=getattr(RewriteOptions(), name, None), annotation=hint
            )
            for name, hint in options.__annotations__.items()
        ]
        vars(function)["__signature__"] = own.replace(parameters=[*list(own.parameters.values())[:-1], *added])
        return function

    return decorate


def comma_separated(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _listed(value: object, option: str) -> list[Any]:
    if isinstance(value, str):
        items: list[Any] = comma_separated(value)
    else:
        items = list(value) if isinstance(value, Iterable) else [value]
    if not items:
        raise RequestError(f"{option} is empty. Give a comma-separated list, or leave it out.")
    return items


def layer_numbers(given: object, option: str) -> list[int] | None:
    layers = None if given is None else _listed(given, option)
    if layers and not all(str(layer).isdecimal() for layer in layers):
        raise RequestError(f"{option} takes layer numbers, such as 2,4. `yolosurgery inspect` lists them.")
    return layers and list(map(int, layers))


def _strides(given: object) -> list[int] | None:
    listed = None if given is None else _listed(given.tolist() if hasattr(given, "tolist") else given, "--strides")
    texts = [str(stride).removesuffix(".0") for stride in listed or ()]
    if not all(text.isdecimal() and len(text) < 6 for text in texts):
        raise RequestError("--strides takes the strides of the levels to keep, such as 8,16.")
    return listed and list(map(int, texts))


def _new_names(given: object) -> list[str] | None:
    names = None if given is None else _listed(given, "--add-classes")
    if names and not all(isinstance(name, str) and name.strip() for name in names):
        raise RequestError("--add-classes takes the names of the new classes, such as drone,kite.")
    return names


def check_map_drop(drop: object) -> None:
    """Refuse a --max-map-drop that is no number, or that no model could exceed."""
    if drop is None or (isinstance(drop, Real) and 0 <= float(drop) < 1):
        return
    points = float(drop) if isinstance(drop, Real) and 1 <= float(drop) < 100 else 5.0
    raise RequestError(
        "--max-map-drop is a difference in mAP, which runs from 0 to 1, so it must be at least 0 and below 1. "
        f"For {points:g} {'point' if points == 1 else 'points'}, write {points / 100:g}."
    )


def _functions(given: Any, keyword: str) -> tuple[UserRewrite, ...]:
    functions = () if given is None else tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(map(callable, functions)):
        raise RequestError(f"`{keyword}` takes functions from a Site to an Edit or None.")
    return functions


@dataclass(frozen=True)
class PixelFormat:
    """--input: how a graph's images differ from float RGB in 0..1 with channels first."""

    words: tuple[str, ...] = ()

    @classmethod
    def parse(cls, given: Words | None) -> "PixelFormat":
        known = get_args(InputWord)
        words = set() if given is None else {str(word).lower() for word in _listed(given, "--input")}
        if unknown := sorted(words.difference(known)):
            raise RequestError(f"--input takes any of {', '.join(known)}, not {unknown[0]!r}.")
        if {"bgr", "gray"} <= words:
            raise RequestError("A gray image has no order of colours. Give --input only one of bgr and gray.")
        return cls(tuple(word for word in known if word in words or (word == "0-255" and "uint8" in words)))

    def __contains__(self, word: InputWord) -> bool:
        return word in self.words

    def channels_for(self, model_channels: int) -> int:
        return 1 if "gray" in self else model_channels

    def __bool__(self) -> bool:
        return bool(self.words)

    def __str__(self) -> str:
        return ",".join(self.words)


@dataclass(frozen=True)
class Recover:
    """--recover, and the options that belong to it."""

    sources: Sequence[PathLike]
    steps: int = DEFAULT_STEPS
    batch: int = DEFAULT_BATCH
    imgsz: int | tuple[int, int] | None = None
    device: str | int | None = None
    seed: int = 0
    data: PathLike | None = None
    max_map_drop: float | None = None

    @classmethod
    def parse(cls, sources: Any, options: Mapping[str, Any]) -> "Recover | None":
        given = {name: value for name, value in options.items() if value is not None}
        if sources is None and given:
            raise RequestError(f"--{min(given).replace('_', '-')} belongs to --recover. Add that, or leave it out.")
        if sources is None:
            return None
        listed = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]
        if not listed or not all(isinstance(source, str | os.PathLike) and str(source) for source in listed):
            raise RequestError("--recover takes photos: a folder, a quoted glob, a list of them, or a data yaml.")
        wanted = cls(listed, **given)
        for name, least, most in (("steps", 0, 10**7), ("batch", 1, 4096), ("seed", 0, 2**32 - 1)):
            if type(value := getattr(wanted, name)) is not int or not least <= value <= most:
                raise RequestError(f"--{name} takes a whole number from {least} to {most:,}.")
        check_map_drop(wanted.max_map_drop)
        if wanted.max_map_drop is not None and wanted.data is None:
            raise RequestError("--max-map-drop needs labels to measure mAP on. Add --data.")
        return wanted


@dataclass(frozen=True)
class RewriteOptions:
    """The options once they are checked."""

    stem: StemForm | None = None
    c3: C3Form | None = None
    layers: Sequence[int] | None = None
    spp: SppForm | None = None
    upsample: UpsampleForm | None = None
    classes: str | Sequence[str | int] | None = None  # a text is split once the names are known
    add_classes: Sequence[str] | None = None
    rename_class: Mapping[str, str] | None = None
    strides: Sequence[int] | None = None
    channels: int | None = None
    cfg: PathLike | Mapping[str, Any] | None = None
    rewrites: Sequence[UserRewrite] = ()
    lossy_rewrites: Sequence[UserRewrite] = ()
    act: ActForm | None = None
    slope: float | None = None
    target: Target | None = None
    strip: bool = False
    prune: float | None = None
    allow_lossy: bool = False
    recover: Recover | None = None

    @classmethod
    def parse(cls, options: Mapping[str, Any], by_default: StemForm | None = "conv") -> "RewriteOptions":
        known = list(FileOptions.__annotations__)
        if unknown := sorted(options.keys() - set(known)):
            raise RequestError(f"There is no option {unknown[0]!r}. The options are {', '.join(known)}.")
        own = {name: value for name, value in options.items() if name in cls.__annotations__}
        recover = Recover.parse(
            own.pop("recover", None), {name: options[name] for name in options.keys() - cls.__annotations__.keys()}
        )
        request = cls(**own, recover=recover)._normalised()
        request.check()
        is_bare = request == cls(allow_lossy=request.allow_lossy)
        has_own = options.get("rewrites") is not None or options.get("lossy_rewrites") is not None
        return replace(request, stem=by_default) if is_bare and not has_own else request

    @property
    def imgsz(self) -> int | tuple[int, int] | None:
        return self.recover.imgsz if self.recover else None

    def _normalised(self) -> "RewriteOptions":
        layers = layer_numbers(self.layers, "--layers")
        if not isinstance(self.rename_class, Mapping | None):
            raise RequestError("rename_class takes a mapping from old names to new ones.")
        listed = None if self.classes is None else _listed(self.classes, "--classes")
        classes = self.classes if isinstance(self.classes, str) else listed
        renames = dict(self.rename_class) if self.rename_class else None
        return replace(
            self,
            layers=layers,
            classes=classes,
            add_classes=_new_names(self.add_classes),
            rename_class=renames,
            strides=_strides(self.strides),
            rewrites=_functions(self.rewrites, "rewrites"),
            lossy_rewrites=_functions(self.lossy_rewrites, "lossy_rewrites"),
            strip=bool(self.strip),
        )

    @property
    def structural(self) -> list[str]:
        """The options given that change layers, as a model yaml can."""
        names = ("stem", "c3", "spp", "upsample", "act", "prune", "strides")
        own = [f"`{name}`" for name in ("rewrites", "lossy_rewrites") if getattr(self, name)]
        return [*(f"--{name}" for name in names if getattr(self, name)), *own]

    def check(self) -> None:
        for option, value in vars(self).items():
            if (forms := forms_of(option)) and value not in (None, *forms):
                raise RequestError(f"--{option} takes one of {', '.join(forms)}, not {value!r}.")
        if self.layers and not (self.c3 or self.act):
            raise RequestError("--layers limits --c3 and --act to some layers. Add one of those, or leave it out.")
        if self.channels is not None and not (type(self.channels) is int and 1 <= self.channels <= 4096):
            raise RequestError("--channels takes the number of the images' channels, from 1 to 4,096.")
        if self.channels and self.recover:
            raise RequestError(
                "--recover shows both models the same photos. Convert with --channels in a run of its own."
            )
        if not isinstance(self.cfg, str | os.PathLike | Mapping | None) or self.cfg in ("", {}):
            raise RequestError("--cfg takes a model yaml.")
        if self.prune is not None and not (isinstance(self.prune, int | float) and 0 < self.prune < 1):
            raise RequestError("--prune is the share of the multiply-adds to remove, from 0 to 1. For 35%, write 0.35.")
        if self.slope is not None and self.act != "leaky":
            raise RequestError("--slope is the slope of --act leaky. Add that, or leave it out.")
        if self.slope is not None and not (isinstance(self.slope, int | float) and 0 < self.slope < 1):
            raise RequestError("--slope must be between 0 and 1, such as 0.1 or 26/256.")
