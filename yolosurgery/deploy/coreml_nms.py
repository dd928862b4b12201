"""--nms in Core ML: a pipeline of an ML program and NonMaximumSuppression, which Vision takes for a detector."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from yolosurgery.data.images import Size
from yolosurgery.results import NmsSettings
from yolosurgery.safety import dependencies

# Vision looks for these names.
_OUTPUTS = ("confidence", "coordinates")
_THRESHOLD_INPUTS = ("iouThreshold", "confidenceThreshold")
# After an ML program, Apple's NMS has been reported to misread the classes unless they number a multiple of this.
_CLASS_MULTIPLE = 80


def make_nms_inputs(mb: Any, candidates: Any, size: Size) -> dict[str, Any]:
    """Return the scores and the normalised boxes, by name, from (1, 4 + classes, candidates) in a MIL program."""
    _, width, count = candidates.shape
    classes = width - 4
    rows = mb.transpose(
        x=mb.reshape(x=candidates, shape=[width, count], name="nms_columns"), perm=[1, 0], name="nms_rows"
    )
    boxes, scores = mb.split(x=rows, split_sizes=[4, classes], axis=1, name="nms_split")
    # Vision takes the sum of a box's scores for its confidence, so only the best stays.
    best = mb.reduce_max(x=scores, axes=[1], keep_dims=True, name="nms_best")
    is_best = mb.cast(x=mb.greater_equal(x=scores, y=best, name="nms_is_best"), dtype="fp32", name="nms_mask")
    scores = mb.mul(x=scores, y=is_best, name="nms_scores")
    if padding := math.ceil(classes / _CLASS_MULTIPLE) * _CLASS_MULTIPLE - classes:
        scores = mb.pad(x=scores, pad=[0, 0, 0, padding], mode="constant", constant_val=0.0, name="nms_padded")
    normalised = mb.mul(x=boxes, y=1 / np.array(size[::-1] * 2, np.float32), name="nms_boxes")
    return {f"raw_{name}": value for name, value in zip(_OUTPUTS, (scores, normalised), strict=True)}


def _make_nms_spec(ct: Any, program: Any, names: Sequence[str], settings: NmsSettings) -> Any:
    """Return the specification of the NMS stage that follows a program's."""
    spec = ct.proto.Model_pb2.Model(specificationVersion=program.specificationVersion)
    spec.description.input.extend(program.description.output)
    for name in _THRESHOLD_INPUTS:  # an app may pass these in place of the stored ones
        feature = spec.description.input.add(name=name)
        feature.type.doubleType.SetInParent()
        feature.type.isOptional = True
    for name, source in zip(_OUTPUTS, program.description.output, strict=True):
        columns = source.type.multiArrayType.shape[1]
        array = spec.description.output.add(name=name).type.multiArrayType
        array.dataType = source.type.multiArrayType.dataType
        array.shapeRange.sizeRanges.add(lowerBound=0, upperBound=-1)
        array.shapeRange.sizeRanges.add(lowerBound=columns, upperBound=columns)

    nms = spec.nonMaximumSuppression
    nms.confidenceInputFeatureName, nms.coordinatesInputFeatureName = (each.name for each in program.description.output)
    nms.confidenceOutputFeatureName, nms.coordinatesOutputFeatureName = _OUTPUTS
    nms.iouThresholdInputFeatureName, nms.confidenceThresholdInputFeatureName = _THRESHOLD_INPUTS
    nms.iouThreshold = settings.iou
    nms.confidenceThreshold = settings.conf
    nms.pickTop.perClass = True
    padded_classes = program.description.output[0].type.multiArrayType.shape[1]
    nms.stringClassLabels.vector.extend([*names, *map(str, range(len(names), padded_classes))][:padded_classes])
    return spec


def make_pipeline(package: Any, names: Sequence[str], settings: NmsSettings) -> Any:
    """Return an `MLModel` of the program in `package`, which gives what `make_nms_inputs` returns, and then NMS."""
    ct = dependencies.import_coremltools()
    program = package.get_spec()
    nms = _make_nms_spec(ct, program, names, settings)
    spec = ct.proto.Model_pb2.Model(specificationVersion=program.specificationVersion)
    spec.pipeline.models.extend([program, nms])
    spec.description.input.extend([*program.description.input, *nms.description.input[len(_OUTPUTS) :]])
    spec.description.output.extend(nms.description.output)
    return ct.models.MLModel(spec, weights_dir=package.weights_dir, skip_model_load=True)
