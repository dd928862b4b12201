"""A head whose output convolutions are separate layers, as in v1.0, gets them as its own."""

import pytest
from torch import nn

from tests import material, tiny
from yolosurgery import RequestError


def with_separate_convs(model):
    """Move the head's convolutions in front of it, as layers 9 and 10."""
    *body, head = model.model
    convs = list(head.m)
    for number, (conv, source) in enumerate(zip(convs, head.f, strict=True), len(body)):
        vars(conv).update(i=number, f=source, type="torch.nn.modules.conv.Conv2d")
    del head.m
    vars(head).update(i=11, f=[9, 10])
    model.model = nn.Sequential(*body, *convs, head)
    model.save = sorted({*model.save, 9, 10})
    rows = [[conv.f, 1, "nn.Conv2d", [conv.out_channels, 1, 1]] for conv in convs]
    model.yaml["head"][-1:] = [*rows, [[9, 10], 1, "Detect", ["nc", "anchors"]]]
    return model


def test_the_convolutions_move_into_the_head(saved, converted):
    new = converted(saved(with_separate_convs(tiny.model())), target="v7.0")
    assert tiny.classes(new) == tiny.classes(saved(tiny.model()))
    material.assert_agree(material.our_outputs(new, tiny.images()), material.our_outputs(tiny.model(), tiny.images()))


def test_a_convolution_that_another_layer_reads_is_refused(saved, converted):
    model = with_separate_convs(tiny.model())
    model.model[10] = nn.Conv2d(16, 16, 1, stride=2)
    vars(model.model[10]).update(i=10, f=9, type="torch.nn.modules.conv.Conv2d")
    with pytest.raises(RequestError, match="not a convolution that only the head reads"):
        converted(saved(model), target="v7.0")
