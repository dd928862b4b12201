"""Exporting a model to ONNX: prepare, trace, quantise, verify against the checkpoint, publish."""

import random
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from yolosurgery.backends.image_size import announce_assumed_size, deployed_format
from yolosurgery.backends.onnx_runtime import OnnxRunner
from yolosurgery.backends.open_model import open_model, require_checkpoint
from yolosurgery.backends.repo.loader import RepoLoader
from yolosurgery.backends.repo.runner import RepoRunner
from yolosurgery.backends.repo.settings import Repo
from yolosurgery.backends.runner import Runner
from yolosurgery.backends.torch_runner import TorchRunner
from yolosurgery.data import probes
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import load_image
from yolosurgery.deploy import calibration, side_files
from yolosurgery.deploy.decoder import render_decoders
from yolosurgery.deploy.int8 import MAX_CHECKED, Int8Export, split_calibration
from yolosurgery.deploy.next_steps import render_next_steps
from yolosurgery.deploy.onnx_writer import build_onnx_model
from yolosurgery.deploy.presets import prepare_model
from yolosurgery.errors import ParityError
from yolosurgery.options import ExportOptions
from yolosurgery.parity.tolerances import UserTolerances
from yolosurgery.parity.verification import ImageComparison
from yolosurgery.pipeline import preflight, verify
from yolosurgery.report.findings import require_decided
from yolosurgery.report.summaries import NOTHING_WRITTEN, float_layers_advice
from yolosurgery.results import Export, FileInfo, ToolchainPlan
from yolosurgery.safety import files
from yolosurgery.targets.toolchains import PRESETS


@dataclass(frozen=True)
class ExportInputs:
    """The files that --images and --data name, which are found before the work starts."""

    images: Sequence[Path]
    dataset: Dataset | None


def writes_json(options: ExportOptions) -> bool:
    """Return whether the graph needs a JSON file beside it, to say how it is fed and decoded."""
    return bool(options.head_flags or options.for_ or options.pixels)


def export_model(inputs: ExportInputs, options: ExportOptions, loader: RepoLoader | None) -> Export:
    """Export `options.model`. The graph and its side files are published only if the judge passes the graph."""
    require_checkpoint(options.model)
    model = open_model(options.model, loader, options.imgsz)
    preflight.check_export(model, has_repo=loader is not None)
    model.network.check_has_layers(options.float_layers or ())
    original: Runner = TorchRunner.for_report(model.network, model.name, model.sha256)
    if loader and loader.repo.has_own_python and files.is_path(options.model):
        original = RepoRunner(loader.repo, options.model, original.info, model.network)
    del model  # with its optimizer state
    with closing(original):
        return _Exporter(options, inputs, original).run(loader.repo if loader else None)


class _Exporter:
    """One export of an opened model."""

    def __init__(self, options: ExportOptions, inputs: ExportInputs, original: Runner) -> None:
        assert original.network
        self._options = options
        self._inputs = inputs
        self._original = original
        self._path = Path(options.output)
        self._input_format = replace(
            deployed_format([original.metadata], options.imgsz), is_gray="gray" in options.pixels
        )
        self._prepared = prepare_model(original.network, options, self._input_format.size)
        self._notes = (
            announce_assumed_size(original.info.path, [original.metadata], options.imgsz) + self._prepared.notes
        )

    def _progress(self, done: int, total: int, stage: str) -> None:
        if self._options.progress:
            self._options.progress(done, total, stage)

    def run(self, repo: Repo | None) -> Export:
        options = self._options
        # Every file has a temporary name until this block ends without an error.
        with ExitStack() as staging:
            temporary = staging.enter_context(files.atomic_write(self._path, options.force))
            report, graph = self._write_and_verify(temporary)
            report = replace(report, output=FileInfo.of(options.output, temporary))
            if writes_json(options):
                text = side_files.render_export_json(
                    self._prepared.network, self._prepared.config, report.inputs, report.outputs
                )
                report = replace(report, sidecar=self._stage_side_file(staging, side_files.json_path(self._path), text))
            if options.decoder:
                decoders = [
                    self._stage_side_file(staging, path, text) for path, text in self._decoder_sources(graph).items()
                ]
                report = replace(report, decoders=decoders)
            if options.calibration is not None:
                staged_set = calibration.stage_calibration_set(
                    options.calibration, self._inputs.images, self._input_format, self._progress
                )
                report = replace(report, calibration=staging.enter_context(staged_set))
        if options.for_ is None:
            return report
        steps = render_next_steps(options.for_, self._prepared.network, self._prepared.config, report, repo)
        return replace(report, toolchain=ToolchainPlan(options.for_, self._prepared.choices, steps))

    def _write_and_verify(self, path: Path) -> tuple[Export, OnnxRunner]:
        """Write the graph to `path`, and return its report and its runner. Raises unless the judge passes it."""
        options = self._options
        float_layers = options.float_layers or []
        model = build_onnx_model(self._prepared.network, self._prepared.config)
        path.write_bytes(model.SerializeToString())
        input_shapes = _shapes(model.graph.input)
        output_shapes = _shapes(model.graph.output)

        int8 = None
        quantisation = None
        notes = list(self._notes)
        if options.int8:
            split = split_calibration(self._inputs.images)
            int8 = Int8Export(path, model, self._prepared, self._original, split, self._input_format, self._progress)
            quantisation = int8.write(float_layers)
            check_images = split.check
            notes += split.notes(self._inputs.dataset)
        else:
            check_images = _sample(self._inputs.images, MAX_CHECKED) or probes.sample_photos()

        graph = OnnxRunner(path, display_path=options.output)
        comparison = ImageComparison(
            self._original,
            graph,
            images=[] if self._inputs.dataset else check_images,
            dataset=self._inputs.dataset,
            imgsz=options.imgsz,
            user_tolerances=UserTolerances(max_map_drop=options.max_map_drop),
            gates_on_size=True,
            progress=lambda done, total: self._progress(done, total, "verifying"),
        )
        judgement = verify.judge_comparison(comparison)
        if judgement.verdict.is_undecided:
            advice = float_layers_advice(int8.costliest_layers(float_layers), float_layers) if int8 else []
            require_decided(judgement.verdict, closing=[*advice, NOTHING_WRITTEN])
        verification = verify.build_report(comparison, judgement)
        if int8 and quantisation and judgement.outputs_differ:
            quantisation = replace(quantisation, costliest=int8.costliest_layers(float_layers))

        report = Export(
            verdict=verification.verdict,
            findings=verification.findings,
            source=FileInfo(self._original.info.path, self._original.info.sha256 or ""),
            output=None,
            sidecar=None,
            opset=self._prepared.config.opset,
            inputs=input_shapes,
            outputs=output_shapes,
            operators=dict(Counter(graph.operators).most_common()),
            verification=verification,
            input=list(options.pixels.words),
            quantisation=quantisation,
            notes=notes,
        )
        if not report.passed:
            advice = float_layers_advice(quantisation.costliest, float_layers) if quantisation else []
            raise ParityError(" ".join([verification.failures[0], *advice, NOTHING_WRITTEN]), report)
        return report, graph

    def _decoder_sources(self, graph: OnnxRunner) -> dict[Path, str]:
        photo = load_image(probes.sample_photos()[0], self._input_format).tensor
        sample_outputs = list(graph.run(photo).arrays.values())
        preset = PRESETS[self._options.for_] if self._options.for_ else None
        return render_decoders(self._prepared.network, self._prepared.config, preset, self._path, sample_outputs)

    def _stage_side_file(self, staging: ExitStack, path: Path, text: str) -> FileInfo:
        side_files.check_replaceable([path])  # it may have been edited while we worked
        temporary = staging.enter_context(files.atomic_write(path, self._options.force))
        temporary.write_text(side_files.add_checksum(text), encoding="ascii")
        return FileInfo.of(path, temporary)


def _sample(images: Sequence[Path], count: int) -> list[Path]:
    return sorted(random.Random(0).sample(list(images), min(len(images), count)))


def _shapes(values: Any) -> dict[str, list[int | str]]:
    """Return the shapes of an ONNX graph's inputs or outputs, with a name for each free dimension."""
    return {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in values
    }
