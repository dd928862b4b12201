"""Merging several detectors into one file. Each is prepared for the target, and then judged against the result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from yolosurgery.backends.open_model import OpenedModel
from yolosurgery.checkpoint.checkpoint import Checkpoint, replace_history, write_and_reread
from yolosurgery.data.class_names import are_placeholders
from yolosurgery.errors import InputError, ParityError, RequestError, format_names, format_ranges
from yolosurgery.flags import flag
from yolosurgery.graph import cost, engine
from yolosurgery.graph.engine import Draft
from yolosurgery.graph.splice import LayerOrigin
from yolosurgery.model import history, one_class
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.convs import Focus
from yolosurgery.nn.stock import kind_of
from yolosurgery.options import MergeOptions, RewriteOptions, SharedClasses, Target
from yolosurgery.parity.conversion import ConversionComparison
from yolosurgery.parity.judge import Verdict
from yolosurgery.parity.layer_mapping import LayerMapping
from yolosurgery.pipeline import preflight
from yolosurgery.pipeline.conversion_report import judge_parity
from yolosurgery.pipeline.job import Job
from yolosurgery.pipeline.model_yamls import yaml_problems
from yolosurgery.pipeline.stages import apply_rewrites, start_job
from yolosurgery.results import FileInfo, Merge, MergedSource
from yolosurgery.safety import files
from yolosurgery.targets import retarget, training
from yolosurgery.targets.releases import RELEASES, Release, guess_release, rank_dialects
from yolosurgery.transfer.merged_classes import MergedClasses, merge_classes
from yolosurgery.transfer.merged_model import MergedBranch, MergedModel, build_merged_model, head_class_names
from yolosurgery.yamls.model_yaml import ModelYaml

_DEFAULT_TARGET: Target = "v7.0"
_MAX_LEVELS = 5  # that YOLOv5's loss has weights for


def merge_models(models: Sequence[OpenedModel], options: MergeOptions) -> Merge:
    """Write the merged model, and publish it only if it gives every source's boxes and scores."""
    _check_models_fit_together(models)
    classes = _choose_classes(models, options.shared_classes)
    target = options.target or _DEFAULT_TARGET
    release = RELEASES[target]
    jobs = [_prepare_source(model, target) for model in models]
    merged = build_merged_model([job.draft.weights.trained for job in jobs], classes, release.dialect)
    checkpoint, file_notes = _make_checkpoint(merged.network, release)
    earlier_steps = history.join([history.of_network(model.network) for model in models])
    steps = history.add_step(earlier_steps, "merge", [model.sha256 for model in models], options)
    history.record(checkpoint.weights, history.with_verdict(steps, "PASS"))  # the likeliest verdict, as in `convert`

    with files.atomic_write(options.destination, options.force) as temporary:
        written = write_and_reread(checkpoint, temporary).weights.predicting
        sources = []
        verdict = Verdict()
        for model, job, branch in zip(models, jobs, merged.branches, strict=True):
            source, source_verdict = _judge_source(model, job, branch, merged, written)
            sources.append(source)
            verdict += source_verdict

        costs = cost.compute_layer_costs(written)
        shared_costs = [costs[branch.layers[index]] for branch in merged.branches for index in branch.shared_layers]
        notes = [
            *_notes_on_classes(models, classes, options.shared_classes),
            *_notes_on_sources(models, jobs, merged),
            *file_notes,
        ]
        report = Merge(
            verdict=verdict.word,
            findings=list(verdict.findings),
            sources=sources,
            output=None,
            names=written.names,
            cost=cost.sum_costs(costs),
            saved=cost.sum_costs(shared_costs),
            notes=notes,
        )
        if not report.passed:
            raise ParityError(f"{report.failure} Nothing was written.", report)
        if report.verdict != "PASS":
            replace_history(temporary, history.with_verdict(steps, report.verdict), is_fork=False)
        return replace(report, output=FileInfo.of(options.destination, temporary))


def _check_models_fit_together(models: Sequence[OpenedModel]) -> None:
    for model in models:
        preflight.check_merge_source(model)
    channels = sorted({model.network.channels for model in models})
    if len(channels) > 1:
        raise RequestError(
            f"The models take images of {channels[0]} and {channels[1]} channels. First convert one with "
            f"{flag('--channels')}."
        )
    if len({stride for model in models for stride in model.network.head.strides}) > _MAX_LEVELS:
        raise RequestError(
            f"YOLOv5 trains at most {_MAX_LEVELS} levels, and these have more. First drop some with "
            f"{flag('--strides')}."
        )
    unnamed = [model.name for model in models if are_placeholders(head_class_names(model.network))]
    if len(unnamed) > 1:
        raise RequestError(
            f"{unnamed[0]} and {unnamed[1]} have only numbers for class names, so nothing says whether their classes "
            f"are the same. First name them with {flag('--rename-class')}."
        )


def _choose_classes(models: Sequence[OpenedModel], choice: SharedClasses | None) -> MergedClasses:
    """Return the merged model's classes. A shared name is refused until the user has chosen what becomes of it."""
    classes = merge_classes([head_class_names(model.network) for model in models], choice or "join")
    first, separate, join = (flag("--shared-classes", word) for word in ("first", "separate", "join"))
    if classes.shared_names and choice is None:
        raise RequestError(
            f"More than one model has {format_names(list(map(repr, classes.shared_names)))}. Choose {first} to keep "
            f"each from the first model that has it, {separate} to rename them apart, or {join} for one class with "
            "every model's detections, mistakes included."
        )
    for model, new_indices in zip(models, classes.class_maps, strict=True):
        if all(index is None for index in new_indices):
            raise RequestError(
                f"Every class of {model.name} is an earlier model's too, so with {first} it would add nothing. Name "
                f"it first, or choose {separate}."
            )
    return classes


def _prepare_source(model: OpenedModel, target: Target) -> Job:
    """Rewrite a copy of one source for the target.

    A Focus becomes a convolution, since the export.py of YOLOv5's master branch fails on one.
    """
    network = model.network.clone()
    options = RewriteOptions(stem="conv" if kind_of(network.layers[0]) is Focus else None, target=target)
    dialects = rank_dialects(guess_release(network)[1], False)
    try:
        job = apply_rewrites(start_job(Draft.from_weights(Weights(network)), options, dialects))
    except RequestError as error:
        raise RequestError(f"{model.name}: {error}") from error
    if job.draft.model_yaml is None:
        raise InputError(
            f"{model.name} has no yaml that describes it, and the result needs one. Use the file from training."
        )
    return job


def _make_checkpoint(network: Network, release: Release) -> tuple[Checkpoint, list[str]]:
    """Give the merged model its yaml and the target's classes. Return its checkpoint, and notes on that."""
    model_yaml, yaml_notes = ModelYaml.read(network, [release.dialect])
    notes = yaml_problems(model_yaml, yaml_notes, network)
    engine.write_yaml(
        retarget.adapt_wiring_and_yaml(replace(Draft.from_weights(Weights(network)), model_yaml=model_yaml), release)
    )
    checkpoint = Checkpoint({"model": network.root})
    retarget.retarget(checkpoint, release)
    has_training_copy = checkpoint.add_training_copy()
    return checkpoint, [
        *notes,
        *one_class.training_notes(network, has_training_copy),
        *training.notes_on_fine_tuning(release, network),
    ]


def _map_into_merged(job: Job, branch: MergedBranch, merged: MergedModel) -> LayerMapping:
    """Return the mapping from one source's layers to its branch of the merged model, and to the shared head."""
    layer_count = len(merged.network.layers)
    origins = [LayerOrigin(range(0))] * layer_count  # the other sources' layers have no origin in this one
    for index, origin in zip([*branch.layers, layer_count - 1], job.draft.layer_origins, strict=True):
        origins[index] = origin
    origins[-1] = replace(origins[-1], is_rebuilt=True)
    return LayerMapping(origins, job.from_baseline.numbers, merged.interface_for(branch), is_new_architecture=True)


def _judge_source(
    model: OpenedModel, job: Job, branch: MergedBranch, merged: MergedModel, written: Network
) -> tuple[MergedSource, Verdict]:
    mapping = _map_into_merged(job, branch, merged)
    comparison = ConversionComparison.of(model.network, written, mapping, "model", is_merge=True)
    parity, verdict = judge_parity([comparison], opening=f"No verdict for {model.name}.")
    source = MergedSource(
        source=model.file_info,
        classes=branch.classes,
        layer_map=[
            [new for new, origin in enumerate(mapping.origins) if old in origin.old_layers] for old in mapping.numbers
        ],
        shared_layers=[job.draft.input_numbers[index] for index in branch.shared_layers],
        cost=cost.sum_costs(job.original_costs),
        parity=parity,
    )
    return source, verdict


def _notes_on_classes(
    models: Sequence[OpenedModel], classes: MergedClasses, choice: SharedClasses | None
) -> Iterator[str]:
    if classes.shared_names and choice == "join":
        yield (
            f"More than one model has {format_names(classes.shared_names)}. Each of those is now one class, which "
            "finds what either found, mistakes included. `yolosurgery verify A OUT --data data.yaml` measures what "
            "that costs."
        )
    for model, new_indices in zip(models, classes.class_maps, strict=True):
        dropped = []
        renamed = []
        for name, index in zip(head_class_names(model.network), new_indices, strict=True):
            if index is None:
                dropped.append(name)
            elif classes.names[index] != name:
                renamed.append(f"{name} is {classes.names[index]}")
        if dropped:
            yield (
                f"{model.name} no longer gives {format_names(dropped)}, which an earlier model has. Such an object "
                "can now also take one of its other labels."
            )
        if renamed and choice == "separate":
            yield f"Of {model.name}, {format_names(renamed)}. `yolosurgery convert --rename-class` gives other names."


def _notes_on_sources(models: Sequence[OpenedModel], jobs: Sequence[Job], merged: MergedModel) -> Iterator[str]:
    for model, job, branch in zip(models, jobs, merged.branches, strict=True):
        if branch.nearly_shared_layers:
            layers = format_ranges(job.draft.input_numbers[index] for index in branch.nearly_shared_layers)
            yield (
                f"Layer {layers} of {model.name} has an earlier model's weights but computes something else, and is "
                "not shared. train.py's --freeze goes on updating BatchNorm statistics, unless you keep the frozen "
                "layers in eval mode."
            )
    sizes = dict.fromkeys(model.network.trained_size for model in models)
    if len(sizes) > 1:
        listed = " and ".join(f"{size} px" if size else "a size that is not recorded" for size in sizes)
        yield (
            f"The models were trained at {listed}, and now see one image of one size. So the result records no "
            "trained size: choose one with --imgsz, and measure it with `yolosurgery verify --data`."
        )
    activations = dict.fromkeys(str(model.network.default_activation) for model in models)
    if len(activations) > 1:
        yield (
            f"The models use {' and '.join(activations)}, and keep those. A yaml has only one, so train.py would "
            "rebuild all with the first. To fine-tune, first give them the same one, with --act and --recover."
        )
