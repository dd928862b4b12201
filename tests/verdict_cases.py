"""Right files and planted faults, for `benchmarks/verdicts.py` and for the slice of it that the tests run."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import onnx
import torch
from PIL import Image, ImageOps
from torch import nn
from torch.nn import functional

import yolosurgery
from tests import graphs, material
from tests.graphs import by_anchor, rows_of
from yolosurgery.backends.runner import ModelMetadata
from yolosurgery.commands.demo import seed_weights
from yolosurgery.data.images import InputFormat, load_image
from yolosurgery.data.probes import sample_photos
from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.onnx_writer import build_onnx_model
from yolosurgery.model.copies import eval_copy
from yolosurgery.model.network import Network
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.phases import PHASES
from yolosurgery.yamls.build import build

CROPS = material.SHARED / "crops"
# The checkpoint, the photos to calibrate on, and the labelled data if there is any.
MODELS = {
    "crops_n": ("crops_n", CROPS / "train" / "images", CROPS / "data.yaml"),
    "yolov5n": (material.YOLOV5N, material.COCO128 / "images", material.COCO128 / "data.yaml"),
    "yolov5s": (material.YOLOV5S, material.COCO128 / "images", material.COCO128 / "data.yaml"),
    "segmenter": ("crops_n", CROPS / "train" / "images", CROPS / "data.yaml"),
    "classifier": (material.CLASSIFIER, material.COCO128 / "images", None),
}


def photos(folder, count, size, crops=False):
    paths = random.Random(0).sample(sorted(folder.rglob("*.jpg")), count)
    return [load_image(path, InputFormat((size, size), 3, None, crops)).tensor for path in paths]


def segmenter(detector, images, steps):
    """`detector` with a mask branch that has learnt to draw the ellipse in each of the detector's own boxes."""
    *rows, head = detector.yaml["head"]
    model = seed_weights(build({**detector.yaml, "head": [*rows, [head[0], 1, "Segment", [*head[3], 32, 256]]]})).root
    model.names = detector.names
    old = eval_copy(detector)
    new = model.model[-1]
    model.model[:-1].load_state_dict(old.model[:-1].state_dict())
    new.anchors = old.model[-1].anchors
    seen = []
    columns = old.model[-1].no
    old.model[-1].register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    predictions = [old(image)[0][0] for image in images]
    optimizer = torch.optim.Adam([*new.proto.parameters(), *new.m.parameters()], 3e-3)
    size = images[0].shape[2]
    pixels = (torch.cartesian_prod(*[torch.arange(size // 4)] * 2).flip(1) + 0.5) * 4
    for step in range(steps):
        new.proto.train()
        features = seen[step % len(images)]
        found = predictions[step % len(images)]
        best = found[:, 4].topk(32).indices
        coefficients = rows_of([by_anchor(conv(x)) for conv, x in zip(new.m, features, strict=True)])[0, best, columns:]
        away = (pixels - found[best, None, :2]) / found[best, None, 2:4] * 2
        logits = coefficients @ new.proto(features[0])[0].flatten(1)
        is_in_box = away.abs().amax(2) < 1.2
        optimizer.zero_grad()
        functional.binary_cross_entropy_with_logits(
            logits[is_in_box], (away.norm(dim=2) < 1)[is_in_box] * 1.0
        ).backward()
        optimizer.step()
    for conv, trained in zip(new.m, old.model[-1].m, strict=True):
        for name in ("weight", "bias"):
            getattr(conv, name).data.unflatten(0, (3, -1))[:, :columns] = getattr(trained, name).unflatten(0, (3, -1))
    return model.eval().half()


@dataclass(frozen=True)
class Case:
    """One way to make B. With nothing set, it is a right export, decoded in floats."""

    name: str
    size: str = ""  # within its kind of fault
    weights: Callable | None = None  # changes the model
    levels: Callable | None = None  # changes each (batch, anchors, height, width, columns) of logits
    decoding: Callable = lambda level, anchors: {}  # gives other arguments for decoding one level
    rows: Callable | None = None  # changes the decoded rows
    prototypes: Callable | None = None
    ending: Callable | None = None  # from the raw heads to the outputs, in place of decoding
    metadata: tuple = ("stride", "names")
    tasks: tuple = ("detect", "segment")
    options: dict = field(default_factory=dict)  # for static quantisation
    shows_in_map: bool = True  # whether `verify --data` measures what it costs
    free_size: bool = False  # whether the graph declares that it takes any image size
    in_other_formats: bool = True  # whether benchmarks/formats.py converts it


class Bench:
    """One model, and the files made from it."""

    def __init__(self, name, folder, size=320, mask_steps=600):
        checkpoint, images, self.data = MODELS[name]
        self.folder = folder
        self.size = 224 if name == "classifier" else size
        self.path = material.checkpoint_path(checkpoint)
        if name == "segmenter":
            model = segmenter(yolosurgery.load(self.path).model, photos(images, min(64, mask_steps), size), mask_steps)
            self.path = folder / "segmenter.pt"
            yolosurgery.save({"epoch": -1, "model": model, "optimizer": None}, self.path)
        model = yolosurgery.load(self.path).model
        self.metadata = ModelMetadata.from_network(Network(model))
        self.calibration = [
            Network(model).normalise_input(image) for image in photos(images, 16, self.size, name == "classifier")
        ]
        self.body = functools.lru_cache(8)(self._body)

    def _body(self, weights, precision, options=()):
        """The graph up to the raw heads."""
        model = yolosurgery.load(self.path).model.float()
        path = self.folder / "body.onnx"
        if precision != "fp32":
            onnx.save(self.body(weights, "fp32"), path)
            calibration = self.calibration if precision == "int8 static" else None
            return graphs.quantised(path, self.folder / "int8.onnx", calibration, **dict(options))
        with torch.no_grad():
            weights and weights(model)
        return build_onnx_model(
            Network(model), ExportConfig((self.size, self.size), raw=self.metadata.task != "classify")
        )

    def _ending(self, case, outputs):
        if self.metadata.task == "classify":
            outputs = [case.levels(outputs[0], self.metadata)] if case.levels else outputs
            return case.ending(outputs) if case.ending else outputs
        maps, prototypes = (outputs[:-1], outputs[-1:]) if self.metadata.masks else (outputs, [])
        prototypes = [case.prototypes(part) if case.prototypes else part for part in prototypes]
        if case.levels:
            maps = [case.levels(by_anchor(raw), self.metadata).permute(0, 1, 4, 2, 3).flatten(1, 2) for raw in maps]
        if case.ending:
            return [*case.ending(maps, self.metadata), *prototypes]
        levels = []
        for level, (raw, stride) in enumerate(zip(maps, self.metadata.strides, strict=True)):
            arguments = {"anchors": self.metadata.anchors[level], **case.decoding(level, self.metadata.anchors)}
            levels.append(graphs.decoded_level(raw, stride, masks=self.metadata.masks, **arguments))
        return [case.rows(rows_of(levels)) if case.rows else rows_of(levels), *prototypes]

    def file(self, case, precision):
        options = tuple(case.options.items()) if precision == "int8 static" else ()
        body = self.body(case.weights, precision, options) if "int8" in precision else self.body(case.weights, "fp32")
        model = graphs.with_metadata(graphs.with_ending(body, functools.partial(self._ending, case)), case.metadata)
        model = graphs.halved(model) if precision == "fp16" else model
        onnx.save(graphs.with_free_size(model) if case.free_size else model, self.folder / "b.onnx")
        return self.folder / "b.onnx"

    def square_photos(self):
        paths = [self.folder / f"square_{photo.name}" for photo in sample_photos()]
        for photo, path in zip(sample_photos(), paths, strict=True):
            ImageOps.fit(Image.open(photo), (self.size, self.size)).save(path)
        return paths

    def verdict(self, case, precision, **options):
        """The report, or the sentence that says why there is no verdict."""
        if case.free_size:  # on square images, a constant grid happens to be right
            options = {"imgsz": self.size, "images": self.square_photos(), **options}
        try:
            return yolosurgery.verify(self.path, self.file(case, precision), **options)
        except yolosurgery.UndecidedError as doubt:
            return str(doubt)


def stem_weight(model):
    return next(model.model[0].parameters())


def bgr(model):
    weight = stem_weight(model)
    weight.copy_(weight.unflatten(1, (-1, 3)).flip(2).flatten(1, 2))


def swapped_phases(model):
    weight = stem_weight(model)
    phases = weight.chunk(4, 1) if weight.shape[1] == 12 else [weight[..., dy::2, dx::2] for dy, dx in PHASES]
    first = phases[1].clone()
    second = phases[2].clone()
    phases[1].copy_(second), phases[2].copy_(first)


def setting(kind, **values):
    return lambda model: [vars(part).update(values) for part in model.modules() if isinstance(part, kind)]


def activation(kind, layers=slice(None)):
    return lambda model: [setattr(conv, "act", kind()) for conv in list(conv_blocks(model.model[layers]))]


def dead_channels(layer, share):
    def plant(model):
        norm = model.model[layer].cv3.bn
        norm.weight[: round(share * len(norm.weight))] = norm.bias[: round(share * len(norm.weight))] = 0

    return plant


def noisy_weights(share):
    def plant(model):
        generator = torch.Generator().manual_seed(0)
        for conv in conv_blocks(model):
            conv.conv.weight.mul_(1 + share * torch.randn(conv.conv.weight.shape, generator=generator))

    return plant


def columns(scale=1.0, shift=0.0, part=slice(None)):
    """Scales and shifts some of the last axis."""

    def change(values, metadata=None):
        scales = torch.ones(int(values.shape[-1]))
        shifts = torch.zeros(int(values.shape[-1]))
        scales[part] = scale
        shifts[part] = shift
        return values * scales + shifts

    return change


def reordered(reorder):
    """`reorder` takes the list of class columns, and the list of mask columns, and gives them as one list."""

    def change(values, metadata):
        start = 0 if metadata.task == "classify" else 5
        width = int(values.shape[-1])
        classes = list(range(start, width - metadata.masks))
        masks = list(range(width - metadata.masks, width))
        # As slices, since pnnx mistranslates a Gather.
        return torch.cat([values[..., n : n + 1] for n in (*range(start), *reorder(classes, masks))], -1)

    return change


def shifted_classes(classes, masks):
    first = len(classes) * 3 // 8
    return [*classes[:first], *classes[first + 1 :], classes[first], *masks]


def raw(maps, metadata):
    return maps


def sigmoid_heads(maps, metadata):
    if not metadata.masks:
        return [level.sigmoid() for level in maps]
    split = (by_anchor(level).split([5 + metadata.classes, metadata.masks], 4) for level in maps)
    return [p.permute(0, 1, 4, 2, 3).flatten(1, 2) for boxes, masks in split for p in (boxes.sigmoid(), masks)]


def apart(maps, metadata):
    widths = [4, 1 + metadata.classes, *([metadata.masks] if metadata.masks else [])]
    return [part.permute(0, 1, 4, 2, 3).flatten(1, 2) for level in maps for part in by_anchor(level).split(widths, 4)]


def decoded_and_raw(maps, metadata, spoil=torch.clone):
    return [decoded_rows(maps, metadata), *(spoil(by_anchor(m)) for m in maps)]


def decoded_rows(maps, metadata):
    each = zip(maps, metadata.strides, metadata.anchors, strict=True)
    return rows_of([graphs.decoded_level(*level, metadata.masks) for level in each])


def anchor_rows(maps, metadata):
    return [by_anchor(level).flatten(2, 3) for level in maps]


def top_100(maps, metadata):
    rows = decoded_rows(maps, metadata)
    return [rows[:, rows[0, :, 4].topk(100).indices]]


def capped_classes(levels, metadata):
    """No sample photo shows either of the last two classes, whose scores end at 0.24."""
    ceilings = torch.full((int(levels.shape[-1]),), 1e3)
    ceilings[3 + metadata.classes : 5 + metadata.classes] = torch.logit(torch.tensor(0.24))
    return torch.minimum(levels, ceilings)


EVERY_TASK = ("detect", "segment", "classify")
OURS = ("stride", "names", "strides", "anchors", "masks")
RIGHT = [
    Case("decoded", tasks=EVERY_TASK),
    Case("raw heads", ending=raw, metadata=(*OURS, "values")),
    Case("raw heads, coarsest first, no metadata", ending=lambda maps, metadata: maps[::-1], metadata=()),
    Case("raw heads after a Sigmoid", ending=sigmoid_heads),
    Case("box and score apart", ending=apart),
    Case("channels last", ending=lambda maps, metadata: [level.permute(0, 2, 3, 1) for level in maps]),
    Case("no grid", ending=lambda maps, metadata: [rows_of(map(by_anchor, maps)).sigmoid()], tasks=("detect",)),
    Case("decoded, with the raw maps", ending=decoded_and_raw),
    Case("softmax", ending=lambda outputs: [outputs[0].softmax(1)], tasks=("classify",)),
    Case("anchors × cells × columns", ending=anchor_rows, in_other_formats=False),
    Case("raw heads of any size", ending=raw, free_size=True, in_other_formats=False),
]
# A right file that holds only some of the candidates, and has no NMS to say which. It must get no verdict.
REDUCED = [Case("top 100", ending=top_100, tasks=("detect",))]


def ladder(name, make, sizes, unit="", **settings):
    """Faults of one kind, the smallest first. `make` gives each one's fields."""
    return [Case(name, f"{size:g}{unit}", **make(size), **settings) for size in sizes]


def other_anchors(factor, only=None):
    return {"decoding": lambda level, anchors: {"anchors": anchors[level] * (factor if only in (None, level) else 1)}}


def in_weights(name, plant, tasks=EVERY_TASK):
    return Case(name, weights=plant, tasks=tasks)


DETECTORS = ("detect", "segment")
FAULTS = [
    *ladder("every box moved", lambda px: {"rows": columns(shift=px, part=slice(2))}, (0.25, 0.5, 2, 10), " px"),
    *ladder("anchors too large", lambda share: other_anchors(1 + share / 100), (1, 2, 4, 10), "%"),
    *ladder("one level's anchors too large", lambda share: other_anchors(1 + share / 100, 2), (2, 5, 10), "%"),
    *ladder("centres scaled", lambda share: {"rows": columns(1 + share / 100, part=slice(2))}, (0.2, 0.5, 2), "%"),
    Case("no half-cell offset on two levels", decoding=lambda level, anchors: {"offset": 0.0 if level else -0.5}),
    Case("YOLOv3's centres", decoding=lambda level, anchors: {"offset": 0.0, "reach": 1.0}),
    Case("grid transposed", decoding=lambda level, anchors: {"transposed_grid": True}),
    Case("a free size with a constant grid", free_size=True, shows_in_map=False, in_other_formats=False),
    Case("anchors of the wrong level", decoding=lambda level, anchors: {"anchors": anchors[2 - level]}),
    Case("levels against the metadata", ending=lambda maps, metadata: maps[::-1], metadata=OURS, shows_in_map=False),
    Case("a Sigmoid against the metadata", ending=sigmoid_heads, metadata=(*OURS, "values"), shows_in_map=False),
    Case("a Sigmoid twice", ending=lambda maps, metadata: [level.sigmoid().sigmoid() for level in maps]),
    Case("a Sigmoid on one level only", ending=lambda maps, metadata: [maps[0].sigmoid(), *maps[1:]]),
    Case(
        "wrong raw maps beside right rows",
        ending=functools.partial(decoded_and_raw, spoil=columns(shift=0.3, part=slice(2, 4))),
        shows_in_map=False,
    ),
    *ladder("objectness lowered", lambda by: {"levels": columns(shift=-by, part=4)}, (0.1, 0.25, 1), " logits"),
    Case("classes shifted by one", levels=reordered(shifted_classes), tasks=EVERY_TASK),
    Case("two classes swapped", levels=reordered(lambda c, m: [*c[:-2], c[-1], c[-2], *m]), tasks=EVERY_TASK),
    Case("one class silent", levels=lambda x, metadata: columns(0, -12, -1 - metadata.masks)(x), tasks=EVERY_TASK),
    Case("two unseen classes capped at 0.24", levels=capped_classes, shows_in_map=False, in_other_formats=False),
    Case("prototypes reversed", prototypes=lambda p: p.flip(1), tasks=("segment",), shows_in_map=False),
    Case("prototypes transposed", prototypes=lambda p: p.transpose(2, 3), tasks=("segment",), shows_in_map=False),
    Case("prototypes moved by one", prototypes=lambda p: p.roll(1, 3), tasks=("segment",), shows_in_map=False),
    Case(
        "two coefficients swapped",
        levels=reordered(lambda c, m: [*c, m[1], m[0], *m[2:]]),
        tasks=("segment",),
        shows_in_map=False,
    ),
    in_weights("BGR for RGB", bgr),
    in_weights("a missing /255", lambda model: stem_weight(model).mul_(255)),
    in_weights("swapped Focus phases", swapped_phases),
    in_weights("wrong BatchNorm eps", setting(nn.BatchNorm2d, eps=1e-5)),
    in_weights("Hardswish for SiLU", activation(nn.Hardswish)),
    in_weights("ReLU in one layer", activation(nn.ReLU, slice(7, 8))),
    in_weights("bilinear upsampling", setting(nn.Upsample, mode="bilinear"), DETECTORS),
    in_weights("3×3 pools in SPP", setting(nn.MaxPool2d, kernel_size=3, padding=1), DETECTORS),
    in_weights("one shortcut dropped", lambda model: setattr(model.model[6].m[1], "add", False)),
    in_weights("one channel in the neck off by 5%", lambda m: m.model[20].cv3.conv.weight[7].mul_(1.05), DETECTORS),
    *ladder(
        "dead channels in a layer", lambda n: {"weights": dead_channels(6, n / 100)}, (2, 5, 15), "%", tasks=EVERY_TASK
    ),
    *ladder(
        "noise in every weight", lambda n: {"weights": noisy_weights(n / 100)}, (1, 3, 6, 12), "%", tasks=EVERY_TASK
    ),
]
BY_NAME = {f"{case.name} {case.size}".strip(): case for case in (*RIGHT, *REDUCED, *FAULTS)}
# Its objectness ends at 0.62, which only images of what it finds would show.
CAPPED = Case("", levels=lambda raw, _: torch.cat([raw[..., :4], raw[..., 4:5].clamp(max=0.5), raw[..., 5:]], -1))
