"""Small seeded models of our own making, and comparison of checkpoints."""

import torch

import yolosurgery
from yolosurgery.checkpoint.equality import find_first_difference, is_identical_tensor
from yolosurgery.commands.demo import seed_weights
from yolosurgery.model import history
from yolosurgery.model.network import Network
from yolosurgery.nn import family
from yolosurgery.nn.convs import conv_blocks, fuse_conv_bn
from yolosurgery.nn.phases import STOCK_ORDER
from yolosurgery.nn.standin import stand_in_class
from yolosurgery.yamls.build import build

FOCUS = [-1, 1, "Focus", [16, 3]]
BODY = [
    [-1, 1, "Conv", [16, 3, 2]],
    [-1, 1, "Conv", [16, 3, 2]],
    [-1, 2, "C3", [16]],
    [-1, 1, "Conv", [32, 3, 2]],
    [-1, 1, "SPP", [32, [5, 9, 13]]],
]
HEAD = [
    [-1, 1, "nn.Upsample", ["None", 2, "nearest"]],
    [[-1, 3], 1, "Concat", [1]],
    [-1, 1, "C3", [16, False]],
    [[8, 5], 1, "Detect", ["nc", "anchors"]],
]


def config(stem=FOCUS, replace=None, **settings):
    """`replace` maps a row's number to another row."""
    rows = [(replace or {}).get(index, row) for index, row in enumerate([stem, *BODY, *HEAD])]
    anchors = [[10, 13, 16, 30], [30, 61, 62, 45]]
    defaults = {"nc": 3, "depth_multiple": 1.0, "width_multiple": 1.0, "anchors": anchors}
    return {**defaults, "backbone": rows[:6], "head": rows[6:], **settings}


def model(stem=FOCUS, replace=None, seed=0, **settings):
    network = seed_weights(build(config(stem, replace, **settings)), seed).root
    if network.nc == 3:
        network.names = ["cat", "dog", "bird"]
    return network


def segmenter():
    return model(replace={9: [[8, 5], 1, "Segment", ["nc", "anchors", 8, 16]]})


def anchor_free():
    """As the ultralytics package builds its own YOLOv5."""
    from ultralytics.nn.tasks import DetectionModel

    rows = config([-1, 1, "Conv", [16, 6, 2, 2]], {9: [[8, 5], 1, "Detect", ["nc"]]})
    del rows["anchors"]
    network = seed_weights(Network(DetectionModel(rows, verbose=False))).root
    network.model[-1].dfl.conv.weight.data = torch.arange(16.0).view(1, 16, 1, 1)
    return network


def fuse(network):
    for conv in list(conv_blocks(network)):
        conv.conv.weight, conv.conv.bias = (
            torch.nn.Parameter(part.float()) for part in fuse_conv_bn(conv.conv, conv.bn)
        )
        del conv.bn
        family.use_fused_forward(conv, "forward_fuse")
    return network


def make_foreign(block, name, module="models.common"):
    block.__class__ = stand_in_class(module, name)


def images(channels=3, size=(64, 96)):
    return torch.rand(1, channels, *size, generator=torch.Generator().manual_seed(1))


def tensors(path):
    """Every tensor of a checkpoint's models and optimizer, by name."""
    checkpoint = yolosurgery.load(path)
    found = {
        f"{label}.{k}": v
        for label, net in checkpoint.weights.labelled.items()
        for k, v in net.root.state_dict().items()
    }
    for number, state in (checkpoint.entries.get("optimizer") or {"state": {}})["state"].items():
        found.update({f"optimizer.{number}.{k}": v for k, v in state.items() if isinstance(v, torch.Tensor)})
    return found


def assert_same_tensors(first, second):
    a = tensors(first)
    b = tensors(second)
    assert a
    assert a.keys() == b.keys()
    assert [name for name in a if not is_identical_tensor(a[name], b[name])] == []


def assert_same_content(first, second):
    """Their histories may differ, since those name their sources."""
    contents = (yolosurgery.load(path).content for path in (first, second))
    assert find_first_difference(*contents, ignore=frozenset({history.KEY})) is None


def classes(path):
    return [type(layer).__name__ for layer in yolosurgery.load(path).model.model]


def restacked(weight, order):
    """A stock Focus's kernel, as a fork that stacks its phases in `order` would have learned it."""
    return order.space_to_depth(STOCK_ORDER.depth_to_space(weight))


def stem_of(path):
    weight = next(yolosurgery.load(path).model.parameters()).detach().float()
    return STOCK_ORDER.space_to_depth(weight) if weight.shape[-1] == 6 else weight
