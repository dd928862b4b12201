"""The paths that need a GPU."""

import pytest
import torch

import yolosurgery
from tests import forks, material, tiny
from yolosurgery.recovery import precision

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def is_on_cuda(model):
    return all(tensor.is_cuda for tensor in model.state_dict().values())


@pytest.mark.parametrize(
    "options",
    [{"stem": "conv", "c3": "full"}, {"stem": "conv2-3", "spp": "pool3", "upsample": "deconv", "classes": "dog"}],
    ids=str,
)
def test_a_model_on_cuda_stays_there(small, options):
    model = yolosurgery.load(small).model.float().cuda()
    yolosurgery.rewrite(model, **options, optimizer=None)
    assert is_on_cuda(model) and yolosurgery.verify(small, model, device="cuda", imgsz=128).passed


def test_a_fault_is_found_there(shared):
    model = yolosurgery.load(shared("crops_n")).model.float()
    model.model[4].cv1.bn.bias.data += 0.002
    assert yolosurgery.verify(shared("crops_n"), shared("crops_n"), device="cuda").passed
    assert yolosurgery.verify(shared("crops_n"), model, device="cuda").first_divergence.layer == 4


def test_a_live_fork_in_training(tmp_path):
    live = forks.model().cuda().requires_grad_(True).train()
    optimizer, images = torch.optim.Adam(live.parameters()), tiny.images().cuda()
    live(images)[0].sum().backward()
    optimizer.step()
    yolosurgery.rewrite(live, stem="conv", c3="full", classes="bird,cat", optimizer=optimizer)
    live(images)[0].sum().backward()
    optimizer.step()
    assert is_on_cuda(live) and yolosurgery.inspect(live).cost.multiply_adds
    assert yolosurgery.export(live, tmp_path / "m.onnx", imgsz=64).passed


def test_a_repos_code(tmp_path):
    path = forks.save(forks.model(), tmp_path / "fork.pt")
    assert yolosurgery.verify(path, path, repo=forks.FOLDER, device="cuda", imgsz=64).passed
    assert yolosurgery.bench(path, repo=forks.FOLDER, device="cuda", rounds=6).device == "cuda"


@pytest.mark.parametrize("lossy", [{"act": "relu"}, {"prune": 0.3}, {"c3": "full-fresh"}], ids=str)
@pytest.mark.parametrize("capability", [(9, 0), (7, 5)], ids=["bf16", "fp16"])
def test_recovery(shared, converted, monkeypatch, lossy, capability):
    monkeypatch.setattr(precision.torch.cuda, "get_device_capability", lambda device=None: capability)
    photos = sorted((material.SHARED / "crops" / "train" / "images").iterdir())[::10]
    converted(shared("crops_n"), recover=photos, steps=50, **lossy)
    recovery = converted.report.recovery
    assert (recovery.device, recovery.steps) == ("cuda", 50) and recovery.after.score > 0.6


def test_recovery_of_a_live_fork(quick):
    live = forks.model().cuda()
    recovery = yolosurgery.rewrite(live, act="relu", **quick | {"device": "cuda"}).recovery
    assert is_on_cuda(live) and recovery.after.score > recovery.before.score + 0.2
