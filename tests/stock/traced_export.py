"""`traced_export.py WEIGHTS SIZE FORMAT [DATA]`: the release's own export.py, with the libraries of its time.

Those are torch's tracing exporter and Keras 2. With a data yaml, it quantises to INT8.
"""

import functools
import os
import sys

import export
import torch

os.environ["TF_USE_LEGACY_KERAS"] = "1"
torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
weights, size, file_format, *data = sys.argv[1:]
int8_options = {"int8": True, "data": data[0]} if data else {}
export.run(weights=weights, imgsz=[int(size)] * 2, include=[file_format], **int8_options)
