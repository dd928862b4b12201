"""Writing an .rknn file."""

import json
import shutil
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import cached_property

import numpy as np
from torch import Tensor

from yolosurgery.backends.graph_runner import GraphRunner
from yolosurgery.backends.preprocessing import ImageInput
from yolosurgery.backends.rknn import RknnSimulator, RknnToolkit
from yolosurgery.deploy.preprocessing import input_normalisation
from yolosurgery.deploy.writers.base import LayerFilter, Writer
from yolosurgery.options import ExportOptions
from yolosurgery.results import Precision, TensorInfo
from yolosurgery.safety import dependencies

_MAX_CUSTOM_STRING = 1023  # characters; the toolkit refuses more


def _to_custom_string(metadata: Mapping[str, str]) -> str:
    """Return the metadata as JSON, without as many of its longest entries as it takes to fit. OUT.json has them all."""
    kept = dict(metadata)
    while len(text := json.dumps(kept)) > _MAX_CUSTOM_STRING:
        del kept[max(kept, key=lambda key: len(kept[key]))]
    return text


class RknnWriter(Writer):
    """Has rknn-toolkit2 compile the ONNX graph. The compiled model takes bytes with their channels last."""

    @classmethod
    def require_packages(cls, options: ExportOptions) -> None:
        dependencies.require_extra("rknn", "onnx")
        with closing(RknnToolkit(options.toolchain_python)) as toolkit:
            toolkit.check(str(options.chip))

    @cached_property
    def _toolkit(self) -> RknnToolkit:
        return RknnToolkit(self.options.toolchain_python)

    @cached_property
    def _input(self) -> ImageInput:
        tensor = TensorInfo("images", [self.config.batch, *self.config.size, self.channels], "uint8")
        return ImageInput.from_inputs([tensor], self.config.pixels.with_words("nhwc"))

    def _build(self, calibration_list: str | None) -> None:
        folder = self._toolkit.folder
        (folder / "model.onnx").write_bytes(self.model.SerializeToString())
        mean, std = input_normalisation(self.network, self.config)
        settings = {"target_platform": self.options.chip, "mean_values": [mean], "std_values": [std]}
        self._toolkit.build({**settings, "custom_string": _to_custom_string(self.raw_metadata)}, calibration_list)
        shutil.copyfile(folder / "model.rknn", self.path)
        self.write_yamls()
        self._precision: Precision = "int8" if calibration_list else "fp16"

    def write(self) -> None:
        self._build(calibration_list=None)

    def calibrate(self, images: Iterable[Tensor]) -> None:
        """Save the images as arrays with channels first. Unlike image files, those can hold a batch and any colours."""
        names = []
        for number, image in enumerate(images):
            batch = self._input.to_array(image.expand(self.config.batch, -1, -1, -1))
            names.append(f"{number}.npy")
            np.save(self._toolkit.folder / names[-1], np.ascontiguousarray(batch.transpose(0, 3, 1, 2)))
        (self._toolkit.folder / "list.txt").write_text("\n".join(names), encoding="ascii")

    def write_int8(self, takes_layer: LayerFilter) -> None:
        self._build("list.txt")

    def open(self) -> GraphRunner:
        output_names = [output.name for output in self.model.graph.output]
        runner = RknnSimulator(self._toolkit, self._input, output_names, self.network.head.task, self.raw_metadata)
        runner.describe(self.path, self._precision, self.destination.graph)
        return runner

    def close(self) -> None:
        if "_toolkit" in vars(self):
            self._toolkit.close()
