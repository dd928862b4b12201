"""What a checkpoint or yaml is, and what can be done with it."""

from collections.abc import Callable
from dataclasses import replace

import torch

from yolosurgery import rewrites
from yolosurgery.checkpoint.checkpoint import Checkpoint, load
from yolosurgery.errors import InputError
from yolosurgery.graph import cost
from yolosurgery.graph.describe import block_infos
from yolosurgery.graph.edit import Already, Edit, LeftAlone, Refusal
from yolosurgery.graph.engine import Engine
from yolosurgery.nn import network as model
from yolosurgery.nn import one_class
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.focus_order import focus_order_doubt
from yolosurgery.nn.heads import pixel_anchors
from yolosurgery.nn.leaves import pair
from yolosurgery.nn.stock import class_name, kind_of, stock_kind
from yolosurgery.nn.widths import image_channels
from yolosurgery.options import REWRITES, Request, Rewrite, forms_of
from yolosurgery.pipeline import candidate_dialects, eps_warnings, read_blueprint
from yolosurgery.results import FileInfo, Inspection, LayerInfo, Obstacle, RewriteStatus
from yolosurgery.rewrites.small_pools import has_large_pool
from yolosurgery.rewrites.upsample import has_upsample
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike
from yolosurgery.targets.releases import likely_release
from yolosurgery.yamls import build
from yolosurgery.yamls.blueprint import yaml_key


def _status(engine: Engine, rewrite: Rewrite, request: Request) -> RewriteStatus:
    label, outcomes = request.label(rewrite), engine.survey(rewrites.planner(rewrite, request))

    def having(kind: type) -> list[int]:
        return [index for index, outcome in outcomes.items() if isinstance(outcome, kind)]

    def reason(index: int) -> str:
        return f"{engine.describe(index)}: {getattr(outcomes[index], 'reason', '')}"

    if refused := having(Refusal):
        return RewriteStatus(label, "no", refused, reason(refused[0]))
    if edited := having(Edit):
        return RewriteStatus(label, "applies", edited, "needs --allow-lossy and training" if rewrite.lossy else "exact")
    if having(Already):
        return RewriteStatus(label, "already", having(Already), "")
    left = having(LeftAlone)
    return RewriteStatus(label, "no", left, reason(left[0]) if left else rewrite.if_absent)


def _rewrite_statuses(network: Block, has_weights: bool) -> list[RewriteStatus]:
    engine = Engine([network], None, has_weights=has_weights)
    options = dict.fromkeys(rewrite.option for rewrite in REWRITES if not rewrite.lossy) | {"act": None}
    requests = [Request(**{option: form}) for option in options for form in forms_of(option)]  # type: ignore[arg-type]
    return [_status(engine, request.rewrites()[0], request) for request in requests]


def _needing_repo(status: RewriteStatus) -> RewriteStatus:
    if status.option.startswith("--stem") and status.status == "applies":
        return replace(status, status="no", detail="needs --repo: the order of its Focus's phases is in doubt")
    return status


def _has(test: Callable[[Block], bool]) -> Callable[[Block], bool]:
    return lambda layer: any(map(test, layer.modules()))


def _is_even_kernel(module: Block) -> bool:
    return kind_of(module) == "nn.Conv2d" and any(side % 2 == 0 for side in pair(module.kernel_size))


# What toolchains commonly reject: how to find it in a layer, and the option that removes it.
_OBSTACLES: tuple[tuple[str, Callable[[Block], bool], str], ...] = (
    ("strided Slice", _has(lambda module: class_name(module) == "Focus"), "--stem conv"),
    ("even kernel", _has(_is_even_kernel), "--stem conv7"),
    ("pool above 3×3", has_large_pool, "--spp pool3"),
    ("Resize", has_upsample, "--upsample deconv"),
    ("SiLU", _has(lambda module: class_name(module) == "SiLU"), "--act relu"),
    ("5-D reshape", lambda layer: "anchors" in layer._buffers, "export --raw-heads"),
)


def _obstacles(network: Block, statuses: list[RewriteStatus]) -> list[Obstacle]:
    reach = {status.option: status.layers if status.status == "applies" else [] for status in statuses}
    reach["export --raw-heads"] = [] if model.unknown_parts(network) else [len(network.model) - 1]
    obstacles = []
    for construct, is_in, option in _OBSTACLES:
        layers = [index for index, layer in enumerate(network.model) if is_in(layer)]
        remedy = f"{option} --allow-lossy, then train" if option.startswith("--act") else option
        removable = [index for index in layers if index in reach[option]]
        stuck = [index for index in layers if index not in reach[option]]
        obstacles += [Obstacle(construct, found, how) for found, how in ((removable, remedy), (stuck, "none")) if found]
    return obstacles


def _stale_yaml_anchors(network: Block, live: torch.Tensor) -> list[list[float]] | None:
    written = vars(network).get(yaml_key(network) or "", {}).get("anchors")
    try:
        levels = torch.tensor(written, dtype=torch.float32)
    except (TypeError, ValueError, RuntimeError):
        return None
    # fp16 keeps three digits of an anchor.
    agrees = levels.shape == live.shape and torch.allclose(levels, live, rtol=2e-3)
    return None if agrees or levels.ndim != 2 else levels.tolist()


def inspect(path: PathLike) -> Inspection:
    """Describe a checkpoint or a model yaml, without running or changing it."""
    if files.is_onnx(path):
        raise InputError(
            f"inspect reads checkpoints and yamls. To check {path}, use `yolosurgery verify` with its .pt."
        )
    has_weights = not files.is_yaml(path)
    if has_weights:
        checkpoint = load(path)
    else:
        with files.reading(path) as readable:
            checkpoint = Checkpoint(build.read(readable))
    network = model.network_of(checkpoint.model)
    release, dialect = likely_release(network, set(checkpoint.entries))
    parsers = candidate_dialects(dialect, False) if has_weights else list(build.dialects_for(network.yaml))
    blueprint, remark = read_blueprint(network, parsers)
    head, costs = model.head_of(network), cost.layer_costs(network)
    is_wired, strides = model.has_stock_root(network), model.strides_of(network)
    anchors = pixel_anchors(head).flatten(1) if kind_of(head) in model.ANCHORED_HEADS else None
    if not has_weights:
        release = "none: an architecture" + (
            " for ultralytics" if blueprint and blueprint.dialect.is_ultralytics else ""
        )
        strides = [] if model.unknown_parts(network) else strides
    statuses = _rewrite_statuses(network, has_weights)
    obstacles = _obstacles(network, statuses)
    if doubt := focus_order_doubt(network) if has_weights else None:
        statuses = list(map(_needing_repo, statuses))
        obstacles = [replace(o, remedy=f"{o.remedy} --repo") if "--stem" in o.remedy else o for o in obstacles]
    notes = [*filter(None, [remark, doubt]), *model.anchor_warnings(network), *eps_warnings(network, dialect)]
    if one_class.has_scoring_row(network):
        notes.append(one_class.BOTH_NOTE if checkpoint.has_training_copy else one_class.PREDICTS_ONLY_NOTE)
    dtypes = {str(p.dtype).removeprefix("torch.") for p in network.parameters()} if has_weights else set()
    return Inspection(
        source=FileInfo.of(path),
        release=release,
        task=model.task_of(network),
        names=model.class_names(network),
        input_channels=image_channels(network),
        precision=sorted(dtypes),
        fused=model.is_fused(network),
        strides=strides,
        anchors=None if anchors is None else anchors.tolist(),
        yaml_anchors=None if anchors is None else _stale_yaml_anchors(network, anchors),
        training_state=checkpoint.training_state,
        layers=[
            LayerInfo(
                index,
                model.sources(layer.f, index) if is_wired else [],
                info,
                stock_kind(layer) is not None,
                costs[index].multiply_adds,
            )
            for index, (layer, info) in enumerate(zip(network.model, block_infos(network), strict=True))
        ],
        cost=cost.total(costs),
        unknown_blocks=model.unknown_parts(network),
        rewrites=statuses,
        deployment=obstacles,
        notes=notes,
    )
