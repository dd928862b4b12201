"""What the options of `export` make of a graph, and who can load it."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import yolosurgery
from tests import graphs, material, opencv, tiny
from yolosurgery import RequestError
from yolosurgery.nn.roots import imagenet_normalised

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
    assert max(map(len, shapes)) == 4 and min(map(min, shapes)) > 0
    material.assert_agree(run(tmp_path / "m.onnx", images), expected)


@pytest.mark.parametrize("options", [{}, {"batch": 2}, {"for_": "opencv", "sigmoid_heads": True}])
def test_old_and_new_opencv_agree(shared, old_opencv, tmp_path, options):
    model, graph = shared(material.YOLOV5N), tmp_path / "m.onnx"
    yolosurgery.export(model, graph, imgsz=96, **options)
    assert all(opencv.verify(model, graph, 96, v, options.get("batch", 1)).passed for v in (old_opencv, None))


def test_a_focus_graph_says_who_rejects_it_and_the_cure(small, converted, cli, tmp_path):
    shown = " ".join(cli("export", small, tmp_path / "a.onnx", "--imgsz", 64).stdout.split())
    assert "pnnx and onnx2tf" in shown and "--for ncnn" in shown
    assert yolosurgery.export(converted(small), tmp_path / "b.onnx", imgsz=64).notes == []


@pytest.mark.parametrize(("split", "sigmoid"), [(True, False), (False, True), (True, True)])
def test_heads_hold_what_their_json_says(saved, tmp_path, split, sigmoid):
    path, images = saved(tiny.segmenter()), tiny.images().numpy()
    yolosurgery.export(path, tmp_path / "raw.onnx", imgsz=(64, 96), raw_heads=True)
    yolosurgery.export(path, tmp_path / "m.onnx", imgsz=(64, 96), split_heads=split, sigmoid_heads=sigmoid)
    described, columns = json.loads((tmp_path / "m.json").read_text()), {"box": 4, "score": 4, "mask": 8}
    assert described["maps"] == ([["box"], ["score"], ["mask"]] if split else [["box", "score"], ["mask"]])
    assert described["values"] == ("sigmoids" if sigmoid else "logits")
    *levels, prototypes = run(tmp_path / "raw.onnx", images)
    expected, ends = [], np.cumsum([sum(map(columns.get, parts)) for parts in described["maps"]])
    for level in levels:
        *scored, masks = np.split(level.reshape(2, 16, *level.shape[2:]), ends[:-1], 1)
        expected += [*(1 / (1 + np.exp(-part)) if sigmoid else part for part in scored), masks]
    for found, wanted in zip(run(tmp_path / "m.onnx", images), [*expected, prototypes], strict=True):
        assert np.allclose(found.flatten(), wanted.flatten(), atol=1e-5)


def test_a_head_with_no_convolutions_of_its_own_is_split_and_a_classifier_is_not(shared, tmp_path):
    assert len(yolosurgery.export(shared("v1.0"), tmp_path / "m.onnx", imgsz=64, split_heads=True).outputs) == 6
    with pytest.raises(RequestError, match="split_heads=True is for detection"):
        yolosurgery.export(shared(material.CLASSIFIER), tmp_path / "c.onnx", split_heads=True)


@pytest.mark.parametrize(("words", "dynamic"), [(None, False), ("0-255", False), ("uint8,nhwc", True)])
def test_half_keeps_only_a_folded_stem_in_fp32(sample, tmp_path, words, dynamic):
    path, options = tmp_path / "m.onnx", {"half": True, "input": words, "dynamic": dynamic}
    assert yolosurgery.export(sample("crops_n"), path, imgsz=64, **options).verification.precision == "fp16"
    onnx.checker.check_model(path, full_check=True)
    kernels = [tensor.data_type for tensor in onnx.load(path).graph.initializer if len(tensor.dims) == 4]
    assert kernels.count(onnx.TensorProto.FLOAT) == bool(words) and len(kernels) >= 60


def camera(words):
    """One picture as the camera gives it, and as the checkpoint takes it."""
    rgb = np.random.default_rng(0).integers(0, 256, (1, 3, 64, 96), np.uint8)
    rgb = rgb[:, :1].repeat(3, 1) if "gray" in words else rgb
    given = rgb[:, ::-1] if "bgr" in words else rgb[:, :1] if "gray" in words else rgb
    given = given if "uint8" in words else np.float32(given) if "0-255" in words else np.float32(given / 255)
    return np.ascontiguousarray(given.transpose(0, 2, 3, 1) if "nhwc" in words else given), np.float32(rgb / 255)


@pytest.mark.parametrize("words", ["bgr", "0-255", "gray", "nhwc", "uint8", "bgr,nhwc,uint8", "gray,0-255,nhwc"])
def test_input_is_folded_recorded_and_honoured(small, tmp_path, words):
    report = yolosurgery.export(small, tmp_path / "m.onnx", imgsz=(64, 96), input=words)
    given, plain = camera(words)
    material.assert_agree(run(tmp_path / "m.onnx", given), material.our_outputs(small, plain))
    nodes = [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node]
    assert (
        set(nodes[: nodes.index("Concat")]) <= {"Cast", "Transpose", "Slice"}
        and nodes[nodes.index("Concat") + 1] == "Conv"
    )
    assert set(words.split(",")) <= set(report.input) and yolosurgery.inspect(tmp_path / "m.onnx").input == report.input
    assert json.loads((tmp_path / "m.json").read_text())["input"] == report.input


def test_a_graph_that_is_fed_otherwise_than_it_was_folded_fails(small, tmp_path):
    yolosurgery.export(small, tmp_path / "m.onnx", imgsz=64, input="bgr")
    assert yolosurgery.verify(small, tmp_path / "m.onnx").passed
    report = yolosurgery.verify(small, tmp_path / "m.onnx", input="nhwc")
    assert not report.passed and "BGR for RGB" in report.likely_cause


def test_input_is_read_from_the_json_once_the_metadata_is_gone(small, tmp_path):
    yolosurgery.export(small, tmp_path / "m.onnx", imgsz=64, input="bgr")
    stripped = graphs.with_metadata(onnx.load(tmp_path / "m.onnx"), input="another tool's words")
    for name, passes in (("m_int8.onnx", True), ("m_other.onnx", False)):
        onnx.save(stripped, tmp_path / name)
        assert yolosurgery.verify(small, tmp_path / name).passed == passes


def test_a_stem_that_cannot_be_folded_gets_operators(sample, saved, tmp_path):
    ghost, (given, plain) = saved(tiny.model([-1, 1, "GhostConv", [16, 3, 2]])), camera("bgr,0-255")
    yolosurgery.export(ghost, tmp_path / "m.onnx", imgsz=(64, 96), input="bgr,0-255")
    material.assert_agree(run(tmp_path / "m.onnx", given), material.our_outputs(ghost, plain))
    yolosurgery.export(sample(material.CLASSIFIER), tmp_path / "c.onnx", imgsz=(64, 96), input="bgr,0-255")
    expected = material.our_outputs(sample(material.CLASSIFIER), imagenet_normalised(torch.from_numpy(plain)))
    material.assert_agree(run(tmp_path / "c.onnx", given), expected)


def test_a_free_batch_that_is_not_free_fails(small, tmp_path):
    yolosurgery.export(small, tmp_path / "m.onnx", imgsz=64)
    model = onnx.load(tmp_path / "m.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, tmp_path / "m.onnx")
    assert "batch of" in yolosurgery.verify(small, tmp_path / "m.onnx").failures[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--input rgb", "takes any of bgr"),
        ("--input bgr,gray", "only one of"),
        ("--batch 0", "whole number"),
        ("--batch 2 --dynamic", "contradict"),
        ("--half --int8 --images .", "contradict"),
        ("--int8", "needs --images"),
        ("--calibration set", "needs --images"),
        ("--int8 --images . --opset 12", "--opset 13"),
        ("--float-layers 2", "belongs to --int8"),
        ("--max-map-drop 0.1", "Add --data"),
        ("--for rknn --int8 --images .", "--calibration"),
        ("--for ncnn --batch 2", "one image at a time"),
        ("--for litert --input nhwc", "nhwc of --input"),
    ],
)
def test_a_request_that_cannot_be_met_says_why_and_writes_nothing(small, cli, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    result = cli("export", small, "m.onnx", *options.split())
    assert result.exit_code == 2 and message in result.stderr and list(tmp_path.iterdir()) == [small]
