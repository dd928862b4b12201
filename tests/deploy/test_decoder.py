"""Both decoders, on a graph's real outputs, against what the checkpoint detects."""

import ncnn
import numpy as np
import pytest
from PIL import Image

import yolosurgery
from tests import material, tiny
from tests.deploy.decoder_case import DecoderCase
from yolosurgery.errors import OutputError

pytestmark = pytest.mark.slow

CROP_IMAGES = material.SHARED / "crops" / "valid" / "images"


@pytest.fixture
def trained_case(shared, tmp_path):
    """Make a case from a trained detector, and a photo whose sides fit no stride."""
    (source,) = CROP_IMAGES.glob("tomato_455_*")
    photo = tmp_path / "photo.png"
    Image.open(source).crop((0, 40, 320, 280)).resize((501, 377)).save(photo)
    return lambda **options: DecoderCase(shared("crops_n"), photo, tmp_path, (192, 192), **options)


@pytest.mark.parametrize(
    "options", [{}, {"raw_heads": True}, {"for_": "rknn", "split_heads": True, "sigmoid_heads": True}]
)
def test_a_trained_detector(trained_case, options):
    case = trained_case(**options)
    case.assert_both_decoders_agree()
    for capacity in (1, 3):  # fewer than the candidates
        rows = case.decode_in_c(case.outputs, capacity=capacity).rows
        assert np.allclose(rows, case.expected[:capacity], atol=0.02)


def quantise_with_channels_last(outputs, dtype):
    """Return the outputs as integers, the (scale, zero point) of each, and the floats that the integers stand for."""
    integers = []
    parameters = []
    dequantised = []
    for output in outputs:
        scale = float(np.ptp(output)) / 254
        zero_point = np.iinfo(dtype).min - round(float(output.min()) / scale)
        rounded = np.round(output / scale).transpose(0, 2, 3, 1)
        integers.append((rounded + zero_point).astype(dtype).copy())
        parameters.append((scale, zero_point))
        dequantised.append(rounded * np.float32(scale))
    return integers, parameters, dequantised


def test_quantised_outputs_with_channels_last_in_any_order(trained_case):
    case = trained_case(for_="litert")
    for dtype in (np.int8, np.uint8):
        integers, parameters, dequantised = quantise_with_channels_last(case.outputs, dtype)
        expected = case.decode_in_python(dequantised).rows
        assert np.allclose(expected[0], case.expected[0], atol=3)
        assert np.allclose(case.decode_in_c(integers, parameters, channels_last=True).rows, expected, atol=0.02)
        reversed_outputs = {f"output_{number}": integers[number] for number in reversed(range(6))}
        parameters_by_name = dict(zip(sorted(reversed_outputs), parameters, strict=True))
        assert np.allclose(case.decode_in_python(reversed_outputs, parameters_by_name).rows, expected, atol=0.02)
    channels_first = case.decode_in_python(case.outputs).rows
    assert np.allclose(channels_first, case.expected, atol=0.02), "although one output is 12 × 12 × 12"
    with pytest.raises(ValueError, match="pass `quantisation`"):
        case.decode_in_python(integers)
    with pytest.raises(ValueError, match="expected one image's outputs"):
        case.decode_in_python(case.outputs[1:])


def test_fp16_outputs(trained_case):
    case = trained_case(half=True, raw_heads=True)
    assert np.allclose(case.decode_in_c(case.outputs).rows, case.decode_in_python(case.outputs).rows, atol=0.02)


@pytest.mark.parametrize("options", [{}, {"split_heads": True}, {"sigmoid_heads": True}])
@pytest.mark.parametrize("checkpoint", ["segmenter", "anchor_free", "ultralytics_segmenter"])
def test_every_other_head(request, photos, tmp_path, checkpoint, options):
    case = DecoderCase(request.getfixturevalue(checkpoint), photos / "03.jpg", tmp_path, (96, 128), **options)
    case.assert_both_decoders_agree()
    if case.expected_masks is not None:
        masks = [detection.mask for detection in case.decode_in_python(case.outputs).detections]
        y, x = np.indices(case.photo_size) + 0.5
        inside_boxes = [(x >= box[0]) & (x < box[2]) & (y >= box[1]) & (y < box[3]) for box in case.expected]
        wrong_pixels = masks != (case.expected_masks & inside_boxes)
        assert wrong_pixels.sum() < 0.05 * np.sum(masks)
        assert np.allclose(case.decode_in_c(case.outputs).mask_areas, np.sum(masks, (1, 2)), atol=2)


@pytest.fixture(scope="module")
def equal_shapes(detector, photos, tmp_path_factory):
    """A case with split heads. With three classes, a level's boxes and scores both have four channels an anchor."""
    return DecoderCase(detector, photos / "03.jpg", tmp_path_factory.mktemp("split"), (64, 96), split_heads=True)


def test_the_order_of_outputs_of_one_shape_is_not_guessed(equal_shapes):
    with pytest.raises(ValueError, match="in a dict, by name"):
        equal_shapes.decode_in_python(equal_shapes.outputs[::-1])


def test_swapped_outputs_of_one_shape_are_refused(equal_shapes):
    boxes, scores, *others = equal_shapes.outputs
    with pytest.raises(ValueError, match="they are swapped"):
        equal_shapes.decode_in_python([scores, boxes, *others])


def test_ncnns_padded_channels(shared, tmp_path):
    """At 416 px the coarsest map has 169 cells, and an ncnn::Mat has 172 floats for each channel."""
    (photo,) = CROP_IMAGES.glob("carrot_293_*")
    case = DecoderCase(shared("crops_n"), photo, tmp_path, (416, 416), for_="ncnn")
    padded = []
    for output in case.outputs:
        _, channels, height, width = output.shape
        padding = ncnn.Mat(width, height, channels).cstep - height * width
        padded.append(np.pad(output.reshape(channels, -1), ((0, 0), (0, padding))))
    assert padded[-1].shape[1] == 172
    assert np.allclose(case.decode_in_c(padded).rows, case.expected, atol=0.02)


@pytest.mark.parametrize(
    ("toolchain", "description"),
    [
        (None, "float32 RGB in 0..1, channels first"),
        ("rknn", "uint8 RGB in 0..255, channels last"),
        ("litert", "channels last. A quantised file takes int8 or uint8"),
    ],
)
def test_the_decoders_describe_the_devices_input(detector, tmp_path, toolchain, description):
    yolosurgery.export(detector, tmp_path / "m.onnx", imgsz=64, decoder=True, for_=toolchain)
    assert description in (tmp_path / "m_decode.py").read_text()
    assert description in (tmp_path / "m_decode.h").read_text()


def test_class_names_never_become_code(saved, photos, tmp_path):
    model = tiny.model()
    model.names = ['"); exit(1); /* ??/', "'''\n__import__('os').abort()\\", "猫 %s {{ 7 * 7 }} \x1b[2J7"]
    case = DecoderCase(saved(model), photos / "03.jpg", tmp_path, (64, 96))
    assert case.python_decoder["NAMES"] == model.names
    case.confidence = 0.001
    found = case.decode_in_c(case.outputs)
    assert len(set(found.names)) > 1
    assert found.names == [model.names[int(label)] for label in found.rows[:, 5]]


def test_a_decoder_never_stays_beside_another_graph(detector, tmp_path):
    yolosurgery.export(detector, tmp_path / "m.onnx", imgsz=64, decoder=True)
    with pytest.raises(OutputError, match="m_decode.py decodes the graph that was there before"):
        yolosurgery.export(detector, tmp_path / "m.onnx", imgsz=96, force=True)
    assert yolosurgery.export(detector, tmp_path / "m.onnx", imgsz=96, decoder=True, force=True).passed
