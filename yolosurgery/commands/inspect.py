"""The `inspect` command: what a checkpoint, a yaml or a graph is, and what can be done with it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from yolosurgery.backends.formats import open_graph
from yolosurgery.backends.graph_history import read_graph_history
from yolosurgery.backends.image_size import deployed_format
from yolosurgery.backends.open_model import OpenedModel, open_model, resolve_export_folder
from yolosurgery.backends.repo.loader import RepoLoader
from yolosurgery.backends.repo.process import run_with_repo
from yolosurgery.backends.repo.settings import Repo
from yolosurgery.checkpoint.checkpoint import Checkpoint
from yolosurgery.commands.entry_points import takes
from yolosurgery.data.images import load_image
from yolosurgery.data.probes import sample_photos
from yolosurgery.errors import RequestError, format_count, format_names
from yolosurgery.flags import Label, flag, spelled_as_keywords
from yolosurgery.graph import cost
from yolosurgery.graph.describe import describe_layers
from yolosurgery.graph.engine import Draft
from yolosurgery.model import history, one_class
from yolosurgery.model.focus_order import find_focus_order_problem
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.convs import Focus
from yolosurgery.nn.phases import STOCK_ORDER
from yolosurgery.nn.stock import as_stock, fully_stock_kind
from yolosurgery.options import InspectOptions, forms_of
from yolosurgery.parity.decoding.layout_guess import describe_layout
from yolosurgery.results import Cost, FileInfo, GraphInspection, Inspection, LayerInfo, RewriteStatus
from yolosurgery.rewrites import table
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike, is_path
from yolosurgery.targets import toolchains, training
from yolosurgery.targets.releases import guess_release, rank_dialects
from yolosurgery.targets.torch_versions import find_oldest_torch, notes_on_portability
from yolosurgery.yamls import build
from yolosurgery.yamls.model_yaml import ModelYaml


@takes(InspectOptions)
def inspect(options: InspectOptions) -> Inspection | GraphInspection:
    """Describe a checkpoint, a live model, a model yaml or an exported graph, without changing it."""
    path = resolve_export_folder(options.path)
    repo = Repo.from_options(options, [path])
    if repo and is_path(path) and (files.is_graph(path) or files.is_yaml(path)):
        raise RequestError(f"{flag('--repo')} runs a checkpoint, and {path} is not one. Leave it out.")
    if is_path(path) and files.is_graph(path):
        return _inspect_graph(path)
    return run_with_repo(repo, _inspect_model, replace(options, path=path))


def _inspect_graph(path: PathLike) -> GraphInspection:
    """Describe a graph. It is run once, since only its values show whether a Sigmoid was applied."""
    graph = open_graph(path)
    input_format = deployed_format([graph.metadata], None)
    arrays = graph.run(load_image(sample_photos()[0], input_format).tensor).arrays
    outputs = list(graph.outputs)
    notes = list(graph.notes)
    if not all(output.shape for output in outputs):
        outputs = [
            replace(output, shape=list(arrays[output.name].shape)) for output in outputs if output.name in arrays
        ]
        height, width = input_format.size
        notes.append(f"The graph declares no shapes. Those shown are for one {width}×{height} image.")
    return GraphInspection(
        source=FileInfo.of(path),
        format=graph.info.format,
        precision=graph.info.precision,
        inputs=[graph.input.tensor],
        outputs=outputs,
        input=list(graph.input.pixels.words),
        layout=describe_layout(arrays, input_format.size, graph.metadata),
        metadata={key: value for key, value in graph.raw_metadata.items() if key != history.KEY},
        operators=dict(Counter(graph.operators).most_common()),
        notes=notes,
        opset=graph.opset,
        ir_version=graph.ir_version,
        history=read_graph_history(Path(path), graph.raw_metadata),
    )


def _inspect_model(options: InspectOptions, loader: RepoLoader | None) -> Inspection:
    source = options.path
    has_weights = True
    if is_path(source) and files.is_yaml(source):
        has_weights = False
        with files.reading(source) as readable:
            model = OpenedModel(source, Checkpoint(build.read(readable).root))
    else:
        model = open_model(source, loader)
    checkpoint = model.checkpoint
    network = model.network
    head = network.head
    costs = cost.compute_layer_costs(network)
    unknown_blocks = network.describe_non_stock()

    release, dialect = guess_release(network, checkpoint.entries)
    dialects = rank_dialects(dialect, False) if has_weights else build.dialects_for(network.root.yaml)
    model_yaml, notes = ModelYaml.read(network, dialects)
    if not has_weights:
        is_for_ultralytics = model_yaml and model_yaml.dialect.is_ultralytics
        release = "none: an architecture for ultralytics" if is_for_ultralytics else "none: an architecture"

    with spelled_as_keywords(False):  # these go into the report, which always shows flags
        statuses = list(table.list_all_statuses(Draft.from_weights(Weights(network), has_weights)))
    focus_doubt = find_focus_order_problem(network) if has_weights else None
    obstacles = toolchains.find_obstacles(network, statuses, stem_needs_repo=bool(focus_doubt))
    if focus_doubt:
        notes.append(focus_doubt)
        statuses = list(map(_refuse_stem_without_repo, statuses))
    notes += network.anchor_warnings() + training.notes_on_eps(network, dialect)
    if has_weights:
        notes += _notes_on_contents(checkpoint)
    notes += one_class.training_notes(network, checkpoint.has_training_copy)

    anchors = head.anchors.cpu().flatten(1) if head.is_anchored and head.anchors is not None else None
    dtypes = {str(parameter.dtype).removeprefix("torch.") for parameter in network.root.parameters()}
    return Inspection(
        source=model.file_info,
        release=release,
        task=head.task,
        names=network.names,
        input_channels=network.channels,
        precision=sorted(dtypes) if has_weights else [],
        fused=network.is_fused,
        strides=network.strides if has_weights or not unknown_blocks else [],
        anchors=None if anchors is None else anchors.tolist(),
        yaml_anchors=None if anchors is None else _stale_yaml_anchors(network, anchors),
        training_state=checkpoint.training_state,
        layers=_layer_infos(network, costs),
        cost=cost.sum_costs(costs),
        unknown_blocks=unknown_blocks,
        rewrites=statuses,
        deployment=obstacles,
        notes=notes,
        oldest_torch=find_oldest_torch(checkpoint).version_text if checkpoint.pickle_globals else None,
        trained_imgsz=network.trained_size,
        history=history.of_weights(checkpoint.weights),
    )


def _layer_infos(network: Network, costs: list[Cost]) -> list[LayerInfo]:
    is_wired = network.is_wired
    return [
        LayerInfo(
            index=index,
            inputs=network.sources(index) if is_wired else [],
            block=block,
            stock=bool(fully_stock_kind(layer)),
            multiply_adds=costs[index].multiply_adds,
        )
        for index, (layer, block) in enumerate(zip(network.layers, describe_layers(network), strict=True))
    ]


def _refuse_stem_without_repo(status: RewriteStatus) -> RewriteStatus:
    stem_options = [str(Label("--stem", form)) for form in forms_of("stem")]
    if status.option in stem_options and status.status == "applies":
        return replace(status, status="no", detail="needs --repo: the order of its Focus's phases is in doubt")
    return status


def _stale_yaml_anchors(network: Network, in_use: torch.Tensor) -> list[list[float]] | None:
    """Return the yaml's anchors if they are not the ones that the model uses, as after AutoAnchor."""
    try:
        in_yaml = torch.tensor((network.yaml or {}).get("anchors"), dtype=torch.float32)
    except (TypeError, ValueError, RuntimeError):
        return None
    agree = in_yaml.shape == in_use.shape and torch.allclose(in_yaml, in_use, rtol=2e-3)  # fp16 keeps three digits
    return None if agree or in_yaml.ndim != 2 else in_yaml.tolist()


def _notes_on_contents(checkpoint: Checkpoint) -> Iterator[str]:
    for subject, network in checkpoint.weights.labelled.items():
        if broken := network.non_finite_tensors():
            yield (
                f"The {subject} holds NaN or infinity in {format_count(len(broken), 'tensor')} "
                f"({format_names(broken, 3)}), as after a run that diverged or overflowed fp16. Use an earlier epoch."
            )
    network = checkpoint.weights.predicting
    classes = network.head.classes
    if classes and len(network.names) != classes:
        why = ", as after training with --single-cls" if classes == 1 else ""
        yield (
            f"It lists {format_count(len(network.names), 'name')}, but its head has "
            f"{format_count(classes, 'class')}{why}."
        )
    if not network.can_run and not network.is_ultralytics_model:
        yield "With --repo, its own code runs the blocks that are not stock, and may show that some of them are."
    focus = next((block for block in map(as_stock, network.layers) if isinstance(block, Focus)), None)
    if focus is not None and focus.order != STOCK_ORDER:
        yield f"Its Focus stacks the pixel phases in the order {focus.order}, not stock's. --stem follows that."
    yield from checkpoint.notes
    yield from notes_on_portability(checkpoint)
