"""The check behind every conversion: each rewritten block on its own, then the whole model layer by layer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from yolosurgery.backends.runner import Output, Runner, as_fed, tensors_in
from yolosurgery.checkpoint.equality import first_difference
from yolosurgery.data import probes
from yolosurgery.errors import InputError, RunError, first_line
from yolosurgery.graph.engine import Place
from yolosurgery.nn.blocks import RUN_ERRORS, Block
from yolosurgery.nn.copies import runnable
from yolosurgery.nn.network import (
    IMAGE,
    has_stock_root,
    is_detector,
    layer_name,
    sources,
    strides_of,
    task_of,
    unknown_parts,
)
from yolosurgery.nn.standin import StandIn
from yolosurgery.nn.stock import class_name, stock_kind
from yolosurgery.nn.widths import image_channels, input_widths
from yolosurgery.parity.differences import FAINT, Tally, Tolerances, relative_error, shape_difference
from yolosurgery.parity.evidence import Evidence
from yolosurgery.parity.judge import Verdict, judge
from yolosurgery.parity.module_runner import ModuleRunner, full_precision
from yolosurgery.parity.pair import pair_up
from yolosurgery.parity.standards import STANDARDS
from yolosurgery.results import LayerError, Measure, Parity

_STANDARD = STANDARDS["fp32"]
_ALIVE = 1e-3  # two inputs must move a block's output by this share of it
_BLIND = "The model's output barely depends on its input, as in one that is untrained, so it proves nothing."
_RENUMBERING = frozenset(("i", "f", "type", "grid", "anchor_grid"))


@dataclass(frozen=True)
class Span:
    """Layers of the old model, and the layers of the new one that stand for them."""

    old: range
    new: range
    rewritten: bool


@dataclass(frozen=True)
class Correspondence:
    """How the new model relates to the old."""

    places: Sequence[Place]
    numbers: Sequence[int]  # for each old layer, the number that the user knows it by
    kept_classes: list[int] | None = None

    @property
    def spans(self) -> list[Span]:
        spans = []
        for origin, group in groupby(enumerate(self.places), key=lambda item: item[1].origin):
            indices, places = zip(*group, strict=True)
            spans.append(Span(origin, range(indices[0], indices[-1] + 1), any(place.is_new for place in places)))
        return spans


def probes_for(network: Block) -> list[Tensor]:
    return probes.batches(image_channels(network), min(max([32, *strides_of(network)]), 1024))


def _run_span(network: Block, indices: range, x: Any) -> Any:
    outputs: dict[int, Any] = {}
    for index in indices:
        layer = runnable(network.model[index])
        if index > indices.start:
            inputs = [outputs[source] for source in sources(layer.f, index)]
            x = inputs[0] if isinstance(layer.f, int) else inputs
        with full_precision():
            outputs[index] = layer([part.clone() for part in x] if isinstance(x, list) else x.clone())
    return outputs[indices[-1]]


def _head_image(network: Block) -> Tensor:
    """An empty batch, of the size that a head on its own is tried at."""
    stride = int(max([32, *strides_of(network)]))
    return torch.empty(0, 0, 2 * stride, 3 * stride)


def _block_inputs(network: Block, span: Span, width: int | None) -> list[Any]:
    layer = network.model[span.old.start]
    if span.old.start == 0:
        return [as_fed(network, batch) for batch in probes_for(network)]
    if span.old.stop == len(network.model) and is_detector(network):
        levels, (height, across) = layer._modules.get("m") or layer.cv2, _head_image(network).shape[2:]
        return [
            [
                probes.noise(2, next(level.parameters()).shape[1], int(height // s), int(across // s), signed=True)
                for level, s in zip(levels, strides_of(network), strict=True)
            ]
        ]
    # A map smaller than a pool's window would hide a wrong window.
    has_pool = any(class_name(part) == "MaxPool2d" for part in layer.modules())
    return [probes.noise(2, width or 8, *((16, 20) if has_pool else (8, 12)), signed=True)]


class _Inquiry:
    """Gathers the evidence on one model and its rewritten form. A fork's own code can stand in for our runners."""

    def __init__(self, a: Runner, b: Runner, relation: Correspondence, dtype: torch.dtype) -> None:
        self.a, self.b = (side if dtype == torch.float32 else side.in_dtype(dtype) or side for side in (a, b))
        self.old, self.new, self.relation = a.network, b.network, relation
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

    def _check_block(self, span: Span, width: int | None) -> None:
        is_head = span.old.stop == len(self.old.model) and task_is_known(self.old)
        for x in _block_inputs(self.old, span, width):
            try:
                expected = _run_span(self.old, span.old, x)
            except RUN_ERRORS as error:
                name = f"layer {self._number(span)} ({layer_name(self.old.model[span.old.start])})"
                raise InputError(f"{name} cannot be run ({first_line(error)}). Get a fresh copy.") from error
            try:
                found = _run_span(self.new, span.new, x)
            except RUN_ERRORS as error:
                return self._note(span, math.inf, f"cannot be run once rewritten ({first_line(error)})")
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
        pair = pair_up(self.a, self.b, images, (old, new), (self.relation.kept_classes, None))
        self.evidence.outputs.add(pair.a.read(old, images), pair.b.read(new, images))

    def _check_wiring(self, spans: list[Span]) -> None:
        moved = {IMAGE: IMAGE, **{span.old[-1]: span.new[-1] for span in spans}}

        def now_at(index: int) -> int:
            """A layer that was moved into another is replaced by its own input."""
            return moved[index] if index in moved else now_at(sources(self.old.model[index].f, index)[0])

        for span in spans:
            old, new = self.old.model[span.old.start], self.new.model[span.new.start]
            if list(map(now_at, sources(old.f, old.i))) != sources(new.f, new.i):
                self._note(span, math.inf, "reads from other layers than before")

    def _check_carried(self, spans: list[Span]) -> None:
        """Layers that cannot be run must have come through the file as they were."""
        for span in spans:
            old, new = self.old.model[span.old.start], self.new.model[span.new.start]
            if not span.rewritten and first_difference(old, new, _RENUMBERING) is not None:
                self._note(span, math.inf, "was not carried through unchanged")

    def check_whole(self) -> None:
        """Raises RunError if the original cannot be run."""
        inputs = probes_for(self.old)
        for number, (images, old) in enumerate([(images, self.a.run(images, with_layers=True)) for images in inputs]):
            try:
                new = self.b.run(images, with_layers=True)
            except RunError as error:
                self.crash = error
                return
            if number == 0:
                pair = pair_up(self.a, self.b, images, (old, new), (self.relation.kept_classes, None))
                self.evidence = Evidence(_STANDARD, pair, inputs)
            self.evidence.add(images, old, new)
            for span in self.relation.spans:
                if span.old[-1] in old.layers and span.new[-1] in new.layers:
                    self._compare(span, old.layers[span.old[-1]], new.layers[span.new[-1]], FAINT)

    def check_everything(self) -> None:
        spans, widths = self.relation.spans, input_widths(self.old)
        if isinstance(self.old, StandIn) and unknown_parts(self.old):
            self.limitation = "The whole model was not run, because it has blocks that are not stock."
        else:
            try:
                self.check_whole()
            except RunError as error:
                why = first_line(error.__cause__ or error)
                if isinstance(self.old, StandIn):
                    raise InputError(f"The model cannot be run ({why}). Get a fresh copy.") from error
                self.limitation = f"The whole model was not run, because it does not take an image ({why})."
        if self.limitation and isinstance(self.new, StandIn):
            self._check_carried(spans)
        if has_stock_root(self.old):
            self._check_wiring(spans)
        for span in spans:
            layer = self.old.model[span.old.start]
            takes_other_inputs = stock_kind(layer) == "Detect" and "m" not in layer._modules  # v1.0's head
            if span.rewritten and not takes_other_inputs:
                self._check_block(span, widths[span.old.start][0])

    def findings(self) -> Evidence:
        self.evidence.layer_remarks = self.remarks
        self.evidence.layers = [
            LayerError(self._number(s), s.new[-1], layer_name(self.old.model[s.old.start]), self.errors[s], s.rewritten)
            for s in self.relation.spans
            if s in self.errors
        ]
        return self.evidence


def task_is_known(network: Block) -> bool:
    return task_of(network) != "unknown" and stock_kind(network.model[-1]) is not None


def _judged(a: Runner, b: Runner, relation: Correspondence, in_own_code: bool) -> tuple[Verdict, _Inquiry]:
    inquiries = []

    def gather(dtype: torch.dtype) -> Evidence:
        inquiries.append(inquiry := _Inquiry(a, b, relation, dtype))
        inquiry.check_whole() if in_own_code else inquiry.check_everything()
        return inquiry.findings()

    return judge(gather), inquiries[-1]


def _parity(verdict: Verdict, inquiry: _Inquiry, failure: str | None, subject: str = "model") -> Parity:
    limitation = inquiry.limitation or (_BLIND if verdict.is_blind else None)
    return Parity(
        failure is None,
        failure,
        limitation is None and inquiry.crash is None,
        limitation,
        probes.describe(probes_for(inquiry.old)),
        "fp64" if verdict.in_fp64 else "fp32",
        [replace(measure, subject=subject) for measure in verdict.outputs],
        verdict.layers,
        verdict.layer_tolerance or 0,
    )


def _check_one(subject: str, old: Block, new: Block, relation: Correspondence) -> Parity:
    runners = ModuleRunner.named(f"The {subject}", old), ModuleRunner.named(f"The rewritten {subject}", new)
    verdict, inquiry = _judged(*runners, relation, in_own_code=False)
    failure = inquiry.crash and str(inquiry.crash)
    if verdict.first_divergence:
        failure = verdict.failures[0].replace("The first layer", f"The first layer of the {subject}")
    elif verdict.failures and not failure:
        failure = f"In the last layer of the {subject}, t{verdict.failures[0][1:]}"
    return _parity(verdict, inquiry, failure or None, subject)


def check(old: Mapping[str, Block], new: Mapping[str, Block], relation: Correspondence) -> Parity:
    """Compare each model in `old` (the model, its EMA) with the one under the same label in `new`."""
    parts = [_check_one(subject, network, new[subject], relation) for subject, network in old.items()]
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


def check_in_own_code(old: Runner, new: Runner, relation: Correspondence) -> Parity:
    """The whole model again, with `new` run by the user's own code, which knows the blocks that we do not."""
    verdict, inquiry = _judged(old, new, relation, in_own_code=True)
    failure = inquiry.crash and str(inquiry.crash)
    if verdict.failures:
        failure = f"In your repo's code, t{verdict.failures[0][1:]}"
    if layer := verdict.first_divergence:
        failure = f"{failure} The repo's {layer.name} does not compute what the stock one does."
    return _parity(verdict, inquiry, failure or None)


def difference(old: Block, new: Block, kept_classes: list[int] | None) -> list[Measure]:
    """How far a lossy rewrite moved the outputs. Empty if the model cannot be run."""
    if isinstance(old, StandIn) and unknown_parts(old):
        return []
    tally, a, b = Tally(), ModuleRunner.named("The model", old), ModuleRunner.named("The rewritten model", new)
    for images in probes_for(old):
        outputs = a.run(images), b.run(images)
        pair = pair_up(a, b, images, outputs, (kept_classes, None))
        tally.add(pair.a.read(outputs[0], images), pair.b.read(outputs[1], images))
    return tally.measures(Tolerances(None, None, None, None))
