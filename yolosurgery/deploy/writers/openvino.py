"""Writing an OpenVINO .xml file, with its .bin and YOLOv5's yaml."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from yolosurgery.backends import openvino
from yolosurgery.backends.graph_runner import find_last_convs
from yolosurgery.backends.onnx_graph import layer_in_path
from yolosurgery.deploy.writers.base import LayerFilter, Writer
from yolosurgery.errors import InputError
from yolosurgery.options import ExportOptions
from yolosurgery.safety import dependencies, files


@contextmanager
def _quiet(nncf: Any) -> Iterator[None]:
    """Hide NNCF's log and its progress bars."""
    from rich import get_console

    logger = logging.getLogger(nncf.__name__)
    console = get_console()
    previous = logger.level, console.quiet
    logger.setLevel(logging.ERROR)
    console.quiet = True
    try:
        yield
    finally:
        logger.setLevel(previous[0])
        console.quiet = previous[1]


def _after_last_convs(model: Any) -> set[str]:
    """Return the names of the operators that no convolution depends on, such as the box decoding."""
    nodes = [openvino.to_node(operator) for operator in model.get_ordered_ops()]
    reached = {conv.output[0] for conv in find_last_convs(nodes)}
    last_convs = set(reached)
    for node in nodes:
        if not reached.isdisjoint(node.input):
            reached.update(node.output)
    return reached - last_convs


class OpenVinoWriter(Writer):
    """Has OpenVINO read the ONNX graph and save it. NNCF quantises it."""

    @classmethod
    def require_packages(cls, options: ExportOptions) -> None:
        dependencies.require_extra("openvino", "onnx", "openvino", *["nncf"] * options.int8)

    def _read(self) -> Any:
        try:
            return openvino.read_onnx(self.model.SerializeToString())
        except InputError as error:
            raise self.unsupported(f"that OpenVINO lacks ({error})", "Export to .onnx instead.") from error

    def _save(self, model: Any) -> None:
        library = dependencies.import_openvino()
        library.save_model(model, files.to_utf8_path(self.path), compress_to_fp16=self.options.half)
        self.write_yaml()

    def write(self) -> None:
        self._save(self._read())

    def calibrate(self, images: Iterable[Tensor]) -> None:
        self.write()
        runner = self.open()
        self._preprocess = runner.preprocess
        self._images = [(image * 255).round().byte() for image in images]  # NNCF reads them more than once

    def write_int8(self, takes_layer: LayerFilter) -> None:
        nncf = dependencies.import_nncf()
        model = self._read()
        in_floats = _after_last_convs(model)
        for operator in model.get_ordered_ops():
            name = operator.get_friendly_name()
            if operator.get_name() in in_floats or not takes_layer(layer_in_path(name)):
                in_floats.add(name)
        names = [operator.get_friendly_name() for operator in model.get_ordered_ops()]
        settings = nncf.AdvancedQuantizationParameters(
            # Weights take 7 bits, since x86 processors without VNNI overflow on 8 and give a wrong model with
            # no warning.
            overflow_fix=nncf.OverflowFix.ENABLE
        )
        with _quiet(nncf):
            quantised = nncf.quantize(
                model,
                nncf.Dataset(self._images, lambda image: self._preprocess(image / 255)),
                preset=nncf.QuantizationPreset.MIXED,
                subset_size=len(self._images),
                ignored_scope=nncf.IgnoredScope(names=[name for name in names if name in in_floats], validate=False),
                advanced_parameters=settings,
            )
        self._save(quantised)
