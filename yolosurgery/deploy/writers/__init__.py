"""One writer for each file format.

Each converts the traced ONNX graph, and opens the result in that format's runtime.
"""

from yolosurgery.deploy.writers.base import Writer
from yolosurgery.deploy.writers.coreml import CoreMlWriter
from yolosurgery.deploy.writers.litert import LiteRtWriter
from yolosurgery.deploy.writers.ncnn import NcnnWriter
from yolosurgery.deploy.writers.onnx import OnnxWriter
from yolosurgery.deploy.writers.openvino import OpenVinoWriter
from yolosurgery.deploy.writers.rknn import RknnWriter
from yolosurgery.results import Format

WRITERS: dict[Format, type[Writer]] = {
    "onnx": OnnxWriter,
    "tflite": LiteRtWriter,
    "openvino": OpenVinoWriter,
    "ncnn": NcnnWriter,
    "coreml": CoreMlWriter,
    "rknn": RknnWriter,
}
