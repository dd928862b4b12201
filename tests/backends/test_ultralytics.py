"""Files for the ultralytics package, and that package's native, anchor-free YOLOv5 as an input."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import ultralytics
from ultralytics import YOLO

import yolosurgery
import yolosurgery.commands.demo
from tests import material, tiny
from yolosurgery import RequestError
from yolosurgery.data.probes import sample_photos
from yolosurgery.model.network import Network
from yolosurgery.nn.roots import normalise_imagenet

pytestmark = pytest.mark.filterwarnings("ignore")
BUS = sample_photos()[0]
QUIET = {"verbose": False, "plots": False, "workers": 0, "device": "cpu"}


@pytest.fixture(autouse=True)
def no_font_download(monkeypatch, tmp_path):
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *arguments: None)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def adapt(shared, tmp_path_factory):
    """Return the path of a shared checkpoint with `--target ultralytics`. Each is converted only once."""

    @functools.cache
    def convert_once(name):
        path = tmp_path_factory.mktemp("adapted") / "model.pt"
        yolosurgery.convert(shared(name), path, target="ultralytics")
        return path

    return convert_once


@pytest.mark.parametrize(
    "name", [material.YOLOV5N, "v1.0", "v5.0_fused", "v5.0_transformer", "v7.0_ghost", "v7.0_seg", "c3x_dwconv_coco_n"]
)
def test_ultralytics_computes_the_recorded_output(adapt, name):
    images, (rows, *prototypes) = material.reference(name)
    model = YOLO(adapt(name)).model.fuse(verbose=False)
    with torch.no_grad():
        output = model(torch.from_numpy(images))[0]
    columns, *found_prototypes = output if prototypes else [output]
    rows = torch.from_numpy(rows)
    classes_end = 5 + len(model.names)
    scores = rows[..., 4:5] * rows[..., 5:classes_end]
    expected = torch.cat([rows[..., :4], scores, rows[..., classes_end:]], 2)
    material.assert_agree([columns.transpose(1, 2), *found_prototypes], [expected, *prototypes])


def test_a_classifier_gets_the_normalisation_it_was_trained_with(shared, adapt):
    images = torch.from_numpy(material.reference(material.CLASSIFIER)[0])[..., :128]
    (logits,) = material.our_outputs(shared(material.CLASSIFIER), normalise_imagenet(images))
    model = YOLO(adapt(material.CLASSIFIER))
    probabilities = model(images, verbose=False)[0].probs.data
    assert torch.allclose(probabilities, torch.from_numpy(logits).softmax(1)[0], atol=1e-5)
    assert yolosurgery.verify(shared(material.CLASSIFIER), model.export(format="onnx", simplify=False)).passed


@pytest.mark.parametrize("name", [material.YOLOV5N, "c3x_dwconv_coco_n", "v7.0_seg", material.CLASSIFIER])
def test_converting_back_restores_the_checkpoint(shared, adapt, converted, yolov5, name):
    back = converted(adapt(name), target="v7.0")
    tiny.assert_same_tensors(shared(name), back)
    assert tiny.classes(back) == tiny.classes(shared(name))
    images, expected = material.reference(name)
    material.assert_agree(yolov5().predict(back, [images])[0], expected)


def test_predict_track_val_and_export(shared, adapt, few_images):
    path = adapt(material.YOLOV5N)
    boxes = YOLO(path)(BUS, imgsz=320, rect=False, verbose=False)[0].boxes
    assert {0, 5} <= set(boxes.cls.tolist())
    assert len(YOLO(path).track(BUS, verbose=False)[0].boxes.id) > 2
    assert YOLO(path).val(data=few_images, imgsz=320, **QUIET).box.map50 > 0.4
    export_formats = ("torchscript", "onnx") if hasattr(torch.jit, "trace") else ("onnx",)
    for export_format in export_formats:
        exported = YOLO(path).export(format=export_format, imgsz=320)
        assert torch.allclose(YOLO(exported)(BUS, verbose=False)[0].boxes.data, boxes.data, atol=0.05)
    assert yolosurgery.verify(shared(material.YOLOV5N), exported).passed


def test_segmentation_predicts_validates_and_exports(shared, adapt, tmp_path):
    path = adapt("v7.0_seg")
    assert len(YOLO(path)(BUS, imgsz=96, conf=0.001, verbose=False)[0].masks) > 0
    for kind in ("images", "labels"):
        (tmp_path / kind).mkdir()
    shutil.copy(BUS, tmp_path / "images")
    (tmp_path / "labels" / "bus.txt").write_text("1 0.1 0.2 0.9 0.2 0.9 0.7 0.1 0.7\n")
    (tmp_path / "data.yaml").write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnames: [a, b]\n")
    assert "metrics/mAP50(M)" in YOLO(path).val(data=tmp_path / "data.yaml", imgsz=96, **QUIET).results_dict
    report = yolosurgery.verify(shared("v7.0_seg"), YOLO(path).export(format="onnx", imgsz=128, simplify=False))
    assert report.passed
    assert "mask prototypes" in [measure.name for measure in report.outputs]


def test_the_yolo_command_needs_no_set_up(adapt):
    command = [Path(sys.executable).with_name("yolo"), "predict", f"source={BUS}", "save=False"]
    result = subprocess.run([*command, f"model={adapt(material.YOLOV5N)}"], capture_output=True, text=True)
    assert result.returncode == 0
    assert "1 bus" in result.stdout


def test_training_an_adapted_model_is_refused_clearly(shared, adapt, converted, few_images):
    with pytest.raises(RequestError, match="cannot train this model.*--target v7.0"):
        YOLO(adapt(material.YOLOV5N)).train(data=few_images, epochs=1, **QUIET)
    with pytest.raises(RequestError, match="strip=True"):
        converted(shared(material.MIDRUN), target="ultralytics")


def train(model, data, folder, **options):
    settings = {"epochs": 1, "imgsz": 64, "batch": 4, "nbs": 4, "val": False, "save_period": 1, "optimizer": "AdamW"}
    model.train(data=data, project=folder, name="run", exist_ok=True, **{**settings, **QUIET, **options})
    return folder / "run" / "weights"


@pytest.fixture(scope="module")
def native_model(few_images, tmp_path_factory):
    """ultralytics' yolov5n.yaml, seeded so that its activations do not vanish, after the first of two epochs."""
    folder = tmp_path_factory.mktemp("native")
    model = YOLO("yolov5n.yaml")
    dfl = model.model.model[-1].dfl.conv.weight.clone()
    yolosurgery.commands.demo.seed_weights(Network(model.model))
    model.model.model[-1].dfl.conv.weight.data = dfl
    model.save(folder / "seeded.pt")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ultralytics.data.utils.check_font", lambda *arguments: None)
        return train(YOLO(folder / "seeded.pt"), few_images, folder, epochs=2, lr0=1e-5, warmup_epochs=0) / "epoch0.pt"


def predict_rows(model):
    with torch.no_grad():
        return [model.float().eval()(tiny.images())[0].transpose(1, 2)]


def test_our_forward_matches_ultralytics(native_model):
    assert yolosurgery.inspect(native_model).release == "the ultralytics package"
    material.assert_agree(predict_rows(yolosurgery.load(native_model).model), predict_rows(YOLO(native_model).model))


@pytest.mark.parametrize(
    "options",
    [{"stem": "focus", "spp": "spp", "c3": "full"}, {"stem": "conv2-3", "spp": "pool3", "upsample": "deconv"}],
    ids=str,
)
def test_a_native_model_rebuilds_with_every_tensor(native_model, converted, options):
    model = YOLO(converted(native_model, **options)).model
    rebuilt = ultralytics.nn.tasks.DetectionModel(model.yaml, verbose=False)
    rebuilt.load_state_dict(model.state_dict())
    for network in (model, rebuilt):
        material.assert_agree(predict_rows(network), predict_rows(YOLO(native_model).model))


def test_a_native_model_resumes_and_exports(native_model, converted, tmp_path):
    new = converted(native_model, stem="focus", c3="full")
    assert yolosurgery.verify(native_model, YOLO(new).export(format="onnx", imgsz=64, simplify=False)).passed
    for raw_heads in (False, True):
        assert yolosurgery.export(new, tmp_path / "ours.onnx", imgsz=64, raw_heads=raw_heads, force=True).passed
    model = YOLO(new)
    model.train(resume=True)
    assert model.trainer.start_epoch == 1
    assert type(model.model.model[0]).__name__ == "Focus"


def test_a_native_model_has_no_yolov5_target(native_model, converted):
    with pytest.raises(RequestError, match="anchor-free YOLOv5 .* no YOLOv5 release has its head"):
        converted(native_model, target="v7.0")
    assert YOLO(converted(native_model, classes="dog,person", strip=True)).names == {0: "dog", 1: "person"}
    # Its head has a class loss, so one class needs no copy for training.
    assert list(yolosurgery.load(converted(native_model, classes="dog", strip=True)).models) == ["model"]


def test_a_live_yolo_trains_as_rewritten(few_images, tmp_path):
    yolosurgery.register()
    model = YOLO("yolov5n.yaml")
    yolosurgery.rewrite(model, stem="focus", c3="full-fresh", allow_lossy=True)
    assert {"Focus", "FullBottleneck"} <= set(tiny.classes(train(model, few_images, tmp_path) / "last.pt"))


def test_a_native_yaml_builds_with_the_reported_parameters(convert, tmp_path):
    source = shutil.copy(Path(ultralytics.__file__).parent / "cfg/models/v5/yolov5.yaml", tmp_path / "yolov5s.yaml")
    path, report = convert(Path(source), c3="full")
    new = path.rename(tmp_path / "yolov5s-full.yaml")
    assert sum(p.numel() for p in YOLO(new).model.parameters()) == report.cost_after.parameters


def test_a_native_model_is_pruned_and_recovered(native_model, convert, photos, brief):
    options = {"act": "relu", "prune": 0.2, "recover": photos, "steps": 2, "batch": 4}
    new, report = convert(native_model, **options)
    live = YOLO(native_model)
    for recovery in (report.recovery, yolosurgery.rewrite(live, **options).recovery):
        assert recovery.image_size == [64, 64]
        assert 1 - recovery.after.score < 0.8 * (1 - recovery.before.score)
    for model in (YOLO(new).model, live.model):
        with pytest.MonkeyPatch.context() as patch:  # a yaml's activation becomes the default of the whole process
            patch.setattr(ultralytics.nn.modules.Conv, "default_act", ultralytics.nn.modules.Conv.default_act)
            rebuilt = ultralytics.nn.tasks.DetectionModel(model.yaml, verbose=False)
        rebuilt.load_state_dict(model.state_dict())
        material.assert_agree(predict_rows(rebuilt), predict_rows(model))
