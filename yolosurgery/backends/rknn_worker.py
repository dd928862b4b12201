"""The script that runs rknn-toolkit2 for `rknn.RknnToolkit`.

The toolkit needs old versions of numpy and onnx, so this is started by another environment's Python, and stands alone.
Each request names a method of `_Session`. Each answer is ("ok", its result) or ("error", the reason).
"""

import os
import runpy
import socket
from typing import Any, Dict, List, Optional, Tuple

# The two environments' numpy versions cannot read each other's pickles, so an array is its dtype, shape and bytes.
Array = Tuple[str, Tuple[int, ...], bytes]


def _no_network(*arguments: Any, **options: Any) -> Any:
    raise OSError("yolosurgery lets a converter open no connection")


def _check_status(status: int, step: str) -> None:
    if status != 0:
        raise RuntimeError(f"its {step} gave status {status}")


class _Session:
    """One model in the toolkit, whose files are in the current folder."""

    def configure(self, settings: Dict[str, Any]) -> None:
        from rknn.api import RKNN

        self._rknn = RKNN()
        _check_status(self._rknn.config(**settings), "config")

    def build(self, calibration_list: Optional[str]) -> None:
        _check_status(self._rknn.load_onnx("model.onnx"), "load_onnx")
        _check_status(self._rknn.build(do_quantization=bool(calibration_list), dataset=calibration_list), "build")
        _check_status(self._rknn.export_rknn("model.rknn"), "export_rknn")
        _check_status(self._rknn.init_runtime(), "init_runtime")  # with no target, that is the simulator

    def simulate(self, batch: Array) -> List[Array]:
        import numpy

        dtype, shape, content = batch
        outputs = self._rknn.inference([numpy.frombuffer(content, dtype).reshape(shape)], data_format="nhwc")
        return [(str(output.dtype), output.shape, output.tobytes()) for output in outputs]


def main() -> None:
    """Answer requests until the parent closes the pipe."""
    parent = runpy.run_path(os.path.join(os.path.dirname(__file__), "repo", "worker.py"))["Parent"]()
    socket.getaddrinfo = socket.create_connection = _no_network
    os.chdir(parent.receive())  # the toolkit leaves files in the current folder
    session = _Session()
    while True:
        try:
            method, argument = parent.receive()
        except EOFError:
            return
        try:
            parent.send(("ok", getattr(session, method)(argument)))
        except ImportError as error:
            parent.send(("missing", str(error)))
        except Exception as error:  # the toolkit's errors share no useful base class
            parent.send(("error", (str(error).strip().splitlines() or [type(error).__name__])[-1]))


if __name__ == "__main__":
    main()
