"""The check behind every conversion: each rewritten block on its own, then the whole model layer by layer."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from yolosurgery.backends.runner import Output, Runner
from yolosurgery.backends.torch_runner import TorchRunner, full_precision
from yolosurgery.data import probes
from yolosurgery.errors import InputError, RunError, UndecidedError, first_line
from yolosurgery.graph.lint import unrunnable_advice
from yolosurgery.model.copies import eval_copy
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.block import Block, class_name, layer_name, round_up, running, tensors_in
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.stock import Width, stock_kind
from yolosurgery.nn.torch_layers import MaxPool2d
from yolosurgery.parity.decoding.pairing import ModelPair
from yolosurgery.parity.evidence import Evidence
from yolosurgery.parity.faint import response_error
from yolosurgery.parity.fed import fed
from yolosurgery.parity.judge import Verdict, judge
from yolosurgery.parity.layer_mapping import LayerMapping, Span
from yolosurgery.parity.metrics.errors import MIN_LAYER_SCALE, relative_error, shape_difference
from yolosurgery.parity.tolerances import PROFILES
from yolosurgery.results import LayerDifference, Parity, Subject

_STANDARD = PROFILES["fp32"]
_ALIVE = 1e-3  # two inputs must move a block's output by this share of it
_LARGE, _LOUD = 416, 3
_BLIND = "The model's output barely depends on its input, as in one that is untrained, so it proves nothing."


def probes_for(network: Network) -> list[Tensor]:
    return probes.batches(network.channels, network.size_step)


def probes_between(old: Network, new: Network, relation: LayerMapping) -> list[Tensor]:
    """Images for the new model. Where blocks are not checked alone, one is large and loud, for pools and clamps."""
    step = max(old.size_step, new.size_step)
    usual, side = probes.batches(new.channels, step), round_up(_LARGE, step)
    return [*usual, _LOUD * probes.noise(1, new.channels, side, side)] if relation.is_rewired else usual


def _runnable_layer(network: Network, index: int) -> Block:
    """A rewrite carries an activation as it is, so any other can stand for one that needs a fork's code."""
    layer = eval_copy(network.layers[index])
    for conv in list(conv_blocks(layer)) if network.is_from_file else ():
        conv.act = conv.act if stock_kind(conv.act) else nn.SiLU()
    return layer


def _run_span(network: Network, indices: range, x: Any) -> Any:
    outputs: dict[int, Any] = {}
    for index in indices:
        layer, x = _runnable_layer(network, index), network.input_of(index, outputs) if outputs else x
        with full_precision():
            outputs[index] = layer([part.clone() for part in x] if isinstance(x, list) else x.clone())
    return outputs[indices[-1]]


def _head_image(network: Network) -> Tensor:
    """An empty batch, of the size that a head on its own is tried at."""
    return torch.empty(0, 0, 2 * network.size_step, 3 * network.size_step)


def _block_inputs(network: Network, span: Span, width: Width) -> list[Any]:
    layer, head = network.layers[span.old.start], network.head
    if span.old.stop == len(network.layers) and head.is_detector:
        levels, (height, across) = zip(head.input_widths, head.strides, strict=True), _head_image(network).shape[2:]
        return [[probes.noise(2, channels, int(height // s), int(across // s), signed=True) for channels, s in levels]]
    # A map smaller than a pool's window would hide a wrong window.
    has_pool = any(class_name(part) == MaxPool2d.name for part in layer.modules())
    return [probes.noise(2, width or 8, *((16, 20) if has_pool else (8, 12)), signed=True)]


class _Inquiry:
    """Gathers the evidence on one model and its rewritten form. A fork's own code can stand in for our runners."""

    def __init__(self, a: Runner, b: Runner, relation: LayerMapping, dtype: torch.dtype) -> None:
        sides = fed(a, relation.interface), b
        self.a, self.b = (side if dtype == torch.float32 else side.with_dtype(dtype) or side for side in sides)
        assert a.network and b.network
        self.old, self.new, self.relation = a.network, b.network, relation
        self.probes = probes_between(self.old, self.new, relation)
        self.evidence = Evidence(_STANDARD)
        self.errors: dict[Span, float] = {}
        self.remarks: dict[int, str] = {}
        self.limitation: str | None = None
        self.crash: RunError | None = None

    def _number(self, span: Span) -> int:
        return self.relation.numbers[span.old.start]

    def _note(self, span: Span, error: float, remark: str | None = None) -> None:
        self.errors[span] = max(self.errors.get(span, 0.0), error)
        if remark:
            self.remarks.setdefault(self._number(span), remark)

    def _compare(self, span: Span, expected: Tensor, found: Tensor, least_scale: float = 0) -> None:
        error, remark = relative_error(expected, found, least_scale), None
        if expected.shape != found.shape:
            remark = f"gives another shape, {shape_difference(found, expected)}"
        elif error == math.inf and not torch.isfinite(expected).all():
            remark = "gives NaN or infinity in the original"
        elif error == math.inf:
            remark = "gives NaN or infinity" if not torch.isfinite(found).all() else "is not zero, as the original is"
        self._note(span, error, remark)

    def _check_block(self, span: Span, width: Width) -> None:
        head, name = self.old.head, f"layer {self._number(span)} ({layer_name(self.old.layers[span.old.start])})"
        is_head = span.old.stop == len(self.old.layers) and head.task != "unknown"
        inputs: list[tuple[Any, Any]]
        if span.old.start == 0:
            inputs = [(self.relation.interface.old_images(x), x) for x in map(self.new.as_fed, self.probes)]
        else:
            each = _block_inputs(self.old, span, width)
            inputs = [(x, self.relation.kept_inputs(self.old, x) if isinstance(x, list) else x) for x in each]
        for x, x_for_new in inputs:
            with running(f"{name} cannot be run", unrunnable_advice(), InputError):
                expected = _run_span(self.old, span.old, x)
            try:
                with running("cannot be run once rewritten"):
                    found = _run_span(self.new, span.new, x_for_new)
            except RunError as error:
                return self._note(span, math.inf, str(error).removesuffix("."))
            if is_head:
                self._compare_heads(expected, found)
            elif torch.isfinite(expected).all() and relative_error(expected[0], expected[1]) <= _ALIVE:
                self._note(span, math.inf, "gives the same output for every input, so comparing it proves nothing")
            else:
                self._compare(span, expected, found)
        return None

    def _compare_heads(self, expected: Any, found: Any) -> None:
        images = _head_image(self.old)
        old, new = (Output({f"output{n}": t for n, t in enumerate(tensors_in(side))}) for side in (expected, found))
        pair = self.relation.pair(self.a, self.b, images, (old, new))
        self.evidence.outputs.add(pair.a.read(old, images), pair.b.read(new, images))
        self._listen(pair, new, images)

    def _listen(self, pair: ModelPair, new: Output, images: Tensor) -> None:
        for scores in self.relation.silent_scores(pair, new, images):
            self.evidence.outputs.tally.add_silent(scores)

    def check_whole(self) -> None:
        """Raises RunError if the original cannot be run."""
        inputs = self.probes
        for number, (images, old) in enumerate([(images, self.a.run(images, with_layers=True)) for images in inputs]):
            try:
                new = self.b.run(images, with_layers=True)
            except RunError as error:
                self.crash = error
                return
            if number == 0:
                pair = self.relation.pair(self.a, self.b, images, (old, new))
                self.evidence = Evidence(_STANDARD, pair, inputs)
            self.evidence.add(images, old, new)
            self._listen(pair, new, images)
            for span in self.relation.spans:
                if span.is_comparable and span.old[-1] in old.layers and span.new[-1] in new.layers:
                    self._compare(span, old.layers[span.old[-1]], new.layers[span.new[-1]], MIN_LAYER_SCALE)

    def check_everything(self) -> None:
        old, relation = self.old, self.relation
        if not old.can_run:
            self.limitation = "The whole model was not run, because it has blocks that are not stock."
        else:
            try:
                self.check_whole()
            except RunError as error:
                why = first_line(error.__cause__ or error)
                if old.is_from_file:
                    raise InputError(f"The model cannot be run ({why}). {unrunnable_advice()}") from error
                self.limitation = f"The whole model was not run, because it does not take an image ({why})."
        joined = {span.old[-1] for span in relation.spans if not span.is_comparable}
        if self.limitation and (joined or relation.is_rewired):
            raise UndecidedError(f"Layers that change together can be checked only as a whole. {self.limitation}")
        not_carried = relation.not_carried(old, self.new) if self.limitation else ()
        for span, remark in [*not_carried, *relation.miswired(old, self.new)]:
            self._note(span, math.inf, remark)
        widths = [inputs[0] for inputs, _ in old.widths()]
        for span in () if relation.is_rewired else relation.spans:
            # v1.0's head takes other inputs once it has convolutions of its own.
            layer = old.layers[span.old.start]
            stands_alone = span.rewritten and span.is_comparable and Head(layer).has_own_convs
            stands_alone = stands_alone and bool(self.limitation or stock_kind(layer, but_activations=True))
            if stands_alone and not (joined and joined.intersection(old.sources(span.old.start))):
                self._check_block(span, widths[span.old.start])

    def findings(self) -> Evidence:
        self.evidence.layer_remarks = self.remarks
        self.evidence.layers = [
            LayerDifference(
                self._number(s), s.new[-1], layer_name(self.old.layers[s.old.start]), self.errors[s], s.rewritten
            )
            for s in self.relation.spans
            if s in self.errors
        ]
        return self.evidence


def _judged(a: Runner, b: Runner, relation: LayerMapping, in_own_code: bool) -> tuple[Verdict, _Inquiry]:
    inquiries = []

    def gather(dtype: torch.dtype) -> Evidence:
        inquiries.append(inquiry := _Inquiry(a, b, relation, dtype))
        inquiry.check_whole() if in_own_code else inquiry.check_everything()
        return inquiry.findings()

    return judge(gather), inquiries[-1]


def _parity(verdict: Verdict, inquiry: _Inquiry, failure: str | None, subject: Subject = "model") -> Parity:
    limitation, pair = inquiry.limitation or (_BLIND if verdict.is_blind else None), verdict.evidence.pair
    if verdict.is_blind and pair and inquiry.relation.is_rewired and not failure:  # no block was checked alone
        error = response_error(pair, inquiry.probes[0])
        limitation = limitation if error is None else None
        if error is not None and error > (verdict.layer_tolerance or 0):
            failure = f"The {subject}'s faint response to its input differs by {error:.2g} of its size."
    return Parity(
        failure is None,
        failure,
        limitation is None and inquiry.crash is None,
        limitation,
        probes.describe(inquiry.probes),
        "fp64" if verdict.in_fp64 else "fp32",
        [replace(measure, subject=subject) for measure in verdict.outputs],
        verdict.layers,
        verdict.layer_tolerance or 0,
    )


def _check_one(subject: Subject, old: Network, new: Network, relation: LayerMapping) -> Parity:
    runners = TorchRunner.named(f"The {subject}", old), TorchRunner.named(f"The rewritten {subject}", new)
    verdict, inquiry = _judged(*runners, relation, in_own_code=False)
    failure = inquiry.crash and str(inquiry.crash)
    if verdict.first_divergence:
        failure = verdict.failures[0].replace("The first layer", f"The first layer of the {subject}")
    elif verdict.failures and not failure:
        failure = f"In the last layer of the {subject}, t{verdict.failures[0][1:]}"
    return _parity(verdict, inquiry, failure or None, subject)


def check(old: Weights, new: Weights, relation: LayerMapping) -> Parity:
    """Compare the two models, and their EMAs."""
    parts = [_check_one(subject, a, b, relation) for (subject, a), b in zip(old.labelled.items(), new, strict=True)]
    worst = {layer.layer: layer for layer in sorted((n for part in parts for n in part.layers), key=lambda n: n.error)}
    return replace(
        parts[0],
        passed=all(part.passed for part in parts),
        failure=next((part.failure for part in parts if part.failure), None),
        whole_model=all(part.whole_model for part in parts),
        limitation=next((part.limitation for part in parts if part.limitation), None),
        precision=max(part.precision for part in parts),
        outputs=[measure for part in parts for measure in part.outputs],
        layers=[worst[number] for number in sorted(worst)],
    )


def check_in_own_code(old: Runner, new: Runner, relation: LayerMapping) -> Parity:
    """The whole model again, with `new` run by the user's own code, which knows the blocks that we do not."""
    verdict, inquiry = _judged(old, new, relation, in_own_code=True)
    failure = inquiry.crash and str(inquiry.crash)
    if verdict.failures:
        failure = f"In your repo's code, t{verdict.failures[0][1:]}"
    if layer := verdict.first_divergence:
        failure = f"{failure} The repo's {layer.name} does not compute what the stock one does, or gets another input."
    return _parity(verdict, inquiry, failure or None)
