"""From one checkpoint file to another."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from yolosurgery.backends.image_size import checked_size
from yolosurgery.backends.repo.loader import NotImportable, RepoLoader
from yolosurgery.checkpoint.checkpoint import Checkpoint, load, read, read_state_dict, write_and_reread
from yolosurgery.checkpoint.saved_optimizer import SavedOptimizer
from yolosurgery.errors import ParityError, RequestError
from yolosurgery.flags import flag
from yolosurgery.graph import cost
from yolosurgery.graph.engine import Draft
from yolosurgery.model import one_class
from yolosurgery.model.focus_order import focus_order_doubt
from yolosurgery.model.weights import Weights
from yolosurgery.model.wrappers import refresh_wrappers
from yolosurgery.options import RewriteOptions
from yolosurgery.parity.in_repo import Stored, check_in_repo
from yolosurgery.parity.metrics.detections import Samples
from yolosurgery.parity.rebuilding import notes_on_rebuilding
from yolosurgery.pipeline.job import Job
from yolosurgery.pipeline.judging import judged, sure_of_focus_order, with_recovery
from yolosurgery.pipeline.stages import rewritten
from yolosurgery.recovery.onlooker import Onlooker
from yolosurgery.results import Conversion, FileInfo, Transfer
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike
from yolosurgery.targets import retarget, training
from yolosurgery.targets.releases import candidate_dialects, likely_release
from yolosurgery.transfer import state_dicts
from yolosurgery.transfer.architecture import read_yaml

_NOT_IMPORTED = "yolosurgery's own Python cannot import this repo, so its blocks were only checked by --python."


@dataclass(frozen=True)
class Converted:
    report: Conversion
    job: Job
    written: Weights
    samples: Samples | None  # the held-out photos of a recovery


def _opened(old: PathLike, options: RewriteOptions, own: RepoLoader | None) -> Checkpoint:
    """As a live model of its repo's classes, if there is one. For a stock file with --target, that repo is NEW's."""
    if own is None:
        return load(old)
    checkpoint = read(old, is_fork=True)
    network = checkpoint.weights.predicting
    if options.target and not options.cfg and network.can_run and not focus_order_doubt(network):
        return checkpoint
    try:
        return own.load(old, checked_size(options.imgsz))
    except NotImportable:
        if options.cfg or ((options.act or options.recover or options.target) and not network.can_run):
            raise
        return replace(checkpoint, notes=(*checkpoint.notes, _NOT_IMPORTED))


def rewritten_file(
    old: PathLike, options: RewriteOptions, own: RepoLoader | None, onlooker: Onlooker
) -> tuple[Checkpoint, Job]:
    if not (options.cfg and (stored := read_state_dict(old))):
        checkpoint = _opened(old, options, own)
        return checkpoint, _rewritten_checkpoint(checkpoint, options, onlooker)
    checkpoint = state_dicts.checkpoint_of(*stored, read_yaml(options.cfg), own.build if own else None)
    transfer = Transfer(cost.parameters(checkpoint.model), 0, 0, [])
    job = _rewritten_checkpoint(checkpoint, replace(options, cfg=None), onlooker)
    return checkpoint, replace(job, transfer=transfer, is_of_state_dict=True)


def _with_repo(report: Conversion, job: Job, own: RepoLoader, old: PathLike, new: Stored) -> Conversion:
    """A model that was live has been measured in its own code already, unless that has an interpreter of its own."""
    original, is_changed = job.original.predicting, bool(job.to_baseline or job.is_of_state_dict)
    notes = (
        []
        if new.network.is_from_file or not job.changes
        else notes_on_rebuilding(original, new.network, job.draft.numbers)
    )
    if not original.is_from_file and job.release:  # NEW is no longer for this repo
        new = new._replace(path=None)
    if original.is_from_file or is_changed or own.repo.has_own_python:
        before = Stored(
            job.baseline.predicting, old, None if is_changed or (job.release and original.is_from_file) else old
        )
        parity, remarks = check_in_repo(own, before, new, job.from_baseline)
    else:
        parity, remarks = report.parity, []
    return replace(
        report,
        passed=not parity or parity.passed,
        repo_parity=parity,
        notes=[*report.notes, *remarks, *notes],
    )


@contextmanager
def converting(
    old: PathLike, new: PathLike, options: RewriteOptions, force: bool, own: RepoLoader | None, onlooker: Onlooker
) -> Iterator[Converted]:
    """`new` is published when the block ends, unless that raises or the judge has found a difference."""
    checkpoint, job = rewritten_file(old, options, own, onlooker)
    job = sure_of_focus_order(job, in_own_code=own is not None)
    onlooker.backup.release()
    with files.staged(new, force) as temporary:
        job, written = _written_and_read_back(
            job, checkpoint, Stored(job.draft.weights.predicting, new, temporary), own
        )
        del checkpoint  # the optimizer state is half of a file, and the check needs the room
        report, samples = with_recovery(judged(job, written, FileInfo.of(old)), job, written)
        if own and report.passed and report.parity:
            report = _with_repo(report, job, own, old, Stored(written.predicting, new, temporary))
        if report.passed:
            report = replace(report, output=FileInfo.of(new, temporary))
        yield Converted(report, job, written, samples)
        if not report.passed:
            raise ParityError(f"{report.failure} Nothing was written.", report)


def _rewritten_checkpoint(checkpoint: Checkpoint, options: RewriteOptions, onlooker: Onlooker) -> Job:
    """Carries along all that the file holds beside its models."""
    checkpoint.drop_training_copy()  # it is made anew from the result
    stripped = checkpoint.strip() if options.strip else []
    if options.recover and checkpoint.training_state:
        stripped = checkpoint.strip(option="--recover")
    network, saved = checkpoint.weights.trained, checkpoint.entries.get("optimizer")
    optimizer, parameters = SavedOptimizer.of(saved, network), set(network.root.parameters())
    _, dialect = likely_release(network, checkpoint.entries)
    draft = replace(Draft.of(checkpoint.weights), training=optimizer.training if optimizer else None)
    job = rewritten(
        draft, options, candidate_dialects(dialect, saved is not None or not network.is_from_file), onlooker
    )
    if saved is not None and not optimizer and (job.release or parameters != set(network.root.parameters())):
        raise RequestError(
            "The optimizer state is not laid out as any release lays it out, so it cannot be carried over. "
            f"Pass {flag('--strip', True)} to drop the training state."
        )
    if job.draft.interface.classes:
        checkpoint.check_run_is_over()
    if job.recovered:
        checkpoint.update_trained_size()
    if job.release:
        retarget.retarget(checkpoint, job.release)
    if optimizer:
        layout = job.release.optimizer_layout if job.release else None
        checkpoint.content["optimizer"] = optimizer.state_dict(network, layout)
    for model in checkpoint.models.values():
        refresh_wrappers(model)
    frozen = checkpoint.renumber_frozen_layers(job.original.trained, job.draft.places)
    job = replace(job, draft=replace(job.draft, training=None))
    return job.noting(
        *checkpoint.notes, *frozen, *stripped, *(() if job.release else training.notes_on_eps(network, dialect))
    )


def _written_and_read_back(
    job: Job, checkpoint: Checkpoint, new: Stored, own: RepoLoader | None
) -> tuple[Job, Weights]:
    assert new.path
    has_copy = checkpoint.add_training_copy()
    written = write_and_reread(checkpoint, Path(new.path), is_fork=own is not None)
    job = job.noting(*one_class.notes_on_file(job.draft.weights.trained, has_copy))
    if job.options.strides and job.draft.interface.anchors:
        job = job.noting(*training.notes_on_dropped_levels(job.draft.weights.trained, new.shown_as))
    job = job.noting(*training.notes_on_torch(job.release, written)) if job.release else job
    weights = (
        own.load_with_repo_classes(written, new.path, new.shown_as) if own and not new.network.is_from_file else written
    ).weights
    return job, Weights(weights.predicting) if has_copy else weights
