"""The `merge` command."""

import os

from yolosurgery.backends.open_model import OpenedModel, open_model, require_checkpoint
from yolosurgery.checkpoint.checkpoint import check_checkpoint_suffix
from yolosurgery.commands.entry_points import takes_any_number
from yolosurgery.errors import OutputError
from yolosurgery.flags import flag
from yolosurgery.model.wrappers import check_wrappers_transparent
from yolosurgery.nn import class_probes
from yolosurgery.options import MergeOptions
from yolosurgery.pipeline.merge import merge_models
from yolosurgery.results import Merge
from yolosurgery.safety import files


@takes_any_number(MergeOptions)
def merge(options: MergeOptions) -> Merge:
    """Write one stock model with the classes of two or more checkpoints or live models: `merge(a, b, "both.pt")`.

    The last argument is the file to write, unless `output` names it. Raises ParityError, and writes nothing, unless
    it gives each model's boxes and scores. If the models have a class name in common, `shared_classes` is required.
    """
    path = options.destination
    check_checkpoint_suffix(path)
    if options.output is None and os.path.isfile(path) and not options.force:
        raise OutputError(
            f"merge writes to its last argument, and {path} already exists. If that is a model to merge, add the file "
            f"to write after it. Else pass {flag('--force', True)} to replace it."
        )
    files.check_destination(path, options.force, list(filter(files.is_path, options.sources)))
    with class_probes.probe_scope():
        return merge_models(list(map(_open_source, options.sources)), options)


def _open_source(source: object) -> OpenedModel:
    require_checkpoint(source)
    model = open_model(source)
    check_wrappers_transparent(model.checkpoint.model)
    return model
