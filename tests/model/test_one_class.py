"""A model cut to one class predicts exactly, and trains from a copy whose class score is held at one."""

import pytest
import torch

import yolosurgery
from tests import material, tiny
from yolosurgery import ParityError
from yolosurgery.rewrites import classes

IMAGES = tiny.images().numpy()
SEGMENT = {9: [[8, 5], 1, "Segment", ["nc", "anchors", 8, 16]]}


def dog_columns(model):
    """Return a three-class model's outputs without the scores of its first and third class."""
    candidates, *prototypes = material.our_outputs(model, IMAGES)
    mask_columns = range(8, candidates.shape[2])
    return [candidates[..., [0, 1, 2, 3, 4, 6, *mask_columns]], *prototypes]


def assert_predicts_and_trains(in_release, path, expected):
    """Check that a release predicts `expected`, and trains from a model that differs only in scoring its class 1."""
    material.assert_agree(in_release.predict(path, [IMAGES])[0], expected)
    left_out, outputs = in_release.rebuild(path, IMAGES)
    assert not left_out
    assert outputs[0][..., 5].min() > 0.9999
    assert expected[0][..., 5].max() < 0.9999
    outputs[0][..., 5] = expected[0][..., 5]
    material.assert_agree(outputs, expected)


@pytest.mark.parametrize("target", ["v5.0", "v6.0", "v6.1", "v6.2", "v7.0"])
def test_in_each_release(small, converted, yolov5, tmp_path, target):
    new = converted(small, classes="dog", target=target)
    assert_predicts_and_trains(yolov5(target), new, dog_columns(small))
    yolov5(target).resume_and_step(new, tmp_path / "stepped.pt")  # up to v6.1, --weights restores the EMA too
    assert yolosurgery.load(new).content["updates"] == 0


def test_a_segmenter(saved, converted, yolov5):
    model = tiny.model(replace=SEGMENT)
    assert_predicts_and_trains(yolov5(), converted(saved(model), classes="dog"), dog_columns(model))


def test_converting_again_keeps_both(small, convert, converted, yolov5):
    path, report = convert(small, classes="dog")
    assert yolosurgery.inspect(path).training_state == []
    assert "train.py starts from" in report.notes[-1]
    expected = dog_columns(small)
    for options in ({"strip": True}, {"c3": "full", "stem": "conv"}, {"target": "v7.0"}, {"classes": "dog"}):
        path = converted(path, **options)
        assert_predicts_and_trains(yolov5(), path, expected)


@pytest.mark.parametrize("target", ["v4.0", "ultralytics"])
def test_a_target_that_holds_one_model_gets_the_exact_one(small, convert, converted, yolov5, target):
    retargeted = converted(converted(small, classes="dog"), target=target)
    there, report = convert(retargeted, stem="conv")
    assert "do not train from it" in report.notes[-1]
    assert list(yolosurgery.load(there).models) == ["model"]
    back = converted(there, target="v7.0")
    assert_predicts_and_trains(yolov5(), back, dog_columns(small))


def test_files_that_may_be_for_v4_stay_exact(sample, convert, converted):
    new, report = convert(sample("v4.0"), classes=[1])
    assert "--target v7.0" in report.notes[-1]
    assert list(yolosurgery.load(new).models) == ["model"]
    assert yolosurgery.load(converted(new, target="v5.0")).has_training_copy


def test_a_live_model_stays_exact_and_is_saved_with_its_copy(yolov5, tmp_path):
    model = tiny.model()
    expected = dog_columns(model)
    report = yolosurgery.rewrite(model, classes="dog")
    assert "yolosurgery.save" in report.notes[-1]
    yolosurgery.save(model, tmp_path / "dog.pt")
    material.assert_agree(material.our_outputs(model, IMAGES), expected)
    assert_predicts_and_trains(yolov5(), tmp_path / "dog.pt", expected)


def test_a_copy_that_was_trained_is_not_thrown_away(small, converted, saved):
    checkpoint = yolosurgery.load(converted(small, classes="dog"))
    checkpoint.content["model"].model[1].bn.bias = torch.nn.Parameter(torch.ones(16).half())
    training_copy = yolosurgery.load(converted(saved(checkpoint))).content["model"]
    assert training_copy.model[1].bn.bias.eq(1).all()


def test_other_models_get_no_copy(saved, converted, small):
    for path in (converted(small, classes="dog,cat"), converted(saved(tiny.model(nc=1)), target="v7.0")):
        assert list(yolosurgery.load(path).models) == ["model"]


def test_the_model_that_predicts_is_the_one_checked(small, converted, monkeypatch):
    build = classes._build
    monkeypatch.setattr(classes, "_build", lambda make, sources: build(make, [0]))
    with pytest.raises(ParityError, match="scores differ"):
        converted(small, classes="dog")
