"""Any of torch's activations, and those of YOLOv5's own utils/activations.py."""

import pytest
import torch

import yolosurgery
from tests import forks, material, tiny
from yolosurgery import RequestError
from yolosurgery.commands.demo import seed_weights
from yolosurgery.nn.activations import NAMES, Activation
from yolosurgery.nn.convs import conv_blocks

SPELLED = [
    f"nn.{name}()" for name in NAMES if name not in ("Threshold", "Hardshrink", "Tanhshrink")
]  # these amplify rounding
SPELLED += ["nn.ELU(0.5)", "nn.GELU(approximate='tanh')", "nn.Threshold(0.0, 0.0)", "nn.Softmax(1)"]
IMAGES = tiny.images().numpy()


def test_no_activation_of_torchs_is_left_out():
    others = {"MultiheadAttention", "GLU", "Softmax", "Softmin", "LogSoftmax", "Softmax2d"}
    assert set(torch.nn.modules.activation.__all__) - others <= set(NAMES)


@pytest.mark.parametrize("spelling", SPELLED)
def test_torchs(saved, tmp_path, spelling):
    model = tiny.model(activation=spelling)
    assert repr(model.model[1].act) == repr(eval(spelling, {"nn": torch.nn}))
    assert Activation.parse(Activation.of(model.model[1].act).spelling) == Activation.parse(spelling)
    assert (
        yolosurgery.export(saved(model), tmp_path / "m.onnx", imgsz=64, for_="litert")
        .toolchain.choices[0]
        .what.startswith("--stem")
    )


@pytest.mark.parametrize("spelling", ["nn.GELU()", "nn.PReLU()", "nn.ReLU6()"])
def test_the_rewrites_that_depend_on_it(saved, converted, yolov5, spelling):
    old = saved(tiny.model(activation=spelling))
    new = converted(old, c3="full", target="v7.0")
    assert len(converted.report.changes) == 2
    material.assert_agree(yolov5().predict(new, [IMAGES])[0], material.our_outputs(old, IMAGES))
    converted(old, prune=0.1, c3="full-fresh", layers=8, allow_lossy=True)
    assert converted.report.widths


def test_elu_cannot_carry_a_value_through(saved, converted):
    old = saved(tiny.model(activation="nn.ELU()"))
    with pytest.raises(RequestError, match="ELU cannot pass a value.*layers="):
        converted(old, c3="full")
    assert converted(old, c3="full", layers=3).exists()


@pytest.mark.parametrize(
    "name", ["SiLU", "Hardswish", "Mish", "MemoryEfficientMish", "FReLU", "AconC", "MetaAconC", "PReLU"]
)
def test_yolov5s_own(yolov5, converted, tmp_path, name):
    expected = yolov5().save_with_activation(tiny.config(), name, old := tmp_path / "old.pt", IMAGES)
    material.assert_agree(material.our_outputs(old, IMAGES), expected)
    new = converted(old, stem="conv2-3", spp="pool3", upsample="deconv", target="v7.0")
    material.assert_agree(yolov5().predict(new, [IMAGES])[0], expected)
    assert yolosurgery.export(new, tmp_path / "m.onnx", imgsz=64).passed
    for_package = torch.load(converted(old, target="ultralytics"), weights_only=False)["model"].eval()
    assert torch.allclose(
        for_package(torch.as_tensor(IMAGES))[0][0, :4].T, torch.as_tensor(expected[0][0, :, :4]), atol=0.05
    )
    relu = yolosurgery.load(converted(old, act="relu", allow_lossy=True)).model
    assert {type(conv.act) for conv in conv_blocks(relu)} == {torch.nn.ReLU}


def test_recovery_from_one_with_weights(yolov5, saved, converted, quick, tmp_path):
    yolov5().save_with_activation(tiny.config(), "FReLU", tmp_path / "old.pt", IMAGES)
    converted(saved(seed_weights(yolosurgery.load(tmp_path / "old.pt").weights.predicting).root), act="relu", **quick)
    assert converted.report.recovery.after.score > converted.report.recovery.before.score


def test_a_forks_own_activation_stops_no_other_rewrite(shared, converted, tmp_path):
    model = yolosurgery.load(shared(material.YOLOV5S)).model
    for conv in list(conv_blocks(model)):
        conv.act = forks.cls("Swish")()
    with forks.importable():
        yolosurgery.save(model, tmp_path / "old.pt")
    converted(tmp_path / "old.pt", stem="conv", spp="sppf")
    assert len(converted.report.changes) == 2 and not converted.report.parity.whole_model
