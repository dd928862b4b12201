import hashlib
import json
import shutil
import sys

import onnx
import pytest
import torch
from PIL import Image

import yolosurgery
from tests import graphs, material, tiny
from tests.faults import FAULTS
from yolosurgery import InputError, RequestError, UndecidedError
from yolosurgery.data.probes import sample_photos
from yolosurgery.model.copies import fused_eval_copy
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.metrics.detections import pair_detections

FP16_ONNX = material.SHARED / "checkpoints" / "trained" / "yolov5n_fp16.onnx"


def faulty(shared, fault):
    plant, name, words = FAULTS[fault]
    model = yolosurgery.load(shared(name)).model
    with torch.no_grad():
        plant(model)
    return shared(name), model, words


@pytest.mark.parametrize("as_onnx", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_fails_with_a_message_that_points_at_it(shared, saved, cli, tmp_path, fault, as_onnx):
    original, model, words = faulty(shared, fault)
    path = tmp_path / "faulty.onnx" if as_onnx else saved(model)
    if as_onnx:
        graphs.exported(model, path, (160, 160))
    result = cli("verify", original, path, "--imgsz", 160)
    assert result.exit_code == 1, result.stdout
    assert "FAIL" in result.stdout, result.stdout
    assert words in result.stdout, result.stdout


def test_ema_against_raw_weights(shared, saved):
    raw = saved(yolosurgery.load(shared(material.MIDRUN)).content["model"])
    report = yolosurgery.verify(shared(material.MIDRUN), raw, imgsz=128)
    assert not report.passed
    assert "raw weights" in report.likely_cause


def test_the_diverging_layer_is_found_across_a_renumbering(shared, saved, converted):
    original, model, _ = faulty(shared, "one channel in the neck")
    assert "cv3.conv.weight differs in channel 7" in yolosurgery.verify(original, saved(model), imgsz=256).likely_cause
    rewritten = converted(saved(model), stem="conv2-3", c3="full", spp="pool3")
    layer = yolosurgery.verify(original, rewritten, imgsz=256).first_divergence
    assert (layer.layer, layer.other_layer) == (20, 43)


@pytest.mark.parametrize("name", [material.YOLOV5N, "v5.0_p6", "v7.0_seg", material.CLASSIFIER, material.MIDRUN])
def test_exact_conversions_pass(shared, converted, name):
    new = converted(shared(name), stem="conv2-3", c3="full", spp="pool3", upsample="deconv")
    report = yolosurgery.verify(shared(name), new, imgsz=128)
    assert report.passed, report.failures
    assert report.changes, report.failures
    assert report.layers, report.failures


def test_a_third_party_fp16_export(shared, cli):
    result = cli("verify", shared(material.YOLOV5N), FP16_ONNX, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert (report["precision"], report["format_version"]) == ("fp16", 1)
    assert report["b"]["sha256"] == hashlib.sha256(FP16_ONNX.read_bytes()).hexdigest()
    assert report["detections"]["counts"]["matched"] >= 6
    assert report["tool_version"] == yolosurgery.__version__
    assert not yolosurgery.verify(shared(material.YOLOV5N), FP16_ONNX, box_tolerance=0.05).passed


@pytest.mark.parametrize("name", ["c3x_dwconv_coco_n", "user_tiny_sign", material.CLASSIFIER])
def test_that_export_fails_against_other_models(shared, name):
    assert not yolosurgery.verify(shared(name), FP16_ONNX, images=sample_photos()[0]).passed


def test_rounding_to_fp16_chooses_its_own_tolerances(saved):
    model = tiny.model()
    report = yolosurgery.verify(saved(model), saved(model.half()), imgsz=64)
    assert report.passed
    assert report.precision == "fp16"
    assert yolosurgery.verify(saved(model), saved(model.float()), imgsz=64).precision == "fp32"


def test_raw_heads_without_metadata_borrow_anchors_and_say_so(shared, tmp_path):
    yolosurgery.export(shared("user_windows_n"), tmp_path / "raw.onnx", imgsz=128, raw_heads=True)
    graph = onnx.load(tmp_path / "raw.onnx")
    del graph.metadata_props[:]
    graph.graph.output.reverse()
    onnx.save(graph, tmp_path / "raw.onnx")
    report = yolosurgery.verify(shared("user_windows_n"), tmp_path / "raw.onnx")
    assert report.passed
    assert "records no anchors" in report.notes[0]
    with pytest.raises(InputError, match="no anchors that fit"):
        yolosurgery.verify(tmp_path / "raw.onnx", tmp_path / "raw.onnx")


def prediction(*rows):
    table = torch.tensor([rows], dtype=torch.float32)
    return Prediction(table[..., :4], table[..., 4:])


def test_pairing_detections():
    a = prediction(
        [50, 50, 20, 20, 0.9, 0],
        [150, 50, 20, 20, 0.8, 0],
        [250, 50, 20, 20, 0.7, 0],
        [350, 50, 20, 20, 0.2501, 0],
        [450, 50, 20, 20, 0, 0],
    )
    b = prediction(
        [51, 50, 20, 20, 0.9, 0],
        [150, 50, 20, 20, 0.1, 0],
        [250, 50, 20, 20, 0, 0.7],
        [350, 50, 20, 20, 0.2499, 0],
        [450, 50, 20, 20, 0.6, 0],
    )
    counts = pair_detections(a, b, margin=1e-3).counts
    assert (counts.matched, counts.lost, counts.relabelled, counts.borderline, counts.gained) == (1, 1, 1, 1, 1)


def test_map_on_coco128(shared):
    """YOLOv5's val.py gives 0.551 and 0.350. It pads to rectangles with a border, which is worth about 0.005."""
    seen = []
    report = yolosurgery.verify(
        shared(material.YOLOV5N),
        shared(material.YOLOV5N),
        data=material.COCO128 / "data.yaml",
        progress=lambda *step: seen.append(step),
    )
    overall = report.accuracy.overall
    assert (overall.map50.a, overall.map50_95.b) == pytest.approx((0.551, 0.350), abs=0.005)
    assert report.passed
    assert (overall.instances, len(report.accuracy.classes), seen[-1]) == (929, 71, (128, 128))


def test_the_map_gate(shared, saved, few_images):
    original, model, _ = faulty(shared, "BGR for RGB")
    loose = {"data": few_images, "imgsz": 256, "box_tolerance": 255, "score_tolerance": 0.99, "max_changed": 0.99}
    for limit, fails in ((None, True), (0.3, False)):
        failures = yolosurgery.verify(original, saved(model), max_map_drop=limit, **loose).failures
        assert any("drops by" in line for line in failures) == fails


def test_unreadable_images_are_named_and_no_image_is_no_pass(small, cli, tmp_path):
    folder = tmp_path / "my [photos]"
    folder.mkdir()
    (folder / "broken.jpg").write_text("not a picture")
    result = cli("verify", small, small, "--images", folder)
    assert result.exit_code == 2
    assert "None of the 1 images is usable" in result.stderr
    shutil.copy(sample_photos()[0], folder / "büs.JPG")
    for source in (folder, tmp_path / "**" / "*"):
        report = yolosurgery.verify(small, small, images=source, imgsz=64)
        assert report.passed
        assert (report.images, len(report.skipped_images)) == (1, 1)
    assert "broken.jpg" in cli("verify", small, small, "--images", folder, "--imgsz", 64).stdout


def test_a_dead_model_and_a_graph_without_layer_names_is_no_pass(shared, tmp_path):
    yolosurgery.export(shared(material.MIDRUN), tmp_path / "dead.onnx", imgsz=64)
    graph = onnx.load(tmp_path / "dead.onnx")
    for node in graph.graph.node:
        node.name = ""
    onnx.save(graph, tmp_path / "dead.onnx")
    with pytest.raises(UndecidedError, match="proves nothing"):
        yolosurgery.verify(shared(material.MIDRUN), tmp_path / "dead.onnx")


def test_requests_that_cannot_run(small, shared, tmp_path, monkeypatch):
    (tmp_path / "fake.onnx").write_bytes(small.read_bytes())
    for other, options, error, message in (
        (FP16_ONNX, {"imgsz": 320}, RequestError, "320 and 640"),
        (small, {"imgsz": 100}, RequestError, "imgsz=128"),
        (small, {"device": "cuda:99"}, RequestError, "no CUDA device"),
        (small, {"max_map_drop": 0.1}, RequestError, "Add data="),
        (small, {"images": tmp_path / "none"}, InputError, "no images"),
        (tmp_path / "fake.onnx", {}, InputError, "not an ONNX model"),
    ):
        with pytest.raises(error, match=message):
            yolosurgery.verify(small, other, **options)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(RequestError, match="pip install onnx onnxruntime"):
        yolosurgery.verify(small, FP16_ONNX)


def test_other_storage_does_not_loosen_the_tolerances_for_a_changed_weight(shared, saved):
    model = yolosurgery.load(shared(material.YOLOV5N)).model.float()
    model.model[17].cv3.conv.weight.data[3] *= 1.01
    report = yolosurgery.verify(shared(material.YOLOV5N), saved(model), imgsz=128)
    assert report.precision == "fp32"
    assert report.first_divergence.layer == 17
    assert not report.passed


def test_features_that_differ_fail_even_if_these_outputs_agree(saved):
    model = tiny.model()
    model.model[-1].m[0].weight.data[:, 0] = 0
    original = saved(model)
    model.model[8].cv3.conv.weight.data[0] *= 2
    assert "features that the head reads differ" in yolosurgery.verify(original, saved(model), imgsz=64).failures[0]


def test_both_sets_of_anchors_in_an_old_file_count(shared, saved):
    checkpoint = yolosurgery.load(shared("v5.0"))
    checkpoint.model.model[-1].anchors.mul_(2)
    assert "v6.0 and later" in yolosurgery.verify(shared("v5.0"), checkpoint, imgsz=64).failures[0]
    assert "two sets of anchors" in yolosurgery.inspect(saved(checkpoint)).notes[0]


def test_a_map_gate_that_could_not_fail_is_no_pass(saved, few_images):
    untrained = saved(tiny.model(nc=80, seed=1))
    with pytest.raises(UndecidedError, match="could not drop"):
        yolosurgery.verify(untrained, untrained, data=few_images, imgsz=64, max_map_drop=0.05)


def test_blank_images_are_no_evidence(small, tmp_path):
    Image.new("RGB", (80, 60), "gray").save(tmp_path / "blank.png")
    with pytest.raises(InputError, match="all one colour"):
        yolosurgery.verify(small, small, images=tmp_path / "blank.png")


@pytest.mark.parametrize("name", ["crops_n", material.CLASSIFIER])
def test_a_model_against_some_of_its_own_classes(shared, converted, saved, tmp_path, name):
    subset = converted(shared(name), classes=[4, 1])
    yolosurgery.export(subset, tmp_path / "subset.onnx", imgsz=128)
    for pair in ((shared(name), subset), (tmp_path / "subset.onnx", shared(name))):
        report = yolosurgery.verify(*pair, imgsz=128)
        assert report.passed
        assert "These were compared, by name" in report.notes[0]
    mislabelled = yolosurgery.load(subset).model
    mislabelled.names = list(reversed(yolosurgery.inspect(subset).names))
    assert not yolosurgery.verify(shared(name), saved(mislabelled), imgsz=128).passed


def test_one_class_and_all_classes_in_another_order(shared, converted):
    for classes in ("carrot", [5, 4, 3, 2, 1, 0]):
        assert yolosurgery.verify(shared("crops_n"), converted(shared("crops_n"), classes=classes), imgsz=128).passed


@pytest.mark.parametrize("form", ["newer exporter", "external data"])
@pytest.mark.slow
def test_the_layer_is_named_in_other_forms_of_graph(saved, tmp_path, form):
    model = tiny.model()
    path = tmp_path / "model.onnx"
    original = saved(model)
    model.model[4].conv.weight.data[3] *= 1.2
    if form == "newer exporter":
        torch.onnx.export(fused_eval_copy(model), (torch.zeros(1, 3, 64, 64),), path, dynamo=True, verbose=False)
    else:
        onnx.save(graphs.exported(model, path), path, save_as_external_data=True, size_threshold=256)
    assert len(list(tmp_path.iterdir())) == 3
    assert yolosurgery.verify(original, path).first_divergence.layer == 4


def test_a_focus_in_doubt_is_neither_verified_nor_exported(shared, saved, tmp_path):
    checkpoint = yolosurgery.load(shared(material.HELMET))
    weight = checkpoint.model.model[0].conv.conv.weight.data
    weight[:, 3:9] = weight[:, 3:9].roll(3, 1)
    fork = saved(checkpoint)
    for attempt in (lambda: yolosurgery.verify(fork, fork), lambda: yolosurgery.export(fork, tmp_path / "fork.onnx")):
        with pytest.raises(InputError, match="phases in another order.*repo="):
            attempt()
    assert "phases 1 and 2 swapped" in yolosurgery.verify(shared(material.HELMET), fork, imgsz=128).likely_cause


def test_rounding_that_the_model_amplifies_has_one_policy(shared, converted, tmp_path):
    """Both are measured again in fp64 if both can be. A graph cannot, so the rounding sets its tolerance."""
    loud = yolosurgery.load(shared("v5.0_p6"))
    loud.model.float().model[-1].anchor_grid.mul_(10)
    loud.model.model[-1].anchors.mul_(10)
    yolosurgery.save(loud, old := tmp_path / "loud.pt")
    between_checkpoints = yolosurgery.verify(old, converted(old, stem="conv", c3="full"), imgsz=256)
    assert between_checkpoints.passed
    assert "compared in fp64" in between_checkpoints.notes[0]
    assert between_checkpoints.outputs[0].tolerance == 0.05
    exported = yolosurgery.export(old, tmp_path / "loud.onnx", imgsz=256).verification
    assert "10 times that" in exported.notes[0]
    assert exported.outputs[0].tolerance > 0.05


def test_a_gray_graph_is_scored_against_the_model_in_colour(shared, converted, tmp_path):
    old = shared("crops_n")
    graph = tmp_path / "gray.onnx"
    crops = material.SHARED / "crops"
    (tmp_path / "val.txt").write_text("\n".join(map(str, sorted((crops / "valid" / "images").iterdir())[::30])))
    (data := tmp_path / "data.yaml").write_text(f"val: val.txt\nnames: {yolosurgery.inspect(old).names}")
    text = " ".join(str(yolosurgery.export(old, graph, input="gray", imgsz=160)).split())
    assert "the checkpoint for gray images" in text
    for options in ({}, {"accuracy_only": True}):
        report = yolosurgery.verify(old, graph, data=data, max_map_drop=0.05, **options)
        assert not report.passed
        assert report.accuracy.overall.map50.difference < -0.1
    report = yolosurgery.verify(gray := converted(old, channels=1), graph, data=data)
    assert report.passed
    assert report.scope is None
    assert yolosurgery.verify(old, gray).scope == "for gray images"
    assert not yolosurgery.verify(old, gray, data=data).passed


def test_the_verdict_says_when_it_holds_for_some_classes(small, converted):
    scopes = {"bird,dog,cat": "on the 3 classes in both (under other numbers)", "cat,dog": "on the 2 classes in both"}
    for classes, scope in scopes.items():
        report = yolosurgery.verify(small, converted(small, classes=classes), imgsz=64)
        assert report.passed
        assert report.scope == scope
        assert "same model" not in str(report)
