"""Files for other people's programs: `--layout` for ultralytics and DeepStream, and `--for tensorrt`."""

import configparser
import shutil

import numpy as np
import onnx
import pytest
import torch
from ultralytics import YOLO

import yolosurgery
from tests import endings, material, tiny
from yolosurgery import OutputError, RequestError
from yolosurgery.backends.formats import open_graph
from yolosurgery.data.probes import sample_photos

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
BUS = sample_photos()[0]
SIZE = (64, 96)


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(scope="module")
def crop_photo(shared):
    return min((material.SHARED / "crops" / "valid" / "images").iterdir())


@pytest.mark.parametrize(
    ("name", "options"),
    [("m.onnx", {}), ("m.onnx", {"nms": True}), ("m.tflite", {}), ("m_openvino_model", {}), ("m_ncnn_model", {})],
    ids=str,
)
def test_ultralytics_predicts_the_checkpoints_boxes(shared, crop_photo, tmp_path, name, options):
    checkpoint = shared("crops_n")
    yolosurgery.export(checkpoint, tmp_path / name, layout="ultralytics", **options)
    result = YOLO(tmp_path / name)(crop_photo, iou=0.45, verbose=False)[0]
    expected = yolosurgery.predict(checkpoint, crop_photo, imgsz=(320, 320)).images[0].detections
    assert [result.names[int(label)] for label in result.boxes.cls] == [each.name for each in expected] != []
    # ultralytics lets OpenVINO compute in bf16 where the processor has it.
    tolerance = 0.02 if "openvino" in name else 0.001
    assert result.boxes.conf.tolist() == pytest.approx([each.score for each in expected], abs=tolerance)
    np.testing.assert_allclose(
        result.boxes.xyxy, [each.box for each in expected], atol=tolerance * result.orig_shape[1]
    )


def test_ultralytics_validates_it(shared, few_images, tmp_path, monkeypatch):
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *arguments: None)
    monkeypatch.chdir(tmp_path)
    options = {"imgsz": 320, "data": few_images}
    report = yolosurgery.export(shared(material.YOLOV5N), "m.onnx", layout="ultralytics", **options)
    metrics = YOLO("m.onnx").val(**options, iou=0.6, plots=False, workers=0, verbose=False)
    assert metrics.box.map == pytest.approx(report.verification.accuracy.overall.map50_95.a, abs=0.02)


def test_ultralytics_draws_its_masks(saved, tmp_path):
    model = tiny.segmenter()
    for conv in model.model[-1].m:
        conv.bias.data.view(2, -1)[:, 8:] = 1  # so that the masks are not empty
    segmenter = saved(model)
    yolosurgery.export(segmenter, tmp_path / "m.onnx", imgsz=SIZE, layout="ultralytics")
    yolosurgery.convert(segmenter, tmp_path / "m.pt", target="ultralytics")
    found, expected = (
        YOLO(tmp_path / name)(BUS, imgsz=SIZE, rect=False, conf=0.01, max_det=3, verbose=False)[0].masks.data
        for name in ("m.onnx", "m.pt")
    )
    assert expected.any()
    assert (found != expected).float().mean() < 0.001


def test_ultralytics_gets_a_classifiers_probabilities(shared, tmp_path):
    checkpoint = shared(material.CLASSIFIER)
    yolosurgery.export(checkpoint, tmp_path / "m.onnx", imgsz=64, layout="ultralytics")
    images = tiny.images(size=(64, 64))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    expected = torch.from_numpy(material.our_outputs(checkpoint, (images - mean) / std)[0]).softmax(1)[0]
    assert torch.allclose(YOLO(tmp_path / "m.onnx")(images, verbose=False)[0].probs.data, expected, atol=1e-5)


def test_yolov5s_layout_for_a_model_of_ultralytics(anchor_free, tmp_path):
    assert yolosurgery.export(anchor_free, tmp_path / "m.onnx", imgsz=SIZE, layout="yolov5").outputs == {
        "output0": [1, 120, 8]
    }


def test_deepstream_gets_corners_the_best_score_and_its_config(detector, tmp_path):
    report = yolosurgery.export(detector, tmp_path / "m.onnx", imgsz=SIZE, layout="deepstream", batch=2, input="bgr")
    assert listing(tmp_path) == ["config_infer_primary_m.txt", "labels.txt", "m.json", "m.onnx"]
    assert (tmp_path / "labels.txt").read_text() == "cat\ndog\nbird\n"
    assert len(report.configs) == 2

    images = tiny.images().repeat(2, 1, 1, 1)
    (found,) = open_graph(tmp_path / "m.onnx").run(images).arrays.values()
    (expected,) = endings.best_class(torch.from_numpy(material.our_outputs(detector, images)[0]))
    assert torch.allclose(found[..., :5], expected[..., :5], atol=0.01)
    assert (found[..., 5] == expected[..., 5]).float().mean() > 0.99

    config = configparser.ConfigParser()
    config.read(tmp_path / "config_infer_primary_m.txt")
    values = config["property"]
    wanted = {"onnx-file": "m.onnx", "num-detected-classes": "3", "batch-size": "2", "infer-dims": "3;64;96"}
    assert {key: values[key] for key in wanted} == wanted
    assert (values.getint("model-color-format"), values.getfloat("net-scale-factor")) == (1, pytest.approx(1 / 255))


def test_another_models_labels_are_never_replaced(detector, tmp_path):
    (tmp_path / "labels.txt").write_text("person\n")
    with pytest.raises(OutputError, match="lists other classes"):
        yolosurgery.export(detector, tmp_path / "m.onnx", imgsz=SIZE, layout="deepstream", force=True)
    assert listing(tmp_path) == ["labels.txt"]
    (tmp_path / "labels.txt").write_bytes(same_classes := b"cat\r\ndog \r\nbird\r\n\r\n")
    yolosurgery.export(detector, tmp_path / "m.onnx", imgsz=SIZE, layout="deepstream")
    assert (tmp_path / "labels.txt").read_bytes() == same_classes


def test_a_name_that_deepstream_would_split_is_refused(saved, tmp_path):
    model = tiny.model()
    model.names = ["cat;kitten", "dog", "bird"]
    with pytest.raises(RequestError, match="misread the class name 'cat;kitten'"):
        yolosurgery.export(saved(model), tmp_path / "m.onnx", layout="deepstream")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.tflite", {"layout": "deepstream"}, "builds its engine from ONNX"),
        ("m.onnx", {"layout": "deepstream", "nms": True}, "does its own NMS"),
        ("m.onnx", {"layout": "deepstream", "input": "nhwc"}, "channels first"),
        ("m.xml", {"layout": "ultralytics"}, "only as a folder.*m_openvino_model"),
        ("m.onnx", {"layout": "ultralytics", "raw_heads": True}, "ends the graph before the boxes"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused(detector, tmp_path, name, options, message):
    with pytest.raises(RequestError, match=message):
        yolosurgery.export(detector, tmp_path / name, **options)


def test_deepstream_has_no_place_for_masks(segmenter, tmp_path):
    with pytest.raises(RequestError, match="no place for this model's masks"):
        yolosurgery.export(segmenter, tmp_path / "m.onnx", layout="deepstream")


def test_fp16_for_tensorrt_keeps_an_fp32_interface(detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = yolosurgery.export(shutil.copy(detector, "a.pt"), "my m.onnx", imgsz=SIZE, for_="tensorrt", half=True)
    graph = yolosurgery.inspect("my m.onnx")
    assert graph.precision == "fp16"
    assert {tensor.dtype for tensor in (*graph.inputs, *graph.outputs)} == {"float32"}
    assert report.toolchain.next_steps[0].code.startswith("trtexec --onnx=")


def test_int8_for_tensorrt_is_symmetric_with_float_biases(shared, crop_photos, tmp_path):
    options = {"for_": "tensorrt", "int8": True, "images": crop_photos}
    assert yolosurgery.export(shared("crops_n"), tmp_path / "m.onnx", **options).quantisation.agreement > 0.9
    graph = onnx.load(tmp_path / "m.onnx").graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    producers = {name: node.op_type for node in graph.node for name in node.output}

    zero_points = [constants[node.input[2]] for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert all(zero_point.dtype == np.int8 and not zero_point.any() for zero_point in zero_points)
    quantised = [node for node in graph.node if node.op_type == "Conv" and node.input[1] not in constants]
    assert len(quantised) > 50
    assert {producers[name] for conv in quantised for name in conv.input[:2]} == {"DequantizeLinear"}
    assert {constants[conv.input[2]].dtype.name for conv in quantised} == {"float32"}
    assert "Conv" not in {producers.get(node.input[0]) for node in graph.node if node.op_type == "QuantizeLinear"}
