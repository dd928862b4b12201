"""Writing the chosen candidate: exported and verified as by `export`, then timed again and scored on other photos."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from yolosurgery.backends.repo.loader import RepoLoader
from yolosurgery.deploy.destination import Destination
from yolosurgery.errors import ParityError, UndecidedError
from yolosurgery.options import ExportOptions, OptimizeOptions
from yolosurgery.parity.judge import Verdict
from yolosurgery.pipeline.export import ExportInputs, WrittenGraph, export_model
from yolosurgery.recovery.scoring import Scorer
from yolosurgery.report.command_line import command_line
from yolosurgery.report.findings import first_sentence
from yolosurgery.results import Export, FileInfo
from yolosurgery.safety import files
from yolosurgery.search.explorer import Explorer, Unavailable
from yolosurgery.search.latency import SpeedMeter
from yolosurgery.search.photos import PhotoSplit
from yolosurgery.search.variants import Trial

_MAX_ATTEMPTS = 5


class SidePaths(NamedTuple):
    """The files beside the output that reproduce it."""

    checkpoint: Path
    image_list: Path

    @classmethod
    def beside(cls, destination: Destination) -> "SidePaths":
        """Name them after the output and its format, so that they are neither the user's nor another format's."""
        file_format = destination.format
        output = destination.folder or destination.graph
        stem = output.stem
        if destination.folder and file_format.folder:
            stem = output.name.removesuffix(file_format.folder[0])
        prefix = f"{stem}_{file_format.name}"
        return cls(output.with_name(f"{prefix}_optimized.pt"), output.with_name(f"{prefix}_images.txt"))


@dataclass(frozen=True)
class Delivered:
    """The candidate that was written."""

    chosen: Trial  # as the search measured it
    result: Trial  # the file, as it was measured afterwards
    verdict: Verdict
    export: Export
    checkpoint: FileInfo | None
    image_list: FileInfo | None
    commands: list[str]


class _GoalMissed(Exception):
    """A file passed its verification, but missed the goal when it was measured again."""

    def __init__(self, result: Trial, verdict: Verdict) -> None:
        super().__init__(first_sentence(verdict, "failure"))
        self.result = result
        self.codes = {finding.code for finding in verdict.with_severity("failure")}


@dataclass(frozen=True)
class Delivery:
    """Writes the best candidate, or the next best if that fails."""

    options: OptimizeOptions
    loader: RepoLoader | None
    destination: Destination
    photos: PhotoSplit
    explorer: Explorer
    meter: SpeedMeter
    report_scorer: Callable[[], Scorer]  # of the photos that had no part in the search
    notes: list[str]  # the report's, which this adds to

    def run(self) -> Delivered | None:
        """Return what was written, or None if no candidate meets the goal."""
        for _ in range(_MAX_ATTEMPTS):
            best = self.explorer.best
            if best is None:
                return None
            self.report_scorer()  # it may refuse its photos, which is no fault of a candidate
            try:
                return self._write(best)
            except _GoalMissed as missed:
                self._after_missed_goal(best, missed)
            except (ParityError, UndecidedError) as error:
                self._after_failed_verification(best, error)
        return None

    def _explore_again(self, trial: Trial, **changes: Any) -> None:
        """Look for the variant's next best size. That goes on past the time limit, but not after a Ctrl-C."""
        if self.explorer.clock.stopped_by != "interrupt":
            with suppress(Unavailable):
                self.explorer.explore(replace(trial.variant, **changes))

    def _after_missed_goal(self, trial: Trial, missed: _GoalMissed) -> None:
        goal = self.explorer.goal
        if missed.codes == {"too_slow"}:
            self.explorer.set_speed(trial, missed.result.speed)
            self.notes.append(f"{trial.description} was passed over, since it missed the goal when it was timed again.")
        else:
            trial.rejection = f"It missed the goal on the other images. {missed}"
        if "over_accuracy_budget" in missed.codes:
            overall = trial.accuracy.overall
            drop = -min(overall.map50.difference, overall.map50_95.difference)
            goal.held_back = max(goal.held_back, trial.accuracy.max_drop - 0.9 * drop)
        self._explore_again(trial)

    def _after_failed_verification(self, trial: Trial, error: ParityError | UndecidedError) -> None:
        """Reject the variant at every size. If INT8 loses too much, try it with its costliest layers in floats."""
        report = error.report if isinstance(error, ParityError) else None
        reason = report.verification.failures[0] if report else str(error)
        for each in self.explorer.trials:
            if each.variant == trial.variant:
                each.rejection = f"Its export did not pass. {reason}"
        costliest = report.quantisation.costliest if report and report.quantisation else []
        if costliest and not self.options.int8:
            converted = self.explorer.builder.convert(trial.variant.changes)
            layers = {*trial.variant.float_layers, *converted.old_layers([loss.layer for loss in costliest])}
            self._explore_again(trial, float_layers=tuple(sorted(layers)))
        elif not self.options.int8:
            self._explore_again(trial, int8=False, float_layers=())

    def _write(self, trial: Trial) -> Delivered:
        explorer = self.explorer
        explorer.clock.activity = "exporting and verifying"
        converted = explorer.builder.convert(trial.variant.changes)
        side_paths = SidePaths.beside(self.destination)
        options = self._export_options(trial, converted.path)
        checked = []

        def measure_again(graph: WrittenGraph) -> None:
            explorer.clock.activity = "measuring the file"
            speed = self.meter.measure(graph, trial.size, is_final=True)
            accuracy = self.report_scorer().compare(graph.runner, trial.size)
            result = replace(trial, speed=speed, accuracy=accuracy, file_bytes=graph.file_bytes)
            verdict = explorer.goal.judge(speed.speedup, accuracy)
            if verdict.failed:
                raise _GoalMissed(result, verdict)
            checked.append((result, verdict))

        checkpoint = image_list = None
        with ExitStack() as stack:  # the files beside the graph appear only once that has been published
            if converted.conversion:
                temporary = stack.enter_context(files.atomic_write(side_paths.checkpoint, self.options.force))
                shutil.copyfile(converted.path, temporary)
                checkpoint = FileInfo.of(side_paths.checkpoint, temporary)
            if trial.variant.int8 or trial.variant.changes.is_lossy or self.options.calibration:
                temporary = stack.enter_context(files.atomic_write(side_paths.image_list, self.options.force))
                lines = [os.fsencode(os.path.abspath(path)) + b"\n" for path in self.photos.calibration]
                temporary.write_bytes(b"".join(lines))
                image_list = FileInfo.of(side_paths.image_list, temporary)
            inputs = ExportInputs(self.destination, self.photos.calibration, None)
            name = checkpoint.path if checkpoint else None
            export = export_model(
                inputs, replace(options, progress=explorer.clock.tick), self.loader, name, measure_again
            )
        ((result, verdict),) = checked
        return Delivered(trial, result, verdict, export, checkpoint, image_list, self._commands(trial, image_list))

    def _export_options(self, trial: Trial, model: files.PathLike, **more: Any) -> ExportOptions:
        return self.explorer.builder.export_options(trial.variant, trial.size, model, self.options.output, **more)

    def _commands(self, trial: Trial, image_list: FileInfo | None) -> list[str]:
        """Return the commands that make the same checkpoint and the same graph."""
        builder = self.explorer.builder
        images = image_list.path if image_list else None
        model: Any = self.options.model
        commands = []
        if builder.convert(trial.variant.changes).conversion:
            new = SidePaths.beside(self.destination).checkpoint
            options = builder.convert_options(trial.variant.changes, new, images)
            commands.append(command_line("convert", [model, new], options))
            model = new
        export_options = self._export_options(trial, model, images=images, force=False)
        return [*commands, command_line("export", [model, self.options.output], export_options)]
