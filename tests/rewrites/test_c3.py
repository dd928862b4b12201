import pytest
import torch

import yolosurgery
from tests import material, tiny
from yolosurgery import RequestError
from yolosurgery.data.images import InputFormat, load_image
from yolosurgery.model.copies import eval_copy
from yolosurgery.nn import FullBottleneck


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("activation", ["nn.SiLU()", "nn.ReLU()", "nn.LeakyReLU(0.1)", "nn.Hardswish()"])
def test_exact_for_each_activation_with_padded_widths(saved, convert, activation, fused):
    rows = {3: [-1, 2, "C3", [16, True, 1, 0.4]], 8: [-1, 3, "C3", [24, False]]}
    model = tiny.model(replace=rows, activation=activation)
    if fused:
        tiny.fuse(model)
    new, report = convert(saved(model.half()), c3="full")
    assert report.parity.whole_model
    layers = yolosurgery.load(new).model.model
    assert "C3" not in [type(layer).__name__ for layer in layers]
    assert layers[3].conv.out_channels == 16
    assert layers[10].conv.out_channels == (24 if activation == "nn.ReLU()" else 40)


@pytest.fixture(scope="module")
def unrolled(tmp_path_factory):
    """The tiny model's file after --c3 full. It is converted from the same model as `small`."""
    folder = tmp_path_factory.mktemp("c3")
    yolosurgery.save({"epoch": -1, "model": tiny.model().half(), "optimizer": None}, folder / "old.pt")
    yolosurgery.convert(folder / "old.pt", folder / "new.pt", c3="full")
    return folder / "new.pt"


def test_renumbering(unrolled):
    model = yolosurgery.load(unrolled).model
    layers = model.model
    assert [layer.i for layer in layers] == list(range(14))
    assert model.save == [5, 7, 12]
    assert layers[9].f == [-1, 5]
    assert layers[13].f == [12, 7]
    assert layers[4].type == "models.common.Bottleneck"
    assert all(layer.np == sum(p.numel() for p in layer.parameters()) for layer in layers)
    assert [row[0] for row in model.yaml["backbone"] + model.yaml["head"]] == [layer.f for layer in layers]
    assert len(model.yaml["backbone"]) == 8


def test_the_same_input_gives_the_same_result(small, converted, unrolled):
    torch.manual_seed(123)
    tiny.assert_same_content(converted(small, c3="full"), unrolled)


def test_model_and_ema_get_the_same_random_weights(saved, converted):
    new = yolosurgery.load(converted(saved(tiny.model(), ema=tiny.model(seed=1)), c3="full"))
    model, ema = (network.layers[4][0].cv2.conv.weight for network in new.weights)
    assert torch.equal(model[8:], ema[8:])
    assert model[8:].abs().min() > 0
    assert not torch.equal(model[:8], ema[:8])


@pytest.mark.parametrize("name", ["v5.0_p6", "v7.0_seg", "v7.0_fused", material.CLASSIFIER])
def test_each_kind_of_model_matches_its_recording(shared, convert, name):
    images, expected = material.reference(name)
    new, report = convert(shared(name), c3="full")
    material.assert_agree(material.our_outputs(new, images), expected)
    assert report.changes


def test_the_result_stays_exact_in_fp16(sample, converted):
    images, expected = material.reference(material.YOLOV5N)
    in_fp16 = yolosurgery.load(converted(sample(material.YOLOV5N), c3="full")).model.half()
    material.assert_agree(material.our_outputs(in_fp16, images), expected)


def test_pass_through_statistics_are_near_the_real_ones(shared, converted):
    """Otherwise the first training step, which normalises by the batch, would scramble the bypass."""
    model = eval_copy(yolosurgery.load(converted(shared(material.YOLOV5N), c3="full", layers=[13])).model)
    norm = model.model[14].cv1.bn
    seen = []
    norm.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0][:, 64:]))
    photos = sorted((material.COCO128 / "images" / "train2017").iterdir())[:8]
    model(torch.cat([load_image(path, InputFormat((320, 320), 3, None, True)).tensor for path in photos]))
    ratios = seen[0].std((0, 2, 3)) / norm.running_var[64:].sqrt()
    assert 0.7 < ratios.median() < 1.4


def test_layers_limits_it_to_some_c3_blocks(small, convert):
    _, report = convert(small, c3="full", layers="8")
    assert [change.layers for change in report.changes] == [[8]]
    with pytest.raises(RequestError, match=r"layer 1 \(Conv\): it is not a C3"):
        convert(small, c3="full", layers=[1])


@pytest.mark.parametrize(
    ("name", "relative"),
    [("c3x_dwconv_coco_n", "C3x"), ("v5.0_transformer", "C3TR"), ("v7.0_ghost", "C3Ghost"), ("v3.1", "BottleneckCSP")],
)
def test_relatives_of_c3_are_left_alone(shared, convert, name, relative):
    new, report = convert(shared(name), c3="full")
    assert relative in tiny.classes(new)
    assert any("left alone" in note and f"({relative})" in note for note in report.notes)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"activation": "nn.Mish()"}, r"layer 8 .*Mish cannot pass a value"),
        ({"activation": "nn.Sigmoid()"}, r"layer 3 .*not zero at zero"),
        ({"replace": {3: [-1, 1, "C3", [16, True, 2]]}}, r"layer 3 .*groups 2"),
    ],
)
def test_refusals(saved, converted, settings, reason):
    with pytest.raises(RequestError, match=reason):
        converted(saved(tiny.model(**settings)), c3="full")


def test_frozen_layers_follow_the_renumbering(saved, converted):
    for before, after in (([5], [7]), ([3, 5], [3, 4, 5, 7])):
        new = converted(saved(tiny.model(), opt={"freeze": before}), c3="full")
        assert yolosurgery.load(new).content["opt"]["freeze"] == after


def test_fresh_blocks(small, cli, tmp_path):
    result = cli("convert", small, tmp_path / "new.pt", "--c3", "full-fresh", "--allow-lossy", "--verbose")
    assert result.exit_code == 0
    assert "PASS" not in result.stdout
    for words in ("change in the outputs", "needs training", "yolosurgery is installed"):
        assert words in result.stdout
    old, new = (yolosurgery.load(path).model.model for path in (small, tmp_path / "new.pt"))
    assert [type(block) for block in new[3]] == [FullBottleneck] * 2
    assert new[3][0].add
    assert not new[9].add
    for before, after in ((old[0], new[0]), (old[5], new[5]), (old[-1], new[-1])):
        assert all(map(torch.equal, before.state_dict().values(), after.state_dict().values()))


def test_the_full_bottleneck_block():
    block = FullBottleneck(8).eval()
    x = torch.randn(1, 8, 4, 4)
    assert [conv.conv.kernel_size[0] for conv in block.children()] == [1, 3, 1]
    assert torch.equal(block(x), x + block.cv3(block.cv2(block.cv1(x))))
