"""The stages of a conversion. Each takes a value and returns one, with its part of the report.

    read → lossy rewrites → recover → exact rewrites → target → write → read back → judge → publish

A live model goes through `rewritten` and `judged_live` alone. A yaml has no weights to judge.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from yolosurgery.backends.own_code import NotImportable, OwnCode
from yolosurgery.checkpoint.checkpoint import Checkpoint, load, read, trained_size, write_and_reread
from yolosurgery.checkpoint.saved_optimizer import SavedOptimizer
from yolosurgery.errors import ParityError, RequestError
from yolosurgery.graph import cost, describe, engine, freezing
from yolosurgery.graph.edit import Outcome
from yolosurgery.graph.engine import Draft
from yolosurgery.graph.lint import check_same_architecture
from yolosurgery.graph.splice import untouched
from yolosurgery.model import one_class
from yolosurgery.model.focus_order import focus_order_doubt, notes_on_code
from yolosurgery.model.network import Network
from yolosurgery.model.origin import later_yolo
from yolosurgery.model.weights import Weights
from yolosurgery.model.wrappers import refresh_wrappers
from yolosurgery.nn.block import layer_name, round_up
from yolosurgery.nn.convs import Focus
from yolosurgery.nn.pools import SPPF
from yolosurgery.nn.rows import Dialect
from yolosurgery.options import Request
from yolosurgery.parity import conversion, lossy
from yolosurgery.parity.correspondence import Correspondence
from yolosurgery.parity.detections import Samples
from yolosurgery.parity.in_repo import Stored, check_in_repo
from yolosurgery.parity.pair import checked_size
from yolosurgery.parity.rebuilding import notes_on_rebuilding
from yolosurgery.recovery.onlooker import Onlooker
from yolosurgery.results import BlockInfo, Change, Conversion, Cost, FileInfo, LayerWidths, Measure, Parity
from yolosurgery.rewrites import merged_head, norm_eps, prune, reweighted, spp, stem
from yolosurgery.rewrites.table import chosen
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike
from yolosurgery.targets import retarget, training
from yolosurgery.targets.releases import RELEASES, Release, candidate_dialects, likely_release
from yolosurgery.yamls import build, text
from yolosurgery.yamls.blueprint import Blueprint

if TYPE_CHECKING:
    from yolosurgery.recovery.tutor import Course, Tutor


_NOT_IMPORTED = "yolosurgery's own Python cannot import this repo, so its blocks were only checked by --python."


@dataclass(frozen=True)
class Job:
    request: Request
    release: Release | None
    draft: Draft
    blocks: Sequence[BlockInfo]  # of the draft
    original: Weights
    costs_before: Sequence[Cost]
    baseline: Weights  # what the exact rewrites must reproduce: the original, or what the lossy ones made of it
    from_baseline: Correspondence
    to_baseline: Correspondence | None = None  # from the original, if there were lossy rewrites
    changes: Sequence[Change] = ()
    notes: Sequence[str] = ()
    widths: Sequence[LayerWidths] = ()
    recovered: "Recovered | None" = None

    def noting(self, *notes: str) -> "Job":
        return replace(self, notes=list(dict.fromkeys([*self.notes, *notes])))


@dataclass(frozen=True)
class Recovered:
    tutor: "Tutor"
    course: "Course"
    untaught: Weights  # as the lossy rewrites left them


@dataclass(frozen=True)
class Converted:
    report: Conversion
    job: Job
    written: Weights
    samples: Samples | None  # the held-out photos of a recovery


def _read(old: PathLike, request: Request, own: OwnCode | None) -> Checkpoint:
    """As a live model of its repo's classes, if there is one. For a stock file with --target, that repo is NEW's."""
    if own is None:
        return load(old)
    checkpoint = read(old, is_fork=True)
    network = checkpoint.weights.predicting
    if request.target and network.can_run and not focus_order_doubt(network):
        return checkpoint
    try:
        return own.load(old, checked_size(request.imgsz))
    except NotImportable:
        if (request.act or request.recover or request.target) and not network.can_run:
            raise
        return replace(checkpoint, notes=(*checkpoint.notes, _NOT_IMPORTED))


def _with_repo(report: Conversion, job: Job, own: OwnCode, old: PathLike, new: Stored) -> Conversion:
    """A model that was live has been measured in its own code already, unless that has an interpreter of its own."""
    original, is_changed = job.original.predicting, bool(job.to_baseline)
    notes = [] if new.network.is_from_file or not job.changes else notes_on_rebuilding(original, new.network)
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
        notes=[*report.notes, *remarks, *notes, *notes_on_code(original)],
    )


@contextmanager
def converting(
    old: PathLike, new: PathLike, request: Request, force: bool, own: OwnCode | None, onlooker: Onlooker
) -> Iterator[Converted]:
    """`new` is published when the block ends, unless that raises or the judge has found a difference."""
    checkpoint = _read(old, request, own)
    job = _rewritten_checkpoint(checkpoint, request, onlooker)
    job = _sure_of_focus_order(job, in_own_code=own is not None)
    with files.staged(new, force) as temporary:
        job, written = _written_and_read_back(
            job, checkpoint, Stored(job.draft.weights.predicting, new, temporary), own
        )
        del checkpoint  # the optimizer state is half of a file, and the check needs the room
        report, samples = _with_recovery(judged(job, written, FileInfo.of(old)), job, written)
        if own and report.passed:
            report = _with_repo(report, job, own, old, Stored(written.predicting, new, temporary))
        if report.passed:
            report = replace(report, output=FileInfo.of(new, temporary))
        yield Converted(report, job, written, samples)
        if not report.passed:
            raise ParityError(f"{report.failure} Nothing was written.", report)


def rewritten(draft: Draft, request: Request, parsers: Sequence[Dialect], onlooker: Onlooker) -> Job:
    """Rewrites the draft's networks in place."""
    job = _started(draft, request, parsers)
    tutor = _tutor(job, onlooker)
    job, channels = _pruned(job, tutor)
    job = _recovered(_with_lossy_rewrites(job), tutor, channels)
    return _for_target(_with_exact_rewrites(job))


def _started(draft: Draft, request: Request, parsers: Sequence[Dialect]) -> Job:
    network, release = draft.weights.trained, RELEASES[request.target] if request.target else None
    check_same_architecture(draft.weights)
    if (
        (later := later_yolo(network))
        and request.stem
        and network.is_from_file
        and Focus.name not in map(layer_name, network.layers)
    ):
        raise RequestError(
            f"This is {later}, and no YOLOv5: it has no Focus to convert. --strip alone saves it as it is."
        )
    costs, original = cost.layer_costs(network), draft.weights.clone()
    blueprint, notes = Blueprint.read(network, parsers)
    if release:
        retarget.check_expressible(network, release)
    network.check_has_layers(request.layers or ())
    if release and request.spp == "sppf" and release.number < SPPF.since:
        raise RequestError(f"{release.name} has no SPPF. Leave out --spp sppf, or use --target v6.0 or later.")
    release, relation = None if network.is_ultralytics_own else release, Correspondence(draft.places, draft.numbers)
    draft, blocks = replace(draft, blueprint=blueprint), describe.block_infos(network)
    job = Job(request, release, draft, blocks, original, costs, original, relation)
    return job.noting(*notes, *(() if request.target else network.anchor_warnings()))


def _edited(job: Job, outcomes: dict[int, Outcome], label: str, is_exact: bool = True) -> Job:
    if not (edits := engine.accepted(job.draft, outcomes, label)):
        return job
    draft, places = engine.apply(job.draft, edits, label)
    blocks = describe.block_infos(draft.weights.trained)
    before, after = list(zip(job.blocks, job.draft.places, strict=True)), list(zip(blocks, places, strict=True))
    changes = [*job.changes, *describe.changes(label, is_exact, edits, before, after)]
    places = [place.through(job.from_baseline.places) for place in places]
    relation = Correspondence(places, job.from_baseline.numbers, draft.kept_classes)
    job = replace(job, draft=draft, blocks=blocks, changes=changes, from_baseline=relation)
    return job.noting(*(edit.note for edit in edits.values() if edit.note))


def _with_chosen(job: Job, are_lossy: bool) -> Job:
    for rewrite in chosen(job.request):
        if rewrite.lossy == are_lossy:
            outcomes = rewrite.survey(job.draft, job.request)
            remarks = rewrite.remarks(job.draft, job.request, outcomes)
            job = _edited(job, outcomes, rewrite.label(job.request), not are_lossy).noting(*remarks)
    return job


def at_trained_size(request: Request, network: Network, entries: Mapping[Any, Any]) -> Request:
    """`entries` are those of the model's checkpoint."""
    if request.recover and request.recover.imgsz is None and (size := trained_size(network, entries)):
        rounded = round_up(size, int(max([32, *network.strides]))) if network.head.is_detector else size
        return replace(request, recover=replace(request.recover, imgsz=rounded))
    return request


def _tutor(job: Job, onlooker: Onlooker) -> "Tutor | None":
    """The other stages are first rehearsed on a copy, so that no refusal has to wait for the training."""
    if not (wanted := job.request.recover):
        return None
    from yolosurgery.recovery.tutor import Tutor  # a plain conversion does without its imports

    rehearsal, _ = _pruned(
        replace(job, draft=replace(job.draft, weights=job.draft.weights.clone(), training=None)), None
    )
    rehearsal = _for_target(_with_exact_rewrites(_with_lossy_rewrites(rehearsal)))
    if rehearsal.to_baseline is None:
        return None
    return Tutor(job.original.predicting, wanted, rehearsal.draft.kept_classes, onlooker)


def _pruned(job: Job, tutor: "Tutor | None") -> tuple[Job, Mapping[str, Tensor]]:
    """Also gives the channels that each narrowed convolution keeps."""
    if not (share := job.request.prune):
        return job, {}
    selection = prune.select(job.original.predicting, share, job.draft.has_weights, tutor.ranking() if tutor else None)
    job = _edited(job, engine.survey(job.draft, partial(prune.plan, selection=selection)), f"--prune {share:g}", False)
    return replace(job, widths=prune.widths(job.original.trained, job.draft.weights.trained)), selection.outputs


def _recovered(job: Job, tutor: "Tutor | None", channels: Mapping[str, Tensor]) -> Job:
    if not (tutor and job.to_baseline):
        return job.noting("--recover had nothing to mend, and did not run.") if job.request.recover else job
    course = tutor.teach(job.baseline.predicting, job.to_baseline.spans, channels)
    if job.draft.training:
        for parameter in job.draft.weights.trained.root.parameters():
            job.draft.training.state.pop(parameter, None)  # it is the history of other weights
    outcomes = engine.survey(job.draft, partial(reweighted.plan, tensors=course.tensors))
    engine.apply(job.draft, engine.accepted(job.draft, outcomes, "--recover"), "--recover")
    recovered = Recovered(tutor, course, job.baseline)
    return replace(job, baseline=job.draft.weights.clone(), recovered=recovered).noting(*tutor.notes)


def _with_lossy_rewrites(job: Job) -> Job:
    job = _with_chosen(job, are_lossy=True)
    if not job.changes:
        return job
    afresh = Correspondence(untouched(len(job.draft.places)), job.draft.numbers)
    return replace(job, baseline=job.draft.weights.clone(), to_baseline=job.from_baseline, from_baseline=afresh)


def _with_exact_rewrites(job: Job) -> Job:
    """Those that the target needs surround those that were asked for."""
    release, label = job.release, f"--target {job.request.target}"
    if release:
        job = _edited(job, engine.survey(job.draft, merged_head.plan), label)
    if release and release.optimizer_layout and job.draft.weights.trained.yaml:  # it trains, and rebuilds to do so
        job = _edited(job, engine.survey(job.draft, norm_eps.plan), label)
    job = _with_chosen(job, are_lossy=False)
    if release:
        job = _edited(job, engine.survey(job.draft, stem.plan_for_stock), label)
    if release and release.number < SPPF.since:
        job = _edited(job, engine.survey(job.draft, partial(spp.plan, request=Request(spp="spp"))), label)
    return job


def _for_target(job: Job) -> Job:
    """Leaves the yaml true to the layers, for the release that was named or else for the likeliest."""
    if release := job.release:
        job = replace(job, draft=retarget.fitted(job.draft, release))
        job = job.noting(*training.notes_for(release, job.draft.weights.trained))
    elif job.request.target:
        job = job.noting("--target ultralytics: this is already a model of the ultralytics package.")
    if job.changes or job.release:
        engine.write_yaml(job.draft)
    if job.release and not job.original.trained.is_from_file:
        job = job.noting(*Blueprint.read(job.draft.weights.trained, [job.release.dialect])[1])
    freezing.follow(job.draft.weights, job.draft.places)
    return job.noting(*training.notes_on_rows(job.draft, job.request)) if job.changes and not job.release else job


def _rewritten_checkpoint(checkpoint: Checkpoint, request: Request, onlooker: Onlooker) -> Job:
    """Carries along all that the file holds beside its models."""
    checkpoint.drop_training_copy()  # it is made anew from the result
    stripped = checkpoint.strip() if request.strip else []
    if request.recover and checkpoint.training_state:
        stripped = checkpoint.strip(option="--recover")
    request = at_trained_size(request, checkpoint.weights.predicting, checkpoint.entries)
    network, saved = checkpoint.weights.trained, checkpoint.entries.get("optimizer")
    optimizer, parameters = SavedOptimizer.of(saved, network), set(network.root.parameters())
    _, dialect = likely_release(network, checkpoint.entries)
    draft = replace(Draft.of(checkpoint.weights), training=optimizer.training if optimizer else None)
    job = rewritten(
        draft, request, candidate_dialects(dialect, saved is not None or not network.is_from_file), onlooker
    )
    if saved is not None and not optimizer and (job.release or parameters != set(network.root.parameters())):
        raise RequestError(
            "The optimizer state is not laid out as any release lays it out, so it cannot be carried over. "
            "Pass --strip to drop the training state."
        )
    if job.draft.kept_classes:
        checkpoint.check_run_is_over()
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


def _sure_of_focus_order(job: Job, in_own_code: bool) -> Job:
    """Our check runs stock's Focus on both sides, so it cannot see that a fork's is another."""
    restacks = job.request.target or any(change.option.startswith("--stem") for change in job.changes)
    doubt = focus_order_doubt(job.original.predicting) if restacks else None
    if doubt and in_own_code and (job.request.target or job.to_baseline):
        # With these, --python never runs OLD.
        raise RequestError(f"{doubt} First convert with only --stem conv and --repo; then convert the result.")
    if doubt and not in_own_code:
        raise RequestError(
            f"{doubt} Rewritten as stock's, it could give a wrong model that still passes the check. "
            f"{job.original.predicting.way_to_run}. --strip alone saves it as it is."
        )
    return job.noting(f"{doubt} The verdict holds only if --repo is the code that trained it.") if doubt else job


def _written_and_read_back(job: Job, checkpoint: Checkpoint, new: Stored, own: OwnCode | None) -> tuple[Job, Weights]:
    assert new.path
    has_copy = checkpoint.add_training_copy()
    written = write_and_reread(checkpoint, Path(new.path), is_fork=own is not None)
    job = job.noting(*one_class.notes_on_file(job.draft.weights.trained, has_copy))
    job = job.noting(*training.notes_on_torch(job.release, written)) if job.release else job
    weights = (
        own.enliven(written, new.path, new.shown_as) if own and not new.network.is_from_file else written
    ).weights
    return job, Weights(weights.predicting) if has_copy else weights


def _measured(job: Job, results: Weights) -> tuple[Parity, list[Measure]]:
    """Nothing is compared with its own copy: after lossy rewrites alone, the result meets only the original."""
    if job.to_baseline is None:
        return conversion.check(job.baseline, results, job.from_baseline), []
    has_more = job.release or any(change.exact for change in job.changes)
    parity = conversion.check(job.baseline, results, job.from_baseline) if has_more else lossy.NOTHING_TO_EQUAL
    as_rewritten = job.recovered.untaught if job.recovered else job.baseline if has_more else results
    failure = parity.failure or lossy.first_harm(job.original, as_rewritten, job.to_baseline)
    moved: list[Measure] = []
    if not failure:
        moved, failure = lossy.difference(job.original.predicting, results.predicting, job.draft.kept_classes)
    return replace(parity, passed=failure is None, failure=failure), moved


def judged(job: Job, results: Weights | None, source: FileInfo | None) -> Conversion:
    """Measures `results`, the models as they will be delivered. A yaml has none."""
    parity, moved = _measured(job, results) if results else (None, [])
    network, passed = job.draft.weights.trained, parity is None or parity.passed
    broken = [] if passed else [name for each in job.original for name in each.broken_tensors()]
    if parity and broken:
        parity = replace(
            parity, failure=f"{parity.failure} Its {broken[0]} holds NaN or infinity: use an earlier epoch."
        )
    costs = cost.layer_costs(network, with_shapes=passed)  # a wrong model's layers may not fit together
    changes = [
        replace(
            change,
            cost_before=cost.total([job.costs_before[number] for number in change.layers]),
            cost_after=cost.total([c for c, n in zip(costs, job.draft.numbers, strict=True) if n in change.layers]),
        )
        for change in job.changes
    ]
    totals = cost.total(job.costs_before), cost.total(costs)
    return Conversion(
        passed,
        source,
        None,
        changes,
        list(job.notes),
        network.unknown_parts(),
        *totals,
        parity,
        moved,
        widths=list(job.widths),
    )


def _with_recovery(report: Conversion, job: Job, results: Weights) -> tuple[Conversion, Samples | None]:
    if not (job.recovered and report.passed):
        return report, None
    recovery, samples = job.recovered.tutor.report(job.recovered.course, results.predicting)
    return replace(report, passed=recovery.failure is None, recovery=recovery), samples


def judged_live(job: Job) -> Conversion:
    job = _sure_of_focus_order(job, in_own_code=False)  # only a model from `load` can be in doubt
    report, _ = _with_recovery(judged(job, job.draft.weights, None), job, job.draft.weights)
    if not report.passed:
        raise ParityError(f"{report.failure} The model is unchanged.", report)
    return report


def converted_yaml(old: PathLike, new: PathLike, request: Request, force: bool) -> Conversion:
    with files.reading(old) as path:
        network = build.read(path)
    draft = Draft.of(Weights(network), has_weights=False)
    job = rewritten(draft, request, build.dialects_for(network.root.yaml), Onlooker())
    with files.staged(new, force) as temporary:
        temporary.write_text(text.render(network.root.yaml), encoding="ascii")
        network.root.yaml = text.read(temporary)
        _, untrue = Blueprint.read(network, [job.draft.blueprint.dialect] if job.draft.blueprint else [])
        if untrue:
            raise ParityError(f"The yaml that was written does not build the rewritten model. {untrue[0]}")
        return replace(judged(job, None, FileInfo.of(old)), output=FileInfo.of(new, temporary))
