"""Who is blamed when running a model raises an error."""

import pytest
import torch

import yolosurgery
from tests import tiny
from yolosurgery import InputError
from yolosurgery.nn import convs


def test_a_bug_of_ours_is_not_blamed_on_the_model(small, cli, monkeypatch, tmp_path):
    # Both commands are imported now, so that no module keeps the injected value.
    verify = yolosurgery.verify
    _ = yolosurgery.convert
    monkeypatch.setattr(convs.Focus, "order", None)
    with pytest.raises(AttributeError):
        verify(small, small)
    result = cli("convert", small, tmp_path / "new.pt", "--spp", "sppf")
    assert result.exit_code == 3
    assert "a bug in yolosurgery" in result.stderr


def test_an_error_in_the_models_code_is_an_input_error():
    class Broken(torch.nn.Module):
        def forward(self, x):
            return x + None

    model = tiny.model([-1, 1, "Conv", [16, 6, 2, 2]])
    broken = Broken()
    broken.i = 6
    broken.f = -1
    model.model[6] = broken
    with pytest.raises(InputError, match="cannot be run at"):
        yolosurgery.verify(model, tiny.model(), imgsz=64)
