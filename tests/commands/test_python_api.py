"""What a caller in Python sees: reports that print, errors that name keywords, and one numbering."""

import pickle
import re

import pytest

import yolosurgery
from tests import material, tiny
from yolosurgery import InputError, RequestError, UndecidedError


def test_a_report_prints_as_the_command_does(small, cli, tmp_path):
    arguments = small, tmp_path / "new.pt"
    printed = cli("convert", *arguments, "--c3", "full").stdout.strip()
    report = yolosurgery.convert(*arguments, c3="full", force=True)
    assert str(report) == repr(report) == printed
    assert str(yolosurgery.inspect(small)) == cli("inspect", small).stdout.strip()
    assert str(yolosurgery.rewrite(tiny.model(), optimizer=None)).startswith("PASS  The new model computes the same.")
    assert pickle.loads(pickle.dumps(yolosurgery.convert)) is yolosurgery.convert


def test_one_numbering(saved, convert):
    model = tiny.model([-1, 1, "Conv", [16, 6, 2, 2]])
    tiny.make_foreign(model.model[5], "Attention")
    _, report = convert(saved(model), stem="conv2-3", c3="full", layers=3)
    report = report
    assert report.layer_map == [[0, 1], [2], [3], [4, 5, 6], [7], [8], [9], [10], [11], [12]]
    assert "Attention (layer 5)" in report.unknown_blocks[0]
    assert "yaml row of layer 0 " in " ".join(report.notes)
    assert "0 → 0, 1; 1, 2 → 2, 3; 3 → 4–6; 4–9 → 7–12" in re.sub(r"\s+", " ", str(report))


def test_errors_name_keywords_in_python_and_flags_in_the_shell(small, cli, tmp_path):
    with pytest.raises(RequestError, match=r'^act="relu" changes .* Pass recover= with .* or allow_lossy=True to'):
        yolosurgery.convert(small, tmp_path / "new.pt", act="relu")
    assert "--act relu changes" in cli("convert", small, tmp_path / "new.pt", "--act", "relu").stderr


def test_a_path_that_looks_like_an_option_is_quoted_as_it_is(tmp_path):
    path = tmp_path / "my --strip run" / "a.pt"
    with pytest.raises(InputError, match=re.escape(str(path))):
        yolosurgery.inspect(path)


def test_accuracy_only(shared, converted, cli, few_images, tmp_path):
    old = shared(material.YOLOV5N)
    options = {"data": few_images, "imgsz": 192, "accuracy_only": True}
    report = yolosurgery.verify(old, converted(old, add_classes="new", classes=["new", *range(79, -1, -1)]), **options)
    assert report.passed
    assert report.accuracy.overall.map50.difference == 0 < report.accuracy.overall.map50.a
    assert "PASS (accuracy only)" in str(report)
    assert "same" not in str(report)
    coarse = converted(old, strides="8,16", channels=1)
    arguments = "--data", few_images, "--imgsz", 192, "--accuracy-only"
    assert "mAP50-95 drops" in cli("verify", old, coarse, *arguments, "--report", tmp_path / "page.html").stdout
    assert cli("verify", old, coarse, *arguments, "--max-map-drop", 0.1).exit_code == 0
    assert not yolosurgery.verify(old, converted(old, classes="person"), **options).passed
    misspelt = converted(old, rename_class={"person": "persn"})
    assert (
        "no class called persn, so that was not scored" in yolosurgery.verify(misspelt, misspelt, **options).notes[-1]
    )
    with pytest.raises(UndecidedError, match="could not drop"):
        yolosurgery.verify(tiny.model(nc=80, seed=1), tiny.model(nc=80), **options)
    assert "Add --data" in cli("verify", old, coarse, "--accuracy-only").stderr
