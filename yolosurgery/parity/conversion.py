"""Measuring a rewritten model against its original. This collects evidence, and `checks/conversion.py` judges it.

Both whole models run on probe images, which are seeded noise and two small photos, and their outputs and feature maps
are compared. Where possible, each rewritten block then runs alone on random features. A difference inside it could
fade before the outputs, and a fork's whole model may not be runnable here.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from yolosurgery.backends.runner import Output, Runner, in_dtype
from yolosurgery.backends.torch_runner import TorchRunner, full_precision
from yolosurgery.data import probes
from yolosurgery.errors import InputError, RunError, first_line
from yolosurgery.graph.lint import unrunnable_advice
from yolosurgery.model.copies import eval_copy
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.nn.block import Block, catch_model_errors, class_name, layer_name, round_up, tensors_in
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.stock import Width, fully_stock_kind
from yolosurgery.nn.torch_layers import MaxPool2d
from yolosurgery.parity.decoding.pairing import ModelPair
from yolosurgery.parity.evidence import ConversionEvidence, LayerProblem
from yolosurgery.parity.layer_mapping import LayerMapping, Span, adapt_input
from yolosurgery.parity.metrics.errors import MIN_LAYER_SCALE, relative_error, shapes_of
from yolosurgery.parity.tolerances import PROFILES
from yolosurgery.results import LayerDifference, Subject

_MIN_RESPONSE = 1e-3  # two inputs must move a block's output by this fraction of it
_LARGE_PROBE_SIZE = 416
_LARGE_PROBE_GAIN = 3
_BLOCK_BATCH = 2  # two inputs show whether a block's output depends on its input
_WIDTH_IF_UNKNOWN = 8  # input channels, for a block that takes any number, such as an Upsample


def probes_for(network: Network) -> list[Tensor]:
    """Return the probe batches for one model."""
    return probes.make_probe_batches(network.channels, network.size_multiple)


def probes_for_both(old: Network, new: Network, mapping: LayerMapping) -> list[Tensor]:
    """Return probe batches with the new model's channels, at sizes that both models take."""
    step = max(old.size_multiple, new.size_multiple)
    batches = probes.make_probe_batches(new.channels, step)
    if mapping.is_new_architecture:
        # No block is checked alone. A large image shows a wrong pool window, and large values tell ReLU6 from ReLU.
        side = round_up(_LARGE_PROBE_SIZE, step)
        batches.append(_LARGE_PROBE_GAIN * probes.make_noise(1, new.channels, side, side))
    return batches


@dataclass(frozen=True)
class ConversionComparison:
    """A model and its rewritten form, ready to be measured. Both runners must have a `network`."""

    old: Runner
    new: Runner
    mapping: LayerMapping
    subject: Subject = "model"  # or "EMA": which of a checkpoint's two models this is
    in_repo: bool = False  # `new` is the user's own code, so only the whole model is run
    is_merge: bool = False

    @classmethod
    def of(
        cls, old: Network, new: Network, mapping: LayerMapping, subject: Subject, is_merge: bool = False
    ) -> "ConversionComparison":
        """Compare two models in this process."""
        runners = TorchRunner.named(f"The {subject}", old), TorchRunner.named(f"The rewritten {subject}", new)
        return cls(*runners, mapping, subject, is_merge=is_merge)

    def measure(self, dtype: torch.dtype = torch.float32) -> ConversionEvidence:
        """Run both models in `dtype`, and return the evidence."""
        return _Measurement(self, dtype).run()


class _Measurement:
    """One pass of a ConversionComparison."""

    def __init__(self, comparison: ConversionComparison, dtype: torch.dtype) -> None:
        assert comparison.old.network and comparison.new.network
        self._comparison = comparison
        self._mapping = comparison.mapping
        self._dtype = dtype
        self._old = comparison.old.network
        self._new = comparison.new.network
        self._old_runner = in_dtype(adapt_input(comparison.old, self._mapping.interface), dtype)
        self._new_runner = in_dtype(comparison.new, dtype)
        self._probes = probes_for_both(self._old, self._new, self._mapping)
        self._errors: dict[Span, float] = {}
        self._problems: dict[int, LayerProblem] = {}
        # Evidence needs the paired outputs. So the first whole run replaces this, before anything is recorded in it.
        self._evidence = self._new_evidence(pair=None)

    def _new_evidence(self, pair: ModelPair | None) -> ConversionEvidence:
        return ConversionEvidence(
            PROFILES["fp32"],
            pair,
            self._probes,
            self._dtype,
            subject=self._comparison.subject,
            in_repo=self._comparison.in_repo,
            is_merge=self._comparison.is_merge,
            is_new_architecture=self._mapping.is_new_architecture,
        )

    def run(self) -> ConversionEvidence:
        if self._comparison.in_repo:
            self._compare_whole_models()
        else:
            self._compare_whole_models_if_possible()
            self._evidence.needs_whole_run = self._mapping.is_new_architecture or bool(self._incomparable_layers)
            if self._evidence.was_run_whole or not self._evidence.needs_whole_run:
                self._compare_structure()
                self._compare_blocks()
        self._evidence.layer_problems = self._problems
        self._evidence.layers = [
            LayerDifference(self._number(span), span.new[-1], self._name(span), self._errors[span], span.rewritten)
            for span in self._mapping.spans
            if span in self._errors
        ]
        # The evidence keeps both runners, while an EMA of the same size may be measured next.
        self._old_runner.free_memory()
        self._new_runner.free_memory()
        return self._evidence

    def _number(self, span: Span) -> int:
        return self._mapping.numbers[span.old.start]

    def _name(self, span: Span) -> str:
        return layer_name(self._old.layers[span.old.start])

    @cached_property
    def _incomparable_layers(self) -> set[int]:
        """The old layers whose output channels were changed on purpose, with their consumers rebuilt to match."""
        return {span.old[-1] for span in self._mapping.spans if not span.is_comparable}

    def _record_problem(self, span: Span, problem: LayerProblem) -> None:
        self._errors[span] = math.inf
        self._problems.setdefault(self._number(span), problem)

    def _record_error(self, span: Span, expected: Tensor, found: Tensor, min_scale: float = 0) -> None:
        error = relative_error(expected, found, min_scale)
        if error < math.inf:
            self._errors[span] = max(self._errors.get(span, 0.0), error)
        elif expected.shape != found.shape:
            self._record_problem(span, LayerProblem("other_shape", shapes_of(found, expected)))
        elif not expected.isfinite().all():
            self._record_problem(span, LayerProblem("original_not_finite"))
        else:
            self._record_problem(span, LayerProblem("not_zero" if found.isfinite().all() else "not_finite"))

    def _record_silent_scores(self, pair: ModelPair, new_output: Output, images: Tensor) -> None:
        """Record the scores of any added classes and anchors, which must stay near zero."""
        for scores in self._mapping.silent_scores(pair, new_output, images):
            self._evidence.outputs[0].errors.add_silent(scores)

    def _compare_whole_models_if_possible(self) -> None:
        if not self._old.can_run:
            self._evidence.was_run_whole = False
            return
        try:
            self._compare_whole_models()
        except RunError as error:
            reason = first_line(error.__cause__ or error)
            if self._old.is_from_file:
                raise InputError(f"The model cannot be run ({reason}). {unrunnable_advice()}") from error
            self._evidence.was_run_whole = False
            self._evidence.original_error = reason

    def _compare_whole_models(self) -> None:
        """Compare the outputs and every layer's feature map. Raises RunError if the original cannot be run."""
        old_outputs = [self._old_runner.run(images, with_layers=True) for images in self._probes]
        for images, old in zip(self._probes, old_outputs, strict=True):
            try:
                new = self._new_runner.run(images, with_layers=True)
            except RunError as error:
                self._evidence.crash = str(error)
                return
            pair = self._evidence.pair
            if pair is None:
                pair = self._mapping.match_outputs(self._old_runner, self._new_runner, images, (old, new))
                self._evidence = self._new_evidence(pair)
            self._evidence.add(images, old, new)
            self._record_silent_scores(pair, new, images)
            for span in self._mapping.spans:
                if span.is_comparable and span.old[-1] in old.layers and span.new[-1] in new.layers:
                    self._record_error(span, old.layers[span.old[-1]], new.layers[span.new[-1]], MIN_LAYER_SCALE)

    def _compare_structure(self) -> None:
        """Compare the wiring, and the layers that were kept but could not be run."""
        if not self._evidence.was_run_whole:
            for span in self._mapping.find_changed(self._old, self._new):
                self._record_problem(span, LayerProblem("changed"))
        for span in self._mapping.find_miswired(self._old, self._new):
            self._record_problem(span, LayerProblem("miswired"))

    def _compare_blocks(self) -> None:
        if self._mapping.is_new_architecture:
            return
        input_widths = [inputs[0] for inputs, _ in self._old.widths()]
        for span in self._mapping.spans:
            if span.rewritten and self._can_run_alone(span):
                self._compare_block(span, input_widths[span.old.start])

    def _can_run_alone(self, span: Span) -> bool:
        """Return whether the old and the new block take the same input, and should give the same output."""
        layer = self._old.layers[span.old.start]
        if not span.is_comparable:
            return False
        is_v1_head = not Head(layer).holds_convs
        if is_v1_head:  # the rewrite moves the output convolutions into it, so it then takes other inputs
            return False
        if self._evidence.was_run_whole and not fully_stock_kind(layer, ignore_activations=True):
            return False  # a fork's block may need a special input, which the whole model has given it
        return not self._incomparable_layers or self._incomparable_layers.isdisjoint(self._old.sources(span.old.start))

    def _block_inputs(self, span: Span, width: Width) -> list[tuple[Any, Any]]:
        """Return pairs of inputs, for the old block and for the new one."""
        if span.old.start == 0:
            images = map(self._new.normalise_input, self._probes)
            return [(self._mapping.interface.to_old_images(batch), batch) for batch in images]
        if span.old.stop == len(self._old.layers) and self._old.head.is_detector:
            features = _random_head_inputs(self._old)
            return [(features, self._mapping.kept_head_inputs(self._old, features))]
        # A feature map that is smaller than a pool's window would hide a wrong window.
        has_pool = any(class_name(module) == MaxPool2d.name for module in self._old.layers[span.old.start].modules())
        size = (16, 20) if has_pool else (8, 12)
        feature_map = probes.make_noise(_BLOCK_BATCH, width or _WIDTH_IF_UNKNOWN, *size, signed=True)
        return [(feature_map, feature_map)]

    def _compare_block(self, span: Span, width: Width) -> None:
        is_head = span.old.stop == len(self._old.layers) and self._old.head.task != "unknown"
        for old_input, new_input in self._block_inputs(span, width):
            with catch_model_errors(
                f"layer {self._number(span)} ({self._name(span)}) cannot be run", unrunnable_advice(), InputError
            ):
                expected = _run_layers(self._old, span.old, old_input)
            try:
                with catch_model_errors("The rewritten layer cannot be run"):
                    found = _run_layers(self._new, span.new, new_input)
            except RunError as error:
                self._record_problem(span, LayerProblem("crashes", first_line(error.__cause__ or error)))
                return
            if is_head:
                self._compare_head_outputs(expected, found)
            elif expected.isfinite().all() and relative_error(expected[0], expected[1]) <= _MIN_RESPONSE:
                self._record_problem(span, LayerProblem("constant"))
            else:
                self._record_error(span, expected, found)

    def _compare_head_outputs(self, expected: Any, found: Any) -> None:
        images = torch.empty(0, 0, *_head_image_size(self._old))  # only the size is used, for decoding
        old, new = (
            Output({f"output{number}": tensor for number, tensor in enumerate(tensors_in(result))})
            for result in (expected, found)
        )
        pair = self._mapping.match_outputs(self._old_runner, self._new_runner, images, (old, new))
        self._evidence.outputs[0].add(pair.a.decode(old, images), pair.b.decode(new, images))
        self._record_silent_scores(pair, new, images)


def _head_image_size(network: Network) -> tuple[int, int]:
    """Return the image size that a head is tried at on its own. It is not square, so that swapped axes show."""
    return 2 * network.size_multiple, 3 * network.size_multiple


def _random_head_inputs(network: Network) -> list[Tensor]:
    height, width = _head_image_size(network)
    levels = zip(network.head.input_widths, network.head.strides, strict=True)
    return [
        probes.make_noise(_BLOCK_BATCH, channels, int(height // stride), int(width // stride), signed=True)
        for channels, stride in levels
    ]


def _runnable_layer(network: Network, index: int) -> Block:
    """Return a copy of a layer that can run without a fork's code.

    A fork's own activation is replaced by SiLU. No rewrite changes it, so both models get the same replacement.
    """
    layer = eval_copy(network.layers[index])
    if network.is_from_file:
        for conv in list(conv_blocks(layer)):
            if not fully_stock_kind(conv.act):
                conv.act = nn.SiLU()
    return layer


def _run_layers(network: Network, indices: range, first_input: Any) -> Any:
    """Run consecutive layers, and return the last one's output."""
    outputs: dict[int, Any] = {}
    for index in indices:
        layer = _runnable_layer(network, index)
        x = network.input_of(index, outputs) if outputs else first_input
        x = [tensor.clone() for tensor in x] if isinstance(x, list) else x.clone()  # a layer may work in place
        with full_precision():
            outputs[index] = layer(x)
    return outputs[indices[-1]]
