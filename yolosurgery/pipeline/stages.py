"""The stages that change a draft, up to what its target expects."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from yolosurgery.errors import RequestError
from yolosurgery.flags import Label, flag
from yolosurgery.graph import cost, describe, engine, freezing
from yolosurgery.graph.edit import Outcome
from yolosurgery.graph.engine import Draft
from yolosurgery.graph.lint import check_same_architecture
from yolosurgery.graph.splice import untouched
from yolosurgery.model import trained_size
from yolosurgery.model.network import Network, with_tensors
from yolosurgery.model.origin import later_yolo
from yolosurgery.model.weights import Weights
from yolosurgery.nn.block import layer_name
from yolosurgery.nn.convs import Focus
from yolosurgery.nn.pools import SPPF
from yolosurgery.nn.rows import Dialect
from yolosurgery.options import RewriteOptions
from yolosurgery.parity.layer_mapping import LayerMapping
from yolosurgery.pipeline.cfg_stage import carried
from yolosurgery.pipeline.job import Job, Recovered
from yolosurgery.pipeline.judging import check_is_finite
from yolosurgery.recovery.onlooker import Onlooker
from yolosurgery.rewrites import merged_head, norm_eps, prune, reweighted, spp, stem
from yolosurgery.rewrites.table import chosen
from yolosurgery.targets import retarget, training
from yolosurgery.targets.releases import RELEASES
from yolosurgery.yamls.model_yaml import ModelYaml

if TYPE_CHECKING:
    from yolosurgery.recovery.trainer import RecoveryTrainer


def rewritten(draft: Draft, options: RewriteOptions, parsers: Sequence[Dialect], onlooker: Onlooker) -> Job:
    """Rewrites the draft's networks in place."""
    job = carried(_started(draft, options, parsers), parsers)
    if job.release and options.cfg:
        retarget.check_expressible(job.draft.weights.trained, job.release, job.draft.labels)
    tutor = _tutor(job, onlooker)
    job, channels = _pruned(job, tutor)
    job = _recovered(_with_lossy_rewrites(job), tutor, channels, onlooker)
    return _for_target(_with_exact_rewrites(job))


def _started(draft: Draft, options: RewriteOptions, parsers: Sequence[Dialect]) -> Job:
    network, release = draft.weights.trained, RELEASES[options.target] if options.target else None
    check_same_architecture(draft.weights)
    if (
        (later := later_yolo(network))
        and options.stem
        and network.is_from_file
        and Focus.name not in map(layer_name, network.layers)
    ):
        raise RequestError(
            f"This is {later}, and no YOLOv5: it has no Focus to convert. {flag('--strip', True)} alone saves it as "
            "it is."
        )
    costs, original = cost.layer_costs(network), draft.weights.clone()
    model_yaml, notes = ModelYaml.read(network, parsers)
    if release and not options.cfg:
        retarget.check_expressible(network, release)
    network.check_has_layers(options.layers or ())
    if draft.has_weights and (options.allow_lossy or options.cfg):  # these compute with the weights before any check
        check_is_finite(draft.weights)
    if release and options.spp == "sppf" and release.number < SPPF.since:
        raise RequestError(
            f"{release.name} has no SPPF. Leave out {flag('--spp', 'sppf')}, or use {flag('--target', 'v6.0')} or "
            "later."
        )
    release, relation = None if network.is_ultralytics_own else release, LayerMapping(draft.places, draft.numbers)
    draft, blocks = replace(draft, model_yaml=model_yaml), describe.block_infos(network)
    job = Job(options, release, draft, blocks, original, costs, original, relation)
    return job.noting(*(() if options.cfg else notes), *(() if options.target else network.anchor_warnings()))


def _edited(job: Job, outcomes: dict[int, Outcome], label: Label, is_exact: bool = True) -> Job:
    if not (edits := engine.accepted(job.draft, outcomes, label)):
        return job
    draft, places = engine.apply(job.draft, edits, label)
    blocks = describe.block_infos(draft.weights.trained)
    before, after = list(zip(job.blocks, job.draft.places, strict=True)), list(zip(blocks, places, strict=True))
    changes = [*job.changes, *describe.changes(str(label), is_exact, edits, before, after)]
    places = [place.through(job.from_baseline.places) for place in places]
    relation = replace(job.from_baseline, places=places)
    for edit in edits.values():
        relation = replace(relation, interface=relation.interface.then(edit.interface))
    job = replace(job, draft=draft, blocks=blocks, changes=changes, from_baseline=relation)
    return job.noting(*(edit.note for edit in edits.values() if edit.note))


def _with_chosen(job: Job, are_lossy: bool) -> Job:
    for rewrite in chosen(job.options):
        if rewrite.lossy == are_lossy:
            outcomes = rewrite.survey(job.draft, job.options)
            remarks = rewrite.remarks(job.draft, job.options, outcomes)
            job = _edited(job, outcomes, rewrite.label(job.options), not are_lossy).noting(*remarks)
    return job


def _tutor(job: Job, onlooker: Onlooker) -> "RecoveryTrainer | None":
    """The other stages are first rehearsed on a copy, so that no refusal has to wait for the training."""
    if not job.options.recover:
        return None
    from yolosurgery.recovery.trainer import RecoveryTrainer  # a plain conversion does without its imports

    rehearsal, _ = _pruned(
        replace(job, draft=replace(job.draft, weights=job.draft.weights.clone(), training=None)), None
    )
    rehearsal = _for_target(_with_exact_rewrites(_with_lossy_rewrites(rehearsal)))
    if rehearsal.to_baseline is None:
        return None
    results = (tensor for network in rehearsal.draft.weights for tensor in network.root.state_dict().values())
    onlooker.backup.reserve(sum(tensor.nbytes for tensor in results))
    return RecoveryTrainer(job.original.predicting, job.options, rehearsal.draft.interface.kept[0], onlooker)


def _pruned(job: Job, tutor: "RecoveryTrainer | None") -> tuple[Job, Mapping[str, Tensor]]:
    """Also gives the channels that each narrowed convolution keeps."""
    if not (share := job.options.prune):
        return job, {}
    selection = prune.select(job.original.predicting, share, job.draft.has_weights, tutor.ranking() if tutor else None)
    job = _edited(
        job, engine.survey(job.draft, partial(prune.plan, selection=selection)), Label("--prune", share), False
    )
    return replace(job, widths=prune.widths(job.original.trained, job.draft.weights.trained)), selection.outputs


def _as_trained(job: Job, tensors: Mapping[str, Tensor], size: int | None) -> Network:
    """Return the model as the recovery left it, with a true yaml and none of the later stages."""
    network = with_tensors(job.baseline.predicting, tensors)
    engine.write_yaml(replace(job.draft, weights=Weights(network)))
    if size:
        trained_size.record(network.root, size)
    return network


def _recovered(job: Job, tutor: "RecoveryTrainer | None", channels: Mapping[str, Tensor], onlooker: Onlooker) -> Job:
    if not (tutor and job.to_baseline):
        return job.noting("--recover had nothing to mend, and did not run.") if job.options.recover else job
    course = tutor.teach(job.baseline.predicting, job.to_baseline, channels)
    size = tutor.new_trained_size if course.tensors else None
    if course.tensors:
        onlooker.backup.keep(partial(_as_trained, job, course.tensors, size))
    if size:
        for network in job.draft.weights:
            trained_size.record(network.root, size)
    if job.draft.training:
        for parameter in job.draft.weights.trained.root.parameters():
            job.draft.training.state.pop(parameter, None)  # it is the history of other weights
    outcomes = engine.survey(job.draft, partial(reweighted.plan, tensors=course.tensors))
    engine.apply(job.draft, engine.accepted(job.draft, outcomes, Label("--recover")), Label("--recover"))
    recovered = Recovered(tutor, course, job.baseline)
    return replace(job, baseline=job.draft.weights.clone(), recovered=recovered).noting(*tutor.notes)


def _with_lossy_rewrites(job: Job) -> Job:
    job = _with_chosen(job, are_lossy=True)
    if all(change.exact for change in job.changes):
        return job
    afresh = LayerMapping(untouched(len(job.draft.places)), job.draft.numbers)
    return replace(job, baseline=job.draft.weights.clone(), to_baseline=job.from_baseline, from_baseline=afresh)


def _with_exact_rewrites(job: Job) -> Job:
    """Those that the target needs surround those that were asked for."""
    release, label = job.release, Label("--target", job.options.target)
    if release:
        job = _edited(job, engine.survey(job.draft, merged_head.plan), label)
    if release and release.optimizer_layout and job.draft.weights.trained.yaml:  # it trains, and rebuilds to do so
        job = _edited(job, engine.survey(job.draft, norm_eps.plan), label)
    job = _with_chosen(job, are_lossy=False)
    if release:
        job = _edited(job, engine.survey(job.draft, stem.plan_for_stock), label)
    if release and release.number < SPPF.since:
        job = _edited(job, engine.survey(job.draft, partial(spp.plan, options=RewriteOptions(spp="spp"))), label)
    return job


def _for_target(job: Job) -> Job:
    """Leaves the yaml true to the layers, for the release that was named or else for the likeliest."""
    if release := job.release:
        job = replace(job, draft=retarget.fitted(job.draft, release))
        job = job.noting(*training.notes_for(release, job.draft.weights.trained))
    elif job.options.target:
        job = job.noting("--target ultralytics: this is already a model of the ultralytics package.")
    if job.changes or job.release:
        engine.write_yaml(job.draft)
        job = job.noting(*training.notes_on_activations(job.draft), *training.notes_on_tensorflow(job.options))
    if job.release and not job.original.trained.is_from_file:
        job = job.noting(*ModelYaml.read(job.draft.weights.trained, [job.release.dialect], job.draft.numbers)[1])
    freezing.follow(job.draft.weights, job.draft.places)
    return job.noting(*training.notes_on_rows(job.draft, job.options)) if job.changes and not job.release else job
