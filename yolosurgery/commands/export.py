"""The `export` command."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from yolosurgery.backends.repo.process import run_with_repo
from yolosurgery.backends.repo.settings import Repo
from yolosurgery.commands.entry_points import takes
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.sources import collect_images
from yolosurgery.deploy import calibration, side_files
from yolosurgery.deploy.presets import check_preset_allows
from yolosurgery.errors import OutputError
from yolosurgery.flags import flag
from yolosurgery.options import ExportOptions
from yolosurgery.pipeline.export import ExportInputs, export_model, writes_json
from yolosurgery.results import Export
from yolosurgery.safety import dependencies, files


@takes(ExportOptions)
def export(options: ExportOptions) -> Export:
    """Write a checkpoint or a live model as ONNX. Raises ParityError, and writes nothing, if that computes otherwise.

    `for_` is the command line's --for. `progress` is called as in `convert`.
    """
    check_preset_allows(options)
    images = [] if options.images is None else collect_images(options.images)
    repo = Repo.from_options(options, [options.model])
    dataset = None if options.data is None else Dataset.read(options.data)

    graph = Path(options.output)
    json_path = side_files.json_path(graph)
    has_stale_json = not writes_json(options) and side_files.is_from_an_export(json_path)
    earlier_calibration_set: list[str] = []
    if options.calibration is not None:
        other_outputs = [graph, json_path, *side_files.decoder_paths(graph)]
        images, earlier_calibration_set = calibration.plan_calibration_set(options.calibration, images, other_outputs)
    _check_destinations(options, has_stale_json, earlier_calibration_set)
    dependencies.import_onnx()
    dependencies.import_onnxruntime()

    report = run_with_repo(repo, partial(export_model, ExportInputs(images, dataset)), options)
    if not has_stale_json:
        return report
    json_path.unlink(missing_ok=True)
    return replace(
        report, notes=[*report.notes, f"{json_path} described the graph that was there before, and was removed."]
    )


def _check_destinations(options: ExportOptions, has_stale_json: bool, earlier_calibration_set: Sequence[str]) -> None:
    """Refuse to replace a file without --force, or to leave a decoder of an earlier graph beside the new one."""
    graph = Path(options.output)
    replaced_side_files = []
    if writes_json(options) or has_stale_json:
        replaced_side_files.append(side_files.json_path(graph))
    for path in side_files.decoder_paths(graph):
        if options.decoder:
            replaced_side_files.append(path)
        elif side_files.is_from_an_export(path):
            raise OutputError(
                f"{path} decodes the graph that was there before, and could give wrong boxes from this one. Pass "
                f"{flag('--decoder', True)} to write it anew, or choose another name."
            )
    side_files.check_replaceable(replaced_side_files)
    inputs = [options.model] if files.is_path(options.model) else []
    files.check_destinations([graph, *replaced_side_files], options.force, inputs, earlier_calibration_set)
