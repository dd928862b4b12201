"""Copies of a model for running and for training."""

import numpy as np
import torch

import yolosurgery
from yolosurgery.checkpoint.equality import find_first_difference
from yolosurgery.data import probes
from yolosurgery.model.copies import trainable_copy


def test_a_trainable_copy_learns_as_stock_does_and_leaves_the_original_alone(shared, yolov5):
    path = shared("crops_n")
    images = probes.make_probe_batches(3, 32)[0]
    original = yolosurgery.load(path).model
    copy = trainable_copy(original)
    raw_maps = copy(images)[-1]
    sum(level.sigmoid().mean() for level in raw_maps).backward()

    expected = yolov5().gradients(path, images.numpy())
    for name, parameter in copy.named_parameters():
        error = np.abs(parameter.grad.numpy() - expected[name]).max()
        assert error <= 1e-3 * np.abs(expected[name]).max() + 1e-8, name

    torch.optim.SGD(copy.parameters(), 0.1).step()
    assert find_first_difference(original, yolosurgery.load(path).model) is None
    assert not torch.equal(copy.model[0].bn.running_mean.half(), original.model[0].bn.running_mean)
