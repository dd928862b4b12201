"""Turn a model into what a deployment toolchain takes: an ONNX graph, a calibration set and decoding code."""
