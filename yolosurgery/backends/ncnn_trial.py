"""One run of an ncnn model, as a program of its own: a layer that is given the wrong shape can crash the process.

It reads the files, the input's shape and the blobs to look at from stdin. It prints each blob's shape, and stops at
the first that is not as wanted, since that one would be read past its end.
"""

import json
import sys
from typing import Any


def loaded(library: Any, graph: str, weights: str, threads: int) -> tuple[Any, str | None]:
    """Also gives which of the two it could not load."""
    net = library.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
    for shortcut in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{shortcut}", False)  # that rounding is the host's, and not the file's
    return net, "graph" if net.load_param(graph) else "weights" if net.load_model(weights) else None


def main() -> None:
    job = json.load(sys.stdin)
    sys.path[:] = job["path"]
    import ncnn
    import numpy as np

    net, problem = loaded(ncnn, job["graph"], job["weights"], 1)
    if problem:
        return print(json.dumps({"unloadable": problem}))
    image = np.zeros(job["shape"], np.float32)
    extractor = net.create_extractor()
    extractor.set_light_mode(False)
    extractor.input(job["input"], ncnn.Mat(image).clone())
    for name, channels, count in [*job["wanted"], *((name, None, None) for name in net.output_names())]:
        status, blob = extractor.extract(name)
        if status:
            sys.exit(status)
        found = np.array(blob)
        if channels and (found.ndim != 3 or len(found) != channels):
            return print(json.dumps({"reaching": found.shape, "channels": channels}))
        if count and found.size != count:
            return print(json.dumps({"ratio": count / found.size}))
    return print("{}")


if __name__ == "__main__":
    main()
