"""The `optimize` command."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from yolosurgery.backends.device import resolve_device
from yolosurgery.backends.repo.process import run_with_repo
from yolosurgery.backends.repo.settings import Repo
from yolosurgery.commands.entry_points import takes
from yolosurgery.commands.export import plan_export
from yolosurgery.data.sources import collect_images
from yolosurgery.errors import InputError
from yolosurgery.options import OptimizeOptions
from yolosurgery.results import Optimization
from yolosurgery.safety import files
from yolosurgery.search.delivery import SidePaths
from yolosurgery.search.latency import choose_runtime
from yolosurgery.search.optimize import optimize_model


@takes(OptimizeOptions)
def optimize(options: OptimizeOptions) -> Optimization:
    """Find the fastest export of a checkpoint within an accuracy budget, and write it.

    The goal is `speedup`, `max_map_drop` or both. The output's name and the options of `export` choose the format and
    the runtime. Raises ParityError, and writes nothing, if no candidate meets the goal. Its `report` has the nearest.

    `cost` replaces the timing on this machine. It gets the path of each candidate's file, and returns its time on a
    device or any other positive number to minimise, or None if the device cannot run it.
    `progress` is called with the seconds so far, their limit, and a few words on the best candidate.
    """
    repo = Repo.from_options(options, [options.model])
    plan = plan_export(options, partial(_find_photos, options))
    choose_runtime(options, plan.inputs.destination)  # refuses one that cannot be timed here
    if options.device is not None:
        resolve_device(options.device)
    assert files.is_path(options.model)
    files.check_destinations(SidePaths.beside(plan.inputs.destination), options.force, [options.model])
    report = run_with_repo(repo, partial(optimize_model, plan.inputs), options)
    return replace(report, notes=[*report.notes, *plan.remove_stale_json()])


def _find_photos(options: OptimizeOptions) -> list[Path]:
    """Return those of --images, or else the training images of --data, of which the user may have no copy here."""
    if options.images is not None:
        return collect_images(options.images)
    assert options.data
    try:
        return collect_images(options.data)
    except InputError:
        return []
