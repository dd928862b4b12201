"""What two models are held to, by the precision that they work in."""

import math
from dataclasses import asdict, dataclass, replace

from yolosurgery.errors import RequestError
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


def precision_of(a: Subject, b: Subject) -> str:
    """Modules run in fp32 whatever they store, so between two of them only a rounding of one's weights counts."""
    computed = {subject.info.precision for subject in (a, b) if subject.info.format == "onnx"}
    if not computed:
        return "fp32" if a.info.precision == b.info.precision else "fp16"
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
