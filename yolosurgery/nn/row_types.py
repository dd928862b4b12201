"""The types through which a block is built from a yaml row, and written as one.

They are apart from their implementations, which depend on `Stock`, so that `Stock` can name them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import nn

from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block, KindLike, as_pair


@dataclass(frozen=True)
class Dialect:
    """How the yaml parsers of some releases read a row."""

    name: str
    release: float  # the first YOLOv5 release that reads rows this way
    is_ultralytics: bool = False

    @property
    def has_dilation(self) -> bool:
        """Whether the rows of Conv and DWConv take a dilation, just before `act`."""
        return self.release >= 7


class RowBody(NamedTuple):
    """A yaml row without its `from`."""

    number: int  # of repeats, before `depth_multiple` scales it
    module: str
    arguments: list[Any]


class PartBuilder(Protocol):
    """Makes the parts of blocks as one yaml's parser would, with their weights left uninitialised."""

    dialect: Dialect
    activation: Activation  # the yaml's default

    def block(self, kind: KindLike, **parts: Any) -> Block:
        """Return a block of this kind with these children and attributes, in this order."""

    def empty_parameter(self, *shape: int) -> nn.Parameter:
        """Return an uninitialised parameter, and count it against the size limits."""

    def build_activation(self, act: object) -> nn.Module:
        """Return the module for a Conv's `act` argument: True, False, or text such as "nn.ReLU()"."""

    def multiply_width(self, written: float) -> int:
        """Return a written width times `width_multiple`, rounded up to the channel multiple."""

    def scaled_width(self, written: object) -> int:
        """Return the output channels that a row's first argument gives. Raises ValueError if it is no width."""


class RowWriter(Protocol):
    """Chooses the numbers to write in one layer's row, so that the parser scales them to the layer's own."""

    builder: PartBuilder
    old_row: RowBody  # the row that stood in the layer's place

    def written_width(self, channels: int, preferred: Sequence[Any] = ()) -> int:
        """Return a width that the parser scales to `channels`: one of `preferred`, or the old row's, if it fits."""

    def written_count(self, count: int) -> int:
        """Return a `number` that the parser scales to `count`: the old row's, if it fits."""

    def written_number(self, follows_depth: bool = False) -> int:
        """Return a `number` that the parser scales to the layer's count of repeats.

        With `follows_depth`, even a single block keeps the number of an old row that held such blocks, such as a
        C3's, so that the yaml still deepens with `depth_multiple`.
        """


def to_row_size(value: Any) -> int | list[int]:
    """Return a kernel size, stride or padding as a row gives it: one number, unless its two sides differ."""
    height, width = as_pair(value)
    return height if height == width else [height, width]
