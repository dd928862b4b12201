"""What a checkpoint or yaml is, and what can be done with it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from yolosurgery.backends.formats import open_graph
from yolosurgery.backends.image_size import deployed_format
from yolosurgery.backends.open_model import is_path, model_file, name_of, open_checkpoint, repo_for
from yolosurgery.backends.repo.loader import RepoLoader
from yolosurgery.backends.repo.process import with_repo
from yolosurgery.checkpoint.checkpoint import Checkpoint
from yolosurgery.data.images import load_image
from yolosurgery.data.probes import sample_photos
from yolosurgery.errors import RequestError, counted, some_of
from yolosurgery.flags import flag
from yolosurgery.graph import cost
from yolosurgery.graph.describe import block_infos
from yolosurgery.graph.engine import Draft
from yolosurgery.model import one_class
from yolosurgery.model.focus_order import focus_order_doubt
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.convs import Focus
from yolosurgery.nn.phases import STOCK_ORDER
from yolosurgery.nn.stock import as_stock, stock_kind
from yolosurgery.parity.decoding.layout_guess import describe_layout
from yolosurgery.results import FileInfo, GraphInspection, Inspection, LayerInfo, RewriteStatus
from yolosurgery.rewrites import table
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike
from yolosurgery.targets import toolchains, training
from yolosurgery.targets.releases import candidate_dialects, likely_release
from yolosurgery.targets.torch_versions import oldest_torch, portability_notes
from yolosurgery.yamls import build
from yolosurgery.yamls.model_yaml import ModelYaml


def _needing_repo(status: RewriteStatus) -> RewriteStatus:
    if status.option.startswith("--stem") and status.status == "applies":
        return replace(status, status="no", detail="needs --repo: the order of its Focus's phases is in doubt")
    return status


def _stale_yaml_anchors(network: Network, live: torch.Tensor) -> list[list[float]] | None:
    try:
        levels = torch.tensor((network.yaml or {}).get("anchors"), dtype=torch.float32)
    except (TypeError, ValueError, RuntimeError):
        return None
    agrees = levels.shape == live.shape and torch.allclose(levels, live, rtol=2e-3)  # fp16 keeps three digits
    return None if agrees or levels.ndim != 2 else levels.tolist()


def _inspect_graph(path: PathLike) -> GraphInspection:
    """It is run once, since only its values show whether a Sigmoid was applied."""
    graph = open_graph(path)
    form, outputs, notes = deployed_format([graph.metadata], None), list(graph.outputs), list(graph.notes)
    images = load_image(sample_photos()[0], form).tensor
    arrays = graph.run(images).arrays
    if not all(output.shape for output in outputs):
        outputs = [
            replace(output, shape=list(arrays[output.name].shape)) for output in outputs if output.name in arrays
        ]
        notes.append(f"It declares no shapes. These are for one {form.size[1]}×{form.size[0]} image.")
    return GraphInspection(
        source=FileInfo.of(path),
        format=graph.info.format,
        precision=graph.info.precision,
        inputs=[graph.input.tensor],
        outputs=outputs,
        input=list(graph.input.pixels.words),
        layout=describe_layout(arrays, form.size, graph.metadata),
        metadata=dict(graph.raw_metadata),
        operators=dict(Counter(graph.operators).most_common()),
        notes=notes,
        opset=graph.opset,
        ir_version=graph.ir_version,
    )


def _notes_on_contents(checkpoint: Checkpoint) -> Iterator[str]:
    for subject, network in checkpoint.weights.labelled.items():
        if broken := network.broken_tensors():
            yield (
                f"The {subject} holds NaN or infinity in {counted(len(broken), 'tensor')} ({some_of(broken, 3)}), "
                "as after a run that diverged or overflowed fp16. Use an earlier epoch."
            )
    network = checkpoint.weights.predicting
    if (classes := network.head.classes) and len(network.names) != classes:
        why = ", as after training with --single-cls" if classes == 1 else ""
        yield f"It lists {counted(len(network.names), 'name')}, but its head has {counted(classes, 'class')}{why}."
    if not network.can_run and not network.is_ultralytics_own:
        yield "With --repo, its own code runs the blocks that are not stock, and may show that some of them are."
    if (
        order := next((block.order for block in map(as_stock, network.layers) if isinstance(block, Focus)), STOCK_ORDER)
    ) != STOCK_ORDER:
        yield f"Its Focus stacks the pixel phases in the order {order}, not stock's. --stem follows that."
    yield from (*checkpoint.notes, *portability_notes(checkpoint))


def inspect(
    path: object, *, repo: PathLike | None = None, python: PathLike | None = None, timeout: float | None = None
) -> Inspection | GraphInspection:
    """Describe a checkpoint, a live model, a model yaml or an exported graph, without changing it."""
    path = model_file(path)
    own_code = repo_for([path], repo, python, timeout)
    if own_code and is_path(path) and (files.is_graph(path) or files.is_yaml(path)):
        raise RequestError(f"{flag('--repo')} runs a checkpoint, and {path} is none. Leave it out.")
    if is_path(path) and files.is_graph(path):
        return _inspect_graph(path)
    return with_repo(own_code, partial(_inspect_model, path))


def _inspect_model(given: object, own: RepoLoader | None, progress: None) -> Inspection:
    if is_path(given) and files.is_yaml(given):
        with files.reading(given) as readable:
            checkpoint, has_weights = Checkpoint(build.read(readable).root), False
    else:
        checkpoint, has_weights = open_checkpoint(given, own), True
    network = checkpoint.weights.predicting
    head, costs, unknown, is_wired = network.head, cost.layer_costs(network), network.unknown_parts(), network.is_wired
    release, dialect = likely_release(network, checkpoint.entries)
    parsers = candidate_dialects(dialect, False) if has_weights else build.dialects_for(network.root.yaml)
    model_yaml, notes = ModelYaml.read(network, parsers)
    if not has_weights:
        maker = " for ultralytics" if model_yaml and model_yaml.dialect.is_ultralytics else ""
        release = f"none: an architecture{maker}"
    statuses = list(table.statuses(Draft.of(Weights(network), has_weights)))
    obstacles = toolchains.obstacles(network, statuses)
    if doubt := focus_order_doubt(network) if has_weights else None:
        notes, statuses = [*notes, doubt], list(map(_needing_repo, statuses))
        obstacles = [replace(o, remedy=f"{o.remedy} --repo") if "--stem" in o.remedy else o for o in obstacles]
    notes += network.anchor_warnings() + training.notes_on_eps(network, dialect)
    notes += _notes_on_contents(checkpoint) if has_weights else ()
    anchors = head.anchors.cpu().flatten(1) if head.is_anchored and head.anchors is not None else None
    return Inspection(
        source=FileInfo.of(given) if is_path(given) else FileInfo(name_of(given), ""),
        release=release,
        task=head.task,
        names=network.names,
        input_channels=network.channels,
        precision=sorted({str(p.dtype).removeprefix("torch.") for p in network.root.parameters() if has_weights}),
        fused=network.is_fused,
        strides=network.strides if has_weights or not unknown else [],
        anchors=None if anchors is None else anchors.tolist(),
        yaml_anchors=None if anchors is None else _stale_yaml_anchors(network, anchors),
        training_state=checkpoint.training_state,
        layers=[
            LayerInfo(n, network.sources(n) if is_wired else [], info, bool(stock_kind(layer)), costs[n].multiply_adds)
            for n, (layer, info) in enumerate(zip(network.layers, block_infos(network), strict=True))
        ],
        cost=cost.total(costs),
        unknown_blocks=unknown,
        rewrites=statuses,
        deployment=obstacles,
        notes=notes + one_class.notes_on_file(network, checkpoint.has_training_copy),
        oldest_torch=oldest_torch(checkpoint).number if checkpoint.named else None,
        trained_imgsz=network.trained_size,
    )
