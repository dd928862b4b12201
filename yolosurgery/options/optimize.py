"""The options of `optimize`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.options import parsers, shared
from yolosurgery.options.declaration import Parsed, option
from yolosurgery.options.export import ExportOptions
from yolosurgery.options.shared import ImageSizeOption, ImageSources
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike

Lever = Literal["size", "shape", "rewrites", "int8", "levels", "relu", "channels", "bottlenecks"]
CostFunction = Callable[[Path], float | None]

_TRAINED_LEVERS = ("relu", "channels", "bottlenecks")
_GROUPS = {"prune": ("channels", "bottlenecks"), "training": _TRAINED_LEVERS}
# These describe the search here, and are not passed on to each export.
_NOT_FOR_EXPORT = ("images", "data", "max_map_drop", "report", "imgsz", "int8", "float_layers")

_GOAL = "Goal"
_SEARCH = "Search"


def _parse_levers(value: object, name: str) -> frozenset[str]:
    levers: set[str] = set()
    for word in parsers.parse_list(value, name):
        if word not in (*get_args(Lever), *_GROUPS):
            raise RequestError(f"{name} takes any of {', '.join([*get_args(Lever), *_GROUPS])}, not {word!r}.")
        levers.update(_GROUPS.get(word, [word]))
    return frozenset(levers)


def _parse_cost(value: object, name: str) -> object:
    if not callable(value):
        raise RequestError(f"{name} takes a function from a candidate's path to its time, or to any other cost.")
    return value


@dataclass(kw_only=True)
class OptimizeOptions(ExportOptions):
    """The arguments of `optimize`. Those that it shares with `export` hold for every candidate."""

    speedup: float | None = option(
        None,
        "Choose the most accurate model that is X times as fast as the fp32 export at the trained size.",
        section=_GOAL,
        metavar="X",
        repeated="error",
        parse=parsers.number_above(1, "must be above 1. For twice as fast, write 2."),
    )
    max_map_drop: float | None = shared.max_map_drop(
        help="Choose the fastest model that loses at most this much mAP50 and mAP50-95. Write 0.02 for two points.",
        section=_GOAL,
        repeated="error",
        needs=None,
    )
    images: ImageSources | None = shared.images(
        "Photos like those that the model will see, about 800 if you can. They need no labels. Give a folder, a quoted "
        "glob or a .txt list.",
        section=_GOAL,
        shown_default="the training images of --data",
    )
    data: PathLike | None = shared.data(
        "Measure real mAP on this data set's validation images. Without it, accuracy is estimated.", section=_GOAL
    )

    minutes: float = option(
        10,
        "The time limit for the search, in minutes.",
        section=_SEARCH,
        metavar="N",
        parse=parsers.number_above(0, "takes a positive number."),
    )
    without: Parsed[str | Iterable[str] | None, frozenset[str]] = option(
        frozenset(),
        f"Do not try these: {', '.join(get_args(Lever))}. size is a smaller square input, and shape is a rectangular "
        "one. prune stands for the last two, and training for the last three.",
        section=_SEARCH,
        metavar="LEVERS",
        shown_default="none",
        repeated="join",
        parse=_parse_levers,
    )
    imgsz: ImageSizeOption = shared.imgsz(
        help="Fix the input size of every candidate, or its height and width.",
        section=_SEARCH,
        shown_default="any size",
    )
    int8: bool = option(False, "Quantise every candidate to INT8.", section=_SEARCH)
    trained_imgsz: int | None = option(
        None,
        "The size that the model was trained at. The baseline runs at this size.",
        section=_SEARCH,
        metavar="SIZE",
        shown_default="what the model records, or else --imgsz, or 640",
        parse=parsers.integer_in(1, parsers.MAX_IMAGE_SIZE),
    )
    threads: int | None = option(
        None,
        "Time the candidates on this many threads.",
        section=_SEARCH,
        metavar="N",
        shown_default="as many as torch uses",
        parse=parsers.integer_in(1, 1024),
    )
    device: str | int | None = shared.device(
        None,
        help="Train on this device: cpu, cuda, cuda:N or mps. Candidates are timed on the CPU.",
        section=_SEARCH,
        shown_default="cuda if there is one",
    )
    seed: int = shared.seed(section=_SEARCH)
    report: PathLike | None = option(None, "Also write an HTML page that plots the candidates.", metavar="OUT.html")
    cost: CostFunction | None = option(None, None, parse=_parse_cost)

    def check(self) -> None:
        super().check()
        if not files.is_path(self.model):
            raise RequestError("optimize takes a checkpoint's path. Save the model first, with yolosurgery.save.")
        if self.speedup is None and self.max_map_drop is None:
            raise RequestError(f"optimize needs a goal. Add {flag('--speedup', 2)} or {flag('--max-map-drop', 0.02)}.")
        if self.images is None and self.data is None:
            raise RequestError(
                f"optimize measures accuracy on your photos. Add {flag('--images')} with a few hundred, which need no "
                f"labels, or {flag('--data')}."
            )
        if self.int8 and "int8" in self.without:
            raise RequestError(f"{flag('--int8', True)} and {flag('--without', 'int8')} contradict each other.")
        if self.cost and self.repo is not None:
            raise RequestError("`cost` cannot follow into the process of `repo`. Leave out one of them.")

    def allows(self, lever: Lever) -> bool:
        """Return whether no option rules out a lever."""
        is_fixed = lever in ("size", "shape") and bool(self.imgsz or self.dynamic)
        return lever not in self.without and not is_fixed

    def to_export_options(self, model: PathLike, output: PathLike, **more: Any) -> ExportOptions:
        """Return the options of one export. `more` are valid values, of which None and False count as not given."""
        passed_on = ExportOptions.declared().keys() - _NOT_FOR_EXPORT
        values = {name: value for name, value in self.given.items() if name in passed_on} | more
        given = {name: value for name, value in values.items() if value}
        options = ExportOptions(model, output, **given, given=given)
        options.check()
        return replace(options, **options.implied())
