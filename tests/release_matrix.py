"""One cell of the table in docs/benchmarks.md: a shared checkpoint, converted for a target and judged there."""

import functools

import numpy as np

import yolosurgery
from tests import material
from tests.material import our_outputs

FILES = [*material.WITH_REFERENCE, material.MIDRUN]


@functools.cache
def inputs_and_outputs(name):
    """The recorded pair, at the size that the file's grids were cached for, and a pair at another size."""
    path = material.checkpoint_path(name)
    recorded = name in material.WITH_REFERENCE
    images, outputs = material.reference(name if recorded else "v7.0")
    turned = images.transpose(0, 1, 3, 2).copy()
    return [(images, outputs if recorded else our_outputs(path, images)), (turned, our_outputs(path, turned))]


def judge_cell(name, target, yolov5, folder):
    """The largest errors in boxes and scores. Raises RequestError if the conversion is refused."""
    new = folder / f"{name}_{target}.pt"
    yolosurgery.convert(material.checkpoint_path(name), new, target=target, force=True)
    inputs, expected = zip(*inputs_and_outputs(name), strict=True)
    found = [
        material.errors(outputs, wanted)
        for loader in ("attempt_load", "torch.load")
        for outputs, wanted in zip(yolov5.predict(new, inputs, loader), expected, strict=True)
    ]
    return tuple(np.max(found, axis=0).tolist())
