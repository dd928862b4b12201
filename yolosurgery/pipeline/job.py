"""A request on its way through the stages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from yolosurgery.graph.engine import Draft
from yolosurgery.model.weights import Weights
from yolosurgery.options import RewriteOptions
from yolosurgery.parity.layer_mapping import LayerMapping
from yolosurgery.results import BlockInfo, Change, Cost, LayerWidths, Transfer
from yolosurgery.targets.releases import Release

if TYPE_CHECKING:
    from yolosurgery.recovery.trainer import RecoveryTrainer, TrainingResult


@dataclass(frozen=True)
class Job:
    options: RewriteOptions
    release: Release | None
    draft: Draft
    blocks: Sequence[BlockInfo]  # of the draft
    original: Weights
    costs_before: Sequence[Cost]
    baseline: Weights  # what the exact rewrites must reproduce: the original, or what the lossy ones made of it
    from_baseline: LayerMapping
    to_baseline: LayerMapping | None = None  # from the original, if there were lossy rewrites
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
    tutor: "RecoveryTrainer"
    course: "TrainingResult"
    untaught: Weights  # as the lossy rewrites left them
