"""The regression targets under which a stack of FullBottlenecks imitates the C3 that it replaces.

A C3 has two branches, each half as wide as its output, and `cv3` mixes them at the end:

    main    cv1, and then each bottleneck: m.N.cv1 and m.N.cv2, with or without a shortcut
    bypass  cv2 alone

A FullBottleneck (1×1, 3×3, 1×1) is as wide as both, so its channels hold the two branches side by side. A half that
should pass through a convolution unchanged is shifted up to where the activation is nearly linear. Without shortcuts,
and after a 1×1 adapter Conv, that copies the C3 almost exactly. Otherwise the blocks are too shallow, and one
convolution has to approximate two.

A FullBottleneck's shortcut adds its whole input, which has no counterpart in the C3 at either end of the stack. There
the block cancels that residual as far as it can, and scales its output up so that the remainder is negligible. The next
layer's fit absorbs the scale.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.nn.block import Block
from yolosurgery.recovery.regression import RegressionTarget

_LINEAR_REGION_SHIFT = 2.0
_RESIDUAL_GAIN = 16.0  # of a block that is alone in its stack. Otherwise each end of the stack has its square root


class LayerTarget(NamedTuple):
    """The target of one of the student's convolutions, and that convolution's role in its block."""

    conv_name: str
    values: RegressionTarget
    starts_block: bool = False  # its input is the block's, which a shortcut would add
    includes_shortcut: bool = False  # the block's input is added to its output, and `values` is for that sum


def _pass_through(values: Tensor) -> RegressionTarget:
    """Return the target for channels that should come out of the activation as `values`, up to a constant."""
    return RegressionTarget(values + _LINEAR_REGION_SHIFT, values)


def _concatenate(
    first: RegressionTarget, second: RegressionTarget, *, width: int, act: Callable[[Tensor], Tensor]
) -> RegressionTarget:
    """Join two halves into a target of `width` channels.

    In a pruned C3, the halves need not add up to the width. Any excess is cut off. Spare channels get the first
    channels negated, and so keep the side of those that the activation suppresses.
    """
    pre_activation = torch.cat([first.pre_activation, second.pre_activation], 1)[:, :width]
    post_activation = torch.cat([first.post_activation, second.post_activation], 1)[:, :width]
    filled = pre_activation.shape[1]
    mirrored_channels = list(islice(cycle(range(filled)), width - filled))
    spare = -pre_activation[:, mirrored_channels]
    return RegressionTarget(torch.cat([pre_activation, spare], 1), torch.cat([post_activation, act(spare.clone())], 1))


def layer_targets(
    c3_output: Callable[[str], RegressionTarget],
    adapter_name: str | None,
    block_names: Sequence[str],
    first_block: Block,
) -> Iterator[LayerTarget]:
    """Yield the target of each new convolution, in the order that they run.

    `c3_output` gives the output of a Conv of the teacher's C3, by its name in the C3. `adapter_name` names the 1×1 Conv
    before the blocks, if there is one. `first_block` shows the activation and the shortcut that all the blocks have.
    """
    main_entry = c3_output("cv1")
    bypass_entry = c3_output("cv2")
    final_output = c3_output("cv3")
    join = partial(_concatenate, width=final_output.pre_activation.shape[1], act=first_block.cv1.act)
    has_shortcuts = first_block.add
    bypass = _pass_through(bypass_entry.post_activation)
    main = main_entry.post_activation  # the main branch, after the bottlenecks so far
    gain = 1.0

    if adapter_name:
        yield LayerTarget(f"{adapter_name}.conv", join(main_entry, bypass_entry))
    for index, block_name in enumerate(block_names):
        bottleneck_cv1 = c3_output(f"m.{index}.cv1")
        bottleneck_cv2 = c3_output(f"m.{index}.cv2")
        reads_c3_input = index == 0 and not adapter_name
        is_last = index == len(block_names) - 1
        main_before = _pass_through(main)
        main = main + bottleneck_cv2.post_activation if has_shortcuts else bottleneck_cv2.post_activation
        main_after = _pass_through(main)

        if not has_shortcuts:
            cv1_target = join(bottleneck_cv1, bypass_entry if reads_c3_input else bypass)
            cv2_target = join(bottleneck_cv2, bypass)
        elif reads_c3_input or is_last:
            # The 3×3 convolution approximates the whole bottleneck, since a 1×1 is needed for the C3's entry or exit.
            cv1_target = join(main_entry, bypass_entry) if reads_c3_input else join(main_before, bypass)
            cv2_target = join(main_after, bypass)
            gain *= _RESIDUAL_GAIN if len(block_names) == 1 else _RESIDUAL_GAIN**0.5
        else:
            # The block's shortcut carries the bypass, so the second half is free to carry the main branch.
            cv1_target = join(bottleneck_cv1, main_before)
            cv2_target = join(bottleneck_cv2, main_before)
        yield LayerTarget(f"{block_name}.cv1.conv", cv1_target, starts_block=True)
        yield LayerTarget(f"{block_name}.cv2.conv", cv2_target)

        output = final_output if is_last else join(main_after, bypass)
        cv3_target = RegressionTarget(gain * output.pre_activation, gain * output.post_activation)
        yield LayerTarget(f"{block_name}.cv3.conv", cv3_target, includes_shortcut=has_shortcuts)
