"""Rewrites that a user writes."""

import pytest
import torch
from torch import nn

import yolosurgery
from tests import forks, tiny
from yolosurgery import Edit, ParityError, Refusal, RequestError


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x * self.gain


def at(index, build, **fields):
    """Return a plan that makes one edit."""
    return lambda site: Edit(build, **fields) if site.index == index else None


def rescale_exactly(make):
    """Double the kernel, and make the BatchNorm undo that."""
    make.layer.conv.weight *= 2
    make.layer.bn.running_mean *= 2
    make.layer.bn.running_var = 4 * make.layer.bn.running_var.float() + 3 * make.layer.bn.eps
    return [make.layer]


def spoil_one_filter(make):
    make.layer.conv.weight.data[0] *= 1.05
    return [make.layer]


def test_the_model_its_ema_and_its_optimizer_follow():
    model = tiny.model()
    ema = tiny.model(seed=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    old_parameter = model.model[1].conv.weight
    optimizer.state[old_parameter]["momentum_buffer"] = torch.ones_like(old_parameter)
    model_kernel = old_parameter.detach().clone()
    ema_kernel = ema.model[1].conv.weight.detach().clone()

    report = yolosurgery.rewrite(model, rewrites=at(1, rescale_exactly), ema=ema, optimizer=optimizer)
    assert report.parity.whole_model
    assert len(report.changes) == 1
    assert torch.equal(model.model[1].conv.weight, 2 * model_kernel)
    assert torch.equal(old_parameter, model_kernel)
    assert torch.equal(ema.model[1].conv.weight, 2 * ema_kernel)
    assert optimizer.param_groups[0]["params"] == list(model.parameters())
    assert optimizer.state[model.model[1].conv.weight]["momentum_buffer"].all()


def test_a_change_in_place_cannot_reach_the_original(sample, converted):
    def mutate_while_planning(site):
        for parameter in site.layer.parameters():
            parameter.data.mul_(2)
        return Edit(lambda make: [site.layer]) if site.index == 1 else None

    for plan in (at(1, spoil_one_filter), mutate_while_planning):
        with pytest.raises(ParityError, match="layer 1"):
            converted(sample("crops_n"), rewrites=[plan])


def test_a_lossy_one(small, convert, quick):
    plan = at(1, spoil_one_filter)
    with pytest.raises(RequestError, match="changes what the model computes"):
        convert(small, lossy_rewrites=plan)
    _, report = convert(small, lossy_rewrites=plan, stem="conv", **quick)
    assert [change.exact for change in report.changes] == [False, True]
    assert report.recovery


def test_a_block_of_the_users_own(small, converted):
    plan = at(2, lambda make: [make.layer, Scale()], becomes=2, rows=[[1, "Conv", [16, 3, 2]], [1, "Scale", []]])
    model = forks.model()
    assert yolosurgery.rewrite(model, rewrites=plan).layer_map[2:4] == [[2, 3], [4]]
    assert model.yaml["backbone"][3] == [-1, 1, "Scale", []]
    assert model.model[8].f == [-1, 4]
    with pytest.raises(RequestError, match="Scale, which is not stock"):
        converted(small, rewrites=plan)


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        (lambda site: Refusal("it is Tuesday"), r"layer 0 \(Focus\): it is Tuesday\.$"),
        (lambda site: Refusal("it is Tuesday", "Wait a day"), r": it is Tuesday\. Wait a day\.$"),
        (lambda site: site.layer, "has to return an Edit"),
        (at(1, lambda make: make.layer), "list of 1 module"),
        (at(3, lambda make: [make.layer], replaces=2), "reads the inside"),
        ("stem", "takes functions"),
    ],
)
def test_mistakes(small, converted, plan, reason):
    with pytest.raises(RequestError, match=reason):
        converted(small, rewrites=plan)
