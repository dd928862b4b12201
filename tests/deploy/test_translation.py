"""Each operator that we translate computes in LiteRT and in Core ML what it computes in torch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests import graphs
from yolosurgery.backends.coreml_emulator import Emulator
from yolosurgery.backends.litert_trial import open_interpreter
from yolosurgery.deploy.constant_folding import fold_constants
from yolosurgery.deploy.coreml_builder import MilBuilder
from yolosurgery.deploy.tflite.builder import build_graph
from yolosurgery.deploy.tflite.flatbuffer import serialise
from yolosurgery.deploy.tflite.graph import Tensor
from yolosurgery.deploy.tflite.quantiser import Quantiser
from yolosurgery.deploy.translation import UnsupportedOperator, translate
from yolosurgery.safety import dependencies

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
IMAGE = 3 * torch.randn(1, 4, 9, 12, generator=torch.Generator().manual_seed(0))


def seeded(make):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make().eval().requires_grad_(False)


def assigned_in_place(x):
    rows = x.permute(0, 2, 3, 1).sigmoid()
    rows[..., 1:3] = rows[..., 1:3] * 2 - 0.5
    return rows


def attention(x):
    tokens = x.flatten(2).transpose(1, 2)
    return (tokens @ tokens.transpose(1, 2) / 8).softmax(2) @ tokens


CONV_1D = seeded(lambda: nn.Conv1d(1, 1, 3, padding=1))
LINEAR = seeded(lambda: nn.Linear(4, 5))
FUNCTIONS = {
    "3×3": seeded(lambda: nn.Conv2d(4, 6, 3, padding=1)),
    "3×3 at stride 2": seeded(lambda: nn.Conv2d(4, 6, 3, 2, 1)),
    "6×6 at stride 2": seeded(lambda: nn.Conv2d(4, 6, 6, 2, 2)),
    "1×3, dilated": seeded(lambda: nn.Conv2d(4, 6, (1, 3), padding=(0, 2), dilation=(1, 2), bias=False)),
    "depthwise": seeded(lambda: nn.Conv2d(4, 8, 3, 2, 1, groups=4)),
    "grouped": seeded(lambda: nn.Conv2d(4, 6, 1, groups=2)),
    "with ReLU6": seeded(lambda: nn.Sequential(nn.Conv2d(4, 6, 1), nn.ReLU6())),
    "transposed": seeded(lambda: nn.ConvTranspose2d(4, 6, 2, 2)),
    "transposed, padded and grouped": seeded(lambda: nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, groups=4)),
    "Conv1d": lambda x: CONV_1D(x.mean((2, 3))[:, None]),
    "linear": lambda x: LINEAR(functional.adaptive_avg_pool2d(x, 1).flatten(1)),
    "BatchNorm": seeded(lambda: nn.BatchNorm2d(4, eps=0.5)),
    "max pool": nn.MaxPool2d(5, 1, 2),
    "max pool at stride 2": nn.MaxPool2d(3, 2, 1),
    "max pool with a partial window": nn.MaxPool2d(2, 2, ceil_mode=True),
    "average pool": nn.AvgPool2d(3, 1, 1),
    "nearest": nn.Upsample(scale_factor=2),
    "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
    "bilinear with aligned corners": nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
    **{
        kind.__name__: kind() for kind in (nn.SiLU, nn.ReLU, nn.Hardswish, nn.Hardsigmoid, nn.Mish, nn.ELU, nn.Hardtanh)
    },
    "LeakyReLU": nn.LeakyReLU(0.1),
    "PReLU": seeded(lambda: nn.PReLU(4)),
    "gate": lambda x: x * x.amax(1, keepdim=True).sigmoid() - x.sum((2, 3), keepdim=True) / 50,
    "square": lambda x: (x**2 + 1).sqrt(),
    "Focus": lambda x: torch.cat([x[..., :8:2, ::2], x[..., 1::2, 1::2]], 1),
    "shuffle": lambda x: x.view(1, 2, 2, 9, 12).transpose(1, 2).reshape(1, 4, 9, 12),
    "split": lambda x: torch.maximum(*x.split(2, 1)),
    "gather": lambda x: x[:, [3, 0, 1]] + x[:, 2],
    "pad": nn.ZeroPad2d((0, 1, 2, 0)),
    "softmax over channels": lambda x: x.softmax(1),
    "attention": attention,
    "assignment in place": assigned_in_place,
}


def traced(function):
    model = graphs.traced(lambda x: function(x) + 0, [IMAGE], ["images"])
    fold_constants(model)
    return model


def litert_graph(function):
    return build_graph(traced(function), Tensor((1, 9, 12, 4)), takes_channels_last=False, gives_channels_last=False)


def run_in_litert(graph):
    interpreter = open_interpreter(dependencies.import_litert(), serialise(graph), threads=1)
    (output,) = interpreter.get_signature_runner()(images=IMAGE.permute(0, 2, 3, 1).numpy()).values()
    return output


def emulated(ct, program):
    emulator = Emulator(program, ct.converters.mil.mil.types.fp16)
    emulator.check_can_run()
    return emulator.run(IMAGE, emulator.outputs)[0]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_in_litert(name):
    np.testing.assert_allclose(run_in_litert(litert_graph(FUNCTIONS[name])), FUNCTIONS[name](IMAGE), atol=2e-5)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_in_int8_between_two_convolutions(name):
    before = seeded(lambda: nn.Conv2d(4, 4, 1))
    after = seeded(lambda: nn.Conv2d(1, 2, 1))

    def function(x):
        return after(FUNCTIONS[name](before(x)).reshape(1, 1, 1, -1))

    batch = IMAGE.permute(0, 2, 3, 1).numpy()
    graph = Quantiser(litert_graph(function), [batch], batch, is_all_int8=False).quantise(lambda layer: True)
    assert {operator.result.dtype for operator in graph.operators if operator.op_type == "CONV_2D"} == {"int8"}
    expected = function(IMAGE).numpy()
    assert np.abs(run_in_litert(graph) - expected).max() < 0.04 * np.ptp(np.append(expected, 0))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_in_core_ml(coremltools, name):
    mb = coremltools.converters.mil.Builder
    model = traced(FUNCTIONS[name])
    program = mb.program([mb.TensorSpec(IMAGE.shape)])(lambda x: list(translate(model, MilBuilder(mb), x).values()))
    np.testing.assert_allclose(emulated(coremltools, program), FUNCTIONS[name](IMAGE), atol=2e-5)


def test_the_emulator_reads_operators_as_apples_converter_writes_them(coremltools):
    """Our builder and our emulator could share a misreading of an operator. Apple's own converter cannot."""
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    # For these, Apple's converter uses operators that our builder does not.
    lowered_otherwise = ("Conv1d", "linear", "ELU", "Hardswish", "gather", "attention", "assignment in place")
    lowered_otherwise += ("transposed, padded and grouped",)
    names = [name for name in FUNCTIONS if name not in lowered_otherwise]
    module = nn.Module()
    module.parts = nn.ModuleList(part for part in FUNCTIONS.values() if isinstance(part, nn.Module))
    module.forward = lambda x: torch.cat([FUNCTIONS[name](x).reshape(-1) for name in names])
    inputs = [coremltools.TensorType(shape=IMAGE.shape)]
    options = {"convert_to": "milinternal", "compute_precision": coremltools.precision.FLOAT32}
    program = coremltools.convert(torch.jit.trace(module.eval(), IMAGE), inputs=inputs, **options)
    np.testing.assert_allclose(emulated(coremltools, program), module(IMAGE), atol=2e-5)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (torch.erf, "Erf"),
        (lambda x: x.flip(3), "Slice that runs backwards"),
        (nn.ReflectionPad2d(1), "Pad that adds no"),
    ],
)
def test_an_operator_that_we_lack_is_named(function, words):
    with pytest.raises(UnsupportedOperator, match=words):
        litert_graph(function)
