"""A gate can always fail, sees each class, and is named in the JSON."""

import json

import pytest

import yolosurgery
from tests import material, tiny


@pytest.mark.parametrize(
    "limit",
    [
        "--max-map-drop 1",
        "--max-map-drop 2",
        "--max-map-drop inf",
        "--max-map-drop nan",
        "--max-changed 1",
        "--score-tolerance 1",
        "--box-tolerance 64",
    ],
)
def test_a_limit_that_cannot_fail_is_refused(small, cli, few_images, limit):
    result = cli("verify", small, small, "--data", few_images, "--imgsz", 64, *limit.split())
    assert result.exit_code == 2
    assert limit.split()[0] in result.stderr


def test_so_it_is_in_every_command(small, cli, few_images, photos, tmp_path):
    for command in (
        ["verify", small, small, "--accuracy-only"],
        ["export", small, tmp_path / "m.onnx"],
        ["convert", small, tmp_path / "m.pt", "--act", "relu", "--recover", photos],
    ):
        result = cli(*command, "--data", few_images, "--max-map-drop", 2)
        assert result.exit_code == 2
        assert "For 2 points, write 0.02" in result.stderr


def test_a_lost_class_fails_by_name_though_the_mean_holds(shared):
    damaged = yolosurgery.load(shared(material.YOLOV5N)).model
    for conv in damaged.model[-1].m:
        conv.bias.data.view(3, -1)[:, 5] = -30
    options = {"data": material.COCO128 / "data.yaml", "imgsz": 192, "accuracy_only": True, "max_map_drop": 0.02}
    (failure,) = yolosurgery.verify(shared(material.YOLOV5N), damaged, **options).failures
    assert failure.startswith("This class loses")
    assert "'person'" in failure


def test_the_json_has_the_verdict(small, saved, cli, tmp_path):
    other = saved(tiny.model(seed=1))
    for verdict, *command in (
        ("PASS", "convert", small, tmp_path / "a.pt"),
        ("CHANGED", "convert", small, tmp_path / "b.pt", "--act", "relu", "--allow-lossy"),
        ("DONE", "convert", small, tmp_path / "c.yaml"),
        ("PASS", "merge", small, other, tmp_path / "d.pt", "--shared-classes", "separate"),
        ("PASS", "export", small, tmp_path / "e.onnx", "--imgsz", 64),
        ("FAIL", "verify", small, other, "--imgsz", 64),
    ):
        assert json.loads(cli(*command, "--json").stdout)["verdict"] == verdict
