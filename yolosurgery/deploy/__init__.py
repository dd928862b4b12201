"""From a model to what a toolchain takes: the graph, its calibration, and the code that decodes it."""
