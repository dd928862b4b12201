"""What the options of `export` make of a graph, and who can load it."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import yolosurgery
from tests import graphs, material, opencv, tiny
from yolosurgery import RequestError
from yolosurgery.nn.roots import normalise_imagenet

pytestmark = pytest.mark.slow

SHAPE_ARITHMETIC = {"Shape", "Gather", "Expand", "Range", "Floor", "Cast", "Unsqueeze", "Where", "Split", "Identity"}


def run(path, images):
    return onnxruntime.InferenceSession(path).run(None, {"images": images})


@pytest.mark.parametrize("name", [material.YOLOV5N, "v1.0", "v5.0_transformer", "v7.0_seg"])
def test_a_static_graph_has_no_shape_arithmetic_and_computes_the_recorded_output(shared, tmp_path, name):
    images, expected = material.reference(name)
    report = yolosurgery.export(shared(name), tmp_path / "m.onnx", imgsz=images.shape[2:], batch=len(images))
    assert not report.operators.keys() & SHAPE_ARITHMETIC
    inferred = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "m.onnx"), strict_mode=True).graph
    shapes = [[side.dim_value for side in value.type.tensor_type.shape.dim] for value in inferred.value_info]
    assert max(map(len, shapes)) == 4
    assert min(map(min, shapes)) > 0
    material.assert_agree(run(tmp_path / "m.onnx", images), expected)


@pytest.mark.parametrize("options", [{}, {"batch": 2}, {"for_": "opencv", "sigmoid_heads": True}])
def test_old_and_new_opencv_agree(shared, old_opencv, tmp_path, options):
    model = shared(material.YOLOV5N)
    graph = tmp_path / "m.onnx"
    yolosurgery.export(model, graph, imgsz=96, **options)
    for version in (old_opencv, None):
        assert opencv.verify(model, graph, 96, version, options.get("batch", 1)).passed


@pytest.mark.parametrize("opset", [11, 12, 20])
def test_a_static_graph_in_other_opsets(detector, tmp_path, opset):
    assert yolosurgery.export(detector, tmp_path / "m.onnx", imgsz=64, opset=opset).opset == opset


def test_a_focus_graph_says_which_tools_reject_it_and_what_to_do(detector, converted, cli, tmp_path):
    shown = " ".join(cli("export", detector, tmp_path / "a.onnx", "--imgsz", 64).stdout.split())
    assert "pnnx and onnx2tf" in shown
    assert "export to .param" in shown
    assert yolosurgery.export(converted(detector), tmp_path / "b.onnx", imgsz=64).notes == []


@pytest.fixture(scope="module")
def unsplit_outputs(segmenter, tmp_path_factory):
    """What the segmenter's graph gives with plain raw heads: a map for each level, then the prototypes."""
    path = tmp_path_factory.mktemp("raw") / "raw.onnx"
    yolosurgery.export(segmenter, path, imgsz=(64, 96), raw_heads=True)
    return run(path, tiny.images().numpy())


@pytest.mark.parametrize(("split", "sigmoid"), [(True, False), (False, True), (True, True)])
def test_heads_hold_what_their_json_says(segmenter, unsplit_outputs, tmp_path, split, sigmoid):
    yolosurgery.export(segmenter, tmp_path / "m.onnx", imgsz=(64, 96), split_heads=split, sigmoid_heads=sigmoid)
    described = json.loads((tmp_path / "m.json").read_text())
    assert described["maps"] == ([["box"], ["score"], ["mask"]] if split else [["box", "score"], ["mask"]])
    assert described["values"] == ("sigmoids" if sigmoid else "logits")

    columns = {"box": 4, "score": 4, "mask": 8}
    ends = np.cumsum([sum(map(columns.get, parts)) for parts in described["maps"]])
    *levels, prototypes = unsplit_outputs
    expected = []
    for level in levels:
        by_anchor = level.reshape(2, 16, *level.shape[2:])
        *boxes_and_scores, masks = np.split(by_anchor, ends[:-1], 1)
        if sigmoid:
            boxes_and_scores = [1 / (1 + np.exp(-logits)) for logits in boxes_and_scores]
        expected += [*boxes_and_scores, masks]
    outputs = run(tmp_path / "m.onnx", tiny.images().numpy())
    for found, wanted in zip(outputs, [*expected, prototypes], strict=True):
        assert np.allclose(found.flatten(), wanted.flatten(), atol=1e-5)


def test_a_head_with_no_convolutions_of_its_own_is_split_and_a_classifier_is_not(shared, tmp_path):
    assert len(yolosurgery.export(shared("v1.0"), tmp_path / "m.onnx", imgsz=64, split_heads=True).outputs) == 6
    with pytest.raises(RequestError, match="split_heads=True is for detection"):
        yolosurgery.export(shared(material.CLASSIFIER), tmp_path / "c.onnx", split_heads=True)


@pytest.mark.parametrize(("pixel_format", "dynamic"), [(None, False), ("0-255", False), ("uint8,nhwc", True)])
def test_half_keeps_only_a_folded_stem_in_fp32(sample, tmp_path, pixel_format, dynamic):
    path = tmp_path / "m.onnx"
    report = yolosurgery.export(sample("crops_n"), path, imgsz=64, half=True, input=pixel_format, dynamic=dynamic)
    assert report.verification.precision == "fp16"
    onnx.checker.check_model(path, full_check=True)
    kernel_types = [tensor.data_type for tensor in onnx.load(path).graph.initializer if len(tensor.dims) == 4]
    assert kernel_types.count(onnx.TensorProto.FLOAT) == (1 if pixel_format else 0)
    assert len(kernel_types) >= 60


def make_image_pair(pixel_format):
    """Return one image in the given format, and as the checkpoint takes it."""
    rgb = np.random.default_rng(0).integers(0, 256, (1, 3, 64, 96), np.uint8)
    pixels = rgb
    if "gray" in pixel_format:
        pixels = rgb[:, :1]
        rgb = pixels.repeat(3, 1)
    if "bgr" in pixel_format:
        pixels = pixels[:, ::-1]
    if "uint8" not in pixel_format:
        pixels = np.float32(pixels if "0-255" in pixel_format else pixels / 255)
    if "nhwc" in pixel_format:
        pixels = pixels.transpose(0, 2, 3, 1)
    return np.ascontiguousarray(pixels), np.float32(rgb / 255)


@pytest.mark.parametrize("pixel_format", ["bgr", "0-255", "gray", "nhwc", "uint8", "bgr,nhwc,uint8", "gray,0-255,nhwc"])
def test_input_is_folded_recorded_and_honoured(detector, tmp_path, pixel_format):
    report = yolosurgery.export(detector, tmp_path / "m.onnx", imgsz=(64, 96), input=pixel_format)
    pixels, rgb = make_image_pair(pixel_format)
    material.assert_agree(run(tmp_path / "m.onnx", pixels), material.our_outputs(detector, rgb))
    op_types = [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node]
    focus_concat = op_types.index("Concat")
    assert set(op_types[:focus_concat]) <= {"Cast", "Transpose", "Slice"}
    assert op_types[focus_concat + 1] == "Conv"
    assert set(pixel_format.split(",")) <= set(report.input)
    assert yolosurgery.inspect(tmp_path / "m.onnx").input == report.input
    assert json.loads((tmp_path / "m.json").read_text())["input"] == report.input


@pytest.fixture(scope="module")
def bgr_graph(detector, tmp_path_factory):
    path = tmp_path_factory.mktemp("bgr") / "m.onnx"
    yolosurgery.export(detector, path, imgsz=64, input="bgr")
    return path


def test_preprocessing_that_differs_from_what_was_folded_fails(detector, bgr_graph):
    assert yolosurgery.verify(detector, bgr_graph).passed
    report = yolosurgery.verify(detector, bgr_graph, input="nhwc")
    assert not report.passed
    assert "BGR for RGB" in report.likely_cause


def test_input_is_read_from_the_json_once_the_metadata_is_gone(detector, bgr_graph, tmp_path):
    shutil.copy(bgr_graph.with_suffix(".json"), tmp_path)
    stripped = graphs.with_metadata(onnx.load(bgr_graph), input="another tool's words")
    for name, passes in (("m_int8.onnx", True), ("m_other.onnx", False)):
        onnx.save(stripped, tmp_path / name)
        assert yolosurgery.verify(detector, tmp_path / name).passed == passes


def test_a_stem_that_cannot_be_folded_gets_operators(sample, saved, tmp_path):
    ghost = saved(tiny.model([-1, 1, "GhostConv", [16, 3, 2]]))
    pixels, rgb = make_image_pair("bgr,0-255")
    yolosurgery.export(ghost, tmp_path / "m.onnx", imgsz=(64, 96), input="bgr,0-255")
    material.assert_agree(run(tmp_path / "m.onnx", pixels), material.our_outputs(ghost, rgb))
    yolosurgery.export(sample(material.CLASSIFIER), tmp_path / "c.onnx", imgsz=(64, 96), input="bgr,0-255")
    expected = material.our_outputs(sample(material.CLASSIFIER), normalise_imagenet(torch.from_numpy(rgb)))
    material.assert_agree(run(tmp_path / "c.onnx", pixels), expected)


def test_a_batch_that_is_only_declared_dynamic_fails(detector, tmp_path):
    yolosurgery.export(detector, tmp_path / "m.onnx", imgsz=64)
    model = onnx.load(tmp_path / "m.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, tmp_path / "m.onnx")
    assert "batch of" in yolosurgery.verify(detector, tmp_path / "m.onnx").failures[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--input rgb", "takes any of bgr"),
        ("--input bgr,gray", "only one of"),
        ("--batch 0", "whole number"),
        ("--batch 2 --dynamic", "contradict"),
        ("--half --int8 --images .", "contradict"),
        ("--int8", "Add --images"),
        ("--calibration set", "Add --images"),
        ("--int8 --images . --opset 12", "--opset 13"),
        ("--float-layers 2", "belongs to --int8"),
        ("--max-map-drop 0.1", "Add --data"),
        ("--for rknn --int8 --images .", "--calibration"),
        ("--for ncnn --batch 2", "one image at a time"),
        ("--for litert --input nhwc", "nhwc of --input"),
    ],
)
def test_an_impossible_request_says_why_and_writes_nothing(detector, cli, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    result = cli("export", detector, "m.onnx", *options.split())
    assert result.exit_code == 2
    assert message in result.stderr
    assert list(tmp_path.iterdir()) == []
