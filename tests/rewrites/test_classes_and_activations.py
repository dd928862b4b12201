import json

import pytest
import torch

import yolosurgery
from tests import material, tiny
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


def test_everything_changes_together(shared, converted):
    old = yolosurgery.load(shared(material.MIDRUN)).model
    network = yolosurgery.load(converted(shared(material.MIDRUN), classes=[2, 0], strip=True)).model
    assert (network.nc, network.yaml["nc"], network.model[-1].no) == (2, 2, 7)
    assert network.names == {0: old.names[2], 1: old.names[0]}
    assert torch.equal(network.class_weights, old.class_weights[[2, 0]])
    assert "dropped class can now take a kept label" in converted.report.notes[0]


@pytest.mark.parametrize("wanted", [[2, 0], [1], [2, 1, 0]])
def test_a_run_cannot_be_resumed_with_other_classes(sample, saved, converted, wanted):
    for path in (sample(material.MIDRUN), saved(tiny.model(), epoch=3)):
        with pytest.raises(RequestError, match="middle of a run .*strip=True"):
            converted(path, classes=wanted)
    assert yolosurgery.load(converted(path, classes=[0, 1, 2], rename_class={"cat": "lion"})).content["epoch"] == 3


def test_a_width_that_the_new_class_count_would_leave_unscaled(saved, converted, yolov5):
    """With 2 anchors and 3 classes, YOLOv5 does not scale a width of 16."""
    new = converted(saved(tiny.model(nc=5, width_multiple=0.5)), classes=[0, 1, 2])
    assert yolov5().rebuild(new, tiny.images().numpy())[0] == []


def test_wrong_rows_are_caught(small, converted, monkeypatch):
    build = classes._build
    monkeypatch.setattr(classes, "_build", lambda make, sources: build(make, sources[::-1]))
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
    assert yolosurgery.load(converted(saved(model), classes="#1")).model.names == names[1:2]


def test_renaming(small, converted):
    swapped = converted(small, rename_class={"cat": "dog", "dog": "cat"})
    assert yolosurgery.load(swapped).model.names == ["dog", "cat", "bird"]
    tiny.assert_same_tensors(small, swapped)
    once = converted(small, rename_class={"cat": "kätzchen"})
    assert yolosurgery.load(converted(once, rename_class={"cat": "kätzchen"})).model.names[0] == "kätzchen"
    assert "none called 'cat'" in converted.report.notes[0]
    for renames, message in (({"cat": "dog"}, "does not merge"), ({"cta": "lion"}, "nearest are 'cat'")):
        with pytest.raises(RequestError, match=message):
            converted(small, rename_class=renames)


def test_a_leaky_slope_survives_a_rebuild(small, cli, yolov5, tmp_path):
    new, images = tmp_path / "new.pt", tiny.images().numpy()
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
    from tests.faults import plant_in_stem, swap_phases

    plant_in_stem(monkeypatch, swap_phases)
    with pytest.raises(ParityError, match="layer 0"):
        converted(small, stem="conv", act="relu", allow_lossy=True)


def test_every_option_speaks_of_the_original_classes(small, cli, tmp_path):
    arguments = ["convert", small, tmp_path / "new.pt", "--classes", "2", "--classes", "0", "--force", "--rename-class"]
    assert cli(*arguments, "0=lion").exit_code == 0
    assert yolosurgery.load(tmp_path / "new.pt").model.names == ["bird", "lion"]
    assert "--classes drops" in cli(*arguments, "dog=wolf").stderr
    assert "nearest are 'bird'" in cli(*arguments, "birds=cat").stderr


def test_a_name_with_a_comma(saved, converted):
    model = tiny.model(nc=5)
    model.names = ["tench, Tinca tinca", "cat", "dog", "cat,dog", "a, b, c"]
    old = saved(model)
    assert yolosurgery.inspect(converted(old, classes="dog,a, b, c,tench, Tinca tinca")).names == [
        model.names[n] for n in (2, 4, 0)
    ]
    assert yolosurgery.inspect(converted(old, classes=["cat", "dog"])).names == ["cat", "dog"]
    with pytest.raises(RequestError, match="is one class, and also a list of others. Write #3"):
        converted(old, classes="cat,dog")
