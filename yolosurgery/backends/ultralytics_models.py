"""The classes of a YOLOv5 model for ultralytics while it is in memory (see `checkpoint/ultralytics_form.py`).

The files that 0.1.0 and 0.2.0 wrote name them, so their paths and state are a stored format: keep them. They are never
constructed.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from ultralytics.nn import tasks
from ultralytics.nn.modules import Detect

from yolosurgery.errors import RequestError
from yolosurgery.nn import heads, roots, yolo_activations

_KEYS_READ_FOR_TRAINING = ("backbone", "head", "nc")


def _refuse_training(*args: Any) -> NoReturn:
    raise RequestError(
        "ultralytics cannot train this file, which yolosurgery 0.2.0 or earlier wrote. Run `yolosurgery convert "
        "this.pt new.pt --target ultralytics`, and train new.pt."
    )


class _ReadOnlyYaml(dict[str, Any]):
    """A model's yaml that refuses to be used for rebuilding the model.

    ultralytics reads settings with `get`, and indexes the rows only when it rebuilds a model to train it.
    """

    def __getitem__(self, key: str) -> Any:
        if key in _KEYS_READ_FOR_TRAINING:
            _refuse_training()
        return super().__getitem__(key)

    def __deepcopy__(self, memo: Any) -> "_ReadOnlyYaml":
        return _ReadOnlyYaml(self.items())


class _InferenceOnly:
    """A mixin for a root module, which makes ultralytics' trainer stop with a clear message."""

    init_criterion = _refuse_training

    @property
    def yaml(self) -> dict[str, Any]:
        """The stored yaml, with YOLOv5's `ch` also under ultralytics' name for it."""
        stored = vars(self).get("yaml", {})
        return _ReadOnlyYaml(stored, channels=stored.get("ch", 3))

    @yaml.setter
    def yaml(self, config: dict[str, Any]) -> None:
        vars(self)["yaml"] = config


def _boxes_to_xyxy(columns: Tensor) -> Tensor:
    """Turn the centre and size that start (batch, columns, candidates) into corners."""
    centre = columns[:, :2]
    half_size = columns[:, 2:4] / 2
    return torch.cat([centre - half_size, centre + half_size, columns[:, 4:]], 1)


class AnchorDetect(Detect):
    """YOLOv5's trained head, which gives ultralytics' layout: boxes, and then objectness × class score."""

    cv2 = None  # ultralytics looks here to tell whether there is a branch to fuse away

    @property
    def anchors(self) -> Any:
        """The trained anchors, which a class attribute of ultralytics' head would hide."""
        return self._buffers["anchors"]

    def forward(self, features: list[Tensor]) -> Any:
        output, maps = heads.AnchorDetect(self).forward(features)
        if self.xyxy:  # set by exports that build in NMS
            columns, *prototypes = output if isinstance(output, tuple) else (output,)
            columns = _boxes_to_xyxy(columns)
            output = (columns, *prototypes) if prototypes else columns
        return output if self.export else (output, maps)

    def fuse(self) -> None:
        """Do nothing: unlike ultralytics' head, this one has no training branch to drop."""


class FReLU(nn.Module):
    """YOLOv5's FReLU activation, which ultralytics lacks."""

    def forward(self, x: Tensor) -> Tensor:
        return yolo_activations.FReLU(self).forward(x)


class AconC(nn.Module):
    """YOLOv5's AconC activation, which ultralytics lacks."""

    def forward(self, x: Tensor) -> Tensor:
        return yolo_activations.AconC(self).forward(x)


class MetaAconC(nn.Module):
    """YOLOv5's MetaAconC activation, which ultralytics lacks."""

    def forward(self, x: Tensor) -> Tensor:
        return yolo_activations.MetaAconC(self).forward(x)


class AnchorDetectionModel(_InferenceOnly, tasks.DetectionModel):
    """A YOLOv5 detector that ultralytics can run, validate and export, but not train."""


class AnchorSegmentationModel(_InferenceOnly, tasks.SegmentationModel):
    """A YOLOv5 segmentation model that ultralytics can run, validate and export, but not train."""


class NormalisingClassifier(_InferenceOnly, tasks.ClassificationModel):
    """A YOLOv5 classifier that normalises its own input.

    ultralytics gives classifiers RGB in 0..1, and YOLOv5 trained them on ImageNet-normalised images.
    """

    def predict(self, images: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().predict(roots.normalise_imagenet(images), *args, **kwargs)
