"""Wrappers, masks and archives as people save them, and what is said of files that we cannot use."""

import pathlib
import pickle
import re
import zipfile

import numpy as np
import pytest
import torch
from torch.nn.utils import prune

import yolosurgery
from tests import forks, material, tiny
from yolosurgery import InputError, RequestError, UnsafeFileError
from yolosurgery.checkpoint import pickler
from yolosurgery.nn import family
from yolosurgery.nn.standin import Opaque, stand_in_class

pytestmark = pytest.mark.slow

IMAGES = tiny.images().numpy()


@pytest.fixture
def case(shared):
    """Gives the path of one of the shared files that were saved in an unusual way, by name."""
    return lambda name: material.SHARED / "cases" / f"{name}.pt"


@pytest.mark.parametrize(
    "name", ["hub_v70", "pruned_backend", "bare_model", "rezip_flat", "prune_mask", "act_gelu", "act_utils_silu"]
)
def test_yolov5s_own_loader_reads_what_we_write(case, convert, yolov5, name, tmp_path):
    new, report = convert(case(name))
    assert report.parity.whole_model
    material.assert_agree(yolov5().predict(new, [IMAGES])[0], material.our_outputs(case(name), IMAGES))
    assert yolosurgery.export(case(name), tmp_path / "m.onnx", imgsz=64).passed


def test_masks_fold_to_what_torch_computes(case, yolov5):
    expected = yolov5().predict(case("prune_mask"), [IMAGES], "torch.load")[0]
    material.assert_agree(material.our_outputs(case("prune_mask"), IMAGES), expected)


def test_a_live_models_masks_fold_and_its_optimizer_follows():
    live = forks.model().requires_grad_(True)
    optimizer = torch.optim.SGD(live.parameters(), 0.1)
    conv = live.model[0].conv.conv
    prune.l1_unstructured(conv, "weight", 0.3)
    prune.random_unstructured(conv, "weight", 0.3)
    before = forks.rows(live)
    yolosurgery.rewrite(live, stem="conv", optimizer=optimizer)
    material.assert_agree([forks.rows(live)], [before])
    assert set(optimizer.param_groups[0]["params"]) == set(live.parameters())


def save_wrapped(path, name, **state):
    """Save a tiny model inside a wrapper of the class `name`, with `state` as further attributes of the wrapper."""
    model = tiny.model()
    if name == "DataParallel":
        wrapper = torch.nn.DataParallel(model)
    else:
        wrapper = family.new_module(stand_in_class("models.common", name), model=model)
    vars(wrapper).update(state)
    pickler.write({"model": wrapper}, path, legacy=False)
    return path


def test_data_parallel(tmp_path, converted, yolov5):
    old = save_wrapped(tmp_path / "old.pt", "DataParallel")
    material.assert_agree(yolov5().predict(converted(old), [IMAGES])[0], material.our_outputs(tiny.model(), IMAGES))


def test_nothing_of_a_backends_state_is_passed_on(tmp_path, converted):
    evil = stand_in_class("evil", "run", Opaque)
    old = save_wrapped(tmp_path / "old.pt", "DetectMultiBackend", forward=evil, float=evil, _forward_hooks={0: evil})
    assert b"evil" in old.read_bytes()
    assert b"evil" not in converted(old).read_bytes()
    with pytest.raises(UnsafeFileError, match="replaces the method float"):
        yolosurgery.load(save_wrapped(tmp_path / "other.pt", "AutoShape", float=evil))


def test_a_wrapper_that_may_compute_is_not_removed(tmp_path):
    with pytest.raises(InputError, match="inside a Normalised, whose code may change"):
        yolosurgery.export(save_wrapped(tmp_path / "old.pt", "Normalised"), tmp_path / "m.onnx")


def zip_again(source, path, rename, extra_names=()):
    """Copy an archive's entries in reverse order, compressed and renamed, after some empty extra ones."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in extra_names:
            new.writestr(name, b"")
        for name in reversed(old.namelist()):
            new.writestr(rename(name), old.read(name))
    return path


@pytest.mark.parametrize(
    "rename",
    [lambda name: name.partition("/")[2], "my/best.pt/{}".format, lambda name: name.replace("/", "\\")],
    ids=["flat", "nested", "backslashes"],
)
def test_zipped_again(small, tmp_path, rename):
    junk = ["my/", "__MACOSX/my/._data.pkl", ".DS_Store"]
    tiny.assert_same_content(small, zip_again(small, tmp_path / "best.pt.zip", rename, junk))


@pytest.mark.parametrize("named", ["", "archive", "archive/data.pkl"])
def test_unzipped(small, tmp_path, converted, named):
    zipfile.ZipFile(small).extractall(tmp_path / "best")
    unzipped = tmp_path / "best" / named
    assert yolosurgery.convert(unzipped, tmp_path / "new.pt").passed
    tiny.assert_same_content(tmp_path / "new.pt", converted(small))
    assert yolosurgery.verify(unzipped, unzipped, imgsz=64).b.format == "checkpoint"


def test_an_unzipped_file_that_is_incomplete_or_not_alone(small, tmp_path):
    for name in "ab":
        zipfile.ZipFile(small).extractall(tmp_path / "runs" / name)
    with pytest.raises(InputError, match="several unzipped checkpoints"):
        yolosurgery.load(tmp_path / "runs")
    (tmp_path / "runs/a/archive/data/3").unlink()
    with pytest.raises(InputError, match="data/3 is missing"):
        yolosurgery.load(tmp_path / "runs" / "a")


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="this torch always writes checksums")
def test_a_file_without_checksums_is_read(small, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        pickler.write(yolosurgery.load(small).content, tmp_path / "off.pt", legacy=False)
    finally:
        torch.serialization.set_crc32_options(True)
    assert not any(entry.CRC for entry in zipfile.ZipFile(tmp_path / "off.pt").infolist())
    tiny.assert_same_content(small, tmp_path / "off.pt")


def test_a_wrong_checksum_is_refused(small, tmp_path):
    weight = yolosurgery.load(small).model.model[1].conv.weight.detach().numpy().tobytes()
    (tmp_path / "bad.pt").write_bytes(small.read_bytes().replace(weight, weight[::-1]))
    with pytest.raises(InputError, match="damaged .*CRC"):
        yolosurgery.load(tmp_path / "bad.pt")


def test_a_fork_is_saved_again_with_all_that_its_blocks_hold(tmp_path, converted):
    live = forks.model()
    held = {"table": np.eye(2, dtype="f4"), "part": slice(1, None), "squash": torch.tanh, "g": torch.nn.functional.gelu}
    vars(live.model[5]).update(held)
    groups = [{"params": [0, 1], "lr": np.float64(0.1)}] * 5  # as no release lays them out
    entries = {"optimizer": {"state": {}, "param_groups": groups}, "opt": {"data": pathlib.PureWindowsPath("a")}}
    new = converted(forks.save(live, tmp_path / "old.pt", **entries), rename_class={"cat": "lion"})
    assert not any(word in new.read_bytes() for word in (b"pathlib", b"numpy._core", b"numpy.core"))
    again = forks.load(new)
    assert again.names[0] == "lion"
    assert b"lr" in pickle.dumps(yolosurgery.load(new).content["optimizer"]["param_groups"])
    assert repr([vars(again.model[5])[name] for name in held]) == repr(list(held.values()))
    assert torch.equal(forks.rows(again), forks.rows(live))


@pytest.mark.parametrize("options", [{"strip": True}, {"rename_class": {"#0": "lion"}}])
def test_every_fork_can_be_stripped_and_renamed(shared, case, converted, options):
    for path in (*map(shared, material.FORKS), case("two_stream_fork")):
        tiny.assert_same_tensors(path, converted(path, **options))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ensemble", "Ensemble of 2 models.*Give each on its own"),
        ("torch_int8", "quantised by torch.*export --int8"),
        ("yolov8", "YOLOv8, not YOLOv5"),
        ("two_stream_fork", "takes two images"),
        ("nan", "model.1.conv.weight holds NaN"),
    ],
)
def test_an_unusable_file_is_named_for_what_it_is(case, cli, tmp_path, name, message):
    for command, output in (("convert", "new.pt"), ("export", "new.onnx")):
        result = cli(command, case(name), tmp_path / output)
        printed = " ".join(result.output.split())
        assert result.exit_code
        assert re.search(message, printed)
        assert not re.search("damaged|fresh copy|PASS", printed)


def test_the_advice_on_an_ensemble_works(case, converted, yolov5, tmp_path):
    yolov5().save_first_of_ensemble(case("ensemble"), tmp_path / "first.pt")
    assert converted(tmp_path / "first.pt").exists()


def test_what_inspect_finds(case, shared):
    assert "NaN or infinity in 1 tensor (model.1.conv.weight)" in yolosurgery.inspect(case("nan")).notes[0]
    assert "3 names, but its head has 1 class" in yolosurgery.inspect(case("three_names_one_class")).notes[0]
    assert yolosurgery.inspect(case("yolov8")).release.startswith("YOLOv8")
    paths = shared(material.HELMET), case("tiny"), case("mish")
    assert [yolosurgery.inspect(path).oldest_torch for path in paths] == ["1.6", "1.7", "1.9"]


def test_a_target_says_when_its_torch_is_too_old(case, convert):
    for name, count in (("mish", 1), ("tiny", 0)):
        _, report = convert(case(name), target="v5.0")
        assert sum("needs torch 1.9, for Mish" in note for note in report.notes) == count


def test_a_target_refuses_yolov8(case, converted):
    with pytest.raises(RequestError, match="this is YOLOv8 of the ultralytics package"):
        converted(case("yolov8"), target="v7.0")
