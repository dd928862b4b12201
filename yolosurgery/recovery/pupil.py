"""A student beside its teacher."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from yolosurgery.parity.layer_mapping import Span
from yolosurgery.recovery.fused_model import FusedModel
from yolosurgery.recovery.loss import Loss
from yolosurgery.recovery.targets import Targets


@dataclass(frozen=True)
class DistillationContext:
    teacher: FusedModel
    student: FusedModel
    spans: Sequence[Span]  # from the teacher's layers to the student's
    channels: Mapping[str, Tensor]  # those of the teacher's units that pruning left
    loss: Loss  # of the teacher's head
    targets: Targets
    seeded: torch.Generator
