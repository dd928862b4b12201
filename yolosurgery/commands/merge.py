"""One model that finds what each of several finds."""

import os
from typing import Any, get_args

from yolosurgery.backends.open_model import is_path, name_of, open_checkpoint
from yolosurgery.checkpoint.checkpoint import check_ending
from yolosurgery.errors import OutputError, RequestError
from yolosurgery.flags import flag
from yolosurgery.model.wrappers import check_is_all_there
from yolosurgery.nn import class_probes
from yolosurgery.options import RewriteOptions, SharedClasses, Target
from yolosurgery.pipeline.merge import Part, merged_file
from yolosurgery.results import FileInfo, Merge
from yolosurgery.safety import files


def _opened(model: object) -> Part:
    if is_path(model) and (files.is_graph(model) or files.is_yaml(model)):
        raise RequestError(f"{model} is not a checkpoint. Name the .pt file.")
    checkpoint = open_checkpoint(model, None)
    check_is_all_there(checkpoint.model)
    return Part(FileInfo.of(model) if is_path(model) else FileInfo(name_of(model), ""), checkpoint)


def merge(
    *models: Any,
    output: files.PathLike | None = None,
    target: Target | None = None,
    shared_classes: SharedClasses | None = None,
    force: bool = False,
) -> Merge:
    """Write one stock model with the classes of two or more checkpoints or live models: `merge(a, b, "both.pt")`.

    The last argument is the file to write, unless `output` names it. Raises ParityError, and writes nothing, unless
    it gives each model's boxes and scores. If the models have a class name in common, `shared_classes` is required.
    """
    given = [model for each in models for model in (each if isinstance(each, list | tuple) else [each])]
    *sources, path = given if output is None and given else [*given, output]
    if len(sources) < 2 or not is_path(path):
        raise RequestError(
            "merge takes two or more models, and then the file to write, as in `merge a.pt b.pt both.pt`."
        )
    if shared_classes not in (None, *get_args(SharedClasses)):
        raise RequestError(
            f"{flag('--shared-classes')} takes one of {', '.join(get_args(SharedClasses))}, not {shared_classes!r}."
        )
    request = RewriteOptions.parse({"target": target or "v7.0"})
    assert request.target
    check_ending(path)
    if output is None and os.path.isfile(path) and not force:
        raise OutputError(
            f"merge writes to its last argument, and {path} already exists. If that is a model to merge, add the file "
            f"to write after it. Else pass {flag('--force', True)} to replace it."
        )
    files.check_destination(path, force, [source for source in sources if is_path(source)])
    with class_probes.probe_scope():
        return merged_file(list(map(_opened, sources)), path, request.target, shared_classes, force)
