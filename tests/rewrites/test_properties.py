"""Random architectures, random sequences of exact rewrites: the function is kept, and the yaml stays true."""

import random

import pytest

import yolosurgery
from tests import material, tiny
from yolosurgery.commands.demo import seed_weights
from yolosurgery.yamls.build import build

STEPS = [{"stem": form} for form in ("conv", "focus", "conv7", "conv2-3")]
STEPS += [
    {"c3": "full"},
    {"c3": "full"},
    {"upsample": "deconv"},
    {"spp": "pool3"},
    {"target": "v6.0"},
    {"target": "v7.0"},
]


def random_config(rng):
    def width():
        return rng.randrange(8, 57, 4)

    def c3():
        return [-1, rng.randint(1, 5), "C3", [width(), rng.random() < 0.5, 1, rng.choice([0.5, 0.5, 0.3, 0.75])]]

    rows = [[-1, 1, "Focus", [width(), rng.choice([1, 3, 5])]]]
    at_stride = {2: [0]}  # the layers with each stride
    for stride in (4, 8, 16):
        down = ["Focus", [width(), 3]] if rng.random() < 0.3 else ["Conv", [width(), 3, 2]]
        source = rng.choice(at_stride[stride // 2])
        absolute_or_relative = rng.choice([source, source - len(rows)])
        rows.append([absolute_or_relative, 1, *down])
        rows += [c3() for _ in range(rng.randint(0, 2))]
        at_stride[stride] = list(range(max(at_stride[stride // 2]) + 1, len(rows)))
    rows.append([-1, 1, *rng.choice([["SPP", [width(), [3, 7]]], ["SPPF", [width(), rng.choice([3, 5])]]])])
    deepest = len(rows) - 1
    skip = rng.choice(at_stride[8])
    inputs = rng.sample([-1, rng.choice([skip, skip - deepest - 2])], 2)
    head = [[-1, 1, "nn.Upsample", ["None", 2, "nearest"]], [inputs, 1, "Concat", [1]], c3()]
    head.append([[deepest + 3, deepest], 1, "Detect", ["nc", "anchors"]])
    return tiny.config(
        backbone=rows,
        head=head,
        ch=rng.choice([1, 3, 4]),
        nc=rng.randint(1, 12),
        depth_multiple=rng.choice([0.33, 0.67, 1.0]),
        width_multiple=rng.choice([0.375, 0.5, 1.0, 1.25]),
        activation=rng.choice(["nn.SiLU()", "nn.ReLU()", "nn.LeakyReLU(0.2)", "nn.Hardswish()"]),
    )


@pytest.mark.parametrize("seed", range(12))
def test_any_sequence_of_exact_rewrites(saved, convert, yolov5, seed):
    rng = random.Random(seed)
    config = random_config(rng)
    model = seed_weights(build(config), seed).root
    is_fused = rng.random() < 0.25
    if is_fused:
        tiny.fuse(model)
    if rng.random() < 0.7:
        model.half()
    path = original = saved(model)
    for options in [*rng.sample(STEPS, 4), {"target": "v7.0"}]:
        path, report = convert(path, **options)
        assert report.parity.whole_model
    assert not yolosurgery.inspect(path).notes

    images = tiny.images(config["ch"]).numpy()
    if is_fused:  # which train.py cannot rebuild
        outputs = yolov5().predict(path, [images])[0]
    else:
        left_out, outputs = yolov5().rebuild(path, images)
        assert not left_out
    material.assert_agree(outputs, material.our_outputs(original, images))
