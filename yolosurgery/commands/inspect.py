"""What a checkpoint or yaml is, and what can be done with it."""

from collections import Counter
from dataclasses import replace

import torch

from yolosurgery.checkpoint.checkpoint import Checkpoint, load
from yolosurgery.graph import cost
from yolosurgery.graph.describe import block_infos
from yolosurgery.graph.engine import Draft
from yolosurgery.model import one_class
from yolosurgery.model.focus_order import focus_order_doubt
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.stock import stock_kind
from yolosurgery.results import FileInfo, GraphInspection, Inspection, LayerInfo, RewriteStatus
from yolosurgery.rewrites import table
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike
from yolosurgery.targets import toolchains, training
from yolosurgery.targets.releases import candidate_dialects, likely_release
from yolosurgery.yamls import build
from yolosurgery.yamls.blueprint import Blueprint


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
    # Imported here, because a checkpoint is described without them.
    from yolosurgery.backends.formats import open_graph
    from yolosurgery.data.images import load_picture
    from yolosurgery.data.probes import sample_photos
    from yolosurgery.parity.lone_layout import describe_layout
    from yolosurgery.parity.pair import input_format

    graph = open_graph(path)
    form, outputs, notes = input_format([graph.facts], None), list(graph.outputs), list(graph.notes)
    images = load_picture(sample_photos()[0], replace(form, stride=None)).tensor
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
        layout=describe_layout(arrays, form.size, graph.facts),
        metadata=dict(graph.metadata),
        operators=dict(Counter(graph.operators).most_common()),
        notes=notes,
    )


def inspect(path: PathLike) -> Inspection | GraphInspection:
    """Describe a checkpoint, a model yaml or an exported graph, without changing it."""
    if files.is_graph(path):
        return _inspect_graph(path)
    has_weights = not files.is_yaml(path)
    if has_weights:
        checkpoint = load(path)
    else:
        with files.reading(path) as readable:
            checkpoint = Checkpoint(build.read(readable).root)
    network = checkpoint.weights.predicting
    head, costs, unknown, is_wired = network.head, cost.layer_costs(network), network.unknown_parts(), network.is_wired
    release, dialect = likely_release(network, checkpoint.entries)
    parsers = candidate_dialects(dialect, False) if has_weights else build.dialects_for(network.root.yaml)
    blueprint, notes = Blueprint.read(network, parsers)
    if not has_weights:
        maker = " for ultralytics" if blueprint and blueprint.dialect.is_ultralytics else ""
        release = f"none: an architecture{maker}"
    statuses = list(table.statuses(Draft.of(Weights(network), has_weights)))
    obstacles = toolchains.obstacles(network, statuses)
    if doubt := focus_order_doubt(network) if has_weights else None:
        notes, statuses = [*notes, doubt], list(map(_needing_repo, statuses))
        obstacles = [replace(o, remedy=f"{o.remedy} --repo") if "--stem" in o.remedy else o for o in obstacles]
    notes += network.anchor_warnings() + training.notes_on_eps(network, dialect)
    anchors = head.anchors.flatten(1) if head.is_anchored and head.anchors is not None else None
    return Inspection(
        source=FileInfo.of(path),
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
    )
