"""Why two models differ. A usual mistake is named if making it on one side reproduces the other."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import torch
from torch import Tensor

from yolosurgery.nn.blocks import PHASES, Block
from yolosurgery.nn.copies import clone
from yolosurgery.parity.prediction import Prediction
from yolosurgery.parity.subject import ModuleSubject, Subject
from yolosurgery.parity.tensors import FP32, Tally
from yolosurgery.results import LayerError

_CLOSER = 10  # a suspect must explain this much of the difference


def _distance(a: Prediction, b: Prediction) -> float:
    """In tolerances, so that pixels and scores add up."""
    tally = Tally()
    tally.add(a, b)
    return sum(m.mean / (m.tolerance or 1) for m in tally.measures(FP32) if m.name != "confident boxes")


def _swapped(images: Tensor, first: int, second: int) -> Tensor:
    result = images.clone()
    one, other = ((..., slice(dy, None, 2), slice(dx, None, 2)) for dy, dx in (PHASES[first], PHASES[second]))
    result[one], result[other] = images[other], images[one]
    return result


def _input_suspects(images: Tensor) -> Iterator[tuple[str, Tensor]]:
    if images.shape[1] == 3:
        yield "B takes its colour channels in the opposite order: BGR for RGB.", images.flip(1)
    yield "B expects pixels from 0 to 255 where A expects 0 to 1: it has a /255 that A lacks.", images / 255
    yield "B acts as A does on pixels from 0 to 255: a /255 is missing.", images * 255
    if images.shape[2] % 2 == images.shape[3] % 2 == 0:
        for first, second in combinations(range(4), 2):
            yield f"B's stem has Focus phases {first} and {second} swapped.", _swapped(images, first, second)


def _norms(network: Block) -> list[Block]:
    return [module for module in network.modules() if "running_var" in module._buffers and hasattr(module, "eps")]


def _model_suspects(subject: ModuleSubject, own: str, other: str) -> Iterator[tuple[str, Subject]]:
    if subject.raw_weights is not None:
        cause = f"{other} has the raw weights of {own}'s checkpoint, and YOLOv5 predicts with its EMA."
        yield cause, replace(subject, network=subject.raw_weights)
    present = {norm.eps for norm in _norms(subject.network)}
    for eps in sorted({1e-5, 1e-4, 1e-3} - present) if len(present) == 1 else ():
        network = clone(subject.network)
        for norm in _norms(network):
            norm.eps = eps
        yield (
            f"{other} uses a BatchNorm eps of {eps:g} where {own} has {min(present):g}.",
            replace(subject, network=network),
        )


def _not_finite(subject: Subject, label: str) -> str:
    tensors = subject.network.state_dict().items() if subject.network is not None else ()
    name = next((name for name, tensor in tensors if not torch.isfinite(tensor).all()), None)
    return f"{label} has NaN or infinity in its " + (f"weights, first in {name}." if name else "output.")


def _only_box_sizes_differ(a: Prediction, b: Prediction) -> bool:
    if a.boxes is None or b.boxes is None or a.boxes.shape != b.boxes.shape:
        return False
    resized = replace(b, boxes=torch.cat([b.boxes[..., :2], a.boxes[..., 2:]], 2))
    return _distance(a, resized) * _CLOSER < _distance(a, b)


def _in_the_layer(a: Block, b: Block) -> str | None:
    """What differs between two layers that are built alike."""
    first, second = a.state_dict(), b.state_dict()
    if {name: t.shape for name, t in first.items()} != {name: t.shape for name, t in second.items()}:
        return None
    for one, other in zip(_norms(a), _norms(b), strict=False):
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


def diagnose(a: Subject, b: Subject, images: Tensor, divergence: LayerError | None) -> str | None:
    first, second = a(images), b(images)
    for subject, prediction, label in ((a, first, "A"), (b, second, "B")):
        if not prediction.is_finite():
            return _not_finite(subject, label)
    distance = _distance(first, second)
    if not 0 < distance < math.inf:
        return None

    def explains(one: Prediction, other: Prediction) -> bool:
        return _distance(one, other) * _CLOSER < distance

    if divergence is None or min(divergence.layer, divergence.other_layer) == 0:
        for cause, altered in _input_suspects(images):
            if explains(a(altered), second):
                return cause
    for subject, labels, target in ((a, "AB", second), (b, "BA", first)):
        for cause, variant in _model_suspects(subject, *labels) if isinstance(subject, ModuleSubject) else ():
            if explains(variant(images), target):
                return cause
    if divergence is None and _only_box_sizes_differ(first, second):
        return "Only the boxes' sizes differ, so the two decode with different anchors."
    if divergence is None or a.network is None or b.network is None:
        return None
    found = _in_the_layer(a.network.model[divergence.layer], b.network.model[divergence.other_layer])
    return found and f"In layer {divergence.layer}, {found}."
