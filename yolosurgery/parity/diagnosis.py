"""Why two models differ.

A common mistake, such as BGR input, is named only if making it in one model brings that model much closer to the other.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor, nn

from yolosurgery.backends.runner import Runner
from yolosurgery.backends.torch_runner import TorchRunner
from yolosurgery.model.network import Network
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.phases import PHASES
from yolosurgery.nn.roots import normalise_imagenet
from yolosurgery.nn.torch_layers import batch_norms_in
from yolosurgery.parity.decoding.pairing import ModelPair
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.findings import cause
from yolosurgery.parity.metrics.errors import distance
from yolosurgery.parity.metrics.nms_pairing import distance_to_candidates
from yolosurgery.results import Finding, LayerDifference, Precision

Predict = Callable[[Tensor], Prediction]
Transform = Callable[[Tensor], Tensor]

# How many times smaller a mistake must make the difference. In INT8, much of the difference is rounding, and stays.
_MIN_IMPROVEMENT: dict[Precision, float] = {"fp32": 10, "fp16": 3, "int8": 1.15}
_COMMON_EPS = {1e-5, 1e-4, 1e-3}
_CONFUSED_ACTIVATIONS = {"SiLU": "Hardswish", "Hardswish": "SiLU"}


def diagnose(
    pair: ModelPair, images: Tensor, precision: Precision, first_layer: LayerDifference | None
) -> Finding | None:
    """Return the likely cause of a difference, or None. `first_layer` is the first that differs, if that is known."""
    a = pair.a(images)
    b = pair.b(images)
    for label, model, prediction in (("A", pair.a, a), ("B", pair.b, b)):
        if not prediction.is_finite():
            return _not_finite(model.runner, label)
        if model.runner.info.precision == "int8" and (found := _quantised_decoding(prediction, label)):
            return found
    if b.is_after_nms:
        return find_common_mistake(pair, [images], precision) if precision != "int8" else None
    if not 0 < distance(a, b) < torch.inf:
        return None

    if precision != "int8":  # there, the common mistakes have been tried for the verdict
        # In fp32, a first layer that agrees rules out the input.
        input_is_right = precision == "fp32" and first_layer and min(first_layer.layer, first_layer.other_layer) > 0
        if found := find_common_mistake(pair, [images], precision, tries_input=not input_is_right):
            return found
    if first_layer is None:
        return _decoding_difference(a, b, max(_MIN_IMPROVEMENT[precision], 2))
    network_a = pair.a.runner.network
    network_b = pair.b.runner.network
    if network_a is None or network_b is None:
        return None
    return _layer_difference(
        first_layer.layer, network_a.layers[first_layer.layer], network_b.layers[first_layer.other_layer]
    )


class _Hypothesis(NamedTuple):
    """A possible cause, and two models that agree if it is the true one."""

    cause: Finding
    a: Predict
    b: Predict


def find_common_mistake(
    pair: ModelPair, inputs: Sequence[Tensor], precision: Precision, tries_input: bool = True
) -> Finding | None:
    """Return the mistake that fits the first input best, if it brings the models much closer on most of the inputs."""
    first_input = inputs[0]
    cached: dict[Predict, Prediction] = {model: model(first_input) for model in (pair.a, pair.b)}

    def predict(model: Predict, images: Tensor) -> Prediction:
        return cached[model] if model in cached and images is first_input else model(images)

    def gap(a: Predict, b: Predict, images: Tensor) -> float:
        return _gap(predict(a, images), predict(b, images), precision)

    hypotheses = _hypotheses(pair, first_input.shape[1], tries_input)
    best = min(hypotheses, key=lambda hypothesis: gap(hypothesis.a, hypothesis.b, first_input), default=None)
    if best is None or gap(best.a, best.b, first_input) >= gap(pair.a, pair.b, first_input):
        return None
    improvements = [gap(pair.a, pair.b, images) / max(gap(best.a, best.b, images), 1e-30) for images in inputs]
    return best.cause if median(improvements) > _MIN_IMPROVEMENT[precision] else None


def _gap(a: Prediction, b: Prediction, precision: Precision) -> float:
    """Return a distance between two predictions that a wrong hypothesis cannot shrink by chance."""
    if b.is_after_nms:
        return distance_to_candidates(a, b)
    if "logits" in a.auxiliary and "logits" in b.auxiliary:  # probabilities saturate
        return float((a.auxiliary["logits"] - b.auxiliary["logits"]).abs().mean().nan_to_num(torch.inf))
    # INT8 may round scores to zero, which any hypothesis that lowers them would seem to explain. So only boxes count.
    if precision == "int8" and a.boxes is not None and b.boxes is not None:
        sizes = (a.boxes[..., 2:] + b.boxes[..., 2:]).abs().repeat(1, 1, 2) + 16
        return float(((a.boxes - b.boxes).abs() / sizes).mean().nan_to_num(torch.inf))
    return distance(a, b)


def _hypotheses(pair: ModelPair, channels: int, tries_input: bool) -> Iterator[_Hypothesis]:
    """Yield the mistakes in B's preprocessing, and then those that can be made in either torch model."""
    if tries_input:
        can_declare = not (pair.b.runner.network or pair.b.runner.has_declared_input)
        for found, transform in _input_mistakes(channels, can_declare):
            yield _Hypothesis(found, partial(_predict_transformed, pair.a, transform), pair.b)
    for model, label, other_label in ((pair.a, "A", "B"), (pair.b, "B", "A")):
        if isinstance(model.runner, TorchRunner):
            for found, network in _model_mistakes(model.runner, model=other_label, other=label):
                changed = replace(model, runner=replace(model.runner, network=network))
                yield _Hypothesis(found, changed, pair.b) if model is pair.a else _Hypothesis(found, pair.a, changed)


def _predict_transformed(model: Predict, transform: Transform, images: Tensor) -> Prediction:
    return model(transform(images))


def _input_mistakes(channels: int, can_declare: bool) -> Iterator[tuple[Finding, Transform]]:
    """Yield each mistake with what it does to an image. `can_declare` says whether --input could explain it."""
    if channels == 3:
        yield cause("bgr_input", can_declare=can_declare), lambda images: images.flip(1)
        yield cause("normalised_twice"), normalise_imagenet
    yield cause("extra_division_by_255", can_declare=can_declare), lambda images: images / 255
    yield cause("missing_division_by_255"), lambda images: images * 255
    for first, second in combinations(range(len(PHASES)), 2):
        yield cause("focus_phases_swapped", phases=[first, second]), partial(_swap_phases, first, second)


def _swap_phases(first: int, second: int, images: Tensor) -> Tensor:
    """Swap two of the four pixels in each 2×2 block."""
    even_height = images.shape[2] // 2 * 2
    even_width = images.shape[3] // 2 * 2

    def pixels_of(phase: int) -> tuple[slice, ...]:
        row, column = PHASES[phase]
        return slice(None), slice(None), slice(row, even_height, 2), slice(column, even_width, 2)

    swapped = images.clone()
    swapped[pixels_of(first)] = images[pixels_of(second)]
    swapped[pixels_of(second)] = images[pixels_of(first)]
    return swapped


def _model_mistakes(runner: TorchRunner, **labels: str) -> Iterator[tuple[Finding, Network]]:
    """Yield each mistake with a copy of the runner's model that has it.

    In `labels`, `model` is the one that is suspected of the mistake, and `other` is the runner's.
    """
    if runner.raw_weights:
        yield cause("raw_weights_for_ema", **labels), runner.raw_weights

    present_eps = {norm.eps for norm in batch_norms_in(runner.network.root)}
    if len(present_eps) == 1:
        for eps in sorted(_COMMON_EPS - present_eps):
            network = runner.network.clone()
            for norm in batch_norms_in(network.root):
                norm.eps = eps
            yield cause("other_batchnorm_eps", eps=eps, other_eps=min(present_eps), **labels), network

    usual = runner.network.default_activation
    if confused := _CONFUSED_ACTIVATIONS.get(usual.name):
        network = runner.network.clone()
        for conv in conv_blocks(network.root):
            if Activation.of(conv.act) == usual:
                conv.act = Activation.named(confused).build()
        yield cause("other_activation", activation=confused, other_activation=str(usual), **labels), network

    network = runner.network.clone()
    upsamples = [
        module for module in network.root.modules() if isinstance(module, nn.Upsample) and module.mode == "nearest"
    ]
    for upsample in upsamples:
        upsample.mode = "bilinear"
    if upsamples:
        yield cause("bilinear_upsampling", **labels), network


def _not_finite(runner: Runner, label: str) -> Finding:
    tensors = runner.network.non_finite_tensors() if runner.network else []
    return cause("not_finite", model=label, tensor=tensors[0] if tensors else None)


def _quantised_decoding(prediction: Prediction, label: str) -> Finding | None:
    """Detect box coordinates that were quantised to 8 bits. Scores that share that scale are ruined too."""
    if prediction.boxes is None or prediction.classes is None or prediction.is_after_nms:
        return None
    values = prediction.boxes[..., ::2].unique()
    if not 2 < len(values) <= 256:
        return None
    step = float(values.diff().min())
    if step < 0.05:  # pixels
        return None
    return cause("quantised_decoding", model=label, step=step, includes_scores=len(prediction.classes.unique()) <= 16)


def _decoding_difference(a: Prediction, b: Prediction, min_improvement: float) -> Finding | None:
    """Detect boxes that differ only in their sizes (other anchors), or only in their centres (another grid)."""
    if a.boxes is None or b.boxes is None or a.boxes.shape != b.boxes.shape:
        return None

    def is_explained_by(boxes: Tensor) -> bool:
        return distance(a, replace(b, boxes=boxes)) * min_improvement < distance(a, b)

    # Other anchors scale all of one anchor's boxes alike. Rounding, and another image, scatter them.
    log_ratios = ((b.boxes[0, :, 2:] + 1e-3) / (a.boxes[0, :, 2:] + 1e-3)).abs().log()
    cells = [level.height * level.width for level in a.levels for _ in range(level.anchors)]
    systematic = sum(of_anchor.sum(0).abs().sum() for of_anchor in log_ratios.split(cells or len(log_ratios)))
    with_sizes_of_a = torch.cat([b.boxes[..., :2], a.boxes[..., 2:]], 2)
    if 2 * systematic > log_ratios.abs().sum() and is_explained_by(with_sizes_of_a):
        return cause("other_anchors")

    with_centres_of_a = torch.cat([a.boxes[..., :2], b.boxes[..., 2:]], 2)
    if is_explained_by(with_centres_of_a):
        shifts = (b.boxes - a.boxes)[0, :, :2].split([level.candidates for level in a.levels] or a.boxes.shape[1])
        return cause("other_grid", shifts=[on_level.mean(0).tolist() for on_level in shifts])
    return None


def _layer_difference(layer: int, a: Block, b: Block) -> Finding | None:
    """Return what differs between two layers that have the same tensors: an activation, an eps, or some weights."""
    state_a = a.state_dict()
    state_b = b.state_dict()
    if {name: t.shape for name, t in state_a.items()} != {name: t.shape for name, t in state_b.items()}:
        return None
    for conv_a, conv_b in zip(conv_blocks(a), conv_blocks(b), strict=False):
        activations = Activation.of(conv_a.act), Activation.of(conv_b.act)
        if activations[0] != activations[1]:
            return cause("layer_activation", layer=layer, a=str(activations[0]), b=str(activations[1]))
    for norm_a, norm_b in zip(batch_norms_in(a), batch_norms_in(b), strict=False):
        if norm_a.eps != norm_b.eps:
            return cause("layer_batchnorm_eps", layer=layer, a=norm_a.eps, b=norm_b.eps)

    changed_channels = {}
    for name, tensor in state_a.items():
        if tensor.is_floating_point() and tensor.ndim:
            differs = ~torch.isclose(tensor.float().cpu(), state_b[name].float().cpu(), rtol=2e-3, atol=1e-7)
            if differs.any():
                changed_channels[name] = differs.reshape(len(tensor), -1).any(1).nonzero().flatten().tolist()
    if not changed_channels:
        return None
    first, *others = changed_channels
    return cause(
        "layer_weights", layer=layer, tensor=first, channels=changed_channels[first], other_tensors=len(others)
    )
