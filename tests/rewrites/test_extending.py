"""--add-classes, --strides and --channels."""

import numpy as np
import pytest
import torch

import yolosurgery
from tests import forks, material, tiny
from yolosurgery import ParityError, RequestError
from yolosurgery.model.copies import trainable_copy
from yolosurgery.model.head import Head
from yolosurgery.rewrites import classes, image_channels

IMAGES = tiny.images().numpy()


def rows_of(source, images=IMAGES):
    return material.our_outputs(source, images)[0]


@pytest.mark.parametrize(("name", "code"), [(material.YOLOV5S, "v5.0"), ("user_tiny_sign", None), ("v7.0_seg", None)])
def test_added_classes_in_stock(sample, converted, yolov5, name, code):
    new, count = converted(sample(name), add_classes="drone,kite 2"), len(yolosurgery.inspect(sample(name)).names)
    images, expected = material.reference(name)
    left_out, found = yolov5(code).rebuild(new, images)
    if count == 1:  # the model that trains is not the one that predicts
        found = yolov5(code).predict(new, [images])[0]
    assert not left_out and yolosurgery.inspect(new).names[count:] == ["drone", "kite 2"]
    assert 0 < found[0][..., 5 + count : 7 + count].max() < 0.001
    material.assert_agree([np.delete(found[0], [5 + count, 6 + count], 2), *found[1:]], expected)


def test_a_class_that_was_trained_alone_can_be_trained_beside_others(sample, converted):
    def biases(network):
        return torch.cat([conv.bias.view(3, -1)[:, 5] for conv in network.root.model[-1].m])

    weights = yolosurgery.load(converted(sample("user_tiny_sign"), add_classes="drone")).weights
    assert biases(weights.predicting).min() > 5 and biases(weights.trained).max() == 3


def test_a_model_that_forgot_its_deepest_stride_gets_it_back(sample, converted, yolov5, saved):
    cut = converted(sample("crops_n"), strides="8,16")
    assert f"--weights {cut} --data data.yaml --img 320 --noautoanchor" in " ".join(converted.report.notes)
    tuned = yolosurgery.load(cut).model
    tuned.stride = tuned.model[-1].stride.clone()  # as train.py rebuilds it
    assert yolosurgery.load(converted(saved(tuned), strip=True)).model.stride.max() == 32


@pytest.mark.parametrize(
    "steps", [[{"channels": 1}], [{"channels": 4}], [{"classes": "bird,cat"}, {"add_classes": "fox"}]]
)
def test_verify_takes_what_convert_passed(small, converted, steps):
    new = small
    for options in steps:
        new = converted(new, **options)
    assert yolosurgery.verify(small, new, imgsz=64).passed
    damaged = yolosurgery.load(new).model
    damaged.model[-1].m[0].bias.data += 0.1
    assert not yolosurgery.verify(small, damaged, imgsz=64).passed


def test_any_list_in_any_order(small, converted):
    new = converted(small, add_classes=["fox", "a, b"], classes=["fox", "bird", 0], rename_class={"cat": "lynx"})
    assert yolosurgery.inspect(new).names == ["fox", "bird", "lynx", "a, b"]
    assert np.allclose(rows_of(new)[..., [6, 7]], rows_of(small)[..., [7, 5]], atol=1e-6)
    assert yolosurgery.inspect(converted(small, add_classes="x,y", classes="y,x")).names == ["y", "x"]
    converted(converted(small, add_classes="fox"), add_classes="fox")
    assert converted.report.changes == []


def test_a_new_class_has_a_gradient(small, converted, yolov5):
    gradient = yolov5().gradients(converted(small, add_classes="fox"), np.concatenate([IMAGES, IMAGES[..., ::-1]]))
    assert np.abs(gradient["model.9.m.0.weight"].reshape(2, 9, -1)[:, 8]).min() > 0


def test_a_model_that_was_cut_to_one_class_gets_its_scores_back(small, converted):
    new = converted(converted(small, classes="dog"), add_classes="fox")
    assert yolosurgery.load(new).content["ema"] is None
    assert np.allclose(rows_of(new)[..., 5], rows_of(small)[..., 6], atol=1e-6)


def test_other_heads_take_new_classes(sample, converted):
    converted(sample(material.CLASSIFIER), add_classes="new")
    reports = [converted.report, yolosurgery.rewrite(tiny.anchor_free(), add_classes="new", optimizer=None)]
    reports += [
        yolosurgery.rewrite(forks.model(head), add_classes="new", classes="new,dog") for head in ("Detect", "Pose")
    ]
    for report in reports:
        assert report.parity.whole_model and "scores that must be silent" in [m.name for m in report.parity.outputs]


def test_a_new_class_that_is_not_silent_fails(sample, converted, monkeypatch):
    monkeypatch.setattr(classes, "QUIET", -4.0)
    with pytest.raises(ParityError, match="must be silent reach 0.018"):
        converted(sample("crops_n"), add_classes="leek")


@pytest.mark.parametrize(("strides", "code"), [("8,16", "v5.0"), ([32, 8], None), (16, None)])
def test_kept_levels_in_stock(sample, converted, yolov5, strides, code):
    new = converted(sample("crops_n"), strides=strides, target=code)
    kept, every = yolosurgery.inspect(new).strides, rows_of(sample("crops_n"))
    levels = dict(zip((8, 16, 32), np.split(every, [288, 360], 1), strict=True))
    left_out, rebuilt = yolov5(code).rebuild(new, IMAGES)
    assert not left_out and yolosurgery.load(new).model.stride.max() == 32
    for found in (rebuilt, yolov5(code).predict(new, [IMAGES])[0]):
        material.assert_agree(found, [np.concatenate([levels[stride] for stride in kept], 1)])
    assert converted.report.layer_map[21:] == ([[21], [22], [23], [24]] if 32 in kept else [[], [], [], [21]])


def test_the_levels_of_other_heads(shared, converted, tmp_path):
    assert yolosurgery.rewrite(tiny.anchor_free(), strides=8, optimizer=None).parity.whole_model
    assert yolosurgery.rewrite(forks.model("Pose"), strides=16, classes="dog,cat").layer_map[6:] == [[], [], [], [6]]
    assert yolosurgery.inspect(converted(shared("v1.0"), strides="8,32", target="v7.0")).strides == [32, 8]
    deep = converted(shared("v5.0_p6"), strides="8,16")
    assert any("multiple of 64" in note for note in converted.report.notes)
    assert yolosurgery.export(deep, tmp_path / "deep.onnx", imgsz=128).passed


def test_the_wrong_level_fails(sample, converted, monkeypatch):
    def with_the_first_anchors(head, levels, keep=Head.keep_levels):
        head.module.anchors = head.module.anchors[[0, 0, 0]]
        keep(head, levels)

    monkeypatch.setattr(Head, "keep_levels", with_the_first_anchors)
    with pytest.raises(ParityError, match="boxes differ"):
        converted(sample("crops_n"), strides="8,16")


@pytest.mark.parametrize("name", [material.HELMET, "crops_n"])
def test_one_channel_and_more_in_stock(sample, converted, yolov5, name):
    gray, more = IMAGES[:, :1], np.concatenate([IMAGES, IMAGES[:, :2, ::-1]], 1)
    for images, as_before in ((gray, gray.repeat(3, 1)), (more, IMAGES)):
        new = converted(sample(name), channels=images.shape[1], target="v7.0")
        assert yolov5().rebuild(new, images)[0] == []
        material.assert_agree(yolov5().predict(new, [images])[0], [rows_of(sample(name), as_before)])


def test_extra_channels_learn(small, converted):
    model = trainable_copy(yolosurgery.load(converted(small, channels=4, stem="conv")).model)
    model(torch.cat([tiny.images(4), tiny.images(4).flip(3)]))[0][..., 4].sum().backward()
    assert not model.model[0].conv.weight[:, 3].any() and model.model[0].conv.weight.grad[:, 3].all()


def test_channels_of_other_stems(small, converted):
    assert yolosurgery.rewrite(forks.model(), channels=1).parity.whole_model
    assert yolosurgery.inspect(converted(converted(small, channels=1), channels=4)).input_channels == 4


def test_a_mean_in_place_of_the_sum_fails(sample, converted, monkeypatch):
    build = image_channels._build
    monkeypatch.setattr(image_channels, "_build", lambda mixing, make: build(mixing / 3, make))
    with pytest.raises(ParityError, match="layer 0"):
        converted(sample("crops_n"), channels=1)


def test_all_together_with_a_recovery_and_a_page(small, converted, quick, tmp_path):
    options = {"add_classes": "fox", "classes": "fox,dog", "strides": 8, "report": tmp_path / "page.html"}
    converted(small, act="relu6", **options, **quick)
    assert converted.report.recovery.after.score > converted.report.recovery.before.score / 4
    converted(small, channels=1, c3="full", force=True, **options)
    assert converted.report.parity.whole_model and "Detections" in (tmp_path / "page.html").read_text()


def test_in_a_yaml(converted, yolov5):
    new = converted(
        material.PROJECT / "model_yamls" / "yolov5n_focus.yaml", add_classes="a", strides="8,16", channels=1
    )
    shapes = yolov5().shapes_of_yaml(new)
    assert shapes["model.0.conv.conv.weight"][1] == 4 and shapes["model.21.m.1.bias"] == (258,)


def test_act_on_some_layers(small, converted, yolov5):
    new = converted(small, act="relu6", layers="0,2", allow_lossy=True)
    acts = [type(module).__name__ for module in (yolosurgery.load(new).model.model[n].act for n in (1, 2))]
    assert acts == ["SiLU", "ReLU6"] and converted.report.changes[0].layers == [0, 2]
    material.assert_agree(yolov5().rebuild(new, IMAGES)[1], [rows_of(new)])
    new = converted(small, act="relu", layers="3,5,8", allow_lossy=True)
    material.assert_agree(yolov5().rebuild(new, IMAGES)[1], [rows_of(new)])
    converted(small, act="relu", layers=3, allow_lossy=True)
    assert "would rebuild layer 3 with another" in converted.report.notes[0]


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("crops_n", {"add_classes": "leek,soya"}, "'soya', which is class 4"),
        ("crops_n", {"add_classes": "leek,leek"}, "twice"),
        ("crops_n", {"add_classes": "tomato", "classes": "banana"}, "List it in classes= instead"),
        ("crops_n", {"add_classes": "3", "rename_class": {"3": "three"}}, "ambiguous"),
        ("crops_n", {"add_classes": "leek", "rename_class": {"leek": "onion"}}, "which is new"),
        ("crops_n", {"add_classes": [3]}, "takes the names"),
        (material.MIDRUN, {"add_classes": "leek"}, "middle of a run"),
        ("crops_n", {"strides": "8,64"}, "no level of stride 64. Choose from 8, 16, 32"),
        ("crops_n", {"strides": "P3"}, "such as 8,16"),
        ("v7.0_seg", {"strides": 16}, "masks are made from the level of stride 8"),
        (material.CLASSIFIER, {"strides": 8}, "no detection levels"),
        (material.CLASSIFIER, {"channels": 1}, "normalises"),
        ("crops_n", {"channels": 2}, "Give 1, or more than 3"),
        ("crops_n", {"channels": 1, "act": "relu", "recover": "photos"}, "a run of its own"),
        ("focus_ghost_pose", {"channels": 1}, "not stock"),
    ],
)
def test_refusals(sample, converted, name, options, reason):
    with pytest.raises(RequestError, match=reason):
        converted(sample(name), **options)
