import numpy as np
import pytest
import torch

import yolosurgery
from tests import material, tiny
from tests.release_matrix import FILES, judge_cell
from yolosurgery import RequestError
from yolosurgery.nn.convs import conv_blocks

RELEASES = ["v4.0", "v5.0", "v6.0", "v6.1", "v6.2", "v7.0"]
OLDEST = {"v5.0_transformer": "v5.0", "v7.0_ghost": "v6.0", "v7.0_seg": "v7.0", "c3x_dwconv_coco_n": "v6.2"}
OLDEST[material.CLASSIFIER] = "v6.2"


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("target", RELEASES)
def test_the_release_matrix(sample, yolov5, tmp_path, name, target):
    sample(name)
    in_release = yolov5(target)
    if target < OLDEST.get(name, ""):
        with pytest.raises(RequestError, match=f"oldest release that can run this model is {OLDEST[name]}"):
            judge_cell(name, target, in_release, tmp_path)
    elif (name, target) == (material.MIDRUN, "v4.0"):
        with pytest.raises(RequestError, match="strip=True"):
            judge_cell(name, target, in_release, tmp_path)
    else:
        boxes, scores = judge_cell(name, target, in_release, tmp_path)
        assert boxes <= 0.05 and scores <= 1e-4


def test_the_judge_sees_what_goes_wrong_without_a_target(shared, yolov5):
    images, expected = material.reference("v6.0")
    assert material.errors(yolov5("v7.0").predict(shared("v6.0"), [images], "torch.load")[0], expected)[0] > 1


@pytest.mark.parametrize("target", RELEASES)
def test_fine_tuning_rebuilds_the_same_model(sample, converted, yolov5, target):
    """This file's yaml has stale anchors, and older releases decode a rebuilt model with the yaml's."""
    images, expected = material.reference("user_windows_n")
    new = converted(sample("user_windows_n"), target=target, stem="conv2-3", spp="pool3", upsample="deconv", c3="full")
    left_out, outputs = yolov5(target).rebuild(new, images)
    assert not left_out and yolosurgery.inspect(new).yaml_anchors is None
    material.assert_agree(outputs, expected)


def test_v1_rebuilds_as_the_same_function(shared, saved, converted, yolov5):
    """Its BatchNorm eps is 1e-4, and every later release rebuilds with 1e-3."""
    model, images = yolosurgery.load(shared("v1.0")).model, material.reference("v1.0")[0]
    for layer in model.model:
        if type(layer).__name__ == "BottleneckCSP":  # no yaml reaches this one, which the report says
            layer.act = torch.nn.SiLU()
    expected = material.our_outputs(model, images)
    left_out, outputs = yolov5().rebuild(converted(saved(model), target="v7.0"), images)
    assert not left_out and any("eps 0.0001" in change.before for change in converted.report.changes)
    material.assert_agree(outputs, expected)


def test_another_eps_is_kept_by_a_target_and_otherwise_reported(saved, converted, yolov5):
    model, images = tiny.model().half(), tiny.images().numpy()
    for conv in conv_blocks(model):
        conv.bn.eps = 1e-5
    old, expected = saved(model), material.our_outputs(model, images)
    assert material.errors(yolov5().rebuild(converted(old), images)[1], expected)[0] > 0.05
    assert "eps 1e-05" in converted.report.notes[0] and "eps 1e-05" in yolosurgery.inspect(old).notes[0]
    material.assert_agree(yolov5().rebuild(converted(old, target="v7.0", c3="full"), images)[1], expected)


@pytest.mark.parametrize("name", ["v7.0", None])
def test_widths_do_not_depend_on_channel_multiple(saved, converted, yolov5, name):
    """Only master reads it. Here it rounds each written 16 up to 32."""
    head = {9: [[8, 5], 1, "Segment", ["nc", "anchors", 8, 16]]}
    model, images = tiny.model(replace=head, nc=4, channel_multiple=32), tiny.images().numpy()
    left_out, outputs = yolov5(name).rebuild(converted(saved(model), target="v7.0"), images)
    assert not left_out
    material.assert_agree(outputs, material.our_outputs(model, images))
    with pytest.raises(RequestError, match="needs `channel_multiple: 4`"):
        converted(saved(tiny.model(nc=4, channel_multiple=4, width_multiple=0.75)), target="v7.0")


def test_the_activation_is_written_or_its_loss_announced(saved, converted, yolov5):
    model, images = tiny.model(activation="nn.Hardswish()"), tiny.images().numpy()
    del model.yaml["activation"]
    material.assert_agree(
        yolov5().rebuild(converted(saved(model), target="v7.0"), images)[1], material.our_outputs(model, images)
    )
    assert not converted.report.notes
    converted(saved(model), target="v6.2")
    assert "no yaml can prevent it" in converted.report.notes[0]


def test_training_state_crosses_both_ways(shared, converted, yolov5):
    old = converted(shared(material.MIDRUN), target="v5.0")
    here, there = yolov5().training_state(shared(material.MIDRUN)), yolov5("v5.0").training_state(old)
    assert here.keys() == there.keys()
    assert all(np.array_equal(here[name]["momentum_buffer"], there[name]["momentum_buffer"]) for name in here)
    assert [group["weight_decay"] for group in yolosurgery.load(old).content["optimizer"]["param_groups"]] == [
        0,
        0.0005,
        0,
    ]
    tiny.assert_same_tensors(shared(material.MIDRUN), converted(old, target="v7.0"))


def test_state_that_the_target_has_no_place_for(shared, converted, yolov5, tmp_path):
    """Before v7.0, attention's input projection was in no optimizer group."""
    yolov5().start_training(shared("v5.0_transformer"), tmp_path / "start.pt", "SGD")
    for target in ("v6.0", "v6.2"):
        with pytest.raises(RequestError, match="no place for part of this training state.*strip=True"):
            converted(tmp_path / "start.pt", target=target)


def test_a_transformers_optimizer_crosses_to_v6_2(shared, converted, yolov5, tmp_path):
    yolov5("v5.0").start_training(shared("v5.0_transformer"), tmp_path / "start.pt", "SGD")
    new = converted(tmp_path / "start.pt", target="v6.2")
    assert sum(len(group["params"]) for group in yolosurgery.load(new).content["optimizer"]["param_groups"]) == sum(
        "in_proj" not in name for name, _ in yolosurgery.load(new).model.named_parameters()
    )
    here, there = yolov5("v5.0").training_state(tmp_path / "start.pt"), yolov5("v6.2").training_state(new)
    assert all(np.array_equal(here[name].get("momentum_buffer"), there[name].get("momentum_buffer")) for name in here)


def test_strip_alone_rewrites_nothing(sample, saved, converted):
    for path in (sample(material.MIDRUN), saved(tiny.model([-1, 1, "GhostConv", [16, 3, 2]]))):
        assert tiny.classes(converted(path, strip=True)) == tiny.classes(path) and not converted.report.changes


def test_strip_keeps_the_ema(sample, converted):
    ema = yolosurgery.load(sample(material.MIDRUN)).content["ema"]
    new = yolosurgery.load(converted(sample(material.MIDRUN), target="v4.0", strip=True))
    assert [new.content[key] for key in ("epoch", "ema", "optimizer", "updates")] == [-1, None, None, None]
    assert new.model.model[1].bn.running_mean.equal(ema.model[1].bn.running_mean)
    assert not any(parameter.requires_grad for parameter in new.model.parameters())


def test_other_refusals(shared, saved, converted, small):
    with pytest.raises(RequestError, match=r"a dilated Conv \(layer 1\).* is v7.0"):
        converted(saved(tiny.model(replace={1: [-1, 1, "Conv", [16, 3, 2, None, 1, 2]]})), target="v6.2")
    with pytest.raises(RequestError, match="no release can run models.common.Focus"):
        converted(shared("focus_ghost_pose"), target="v7.0")
    with pytest.raises(RequestError, match="v5.0 has no SPPF"):
        converted(small, target="v5.0", spp="sppf")
