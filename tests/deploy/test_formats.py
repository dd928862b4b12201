"""`export` to each format: one command gives a verified file that the format's own users can read."""

import json
import re
import runpy
import sys
import zipfile
from dataclasses import replace
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
import yaml

import yolosurgery
from tests import environments, forks, material, tiny
from tests.environments import shell_words
from yolosurgery import InputError, ParityError, RequestError
from yolosurgery.backends import coreml
from yolosurgery.backends.formats import open_graph
from yolosurgery.data.images import InputFormat, load_image
from yolosurgery.data.probes import sample_photos
from yolosurgery.deploy import rendering
from yolosurgery.deploy.writers import base, rknn

pytestmark = pytest.mark.slow
NAMES = ["m.tflite", "m.xml", "m.param", "m.mlpackage"]
SIZE = (64, 96)


@pytest.fixture(params=NAMES)
def output(request, tmp_path):
    if request.param.endswith(".mlpackage"):
        request.getfixturevalue("coremltools")
    return tmp_path / request.param


@pytest.fixture(scope="module")
def crop_images(shared):
    return sorted((material.SHARED / "crops" / "train" / "images").iterdir())[::70]


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_detector_describes_itself(detector, output):
    report = yolosurgery.export(detector, output, imgsz=SIZE)
    assert report.verdict == (
        "PASS (emulated)" if output.suffix == ".mlpackage" and sys.platform != "darwin" else "PASS"
    )
    companions = ["m.bin", "m.yaml"] if output.suffix in (".xml", ".param") else []
    assert listing(output.parent) == sorted([output.name, *companions])
    assert yolosurgery.inspect(output).source == report.output
    metadata = open_graph(output).metadata
    assert (metadata.names, metadata.strides, metadata.fixed_size) == (["cat", "dog", "bird"], [8, 16], SIZE)
    assert metadata.anchors.flatten().tolist() == [10, 13, 16, 30, 30, 61, 62, 45]


def test_a_segmenter_in_fp16_that_takes_bgr(segmenter, output):
    report = yolosurgery.export(segmenter, output, imgsz=SIZE, half=True, input="bgr")
    assert report.verification.precision == "fp16"
    assert "mask prototypes" in [measure.name for measure in report.verification.outputs]


def test_a_classifier(sample, output):
    assert yolosurgery.export(sample(material.CLASSIFIER), output, imgsz=64).verification.b.layout == "class logits"


@pytest.mark.parametrize("heads", ["raw_heads", "sigmoid_heads"])
def test_an_anchor_free_head(anchor_free, tmp_path, heads):
    assert yolosurgery.export(anchor_free, tmp_path / "decoded.tflite", imgsz=SIZE).passed
    assert yolosurgery.export(anchor_free, tmp_path / "raw.tflite", imgsz=SIZE, **{heads: True}).passed


def test_a_forks_own_blocks_and_decoding(output):
    live = forks.model("Pose", replace={5: [-1, 1, "SPPF", [16, 5]]})
    report = yolosurgery.export(live, output, imgsz=SIZE)
    assert any("extra columns" in measure.name for measure in report.verification.outputs)


def test_a_wrong_conversion_is_diagnosed_and_leaves_nothing(detector, output, monkeypatch):
    def with_bgr_stem(writer, model, *arguments, start=base.Writer.__init__):
        conv = next(node for node in model.graph.node if node.op_type == "Conv")
        stem = next(tensor for tensor in model.graph.initializer if tensor.name == conv.input[1])
        stem.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(stem)[:, ::-1], stem.name))
        start(writer, model, *arguments)

    monkeypatch.setattr(base.Writer, "__init__", with_bgr_stem)
    with pytest.raises(ParityError) as failure:
        yolosurgery.export(detector, output, imgsz=SIZE, report=output.with_name("page.html"))
    assert "bgr_input" in [finding.code for finding in failure.value.report.findings]
    assert listing(output.parent) == ["page.html"]


@pytest.mark.parametrize("name", ["m.tflite", "m_openvino_model", "m.mlpackage"])
def test_int8_keeps_a_trained_models_detections(shared, crop_images, tmp_path, request, name):
    if name.endswith(".mlpackage"):
        request.getfixturevalue("coremltools")
    report = yolosurgery.export(shared("crops_n"), tmp_path / name, imgsz=192, int8=True, images=crop_images)
    assert report.verification.precision == "int8"
    assert report.quantisation.agreement > 0.9
    assert len(report.verification.layers) > 10, "each layer was compared on its own"


def test_a_file_for_an_npu_is_all_integers_and_vela_takes_it_whole(shared, crop_images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"imgsz": 160, "int8": True, "images": crop_images, "for_": "litert"}
    report = yolosurgery.export(shared("crops_n"), "my $model.tflite", **options)
    found = yolosurgery.inspect("my $model.tflite")
    assert {tensor.dtype for tensor in (*found.inputs, *found.outputs)} == {"int8"}
    (step,) = report.toolchain.next_steps
    assert "CPU operators = 0 " in environments.run(step.code, "sh", tmp_path)


def test_int8_with_bytes_as_input_and_layers_in_floats(shared, crop_images, tmp_path):
    options = {"imgsz": 160, "int8": True, "images": crop_images, "input": "uint8", "float_layers": [0, 9]}
    report = yolosurgery.export(shared("crops_n"), tmp_path / "m.tflite", **options)
    assert yolosurgery.inspect(tmp_path / "m.tflite").inputs[0].dtype == "uint8"
    assert report.operators["QUANTIZE"] >= 2


@pytest.mark.parametrize(
    ("name", "options"), [("m.tflite", {"batch": 2}), ("m.xml", {"dynamic": True, "input": "uint8,nhwc"})]
)
def test_other_inputs(detector, tmp_path, name, options):
    assert yolosurgery.export(detector, tmp_path / name, imgsz=SIZE, **options).passed


def test_a_tflite_has_yolov5s_layout_and_metadata(detector, tmp_path):
    report = yolosurgery.export(detector, tmp_path / "m.tflite", imgsz=SIZE)
    assert (report.inputs, report.outputs) == ({"images": [1, 64, 96, 3]}, {"output0": [1, 240, 8]})
    assert report.verification.b.layout == "decoded rows in normalised coordinates, ordered by grid cell"
    assert "TRANSPOSE" not in report.operators
    assert zipfile.ZipFile(tmp_path / "m.tflite").namelist() == ["meta.txt"]
    assert yolosurgery.export(detector, tmp_path / "again.tflite", imgsz=SIZE).output.sha256 == report.output.sha256


@pytest.mark.parametrize("options", [{}, {"for_": "litert"}], ids=str)
def test_the_decoder_of_a_tflite(segmenter, tmp_path, options):
    photo = sample_photos()[0]
    yolosurgery.export(segmenter, tmp_path / "m.tflite", imgsz=SIZE, decoder=True, **options)
    yolosurgery.export(segmenter, tmp_path / "reference.onnx", imgsz=SIZE, decoder=True)
    image = load_image(photo, InputFormat(SIZE, 3, None, False)).tensor

    def boxes(graph):
        decode = runpy.run_path(tmp_path / f"{graph.partition('.')[0]}_decode.py")["decode"]
        outputs = [array.numpy() for array in open_graph(tmp_path / graph).run(image).arrays.values()]
        return [detection.box for detection in decode(outputs, (1080, 810))][:10]

    assert len(boxes("reference.onnx")) == 10
    np.testing.assert_allclose(boxes("m.tflite"), boxes("reference.onnx"), atol=0.1)


@pytest.mark.parametrize(
    ("name", "options"), [("m.tflite", {}), ("m.tflite", {"int8": True}), ("m_openvino_model", {})], ids=str
)
def test_stock_detect_py_finds_the_checkpoints_boxes(shared, yolov5, tmp_path, name, options):
    model = shared(material.YOLOV5N)
    photo = sample_photos()[0]
    images = sorted((material.COCO128 / "images" / "train2017").iterdir())[:24] if options else None
    yolosurgery.export(model, tmp_path / name, imgsz=320, images=images, **options)
    arguments = ["--weights", tmp_path / name, "--source", photo, "--imgsz", 320, "--conf-thres", 0.5, "--save-txt"]
    assert "1 bus" in yolov5().run("detect.py", *arguments, "--nosave", "--project", tmp_path, cwd=tmp_path)
    found = np.loadtxt(tmp_path / "exp" / "labels" / "bus.txt", ndmin=2)

    def labels_of(source, folder):
        yolosurgery.predict(source, photo, imgsz=(320, 320), conf=0.5, out=tmp_path / folder)
        return np.loadtxt(tmp_path / folder / "labels" / "bus.txt")

    def distance_to_nearest(labels, others):
        return np.abs(labels[:, None] - others).max(2).min(1).max()

    expected = labels_of(model, "checkpoint")
    assert len(expected) == 3
    assert distance_to_nearest(expected, found) < 0.04
    assert distance_to_nearest(found, labels_of(tmp_path / name, "file")) < 0.002


def test_onnx_nodes_have_the_names_of_yolov5s_export(shared, tmp_path):
    yolosurgery.export(shared("crops_n"), tmp_path / "m.onnx", imgsz=64)
    graph = onnx.load(tmp_path / "m.onnx").graph
    outputs = {node.name: node.output[0] for node in graph.node}
    assert outputs["/model.24/m.0/Conv"] == "/model.24/m.0/Conv_output_0"
    assert {"/model.0/conv/Conv", "/model.0/act/Mul", "/model.2/m/m.0/Add", "/model.24/m.2/Conv"} <= outputs.keys()


def test_the_folders_are_those_that_yolov5_and_ultralytics_write(detector, tmp_path):
    for name in ("best_openvino_model", "best_ncnn_model"):
        yolosurgery.export(detector, f"{tmp_path / name}/", imgsz=64)
        assert yolosurgery.verify(detector, tmp_path / name).passed
    assert listing(tmp_path / "best_openvino_model") == ["best.bin", "best.xml", "best.yaml", "metadata.yaml"]
    assert listing(tmp_path / "best_ncnn_model") == ["metadata.yaml", "model.ncnn.bin", "model.ncnn.param"]
    metadata = yaml.safe_load((tmp_path / "best_openvino_model" / "best.yaml").read_text())
    assert (metadata["stride"], metadata["names"]) == (16, {0: "cat", 1: "dog", 2: "bird"})


def test_a_forks_operator_that_tflite_lacks_is_named_with_another_route(saved, tmp_path):
    with pytest.raises(RequestError, match="the operator Erf in layer 1.*onnx2tf -i"):
        yolosurgery.export(saved(tiny.model(activation="nn.GELU()")), tmp_path / "m.tflite", imgsz=64)
    assert not list(tmp_path.glob("*.tflite"))


def test_a_tflite_that_crashes_litert_is_bad_input(detector, tmp_path):
    from yolosurgery.deploy.tflite import flatbuffer
    from yolosurgery.deploy.tflite.graph import Graph, Operator, QuantisationParameters, Tensor

    image = Tensor((1, 64, 64, 3), "int8", quantisation=QuantisationParameters((1.0,)))
    result = replace(image, quantisation=QuantisationParameters((-1.0,)))  # its ADD kernel aborts on a negative scale
    graph = Graph(image, [Operator("ADD", [image, image], result)], {"output0": result})
    (tmp_path / "m.tflite").write_bytes(flatbuffer.serialise(graph))
    with pytest.raises(InputError, match="m.tflite: LiteRT crashes on it"):
        yolosurgery.verify(detector, tmp_path / "m.tflite")


def test_the_verdict_says_that_apples_runtime_was_not_run(coremltools, detector, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(coreml, "_HAS_APPLE_RUNTIME", False)
    result = cli("export", detector, tmp_path / "m.mlpackage", "--imgsz", 64)
    assert re.search(r"PASS \(emulated\).*Apple's runtime was not run", result.stdout, re.DOTALL)
    image = coremltools.utils.load_spec(str(tmp_path / "m.mlpackage")).description.input[0]
    assert (image.name, image.type.WhichOneof("Type")) == ("image", "imageType")


def test_on_macos_apples_runtime_gives_the_verdict(coremltools, detector, tmp_path, monkeypatch):
    """The checkpoint stands in for that runtime here. It takes a PIL image, as `MLModel.predict` does."""
    yolosurgery.export(detector, tmp_path / "m.mlpackage", imgsz=64, input="bgr")
    model = yolosurgery.load(detector).model.float()

    def verify_with(offset):
        def predict(inputs):
            images = torch.from_numpy(np.array(inputs["image"])).permute(2, 0, 1)[None] / 255
            return {"output0": model(images)[0].detach().numpy() + offset}

        monkeypatch.setattr(coreml.CoreMlRunner, "_apple_model", mock.Mock(predict=predict))
        return yolosurgery.verify(detector, tmp_path / "m.mlpackage")

    monkeypatch.setattr(coreml, "_HAS_APPLE_RUNTIME", True)
    assert verify_with(0).verdict == "PASS"
    assert verify_with(0.01).verdict == "FAIL"


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-ins for ncnn's tools are functions of bash")
def test_ncnns_int8_steps_read_a_set_whose_path_has_a_space(detector, photos, tmp_path, monkeypatch):
    """Scripts stand in for ncnn's tools. As the real one does, ncnn2table ends a path at a space."""
    monkeypatch.chdir(tmp_path)
    options = {"imgsz": 64, "images": photos / "0[01].jpg", "calibration": "my set", "input": "bgr"}
    (step,) = yolosurgery.export(detector, "my model.param", **options).toolchain.next_steps
    *tools, verify_line = step.code.splitlines()
    imitations = """
        ncnn2table() {
            test -f "$1"; test -f "$2"
            while read -r path rest; do test -f "$path"; done <"$3"
            echo "$@" >"$4"
        }
        ncnn2int8() { test -f "$5"; cp "$1" "$3"; cp "$2" "$4"; }
    """
    environments.run("\n".join([imitations, *tools]), "sh", tmp_path)
    assert (
        "mean=[0,0,0] norm=[0.00392157,0.00392157,0.00392157] shape=[64,64,3] pixel=BGR"
        in (tmp_path / "my model_int8.table").read_text()
    )
    assert shell_words(verify_line)[:4] == ["yolosurgery", "verify", str(detector), "my model_int8.param"]


@pytest.mark.parametrize(
    ("path", "word"),
    [
        (r"C:\runs\m.param", r"C:\runs\m.param"),
        ("my & it's.param", '"my & it\'s.param"'),
        ("50%PATH%", '"50"^%"PATH"^%""'),
    ],
)
def test_on_windows_paths_are_quoted_for_cmd(monkeypatch, path, word):
    monkeypatch.setattr("sys.platform", "win32")
    assert rendering._quote_path_for_shell(path) == word


@pytest.mark.parametrize(
    ("options", "precision"),
    [({"int8": True}, "int8"), ({"int8": True, "batch": 2, "input": "bgr"}, "int8"), ({}, "fp16")],
    ids=str,
)
def test_rknn_in_its_simulator(shared, crop_images, tmp_path, options, precision):
    programs = environments.installed("rknn") or pytest.skip("needs rknn-toolkit2: python -m tests.environments rknn")
    options = {"chip": "rk3588", "toolchain_python": programs / "python", "images": crop_images, **options}
    report = yolosurgery.export(shared("crops_n"), tmp_path / "m.rknn", **options)
    assert (report.runtime, report.verification.precision) == ("RKNN's simulator", precision)
    assert listing(tmp_path) == ["m.json", "m.rknn"]
    assert json.loads((tmp_path / "m.json").read_text())["values"] == "sigmoids"
    assert b"green_chilli" in (tmp_path / "m.rknn").read_bytes()


def test_rknn_metadata_is_cut_to_what_the_toolkit_takes():
    metadata = {"stride": "32", "names": str({index: f"class {index}" for index in range(80)}), "strides": "[8, 16]"}
    assert json.loads(rknn._to_custom_string(metadata)) == {"stride": "32", "strides": "[8, 16]"}
