"""One conversion on its way through the stages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from yolosurgery.graph.engine import Draft
from yolosurgery.model.weights import Weights
from yolosurgery.options import RewriteOptions
from yolosurgery.parity.layer_mapping import LayerMapping
from yolosurgery.results import BlockInfo, Change, Cost, LayerWidths, Transfer
from yolosurgery.targets.releases import Release


@dataclass(frozen=True)
class Job:
    """The model being rewritten, the earlier forms of it that the judge needs, and the report so far.

    There are up to four forms, in this order:

        original → (lossy rewrites) → unrecovered → (distillation) → baseline → (exact rewrites) → draft

    Without lossy rewrites, the baseline is the original.
    """

    options: RewriteOptions
    release: Release | None  # of --target
    original: Weights
    baseline: Weights  # what the exact rewrites must reproduce
    draft: Draft
    from_baseline: LayerMapping  # to the draft
    blocks: Sequence[BlockInfo]  # of the draft
    original_costs: Sequence[Cost]  # of each layer
    to_baseline: LayerMapping | None = None  # from the original, if there were lossy rewrites
    unrecovered: Weights | None = None  # if there was a recovery
    applied: frozenset[str] = frozenset()  # the flags, such as "--stem", whose rewrites have changed a layer
    is_from_state_dict: bool = False  # so the original is of our own making

    changes: Sequence[Change] = ()
    notes: Sequence[str] = ()
    widths: Sequence[LayerWidths] = ()
    transfer: Transfer | None = None

    def with_notes(self, *notes: str) -> "Job":
        """Return a copy with more notes for the report, without repeats."""
        return replace(self, notes=list(dict.fromkeys([*self.notes, *notes])))
