"""Run rknn-toolkit2 in an environment of its own, and its simulator as a runner."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from yolosurgery.backends import rknn_worker
from yolosurgery.backends.graph_runner import GraphRunner, InferenceResult
from yolosurgery.backends.preprocessing import ImageInput
from yolosurgery.backends.repo.transport import ChildEnded, ChildProcess
from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.results import Precision, Task, TensorInfo
from yolosurgery.safety.files import PathLike


def _environment(scratch: Path) -> dict[str, str]:
    """Keep the toolkit's temporary files in `scratch`, and its ONNX Runtime from reporting usage."""
    return {**os.environ, "TMPDIR": str(scratch), "PYTHONDONTWRITEBYTECODE": "1", "ORT_DISABLE_TELEMETRY": "1"}


class RknnToolkit:
    """A process that has rknn-toolkit2 imported. Its files are in `folder`, which `close` removes."""

    def __init__(self, python: PathLike | None) -> None:
        """Start the process under `python`, or else under our own interpreter."""
        executable = shutil.which(str(python or sys.executable))
        if executable is None:
            raise RequestError(
                f"{flag('--toolchain-python', python)} is not a program. Name the interpreter of the environment that "
                "has rknn-toolkit2."
            )
        self._python = executable
        # Without -I, the script's own folder would come first on the path, and this file would pass for the toolkit.
        self._child = ChildProcess([executable, "-I", rknn_worker.__file__], _environment)
        self.folder = self._child.folder
        self._child.send(str(self.folder))

    def _call(self, action: str, method: str, argument: Any) -> Any:
        """Call a method of the worker's session. `action` completes "rknn-toolkit2 cannot ..." in an error."""
        self._child.send((method, argument))
        try:
            status, result = self._child.receive(timeout=None)
        except ChildEnded as ended:
            status, result = "error", str(ended)
        if status == "missing":
            raise RequestError(
                f"{self._python} cannot import rknn-toolkit2 ({result}). It needs an environment of its own: run "
                '`python -m venv rknn-env` and `rknn-env/bin/pip install rknn-toolkit2 "setuptools<80"`, and pass '
                f"{flag('--toolchain-python', 'rknn-env/bin/python')}."
            )
        if status == "error":
            raise RequestError(f"rknn-toolkit2 cannot {action} ({result[:400]}).")
        return result

    def check(self, chip: str) -> None:
        """Raise RequestError unless the toolkit is installed, and knows this chip."""
        self._call(f"compile for {flag('--chip', chip)}", "configure", {"target_platform": chip})

    def build(self, settings: Mapping[str, Any], calibration_list: str | None) -> None:
        """Compile model.onnx to model.rknn in `folder`, and start the simulator. `settings` go to `RKNN.config`."""
        self._call("take these settings", "configure", dict(settings))
        self._call("compile this model", "build", calibration_list)

    def simulate(self, batch: np.ndarray) -> list[np.ndarray]:
        """Run the compiled model in the simulator, and return its dequantised outputs."""
        outputs = self._call("simulate this model", "simulate", (str(batch.dtype), batch.shape, batch.tobytes()))
        return [np.frombuffer(content, dtype).reshape(shape) for dtype, shape, content in outputs]

    def close(self) -> None:
        """End the process."""
        self._child.close()


class RknnSimulator(GraphRunner):
    """The model that a toolkit has just built. The simulator cannot load an .rknn file, so only `export` has one."""

    runtime = "RKNN's simulator"

    def __init__(
        self,
        toolkit: RknnToolkit,
        image_input: ImageInput,
        names: Sequence[str],
        task: Task,
        raw_metadata: dict[str, str],
    ) -> None:
        """`names` are those of the outputs."""
        self._toolkit = toolkit
        self.outputs = [TensorInfo(name, [], "float32") for name in names]
        self.operators = {}
        self._set_input_and_metadata(image_input, "classify" if task == "classify" else "detect", raw_metadata)

    def describe(self, path: Path, precision: Precision, display_path: Path) -> None:
        """Record the file that the toolkit wrote for this model."""
        self._finish_opening(path, "rknn", precision, display_path)

    def infer(self, batch: np.ndarray) -> InferenceResult:
        return {
            output.name: array for output, array in zip(self.outputs, self._toolkit.simulate(batch), strict=True)
        }, {}
