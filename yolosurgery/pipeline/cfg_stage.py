"""The stage of --cfg. Whether it keeps the function is measured, not foreseen."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from yolosurgery.errors import RequestError, counted, ranges
from yolosurgery.flags import flag
from yolosurgery.graph import describe, engine
from yolosurgery.model.network import absolute
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.rows import Dialect
from yolosurgery.parity import conversion
from yolosurgery.parity.layer_mapping import LayerMapping
from yolosurgery.pipeline.job import Job
from yolosurgery.results import Change, Transfer
from yolosurgery.transfer.architecture import Config, read_yaml
from yolosurgery.transfer.plan import TransferPlan


def _other_activation(job: Job, plan: TransferPlan, origin: int) -> str | None:
    def of(layers: Iterable[Block]) -> set[str]:
        return {str(Activation.of(conv.act)) for layer in layers for conv in conv_blocks(layer)}

    news = of(job.draft.weights.predicting.layers[new] for new, old in plan.layers.items() if old == origin)
    lost = of([job.original.predicting.layers[origin]]) - news
    return f", as it has {min(lost)} and the yaml gives it {min(news)}" if lost and news else None


def _why_lossy(job: Job, plan: TransferPlan, transfer: Transfer) -> str | None:
    if transfer.dropped:
        layers = ranges(row.old_layer for row in transfer.layers if row.dropped and row.old_layer is not None)
        is_a_level = not set(job.original.predicting.head.strides) <= {level.stride for level in plan.levels}
        hint = " (--strides alone drops a level, and keeps the other boxes exact)" * is_a_level
        return f"{transfer.dropped:,} parameters of old layer {layers} have no place in it{hint}"
    if plan.has_resized_anchors:
        return "its anchors are neither the trained ones nor those of the model's yaml (`anchors: 3` keeps the trained)"
    parity = conversion.check(job.original, job.draft.weights, job.from_baseline)
    if first := next((layer for layer in parity.layers if layer.error > parity.layer_tolerance), None):
        cause = ", and a new block can start as the identity only if it has a shortcut" * plan.has_plain_newcomers
        cause = _other_activation(job, plan, first.layer) or cause
        return f"old layer {first.layer} ({first.name}) is the first to give other values{cause}"
    if not parity.passed:
        return "the outputs differ"
    return None if parity.whole_model else "nothing can show that it does not, since the output ignores the input"


def _with_its_settings(job: Job, wanted: Config) -> Job:
    """The yaml's `ch` and `nc` are not for the layers to follow by themselves."""
    network, options = job.original.predicting, job.options
    channels = wanted.get("ch", wanted.get("channels", network.channels))
    if channels != network.channels and options.channels is None:
        job = replace(job, options=replace(options, channels=channels))
        job.options.check()
    if wanted.get("nc") == network.head.classes or options.classes or options.add_classes:
        return job
    return job.noting(
        f"The model keeps its {counted(network.head.classes or 0, 'class')}, whatever the yaml's `nc`. "
        "--add-classes and --classes change them."
    )


def carried(job: Job, parsers: Sequence[Dialect]) -> Job:
    options, count = job.options, len(job.blocks)
    if options.cfg is None:
        return job
    if others := options.structural:
        raise RequestError(
            f"{flag('--cfg')} gives every layer, which leaves nothing for {others[0]} to decide. "
            "Make that change in the yaml, or in a run of its own."
        )
    plan = TransferPlan(job.draft.weights, wanted := read_yaml(options.cfg))
    job, positions, transfer = _with_its_settings(job, wanted), list(plan.positions()), plan.transfer()
    is_as_it_was = [(p.place.origin, p.place.is_new, absolute(p.reads, n)) for n, p in enumerate(positions)] == [
        (range(n, n + 1), False, job.original.predicting.sources(n)) for n in range(count)
    ]
    draft, notes = engine.rearrange(job.draft, positions, plan.config, plan.interface, parsers)
    for network in draft.weights:
        network.root.stride = plan.root_stride
    relation = LayerMapping(draft.places, job.from_baseline.numbers, plan.interface, True, plan.substitutes)
    blocks = describe.block_infos(draft.weights.trained)
    job = replace(job, draft=draft, blocks=blocks, from_baseline=relation, transfer=transfer).noting(*notes)
    if is_as_it_was:
        return job.noting("--cfg changed no layer: the yaml describes the model as it is.")
    if (why := _why_lossy(job, plan, transfer)) and not (options.allow_lossy or options.recover):
        kept = transfer.kept / (transfer.kept + transfer.dropped)
        raise RequestError(
            f"{flag('--cfg')} changes what the model computes: {why}. It would keep {math.floor(1000 * kept) / 10:g}% "
            f"of the parameters. Pass {flag('--recover')} with a folder of photos to get its accuracy back, or "
            f"{flag('--allow-lossy', True)} to train it yourself."
        )
    change = Change("--cfg", why is None, list(range(count)), counted(count, "layer"), f"the yaml's {len(positions)}")
    return replace(job, changes=[change]).noting(*[f"--cfg changes what the model computes: {why}."] * bool(why))
