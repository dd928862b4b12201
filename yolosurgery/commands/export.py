"""A model as ONNX: the options, and the paths that will be written."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from yolosurgery.backends.open_model import is_path, repo_for
from yolosurgery.backends.repo.process import with_repo
from yolosurgery.commands.exporting import ExportOrder, exported
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import ImageSize
from yolosurgery.data.sources import named_images
from yolosurgery.deploy import calibration as calibration_set
from yolosurgery.deploy import side_files
from yolosurgery.deploy.request import ExportRequest
from yolosurgery.errors import OutputError, RequestError
from yolosurgery.flags import flag
from yolosurgery.options import PixelFormat, StageProgress, Toolchain, Words, layer_numbers
from yolosurgery.parity.tolerances import UserTolerances
from yolosurgery.results import Export
from yolosurgery.safety import dependencies, files
from yolosurgery.safety.files import PathLike


def export(
    model: object,
    output: PathLike,
    *,
    for_: Toolchain | None = None,
    imgsz: ImageSize | None = None,
    dynamic: bool = False,
    batch: int = 1,
    opset: int | None = None,
    half: bool = False,
    raw_heads: bool = False,
    split_heads: bool = False,
    sigmoid_heads: bool = False,
    input: Words | None = None,
    int8: bool = False,
    float_layers: Iterable[int] | int | str | None = None,
    images: PathLike | Sequence[PathLike] | None = None,
    data: PathLike | None = None,
    max_map_drop: float | None = None,
    calibration: PathLike | None = None,
    decoder: bool = False,
    repo: PathLike | None = None,
    python: PathLike | None = None,
    timeout: float | None = None,
    force: bool = False,
    progress: StageProgress | None = None,
) -> Export:
    """Write a checkpoint or a live model as ONNX. Raises ParityError, and writes nothing, if that computes otherwise.

    `for_` is the command line's --for. `progress` is called as in `convert`.
    """
    if not files.is_onnx(output):
        raise RequestError(
            f"The output {output} must end in .onnx. {flag('--for')} shows the way from there to other formats."
        )
    flags = {"--raw-heads": raw_heads, "--split-heads": split_heads, "--sigmoid-heads": sigmoid_heads}
    heads, kept = frozenset(filter(flags.get, flags)), layer_numbers(float_layers, "--float-layers") or []
    wanted = (for_, dynamic, batch, opset, half, heads, PixelFormat.parse(input), int8, kept)
    request = ExportRequest(*wanted, images is not None, calibration is not None, decoder)
    tolerances, paths = UserTolerances(max_map_drop=max_map_drop), [] if images is None else named_images(images)
    tolerances.check_against(data)
    own_code = repo_for([model], repo, python, timeout)
    dataset = None if data is None else Dataset.read(data)
    graph = Path(output)
    beside, decoders = side_files.json_path(graph), side_files.decoder_paths(graph)
    has_json = bool(heads or for_ or request.pixels)
    is_stale = not has_json and side_files.is_from_an_export(beside)
    earlier_set: list[str] = []
    if calibration is not None:
        paths, earlier_set = calibration_set.sources_for(calibration, paths, [graph, beside, *decoders])
    if stale := [path for path in decoders if not decoder and side_files.is_from_an_export(path)]:
        raise OutputError(
            f"{stale[0]} decodes the graph that was there before, and could give wrong boxes from this one. "
            f"Pass {flag('--decoder', True)} to write it anew, or choose another name."
        )
    unnamed = [*([beside] if has_json or is_stale else []), *(decoders if decoder else [])]
    side_files.check_replaceable(unnamed)
    files.check_destinations([graph, *unnamed], force, [model] if is_path(model) else [], earlier_set)
    dependencies.onnx()
    dependencies.onnxruntime()

    asked = imgsz, paths, dataset, tolerances, calibration, has_json, force
    result = with_repo(own_code, partial(exported, ExportOrder(model, output, request, *asked)), progress)
    if is_stale:
        beside.unlink(missing_ok=True)
    notes = [f"{beside} described the graph that was there before, and was removed."] * is_stale
    return replace(result, notes=[*result.notes, *notes])
