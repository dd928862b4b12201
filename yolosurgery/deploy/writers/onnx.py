"""Writing an .onnx file."""

from collections.abc import Iterable

from torch import Tensor

from yolosurgery.backends.graph_history import onnx_entry
from yolosurgery.deploy import onnx_nms
from yolosurgery.deploy.onnx_quantiser import Quantiser
from yolosurgery.deploy.onnx_writer import set_metadata
from yolosurgery.deploy.tensorrt_quantiser import TensorRtQuantiser
from yolosurgery.deploy.writers.base import LayerFilter, Writer
from yolosurgery.options import ExportOptions
from yolosurgery.results import NmsSettings
from yolosurgery.safety import dependencies


class OnnxWriter(Writer):
    """Writes the traced graph as it is, or with Q/DQ operators for INT8."""

    requantises_quickly = True

    @classmethod
    def require_packages(cls, options: ExportOptions) -> None:
        dependencies.require_extra("onnx", "onnx", "onnxruntime")

    def save(self, serialised: bytes) -> None:
        """Write the file for a serialised ONNX graph."""
        self.path.write_bytes(serialised)

    def write(self) -> None:
        self._without_nms = self.model.SerializeToString()
        self.save(self._without_nms)

    def calibrate(self, images: Iterable[Tensor]) -> None:
        self.write()
        preprocess = self.open().preprocess
        quantiser = TensorRtQuantiser if self.options.for_ == "tensorrt" else Quantiser
        self._quantiser = quantiser(self.model, map(preprocess, images), preprocess(self.full_range_image()))

    @property
    def quantisable_layers(self) -> list[int]:
        return self._quantiser.quantisable_layers

    def write_int8(self, takes_layer: LayerFilter) -> None:
        self._without_nms = self._quantiser.quantise(takes_layer)
        self.save(self._without_nms)

    def _store_history(self, text: str) -> None:
        with open(self.path, "ab") as stream:
            stream.write(onnx_entry(text))

    def _write_with_nms(self, settings: NmsSettings) -> None:
        model = dependencies.import_onnx().load_model_from_string(self._without_nms)
        has_fixed_shapes = self.options.for_ == "tensorrt"  # its TopK takes at most 3,840, and so cannot select them
        onnx_nms.add_nms(model, self.model, self.network, settings, has_fixed_shapes)
        set_metadata(model, self.network, self.config)
        self.save(model.SerializeToString())
