"""`traced_export.py WEIGHTS SIZE`: the release's own export.py, with the tracing exporter that it was written for."""

import functools
import sys

import export
import torch

torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
export.run(weights=sys.argv[1], imgsz=[int(sys.argv[2])] * 2, include=["onnx"])
