"""Any of torch's activations, and those of YOLOv5's utils/activations.py."""

import pytest
import torch

import yolosurgery
from tests import forks, material, tiny
from yolosurgery import RequestError
from yolosurgery.commands.demo import seed_weights
from yolosurgery.nn.activations import ELEMENTWISE_NAMES, Activation
from yolosurgery.nn.convs import conv_blocks

# Threshold has no default settings, and the other two amplify rounding errors.
NOT_WITH_DEFAULTS = ("Threshold", "Hardshrink", "Tanhshrink")
YAML_TEXTS = [f"nn.{name}()" for name in ELEMENTWISE_NAMES if name not in NOT_WITH_DEFAULTS]
YAML_TEXTS += ["nn.ELU(0.5)", "nn.GELU(approximate='tanh')", "nn.Threshold(0.0, 0.0)", "nn.Softmax(1)"]
IMAGES = tiny.images().numpy()


def test_no_elementwise_activation_of_torch_is_left_out():
    others = {"MultiheadAttention", "GLU", "Softmax", "Softmin", "LogSoftmax", "Softmax2d"}
    assert set(torch.nn.modules.activation.__all__) - others <= set(ELEMENTWISE_NAMES)


@pytest.mark.parametrize("text", YAML_TEXTS)
@pytest.mark.slow
def test_a_torch_activation_is_built_written_and_exported(saved, tmp_path, text):
    model = tiny.model(activation=text)
    act = model.model[1].act
    assert repr(act) == repr(eval(text, {"nn": torch.nn}))
    assert Activation.parse(Activation.of(act).yaml_text) == Activation.parse(text)
    report = yolosurgery.export(saved(model), tmp_path / "m.onnx", imgsz=64, for_="litert")
    assert report.toolchain.choices[0].what.startswith("--stem")


@pytest.mark.parametrize("text", ["nn.GELU()", "nn.PReLU()", "nn.ReLU6()"])
def test_the_rewrites_that_depend_on_the_activation(saved, convert, yolov5, text):
    old = saved(tiny.model(activation=text))
    new, report = convert(old, c3="full", target="v7.0")
    assert len(report.changes) == 2
    material.assert_agree(yolov5().predict(new, [IMAGES])[0], material.our_outputs(old, IMAGES))
    _, report = convert(old, prune=0.1, c3="full-fresh", layers=8, allow_lossy=True)
    assert report.widths


def test_elu_cannot_pass_a_value_through_unchanged(saved, converted):
    old = saved(tiny.model(activation="nn.ELU()"))
    with pytest.raises(RequestError, match="ELU cannot pass a value.*layers="):
        converted(old, c3="full")
    assert converted(old, c3="full", layers=3).exists()


@pytest.mark.parametrize(
    "name", ["SiLU", "Hardswish", "Mish", "MemoryEfficientMish", "FReLU", "AconC", "MetaAconC", "PReLU"]
)
def test_a_yolov5_activation_is_run_retargeted_exported_and_replaced(yolov5, converted, tmp_path, name):
    old = tmp_path / "old.pt"
    expected = yolov5().save_with_activation(tiny.config(), name, old, IMAGES)
    material.assert_agree(material.our_outputs(old, IMAGES), expected)

    new = converted(old, stem="conv2-3", spp="pool3", upsample="deconv", target="v7.0")
    material.assert_agree(yolov5().predict(new, [IMAGES])[0], expected)
    assert yolosurgery.export(new, tmp_path / "m.onnx", imgsz=64).passed

    if name in ("FReLU", "AconC", "MetaAconC"):
        with pytest.raises(RequestError, match=f"cannot run {name}.*That package lacks it"):
            converted(old, target="ultralytics")
    else:
        for_ultralytics = torch.load(converted(old, target="ultralytics"), weights_only=False)["model"].eval()
        boxes = for_ultralytics(torch.as_tensor(IMAGES))[0][0, :4].T
        assert torch.allclose(boxes, torch.as_tensor(expected[0][0, :, :4]), atol=0.05)

    with_relu = yolosurgery.load(converted(old, act="relu", allow_lossy=True)).model
    assert {type(conv.act) for conv in conv_blocks(with_relu)} == {torch.nn.ReLU}


def test_recovery_from_an_activation_with_weights(yolov5, saved, convert, quick, tmp_path):
    old = tmp_path / "old.pt"
    yolov5().save_with_activation(tiny.config(), "FReLU", old, IMAGES)
    seeded = seed_weights(yolosurgery.load(old).weights.predicting)
    _, report = convert(saved(seeded.root), act="relu", **quick)
    assert report.recovery.after.score > report.recovery.before.score


def test_a_forks_activation_stops_no_other_rewrite(shared, convert, tmp_path):
    model = yolosurgery.load(shared(material.YOLOV5S)).model
    for conv in list(conv_blocks(model)):
        conv.act = forks.cls("Swish")()
    with forks.importable():
        yolosurgery.save(model, tmp_path / "old.pt")
    _, report = convert(tmp_path / "old.pt", stem="conv", spp="sppf")
    assert len(report.changes) == 2
    assert not report.parity.whole_model
