"""From several models to one file. Each goes through the stages for the target, and is judged against the result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from yolosurgery.checkpoint.checkpoint import Checkpoint, write_and_reread
from yolosurgery.data.class_names import are_placeholders
from yolosurgery.errors import InputError, ParityError, RequestError, UndecidedError, ranges, some_of
from yolosurgery.flags import flag
from yolosurgery.graph import cost, engine
from yolosurgery.graph.engine import Draft
from yolosurgery.graph.splice import LayerOrigin
from yolosurgery.model import one_class
from yolosurgery.model.focus_order import focus_order_doubt
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.convs import Focus
from yolosurgery.nn.stock import kind_of
from yolosurgery.options import RewriteOptions, SharedClasses, Target
from yolosurgery.parity import conversion
from yolosurgery.parity.layer_mapping import LayerMapping
from yolosurgery.pipeline.job import Job
from yolosurgery.pipeline.stages import rewritten
from yolosurgery.recovery.onlooker import Onlooker
from yolosurgery.results import FileInfo, Merge, MergedSource
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike
from yolosurgery.targets import retarget, training
from yolosurgery.targets.releases import RELEASES, Release, candidate_dialects, likely_release
from yolosurgery.transfer.merged_classes import MergedClasses, merged_classes
from yolosurgery.transfer.merged_model import Merged, MergedBranch, merged_model, names_of
from yolosurgery.yamls.model_yaml import ModelYaml

_MOST_LEVELS = 5  # that YOLOv5's loss has weights for


class Part(NamedTuple):
    info: FileInfo
    checkpoint: Checkpoint

    @property
    def network(self) -> Network:
        return self.checkpoint.weights.predicting


def _why_not(network: Network) -> str | None:
    head, names = network.head, network.names
    if (unknown := network.unknown_parts()) and not network.is_ultralytics_own:
        return (
            f"it has {unknown[0]}, and the result is a stock model. "
            "If its blocks are only renamed, first convert it with --target v7.0 and --repo"
        )
    if doubt := focus_order_doubt(network):
        return f"{doubt} First convert it with --stem conv and --repo"
    if head.task != "detect" or not head.is_anchored:
        return "it does not end in YOLOv5's Detect, and one Detect cannot do the work of its head. Run it on its own"
    if len(set(head.strides)) < head.levels:
        return "two of its levels have the same stride. Merge the models that it was made from"
    if len(names) != head.classes != 1:
        return f"it lists {len(names)} names for {head.classes} classes. Set its `names`, and save it again"
    if broken := network.broken_tensors():
        return f"its {broken[0]} holds NaN or infinity. Use an earlier epoch"
    return None


def _check(parts: Sequence[Part]) -> None:
    for part in parts:
        if reason := _why_not(part.network):
            raise RequestError(f"{part.info.path} cannot be merged: {reason}.")
    if len(channels := sorted({part.network.channels for part in parts})) > 1:
        raise RequestError(
            f"The models take images of {channels[0]} and {channels[1]} channels. First convert one with "
            f"{flag('--channels')}."
        )
    if len({stride for part in parts for stride in part.network.head.strides}) > _MOST_LEVELS:
        raise RequestError(
            f"YOLOv5 trains at most {_MOST_LEVELS} levels, and these have more. First drop some with "
            f"{flag('--strides')}."
        )
    if len(unnamed := [part.info.path for part in parts if are_placeholders(names_of(part.network))]) > 1:
        raise RequestError(
            f"{unnamed[0]} and {unnamed[1]} have only numbers for class names, so nothing says whether their classes "
            f"are the same. First name them with {flag('--rename-class')}."
        )


def _prepared(part: Part, target: Target) -> Job:
    """A Focus becomes a convolution, since today's export.py fails on one."""
    network = part.network.clone()
    options = RewriteOptions(stem="conv" if kind_of(network.layers[0]) is Focus else None, target=target)
    try:
        job = rewritten(
            Draft.of(Weights(network)), options, candidate_dialects(likely_release(network)[1], False), Onlooker()
        )
    except RequestError as error:
        raise RequestError(f"{part.info.path}: {error}") from error
    if job.draft.model_yaml is None:
        raise InputError(
            f"{part.info.path} has no yaml that describes it, and the result needs one. Use the file from training."
        )
    return job


def _relation(job: Job, stream: MergedBranch, merged: Merged) -> LayerMapping:
    count = len(merged.network.layers)
    places = [LayerOrigin(range(0))] * count
    for index, place in zip([*stream.layers, count - 1], job.draft.places, strict=True):
        places[index] = place
    places[-1] = replace(places[-1], is_new=True)
    return LayerMapping(places, job.from_baseline.numbers, merged.interface(stream), is_rewired=True)


def _judged(part: Part, job: Job, stream: MergedBranch, merged: Merged, written: Network) -> MergedSource:
    relation = _relation(job, stream, merged)
    parity = conversion.check(Weights(part.network), Weights(written), relation)
    layer_map = [[n for n, place in enumerate(relation.places) if old in place.origin] for old in relation.numbers]
    shared = [job.draft.numbers[index] for index in stream.shared]
    return MergedSource(part.info, stream.classes, layer_map, shared, cost.total(job.costs_before), parity)


def _chosen_classes(parts: Sequence[Part], choice: SharedClasses | None) -> MergedClasses:
    """Refuse a shared class name until the user has chosen what becomes of it."""
    classes = merged_classes([names_of(part.network) for part in parts], choice or "join")
    if classes.shared and choice is None:
        raise RequestError(
            f"More than one model has {some_of(list(map(repr, classes.shared)))}. Choose "
            f"{flag('--shared-classes', 'first')} to keep each from the first model that has it, "
            f"{flag('--shared-classes', 'separate')} to rename them apart, or {flag('--shared-classes', 'join')} for "
            "one class with every model's detections, mistakes included."
        )
    for part, places in zip(parts, classes.of_sources, strict=True):
        if all(place is None for place in places):
            raise RequestError(
                f"Every class of {part.info.path} is an earlier model's too, so with "
                f"{flag('--shared-classes', 'first')} it would add nothing. Name it first, or choose "
                f"{flag('--shared-classes', 'separate')}."
            )
    return classes


def _notes_on_classes(parts: Sequence[Part], classes: MergedClasses, choice: SharedClasses | None) -> Iterator[str]:
    if classes.shared and choice == "join":
        yield (
            f"More than one model has {some_of(classes.shared)}. Each of those is now one class, which finds what "
            "either found, mistakes included. `yolosurgery verify A OUT --data data.yaml` measures what that costs."
        )
    for part, places in zip(parts, classes.of_sources, strict=True):
        own = list(zip(names_of(part.network), places, strict=True))
        if dropped := [name for name, place in own if place is None]:
            yield (
                f"{part.info.path} no longer gives {some_of(dropped)}, which an earlier model has. "
                "Such an object can now also take one of its other labels."
            )
        renamed = [f"{name} is {classes.names[n]}" for name, n in own if n is not None and classes.names[n] != name]
        if renamed and choice == "separate":
            yield f"Of {part.info.path}, {some_of(renamed)}. `yolosurgery convert --rename-class` gives other names."


def _notes(parts: Sequence[Part], jobs: Sequence[Job], merged: Merged) -> Iterator[str]:
    for part, job, stream in zip(parts, jobs, merged.streams, strict=True):
        if stream.nearly_shared:
            yield (
                f"Layer {ranges(job.draft.numbers[n] for n in stream.nearly_shared)} of {part.info.path} has an "
                "earlier model's weights but computes something else, and is not shared. train.py's --freeze goes on "
                "updating BatchNorm statistics, unless you keep the frozen layers in eval mode."
            )
    sizes = dict.fromkeys(part.network.trained_size for part in parts)
    if len(sizes) > 1:
        listed = " and ".join(f"{size} px" if size else "a size that is not recorded" for size in sizes)
        yield (
            f"The models were trained at {listed}, and now see one image of one size. So the result records no "
            "trained size: choose one with --imgsz, and measure it with `yolosurgery verify --data`."
        )
    if len(activations := dict.fromkeys(str(part.network.usual_activation) for part in parts)) > 1:
        yield (
            f"The models use {' and '.join(activations)}, and keep those. A yaml has only one, so train.py would "
            "rebuild all with the first. To fine-tune, first give them the same one, with --act and --recover."
        )


def _finished(network: Network, release: Release) -> tuple[Checkpoint, list[str]]:
    model_yaml, untrue = ModelYaml.read(network, [release.dialect])
    notes = [] if model_yaml and model_yaml.untrue <= set(model_yaml.with_lost_activations(network)) else untrue
    engine.write_yaml(retarget.fitted(replace(Draft.of(Weights(network)), model_yaml=model_yaml), release))
    checkpoint = Checkpoint({"model": network.root})
    retarget.retarget(checkpoint, release)
    notes += one_class.notes_on_file(network, checkpoint.add_training_copy())
    return checkpoint, [*notes, *training.notes_for(release, network)]


def merged_file(
    parts: Sequence[Part], output: PathLike, target: Target, shared: SharedClasses | None, force: bool
) -> Merge:
    _check(parts)
    classes = _chosen_classes(parts, shared)
    jobs, release = [_prepared(part, target) for part in parts], RELEASES[target]
    merged = merged_model([job.draft.weights.trained for job in jobs], classes, release.dialect)
    checkpoint, notes = _finished(merged.network, release)
    with files.staged(output, force) as temporary:
        written = write_and_reread(checkpoint, temporary).weights.predicting
        sources = [_judged(*each, merged, written) for each in zip(parts, jobs, merged.streams, strict=True)]
        passed, costs = all(source.parity.passed for source in sources), cost.layer_costs(written)
        saved = cost.total([costs[stream.layers[index]] for stream in merged.streams for index in stream.shared])
        notes = [*_notes_on_classes(parts, classes, shared), *_notes(parts, jobs, merged), *notes]
        report = Merge(passed, sources, None, written.names, cost.total(costs), saved, notes)
        if not passed:
            raise ParityError(f"{report.failure} Nothing was written.", report)
        if blind := next((source for source in sources if not source.parity.whole_model), None):
            raise UndecidedError(f"No verdict for {blind.source.path}. {blind.parity.limitation} Merge trained models.")
        return replace(report, output=FileInfo.of(output, temporary))
