"""Running one model on images, as YOLOv5's detect.py does: letterbox, run, NMS, and back to the image's own pixels."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from yolosurgery.backends.image_size import announce_assumed_size, common_input_format
from yolosurgery.backends.runner import Runner
from yolosurgery.data.images import ImageFile, PreprocessedImage
from yolosurgery.data.reader import ImageReader
from yolosurgery.errors import InputError
from yolosurgery.options import PredictOptions
from yolosurgery.parity.decoding.pairing import Predictor
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.decoding.single_model import find_predictor
from yolosurgery.parity.judge import judge_runners
from yolosurgery.report.annotations import AnnotationFolder
from yolosurgery.report.findings import require_decided
from yolosurgery.results import Detection, ImagePredictions, Predictions
from yolosurgery.safety import dependencies

_MAX_DETECTIONS = 1000  # in one image, as in detect.py
_TOP_CLASSES = 5  # of a classifier, as in classify/predict.py
_EMULATION_NOTES = {
    "coreml": "Apple's runtime needs macOS, so the file's operators were run in torch.",
    "efficient_nms": "Its EfficientNMS plugin needs TensorRT, so NMS with the plugin's settings was run in torch.",
}


def predict_images(
    runner: Runner,
    weights: Runner | None,
    paths: Sequence[Path],
    options: PredictOptions,
    folder: AnnotationFolder | None,
) -> Predictions:
    """Run a model on each image, and with a `folder`, write what it finds there."""
    require_decided(judge_runners(runner), "It may predict wrongly.")
    models = [each.metadata for each in (weights, runner) if each]
    notes = [*runner.notes, *announce_assumed_size(runner.info.path, models, options.imgsz)]
    input_format = replace(common_input_format(models, options.imgsz), resizes_as_detect=not runner.is_recording)
    names = runner.metadata.names or (weights.metadata.names if weights else None) or []
    if runner.emulated:
        notes.append(_EMULATION_NOTES[runner.emulated])
    if not names:
        notes.append(f"{runner.info.path} records no class names. --weights gives it those of its checkpoint.")

    reader = ImageReader(paths, progress=options.progress)
    predictor: Predictor | None = None
    results = []
    for source in reader:
        image = source.file.preprocess(input_format)
        runner.select_image(source.file.path, image.tensor)
        predictor = predictor or find_predictor(runner, weights, image.tensor)
        prediction = predictor(image.tensor)
        if not prediction.is_finite():
            raise InputError(f"{runner.info.path} gives NaN or infinity on {source.file.path}. Check its weights.")
        masks: list[np.ndarray] = []
        if prediction.boxes is None:
            detections = _top_classes(prediction, names)
        else:
            detections, masks = _detect(prediction, image, source.file, names, options)
        result = ImagePredictions(str(source.file.path), list(source.file.size), detections)
        results.append(folder.write(source.file, result, masks) if folder else result)

    assert predictor, "the reader raises if it skipped every image"
    conf = options.conf
    iou = options.iou
    if predictor.layout.is_after_nms:
        recorded = runner.metadata.recorded_nms
        conf = max(conf, recorded.get("conf", 0))
        iou = recorded.get("iou", iou)
        notes.append(
            f"{runner.info.path} has NMS inside. --conf can only raise its threshold, and --iou has no effect."
        )
    return Predictions(
        model=replace(runner.info, layout=predictor.layout.description),
        task=predictor.layout.task,
        image_size=list(input_format.size),
        conf=conf,
        iou=iou,
        images=results,
        skipped_images=reader.skipped,
        out=None if folder is None else str(options.out),
        notes=notes,
    )


def _name_of(label: int, names: Sequence[str]) -> str:
    return names[label] if label < len(names) else str(label)


def _top_classes(prediction: Prediction, names: Sequence[str]) -> list[Detection]:
    assert prediction.classes is not None
    scores, labels = prediction.classes[0].topk(min(_TOP_CLASSES, prediction.classes.shape[1]))
    return [
        Detection(label, _name_of(label, names), score)
        for label, score in zip(labels.tolist(), scores.tolist(), strict=True)
    ]


def _detect(
    prediction: Prediction, image: PreprocessedImage, file: ImageFile, names: Sequence[str], options: PredictOptions
) -> tuple[list[Detection], list[np.ndarray]]:
    """Return the detections in the image's own pixels, and for a segmenter their masks over the unpadded input."""
    rows, candidates = prediction.run_nms(options.conf, options.iou, multi_label=False, limit=_MAX_DETECTIONS)
    origin = image.content_box[:2]
    image_sides = torch.tensor(file.size[::-1], dtype=torch.float32)
    scale = image_sides / (image.content_box[2:] - origin)
    boxes = ((rows[:, :4] - origin.repeat(2)) * scale.repeat(2)).clamp(min=0).minimum(image_sides.repeat(2))
    detections = [
        Detection(int(label), _name_of(int(label), names), score, box)
        for box, (score, label) in zip(boxes.tolist(), rows[:, 4:].tolist(), strict=True)
    ]
    if "mask prototypes" not in prediction.auxiliary:
        return detections, []
    coefficients = prediction.auxiliary["mask coefficients"][0, candidates]
    if prediction.objectness is not None:  # YOLOv5's NMS scales every later column by it, these too
        coefficients = coefficients * prediction.objectness[0, candidates]
    prototypes = prediction.auxiliary["mask prototypes"][0]
    masks = [_mask(each, prototypes, box, image) for each, box in zip(coefficients, rows[:, :4], strict=True)]
    polygons = ((_outline(mask) * scale.numpy()).round(1).tolist() for mask in masks)
    return [replace(detection, polygon=polygon) for detection, polygon in zip(detections, polygons, strict=True)], masks


def _mask(coefficients: Tensor, prototypes: Tensor, box: Tensor, image: PreprocessedImage) -> np.ndarray:
    """Return one mask over the unpadded input. As in YOLOv5, it is cut to its box and then upsampled."""
    height, width = image.rgb.shape[1:]
    probabilities = torch.tensordot(coefficients, prototypes, 1).sigmoid()
    rows = torch.arange(len(probabilities))[:, None] * (height / probabilities.shape[0])
    columns = torch.arange(probabilities.shape[1]) * (width / probabilities.shape[1])
    is_in_box = (columns >= box[0]) & (columns < box[2]) & (rows >= box[1]) & (rows < box[3])
    upsampled = functional.interpolate((probabilities * is_in_box)[None, None], (height, width), mode="bilinear")
    left, top, right, bottom = map(int, image.content_box)
    return (upsampled[0, 0, top:bottom, left:right] > 0.5).numpy().astype(np.uint8)


def _outline(mask: np.ndarray) -> np.ndarray:
    """Return the (x, y) points around one part of a mask, since a YOLO label holds one polygon.

    As in YOLOv5, that is the part whose outline has the most points.
    """
    cv2 = dependencies.import_opencv()
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return max(contours, key=len).reshape(-1, 2).astype(np.float64) if contours else np.zeros((0, 2))
