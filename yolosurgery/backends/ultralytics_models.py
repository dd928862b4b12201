"""The classes that `--target ultralytics` files name. Their paths and state are a stored format: keep them.

They are only ever unpickled, never constructed.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from ultralytics.nn import tasks
from ultralytics.nn.modules import Detect

from yolosurgery.errors import RequestError
from yolosurgery.nn import heads, roots, yolo_activations


def _refuse_training(*arguments: Any) -> NoReturn:
    raise RequestError(
        "ultralytics cannot train this model: it is a YOLOv5 model that yolosurgery adapted, and ultralytics would "
        "rebuild it as a different one. Run `yolosurgery convert this.pt v5.pt --target v7.0`, train that with "
        "YOLOv5's train.py, and convert the result again."
    )


class _ReadOnlyYaml(dict[str, Any]):
    """ultralytics reads settings with `get`, and indexes the rows only when it rebuilds a model to train it."""

    def __getitem__(self, key: str) -> Any:
        return _refuse_training() if key in ("backbone", "head", "nc") else super().__getitem__(key)

    def __deepcopy__(self, memo: Any) -> "_ReadOnlyYaml":
        return _ReadOnlyYaml(self.items())


class _Adapted:
    init_criterion = _refuse_training

    @property
    def yaml(self) -> dict[str, Any]:
        stored = vars(self).get("yaml", {})
        return _ReadOnlyYaml(stored, channels=stored.get("ch", 3))


class AnchorDetect(Detect):
    """YOLOv5's trained head, emitting boxes and then objectness × class score."""

    cv2 = None  # ultralytics looks here to tell whether there is a branch to fuse away

    @property
    def anchors(self) -> Any:
        """The trained ones, which a class attribute of ultralytics' head would hide."""
        return self._buffers["anchors"]

    def forward(self, features: list[Tensor]) -> Any:
        output, maps = heads.AnchorDetect(self).forward(features)
        if self.xyxy:  # set by exports that build in NMS
            columns, *prototypes = output if isinstance(output, tuple) else (output,)
            centre, half = columns[:, :2], columns[:, 2:4] / 2
            columns = torch.cat([centre - half, centre + half, columns[:, 4:]], 1)
            output = (columns, *prototypes) if prototypes else columns
        return output if self.export else (output, maps)

    def fuse(self) -> None:
        """There is nothing to drop."""


class FReLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return yolo_activations.FReLU(self).forward(x)


class AconC(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return yolo_activations.AconC(self).forward(x)


class MetaAconC(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return yolo_activations.MetaAconC(self).forward(x)


class AnchorDetectionModel(_Adapted, tasks.DetectionModel):
    pass


class AnchorSegmentationModel(_Adapted, tasks.SegmentationModel):
    pass


class NormalisingClassifier(_Adapted, tasks.ClassificationModel):
    """ultralytics feeds classifiers RGB in 0..1, and YOLOv5 trained them on ImageNet-normalised input."""

    def predict(self, images: Tensor, *arguments: Any, **options: Any) -> Any:
        return super().predict(roots.imagenet_normalised(images), *arguments, **options)
