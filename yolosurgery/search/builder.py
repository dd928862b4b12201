"""Building a candidate's files in a temporary folder, with the stages of `convert` and `export`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from yolosurgery.backends.repo.loader import RepoLoader
from yolosurgery.backends.runner import Runner
from yolosurgery.backends.torch_runner import TorchRunner
from yolosurgery.data.images import Size
from yolosurgery.deploy.destination import Destination
from yolosurgery.deploy.presets import check_request
from yolosurgery.options import ConvertOptions, ExportOptions, OptimizeOptions, RepoOptions, StageProgress
from yolosurgery.pipeline.convert import convert_checkpoint
from yolosurgery.pipeline.export import ExportInputs, WrittenGraph, open_original, write_unverified
from yolosurgery.report.findings import sentence
from yolosurgery.results import Conversion, Precision
from yolosurgery.safety.files import PathLike
from yolosurgery.search.clock import Clock
from yolosurgery.search.photos import PhotoSplit
from yolosurgery.search.variants import Changes, Variant


@dataclass(frozen=True)
class Converted:
    """The checkpoint of some variants."""

    path: PathLike
    conversion: Conversion | None  # None for the user's own

    def new_layers(self, old_layers: Sequence[int]) -> list[int]:
        """Return the numbers that some layers of the user's checkpoint have in this one."""
        if self.conversion is None:
            return list(old_layers)
        return sorted({new for old in old_layers for new in self.conversion.layer_map[old]})

    def old_layers(self, new_layers: Sequence[int]) -> list[int]:
        """Return the numbers that some layers of this checkpoint have in the user's."""
        if self.conversion is None:
            return list(new_layers)
        return [old for old, became in enumerate(self.conversion.layer_map) if set(became) & set(new_layers)]

    @property
    def damage(self) -> str | None:
        """A sentence on what its recovery has lost that the candidates' mAP may not show, if anything."""
        findings = self.conversion.findings if self.conversion else []
        return next((sentence(each) for each in findings if each.code in ("classes_lost", "masks_not_recovered")), None)


def open_for_search(options: ExportOptions, loader: RepoLoader | None) -> Runner:
    """Open a checkpoint as `export` does, but to be run in this process even if its repo has another Python."""
    opened = open_original(options, loader)
    opened.close()
    assert opened.network
    return TorchRunner.for_report(opened.network, opened.info.path, opened.info.sha256)


class CandidateBuilder:
    """Converts each variant's checkpoint once, and writes graphs from it."""

    def __init__(
        self,
        options: OptimizeOptions,
        loader: RepoLoader | None,
        original: Runner,
        photos: PhotoSplit,
        folder: Path,
        clock: Clock,
    ) -> None:
        self.float_precision: Precision = "fp16" if options.half else "fp32"
        self._options = options
        self._loader = loader
        self._original = original
        self._photos = photos
        self._folder = folder
        self._clock = clock
        self._output = folder / Path(options.output).name
        self._converted = {Changes(): Converted(original.info.path, None)}
        self._last_opened: tuple[Changes, Runner] = (Changes(), original)

    def convert_options(self, changes: Changes, new: PathLike, photos: Any) -> ConvertOptions:
        """Return the options of the `convert` that makes these changes. Any recovery learns from `photos`."""
        given = self._options.given
        values = {name: value for name, value in given.items() if name in RepoOptions.declared()} | changes.given
        if changes.prices:
            values["prices"] = str(changes.prices)
        if changes.steps is not None:
            values |= {"recover": photos, "device": given.get("device"), "seed": given.get("seed")}
        elif changes.is_lossy:
            values["allow_lossy"] = True
        return ConvertOptions.parse({"old": self._options.model, "new": new, **values})

    def convert(self, changes: Changes, progress: StageProgress | None = None) -> Converted:
        """Return the checkpoint with these changes, which is made on the first call."""
        if changes not in self._converted:
            path = self._folder / f"{len(self._converted)}.pt"
            options = self.convert_options(changes, path, self._photos.training)
            options = replace(options, progress=progress or self._clock.tick)
            try:
                conversion = convert_checkpoint(options, self._loader, self._clock.interrupts)
            finally:
                self._clock.catch_interrupt()  # a conversion ends by handing Ctrl-C back
            self._converted[changes] = Converted(path, conversion)
        return self._converted[changes]

    def export_options(
        self, variant: Variant, size: Size, model: PathLike, output: PathLike, **more: Any
    ) -> ExportOptions:
        """Return the options of the `export` that writes a candidate. Raises RequestError if its format refuses."""
        float_layers = self.convert(variant.changes).new_layers(variant.float_layers)
        values = {"imgsz": size, "int8": variant.int8, "float_layers": float_layers, **more}
        options = self._options.to_export_options(model, output, **values)
        check_request(options, Destination.from_name(output))
        return options

    def write(
        self, variant: Variant, size: Size, only_to_time: bool = False, model: Runner | None = None, **more: Any
    ) -> AbstractContextManager[WrittenGraph]:
        """Write a candidate's graph, for as long as the context lasts.

        `model` takes the place of the variant's checkpoint. `more` replaces options of `export`.
        """
        self._clock.tick()
        options = self.export_options(variant, size, self.convert(variant.changes).path, self._output, **more)
        # A candidate that is scored is calibrated as the final file will be. Fewer photos would clip its scores.
        calibration = self._photos.calibration[:1] if only_to_time else self._photos.calibration
        inputs = ExportInputs(Destination.from_name(self._output), calibration, None)
        return write_unverified(inputs, replace(options, progress=self._clock.tick), model or self.open(variant))

    def open(self, variant: Variant) -> Runner:
        """Open a variant's checkpoint. Only the last one stays in memory."""
        if variant.changes == Changes():
            return self._original
        if self._last_opened[0] != variant.changes:
            options = ExportOptions(self.convert(variant.changes).path, self._output)
            self._last_opened = variant.changes, open_for_search(options, self._loader)
        return self._last_opened[1]
