"""The options of `merge`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from yolosurgery.errors import RequestError
from yolosurgery.options import shared
from yolosurgery.options.declaration import Options, option
from yolosurgery.options.shared import SharedClasses, Target
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike


@dataclass
class MergeOptions(Options):
    """The arguments of `merge`. The last of `models` is the file to write, unless `output` names it."""

    variadic = "models"

    models: Sequence[Any] = ()
    _: KW_ONLY
    output: PathLike | None = None
    shared_classes: SharedClasses | None = option(
        None,
        "Choose what becomes of a class name that several models have. first keeps only that of the first model. "
        "separate gives each model its own, such as person and person_2. join makes one class that has the "
        "detections of all, mistakes included.",
    )
    target: Target | None = option(
        None, "Write a checkpoint for this YOLOv5 release.", shown_default="v7.0, which also serves master"
    )
    force: bool = shared.force()

    @property
    def sources(self) -> list[Any]:
        """The models to merge."""
        return self._sources_then_destination()[:-1]

    @property
    def destination(self) -> PathLike:
        """The file to write."""
        return self._sources_then_destination()[-1]

    def _sources_then_destination(self) -> list[Any]:
        items: list[Any] = []
        for each in self.models:
            items += each if isinstance(each, list | tuple) else [each]
        return items if self.output is None else [*items, self.output]

    def check(self) -> None:
        if len(self.sources) < 2 or not files.is_path(self.destination):
            raise RequestError(
                "merge takes two or more models, and then the file to write, as in `merge a.pt b.pt both.pt`."
            )
