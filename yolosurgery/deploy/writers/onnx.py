"""Writing an .onnx file."""

from collections.abc import Iterable

from torch import Tensor

from yolosurgery.deploy.onnx_quantiser import Quantiser
from yolosurgery.deploy.writers.base import LayerFilter, Writer
from yolosurgery.options import ExportOptions
from yolosurgery.safety import dependencies


class OnnxWriter(Writer):
    """Writes the traced graph as it is, or with the Q/DQ operators of ONNX Runtime's quantiser."""

    requantises_quickly = True

    @classmethod
    def require_packages(cls, options: ExportOptions) -> None:
        dependencies.require_extra("onnx", "onnx", "onnxruntime")

    def save(self, serialised: bytes) -> None:
        """Write the file for a serialised ONNX graph."""
        self.path.write_bytes(serialised)

    def write(self) -> None:
        self.save(self.model.SerializeToString())

    def calibrate(self, images: Iterable[Tensor]) -> None:
        self.write()
        preprocess = self.open().preprocess
        self._quantiser = Quantiser(self.model, map(preprocess, images), preprocess(self.full_range_image()))

    @property
    def quantisable_layers(self) -> list[int]:
        return self._quantiser.quantisable_layers

    def write_int8(self, takes_layer: LayerFilter) -> None:
        self.save(self._quantiser.quantise(takes_layer))
