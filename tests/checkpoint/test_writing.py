"""The output file is either complete or absent, and the input file is never changed."""

import errno
import os
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import yolosurgery
from tests import material, tiny
from yolosurgery import OutputError, RequestError
from yolosurgery.checkpoint import pickler
from yolosurgery.checkpoint.equality import find_first_difference


def test_metadata_is_kept(shared, converted):
    for name in (material.MIDRUN, material.CLASSIFIER):
        old = yolosurgery.load(shared(name))
        new = yolosurgery.load(converted(shared(name), stem="conv"))
        assert list(old.content) == list(new.content)
        for key in old.content.keys() - {"model", "ema", "optimizer"}:
            assert old.content[key] == new.content[key]
        changed = frozenset({"_modules", "yaml", "yolosurgery_history"})
        assert find_first_difference(old.model, new.model, ignore=changed) is None


def test_stale_grids_are_reset(shared, converted):
    assert yolosurgery.load(shared("v6.0")).model.model[-1].grid[0].ndim == 5
    head = yolosurgery.load(converted(shared("v6.0"))).model.model[-1]
    assert [grid.ndim for grid in head.grid] == [1, 1, 1]
    assert head.anchor_grid[0].flatten().tolist() == [10, 13, 16, 30, 33, 23]


def test_an_existing_file_needs_force(small, tmp_path):
    new = tmp_path / "new.pt"
    new.write_text("precious")
    with pytest.raises(OutputError, match="force=True"):
        yolosurgery.convert(small, new)
    assert new.read_text() == "precious"
    yolosurgery.convert(small, new, force=True)
    assert tiny.classes(new)[0] == "Conv"


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_input_and_output_may_not_be_one_file(small, tmp_path, symlink, link):
    link = symlink if link is os.symlink else link
    content = small.read_bytes()
    new = tmp_path / "link.pt" if link else small
    if link:
        link(small, new)
    with pytest.raises(OutputError, match="same file"):
        yolosurgery.convert(small, new, force=True)
    assert small.read_bytes() == content


def test_unusable_destinations(small, tmp_path, monkeypatch):
    for path, reason in ((tmp_path / "no" / "new.pt", "does not exist"), (tmp_path, "is a folder")):
        with pytest.raises(OutputError, match=reason):
            yolosurgery.convert(small, path, force=True)
    monkeypatch.setattr(Path, "touch", Mock(side_effect=PermissionError(13, "Permission denied")))  # root may write
    with pytest.raises(OutputError, match="Cannot write .*Permission denied"):
        yolosurgery.convert(small, tmp_path / "new.pt")


@pytest.mark.parametrize("name", ["b.safetensors", "b.ONNX", "b.engine", "b.tflite", "b.npz", "b.torchscript.pt"])
def test_the_suffix_of_another_format_is_refused(small, tmp_path, name):
    with pytest.raises(RequestError, match="suffix .pt"):
        yolosurgery.convert(small, tmp_path / name)
    with pytest.raises(RequestError, match="suffix .pt"):
        yolosurgery.save(tiny.model(), tmp_path / name)
    assert list(tmp_path.iterdir()) == [small]


@pytest.mark.parametrize("name", ["v5.0", "v6.0", None])
def test_stock_loads_and_trains_a_saved_model(yolov5, tmp_path, name):
    model = tiny.model()
    images = tiny.images().numpy()
    yolosurgery.save(model, tmp_path / "model.pt")
    material.assert_agree(yolov5(name).predict(tmp_path / "model.pt", [images])[0], material.our_outputs(model, images))
    yolov5(name).resume_and_step(tmp_path / "model.pt", tmp_path / "stepped.pt")
    assert yolosurgery.load(tmp_path / "stepped.pt").content["epoch"] == -1


def test_a_full_disk_leaves_nothing(small, tmp_path):
    resource = pytest.importorskip("resource", reason="needs POSIX's limit on a file's size")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (small.stat().st_size // 2, hard_limit))
    try:
        with pytest.raises(OutputError, match=os.strerror(errno.EFBIG)):
            yolosurgery.convert(small, tmp_path / "new.pt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
        signal.signal(signal.SIGXFSZ, handler)
    assert list(tmp_path.iterdir()) == [small]


def test_ctrl_c_keeps_the_file_that_force_would_replace(cli, small, tmp_path, monkeypatch):
    def interrupted(content, path, legacy):
        path.write_bytes(b"PK partial")
        raise KeyboardInterrupt

    new = tmp_path / "new.pt"
    new.write_text("precious")
    monkeypatch.setattr(pickler, "write", interrupted)
    assert cli("convert", small, new, "--force").exit_code == 130
    assert set(tmp_path.iterdir()) == {small, new}
    assert new.read_text() == "precious"


def test_a_file_that_reads_back_differently_is_not_published(small, tmp_path, monkeypatch):
    write = pickler.write
    monkeypatch.setattr(pickler, "write", lambda content, *rest: write({**content, "epoch": 7}, *rest))
    with pytest.raises(OutputError, match="read back differently at `epoch`"):
        yolosurgery.convert(small, tmp_path / "new.pt")
    assert list(tmp_path.iterdir()) == [small]


def test_save_leaves_its_argument_alone(shared, saved):
    checkpoint = yolosurgery.load(shared("v6.0"))
    grid = checkpoint.model.model[-1].grid[0].clone()
    tiny.assert_same_tensors(shared("v6.0"), saved(checkpoint))
    assert torch.equal(checkpoint.model.model[-1].grid[0], grid)
