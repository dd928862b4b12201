"""The check behind every conversion: each rewritten block on its own, then the whole model layer by layer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from yolosurgery.checkpoint.equality import first_difference
from yolosurgery.errors import InputError, first_line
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
from yolosurgery.parity import probes, rounding
from yolosurgery.parity.prediction import Prediction
from yolosurgery.parity.running import Runner, Trace, as_fed, full_precision
from yolosurgery.parity.tensors import FAINT, FP32, Tally, Tolerances, describe_excess, relative_error, tells_apart
from yolosurgery.results import LayerError, Measure, Parity

LAYER_TOLERANCE = 1e-4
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


def _block_inputs(network: Block, span: Span, width: int | None) -> list[Any]:
    layer = network.model[span.old.start]
    if span.old.start == 0:
        return [as_fed(network, batch) for batch in probes_for(network)]
    if span.old.stop == len(network.model) and is_detector(network):
        levels = layer._modules.get("m") or layer.cv2
        return [[probes.noise(2, next(level.parameters()).shape[1], 4, 6, signed=True) for level in levels]]
    # A map smaller than a pool's window would hide a wrong window.
    has_pool = any(class_name(part) == "MaxPool2d" for part in layer.modules())
    return [probes.noise(2, width or 8, *((16, 20) if has_pool else (8, 12)), signed=True)]


class _Comparison:
    """One model against its rewritten form."""

    def __init__(self, subject: str, old: Block, new: Block, relation: Correspondence, dtype: torch.dtype) -> None:
        self.subject, self.old, self.new, self.relation, self.dtype = subject, old, new, relation, dtype
        self.errors: dict[Span, float] = {}
        self.remarks: dict[Span, str] = {}
        self.tally = Tally()
        self.limitation: str | None = None
        self.crash: str | None = None

    def _note(self, span: Span, error: float, remark: str | None = None) -> None:
        self.errors[span] = max(self.errors.get(span, 0.0), error)
        if remark:
            self.remarks.setdefault(span, remark)

    def _predictions(self, old_output: Any, new_output: Any) -> tuple[Prediction, Prediction]:
        old = Prediction.from_head(self.old, old_output).keeping(self.relation.kept_classes)
        return old, Prediction.from_head(self.new, new_output)

    def _check_block(self, span: Span, width: int | None) -> None:
        is_head = span.old.stop == len(self.old.model) and task_is_known(self.old)
        for x in _block_inputs(self.old, span, width):
            try:
                expected = _run_span(self.old, span.old, x)
            except RUN_ERRORS as error:
                raise InputError(f"{self.name(span)} cannot be run ({first_line(error)}). Get a fresh copy.") from error
            try:
                found = _run_span(self.new, span.new, x)
            except RUN_ERRORS as error:
                return self._note(span, math.inf, f"cannot be run once rewritten ({first_line(error)})")
            if is_head:
                self.tally.add(*self._predictions(expected, found))
            elif not torch.isfinite(expected).all():
                self._note(span, math.inf, "gives NaN or infinity in the original")
            elif relative_error(expected[0], expected[1]) <= 10 * LAYER_TOLERANCE:
                self._note(span, math.inf, "gives the same output for every input, so comparing it proves nothing")
            else:
                self._note(span, relative_error(expected, found))
        return None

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

    def _trace_original(self) -> list[Trace] | None:
        if isinstance(self.old, StandIn) and unknown_parts(self.old):
            self.limitation = "The whole model was not run, because it has blocks that are not stock."
            return None
        runner = Runner(self.old, dtype=self.dtype)
        try:
            return [runner.trace(batch) for batch in probes_for(self.old)]
        except RUN_ERRORS as error:
            if isinstance(self.old, StandIn):
                raise InputError(f"The model cannot be run ({first_line(error)}). Get a fresh copy.") from error
            self.limitation = f"The whole model was not run, because it does not take an image ({first_line(error)})."
            return None

    def _check_whole(self, spans: list[Span], traces: list[Trace]) -> None:
        runner = Runner(self.new, dtype=self.dtype)
        for expected, batch in zip(traces, probes_for(self.old), strict=True):
            try:
                found = runner.trace(batch)
            except RUN_ERRORS as error:
                self.crash = f"The rewritten {self.subject} cannot be run ({first_line(error)})."
                return
            for span in spans:
                reference, other = expected.layers.get(span.old[-1]), found.layers.get(span.new[-1])
                if reference is not None and other is not None:
                    error_here = relative_error(reference, other, FAINT)
                    was_broken = error_here == math.inf and not torch.isfinite(reference).all()
                    self._note(span, error_here, "gives NaN or infinity in the original" if was_broken else None)
            self.tally.add(expected.prediction.keeping(self.relation.kept_classes), found.prediction)
        if not any(tells_apart(trace.prediction.image(0), trace.prediction.image(1)) for trace in traces):
            self.limitation = (
                "The model's output barely depends on its input, as in one that is untrained, so it proves nothing."
            )

    def run(self) -> "_Comparison":
        spans, widths = self.relation.spans, input_widths(self.old)
        traces = self._trace_original()
        if traces:
            self._check_whole(spans, traces)
        elif isinstance(self.new, StandIn):
            self._check_carried(spans)
        if has_stock_root(self.old):
            self._check_wiring(spans)
        for span in spans:
            layer = self.old.model[span.old.start]
            takes_other_inputs = stock_kind(layer) == "Detect" and "m" not in layer._modules  # v1.0's head
            if span.rewritten and not takes_other_inputs:
                self._check_block(span, widths[span.old.start][0])
        return self

    @property
    def measures(self) -> list[Measure]:
        return [m for m in self.tally.measures(FP32, self.subject) if m.name != "confident boxes"]

    def may_be_rounding(self) -> bool:
        """Whether the differences are no larger than the original's own fp32 rounding explains."""
        is_small = all(error < rounding.WORTH_MEASURING * LAYER_TOLERANCE for error in self.errors.values())
        if self.crash or self.limitation or not is_small:
            return False
        own = rounding.rounding_errors(self.old, probes_for(self.old))
        return bool(own) and all(m.passed or m.worst <= rounding.SPREAD * own.get(m.name, 0) for m in self.measures)

    def name(self, span: Span) -> str:
        return f"layer {self.relation.numbers[span.old.start]} ({layer_name(self.old.model[span.old.start])})"

    def failure(self) -> str | None:
        for span in sorted(self.errors, key=lambda span: span.old.start):
            if (error := self.errors[span]) > LAYER_TOLERANCE:
                amount = f"differs by {error:.2g} of its largest value, over the tolerance of {LAYER_TOLERANCE:g}"
                found = self.remarks.get(span) or (
                    amount if error < math.inf else "gives NaN, infinity or another shape"
                )
                return f"The first layer of the {self.subject} that fails is {self.name(span)}: it {found}."
        if self.crash:
            return self.crash
        return next(
            (f"The {self.subject}'s {describe_excess(m)}, in its last layer." for m in self.measures if not m.passed),
            None,
        )


def task_is_known(network: Block) -> bool:
    return task_of(network) != "unknown" and stock_kind(network.model[-1]) is not None


def check(old: Mapping[str, Block], new: Mapping[str, Block], relation: Correspondence) -> Parity:
    """Compare each model in `old` (the model, its EMA) with the one under the same label in `new`."""
    outputs: list[Measure] = []
    errors: dict[Span, float] = {}
    failure = limitation = None
    precision = "fp32"
    for subject, network in old.items():
        comparison = _Comparison(subject, network, new[subject], relation, torch.float32).run()
        if comparison.failure() and comparison.may_be_rounding():
            comparison = _Comparison(subject, network, new[subject], relation, torch.float64).run()
            precision = "fp64"
        outputs += comparison.measures
        failure, limitation = failure or comparison.failure(), limitation or comparison.limitation
        for span, error in comparison.errors.items():
            errors[span] = max(errors.get(span, 0.0), error)
    first = next(iter(old.values()))
    layers = [
        LayerError(
            relation.numbers[span.old.start],
            span.new[-1],
            layer_name(first.model[span.old.start]),
            errors[span],
            span.rewritten,
        )
        for span in relation.spans
        if span in errors
    ]
    inputs = probes.describe(probes_for(first))
    return Parity(
        failure is None, failure, limitation is None, limitation, inputs, precision, outputs, layers, LAYER_TOLERANCE
    )


def difference(old: Block, new: Block, kept_classes: list[int] | None) -> list[Measure]:
    """How far a lossy rewrite moved the outputs. Empty if the model cannot be run."""
    if isinstance(old, StandIn) and unknown_parts(old):
        return []
    tally, before, after = Tally(), Runner(old), Runner(new)
    for batch in probes_for(old):
        tally.add(before(batch).keeping(kept_classes), after(batch))
    return tally.measures(Tolerances(None, None, None, None))
