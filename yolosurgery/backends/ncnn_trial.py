"""A trial run of an ncnn model, as a separate program: a layer that is given the wrong shape can crash its process.

It reads a JSON job from stdin:

    graph, weights   the paths of the .param and the .bin
    input, shape     the input blob's name, and its shape without the batch
    expectations     a list of [blob name, channels or null, element count or null]
    path             the parent's sys.path

It computes the listed blobs and then the outputs. It stops at the first blob that is not as expected, since the next
layer would read past its end. It prints one JSON object:

    {}                                  all is well
    {"unloadable": "graph"}             or "weights"
    {"shape": [...], "channels": N}     a blob has this shape, and should have N channels
    {"ratio": R}                        a blob should have R times as many elements
"""

import json
import sys
from typing import Any, Literal, NamedTuple

# These would add rounding that is the host's, and not the file's.
_REDUCED_PRECISION_OPTIONS = ("use_fp16_packed", "use_fp16_storage", "use_fp16_arithmetic", "use_bf16_storage")


class LoadResult(NamedTuple):
    """An `ncnn.Net`, and which of its two files could not be loaded, if any."""

    net: Any
    unloadable: Literal["graph", "weights"] | None


def load_net(ncnn: Any, graph: str, weights: str, threads: int) -> LoadResult:
    """Load a model for the CPU, with no fp16 or bf16 shortcuts. `ncnn` is the imported package."""
    net = ncnn.Net()
    net.opt.num_threads = threads
    net.opt.use_vulkan_compute = False
    for option in _REDUCED_PRECISION_OPTIONS:
        setattr(net.opt, option, False)
    if net.load_param(graph) != 0:
        return LoadResult(net, "graph")
    if net.load_model(weights) != 0:
        return LoadResult(net, "weights")
    return LoadResult(net, None)


def _run_job(job: dict[str, Any]) -> dict[str, Any]:
    """Run the model on zeros, and return the object to print. Exits with ncnn's status if a blob cannot be computed."""
    sys.path[:] = job["path"]
    import ncnn
    import numpy as np

    net, unloadable = load_net(ncnn, job["graph"], job["weights"], threads=1)
    if unloadable:
        return {"unloadable": unloadable}
    image = np.zeros(job["shape"], np.float32)
    extractor = net.create_extractor()
    extractor.set_light_mode(False)  # keep the intermediate blobs
    extractor.input(job["input"], ncnn.Mat(image).clone())
    outputs = [(name, None, None) for name in net.output_names()]
    for name, channels, element_count in [*job["expectations"], *outputs]:
        status, blob = extractor.extract(name)
        if status:
            sys.exit(status)
        array = np.array(blob)
        if channels and (array.ndim != 3 or len(array) != channels):
            return {"shape": array.shape, "channels": channels}
        if element_count and array.size != element_count:
            return {"ratio": element_count / array.size}
    return {}


if __name__ == "__main__":
    print(json.dumps(_run_job(json.load(sys.stdin))))
