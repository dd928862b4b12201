"""Refitting one layer: recording the teacher's outputs at sampled positions, then solving the student's convolutions.

The student's convolutions are solved from forward pre-hooks, during a single pass through the layer. So each one sees
the input that the already refitted convolutions before it produce.

A regression over every position would not fit in memory, so the positions are importance-sampled. A position's
saliency s says how much an error there changes the detections (see `importance.py`). It is drawn with probability
p = min(c·s, 1), where c sets the expected number of positions, and gets the inverse-probability weight s / p. The
weighted sum over the sample is then an unbiased estimate of the saliency-weighted sum over all positions.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from yolosurgery.nn.block import Block, layer_blocks
from yolosurgery.nn.bottlenecks import C3
from yolosurgery.nn.full_bottleneck import FullBottleneck
from yolosurgery.nn.stock import kind_of
from yolosurgery.parity.layer_mapping import Span
from yolosurgery.recovery import c3_imitation
from yolosurgery.recovery.c3_imitation import LayerTarget
from yolosurgery.recovery.distillation import DistillationContext
from yolosurgery.recovery.fused_model import FusedModel, Positions, values_at
from yolosurgery.recovery.importance import Saliency
from yolosurgery.recovery.regression import RegressionTarget, fit_conv

# The expected size of a sample follows the number of weights in one filter, which are the unknowns.
_POSITIONS_PER_WEIGHT = 64
_MIN_POSITIONS = 16_000
_MAX_POSITIONS = 32_000
_MAX_PATCH_ELEMENTS = 1 << 26  # positions × the size of one filter


class _PositionSample(NamedTuple):
    """The positions that were drawn from feature maps of one size."""

    positions: Positions
    weights: Tensor  # (positions,): each one's weight in the regression


class _RecordedOutput(NamedTuple):
    """The output of one of the teacher's convolutions, at the sampled positions."""

    pre_activation: Tensor  # (positions, channels)
    post_activation: Tensor | None  # only for an activation that needs the whole map, and so cannot be applied later
    sample: _PositionSample


def _fits_bias_only(module: Block) -> bool:
    """Return whether the module is not solved for, but has a bias to absorb any offset that its input has gained."""
    return isinstance(module, nn.Linear | nn.ConvTranspose2d) and module.bias is not None


def _channel_means(module: Block, output: Tensor) -> Tensor:
    channel_axis = -1 if isinstance(module, nn.Linear) else 1
    return output.float().movedim(channel_axis, 0).flatten(1).mean(1)


def _is_in_bottleneck(module_name: str) -> bool:
    return module_name.split(".")[2:3] == ["m"]


def _fittable_modules(model: FusedModel, layers: range) -> dict[str, Block]:
    """Return the modules in these layers that the refit adjusts, by name."""
    modules = {}
    for index in layers:
        for name, module in model.root.model[index].named_modules(prefix=f"model.{index}"):
            if name in model.convs or _fits_bias_only(module):
                modules[name] = module
    return modules


class LayerFit:
    """The refit of one span of layers. If it `is_possible`, call `record_teacher` and then `fit_student`.

    `saliency` has an entry for each of the batches that make up the inputs to those two calls.
    """

    def __init__(self, context: DistillationContext, span: Span, saliency: Sequence[Saliency]) -> None:
        self._context = context
        self._teacher = context.teacher
        self._student = context.student
        self._span = span
        self._saliency = saliency
        self._teacher_prefix = f"model.{span.old.start}"
        self._student_prefix = f"model.{span.new[-1]}"
        self._teacher_modules = _fittable_modules(self._teacher, span.old)
        self._student_modules = _fittable_modules(self._student, span.new)
        self._samples: dict[torch.Size, _PositionSample] = {}  # by the height and width of the feature map
        self._teacher_outputs: dict[str, _RecordedOutput] = {}  # by the teacher's names, in the order that they ran
        self._teacher_means: dict[str, Tensor] = {}  # for the modules that fit only a bias, by the student's names
        self._shortcut = torch.empty(0)  # the input of the FullBottleneck being fitted: (positions, channels)

    def _student_name(self, teacher_name: str) -> str:
        return self._student_prefix + teacher_name.removeprefix(self._teacher_prefix)

    @property
    def _student_blocks(self) -> list[Block]:
        return layer_blocks(self._student.root.model[self._span.new[-1]])

    @property
    def _replaces_c3(self) -> bool:
        """Whether the student has FullBottlenecks where the teacher has a C3, as after --c3 full-fresh."""
        teacher_layer = self._teacher.unfused.layers[self._span.old.start]
        return isinstance(self._student_blocks[0], FullBottleneck) and kind_of(teacher_layer) is C3

    @property
    def is_possible(self) -> bool:
        """Whether the teacher's layer can give a target for each of the student's modules.

        It can if FullBottlenecks replace a C3. Otherwise the span must be one old layer that has all the student's
        modules, each as wide, or wider if it is a convolution. It may have more bottlenecks.
        """
        if not self._student_modules:
            return False
        if self._replaces_c3:
            return True
        if len(self._span.old) > 1:
            return False
        counterparts = {self._student_name(name): module for name, module in self._teacher_modules.items()}
        if [name for name in counterparts if name in self._student_modules] != list(self._student_modules):
            return False
        if not all(_is_in_bottleneck(name) for name in counterparts.keys() - self._student_modules.keys()):
            return False
        for name, module in self._student_modules.items():
            student_width = len(module.weight)
            teacher_width = len(counterparts[name].weight)
            is_pruned_conv = student_width < teacher_width and name in self._student.convs
            if student_width != teacher_width and not is_pruned_conv:
                return False
        return True

    def _draw_positions(self, output: Tensor) -> _PositionSample:
        """Importance-sample positions in feature maps like `output`, with inverse-probability weights."""
        largest_filter = max(module.weight[0].numel() for module in self._student_modules.values())
        wanted = min(max(_POSITIONS_PER_WEIGHT * largest_filter, _MIN_POSITIONS), _MAX_POSITIONS)
        count = min(wanted, _MAX_PATCH_ELEMENTS // largest_filter)
        size = output.shape[2:]
        batches = [by_size[size] for by_size in self._saliency if size in by_size]
        # A map of a size that no layer outputs has no saliency, and is sampled uniformly.
        saliency = torch.cat(batches) if batches else torch.ones_like(output[:, 0], dtype=torch.float32)
        probabilities = (saliency * (count / saliency.sum())).clamp(max=1)
        is_drawn = torch.rand(probabilities.shape, generator=self._context.generator).to(probabilities) < probabilities
        positions = Positions(*is_drawn.nonzero(as_tuple=True))
        return _PositionSample(positions, (saliency / probabilities)[is_drawn])

    def _sample_for(self, output: Tensor) -> _PositionSample:
        """Return the positions for this output. All feature maps of one size share them."""
        size = output.shape[2:]
        if size not in self._samples:
            self._samples[size] = self._draw_positions(output)
        return self._samples[size]

    def _kept_channels(self, teacher_name: str) -> Tensor | slice:
        """Return the output channels of a teacher's convolution that the student should reproduce."""
        if teacher_name in self._context.kept_channels:
            return self._context.kept_channels[teacher_name]
        counterpart = self._student_modules.get(self._student_name(teacher_name))
        if counterpart is None or self._replaces_c3:
            return slice(None)
        return slice(len(counterpart.weight))  # a layer that --cfg narrowed keeps its first channels

    def _record_conv(self, name: str, conv: Block, inputs: Any, output: Tensor) -> None:
        fused_conv = self._teacher.convs[name]
        sample = self._sample_for(output)
        channels = self._kept_channels(name)
        pre_activation = values_at(output, sample.positions)[:, channels]
        post_activation = None
        if not fused_conv.has_pointwise_act:
            activated = fused_conv.act(output.clone())  # an activation may work in place
            post_activation = values_at(activated, sample.positions)[:, channels]
        self._teacher_outputs[name] = _RecordedOutput(pre_activation, post_activation, sample)

    def _record_means(self, name: str, module: Block, inputs: Any, output: Tensor) -> None:
        self._teacher_means[self._student_name(name)] = _channel_means(module, output)

    def record_teacher(self, x: Any) -> Any:
        """Run the teacher's layer on `x`, record what the student's modules should output, and return its output."""
        with ExitStack() as hooks:
            for name, module in self._teacher_modules.items():
                if not self._replaces_c3 and self._student_name(name) not in self._student_modules:
                    continue
                record = self._record_conv if name in self._teacher.convs else self._record_means
                hooks.enter_context(module.register_forward_hook(partial(record, name)))
            return self._teacher.root.model[self._span.old.start](x)

    def _regression_target(self, teacher_name: str) -> RegressionTarget:
        recorded = self._teacher_outputs[teacher_name]
        pre_activation = recorded.pre_activation.float()
        if recorded.post_activation is not None:
            return RegressionTarget(pre_activation, recorded.post_activation.float())
        act = self._teacher.convs[teacher_name].act
        return RegressionTarget(pre_activation, act(pre_activation.clone()))

    def _layer_targets(self) -> Iterator[tuple[LayerTarget, _PositionSample]]:
        """Yield the target of each of the student's convolutions with its positions, in the order that they run."""
        if self._replaces_c3:
            sample = self._teacher_outputs[f"{self._teacher_prefix}.cv3.conv"].sample  # a C3's maps all have one size
            for target in self._c3_targets():
                yield target, sample
        else:
            for name, recorded in self._teacher_outputs.items():
                yield LayerTarget(self._student_name(name), self._regression_target(name)), recorded.sample

    def _c3_targets(self) -> Iterator[LayerTarget]:
        blocks = self._student_blocks
        block_names = [self._student_prefix]
        if len(blocks) > 1:
            block_names = [f"{self._student_prefix}.{index}" for index in range(len(blocks))]
        has_adapter = len(self._span.new) > 1  # a 1×1 Conv that brings the input to the blocks' width
        return c3_imitation.layer_targets(
            c3_output=lambda conv: self._regression_target(f"{self._teacher_prefix}.{conv}.conv"),
            adapter_name=f"model.{self._span.new.start}" if has_adapter else None,
            block_names=block_names,
            first_block=blocks[0],
        )

    def _solve_conv(self, conv: Block, x: Tensor, target: LayerTarget, sample: _PositionSample) -> None:
        fused_conv = self._student.convs[target.conv_name]
        assert fused_conv.conv is conv, "the student's convolutions run in another order than their targets"
        values = target.values
        if target.starts_block:
            self._shortcut = values_at(x, sample.positions).float()
        if target.includes_shortcut:
            # The convolution has to give only what the shortcut does not. The shortcut's mean is left in, since the
            # bias of the next convolution to be fitted cancels it.
            shortcut = self._shortcut - self._shortcut.mean(0)
            values = RegressionTarget(values.pre_activation - shortcut, values.post_activation - shortcut)
        fit_conv(
            fused_conv,
            fused_conv.extract_patches(x, sample.positions),
            values,
            sample.weights,
            self._student.arithmetic,
        )

    def _correct_bias(self, name: str, module: Block, inputs: Any, output: Tensor) -> Tensor:
        """Shift the module's bias so that its channel means are the teacher's, and return its new output."""
        module.bias += self._teacher_means[name] - _channel_means(module, output)
        return module.forward(*inputs)

    def fit_student(self, x: Any) -> Any:
        """Run the student's layers on `x`, solving each convolution just before it runs, and return their output."""
        # The targets are in call order. `convs` has only convolutions that run once, so each hook takes the next.
        targets = self._layer_targets()

        def solve_next(conv: Block, inputs: tuple[Tensor]) -> None:
            with self._student.arithmetic.autocast(enabled=False):
                target, sample = next(targets)
                self._solve_conv(conv, inputs[0], target, sample)

        with ExitStack() as hooks:
            for name, module in self._student_modules.items():
                if name in self._student.convs:
                    hooks.enter_context(module.register_forward_pre_hook(solve_next))
                else:
                    hooks.enter_context(module.register_forward_hook(partial(self._correct_bias, name)))
            for index in self._span.new:
                x = self._student.root.model[index](x)
        return x
