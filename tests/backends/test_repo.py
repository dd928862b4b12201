"""`--repo`, on a small fork of our own."""

import subprocess
import sys
import textwrap

import pytest

import yolosurgery
from tests import material, stock, tiny
from yolosurgery import InputError, ParityError, RequestError

COMMON = """
import torch
from torch import nn

class Conv(nn.Module):
    def __init__(self, inputs, outputs, kernel, stride):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.bn, self.act = nn.BatchNorm2d(outputs), nn.SiLU()

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))

class Focus(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = Conv(12, 8, 3, 1)

    def forward(self, x):
        return self.conv(torch.cat([x[..., y::2, z::2] for y, z in ORDER], 1))

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()
"""
YOLO = """
from torch import nn
from models.common import *

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.save = nn.Sequential(Focus(), Attention(), Conv(8, 8, 3, 2)), []
        for index, layer in enumerate(self.model):
            layer.i, layer.f = index, -1

    def forward(self, x):
        print("a fork that prints")
        return self.model(x)
"""
STOCK_ORDER, ROW_MAJOR = [(0, 0), (1, 0), (0, 1), (1, 1)], [(0, 0), (0, 1), (1, 0), (1, 1)]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = make_fork(tmp_path_factory.mktemp("fork"), STOCK_ORDER)
    script = "import torch, models.yolo; torch.manual_seed(0); torch.save({'model': models.yolo.Model()}, 'fork.pt')"
    subprocess.run([sys.executable, "-B", "-c", script], cwd=folder, check=True)
    return folder / "fork.pt"


def make_fork(folder, order, extra=""):
    (folder / "models").mkdir(parents=True)
    (folder / "models" / "common.py").write_text(f"{COMMON}\nORDER = {order}\n{textwrap.dedent(extra)}")
    (folder / "models" / "yolo.py").write_text(YOLO)
    return folder


def test_a_fork_with_attention_gets_whole_model_parity(weights, cli, tmp_path):
    fork = make_fork(tmp_path / "my fork", STOCK_ORDER)
    result = cli("convert", weights, tmp_path / "new.pt", "--repo", fork, "--python", sys.executable)
    assert result.exit_code == 0 and "PASS  The new model computes the same, in your repo's code too." in result.stdout
    assert sorted(path.name for path in fork.rglob("*")) == ["common.py", "models", "yolo.py"]
    assert yolosurgery.verify(weights, tmp_path / "new.pt", repo=fork, imgsz=64).passed
    with pytest.raises(InputError, match="Pass --repo"):
        yolosurgery.verify(weights, tmp_path / "new.pt")


def test_a_reordered_focus_fails(weights, converted, tmp_path):
    with pytest.raises(ParityError, match=r"In your repo's code, the first layer that fails is layer 0 \(Focus\)"):
        converted(weights, repo=make_fork(tmp_path / "fork", ROW_MAJOR))
    assert [path.name for path in tmp_path.iterdir()] == ["fork"]


def test_the_time_limit(weights, converted, tmp_path):
    with pytest.raises(InputError, match="took over 0.5 s.*--timeout"):
        converted(weights, repo=make_fork(tmp_path / "fork", STOCK_ORDER, "import time; time.sleep(600)"), timeout=0.5)


def test_a_repo_that_cannot_load_the_file(weights, converted, tmp_path):
    with pytest.raises(InputError, match="cannot load .*No module named 'models'"):
        converted(weights, repo=tmp_path)
    with pytest.raises(RequestError, match="is not a folder"):
        converted(weights, repo=tmp_path / "absent")


def test_a_real_release_with_a_file_made_for_it(shared, converted, release):
    new = converted(shared(material.YOLOV5N), target="v5.0", repo=stock.root_of(release("v5.0")))
    assert converted.report.repo_parity.whole_model and "SPP" in tiny.classes(new)


def test_an_untrained_model_is_measured_in_fp64_there_too(shared, converted, release):
    converted(shared("v5.0_p6"), repo=stock.root_of(release("v5.0")))
    parity = converted.report.repo_parity
    assert parity.passed and parity.precision == "fp64" and parity.outputs[0].tolerance == 0.05


def test_the_help_says_that_it_runs_code(cli):
    assert "RUNS ITS CODE" in " ".join(cli("convert", "--help").stdout.split())
