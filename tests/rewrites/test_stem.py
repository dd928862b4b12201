import itertools

import pytest
import torch

import yolosurgery
from tests import material, tiny
from yolosurgery import RequestError

FORMS = ("conv", "focus", "conv7", "conv2-3")


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    """The file of the tiny model, under "original", and that of each of its forms."""
    folder = tmp_path_factory.mktemp("stems")
    files = {name: folder / f"{name}.pt" for name in ("original", *FORMS)}
    yolosurgery.save({"epoch": -1, "model": tiny.model().half(), "optimizer": None}, files["original"])
    for form in FORMS:
        yolosurgery.convert(files["original"], files[form], stem=form)
    return files


def test_the_identity_element_by_element(small, converted):
    old = yolosurgery.load(small).model.model[0].conv.conv.weight
    new = yolosurgery.load(converted(small)).model.model[0].conv
    assert new.kernel_size == (6, 6)
    assert new.stride == (2, 2)
    assert new.padding == (2, 2)
    for group, (dy, dx) in enumerate([(0, 0), (1, 0), (0, 1), (1, 1)]):
        for c, i, j in itertools.product(range(3), repeat=3):
            assert torch.equal(new.weight[:, c, 2 * i + dy, 2 * j + dx], old[:, group * 3 + c, i, j])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("channels", "arguments"), [(1, [16, 3]), (4, [16, 5]), (3, [16, 1]), (3, [16, [3, 1]])])
@pytest.mark.slow
def test_there_and_back_through_every_form(saved, convert, channels, arguments, fused):
    model = tiny.model([-1, 1, "Focus", arguments], ch=channels)
    if fused:
        tiny.fuse(model)
    path = original = saved(model.half())
    for form in ("conv", "conv7", "conv2-3", "focus"):
        path, report = convert(path, stem=form)
        assert report.parity.whole_model
        assert report.changes
    tiny.assert_same_tensors(original, path)
    assert yolosurgery.load(path).model.yaml == model.yaml


@pytest.mark.parametrize(("start", "end"), list(itertools.permutations(FORMS, 2)))
def test_each_form_converts_to_every_other(forms, converted, start, end):
    tiny.assert_same_tensors(converted(forms[start], stem=end), forms[end])


@pytest.mark.parametrize("name", [material.YOLOV5S, material.MIDRUN, "v1.0", "v5.0_fused"])
def test_real_checkpoints_come_back_bit_for_bit(sample, converted, name):
    there = converted(sample(name), stem="conv")
    assert tiny.classes(there)[0] == "Conv"
    tiny.assert_same_tensors(sample(name), converted(there, stem="focus"))


def test_a_deep_focus_with_its_own_stride_and_padding(saved, converted):
    rows = {1: [-1, 1, "Conv", [16, 3, 1]], 2: [-1, 1, "Focus", [16, 2, 2, 0]]}
    old = saved(tiny.model([-1, 1, "Conv", [16, 3, 2]], rows))
    new = converted(old)
    assert yolosurgery.load(new).model.yaml["backbone"][2] == [-1, 1, "Conv", [16, 4, 4, 0]]
    tiny.assert_same_tensors(old, converted(new, stem="focus"))


@pytest.mark.parametrize("form", FORMS)
def test_running_twice_is_harmless(forms, convert, form):
    twice, report = convert(forms[form], stem=form)
    tiny.assert_same_tensors(forms[form], twice)
    assert not report.changes
    assert "had nothing to change" in report.notes[0]


@pytest.mark.parametrize(
    ("stem", "form", "reason"),
    [
        ([-1, 1, "Focus", [16, 3, 1, None, 2]], "conv", "groups 2, and the identity needs 1"),
        ([-1, 1, "Conv", [16, 3, 2]], "focus", "3×3 convolution with stride 2 and padding 1"),
        ([-1, 1, "Conv", [16, 7, 2]], "conv", "top row and left column"),
        ([-1, 1, "GhostConv", [16, 3, 2]], "conv", "neither a stock Focus nor a stock Conv"),
    ],
)
def test_refusals(saved, converted, stem, form, reason):
    with pytest.raises(RequestError, match=f"layer 0 .*{reason}"):
        converted(saved(tiny.model(stem)), stem=form)


def test_a_trained_slicing_convolution_is_refused(forms, converted, saved):
    checkpoint = yolosurgery.load(forms["conv2-3"])
    checkpoint.model.model[0].bn.running_mean[0] += 0.01
    with pytest.raises(RequestError, match="training has changed the fixed weights"):
        converted(saved(checkpoint), stem="focus")
