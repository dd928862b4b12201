"""`launch.py ROOT SCRIPT [ARGUMENTS]`: run a script with one YOLOv5 release importable under today's libraries."""

import gc
import importlib.abc
import importlib.util
import os
import runpy
import shutil
import socket
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock


class PackageAlias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports `models.*` and `utils.*` as aliases of `yolov5.models.*` and `yolov5.utils.*`.

    The PyPI releases would load them as duplicates, and then never fuse.
    """

    def find_spec(self, name, path=None, target=None):
        is_aliased = name.split(".")[0] in ("models", "utils")
        return importlib.util.spec_from_loader(name, self) if is_aliased else None

    def exec_module(self, module):
        sys.modules[module.__name__] = importlib.import_module("yolov5." + module.__name__)


def no_network(*arguments, **options):
    raise OSError("the network is switched off for this test")


def isolate(config_folder):
    """Keep the release off the network, and its settings out of the home folder."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLOv5_AUTOINSTALL="false", MPLBACKEND="Agg")
    os.environ.update(YOLOV5_CONFIG_DIR=config_folder, YOLO_CONFIG_DIR=config_folder)
    socket.getaddrinfo = socket.create_connection = no_network
    warnings.simplefilter("ignore")
    sys.dont_write_bytecode = True

    # The releases download this font unless it is there.
    font = Path(importlib.util.find_spec("matplotlib").origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    for folder in (Path(config_folder), Path(config_folder, "Ultralytics")):
        folder.mkdir(exist_ok=True)
        shutil.copy(str(font), str(folder / "Arial.ttf"))


def shim_libraries():
    """Give torch and numpy the behaviour and names that the releases were written for."""
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"

    import numpy
    import torch  # noqa: F401  before ultralytics, which would limit it to one thread

    if not hasattr(numpy, "trapz"):
        numpy.trapz = numpy.trapezoid
    if "int" not in vars(numpy):
        numpy.int = int


def allow_other_drives():
    """Let a release's scripts start on Windows from another drive than their own, where no relative path exists."""
    relpath = os.path.relpath

    def relative_or_absolute(path, start=None):
        try:
            return relpath(path, start)
        except ValueError:
            return os.path.abspath(path)

    os.path.relpath = relative_or_absolute


def alias_runtimes():
    """Let detect.py find LiteRT and OpenVINO under the names that they had, and keep OpenVINO's telemetry off."""

    class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
        aliases = {
            "tflite_runtime": "ai_edge_litert",
            "tflite_runtime.interpreter": "ai_edge_litert.interpreter",
            "openvino.runtime": "openvino",
        }

        def find_spec(self, name, path=None, target=None):
            return importlib.util.spec_from_loader(name, self) if name in self.aliases else None

        def exec_module(self, module):
            sys.modules[module.__name__] = importlib.import_module(self.aliases[module.__name__])

    sys.meta_path.insert(0, Finder())
    sys.modules["openvino.tools.ovc"] = None


def import_release(root):
    """Put a checkout or a PyPI package on the path, and import its models."""
    is_pypi_package = (root / "__init__.py").exists()
    if is_pypi_package:
        sys.path.insert(0, str(root.parent))
        sys.meta_path.insert(0, PackageAlias())
        sys.modules.update(dict.fromkeys(["roboflow", "roboflow.core.version"], mock.MagicMock()))
    else:
        sys.path.insert(0, str(root))
    for name in ("models.experimental", "models.yolo", "utils.downloads", "utils.google_utils"):
        if (root / (name.replace(".", "/") + ".py")).exists():
            importlib.import_module(name)


def disable_downloads():
    """Replace the functions that download or install, in each of the release's modules that has imported one."""
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] in ("models", "utils", "yolov5"):
            for download in {"attempt_download", "attempt_download_from_hub"} & set(vars(module)):
                setattr(module, download, lambda file, *arguments, **options: str(file))
            for check in {"check_requirements", "check_git_status"} & set(vars(module)):
                setattr(module, check, lambda *arguments, **options: None)


def main():
    root = Path(sys.argv[1])
    sys.argv = sys.argv[2:]
    script = sys.argv[0]
    is_server = script.endswith("inside.py")
    if is_server:
        # stdout carries the answers, and the releases print there.
        os.environ["ANSWERS_FD"] = str(os.dup(1))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        gc.disable()  # the imports make only objects that last; `inside.serve` turns it on again
    with tempfile.TemporaryDirectory() as config_folder:
        isolate(config_folder)
        shim_libraries()
        allow_other_drives()
        alias_runtimes()
        import_release(root)
        disable_downloads()
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
