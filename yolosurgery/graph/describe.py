"""Short descriptions of layers, for reports."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from yolosurgery.graph.cost import parameters
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.leaves import pair
from yolosurgery.nn.network import members
from yolosurgery.nn.stock import class_name, stock_kind
from yolosurgery.nn.widths import input_widths, unsized_layers, width_out
from yolosurgery.results import BlockInfo


def _kernel(module: Block) -> str:
    stride = pair(module.stride)[0]
    return "{}×{}".format(*pair(module.kernel_size)) + (f"/{stride}" if stride > 1 else "")


def _label(block: Block) -> str:
    name, kind = class_name(block), stock_kind(block)
    if kind in ("Conv", "DWConv", "Focus"):
        return f"{name} {_kernel((block.conv if kind == 'Focus' else block).conv)}"
    if kind in ("nn.Conv2d", "nn.ConvTranspose2d", "DWConvTranspose2d", "nn.MaxPool2d"):
        return f"{name} {_kernel(block)}"
    if kind in ("SPP", "SPPF"):
        return (
            f"{name} {','.join(str(pair(pool.kernel_size)[0]) for pool in (block.m if kind == 'SPP' else [block.m]))}"
        )
    if kind in ("C3", "C3x", "C3Ghost", "BottleneckCSP") and class_name(block.m) == "Sequential":
        return f"{name} n={len(block.m)}"
    return name


def block_info(layer: Block, widths: Sequence[int | None]) -> BlockInfo:
    repeats = members(layer)
    name = _label(repeats[0]) + (f" ×{len(repeats)}" if len(repeats) > 1 else "")
    gives_maps = "nl" not in vars(layer) and class_name(layer) != "Classify"
    width_in = None if None in widths else sum(width or 0 for width in widths)
    return BlockInfo(name, width_in, width_out(layer, widths) if gives_maps else None, parameters(layer))


def block_infos(network: Block) -> list[BlockInfo]:
    infos, unsized = map(block_info, network.model, input_widths(network)), unsized_layers(network)
    return [replace(info, parameters=None) if index in unsized else info for index, info in enumerate(infos)]


def in_a_line(blocks: Sequence[BlockInfo]) -> str:
    names = [block.name if len(blocks) < 3 else block.name.removesuffix(" 1×1") for block in blocks]
    runs = [(name, len(list(run))) for name, run in groupby(names)]
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in runs)
