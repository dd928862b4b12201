import pytest

import yolosurgery
from tests import material, tiny
from yolosurgery import RequestError


def assert_spp_round_trips(original, convert):
    there, report = convert(original, spp="sppf")
    assert "SPPF" in tiny.classes(there)
    assert all(measure.worst == 0 for measure in report.parity.outputs)
    back, _ = convert(there, spp="spp")
    tiny.assert_same_tensors(original, back)
    assert yolosurgery.load(back).model.yaml == yolosurgery.load(original).model.yaml


def test_spp_there_and_back(small, convert):
    assert_spp_round_trips(small, convert)


def test_the_spp_of_a_release_there_and_back(sample, convert):
    assert_spp_round_trips(sample("v5.0"), convert)


def test_windows_that_no_sppf_computes(saved, converted):
    with pytest.raises(RequestError, match=r"layer 5 \(SPP\): its pools are \[5, 7, 9\].*\[5, 9, 13\]"):
        converted(saved(tiny.model(replace={5: [-1, 1, "SPP", [32, [5, 7, 9]]]})), spp="sppf")


@pytest.mark.parametrize(
    ("rows", "pools"),
    [
        ({}, 6),
        ({5: [-1, 1, "SPPF", [32, 5]]}, 6),
        ({5: [-1, 1, "SPP", [32, [7, 3]]]}, 3),
        ({4: [-1, 1, "Conv", [24, 3, 2]]}, 6),  # 12 hidden channels, which no row can have
        ({5: [-1, 1, "nn.MaxPool2d", [5, 1, 2]]}, 2),
    ],
)
def test_pool3(saved, convert, converted, yolov5, rows, pools):
    old = saved(tiny.model(replace=rows))
    new = converted(old, spp="pool3")
    modules = yolosurgery.load(new).model.modules()
    assert [module.kernel_size for module in modules if type(module).__name__ == "MaxPool2d"] == [3] * pools
    images = tiny.images(size=(256, 224))  # so that the maps are larger than the windows
    left_out, outputs = yolov5().rebuild(new, images.numpy())
    assert not left_out
    material.assert_agree(outputs, material.our_outputs(old, images))
    _, report = convert(new, spp="pool3")
    assert not report.changes


def test_deconv(small, convert):
    new, report = convert(small, upsample="deconv")
    assert tiny.classes(new)[6] == "ConvTranspose2d"
    assert report.parity.layers[6].error == 0
    assert yolosurgery.load(new).model.model[6].groups == 1


def test_only_nearest_upsampling_is_a_copy(saved, converted):
    with pytest.raises(RequestError, match="its mode is 'bilinear'"):
        converted(saved(tiny.model(replace={6: [-1, 1, "nn.Upsample", ["None", 2, "bilinear"]]})), upsample="deconv")


def test_the_upsample_in_a_mask_head_is_reported(sample, convert):
    _, report = convert(sample("v7.0_seg"), upsample="deconv")
    assert any("left alone layer 24 (Segment)" in note for note in report.notes)
