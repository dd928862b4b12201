"""The stage of --cfg: transferring the weights into an edited yaml. Whether that keeps the function is measured."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from yolosurgery.errors import RequestError, format_count, format_ranges
from yolosurgery.flags import flag
from yolosurgery.graph import describe, engine
from yolosurgery.graph.splice import PlannedLayer
from yolosurgery.model.network import Network, absolute_sources
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.rows import Dialect
from yolosurgery.options import RewriteOptions
from yolosurgery.parity.layer_mapping import LayerMapping
from yolosurgery.pipeline.conversion_report import compare_weights
from yolosurgery.pipeline.job import Job
from yolosurgery.results import Change, Transfer
from yolosurgery.transfer.architecture import Config, read_yaml
from yolosurgery.transfer.plan import TransferPlan


def transfer_into_cfg(job: Job, dialects: Sequence[Dialect]) -> Job:
    """Rebuild the draft as the yaml of --cfg. If that changes its outputs, --recover or --allow-lossy is required."""
    options = job.options
    if options.cfg is None:
        return job
    if options.structural:
        raise RequestError(
            f"{flag('--cfg')} gives every layer, which leaves nothing for {options.structural[0]} to decide. Make "
            "that change in the yaml, or in a run of its own."
        )
    config = read_yaml(options.cfg)
    plan = TransferPlan(job.draft.weights, config)
    job = _follow_channels_and_classes(job, config)
    positions = list(plan.plan_layers())
    transfer = plan.summarise()
    old_layer_count = len(job.blocks)
    is_unchanged = _is_same_architecture(job.original.predicting, positions)

    draft, notes = engine.replace_architecture(job.draft, positions, plan.config, plan.interface, dialects)
    for network in draft.weights:
        network.root.stride = plan.root_stride
    mapping = LayerMapping(
        draft.layer_origins,
        job.from_baseline.numbers,
        plan.interface,
        is_new_architecture=True,
        substitutes=plan.substitutes,
    )
    blocks = describe.describe_layers(draft.weights.trained)
    job = replace(job, draft=draft, blocks=blocks, from_baseline=mapping, transfer=transfer).with_notes(*notes)
    if is_unchanged:
        return job.with_notes("--cfg changed no layer: the yaml describes the model as it is.")

    why_lossy = _why_lossy(job, plan, transfer)
    if why_lossy and not (options.allow_lossy or options.recover):
        kept = transfer.kept / (transfer.kept + transfer.dropped)
        raise RequestError(
            f"{flag('--cfg')} changes what the model computes: {why_lossy}. It would keep "
            f"{math.floor(1000 * kept) / 10:g}% of the parameters. Pass {flag('--recover')} with a folder of photos "
            f"to get its accuracy back, or {flag('--allow-lossy', True)} to train it yourself."
        )
    if why_lossy:
        job = job.with_notes(f"--cfg changes what the model computes: {why_lossy}.")
    change = Change(
        option="--cfg",
        exact=why_lossy is None,
        layers=list(range(old_layer_count)),
        before=format_count(old_layer_count, "layer"),
        after=f"the yaml's {len(positions)}",
    )
    return replace(job, changes=[change])


def _is_same_architecture(original: Network, positions: Sequence[PlannedLayer]) -> bool:
    """Return whether every layer stays where it is, as it is, with the same inputs."""
    if len(positions) != len(original.layers):
        return False
    return all(
        position.layer_origin.old_layers == range(index, index + 1)
        and not position.layer_origin.is_rebuilt
        and absolute_sources(position.from_field, index) == original.sources(index)
        for index, position in enumerate(positions)
    )


def _follow_channels_and_classes(job: Job, config: Config) -> Job:
    """Treat another `ch` in the yaml as --channels, and note that another `nc` is ignored."""
    network = job.original.predicting
    options = job.options
    channels = config.get("ch", config.get("channels", network.channels))
    if channels != network.channels and options.channels is None:
        options = replace(options, channels=RewriteOptions.declared()["channels"].parse(channels))
        options.check()
        job = replace(job, options=options)
    if config.get("nc") == network.head.classes or options.classes or options.add_classes:
        return job
    return job.with_notes(
        f"The model keeps its {format_count(network.head.classes or 0, 'class')}, whatever the yaml's `nc`. "
        "--add-classes and --classes change them."
    )


def _why_lossy(job: Job, plan: TransferPlan, transfer: Transfer) -> str | None:
    """Return a clause on why the transferred model computes something else, or None if it computes the same."""
    if transfer.dropped:
        layers = format_ranges(row.old_layer for row in transfer.layers if row.dropped and row.old_layer is not None)
        reason = f"{transfer.dropped:,} parameters of old layer {layers} have no place in it"
        if not set(job.original.predicting.head.strides) <= {level.stride for level in plan.levels}:
            reason += " (--strides alone drops a level, and keeps the other boxes exact)"
        return reason
    if plan.has_resized_anchors:
        return "its anchors are neither the trained ones nor those of the model's yaml (`anchors: 3` keeps the trained)"

    parity = compare_weights(job.original, job.draft.weights, job.from_baseline).parity
    for layer in parity.layers:
        if layer.error > parity.layer_tolerance:
            return (
                f"old layer {layer.layer} ({layer.name}) is the first to give other "
                f"values{_explain_layer(job, plan, layer.layer)}"
            )
    if not parity.passed:
        return "the outputs differ"
    return None if parity.whole_model else "nothing can show that it does not, since the output ignores the input"


def _explain_layer(job: Job, plan: TransferPlan, old_index: int) -> str:
    """Return a clause on why an old layer gives other values now, or an empty text."""

    def activations(layers: Iterable[Block]) -> set[str]:
        return {str(Activation.of(conv.act)) for layer in layers for conv in conv_blocks(layer)}

    new_layers = job.draft.weights.predicting.layers
    now = activations(new_layers[new] for new, old in plan.old_layer_of.items() if old == old_index)
    lost = activations([job.original.predicting.layers[old_index]]) - now
    if lost and now:
        return f", as it has {min(lost)} and the yaml gives it {min(now)}"
    if plan.has_plain_new_modules:
        return ", and a new block can start as the identity only if it has a shortcut"
    return ""
