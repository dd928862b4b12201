"""What we take from ultralytics that is no public API. A failure here means that a new version has changed it."""

import pytest
import torch

from yolosurgery.backends import ultralytics_tools as tools
from yolosurgery.parity.decoding.prediction import Prediction


def test_its_validator_matches_detections_with_nothing_but_the_thresholds():
    labels = torch.tensor([[0.0, 0, 0, 100, 100]])
    detections = torch.tensor([[0.0, 0, 100, 72, 0.9, 0], [0, 0, 100, 100, 0.8, 1]])
    assert tools.correct_detections(detections, labels).sum(1).tolist() == [5, 0]  # IoU 0.72; another class


def test_its_sixth_result_is_the_average_precision():
    correct = torch.tensor([[True] * 5 + [False] * 5]).numpy()
    found = tools.average_precision(correct, *(torch.tensor([value]).numpy() for value in (0.9, 0, 0)))
    assert found.round(1).tolist() == [[1] * 5 + [0] * 5]


@pytest.mark.parametrize("every_label", [False, True])
@pytest.mark.parametrize("side", [100, 2000])
def test_the_best_rows_give_what_all_would(every_label, side):
    generator = torch.Generator().manual_seed(0)
    boxes = torch.rand(1, 3000, 4, generator=generator) * torch.tensor([side, side, 30, 30]) + 30
    prediction = Prediction(boxes, *(torch.rand(1, 3000, n, generator=generator) for n in (3, 1)))
    expected = tools.suppress(boxes[0], prediction.confidences[0], 0.1, 0.3, every_label)
    assert all(map(torch.equal, prediction.detections(0.1, 0.3, every_label), expected))


def test_its_nms_says_which_rows_it_kept_even_of_six():
    boxes = torch.tensor([[50.0 + 100 * (n // 2), 50, 40, 40] for n in range(6)])
    _, rows = tools.suppress(boxes, torch.tensor([[0.3], [0.9], [0.8], [0.4], [0.1], [0.7]]), 0.25, 0.5, False)
    assert rows.tolist() == [1, 2, 5]
