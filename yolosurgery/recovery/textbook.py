"""What each convolution of the textbook bottlenecks should learn, for them to do the work of the C3 that they replace.

C3 sends half of its channels, a, through its bottlenecks, and the other half, b, round them. The textbook block is
as wide as both, so a and b run side by side, and a half that should not change is lifted to where the activation is
straight. Without shortcuts and after a 1×1 Conv, that copies the C3 almost exactly. Otherwise the blocks are too
shallow, and one convolution has to do for two.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.nn.block import Block
from yolosurgery.recovery.regression import RegressionTarget

_LIFT = 2.0
# A shortcut adds the block's input where C3 has none. The block takes away what it can of that, and outshouts the rest.
_LOUDER = 16.0


class LayerTarget(NamedTuple):
    lesson: RegressionTarget
    opens_block: bool = False
    joins_shortcut: bool = False  # the block's input is added to its output, and the lesson is for that sum


def _carried(values: Tensor) -> RegressionTarget:
    return RegressionTarget(values + _LIFT, values)


def _beside(width: int, act: Callable[[Tensor], Tensor], *halves: RegressionTarget) -> RegressionTarget:
    """In a pruned C3, the halves need not add up to the width. Lanes left over see the first ones' negative side."""
    before, after = (torch.cat(side, 1)[:, :width] for side in zip(*halves, strict=True))
    spare = -before[:, list(islice(cycle(range(before.shape[1])), width - before.shape[1]))]
    return RegressionTarget(torch.cat([before, spare], 1), torch.cat([after, act(spare.clone())], 1))


def exercises(
    taught: Callable[[str], RegressionTarget], adapter: str | None, blocks: Sequence[str], like: Block
) -> Iterator[tuple[str, LayerTarget]]:
    """`taught` gives what a Conv of the C3 computes. `adapter` and `blocks` name the new modules; `like` is a block."""
    entry, bypass, last = taught("cv1"), taught("cv2"), taught("cv3")
    a, b, gain = entry.after, _carried(bypass.after), 1.0
    lanes, has_shortcuts = partial(_beside, last.before.shape[1], like.cv1.act), like.add
    if adapter:
        yield f"{adapter}.conv", LayerTarget(lanes(entry, bypass))
    for number, block in enumerate(blocks):
        first, second = (taught(f"m.{number}.{name}") for name in ("cv1", "cv2"))
        is_first, is_last, previous = number == 0 and not adapter, number == len(blocks) - 1, _carried(a)
        a = a + second.after if has_shortcuts else second.after
        if not has_shortcuts:
            inner = lanes(first, bypass if is_first else b), lanes(second, b)
        elif is_first or is_last:
            inner = lanes(entry, bypass) if is_first else lanes(previous, b), lanes(_carried(a), b)
            gain *= _LOUDER if len(blocks) == 1 else _LOUDER**0.5
        else:
            inner = lanes(first, previous), lanes(second, previous)
        yield f"{block}.cv1.conv", LayerTarget(inner[0], opens_block=True)
        yield f"{block}.cv2.conv", LayerTarget(inner[1])
        output = last if is_last else lanes(_carried(a), b)
        lesson = RegressionTarget(gain * output.before, gain * output.after)
        yield f"{block}.cv3.conv", LayerTarget(lesson, joins_shortcut=has_shortcuts)
