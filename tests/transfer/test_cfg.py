"""--cfg, state dicts, and a checkpoint's yaml."""

import numpy as np
import pytest
import torch
import yaml

import yolosurgery
from tests import edits, forks, material, stock, tiny
from yolosurgery import InputError, RequestError
from yolosurgery.model.copies import trainable_copy
from yolosurgery.transfer import sources

IMAGES = tiny.images().numpy()
TINY = tiny.config()
EXACT = {
    "wider": {**TINY, "width_multiple": 1.5},
    "deeper": edits.with_rows(TINY, {3: [-1, 4, "C3", [16]]}),
    "a Bottleneck": edits.inserted(TINY, 4, [-1, 2, "Bottleneck", [16]]),
    "a larger kernel": edits.with_rows(TINY, {2: [-1, 1, "Conv", [16, 5, 2]]}),
    "the other forms": edits.with_rows(TINY, {0: [-1, 1, "Conv", [24, 6, 2, 2]], 5: [-1, 1, "SPPF", [32, 5]]}),
    "another Concat": edits.with_rows(TINY, {7: [[2, 3, -1], 1, "Concat", [1]]}),
    "an anchor": {**TINY, "anchors": [[4, 5, 10, 13, 16, 30], [30, 61, 62, 45, 90, 90]]},
    "a level": edits.with_rows(TINY, {9: [[1, 8, 5], 1, "Detect", ["nc", "anchors"]]}, anchors=2),
    "an equal layer before": edits.with_rows(
        edits.inserted(TINY, 4, [-1, 1, "Conv", [32, 3, 2]]),
        {5: [-2, 1, "Conv", [32, 3, 2]], 6: [-1, 1, "SPP", [32, [5, 9, 13]]], 8: [[-1, 3], 1, "Concat", [1]]},
    ),
}
LOSSY = {
    "narrower": (edits.with_rows(TINY, {4: [-1, 1, "Conv", [24, 3, 2]]}), "parameters of old layer 4, 5 have no place"),
    "no shortcut": (edits.with_rows(TINY, {8: [-1, 2, "C3", [16, False]]}), "only if it has a shortcut"),
    "other anchors": ({**TINY, "anchors": [[11, 13, 16, 30], [30, 61, 62, 45]]}, "its anchors are neither"),
    "a large pool": (edits.with_rows(TINY, {5: [-1, 1, "SPP", [32, [5, 9, 15]]]}), "old layer 5"),
    "an activation": ({**TINY, "activation": "nn.Hardswish()"}, "old layer 0 .* the yaml gives it Hardswish"),
    "one level less": (
        edits.with_rows(TINY, {9: [[8], 1, "Detect", ["nc", "anchors"]]}, anchors=2),
        "old layer 9 have .*strides",
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_edits_in_stock(small, convert, yolov5, name):
    new, report = convert(small, cfg=EXACT[name])
    assert report.changes[0].exact
    assert report.transfer.kept == report.cost_before.parameters
    assert report.transfer.kept + report.transfer.new == report.cost_after.parameters
    left_out, (found,) = yolov5().rebuild(new, IMAGES)
    assert not left_out
    if name in ("an anchor", "a level"):  # the added candidates all have the same, lowest objectness
        objectness = found[0, :, 4]
        found = found[:, objectness != objectness.min()]
    material.assert_agree([found], material.our_outputs(small, IMAGES))


@pytest.mark.parametrize("activation", ["nn.SiLU()", "nn.ReLU()"])
def test_all_that_is_new_learns(saved, converted, activation):
    config = edits.with_rows(EXACT["a level"], {3: [-1, 3, "C3", [16]]}, width_multiple=1.5)
    old = saved(tiny.model(activation=activation).half())
    model = trainable_copy(yolosurgery.load(converted(old, cfg=config)).model)
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    images = torch.cat([tiny.images(), tiny.images().flip(3)])
    for _ in range(4):
        optimizer.zero_grad()
        sum((level - 1).square().mean() for level in model(images)[1]).backward()
        optimizer.step()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 4:
            has_changed = (parameter != start[name]).flatten(2).any(2)  # (outputs, inputs)
            assert has_changed.any(1).float().mean() >= 0.9, f"the outputs of {name}"
            assert has_changed.any(0).float().mean() >= 0.9, f"the inputs of {name}"


def test_under_relu_a_plain_block_is_exact_too(saved, convert):
    without_shortcut, _ = LOSSY["no shortcut"]
    config = edits.inserted(without_shortcut, 4, [-1, 1, "Conv", [16, 3]], [-1, 1, "C3", [16]])
    old = saved(tiny.model(activation="nn.ReLU()").half())
    _, report = convert(old, cfg=config)
    assert report.changes[0].exact
    with pytest.raises(RequestError, match="changes what the model computes"):
        convert(old, cfg={**TINY, "activation": "nn.ReLU6()"})


@pytest.mark.parametrize("name", LOSSY)
def test_a_change_needs_permission_and_recovers(small, convert, yolov5, quick, name):
    config, reason = LOSSY[name]
    with pytest.raises(RequestError, match=f"{reason}.*allow_lossy=True"):
        convert(small, cfg=config)
    new, report = convert(small, cfg=config, **quick)
    assert not report.changes[0].exact
    assert yolov5().rebuild(new, IMAGES)[0] == []
    assert report.recovery.after.score >= report.recovery.before.score * 0.999
    assert report.recovery.curve[-1].score > 0.3


def test_p2_keeps_every_tensor_of_a_trained_model(shared, convert, yolov5):
    old = yolosurgery.load(shared("crops_n")).model
    path, report = convert(shared("crops_n"), cfg=edits.with_p2(old.yaml), allow_lossy=True)
    assert report.layer_map == [[index] for index in (*range(18), *range(25, 32))]
    assert yolov5().rebuild(path, IMAGES)[0] == []
    new = yolosurgery.load(path).model
    pairs = [(old.model[index], new.model[report.layer_map[index][0]]) for index in range(24)]
    pairs.append((old.model[24].m, new.model[31].m[1:]))
    for before, after in pairs:
        assert all(torch.equal(a, b) for a, b in zip(before.parameters(), after.parameters(), strict=True))


def test_a_misplaced_channel_is_not_called_exact(shared, converted, monkeypatch):
    config = {**yolosurgery.load(shared("crops_n")).model.yaml, "width_multiple": 0.375}
    converted(shared("crops_n"), cfg=config)

    def by_position(new, old, old_name_of):
        new_width = sum(segment.width for segment in new)
        old_width = sum(segment.width for segment in old)
        return sources.IndexMap.by_position(new_width, old_width)

    monkeypatch.setattr(sources, "align_channels", by_position)
    with pytest.raises(RequestError, match="changes what the model computes"):
        converted(shared("crops_n"), cfg=config)


def test_a_forks_row_through_its_repo(shared, convert, converted, release, tmp_path):
    old = yolosurgery.load(shared("crops_n")).model
    config = edits.written(edits.inserted(old.yaml, 7, [-1, 1, "SE", [128]]), tmp_path / "se.yaml")
    with pytest.raises(RequestError, match="Row 7 of the yaml is SE.*repo="):
        converted(shared("crops_n"), cfg=config)
    repo = stock.root_of(edits.release_with_se(release(), tmp_path / "repo"))
    _, report = convert(shared("crops_n"), cfg=config, repo=repo)
    assert report.changes[0].exact
    assert report.repo_parity.whole_model
    assert report.transfer.new == 2048
    assert "SE (layer 7 of the yaml)" in report.unknown_blocks[0]


@pytest.mark.parametrize("head", ["Detect", "Pose"])
def test_a_live_fork(head):
    model = forks.model(head)
    before = forks.rows(model)
    config = edits.inserted(model.yaml, 3, [-1, 1, "Attention", []])
    report = yolosurgery.rewrite(model, cfg=edits.with_rows(config, {1: [-1, 1, "Conv", [24, 3, 2]]}))
    assert report.changes[0].exact
    assert type(model.model[3]) is forks.cls("Attention")
    assert torch.allclose(forks.rows(model), before, atol=1e-3)


def test_anchors_follow_reversed_levels_as_in_stock(small, convert, yolov5):
    new, report = convert(small, cfg=edits.with_rows(TINY, {9: [[5, 8], 1, "Detect", ["nc", "anchors"]]}))
    assert report.changes[0].exact
    assert yolosurgery.inspect(new).anchors == TINY["anchors"][::-1]
    (found,) = yolov5().predict(new, [IMAGES])[0]
    in_old_order = np.roll(found, -found.shape[1] // 5, 1)  # the coarse level has a fifth of the candidates
    material.assert_agree([in_old_order], material.our_outputs(small, IMAGES))


def test_a_segmentation_head(saved, convert):
    model = tiny.segmenter()
    _, report = convert(saved(model), cfg={**model.yaml, "width_multiple": 2.0})
    assert report.changes[0].exact


def test_an_anchor_free_head():
    model = tiny.anchor_free()
    config = edits.with_rows(model.yaml, {3: [-1, 3, "C3", [16]]})
    assert yolosurgery.rewrite(model, cfg=config, optimizer=None).changes[0].exact


@pytest.mark.parametrize("name", ["v5.0", None])
def test_in_a_training_repo(small, converted, yolov5, name):
    assert yolov5(name).call("live_cases.another_architecture", converted(small, target=name or "v7.0")) is None


def test_a_run_resumes(midrun, converted, yolov5, tmp_path):
    config = yolosurgery.load(midrun).model.yaml
    new = converted(midrun, cfg=edits.inserted(config, 2, [-1, 1, "Bottleneck", [128]]))
    before, after = (yolov5().training_state(path) for path in (midrun, new))
    momentum = before["model.3.conv.weight"]["momentum_buffer"]
    assert np.array_equal(after["model.4.conv.weight"]["momentum_buffer"], momentum)
    yolov5().resume_and_step(new, tmp_path / "stepped.pt")


def test_a_barely_trained_model_gets_the_low_sensitivity_check(shared, converted):
    config = yolosurgery.load(shared(material.MIDRUN)).model.yaml
    with pytest.raises(RequestError, match="changes what the model computes"):
        converted(shared(material.MIDRUN), cfg=edits.with_rows(config, {17: [-1, 6, "C3", [256, False]]}))


def test_trained_anchors_and_classes_outlive_a_stale_yaml(shared, saved, converted, yolov5):
    checkpoint = yolosurgery.load(shared("v5.0"))
    head = checkpoint.model.model[-1]
    config = {**checkpoint.model.yaml, "nc": 80}
    head.anchors *= 1.5
    head.anchor_grid *= 1.5
    old = saved(checkpoint)
    new = converted(old, cfg={**config, "width_multiple": 2 * config["width_multiple"]}, add_classes="new")
    found = yolov5("v5.0").predict(new, [IMAGES])[0][0]
    material.assert_agree([found[..., :-1]], material.our_outputs(old, IMAGES))


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("v7.0", {"stem": "focus"}, "nothing for stem= to decide"),
        ("v7.0_fused", {}, "is fused"),
        ("v7.0_seg", {}, "predicts other things"),
        (material.CLASSIFIER, {}, "another head"),
        ("focus_ghost_pose", {}, "cannot run"),
    ],
)
def test_refusals(shared, converted, name, options, reason):
    with pytest.raises(RequestError, match=reason):
        converted(shared(name), cfg=TINY, **options)


@pytest.mark.parametrize("name", ["crops_n", material.HELMET, "v7.0_seg", "v7.0_fused"])
def test_a_state_dict_with_the_yaml_that_convert_writes(shared, convert, yolov5, tmp_path, name):
    yaml_path = tmp_path / "model.yaml"
    yolosurgery.convert(shared(name), yaml_path)
    config = yaml.safe_load(yaml_path.read_text())
    assert config["anchors"] == yolosurgery.inspect(shared(name)).anchors
    assert yolov5().shapes_of_yaml(yaml_path)

    model = yolosurgery.load(shared(name)).model
    torch.save({"state_dict": {f"module.{k}": v for k, v in model.state_dict().items()}}, tmp_path / "bare.pt")
    new, report = convert(tmp_path / "bare.pt", cfg={**config, "nc": 80})
    assert report.parity is None
    assert "DONE  Every tensor" in str(report)
    material.assert_agree(yolov5().predict(new, [IMAGES], "torch.load")[0], material.our_outputs(model, IMAGES))


def test_a_state_dict_with_another_yaml(shared, converted, tmp_path):
    model = yolosurgery.load(shared(material.HELMET)).model
    torch.save(model.state_dict(), tmp_path / "old.pt")
    torch.save({k: v for k, v in model.state_dict().items() if "grid" not in k}, tmp_path / "later.pt")
    cases = {
        "which activation they had": ("old.pt", model.yaml),
        "fit Hardswish far better": ("later.pt", model.yaml),
        "does not fit the yaml in": ("old.pt", TINY),
    }
    for reason, (name, config) in cases.items():
        with pytest.raises(InputError, match=reason):
            converted(tmp_path / name, cfg=config)


def test_a_state_dict_never_passes(convert, tmp_path):
    torch.save(tiny.model().state_dict(), tmp_path / "bare.pt")
    config = {**TINY, "activation": "nn.SiLU()"}
    _, report = convert(tmp_path / "bare.pt", cfg=config, add_classes="fox", target="v7.0")
    assert report.parity.passed
    assert "DONE" in str(report)
    assert "PASS" not in str(report)


def test_a_row_of_a_subclass_gets_that_class():
    model = forks.model("Plain", replace=forks.AS_STOCK)
    number = next(n for n, layer in enumerate(model.model) if type(layer) is forks.cls("Stage"))
    source, count, _, arguments = [*model.yaml["backbone"], *model.yaml["head"]][number]
    report = yolosurgery.rewrite(
        model, cfg=edits.with_rows(model.yaml, {number: [source, count, "Renamed", arguments]})
    )
    assert report.changes[0].exact
    assert type(model.model[number]) is forks.cls("Renamed")


def test_a_stock_layer_under_a_forks_row_gets_a_stock_row(saved, converted, yolov5, tmp_path):
    model = tiny.model([-1, 1, "Conv", [8, 6, 2, 2]])
    model.yaml = edits.with_rows(model.yaml, {3: [-1, 2, "MyC3", [16]]})
    old = saved(model)
    yolosurgery.merge(old, tiny.model(nc=2, seed=1), tmp_path / "both.pt")
    for new in (converted(old, target="v7.0"), tmp_path / "both.pt"):
        assert not yolov5().rebuild(new, IMAGES)[0]


@pytest.mark.slow
def test_a_forks_state_dict(converted, tmp_path):
    model = forks.model()
    torch.save(model.state_dict(), tmp_path / "bare.pt")
    new = converted(tmp_path / "bare.pt", cfg=model.yaml, repo=forks.FOLDER)
    assert torch.equal(forks.rows(forks.load(new)), forks.rows(model))


def test_no_yaml_is_written_that_would_build_another_model(shared, tmp_path):
    for name in (material.CLASSIFIER, "pruned_stock_c3"):
        with pytest.raises(InputError, match="No yaml was written"):
            yolosurgery.convert(shared(name), tmp_path / "model.yaml")
    assert list(tmp_path.iterdir()) == []
