"""What each YOLOv5 block computes, and our own public module."""

from yolosurgery.nn.full_bottleneck import FullBottleneck, register

__all__ = ["FullBottleneck", "register"]
