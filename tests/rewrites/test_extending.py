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


def predictions_of(source, images=IMAGES):
    return material.our_outputs(source, images)[0]


@pytest.mark.parametrize(
    ("name", "version"), [(material.YOLOV5S, "v5.0"), ("user_tiny_sign", None), ("v7.0_seg", None)]
)
def test_added_classes_in_stock(sample, converted, yolov5, name, version):
    old_count = len(yolosurgery.load(sample(name)).model.names)
    new = converted(sample(name), add_classes="drone,kite 2")
    images, expected = material.reference(name)
    left_out, found = yolov5(version).rebuild(new, images)
    if old_count == 1:  # the model that trains is not the one that predicts
        found = yolov5(version).predict(new, [images])[0]
    assert not left_out
    assert yolosurgery.inspect(new).names[old_count:] == ["drone", "kite 2"]
    predictions, *prototypes = found
    added_columns = [5 + old_count, 6 + old_count]
    assert 0 < predictions[..., added_columns].max() < 0.001
    material.assert_agree([np.delete(predictions, added_columns, 2), *prototypes], expected)


def test_a_class_that_was_trained_alone_can_be_trained_beside_others(sample, converted):
    def biases(network):
        return torch.cat([conv.bias.view(3, -1)[:, 5] for conv in network.root.model[-1].m])

    weights = yolosurgery.load(converted(sample("user_tiny_sign"), add_classes="drone")).weights
    assert biases(weights.predicting).min() > 5
    assert biases(weights.trained).max() == 3


def test_a_model_that_forgot_its_deepest_stride_gets_it_back(sample, convert, converted, saved):
    cut, report = convert(sample("crops_n"), strides="8,16")
    assert f"--weights {cut} --data data.yaml --img 320 --noautoanchor" in " ".join(report.notes)
    tuned = yolosurgery.load(cut).model
    tuned.stride = tuned.model[-1].stride.clone()  # as train.py rebuilds it
    assert yolosurgery.load(converted(saved(tuned), strip=True)).model.stride.max() == 32


@pytest.mark.parametrize(
    "steps", [[{"channels": 1}], [{"channels": 4}], [{"classes": "bird,cat"}, {"add_classes": "fox"}]]
)
@pytest.mark.slow
def test_verify_takes_what_convert_passed(small, converted, steps):
    new = small
    for options in steps:
        new = converted(new, **options)
    assert yolosurgery.verify(small, new, imgsz=64).passed
    damaged = yolosurgery.load(new).model
    damaged.model[-1].m[0].bias.data += 0.1
    assert not yolosurgery.verify(small, damaged, imgsz=64).passed


def test_any_list_in_any_order(small, convert, converted):
    new = converted(small, add_classes=["fox", "a, b"], classes=["fox", "bird", 0], rename_class={"cat": "lynx"})
    assert yolosurgery.inspect(new).names == ["fox", "bird", "lynx", "a, b"]
    assert np.allclose(predictions_of(new)[..., [6, 7]], predictions_of(small)[..., [7, 5]], atol=1e-6)
    assert yolosurgery.inspect(converted(small, add_classes="x,y", classes="y,x")).names == ["y", "x"]
    _, report = convert(converted(small, add_classes="fox"), add_classes="fox")
    assert report.changes == []


def test_a_new_class_has_a_gradient(small, converted, yolov5):
    gradient = yolov5().gradients(converted(small, add_classes="fox"), np.concatenate([IMAGES, IMAGES[..., ::-1]]))
    assert np.abs(gradient["model.9.m.0.weight"].reshape(2, 9, -1)[:, 8]).min() > 0


def test_a_model_that_was_cut_to_one_class_gets_its_scores_back(small, converted):
    new = converted(converted(small, classes="dog"), add_classes="fox")
    assert yolosurgery.load(new).content["ema"] is None
    assert np.allclose(predictions_of(new)[..., 5], predictions_of(small)[..., 6], atol=1e-6)


def assert_silence_was_checked(report):
    assert report.parity.whole_model
    assert "scores that must be silent" in [measure.name for measure in report.parity.outputs]


def test_a_classifier_takes_new_classes(sample, convert):
    _, report = convert(sample(material.CLASSIFIER), add_classes="new")
    assert_silence_was_checked(report)


def test_an_anchor_free_head_takes_new_classes():
    assert_silence_was_checked(yolosurgery.rewrite(tiny.anchor_free(), add_classes="new", optimizer=None))


@pytest.mark.parametrize("head", ["Detect", "Pose"])
def test_a_forks_head_takes_new_classes(head):
    assert_silence_was_checked(yolosurgery.rewrite(forks.model(head), add_classes="new", classes="new,dog"))


def test_a_new_class_that_is_not_silent_fails(sample, converted, monkeypatch):
    monkeypatch.setattr(classes, "SUPPRESSED_LOGIT", -4.0)
    with pytest.raises(ParityError, match="must be silent reach 0.018"):
        converted(sample("crops_n"), add_classes="leek")


@pytest.fixture(scope="module")
def crops_levels(sample):
    """What crops_n predicts for IMAGES, by stride."""
    levels = np.split(predictions_of(sample("crops_n")), [288, 360], 1)
    return dict(zip((8, 16, 32), levels, strict=True))


@pytest.mark.parametrize(("strides", "version"), [("8,16", "v5.0"), ([32, 8], None), (16, None)])
def test_kept_levels_in_stock(sample, convert, yolov5, crops_levels, strides, version):
    new, report = convert(sample("crops_n"), strides=strides, target=version)
    model = yolosurgery.load(new).model
    kept = model.model[-1].stride.tolist()
    left_out, rebuilt = yolov5(version).rebuild(new, IMAGES)
    assert not left_out
    assert model.stride.max() == 32
    expected = np.concatenate([crops_levels[stride] for stride in kept], 1)
    material.assert_agree(rebuilt, [expected])
    material.assert_agree(yolov5(version).predict(new, [IMAGES])[0], [expected])
    assert report.layer_map[21:] == ([[21], [22], [23], [24]] if 32 in kept else [[], [], [], [21]])


def test_the_levels_of_an_anchor_free_head():
    assert yolosurgery.rewrite(tiny.anchor_free(), strides=8, optimizer=None).parity.whole_model


def test_the_levels_of_a_forks_head():
    report = yolosurgery.rewrite(forks.model("Pose"), strides=16, classes="dog,cat")
    assert report.layer_map[6:] == [[], [], [], [6]]


def test_the_levels_of_the_first_release(shared, converted):
    assert yolosurgery.inspect(converted(shared("v1.0"), strides="8,32", target="v7.0")).strides == [32, 8]


def test_a_backbone_that_goes_deeper_than_the_kept_levels(shared, convert, tmp_path):
    new, report = convert(shared("v5.0_p6"), strides="8,16")
    assert any("multiple of 64" in note for note in report.notes)
    assert yolosurgery.export(new, tmp_path / "deep.onnx", imgsz=128).passed


def test_the_wrong_level_fails(sample, converted, monkeypatch):
    def with_the_first_anchors(head, levels, keep=Head.keep_levels):
        head.module.anchors = head.module.anchors[[0, 0, 0]]
        keep(head, levels)

    monkeypatch.setattr(Head, "keep_levels", with_the_first_anchors)
    with pytest.raises(ParityError, match="boxes differ"):
        converted(sample("crops_n"), strides="8,16")


@pytest.mark.parametrize("name", [material.HELMET, "crops_n"])
def test_one_channel_and_more_in_stock(sample, converted, yolov5, name):
    gray = IMAGES[:, :1]
    five_channels = np.concatenate([IMAGES, IMAGES[:, :2, ::-1]], 1)
    for images, as_before in ((gray, gray.repeat(3, 1)), (five_channels, IMAGES)):
        new = converted(sample(name), channels=images.shape[1], target="v7.0")
        assert yolov5().rebuild(new, images)[0] == []
        material.assert_agree(yolov5().predict(new, [images])[0], [predictions_of(sample(name), as_before)])


def test_extra_channels_learn(small, converted):
    model = trainable_copy(yolosurgery.load(converted(small, channels=4, stem="conv")).model)
    model(torch.cat([tiny.images(4), tiny.images(4).flip(3)]))[0][..., 4].sum().backward()
    assert not model.model[0].conv.weight[:, 3].any()
    assert model.model[0].conv.weight.grad[:, 3].all()


def test_channels_of_other_stems(small, converted):
    assert yolosurgery.rewrite(forks.model(), channels=1).parity.whole_model
    assert yolosurgery.inspect(converted(converted(small, channels=1), channels=4)).input_channels == 4


def test_a_mean_in_place_of_the_sum_fails(sample, converted, monkeypatch):
    build = image_channels._build
    monkeypatch.setattr(image_channels, "_build", lambda mixing, make: build(mixing / 3, make))
    with pytest.raises(ParityError, match="layer 0"):
        converted(sample("crops_n"), channels=1)


def test_all_together_with_a_recovery_and_a_page(small, convert, quick, tmp_path):
    options = {"add_classes": "fox", "classes": "fox,dog", "strides": 8, "report": tmp_path / "page.html"}
    _, report = convert(small, act="relu6", **options, **quick)
    assert report.recovery.after.score > report.recovery.before.score / 4
    _, report = convert(small, channels=1, c3="full", force=True, **options)
    assert report.parity.whole_model
    assert "The images that differ most" in (tmp_path / "page.html").read_text()


def test_in_a_yaml(converted, yolov5):
    new = converted(
        material.PROJECT / "model_yamls" / "yolov5n_focus.yaml", add_classes="a", strides="8,16", channels=1
    )
    shapes = yolov5().shapes_of_yaml(new)
    assert shapes["model.0.conv.conv.weight"][1] == 4
    assert shapes["model.21.m.1.bias"] == (258,)


def test_act_on_some_layers(small, convert, yolov5):
    new, report = convert(small, act="relu6", layers="0,2", allow_lossy=True)
    layers = yolosurgery.load(new).model.model
    assert [type(layers[index].act).__name__ for index in (1, 2)] == ["SiLU", "ReLU6"]
    assert report.changes[0].layers == [0, 2]
    material.assert_agree(yolov5().rebuild(new, IMAGES)[1], [predictions_of(new)])

    new, _ = convert(small, act="relu", layers="3,5,8", allow_lossy=True)
    material.assert_agree(yolov5().rebuild(new, IMAGES)[1], [predictions_of(new)])

    _, report = convert(small, act="relu", layers=3, allow_lossy=True)
    assert "would rebuild layer 3 with another" in report.notes[0]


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
