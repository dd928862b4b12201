"""Converting one checkpoint file into another: read, rewrite, write, read back, judge, publish."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from yolosurgery.backends.open_model import open_model
from yolosurgery.backends.repo.loader import NotImportable, RepoLoader
from yolosurgery.checkpoint.checkpoint import Checkpoint, read_state_dict, replace_history, write_and_reread
from yolosurgery.checkpoint.saved_optimizer import SavedOptimizer
from yolosurgery.errors import InputError, OutputError, ParityError, RequestError
from yolosurgery.flags import flag
from yolosurgery.graph import cost
from yolosurgery.graph.engine import Draft
from yolosurgery.model import history, one_class
from yolosurgery.model.weights import Weights
from yolosurgery.model.wrappers import refresh_wrappers
from yolosurgery.options import ConvertOptions
from yolosurgery.pipeline import preflight
from yolosurgery.pipeline.conversion_report import JudgedParts, build_report, judge_rewrites
from yolosurgery.pipeline.job import Job
from yolosurgery.pipeline.recovery_stage import RecoveryStage
from yolosurgery.pipeline.repo_checks import ModelFile, judge_in_repo, notes_on_rebuilding
from yolosurgery.pipeline.stages import start_job
from yolosurgery.recovery.progress import InterruptHandler
from yolosurgery.results import Conversion, FileInfo, Transfer
from yolosurgery.safety import files
from yolosurgery.safety.memory import translate_out_of_memory
from yolosurgery.targets import retarget, training
from yolosurgery.targets.releases import guess_release, rank_dialects
from yolosurgery.transfer import state_dicts
from yolosurgery.transfer.architecture import read_yaml

_NOT_IMPORTED = "yolosurgery's own Python cannot import this repo, so its blocks were only checked by --python."


class Source(NamedTuple):
    """The file to convert."""

    checkpoint: Checkpoint
    is_state_dict: bool  # so the checkpoint was built from the yaml of --cfg


def convert_checkpoint(
    options: ConvertOptions, loader: RepoLoader | None, interrupts: InterruptHandler | None = None
) -> Conversion:
    """Convert `options.old`, and publish `options.new` only if the judge passes the bytes that were written.

    `interrupts` is for a caller that has to know of a Ctrl-C during a recovery, or to end one early itself.
    """
    with RecoveryStage(options.new, interrupts) as recovery, translate_out_of_memory():
        source = open_source(options, loader)
        source_info = FileInfo.of(options.old)
        steps = history.add_step(
            history.of_weights(source.checkpoint.weights), "convert", [source_info.sha256], options
        )
        recovery.backup.history = steps
        preflight.check_classes_can_be_stored(source.checkpoint.weights.predicting, options)
        job = rewrite_checkpoint(source, options, recovery, loader)
        job = preflight.check_conversion(job, has_repo=loader is not None)
        with files.atomic_write(options.new, options.force) as temporary:
            # The verdict comes from the written file, and belongs in it. So it is first written with the likeliest.
            expected = history.with_verdict(steps, "PASS")
            job, written = _write_and_read_back(job, source.checkpoint, temporary, options, loader, expected)
            del source  # the optimizer state is half of a file, and the comparison needs the room
            parts = judge_rewrites(job, written)
            if not parts.failed:
                parts.recovery = recovery.judge(job, written)
            if loader and not parts.failed:
                job = _judge_with_repo(job, parts, written, temporary, options, loader)
            report = build_report(job, parts, source_info)
            if not report.passed:
                _write_page(options, report, job, written, parts)
                raise ParityError(f"{report.failure} Nothing was written.", report)
            if report.verdict != "PASS":
                replace_history(temporary, history.with_verdict(steps, report.verdict), is_fork=loader is not None)
            report = replace(report, output=FileInfo.of(options.new, temporary))
    try:
        _write_page(options, report, job, written, parts)
    except OutputError as error:
        raise OutputError(f"{options.new} passed and was written, but its page was not. {error}") from error
    return report


def open_source(options: ConvertOptions, loader: RepoLoader | None) -> Source:
    """Read the old file: as a state dict for --cfg, as a live model of its repo's classes, or with no code at all."""
    if options.cfg and (stored := read_state_dict(options.old)):
        checkpoint = state_dicts.build_checkpoint(*stored, read_yaml(options.cfg), loader.build if loader else None)
        return Source(checkpoint, is_state_dict=True)

    model = open_model(options.old, is_fork=loader is not None)
    repo_is_the_targets = options.target and not options.cfg
    if loader is None or (repo_is_the_targets and preflight.runs_without_repo(model.network)):
        return Source(model.checkpoint, is_state_dict=False)
    try:
        return Source(open_model(options.old, loader, options.imgsz).checkpoint, is_state_dict=False)
    except NotImportable:
        needs_whole_model = options.act or options.recover or options.target
        if options.cfg or (needs_whole_model and not model.network.can_run):
            raise
        return Source(replace(model.checkpoint, notes=(*model.checkpoint.notes, _NOT_IMPORTED)), is_state_dict=False)


def rewrite_checkpoint(
    source: Source, options: ConvertOptions, recovery: RecoveryStage, loader: RepoLoader | None
) -> Job:
    """Rewrite the checkpoint's models in place, and bring along all else that it holds, such as the optimizer state."""
    checkpoint = source.checkpoint
    parameter_count = cost.count_parameters(checkpoint.model)
    checkpoint.drop_training_copy()  # it is made anew from the result
    strip_notes = checkpoint.strip() if options.strip else []
    if options.recover and checkpoint.training_state:
        strip_notes = checkpoint.strip(option="--recover")

    network = checkpoint.weights.trained
    old_parameters = set(network.root.parameters())
    optimizer_state = checkpoint.entries.get("optimizer")
    optimizer = SavedOptimizer.from_state_dict(optimizer_state, network)
    _, dialect = guess_release(network, checkpoint.entries)
    dialects = rank_dialects(dialect, optimizer_state is not None or not network.is_from_file)
    draft = replace(Draft.from_weights(checkpoint.weights), training=optimizer.training if optimizer else None)

    job = start_job(draft, replace(options, cfg=None) if source.is_state_dict else options, dialects)
    if source.is_state_dict:
        job = replace(job, is_from_state_dict=True, transfer=Transfer(parameter_count, new=0, dropped=0, layers=[]))
    job = recovery.apply_rewrites(job, partial(_try_in_repo, checkpoint, options, loader) if loader else None)

    has_unknown_optimizer = optimizer_state is not None and optimizer is None
    if has_unknown_optimizer and (job.release or old_parameters != set(network.root.parameters())):
        raise RequestError(
            "The optimizer state is not laid out as any release lays it out, so it cannot be carried over. Pass "
            f"{flag('--strip', True)} to drop the training state."
        )
    if job.draft.interface.classes:
        checkpoint.check_not_resumable()
    if job.unrecovered:
        checkpoint.update_trained_size()
    if job.release:
        retarget.retarget(checkpoint, job.release)
    if optimizer:
        checkpoint.content["optimizer"] = optimizer.state_dict(
            network, job.release.optimizer_layout if job.release else None
        )
    for model in checkpoint.models.values():
        refresh_wrappers(model)

    freeze_notes = checkpoint.renumber_frozen_layers(job.original.trained, job.draft.layer_origins)
    job = replace(job, draft=replace(job.draft, training=None)).with_notes(
        *checkpoint.notes, *freeze_notes, *strip_notes
    )
    return job if job.release else job.with_notes(*training.notes_on_eps(network, dialect))


def _write_and_read_back(
    job: Job,
    checkpoint: Checkpoint,
    path: Path,
    options: ConvertOptions,
    loader: RepoLoader | None,
    steps: history.History,
) -> tuple[Job, Weights]:
    """Write the checkpoint to a temporary path. Return the job with notes on the file, and the models read from it."""
    network = job.draft.weights.trained
    has_training_copy = checkpoint.add_training_copy()
    history.record(checkpoint.weights, steps)
    written = write_and_reread(checkpoint, path, is_fork=loader is not None)
    job = job.with_notes(*one_class.training_notes(network, has_training_copy))
    job = job.with_notes(*training.notes_on_file_name(written.weights.predicting, options.new))
    if job.options.strides and job.draft.interface.anchors:
        job = job.with_notes(*training.notes_on_dropped_levels(network, options.new))
    if job.release:
        job = job.with_notes(*training.notes_on_torch(job.release, written))
    if loader and not job.draft.weights.predicting.is_from_file:
        written = loader.load_with_repo_classes(written, path, options.new)
    return job, Weights(written.weights.predicting) if has_training_copy else written.weights


def _judge_with_repo(
    job: Job, parts: JudgedParts, written: Weights, path: Path, options: ConvertOptions, loader: RepoLoader
) -> Job:
    """Add the repo's own run of the new file to `parts`, and return the job with notes on it."""
    if parts.rewrites is None:
        return job
    network = written.predicting
    rebuilding_notes = []
    if job.changes and not network.is_from_file:
        rebuilding_notes = notes_on_rebuilding(job.original.predicting, network, job.draft.input_numbers)
    parts.in_repo, notes = judge_in_repo(
        loader, job, options.old, ModelFile(network, options.new, path), parts.rewrites
    )
    return job.with_notes(*notes, *rebuilding_notes)


def _try_in_repo(source: Checkpoint, options: ConvertOptions, loader: RepoLoader, rehearsal: Job) -> None:
    """Write a recovery's rehearsal to a scratch file, and refuse to train if the repo's code cannot run that."""
    job = preflight.check_conversion(rehearsal, has_repo=True)
    checkpoint = replace(source, content={"epoch": -1, "model": job.draft.weights.trained.root, "optimizer": None})
    if job.release:
        retarget.retarget(checkpoint, job.release)
    with TemporaryDirectory(prefix="yolosurgery-") as folder:
        path = Path(folder, Path(options.new).name)
        job, written = _write_and_read_back(job, checkpoint, path, options, loader, steps=[])
        parts = judge_rewrites(job, written)
        if not parts.failed:
            job = _judge_with_repo(job, parts, written, path, options, loader)
    if parts.failed:
        failure = build_report(job, parts, None).failure
        raise InputError(
            f"Before the training, {flag('--repo')} was tried on an unrecovered copy. {failure} Nothing was written."
        )


def _write_page(options: ConvertOptions, report: Conversion, job: Job, written: Weights, parts: JudgedParts) -> None:
    if options.report:
        from yolosurgery.pipeline.conversion_page import write_conversion_page  # a plain conversion is faster without

        write_conversion_page(options, report, job, written, parts)
