"""What two models are held to, by the precision that they work in."""

import math
from dataclasses import asdict, dataclass, replace

import torch

from yolosurgery.errors import RequestError
from yolosurgery.nn.network import is_fused
from yolosurgery.parity.subject import Subject
from yolosurgery.parity.tensors import FP32, Tolerances


@dataclass(frozen=True)
class Standard:
    """What two models of one precision are held to. docs/verifying.md has the measurements behind these."""

    tolerances: Tolerances
    score_margin: float  # how far rounding may move a score, when pairing detections
    changed_share: float  # of the boxes, how many may be lost, gained or relabelled
    map_drop: float


STANDARDS = {
    "fp32": Standard(FP32, 1e-3, 0, 0.001),
    "fp16": Standard(Tolerances(boxes=16, confident_boxes=4, scores=0.05, relative=0.05), 0.05, 0, 0.005),
    "int8": Standard(Tolerances(None, None, None, None), 0.1, 0.1, 0.02),
}


def _may_be_rounded_from(subject: Subject, other: Subject) -> bool:
    """Whether rounding `other`'s weights to fp16 could have given `subject`'s, and changed them."""
    if subject.info.precision != "fp16":
        return False
    if is_fused(subject.network) != is_fused(other.network):
        return is_fused(subject.network)  # fusing makes new numbers to round
    if other.info.precision == "fp16":
        return False
    own, others = (dict(side.network.named_parameters()) for side in (subject, other))
    if {name: p.shape for name, p in own.items()} != {name: p.shape for name, p in others.items()}:
        return True  # a rewrite lies between them, so we cannot tell
    return all(torch.equal(own[name].half().cpu(), others[name].half().cpu()) for name in own)


def precision_of(a: Subject, b: Subject) -> str:
    """Modules run in fp32 whatever they store, so between two of them only a rounding of one's weights counts."""
    computed = {subject.info.precision for subject in (a, b) if subject.info.format == "onnx"}
    if not computed:
        return "fp16" if _may_be_rounded_from(a, b) or _may_be_rounded_from(b, a) else "fp32"
    return next(precision for precision in ("int8", "fp16", "fp32") if precision in computed)


@dataclass(frozen=True)
class Limits:
    """The user's own limits. None keeps the default for the precision."""

    box_tolerance: float | None = None
    score_tolerance: float | None = None
    max_changed: float | None = None
    max_map_drop: float | None = None

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None and not 0 <= value < math.inf:
                raise RequestError(f"--{name.replace('_', '-')} must be a number that is not negative.")
        if (self.max_changed or 0) > 1:
            raise RequestError("--max-changed is a share of the boxes, from 0 to 1. For 5%, write 0.05.")

    def applied_to(self, standard: Standard) -> Standard:
        def chosen(own: float | None, default: float) -> float:
            return default if own is None else own

        tolerances = standard.tolerances
        if self.box_tolerance is not None:
            tolerances = replace(tolerances, boxes=self.box_tolerance, confident_boxes=self.box_tolerance)
        if self.score_tolerance is not None:
            tolerances = replace(tolerances, scores=self.score_tolerance, relative=self.score_tolerance)
        return Standard(
            tolerances,
            chosen(self.score_tolerance, standard.score_margin),
            chosen(self.max_changed, standard.changed_share),
            chosen(self.max_map_drop, standard.map_drop),
        )
