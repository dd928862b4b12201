import numpy as np
import onnx
import pytest
import torch

import yolosurgery
from tests import tiny
from yolosurgery import ParityError


def test_a_decoded_graph_survives_with_weights_that_no_processor_overflows_on(shared, crop_photos, tmp_path):
    path = tmp_path / "m.onnx"
    report = yolosurgery.export(shared("crops_n"), path, imgsz=320, int8=True, images=crop_photos, input="uint8,nhwc")
    found = report.verification
    assert found.precision == "int8" and found.b.layout == "decoded rows" and found.detections.counts.matched > 20
    assert report.quantisation.agreement > 0.9 and report.quantisation.images == 12 and path.stat().st_size < 3e6
    levels = [onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer if t.data_type == t.INT8]
    assert max(np.abs(tensor).max() for tensor in levels) <= 64


@pytest.mark.parametrize(("count", "words"), [(1, "on the calibration images"), (32, "on held-out images")])
def test_the_agreement_says_which_images_it_is_for(shared, crops, tmp_path, count, words):
    images = crops.with_name("train.txt").read_text().splitlines()[:count]
    report = yolosurgery.export(shared("crops_n"), tmp_path / "m.onnx", imgsz=192, int8=True, images=images)
    assert words in str(report) and report.quantisation.images == count - count // 4


def test_the_layer_that_costs_most_is_named_and_can_be_kept_in_floats(saved, photos, tmp_path):
    """One of layer 2's channels is huge, and nothing reads it. It takes all of the 8 bits."""
    model = tiny.model()
    with torch.no_grad():
        model.model[2].bn.bias[0] = 3000
        model.model[3].cv1.conv.weight[:, 0] = model.model[3].cv2.conv.weight[:, 0] = 0
    options = {"imgsz": 64, "int8": True, "images": photos, "for_": "onnxruntime"}
    with pytest.raises(ParityError, match="float_layers=") as failure:
        yolosurgery.export(path := saved(model), tmp_path / "m.onnx", **options)
    costliest = [loss.layer for loss in failure.value.report.quantisation.costliest]
    assert set(costliest[:2]) == {2, 3} and list(tmp_path.iterdir()) == [path]
    assert yolosurgery.export(path, tmp_path / "m.onnx", float_layers=costliest, **options).quantisation.agreement > 0.7
