"""The `export` command."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from yolosurgery.backends.repo.process import run_with_repo
from yolosurgery.backends.repo.settings import Repo
from yolosurgery.commands.entry_points import takes
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.sources import collect_images
from yolosurgery.deploy import calibration, deepstream, side_files
from yolosurgery.deploy.destination import Destination
from yolosurgery.deploy.presets import check_request
from yolosurgery.deploy.writers import WRITERS
from yolosurgery.errors import OutputError
from yolosurgery.flags import flag
from yolosurgery.options import ExportOptions
from yolosurgery.pipeline.export import ExportInputs, export_model, writes_json
from yolosurgery.results import Export
from yolosurgery.safety import files


@takes(ExportOptions)
def export(options: ExportOptions) -> Export:
    """Export a checkpoint or a live model, in the format that the output's name chooses.

    The name ends in .onnx, .tflite, .xml, .param, .mlpackage, .rknn, _openvino_model, _ncnn_model or _rknn_model.
    Raises ParityError, and writes nothing, if the file computes something else than the model.

    `for_` is the command line's --for. `progress` is called as in `convert`.
    """
    repo = Repo.from_options(options, [options.model])
    plan = plan_export(options, lambda: [] if options.images is None else collect_images(options.images))
    report = run_with_repo(repo, partial(export_model, plan.inputs), options)
    return replace(report, notes=[*report.notes, *plan.remove_stale_json()])


class ExportPlan(NamedTuple):
    """An export whose request and paths have been checked."""

    inputs: ExportInputs
    stale_json: Path | None  # the JSON file of an earlier graph of this name, if the new one has none

    def remove_stale_json(self) -> list[str]:
        """Call this once the graph is published. Return a note if a file was removed."""
        if self.stale_json is None:
            return []
        self.stale_json.unlink(missing_ok=True)
        return [f"{self.stale_json} described the graph that was there before, and was removed."]


def plan_export(options: ExportOptions, find_images: Callable[[], Sequence[Path]]) -> ExportPlan:
    """Refuse all that can be refused without the model: the options, the paths and missing packages."""
    destination = Destination.from_name(options.output)
    check_request(options, destination)
    images = find_images()  # only now, since a large folder takes a while
    dataset = None if options.data is None else Dataset.read(options.data)

    graph = destination.graph
    json_path = side_files.json_path(graph)
    needs_json = writes_json(options, destination)
    has_stale_json = not needs_json and _describes_this_graph(json_path, graph)
    earlier_calibration_set: list[str] = []
    if options.calibration is not None:
        other_outputs = [Path(options.output), *destination.paths, json_path, *side_files.decoder_paths(graph)]
        images, earlier_calibration_set = calibration.plan_calibration_set(options.calibration, images, other_outputs)
    _check_destinations(options, destination, needs_json or has_stale_json, earlier_calibration_set)
    WRITERS[destination.format.name].require_packages(options)
    return ExportPlan(ExportInputs(destination, images, dataset), json_path if has_stale_json else None)


def _describes_this_graph(side_file: Path, graph: Path) -> bool:
    return side_files.is_from_an_export(side_file) and not side_files.find_other_owner(side_file, graph)


def _check_destinations(
    options: ExportOptions, destination: Destination, replaces_json: bool, earlier_calibration_set: Sequence[str]
) -> None:
    """Refuse to replace a file without --force, or to leave a decoder of an earlier graph beside the new one."""
    graph = destination.graph
    replaced_side_files = [side_files.json_path(graph)] if replaces_json else []
    for path in side_files.decoder_paths(graph):
        if options.decoder:
            replaced_side_files.append(path)
        elif _describes_this_graph(path, graph):
            raise OutputError(
                f"{path} decodes the graph that was there before, and could give wrong boxes from this one. Pass "
                f"{flag('--decoder', True)} to write it anew, or choose another name."
            )
    config_path = deepstream.config_path(graph)
    if options.layout == "deepstream":
        deepstream.check_file_name(graph)
        replaced_side_files.append(config_path)
    elif _describes_this_graph(config_path, graph):
        raise OutputError(
            f"{config_path} configures the graph that was there before, and DeepStream would misread this one. Pass "
            f"{flag('--layout', 'deepstream')}, or choose another name."
        )
    for path in replaced_side_files:
        if owner := side_files.find_other_owner(path, graph):
            raise OutputError(f"{path} belongs to {owner}, and this export would overwrite it. Choose another name.")
    destination.check_no_other_model_is_hit()
    side_files.check_replaceable(destination.protected(replaced_side_files))
    inputs = [options.model] if files.is_path(options.model) else []
    destination.check(replaced_side_files, options.force, inputs, earlier_calibration_set)
    if options.report:
        files.check_report_suffix(options.report)
        files.check_destination(options.report, options.force, inputs)
