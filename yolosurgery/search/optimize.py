"""The steps of `optimize`: measure the baseline, search, write the best candidate, and report."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from yolosurgery import notices
from yolosurgery.backends.image_size import announce_assumed_size, deployed_format, size_step, trained_size
from yolosurgery.backends.repo.loader import RepoLoader
from yolosurgery.backends.runner import Runner
from yolosurgery.data import probes
from yolosurgery.data.images import Size
from yolosurgery.deploy.presets import choose_preset
from yolosurgery.errors import InputError, OutputError, ParityError, RequestError
from yolosurgery.nn.block import round_up
from yolosurgery.options import OptimizeOptions
from yolosurgery.pipeline.export import ExportInputs, WrittenGraph
from yolosurgery.recovery.scoring import Scorer, load_photos, make_scorer
from yolosurgery.report.optimization import optimization_summary
from yolosurgery.report.terminal import candidates_as_text
from yolosurgery.results import FileInfo, Optimization, SearchSettings
from yolosurgery.search import results
from yolosurgery.search.builder import CandidateBuilder, open_for_search
from yolosurgery.search.clock import Clock, SearchStopped
from yolosurgery.search.delivery import Delivery, SidePaths
from yolosurgery.search.explorer import Explorer, Unavailable
from yolosurgery.search.goal import Goal
from yolosurgery.search.latency import CannotRun, CostMeter, RuntimeMeter, SpeedMeter, choose_runtime
from yolosurgery.search.photos import split_photos
from yolosurgery.search.sizes import Ladder, Sizes
from yolosurgery.search.trained_levers import TrainedLevers
from yolosurgery.search.untrained_levers import UntrainedLevers
from yolosurgery.search.variants import Trial, Variant

_SIZE_STEP = 32  # for a classifier, which takes any size
_SCORING_SHARE = 1 / 35  # of the time limit, for scoring one candidate that is as slow as the baseline
_MIN_SCORED = 48  # photos, however slow the model
_FEW_PHOTOS = 100
_LOW_ESTIMATE = 0.2  # of the baseline's mAP


def optimize_model(inputs: ExportInputs, options: OptimizeOptions, loader: RepoLoader | None) -> Optimization:
    """Search, and publish the best candidate. Raises ParityError with the report if none meets the goal."""
    clock = Clock(options.minutes, options.progress)
    with ExitStack() as stack:
        stack.callback(clock.interrupts.uninstall)
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="yolosurgery-")))
        report = _Search(inputs, options, loader, folder, stack, clock).run()
    if options.report:
        _write_page(report, options)
    if not report.passed:
        raise ParityError(" ".join(optimization_summary(report)), report)
    return report


def _write_page(report: Optimization, options: OptimizeOptions) -> None:
    from yolosurgery.report.page import write_page

    try:
        write_page(report, [options.model, options.output], options)
    except OutputError as error:
        if report.passed:
            raise OutputError(f"{options.output} was written, but its page was not. {error}") from error
        raise


def _choose_trained_size(original: Runner, options: OptimizeOptions) -> tuple[Size, list[str]]:
    """Return the baseline's size, and a note if that is assumed."""
    metadata = [original.metadata]
    if options.trained_imgsz:
        side = round_up(options.trained_imgsz, size_step(metadata))
        return (side, side), []
    size = trained_size(metadata) or deployed_format(metadata, options.imgsz).size
    return size, announce_assumed_size(original.info.path, metadata, options.imgsz, option="--trained-imgsz")


def _time_forward_pass(original: Runner, size: Size) -> float:
    images = probes.make_noise(1, original.metadata.channels, *size)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        original.run(images)
        times.append(time.perf_counter() - start)
    return min(times)


class _Search:
    """One run. The constructor measures the baseline, whose graphs `stack` keeps until the end."""

    def __init__(
        self,
        inputs: ExportInputs,
        options: OptimizeOptions,
        loader: RepoLoader | None,
        folder: Path,
        stack: ExitStack,
        clock: Clock,
    ) -> None:
        self._inputs = inputs
        self._options = options
        self._loader = loader
        self._clock = clock
        self._runtime = choose_runtime(options, inputs.destination)
        original = self._original = open_for_search(options, loader)
        metadata = original.metadata
        if metadata.task == "unknown":
            raise InputError(f"{original.info.path} has a head whose outputs we cannot read, so it cannot be scored.")
        self._trained, self._notes = _choose_trained_size(original, options)
        self._largest_format = deployed_format([metadata], max(self._trained, options.imgsz or self._trained))
        deployed_format([metadata], options.imgsz)  # refuses a size that the model cannot take

        self._forward_seconds = _time_forward_pass(original, self._trained)
        most_scored = max(round(_SCORING_SHARE * clock.limit / self._forward_seconds), _MIN_SCORED)
        self._dataset = inputs.dataset and inputs.dataset.adapt_to_model(metadata.names or [], metadata.classes)
        self._photos = split_photos(inputs.images, self._dataset, options, most_scored, clock)

        clock.activity = "measuring the baseline"
        builder = CandidateBuilder(options, loader, original, self._photos, folder, clock)
        self._baseline_graph = stack.enter_context(builder.write(Variant(), self._trained, half=False))
        scorer = self._make_scorer(self._photos.selection)
        accuracy = scorer.start(self._baseline_graph.runner)
        self._selection_images = len(scorer.photos)

        # A device that runs only INT8 can give no cost for a graph in floats.
        baseline_variant = Variant(int8=bool(options.cost and options.int8))
        timed_graph = self._baseline_graph
        if baseline_variant.int8:
            timed_graph = stack.enter_context(builder.write(baseline_variant, self._trained))
            accuracy = scorer.compare(timed_graph.runner, self._trained)
        self._meter = self._make_meter(timed_graph, scorer)
        self._baseline = Trial(baseline_variant, self._trained, self._meter.baseline, accuracy, timed_graph.file_bytes)

        step = max(size_step([metadata]), _SIZE_STEP)
        sizes = Sizes(self._trained, step, [photo.pixels.shape[:2] for photo in scorer.photos])
        goal = Goal(options.speedup, is_classifier=metadata.task == "classify")
        self._explorer = Explorer(goal, builder, self._meter, scorer, sizes, self._ladders(sizes, goal), clock)
        if not options.half and options.imgsz in (None, self._trained) and options.int8 == baseline_variant.int8:
            self._explorer.add(self._baseline)

    def _make_scorer(self, paths: Sequence[Path]) -> Scorer:
        photos, skipped = load_photos(paths, self._dataset, self._largest_format, self._clock.tick)
        self._photos.skipped.extend(skipped)
        max_drop = self._options.max_map_drop
        return make_scorer(photos, self._original, self._trained, max_drop, self._clock.tick, self._dataset)

    @cached_property
    def _report_scorer(self) -> Scorer:
        scorer = self._make_scorer(self._photos.report)
        scorer.start(self._baseline_graph.runner)
        return scorer

    def _make_meter(self, baseline: WrittenGraph, scorer: Scorer) -> SpeedMeter:
        if self._options.cost:
            try:
                return CostMeter(self._options.cost, baseline)
            except CannotRun:
                raise RequestError(
                    "`cost` gave no positive number for the baseline. If the device runs only INT8, pass int8=True."
                ) from None
        assert self._runtime
        pixels = scorer.photos[0].pixels
        return RuntimeMeter(self._runtime, self._options.threads, pixels, baseline, self._trained, self._clock)

    def _ladders(self, sizes: Sizes, goal: Goal) -> list[Ladder]:
        options = self._options
        if options.imgsz:
            return [[options.imgsz]]
        return sizes.ladders(options.allows("size"), options.allows("shape") and not goal.is_classifier)

    def _settings(self, report_images: int) -> SearchSettings:
        options = self._options
        return SearchSettings(
            goal_speedup=options.speedup,
            goal_max_map_drop=options.max_map_drop,
            runtime=self._runtime,
            threads=options.threads or torch.get_num_threads(),
            metric="top-1 accuracy" if self._explorer.goal.is_classifier else "mAP50-95",
            is_estimate=self._dataset is None,
            selection_images=self._selection_images,
            report_images=report_images,
            minutes=options.minutes,
        )

    def _announce_first_results(self) -> None:
        candidates = results.list_candidates(self._explorer, self._baseline, chosen=None)
        table = candidates_as_text(candidates, self._settings(report_images=0))
        if self._options.progress:
            notices.announce(f"The candidates so far, after {self._clock.elapsed:.0f} s:\n\n{table}\n")

    def _search(self) -> None:
        options = self._options
        network = self._original.network
        assert network
        has_preset = choose_preset(options, self._inputs.destination.format) is not None
        self._clock.catch_interrupt()
        try:
            with self._clock.stoppable(), suppress(SearchStopped):
                UntrainedLevers(self._explorer, options, network, has_preset, self._notes).run(
                    self._announce_first_results
                )
                TrainedLevers(self._explorer, options, network, self._photos, self._notes).run(self._forward_seconds)
        except Unavailable as reason:  # the user's own options fit no candidate
            raise RequestError(f"No candidate can be built. {reason}") from reason

    def run(self) -> Optimization:
        """Search, write the best candidate if it meets the goal, and return the report."""
        self._search()
        seconds = self._clock.elapsed
        destination = self._inputs.destination
        delivered = Delivery(
            self._options,
            self._loader,
            destination,
            self._photos,
            self._explorer,
            self._meter,
            lambda: self._report_scorer,
            self._notes,
        ).run()
        report = results.build_report(
            self._explorer,
            self._baseline,
            delivered,
            source=FileInfo(self._original.info.path, self._original.info.sha256 or ""),
            settings=self._settings(len(self._report_scorer.photos) if delivered else 0),
            seconds=seconds,
            skipped_images=self._photos.skipped,
        )
        return replace(report, notes=[*self._notes, *self._notes_on_result(report), *report.notes])

    def _notes_on_result(self, report: Optimization) -> list[str]:
        notes = []
        if self._selection_images < _FEW_PHOTOS:
            remedy = "More photos" if self._selection_images == len(self._photos.report) else "More --minutes"
            notes.append(
                f"Accuracy on {self._selection_images} images is uncertain by 0.01 or more. {remedy} would help."
            )
        estimate = report.candidates[0].accuracy
        if self._dataset is None and not self._explorer.goal.is_classifier and estimate < _LOW_ESTIMATE:
            notes.append(
                "The model is unsure of what it finds in these photos, so its mAP is estimated at only "
                f"{estimate:.2f}. If it is really higher, so are the losses. Check that the photos are like its own, "
                "or use --data."
            )
        if self._original.metadata.masks:
            notes.append("Only the boxes were scored. Check the masks too, since a smaller input makes them coarser.")
        if self._dataset:
            notes += self._dataset.notes_on_unscored(self._original.metadata.names or [])
        for path, info in zip(
            SidePaths.beside(self._inputs.destination), (report.checkpoint, report.image_list), strict=True
        ):
            if report.passed and info is None and path.exists():
                notes.append(f"{path} is from an earlier run, and does not belong to this file.")
        return notes
