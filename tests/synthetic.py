"""Synthetic detectors and evidence, for testing the judge's checks with no trained model and no files."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from torch.nn import functional

from tests import endings
from yolosurgery.backends.runner import ModelMetadata, Output, Runner
from yolosurgery.parity.decoding.pairing import match_outputs
from yolosurgery.parity.decoding.prediction import DetectionLevel, Prediction
from yolosurgery.parity.evidence import ConversionEvidence, VerificationEvidence
from yolosurgery.parity.metrics.detections import ComparedImage
from yolosurgery.parity.nms_evidence import NmsEvidence
from yolosurgery.parity.tolerances import PROFILES
from yolosurgery.results import Accuracy, ClassAccuracy, DetectionCounts, ImageResult, MapComparison, ModelInfo

NAMES = ["cat", "dog", "bird"]
STRIDES = [8.0, 16.0]
ANCHORS = torch.tensor([[[10.0, 13], [16, 30]], [[30, 61], [62, 45]]])
SIZE = 64
COLUMNS = 5 + len(NAMES)  # x, y, width, height, objectness, and a score for each class
MASKS = 4


def images(seed=0):
    return torch.rand(1, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(seed))


def levels(height=SIZE, width=SIZE):
    return [DetectionLevel(stride, 2, int(height // stride), int(width // stride)) for stride in STRIDES]


def logits_of(batch, columns=COLUMNS):
    """Return (batch, candidates, columns) of logits: a fixed random projection of each cell's pixels."""
    generator = torch.Generator().manual_seed(0)
    rows = []
    for stride in map(int, STRIDES):
        weight = torch.randn(2 * columns, 3, stride, stride, generator=generator) * 2 / stride
        raw = functional.conv2d(batch - 0.5, weight, stride=stride)
        rows.append(raw.unflatten(1, (2, columns)).permute(0, 1, 3, 4, 2).flatten(1, 3))
    return torch.cat(rows, 1)


def decode(logits, height=SIZE, width=SIZE):
    """Return rows as YOLOv5 decodes them. Any mask coefficients stay as they are."""
    grid = levels(height, width)
    cells = torch.cat([level.cell_indices() for level in grid])
    strides = torch.cat([torch.full((level.candidates, 1), level.stride) for level in grid])
    cell_counts = torch.tensor([level.height * level.width for level in grid for _ in range(2)])
    anchors = ANCHORS.flatten(0, 1).repeat_interleave(cell_counts, 0)
    scores = logits[..., :COLUMNS].sigmoid()
    centres = (2 * scores[..., :2] - 0.5 + cells) * strides
    sizes = (2 * scores[..., 2:4]) ** 2 * anchors
    return torch.cat([centres, sizes, scores[..., 4:], logits[..., COLUMNS:]], 2)


def prediction(logits):
    rows = decode(logits)
    return Prediction(boxes=rows[..., :4], objectness=rows[..., 4:5], classes=rows[..., 5:], levels=levels())


def noise(like, deviation, seed=0):
    return deviation * torch.randn(like.shape, generator=torch.Generator().manual_seed(seed))


def shift(column, amount):
    """Return a function that adds `amount` to one column of logits."""
    return lambda logits: logits + amount * functional.one_hot(torch.tensor(column), logits.shape[-1])


def _unchanged(tensor):
    return tensor


class Detector(Runner):
    """Stands for an exported graph. Each of its hooks plants a fault at one stage."""

    def __init__(
        self,
        precision="fp32",
        on_images=_unchanged,
        on_logits=_unchanged,
        on_rows=_unchanged,
        on_masks=None,
        **metadata,
    ):
        self.info = ModelInfo("synthetic.onnx", None, "onnx", precision, "")
        defaults = ModelMetadata(3, "detect", NAMES, len(NAMES), STRIDES, max(STRIDES), ANCHORS, fixed_batch=1)
        if on_masks:
            defaults = replace(defaults, task="segment", masks=MASKS)
        self.metadata = replace(defaults, **metadata)
        self._on_images = on_images
        self._on_logits = on_logits
        self._on_rows = on_rows
        self._on_masks = on_masks

    def run(self, images, with_layers=False):
        logits = self._on_logits(logits_of(self._on_images(images), COLUMNS + self.metadata.masks))
        arrays = {"rows": self._on_rows(decode(logits, *images.shape[2:]))}
        if self._on_masks:
            arrays["prototypes"] = self._on_masks(functional.avg_pool2d(images, 4)[:, [0, 1, 2, 0]])
        return Output(arrays)

    def run_saturated(self, images):
        return Output({"rows": decode(self._on_logits(torch.full_like(logits_of(images), 20)), *images.shape[2:])})


def _measured(evidence_class, a, b, inputs):
    batches = [images(seed) for seed in range(inputs)]
    pair = match_outputs(a, b, batches[0], [a.run(batches[0]), b.run(batches[0])], None)
    evidence = evidence_class(PROFILES[b.info.precision], pair, batches)
    for batch in batches:
        evidence.add(batch, a.run(batch), b.run(batch))
    return evidence


def verification(b=None, a=None, inputs=2, **measurements):
    """Return the evidence of `verify` on two detectors. `measurements` replace its attributes, cached ones too."""
    evidence = _measured(VerificationEvidence, a or Detector(), b or Detector(), inputs)
    vars(evidence).update({"images": inputs, **measurements})
    return evidence


def after_nms(precision="fp32", on_logits=_unchanged, inputs=2, settings=None, fixed_batch=1, **measurements):
    """Return the evidence of `verify` on a B that ends in NMS with these `settings`, of which none is stated."""

    def suppress(rows):
        return torch.cat([endings.padded_rows(image[None], **(settings or {}))[0] for image in rows])

    b = Detector(precision, on_logits=on_logits, on_rows=suppress, fixed_batch=fixed_batch, has_nms=True)
    b.declares_shapes = True
    evidence = _measured(NmsEvidence, Detector(), b, inputs)
    result = ImageResult("photo.jpg", DetectionCounts(), 0.0)
    evidence.detections.add(ComparedImage(result, SimpleNamespace(tensor=images()), None))
    vars(evidence).update({"images": inputs, **measurements})
    return evidence


def conversion(b=None, a=None, **measurements):
    """Return the evidence of `convert`, as `verification` does."""
    evidence = _measured(ConversionEvidence, a or Detector(), b or Detector(), inputs=2)
    vars(evidence).update(measurements)
    return evidence


def class_accuracy(name, instances, a, b):
    change = MapComparison(a, b, b - a)
    return ClassAccuracy(name, instances, change, change)


def accuracy(a=0.8, b=0.8, limit=0.02, classes=None):
    """Return a measured mAP, which by default is the same for every class."""
    classes = classes or [class_accuracy(name, 5, a, b) for name in NAMES]
    return Accuracy(class_accuracy("all", 15, a, b), classes, limit)
