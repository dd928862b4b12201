"""Our NMS, against that of ultralytics."""

import subprocess
import sys

import pytest
import torch
from ultralytics.utils import nms as theirs

from yolosurgery.backends.nms import non_max_suppression
from yolosurgery.parity.decoding.prediction import Prediction


@pytest.mark.parametrize(("multi_label", "agnostic"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("classes", [1, 20])  # 20 give more candidates than either takes
def test_it_keeps_what_ultralytics_keeps(multi_label, agnostic, classes):
    generator = torch.Generator().manual_seed(0)
    boxes = torch.rand(2000, 4, generator=generator).double() * torch.tensor([100, 100, 30, 30]) + 30
    scores = torch.rand(2000, classes, generator=generator).double()
    options = {"multi_label": multi_label, "agnostic": agnostic, "max_time_img": 1e9, "return_idxs": True}
    (expected,), (expected_rows,) = theirs.non_max_suppression(
        torch.cat([boxes, scores], 1).T[None], 0.1, 0.3, **options
    )
    found, rows = non_max_suppression(boxes, scores, 0.1, 0.3, multi_label, agnostic=agnostic)
    assert len(found) > 10
    assert torch.allclose(found, expected.double())
    assert rows.tolist() == expected_rows.flatten().tolist()


@pytest.mark.slow
def test_it_does_not_import_torchvision_nor_hinder_a_later_import():
    code = """
import sys, torch
from yolosurgery.backends.nms import non_max_suppression
assert len(non_max_suppression(torch.ones(2, 4), torch.ones(2, 1), 0.5, 0.5, False)[0]) == 1
assert "torchvision" not in sys.modules
import torchvision
assert len(torchvision.ops.nms(torch.tensor([[0.0, 0, 1, 1]] * 2), torch.ones(2), 0.5)) == 1
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("side", [100, 2000])
def test_nms_on_the_best_candidates_equals_nms_on_all(multi_label, side):
    generator = torch.Generator().manual_seed(0)
    boxes = torch.rand(1, 3000, 4, generator=generator) * torch.tensor([side, side, 30, 30]) + 30
    class_scores = torch.rand(1, 3000, 3, generator=generator)
    objectness = torch.rand(1, 3000, 1, generator=generator)
    prediction = Prediction(boxes, class_scores, objectness)
    expected = non_max_suppression(boxes[0], prediction.confidences[0], 0.1, 0.3, multi_label)
    assert all(map(torch.equal, prediction.run_nms(0.1, 0.3, multi_label), expected))


def test_it_says_which_rows_it_kept():
    boxes = torch.tensor([[50.0 + 100 * (n // 2), 50, 40, 40] for n in range(6)])
    scores = torch.tensor([[0.3], [0.9], [0.8], [0.4], [0.1], [0.7]])
    _, rows = non_max_suppression(boxes, scores, 0.25, 0.5, False)
    assert rows.tolist() == [1, 2, 5]
