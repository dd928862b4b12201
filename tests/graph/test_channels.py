"""The channel tracer, as pruning and --cfg each use it."""

import pytest

from tests import forks, tiny
from yolosurgery.graph import cost
from yolosurgery.graph.channels import trace_any_model, trace_stock_model
from yolosurgery.model.network import Network


def producers(segments):
    return [segment.producer for segment in segments]


@pytest.fixture(scope="module")
def network():
    return Network(tiny.model())


@pytest.fixture(scope="module")
def trace(network):
    return trace_stock_model(network).channels


def test_channels_are_followed_through_an_upsample_and_a_concat(trace):
    assert producers(trace.consumers["model.8.cv1.conv"]) == ["model.5.cv2.conv", "model.3.cv3.conv"]


def test_a_shortcut_ties_its_producers(trace):
    assert ("model.3.cv1.conv", "model.3.m.0.cv2.conv") in trace.summed_producers


def test_only_the_heads_outputs_are_fixed(trace):
    assert trace.fixed_producers & trace.widths.keys() == {"model.9.m.0", "model.9.m.1"}


def test_an_empty_batch_and_an_image_give_the_same_producers(network, trace):
    on_an_image = trace_any_model(network, 64)
    for name, segments in trace.consumers.items():
        assert producers(on_an_image.consumers[name]) == producers(segments)


def test_the_trace_counts_the_same_macs_as_the_layers(network):
    assert trace_stock_model(network).total_macs == cost.sum_costs(cost.compute_layer_costs(network)).multiply_adds


def test_an_unknown_call_is_guessed_to_keep_the_order_and_fixes_its_producer():
    model = tiny.model(replace={2: [-1, 1, "DWConv", [16, 3, 2]]})
    trace = trace_stock_model(Network(model)).channels
    (segment,) = trace.outputs["model.2"]
    assert segment.producer == "model.1.conv"
    assert not segment.is_certain
    assert "model.1.conv" in trace.fixed_producers


def test_a_gate_passes_on_its_input_with_its_gain():
    trace = trace_any_model(Network(forks.model()), 64, gains={"model.5": 0.5})
    (segment,) = trace.outputs["model.5"]
    assert segment.producer == "model.4.conv"
    assert segment.gain == 0.5
