"""Both decoders, on a graph's real outputs, against what the checkpoint finds."""

import runpy
import shutil
import subprocess
from pathlib import Path

import ncnn
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.nn import functional

import yolosurgery
from tests import material, tiny
from tests.conftest import missing
from yolosurgery.backends import ultralytics_tools
from yolosurgery.backends.open_model import open_runner
from yolosurgery.data.images import InputFormat, load_image
from yolosurgery.errors import OutputError
from yolosurgery.parity.decoding.pairing import match_outputs

WARNINGS = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror"]


class Case:
    """One export, one photo, and the detections that we find in it."""

    def __init__(self, model, photo, folder, size, **options):
        yolosurgery.export(model, folder / "m.onnx", imgsz=size, decoder=True, **options)
        self.folder, self.python = folder, runpy.run_path(folder / "m_decode.py")
        self.size, picture = Image.open(photo).size[::-1], load_image(photo, InputFormat(size, 3, None, False))
        images = picture.tensor.numpy().astype("f2" if options.get("half") else "f4")
        self.outputs = onnxruntime.InferenceSession(folder / "m.onnx").run(None, {"images": images})
        self.images = picture.tensor
        self._find_ours(open_runner(model), picture)
        masks, source = ["-DWITH_MASKS"] * (self.masks is not None), Path(__file__).with_name("driver.c")
        gcc = shutil.which("gcc") or missing("needs gcc")
        subprocess.run([gcc, *WARNINGS, *masks, "-I", folder, source, "-lm", "-o", folder / "driver"], check=True)

    def _find_ours(self, runner, picture):
        """Among the 40 best candidates."""
        output = runner.run(picture.tensor)
        ours = match_outputs(runner, runner, picture.tensor, (output, output)).a.read(output, picture.tensor)
        self.confidence = float(ours.confidences.amax(2).flatten().topk(41).values[-2:].mean())
        found, rows = ultralytics_tools.suppress(ours.boxes[0], ours.confidences[0], self.confidence, 0.45, False)
        start, end = picture.content[:2].repeat(2), picture.content[2:].repeat(2)
        boxes = ((found[:, :4] - start) / (end - start)).clamp(0, 1) * torch.tensor(self.size[::-1] * 2)
        self.expected, self.masks = torch.cat([boxes, found[:, 4:]], 1).numpy(), None
        if (prototypes := ours.others.get("mask prototypes")) is not None:
            logits = torch.einsum("nc,bchw->bnhw", ours.others["mask coefficients"][0, rows], prototypes)
            left, top, right, bottom = map(int, picture.content)
            logits = functional.interpolate(logits, picture.rgb.shape[1:], mode="bilinear")[..., top:bottom, left:right]
            self.masks = (functional.interpolate(logits, self.size, mode="bilinear")[0] > 0).numpy()

    def in_python(self, outputs, quantisation=None):
        found = self.python["decode"](outputs, self.size, self.confidence, quantisation=quantisation)
        return np.array([[*each.box, each.score, each.label] for each in found]), found

    def in_c(self, outputs, quantisation=None, capacity=300, channels_last=False):
        arguments = [*self.size[::-1], self.confidence, capacity, int(channels_last)]
        for number, array in enumerate(outputs):
            array.tofile(path := self.folder / str(number))
            arguments += [path, array.dtype.char, *(quantisation[number] if quantisation else (1, 0))]
        printed = subprocess.run([self.folder / "driver", *map(str, arguments)], check=True, capture_output=True).stdout
        lines = [line.split(" ") for line in printed.decode().splitlines()]
        return np.array([line[:7] for line in lines], float), [bytes.fromhex(line[7]).decode() for line in lines]

    def check(self):
        assert 1 < len(self.expected) < 40, "NMS has work to do"
        for found in (self.in_python(self.outputs)[0], self.in_c(self.outputs)[0][:, :6]):
            assert found.shape == self.expected.shape and (abs(found - self.expected) < [0.02] * 4 + [1e-4] * 2).all()


@pytest.fixture
def crops(shared, tmp_path):
    (photo,) = (material.SHARED / "crops" / "valid" / "images").glob("tomato_455_*")
    Image.open(photo).crop((0, 40, 320, 280)).resize((501, 377)).save(tmp_path / "photo.png")
    return lambda **options: Case(shared("crops_n"), tmp_path / "photo.png", tmp_path, (192, 192), **options)


@pytest.mark.parametrize(
    "options", [{}, {"raw_heads": True}, {"for_": "rknn", "split_heads": True, "sigmoid_heads": True}]
)
def test_a_trained_detector(crops, options):
    case = crops(**options)
    case.check()
    for capacity in (1, 3):  # fewer than the candidates
        assert np.allclose(case.in_c(case.outputs, capacity=capacity)[0][:, :6], case.expected[:capacity], atol=0.02)


def test_integers_with_channels_last_in_any_order(crops):
    case = crops(for_="litert")
    for dtype in (np.int8, np.uint8):
        scales = [float(np.ptp(output)) / 254 for output in case.outputs]
        steps = [
            (s, np.iinfo(dtype).min - round(float(o.min()) / s)) for o, s in zip(case.outputs, scales, strict=True)
        ]
        each = list(zip(case.outputs, steps, strict=True))
        integers = [(np.round(o / s) + zero).astype(dtype).transpose(0, 2, 3, 1).copy() for o, (s, zero) in each]
        expected = case.in_python([(np.round(o / s) * np.float32(s)).transpose(0, 2, 3, 1) for o, (s, _) in each])[0]
        assert np.allclose(expected[0], case.expected[0], atol=3)
        assert np.allclose(case.in_c(integers, steps, channels_last=True)[0][:, :6], expected, atol=0.02)
        named = {f"output_{number}": integers[number] for number in reversed(range(6))}
        assert np.allclose(case.in_python(named, dict(zip(sorted(named), steps, strict=True)))[0], expected, atol=0.02)
    assert np.allclose(case.in_python(case.outputs)[0], case.expected, atol=0.02), "with one output of 12 × 12 × 12"
    with pytest.raises(ValueError, match="pass `quantisation`"):
        case.in_python(integers)
    with pytest.raises(ValueError, match="expected one image's outputs"):
        case.in_python(case.outputs[1:])


def test_halves(crops):
    case = crops(half=True, raw_heads=True)
    assert np.allclose(case.in_c(case.outputs)[0][:, :6], case.in_python(case.outputs)[0], atol=0.02)


@pytest.mark.parametrize("options", [{}, {"split_heads": True}, {"sigmoid_heads": True}])
@pytest.mark.parametrize("kind", ["segmenter", "anchor-free", "for ultralytics"])
def test_every_other_head(saved, converted, photos, tmp_path, kind, options):
    model = saved(tiny.anchor_free() if kind == "anchor-free" else tiny.segmenter())
    model = converted(model, target="ultralytics") if kind == "for ultralytics" else model
    case = Case(model, photos / "03.jpg", tmp_path, (96, 128), **options)
    case.check()
    if case.masks is not None:
        masks = [found.mask for found in case.in_python(case.outputs)[1]]
        y, x = np.indices(case.size) + 0.5
        inside = [(x >= box[0]) & (x < box[2]) & (y >= box[1]) & (y < box[3]) for box in case.expected]
        assert (masks != case.masks & inside).sum() < 0.05 * np.sum(masks)
        assert np.allclose(case.in_c(case.outputs)[0][:, 6], np.sum(masks, (1, 2)), atol=2)


def test_outputs_of_one_shape_are_not_guessed_at(small, photos, tmp_path):
    case = Case(small, photos / "03.jpg", tmp_path, (64, 96), split_heads=True)
    with pytest.raises(ValueError, match="in a dict, by name"):
        case.in_python(case.outputs[::-1])


def test_maps_of_one_shape_that_come_swapped_are_refused(saved, photos, tmp_path):
    """With three classes, a level's boxes and scores have four channels each."""
    case = Case(saved(tiny.model()), photos / "03.jpg", tmp_path, (64, 96), split_heads=True)
    with pytest.raises(ValueError, match="they are swapped"):
        case.in_python([case.outputs[1], case.outputs[0], *case.outputs[2:]])


def test_ncnns_padded_channels(shared, tmp_path):
    """At 416 px the coarsest map has 169 cells, and an ncnn::Mat has 172 floats for each channel."""
    (photo,) = (material.SHARED / "crops" / "valid" / "images").glob("carrot_293_*")
    case = Case(shared("crops_n"), photo, tmp_path, (416, 416), for_="ncnn")
    steps = [ncnn.Mat(output.shape[3], output.shape[2], output.shape[1]).cstep for output in case.outputs]
    assert steps[-1] == 172
    tables = [output.reshape(output.shape[1], -1) for output in case.outputs]
    padded = [np.pad(table, ((0, 0), (0, step - table.shape[1]))) for table, step in zip(tables, steps, strict=True)]
    assert np.allclose(case.in_c(padded)[0][:, :6], case.expected, atol=0.02)


@pytest.mark.parametrize(
    ("toolchain", "words"),
    [
        (None, "float32 RGB in 0..1, channels first"),
        ("rknn", "uint8 RGB in 0..255, channels last"),
        ("litert", "channels last. A quantised file takes int8 or uint8"),
    ],
)
def test_the_headers_give_what_the_device_takes(small, tmp_path, toolchain, words):
    yolosurgery.export(small, tmp_path / "m.onnx", imgsz=64, decoder=True, for_=toolchain)
    assert all(words in (tmp_path / f"m_decode.{ending}").read_text() for ending in ("py", "h"))


def test_class_names_stay_text(saved, photos, tmp_path):
    model = tiny.model()
    model.names = ['"); exit(1); /* ??/', "'''\n__import__('os').abort()\\", "猫 %s {{ 7 * 7 }} \x1b[2J7"]
    case = Case(saved(model), photos / "03.jpg", tmp_path, (64, 96))
    case.confidence = 0.001
    rows, names = case.in_c(case.outputs)
    assert case.python["NAMES"] == model.names and len(set(names)) > 1
    assert names == [model.names[int(label)] for label in rows[:, 5]]


def test_a_decoder_never_stays_beside_another_graph(small, tmp_path):
    yolosurgery.export(small, tmp_path / "m.onnx", imgsz=64, decoder=True)
    with pytest.raises(OutputError, match="m_decode.py decodes the graph that was there before"):
        yolosurgery.export(small, tmp_path / "m.onnx", imgsz=96, force=True)
    assert yolosurgery.export(small, tmp_path / "m.onnx", imgsz=96, decoder=True, force=True).passed
