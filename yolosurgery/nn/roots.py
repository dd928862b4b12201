"""The root modules, which hold a model's layers and run them in turn."""

from typing import Any

from torch import Tensor

from yolosurgery.nn.block import ADAPTER_MODULE, YOLO_MODULES
from yolosurgery.nn.stock import Stock, is_a

IMAGENET_MEAN_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # the mean and the standard deviation of R, G and B

_YOLOV5_ROOT_NAMES = ("Model", "DetectionModel", "SegmentationModel", "ClassificationModel")


def normalise_imagenet(images: Tensor) -> Tensor:
    """Normalise (batch, 3, height, width) RGB images in 0..1, as YOLOv5 does for its classifiers."""
    mean, std = (images.new_tensor(values).view(1, 3, 1, 1) for values in IMAGENET_MEAN_STD)
    return (images - mean) / std


class Model(Stock):
    """The root of any YOLOv5 model, under each name that it has had."""

    parts = {"model": is_a("Sequential"), "save": lambda value: isinstance(value, list)}
    is_root = True
    has_row = False

    save: list[int]

    @classmethod
    def class_paths(cls) -> list[tuple[str, str]]:
        in_yolov5 = [(module, name) for module in YOLO_MODULES for name in _YOLOV5_ROOT_NAMES]
        adapters = [(ADAPTER_MODULE, "AnchorDetectionModel"), (ADAPTER_MODULE, "AnchorSegmentationModel")]
        return [*in_yolov5, ("ultralytics.nn.tasks", "DetectionModel"), *adapters]

    def width(self, x: Any) -> None:
        return None

    def forward(self, x: Any) -> Any:
        """Run each layer on the outputs that its `f` names, keeping only those that `save` lists."""
        saved_outputs: list[Any] = []
        for layer in self.model:
            if isinstance(layer.f, int):
                x = x if layer.f == -1 else saved_outputs[layer.f]
            else:
                x = [x if source == -1 else saved_outputs[source] for source in layer.f]
            x = layer(x)
            saved_outputs.append(x if layer.i in self.save else None)
        return x


class NormalisingClassifier(Model):
    """The root of a classifier that was written for ultralytics. It normalises its images itself."""

    @classmethod
    def class_paths(cls) -> list[tuple[str, str]]:
        return [(ADAPTER_MODULE, cls.name)]

    def forward(self, x: Tensor) -> Any:
        return super().forward(normalise_imagenet(x))
