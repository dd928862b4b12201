"""--prune without photos: which channels go, and the yaml that is left."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import yaml

import yolosurgery
from tests import material, tiny
from yolosurgery import RequestError
from yolosurgery.model.copies import eval_copy
from yolosurgery.model.network import Network
from yolosurgery.options import ChannelPrices, RewriteOptions
from yolosurgery.rewrites import prune
from yolosurgery.rewrites.pruning_planner import PruningPlanner
from yolosurgery.rewrites.pruning_space import PruningSpace

WIDE = {"width_multiple": 2.0, "nc": 2}
BLOCKS = {
    "C3 and SPP": {},
    "SPPF and a C3x": {5: [-1, 1, "SPPF", [32, 5]], 3: [-1, 2, "C3x", [16]]},
    "BottleneckCSP": {3: [-1, 2, "BottleneckCSP", [16]], 8: [-1, 1, "BottleneckCSP", [16, False]]},
    "rows of bottlenecks": {3: [-1, 2, "Bottleneck", [16]], 8: [-1, 1, "Bottleneck", [24, False]]},
    "depthwise and ghosts": {2: [-1, 1, "DWConv", [16, 3, 2]], 3: [-1, 1, "C3Ghost", [16]], 8: [-1, 1, "C3TR", [16]]},
    "a deep Focus": {2: [-1, 1, "Focus", [16, 3]], 6: [-1, 1, "nn.ConvTranspose2d", [16, 2, 2]]},
    "masks": {9: [[8, 5], 1, "Segment", ["nc", "anchors", 8, 32]]},
}


def max_fraction_of(path):
    """Return the limit that `inspect` shows for --prune."""
    (status,) = (status for status in yolosurgery.inspect(path).rewrites if status.option == "--prune")
    return float(re.search(r"up to ([\d.]+)", status.detail)[1])


def fraction_removed(report):
    return 1 - report.cost_after.multiply_adds / report.cost_before.multiply_adds


def with_dropped_channels_unread(model, selection):
    """Return a copy of the original whose convolutions give no weight to the channels that go.

    It lacks the bottlenecks that go.
    """
    copy = eval_copy(model)
    for name, kept in selection.inputs.items():
        conv = copy.get_submodule(name)
        mask = torch.zeros(conv.in_channels).index_fill(0, kept, 1)
        conv.weight = torch.nn.Parameter(conv.weight * mask.view(1, -1, 1, 1), False)
    for name, depth in selection.depths.items():
        del copy.get_submodule(name)[depth:]
    return copy


class Prunable(NamedTuple):
    model: torch.nn.Module
    path: Path
    max_fraction: float
    outputs: list


@pytest.fixture(scope="module", params=BLOCKS)
def prunable(request, tmp_path_factory):
    """A model with each set of blocks."""
    model = tiny.model(replace=BLOCKS[request.param], **WIDE)
    path = tmp_path_factory.mktemp("prune") / "old.pt"
    yolosurgery.save({"epoch": -1, "model": model, "optimizer": None}, path)
    return Prunable(model, path, max_fraction_of(path), material.our_outputs(model, tiny.images()))


@pytest.mark.parametrize("of_the_limit", [0.4, 1])
def test_stock_rebuilds_it_and_only_the_dropped_channels_are_missed(prunable, convert, yolov5, of_the_limit):
    fraction = prunable.max_fraction * of_the_limit
    assert fraction > 0.05
    new, report = convert(prunable.path, prune=fraction, allow_lossy=True)
    assert fraction <= fraction_removed(report) < fraction + 0.1  # one step of 8 is much of so narrow a model
    assert all(width % 8 == 0 for layer in report.widths for width in layer.after)

    images = tiny.images()
    selection = prune.select(Network(prunable.model), RewriteOptions(prune=fraction), has_weights=True)
    expected = material.our_outputs(with_dropped_channels_unread(prunable.model, selection), images)
    box_error, _ = material.errors(expected, prunable.outputs)
    assert box_error > 1
    left_out, rebuilt = yolov5().rebuild(new, images.numpy())
    assert not left_out
    material.assert_agree(rebuilt, expected)


@pytest.mark.parametrize(
    ("name", "target"),
    [(material.YOLOV5N, None), (material.YOLOV5S, "v5.0"), (material.HELMET, None), ("c3x_dwconv_coco_n", None)],
)
def test_trained_models(shared, convert, yolov5, name, target):
    new, report = convert(shared(name), prune=0.35, allow_lossy=True, target=target)
    images = tiny.images().numpy()
    assert 0.35 <= fraction_removed(report) < 0.37
    assert not yolov5(target).rebuild(new, images)[0]
    material.assert_agree(yolov5(target).predict(new, [images])[0], material.our_outputs(new, images))


def test_channels_that_nothing_reads_go_first(saved, convert):
    model = tiny.model(**WIDE)
    model.model[2].conv.weight.data[:, 1::4] = 0
    new, report = convert(saved(model), prune=0.05, allow_lossy=True)
    narrowed = {layer.layer: layer.after for layer in report.widths if layer.after != layer.before}
    assert narrowed == {1: [24]}
    material.assert_agree(material.our_outputs(new, tiny.images()), material.our_outputs(model, tiny.images()))


def planned(prices):
    """Return what a wide model can be pruned to, and what it is pruned to at these prices."""
    network = Network(tiny.model(width_multiple=8.0, nc=2))
    space = PruningSpace(network)
    return space, PruningPlanner(space, prune.WeightImportance(network), prices).choose_architecture(0.4)


@pytest.mark.parametrize("multiple", [8, 32])
def test_widths_follow_the_runtimes_multiple(multiple):
    space, architecture = planned(ChannelPrices(multiple, 0))
    unaligned = [group for group in space.width_groups if architecture.widths[group[0]] % 32]
    assert (len(unaligned) <= 1) == (multiple == 32)  # the last step may be a finer one


def test_costly_activations_are_pruned_first():
    space, cheap = planned(ChannelPrices(8, 0))
    _, costly = planned(ChannelPrices(8, 10_000))
    assert space.workload(costly).output_values < 0.95 * space.workload(cheap).output_values


@pytest.mark.parametrize("target", [None, "v5.0"])
def test_stock_rebuilds_a_model_with_fewer_bottlenecks(saved, convert, yolov5, target):
    model = tiny.model(replace={3: [-1, 12, "C3", [16]]}, depth_multiple=0.33, **WIDE)
    new, report = convert(saved(model), prune=0.03, prune_only="bottlenecks", allow_lossy=True, target=target)
    (shortened,) = (layer for layer in report.widths if layer.bottlenecks_after != layer.bottlenecks_before)
    assert shortened.bottlenecks_before == 4 > shortened.bottlenecks_after
    assert all(layer.after == layer.before for layer in report.widths)
    del model.model[3].m[shortened.bottlenecks_after :]
    left_out, rebuilt = yolov5(target).rebuild(new, tiny.images().numpy())
    assert not left_out
    material.assert_agree(rebuilt, material.our_outputs(model, tiny.images()))


def test_a_bottleneck_that_adds_nothing_goes_first(saved, convert, quick):
    model = tiny.model(**WIDE)
    norm = model.model[3].m[1].cv2.bn
    norm.weight.data.zero_()
    norm.bias.data.zero_()
    for source, depth in ((model, 1), (tiny.model(**WIDE), 2)):
        _, report = convert(saved(source), prune=0.03, **{**quick, "steps": 0})
        assert report.widths[3].bottlenecks_after == depth


def test_a_fraction_out_of_reach_is_refused_with_the_limit(small, converted):
    limit = max_fraction_of(small)
    with pytest.raises(RequestError, match=f"cannot be reached.* The most is prune={limit}\\.$"):
        converted(small, prune=limit + 0.01, allow_lossy=True)


def test_the_optimizer_state_follows_the_kept_channels(saved, converted, yolov5, tmp_path):
    yolov5().start_training(saved(tiny.model(**WIDE)), tmp_path / "start.pt", "SGD")
    yolov5().copy_weights_into_state(tmp_path / "start.pt", "SGD")
    state = yolov5().training_state(converted(tmp_path / "start.pt", prune=0.5, allow_lossy=True))
    assert len(state["model.1.conv.weight"]["value"]) < 32
    assert all((entries["momentum_buffer"] == entries["value"]).all() for entries in state.values())


def test_refusals(saved, converted, small, tmp_path):
    model = tiny.model()
    tiny.make_foreign(model.model[3], "Attention")
    config = tmp_path / "model.yaml"
    config.write_text(yaml.safe_dump(tiny.config()))
    for source, reason in ((saved(model), "cannot follow the channels.*Attention"), (config, "width_multiple")):
        with pytest.raises(RequestError, match=reason):
            converted(source, prune=0.3, allow_lossy=True)
    for options, reason in (({"prune": 0.3}, "recover=.*allow_lossy=True"), ({"prune": 35}, "write 0.35")):
        with pytest.raises(RequestError, match=reason):
            converted(small, **options)


@pytest.mark.parametrize(
    ("options", "steps"), [({"act": "relu"}, 2000), ({"prune": 0.3}, 4000), ({"prune": 0.3, "steps": 0}, 0)]
)
def test_pruning_gets_a_longer_recovery_unless_the_steps_are_given(photos, options, steps):
    assert RewriteOptions.parse({"recover": photos, **options}).steps == steps
