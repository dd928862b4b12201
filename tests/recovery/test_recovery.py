"""--recover gets accuracy back, for every kind of model, and writes an ordinary checkpoint."""

import json
import re
from pathlib import Path

import pytest
import torch

import yolosurgery
from tests import built, material, tiny
from tests.faults import plant_in_stem, swap_phases
from tests.stock import TRAINING
from yolosurgery import InputError, ParityError, RequestError
from yolosurgery.data.images import InputFormat, load_image
from yolosurgery.model.copies import trainable_copy
from yolosurgery.model.network import Network
from yolosurgery.nn.roots import normalise_imagenet
from yolosurgery.nn.torch_layers import batch_norms_in
from yolosurgery.recovery import precision, trainer
from yolosurgery.recovery.conditioning import rescale_high_curvature_filters
from yolosurgery.recovery.optimizer import ShampooOptimizer

WIDE = {"width_multiple": 2.0, "nc": 2}
RELU = {"act": "relu"}


def test_a_trained_model_gets_most_of_its_map_back(shared, crops, cli, converted, yolov5, tmp_path, brief):
    """A short run on 28 photos. Without recovery, either change leaves the model finding nothing."""
    old = shared("crops_n")
    new = tmp_path / "new.pt"
    lossy = ["--act", "relu", "--prune", 0.2]
    result = cli("convert", old, new, *lossy, "--recover", crops, "--data", crops, "--steps", 10, "--json")
    recovery = json.loads(result.stdout)["recovery"]
    both = recovery["accuracy"]["overall"]["map50_95"]
    assert result.exit_code == 0
    assert recovery["image_size"] == [320, 320]
    assert (recovery["photos"], recovery["held_out"], recovery["steps"]) == (28, 4, 10)
    assert both["b"] > 0.6 * both["a"] > 0.3
    assert recovery["after"]["score"] > recovery["before"]["score"] + 0.4
    lossy_file = converted(old, act="relu", prune=0.2, allow_lossy=True)
    unrecovered = yolosurgery.verify(old, lossy_file, data=crops, accuracy_only=True)
    assert unrecovered.accuracy.overall.map50_95.b < 0.05
    assert unrecovered.accuracy.overall.map50_95.a == pytest.approx(both["a"])
    images = tiny.images().numpy()
    left_out, rebuilt = yolov5().rebuild(new, images)
    assert not left_out
    material.assert_agree(rebuilt, yolov5().predict(new, [images])[0])


CASES = {
    "ReLU": ({}, RELU),
    "Hardswish, from BottleneckCSP": ({"replace": {3: [-1, 1, "BottleneckCSP", [16]]}}, {"act": "hardswish"}),
    "LeakyReLU, with ghosts and attention": (
        {
            "replace": {
                3: [-1, 1, "C3Ghost", [16]],
                8: [-1, 1, "C3TR", [16]],
                6: [-1, 1, "nn.ConvTranspose2d", [16, 2, 2]],
            }
        },
        {"act": "leaky"},
    ),
    "gray": ({"ch": 1}, RELU),
    "masks": ({"replace": {9: [[8, 5], 1, "Segment", ["nc", "anchors", 8, 16]]}}, {**RELU, "prune": 0.2}),
    "fresh blocks": ({"replace": {3: [-1, 3, "C3", [16]]}}, {"c3": "full-fresh"}),
    "everything": ({}, {**RELU, "prune": 0.3, "c3": "full-fresh"}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_change(saved, convert, yolov5, request, case):
    quick = request.getfixturevalue("few_steps" if case == "masks" else "quick")
    settings, options = CASES[case]
    new, report = convert(saved(tiny.model(**WIDE, **settings).half()), **options, **quick)
    recovery = report.recovery
    images = tiny.images(settings.get("ch", 3)).numpy()
    # A seeded model has hundreds of boxes with near-equal scores, so NMS leaves little agreement to win.
    assert 1 - recovery.after.score < 0.8 * (1 - recovery.before.score)
    assert recovery.after.score == pytest.approx(max(point.score for point in recovery.curve), abs=1e-3)
    assert {tensor.dtype for tensor in tiny.tensors(new).values()} == {torch.float16, torch.int64}
    yolov5().register()
    assert not yolov5().rebuild(new, images)[0]
    material.assert_agree(yolov5().predict(new, [images])[0], material.our_outputs(new, images))


def test_the_smallest_recovery(small, convert, tmp_path, brief):
    """The one recovery among the fast tests. It has a few photos of its own."""
    folder = built.crops_of_the_sample_photos(tmp_path, 16)
    _, report = convert(small, **RELU, prune=0.2, recover=folder, imgsz=32, steps=2, batch=4, device="cpu")
    assert report.recovery.after.score > report.recovery.before.score


def test_a_narrower_bottleneck_csp(saved, convert, quick):
    _, report = convert(saved(tiny.model(replace={3: [-1, 1, "BottleneckCSP", [96]]}, nc=2)), prune=0.5, **quick)
    (block,) = (n for n in report.widths if n.layer == 3)
    recovery = report.recovery
    assert block.after[1] < block.before[1]
    assert 1 - recovery.after.score < 0.8 * (1 - recovery.before.score)


def test_a_fused_model(saved, convert, quick):
    new, report = convert(saved(tiny.fuse(tiny.model(**WIDE))), **RELU, prune=0.2, **quick | {"steps": 20})
    recovery = report.recovery
    assert yolosurgery.inspect(new).fused
    assert 1 - recovery.after.score < 0.7 * (1 - recovery.before.score)


def test_a_classifier(shared, converted, few_steps, crops, yolov5):
    old = shared(material.CLASSIFIER)
    options = {**RELU, "prune": 0.2}
    paths = map(Path, crops.with_name("valid.txt").read_text().splitlines()[:8])
    images = normalise_imagenet(torch.cat([load_image(p, InputFormat((96, 96), 3, None, True)).tensor for p in paths]))
    files = (
        converted(old),  # the original holds a PosixPath, which YOLOv5 cannot load on Windows
        converted(old, **options, allow_lossy=True),
        converted(old, **options, **{**few_steps, "recover": crops, "imgsz": 96}),
    )
    original, before, after = (yolov5().predict(path, [images.numpy()])[0][0] for path in files)
    assert (after - original).std() < 0.5 * min((before - original).std(), original.std())
    with pytest.raises(RequestError, match="box mAP"):
        converted(shared(material.CLASSIFIER), **RELU, **few_steps, data=material.COCO128 / "data.yaml")


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
def test_distillation_improves_on_the_refit_in_each_arithmetic(saved, convert, quick, monkeypatch, dtype):
    monkeypatch.setattr(precision, "native_half_dtype", lambda device: dtype)
    monkeypatch.setattr(trainer, "refit", lambda *arguments: None)  # which leaves the steps all of the work
    _, report = convert(saved(tiny.model()), **RELU, **{**quick, "steps": 80})
    first, *_, last = report.recovery.curve
    assert report.recovery.arithmetic == str(dtype or torch.float32).removeprefix("torch.")
    assert last.score > first.score + 0.05
    assert report.recovery.best_step == 80


def test_it_never_ends_below_where_it_began(small, convert, quick, monkeypatch):
    def ruin(model):
        for parameter in model.root.parameters():
            parameter.data.fill_(float("nan") if parameter.ndim == 1 else 1)

    students = []
    adapt = ShampooOptimizer.__init__
    monkeypatch.setattr(ShampooOptimizer, "__init__", lambda self, model: students.append(model) or adapt(self, model))
    monkeypatch.setattr(ShampooOptimizer, "step", lambda *arguments: ruin(students[-1]))
    after_refit, _ = convert(small, **RELU, **{**quick, "steps": 0})
    new, report = convert(small, **RELU, **quick)
    tiny.assert_same_tensors(new, after_refit)
    assert report.recovery.best_step == 0
    assert report.recovery.curve[-1].score == 0

    monkeypatch.setattr(trainer, "refit", lambda context, *arguments: ruin(context.student))
    new, report = convert(small, **RELU, **{**quick, "steps": 0})
    tiny.assert_same_tensors(new, small)
    recovery = report.recovery
    assert recovery.best_step is None
    assert recovery.after == recovery.before
    assert report.verdict == "CHANGED"


def test_the_seed_decides_the_file(small, converted, quick):
    state = torch.get_rng_state()
    files = [converted(small, **RELU, prune=0.2, **quick, seed=seed).read_bytes() for seed in (1, 1, 2)]
    assert files[0] == files[1] != files[2]
    assert torch.equal(torch.get_rng_state(), state)


def test_batch_norm_has_the_statistics_of_the_new_weights(saved, converted, quick, photos, monkeypatch):
    """Or the first step of fine-tuning, in train mode, would undo the recovery."""
    monkeypatch.setattr("yolosurgery.recovery.distillation._SNAPSHOT_SAMPLES", 64)  # `quick` has too few for a variance
    old = saved(tiny.model(replace={3: [-1, 1, "BottleneckCSP", [16]]}))
    model = trainable_copy(yolosurgery.load(converted(old, **RELU, **quick)).model).eval()
    gaps = []

    def measure(norm, inputs):
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
        gaps.append(
            ((mean - norm.running_mean).abs() / variance.sqrt() + (variance / norm.running_var).log().abs()).median()
        )

    for norm in batch_norms_in(model):
        norm.register_forward_pre_hook(measure)
    model(torch.cat([load_image(path, InputFormat((64, 64), 3, None, False)).tensor for path in photos.iterdir()]))
    assert len(gaps) > 15
    assert max(gaps) < 0.5


def test_a_high_curvature_convolution_is_rescaled_and_computes_the_same():
    original = Network(tiny.model())
    shrunk = Network(tiny.model())
    conv = shrunk.layers[2].conv
    norm = shrunk.layers[2].bn
    conv.weight.data /= 16
    norm.running_mean /= 16
    norm.running_var /= 256
    batches = [torch.rand(4, 3, 64, 64, generator=torch.Generator().manual_seed(0))]
    assert not rescale_high_curvature_filters(original, original, batches)
    tensors = rescale_high_curvature_filters(shrunk, original, batches)
    assert tensors["model.2.conv.weight"].norm() > 4 * conv.weight.norm()
    expected = material.our_outputs(shrunk.root, tiny.images())
    shrunk.root.load_state_dict(tensors, strict=False)
    material.assert_agree(material.our_outputs(shrunk.root, tiny.images()), expected)


def test_exact_options_come_after_and_are_checked(small, convert, quick, yolov5, monkeypatch):
    exact = {"stem": "conv", "c3": "full", "classes": "bird,cat", "target": "v6.0"}
    plain = convert(small, **RELU, **quick)[0]
    images = tiny.images().numpy()
    new, report = convert(small, **RELU, **quick, **{**exact, "classes": None})
    assert report.parity.whole_model
    material.assert_agree(yolov5("v6.0").predict(new, [images])[0], material.our_outputs(plain, images))
    for target in ("v6.0", "ultralytics"):
        _, report = convert(small, **RELU, **quick, **{**exact, "target": target})
        recovery = report.recovery
        assert recovery.after.score == pytest.approx(max(point.score for point in recovery.curve), abs=1e-3)
    plant_in_stem(monkeypatch, swap_phases)
    with pytest.raises(ParityError, match="layer 0"):
        convert(small, **RELU, **quick, stem="conv")


def test_a_run_is_recovered_from_its_ema_and_keeps_no_training_state(saved, convert, quick):
    ema = tiny.model()
    midrun = saved(tiny.model(seed=1), ema=ema, epoch=3, updates=9, optimizer={"state": {}, "param_groups": []})
    new, report = convert(midrun, **RELU, **quick)
    assert any("dropped: epoch 3, EMA, optimizer" in note for note in report.notes)
    assert not yolosurgery.inspect(new).training_state
    tiny.assert_same_tensors(new, convert(saved(ema), **RELU, **quick)[0])


def test_the_gate(cli, crops, shared, tmp_path, monkeypatch, brief):
    monkeypatch.setattr(trainer, "refit", lambda *arguments: None)
    arguments = ["convert", shared("crops_n"), tmp_path / "new.pt", "--recover", crops, "--steps", 0, "--imgsz", 192]
    result = cli(
        *arguments, "--act", "relu", "--data", crops, "--max-map-drop", 0.1, "--report", tmp_path / "page.html"
    )
    assert result.exit_code == 1
    assert re.search(r"FAIL .*mAP50-95 drops by 0\.[3-9]", result.stdout)
    assert not (tmp_path / "new.pt").exists()
    assert "Recovery" in (tmp_path / "page.html").read_text()
    result = cli(*arguments, "--act", "relu")
    assert result.exit_code == 0
    assert "CHANGED" in result.stdout


def test_the_verdict_is_never_a_pass(small, cli, photos, tmp_path):
    result = cli(
        "convert",
        small,
        tmp_path / "new.pt",
        "--act",
        "hardswish",
        "--stem",
        "conv",
        "--recover",
        photos,
        "--imgsz",
        64,
        "--steps",
        0,
    )
    assert "CHANGED" in result.stdout
    assert "PASS" not in result.stdout
    assert "the same" not in result.stdout


@pytest.mark.parametrize("name", ["v6.0", None])
def test_a_live_model_in_training(small, yolov5, quick, name):
    assert yolov5(name).call("live_cases.recovery_in_training", small, str(quick["recover"])) is None


def test_stock_fine_tunes_it_with_every_tensor(saved, converted, quick, yolov5, few_images, tmp_path):
    new = converted(saved(tiny.model(nc=80, width_multiple=2.0).half()), **RELU, prune=0.3, **quick)
    arguments = ["--weights", new, "--data", few_images, "--epochs", 1, "--project", tmp_path, *TRAINING]
    assert re.search(r"Transferred (\d+)/\1 items", yolov5().run("train.py", *arguments, cwd=tmp_path))
    trained = yolosurgery.load(tmp_path / "run" / "weights" / "last.pt").weights.predicting
    assert trained.default_activation.name == "ReLU"


def test_a_repo_that_cannot_run_the_result_is_found_out_first(small, converted, quick, tmp_path):
    with pytest.raises(InputError, match="cannot load"):
        converted(small, **RELU, **quick, repo=tmp_path, progress=lambda *_: pytest.fail("the work began"))
