"""Bias correction removes the mean error that rounded weights give a convolution's output."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests import graphs
from yolosurgery.backends.onnx_runtime import PORTABLE_INT8_SETTINGS, open_session
from yolosurgery.deploy import onnx_quantiser
from yolosurgery.deploy.bias_correction import correct_bias
from yolosurgery.deploy.constant_folding import fold_constants


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_the_mean_output_is_that_of_the_exact_weights(groups):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(8, 4 // groups, 3, 3, generator=generator)
    rounded = weight.round()
    means = torch.tensor([1.0, -2.0, 0.5, 3.0])
    image = means.view(1, 4, 1, 1).expand(1, 4, 3, 3)
    bias = correct_bias(np.ones(8, np.float32), (rounded - weight).numpy(), means.numpy())
    corrected = functional.conv2d(image, rounded, torch.from_numpy(bias), groups=groups)
    torch.testing.assert_close(corrected, functional.conv2d(image, weight, torch.ones(8), groups=groups))


def test_we_predict_onnx_runtimes_own_rounding(monkeypatch):
    """One large weight makes all the others round to zero, which only the bias can make up for."""
    first = nn.Conv2d(32, 1, 1).requires_grad_(False)
    first.weight.fill_(0.007)[0, 0] = 1
    first.bias.zero_()
    last = nn.Conv2d(1, 1, 1).requires_grad_(False)
    last.weight.fill_(1)
    image = torch.rand(1, 32, 8, 8, generator=torch.Generator().manual_seed(0))
    model = graphs.traced(lambda x: last(first(x)), [image], ["images"])
    fold_constants(model)

    def mean_error():
        quantised = onnx_quantiser.Quantiser(model, [image.numpy()], image.numpy()).quantise(lambda layer: True)
        session = open_session(quantised, threads=1, settings=PORTABLE_INT8_SETTINGS)
        return abs((session.run(None, {"images": image.numpy()})[0] - last(first(image)).numpy()).mean())

    assert mean_error() < 0.005
    monkeypatch.setattr(onnx_quantiser, "correct_bias", lambda bias, *_: bias)
    assert mean_error() > 0.1
