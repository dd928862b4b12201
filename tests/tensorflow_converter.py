"""`tensorflow_converter.py GRAPH.onnx [CALIBRATION.npy]`: .tflite files by TensorFlow's own converter.

It spells a static graph's operators out in TensorFlow. onnx2tf guesses each tensor's layout, and so cannot take the
five-dimensional endings in which faults are planted.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import tensorflow as tf


def channels_last(operator):
    return lambda x, *rest, **settings: tf.transpose(
        operator(tf.transpose(x, (0, 2, 3, 1)), *rest, **settings), (0, 3, 1, 2)
    )


def convolution(x, weight, bias, pads, strides, **_):
    padded = tf.pad(x, [(0, 0), pads[::2], pads[1::2], (0, 0)])
    return tf.nn.conv2d(padded, weight.transpose(2, 3, 1, 0), strides, "VALID") + bias


def resize(x, _, scales, mode, **__):
    resized = tf.compat.v1.image.resize_nearest_neighbor if mode == b"nearest" else tf.image.resize
    return resized(x, (scales[2:] * x.shape[1:3]).astype(int))


def sliced(x, starts, ends, axes, steps=(1,)):
    return x[
        (slice(None),) * (axes[0] % x.ndim) + (slice(*(int(np.clip(n[0], -1e9, 1e9)) for n in (starts, ends, steps))),)
    ]


OPERATORS = {
    "Conv": channels_last(convolution),
    "MaxPool": channels_last(lambda x, kernel_shape, **_: tf.nn.max_pool2d(x, kernel_shape, 1, "SAME")),
    "Resize": channels_last(resize),
    "Slice": sliced,
    "Concat": lambda *parts, axis: tf.concat(parts, axis),
    "Split": lambda x, sizes, axis: tf.split(x, sizes.tolist(), axis),
    "Gather": lambda x, indices, axis: tf.gather(x, indices, axis=axis),
    "Reshape": lambda x, shape, **_: tf.reshape(x, shape),
    "Transpose": tf.transpose,
    "HardSwish": lambda x: x * tf.nn.relu6(x + 3) * (1 / 6),
    "Sigmoid": tf.sigmoid,
    "Relu": tf.nn.relu,
    "Mul": tf.multiply,
    "Add": tf.add,
    "Pow": tf.pow,
    "Identity": tf.identity,
}


def forward(graph, images):
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    values |= {"": None, "images": tf.transpose(images, (0, 3, 1, 2))}
    for node in graph.node:
        settings = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        results = OPERATORS[node.op_type](*map(values.get, node.input), **settings)
        values.update(zip(node.output, results if isinstance(results, list) else [results], strict=True))
    return [values[output.name] for output in graph.output]


def main(path, calibration=None):
    graph = onnx.load(path).graph
    batch, channels, height, width = (side.dim_value for side in graph.input[0].type.tensor_type.shape.dim)
    function = tf.function(lambda images: forward(graph, images), autograph=False)
    traced = function.get_concrete_function(tf.TensorSpec((batch, height, width, channels)))
    for precision in ("fp32", "fp16", *["int8"] * bool(calibration)):
        converter = tf.lite.TFLiteConverter.from_concrete_functions([traced])
        converter.optimizations = [] if precision == "fp32" else [tf.lite.Optimize.DEFAULT]
        converter.target_spec.supported_types = [tf.float16] if precision == "fp16" else []
        if precision == "int8":
            converter.representative_dataset = lambda: ([image[None]] for image in np.load(calibration))
            converter.inference_input_type = converter.inference_output_type = tf.int8
        Path(path).with_name(f"{precision}.tflite").write_bytes(converter.convert())


if __name__ == "__main__":
    main(*sys.argv[1:])
