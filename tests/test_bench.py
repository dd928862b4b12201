import importlib.util
import json

import numpy as np
import pytest

from yolosurgery.commands.bench import WARM_UP, interleave, summarise


def test_calls_are_interleaved_and_warmed_up():
    order = []
    times = interleave([lambda: order.append("a"), lambda: order.append("b")], rounds=6)
    assert times.shape == (2, 6) and "".join(order) == ("abba" * 6)[: 2 * (6 + WARM_UP)]


def test_a_difference_is_told_from_noise():
    rng = np.random.default_rng(0)
    drift = np.linspace(10, 20, 30)
    reference, same, slower = (drift * factor * rng.normal(1, 0.03, 30) for factor in (1, 1, 1.1))
    assert summarise("b", "torch", same, reference).within_noise
    timing = summarise("b", "torch", slower, reference)
    assert not timing.within_noise and timing.ratio_interval[0] < 1.1 < timing.ratio_interval[1]


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime", "openvino"])
def test_each_runtime(small, converted, cli, runtime):
    arguments = ["bench", small, converted(small), "--runtime", runtime, "--imgsz", 64, "--rounds", 6]
    if runtime == "openvino" and not importlib.util.find_spec("openvino"):
        assert "pip install openvino" in cli(*arguments).stderr
        return
    first, second = json.loads(cli(*arguments, "--json").stdout)["timings"]
    assert first["ratio"] == 1 and second["median_ms"] > 0 and second["runtime"] == runtime
    assert "95% interval" in cli(*arguments).stdout
