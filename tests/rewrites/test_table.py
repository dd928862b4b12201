"""The table of rewrites, and the rewrites that only the pipeline asks for."""

from functools import partial

import pytest
import torch

import yolosurgery
from tests import forks, tiny
from yolosurgery import RequestError
from yolosurgery.options import RewriteOptions
from yolosurgery.rewrites import load_tensors, table


def details_of(model):
    return {status.option: status.detail for status in yolosurgery.inspect(model).rewrites}


def test_pruning_is_left_to_the_pipeline():
    options = RewriteOptions.parse({"prune": 0.3, "act": "relu", "allow_lossy": True})
    assert [rewrite.option for rewrite in table.select_rewrites(options)] == ["act"]


def test_the_first_lossy_rewrite_to_run_is_the_one_named(small, converted):
    with pytest.raises(RequestError, match="^prune= changes what the model computes"):
        converted(small, act="relu", prune=0.3)


def test_inspect_does_not_advise_leaving_out_an_option():
    model = forks.model()
    with pytest.raises(RequestError, match="cannot follow the channels.*Leave that option out"):
        yolosurgery.rewrite(model, prune=0.3, allow_lossy=True)
    detail = details_of(model)["--prune"]
    assert "cannot follow the channels" in detail
    assert "Leave" not in detail


def test_inspect_keeps_any_other_advice(saved):
    model = tiny.model(activation="nn.Mish()")
    tiny.make_foreign(model.model[4], "Attention")
    details = details_of(saved(model))
    assert details["--prune"].endswith("with the folder of its code")
    assert details["--c3 full"].endswith("can choose the blocks that have shortcuts")


def test_a_target_gives_batch_norms_the_eps_that_training_rebuilds(saved, convert):
    model = tiny.model()
    model.model[1].bn.eps = 1e-5
    new, report = convert(saved(model.half()), target="v7.0")
    assert report.parity.whole_model
    assert yolosurgery.load(new).model.model[1].bn.eps == 1e-3


def test_trained_tensors_come_in_as_an_edit():
    model = tiny.model()
    trained = {"model.1.bn.bias": torch.full((16,), 0.25), "model.1.bn.running_var": torch.full((16,), 2.0)}
    plan = partial(load_tensors.plan, tensors=trained)
    yolosurgery.rewrite(model, lossy_rewrites=plan, allow_lossy=True, optimizer=None)
    for name, values in trained.items():
        assert torch.equal(model.state_dict()[name], values)
