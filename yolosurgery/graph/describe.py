"""Short descriptions of layers and of the changes made to them, for reports."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from yolosurgery.graph.cost import count_parameters
from yolosurgery.graph.edit import Edit
from yolosurgery.graph.splice import LayerOrigin
from yolosurgery.model.network import Network
from yolosurgery.nn.block import Block, class_name, layer_blocks
from yolosurgery.nn.stock import concat_maps, fully_stock_kind
from yolosurgery.results import BlockInfo, Change

_MOST_BLOCKS_IN_FULL = 2  # a longer list leaves out 1×1 kernel sizes


def _label(layer: Block) -> str:
    """Return a layer's name in a report, with the number of its repeats."""
    repeats = layer_blocks(layer)
    first = repeats[0]
    kind = fully_stock_kind(first)
    name = kind(first).label() if kind else class_name(first)
    return f"{name} ×{len(repeats)}" if len(repeats) > 1 else name


def describe_layers(network: Network) -> list[BlockInfo]:
    """Describe each layer by its name, its input and output channels and its parameter count."""
    unsized = network.unsized_layers()
    infos = []
    for index, (layer, widths) in enumerate(zip(network.layers, network.widths(), strict=True)):
        input_widths, output_width = widths
        info = BlockInfo(
            name=_label(layer),
            channels_in=concat_maps(*input_widths),
            channels_out=output_width,
            parameters=None if index in unsized else count_parameters(layer),
        )
        infos.append(info)
    return infos


def join_block_names(blocks: Sequence[BlockInfo]) -> str:
    """Join the blocks' names into one line, counting neighbours that have the same name."""
    names = [block.name for block in blocks]
    if len(names) > _MOST_BLOCKS_IN_FULL:
        names = [name.removesuffix(" 1×1") for name in names]
    counted_names = [(name, len(list(run))) for name, run in groupby(names)]
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in counted_names)


def _group_edits(edits: Mapping[int, Edit]) -> Iterator[list[int]]:
    """Yield the layer indices of the edits that make each change: one edit, or consecutive ones with one summary."""

    def change_key(index: int) -> str | int:
        summary = edits[index].summary
        return summary[1] if summary else index

    reported = [index for index, edit in edits.items() if edit.becomes or edit.summary]
    for _, indices in groupby(reported, change_key):
        yield list(indices)


def describe_changes(
    label: str,
    is_exact: bool,
    edits: Mapping[int, Edit],
    before: Sequence[tuple[BlockInfo, LayerOrigin]],
    after: Sequence[tuple[BlockInfo, LayerOrigin]],
) -> Iterator[Change]:
    """Describe the edits of one rewrite, as a change for each edit or for each run of edits with one summary.

    `before` has each layer before the edits, with its origin among the input's layers. `after` has each layer after
    them, with its origin among `before`.
    """
    old_blocks = [block for block, _ in before]
    input_numbers = [layer_origin.old_layers for _, layer_origin in before]
    for group in _group_edits(edits):
        touched = [layer for index in group for layer in edits[index].touched_layers(index)]
        numbers = sorted({number for layer in touched for number in input_numbers[layer]})
        if summary := edits[group[0]].summary:
            yield Change(label, is_exact, numbers, *summary)
            continue
        old = [old_blocks[layer] for layer in touched]
        new = [block for block, layer_origin in after if layer_origin.old_layers.start in touched]
        yield Change(
            option=label,
            exact=is_exact,
            layers=numbers,
            before=join_block_names(old),
            after=join_block_names(new),
            blocks_before=old,
            blocks_after=new,
        )
