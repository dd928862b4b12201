import json

import numpy as np
import pytest
import torch

import yolosurgery
from tests import forks, material, tiny
from yolosurgery import OutputError, ParityError, RequestError
from yolosurgery.transfer import merged_model

IMAGES = tiny.images(size=(128, 192)).numpy()


@pytest.fixture
def both(tmp_path):
    """The path for the merged model."""
    return tmp_path / "both.pt"


def other(**settings):
    """Return a tiny model with other weights and other classes."""
    model = tiny.model(seed=1, **settings)
    model.names = ["wolf", "fox", "owl"]
    return model


def assert_has_the_rows_of(merged, source, classes):
    """The source's rows, of every level and anchor, are among the merged model's, with nothing in its other classes."""
    source_rows = material.our_outputs(source, IMAGES)[0][0][::-11]
    column_count = merged.shape[2]
    scores = np.zeros((len(source_rows), column_count - 5), np.float32)
    scores[:, classes] = source_rows[:, 5:]
    scale = torch.tensor([0.002] * 4 + [1.0] * (column_count - 4))  # boxes may differ by 0.05 px
    expected = torch.tensor(np.concatenate([source_rows[:, :5], scores], 1)) * scale
    found = torch.tensor(merged[0]) * scale
    assert torch.cdist(expected, found, torch.inf).amin(1).max() < 1e-4


@pytest.mark.parametrize(
    ("names", "version"),
    [
        ((material.YOLOV5N, "crops_n", "user_tiny_sign"), None),
        (("v5.0_p6", "crops_n"), "v6.0"),
        (("user_windows_n", "v4.0"), "v5.0"),
    ],
)
def test_stock_predicts_with_it_and_rebuilds_it(shared, converted, yolov5, both, names, version):
    report = yolosurgery.merge(*map(shared, names), both, target=version, shared_classes="join")
    left_out, (rebuilt,) = yolov5(version).rebuild(both, IMAGES)
    ((found,),) = yolov5(version).predict(both, [IMAGES])
    assert not left_out
    ((stored,),) = yolov5(version).predict(both, [IMAGES], "torch.load")
    # A class that was trained alone has a lower bias in the copy that train.py rebuilds.
    alone = [5 + source.classes[0] for source in report.sources if len(source.classes) == 1]
    material.assert_agree([np.delete(rebuilt, alone, 2)], [np.delete(stored, alone, 2)])
    for name, source in zip(names, report.sources, strict=True):
        assert_has_the_rows_of(found if version is None else stored, converted(shared(name)), source.classes)
        source_names = yolosurgery.load(shared(name)).weights.predicting.names
        assert [report.names[index].lower() for index in source.classes] == [name.lower() for name in source_names]


def test_other_activations_and_the_first_release(shared, yolov5, both):
    report = yolosurgery.merge(shared("v1.0"), other(), both)
    assert_has_the_rows_of(yolov5().predict(both, [IMAGES])[0][0], shared("v1.0"), report.sources[0].classes)
    assert any("LeakyReLU(0.1) and SiLU" in note for note in report.notes)


@pytest.mark.parametrize(
    ("choice", "names", "of_second"),
    [
        ("join", ["fox", "owl"], [1, 3, 4]),
        ("first", ["fox", "owl"], [None, 3, 4]),
        ("separate", ["Dog_2", "fox", "owl"], [3, 4, 5]),
    ],
)
def test_a_shared_class_needs_a_choice(saved, cli, both, choice, names, of_second):
    second = other()
    second.names[0] = "Dog"
    sources = saved(tiny.model()), saved(second)
    refusal = cli("merge", *sources, both)
    assert refusal.exit_code == 2
    assert "'dog'" in refusal.stderr
    assert not both.exists()
    report = yolosurgery.merge(*sources, both, shared_classes=choice)
    assert report.names == ["cat", "dog", "bird", *names]
    assert report.sources[1].classes == of_second
    rows = material.our_outputs(both, IMAGES)[0][0]
    is_from_second = rows[:, -1] > 1e-4
    assert (rows[is_from_second, 6].max() > 0.001) == (choice == "join"), (
        "whether the second model's anchors score 'dog'"
    )


def test_verify_takes_a_source_against_its_merge(saved, both):
    first = saved(tiny.model())
    second = saved(other())
    yolosurgery.merge(first, second, both)
    for source in (first, second):
        report = yolosurgery.verify(source, both, imgsz=64)
        assert report.passed
        assert "anchors in both" in str(report)
    damaged = yolosurgery.load(both).model
    damaged.model[-1].m[0].bias.data += 0.1
    assert not any(yolosurgery.verify(source, damaged, imgsz=64).passed for source in (first, second))


def test_identical_layers_are_shared(both):
    first = tiny.model()
    second = other()
    for index in range(6):
        second.model[index].load_state_dict(first.model[index].state_dict())
    report = yolosurgery.merge(first, second, both)
    assert report.names == ["cat", "dog", "bird", "wolf", "fox", "owl"]
    assert report.sources[1].shared_layers == list(range(8))
    assert report.saved.parameters == sum(parameter.numel() for parameter in first.model[:6].parameters())
    assert "saved by sharing" in str(report)
    assert len(first.model) == 10
    assert type(first.model[0]).__name__ == "Focus"

    second.model[2].bn.running_mean += 0.1  # as train.py's --freeze leaves it
    report = yolosurgery.merge([first, second], output=both, force=True)
    assert report.sources[1].shared_layers == [0, 1]
    assert "Layer 2–5 of live Model" in report.notes[0]


@pytest.fixture(scope="module")
def merged_file(tmp_path_factory):
    """The merge of two tiny models."""
    path = tmp_path_factory.mktemp("merged") / "both.pt"
    yolosurgery.merge(tiny.model(), other(), path)
    return path


@pytest.mark.parametrize(
    "options", [{"channels": 1}, {"strides": 16, "classes": "owl,cat"}, {"c3": "full", "stem": "focus"}]
)
@pytest.mark.slow
def test_a_merged_model_can_be_rewritten(merged_file, convert, options):
    _, report = convert(merged_file, **options)
    assert report.parity.whole_model
    assert report.changes


def test_a_merged_model_can_be_widened(merged_file, convert):
    _, report = convert(merged_file, cfg={**yolosurgery.load(merged_file).model.yaml, "width_multiple": 1.5})
    assert report.changes[0].exact


def test_a_merged_model_can_be_exported(merged_file, tmp_path):
    assert yolosurgery.export(merged_file, tmp_path / "both.onnx", imgsz=64, input="bgr", raw_heads=True).passed


def test_a_merged_model_can_be_merged_again(merged_file, converted, cli, both):
    renamed = converted(merged_file, rename_class={"cat": "lynx"})
    result = cli("merge", merged_file, renamed, both, "--shared-classes", "join", "--json")
    report = json.loads(result.stdout)
    assert report["saved"]["parameters"] > 0
    assert report["kind"] == "merge"


def test_a_live_fork_of_stock_blocks(yolov5, both):
    fork = forks.model("Plain", replace=forks.AS_STOCK)
    report = yolosurgery.merge(fork, other(), both)
    assert_has_the_rows_of(yolov5().predict(both, [IMAGES])[0][0], fork, [0, 1, 2])
    assert "yaml does not describe layers 4, 9" in report.notes[-1], (
        "its blocks are pruned, and no stock row builds them"
    )


def raise_absent_classes(monkeypatch):
    monkeypatch.setattr(merged_model, "_ABSENT_CLASS_LOGIT", -5.0)


def swap_last_classes(monkeypatch):
    fill = merged_model._Merger._fill_output_conv

    def fill_and_swap(merger, conv, stride, anchor_count):
        fill(merger, conv, stride, anchor_count)
        biases = conv.bias.data.view(anchor_count, -1)
        biases[:, [-1, -2]] = biases[:, [-2, -1]]

    monkeypatch.setattr(merged_model._Merger, "_fill_output_conv", fill_and_swap)


@pytest.mark.parametrize(
    ("inject_fault", "reason"), [(raise_absent_classes, "must be silent"), (swap_last_classes, "crops_n.pt: .*differ")]
)
def test_faults_fail(shared, both, monkeypatch, inject_fault, reason):
    inject_fault(monkeypatch)
    with pytest.raises(ParityError, match=reason):
        yolosurgery.merge(shared("user_tiny_sign"), shared("crops_n"), both)
    assert not both.exists()


def test_a_forgotten_output_is_pointed_out(small, saved):
    with pytest.raises(yolosurgery.OutputError, match="writes to its last argument"):
        yolosurgery.merge(small, saved(other()), saved(other()))


def test_refusals(shared, small, saved, both):
    cases = {
        "does not end in YOLOv5's Detect": shared("v7.0_seg"),
        "result is a stock model": shared("not_v5_yolov7_lite_t"),
        "1 and 3 channels": tiny.model(ch=1),
    }
    for reason, model in cases.items():
        with pytest.raises(RequestError, match=reason):
            yolosurgery.merge(small, model, both)
    with pytest.raises(RequestError, match="only numbers for class names"):
        yolosurgery.merge(tiny.model(nc=2), tiny.model(nc=4), both)
    with pytest.raises(RequestError, match="two or more"):
        yolosurgery.merge(small, both)
    with pytest.raises(OutputError):
        yolosurgery.merge(small, saved(other()), small, force=True)
