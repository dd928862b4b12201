"""What two models are held to, by the precision that they work in. docs/verifying.md has the measurements."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from statistics import median

import torch

from yolosurgery.backends.runner import Runner
from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.options import check_map_drop
from yolosurgery.parity.metrics.errors import FP32, Tolerances
from yolosurgery.parity.metrics.statistics import CENTRES, CLASSES, OBJECTNESS, OTHERS, SIZES, StatLimits
from yolosurgery.results import Precision


@dataclass(frozen=True)
class ToleranceProfile:
    precision: Precision
    tolerances: Tolerances  # on the worst error
    score_margin: float  # how far rounding may move a score, when pairing detections
    changed_share: float  # of the boxes, how many may be lost, gained or relabelled
    map_drop: float
    score_step: float = 0  # the coarsest that scores may be stored
    allowances: Mapping[str, StatLimits] = field(default_factory=dict)
    head_allowances: Mapping[str, StatLimits] = field(default_factory=dict)  # when both heads read the same features
    layer_noise: float | None = None  # that one layer may add, as a share of its spread


PROFILES: dict[Precision, ToleranceProfile] = {
    "fp32": ToleranceProfile("fp32", FP32, 1e-3, 0, 0.001),
    "fp16": ToleranceProfile(
        "fp16",
        Tolerances(boxes=16, confident_boxes=4, scores=0.05, relative=0.05),
        score_margin=0.05,
        changed_share=0,
        map_drop=0.005,
        score_step=1e-6,
        allowances={
            CENTRES: StatLimits(0.01, 0.015, 0.01, 0.04),
            SIZES: StatLimits(0.005, 0.008, 0.008, 0.02),
            OBJECTNESS: StatLimits(0.04, 0.06, 0.04, 0.08),
            CLASSES: StatLimits(0.06, 0.08, 0.04, 0.08),
            OTHERS: StatLimits(0.03, 0.04, 0.02, 0.05),
        },
    ),
    "int8": ToleranceProfile(
        "int8",
        Tolerances(None, None, None, None),
        score_margin=0.1,
        changed_share=0.1,
        map_drop=0.02,
        score_step=1 / 128,
        allowances={
            CENTRES: StatLimits(0.06, 0.11, 0.05, 0.11),
            SIZES: StatLimits(0.06, 0.12, 0.13, 0.13),
            OBJECTNESS: StatLimits(0.5, 0.6, 0.5, 0.58),
            CLASSES: StatLimits(0.6, 0.8, 0.3, 0.75),
            OTHERS: StatLimits(0.6, 0.6, 0.3, 0.45),
        },
        head_allowances={
            CENTRES: StatLimits(0.01, 0.03, 0.03, 0.11),
            SIZES: StatLimits(0.015, 0.045, 0.04, 0.12),
            OBJECTNESS: StatLimits(0.1, 0.15, 0.1, 0.2),
            CLASSES: StatLimits(0.15, 0.2, 0.1, 0.2),
            OTHERS: StatLimits(0.2, 0.2, 0.1, 0.25),
        },
        layer_noise=0.2,
    ),
}


_FP16_ROUNDING = 2**-11  # the largest relative error
_FINEST_STRIDE = 8


def _fp16_at(longest_side: int, is_normalised: bool) -> ToleranceProfile:
    """Return fp16's limits at one image size. It keeps three digits of a coordinate, however large that is."""
    standard = PROFILES["fp16"]
    boxes, confident_boxes = standard.tolerances.boxes, standard.tolerances.confident_boxes
    assert boxes and confident_boxes
    growth = max(longest_side / 640, 1)
    centres = standard.allowances[CENTRES]
    centres = centres._replace(scale=centres.scale * growth, noise=centres.noise * growth)
    if is_normalised:
        # YOLOv5's TFLite multiplies by 1 / size, stored in fp16. That error moves every centre the same way.
        shift = _FP16_ROUNDING * (longest_side / 2) / _FINEST_STRIDE
        centres = centres._replace(bias=centres.bias + shift, local_bias=centres.local_bias + shift)
    return replace(
        standard,
        tolerances=replace(standard.tolerances, boxes=boxes * growth, confident_boxes=confident_boxes * growth),
        allowances={**standard.allowances, CENTRES: centres},
    )


def _may_be_rounded_from(runner: Runner, other: Runner) -> bool:
    """Whether rounding `other`'s weights to fp16 could have given `runner`'s, and changed them."""
    if runner.info.precision != "fp16" or not runner.network or not other.network:
        return False
    if runner.network.is_fused != other.network.is_fused:
        return runner.network.is_fused  # fusing makes new numbers to round
    if other.info.precision == "fp16":
        return False
    own, others = (dict(network.root.named_parameters()) for network in (runner.network, other.network))
    if {name: p.shape for name, p in own.items()} != {name: p.shape for name, p in others.items()}:
        # A rewrite lies between them. If most of `other`'s kernels are still fp16's, only its new ones are finer.
        return median(torch.equal(p.half().to(p.dtype), p) for p in others.values() if p.ndim > 1) < 0.5
    return all(torch.equal(own[name].half().cpu(), others[name].half().cpu()) for name in own)


def precision_of(a: Runner, b: Runner) -> Precision:
    """Modules run in fp32 whatever they store, so between two of them only a rounding of one's weights counts."""
    computed = {runner.info.precision for runner in (a, b) if runner.network is None}
    if not computed:
        return "fp16" if _may_be_rounded_from(a, b) or _may_be_rounded_from(b, a) else "fp32"
    return next(precision for precision in reversed(PROFILES) if precision in computed)


@dataclass(frozen=True)
class UserTolerances:
    """None keeps the default for the precision."""

    box_tolerance: float | None = None
    score_tolerance: float | None = None
    max_changed: float | None = None
    max_map_drop: float | None = None

    def __post_init__(self) -> None:
        """Refuse a limit that cannot fail."""
        check_map_drop(self.max_map_drop)
        for name, value in asdict(self).items():
            if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise RequestError(f"--{name.replace('_', '-')} must be a number that is not negative.")
        if (self.max_changed or 0) >= 1:
            raise RequestError(
                f"{flag('--max-changed')} is a share of the boxes, and must be below 1. For 5%, write 0.05."
            )
        if (self.score_tolerance or 0) >= 1:
            raise RequestError(
                f"{flag('--score-tolerance')} must be below 1, since scores run from 0 to 1. For 5 points, write 0.05."
            )

    def check_against(self, data: object) -> None:
        if self.max_map_drop is not None and data is None:
            raise RequestError(f"{flag('--max-map-drop')} needs labels to measure mAP on. Add {flag('--data')}.")

    def check_against_size(self, longest_side: int) -> None:
        if (self.box_tolerance or 0) >= longest_side:
            raise RequestError(
                f"{flag('--box-tolerance')} is in pixels, and must be below the image's {longest_side}, or any box "
                f"would pass. To compare nothing but mAP, use {flag('--accuracy-only', True)}."
            )

    def standard(self, precision: Precision, longest_side: int, is_normalised: bool = False) -> ToleranceProfile:
        """Return the limits for this precision and image size. `is_normalised` is of either side's boxes."""

        def chosen(own: float | None, default: float) -> float:
            return default if own is None else own

        standard = PROFILES[precision]
        if precision == "fp16":
            standard = _fp16_at(longest_side, is_normalised)
        tolerances = standard.tolerances
        if self.box_tolerance is not None:
            tolerances = replace(tolerances, boxes=self.box_tolerance, confident_boxes=self.box_tolerance)
        if self.score_tolerance is not None:
            tolerances = replace(tolerances, scores=self.score_tolerance, relative=self.score_tolerance)
        return replace(
            standard,
            tolerances=tolerances,
            score_margin=chosen(self.score_tolerance, standard.score_margin),
            changed_share=chosen(self.max_changed, standard.changed_share),
            map_drop=chosen(self.max_map_drop, standard.map_drop),
        )
