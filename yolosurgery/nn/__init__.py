"""One home for each stock block (see `Stock`), and our own public module."""

from yolosurgery.nn import bottlenecks, convs, heads, joins, pools, roots, transformers, yolo_activations  # noqa: F401
from yolosurgery.nn.full_bottleneck import FullBottleneck, register

__all__ = ["FullBottleneck", "register"]
