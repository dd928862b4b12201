"""The non-public API that we use in ultralytics. A failure here means that a new version has changed it."""

import numpy as np
import torch

from yolosurgery.backends import ultralytics_tools as tools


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
