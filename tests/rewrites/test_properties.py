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

    rows, at_stride = [[-1, 1, "Focus", [width(), rng.choice([1, 3, 5])]]], {2: [0]}
    for stride in (4, 8, 16):
        down = ["Focus", [width(), 3]] if rng.random() < 0.3 else ["Conv", [width(), 3, 2]]
        source = rng.choice(at_stride[stride // 2])
        rows += [[rng.choice([source, source - len(rows)]), 1, *down], *(c3() for _ in range(rng.randint(0, 2)))]
        at_stride[stride] = list(range(max(at_stride[stride // 2]) + 1, len(rows)))
    rows.append([-1, 1, *rng.choice([["SPP", [width(), [3, 7]]], ["SPPF", [width(), rng.choice([3, 5])]]])])
    deepest, skip = len(rows) - 1, rng.choice(at_stride[8])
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
def test_any_sequence_of_exact_rewrites(saved, converted, yolov5, seed):
    rng = random.Random(seed)
    config = random_config(rng)
    model, is_fused = seed_weights(build(config), seed).root, rng.random() < 0.25
    model = tiny.fuse(model) if is_fused else model
    path = original = saved(model.half() if rng.random() < 0.7 else model)
    for options in [*rng.sample(STEPS, 4), {"target": "v7.0"}]:
        path = converted(path, **options)
        assert converted.report.parity.whole_model
    assert not yolosurgery.inspect(path).notes
    images = tiny.images(config["ch"]).numpy()
    left_out, outputs = ([], yolov5().predict(path, [images])[0]) if is_fused else yolov5().rebuild(path, images)
    assert not left_out
    material.assert_agree(outputs, material.our_outputs(original, images))
