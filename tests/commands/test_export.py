import json

import onnx
import onnxruntime
import pytest

import yolosurgery
from tests import material
from yolosurgery import InputError, OutputError, ParityError
from yolosurgery.data.probes import sample_photos
from yolosurgery.deploy import traced_model


@pytest.mark.parametrize(
    "name",
    [
        "v1.0",
        "v5.0_p6",
        "v5.0_transformer",
        "v7.0_fused",
        "v7.0_seg",
        "c3x_dwconv_coco_n",
        material.HELMET,
        material.CLASSIFIER,
    ],
)
def test_a_dynamic_graph_computes_the_recorded_output(shared, tmp_path, name):
    yolosurgery.export(shared(name), tmp_path / "model.onnx", imgsz=128, dynamic=True)
    images, expected = material.reference(name)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    material.assert_agree(session.run([f"output{n}" for n in range(len(expected))], {"images": images}), expected)


def test_stock_detect_py_takes_our_export(shared, yolov5, cli, tmp_path):
    result = cli("export", shared(material.YOLOV5N), tmp_path / "model.onnx", "--imgsz", "320,256", "--opset", 12)
    assert result.exit_code == 0
    assert "1 × 5040 × 85" in result.stdout
    arguments = ["--weights", tmp_path / "model.onnx", "--source", sample_photos()[0], "--imgsz", 320, 256, "--nosave"]
    assert "1 bus" in yolov5().run("detect.py", *arguments, "--project", tmp_path, cwd=tmp_path)


def test_raw_heads_record_the_trained_anchors(shared, tmp_path):
    report = yolosurgery.export(shared("user_windows_n"), tmp_path / "raw.onnx", imgsz=64, raw_heads=True)
    assert list(report.outputs.values()) == [[1, 18, 8, 8], [1, 18, 4, 4], [1, 18, 2, 2]]
    sidecar = json.loads((tmp_path / "raw.json").read_text())
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "raw.onnx").metadata_props}
    assert sidecar["anchors"][0][0] == pytest.approx([5.59, 5.06], abs=0.01)
    assert sidecar["strides"] == [8, 16, 32]
    assert json.loads(metadata["anchors"]) == sidecar["anchors"]
    assert len(sidecar["names"]) == 1
    (tmp_path / "raw.onnx").unlink()
    with pytest.raises(OutputError, match="raw.json already exists"):
        yolosurgery.export(shared("user_windows_n"), tmp_path / "raw.onnx", raw_heads=True)


def test_a_new_graph_does_not_keep_the_old_ones_json(small, tmp_path):
    graph = tmp_path / "model.onnx"
    beside = tmp_path / "model.json"
    yolosurgery.export(small, graph, imgsz=64, raw_heads=True)
    assert "was removed" in yolosurgery.export(small, graph, imgsz=64, force=True).notes[-1]
    assert not beside.exists()
    beside.write_text('{"strides": "my own notes"}')
    yolosurgery.export(small, graph, imgsz=64, force=True)
    assert "my own" in beside.read_text()


def test_a_graph_for_an_older_accelerator(shared, converted, tmp_path, few_images):
    fitted = converted(shared(material.YOLOV5S), stem="conv2-3", spp="pool3", upsample="deconv")
    yolosurgery.export(fitted, tmp_path / "edge.onnx", imgsz=256, raw_heads=True)
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "edge.onnx")).graph
    assert {node.op_type for node in graph.node} <= {
        "Conv",
        "ConvTranspose",
        "Sigmoid",
        "Mul",
        "Add",
        "Concat",
        "MaxPool",
    }
    assert max(max(a.ints) for node in graph.node for a in node.attribute if a.name == "kernel_shape") == 3
    assert {len(value.type.tensor_type.shape.dim) for value in (*graph.value_info, *graph.output)} == {4}
    report = yolosurgery.verify(shared(material.YOLOV5S), tmp_path / "edge.onnx", data=few_images)
    assert report.passed
    assert abs(report.accuracy.overall.map50_95.difference) < 1e-4


def test_a_wrong_graph_is_not_published(small, tmp_path, monkeypatch):
    prepare = traced_model.fused_eval_copy

    def spoiled(network):
        copy = prepare(network)
        copy.model[2].conv.bias.data += 0.01
        return copy

    monkeypatch.setattr(traced_model, "fused_eval_copy", spoiled)
    with pytest.raises(ParityError) as failure:
        yolosurgery.export(small, tmp_path / "model.onnx", imgsz=64, raw_heads=True)
    assert failure.value.report.verification.first_divergence.layer == 2
    assert list(tmp_path.iterdir()) == [small]


def test_a_fork_needs_its_code(shared, tmp_path):
    with pytest.raises(InputError, match="Pass repo="):
        yolosurgery.export(shared("focus_ghost_pose"), tmp_path / "model.onnx")
