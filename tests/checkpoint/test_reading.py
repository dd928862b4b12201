"""Every kind of checkpoint opens, and our forward pass computes what YOLOv5's does."""

import pathlib
import sys
import types
import zipfile

import numpy as np
import pytest
import torch

import yolosurgery
from tests import material, tiny
from yolosurgery.checkpoint import pickler
from yolosurgery.nn.block import class_path
from yolosurgery.nn.standin import StandIn
from yolosurgery.nn.stock import structure
from yolosurgery.yamls.build import build


@pytest.mark.parametrize("name", material.WITH_REFERENCE)
def test_forward_matches_the_recorded_output(shared, name):
    images, expected = material.reference(name)
    material.assert_agree(material.our_outputs(shared(name), images), expected)


RARE_ROWS = [
    [-1, 1, "Contract", [2]],
    [-1, 1, "Conv", [32, 1]],
    [-1, 1, "Expand", [2]],
    [-1, 1, "CrossConv", [16, 3, 1]],
    [-1, 1, "MixConv2d", [16, [1, 3], 1]],
    [-1, 1, "GhostBottleneck", [32, 3, 2]],
    [-1, 1, "C3SPP", [32, [3, 5, 7]]],
    [-1, 2, "Bottleneck", [32]],
    [-1, 1, "nn.ZeroPad2d", [[0, 1, 0, 1]]],
    [-1, 1, "nn.MaxPool2d", [2, 1, 0]],
    [-1, 1, "nn.BatchNorm2d", []],
    [-1, 1, "DWConv", [32, 3, 2]],
    [-1, 1, "C3TR", [32]],
    [-1, 1, "BottleneckCSP", [32]],
]


@pytest.mark.parametrize("name", ["v6.0", None])
def test_blocks_that_no_shared_file_has(yolov5, tmp_path, name):
    """MixConv2d adds its input in v6.0 and not later."""
    stem = [[-1, 1, "Conv", [16, 3, 2]], [-1, 1, "Conv", [16, 3, 2]]]
    config = tiny.config(backbone=stem + RARE_ROWS, head=[[[12, 15], 1, "Detect", ["nc", "anchors"]]])
    images = tiny.images().numpy()
    expected = yolov5(name).save_new_model(config, tmp_path / "rare.pt", images)
    material.assert_agree(material.our_outputs(tmp_path / "rare.pt", images), expected)
    if name is None:
        layers = zip(build(config).layers, yolosurgery.load(tmp_path / "rare.pt").model.model, strict=True)
        assert all(structure(ours) == structure(theirs) for ours, theirs in layers)


def test_the_pypi_package_keeps_its_class_paths(saved, converted):
    model = tiny.model()
    for module in model.modules():
        if isinstance(module, StandIn):
            python_module, name = class_path(module)
            tiny.make_foreign(module, name, f"yolov5.{python_module}")
    new = yolosurgery.load(converted(saved(model), c3="full", stem="conv")).model
    python_modules = {class_path(module)[0] for module in new.modules() if isinstance(module, StandIn)}
    assert python_modules == {"yolov5.models.common", "yolov5.models.yolo"}


def test_the_legacy_container_is_kept(saved, converted, yolov5):
    old = saved(yolosurgery.Checkpoint({"model": tiny.model()}, legacy_container=True))
    new = converted(old)
    assert not zipfile.is_zipfile(old)
    assert not zipfile.is_zipfile(new)
    images = tiny.images().numpy()
    material.assert_agree(yolov5().predict(new, [images], "torch.load")[0], material.our_outputs(old, images))


@pytest.mark.parametrize(
    "options", [{"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}, {"pickle_protocol": 5}]
)
def test_files_that_torch_wrote_in_other_ways(shared, yolov5, tmp_path, options):
    yolov5().resave(shared("v7.0_seg"), tmp_path / "other.pt", **options)
    images, expected = material.reference("v7.0_seg")
    material.assert_agree(material.our_outputs(tmp_path / "other.pt", images), expected)
    assert yolosurgery.load(tmp_path / "other.pt").content["scores"] == [[0.5, 1.5]]


def test_tensors_tagged_for_cuda(small, tmp_path):
    with zipfile.ZipFile(small) as source, zipfile.ZipFile(tmp_path / "cuda.pt", "w") as target:
        for name in source.namelist():
            content = source.read(name)
            tagged = content.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0")
            assert (tagged != content) == name.endswith("data.pkl")
            target.writestr(name, tagged)
    tiny.assert_same_tensors(small, tmp_path / "cuda.pt")


def test_mixed_dtypes_stay(saved, converted):
    model = tiny.model().half()
    model.model[0].conv.bn.float()
    new = yolosurgery.load(converted(saved(model))).model
    assert new.model[0].conv.weight.dtype == torch.float16
    assert new.model[0].bn.weight.dtype == torch.float32


def test_paths_and_numpy_values_become_plain(shared, converted):
    for name in ("user_windows_n", material.MIDRUN, material.YOLOV5S):
        with zipfile.ZipFile(converted(shared(name))) as archive:
            pickled = archive.read("archive/data.pkl")
        assert b"pathlib" not in pickled
        assert b"numpy" not in pickled
    assert isinstance(yolosurgery.load(shared(material.YOLOV5S)).content["best_fitness"], float)


def test_save_makes_paths_and_numpy_values_plain(saved):
    path = saved(tiny.model(), folder=pathlib.Path("a/b"), score=np.float32(0.5))
    content = yolosurgery.load(path).content
    assert content["folder"] == str(pathlib.Path("a/b"))
    assert content["score"] == 0.5


def test_attributes_that_old_torch_lacked_are_filled(tmp_path, converted):
    model = tiny.model(activation="nn.Hardswish()")
    del model.model[6].recompute_scale_factor
    del model.model[1].act.inplace
    del model.model[1]._non_persistent_buffers_set
    pickler.write({"model": model}, tmp_path / "old.pt", legacy=False)
    with zipfile.ZipFile(converted(tmp_path / "old.pt")) as archive:
        assert b"recompute_scale_factor" in archive.read("archive/data.pkl")
    assert yolosurgery.load(tmp_path / "old.pt").model.model[1].act.inplace is False


def test_loading_leaves_the_host_alone(shared, monkeypatch):
    hosts_models = types.ModuleType("models")
    monkeypatch.setitem(sys.modules, "models", hosts_models)
    search_path = list(sys.path)
    safe_globals = torch.serialization.get_safe_globals()
    yolosurgery.load(shared(material.CLASSIFIER))
    assert sys.modules["models"] is hosts_models
    assert "models.yolo" not in sys.modules
    assert "utils.augmentations" not in sys.modules
    assert sys.path == search_path
    assert torch.serialization.get_safe_globals() == safe_globals
