"""`export` and `bench` on a fork, whose blocks run in its own code."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import yolosurgery
from tests import forks, material, tiny
from tests.deploy.decoder_case import DecoderCase
from yolosurgery import ParityError, RequestError
from yolosurgery.data.probes import sample_photos
from yolosurgery.deploy.traced_model import TracedModel

pytestmark = pytest.mark.slow


@pytest.fixture
def graph(tmp_path):
    return tmp_path / "m.onnx"


@pytest.fixture
def export(graph):
    """Export a live model to `graph`, and return the report."""

    def export_live(live, imgsz=(64, 96), **options):
        return yolosurgery.export(live, graph, imgsz=imgsz, force=True, **options)

    return export_live


def run(graph, images):
    return onnxruntime.InferenceSession(graph).run(None, {"images": images.numpy()})


@pytest.mark.parametrize("head", ["Detect", "Plain", "Exponential"])
def test_the_graph_gives_the_forks_own_rows(export, graph, head):
    live = forks.model(head, replace={3: [-1, 1, "Tokens", []]})
    export(live)
    material.assert_agree(run(graph, tiny.images()), [forks.rows(live)])


@pytest.mark.parametrize(
    "options",
    [
        {"half": True},
        {"batch": 2, "input": "bgr,nhwc,uint8"},
        {"input": "gray", "raw_heads": True},
        {"for_": "rknn"},
        {"for_": "litert"},
    ],
    ids=str,
)
@pytest.mark.parametrize("variant", [{}, {"head": "Pose", "root": "Driving"}], ids=["Detect", "Driving"])
def test_each_option_passes_with_the_extra_columns_compared(export, variant, options):
    report = export(forks.model(**variant), **options)
    assert report.passed
    assert any("extra columns" in measure.name for measure in report.verification.outputs)


def test_raw_maps_have_four_dimensions_and_a_convolution_each(export, graph):
    live = forks.model()
    export(live, split_heads=True)
    nodes = onnx.load(graph).graph.node
    assert {node.op_type for node in nodes if node.output[0].startswith("output")} == {"Conv"}
    _, scores, landmarks, *_ = run(graph, tiny.images())
    _, maps = live(tiny.images())
    first_level = maps[0].permute(0, 1, 4, 2, 3)  # (batch, anchors, columns, height, width)
    assert np.allclose(scores, first_level[:, :, [4, 9, 10, 11]].flatten(1, 2), atol=1e-4)
    assert np.allclose(landmarks, first_level[:, :, 5:9].flatten(1, 2), atol=1e-4)
    described = json.loads(graph.with_suffix(".json").read_text())
    assert described["maps"] == [["box"], ["score"], ["extra"]]
    assert described["extras"] == 4


def test_a_dynamic_graph_takes_another_batch_and_size(export, graph):
    live = forks.model()
    export(live, dynamic=True)
    images = torch.cat([tiny.images(size=(160, 32))] * 3)
    material.assert_agree(run(graph, images), [live(images)[0]])


def test_a_size_that_tracing_made_constant_is_caught(export, monkeypatch, photos):
    monkeypatch.setattr(forks.cls("Branches"), "forward", lambda self, x: self.wide(x) * (int(x.shape[3]) / 12))
    with pytest.raises(ParityError, match="declares a free image size, but at .* its outputs are wrong"):
        export(forks.model(), dynamic=True, images=photos)


def test_the_tolerance_allows_for_a_forks_own_rounding(export):
    """Its head takes a large constant channel and cancels it with its bias, which costs fp32 four digits."""
    live = forks.model("Plain", replace=forks.AS_STOCK)
    norm = live.model[8].cv3.bn
    head_conv = live.model[-1].m[0]
    with torch.no_grad():
        norm.weight[0] = 0
        norm.bias[0] = 1024
        head_conv.weight[:, 0] = 4
        head_conv.bias -= 4096
    report = export(live)
    scores = next(measure for measure in report.verification.outputs if measure.name == "scores")
    assert 1e-4 < scores.worst < scores.tolerance < 0.01
    assert "amplifies fp32 rounding" in str(report)


def inject_fault(monkeypatch, corrupt):
    """Make the traced model return `corrupt(*outputs)`."""
    forward = TracedModel.forward
    monkeypatch.setattr(TracedModel, "forward", lambda self, images: corrupt(*forward(self, images)))


def test_a_wrong_landmark_fails(shared, export, monkeypatch):
    inject_fault(monkeypatch, lambda rows: (torch.cat([rows[..., :-1], rows[..., -1:] + 1], 2),))
    with pytest.raises(ParityError, match="extra columns"):
        export(forks.of_trained(shared("crops_n")))


def test_a_wrong_further_output_fails(export, monkeypatch):
    inject_fault(monkeypatch, lambda rows, road: (rows, road.flip(1)))
    with pytest.raises(ParityError, match="further outputs"):
        export(forks.model(root="Driving"))


@pytest.mark.parametrize("options", [{}, {"raw_heads": True}, {"sigmoid_heads": True}], ids=str)
def test_the_decoders_find_classes_that_come_last(tmp_path, options):
    live = forks.model()
    live.model[-1].anchors *= 4  # so that its boxes overlap
    case = DecoderCase(live, sample_photos()[0], tmp_path, (64, 96), **options)
    case.assert_both_decoders_agree()
    best = case.python_decoder["decode"](case.outputs, confidence=0)[0]
    rows, maps = live(case.images)
    if options:
        stride, anchor, x, y = map(int, best.cell)
        assert np.allclose(best.extras, maps[stride // 16][0, anchor, y, x, 5:9], atol=1e-4)
    else:
        scores = rows[0, :, 4:5] * rows[0, :, 9:]
        assert np.allclose(best.extras, rows[0, scores.amax(1).argmax(), 5:9], atol=1e-3)


def test_our_decoder_is_refused_for_another_box_formula(export):
    with pytest.raises(RequestError, match="so that the graph does the decoding"):
        export(forks.model("Exponential"), raw_heads=True, decoder=True)
    report = export(forks.model("Exponential"), raw_heads=True)
    assert "decodes its boxes in its own way" in report.notes[0]


def test_int8(shared, crop_photos, export):
    live = forks.of_trained(shared("crops_n"))
    # A convolution and its BatchNorm that are in no Conv block.
    live.model[2].cv3 = torch.nn.Sequential(*live.model[2].cv3.children())
    report = export(live, int8=True, images=crop_photos, imgsz=192)
    assert report.quantisation.agreement > 0.8


def test_bench():
    report = yolosurgery.bench(forks.model(), runtimes=["torch", "onnxruntime"], imgsz=64, rounds=6)
    assert [timing.model for timing in report.timings] == ["live Model"] * 2
    assert all(timing.median_ms > 0 for timing in report.timings)
