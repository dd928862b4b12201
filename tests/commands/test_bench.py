import json

import numpy as np
import pytest

from tests import graphs, tiny
from yolosurgery.backends import timed_calls
from yolosurgery.backends.onnx_runtime import OnnxRunner
from yolosurgery.model.network import Network
from yolosurgery.pipeline.bench import WARM_UP, summarise, time_interleaved

pytestmark = pytest.mark.slow


def test_calls_are_interleaved_and_warmed_up():
    order = []
    times = time_interleaved([lambda: order.append("a"), lambda: order.append("b")], rounds=6)
    assert times.shape == (2, 6)
    assert "".join(order) == ("abba" * 6)[: 2 * (6 + WARM_UP)]


def test_a_difference_is_told_from_noise():
    rng = np.random.default_rng(0)
    drift = np.linspace(10, 20, 30)
    reference, same, slower = (drift * factor * rng.normal(1, 0.03, 30) for factor in (1, 1, 1.1))
    assert summarise("b", "torch", same, reference).within_noise
    timing = summarise("b", "torch", slower, reference)
    assert not timing.within_noise
    assert timing.ratio_interval[0] < 1.1 < timing.ratio_interval[1]


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime", "openvino"])
def test_each_runtime(small, converted, cli, runtime):
    arguments = ["bench", small, converted(small), "--runtime", runtime, "--imgsz", 64, "--rounds", 6]
    assert [timing["runtime"] for timing in json.loads(cli(*arguments, "--json").stdout)["timings"]] == [runtime] * 2
    assert "95% interval" in cli(*arguments).stdout


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime", "openvino"])
def test_what_is_timed_is_the_model(runtime, tmp_path):
    model = tiny.model()
    images = tiny.images()
    path = tmp_path / "model.onnx"
    graphs.exported(model, path, (64, 96))
    if runtime == "torch":
        forward = timed_calls.make_torch_forward(Network(model), images, "cpu")
    else:
        forward = timed_calls.make_runtime_forward(OnnxRunner(path), runtime, images, "cpu")
    rows = forward()[0]
    assert np.allclose(rows.numpy() if runtime == "onnxruntime" else rows, model(images)[0].detach(), atol=0.02)
