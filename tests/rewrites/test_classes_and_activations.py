import json

import pytest
import torch

import yolosurgery
from tests import material, tiny
from tests.faults import plant_in_stem, swap_phases
from yolosurgery import ParityError, RequestError
from yolosurgery.rewrites import classes


@pytest.mark.parametrize(
    ("name", "wanted", "columns"),
    [
        (material.YOLOV5N, "car, person", [0, 1, 2, 3, 4, 7, 5]),
        ("v7.0_seg", [1], [0, 1, 2, 3, 4, 6, *range(7, 39)]),
        (material.CLASSIFIER, ["arms_up", "0"], [3, 0]),
    ],
)
def test_the_kept_columns_are_the_recorded_ones(shared, converted, yolov5, name, wanted, columns):
    images, (output, *rest) = material.reference(name)
    (found,) = yolov5().predict(converted(shared(name), classes=wanted), [images])
    material.assert_agree(found, [output[..., columns], *rest])


def test_everything_changes_together(shared, convert):
    old = yolosurgery.load(shared(material.MIDRUN)).model
    path, report = convert(shared(material.MIDRUN), classes=[2, 0], strip=True)
    new = yolosurgery.load(path).model
    assert new.nc == 2
    assert new.yaml["nc"] == 2
    assert new.model[-1].no == 7
    assert new.names == {0: old.names[2], 1: old.names[0]}
    assert torch.equal(new.class_weights, old.class_weights[[2, 0]])
    assert "dropped class can now take a kept label" in report.notes[0]


@pytest.mark.parametrize("wanted", [[2, 0], [1], [2, 1, 0]])
def test_a_run_cannot_be_resumed_with_other_classes(sample, saved, converted, wanted):
    for path in (sample(material.MIDRUN), saved(tiny.model(), epoch=3)):
        with pytest.raises(RequestError, match="middle of a run .*strip=True"):
            converted(path, classes=wanted)


def test_a_run_can_be_resumed_with_renamed_classes(saved, converted):
    new = converted(saved(tiny.model(), epoch=3), classes=[0, 1, 2], rename_class={"cat": "lion"})
    assert yolosurgery.load(new).content["epoch"] == 3


def test_a_width_that_the_new_class_count_would_leave_unscaled(saved, converted, yolov5):
    """With 2 anchors and 3 classes, YOLOv5 does not scale a width of 16."""
    new = converted(saved(tiny.model(nc=5, width_multiple=0.5)), classes=[0, 1, 2])
    assert yolov5().rebuild(new, tiny.images().numpy())[0] == []


def test_wrong_rows_are_caught(small, converted, monkeypatch):
    build = classes._build
    monkeypatch.setattr(classes, "_build", lambda make, old_classes: build(make, old_classes[::-1]))
    with pytest.raises(ParityError, match="scores differ"):
        converted(small, classes="dog,cat")


@pytest.mark.parametrize(
    ("names", "wanted", "message"),
    [
        (["cat", "dog", "bird"], "Dgo", "nearest are 'dog'"),
        (["cat", "dog", "bird"], "7", "from 0 to 2"),
        (["cat", "dog", "bird"], "cat,0", "twice"),
        (["cat", "cat", "bird"], "cat", r"ambiguous.*#0 \('cat'\) or #1"),
        (["1", "2", "3"], "2", r"ambiguous.*#1 \('2'\) or #2 \('3'\)"),
    ],
)
def test_unclear_classes(saved, converted, names, wanted, message):
    model = tiny.model()
    model.names = names
    with pytest.raises(RequestError, match=message):
        converted(saved(model), classes=wanted)


@pytest.mark.parametrize("names", [["cat", "dog", "bird"], ["cat", "cat", "bird"], ["1", "2", "3"]])
def test_an_index_with_a_hash_is_never_ambiguous(saved, converted, names):
    model = tiny.model()
    model.names = names
    assert yolosurgery.load(converted(saved(model), classes="#1")).model.names == names[1:2]


def test_renaming(small, convert, converted):
    swapped = converted(small, rename_class={"cat": "dog", "dog": "cat"})
    assert yolosurgery.load(swapped).model.names == ["dog", "cat", "bird"]
    tiny.assert_same_tensors(small, swapped)
    once = converted(small, rename_class={"cat": "kätzchen"})
    twice, report = convert(once, rename_class={"cat": "kätzchen"})
    assert yolosurgery.load(twice).model.names[0] == "kätzchen"
    assert "none called 'cat'" in report.notes[0]
    for renames, message in (({"cat": "dog"}, "does not merge"), ({"cta": "lion"}, "nearest are 'cat'")):
        with pytest.raises(RequestError, match=message):
            converted(small, rename_class=renames)


def test_a_leaky_slope_survives_a_rebuild(small, cli, yolov5, tmp_path):
    new = tmp_path / "new.pt"
    images = tiny.images().numpy()
    result = cli("convert", small, new, "--act", "leaky", "--slope", "26/256", "--allow-lossy", "--json")
    assert json.loads(result.stdout)["lossy_difference"][0]["worst"] > 1
    assert yolosurgery.load(new).model.yaml["activation"] == "nn.LeakyReLU(0.1015625)"
    left_out, outputs = yolov5().rebuild(new, images)
    assert not left_out
    material.assert_agree(outputs, material.our_outputs(new, images))


def test_the_order_of_flags_does_not_matter(small, cli, tmp_path):
    flags = ["--stem=conv2-3", "--c3=full", "--spp=pool3", "--upsample=deconv", "--classes=dog,cat", "--act=relu"]
    flags += ["--rename-class=dog=wolf", "--target=v7.0", "--allow-lossy"]
    for name, order in (("a.pt", flags), ("b.pt", flags[::-1])):
        assert cli("convert", small, tmp_path / name, *order).exit_code == 0
    tiny.assert_same_content(tmp_path / "a.pt", tmp_path / "b.pt")
    assert yolosurgery.load(tmp_path / "a.pt").model.names == {0: "wolf", 1: "cat"}


def test_exact_rewrites_are_still_checked_beside_a_lossy_one(small, converted, monkeypatch):
    plant_in_stem(monkeypatch, swap_phases)
    with pytest.raises(ParityError, match="layer 0"):
        converted(small, stem="conv", act="relu", allow_lossy=True)


def test_every_option_refers_to_the_original_classes(small, cli, tmp_path):
    arguments = ["convert", small, tmp_path / "new.pt", "--classes", "2", "--classes", "0", "--force", "--rename-class"]
    assert cli(*arguments, "0=lion").exit_code == 0
    assert yolosurgery.load(tmp_path / "new.pt").model.names == ["bird", "lion"]
    assert "--classes drops" in cli(*arguments, "dog=wolf").stderr
    assert "nearest are 'bird'" in cli(*arguments, "birds=cat").stderr


def test_a_name_with_a_comma(saved, converted):
    model = tiny.model(nc=5)
    model.names = ["tench, Tinca tinca", "cat", "dog", "cat,dog", "a, b, c"]
    old = saved(model)
    new = converted(old, classes="dog,a, b, c,tench, Tinca tinca")
    assert yolosurgery.inspect(new).names == ["dog", "a, b, c", "tench, Tinca tinca"]
    assert yolosurgery.inspect(converted(old, classes=["cat", "dog"])).names == ["cat", "dog"]
    with pytest.raises(RequestError, match="is one class, and also a list of others. Write #3"):
        converted(old, classes="cat,dog")
