"""`export --int8`."""

import numpy as np
import onnx
import pytest
import torch

import yolosurgery
from tests import tiny
from yolosurgery import ParityError

pytestmark = pytest.mark.slow


def test_a_decoded_graph_survives_quantisation_to_7_bit_weights(shared, crop_photos, tmp_path):
    """Processors without VNNI overflow on 8-bit weights."""
    path = tmp_path / "m.onnx"
    report = yolosurgery.export(shared("crops_n"), path, imgsz=320, int8=True, images=crop_photos, input="uint8,nhwc")
    assert report.verification.precision == "int8"
    assert report.verification.b.layout == "decoded rows"
    assert report.verification.detections.counts.matched > 20
    assert report.quantisation.agreement > 0.9
    assert report.quantisation.images == 12
    assert path.stat().st_size < 3e6
    int8_tensors = [tensor for tensor in onnx.load(path).graph.initializer if tensor.data_type == tensor.INT8]
    assert max(np.abs(onnx.numpy_helper.to_array(tensor)).max() for tensor in int8_tensors) <= 64


def test_concatenated_tensors_share_one_scale(saved, photos, tmp_path):
    """Otherwise the runtime requantises each of them."""
    yolosurgery.export(saved(tiny.model()), tmp_path / "m.onnx", imgsz=64, int8=True, images=photos)
    graph = onnx.load(tmp_path / "m.onnx").graph
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    scales = {node.output[0]: values.get(node.input[1]) for node in graph.node if node.op_type == "DequantizeLinear"}
    concats = [node for node in graph.node if node.op_type == "Concat" and set(node.input) <= scales.keys()]
    assert len(concats) > 2
    for node in concats:
        assert len({float(scales[name]) for name in node.input}) == 1, node.name


@pytest.mark.parametrize(("count", "phrase"), [(1, "on the calibration images"), (32, "on held-out images")])
def test_the_agreement_says_which_images_it_is_for(shared, crops, tmp_path, count, phrase):
    images = crops.with_name("train.txt").read_text().splitlines()[:count]
    report = yolosurgery.export(shared("crops_n"), tmp_path / "m.onnx", imgsz=192, int8=True, images=images)
    assert phrase in report.to_text(verbose=True)
    assert report.quantisation.images == count - count // 4


def test_the_most_sensitive_layer_is_named_and_can_be_kept_in_floats(saved, photos, tmp_path):
    """One of layer 2's channels is huge, and nothing reads it. It takes up the whole 8-bit range."""
    model = tiny.model()
    with torch.no_grad():
        model.model[2].bn.bias[0] = 3000
        model.model[3].cv1.conv.weight[:, 0] = 0
        model.model[3].cv2.conv.weight[:, 0] = 0
    path = saved(model)
    options = {"imgsz": 64, "int8": True, "images": photos, "for_": "onnxruntime"}
    with pytest.raises(ParityError, match="float_layers=") as failure:
        yolosurgery.export(path, tmp_path / "m.onnx", **options)
    costliest = [loss.layer for loss in failure.value.report.quantisation.costliest]
    assert set(costliest[:2]) == {2, 3}
    assert list(tmp_path.iterdir()) == [path]
    report = yolosurgery.export(path, tmp_path / "m.onnx", float_layers=costliest, **options)
    assert report.quantisation.agreement > 0.7
