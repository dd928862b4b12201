"""Writing TFLite files with no TensorFlow: building the graph, quantising it, and packing it with LiteRT's schema."""
