"""Non-maximum suppression as YOLOv5 does it, on torchvision's compiled kernel."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

MAX_DETECTIONS = 300  # in one image, as in val.py
_MAX_CANDIDATES = 30_000
_CLASS_OFFSET = 7680  # pixels between the boxes of two classes, so that they never suppress each other


@cache
def _kernel() -> Callable[[Tensor, Tensor, float], Tensor]:
    """Return torchvision's `nms` operator.

    Importing torchvision takes longer than importing torch, since it imports torch's compiler. Its library of
    operators is enough, and is loaded alone if it can be found.
    """
    spec = find_spec("torchvision")
    if spec and spec.origin and not hasattr(torch.ops.torchvision, "nms"):
        for library in Path(spec.origin).parent.glob(f"_C*{EXTENSION_SUFFIXES[-1]}"):
            with suppress(OSError):
                torch.ops.load_library(str(library))
    if not hasattr(torch.ops.torchvision, "nms"):
        import_module("torchvision")
    return torch.ops.torchvision.nms


def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    confidence: float,
    iou: float,
    multi_label: bool,
    limit: int = MAX_DETECTIONS,
    agnostic: bool = False,
) -> tuple[Tensor, Tensor]:
    """Run NMS on one image's candidates: `boxes` as (candidates, 4) in xywh, and `scores` as (candidates, classes).

    A box may be kept for several classes, or only for its best one, as `multi_label` says. Returns the detections
    as rows of (x1, y1, x2, y2, score, class), and the index of the candidate that each came from.
    """
    # In fp32, the offset would round a box according to its class's number.
    all_scores = scores.double()
    if multi_label:
        rows, labels = (all_scores > confidence).nonzero(as_tuple=True)
    else:
        best_scores, best_labels = all_scores.max(1)
        (rows,) = (best_scores > confidence).nonzero(as_tuple=True)
        labels = best_labels[rows]
    if len(rows) > _MAX_CANDIDATES:
        best = all_scores[rows, labels].topk(_MAX_CANDIDATES).indices
        rows = rows[best]
        labels = labels[best]

    centres, sizes = boxes[rows].double().split(2, 1)
    corners = torch.cat([centres - sizes / 2, centres + sizes / 2], 1)
    candidate_scores = all_scores[rows, labels]
    offsets = labels[:, None] * (0 if agnostic else _CLASS_OFFSET)
    kept = _kernel()(corners + offsets, candidate_scores, iou)[:limit]
    detections = torch.cat([corners[kept], candidate_scores[kept, None], labels[kept, None]], 1)
    return detections.to(boxes), rows[kept]
