"""A lossy result is held against the original, in all that the rewrite does not say it changes."""

from dataclasses import replace

import pytest
import torch

from yolosurgery import ParityError
from yolosurgery.graph import splice
from yolosurgery.rewrites import activation, c3_fresh, table

ACT = {"act": "relu", "allow_lossy": True}
FRESH = {"c3": "full-fresh", "allow_lossy": True}


@pytest.mark.parametrize("beside", [{}, {"stem": "focus"}], ids=str)
def test_a_new_activation_that_spoils_a_weight(shared, converted, monkeypatch, beside):
    def spoiled(site, request):
        def build(make):
            (layer,) = edit.build(make)
            layer.bn.bias = torch.nn.Parameter(layer.bn.bias + 0.01)
            return [layer]

        edit = activation.plan(site, request)
        return replace(edit, build=build) if site.index == 5 else edit

    monkeypatch.setattr(table, "REWRITES", [replace(table.REWRITES[0], plan=spoiled), *table.REWRITES[1:]])
    with pytest.raises(ParityError, match=r"Layer 5 \(Conv\) of the model has other weights"):
        converted(shared("crops_n"), **ACT, **beside)


def test_fresh_blocks_that_are_wired_wrongly(shared, converted, monkeypatch):
    rewired = splice._renumber_from_field
    monkeypatch.setattr(
        splice, "_renumber_from_field", lambda raw, *rest: rewired([-1, 5] if raw == [-1, 6] else raw, *rest)
    )
    with pytest.raises(ParityError, match=r"Layer 12 \(Concat\) of the model reads from other layers"):
        converted(shared("crops_n"), **FRESH)


def test_fresh_blocks_that_give_nothing_usable(small, converted, monkeypatch):
    def broken(*arguments):
        block = fresh(*arguments)
        block.cv1.bn.running_var -= 2
        return block

    fresh = c3_fresh._build_bottleneck
    monkeypatch.setattr(c3_fresh, "_build_bottleneck", broken)
    with pytest.raises(ParityError, match="NaN|finite"):
        converted(small, **FRESH)


def test_no_agreement_is_claimed_where_none_was_measured(small, convert):
    _, report = convert(small, **ACT)
    assert report.parity.outputs == []
    assert not report.parity.whole_model
    assert report.lossy_difference[0].worst > 0.1
