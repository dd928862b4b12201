"""The agreement is whole for the same model, and falls with each kind of difference."""

import pytest
import torch

import yolosurgery
from tests import material, tiny
from yolosurgery.backends.torch_runner import TorchRunner
from yolosurgery.data.images import InputFormat
from yolosurgery.model.copies import trainable_copy
from yolosurgery.model.network import Network
from yolosurgery.parity.metrics.agreement import AgreementMetric
from yolosurgery.recovery.data_split import HeldOut


def score(model, change, paths, size):
    other = trainable_copy(model).eval()
    with torch.no_grad():
        change(other.model[-1])
    original, new = (TorchRunner.named("", Network(side)) for side in (model, other))
    return AgreementMetric(original, HeldOut(paths, InputFormat((size, size), 3, 32, False)), None).score(new, None)


def biases(columns, by):
    return lambda head: [conv.bias.view(head.na, -1)[:, columns].add_(by) for conv in head.m]


@pytest.mark.parametrize(
    ("change", "low", "high"),
    [
        (lambda head: None, 0.99999, 1.00001),
        (lambda head: head.anchors.mul_(1.1), 0.78, 0.85),  # an IoU of 1 / 1.21
        (biases(4, -1), 0.6, 0.92),
        (biases(4, 30), 0, 0.2),
        (biases(5, 30), 0, 0.4),
        (biases(0, float("nan")), 0, 0),
    ],
    ids=["same", "larger boxes", "lower scores", "boxes everywhere", "one class for all", "NaN"],
)
def test_on_a_trained_detector(shared, change, low, high):
    paths = sorted((material.SHARED / "crops" / "valid" / "images").iterdir())[::45]
    assert low <= score(yolosurgery.load(shared("crops_n")).model, change, paths, 320) <= high


def test_a_classifier_that_always_gives_the_usual_answer_scores_badly(shared, photos):
    def constant(answer):
        return lambda head: (head.linear.weight.zero_(), head.linear.bias.zero_()[answer].fill_(0.1))

    model = yolosurgery.load(shared(material.CLASSIFIER)).model
    paths = sorted(photos.iterdir())
    assert score(model, lambda head: None, paths, 64) == pytest.approx(1)
    assert max(score(model, constant(answer), paths, 64) for answer in range(len(model.names))) < 0.45


def test_masks_count(photos):
    model = tiny.model(replace={9: [[8, 5], 1, "Segment", ["nc", "anchors", 8, 16]]})
    paths = sorted(photos.iterdir())[:2]
    assert score(model, lambda head: None, paths, 64) == pytest.approx(1)
    assert score(model, lambda head: head.proto.cv3.conv.weight.neg_(), paths, 64) < 0.8
