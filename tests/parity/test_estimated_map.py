"""The drop in mAP that is estimated with no labels."""

import pytest
import torch

import yolosurgery
from tests import material
from yolosurgery.backends.image_size import deployed_format
from yolosurgery.backends.open_model import open_runner
from yolosurgery.data.dataset import Dataset
from yolosurgery.parity.metrics.estimated_map import PseudoLabels
from yolosurgery.recovery.scoring import load_photos, make_scorer


def detections(seed, jitter):
    """A cat and a dog in each of 40 images, with their boxes moved at random."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.tensor([[0.1, 0.1, 0.4, 0.4, 0.9, 0], [0.5, 0.5, 0.9, 0.9, 0.8, 1]])
    noise = torch.nn.functional.pad(jitter * torch.randn(40, 2, 4, generator=generator), (0, 2))
    return list(rows + noise)


def with_a_bird(images, score, shift=0):
    """The same detections, and one of a third class in the first image."""
    bird = torch.tensor([[0.6 + shift, 0.1, 0.9 + shift, 0.4, score, 2]])
    return [torch.cat([images[0], bird]), *images[1:]]


def drops(candidate, is_resized=True):
    """The estimates for the original at another size, or else for other weights at the same size."""
    labels = PseudoLabels(detections(0, 0.01), ["cat", "dog"])
    baseline, scores = labels.score(detections(1, 0.01)), labels.score(candidate)
    overall, classes = labels.compare(baseline, scores if is_resized else baseline, scores)
    return [-entry.map50_95.difference for entry in (overall, *classes)]


def test_other_boxes_that_are_as_good_lose_nothing():
    assert drops(detections(1, 0.01)) == [0, 0, 0]
    assert drops(detections(2, 0.01))[0] < 0.01


def test_worse_boxes_lose():
    assert 0.03 < drops(detections(2, 0.02))[0] < drops(detections(2, 0.04))[0]


def test_scores_that_all_fall_alike_cost_little_after_a_change_of_weights():
    lowered = [rows * torch.tensor([1, 1, 1, 1, 0.96, 1]) for rows in detections(1, 0.01)]
    assert drops(lowered, is_resized=False)[0] < 0.02 < drops(lowered)[0]


def test_higher_scores_are_a_gain_only_at_another_size():
    raised = [rows * torch.tensor([1, 1, 1, 1, 1.05, 1]) for rows in detections(1, 0.01)]
    assert drops(raised)[0] < -0.02
    assert drops(raised, is_resized=False)[0] == pytest.approx(0, abs=1e-6)


def test_the_gain_from_confidence_is_what_higher_scores_take_off_the_drop():
    worse = detections(2, 0.02)
    raised = [rows * torch.tensor([1, 1, 1, 1, 1.05, 1]) for rows in worse]
    labels = PseudoLabels(detections(0, 0.01), ["cat", "dog"])
    baseline = labels.score(detections(1, 0.01))
    assert labels.gain_from_confidence(baseline, labels.score(worse)) == 0
    gain = labels.gain_from_confidence(baseline, labels.score(raised))
    assert gain == pytest.approx(drops(worse)[0] - drops(raised)[0])


def test_a_few_doubtful_detections_are_no_gain():
    labels = PseudoLabels(with_a_bird(detections(0, 0.01), 0.4), ["cat", "dog", "bird"])
    before, after = (labels.score(with_a_bird(detections(1, 0.01), score)) for score in (0.2, 0.4))
    assert labels.gain_from_confidence(before, after) < 0.002


@pytest.mark.parametrize("is_resized", [True, False])
def test_a_lost_class_shows_as_that_class(is_resized):
    _, cat, dog = drops([rows[:1] for rows in detections(1, 0.01)], is_resized)
    assert cat == 0
    assert dog > 0.3


def test_a_rare_class_barely_moves_the_mean_but_shows_as_that_class():
    labels = PseudoLabels(with_a_bird(detections(0, 0.01), 0.9), ["cat", "dog", "bird"])
    before, after = (labels.score(with_a_bird(detections(1, 0.01), 0.9, shift)) for shift in (0, 0.03))
    overall, (*_, bird) = labels.compare(before, before, after)
    assert -bird.map50_95.difference > 0.2
    assert 0 < -overall.map50_95.difference < 0.03


def test_no_detections_at_all():
    assert min(drops([torch.zeros(0, 6)] * 40)) > 0.3


def test_it_follows_the_real_map(shared, tmp_path):
    dataset = Dataset.read(material.SHARED / "crops" / "data.yaml")
    original = open_runner(shared("crops_n"))
    size = (320, 320)
    photos, _ = load_photos(dataset.images[::2], dataset, deployed_format([original.metadata], size), lambda *_: None)
    photos_to_learn = sorted((material.SHARED / "crops" / "train" / "images").iterdir())[::50]
    change = {"act": "relu", "layers": [1, 2, 3, 4, 5, 6, 13, 17, 20], "recover": photos_to_learn, "steps": 0}
    yolosurgery.convert(shared("crops_n"), tmp_path / "relu.pt", **change)
    candidates = [(original, 256), (original, 128), (open_runner(tmp_path / "relu.pt"), 320)]
    figures = []
    for labels in (dataset, None):
        scorer = make_scorer(photos, original, size, None, lambda: None, labels)
        scorer.start(original)
        figures.append([-scorer.compare(model, (side, side)).overall.map50_95.difference for model, side in candidates])
    (mild, severe, refitted), (mild_estimate, severe_estimate, refitted_estimate) = figures
    assert refitted_estimate == pytest.approx(refitted, abs=0.02)
    assert refitted_estimate > 0.75 * refitted, "a refit must not look better than a smaller size that loses less"
    assert mild_estimate == pytest.approx(mild, abs=0.02)
    assert severe_estimate == pytest.approx(severe, rel=0.35)


def test_it_sees_a_real_gain_at_a_smaller_size(shared):
    """At 448 px, the objects are larger than those that this model learned from."""
    dataset = Dataset.read(material.SHARED / "crops" / "data.yaml")
    original = open_runner(shared("crops_n"))
    size = (448, 448)
    photos, _ = load_photos(dataset.images[::3], dataset, deployed_format([original.metadata], size), lambda *_: None)
    gains = []
    for labels in (dataset, None):
        scorer = make_scorer(photos, original, size, None, lambda: None, labels)
        scorer.start(original)
        gains.append(scorer.compare_resized(original, (320, 320)).overall.map50_95.difference)
    real, estimated = gains
    assert real > 0.04
    assert estimated == pytest.approx(real, abs=0.02)
    assert scorer.gain_from_confidence((320, 320)) > estimated


def test_a_gray_export_at_another_size_loses_only_what_that_size_costs(shared, tmp_path):
    original = open_runner(shared("crops_n"))
    size = (192, 192)
    paths = sorted((material.SHARED / "crops" / "valid" / "images").iterdir())[::12]
    photos, _ = load_photos(paths, None, deployed_format([original.metadata], size), lambda *_: None)
    for side in (192, 160):
        yolosurgery.export(shared("crops_n"), tmp_path / f"{side}.onnx", imgsz=side, input="gray")
    scorer = make_scorer(photos, original, size, None, lambda: None, None)
    scorer.start(open_runner(tmp_path / "192.onnx"))
    exported = scorer.compare(open_runner(tmp_path / "160.onnx"), (160, 160)).overall.map50_95
    assert exported.b == pytest.approx(scorer.compare_resized(original, (160, 160)).overall.map50_95.b, abs=0.002)
