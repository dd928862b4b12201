"""Running ONNX files in any OpenCV. An old one has an environment of its own; None is the one that is installed."""

import json

import numpy as np

import yolosurgery
from tests import environments
from yolosurgery.data.images import InputFormat, load_image
from yolosurgery.data.probes import sample_photos

_OUTPUTS = """
import cv2, numpy, pathlib
net = cv2.dnn.readNetFromONNX({!r})
names = sorted(net.getUnconnectedOutLayersNames())
for path in pathlib.Path().glob("*.npy"):
    net.setInput(numpy.load(path))
    numpy.savez(path.with_suffix(".npz"), *(output[-1] for output in net.forward(names)))
"""
_TIMES = """
import cv2, json, numpy, time
cv2.setNumThreads(1)
nets, images = list(map(cv2.dnn.readNetFromONNX, {0!r})), numpy.random.rand(1, 3, {1}, {1}).astype("f4")
times = numpy.zeros((2, {2} + 5))
for turn in range(times.shape[1]):
    for index in (turn % 2, 1 - turn % 2):
        start = time.perf_counter()
        nets[index].setInput(images)
        nets[index].forward(nets[index].getUnconnectedOutLayersNames())
        times[index, turn] = 1000 * (time.perf_counter() - start)
print("RESULT", json.dumps([cv2.__version__, numpy.median(times[0, 5:]), numpy.median(times[1, 5:] / times[0, 5:])]))
"""


def _run(code, folder, version):
    return environments.run(code, "python", folder, version and f"opencv-{version}")


def verify(checkpoint, graph, size, version, batch=1):
    """The verdict on what it computes for the sample photos, at the last place of a batch."""
    (folder := graph.with_name(f"{graph.stem}-in-{version}")).mkdir()
    for photo in sample_photos():
        image = load_image(photo, InputFormat((size, size), 3, None, False)).tensor.numpy()
        np.save(folder / photo.stem, np.concatenate([image * 0] * (batch - 1) + [image]))
    _run(_OUTPUTS.format(str(graph)), folder, version)
    return yolosurgery.verify(checkpoint, folder, images=sample_photos(), imgsz=size, precision="fp32")


def times(graphs, size, rounds, version):
    """Its version, the first graph's milliseconds, and the second's ratio to those."""
    log = _run(_TIMES.format(list(map(str, graphs)), size, rounds), graphs[0].parent, version)
    return json.loads(log.partition("RESULT")[2].splitlines()[0])
