"""A request on its way through the stages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from yolosurgery.graph.engine import Draft
from yolosurgery.model.weights import Weights
from yolosurgery.options import Request
from yolosurgery.parity.layer_mapping import Correspondence
from yolosurgery.results import BlockInfo, Change, Cost, LayerWidths, Transfer
from yolosurgery.targets.releases import Release

if TYPE_CHECKING:
    from yolosurgery.recovery.trainer import Course, Tutor


@dataclass(frozen=True)
class Job:
    request: Request
    release: Release | None
    draft: Draft
    blocks: Sequence[BlockInfo]  # of the draft
    original: Weights
    costs_before: Sequence[Cost]
    baseline: Weights  # what the exact rewrites must reproduce: the original, or what the lossy ones made of it
    from_baseline: Correspondence
    to_baseline: Correspondence | None = None  # from the original, if there were lossy rewrites
    changes: Sequence[Change] = ()
    notes: Sequence[str] = ()
    widths: Sequence[LayerWidths] = ()
    recovered: "Recovered | None" = None
    transfer: Transfer | None = None
    is_of_state_dict: bool = False  # so the original is of our own making

    def noting(self, *notes: str) -> "Job":
        return replace(self, notes=list(dict.fromkeys([*self.notes, *notes])))


@dataclass(frozen=True)
class Recovered:
    tutor: "Tutor"
    course: "Course"
    untaught: Weights  # as the lossy rewrites left them
