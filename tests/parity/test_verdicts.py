"""A slice of benchmarks/verdicts.py: right files pass and planted faults fail, below fp32 too."""

import functools
import platform
import random
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import yaml
from onnxruntime import quantization
from PIL import Image

import yolosurgery
from tests import graphs, material, stock, tiny
from tests.conftest import missing
from tests.verdict_cases import BY_NAME, CAPPED, CROPS, FAULTS, RIGHT, Bench, Case
from yolosurgery import UndecidedError
from yolosurgery.backends.onnx_runtime import PORTABLE_INT8_SETTINGS, OnnxRunner
from yolosurgery.model.copies import eval_copy

pytestmark = pytest.mark.slow

STATIC, DYNAMIC = "int8 static", "int8 dynamic"


@pytest.fixture(scope="module")
def bench(shared, tmp_path_factory):
    return functools.cache(lambda name: Bench(name, tmp_path_factory.mktemp(name), 224, mask_steps=40))


@pytest.mark.parametrize(
    ("model", "precision", "name"),
    [
        *(("crops_n", precision, "decoded") for precision in ("fp16", DYNAMIC, STATIC)),
        ("crops_n", STATIC, "box and score apart"),
        ("yolov5n", STATIC, "raw heads"),
        ("segmenter", STATIC, "raw heads after a Sigmoid"),
        ("classifier", STATIC, "softmax"),
    ],
)
def test_right_files_pass(bench, model, precision, name):
    report = bench(model).verdict(BY_NAME[name], precision)
    assert report.passed, report.failures
    assert report.precision == precision.split()[0], report.failures
    assert report.statistics, report.failures


@pytest.mark.parametrize(
    ("model", "precision", "name", "words"),
    [
        ("crops_n", "fp16", "every box moved 10 px", "(+10.0, +10.0)"),
        ("crops_n", "fp16", "no half-cell offset on two levels", "(+0.0, +0.0), (+8.0, +8.0), (+16.0, +16.0)"),
        ("crops_n", "fp32", "levels against the metadata", "strides as 8, 16, 32, but its outputs have 32, 16, 8"),
        ("crops_n", STATIC, "anchors too large 4%", "box sizes are off by +"),
        ("crops_n", STATIC, "BGR for RGB", "BGR for RGB"),
        ("crops_n", DYNAMIC, "ReLU in one layer", "layer 7 (Conv)"),
        ("yolov5n", STATIC, "classes shifted by one", "class scores are mixed up"),
        ("yolov5n", STATIC, "two classes swapped", "'toothbrush'"),
        ("segmenter", STATIC, "prototypes reversed", "mask prototypes are mixed up"),
        ("classifier", DYNAMIC, "two classes swapped", "logits are mixed up"),
    ],
)
def test_faults_fail_and_are_named(bench, model, precision, name, words):
    report = bench(model).verdict(BY_NAME[name], precision)
    assert not report.passed, report.failures
    assert words in " ".join([*report.failures, report.likely_cause or ""]), report.failures


def seeded_draws(count):
    """Of the faults in the graph's ending, each at its largest size. Those need no quantising of their own."""
    largest = {case.name: case for case in FAULTS if not case.weights and "detect" in case.tasks}
    rng = random.Random(0)
    return [(name, rng.choice(["fp16", STATIC]), largest[name]) for name in rng.sample(sorted(largest), count)]


@pytest.mark.parametrize(("name", "precision", "case"), seeded_draws(8))
def test_a_seeded_draw_of_the_other_faults(bench, name, precision, case):
    assert not bench("crops_n").verdict(case, precision).passed


@pytest.mark.parametrize("precision", [STATIC, DYNAMIC])
def test_other_weights_do_not_pass_as_rounding(bench, precision):
    doubt = bench("crops_n").verdict(BY_NAME["one channel in the neck off by 5%"], precision)
    assert "The quantised model.20.cv3.conv is up to" in doubt
    assert "pass data=" in doubt


def test_filters_that_are_all_zero_do_not_pass_as_rounding(bench):
    assert "model.6.cv3.conv is up to" in bench("crops_n").verdict(BY_NAME["dead channels in a layer 2%"], STATIC)


def test_another_network_is_not_put_down_to_rounding(bench, shared):
    assert not yolosurgery.verify(shared("c3x_dwconv_coco_n"), bench("yolov5n").file(RIGHT[1], STATIC)).passed


@pytest.mark.parametrize("activations", ["QUInt8", "QInt8"])
def test_the_layers_of_integer_operators_are_isolated_too(bench, activations):
    activation_type = quantization.QuantType[activations]
    options = {"quant_format": quantization.QuantFormat.QOperator, "activation_type": activation_type}
    report = bench("crops_n").verdict(Case("", options=options), STATIC)
    assert report.passed
    assert "head" in {statistic.scope for statistic in report.statistics}
    assert len(OnnxRunner(bench("crops_n").folder / "b.onnx").kernels()) == 60


def test_one_scale_for_pixels_and_scores_is_named(shared):
    report = yolosurgery.verify(material.SHARED / "cases/tiny.pt", material.SHARED / "cases/tiny_int8_decoded.onnx")
    assert not report.passed
    assert "one scale for pixels and scores" in report.likely_cause
    assert "--raw-heads" in report.likely_cause


@pytest.fixture
def few_crops(shared, tmp_path):
    """Gives a data yaml for 16 of the crops, whose classes are the model's as `names` spells and orders them."""

    def write(names, order):
        for kind in ("images", "labels"):
            (tmp_path / kind).mkdir(exist_ok=True)
        for image in sorted((CROPS / "valid" / "images").iterdir())[::22][:16]:
            shutil.copyfile(image, tmp_path / "images" / image.name)
            lines = (CROPS / "valid" / "labels" / f"{image.stem}.txt").read_text().splitlines()
            text = "".join(f"{order.index(int(line[0]))}{line[1:]}\n" for line in lines)
            (tmp_path / "labels" / f"{image.stem}.txt").write_text(text)
        (tmp_path / "data.yaml").write_text(yaml.safe_dump({"val": "images", "names": [names[n] for n in order]}))
        return tmp_path / "data.yaml"

    return write


def test_the_map_gate_pairs_names_whatever_their_case_and_order(bench, few_crops):
    crops = bench("crops_n")
    data = few_crops([name.replace("_", " ").title() for name in crops.metadata.names], [3, 5, 0, 1, 2, 4])
    report = crops.verdict(BY_NAME["anchors too large 10%"], STATIC, data=data)
    assert report.accuracy.overall.map50.a > 0.7
    assert any("mAP50-95 drops" in line for line in report.failures)
    mislabelled = few_crops(crops.metadata.names[1:] + crops.metadata.names[:1], list(range(6)))
    assert "could not drop" in crops.verdict(RIGHT[0], STATIC, data=mislabelled)


def test_scores_too_coarse_for_these_images_are_no_verdict(bench, few_crops, tmp_path):
    """An 8-bit Sigmoid gives zero for all that the model does not find, and it finds no crop on a gray ramp."""
    crops = bench("crops_n")
    path = tmp_path / "sigmoid.onnx"
    floats = graphs.with_ending(crops.body(None, "fp32"), lambda maps: [level.sigmoid() for level in maps])
    onnx.save(graphs.with_metadata(floats), path)
    graphs.quantised(path, path, crops.calibration)
    Image.linear_gradient("L").save(tmp_path / "ramp.png")
    with pytest.raises(UndecidedError, match="objectness went unchecked.*images="):
        yolosurgery.verify(crops.path, path, images=tmp_path / "ramp.png")
    assert yolosurgery.verify(
        crops.path, path, images=few_crops(crops.metadata.names, list(range(6))).parent / "images"
    ).passed


def test_between_two_graphs_the_head_is_isolated(bench, few_crops, tmp_path):
    crops = bench("crops_n")
    images = few_crops(crops.metadata.names, list(range(6))).parent / "images"
    floats = shutil.copyfile(crops.file(RIGHT[0], "fp32"), tmp_path / "fp32.onnx")
    assert yolosurgery.verify(floats, crops.file(RIGHT[0], STATIC), images=images).passed
    report = yolosurgery.verify(floats, crops.file(BY_NAME["anchors too large 4%"], STATIC), images=images)
    assert "Even when both heads get the same input, B's box sizes" in report.failures[0]


def test_the_layers_of_a_repos_code_are_isolated(bench, release):
    crops = bench("crops_n")
    repo = stock.root_of(release())
    assert yolosurgery.verify(crops.path, crops.file(RIGHT[0], STATIC), repo=repo).passed
    report = yolosurgery.verify(crops.path, crops.file(BY_NAME["anchors too large 4%"], STATIC), repo=repo)
    assert "Even when both heads get the same input, B's box sizes" in report.failures[0]


@pytest.mark.parametrize("precision", ["fp32", STATIC])
def test_scores_with_a_ceiling_that_the_images_never_reach_are_no_verdict(bench, precision):
    assert "B cannot give a score above 0.62" in bench("crops_n").verdict(CAPPED, precision)


@pytest.mark.parametrize("precision", ["fp32", STATIC])
def test_a_ceiling_on_classes_that_the_images_lack_is_no_verdict(bench, precision):
    doubt = bench("yolov5n").verdict(BY_NAME["two unseen classes capped at 0.24"], precision)
    assert "cannot give a score above 0.24 for 'hair drier', 'toothbrush'" in doubt


def test_a_free_size_is_tried_at_another_size(bench):
    assert bench("crops_n").verdict(BY_NAME["raw heads of any size"], "fp32").passed
    report = bench("crops_n").verdict(BY_NAME["a free size with a constant grid"], "fp32")
    assert not report.passed
    assert "traced as a constant" in report.failures[0]


def test_a_loose_limit_does_not_validate_a_damaged_int8_graph(bench, few_crops):
    crops = bench("crops_n")
    data = few_crops(crops.metadata.names, list(range(6)))
    verdict = crops.verdict(BY_NAME["noise in every weight 12%"], STATIC, data=data, max_map_drop=0.6)
    assert isinstance(verdict, str) or not verdict.passed


def test_prototypes_that_moved_by_one_cell_fail(bench):
    report = bench("segmenter").verdict(Case("", prototypes=lambda masks: masks.roll(1, 3)), STATIC)
    assert "B's mask prototypes are moved right." in report.failures


def test_one_labelled_image_validates_nothing(bench, few_crops):
    crops = bench("crops_n")
    data = few_crops(crops.metadata.names, list(range(6)))
    for image in sorted((data.parent / "images").iterdir())[1:]:
        image.unlink()
    doubt = crops.verdict(BY_NAME["one channel in the neck off by 5%"], STATIC, data=data, max_map_drop=0.5)
    assert "pass data= with 16 images or more" in doubt


@pytest.mark.filterwarnings("ignore")
def test_every_position_in_a_fixed_batch_is_checked(small, tmp_path):
    model = eval_copy(yolosurgery.load(small).model)
    path = tmp_path / "batch.onnx"
    for order, passes in (([0, 1, 2], True), ([0, 0, 2], False)):
        module = torch.nn.Sequential(model)
        module.forward = functools.partial(lambda order, images: model(images)[0][order], order)
        torch.onnx.export(module.eval(), (torch.zeros(3, 3, 64, 64),), path, dynamo=False)
        report = yolosurgery.verify(small, path)
        assert report.passed == passes
        assert all("In a batch of 3" in line for line in report.failures)


ON_THAT_CPU = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
for setting in sys.argv[3:]:
    options.add_session_config_entry(*setting.split("="))
session = onnxruntime.InferenceSession(sys.argv[1], options)
numpy.save(sys.argv[2], session.run(None, {"images": numpy.load(sys.argv[2])})[0])
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has these kernels")
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_cpu_without_vnni_computes_the_same(small, tmp_path, form):
    emulator = shutil.which("qemu-x86_64") or missing("needs qemu-user, to imitate an older CPU")
    path = tmp_path / "model.onnx"
    images = tiny.images(size=(64, 64))
    yolosurgery.export(small, path, imgsz=64, raw_heads=True)
    unsigned = {"activation_type": quantization.QuantType.QUInt8}
    graphs.quantised(path, path, [images], quant_format=quantization.QuantFormat[form], **unsigned)
    here = next(iter(OnnxRunner(path).run(images).arrays.values())).numpy()

    def error_there(settings):
        np.save(tmp_path / "array.npy", images.numpy())
        command = [emulator, "-cpu", "Haswell", sys.executable, "-c", ON_THAT_CPU, path, tmp_path / "array.npy"]
        subprocess.run([*command, *map("=".join, settings.items())], check=True, capture_output=True)
        return np.abs(np.load(tmp_path / "array.npy") - here).mean()

    assert error_there(PORTABLE_INT8_SETTINGS) < error_there({}) / 5
