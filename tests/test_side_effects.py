"""No command opens a connection, starts a needless program, or writes anywhere but its outputs and temporary files."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests import material

pytestmark = pytest.mark.slow

# ldconfig is how torch finds its libraries. The others are ncnn's converter, and our trial runs of foreign files.
NEEDED_PROGRAMS = ("/sbin/ldconfig", "pnnx", "_trial.py")
WATCHED = """
import json, os, sys
events = []

def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        events.append(["network", str(arguments)])
    elif event in ("subprocess.Popen", "os.system", "os.exec"):
        events.append(["program", str(arguments[:2])])
    elif event == "os.mkdir" or event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        if not isinstance(arguments[0], int):
            events.append(["write", os.path.abspath(arguments[0])])

sys.addaudithook(watch)
from yolosurgery.cli import main
for command in json.loads(sys.argv[1]):
    main(command, standalone_mode=False)
print(json.dumps(events))
"""
HOST = """
import os, sys, torch
sys.modules["models"] = own = type(sys)("models")
torch.set_num_threads(3)
def state():
    of_torch = torch.save, torch.load, torch.get_num_threads(), torch.get_rng_state().tolist()
    return of_torch, list(sys.path), dict(os.environ)
before, modules = state(), dict(sys.modules)
import yolosurgery
yolosurgery.inspect(sys.argv[1])
yolosurgery.convert(sys.argv[1], "new.pt", stem="conv", c3="full", target="ultralytics")
checkpoint = yolosurgery.load(sys.argv[1])
yolosurgery.rewrite(checkpoint.model, c3="full-fresh", allow_lossy=True)
yolosurgery.save(checkpoint, "saved.pt")
assert state() == before
assert all(sys.modules[name] is module for name, module in modules.items())
assert not [name for name in sys.modules if name.startswith(("ultralytics", "models.", "utils"))]
"""


def test_commands(shared, few_images, coremltools, tmp_path):
    home, temporary, work = (tmp_path / name for name in ("home", "tmp", "work"))
    for folder in (home, temporary, work):
        folder.mkdir()
    model = str(shutil.copyfile(shared(material.YOLOV5N), tmp_path / "model.pt"))
    int8 = ["--imgsz=96", "--int8", "--images", str(few_images.with_name("images"))]
    commands = [
        ["demo"],
        ["inspect", model],
        ["convert", model, "new.pt", "--stem", "focus", "--report", "new.html"],
        ["export", "new.pt", "new.onnx", "--raw-heads", "--imgsz", "128"],
        ["verify", model, "new.onnx", "--data", str(few_images), "--report", "verify.html"],
        ["bench", "new.onnx", "--rounds", "6", "--runtime=onnxruntime", "--runtime=openvino"],
        ["export", model, "int8.onnx", *int8],
        ["export", model, "int8.tflite", *int8],
        ["export", model, "int8_openvino_model", *int8],
        ["export", model, "m_ncnn_model", "--imgsz=64"],
        ["export", model, "m.mlpackage", "--imgsz=64"],
        ["predict", "m.mlpackage", str(few_images.with_name("images")), "--out", "found"],
        ["inspect", str(material.SHARED / "checkpoints" / "trained" / "crops_n_raw_int8.tflite")],
    ]
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(temporary), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-B", "-c", WATCHED, json.dumps(commands)]
    result = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    events = json.loads(result.stdout.splitlines()[-1])
    allowed = (str(work), str(temporary), os.devnull)
    assert events
    assert [details for kind, details in events if kind == "network"] == []
    programs = [details for kind, details in events if kind == "program"]
    assert [program for program in programs if not any(name in program for name in NEEDED_PROGRAMS)] == []
    assert [path for kind, path in events if kind == "write" and not path.startswith(allowed)] == []
    assert not list(home.iterdir())
    assert not list(temporary.iterdir())
    assert sorted(path.name for path in work.iterdir()) == [
        "found",
        "int8.onnx",
        "int8.tflite",
        "int8_openvino_model",
        "m.mlpackage",
        "m_ncnn_model",
        "new.html",
        "new.json",
        "new.onnx",
        "new.pt",
        "verify.html",
    ]


def test_the_api_leaves_its_host_as_it_was(small, tmp_path):
    result = subprocess.run([sys.executable, "-c", HOST, small], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
