"""`optimize` on a real model. Most tests count MACs as the cost, so that no outcome depends on the machine's load."""

import itertools
import json
import math
import os
import shutil
import signal
from pathlib import Path

import onnx
import pytest

import yolosurgery
from tests import built, material, tiny
from tests.environments import shell_words
from yolosurgery import InputError, OutputError, ParityError, RequestError
from yolosurgery.data.probes import sample_photos
from yolosurgery.deploy import onnx_quantiser
from yolosurgery.recovery import scoring
from yolosurgery.search import photos as photo_split
from yolosurgery.search import trained_levers

ONLY_SIZES = "rewrites,int8,levels,training"
TRAINING_PHOTOS = material.SHARED / "crops" / "train" / "images"


def macs(path):
    """Return the MACs of an ONNX file's convolutions. Those of a quantised one count half."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    shapes = {value.name: [side.dim_value for side in value.type.tensor_type.shape.dim] for value in graph.value_info}
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    convs = [node for node in graph.node if node.op_type == "Conv"]
    total = sum(math.prod(shapes[node.output[0]]) * math.prod(shapes[node.input[1]][1:]) for node in convs)
    return total / 2 if any(node.op_type == "QuantizeLinear" for node in graph.node) else total


@pytest.fixture
def optimize(shared, crops, tmp_path, monkeypatch):
    """Optimise crops_n into the current folder, as if it had been trained at 192 px."""
    monkeypatch.chdir(tmp_path)

    def run(**options):
        defaults = {"images": crops.with_name("train.txt"), "trained_imgsz": 192, "cost": macs, "without": ONLY_SIZES}
        return yolosurgery.optimize(shared("crops_n"), "fast.onnx", **defaults | options)

    return run


def files_here():
    return sorted(os.listdir())


def replay(report, cli):
    """Run the printed commands anew, and return whether they give the same files."""
    written = [Path(info.path) for info in (report.checkpoint, report.output) if info]
    contents = [path.read_bytes() for path in written]
    for path in written:
        path.unlink()
    for command in report.commands:
        result = cli(*shell_words(command)[1:])
        assert result.exit_code == 0, result.output
    return [path.read_bytes() for path in written] == contents


@pytest.fixture
def scored(monkeypatch):
    """The paths of the photos for the choice, and then of those for the report."""
    parts = []

    def load_photos(paths, *arguments):
        parts.append(set(map(str, paths)))
        return scoring.load_photos(paths, *arguments)

    monkeypatch.setattr("yolosurgery.search.optimize.load_photos", load_photos)
    return parts


def test_int8_meets_the_goal_and_the_commands_reproduce_it(optimize, cli, scored):
    report = optimize(speedup=1.9, without="size,rewrites,levels,training", report="fast.html")
    assert (report.verdict, report.export.verdict, report.result.precision) == ("OPTIMIZED", "PASS", "int8")
    assert report.result.cost == macs("fast.onnx") <= report.candidates[0].cost / 1.9
    assert files_here() == ["fast.html", "fast.onnx", "fast_onnx_images.txt"]
    assert "estimated to lose" in repr(report)
    assert Path("fast.html").read_text("utf-8").count('class="chosen"') == 1

    selection, held_out = scored
    assert len(held_out) == report.settings.report_images == 16
    assert not held_out & (selection | set(Path("fast_onnx_images.txt").read_text().splitlines()))
    assert replay(report, cli)


def test_with_labels_the_map_is_that_of_verify(optimize, crops, shared, scored):
    report = optimize(images=None, data=crops, max_map_drop=0.3, imgsz=160, trained_imgsz=None)
    assert not report.settings.is_estimate
    assert "estimat" not in repr(report)
    assert report.result.image_size == [160, 160]
    assert report.result.speedup == pytest.approx(4)

    Path("half.txt").write_text("\n".join(scored[1]))
    Path("half.yaml").write_text(crops.read_text().replace("valid.txt", "half.txt"))
    check = yolosurgery.verify(shared("crops_n"), "fast.onnx", data="half.yaml")
    assert report.result.accuracy == pytest.approx(check.accuracy.overall.map50_95.b, abs=1e-4)


def test_a_goal_out_of_reach_writes_nothing_and_names_the_nearest(optimize):
    with pytest.raises(ParityError, match="No candidate is 30× as fast.*The nearest is") as caught:
        optimize(speedup=30)
    report = caught.value.report
    assert files_here() == []
    assert report.verdict == "FAIL"
    assert 1.2 < report.nearest.speedup < 30
    assert report.nearest.accuracy > report.candidates[0].accuracy / 2


def test_a_file_that_is_slower_when_timed_again_is_not_written(optimize):
    def slow_once_exported(path):
        is_final = path.is_relative_to(Path.cwd())
        return macs(path) * (1.3 if is_final else 1)

    report = optimize(speedup=1.4, cost=slow_once_exported)
    assert report.result.image_size == [128, 128]  # 160 px is fast enough only in the search
    assert report.result.speedup >= 1.4
    assert any(note.startswith("160 px was passed over") for note in report.notes)


def test_a_file_that_loses_too_much_on_the_other_photos_is_not_written(optimize, monkeypatch):
    scorers = []

    def worse_on_the_second_part(photos, original, *arguments):
        scorer = scoring.make_scorer(photos, original, *arguments)
        if scorers:
            scorer.compare = lambda candidate, size: scorer.compare_resized(original, (64, 64))
        scorers.append(scorer)
        return scorer

    monkeypatch.setattr("yolosurgery.search.optimize.make_scorer", worse_on_the_second_part)
    with pytest.raises(ParityError) as caught:
        optimize(max_map_drop=0.15, imgsz=160)
    assert "missed the goal on the other images" in repr(caught.value.report)
    assert files_here() == []


def test_a_graph_that_fails_its_verification_gives_way_to_the_next(optimize, monkeypatch):
    quantise = onnx_quantiser.Quantiser.quantise

    def with_other_class_names(self, takes_layer):
        model = onnx.load_from_string(quantise(self, takes_layer))
        (names,) = (entry for entry in model.metadata_props if entry.key == "names")
        names.value = names.value.replace("banana", "apple")
        return model.SerializeToString()

    monkeypatch.setattr(onnx_quantiser.Quantiser, "quantise", with_other_class_names)
    monkeypatch.setattr("yolosurgery.search.untrained_levers.UntrainedLevers._fastest_of", lambda *_: None)
    report = optimize(speedup=1.4, without="rewrites,levels,training")
    assert report.result.precision == "fp32"
    assert "Rejected 192 px, INT8. Its export did not pass" in " ".join(repr(report).split())
    assert files_here() == ["fast.onnx"]


def test_ctrl_c_writes_the_best_so_far(optimize):
    def interrupt(done, total, text):
        if text.startswith("best: 160 px") and not interrupted:
            interrupted.append(text)
            signal.raise_signal(signal.SIGINT)

    interrupted = []
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        report = optimize(speedup=1.4, without=None, progress=interrupt)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (report.stopped_by, report.result.description) == ("interrupt", "160 px")
    assert files_here() == ["fast.onnx"]


def test_the_time_limit_ends_the_search(optimize):
    with pytest.raises(ParityError) as caught:
        optimize(speedup=1.4, minutes=0.0001)
    assert caught.value.report.stopped_by == "time"
    assert "--minutes" in repr(caught.value.report)


@pytest.mark.slow
def test_an_int8_candidate_is_the_file_that_is_written(optimize):
    timed = []

    def cost(path):
        timed.append(path.read_bytes())
        return macs(path)

    optimize(speedup=1.1, imgsz=160, int8=True, cost=cost, without="rewrites,levels,training")
    *candidates, written = timed
    assert written.startswith(tuple(candidates))  # its history follows the graph


@pytest.fixture
def optimize_by_pruning(saved, brief, monkeypatch, tmp_path_factory):
    """Optimise a tiny model into the current folder, with pruning as the only lever and two steps for a trial."""
    monkeypatch.setattr(photo_split, "_MIN_PART", 16)
    monkeypatch.setattr(photo_split, "MIN_TRAINING_PHOTOS", 16)
    monkeypatch.setattr(trained_levers, "_TRIAL_STEPS", 2)
    monkeypatch.chdir(tmp_path_factory.mktemp("outputs"))
    photos = built.crops_of_the_sample_photos(tmp_path_factory.mktemp("photos"), 48)
    model = saved(tiny.model(width_multiple=2.0, nc=2))
    options = {"images": photos, "speedup": 1.1, "imgsz": 64, "without": "rewrites,int8,levels,relu"}
    return lambda cost: yolosurgery.optimize(model, "fast.onnx", cost=cost, **options)


@pytest.mark.slow
def test_a_trained_model_has_the_speed_of_its_trial(optimize_by_pruning, monkeypatch):
    variant_for = trained_levers.TrainedLevers._variant_for
    monkeypatch.setattr(trained_levers, "_TRIAL_STEPS", 4)
    monkeypatch.setattr(
        trained_levers.TrainedLevers, "_variant_for", lambda self, plan, steps: variant_for(self, plan, min(steps, 5))
    )
    monkeypatch.setattr(trained_levers.Planner, "is_worth_training", lambda *_: True)  # this model has nothing to lose
    drift = itertools.count()
    report = optimize_by_pruning(lambda path: macs(path) + next(drift))
    speedups = {candidate.description: candidate.speedup for candidate in report.candidates}
    (trained,) = (description for description in speedups if "5 steps" in description)
    assert speedups[trained] == speedups[trained.replace("5 steps", "4 steps")]


@pytest.mark.slow
def test_it_trains_if_nothing_else_meets_the_goal(optimize_by_pruning, cli, monkeypatch):
    monkeypatch.setattr(trained_levers, "_MIN_STEPS", 10**9)
    report = optimize_by_pruning(macs)
    assert "pruned by" in report.result.description
    assert report.result.speedup >= 1.1
    assert files_here() == ["fast.onnx", "fast_onnx_images.txt", "fast_onnx_optimized.pt"]
    assert report.export.source.path == "fast_onnx_optimized.pt"
    assert "--prices 8,0" in " ".join(shell_words(report.commands[0]))  # which is what counting MACs comes to
    assert replay(report, cli)


def test_the_command_line_times_it_for_real(shared, crops, cli, tmp_path):
    arguments = ["--images", crops.with_name("train.txt"), "--trained-imgsz", 256, "--imgsz", 192, "--threads", 1]
    result = cli(
        "optimize",
        shared("crops_n"),
        tmp_path / "fast.onnx",
        *arguments,
        "--speedup",
        1.05,
        "--without",
        ONLY_SIZES,
        "--json",
    )
    report = json.loads(result.stdout)
    low, high = report["result"]["speedup_interval"]
    assert low < report["result"]["speedup"] < high
    assert report["settings"]["runtime"] == "onnxruntime"
    assert "The candidates so far" in result.stderr
    assert yolosurgery.inspect(tmp_path / "fast.onnx").inputs[0].shape == [1, 3, 192, 192]


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("a.onnx", {"speedup": None}, "needs a goal"),
        ("a.onnx", {"images": None}, "Add images="),
        ("a.onnx", {"speedup": 0.5}, "must be above 1"),
        ("a.onnx", {"without": "speed"}, "takes any of size"),
        ("a.onnx", {"int8": True, "without": "int8"}, "contradict"),
        ("a.onnx", {"for_": "tensorrt"}, "cannot be timed here.*cost="),
        ("a.onnx", {"for_": "ncnn"}, "End the output's name in .param"),
        ("a.onnx", {"imgsz": 100}, "multiple of the stride"),
        ("a.onnx", {"cost": 3}, "takes a function"),
        ("a.pt", {}, "does not say which format"),
    ],
)
def test_bad_requests(small, tmp_path, output, options, message):
    photo = sample_photos()[0]
    with pytest.raises(RequestError, match=message):
        yolosurgery.optimize(small, tmp_path / output, **{"speedup": 2, "images": photo, **options})
    assert list(tmp_path.iterdir()) == [small]


def test_a_live_model_is_refused(tmp_path):
    with pytest.raises(RequestError, match="Save the model first"):
        yolosurgery.optimize(tiny.model(), tmp_path / "a.onnx", speedup=2, images=tmp_path)


def test_photos_that_can_show_no_loss_are_refused(optimize, photos, tmp_path):
    folder = tmp_path / "photos"
    folder.mkdir()
    for number in range(16):
        shutil.copy(next(TRAINING_PHOTOS.iterdir()), folder / f"{number}.jpg")
    with pytest.raises(InputError, match="has 1 usable image"):
        optimize(speedup=2, images=folder)
    with pytest.raises(InputError, match="cannot show what a faster one loses"):
        optimize(speedup=2, images=photos, trained_imgsz=None)


def test_a_cost_that_the_baseline_lacks_is_refused(optimize):
    with pytest.raises(RequestError, match="int8=True"):
        optimize(speedup=2, cost=lambda path: None)


def test_an_earlier_checkpoint_is_not_replaced(optimize):
    Path("fast_onnx_optimized.pt").write_text("hours of training")
    with pytest.raises(OutputError, match="fast_onnx_optimized.pt already exists"):
        optimize(speedup=2)
