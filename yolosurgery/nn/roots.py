"""The classes that hold a model's layers."""

from typing import Any

from torch import Tensor

from yolosurgery.nn.block import ADAPTERS, YOLO
from yolosurgery.nn.stock import Stock, a

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # the mean and the deviation of each colour


def imagenet_normalised(images: Tensor) -> Tensor:
    """What YOLOv5's classifiers are fed, from RGB in 0..1."""
    mean, deviation = (images.new_tensor(values).view(1, 3, 1, 1) for values in IMAGENET)
    return (images - mean) / deviation


class Model(Stock):
    parts, is_root, has_row = {"model": a("Sequential"), "save": lambda value: isinstance(value, list)}, True, False

    @classmethod
    def paths(cls) -> list[tuple[str, str]]:
        own = [(home, f"{task}Model") for home in YOLO for task in ("", "Detection", "Segmentation", "Classification")]
        adapted = [(ADAPTERS, "AnchorDetectionModel"), (ADAPTERS, "AnchorSegmentationModel")]
        return [*own, ("ultralytics.nn.tasks", "DetectionModel"), *adapted]

    def width(self, x: Any) -> None:
        return None

    def forward(self, x: Any) -> Any:
        """Feeds each layer from its `f`, and keeps only the outputs that `save` lists."""
        kept: list[Any] = []
        for layer in self.model:
            if isinstance(layer.f, int):
                x = x if layer.f == -1 else kept[layer.f]
            else:
                x = [x if source == -1 else kept[source] for source in layer.f]
            x = layer(x)
            kept.append(x if layer.i in self.save else None)
        return x


class NormalisingClassifier(Model):
    @classmethod
    def paths(cls) -> list[tuple[str, str]]:
        return [(ADAPTERS, cls.name)]

    def forward(self, x: Tensor) -> Any:
        return super().forward(imagenet_normalised(x))
