"""B as a callable, and as a folder of tensors."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import yolosurgery
from tests import formats, graphs, verdict_cases
from yolosurgery import InputError, RequestError, UndecidedError
from yolosurgery.backends.graph_runner import Overrides
from yolosurgery.backends.open_model import open_black_box, open_runner
from yolosurgery.data.images import InputFormat, load_image
from yolosurgery.model.copies import eval_copy
from yolosurgery.parity.judge import judge_verification
from yolosurgery.parity.verification import ImageComparison

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def int8(crop_photos):
    """Raw heads that end in 8 bits, as an NPU's do."""
    path = crop_photos.with_name("int8.onnx")
    calibration = verdict_cases.photos(verdict_cases.CROPS / "train", 16, 320)
    graphs.quantised(crop_photos.with_name("raw.onnx"), path, calibration)
    return path


def test_a_callable_gets_what_input_says_and_may_return_anything_with_arrays(small):
    model = eval_copy(yolosurgery.load(small).model)
    seen = []

    def device(images):
        seen.append((images.dtype, images.shape))
        return {"rows": model(torch.from_numpy(images[..., ::-1] / np.float32(255)).permute(0, 3, 1, 2))[0][0]}

    assert yolosurgery.verify(small, device, imgsz=(64, 96), input="bgr,nhwc,uint8").passed
    assert set(seen) == {(np.dtype("uint8"), (1, 64, 96, 3))}
    assert "BGR for RGB" in yolosurgery.verify(small, device, imgsz=64, input="nhwc,uint8").likely_cause
    with pytest.raises(InputError, match="callable device: it raised an error.*`input`"):
        yolosurgery.verify(small, device, imgsz=64)
    with pytest.raises(InputError, match="gives int8, and no floats. Dequantise"):
        yolosurgery.verify(small, lambda images: [np.zeros((1, 160, 8), np.int8)], imgsz=64)
    with pytest.raises(InputError, match="A must be the original"):
        yolosurgery.verify(device, small)
    with pytest.raises(RequestError, match="precision= is for a folder"):
        yolosurgery.verify(small, small, precision="int8")


def test_fp16_may_round_the_factor_that_normalises_boxes(small):
    """YOLOv5's TFLite multiplies by 1 / 1280, which fp16 stores 0.024% too small."""
    model = eval_copy(yolosurgery.load(small).model)

    def normalised(factor):
        return lambda images: model(torch.from_numpy(images))[0] * torch.tensor([factor] * 4 + [1] * 4)

    options = {"imgsz": 1280, "precision": "fp16"}
    assert yolosurgery.verify(small, normalised(float(np.float16(1 / 1280))), **options).passed
    assert not yolosurgery.verify(small, normalised(1.002 / 1280), **options).passed


def test_accuracy_only_notices_a_repeated_frame(shared, crop_photos, crops, tmp_path):
    run = formats.as_callable(crop_photos.with_name("raw.onnx"))
    form = InputFormat((320, 320), 3, None, False)
    paths = [Path(line) for line in crops.with_name("valid.txt").read_text().splitlines()]
    for path in paths:
        np.savez(tmp_path / f"{path.stem}.npz", *run(load_image(path, form).tensor.numpy()))
    options = {"data": crops, "accuracy_only": True, "max_map_drop": 0.2, "imgsz": 320}
    assert yolosurgery.verify(shared("crops_n"), tmp_path, **options).passed
    shutil.copyfile(tmp_path / f"{paths[0].stem}.npz", tmp_path / f"{paths[1].stem}.npz")
    with pytest.raises(UndecidedError, match=paths[1].stem[:12]):
        yolosurgery.verify(shared("crops_n"), tmp_path, **options)


def test_the_layout_of_yolov5s_own_tflite(shared, crop_photos):
    """Cell by cell, with boxes in normalised coordinates."""
    raw = formats.as_callable(crop_photos.with_name("raw.onnx"))
    metadata = yolosurgery.inspect(shared("crops_n"))

    def own(images, stretch=1.0):
        each = zip(
            map(torch.from_numpy, raw(images)), metadata.strides, torch.tensor(metadata.anchors) * stretch, strict=True
        )
        levels = [graphs.decoded_level(level, stride, anchors.view(3, 2)) for level, stride, anchors in each]
        return graphs.rows_of(level.permute(0, 2, 3, 1, 4) for level in levels) / torch.tensor([320] * 4 + [1] * 7)

    report = yolosurgery.verify(shared("crops_n"), own, imgsz=320)
    assert report.passed
    assert report.b.layout == "decoded rows in normalised coordinates, ordered by grid cell"
    assert not yolosurgery.verify(shared("crops_n"), lambda images: own(images, 1.01), imgsz=320).passed


def test_int8_tensors_pass_on_images_of_what_the_model_finds(shared, crop_photos, int8, cli, tmp_path):
    folder = formats.as_tensors(int8, crop_photos, tmp_path / "device")
    result = cli("verify", shared("crops_n"), folder, "--images", crop_photos, "--report", tmp_path / "page.html")
    assert result.exit_code == 0, result.output
    assert "apart from INT8 rounding" in result.stdout, result.output
    assert "on the confident boxes" in (tmp_path / "page.html").read_text()
    with pytest.raises(UndecidedError, match="too few confident boxes"):
        yolosurgery.verify(shared("crops_n"), folder, images=sorted(crop_photos.glob("*.png"))[:3])


def test_a_small_fault_in_int8_tensors_fails(shared, crop_photos, int8, tmp_path):
    folder = formats.as_tensors(int8, crop_photos, tmp_path / "device")
    shift = np.float32([0, 0, 0.06, 0.06, *[0] * 7] * 3)[:, None, None]  # boxes about 5% larger
    for path in folder.iterdir():
        np.savez(path, *[level + shift for level in np.load(path).values()])
    report = yolosurgery.verify(shared("crops_n"), folder, images=crop_photos, precision="int8")
    assert not report.passed
    assert "On the confident boxes, B's box sizes are off by +" in report.failures[0]


def test_a_few_outputs_of_other_images_are_named(shared, crop_photos, int8, tmp_path):
    folder = formats.as_tensors(int8, crop_photos, tmp_path / "device")
    one, other = sorted(folder.iterdir())[:2]
    first = one.read_bytes()
    second = other.read_bytes()
    one.write_bytes(second)
    a = open_runner(shared("crops_n"))
    images = sorted(crop_photos.glob("*.png"))

    def doubts():
        b = open_black_box(folder, a.metadata, images, Overrides())
        verdict = judge_verification(ImageComparison(a, b, images)).verdict
        return {finding.code: finding.values for finding in verdict.with_severity("doubt")}

    assert "outputs_repeat" in doubts()
    other.write_bytes(first)  # now the two are swapped
    assert doubts()["outlier_images"] == {"images": [f"{one.stem}.png", f"{other.stem}.png"]}


def test_quantisation_that_the_values_do_not_show_gets_no_verdict(shared, crop_photos, int8):
    raw = formats.as_callable(int8)

    def blurred(images):
        return [level + np.random.default_rng(0).normal(0, 1e-3, level.shape) for level in raw(images)]

    with pytest.raises(UndecidedError, match="Pass precision="):
        yolosurgery.verify(shared("crops_n"), blurred, images=crop_photos, imgsz=320)


@pytest.fixture
def saved_set(small, photos, tmp_path):
    """Three images, each with its tensors beside it."""
    options = {"imgsz": 64, "raw_heads": True, "images": sorted(photos.iterdir())[:3], "calibration": tmp_path / "set"}
    yolosurgery.export(small, tmp_path / "m.onnx", **options)
    return formats.as_tensors(tmp_path / "m.onnx", tmp_path / "set", tmp_path / "set")


def test_a_folder_of_floats(small, saved_set, photos):
    report = yolosurgery.verify(small, saved_set)
    assert report.passed
    assert report.images == 3
    assert report.b.format == "tensors"
    assert report.precision == "fp32"
    from_originals = yolosurgery.verify(small, saved_set, images=sorted(photos.iterdir())[:2], imgsz=64)
    assert from_originals.passed
    assert "1 more file" in from_originals.notes[0]
    with pytest.raises(InputError, match="do not say what size"):
        yolosurgery.verify(small, saved_set, images=sorted(photos.iterdir())[:2])
    shutil.copyfile(saved_set / "01.npz", saved_set / "02.npz")
    report = yolosurgery.verify(small, saved_set)
    assert not report.passed
    assert report.detections.worst_images[0].path.endswith("02.png")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.unlink(), "lacks 00.npz"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "00.npz: it cannot be read"),
        (lambda path: np.savez(path, np.load(path)["arr_0"]), "00.npz holds arr_0 1×16×8×8, where most hold"),
        (lambda path: np.savez(path, np.array([print])), "00.npz: it cannot be read"),
        (lambda path: np.savez(path, np.zeros((1, 16, 8, 8), np.int8)), "00.npz: it gives int8"),
    ],
)
def test_a_missing_or_misshapen_file_is_named(small, saved_set, cli, spoil, words):
    spoil(saved_set / "00.npz")
    result = cli("verify", small, saved_set)
    assert result.exit_code == 2, result.stderr
    assert words in result.stderr, result.stderr
