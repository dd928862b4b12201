"""The output's name chooses the format, bad requests are refused before any work, and files appear together."""

import os
import sys

import pytest

import yolosurgery
from yolosurgery import InputError, OutputError, RequestError
from yolosurgery.pipeline import export
from yolosurgery.safety.staging import staging_for


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(export, "open_model", lambda *arguments: pytest.fail("the work began"))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("m.engine", "does not say which format to write. End it in one of .onnx, .tflite"),
        ("m.tflite --dynamic", "compiled for one input size. Leave out --dynamic"),
        ("m.tflite --for rknn", "RKNN loads no .tflite file"),
        ("m.xml --opset 12", "has no ONNX opset"),
        ("m.param --int8 --images PHOTO", "quantised by ncnn's own tools"),
        ("m_ncnn_model --batch 2", "one image at a time"),
        ("m.mlpackage --input uint8", "Leave out uint8 of --input"),
        ("m.rknn", "Name it, as in --chip rk3588"),
        ("m.onnx --chip rk3588", "--chip is for an output that ends in .rknn"),
        ("m.rknn --chip rk3588", "cannot import rknn-toolkit2"),
        ("m.rknn --chip rk3588 --toolchain-python absent", "is not a program"),
        ("m.tflite --report page.txt", "must end in .html"),
    ],
)
def test_a_request_that_cannot_work(detector, cli, tmp_path, monkeypatch, no_work, arguments, reason):
    monkeypatch.chdir(tmp_path)
    result = cli("export", detector, *(detector if word == "PHOTO" else word for word in arguments.split()))
    assert result.exit_code == 2
    assert reason in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "module", "command"),
    [("m.tflite", "ai_edge_litert", "ai-edge-litert"), ("m.param", "pnnx", "pnnx"), ("m.xml", "openvino", "openvino")],
)
def test_a_missing_extra_gives_the_install_command(detector, tmp_path, monkeypatch, no_work, name, module, command):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(RequestError, match=f"Run: pip install {command} "):
        yolosurgery.export(detector, tmp_path / name)


@pytest.mark.slow
def test_tflite_needs_no_onnx_runtime(detector, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert yolosurgery.export(detector, tmp_path / "m.tflite", imgsz=64).passed


@pytest.mark.parametrize(
    ("present", "name", "reason"),
    [
        (["best.xml", "best.bin"], "best.param", "best.bin holds the weights of .*best.xml"),
        (["best.param", "best.bin"], "best.xml", "best.bin holds the weights of .*best.param"),
        (["best.bin"], "best.xml", "best.bin is there without a best.xml"),
        (["best.yaml"], "best.xml", "best.yaml was not written by yolosurgery"),
        (["a_openvino_model/b.xml", "a_openvino_model/b.bin"], "a_openvino_model", "already holds b.xml"),
        (["best.mlpackage/notes.txt"], "best.mlpackage", "is a folder"),
    ],
)
def test_even_force_spoils_no_other_file(detector, tmp_path, no_work, present, name, reason):
    for path in (tmp_path / each for each in present):
        path.parent.mkdir(exist_ok=True)
        path.write_text("the user's")
    with pytest.raises(OutputError, match=reason):
        yolosurgery.export(detector, tmp_path / name, force=True)


@pytest.mark.slow
def test_side_files_stay_with_their_own_graph(detector, tmp_path):
    yolosurgery.export(detector, tmp_path / "best.onnx", imgsz=64, raw_heads=True, decoder=True)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    yolosurgery.export(detector, tmp_path / "best.tflite", imgsz=64)
    with pytest.raises(OutputError, match="best.json belongs to .*best.onnx"):
        yolosurgery.export(detector, tmp_path / "best.tflite", imgsz=64, raw_heads=True, force=True)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m.xml", "m_ncnn_model", "m.mlpackage"])
def test_force_replaces_an_earlier_export(detector, tmp_path, request, name):
    if name.endswith(".mlpackage"):
        request.getfixturevalue("coremltools")
    yolosurgery.export(detector, tmp_path / name, imgsz=64)
    with pytest.raises(OutputError, match="already exist"):
        yolosurgery.export(detector, tmp_path / name, imgsz=96)
    yolosurgery.export(detector, tmp_path / name, imgsz=96, force=True)
    assert yolosurgery.verify(detector, tmp_path / name).image_size == [96, 96]
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("failing_move", range(4))
def test_a_failure_while_publishing_puts_the_old_pair_back(tmp_path, monkeypatch, failing_move):
    paths = [tmp_path / "m.bin", tmp_path / "m.xml"]
    moves = []

    def replace(source, target, real=os.replace):
        moves.append(target)
        if len(moves) == failing_move + 1:
            raise OSError(28, "No space left on device")
        real(source, target)
        assert not paths[1].exists() or paths[0].read_text() == paths[1].read_text(), "a graph has other weights"

    for path in paths:
        path.write_text("old")
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(OutputError, match="No space left"), staging_for(tmp_path, "m.xml") as staging:
        for path in paths:
            staging.path_for(path).write_text("new")
        staging.publish(paths)
    assert {path: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(paths, "old")


def test_a_compiled_rknn_file_cannot_be_run_here(detector, tmp_path):
    (tmp_path / "m.rknn").write_bytes(b"RKNN")
    with pytest.raises(InputError, match="runs only on a Rockchip NPU"):
        yolosurgery.verify(detector, tmp_path / "m.rknn")
