"""What --recover takes as photos, and what it says before any work."""

import os
import shutil
import signal
from itertools import islice
from pathlib import Path

import pytest
import torch
from PIL import Image

import yolosurgery
from tests import material, tiny
from yolosurgery import InputError, RequestError, UndecidedError
from yolosurgery.data.images import InputFormat
from yolosurgery.data.sources import find_images
from yolosurgery.nn.phases import PhaseOrder
from yolosurgery.recovery import loader, trainer
from yolosurgery.recovery.data_split import _choose_held_out


@pytest.fixture
def no_work(monkeypatch):
    for name in ("refit", "FisherImportance"):
        monkeypatch.setattr(trainer, name, lambda *arguments: pytest.fail("the work began"))


def test_each_way_to_name_them(photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "set [1]" / "images")
    names = sorted(path.name for path in folder.iterdir())
    (folder.parent / "list.txt").write_bytes("\r\n".join(f".\\images\\{name}" for name in names).encode("utf-8-sig"))
    (folder.parent / "data.yaml").write_text("train: ../images\nval: elsewhere\n")  # no labels, and no classes
    for source in (folder, photos / "*.jpg", folder.parent / "list.txt", folder.parent / "data.yaml"):
        found = find_images(source)
        assert [path.name for path in found] == names
        assert all(path.is_file() for path in found)
    (folder.parent / "data.yaml").write_text("val: images\n")
    assert [path.name for path in find_images(folder.parent / "data.yaml")] == names
    (folder.parent / "data.yaml").write_text("nc: 1\n")
    with pytest.raises(InputError, match="`train`"):
        find_images(folder.parent / "data.yaml")


def test_unusable_photos_are_named_and_change_nothing(small, convert, quick, photos, tmp_path, cli):
    folder = shutil.copytree(photos, tmp_path / "photos")
    clean, _ = convert(small, act="relu", **{**quick, "recover": folder})
    (folder / "cut short.jpg").write_bytes((folder / "00.jpg").read_bytes()[:900])
    (folder / "text.png").write_text("<html>")
    Image.new("RGB", (64, 64), "black").save(folder / "black.png")
    shutil.copy(folder / "01.jpg", folder / "01 copy.jpg")
    new, report = convert(small, act="relu", **{**quick, "recover": folder})
    skipped = [os.path.basename(image.path) for image in report.recovery.skipped_images]
    assert skipped == ["black.png", "cut short.jpg", "text.png"]
    tiny.assert_same_tensors(new, clean)
    result = cli("convert", small, tmp_path / "n.pt", "--act", "relu", "--recover", folder, "--imgsz", 64, "--steps", 0)
    assert "text.png" in "".join(result.stdout.split())


@pytest.mark.parametrize("left", [20, 0])
def test_photos_that_vanish_lose_no_work(small, convert, quick, photos, tmp_path, monkeypatch, left):
    def progress(done, total, doing):
        if doing.startswith("distilling") and done == 3:
            for path in sorted(folder.iterdir())[left:]:
                path.unlink()

    folder = shutil.copytree(photos, tmp_path / "photos")
    monkeypatch.setattr(trainer, "_MIN_STEPS_BETWEEN_EVALUATIONS", 2)
    monkeypatch.setattr(loader, "_CACHE_BUDGET_BYTES", 0)
    _, report = convert(small, act="relu", **{**quick, "recover": folder, "steps": 6}, progress=progress)
    recovery = report.recovery
    assert recovery.skipped_images
    assert recovery.best_step is not None
    assert (recovery.steps == 6) == bool(left)
    assert any("ended early" in note for note in report.notes) != bool(left)


def test_the_cache_saves_decoding_and_changes_no_sample(photos, monkeypatch):
    def draw(budget):
        decoded.clear()
        monkeypatch.setattr(loader, "_CACHE_BUDGET_BYTES", budget)
        source = loader.AugmentedLoader(find_images(photos), InputFormat((32, 32), 3, None, False), seed=0)
        samples = torch.cat(list(islice(source.batches(8, "cpu"), 12)))
        assert sum(image.nbytes for image in source._cache.values()) <= budget
        return samples, len(decoded)

    decoded = []
    read_image = loader.read_image
    monkeypatch.setattr(loader, "read_image", lambda path, at_least: decoded.append(path) or read_image(path, at_least))
    (uncached, without), (partly, with_some), (cached, with_all) = map(draw, (0, 40_000, 1 << 30))
    assert torch.equal(uncached, cached) and torch.equal(partly, cached)
    assert without > with_some > with_all


def test_some_held_out_photos_have_something_in_them():
    findings = {Path(str(number)): {0} if number < 8 else set() for number in range(40)}
    chosen = _choose_held_out(findings, 5, is_classifier=False)
    assert len(chosen) == 5
    assert 4 <= sum(bool(findings[path]) for path in chosen) < 8


def test_too_few_photos(small, converted, quick, photos, tmp_path, no_work):
    for number in range(20):
        shutil.copy(photos / f"0{number % 5}.jpg", tmp_path / f"{number}.jpg")
    (tmp_path / "bad.jpg").write_text("no")
    with pytest.raises(InputError, match="has 5 usable photos, and needs at least 16.*bad.jpg.* 15 of the files"):
        converted(small, act="relu", **{**quick, "recover": tmp_path})


def test_photos_in_which_the_original_finds_nothing(shared, converted, quick, no_work):
    with pytest.raises(InputError, match="finds nothing in any of the 24 photos tried at 64×64"):
        converted(shared("crops_n"), prune=0.3, **quick)


def test_classes_that_the_photos_lack_are_named(saved, convert, quick):
    model = tiny.model()
    for conv in model.model[-1].m:
        conv.bias.data.view(2, -1)[:, 6] = -20
    _, report = convert(saved(model), act="relu", **quick)
    assert any("fewer than 5" in note and "dog (0)" in note for note in report.notes)


def test_one_photo_of_a_class_is_too_little_evidence(shared, convert, quick):
    folder = material.SHARED / "crops" / "train" / "images"
    photos = [*sorted(folder.glob("carrot*"))[:20], next(folder.glob("orange*"))]
    _, report = convert(shared("crops_n"), act="hardswish", **{**quick, "recover": photos, "imgsz": 160, "steps": 0})
    (note,) = (note for note in report.notes if "fewer than 5" in note)
    assert "orange (1)" in note
    assert "carrot" not in note


def test_the_scored_images_are_not_learned_from(shared, crops, convert, monkeypatch, brief):
    monkeypatch.setattr(trainer, "refit", lambda *arguments: None)
    options = {"act": "hardswish", "data": crops, "steps": 0, "imgsz": 160}
    _, report = convert(shared("crops_n"), recover=[crops, crops.with_name("valid.txt")], **options)
    assert report.recovery.photos == 28
    assert "left out the 48 photos" in "".join(report.notes)
    _, report = convert(shared("crops_n"), recover=crops.with_name("valid.txt"), **options)
    assert "learned from the images that --data scores" in "".join(report.notes)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"act": None}, "Add one"),
        ({"recover": None}, "steps= belongs to recover="),
        ({"recover": []}, "takes photos"),
        ({"steps": -1}, "steps= takes a whole number"),
        ({"batch": 0}, "batch= takes a whole number"),
        ({"imgsz": 100}, "multiple of the stride"),
        ({"device": "cuda:9"}, "no CUDA device"),
        ({"max_map_drop": 0.1}, "Add data="),
        ({"max_map_drop": 5, "data": "data.yaml"}, "write 0.05"),
        ({"classes": "unicorn"}, "no class 'unicorn'"),
        ({"spp": "sppf", "target": "v5.0"}, "has no SPPF"),
        ({"prune": 0.95}, "The most is"),
    ],
    ids=str,
)
def test_a_bad_request_does_not_wait_for_the_training(small, converted, quick, no_work, options, reason):
    with pytest.raises(RequestError, match=reason):
        converted(small, **{"act": "relu", **quick, **options})


def test_nor_does_a_gate_that_could_not_close(saved, converted, quick, few_images, no_work):
    for conv in (model := tiny.model(nc=80)).model[-1].m:
        conv.bias.data -= 4
    with pytest.raises(UndecidedError, match="could not drop"):
        converted(saved(model), act="relu", **quick, data=few_images, max_map_drop=0.05)


def test_nor_does_a_data_set_with_most_images_missing(shared, converted, crops, tmp_path, no_work):
    listed = crops.with_name("valid.txt").read_text().splitlines()[:6]
    (tmp_path / "valid.txt").write_text("\n".join([*listed, *(f"gone{number}.jpg" for number in range(7))]))
    data = shutil.copy(crops, tmp_path)
    with pytest.raises(UndecidedError, match="7 of the 13 images were skipped"):
        converted(shared("crops_n"), act="relu", recover=crops, data=data, max_map_drop=0.1)


def test_models_that_cannot_teach(shared, saved, converted, quick, no_work):
    (broken := tiny.model()).model[1].conv.weight.data[0] = float("nan")
    (reordered := yolosurgery.load(shared(material.YOLOV5S)).model).model[0].conv.conv.weight.data.copy_(
        tiny.restacked(reordered.model[0].conv.conv.weight.data, PhaseOrder(((0, 0), (0, 1), (1, 0), (1, 1)), False))
    )
    for model, reason in ((broken, "NaN"), (tiny.model(ch=4), "4 channels"), (reordered, "copy the wrong model")):
        with pytest.raises((InputError, RequestError), match=reason):
            converted(saved(model), act="relu", **quick)


def test_a_model_that_has_the_form_already_keeps_its_weights(saved, convert, quick, no_work):
    old = saved(tiny.model(activation="nn.ReLU()"))
    new, report = convert(old, act="relu", **quick)
    tiny.assert_same_tensors(new, old)
    assert report.recovery is None
    assert report.parity.whole_model


@pytest.mark.parametrize(("stage", "steps"), [("refitting", 0), ("distilling", 1)])
def test_ctrl_c_writes_the_best_so_far_and_a_second_writes_nothing(small, quick, tmp_path, stage, steps):
    def pressing(times):
        left = [times]

        def progress(done, total, doing):
            while left[0] and doing.startswith(stage):
                left[0] -= 1
                signal.raise_signal(signal.SIGINT)

        return progress

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in background jobs
    try:
        options = {"act": "relu", **quick, "steps": 10_000}
        recovery = yolosurgery.convert(small, tmp_path / "once.pt", progress=pressing(1), **options).recovery
        assert (recovery.steps, recovery.planned_steps) == (steps, 10_000)
        assert recovery.best_step is not None
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        with pytest.raises(KeyboardInterrupt):
            yolosurgery.convert(small, tmp_path / "twice.pt", progress=pressing(2), **options)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["once.pt", small.name]
