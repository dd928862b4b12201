"""What the engine offers beyond today's rewrites, tried with rewrites written for these tests."""

import pytest
import torch

import yolosurgery
from tests import tiny
from yolosurgery import InputError, ParityError, RequestError, UndecidedError
from yolosurgery.checkpoint import pickler
from yolosurgery.graph.edit import Edit
from yolosurgery.graph.maker import Derived
from yolosurgery.model.copies import clone
from yolosurgery.rewrites import table


@pytest.fixture
def install_rewrite(monkeypatch):
    """Give a function that makes `plan` the only rewrite, and returns the options that ask for it."""

    def install(plan):
        monkeypatch.setattr(table, "REWRITES", [table.Rewrite("upsample", ("deconv",), plan, "none")])
        return {"upsample": "deconv"}

    return install


def with_outputs(channels):
    """Return the build of a Conv with only these outputs, in this order."""

    def build(make):
        layer = clone(make.layer)
        for module in (layer.conv, layer.bn):
            for name, parameter in list(module.named_parameters()):
                setattr(module, name, make.parameter(Derived((parameter,), lambda tensor: tensor[channels])))
        layer.bn.running_mean = layer.bn.running_mean[channels]
        layer.bn.running_var = layer.bn.running_var[channels]
        layer.conv.out_channels = layer.bn.num_features = len(channels)
        return [layer]

    return build


def with_inputs(channels):
    """Return the build of a Conv or a C3 that reads only these inputs, in this order."""

    def build(make):
        layer = clone(make.layer)
        for conv in [layer.conv] if "conv" in layer._modules else [layer.cv1.conv, layer.cv2.conv]:
            conv.weight = make.parameter(Derived((conv.weight,), lambda tensor: tensor[:, channels]))
            conv.in_channels = len(channels)
        return [layer]

    return build


def only_at(index, edit):
    """Return a plan that makes one edit."""
    return lambda site, options: edit if site.index == index else None


def reversing_outputs(*indices):
    """Return a plan that reverses the 16 outputs of these Convs, each of which only the next layer consumes."""
    order = list(reversed(range(16)))

    def plan(site, options):
        if site.index not in indices:
            return None
        return Edit(with_outputs(order), readers={site.index + 1: with_inputs(order)})

    return plan


def test_a_producer_and_its_consumers_change_together_through_a_concat(sample, convert, install_rewrite):
    """Layer 14 of crops_n reaches layer 17 through an Upsample and a Concat, and layer 20 second in another."""
    order = list(reversed(range(64)))
    consumers = {
        17: with_inputs([*order, *range(64, 128)]),
        20: with_inputs([*range(64), *(64 + channel for channel in order)]),
    }
    options = install_rewrite(only_at(14, Edit(with_outputs(order), readers=consumers)))
    _, report = convert(sample("crops_n"), **options)
    assert report.parity.whole_model
    assert report.changes[0].layers == [14, 17, 20]
    assert {14, 15, 16, 19}.isdisjoint(layer.layer for layer in report.parity.layers)

    consumers[20] = with_inputs(list(range(128)))
    with pytest.raises(ParityError, match="layer 20"):
        convert(sample("crops_n"), **options)


def test_edits_of_one_layer_add_up_and_the_optimizer_follows(install_rewrite):
    model = tiny.model()
    ema = tiny.model(seed=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for parameter in model.parameters():
        optimizer.state[parameter] = {"momentum_buffer": parameter.detach().clone()}
    model_kernel = model.model[2].conv.weight
    ema_kernel = ema.model[2].conv.weight

    report = yolosurgery.rewrite(model, ema=ema, optimizer=optimizer, **install_rewrite(reversing_outputs(1, 2)))
    assert report.parity.whole_model
    assert torch.equal(model.model[2].conv.weight, model_kernel.flip(0, 1))
    assert torch.equal(ema.model[2].conv.weight, ema_kernel.flip(0, 1))
    assert [*map(id, optimizer.param_groups[0]["params"])] == [*map(id, model.parameters())]
    assert set(optimizer.state) == set(model.parameters())
    for parameter in model.parameters():
        assert torch.equal(optimizer.state[parameter]["momentum_buffer"], parameter)


def test_dead_channels_can_be_dropped_and_the_yaml_follows(saved, convert, install_rewrite):
    model = tiny.model()
    model.model[1].bn.weight.data[8:] = 0
    model.model[1].bn.bias.data[8:] = 0
    kept = list(range(8))
    edit = Edit(with_outputs(kept), readers={2: with_inputs(kept)})
    new, report = convert(saved(model), **install_rewrite(only_at(1, edit)))
    assert yolosurgery.load(new).model.yaml["backbone"][1] == [-1, 1, "Conv", [8, 3, 2]]
    assert report.parity.whole_model


def test_a_consumer_that_is_left_behind_is_caught_by_its_width(install_rewrite):
    model = tiny.model()
    layers = list(model.model)
    options = install_rewrite(only_at(1, Edit(with_outputs([*range(8)]))))
    with pytest.raises(ParityError, match="layer 2 does not fit its input .it gives 8 channels to a convolution that"):
        yolosurgery.rewrite(model, **options)
    assert list(model.model) == layers


def test_a_joint_edit_is_not_passed_on_its_blocks_alone(saved, converted, install_rewrite):
    model = tiny.model()
    tiny.make_foreign(model.model[5], "Attention")
    with pytest.raises(UndecidedError, match="only as a whole"):
        converted(saved(model), **install_rewrite(reversing_outputs(1)))


def test_a_file_whose_widths_do_not_fit_is_refused_on_reading(tmp_path):
    model = tiny.model()
    model.model[4].conv = tiny.model(replace={3: [-1, 1, "C3", [24]]}).model[4].conv
    pickler.write({"model": model}, tmp_path / "bad.pt", legacy=False)
    with pytest.raises(InputError, match="layer 4 does not fit its input .it gives 16 channels to .* that takes 24"):
        yolosurgery.load(tmp_path / "bad.pt")


def test_a_repeated_concat_is_no_model():
    with pytest.raises(InputError, match="layer 7 does not fit its input .it takes a list of inputs"):
        tiny.model(replace={7: [[-1, 3], 2, "Concat", [1]]})


def test_a_rewrite_is_planned_once_and_built_from_each_networks_weights(install_rewrite):
    planned = []

    def recording_plan(site, options):
        planned.append(site.index)
        return reversing_outputs(1)(site, options)

    ema = tiny.model(seed=1)
    yolosurgery.rewrite(tiny.model(), ema=ema, **install_rewrite(recording_plan))
    assert planned == list(range(10))
    assert torch.equal(ema.model[1].conv.weight, tiny.model(seed=1).model[1].conv.weight.flip(0))


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda ema: setattr(ema.model[0], "order", [0, 2, 1, 3]), {"stem": "conv"}, "EMA differently"),
        (lambda ema: setattr(ema.model[5].m[2], "kernel_size", 15), {"spp": "sppf"}, "EMA differently"),
        (lambda ema: ema.names.reverse(), {"classes": ["cat"]}, "name their classes differently"),
    ],
)
def test_an_ema_that_the_plan_does_not_fit_is_refused(spoil, options, message):
    ema = tiny.model(seed=1)
    spoil(ema)
    with pytest.raises(RequestError, match=message):
        yolosurgery.rewrite(tiny.model(), ema=ema, **options)


def test_a_condition_on_weights_is_asked_of_the_ema_too():
    model = tiny.model()
    ema = tiny.model(seed=1)
    yolosurgery.rewrite(model, ema=ema, stem="conv7")
    ema.model[0].conv.weight.data[..., 0, 3] = 0.1
    with pytest.raises(RequestError, match="top row and left column"):
        yolosurgery.rewrite(model, ema=ema, stem="conv")
