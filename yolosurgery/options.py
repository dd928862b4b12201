"""The rewrite options, as the command line and the Python API both take them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from yolosurgery.errors import RequestError

TARGETS = ("v4.0", "v5.0", "v6.0", "v6.1", "v6.2", "v7.0", "ultralytics")
DEFAULT_OPSET = 17
RUNTIMES = ("torch", "onnxruntime", "openvino")


@dataclass(frozen=True)
class Rewrite:
    """One line of the table below. `module` is the file in `rewrites/` whose `plan` does the work."""

    option: str
    forms: tuple[str, ...]  # empty if the option takes a value of the user's
    module: str
    if_absent: str  # what to say when no layer is of its kind
    must_match: bool = False  # whether that is an error
    lossy: bool = False


# In the order they are applied. Lossy ones come first, so that the exact ones are checked strictly against them.
REWRITES = (
    Rewrite("act", ("relu", "leaky", "hardswish"), "activation", "there is no activation to replace", lossy=True),
    Rewrite("c3", ("full-fresh",), "c3_fresh", "there is no C3 block left to rewrite", lossy=True),
    Rewrite("stem", ("conv", "focus", "conv7", "conv2-3"), "stem", "there is no stock stem", must_match=True),
    Rewrite("spp", ("sppf", "spp"), "spp", "there is no SPP or SPPF layer", must_match=True),
    Rewrite("spp", ("pool3",), "small_pools", "there is no max pool above 3×3"),
    Rewrite("upsample", ("deconv",), "upsample", "there is no Upsample layer left to rewrite"),
    Rewrite("c3", ("full",), "c3_full", "there is no C3 block left to rewrite"),
    Rewrite("classes", (), "classes", "there is no stock head", must_match=True),
    Rewrite("rename_class", (), "class_names", "there are no class names", must_match=True),
)


def forms_of(option: str) -> list[str]:
    rewrites = sorted((rewrite for rewrite in REWRITES if rewrite.option == option), key=lambda rewrite: rewrite.lossy)
    return [form for rewrite in rewrites for form in rewrite.forms]


def _listed(value: Any, option: str) -> list[Any]:
    if isinstance(value, str):
        items: list[Any] = [item.strip() for item in value.split(",") if item.strip()]
    else:
        items = list(value) if isinstance(value, Iterable) else [value]
    if not items:
        raise RequestError(f"{option} is empty. Give a comma-separated list, or leave it out.")
    return items


@dataclass(frozen=True)
class Request:
    stem: str | None = None
    c3: str | None = None
    layers: Sequence[int] | None = None
    spp: str | None = None
    upsample: str | None = None
    classes: Sequence[str | int] | None = None
    rename_class: Mapping[str, str] | None = None
    act: str | None = None
    slope: float | None = None
    target: str | None = None
    strip: bool = False
    allow_lossy: bool = False

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "Request":
        known = [entry.name for entry in fields(cls)]
        if unknown := sorted(options.keys() - set(known)):
            raise RequestError(f"There is no option {unknown[0]!r}. The options are {', '.join(known)}.")
        request = cls(**options)._normalised()
        request._check()
        asks_nothing = not request.rewrites() and request.target is None and not request.strip
        return replace(request, stem="conv") if asks_nothing else request

    def _normalised(self) -> "Request":
        layers = None if self.layers is None else _listed(self.layers, "--layers")
        if layers and not all(str(layer).isdecimal() for layer in layers):
            raise RequestError("--layers takes layer numbers, such as 2,4. `yolosurgery inspect` lists them.")
        if not isinstance(self.rename_class, Mapping | None):
            raise RequestError("rename_class takes a mapping from old names to new ones.")
        return replace(
            self,
            layers=layers and [int(layer) for layer in layers],
            classes=None if self.classes is None else _listed(self.classes, "--classes"),
            rename_class=self.rename_class or None,
        )

    def _check(self) -> None:
        choices = {**{rewrite.option: forms_of(rewrite.option) for rewrite in REWRITES}, "target": list(TARGETS)}
        for option, forms in choices.items():
            if forms and getattr(self, option) not in (None, *forms):
                raise RequestError(f"--{option} takes one of {', '.join(forms)}, not {getattr(self, option)!r}.")
        if self.layers and not self.c3:
            raise RequestError("--layers chooses which C3 blocks to rewrite. Add --c3, or leave it out.")
        if self.slope is not None and self.act != "leaky":
            raise RequestError("--slope is the slope of --act leaky. Add that, or leave it out.")
        if self.slope is not None and not (isinstance(self.slope, int | float) and 0 < self.slope < 1):
            raise RequestError("--slope must be between 0 and 1, such as 0.1 or 26/256.")
        for rewrite in self.rewrites():
            if rewrite.lossy and not self.allow_lossy:
                raise RequestError(
                    f"{self.label(rewrite)} changes what the model computes, and the result needs training. "
                    "Pass --allow-lossy if that is what you want."
                )

    def rewrites(self) -> list[Rewrite]:
        values = ((rewrite, getattr(self, rewrite.option)) for rewrite in REWRITES)
        return [r for r, value in values if value is not None and (not r.forms or value in r.forms)]

    def label(self, rewrite: Rewrite) -> str:
        flag = f"--{rewrite.option.replace('_', '-')}"
        return f"{flag} {getattr(self, rewrite.option)}" if rewrite.forms else flag
