"""Exporting a model: prepare, trace to ONNX, convert and quantise, verify against the checkpoint, publish."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from yolosurgery.backends.graph_runner import GraphRunner
from yolosurgery.backends.image_size import announce_assumed_size, deployed_format
from yolosurgery.backends.open_model import open_model, require_checkpoint
from yolosurgery.backends.repo.loader import RepoLoader
from yolosurgery.backends.repo.runner import RepoRunner
from yolosurgery.backends.repo.settings import Repo
from yolosurgery.backends.runner import Runner
from yolosurgery.backends.torch_runner import TorchRunner
from yolosurgery.data import probes
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import load_image
from yolosurgery.deploy import calibration, deepstream, side_files
from yolosurgery.deploy.decoder import render_decoders
from yolosurgery.deploy.destination import Destination
from yolosurgery.deploy.int8 import MAX_CHECKED, CalibrationSplit, Int8Export, split_calibration
from yolosurgery.deploy.next_steps import render_next_steps
from yolosurgery.deploy.onnx_writer import build_onnx_model
from yolosurgery.deploy.presets import choose_preset, prepare_model
from yolosurgery.deploy.writers import WRITERS, Writer
from yolosurgery.errors import OutputError, ParityError
from yolosurgery.model import history
from yolosurgery.options import ExportOptions
from yolosurgery.parity.metrics.detections import DetectionSummary
from yolosurgery.parity.tolerances import UserTolerances
from yolosurgery.parity.verification import ImageComparison
from yolosurgery.pipeline import preflight, verify
from yolosurgery.pipeline.export_nms import add_and_verify_nms
from yolosurgery.report.findings import require_decided
from yolosurgery.report.summaries import NOTHING_WRITTEN, float_layers_advice
from yolosurgery.results import Export, FileInfo, TensorInfo, ToolchainPlan
from yolosurgery.safety import files
from yolosurgery.safety.staging import Staging, staging_for

Shapes = dict[str, list[int | str]]


@dataclass(frozen=True)
class ExportInputs:
    """The output's paths, and the files that --images and --data name. These are found before the work starts."""

    destination: Destination
    images: Sequence[Path]
    dataset: Dataset | None


def writes_json(options: ExportOptions, destination: Destination) -> bool:
    """Return whether the graph needs a JSON file beside it, to say how it is fed and decoded."""
    return bool(options.head_flags or options.for_ or options.pixels or destination.format.needs_json)


class WrittenGraph(NamedTuple):
    """A graph under its temporary name."""

    path: Path
    runner: GraphRunner  # of the graph before any NMS was added to it
    file_bytes: int  # with its weights, if those are in another file


def open_original(options: ExportOptions, loader: RepoLoader | None, name: str | None = None) -> Runner:
    """Open `options.model` as the reference for its exports. `name` is what reports call it, if not its path."""
    require_checkpoint(options.model)
    model = open_model(options.model, loader, options.imgsz)
    preflight.check_export(model, has_repo=loader is not None)
    model.network.check_has_layers(options.float_layers or ())
    original = TorchRunner.for_report(model.network, name or model.name, model.sha256)
    if loader and loader.repo.has_own_python and files.is_path(options.model):
        return RepoRunner(loader.repo, options.model, original.info, model.network)
    return original


def export_model(
    inputs: ExportInputs,
    options: ExportOptions,
    loader: RepoLoader | None,
    name: str | None = None,
    last_check: Callable[[WrittenGraph], None] | None = None,
) -> Export:
    """Export `options.model`. The graph and its side files are published only if the judge passes the graph.

    `name` is as for `open_original`. `last_check` gets the graph once it has passed, and raises to publish nothing.
    """
    with closing(open_original(options, loader, name)) as original:
        return _Exporter(options, inputs, original).run(loader.repo if loader else None, last_check)


def write_unverified(
    inputs: ExportInputs, options: ExportOptions, original: Runner
) -> AbstractContextManager[WrittenGraph]:
    """Write the graph that `export_model` would, only to measure it. It is deleted when the context ends."""
    return _Exporter(options, inputs, original).write_unverified()


class _Exporter:
    """One export of an opened model."""

    def __init__(self, options: ExportOptions, inputs: ExportInputs, original: Runner) -> None:
        assert original.network
        self._options = options
        self._inputs = inputs
        self._original = original
        self._network = original.network
        self._destination = inputs.destination
        self._detections: DetectionSummary | None = None  # of the verification, for the page
        self._history_text = ""  # as the graph stores it, once that has passed
        self._input_format = replace(
            deployed_format([original.metadata], options.imgsz), is_gray="gray" in options.pixels
        )
        self._prepared = prepare_model(original.network, options, inputs.destination.format, self._input_format.size)
        if options.layout == "deepstream":  # it refuses what cannot be written, before the work starts
            deepstream.find_labels_to_write(inputs.destination.graph, original.network)
        self._notes = (
            announce_assumed_size(original.info.path, [original.metadata], options.imgsz) + self._prepared.notes
        )

    def _progress(self, done: int, total: int, stage: str) -> None:
        if self._options.progress:
            self._options.progress(done, total, stage)

    @contextmanager
    def _open_writer(self) -> Iterator[Writer]:
        """Trace the model, and yield its format's writer, in a staging folder."""
        destination = self._destination
        model = build_onnx_model(self._prepared.network, self._prepared.config)
        with staging_for(destination.graph.parent, self._options.output) as staging:
            writer = WRITERS[destination.format.name](model, self._prepared, self._options, destination, staging)
            with closing(writer):
                yield writer

    def _calibrate(self, writer: Writer, split: CalibrationSplit) -> Int8Export:
        return Int8Export(writer, self._prepared, self._original, split, self._input_format, self._progress)

    def _describe_written(self, writer: Writer, runner: GraphRunner) -> WrittenGraph:
        paths = [writer.staging.path_for(path) for path in (self._destination.graph, self._destination.weights) if path]
        parts = [part for path in paths for part in (path, *path.rglob("*")) if part.is_file()]
        return WrittenGraph(writer.path, runner, sum(part.stat().st_size for part in parts))

    @contextmanager
    def write_unverified(self) -> Iterator[WrittenGraph]:
        with self._open_writer() as writer:
            if self._options.int8:
                int8 = self._calibrate(writer, split_calibration(self._inputs.images))
                int8.write_unscored(self._options.float_layers or [])
            else:
                writer.write()
            runner = writer.open()
            if nms := self._prepared.config.nms:
                writer.add_nms(nms)
            yield self._describe_written(writer, runner)

    def run(self, repo: Repo | None, last_check: Callable[[WrittenGraph], None] | None) -> Export:
        options = self._options
        destination = self._destination
        # Every file has a temporary name until this block ends without an error.
        with ExitStack() as stack:
            writer = stack.enter_context(self._open_writer())
            staging = writer.staging
            report, graph = self._write_and_verify(writer, last_check)
            *companions, output = (FileInfo.of(path, staging.path_for(path)) for path in destination.paths)
            # The file's hash has changed with its history.
            verification = replace(report.verification, b=replace(report.verification.b, sha256=output.sha256))
            report = replace(report, output=output, companions=companions, verification=verification)
            report = self._stage_side_files(report, staging, graph)
            if options.calibration is not None:
                staged_set = calibration.stage_calibration_set(
                    options.calibration, self._inputs.images, self._input_format, self._progress
                )
                report = replace(report, calibration=stack.enter_context(staged_set))
            side_paths = [Path(info.path) for info in (report.sidecar, *report.decoders) if info]
            new_labels = []
            if self._prepared.config.layout == "deepstream":
                report = self._stage_deepstream_files(report, staging)
                side_paths.append(deepstream.config_path(destination.graph))
                new_labels = deepstream.find_labels_to_write(destination.graph, self._prepared.network)
            # Any of them may have appeared, or been edited, while we worked.
            side_files.check_replaceable(destination.protected(side_paths))
            destination.check(side_paths, options.force, inputs=(), also=())
            staging.publish([*new_labels, *side_paths, *destination.paths])
        try:
            self._write_page(report)
        except OutputError as error:
            raise OutputError(f"{options.output} passed and was written, but its page was not. {error}") from error
        return replace(report, toolchain=self._toolchain_plan(report, repo))

    def _toolchain_plan(self, report: Export, repo: Repo | None) -> ToolchainPlan | None:
        prepared = self._prepared
        file_format = self._destination.format
        toolchain = self._options.for_ or file_format.toolchain
        if toolchain is None:
            return ToolchainPlan(file_format.name, prepared.choices, []) if file_format.preset else None
        steps = render_next_steps(toolchain, prepared.network, prepared.config, report, self._destination, repo)
        return ToolchainPlan(toolchain, prepared.choices, steps)

    def _write_and_verify(
        self, writer: Writer, last_check: Callable[[WrittenGraph], None] | None
    ) -> tuple[Export, GraphRunner]:
        """Have the writer write the model, and return its report and its runner. Raises unless the judge passes it."""
        options = self._options
        float_layers = options.float_layers or []
        int8 = None
        quantisation = None
        notes = list(self._notes)
        if options.int8:
            split = split_calibration(self._inputs.images)
            int8 = self._calibrate(writer, split)
            quantisation = int8.write(float_layers)
            check_images = split.check
            notes += split.notes(self._inputs.dataset) if quantisation.images else []
        else:
            writer.write()
            check_images = _sample(self._inputs.images, MAX_CHECKED) or probes.sample_photos()

        notes += writer.notes
        graph = without_nms = writer.open()
        comparison = ImageComparison(
            self._original,
            graph,
            images=[] if self._inputs.dataset else check_images,
            dataset=self._inputs.dataset,
            imgsz=options.imgsz,
            user_tolerances=UserTolerances(max_map_drop=options.max_map_drop),
            limits_drop_from_trained_size=True,
            progress=lambda done, total: self._progress(done, total, "verifying"),
        )
        judgement = verify.judge_comparison(comparison)
        if judgement.verdict.is_undecided:
            advice = float_layers_advice(int8.costliest_layers(float_layers), float_layers) if int8 else []
            require_decided(judgement.verdict, closing=[*advice, NOTHING_WRITTEN])
        nms = self._prepared.config.nms
        if nms and not judgement.verdict.failed:
            comparison, judgement, verification = add_and_verify_nms(writer, nms, comparison, judgement.evidence)
            graph = cast(GraphRunner, comparison.b)
        else:
            verification = verify.build_report(comparison, judgement)
            if int8 and quantisation and judgement.outputs_differ:
                quantisation = replace(quantisation, costliest=int8.costliest_layers(float_layers))
        self._detections = judgement.evidence.detections
        inputs, outputs = _shapes(writer.model, graph)

        report = Export(
            verdict=verification.verdict,
            findings=verification.findings,
            source=FileInfo(self._original.info.path, self._original.info.sha256 or ""),
            output=None,
            sidecar=None,
            format=graph.info.format,
            runtime=graph.runtime,
            opset=graph.opset,
            inputs=inputs,
            outputs=outputs,
            operators=dict(Counter(graph.operators).most_common()),
            verification=verification,
            input=list(options.pixels.words),
            quantisation=quantisation,
            notes=notes,
        )
        if not report.passed:
            self._write_page(report)
            advice = float_layers_advice(quantisation.costliest, float_layers) if quantisation else []
            raise ParityError(" ".join([verification.failures[0], *advice, NOTHING_WRITTEN]), report)
        steps = history.add_step(history.of_network(self._network), "export", [self._original.info.sha256], options)
        self._history_text = writer.record_history(history.with_verdict(steps, report.verdict))
        if last_check:
            last_check(self._describe_written(writer, without_nms))
        return report, graph

    def _stage_side_files(self, report: Export, staging: Staging, graph: GraphRunner) -> Export:
        """Write OUT.json and the decoders as far as they are wanted, and return the report with their entries."""
        network = self._prepared.network
        config = self._prepared.config
        graph_path = self._destination.graph

        def stage(path: Path, text: str) -> FileInfo:
            staging.path_for(path).write_text(side_files.add_checksum(text), encoding="ascii", newline="\n")
            return FileInfo.of(path, staging.path_for(path))

        if writes_json(self._options, self._destination):
            text = side_files.render_export_json(network, config, graph_path, report, self._history_text)
            report = replace(report, sidecar=stage(side_files.json_path(graph_path), text))
        if not self._options.decoder:
            return report
        photo = load_image(probes.sample_photos()[0], self._input_format).tensor
        sample = list(graph.run(photo).arrays.values())
        if graph.gives_channels_last and (config.raw or config.is_for_ultralytics):
            sample = [array.permute(0, 3, 1, 2) if array.ndim == 4 else array for array in sample]
        preset = choose_preset(self._options, self._destination.format)
        sources = render_decoders(network, config, preset, graph_path, sample)
        return replace(report, decoders=[stage(path, text) for path, text in sources.items()])

    def _stage_deepstream_files(self, report: Export, staging: Staging) -> Export:
        graph = self._destination.graph
        texts = deepstream.render_files(graph, self._prepared.network, self._prepared.config, self._options.int8)
        for path, text in texts.items():
            staging.path_for(path).write_bytes(text.encode())
        return replace(report, configs=[FileInfo.of(path, staging.path_for(path)) for path in texts])

    def _write_page(self, report: Export) -> None:
        options = self._options
        if not options.report:
            return
        from yolosurgery.report.page import write_page  # a plain export does without its imports

        write_page(report, [options.model, options.output], options, self._detections)


def _sample(images: Sequence[Path], count: int) -> list[Path]:
    return sorted(random.Random(0).sample(list(images), min(len(images), count)))


def _shapes(model: Any, graph: GraphRunner) -> tuple[Shapes, Shapes]:
    """Return the shapes of the graph's input and outputs. The traced ONNX `model` names any free dimension."""

    def of(value: Any, tensor: TensorInfo) -> list[int | str]:
        traced = [dimension.dim_param or dimension.dim_value for dimension in value.type.tensor_type.shape.dim]
        return [length or traced[axis] for axis, length in enumerate(tensor.shape)] or traced

    image = graph.input.tensor
    inputs = {image.name: of(model.graph.input[0], image)}
    if graph.info.format == "coreml" and graph.metadata.has_nms:  # its pipeline has outputs of its own
        return inputs, {tensor.name: [length or "detections" for length in tensor.shape] for tensor in graph.outputs}
    outputs = zip(model.graph.output, graph.outputs, strict=True)
    return inputs, {tensor.name: of(value, tensor) for value, tensor in outputs}
