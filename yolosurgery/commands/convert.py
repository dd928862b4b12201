"""Converting a file: read, plan, apply, write, read back, compare, publish."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from yolosurgery.backends.repo import Repo
from yolosurgery.checkpoint.checkpoint import Checkpoint, check_ending, load, write_and_reread
from yolosurgery.checkpoint.saved_optimizer import SavedOptimizer
from yolosurgery.errors import InputError, ParityError, RequestError
from yolosurgery.graph import freezing
from yolosurgery.nn import one_class
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.network import network_of, refresh_wrappers, task_of
from yolosurgery.options import Request
from yolosurgery.pipeline import Operation, candidate_dialects, eps_warnings, read_blueprint
from yolosurgery.repo_check import check_in_repo
from yolosurgery.report.wording import conversion_verdict
from yolosurgery.results import Conversion, FileInfo
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike
from yolosurgery.targets import retarget
from yolosurgery.targets.releases import likely_release
from yolosurgery.yamls import build, text


def convert(
    old: PathLike,
    new: PathLike,
    *,
    force: bool = False,
    report: PathLike | None = None,
    repo: PathLike | None = None,
    python: PathLike | None = None,
    timeout: float | None = None,
    **options: Any,
) -> Conversion:
    """Rewrite the checkpoint or model yaml `old` as `new`. The options are the command line's.

    Raises ParityError, and writes no `new`, if the result does not compute the same.
    """
    request = Request.parse(options)
    if files.is_yaml(old) != files.is_yaml(new):
        raise RequestError("A checkpoint converts to a checkpoint, and a yaml to a yaml. Give NEW the ending of OLD.")
    if not files.is_yaml(new):
        check_ending(new)
    with files.reading(old):
        files.check_destination(new, force, [old])
    if report:
        files.check_page_destination(report, force, [old, new])
    own_code = Repo.named(repo, python, timeout)
    if files.is_yaml(old):
        if report or own_code:
            raise RequestError("--report and --repo need weights to run, and a yaml has none. Leave them out.")
        return _convert_yaml(old, new, request, force)
    checkpoint = load(old)
    operation = _operate(checkpoint, request)
    operation.check_focus_order(in_own_code=own_code is not None)
    has_copy = _keep_trainable(checkpoint, operation)
    with files.staged(new, force) as temporary:
        written = write_and_reread(checkpoint, temporary).networks
        if has_copy:
            written = dict.fromkeys(operation.networks, written["EMA"])
        del checkpoint  # the optimizer state is half of a file, and the check needs the room
        result = operation.report(written, FileInfo.of(old))
        if own_code and result.passed:
            check_in_repo(own_code, (old, new, temporary), operation, written, result)
        if result.passed:
            result.output = FileInfo.of(new, temporary)
        if report:
            _write_report(report, force, result, operation, written)
        if not result.passed:
            raise ParityError(conversion_verdict(result)[1], result)
    return result


def _write_report(
    path: PathLike, force: bool, result: Conversion, operation: Operation, written: dict[str, Block]
) -> None:
    # Imported here because drawing detections needs ultralytics, which a plain conversion does without.
    from yolosurgery.data.probes import sample_photos
    from yolosurgery.parity.comparison import Comparison
    from yolosurgery.parity.opening import module_runner
    from yolosurgery.report.document import conversion_page, write_page

    before, after = (list(networks.values())[-1] for networks in (operation.originals, written))
    comparison = None
    if not result.unknown_blocks:
        runners = module_runner(before, "old", None), module_runner(after, "new", None)
        comparison = Comparison(*runners, kept=(operation.relation.kept_classes, None))
        with suppress(InputError):  # a model that failed parity may not run at all
            comparison.gather(sample_photos())
    write_page(path, conversion_page(result, (before, after), comparison), force)


def _operate(checkpoint: Checkpoint, request: Request) -> Operation:
    checkpoint.drop_training_copy()  # it is made anew from the result
    dropped = checkpoint.training_state if request.strip else []
    if request.strip:
        checkpoint.strip()
    network = next(iter(checkpoint.networks.values()))
    saved = checkpoint.entries.get("optimizer")
    optimizer = None if saved is None else SavedOptimizer(saved, network)
    _, dialect = likely_release(network, set(checkpoint.entries))
    parsers = candidate_dialects(dialect, trains_where_it_is=optimizer is not None)

    operation = Operation(checkpoint.networks, request, parsers, optimizer.training if optimizer else None)
    if release := operation.release:
        retarget.check_training_state(checkpoint, release)
    operation.run()
    if operation.engine.kept_classes:
        _check_run_is_over(checkpoint)
    if release:
        retarget.retarget(checkpoint, release)
    if optimizer:
        checkpoint.content["optimizer"] = optimizer.state_dict(network, release.optimizer_layout if release else None)
    for model in checkpoint.models.values():
        refresh_wrappers(model)
    _renumber_frozen_layers(checkpoint, operation)
    if dropped:
        operation.notes.append(
            f"--strip kept the weights that YOLOv5 predicts with, and dropped: {', '.join(dropped)}."
        )
    elif request.strip:
        operation.notes.append("--strip found no training state to drop.")
    if not release:
        operation.notes += eps_warnings(network, dialect)
    return operation


def _check_run_is_over(checkpoint: Checkpoint) -> None:
    state = checkpoint.training_state
    # A classifier records its epoch for good, and its train.py cannot resume.
    if task_of(network_of(checkpoint.model)) == "classify":
        state = [part for part in state if not part.startswith("epoch")]
    if state:
        raise RequestError(
            f"--classes renumbers the classes, and this file is from the middle of a run ({', '.join(state)}): "
            "--resume would train it against the old labels, and overwrite that run. Pass --strip, then "
            "fine-tune with --weights on labels in the new order."
        )


def _keep_trainable(checkpoint: Checkpoint, operation: Operation) -> bool:
    """Gives whether the file now holds a copy for training beside the model."""
    has_copy = checkpoint.add_training_copy()
    if one_class.has_scoring_row(operation.network):
        operation.notes.append(one_class.BOTH_NOTE if has_copy else one_class.PREDICTS_ONLY_NOTE)
    return has_copy


def _renumber_frozen_layers(checkpoint: Checkpoint, operation: Operation) -> None:
    """A resumed run freezes layers by number: a count of leading layers, or a list of them."""
    for key in ("opt", "train_args"):
        options = checkpoint.entries.get(key)
        frozen = options.get("freeze") if isinstance(options, dict) else None
        is_count = type(frozen) is int or (key == "opt" and isinstance(frozen, list) and len(frozen) == 1)
        numbers: list[Any] = frozen if isinstance(frozen, list) else [frozen]
        if not isinstance(options, dict) or not all(type(number) is int for number in numbers):
            continue
        original = next(iter(operation.originals.values()))
        asked = set(range(min(numbers[0], len(original.model))) if is_count else numbers)
        meant = freezing.meant_by(original, asked)  # a live rewrite may have renumbered the layers since
        layers = [index for index, place in enumerate(operation.engine.places) if place.origin.start in meant]
        count = max(layers, default=-1) + 1
        options["freeze"] = layers if not is_count else [count] if isinstance(frozen, list) else count
        if key == "opt" and options["freeze"] != frozen and checkpoint.training_state:
            operation.notes.append(
                "The run's frozen layers are renumbered. --resume prefers an opt.yaml in the run's folder to the "
                f"file's own options, so set `freeze: {options['freeze']}` there."
            )


def _convert_yaml(old: PathLike, new: PathLike, request: Request, force: bool) -> Conversion:
    if request.strip or request.target == "ultralytics":
        option = "--strip" if request.strip else "--target ultralytics"
        raise RequestError(f"{option} applies to a trained checkpoint, not to a yaml. Leave it out.")
    with files.reading(old) as path:
        network = build.read(path)
    operation = Operation({"model": network}, request, build.dialects_for(network.yaml), has_weights=False)
    operation.run()
    with files.staged(new, force) as temporary:
        temporary.write_text(text.render(network.yaml), encoding="ascii")
        _check_yaml(network, temporary, operation)
        result = operation.report(None, FileInfo.of(old))
        result.output = FileInfo.of(new, temporary)
    return result


def _check_yaml(network: Block, path: Path, operation: Operation) -> None:
    """The text that was written must build the rewritten layers."""
    blueprint = operation.engine.blueprint
    network.yaml = text.read(path)
    _, remark = read_blueprint(network, [blueprint.dialect] if blueprint else [])
    if remark:
        raise ParityError(f"The yaml that was written does not build the rewritten model. {remark}")
