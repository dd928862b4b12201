"""Mutations of small files of our own making. Each must end in success or in one of our own errors."""

import copy
import io
import json
import pickletools
import random
import shutil
import zipfile

import numpy as np
import torch
import yaml
from torch.nn.utils import prune

import yolosurgery
from tests import tiny
from yolosurgery.checkpoint import pickler
from yolosurgery.checkpoint.container import unpickle_file
from yolosurgery.checkpoint.saved_optimizer import PARAM_GROUP_LAYOUTS, group_parameters
from yolosurgery.data.dataset import Dataset
from yolosurgery.model import history
from yolosurgery.model.copies import clone
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn import family
from yolosurgery.nn.standin import stand_in_class
from yolosurgery.options import ConvertOptions
from yolosurgery.yamls import text

ODD = [
    None,
    True,
    -1,
    0,
    1,
    2,
    7,
    255,
    10**6,
    -(10**9),
    0.5,
    1e30,
    float("nan"),
    "",
    "x",
    "nc",
    "Conv",
    "Detect",
    "\x1b[2J",
]
ODD += [[], [0], [-1, -1], [[1]], {}, {"a": 1}, [None, "x"]]
ODD_TENSORS = [
    torch.zeros(0),
    torch.tensor(1.0),
    torch.ones(3),
    torch.ones(2, 2, dtype=torch.long),
    torch.ones(16) / 0,
    (),
    (0, 0),
]
TOKENS = [
    *(bytes([byte]) for byte in b"[]{},:-#&*!|>'\"\n\t%@?0\xff\x00"),
    b"<<: ",
    b"!!set ",
    b"!!int ",
    b"2001-13-45",
    b"&a ",
    b"*a",
]
REQUESTS = [
    {"stem": "conv"},
    {"c3": "full"},
    {"stem": "conv2-3", "spp": "pool3", "upsample": "deconv"},
    {"classes": [1]},
]
REQUESTS += [
    {"target": "v5.0"},
    {"strip": True, "rename_class": {"#0": "x"}},
    {"target": "ultralytics", "strip": True},
    {"act": "relu", "c3": "full-fresh", "allow_lossy": True},
    {"strip": True, "add_classes": "x", "strides": 8, "channels": 1},
]
DATA = b"path: .\ntrain: images\nval: [images]\nnc: 2\nnames:\n  0: cat\n  1: dog\n"


def mutate_bytes(content, rng, tokens=None):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(content) + 1)
        length = rng.choice([0, 1, 1, 1, 4, 40, len(content)])
        start = rng.randrange(len(content) + 1)
        filling = rng.choice(
            [rng.randbytes(min(length, 40)), b"", content[start : start + length % 100], *(tokens or ())]
        )
        content[at : at + length] = filling
    return bytes(content)


def containers(value, found):
    value = vars(value) if isinstance(value, torch.nn.Module) else value
    if isinstance(value, dict | list) and value and not any(value is seen for seen in found):
        found.append(value)
        for item in value.values() if isinstance(value, dict) else value:
            containers(item, found)
    return found


def mutate_values(root, rng, odd):
    container = rng.choice(containers(root, []))
    keys = list(container) if isinstance(container, dict) else range(len(container))
    key = rng.choice([key for key in keys if "hook" not in str(key)] or keys)
    if rng.random() < 0.15:
        del container[key]
    else:
        container[key] = copy.deepcopy(rng.choice(odd)) if rng.random() < 0.85 else container[rng.choice(keys)]
    return root


class Fuzzer:
    def __init__(self, folder):
        self.folder = folder
        self.model = tiny.model(replace={3: [-1, 1, "C3", [16]]}).half()
        self.files = []
        for legacy in (False, True):
            pickler.write(self.checkpoint(), folder / "seed.pt", legacy)
            self.files.append((folder / "seed.pt").read_bytes())
        with zipfile.ZipFile(io.BytesIO(self.files[0])) as archive:
            self.entries = {name: archive.read(name) for name in archive.namelist()}
        pickled = self.entries["archive/data.pkl"]
        starts = [position for _, _, position in pickletools.genops(pickled)]
        self.opcodes = [pickled[start:end] for start, end in zip(starts, [*starts[1:], len(pickled)], strict=True)]

    def unusual(self, rng):
        """What else the reader accepts: other activations, masks, a fork's values, and wrappers."""
        model = clone(self.model).float()
        model.yaml = copy.deepcopy(model.yaml)
        own = stand_in_class("utils.activations", rng.choice(["SiLU", "Mish", "FReLU", "AconC"]))
        parts = {"FReLU": {"conv": torch.nn.Conv2d(16, 16, 3, 1, 1, groups=16), "bn": torch.nn.BatchNorm2d(16)}}
        parts["AconC"] = {name: torch.nn.Parameter(torch.ones(1, 16, 1, 1)) for name in ("p1", "p2", "beta")}
        model.model[1].act = family.new_module(own, **parts.get(own.__name__, {}))
        model.model[2].act = rng.choice(
            [torch.nn.GELU, torch.nn.PReLU, torch.nn.RReLU, torch.nn.Softplus, torch.nn.Softmax2d]
        )()
        with torch.no_grad():
            prune.l1_unstructured(model.model[2].conv, "weight", 0.5)
        if rng.random() < 0.3:
            tiny.make_foreign(model.model[4], "Attention")
            vars(model.model[4]).update(table=np.ones((2, 2)), part=slice(1, 2), gate=torch.tanh)
        for name in rng.choice([[], ["DetectMultiBackend", "AutoShape"], ["DataParallel"], ["Ensemble"]]):
            model = family.new_module(stand_in_class("models.common", name), model=model, names=["a", "b", "c"])
            vars(model).update({"cuda": False, "self": model} if name == "DetectMultiBackend" else {})
        return model if rng.random() < 0.5 else {"model": model}

    def write_repacked(self, path, rng):
        """Zipped again or unzipped, with one entry lost, spoiled or doubled."""
        entries = dict(self.entries)
        name = rng.choice(list(self.entries))
        spoiled = rng.choice([None, mutate_bytes(entries[name], rng), entries[name]])
        del entries[name]
        entries.update({} if spoiled is None else {rng.choice([name, name, f"copy/{name}"]): spoiled})
        if is_folder := rng.random() < 0.5:
            shutil.rmtree(path.with_name("unzipped.pt"), ignore_errors=True)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            prefix = rng.choice(["", "a/", "a/b/"])
            for name, content in entries.items():
                archive.writestr(prefix + name.removeprefix("archive/"), content)
        if is_folder:
            shutil.unpack_archive(path, path.with_name("unzipped.pt"), "zip")
        return path.with_name("unzipped.pt") if is_folder else path

    def checkpoint(self):
        model = clone(self.model)
        model.yaml = copy.deepcopy(model.yaml)
        groups = group_parameters(Network(model), PARAM_GROUP_LAYOUTS["bias first"])
        numbers = iter(range(1000))
        optimizer = {"param_groups": [{"lr": 0.1, "params": [next(numbers) for _ in group]} for group in groups]}
        optimizer["state"] = {0: {"momentum_buffer": groups[0][0].detach().float()}}
        return {"epoch": 1, "model": model, "optimizer": optimizer, "opt": {"freeze": [2], "imgsz": 64}}

    def with_damaged_history(self, rng):
        checkpoint = self.checkpoint()
        options = ConvertOptions("a.pt", "b.pt", stem="conv", classes=["cat"], rename_class={"cat": "lynx"})
        steps = history.with_verdict(history.add_step([], "convert", ["0" * 64], options), "PASS")
        history.record(Weights(Network(checkpoint["model"])), history.join([steps, steps]))
        stored = vars(checkpoint["model"])
        if rng.random() < 0.7:
            stored[history.KEY] = json.dumps(mutate_values(json.loads(stored[history.KEY]), rng, ODD))
        else:
            stored[history.KEY] = mutate_bytes(stored[history.KEY].encode(), rng, TOKENS).decode("latin-1")
        return checkpoint

    def write_case(self, rng):
        kinds = ["container", "pickle", "opcodes", "values", "values", "text", "rows", "rows", "data"]
        kind = rng.choice([*kinds, "unusual", "unusual", "unusual pickle", "repacked", "state dict", "history"])
        path = self.folder / {"text": "case.yaml", "rows": "case.yaml", "data": "data.yaml"}.get(kind, "case.pt")
        if kind == "state dict":
            pickler.write(
                mutate_values({"model": dict(self.model.state_dict())}, rng, ODD + ODD_TENSORS),
                path := path.with_stem("bare"),
                False,
            )
            return path
        if kind == "repacked":
            return self.write_repacked(path, rng)
        if kind == "unusual":
            pickler.write(mutate_values(self.unusual(rng), rng, ODD + ODD_TENSORS), path, legacy=False)
        elif kind == "unusual pickle":
            pickler.write(self.unusual(rng), path, legacy=False)
            with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as source, zipfile.ZipFile(path, "w") as archive:
                for name in source.namelist():
                    archive.writestr(
                        name, mutate_bytes(source.read(name), rng) if name.endswith(".pkl") else source.read(name)
                    )
        elif kind == "history":
            pickler.write(self.with_damaged_history(rng), path, legacy=False)
        elif kind == "container":
            path.write_bytes(mutate_bytes(rng.choice(self.files), rng))
        elif kind in ("pickle", "opcodes"):
            opcodes = list(self.opcodes)
            opcodes[rng.randrange(len(opcodes))] = rng.choice(opcodes)
            pickled = b"".join(opcodes) if kind == "opcodes" else mutate_bytes(b"".join(self.opcodes), rng)
            with zipfile.ZipFile(path, "w") as archive:
                for name, content in {**self.entries, "archive/data.pkl": pickled}.items():
                    archive.writestr(name, content)
        elif kind == "values":
            pickler.write(mutate_values(self.checkpoint(), rng, ODD + ODD_TENSORS), path, legacy=False)
        elif kind == "rows":
            path.write_text(yaml.safe_dump(mutate_values(copy.deepcopy(tiny.config()), rng, ODD)))
        else:
            path.write_bytes(mutate_bytes(DATA if kind == "data" else text.render(tiny.config()).encode(), rng, TOKENS))
        return path

    def use(self, path, rng):
        out = self.folder / "out.pt"
        chance = rng.random()
        if path.stem == "bare" or (chance < 0.05 and path.suffix == ".pt"):
            return yolosurgery.convert(
                path, out, force=True, cfg=tiny.config(replace={3: [-1, 1, "C3", [16]]}), allow_lossy=True
            )
        if chance < 0.25 and path.suffix == ".yaml":
            return yolosurgery.convert(self.folder / "seed.pt", out, force=True, cfg=path, allow_lossy=True)
        if chance < 0.1:
            return yolosurgery.merge(path, self.folder / "seed.pt", out, force=True, shared_classes="separate")
        if chance < 0.5:
            return yolosurgery.inspect(path)
        out = out.with_suffix(".yaml" if chance < 0.55 else path.suffix)
        return yolosurgery.convert(path, out, force=True, **rng.choice(REQUESTS))

    def run(self, seed):
        """Gives "ok" or the name of our error. Any other exception is a bug, and is raised."""
        rng = random.Random(seed)
        path = self.write_case(rng)
        try:
            if path.name == "data.yaml":
                Dataset.read(path)
                return "ok"
            report = self.use(path, rng)
        except yolosurgery.YolosurgeryError as error:
            return type(error).__name__
        assert "\x1b" not in str(report)
        assert report.to_json()
        return "ok"


class UltralyticsFuzzer(Fuzzer):
    """Mutates the head, the root and the yaml of a file for ultralytics, from which the reader restores YOLOv5's."""

    def __init__(self, folder):
        super().__init__(folder)
        self.stored = []
        for model in (self.model, tiny.segmenter()):
            yolosurgery.save(model, folder / "plain.pt", force=True)
            yolosurgery.convert(folder / "plain.pt", folder / "stored.pt", target="ultralytics", force=True)
            self.stored.append(unpickle_file(folder / "stored.pt").content["model"])

    def write_case(self, rng):
        model = clone(rng.choice(self.stored))
        model.yaml = copy.deepcopy(model.yaml)
        mutate_values(rng.choice([model.model[-1], model.model[-1], model.yaml, model]), rng, ODD + ODD_TENSORS)
        pickler.write({"model": model}, self.folder / "case.pt", legacy=False)
        return self.folder / "case.pt"
