"""The `convert` command."""

from yolosurgery.backends.repo.process import run_with_repo
from yolosurgery.backends.repo.settings import Repo
from yolosurgery.checkpoint.checkpoint import check_checkpoint_suffix
from yolosurgery.commands.entry_points import takes
from yolosurgery.options import ConvertOptions
from yolosurgery.pipeline.convert import convert_checkpoint
from yolosurgery.pipeline.model_yamls import convert_yaml, extract_yaml
from yolosurgery.results import Conversion
from yolosurgery.rewrites.table import select_rewrites
from yolosurgery.safety import files


@takes(ConvertOptions)
def convert(options: ConvertOptions) -> Conversion:
    """Rewrite the checkpoint or model yaml `old` as `new`. The options are the command line's.

    Raises ParityError, and writes no `new`, if the result does not compute the same, or drops more than `max_map_drop`.
    A recovery calls `progress` with what is done of its present stage, of how much, and a few words on it.
    """
    select_rewrites(options)  # refuses a lossy option that is not allowed, before any file is read
    _check_paths(options)
    repo = Repo.from_options(options)
    if files.is_yaml(options.old):
        return convert_yaml(options)
    return run_with_repo(repo, extract_yaml if files.is_yaml(options.new) else convert_checkpoint, options)


def _check_paths(options: ConvertOptions) -> None:
    inputs = [options.old]
    if files.is_path(options.cfg):
        inputs.append(options.cfg)
    outputs = [options.new]
    if not files.is_yaml(options.new):
        check_checkpoint_suffix(options.new)
    if options.report:
        files.check_report_suffix(options.report)
        outputs.append(options.report)
    with files.reading(options.old):
        files.check_destinations(outputs, options.force, inputs)
