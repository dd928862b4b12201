"""Why two models differ. A usual mistake is named if making it on one side reproduces the other."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from statistics import median

import torch
from torch import Tensor, nn

from yolosurgery.backends.runner import Runner
from yolosurgery.backends.torch_runner import TorchRunner
from yolosurgery.model.network import Network
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.phases import PHASES
from yolosurgery.nn.roots import imagenet_normalised
from yolosurgery.nn.torch_layers import norms
from yolosurgery.parity.decoding.pairing import ModelPair
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.metrics.errors import distance
from yolosurgery.results import LayerDifference, Precision

Predict = Callable[[Tensor], Prediction]
# How much of the difference a suspect must explain. In INT8, rounding is much of it, and stays.
_CLOSER: dict[Precision, float] = {"fp32": 10, "fp16": 3, "int8": 1.15}


def _swapped(first: int, second: int, images: Tensor) -> Tensor:
    result = images.clone()
    even = images[..., : images.shape[2] // 2 * 2, : images.shape[3] // 2 * 2]
    one, other = (
        (..., slice(dy, even.shape[2], 2), slice(dx, even.shape[3], 2)) for dy, dx in (PHASES[first], PHASES[second])
    )
    result[one], result[other] = images[other], images[one]
    return result


def _input_suspects(channels: int, is_graph: bool) -> Iterator[tuple[str, Callable[[Tensor], Tensor]]]:
    bgr, scale = (f" If that is meant, say so with --input {word}." if is_graph else "" for word in ("bgr", "0-255"))
    if channels == 3:
        yield f"B takes its colour channels in the opposite order: BGR for RGB.{bgr}", lambda images: images.flip(1)
        yield "B normalises its input with ImageNet's mean and deviation once more than A.", imagenet_normalised
    yield (
        f"B expects pixels from 0 to 255 where A expects 0 to 1: it has a /255 that A lacks.{scale}",
        lambda x: x / 255,
    )
    yield "B acts as A does on pixels from 0 to 255: a /255 is missing.", lambda images: images * 255
    for first, second in combinations(range(4), 2):
        yield f"B's stem has Focus phases {first} and {second} swapped.", partial(_swapped, first, second)


def _model_suspects(runner: TorchRunner, own: str, other: str) -> Iterator[tuple[str, Network]]:
    if raw := runner.raw_weights:
        yield f"{other} has the raw weights of {own}'s checkpoint, and YOLOv5 predicts with its EMA.", raw
    present = {norm.eps for norm in norms(runner.network.root)}
    for eps in sorted({1e-5, 1e-4, 1e-3} - present) if len(present) == 1 else ():
        network = runner.network.clone()
        for norm in norms(network.root):
            norm.eps = eps
        yield f"{other} uses a BatchNorm eps of {eps:g} where {own} has {min(present):g}.", network
    usual = runner.network.usual_activation
    if twin := {"SiLU": "Hardswish", "Hardswish": "SiLU"}.get(usual.name):
        network = runner.network.clone()
        for conv in conv_blocks(network.root):
            conv.act = Activation.named(twin).build() if Activation.of(conv.act) == usual else conv.act
        yield f"{other} uses {twin} where {own} has {usual}.", network
    network = runner.network.clone()
    if nearest := [part for part in network.root.modules() if isinstance(part, nn.Upsample) and part.mode == "nearest"]:
        for upsample in nearest:
            upsample.mode = "bilinear"
        yield f"{other} upsamples bilinearly where {own} takes the nearest pixel.", network


def _gap(a: Prediction, b: Prediction, precision: Precision) -> float:
    """In INT8, scores may be rounded to zero, which any suspect that lowers them would seem to explain."""
    if "logits" in a.others and "logits" in b.others:  # probabilities saturate
        return float((a.others["logits"] - b.others["logits"]).abs().mean().nan_to_num(torch.inf))
    if precision == "int8" and a.boxes is not None and b.boxes is not None:
        sizes = (a.boxes[..., 2:] + b.boxes[..., 2:]).abs().repeat(1, 1, 2) + 16
        return float(((a.boxes - b.boxes).abs() / sizes).mean().nan_to_num(torch.inf))
    return distance(a, b)


def _suspects(pair: ModelPair, channels: int, in_stem: bool) -> Iterator[tuple[str, Predict, Predict]]:
    """Each cause, with both sides as they are if it is true."""
    for cause, alter in (
        _input_suspects(channels, not (pair.b.runner.network or pair.b.runner.has_declared_input)) if in_stem else ()
    ):
        yield cause, partial(lambda alter, images: pair.a(alter(images)), alter), pair.b
    for side, labels in ((pair.a, "AB"), (pair.b, "BA")):
        if isinstance(runner := side.runner, TorchRunner):
            for cause, network in _model_suspects(runner, *labels):
                changed = replace(side, runner=replace(runner, network=network))
                yield (cause, changed, pair.b) if side is pair.a else (cause, pair.a, changed)


def usual_mistake(pair: ModelPair, inputs: Sequence[Tensor], precision: Precision, in_stem: bool = True) -> str | None:
    """The likeliest suspect on the first input, if it brings the two much closer on all of them."""
    known: dict[Predict, Prediction] = {side: side(inputs[0]) for side in (pair.a, pair.b)}

    def gap(a: Predict, b: Predict, images: Tensor) -> float:
        first, second = (known[side] if side in known and images is inputs[0] else side(images) for side in (a, b))
        return _gap(first, second, precision)

    suspects = _suspects(pair, inputs[0].shape[1], in_stem)
    best = min(suspects, key=lambda suspect: gap(suspect[1], suspect[2], inputs[0]), default=None)
    if best is None or gap(best[1], best[2], inputs[0]) >= gap(pair.a, pair.b, inputs[0]):
        return None
    ratios = [gap(pair.a, pair.b, images) / max(gap(best[1], best[2], images), 1e-30) for images in inputs]
    return best[0] if median(ratios) > _CLOSER[precision] else None


def moved_masks(pair: ModelPair, inputs: Sequence[Tensor]) -> str | None:
    """Prototypes are so smooth that moving them adds no more than rounding does. But then a neighbour fits better."""
    steps = {(0, 0): "", (0, 1): "right", (0, -1): "left", (1, 0): "down", (-1, 0): "up"}
    errors = dict.fromkeys(steps, 0.0)
    for images in inputs[:4] if pair.a.layout.task == pair.b.layout.task == "segment" else ():
        a, b = (side(images).others["mask prototypes"] for side in (pair.a, pair.b))
        for step in steps:
            errors[step] += float((b - a.roll(step, (2, 3)))[..., 1:-1, 1:-1].var((2, 3)).sum())
    best = min(steps, key=lambda step: errors[step])
    return f"B's mask prototypes are moved {steps[best]}." if errors[best] * _CLOSER["int8"] < errors[0, 0] else None


def _not_finite(runner: Runner, label: str) -> str:
    tensors = runner.network.root.state_dict().items() if runner.network is not None else ()
    name = next((name for name, tensor in tensors if not torch.isfinite(tensor).all()), None)
    return f"{label} has NaN or infinity in its " + (f"weights, first in {name}." if name else "output.")


def _quantised_decoding(prediction: Prediction, label: str) -> str | None:
    """Pixels in an 8-bit tensor lie on one ladder. Its steps are coarse for them, and ruin any scores that share it."""
    if prediction.boxes is None or prediction.classes is None:
        return None
    rungs = prediction.boxes[..., ::2].unique()
    if not 2 < len(rungs) <= 256 or (step := float(rungs.diff().min())) < 0.05:
        return None
    harm = f"to 8 bits: its boxes move in steps of {step:.2g} px"
    if len(prediction.classes.unique()) <= 16:
        harm = f"with one scale for pixels and scores: steps of {step:.2g}, where scores run from 0 to 1"
    return (
        f"{label}'s decoded output is quantised {harm}. Use `yolosurgery export --int8`; or quantise a graph from "
        "`export --for` your toolchain, or with --raw-heads, and decode in floats."
    )


def _in_the_decoding(a: Prediction, b: Prediction, closer: float) -> str | None:
    if a.boxes is None or b.boxes is None or a.boxes.shape != b.boxes.shape:
        return None
    centres, sizes = (
        torch.cat([one[..., :2], other[..., 2:]], 2) for one, other in ((a.boxes, b.boxes), (b.boxes, a.boxes))
    )
    # Other anchors scale all of one anchor's boxes alike. Rounding, and another image, scatter them.
    ratios = ((b.boxes[0, :, 2:] + 1e-3) / (a.boxes[0, :, 2:] + 1e-3)).abs().log()
    by_anchor = ratios.split([n.height * n.width for n in a.levels for _ in range(n.anchors)] or len(ratios))
    is_alike = 2 * sum(part.sum(0).abs().sum() for part in by_anchor) > ratios.abs().sum()
    if is_alike and distance(a, replace(b, boxes=sizes)) * closer < distance(a, b):
        return "Only the boxes' sizes differ, so the two decode with different anchors."
    if distance(a, replace(b, boxes=centres)) * closer < distance(a, b):
        moved = (b.boxes - a.boxes)[0, :, :2].split([level.candidates for level in a.levels] or a.boxes.shape[1])
        shown = ", ".join(
            "({:+.1f}, {:+.1f})".format(*part.mean(0).round(decimals=1).add(0).tolist()) for part in moved
        )
        return f"Only the boxes' centres differ, by {shown} px from the finest level on: the two use different grids."
    return None


def _in_the_layer(a: Block, b: Block) -> str | None:
    """What differs between two layers that are built alike."""
    first, second = a.state_dict(), b.state_dict()
    if {name: t.shape for name, t in first.items()} != {name: t.shape for name, t in second.items()}:
        return None
    for one, other in zip(conv_blocks(a), conv_blocks(b), strict=False):
        if Activation.of(one.act) != Activation.of(other.act):
            return f"the activation is {Activation.of(one.act)} in A and {Activation.of(other.act)} in B"
    for one, other in zip(norms(a), norms(b), strict=False):
        if one.eps != other.eps:
            return f"its BatchNorm eps is {one.eps:g} in A and {other.eps:g} in B"
    apart = {
        name: ~torch.isclose(tensor.float().cpu(), second[name].float().cpu(), rtol=2e-3, atol=1e-7)
        for name, tensor in first.items()
        if tensor.is_floating_point() and tensor.ndim
    }
    changed = [name for name, mask in apart.items() if mask.any()]
    if not changed:
        return None
    channels = apart[changed[0]].reshape(len(first[changed[0]]), -1).any(1).nonzero().flatten().tolist()
    where = f"channel {channels[0]}" if len(channels) == 1 else f"{len(channels)} channels"
    more = f", and so do {len(changed) - 1} more of its tensors" if len(changed) > 1 else ""
    return f"{changed[0]} differs in {where}{more}"


def diagnose(pair: ModelPair, images: Tensor, precision: Precision, divergence: LayerDifference | None) -> str | None:
    """For models that have been found to differ."""
    first, second = pair.a(images), pair.b(images)
    for side, prediction, label in ((pair.a, first, "A"), (pair.b, second, "B")):
        if not prediction.is_finite():
            return _not_finite(side.runner, label)
        if side.runner.info.precision == "int8" and (cause := _quantised_decoding(prediction, label)):
            return cause
    if not 0 < distance(first, second) < torch.inf:
        return None
    if precision != "int8":  # there, the usual mistakes have been tried as part of the verdict
        in_stem = divergence is None or precision != "fp32" or min(divergence.layer, divergence.other_layer) == 0
        if cause := usual_mistake(pair, [images], precision, in_stem):
            return cause
    if divergence is None:
        return _in_the_decoding(first, second, max(_CLOSER[precision], 2))
    a, b = pair.a.runner.network, pair.b.runner.network
    found = a and b and _in_the_layer(a.layers[divergence.layer], b.layers[divergence.other_layer])
    return f"In layer {divergence.layer}, {found}." if found else None
