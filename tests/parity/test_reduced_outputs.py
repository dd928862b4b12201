"""Other exporters' graphs that give less than every score: corners, the best class, or the detections after NMS."""

import functools
import re

import numpy as np
import onnx
import pytest
import torch

import yolosurgery
from tests import endings, graphs, material, tiny
from yolosurgery import InputError, RequestError, UndecidedError
from yolosurgery.data.probes import sample_photos

pytestmark = pytest.mark.slow
BUS = sample_photos()[0]
LAYOUTS = [*endings.EVERY_CANDIDATE, *endings.AFTER_NMS]


def shift_boxes(model):
    for conv in model.model[-1].m:
        conv.bias.data[0::8] += 0.1


def swap_two_classes(model):
    for conv in model.model[-1].m:
        for tensor in (conv.weight.data, conv.bias.data):
            tensor[[5, 6, 13, 14]] = tensor[[6, 5, 14, 13]]


def confident_model():
    """A seeded model that detects each of its classes in any photo."""
    model = tiny.model()
    for conv in model.model[-1].m:
        conv.weight.data.view(2, 8, -1)[:, 4:] *= 4
        conv.bias.data.view(2, 8)[:, 4:] = 0
    return model


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("reduced") / "a.pt"
    yolosurgery.save({"epoch": -1, "model": confident_model(), "optimizer": None}, path)
    return path


@pytest.fixture(scope="module")
def decoded_graph(checkpoint):
    @functools.cache
    def export(fault):
        model = confident_model()
        if fault:
            fault(model)
        return graphs.with_metadata(graphs.exported(model, checkpoint.with_name("rows.onnx"), size=(96, 96)))

    return export


@pytest.fixture
def graph_in(decoded_graph, tmp_path):
    def write(layout, fault=None, **settings):
        rows = decoded_graph(fault)
        if layout in endings.AFTER_NMS:
            model = endings.AFTER_NMS[layout](rows, **settings)
        else:
            model = graphs.with_ending(rows, lambda outputs: endings.EVERY_CANDIDATE[layout](outputs[0]))
        onnx.save(model, tmp_path / "b.onnx")
        return tmp_path / "b.onnx"

    return write


def best_detections(model, **options):
    detections = yolosurgery.predict(model, BUS, **options).images[0].detections[:5]
    return np.array([[*each.box, each.score, each.label] for each in detections])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_right_file_passes_and_predicts(checkpoint, graph_in, layout):
    graph = graph_in(layout)
    verdicts = {"EfficientNMS": "PASS (emulated)"}
    expected = verdicts.get(layout, "PASS (detections only)" if layout in endings.AFTER_NMS else "PASS")
    assert yolosurgery.verify(checkpoint, graph).verdict == expected
    assert ("NMS" in yolosurgery.inspect(graph).layout) == (layout in endings.AFTER_NMS)
    np.testing.assert_allclose(best_detections(graph), best_detections(checkpoint, imgsz=(96, 96)), atol=0.5)


@pytest.mark.parametrize("fault", [shift_boxes, swap_two_classes])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_layout_hides_a_fault(checkpoint, graph_in, layout, fault):
    assert yolosurgery.verify(checkpoint, graph_in(layout, fault)).verdict == "FAIL"


@pytest.mark.parametrize("layout", ["ultralytics", "corners"])
def test_boxes_as_large_as_the_image_are_read_rightly(saved, tmp_path, layout):
    """Each size then exceeds its centre, as each second corner does the first."""
    model = tiny.model(anchors=[[900, 800], [700, 900]])
    rows = graphs.with_metadata(graphs.exported(model, tmp_path / "b.onnx"))
    onnx.save(
        graphs.with_ending(rows, lambda outputs: endings.EVERY_CANDIDATE[layout](outputs[0])), tmp_path / "b.onnx"
    )
    assert yolosurgery.verify(saved(model), tmp_path / "b.onnx").passed


def test_a_pass_names_the_classes_that_were_never_the_best(shared, tmp_path):
    report = yolosurgery.export(shared(material.YOLOV5N), tmp_path / "m.onnx", imgsz=96, layout="deepstream")
    assert report.verdict == "PASS (some classes only)"
    assert re.search(r"covers \d+ of its 80 classes.*was never '", " ".join(str(report).split()))


@pytest.mark.parametrize("wrong", [{"conf": 0.4}, {"iou": 0.1}, {"iou": 0.9}, {"max_det": 3}], ids=str)
def test_other_settings_fail_if_they_were_not_meant_and_are_asked_about_if_unknown(checkpoint, graph_in, wrong):
    graph = graph_in("NMS as rows of variable length", **wrong)
    intended = {"conf": 0.25, "iou": 0.45, "max_det": 300}
    assert "boxes are right, but it acts as NMS at" in yolosurgery.verify(checkpoint, graph, **intended).likely_cause
    with pytest.raises(UndecidedError, match="That is unusual.*If it is meant, pass conf="):
        yolosurgery.verify(checkpoint, graph)


def test_unusual_settings_pass_once_they_are_given(checkpoint, graph_in):
    report = yolosurgery.verify(checkpoint, graph_in("NMS as padded rows", conf=0.3, iou=0.3), conf=0.3, iou=0.3)
    assert report.passed
    assert (report.nms.conf, report.nms.iou) == (0.3, 0.3)


@pytest.mark.parametrize("layout", ["NMS as padded rows", "EfficientNMS"])
def test_class_agnostic_nms_fails(checkpoint, graph_in, layout):
    report = yolosurgery.verify(checkpoint, graph_in(layout, agnostic=True))
    assert report.verdict == "FAIL"
    assert "class-agnostic NMS" in report.likely_cause


def test_too_few_detections_give_no_verdict(checkpoint, graph_in):
    with pytest.raises(UndecidedError, match="only its detections to compare.*Pass images="):
        yolosurgery.verify(checkpoint, graph_in("NMS as padded rows", conf=0.99), conf=0.99)


def test_a_callable_that_ends_in_nms(checkpoint):
    model = confident_model()

    def engine(images):
        return endings.indexed_rows(model(torch.from_numpy(images))[0].detach())[0].numpy()

    assert yolosurgery.verify(checkpoint, engine, imgsz=96).verdict == "PASS (detections only)"


def test_a_graph_with_nms_is_no_reference(checkpoint, graph_in):
    with pytest.raises(InputError, match="ends in NMS, so it cannot serve as the reference"):
        yolosurgery.verify(graph_in("NMS as padded rows"), checkpoint)


def test_thresholds_need_a_graph_with_nms(checkpoint, graph_in):
    with pytest.raises(RequestError, match="are for a B that ends in NMS"):
        yolosurgery.verify(checkpoint, graph_in("corners"), conf=0.3)
