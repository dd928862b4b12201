"""LiteRT, OpenVINO and ncnn files: right ones pass, injected faults fail, and bad ones get a message."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import flatbuffers
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema

import yolosurgery
from tests import formats, graphs, material, tiny
from tests.verdict_cases import BY_NAME, CAPPED, Bench, Case
from yolosurgery import InputError, RequestError, UndecidedError
from yolosurgery.backends.formats import open_graph

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def crops_bench(shared, tmp_path_factory):
    return Bench("crops_n", tmp_path_factory.mktemp("formats"), 160)


@pytest.fixture
def tflite(shared):
    return material.SHARED / "checkpoints" / "trained" / "crops_n_raw_int8.tflite"


@pytest.mark.parametrize("converter", [formats.in_openvino, formats.in_ncnn])
@pytest.mark.parametrize(
    ("name", "half", "diagnosis"),
    [
        ("decoded", False, None),
        ("box and score apart", True, None),
        ("anchors too large 1%", False, "different anchors"),
        ("BGR for RGB", True, "--input bgr"),
        ("ReLU in one layer", False, "layer 7"),
    ],
)
def test_fp32_and_fp16_files(crops_bench, converter, name, half, diagnosis):
    case = BY_NAME[name]
    size = {"imgsz": 160} if case.ending else {}  # a decoded ncnn graph's size can be deduced
    report = yolosurgery.verify(crops_bench.path, converter(crops_bench.file(case, "fp32"), half), **size)
    assert report.precision == ("fp16" if half else "fp32")
    assert report.image_size == [160, 160]
    assert report.passed == (diagnosis is None)
    if diagnosis:
        layer = report.first_divergence and report.first_divergence.layer
        assert diagnosis in f"{report.likely_cause} layer {layer}"


@pytest.mark.parametrize("converter", [formats.in_openvino, formats.in_ncnn])
def test_a_ceiling_on_the_scores_is_found(crops_bench, converter):
    with pytest.raises(UndecidedError, match="cannot give a score above 0.62"):
        yolosurgery.verify(crops_bench.path, converter(crops_bench.file(CAPPED, "fp32")))


@pytest.mark.parametrize("converter", [formats.in_openvino, formats.in_ncnn])
def test_a_folder_stands_for_the_one_graph_in_it(crops_bench, converter, tmp_path):
    graph = converter(crops_bench.file(BY_NAME["decoded"], "fp32"))
    for path in (graph, graph.with_suffix(".bin")):
        shutil.copy(path, tmp_path)
    assert yolosurgery.verify(crops_bench.path, tmp_path).passed
    assert yolosurgery.inspect(tmp_path).outputs


def test_ncnns_int8_between_relus(saved, photos):
    """ncnn2table and ncnn2int8 made this file from the seeded model. Ten of its convolutions give int8 values."""
    model = tiny.model([-1, 1, "Conv", [16, 6, 2, 2]], activation="nn.ReLU()").half()
    graph = Path(__file__).with_name("ncnn_int8") / "relu.param"
    options = {"imgsz": 64, "images": photos}
    report = yolosurgery.verify(saved(model), graph, **options)
    assert report.passed
    assert report.precision == "int8"
    assert len(report.layers) == 8
    model.model[2].act = torch.nn.Identity()
    assert not yolosurgery.verify(saved(model), graph, **options).passed


def test_the_host_keeps_openvinos_converter():
    program = "from yolosurgery.safety import dependencies; dependencies.import_openvino(); import openvino, sys; "
    program += "assert 'openvino.tools.ovc' not in sys.modules; assert callable(openvino.convert_model)"
    # CI=true turns off the converter's usage reports.
    subprocess.run([sys.executable, "-c", program], check=True, env={**os.environ, "CI": "true"})


def test_openvinos_int8_is_compared_layer_by_layer(crops_bench, monkeypatch):
    monkeypatch.setenv("CI", "true")  # turns off NNCF's usage reports
    graph = crops_bench.file(BY_NAME["anchors too large 4%"], "fp32")
    path = formats.in_openvino(graph, calibration=crops_bench.calibration[:8])
    report = yolosurgery.verify(crops_bench.path, path)
    assert report.precision == "int8"
    assert len(report.layers) == 18
    assert len(open_graph(path).kernels()) == 60
    assert any("Even when both heads get the same input, B's box sizes" in failure for failure in report.failures)


def test_a_signal_after_two_openvino_models_does_not_crash_the_host(crop_photos):
    path = formats.in_openvino(crop_photos.with_name("raw.onnx"))
    first = open_graph(path)
    second = open_graph(path)
    del first, second
    handled = []
    previous = signal.signal(signal.SIGINT, lambda *_: handled.append(True))
    signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, previous)
    assert handled


def write_edited_copy(tflite, path, change):
    """Copy a .tflite file to `path`, after `change` has altered the list of its convolutions' weights in place."""
    model = schema.ModelT.InitFromPackedBuf(bytearray(tflite.read_bytes()))
    graph = model.subgraphs[0]
    codes = [code.builtinCode for code in model.operatorCodes]
    convolutions = [op for op in graph.operators if codes[op.opcodeIndex] == schema.BuiltinOperator.CONV_2D]
    tensors = [graph.tensors[op.inputs[1]] for op in convolutions]
    change([model.buffers[tensor.buffer].data.reshape(tensor.shape) for tensor in tensors])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def reverse_colours(kernels):
    kernels[0][...] = kernels[0][..., ::-1].copy()


def swap_two_classes(kernels):
    for kernel in kernels:
        if len(kernel) == 33:  # one of the head's: 3 anchors × 11 columns
            kernel[9::11], kernel[10::11] = kernel[10::11].copy(), kernel[9::11].copy()


def test_a_real_int8_tflite_passes_with_every_check(shared, tflite):
    report = yolosurgery.verify(shared("crops_n"), tflite)
    assert report.passed
    assert report.b.format == "tflite"
    assert report.b.layout == "raw heads, channels last"
    assert len(report.layers) == 18
    assert len(open_graph(tflite).kernels()) == 60
    saturated = open_graph(tflite).run_saturated(torch.full((1, 3, 320, 320), 0.5))
    assert all(array.min() > 5 for array in saturated.arrays.values())


@pytest.mark.parametrize(
    ("change", "diagnosis"), [(reverse_colours, "BGR for RGB"), (swap_two_classes, "class scores")]
)
def test_faults_in_a_tflite(shared, tflite, tmp_path, change, diagnosis):
    report = yolosurgery.verify(shared("crops_n"), write_edited_copy(tflite, tmp_path / "m.tflite", change))
    assert not report.passed
    assert diagnosis in f"{report.failures} {report.likely_cause}"


def test_inspect_reads_every_format(crops_bench, tflite, cli, tmp_path):
    packed = shutil.copyfile(tflite, tmp_path / "m.tflite")
    with zipfile.ZipFile(packed, "a") as archive:  # as YOLOv5 does
        archive.writestr("meta.txt", str({"stride": 32, "names": dict(enumerate("abcdef")), "note": "\x1b[2J"}))
    shown = cli("inspect", packed).stdout
    assert "1 × 320 × 320 × 3  int8  scale 0.00392157, zero point -128" in shown
    assert "\x1b" not in shown
    assert "probably raw heads, channels last (with 3 anchors in a cell, 6 classes)" in shown
    assert open_graph(packed).metadata.names[0] == "a"
    graph = crops_bench.file(BY_NAME["raw heads"], "fp32")
    for path, kind in ((graph, "onnx"), (formats.in_openvino(graph), "openvino"), (formats.in_ncnn(graph), "ncnn")):
        report = json.loads(cli("inspect", path, "--json").stdout)
        assert report["kind"] == "graph"
        assert report["format"] == kind
        assert report["precision"] == "fp32"
        assert "raw heads" in report["layout"]
        assert [output["shape"][1] for output in report["outputs"]] == [33] * 3
        assert ("anchors" in report["metadata"]) == (kind != "ncnn")


def test_bench_takes_every_format(crop_photos, tflite, cli):
    graph = crop_photos.with_name("raw.onnx")
    timings = yolosurgery.bench(graph, tflite, formats.in_openvino(graph), formats.in_ncnn(graph), rounds=6).timings
    assert [timing.runtime for timing in timings] == ["onnxruntime", "litert", "openvino", "ncnn"]
    assert "export --for ncnn" in cli("bench", graph, "--runtime", "ncnn").stderr


def test_a_graph_that_pnnx_mistranslates_does_not_crash_us(crops_bench):
    """It takes a Gather of several columns for one of a single column, and ncnn then reads past that."""
    gathered = Case("", levels=lambda raw, metadata: raw[..., [*range(9), 10, 9]])
    with pytest.raises(InputError, match="ncnn fails or crashes on it|another size"):
        yolosurgery.verify(crops_bench.path, formats.in_ncnn(crops_bench.file(gathered, "fp32")), imgsz=160)


def test_each_problem_with_an_ncnn_file_is_named(small, converted, tmp_path):
    graphs.exported(yolosurgery.load(small).model, tmp_path / "focus.onnx")
    with pytest.raises(InputError, match="Tensor.slice.*for_=.ncnn."):
        yolosurgery.verify(small, formats.in_ncnn(tmp_path / "focus.onnx"))
    graphs.exported(yolosurgery.load(converted(small)).model, tmp_path / "m.onnx", (64, 96))
    param = formats.in_ncnn(tmp_path / "m.onnx")
    assert yolosurgery.verify(small, param, imgsz=(64, 96)).passed
    for size in (None, 128):
        with pytest.raises(InputError, match="imgsz="):
            yolosurgery.verify(small, param, imgsz=size)
    with pytest.raises(InputError, match="first convolution as 1×64×96, and that takes 3"):
        yolosurgery.verify(small, param, imgsz=(64, 96), input="gray")
    assert yolosurgery.verify(small, param, imgsz=(64, 96), input="nhwc").passed, "the file's own layout goes first"
    weights = param.with_suffix(".bin")
    weights.write_bytes(weights.read_bytes()[:9000])
    with pytest.raises(InputError, match="m.ncnn.bin does not hold its weights"):
        yolosurgery.verify(small, param)
    weights.unlink()
    with pytest.raises(InputError, match="m.ncnn.bin: there is no such file"):
        yolosurgery.verify(small, param)


@pytest.mark.parametrize(
    ("extension", "package", "install"),
    [
        ("tflite", "ai_edge_litert.interpreter", "ai-edge-litert"),
        ("xml", "openvino", "openvino"),
        ("param", "ncnn", "ncnn"),
    ],
)
def test_a_damaged_file_and_a_missing_runtime(small, cli, tmp_path, monkeypatch, extension, package, install):
    path = tmp_path / f"m.{extension}"
    path.write_bytes(bytes(range(256)))
    result = cli("verify", small, path)
    assert result.exit_code == 2
    assert result.stderr.startswith(f"Error: {path}: ")
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(RequestError, match=f"Run: pip install {install}$"):
        yolosurgery.verify(small, path)
