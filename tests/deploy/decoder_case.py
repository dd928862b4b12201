"""Run the generated Python and C decoders on a graph's real outputs, beside what the checkpoint detects."""

import runpy
import shutil
import subprocess
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch
from PIL import Image
from torch.nn import functional

import yolosurgery
from tests.conftest import missing
from yolosurgery.backends.nms import non_max_suppression
from yolosurgery.backends.open_model import open_runner
from yolosurgery.data.images import InputFormat, load_image
from yolosurgery.parity.decoding.pairing import match_outputs

STRICT_C = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror"]
CANDIDATES = 40  # the confidence threshold is set to let this many through
NMS_IOU = 0.45  # as in both decoders' calls
TOLERANCES = [0.02] * 4 + [1e-4] * 2  # for the corners, the score and the class


class PythonResult(NamedTuple):
    rows: np.ndarray  # x1, y1, x2, y2, score, class
    detections: list


class CResult(NamedTuple):
    rows: np.ndarray  # x1, y1, x2, y2, score, class
    mask_areas: np.ndarray
    names: list


class DecoderCase:
    """One export with its decoders, the graph's `outputs` for one photo, and the `expected` rows and masks."""

    def __init__(self, model, photo, folder, imgsz, **options):
        yolosurgery.export(model, folder / "m.onnx", imgsz=imgsz, decoder=True, **options)
        self.folder = folder
        self.python_decoder = runpy.run_path(folder / "m_decode.py")
        self.photo_size = Image.open(photo).size[::-1]  # height, width
        image = load_image(photo, InputFormat(imgsz, 3, None, False))
        self.images = image.tensor
        batch = self.images.numpy().astype(np.float16 if options.get("half") else np.float32)
        self.outputs = onnxruntime.InferenceSession(folder / "m.onnx").run(None, {"images": batch})

        prediction = self._predict(open_runner(model))
        best_scores = prediction.confidences.amax(2).flatten().topk(CANDIDATES + 1).values
        self.confidence = float(best_scores[-2:].mean())
        detections, kept = non_max_suppression(
            prediction.boxes[0], prediction.confidences[0], self.confidence, NMS_IOU, False
        )
        self.expected = self._to_photo_pixels(detections, image)
        self.expected_masks = self._compute_masks(prediction, kept, image)

    def _predict(self, runner):
        output = runner.run(self.images)
        return match_outputs(runner, runner, self.images, (output, output)).a.decode(output, self.images)

    def _to_photo_pixels(self, detections, image):
        """Undo the letterbox."""
        start = image.content_box[:2].repeat(2)
        end = image.content_box[2:].repeat(2)
        normalised = ((detections[:, :4] - start) / (end - start)).clamp(0, 1)
        boxes = normalised * torch.tensor(self.photo_size[::-1] * 2)
        return torch.cat([boxes, detections[:, 4:]], 1).numpy()

    def _compute_masks(self, prediction, kept, image):
        """Return the masks at the photo's size, not cropped to their boxes; or None for a detector."""
        prototypes = prediction.auxiliary.get("mask prototypes")
        if prototypes is None:
            return None
        logits = torch.einsum("nc,bchw->bnhw", prediction.auxiliary["mask coefficients"][0, kept], prototypes)
        left, top, right, bottom = map(int, image.content_box)
        logits = functional.interpolate(logits, image.rgb.shape[1:], mode="bilinear")[..., top:bottom, left:right]
        return (functional.interpolate(logits, self.photo_size, mode="bilinear")[0] > 0).numpy()

    @cached_property
    def _driver(self):
        """driver.c, compiled with this case's header."""
        gcc = shutil.which("gcc") or missing("needs gcc")
        defines = [] if self.expected_masks is None else ["-DWITH_MASKS"]
        source = Path(__file__).with_name("driver.c")
        program = self.folder / "driver"
        subprocess.run([gcc, *STRICT_C, *defines, "-I", self.folder, source, "-lm", "-o", program], check=True)
        return program

    def decode_in_python(self, outputs, quantisation=None):
        found = self.python_decoder["decode"](outputs, self.photo_size, self.confidence, quantisation=quantisation)
        return PythonResult(np.array([[*each.box, each.score, each.label] for each in found]), found)

    def decode_in_c(self, outputs, quantisation=None, capacity=300, channels_last=False):
        arguments = [*self.photo_size[::-1], self.confidence, capacity, int(channels_last)]
        for number, array in enumerate(outputs):
            path = self.folder / str(number)
            array.tofile(path)
            scale, zero_point = quantisation[number] if quantisation else (1, 0)
            arguments += [path, array.dtype.char, scale, zero_point]
        printed = subprocess.run([self._driver, *map(str, arguments)], check=True, capture_output=True).stdout
        lines = [line.split(" ") for line in printed.decode().splitlines()]
        numbers = np.array([line[:7] for line in lines], float)
        names = [bytes.fromhex(line[7]).decode() for line in lines]
        return CResult(rows=numbers[:, :6], mask_areas=numbers[:, 6], names=names)

    def assert_both_decoders_agree(self):
        assert 1 < len(self.expected) < CANDIDATES, "NMS must have something to suppress"
        for rows in (self.decode_in_python(self.outputs).rows, self.decode_in_c(self.outputs).rows):
            assert rows.shape == self.expected.shape
            assert (abs(rows - self.expected) < TOLERANCES).all()
