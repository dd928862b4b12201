"""--target writes a file that the named release predicts with and fine-tunes, or says why it cannot."""

import numpy as np
import pytest
import torch

import yolosurgery
from tests import material, tiny
from tests.release_matrix import FILES, judge_cell
from yolosurgery import RequestError
from yolosurgery.model.network import Network
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.results import RewriteStatus
from yolosurgery.targets import toolchains

RELEASES = ["v4.0", "v5.0", "v6.0", "v6.1", "v6.2", "v7.0"]
# For each file that some release cannot run, the oldest one that can.
OLDEST = {
    "v5.0_transformer": "v5.0",
    "v7.0_ghost": "v6.0",
    "v7.0_seg": "v7.0",
    "c3x_dwconv_coco_n": "v6.2",
    material.CLASSIFIER: "v6.2",
}
IMAGES = tiny.images().numpy()


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("target", RELEASES)
def test_the_release_matrix(sample, yolov5, tmp_path, name, target):
    sample(name)  # skips the test if the file is missing
    session = yolov5(target)
    if target < OLDEST.get(name, ""):
        with pytest.raises(RequestError, match=f"oldest release that can run this model is {OLDEST[name]}"):
            judge_cell(name, target, session, tmp_path)
    elif (name, target) == (material.MIDRUN, "v4.0"):
        with pytest.raises(RequestError, match="strip=True"):
            judge_cell(name, target, session, tmp_path)
    else:
        box_error, score_error = judge_cell(name, target, session, tmp_path)
        assert box_error <= 0.05
        assert score_error <= 1e-4


def test_another_release_computes_wrong_boxes_without_a_target(shared, yolov5):
    """This shows that the release matrix could fail."""
    images, expected = material.reference("v6.0")
    (outputs,) = yolov5("v7.0").predict(shared("v6.0"), [images], "torch.load")
    box_error, _ = material.errors(outputs, expected)
    assert box_error > 1


@pytest.mark.parametrize("target", RELEASES)
def test_fine_tuning_rebuilds_the_same_model(sample, converted, yolov5, target):
    """This file's yaml has stale anchors, and older releases decode a rebuilt model with the yaml's."""
    images, expected = material.reference("user_windows_n")
    new = converted(sample("user_windows_n"), target=target, stem="conv2-3", spp="pool3", upsample="deconv", c3="full")
    left_out, outputs = yolov5(target).rebuild(new, images)
    assert not left_out
    assert yolosurgery.inspect(new).yaml_anchors is None
    material.assert_agree(outputs, expected)


def test_v1_rebuilds_as_the_same_function(shared, saved, convert, yolov5):
    """Its BatchNorm eps is 1e-4, and every later release rebuilds with 1e-3."""
    model = yolosurgery.load(shared("v1.0")).model
    images, _ = material.reference("v1.0")
    for layer in model.model:
        if type(layer).__name__ == "BottleneckCSP":  # no yaml reaches this activation, which the report says
            layer.act = torch.nn.SiLU()
    expected = material.our_outputs(model, images)
    new, report = convert(saved(model), target="v7.0")
    left_out, outputs = yolov5().rebuild(new, images)
    assert not left_out
    assert any("eps 0.0001" in change.before for change in report.changes)
    material.assert_agree(outputs, expected)


def test_another_eps_is_kept_by_a_target_and_otherwise_reported(saved, convert, converted, yolov5):
    model = tiny.model().half()
    for conv in conv_blocks(model):
        conv.bn.eps = 1e-5
    old = saved(model)
    expected = material.our_outputs(model, IMAGES)

    without_target, report = convert(old)
    _, outputs = yolov5().rebuild(without_target, IMAGES)
    box_error, _ = material.errors(outputs, expected)
    assert box_error > 0.05
    assert "eps 1e-05" in report.notes[0]
    assert "eps 1e-05" in yolosurgery.inspect(old).notes[0]

    _, outputs = yolov5().rebuild(converted(old, target="v7.0", c3="full"), IMAGES)
    material.assert_agree(outputs, expected)


@pytest.mark.parametrize("name", ["v7.0", None])
def test_widths_do_not_depend_on_channel_multiple(saved, converted, yolov5, name):
    """Only master reads it. Here it rounds each written 16 up to 32."""
    head = {9: [[8, 5], 1, "Segment", ["nc", "anchors", 8, 16]]}
    model = tiny.model(replace=head, nc=4, channel_multiple=32)
    left_out, outputs = yolov5(name).rebuild(converted(saved(model), target="v7.0"), IMAGES)
    assert not left_out
    material.assert_agree(outputs, material.our_outputs(model, IMAGES))
    with pytest.raises(RequestError, match="needs `channel_multiple: 4`"):
        converted(saved(tiny.model(nc=4, channel_multiple=4, width_multiple=0.75)), target="v7.0")


def test_the_activation_is_written_or_its_loss_gets_a_note(saved, convert, yolov5):
    model = tiny.model(activation="nn.Hardswish()")
    del model.yaml["activation"]
    old = saved(model)

    new, report = convert(old, target="v7.0")
    _, outputs = yolov5().rebuild(new, IMAGES)
    material.assert_agree(outputs, material.our_outputs(model, IMAGES))
    assert not report.notes

    _, report = convert(old, target="v6.2")
    assert "no yaml can prevent it" in report.notes[0]


def assert_same_momentum(expected, found):
    for name, state in expected.items():
        assert np.array_equal(state.get("momentum_buffer"), found[name].get("momentum_buffer")), name


def test_training_state_crosses_both_ways(midrun, converted, yolov5):
    for_v5 = converted(midrun, target="v5.0")
    expected = yolov5().training_state(midrun)
    found = yolov5("v5.0").training_state(for_v5)
    assert expected.keys() == found.keys()
    assert all("momentum_buffer" in state for state in expected.values())
    assert_same_momentum(expected, found)
    groups = yolosurgery.load(for_v5).content["optimizer"]["param_groups"]
    assert [group["weight_decay"] for group in groups] == [0, 0.0005, 0]
    tiny.assert_same_tensors(midrun, converted(for_v5, target="v7.0"))


def test_state_that_the_target_has_no_place_for(shared, converted, yolov5, tmp_path):
    """Before v7.0, attention's input projection was in no optimizer group."""
    yolov5().start_training(shared("v5.0_transformer"), tmp_path / "start.pt", "SGD")
    for target in ("v6.0", "v6.2"):
        with pytest.raises(RequestError, match="no place for part of this training state.*strip=True"):
            converted(tmp_path / "start.pt", target=target)


def test_a_transformers_optimizer_crosses_to_v6_2(shared, converted, yolov5, tmp_path):
    start = tmp_path / "start.pt"
    yolov5("v5.0").start_training(shared("v5.0_transformer"), start, "SGD")
    new = converted(start, target="v6.2")
    checkpoint = yolosurgery.load(new)
    in_groups = sum(len(group["params"]) for group in checkpoint.content["optimizer"]["param_groups"])
    trained_by_v6_2 = sum("in_proj" not in name for name, _ in checkpoint.model.named_parameters())
    assert in_groups == trained_by_v6_2
    assert_same_momentum(yolov5("v5.0").training_state(start), yolov5("v6.2").training_state(new))


def test_strip_alone_rewrites_nothing(sample, saved, convert):
    for old in (sample(material.MIDRUN), saved(tiny.model([-1, 1, "GhostConv", [16, 3, 2]]))):
        new, report = convert(old, strip=True)
        assert tiny.classes(new) == tiny.classes(old)
        assert not report.changes


def test_strip_keeps_the_ema(sample, converted):
    ema = yolosurgery.load(sample(material.MIDRUN)).content["ema"]
    new = yolosurgery.load(converted(sample(material.MIDRUN), target="v4.0", strip=True))
    assert [new.content[key] for key in ("epoch", "ema", "optimizer", "updates")] == [-1, None, None, None]
    assert new.model.model[1].bn.running_mean.equal(ema.model[1].bn.running_mean)
    assert not any(parameter.requires_grad for parameter in new.model.parameters())


def test_a_block_that_the_target_lacks_is_refused(saved, converted):
    dilated = tiny.model(replace={1: [-1, 1, "Conv", [16, 3, 2, None, 1, 2]]})
    with pytest.raises(RequestError, match=r'target="v6.2" cannot run a dilated Conv \(layer 1\).* is v7.0'):
        converted(saved(dilated), target="v6.2")


def test_a_forks_block_is_refused(shared, converted):
    with pytest.raises(RequestError, match="no release can run models.common.Focus"):
        converted(shared("focus_ghost_pose"), target="v7.0")


def test_a_rewrite_to_a_block_that_the_target_lacks_is_refused(small, converted):
    with pytest.raises(RequestError, match="v5.0 has no SPPF"):
        converted(small, target="v5.0", spp="sppf")


@pytest.mark.parametrize(
    ("stem_status", "stem_needs_repo", "stem_remedy"),
    [("applies", False, "--stem conv"), ("applies", True, "--stem conv --repo"), ("no", True, "none")],
)
def test_only_a_remedy_that_changes_the_stem_asks_for_the_repo(stem_status, stem_needs_repo, stem_remedy):
    network = Network(tiny.model())
    statuses = [
        RewriteStatus("--stem conv", stem_status, [0], ""),
        RewriteStatus("--act relu", "applies", list(range(len(network.layers))), ""),
    ]
    obstacles = toolchains.find_obstacles(network, statuses, stem_needs_repo)
    assert [obstacle.remedy for obstacle in obstacles] == [
        stem_remedy,
        "--act relu --recover PHOTOS",
        "yolosurgery export --int8",
    ]
