"""`export --int8`."""

import numpy as np
import onnx
import pytest
import torch

import yolosurgery
from tests import tiny
from yolosurgery import ParityError
from yolosurgery.deploy.onnx_quantiser import Quantiser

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


@pytest.mark.parametrize("activation", [torch.nn.ReLU(), torch.nn.ReLU6()], ids=["ReLU", "ReLU6"])
def test_a_relu_still_clips_when_it_is_concatenated_with_other_activations(saved, tmp_path, activation):
    """The quantiser removes a ReLU, and leaves its work to the range of its output."""
    model = tiny.model()
    block = model.model[3]
    block.cv2.act = activation
    with torch.no_grad():
        block.m[0].cv2.bn.bias[0] = 9  # the other half of the concatenation reaches past 6
    yolosurgery.export(saved(model), tmp_path / "m.onnx", imgsz=64)
    images = np.random.default_rng(0).random((4, 1, 3, 64, 64), np.float32)
    quantiser = Quantiser(onnx.load(tmp_path / "m.onnx"), images, full_range=images[0])
    graph = onnx.load_from_string(quantiser.quantise(lambda layer: True)).graph
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    (quantise,) = (node for node in graph.node if node.op_type == "QuantizeLinear" and "3/cv2/act" in node.input[0])
    scale, zero_point = (values[name] for name in quantise.input[1:])
    ends = torch.tensor((np.array([0, 255]) - zero_point) * scale)
    torch.testing.assert_close(activation(ends), ends)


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
