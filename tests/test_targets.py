import numpy as np
import pytest

import yolosurgery
from tests import material, tiny
from tests.release_matrix import FILES, judge_cell
from yolosurgery import RequestError

RELEASES = ["v4.0", "v5.0", "v6.0", "v6.1", "v6.2", "v7.0"]
OLDEST = {"v5.0_transformer": "v5.0", "v7.0_ghost": "v6.0", "v7.0_seg": "v7.0", "c3x_dwconv_coco_n": "v6.2"}
OLDEST[material.CLASSIFIER] = "v6.2"


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("target", RELEASES)
def test_the_release_matrix(shared, judge, tmp_path, name, target):
    in_release = judge(target)
    if target < OLDEST.get(name, ""):
        with pytest.raises(RequestError, match=f"oldest release that can run this model is {OLDEST[name]}"):
            judge_cell(name, target, in_release, tmp_path)
    elif (name, target) == (material.MIDRUN, "v4.0"):
        with pytest.raises(RequestError, match="--strip"):
            judge_cell(name, target, in_release, tmp_path)
    else:
        boxes, scores = judge_cell(name, target, in_release, tmp_path)
        assert boxes <= 0.05 and scores <= 1e-4


def test_the_judge_sees_what_goes_wrong_without_a_target(shared, judge):
    images, expected = material.reference("v6.0")
    assert material.errors(judge("v7.0").predict(shared("v6.0"), [images], "torch.load")[0], expected)[0] > 1


@pytest.mark.parametrize("target", RELEASES)
def test_fine_tuning_rebuilds_the_same_model(shared, converted, judge, target):
    """This file's yaml has stale anchors, and older releases decode a rebuilt model with the yaml's."""
    images, expected = material.reference("user_windows_n")
    new = converted(shared("user_windows_n"), target=target, stem="conv2-3", spp="pool3", upsample="deconv", c3="full")
    left_out, outputs = judge(target).rebuild(new, images)
    assert not left_out and yolosurgery.inspect(new).yaml_anchors is None
    material.assert_agree(outputs, expected)


def test_v1_rebuilds_with_every_tensor(shared, converted, judge):
    assert judge().rebuild(converted(shared("v1.0"), target="v7.0"), material.reference("v1.0")[0])[0] == []


def test_the_activation_is_written_or_its_loss_announced(saved, converted, judge):
    model, images = tiny.model(activation="nn.Hardswish()"), tiny.images().numpy()
    del model.yaml["activation"]
    material.assert_agree(
        judge().rebuild(converted(saved(model), target="v7.0"), images)[1], material.our_outputs(model, images)
    )
    assert not converted.report.notes
    converted(saved(model), target="v6.2")
    assert "no yaml can prevent it" in converted.report.notes[0]


def test_training_state_crosses_both_ways(shared, converted, judge):
    old = converted(shared(material.MIDRUN), target="v5.0")
    here, there = judge().training_state(shared(material.MIDRUN)), judge("v5.0").training_state(old)
    assert here.keys() == there.keys()
    assert all(np.array_equal(here[name]["momentum_buffer"], there[name]["momentum_buffer"]) for name in here)
    assert [group["weight_decay"] for group in yolosurgery.load(old).content["optimizer"]["param_groups"]] == [
        0,
        0.0005,
        0,
    ]
    tiny.assert_same_tensors(shared(material.MIDRUN), converted(old, target="v7.0"))


def test_state_that_the_target_has_no_place_for(shared, converted, judge, tmp_path):
    """Before v6.2, attention's input projection was in no optimizer group."""
    judge().start_training(shared("v5.0_transformer"), tmp_path / "start.pt", "SGD")
    with pytest.raises(RequestError, match="no place for part of this training state.*--strip"):
        converted(tmp_path / "start.pt", target="v6.0")


def test_strip_keeps_the_ema(shared, converted):
    ema = yolosurgery.load(shared(material.MIDRUN)).content["ema"]
    new = yolosurgery.load(converted(shared(material.MIDRUN), target="v4.0", strip=True))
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
