"""One `Stock` subclass for each block of stock YOLOv5, and our own public module, `FullBottleneck`."""

# Importing these modules registers their blocks.
from yolosurgery.nn import bottlenecks, convs, heads, joins, pools, roots, transformers, yolo_activations  # noqa: F401
from yolosurgery.nn.full_bottleneck import FullBottleneck, register

__all__ = ["FullBottleneck", "register"]
