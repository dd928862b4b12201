"""Every command runs at the trained size, every output keeps it, and another size's cost is counted."""

import argparse
import json

import onnx
import pytest

import yolosurgery
from tests import formats, tiny
from yolosurgery import ParityError

pytestmark = pytest.mark.slow


@pytest.fixture
def at_96(saved):
    return saved(tiny.model(), opt={"imgsz": 96})


@pytest.mark.parametrize(
    ("entries", "size"),
    [
        ({"opt": {"imgsz": 96}}, 96),
        ({"opt": argparse.Namespace(img_size=[128, 96])}, 128),
        ({"train_args": {"imgsz": 160}}, 160),
        ({"opt": {"imgsz": "large"}}, None),
        ({}, None),
    ],
)
def test_where_a_file_records_it(saved, entries, size):
    assert yolosurgery.inspect(saved(tiny.model(), **entries)).trained_imgsz == size


def test_it_is_the_default(at_96, tmp_path, cli):
    assert yolosurgery.verify(at_96, at_96).image_size == [96, 96]
    assert yolosurgery.bench(at_96, rounds=6).timings[0].image_size == [96, 96]
    for dynamic in (False, True):
        report = yolosurgery.export(at_96, tmp_path / f"{dynamic}.onnx", dynamic=dynamic, decoder=True)
        assert report.verification.image_size == [96, 96]
        assert "SIZE = (96, 96)" in (tmp_path / f"{dynamic}_decode.py").read_text()
    assert "assumed" not in cli("verify", at_96, tmp_path / "True.onnx").output


def test_a_size_is_rounded_up_to_the_stride(saved):
    path = saved(tiny.model(), opt={"imgsz": 70})
    assert yolosurgery.verify(path, path).image_size == [96, 96]


@pytest.mark.parametrize("command", ["verify", "export", "bench"])
def test_an_assumed_size_is_announced(small, cli, tmp_path, command):
    more = {"verify": [small], "export": [tmp_path / "m.onnx"], "bench": ["--rounds", 6, "--runtime", "torch"]}
    assert "640 px is assumed" in cli(command, small, *more[command]).stderr.splitlines()[0]


@pytest.mark.parametrize(
    "options", [{"strip": True}, {"target": "v5.0"}, {"target": "ultralytics"}, {"classes": "dog"}]
)
def test_a_converted_file_keeps_it(at_96, converted, options):
    assert yolosurgery.inspect(converted(at_96, **options)).trained_imgsz == 96


def test_ultralytics_default_is_not_taken_for_it(small, converted):
    assert yolosurgery.inspect(converted(small, target="ultralytics")).trained_imgsz is None


@pytest.mark.parametrize(("second", "kept"), [(96, 96), (128, None)])
def test_a_merge_keeps_it_if_the_sources_agree(at_96, saved, tmp_path, second, kept):
    other = saved(tiny.model(seed=1), opt={"imgsz": second})
    yolosurgery.merge(at_96, other, tmp_path / "both.pt", shared_classes="separate")
    assert yolosurgery.inspect(tmp_path / "both.pt").trained_imgsz == kept


def test_a_graph_keeps_it(at_96, tmp_path):
    graph = tmp_path / "m.onnx"
    yolosurgery.export(at_96, graph, dynamic=True, raw_heads=True)
    assert {entry.key: entry.value for entry in onnx.load(graph).metadata_props}["trained_imgsz"] == "96"
    assert json.loads(graph.with_suffix(".json").read_text())["trained_imgsz"] == 96
    assert yolosurgery.verify(graph, graph).image_size == [96, 96]


def test_ncnn_gets_it_from_the_exports_json(small, tmp_path):
    yolosurgery.export(small, tmp_path / "m.onnx", for_="ncnn", imgsz=(64, 96))
    assert yolosurgery.verify(small, formats.in_ncnn(tmp_path / "m.onnx")).image_size == [64, 96]


def test_bench_runs_each_file_at_its_own(at_96, tmp_path):
    yolosurgery.export(at_96, tmp_path / "m.onnx", imgsz=64)
    timings = yolosurgery.bench(at_96, tmp_path / "m.onnx", rounds=6).timings
    assert [timing.image_size for timing in timings] == [[96, 96], [64, 64]]


def test_a_loss_that_shows_only_at_the_trained_size_fails(shared, converted, crops):
    coarse = converted(shared("crops_n"), strides=32)
    report = yolosurgery.verify(shared("crops_n"), coarse, data=crops, accuracy_only=True, max_map_drop=0.02)
    assert not report.passed
    assert report.accuracy.image_size_a == report.accuracy.image_size_b == [320, 320]


def test_the_cost_of_another_size_is_gated(shared, crops, tmp_path):
    old = shared("crops_n")
    graph = tmp_path / "m.onnx"
    gate = {"data": crops, "max_map_drop": 0.01}
    with pytest.raises(ParityError, match="drops by .* from 320 px to 128 px"):
        yolosurgery.export(old, graph, imgsz=128, **gate)
    assert not graph.exists()
    report = yolosurgery.export(old, graph, imgsz=128, data=crops).verification
    loss = report.accuracy_at_trained_size.overall.map50_95
    assert report.accuracy.overall.map50_95.difference == pytest.approx(0, abs=1e-3)
    assert loss.difference < -0.1
    assert "The verdict does not cover what the other size costs." in report.to_text()

    alone = yolosurgery.verify(old, graph, accuracy_only=True, **gate)
    assert not alone.passed
    # One model at one size has one score, whichever command measures it and whatever file it is compared with.
    assert (alone.accuracy.overall.map50_95.a, alone.accuracy.overall.map50_95.b) == pytest.approx((loss.a, loss.b))
    as_checkpoints = yolosurgery.verify(old, old, data=crops, imgsz=128).accuracy.overall.map50_95
    assert as_checkpoints.a == pytest.approx(loss.b, abs=1e-3)
