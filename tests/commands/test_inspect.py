import pytest

import yolosurgery
from tests import material, tiny
from yolosurgery.graph import cost
from yolosurgery.nn import FullBottleneck
from yolosurgery.nn.rows import V7
from yolosurgery.yamls.build import build
from yolosurgery.yamls.parser import Parser


@pytest.mark.parametrize("name", material.RELEASE_FILES)
def test_the_release_is_recognised_and_its_yaml_understood(shared, name):
    report = yolosurgery.inspect(shared(name))
    assert name.partition("_")[0] in report.release
    assert report.fused == ("fused" in name)
    assert not report.notes
    assert not report.unknown_blocks


@pytest.mark.parametrize("name", material.FORKS + material.TRAINED_FILES)
def test_every_real_file_prints(sample, cli, name):
    result = cli("inspect", sample(name))
    assert result.exit_code == 0
    assert "--stem conv" in result.stdout
    assert ("Not stock" in result.stdout) == (name in material.FORKS)


def test_live_anchors_and_a_stale_yaml(shared):
    report = yolosurgery.inspect(shared("user_windows_n"))
    assert report.anchors[0][:2] == pytest.approx([5.59, 5.06], abs=0.01)
    assert report.yaml_anchors[0][:2] == [10, 13]
    assert yolosurgery.inspect(shared(material.YOLOV5N)).yaml_anchors is None


def test_task_classes_and_training_state(shared):
    classifier, midrun = (yolosurgery.inspect(shared(name)) for name in (material.CLASSIFIER, material.MIDRUN))
    assert (classifier.task, len(classifier.names), classifier.training_state[1:]) == ("classify", 8, [])
    assert (midrun.task, midrun.training_state) == ("detect", ["epoch 1", "EMA", "optimizer"])


def test_the_official_figures_for_yolov5n(shared):
    total = yolosurgery.inspect(shared(material.YOLOV5N)).cost
    assert (total.parameters, total.fused_parameters) == (1_872_157, 1_867_405)
    assert round(2 * total.multiply_adds / 1e9, 1) == 4.5


def block(name, arguments, width):
    return Parser({}, V7).build_layer([-1, 1, name, arguments], [width])


@pytest.mark.parametrize(
    ("row", "weights", "work"),
    [
        (("Focus", [32, 3]), 3456, 353_894_400),
        (("Conv", [32, 6, 2, 2]), 3456, 353_894_400),
        (("Conv", [32, 7, 2]), 4704, 481_689_600),
        (("Conv", [32, 3, 2]), 864, 88_473_600),
    ],
)
def test_stem_costs(row, weights, work):
    stem = cost.compute_layer_costs(build(tiny.config([-1, 1, *row])))[0]
    assert (stem.fused_parameters - 32, stem.multiply_adds) == (weights, work)


def test_block_parameters_at_128_channels(saved, convert):
    simplified = [block("Conv", [64, kernel], 64) for kernel in (1, 1, 1, 3)] + [block("Conv", [128, 1], 128)]
    assert sum(map(cost.count_fused_parameters, simplified)) == 65_920
    assert cost.count_fused_parameters(FullBottleneck(128)) == 180_608
    _, report = convert(
        saved(tiny.model(replace={2: [-1, 1, "Conv", [128, 3, 2]], 3: [-1, 1, "C3", [128]]})), c3="full", layers=[3]
    )
    (change,) = report.changes
    assert (change.cost_before.fused_parameters, change.cost_after.fused_parameters) == (74_112, 197_120)


def test_each_construct_names_who_minds_it_and_its_remedy_removes_it(small, converted):
    def constructs(path):
        return {item.construct: item for item in yolosurgery.inspect(path).deployment}

    focus = constructs(small)["strided Slice"]
    wide = constructs(converted(small))["large first kernel"]
    assert (focus.layers, focus.remedy, focus.rejected_by[0]) == ([0], "--stem conv", "pnnx")
    assert (wide.remedy, wide.rejected_by, wide.slows[0]) == ("--stem conv2-3", [], "RKNN")
    assert list(constructs(converted(small, stem="conv2-3", act="relu", allow_lossy=True))) == ["decoded output"]


def test_a_rewrite_that_does_not_apply_says_why(shared):
    statuses = {entry.option: entry for entry in yolosurgery.inspect(shared("c3x_dwconv_coco_n")).rewrites}
    assert statuses["--c3 full"].status == "no"
    assert "C3x" in statuses["--c3 full"].detail
    assert (statuses["--spp spp"].status, statuses["--spp sppf"].status) == ("applies", "already")
