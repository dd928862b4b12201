"""A fork's Focus that stacks its phases in another order looks stock in every way but its weights."""

import re

import pytest
import torch

import yolosurgery
from tests import forks, material, tiny
from tests.tiny import stem_of
from yolosurgery import RequestError
from yolosurgery.model.focus_order import assess_order, find_focus_order_problem, roughness_by_order
from yolosurgery.model.network import Network
from yolosurgery.nn.phases import STOCK_ORDER, PhaseOrder

ROWS_FIRST = PhaseOrder(((0, 0), (0, 1), (1, 0), (1, 1)), by_channel=False)
TRAINED = [material.YOLOV5S, material.HELMET, material.YOLOV5N, material.CLASSIFIER, "crops_n", "user_windows_n"]


@pytest.fixture(scope="module")
def trained_as(shared):
    """Give a function that makes a small model whose stem was trained, not on COCO, in a given order."""
    stem = stem_of(shared("crops_n"))

    def make(order):
        model = tiny.model()
        model.model[0].conv.conv.weight.data = tiny.restacked(stem, order)
        return model

    return make


@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_stem_identifies_each_of_the_48_orders(shared, name):
    weight = stem_of(shared(name))
    orders = roughness_by_order(weight)
    assert len(orders) == 48
    for order in orders:
        evidence = assess_order(tiny.restacked(weight, order))
        assert evidence.is_conclusive
        if order == STOCK_ORDER:
            assert evidence.margin > 0.09
        else:
            assert evidence.margin < -0.09
            assert evidence.alternative == order


def test_the_order_of_a_real_fork_is_identified(shared):
    evidence = assess_order(stem_of(shared("focus_ghost_pose")))
    assert evidence.is_conclusive
    assert evidence.alternative == ROWS_FIRST
    assert evidence.margin == pytest.approx(-0.27, abs=0.01)


@pytest.mark.parametrize("shape", [(8, 12, 3, 3), (16, 12, 3, 3), (8, 4, 3, 3), (16, 12, 1, 1)])
def test_random_zero_and_nan_weights_are_inconclusive(shape):
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(shape, generator=generator) for _ in range(25)]
    weights += [torch.zeros(shape), torch.full(shape, torch.nan)]
    assert not any(assess_order(weight).is_conclusive for weight in weights)


def test_no_stock_file_is_in_doubt(shared):
    cases = ("act_gelu", "act_utils_silu", "bare_model", "midrun_focus", "nan", "prune_mask", "seg", "tiny")
    names = ("v1.0", "v2.0", "v3.1", "v4.0", "v5.0_fused", "v5.0_p6", "v5.0_transformer", material.MIDRUN)
    paths = [*map(shared, names), *(material.SHARED / "cases" / f"{name}.pt" for name in cases)]
    assert [path.name for path in paths if find_focus_order_problem(yolosurgery.load(path).weights.predicting)] == []


@pytest.mark.parametrize(
    "options",
    [{}, {"stem": "conv7"}, {"stem": "conv2-3"}, {"target": "v7.0"}, {"target": "ultralytics"}],
    ids=str,
)
def test_what_relies_on_the_order_is_refused(trained_as, saved, converted, options):
    with pytest.raises(RequestError, match=r"35% smoother in the order \(0,0\), \(0,1\), \(1,0\), \(1,1\).*repo="):
        converted(saved(trained_as(ROWS_FIRST)), **options)


def test_other_rewrites_are_not_refused(trained_as, saved, convert):
    _, report = convert(saved(trained_as(ROWS_FIRST)), spp="sppf", stem="focus", strip=True)
    assert [change.option for change in report.changes] == ["--spp sppf"]


def test_a_loaded_model_runs_our_focus_and_so_is_refused_too(trained_as):
    model = trained_as(ROWS_FIRST)
    with pytest.raises(RequestError, match="repo="):
        yolosurgery.rewrite(model, stem="conv")
    assert type(model.model[0]).__name__ == "Focus"


@pytest.mark.parametrize(
    ("order", "status", "remedy"),
    [(ROWS_FIRST, "no", "--stem conv --repo"), (STOCK_ORDER, "applies", "--stem conv")],
    ids=["rows first", "stock"],
)
def test_inspect_reports_another_order(trained_as, saved, order, status, remedy):
    report = yolosurgery.inspect(saved(trained_as(order)))
    assert report.rewrites[0].status == status
    assert report.deployment[0].remedy == remedy
    assert any("another order" in note for note in report.notes) == (order != STOCK_ORDER)


def test_a_deep_focus_is_assessed_too(sample):
    model = tiny.model([-1, 1, "Conv", [16, 3, 2]], {1: [-1, 1, "Focus", [16, 3]]})
    assert find_focus_order_problem(Network(model)) is None
    weight = tiny.restacked(stem_of(sample("crops_n")), ROWS_FIRST).unflatten(1, (4, 3))
    model.model[1].conv.conv.weight.data = weight.repeat(1, 1, 6, 1, 1)[:, :, :16].flatten(1, 2)
    assert "Focus of layer 1 seems to come from a fork" in find_focus_order_problem(Network(model))


SIGNS = {
    "the Attention of layer 4": lambda model: tiny.make_foreign(model.model[4], "Attention"),
    "root class my.Net": lambda model: tiny.make_foreign(model, "Net", "my"),
    "holds `from_to_map`": lambda model: setattr(model, "from_to_map", {}),
    "yaml has `nkpt`": lambda model: model.yaml.update(nkpt=17),
    "names SPD": lambda model: model.yaml.update(head=[[-1, 1, "SPD", []]]),
    "more arguments": lambda model: model.yaml.update(head=[[-1, 1, "Focus", [16, 3, 1, None, 1, True, "rows"]]]),
}


@pytest.mark.parametrize("sign", SIGNS)
def test_signs_of_a_fork_count_only_where_the_weights_are_inconclusive(trained_as, sign):
    untrained = tiny.model()
    trained = trained_as(STOCK_ORDER)
    for model in (untrained, trained):
        SIGNS[sign](model)
    assert sign in find_focus_order_problem(Network(untrained))
    assert find_focus_order_problem(Network(trained)) is None


def test_code_that_did_not_train_the_weights_is_refused(shared, converted, tmp_path):
    live = forks.of_trained(shared("crops_n"))
    weight = live.model[0].conv.conv.weight
    weight.data = ROWS_FIRST.space_to_depth(forks.ORDER.depth_to_space(weight.data))
    with pytest.raises(RequestError, match=re.escape(f"trained in {ROWS_FIRST}. Name the code that trained them")):
        converted(forks.save(live, tmp_path / "old.pt"), repo=forks.FOLDER)
