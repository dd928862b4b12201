"""`launch.py ROOT SCRIPT [ARGUMENTS]`: run a script with one YOLOv5 release importable under today's libraries."""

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
    """The PyPI releases would load `models.*` as duplicates of `yolov5.models.*`, and then never fuse."""

    def find_spec(self, name, path=None, target=None):
        return importlib.util.spec_from_loader(name, self) if name.split(".")[0] in ("models", "utils") else None

    def exec_module(self, module):
        sys.modules[module.__name__] = importlib.import_module("yolov5." + module.__name__)


def no_network(*arguments, **options):
    raise OSError("the network is switched off for this test")


def prepare(root, config):
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLOv5_AUTOINSTALL="false", MPLBACKEND="Agg")
    os.environ.update(TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1", YOLOV5_CONFIG_DIR=config, YOLO_CONFIG_DIR=config)
    socket.getaddrinfo = socket.create_connection = no_network
    warnings.simplefilter("ignore")
    sys.dont_write_bytecode = True

    import numpy
    import torch  # noqa: F401  before ultralytics, which would limit it to one thread

    # The releases download this font unless it is there.
    font = Path(importlib.util.find_spec("matplotlib").origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    for folder in (Path(config), Path(config, "Ultralytics")):
        folder.mkdir(exist_ok=True)
        shutil.copy(str(font), str(folder / "Arial.ttf"))
    if not hasattr(numpy, "trapz"):
        numpy.trapz = numpy.trapezoid
    if "int" not in vars(numpy):
        numpy.int = int
    if (root / "__init__.py").exists():
        sys.path.insert(0, str(root.parent))
        sys.meta_path.insert(0, PackageAlias())
        sys.modules.update(dict.fromkeys(["roboflow", "roboflow.core.version"], mock.MagicMock()))
    else:
        sys.path.insert(0, str(root))

    for name in ("models.experimental", "models.yolo", "utils.downloads", "utils.google_utils"):
        if (root / (name.replace(".", "/") + ".py")).exists():
            importlib.import_module(name)

    for name, module in list(sys.modules.items()):
        if name.split(".")[0] in ("models", "utils", "yolov5"):
            for download in {"attempt_download", "attempt_download_from_hub"} & set(vars(module)):
                setattr(module, download, lambda file, *arguments, **options: str(file))
            for check in {"check_requirements", "check_git_status"} & set(vars(module)):
                setattr(module, check, lambda *arguments, **options: None)


if __name__ == "__main__":
    root, sys.argv = Path(sys.argv[1]), sys.argv[2:]
    is_server = sys.argv[0].endswith("inside.py")
    if is_server:  # stdout carries the answers, and the releases print there
        os.environ["ANSWERS_FD"] = str(os.dup(1))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    with tempfile.TemporaryDirectory() as config:
        prepare(root, config)
        runpy.run_path(sys.argv[0], run_name="__main__")
