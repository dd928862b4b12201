"""What the engine offers beyond today's rewrites, tried with rewrites of the tests' own."""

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
def using(monkeypatch):
    """Gives the options under which `plan` runs."""

    def install(plan):
        monkeypatch.setattr(table, "REWRITES", [table.Rewrite("upsample", ("deconv",), plan, "none")])
        return {"upsample": "deconv"}

    return install


def giving(channels):
    """A Conv with only these outputs, in this order."""

    def build(make):
        layer = clone(make.layer)
        for module in (layer.conv, layer.bn):
            for name, parameter in list(module.named_parameters()):
                setattr(module, name, make.parameter(Derived((parameter,), lambda tensor: tensor[channels])))
        layer.bn.running_mean, layer.bn.running_var = layer.bn.running_mean[channels], layer.bn.running_var[channels]
        layer.conv.out_channels = layer.bn.num_features = len(channels)
        return [layer]

    return build


def taking(channels):
    """A Conv or a C3 that reads only these inputs, in this order."""

    def build(make):
        layer = clone(make.layer)
        for conv in [layer.conv] if "conv" in layer._modules else [layer.cv1.conv, layer.cv2.conv]:
            conv.weight = make.parameter(Derived((conv.weight,), lambda tensor: tensor[:, channels]))
            conv.in_channels = len(channels)
        return [layer]

    return build


def reversing(readers, width=16):
    """`readers` maps a Conv's number to its readers, each with its number of channels. The Conv's come first."""
    order = list(reversed(range(width)))

    def plan(site, request):
        if site.index in readers:
            rebuilt = {n: taking([*order, *range(width, total)]) for n, total in readers[site.index].items()}
            return Edit(giving(order), readers=rebuilt)
        return None

    return plan


def test_a_block_and_its_readers_change_together_through_a_concat(sample, converted, using):
    """Layer 14 of crops_n reaches layer 17 through an Upsample and a Concat, and layer 20 second in another."""
    order = list(reversed(range(64)))
    readers = {17: taking([*order, *range(64, 128)]), 20: taking([*range(64), *(64 + n for n in order)])}
    old = sample("crops_n")
    converted(old, **using(lambda site, request: Edit(giving(order), readers=readers) if site.index == 14 else None))
    report = converted.report
    assert report.parity.whole_model and report.changes[0].layers == [14, 17, 20]
    assert {14, 15, 16, 19}.isdisjoint(layer.layer for layer in report.parity.layers)

    readers[20] = taking(list(range(128)))
    with pytest.raises(ParityError, match="layer 20"):
        converted(old, upsample="deconv")


def test_edits_of_one_layer_add_up_and_the_optimizer_follows(using):
    model, ema = tiny.model(), tiny.model(seed=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    optimizer.state.update({p: {"momentum_buffer": p.detach().clone()} for p in model.parameters()})
    before = [network.model[2].conv.weight for network in (model, ema)]
    report = yolosurgery.rewrite(model, ema=ema, optimizer=optimizer, **using(reversing({1: {2: 16}, 2: {3: 16}})))
    assert report.parity.whole_model
    assert all(torch.equal(n.model[2].conv.weight, old.flip(0, 1)) for n, old in zip((model, ema), before, strict=True))
    assert [*map(id, optimizer.param_groups[0]["params"])] == [*map(id, model.parameters())]
    assert set(optimizer.state) == set(model.parameters())
    assert all(torch.equal(optimizer.state[p]["momentum_buffer"], p) for p in model.parameters())


def test_dead_channels_can_be_dropped_and_the_yaml_follows(saved, converted, using):
    model, kept = tiny.model(), list(range(8))
    model.model[1].bn.weight.data[8:] = model.model[1].bn.bias.data[8:] = 0
    edit = Edit(giving(kept), readers={2: taking(kept)})
    new = yolosurgery.load(converted(saved(model), **using(lambda site, request: edit if site.index == 1 else None)))
    assert new.model.yaml["backbone"][1] == [-1, 1, "Conv", [8, 3, 2]] and converted.report.parity.whole_model


def test_a_reader_that_is_left_behind_is_caught_by_its_width(using):
    model = tiny.model()
    layers = list(model.model)
    with pytest.raises(ParityError, match="layer 2 does not fit its input .it gives 8 channels to a convolution that"):
        yolosurgery.rewrite(
            model, **using(lambda site, request: Edit(giving([*range(8)])) if site.index == 1 else None)
        )
    assert list(model.model) == layers


def test_a_joint_edit_is_not_passed_on_its_blocks_alone(saved, converted, using):
    model = tiny.model()
    tiny.make_foreign(model.model[5], "Attention")
    with pytest.raises(UndecidedError, match="only as a whole"):
        converted(saved(model), **using(reversing({1: {2: 16}})))


def test_a_file_whose_widths_do_not_fit_is_refused_on_reading(tmp_path):
    model = tiny.model()
    model.model[4].conv = tiny.model(replace={3: [-1, 1, "C3", [24]]}).model[4].conv
    pickler.write({"model": model}, tmp_path / "bad.pt", legacy=False)
    with pytest.raises(InputError, match="layer 4 does not fit its input .it gives 16 channels to .* that takes 24"):
        yolosurgery.load(tmp_path / "bad.pt")


def test_a_repeated_concat_is_no_model():
    with pytest.raises(InputError, match="layer 7 does not fit its input .it takes a list of inputs"):
        tiny.model(replace={7: [[-1, 3], 2, "Concat", [1]]})


def test_a_rewrite_is_planned_once_and_built_from_each_networks_own_weights(using):
    model, ema, planned = tiny.model(), tiny.model(seed=1), []
    plan = reversing({1: {2: 16}})
    yolosurgery.rewrite(
        model, ema=ema, **using(lambda site, request: planned.append(site.index) or plan(site, request))
    )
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
    model, ema = tiny.model(), tiny.model(seed=1)
    yolosurgery.rewrite(model, ema=ema, stem="conv7")
    ema.model[0].conv.weight.data[..., 0, 3] = 0.1
    with pytest.raises(RequestError, match="top row and left column"):
        yolosurgery.rewrite(model, ema=ema, stem="conv")
