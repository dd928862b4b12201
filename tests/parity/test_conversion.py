"""Each fault that the conversion's check exists to catch, planted in a rewrite."""

import pytest
import torch

import yolosurgery
from tests import material, tiny
from tests.faults import plant_in_stem, swap_phases
from yolosurgery import ParityError
from yolosurgery.graph import splice
from yolosurgery.rewrites import spp


def shift_padding(layer):
    layer.conv.weight.copy_(layer.conv.weight.roll(1, 3))


FAULTS = {
    "swapped phases": swap_phases,
    "transposed kernel": lambda layer: layer.conv.weight.copy_(layer.conv.weight.transpose(2, 3).clone()),
    "shifted kernel": shift_padding,
    "wrong padding": lambda layer: setattr(layer.conv, "padding", (3, 3)),
    "wrong eps": lambda layer: setattr(layer.bn, "eps", 1e-5),
    "NaN": lambda layer: layer.conv.weight[0, 0, 0, 0].fill_(torch.nan),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_and_writes_nothing(sample, cli, tmp_path, monkeypatch, fault):
    plant_in_stem(monkeypatch, FAULTS[fault])
    result = cli("convert", sample(material.YOLOV5S), tmp_path / "new.pt")
    assert result.exit_code == 1, result.output
    assert "FAIL" in result.stdout
    assert "layer 0 (Focus)" in result.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", ["swapped phases", "wrong eps"])
@pytest.mark.parametrize("name", ["v5.0_p6", material.MIDRUN])
def test_faults_are_caught_in_noisy_and_in_dead_models(sample, converted, monkeypatch, name, fault):
    plant_in_stem(monkeypatch, FAULTS[fault])
    with pytest.raises(ParityError, match=r"layer 0 \(Focus\)"):
        converted(sample(name))


def test_a_fault_in_the_ema_alone(saved, converted, monkeypatch):
    plant_in_stem(monkeypatch, swap_phases, only_call=2)
    with pytest.raises(ParityError, match="first layer of the EMA"):
        converted(saved(tiny.model(), ema=tiny.model(seed=1)))


def test_a_wrong_window_larger_than_the_feature_map(small, converted, monkeypatch):
    monkeypatch.setattr(spp, "make_max_pool", lambda size: torch.nn.MaxPool2d(size + 2, 1, size // 2 + 1))
    with pytest.raises(ParityError, match=r"layer 5 \(SPP\)"):
        converted(small, spp="sppf")


@pytest.mark.parametrize("is_fork", [False, True])
def test_wrong_renumbering(saved, converted, monkeypatch, is_fork):
    model = tiny.model()
    if is_fork:
        tiny.make_foreign(model.model[4], "Mystery")
    rewired = splice._renumber_from_field
    monkeypatch.setattr(
        splice, "_renumber_from_field", lambda raw, *rest: raw if raw == [-1, 3] else rewired(raw, *rest)
    )
    with pytest.raises(ParityError, match=r"layer 7 \(Concat\)"):
        converted(saved(model), c3="full", layers=[3])


def test_nan_in_the_original_is_bad_input(saved, converted):
    model = tiny.model()
    model.model[4].conv.weight.data[0] = torch.nan
    with pytest.raises(yolosurgery.InputError, match="model.4.conv.weight holds NaN or infinity"):
        converted(saved(model))


def test_a_block_that_ignores_its_input_is_no_pass(saved, converted):
    model = tiny.model()
    model.model[0].conv.bn.weight.data.zero_()
    with pytest.raises(ParityError, match="proves nothing"):
        converted(saved(model))


def test_a_dead_output_is_not_counted_as_evidence(shared, convert):
    _, report = convert(shared(material.MIDRUN))
    assert report.passed
    assert not report.parity.whole_model
    assert {measure.subject for measure in report.parity.outputs} == {"model", "EMA"}


def test_a_model_that_amplifies_rounding_is_measured_in_fp64(shared, tmp_path):
    parity = yolosurgery.convert(shared("v5.0_p6"), tmp_path / "new.pt").parity
    assert parity.precision == "fp64"
    assert [measure.tolerance for measure in parity.outputs] == [0.05, 1e-4]
