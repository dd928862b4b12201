"""What deployment toolchains commonly reject, and the option that removes it."""

from collections.abc import Callable, Sequence

from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.nn.activations import SILU
from yolosurgery.nn.block import Block, class_name, pair
from yolosurgery.nn.convs import Focus
from yolosurgery.nn.stock import kind_of
from yolosurgery.nn.torch_layers import Conv2d
from yolosurgery.results import Obstacle, RewriteStatus
from yolosurgery.rewrites.small_pools import has_large_pool
from yolosurgery.rewrites.upsample import has_upsample


def _has(name: str) -> Callable[[Block], bool]:
    return lambda layer: name in map(class_name, layer.modules())


def _has_even_kernel(layer: Block) -> bool:
    return any(side % 2 == 0 for part in layer.modules() if kind_of(part) is Conv2d for side in pair(part.kernel_size))


_OBSTACLES: tuple[tuple[str, Callable[[Block], bool], str], ...] = (
    ("strided Slice", _has(Focus.name), "--stem conv"),
    ("even kernel", _has_even_kernel, "--stem conv7"),
    ("pool above 3×3", has_large_pool, "--spp pool3"),
    ("Resize", has_upsample, "--upsample deconv"),
    ("SiLU", _has(SILU.name), "--act relu"),
    ("5-D reshape", lambda layer: Head(layer).stores_anchors, "export --raw-heads"),
)


def obstacles(network: Network, statuses: Sequence[RewriteStatus]) -> list[Obstacle]:
    reach = {status.option: status.layers if status.status == "applies" else [] for status in statuses}
    reach["export --raw-heads"] = [] if network.unknown_parts() else [len(network.layers) - 1]
    found = []
    for construct, is_in, option in _OBSTACLES:
        layers = [index for index, layer in enumerate(network.layers) if is_in(layer)]
        remedy = f"{option} --recover PHOTOS" if option.startswith("--act") else option
        removable = [index for index in layers if index in reach[option]]
        stuck = [index for index in layers if index not in reach[option]]
        found += [Obstacle(construct, where, how) for where, how in ((removable, remedy), (stuck, "none")) if where]
    return found
