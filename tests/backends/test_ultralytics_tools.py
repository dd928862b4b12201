"""The non-public API that we use in ultralytics. A failure here means that a new version has changed it."""

import numpy as np
import pytest
import torch

from yolosurgery.backends import ultralytics_tools as tools
from yolosurgery.parity.decoding.prediction import Prediction


def test_its_validator_matches_detections_with_nothing_but_the_thresholds():
    labels = torch.tensor([[0.0, 0, 0, 100, 100]])
    detections = torch.tensor([[0.0, 0, 100, 72, 0.9, 0], [0, 0, 100, 100, 0.8, 1]])
    assert tools.find_true_positives(detections, labels).sum(1).tolist() == [5, 0]  # IoU 0.72; another class


def test_its_sixth_result_is_the_average_precision():
    correct = np.array([[True] * 5 + [False] * 5])
    scores = np.array([0.9], np.float32)
    classes = np.array([0])
    found = tools.average_precision(correct, scores, classes, classes)
    assert found.round(1).tolist() == [[1] * 5 + [0] * 5]


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("side", [100, 2000])
def test_nms_on_the_best_candidates_equals_nms_on_all(multi_label, side):
    generator = torch.Generator().manual_seed(0)
    boxes = torch.rand(1, 3000, 4, generator=generator) * torch.tensor([side, side, 30, 30]) + 30
    class_scores = torch.rand(1, 3000, 3, generator=generator)
    objectness = torch.rand(1, 3000, 1, generator=generator)
    prediction = Prediction(boxes, class_scores, objectness)
    expected = tools.non_max_suppression(boxes[0], prediction.confidences[0], 0.1, 0.3, multi_label)
    assert all(map(torch.equal, prediction.run_nms(0.1, 0.3, multi_label), expected))


def test_its_nms_says_which_rows_it_kept_even_of_six():
    boxes = torch.tensor([[50.0 + 100 * (n // 2), 50, 40, 40] for n in range(6)])
    scores = torch.tensor([[0.3], [0.9], [0.8], [0.4], [0.1], [0.7]])
    _, rows = tools.non_max_suppression(boxes, scores, 0.25, 0.5, False)
    assert rows.tolist() == [1, 2, 5]
