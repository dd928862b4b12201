"""`export` and `bench` on a fork, whose blocks run in its own code."""

import json
import runpy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import yolosurgery
from tests import forks, material, tiny
from tests.deploy.test_decoder import Case
from yolosurgery import ParityError, RequestError
from yolosurgery.data.probes import sample_photos
from yolosurgery.deploy import traced_model


@pytest.fixture
def exported(tmp_path):
    def export(live, **options):
        export.report = yolosurgery.export(live, tmp_path / "m.onnx", **{"imgsz": (64, 96), **options}, force=True)
        return onnxruntime.InferenceSession(tmp_path / "m.onnx")

    return export


@pytest.mark.parametrize("head", ["Detect", "Plain", "Exponential"])
def test_the_graph_gives_the_forks_own_rows(exported, head):
    live = forks.model(head, replace={3: [-1, 1, "Tokens", []]})
    material.assert_agree(exported(live).run(None, {"images": tiny.images().numpy()}), [forks.rows(live)])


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
def test_the_options(exported, variant, options):
    exported(forks.model(**variant), **options)
    assert exported.report.passed and any("extra columns" in m.name for m in exported.report.verification.outputs)


def test_raw_maps_have_four_dimensions_and_a_convolution_each(exported, tmp_path):
    live = forks.model()
    session, graph = exported(live, split_heads=True), onnx.load(tmp_path / "m.onnx").graph
    assert {node.op_type for node in graph.node if node.output[0].startswith("output")} == {"Conv"}
    _, scores, landmarks, *_ = session.run(None, {"images": tiny.images().numpy()})
    theirs = live(tiny.images())[1][0].permute(0, 1, 4, 2, 3)
    assert np.allclose(scores, theirs[:, :, [4, 9, 10, 11]].flatten(1, 2), atol=1e-4)
    assert np.allclose(landmarks, theirs[:, :, 5:9].flatten(1, 2), atol=1e-4)
    described = json.loads((tmp_path / "m.json").read_text())
    assert (described["maps"], described["extras"]) == ([["box"], ["score"], ["extra"]], 4)


def test_dynamic(exported):
    live, images = forks.model(), torch.cat([tiny.images(size=(160, 32))] * 3)
    material.assert_agree(exported(live, dynamic=True).run(None, {"images": images.numpy()}), [live(images)[0]])


def test_a_size_that_tracing_fixed_is_caught(exported, monkeypatch, photos):
    monkeypatch.setattr(forks.cls("Branches"), "forward", lambda self, x: self.wide(x) * (int(x.shape[3]) / 12))
    with pytest.raises(ParityError, match="declares a free image size, but at .* its outputs are wrong"):
        exported(forks.model(), dynamic=True, images=photos)


def test_a_forks_own_rounding_is_allowed_for(exported):
    """Its head takes a large constant channel and cancels it with its bias, which costs fp32 four digits."""
    live = forks.model("Plain", replace=forks.AS_STOCK)
    with torch.no_grad():
        live.model[8].cv3.bn.weight[0], live.model[8].cv3.bn.bias[0] = 0, 1024
        live.model[-1].m[0].weight[:, 0] = 4
        live.model[-1].m[0].bias -= 4096
    exported(live)
    scores = next(measure for measure in exported.report.verification.outputs if measure.name == "scores")
    assert 1e-4 < scores.worst < scores.tolerance < 0.01 and "amplifies fp32 rounding" in str(exported.report)


def spoiled(monkeypatch, spoil):
    forward = traced_model.TracedModel.forward
    monkeypatch.setattr(traced_model.TracedModel, "forward", lambda *given: spoil(*forward(*given)))


def test_a_wrong_landmark_fails(shared, exported, monkeypatch):
    spoiled(monkeypatch, lambda rows: (torch.cat([rows[..., :-1], rows[..., -1:] + 1], 2),))
    with pytest.raises(ParityError, match="extra columns"):
        exported(forks.of_trained(shared("crops_n")))


def test_a_wrong_further_output_fails(exported, monkeypatch):
    spoiled(monkeypatch, lambda rows, road: (rows, road.flip(1)))
    with pytest.raises(ParityError, match="further outputs"):
        exported(forks.model(root="Driving"))


@pytest.mark.parametrize("options", [{}, {"raw_heads": True}, {"sigmoid_heads": True}], ids=str)
def test_the_decoders_find_classes_that_come_last(tmp_path, options):
    live = forks.model()
    live.model[-1].anchors *= 4  # so that its boxes overlap
    case = Case(live, sample_photos()[0], tmp_path, (64, 96), **options)
    case.check()
    best = runpy.run_path(tmp_path / "m_decode.py")["decode"](case.outputs, confidence=0)[0]
    rows, maps = live(case.images)
    if options:
        stride, anchor, x, y = map(int, best.cell)
        assert np.allclose(best.extras, maps[stride // 16][0, anchor, y, x, 5:9], atol=1e-4)
    else:
        assert np.allclose(best.extras, rows[0, (rows[0, :, 4:5] * rows[0, :, 9:]).amax(1).argmax(), 5:9], atol=1e-3)


def test_our_decoder_is_refused_for_another_formula(exported):
    with pytest.raises(RequestError, match="so that the graph does the decoding"):
        exported(forks.model("Exponential"), raw_heads=True, decoder=True)
    exported(forks.model("Exponential"), raw_heads=True)
    assert "decodes its boxes in its own way" in exported.report.notes[0]


def test_int8(shared, crop_photos, exported):
    live = forks.of_trained(shared("crops_n"))
    live.model[2].cv3 = torch.nn.Sequential(
        *live.model[2].cv3.children()
    )  # a convolution and its BatchNorm, in no Conv
    exported(live, int8=True, images=crop_photos, imgsz=320)
    assert exported.report.quantisation.agreement > 0.8


def test_bench():
    report = yolosurgery.bench(forks.model(), runtimes=["torch", "onnxruntime"], imgsz=64, rounds=6)
    assert [(timing.model, timing.median_ms > 0) for timing in report.timings] == [("live Model", True)] * 2
