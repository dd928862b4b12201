"""Files record what was done to them, and a history never vouches for a model that has changed since."""

import getpass
import json
import shutil
import sys
from dataclasses import replace

import onnx
import pytest
import torch

import yolosurgery
from tests import material, tiny
from tests.faults import plant_in_stem, swap_phases
from yolosurgery.model import history
from yolosurgery.options import ConvertOptions, ExportOptions, MergeOptions
from yolosurgery.safety.files import sha256

GRAPHS = ["m.onnx", "m.tflite", "m.xml", "m_openvino_model", "m.param", "m_ncnn_model", "m.mlpackage"]


def steps(source):
    return [(step.command, step.verdict) for step in yolosurgery.inspect(source).history]


def edit(path, change):
    """Change a checkpoint as a training script of the user's would, which keeps all that it does not know."""
    checkpoint = yolosurgery.load(path)
    with torch.no_grad():
        change(checkpoint.content)
    yolosurgery.save(checkpoint, path, force=True)


def train(model):
    model.model[1].conv.weight[0, 0, 0, 0] += 0.01


def test_each_step_has_its_source_options_version_and_verdict(small, converted, cli, tmp_path):
    first = converted(small)
    second = converted(first, act="leaky", slope=0.2, allow_lossy=True, rename_class={"cat": "lynx"})
    yolosurgery.export(second, tmp_path / "m.onnx", imgsz=64, input="bgr")
    assert steps(small) == []
    found = json.loads(cli("inspect", tmp_path / "m.onnx", "--json").stdout)["history"]
    assert [step.pop("source_sha256") for step in found] == [[sha256(path)] for path in (small, first, second)]
    assert {step.pop("version") for step in found} == {yolosurgery.__version__}
    lossy = {"rename_class": {"cat": "lynx"}, "act": "leaky", "slope": 0.2, "allow_lossy": True}
    assert found == [
        {"command": "convert", "options": {"stem": "conv"}, "verdict": "PASS", "branch": []},
        {"command": "convert", "options": lossy, "verdict": "CHANGED", "branch": []},
        {"command": "export", "options": {"imgsz": [64, 64], "input": "bgr"}, "verdict": "PASS", "branch": []},
    ]
    printed = cli("inspect", second).stdout
    assert "convert --stem conv" in printed
    assert sha256(first)[:12] in printed


def test_the_same_input_gives_the_same_bytes_wherever_it_lies(small, quick, cli, tmp_path):
    folder = tmp_path / "elsewhere"
    shutil.copytree(quick["recover"], folder / "photos")
    shutil.copyfile(small, folder / "a.pt")
    yolosurgery.convert(small, tmp_path / "new.pt")
    cli("convert", folder / "a.pt", folder / "b.pt", "--stem", "conv", "--force", "--report", folder / "page.html")
    assert sha256(tmp_path / "new.pt") == sha256(folder / "b.pt")

    yolosurgery.convert(small, tmp_path / "relu.pt", act="relu", **quick)
    yolosurgery.convert(folder / "a.pt", folder / "c.pt", act="relu", **{**quick, "recover": folder / "photos"})
    assert sha256(tmp_path / "relu.pt") == sha256(folder / "c.pt")
    (step,) = yolosurgery.inspect(folder / "c.pt").history
    assert step.options["recover"] is True
    assert getpass.getuser() not in str(step)


@pytest.mark.parametrize("options_class", [ConvertOptions, ExportOptions, MergeOptions])
def test_no_option_that_names_a_file_is_recorded_by_its_value(options_class):
    options = options_class() if options_class is MergeOptions else options_class("a", "b")
    for name, option in options_class.declared().items():
        if option.declaration.metavar in ("PATH", "DIR", "EXE", "IMAGES", "DATA.yaml", "MODEL.yaml", "OUT.html"):
            assert replace(options, **{name: "/home/someone"}).for_history() in ({}, {name: True})
    assert options.for_history() == {}


@pytest.mark.parametrize("name", ["v1.0", "v3.1", "v5.0_fused", "v7.0_seg", material.CLASSIFIER, material.MIDRUN])
def test_a_history_holds_for_every_kind_of_checkpoint(shared, convert, name):
    path, report = convert(shared(name), strip=True)
    assert steps(path) == [("convert", report.verdict)]


@pytest.mark.parametrize(
    "options", [{"target": "ultralytics"}, {"target": "v4.0"}, {"classes": "dog", "target": "v7.0"}, {"strides": 8}]
)
def test_a_history_holds_in_every_stored_form(small, converted, options):
    path = converted(converted(small, **options), act="relu", allow_lossy=True)
    assert steps(path) == [("convert", "PASS"), ("convert", "CHANGED")]


@pytest.mark.parametrize("key", ["model", "ema"])
def test_later_training_ends_the_claim(saved, converted, cli, tmp_path, key):
    path = converted(saved(tiny.model(), ema=tiny.model(), updates=3))
    edit(path, lambda content: train(content[key]))
    assert steps(path) == [("convert", "PASS"), ("unknown", None)]
    assert "No verdict above holds" in cli("inspect", path).stdout
    assert steps(converted(path, stem="focus")) == [("convert", "PASS"), ("unknown", None), ("convert", "PASS")]


def test_another_activation_ends_the_claim(small, converted):
    path = converted(small)
    edit(path, lambda content: setattr(content["model"].model[1], "act", torch.nn.ReLU()))
    assert steps(path)[-1] == ("unknown", None)


def test_a_live_rewrite_is_recorded_until_the_model_trains(tmp_path):
    model = tiny.model()
    yolosurgery.rewrite(model, stem="focus")
    assert steps(model) == []
    yolosurgery.rewrite(model, stem="conv")
    yolosurgery.save(model, tmp_path / "a.pt")
    assert steps(tmp_path / "a.pt") == [("rewrite", "PASS")]
    assert yolosurgery.inspect(model).history[0].source_sha256 == [None]
    with torch.no_grad():
        train(model)
    yolosurgery.export(model, tmp_path / "a.onnx", imgsz=64)
    assert steps(tmp_path / "a.onnx") == [("rewrite", "PASS"), ("unknown", None), ("export", "PASS")]


def test_a_merge_keeps_the_history_of_each_source(small, converted, tmp_path):
    other = converted(small, rename_class={"cat": "lynx"})
    yolosurgery.merge(small, other, tmp_path / "both.pt", shared_classes="first")
    earlier, merge = yolosurgery.inspect(tmp_path / "both.pt").history
    assert (earlier.command, earlier.branch) == ("convert", [1])
    assert (merge.source_sha256, merge.verdict) == ([sha256(small), sha256(other)], "PASS")
    assert merge.options == {"shared_classes": "first"}


def test_a_history_never_stands_in_for_a_check(small, converted, monkeypatch):
    wrong = converted(small)
    checkpoint = yolosurgery.load(wrong)
    claim = history.of_weights(checkpoint.weights)
    with torch.no_grad():
        checkpoint.model.model[1].conv.weight.mul_(2)
    history.record(checkpoint.weights, claim)
    yolosurgery.save(checkpoint, wrong, force=True)
    assert steps(wrong) == [("convert", "PASS")]
    assert not yolosurgery.verify(small, wrong, imgsz=64).passed
    focus = converted(wrong, stem="focus")
    plant_in_stem(monkeypatch, swap_phases)
    with pytest.raises(yolosurgery.ParityError):
        converted(focus)


STEP = {"command": "convert", "source_sha256": [], "options": {}, "version": "1", "verdict": "PASS", "branch": []}
DAMAGE = [
    {"source_sha256": [3]},
    {"options": {"a": [[1]]}},
    {"verdict": "CERTIFIED"},
    {"verdict": []},
    {"branch": ["x"]},
    {"command": None},
]


@pytest.mark.parametrize(
    "text",
    [3, "", "{", "[]", "[" * 10**5, '{"steps": [3], "digest": ""}']
    + [json.dumps({"digest": "", "steps": [STEP | damage]}) for damage in DAMAGE],
    ids=lambda text: str(text)[-30:],
)
def test_a_damaged_history_claims_nothing(saved, converted, text):
    model = tiny.model()
    setattr(model, history.KEY, text)
    assert steps(converted(saved(model))) == [("unknown", None), ("convert", "PASS")]


@pytest.mark.slow
@pytest.mark.parametrize("name", GRAPHS)
def test_every_format_records_it(small, converted, tmp_path, name):
    if name.endswith(".mlpackage") and sys.platform == "win32":
        pytest.skip("coremltools cannot write a model on Windows")
    report = yolosurgery.export(converted(small), tmp_path / name, imgsz=64)
    expected = [("convert", "PASS"), ("export", report.verdict)]
    assert steps(tmp_path / name) == expected
    assert report.verification.b.sha256 == report.output.sha256 == sha256(report.output.path)

    graph = tmp_path / report.output.path
    weights = graph.with_suffix(".bin") if graph.suffix in (".xml", ".param") else graph
    weights = next(graph.rglob("weight.bin")) if graph.is_dir() else weights
    content = bytearray(weights.read_bytes())
    kernel = yolosurgery.load(small).model.model[-1].m[0].weight.detach().float().flatten()[:1]
    content[content.index(kernel.numpy().tobytes())] ^= 1
    weights.write_bytes(content)
    assert steps(tmp_path / name) == [*expected, ("unknown", None)]


def test_an_onnx_file_may_be_saved_again_but_not_changed(small, tmp_path):
    path = tmp_path / "m.onnx"
    yolosurgery.export(small, path, imgsz=64, nms=True)
    model = onnx.load(path)
    onnx.checker.check_model(model)
    onnx.save(model, path)
    assert steps(path) == [("export", "PASS")]
    next(node for node in model.graph.node if node.op_type == "Sigmoid").op_type = "Relu"
    onnx.save(model, path)
    assert steps(path) == [("export", "PASS"), ("unknown", None)]


def test_a_failing_graph_that_was_changed_on_purpose_points_to_accuracy_only(shared, cli, tmp_path):
    old = shared("crops_n")
    yolosurgery.convert(old, tmp_path / "new.pt", strides="16,32")
    yolosurgery.export(tmp_path / "new.pt", tmp_path / "changed.onnx", imgsz=96)
    yolosurgery.export(old, tmp_path / "plain.onnx", imgsz=96)
    yolosurgery.convert(old, tmp_path / "relu.pt", act="relu", allow_lossy=True)

    changed = cli("verify", old, tmp_path / "changed.onnx", "--report", tmp_path / "page.html")
    assert changed.exit_code == 1
    assert "--accuracy-only" in changed.stdout
    assert "page.html" in changed.stderr
    plain = cli("verify", tmp_path / "relu.pt", tmp_path / "plain.onnx")
    assert plain.exit_code == 1
    assert "--accuracy-only" not in plain.stdout
