"""Writing an OpenVINO .xml file, with its .bin and its yamls."""

from yolosurgery.backends import openvino
from yolosurgery.deploy.writers.base import Writer
from yolosurgery.deploy.writers.onnx import OnnxWriter
from yolosurgery.errors import InputError
from yolosurgery.options import ExportOptions
from yolosurgery.safety import dependencies, files


class OpenVinoWriter(OnnxWriter):
    """Has OpenVINO read the ONNX graph and save it. It turns an INT8 graph's Q/DQ operators into its own."""

    @classmethod
    def require_packages(cls, options: ExportOptions) -> None:
        quantiser = ["onnxruntime"] if options.int8 else []
        dependencies.require_extra("openvino", "onnx", "openvino", *quantiser)

    def save(self, serialised: bytes) -> None:
        try:
            model = openvino.read_onnx(serialised)
        except InputError as error:
            raise self.unsupported(f"that OpenVINO lacks ({error})", "Export to .onnx instead.") from error
        library = dependencies.import_openvino()
        library.save_model(model, files.to_utf8_path(self.path), compress_to_fp16=self.options.half)
        self.write_yamls()

    def _store_history(self, text: str) -> None:
        Writer._store_history(self, text)  # in the yamls, unlike ONNX
