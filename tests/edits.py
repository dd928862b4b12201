"""The edits that users make to a model yaml, and a copy of a release with the block that they add most."""

import shutil
from copy import deepcopy

import yaml

from tests import stock

_SE = """
class SE(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.down, self.up = nn.Linear(width, width // 16, bias=False), nn.Linear(width // 16, width, bias=False)

    def forward(self, x):
        return x * self.up(self.down(x.mean((2, 3))).relu()).sigmoid()[..., None, None]


"""


def rows(config):
    return config["backbone"] + config["head"]


def inserted(config, at, *added):
    """Whatever read the layer before them reads the last of them."""
    every = deepcopy(rows(config))
    backbone = len(config["backbone"])

    def moved(source):
        return source + len(added) if source >= max(at - 1, 0) else source

    for row in every:
        row[0] = list(map(moved, row[0])) if isinstance(row[0], list) else moved(row[0])
    every[at:at], backbone = added, backbone + len(added) * (at <= backbone)
    return {**config, "backbone": every[:backbone], "head": every[backbone:]}


def with_rows(config, replaced, **settings):
    every = [replaced.get(n, deepcopy(row)) for n, row in enumerate(rows(config))]
    backbone = len(config["backbone"])
    return {**config, "backbone": every[:backbone], "head": every[backbone:], **settings}


def with_p2(config):
    """For the rows of v6.0's yolov5n to x: the neck goes up once more, to stride 4, and comes back."""
    up = [[-1, 1, "Conv", [128, 1, 1]], [-1, 1, "nn.Upsample", ["None", 2, "nearest"]], [[-1, 2], 1, "Concat", [1]]]
    down = [[-1, 1, "Conv", [128, 3, 2]], [[-1, 18], 1, "Concat", [1]], [-1, 3, "C3", [256, False]]]
    edited = inserted(config, 18, *up, [-1, 1, "C3", [128, False]], *down)
    edited["head"][-1][0].insert(0, 21)
    return {**edited, "anchors": [[5, 6, 8, 14, 15, 11], *config["anchors"]]}


def written(config, path):
    path.write_text(yaml.safe_dump(config))
    return path


def release_with_se(release, folder):
    """Gives what `tests.stock` takes for a release's name."""
    root = stock.root_of(release)
    copy = shutil.copytree(root, folder / "yolov5" if (root / "__init__.py").exists() else folder)
    source = (copy / "models" / "yolo.py").read_text()
    (copy / "models" / "yolo.py").write_text(source.replace("class Detect(", f"{_SE}class Detect(", 1))
    return folder
