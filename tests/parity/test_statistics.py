"""The statistics and error measures, on synthetic predictions whose errors are known."""

import math
from dataclasses import replace

import pytest
import torch

from tests import synthetic
from tests.synthetic import prediction, shift
from yolosurgery.parity.metrics.black_box_stats import ConfidentBoxStats, OutlierImages
from yolosurgery.parity.metrics.detections import pair_predictions
from yolosurgery.parity.metrics.errors import FP32, ErrorAccumulator
from yolosurgery.parity.metrics.statistics import CandidateStatistics
from yolosurgery.parity.tolerances import PROFILES
from yolosurgery.results import DetectionCounts

INPUTS = [synthetic.logits_of(synthetic.images(seed)) for seed in range(16)]
LIMITS = PROFILES["fp16"].stat_limits


def statistics_of(predict_b):
    """Return each statistic by its name and aspect. `predict_b` makes B's prediction from A's logits."""
    statistics = CandidateStatistics(1e-6, synthetic.NAMES)
    for logits in INPUTS:
        statistics.add(prediction(logits), predict_b(logits))
    return {(each.name, each.aspect): each for each in statistics.report(LIMITS, "model")}


def with_boxes(logits, scale=1.0, offset=0.0):
    exact = prediction(logits)
    return replace(exact, boxes=exact.boxes * torch.tensor(scale) + torch.tensor(offset))


def failing(statistics):
    return {key for key, statistic in statistics.items() if not statistic.passed}


def test_equal_predictions_have_no_error():
    assert max(abs(statistic.value) for statistic in statistics_of(prediction).values()) < 1e-6


def test_noise_is_measured_and_brings_no_bias():
    seeds = iter(range(len(INPUTS)))
    found = statistics_of(lambda logits: prediction(logits + synthetic.noise(logits, 0.03, next(seeds))))
    assert found["objectness", "noise"].value == pytest.approx(0.03, rel=0.1)
    assert abs(found["objectness", "bias"].value) < 0.003
    assert failing(found) <= {("box sizes", "noise")}


def test_a_shift_in_logits_is_a_bias_of_that_size_in_that_class():
    found = statistics_of(lambda logits: prediction(shift(6, -0.2)(logits)))
    assert found["class scores", "bias"].value == pytest.approx(-0.2, rel=0.03)
    assert found["class scores", "bias"].where == "'dog'"
    assert failing(found) == {("class scores", "bias"), ("class scores", "local bias")}


def test_wider_boxes_are_a_bias_in_log_size():
    bias = statistics_of(lambda logits: with_boxes(logits, scale=[1, 1, 1.04, 1]))["box sizes", "bias"]
    assert bias.value == pytest.approx(math.log(1.04), rel=0.1)
    assert bias.where == "width"


def test_a_fault_in_one_anchor_is_located():
    last_anchor = (torch.arange(160) >= 144)[:, None]
    found = statistics_of(lambda logits: prediction(torch.where(last_anchor, shift(4, 0.1)(logits), logits)))
    assert failing(found) == {("objectness", "local bias")}
    assert found["objectness", "local bias"].where == "stride 16, anchor 1"


def test_centres_that_spread_less_change_the_scale_and_not_the_mean():
    found = statistics_of(lambda logits: prediction(logits * torch.tensor([0.9] + [1] * 7)))
    assert failing(found) == {("box centres", "scale")}
    assert found["box centres", "scale"].value < 0


def test_swapped_classes_are_a_mix_up():
    mix_up = statistics_of(lambda logits: prediction(logits[..., [0, 1, 2, 3, 4, 5, 7, 6]]))["class scores", "mix-up"]
    assert not mix_up.passed
    assert mix_up.where in ("'dog' for 'bird'", "'bird' for 'dog'")


def test_the_worst_error_is_kept_across_inputs():
    errors = ErrorAccumulator()
    errors.add(prediction(INPUTS[0]), with_boxes(INPUTS[0], offset=[2, 0, 0, 0]))
    errors.add(prediction(INPUTS[1]), prediction(INPUTS[1]))
    boxes = errors.measures(FP32)[0]
    assert (boxes.name, boxes.worst, boxes.mean) == ("boxes", pytest.approx(2, rel=1e-4), pytest.approx(0.25, rel=1e-4))


@pytest.mark.parametrize("boxes", [torch.full((1, 160, 4), math.nan), torch.zeros(1, 159, 4), None], ids=type)
def test_nan_and_a_missing_or_misshapen_output_are_infinitely_wrong(boxes):
    errors = ErrorAccumulator()
    errors.add(prediction(INPUTS[0]), replace(prediction(INPUTS[0]), boxes=boxes))
    assert errors.measures(FP32)[0].worst == math.inf


def test_confident_boxes_need_several_images_and_then_show_a_small_bias():
    statistics = ConfidentBoxStats()
    has_enough = []
    for logits in INPUTS[:6]:
        statistics.add(prediction(logits), with_boxes(logits, scale=[1, 1, 1, 1.03]))
        has_enough.append(statistics.has_enough)
    assert has_enough == [False] * 5 + [True]
    assert {(each.name, each.where) for each in statistics.report() if not each.passed} == {("box sizes", "height")}


def test_an_image_with_another_images_output_is_an_outlier():
    outliers = OutlierImages()
    for number, logits in enumerate(INPUTS):
        returned = INPUTS[0] if number == 5 else logits + synthetic.noise(logits, 0.05, number)
        outliers.add(f"{number}.jpg", prediction(logits), prediction(returned), detections_changed=True)
    assert outliers.names() == ["5.jpg"]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.9, 0.0], DetectionCounts(matched=1)),
        ([0.0, 0.0], DetectionCounts(lost=1)),
        ([0.0, 0.9], DetectionCounts(relabelled=1)),
    ],
)
def test_detections_are_paired(scores, expected):
    def one_box(class_scores):
        return synthetic.Prediction(boxes=torch.tensor([[[20.0, 20, 10, 10]]]), classes=torch.tensor([[class_scores]]))

    assert pair_predictions(one_box([0.9, 0.0]), one_box(scores), 0.05).counts == expected
