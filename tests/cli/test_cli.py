import json
import os
import pickle
import re
import subprocess
import sys

import pytest
import torch

from tests import material
from yolosurgery.cli import main


def test_demo(cli):
    result = cli("demo")
    assert result.exit_code == 0
    assert "untrained" in result.stdout
    assert "PASS  The new model computes the same." in result.stdout
    assert all(
        f" → {new}" in result.stdout for new in ("Conv 6×6/2", "Conv, 6 MaxPool2d", "Conv, Bottleneck, Conv", "81")
    )


@pytest.mark.parametrize("name", main.commands)
def test_each_help_has_examples_that_parse(cli, name):
    command = main.commands[name]
    printed = cli(name, "--help").stdout
    examples = re.findall(rf"(?m)^  yolosurgery {name}(.*)", printed)
    assert len(examples) == len(command.examples) > 0
    assert all(command.make_context(name, example.split()).args == [] for example in examples)
    assert all(p.opts[0] in printed for p in command.params if p.param_type_name == "option")


def test_the_report_fits_one_screen(shared, cli, tmp_path):
    lines = cli("convert", shared(material.YOLOV5S), tmp_path / "new.pt").stdout.splitlines()
    assert len(lines) <= 24
    assert max(len(line) for line in lines if "new.pt" not in line) <= 80
    assert "Focus 3×3 → Conv 6×6/2" in "".join(lines)
    assert lines[0].startswith("PASS")


def test_json_is_one_document_even_for_errors(cli, small, tmp_path):
    report = json.loads(cli("convert", small, tmp_path / "new.pt", "--json").stdout)
    assert (report["format_version"], report["kind"], report["passed"]) == (1, "conversion", True)
    for arguments in (["inspect", "absent.pt"], ["convert", small, "x.pt", "--stem", "round"]):
        result = cli(*arguments, "--json")
        assert result.exit_code == 2
        assert json.loads(result.stdout)["kind"] == "error"


def test_a_bug_of_ours_is_no_verdict(cli, small, monkeypatch):
    monkeypatch.setattr("yolosurgery.parity.judge.run_checks", None)
    result = cli("verify", small, small, "--imgsz", 64, "--json")
    assert result.exit_code == 3
    assert json.loads(result.stdout)["error"] == "TypeError"
    assert "Traceback" in result.stderr
    assert "a bug in yolosurgery" in result.stderr


def test_a_missing_libgl_gets_one_line_with_the_cure(cli, small, tmp_path, monkeypatch):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cv2", raising=False)
    result = cli("verify", small, small, "--imgsz", 64)
    assert result.exit_code == 2
    assert result.stderr.count("\n") == 1
    assert "apt-get install libgl1" in result.stderr
    assert cli("convert", small, tmp_path / "new.pt").exit_code == 0


class Payload:
    def __reduce__(self):
        return os.mkdir, ("payload ran",)


def write_torchscript(path, good):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch cannot write TorchScript")
    torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 2), torch.zeros(2)), path)


def write_onnx(path, good):
    torch.onnx.export(torch.nn.Linear(2, 2), (torch.zeros(2),), str(path), dynamo=False)


def flip_a_weight_bit(path, good):
    content = bytearray(good.read_bytes())
    content[content.index(b"archive/data/0") + 200] ^= 1
    path.write_bytes(content)


BAD_FILES = {
    "no such file": lambda path, good: None,
    "is empty": lambda path, good: path.touch(),
    "is a folder": lambda path, good: path.mkdir(),
    "truncated": lambda path, good: path.write_bytes(good.read_bytes()[:30_000]),
    "Bad CRC": flip_a_weight_bit,
    "git lfs pull": lambda path, good: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
    "HTML page": lambda path, good: path.write_text("\n<!DOCTYPE html><title>Sign in</title>"),
    "TorchScript": write_torchscript,
    "ONNX model": write_onnx,
    "bare state dict": lambda path, good: torch.save({"model": torch.nn.Linear(2, 2).state_dict()}, path),
    "not a YOLOv5 model": lambda path, good: torch.save(torch.nn.Linear(2, 2), path),
    "plain pickle": lambda path, good: path.write_bytes(pickle.dumps({"a": 1})),
    "None of it was run": lambda path, good: torch.save({"model": Payload()}, path),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_input_gets_one_clear_message(cli, small, tmp_path, monkeypatch, message):
    monkeypatch.chdir(tmp_path)
    BAD_FILES[message](tmp_path / "bad.pt", small)
    result = cli("convert", "bad.pt", "new.pt")
    assert result.exit_code == 2
    assert result.stdout == ""
    assert message in result.stderr
    assert result.stderr.startswith("Error: bad.pt: ")
    assert result.stderr.count("\n") == 1
    assert {path.name for path in tmp_path.iterdir()} <= {small.name, "bad.pt"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--act relu", "--allow-lossy"),
        ("--c3 full-fresh", "--allow-lossy"),
        ("--stem conv --stem focus", "choose one"),
        ("--layers 2", "limits --c3 and --act"),
        ("--c3 full --layers x", "layer numbers"),
        ("--c3 full --layers 99", "no layer 99"),
        ("--slope 0.1", "--act leaky"),
        ("--act leaky --allow-lossy --slope 3/2", "between 0 and 1"),
        ("--rename-class cat", "old=new"),
        ("--python python", "belongs to --repo"),
        ("--report page.txt", "must end in .html"),
    ],
)
def test_contradictory_options(cli, small, tmp_path, options, message):
    result = cli("convert", small, tmp_path / "new.pt", *options.split())
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [["-m", "yolosurgery", "convert", "--help"], ["-m", "yolosurgery", "--version"], ["-c", "import yolosurgery"]],
)
@pytest.mark.slow
def test_torch_is_not_imported_for(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
    )
    assert " yolosurgery" in result.stderr
    assert "torch" not in result.stderr
    assert "numpy" not in result.stderr
