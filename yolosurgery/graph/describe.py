"""Short descriptions of layers, for reports."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from yolosurgery.graph.cost import parameters
from yolosurgery.graph.edit import Edit
from yolosurgery.graph.splice import LayerOrigin
from yolosurgery.model.network import Network
from yolosurgery.nn.block import class_name, members
from yolosurgery.nn.stock import stacked, stock_kind
from yolosurgery.results import BlockInfo, Change


def block_infos(network: Network) -> list[BlockInfo]:
    infos, unsized = [], network.unsized_layers()
    for index, (layer, (inputs, output)) in enumerate(zip(network.layers, network.widths(), strict=True)):
        first, *repeats = members(layer)
        name = kind(first).label() if (kind := stock_kind(first)) else class_name(first)
        name += f" ×{len(repeats) + 1}" if repeats else ""
        infos.append(BlockInfo(name, stacked(*inputs), output, None if index in unsized else parameters(layer)))
    return infos


def in_a_line(blocks: Sequence[BlockInfo]) -> str:
    names = [block.name if len(blocks) < 3 else block.name.removesuffix(" 1×1") for block in blocks]
    runs = [(name, len(list(run))) for name, run in groupby(names)]
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in runs)


def changes(
    label: str,
    is_exact: bool,
    edits: Mapping[int, Edit],
    before: Sequence[tuple[BlockInfo, LayerOrigin]],
    after: Sequence[tuple[BlockInfo, LayerOrigin]],
) -> Iterator[Change]:
    """One for each edit, or for each run of edits with one summary. `after`'s places are among `before`."""
    shown = [(index, edit) for index, edit in edits.items() if edit.becomes or edit.summary]
    for _, run in groupby(shown, lambda item: item[1].summary[1] if item[1].summary else item[0]):
        alike = list(run)
        indices = [n for index, edit in alike for n in (*range(index, index + edit.replaces), *edit.readers)]
        numbers = sorted({number for index in indices for number in before[index][1].origin})
        old, new = [before[n][0] for n in indices], [info for info, place in after if place.origin.start in indices]
        if summary := alike[0][1].summary:
            yield Change(label, is_exact, numbers, *summary)
        else:
            yield Change(label, is_exact, numbers, in_a_line(old), in_a_line(new), old, new)
