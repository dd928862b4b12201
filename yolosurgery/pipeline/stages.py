"""The stages that rewrite a draft, up to what its target expects. They change the draft's networks in place."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from yolosurgery.errors import RequestError
from yolosurgery.flags import Label, flag
from yolosurgery.graph import cost, describe, engine, freezing
from yolosurgery.graph.edit import Outcome
from yolosurgery.graph.engine import Draft
from yolosurgery.graph.lint import check_same_architecture
from yolosurgery.graph.splice import make_unchanged_origins
from yolosurgery.model.network import Network
from yolosurgery.model.origin import later_generation
from yolosurgery.nn.block import layer_name
from yolosurgery.nn.convs import Focus
from yolosurgery.nn.pools import SPPF
from yolosurgery.nn.rows import Dialect
from yolosurgery.options import RewriteOptions
from yolosurgery.parity.layer_mapping import LayerMapping
from yolosurgery.pipeline import preflight
from yolosurgery.pipeline.cfg_stage import transfer_into_cfg
from yolosurgery.pipeline.job import Job
from yolosurgery.rewrites import norm_eps, prune, spp, stem, v1_head
from yolosurgery.rewrites.pruning_planner import Importance
from yolosurgery.rewrites.table import select_rewrites
from yolosurgery.targets import retarget, training
from yolosurgery.targets.releases import RELEASES
from yolosurgery.yamls.model_yaml import ModelYaml


def start_job(draft: Draft, options: RewriteOptions, dialects: Sequence[Dialect]) -> Job:
    """Check the options against the model, keep a copy of it as the original, and apply --cfg.

    `dialects` are the yaml parsers that may have built the model, the likeliest first.
    """
    network = draft.weights.trained
    release = RELEASES[options.target] if options.target else None
    check_same_architecture(draft.weights)
    if options.stem:
        _refuse_later_yolo_without_focus(network)
    costs = cost.compute_layer_costs(network)
    original = draft.weights.clone()
    model_yaml, yaml_notes = ModelYaml.read(network, dialects)
    if release and not options.cfg:
        retarget.check_release_can_run(network, release)
    network.check_has_layers(options.layers or ())
    if draft.has_weights and (options.allow_lossy or options.cfg):  # these compute with the weights before any check
        preflight.check_original_is_finite(draft.weights)
    if release and options.spp == "sppf" and release.number < SPPF.since:
        raise RequestError(
            f"{release.name} has no SPPF. Leave out {flag('--spp', 'sppf')}, or use {flag('--target', 'v6.0')} or "
            "later."
        )

    job = Job(
        options=options,
        release=None if network.is_ultralytics_model else release,
        original=original,
        baseline=original,
        draft=replace(draft, model_yaml=model_yaml),
        from_baseline=LayerMapping(draft.layer_origins, draft.input_numbers),
        blocks=describe.describe_layers(network),
        original_costs=costs,
    )
    if not options.cfg:
        job = job.with_notes(*yaml_notes)
    if not options.target:
        job = job.with_notes(*network.anchor_warnings())
    job = transfer_into_cfg(job, dialects)
    if job.release and options.cfg:
        retarget.check_release_can_run(job.draft.weights.trained, job.release, job.draft.layer_labels)
    return job


def _refuse_later_yolo_without_focus(network: Network) -> None:
    later = later_generation(network)
    if later and network.is_from_file and Focus.name not in map(layer_name, network.layers):
        raise RequestError(
            f"This is {later}, not YOLOv5: it has no Focus to convert. {flag('--strip', True)} alone saves it as it is."
        )


def apply_rewrites(job: Job) -> Job:
    """Run every stage after --cfg, with no recovery. `recovery_stage.RecoveryStage` runs them with one."""
    job, _ = apply_lossy_rewrites(job)
    return apply_exact_rewrites(job)


def apply_lossy_rewrites(job: Job, importance: Importance | None = None) -> tuple[Job, Mapping[str, Tensor]]:
    """Prune, apply the other lossy rewrites, and make the result the baseline.

    `importance` guides --prune; without it, the weights do. Return the job, and for each pruned
    convolution the output channels that it keeps.
    """
    kept_channels: Mapping[str, Tensor] = {}
    if fraction := job.options.prune:
        selection = prune.select(job.original.predicting, job.options, job.draft.has_weights, importance)
        outcomes = engine.survey(job.draft, partial(prune.plan, selection=selection))
        job = _apply_edits(job, outcomes, Label("--prune", fraction), is_exact=False)
        job = replace(job, widths=prune.compare_widths(job.original.trained, job.draft.weights.trained))
        kept_channels = selection.outputs
    job = _apply_chosen_rewrites(job, lossy=True)
    if not all(change.exact for change in job.changes):
        identity = LayerMapping(make_unchanged_origins(len(job.draft.layer_origins)), job.draft.input_numbers)
        job = replace(job, baseline=job.draft.weights.clone(), to_baseline=job.from_baseline, from_baseline=identity)
    return job, kept_channels


def apply_exact_rewrites(job: Job) -> Job:
    """Apply the exact rewrites that were asked for, between those that the target needs, and then update the yaml."""
    release = job.release
    target = Label("--target", job.options.target)
    if release:
        job = _apply_edits(job, engine.survey(job.draft, v1_head.plan), target)
        if job.draft.weights.trained.yaml:  # training rebuilds the model from it
            job = _apply_edits(job, engine.survey(job.draft, norm_eps.plan), target)
    job = _apply_chosen_rewrites(job, lossy=False)
    if release:
        job = _apply_edits(job, engine.survey(job.draft, stem.plan_for_stock), target)
        if release.number < SPPF.since:
            job = _apply_edits(
                job, engine.survey(job.draft, partial(spp.plan, options=RewriteOptions(spp="spp"))), target
            )
    return _update_yaml(job)


def _apply_chosen_rewrites(job: Job, lossy: bool) -> Job:
    for rewrite in select_rewrites(job.options):
        if rewrite.lossy == lossy:
            outcomes = rewrite.survey(job.draft, job.options)
            notes = rewrite.remarks(job.draft, job.options, outcomes)
            job = _apply_edits(job, outcomes, rewrite.label(job.options), is_exact=not lossy).with_notes(*notes)
    return job


def _apply_edits(job: Job, outcomes: dict[int, Outcome], label: Label, is_exact: bool = True) -> Job:
    """Apply one rewrite's edits, and extend the report and the mapping from the baseline."""
    edits = engine.accept_edits(job.draft, outcomes, label)
    if not edits:
        return job
    draft, origins = engine.apply(job.draft, edits, label)
    blocks = describe.describe_layers(draft.weights.trained)
    before = list(zip(job.blocks, job.draft.layer_origins, strict=True))
    after = list(zip(blocks, origins, strict=True))
    changes = [*job.changes, *describe.describe_changes(str(label), is_exact, edits, before, after)]

    interface = job.from_baseline.interface
    for edit in edits.values():
        interface = interface.then(edit.interface)
    origins_in_baseline = [origin.trace_back(job.from_baseline.origins) for origin in origins]
    mapping = replace(job.from_baseline, origins=origins_in_baseline, interface=interface)
    job = replace(
        job, draft=draft, blocks=blocks, changes=changes, from_baseline=mapping, applied=job.applied | {label.name}
    )
    return job.with_notes(*(edit.note for edit in edits.values() if edit.note))


def _update_yaml(job: Job) -> Job:
    """Make the yaml describe the new layers, for the release that was named or else for the likeliest."""
    release = job.release
    if release:
        job = replace(job, draft=retarget.adapt_wiring_and_yaml(job.draft, release))
    elif job.options.target:
        job = job.with_notes("--target ultralytics: this is already a model of the ultralytics package.")
    if job.changes or release:
        engine.write_yaml(job.draft)
        if release:
            job = job.with_notes(*training.notes_on_fine_tuning(release, job.draft.weights.trained))
        job = job.with_notes(*training.notes_on_activations(job.draft), *training.notes_on_tensorflow(job.options))
    if release and not job.original.trained.is_from_file:
        _, yaml_notes = ModelYaml.read(job.draft.weights.trained, [release.dialect], job.draft.input_numbers)
        job = job.with_notes(*yaml_notes)
    freezing.renumber_record(job.draft.weights, job.draft.layer_origins)
    if job.changes and not release:
        job = job.with_notes(*training.notes_on_rows(job.draft, job.options))
    return job
