"""The limits that two models are held to, by the precision that they compute in.

They were calibrated on right and faulty exports of real models: docs/benchmarks.md has the measurements.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple

import torch

from yolosurgery.backends.runner import Runner
from yolosurgery.parity.metrics.errors import FP32, Tolerances
from yolosurgery.parity.metrics.statistics import CENTRES, CLASSES, OBJECTNESS, OTHERS, SIZES, StatLimits
from yolosurgery.results import Precision

LAYERS = "layers"  # beside the names of outputs, in `ToleranceProfile.raised`


class UserTolerances(NamedTuple):
    """The limits that the user gave. None keeps the default for the precision."""

    box_tolerance: float | None = None
    score_tolerance: float | None = None
    max_changed: float | None = None
    max_map_drop: float | None = None


@dataclass(frozen=True)
class ToleranceProfile:
    """Every limit of one comparison."""

    precision: Precision
    tolerances: Tolerances  # on the worst error of each kind of output
    score_margin: float  # how far rounding may move a score, when detections are paired
    max_changed: float  # the fraction of the detections that may be lost, gained or relabelled
    max_map_drop: float
    score_resolution: float = 0  # the coarsest step that scores may be stored in
    stat_limits: Mapping[str, StatLimits] = field(default_factory=dict)  # by kind of output; empty in fp32
    head_stat_limits: Mapping[str, StatLimits] = field(default_factory=dict)  # when both heads read the same features
    max_class_regret: float = 1e-3  # where only each box's best class is kept: see `metrics/class_choice.py`
    max_layer_noise: float | None = None  # the RMS error that one INT8 layer may add, over its output's deviation
    user: UserTolerances = UserTolerances()  # which of the above the user set
    # Tolerances that the judge has raised, by output name or LAYERS, for a model that amplifies fp32 rounding.
    raised: Mapping[str, float] = field(default_factory=dict)

    @property
    def layer_tolerance(self) -> float | None:
        """The limit on each layer's error."""
        return self.max_layer_noise or self.raised.get(LAYERS, self.tolerances.relative)


PROFILES: dict[Precision, ToleranceProfile] = {
    "fp32": ToleranceProfile("fp32", FP32, score_margin=1e-3, max_changed=0, max_map_drop=0.001),
    "fp16": ToleranceProfile(
        "fp16",
        Tolerances(boxes=16, confident_boxes=4, scores=0.05, relative=0.05),
        score_margin=0.05,
        max_changed=0,
        max_map_drop=0.005,
        score_resolution=1e-6,
        max_class_regret=0.05,
        stat_limits={
            CENTRES: StatLimits(bias=0.01, local_bias=0.015, scale=0.01, noise=0.04),
            SIZES: StatLimits(bias=0.005, local_bias=0.008, scale=0.008, noise=0.02),
            OBJECTNESS: StatLimits(bias=0.04, local_bias=0.06, scale=0.04, noise=0.08),
            CLASSES: StatLimits(bias=0.06, local_bias=0.08, scale=0.04, noise=0.08),
            OTHERS: StatLimits(bias=0.03, local_bias=0.04, scale=0.02, noise=0.05),
        },
    ),
    "int8": ToleranceProfile(
        "int8",
        Tolerances(),  # the worst error of a right INT8 model is as large as a fault's
        score_margin=0.1,
        max_changed=0.1,
        max_map_drop=0.02,
        score_resolution=1 / 128,
        max_class_regret=0.5,
        stat_limits={
            CENTRES: StatLimits(bias=0.06, local_bias=0.11, scale=0.05, noise=0.11),
            SIZES: StatLimits(bias=0.06, local_bias=0.12, scale=0.13, noise=0.13),
            OBJECTNESS: StatLimits(bias=0.5, local_bias=0.6, scale=0.5, noise=0.58),
            CLASSES: StatLimits(bias=0.6, local_bias=0.8, scale=0.3, noise=0.75),
            OTHERS: StatLimits(bias=0.6, local_bias=0.6, scale=0.3, noise=0.45),
        },
        head_stat_limits={
            CENTRES: StatLimits(bias=0.01, local_bias=0.03, scale=0.03, noise=0.11),
            SIZES: StatLimits(bias=0.015, local_bias=0.045, scale=0.04, noise=0.12),
            OBJECTNESS: StatLimits(bias=0.1, local_bias=0.15, scale=0.1, noise=0.2),
            CLASSES: StatLimits(bias=0.15, local_bias=0.2, scale=0.1, noise=0.2),
            OTHERS: StatLimits(bias=0.2, local_bias=0.2, scale=0.1, noise=0.25),
        },
        max_layer_noise=0.2,
    ),
}

_CALIBRATED_SIZE = 640  # pixels
_FP16_EPSILON = 2**-11  # the largest relative rounding error
_FINEST_STRIDE = 8


def choose_profile(
    precision: Precision, longest_side: int, user: UserTolerances, has_normalised_boxes: bool = False
) -> ToleranceProfile:
    """Return the limits for a precision and an image size, with the user's own in place of the defaults."""
    profile = _fp16_profile(longest_side, has_normalised_boxes) if precision == "fp16" else PROFILES[precision]
    if user.box_tolerance is not None:
        tolerances = replace(profile.tolerances, boxes=user.box_tolerance, confident_boxes=user.box_tolerance)
        profile = replace(profile, tolerances=tolerances)
    if user.score_tolerance is not None:
        tolerances = replace(profile.tolerances, scores=user.score_tolerance, relative=user.score_tolerance)
        profile = replace(profile, tolerances=tolerances, score_margin=user.score_tolerance)
    if user.max_changed is not None:
        profile = replace(profile, max_changed=user.max_changed)
    if user.max_map_drop is not None:
        profile = replace(profile, max_map_drop=user.max_map_drop)
    return replace(profile, user=user)


def _fp16_profile(longest_side: int, has_normalised_boxes: bool) -> ToleranceProfile:
    """Scale fp16's limits to an image size. fp16 keeps three digits of a coordinate, however large that is."""
    profile = PROFILES["fp16"]
    tolerances = profile.tolerances
    assert tolerances.boxes and tolerances.confident_boxes
    growth = max(longest_side / _CALIBRATED_SIZE, 1)
    centres = profile.stat_limits[CENTRES]
    centres = centres._replace(scale=centres.scale * growth, noise=centres.noise * growth)
    if has_normalised_boxes:
        # YOLOv5's TFLite multiplies by 1 / size, stored in fp16. That error moves every centre the same way.
        shift = _FP16_EPSILON * (longest_side / 2) / _FINEST_STRIDE
        centres = centres._replace(bias=centres.bias + shift, local_bias=centres.local_bias + shift)
    return replace(
        profile,
        tolerances=replace(
            tolerances, boxes=tolerances.boxes * growth, confident_boxes=tolerances.confident_boxes * growth
        ),
        stat_limits={**profile.stat_limits, CENTRES: centres},
    )


def comparison_precision(a: Runner, b: Runner) -> Precision:
    """Return the coarser precision of two runners.

    Torch models run in fp32 whatever dtype they store. So between two of them, fp16 applies only if one has the
    other's weights, rounded.
    """
    graph_precisions = {runner.info.precision for runner in (a, b) if runner.network is None}
    if "int8" in graph_precisions:
        return "int8"
    if "fp16" in graph_precisions or _may_be_rounded_from(a, b) or _may_be_rounded_from(b, a):
        return "fp16"
    return "fp32"


def _may_be_rounded_from(rounded: Runner, source: Runner) -> bool:
    """Return whether rounding the weights of `source` to fp16 would change them, and could give those of `rounded`."""
    if rounded.info.precision != "fp16" or not rounded.network or not source.network:
        return False
    if rounded.network.is_fused != source.network.is_fused:
        return rounded.network.is_fused  # fusing makes new numbers to round
    if source.info.precision == "fp16":
        return False
    rounded_weights = dict(rounded.network.root.named_parameters())
    source_weights = dict(source.network.root.named_parameters())
    if {name: p.shape for name, p in rounded_weights.items()} != {name: p.shape for name, p in source_weights.items()}:
        # A rewrite lies between them. If most of the source's kernels still fit fp16, only its new ones are finer.
        fit_fp16 = [torch.equal(p.half().to(p.dtype), p) for p in source_weights.values() if p.ndim > 1]
        return median(fit_fp16) < 0.5
    return all(torch.equal(p.half().cpu(), source_weights[name].half().cpu()) for name, p in rounded_weights.items())
