"""Toolchains that cannot live beside ours, each in its own environment: `python -m tests.environments NAME ...`."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(os.environ.get("YOLOSURGERY_TOOLCHAINS") or Path(__file__).parents[1] / ".toolchains")
OPENCV = ("4.5.5.64", "4.6.0.66", "4.7.0.72", "4.11.0.86")
_FOR_RKNN = "protobuf==4.25.4 onnx==1.18.0 setuptools<80 onnxruntime psutil ruamel.yaml scipy tqdm fast-histogram"
# rknn-toolkit2 runs on our torch, despite its pin. YOLOv5's own TFLite export needs it beside onnx2tf's TensorFlow.
_SHARES_OUR_PACKAGES = ("rknn", "onnx2tf")
QUIET_CHROMIUM = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
WEB = "onnxruntime-web"
_WEB_VERSION = "1.31.1"
# Each list is one call of pip.
PACKAGES = {
    **{f"opencv-{version}": [[f"opencv-python-headless=={version}", "numpy==1.26.4"]] for version in OPENCV},
    "onnx2tf": [["onnx2tf==1.29.24", "pandas<2.3", "scipy<1.16", "matplotlib<3.11"]],
    "tensorrt-rtx": [["tensorrt-rtx-cu12-bindings", "tensorrt-rtx-cu12-libs"]],
    "rknn": [
        ["numpy==1.26.4", "opencv-python-headless==4.11.0.86", *_FOR_RKNN.split()],
        ["--no-deps", "rknn-toolkit2==2.5.0"],
    ],
}


def shell_words(line):
    """Split a command that we printed, as this system's shell would."""
    if sys.platform != "win32":
        return shlex.split(line)
    return [word.strip('"') for word in shlex.split(line, posix=False)]


def installed(name):
    """Its folder of programs, or None."""
    return ROOT / name / "bin" if (ROOT / name / "complete").exists() else None


def _install_with_pip(name):
    subprocess.run([sys.executable, "-m", "venv", ROOT / name], check=True)
    for arguments in PACKAGES[name]:
        subprocess.run([ROOT / name / "bin" / "pip", "install", "--quiet", *arguments], check=True)
    if name in _SHARES_OUR_PACKAGES:
        (site,) = (ROOT / name).glob("lib/*/site-packages")
        (site / "ours.pth").write_text(f"{sysconfig.get_path('purelib')}\n{Path(__file__).parents[1]}\n")


def _install_with_npm(name):
    options = ["--silent", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix", ROOT / name]
    subprocess.run(["npm", "install", *options, f"{name}@{_WEB_VERSION}"], check=True)


def provided(name):
    if not installed(name):
        install = _install_with_npm if name == WEB else _install_with_pip
        install(name)
        (ROOT / name / "complete").touch()
    return installed(name)


def run(code, language, folder, name=None):
    """Shell lines or Python, in that environment or else in ours. Gives all that it printed."""
    ours = Path(sys.executable).parent
    programs = provided(name) if name else ours
    # CI turns off OpenVINO's and NNCF's usage reports.
    search_path = os.pathsep.join(map(str, [programs, ours, sysconfig.get_path("scripts"), os.environ["PATH"]]))
    settings = {**os.environ, "PATH": search_path, "CI": "true", "TQDM_DISABLE": "1"}
    command = (
        ["bash", "-ec", code] if language == "sh" else [programs / "python" if name else sys.executable, "-c", code]
    )
    is_for_cmd = language == "sh" and sys.platform == "win32"
    if is_for_cmd:
        command = " && ".join(code.splitlines())
    done = subprocess.run(command, cwd=folder, env=settings, capture_output=True, text=True, shell=is_for_cmd)
    assert done.returncode == 0, f"{code}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout + done.stderr


if __name__ == "__main__":
    for wanted in sys.argv[1:]:
        provided(wanted)
