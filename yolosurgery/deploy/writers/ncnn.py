"""Writing an ncnn .param file, with its .bin and a yaml."""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from yolosurgery.backends import ncnn_files
from yolosurgery.backends.repo.transport import run_program
from yolosurgery.deploy.writers.base import Writer
from yolosurgery.errors import RequestError, format_names
from yolosurgery.options import ExportOptions
from yolosurgery.safety import dependencies

_INSTEAD = "Export to .onnx instead, or replace that block."


def _pnnx_program() -> Path:
    """Return the converter inside the pnnx package. Its Python launcher would import torch for nothing."""
    spec = find_spec("pnnx")
    assert spec and spec.origin
    return Path(spec.origin).with_name("pnnx.exe" if sys.platform == "win32" else "pnnx")


class NcnnWriter(Writer):
    """Has pnnx, which is ncnn's own converter, translate the ONNX graph."""

    @classmethod
    def require_packages(cls, options: ExportOptions) -> None:
        dependencies.require_extra("ncnn", "onnx", "ncnn", "pnnx")

    def write(self) -> None:
        assert self.destination.weights
        # pnnx writes half a dozen files beside its input, and takes only plain names for them.
        with TemporaryDirectory(prefix="yolosurgery-") as scratch:
            Path(scratch, "model.onnx").write_bytes(self.model.SerializeToString())
            command = [str(_pnnx_program()), "model.onnx", f"fp16={int(self.options.half)}"]
            result = run_program(command, cwd=scratch)
            graph = Path(scratch, "model.ncnn.param")
            if result.returncode or not graph.exists():
                reason = (result.stderr.decode(errors="replace").strip().splitlines() or ["it crashed"])[-1]
                raise RequestError(f"pnnx cannot convert this model for ncnn ({reason}). {_INSTEAD}")
            # It exits with 0 even if it had to leave some operators under their names in torch or ONNX.
            layer_types = dict.fromkeys(layer.layer_type for layer in ncnn_files.read_layers(graph))
            if untranslated := [name for name in layer_types if not name.isidentifier()]:
                raise self.unsupported(f"{format_names(untranslated)}, which pnnx cannot translate", _INSTEAD)
            shutil.move(graph, self.path)
            shutil.move(graph.with_suffix(".bin"), self.staging.path_for(self.destination.weights))
        self.write_yamls(imgsz=list(self.config.size))  # the format records no size
