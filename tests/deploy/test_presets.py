"""`export --for`, and the steps that it prints."""

import shutil

import numpy as np
import pytest

import yolosurgery
from tests import material, tiny
from yolosurgery import ParityError
from yolosurgery.deploy import paired_stem
from yolosurgery.nn.phases import ORDERS
from yolosurgery.rewrites import stem

pytestmark = pytest.mark.slow


def list_choices(report):
    return [choice.what for choice in report.toolchain.choices]


@pytest.mark.parametrize(
    ("toolchain", "expected"),
    [
        ("onnxruntime", ["--stem conv", "--spp sppf", "--raw-heads", "opset 17"]),
        ("opencv", ["--stem conv2-3", "--spp sppf", "--raw-heads", "opset 12"]),
        ("openvino", ["--stem conv", "--spp sppf", "--raw-heads", "opset 17"]),
        ("ncnn", ["--stem conv2-3", "--spp sppf", "--raw-heads", "opset 17"]),
        ("rknn", ["paired stem", "--spp sppf", "--sigmoid-heads", "opset 17"]),
        ("litert", ["--stem conv2-3", "--spp pool3", "--split-heads", "opset 17"]),
    ],
)
def test_each_preset_is_exact_and_says_what_it_did(detector, tmp_path, toolchain, expected):
    report = yolosurgery.export(detector, tmp_path / "m.onnx", for_=toolchain, imgsz=(64, 96))
    assert list_choices(report) == expected
    assert report.verification.a.path == str(detector)
    assert report.operators.keys() <= {"Conv", "Sigmoid", "Mul", "Add", "Concat", "MaxPool", "Resize"}
    suggests_relu = any("--act relu --recover" in note for note in report.notes)
    assert suggests_relu == (toolchain == "litert")


def test_a_preset_leaves_out_what_a_model_cannot_take_and_yields_to_the_user(saved, tmp_path):
    unusual = saved(tiny.model([-1, 1, "Focus", [32, 3]], {5: [-1, 1, "SPP", [32, [3, 5, 9]]]}))
    report = yolosurgery.export(unusual, tmp_path / "m.onnx", for_="rknn", imgsz=64, raw_heads=True, opset=12)
    assert list_choices(report) == ["--stem conv2-3"]
    assert "--spp sppf was left out" in report.notes[0]
    assert report.opset == 12
    assert report.verification.b.layout == "raw heads"


def test_a_classifier_keeps_its_stem_at_a_size_that_no_other_fits(shared, tmp_path):
    report = yolosurgery.export(shared(material.CLASSIFIER), tmp_path / "m.onnx", for_="rknn", imgsz=65)
    assert list_choices(report) == ["opset 17"]


@pytest.mark.parametrize("toolchain", ["ncnn", "rknn"])
def test_a_wrong_rewrite_is_caught_against_the_original(sample, tmp_path, monkeypatch, toolchain):
    make_kernel = paired_stem._space_to_depth_kernel

    def make_mirrored_kernel(weight, rows, columns):
        return make_kernel(weight.flip(3), rows, columns)

    monkeypatch.setattr(stem, "STOCK_ORDER", ORDERS[1])
    monkeypatch.setattr(paired_stem, "_space_to_depth_kernel", make_mirrored_kernel)
    with pytest.raises(ParityError):
        yolosurgery.export(sample("crops_n"), tmp_path / "m.onnx", for_=toolchain, imgsz=64)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("toolchain", "model", "pixel_format"),
    [("onnxruntime", None, "bgr,uint8,nhwc"), ("opencv", None, "bgr,0-255"), ("opencv", material.CLASSIFIER, None)],
)
def test_the_printed_python_preprocesses_correctly(
    sample, detector, photos, tmp_path, monkeypatch, toolchain, model, pixel_format
):
    monkeypatch.chdir(tmp_path)
    path = sample(model) if model else detector
    options = {"images": photos / "00.jpg", "calibration": "set"}
    report = yolosurgery.export(path, "it's.onnx", for_=toolchain, imgsz=64, input=pixel_format, **options)
    shutil.copyfile("set/00.png", "input.png")
    variables = {}
    exec(report.toolchain.next_steps[0].code, variables)
    np.savez("set/00.npz", *variables["outputs"])
    assert yolosurgery.verify(path, "set", precision="fp32").passed


def test_onnx_for_a_converter_points_to_its_own_format(detector, tmp_path):
    report = yolosurgery.export(detector, tmp_path / "m.onnx", for_="rknn", imgsz=64, batch=2)
    assert report.toolchain.next_steps == []
    assert report.notes[-1].endswith("end the output's name in .rknn.")
