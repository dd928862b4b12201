"""Each path that touches a GPU: on a real one where there is one, and else on an imitation."""

import subprocess
import sys

import pytest
import torch

import yolosurgery
from tests import edits, forks, material, tiny
from tests.platforms.imitated import imitating
from yolosurgery.backends.device import resolve_device
from yolosurgery.recovery import precision


def works(device):
    """Virtual Macs, such as a CI service's, report a GPU on which nothing can be allocated."""
    try:
        return bool(resolve_device(device))
    except yolosurgery.RequestError:
        return False


IS_REAL = {"cuda": works("cuda"), "mps": works("mps")}
needs_cuda = pytest.mark.skipif(not IS_REAL["cuda"], reason="needs a CUDA device")
pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")


@pytest.fixture(params=IS_REAL)
def device(request, small):
    if IS_REAL[request.param]:
        yield request.param
        return
    with imitating(request.param) as imitation:
        yield request.param
    assert imitation.calls, "nothing ran on the device"


def is_on(device, model):
    return all(tensor.device.type == device for tensor in model.state_dict().values())


def test_an_apple_gpu_that_cannot_allocate_is_refused(small, monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 0 bytes)")

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(yolosurgery.RequestError, match='cannot use it .*Use device="cpu"'):
        yolosurgery.verify(small, small, device="mps")


def test_a_mix_up_raises(device):
    with pytest.raises(RuntimeError):
        torch.ones(2, device=device) + torch.ones(2)
    with pytest.raises(TypeError):
        torch.nn.Parameter(torch.ones(2).to(device))[:1].detach().numpy()


REQUESTS = [
    {"stem": "conv2-3", "c3": "full", "spp": "pool3", "upsample": "deconv", "classes": "dog"},
    {"add_classes": "fox", "strides": 8, "channels": 1},
    {"prune": 0.2, "act": "relu", "c3": "full-fresh", "allow_lossy": True},
    {
        "cfg": edits.with_rows(
            tiny.config(), {9: [[1, 8, 5], 1, "Detect", ["nc", "anchors"]]}, anchors=3, width_multiple=1.5
        )
    },
]


@pytest.mark.parametrize("options", REQUESTS, ids=lambda options: next(iter(options)))
def test_a_model_stays_where_it_is(small, device, options):
    model = yolosurgery.load(small).model.float().to(device)
    yolosurgery.rewrite(model, **options, optimizer=None)
    rows = model(tiny.images(options.get("channels", 3)).to(device))[0]
    assert is_on(device, model)
    assert rows.device.type == model.stride.device.type == device


def test_every_command_takes_a_model_from_there(small, device, tmp_path):
    model = yolosurgery.load(small).model.float().to(device)
    assert yolosurgery.inspect(model).anchors
    assert yolosurgery.export(model, tmp_path / "m.onnx", imgsz=64).passed
    assert yolosurgery.merge(model, tiny.model(seed=1), tmp_path / "both.pt", shared_classes="separate").passed
    assert yolosurgery.bench(model, small, device=device, imgsz=64, rounds=6).device == device
    assert yolosurgery.verify(small, model, device=device, imgsz=64).passed
    model.model[4].bn.bias.data += 0.002
    assert yolosurgery.verify(small, model, device=device, imgsz=64).first_divergence.layer == 4


def test_a_live_fork_in_training_is_rewritten_and_saved(device, tmp_path):
    live = forks.model().to(device).requires_grad_(True).train()
    optimizer = torch.optim.Adam(live.parameters(), foreach=False)
    for parameter in live.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    yolosurgery.rewrite(live, stem="conv", c3="full", classes="bird,cat", optimizer=optimizer)
    optimizer.step()
    assert is_on(device, live)
    assert yolosurgery.inspect(live).cost.multiply_adds
    with forks.importable():
        yolosurgery.save({"model": live, "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    state = yolosurgery.load(tmp_path / "last.pt").content["optimizer"]["state"]
    assert state[0]["exp_avg"].is_cpu
    assert optimizer.state_dict()["state"][0]["exp_avg"].device.type == device


def test_recovery(small, convert, quick, device):
    _, report = convert(small, act="relu", prune=0.2, c3="full-fresh", **quick | {"device": device})
    recovery = report.recovery
    assert recovery.device == device
    assert recovery.after.score > recovery.before.score


def test_recovery_of_a_live_model_in_another_architecture(small, quick, device):
    model = yolosurgery.load(small).model.float().to(device)
    config = tiny.config(anchors=[[11, 13, 16, 30, 9, 9], [30, 61, 62, 45, 90, 90]])
    assert yolosurgery.rewrite(model, cfg=config, **quick | {"device": device}).recovery
    assert is_on(device, model)


@needs_cuda
def test_a_repos_code_on_cuda(tmp_path):
    path = forks.save(forks.model(), tmp_path / "fork.pt")
    assert yolosurgery.verify(path, path, repo=forks.FOLDER, device="cuda", imgsz=64).passed
    assert yolosurgery.bench(path, repo=forks.FOLDER, device="cuda", rounds=6).device == "cuda"


@needs_cuda
@pytest.mark.parametrize("lossy", [{"act": "relu"}, {"prune": 0.3}, {"c3": "full-fresh"}], ids=str)
@pytest.mark.parametrize("capability", [(9, 0), (7, 5)], ids=["bf16", "fp16"])
def test_recovery_in_16_bits(shared, convert, monkeypatch, lossy, capability):
    monkeypatch.setattr(precision.torch.cuda, "get_device_capability", lambda device=None: capability)
    photos = sorted((material.SHARED / "crops" / "train" / "images").iterdir())[::10]
    _, report = convert(shared("crops_n"), recover=photos, steps=50, **lossy)
    recovery = report.recovery
    assert (recovery.device, recovery.steps) == ("cuda", 50)
    assert recovery.after.score > 0.6


HOSTS = """
import torch
from yolosurgery.backends.torch_runner import full_precision

matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
is_new = hasattr(cudnn, "conv")
for level in ("medium", "high", "highest"):
    torch.set_float32_matmul_precision(level)
    with full_precision("cuda"):
        assert "tf32" not in (matmul.fp32_precision, cudnn.conv.fp32_precision) if is_new else not matmul.allow_tf32
    assert torch.get_float32_matmul_precision() == level and cudnn.allow_tf32
if is_new:
    matmul.fp32_precision, cudnn.conv.fp32_precision = "tf32", "ieee"
    with full_precision("cuda"):
        assert matmul.fp32_precision == "ieee"
    assert (matmul.fp32_precision, cudnn.conv.fp32_precision) == ("tf32", "ieee")
"""


@pytest.mark.slow
def test_tf32_is_off_inside_and_as_the_host_set_it_afterwards():
    result = subprocess.run([sys.executable, "-c", HOSTS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_float_reaches_the_strides(small):
    model = yolosurgery.load(small).model
    assert model.half().stride.dtype == torch.float16
    assert model.float().stride.dtype == model.model[-1].stride.dtype == torch.float32
