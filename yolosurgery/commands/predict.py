"""The `predict` command."""

from contextlib import ExitStack, closing
from pathlib import Path

from yolosurgery.backends.device import resolve_device
from yolosurgery.backends.graph_runner import Overrides
from yolosurgery.backends.open_model import (
    is_black_box,
    is_graph,
    open_black_box,
    open_runner,
    require_checkpoint,
    resolve_export_folder,
)
from yolosurgery.backends.repo.settings import Repo
from yolosurgery.commands.entry_points import takes_any_number
from yolosurgery.data.sources import collect_images
from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.options import PredictOptions
from yolosurgery.pipeline.predict import predict_images
from yolosurgery.report.annotations import AnnotationFolder
from yolosurgery.results import Predictions


@takes_any_number(PredictOptions)
def predict(options: PredictOptions) -> Predictions:
    """Run a checkpoint, a live model or an exported file on images, with its own preprocessing and decoding.

    Read `.images` on the result. A callable or a folder of tensors, as `verify` takes them, needs `weights`.
    `progress` is called with the images done and their number.
    """
    model = resolve_export_folder(options.model)
    _check_model(model, options)
    images = collect_images(options.source_paths)
    folder = None if options.out is None else AnnotationFolder(Path(options.out), images, options.force)
    repo = Repo.from_options(options)
    device = resolve_device(options.device)
    overrides = Overrides(options.input, options.imgsz)

    with ExitStack() as runners:
        weights = None
        if options.weights is not None:
            weights = runners.enter_context(closing(open_runner(options.weights, device, repo)))
        if weights and is_black_box(model):
            runner = open_black_box(model, weights.metadata, images, overrides)
        else:
            runner = runners.enter_context(closing(open_runner(model, device, repo, overrides)))
        return predict_images(runner, weights, images, options, folder)


def _check_model(model: object, options: PredictOptions) -> None:
    """Refuse options that describe another kind of model."""
    require_checkpoint(options.weights)
    if is_black_box(model) and options.weights is None:
        raise RequestError(
            "The model is a folder with no exported graph in it, or a callable. Name its file; or for a device's "
            f"outputs, pass {flag('--weights')} with the checkpoint that says how to read them."
        )
    if is_graph(model) or is_black_box(model):
        return
    for name in ("weights", "input"):
        if name in options.given:
            raise RequestError(
                f"{options.declared()[name].in_messages} is for an exported graph. A checkpoint needs none: leave it "
                "out."
            )
