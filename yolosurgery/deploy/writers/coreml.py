"""Writing a Core ML .mlpackage."""

import io
import shutil
import sys
from collections.abc import Iterable
from contextlib import redirect_stderr
from typing import Any

import numpy as np
from torch import Tensor

from yolosurgery.backends.coreml import add_metadata
from yolosurgery.deploy import coreml_nms
from yolosurgery.deploy.coreml_builder import MilBuilder
from yolosurgery.deploy.translation import UnsupportedOperator, translate
from yolosurgery.deploy.writers.base import LayerFilter, Writer
from yolosurgery.errors import RequestError, format_count
from yolosurgery.model import history
from yolosurgery.options import ExportOptions
from yolosurgery.results import NmsSettings
from yolosurgery.safety import dependencies

_INPUT_NAME = "image"  # as YOLOv5's detect.py feeds it
_INT8_MAX = 127


class _Int8WeightBuilder(MilBuilder):
    """Stores the weights of some layers' convolutions in 8 bits, with a scale for each filter."""

    def __init__(self, mb: Any, takes_layer: LayerFilter) -> None:
        super().__init__(mb)
        self._takes_layer = takes_layer

    def conv(self, x: Any, weight: np.ndarray, *arguments: Any) -> Any:
        if not self._takes_layer(self.layer):
            return super().conv(x, weight, *arguments)
        scale = (np.abs(weight).max((1, 2, 3)) / _INT8_MAX).clip(min=np.finfo(np.float32).tiny)
        stored = np.round(weight / scale[:, None, None, None]).astype(np.int8)
        dequantised = self._add(
            "constexpr_affine_dequantize", quantized_data=stored, scale=scale, zero_point=np.int8(0), axis=0
        )
        return super().conv(x, dequantised, *arguments)


class CoreMlWriter(Writer):
    """Builds an ML program that takes an image. As in YOLOv5's own export, INT8 covers only the weights."""

    _takes_layer: LayerFilter | None = None  # the layers that were last written in INT8

    @classmethod
    def require_packages(cls, options: ExportOptions) -> None:
        if sys.platform == "win32":
            raise RequestError("coremltools cannot write an .mlpackage on Windows. Export on Linux, WSL or macOS.")
        dependencies.require_extra("coreml", "onnx", "coremltools")

    def _image_type(self, ct: Any) -> Any:
        if self.channels not in (1, 3):
            raise RequestError(
                f"A Core ML image is gray or has three colours, and this model takes "
                f"{format_count(self.channels, 'channel')}. Export to .onnx instead."
            )
        colours = "G" if self.channels == 1 else "BGR" if "bgr" in self.config.pixels else "RGB"
        shape = (1, self.channels, *self.config.size)
        return ct.ImageType(_INPUT_NAME, shape=shape, scale=1 / 255, color_layout=ct.colorlayout(colours))

    def _write_package(self) -> None:
        ct = dependencies.import_coremltools()
        mb = ct.converters.mil.Builder
        image_type = self._image_type(ct)
        builder = _Int8WeightBuilder(mb, self._takes_layer) if self._takes_layer else MilBuilder(mb)
        target = ct.target.iOS16 if self._takes_layer else ct.target.iOS15  # the first with compressed weights

        def main(image: Any) -> list[Any]:
            outputs = translate(self.model, builder, image)
            if self.config.nms:
                outputs = coreml_nms.make_nms_inputs(mb, outputs["output0"], self.config.size)
            return [mb.identity(x=value, name=name) for name, value in outputs.items()]

        try:
            program = mb.program([mb.TensorSpec((1, self.channels, *self.config.size))], opset_version=target)(main)
        except UnsupportedOperator as operator:
            route = "coremltools converts more operators from a traced model, as YOLOv5's export.py has it do."
            raise self.unsupported(operator, route) from operator
        shutil.rmtree(self.path, ignore_errors=True)
        with redirect_stderr(io.StringIO()):  # its progress bars
            package = ct.convert(
                program,
                inputs=[image_type],
                minimum_deployment_target=target,
                compute_precision=ct.precision.FLOAT16 if self.options.half else ct.precision.FLOAT32,
                skip_model_load=True,
                package_dir=str(self.path.with_name(f"unlabelled{self.path.suffix.lower()}")),
            )
        model = package
        if self.config.nms:
            model = coreml_nms.make_pipeline(package, self.network.names, self.config.nms)
        model.user_defined_metadata.update(self.raw_metadata)
        model.save(str(self.path))
        for scratch in {package.package_path, model.package_path}:
            shutil.rmtree(scratch)

    def write(self) -> None:
        self._write_package()

    def calibrate(self, images: Iterable[Tensor]) -> None:
        """Do nothing, since the activations stay in floats."""

    def write_int8(self, takes_layer: LayerFilter) -> None:
        self._takes_layer = takes_layer
        self._write_package()

    def _store_history(self, text: str) -> None:
        add_metadata(self.path, history.KEY, text)

    def _write_with_nms(self, settings: NmsSettings) -> None:
        self._write_package()
