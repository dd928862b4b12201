"""Files for the ultralytics package, and that package's own YOLOv5 as an input."""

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
from yolosurgery.nn.roots import imagenet_normalised

pytestmark = pytest.mark.filterwarnings("ignore")
BUS = sample_photos()[0]
QUIET = {"verbose": False, "plots": False, "workers": 0, "device": "cpu"}


@pytest.fixture(autouse=True)
def no_font_download(monkeypatch, tmp_path):
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *arguments: None)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "name", [material.YOLOV5N, "v1.0", "v5.0_fused", "v5.0_transformer", "v7.0_ghost", "v7.0_seg", "c3x_dwconv_coco_n"]
)
def test_ultralytics_computes_the_recorded_output(shared, converted, name):
    images, (rows, *prototypes) = material.reference(name)
    model = YOLO(converted(shared(name), target="ultralytics")).model.fuse(verbose=False)
    with torch.no_grad():
        output = model(torch.from_numpy(images))[0]
    columns, *found = output if prototypes else [output]
    rows, end = torch.from_numpy(rows), 5 + len(model.names)
    expected = torch.cat([rows[..., :4], rows[..., 4:5] * rows[..., 5:end], rows[..., end:]], 2)
    material.assert_agree([columns.transpose(1, 2), *found], [expected, *prototypes])


def test_a_classifier_gets_the_normalisation_it_was_trained_with(shared, converted):
    images = torch.from_numpy(material.reference(material.CLASSIFIER)[0])[..., :128]
    (logits,) = material.our_outputs(shared(material.CLASSIFIER), imagenet_normalised(images))
    model = YOLO(converted(shared(material.CLASSIFIER), target="ultralytics"))
    assert torch.allclose(model(images, verbose=False)[0].probs.data, torch.from_numpy(logits).softmax(1)[0], atol=1e-5)
    assert yolosurgery.verify(shared(material.CLASSIFIER), model.export(format="onnx", simplify=False)).passed


@pytest.mark.parametrize("name", [material.YOLOV5N, "c3x_dwconv_coco_n", "v7.0_seg", material.CLASSIFIER])
def test_the_way_back(shared, converted, yolov5, name):
    back = converted(converted(shared(name), target="ultralytics"), target="v7.0")
    tiny.assert_same_tensors(shared(name), back)
    assert tiny.classes(back) == tiny.classes(shared(name))
    images, expected = material.reference(name)
    material.assert_agree(yolov5().predict(back, [images])[0], expected)


def test_predict_track_val_and_export(shared, converted, few_images):
    path = converted(shared(material.YOLOV5N), target="ultralytics")
    boxes = YOLO(path)(BUS, imgsz=320, rect=False, verbose=False)[0].boxes
    assert {0, 5} <= set(boxes.cls.tolist()) and len(YOLO(path).track(BUS, verbose=False)[0].boxes.id) > 2
    assert YOLO(path).val(data=few_images, imgsz=320, **QUIET).box.map50 > 0.4
    for form in ("torchscript", "onnx") if hasattr(torch.jit, "trace") else ("onnx",):
        exported = YOLO(path).export(format=form, imgsz=320)
        assert torch.allclose(YOLO(exported)(BUS, verbose=False)[0].boxes.data, boxes.data, atol=0.05)
    assert yolosurgery.verify(shared(material.YOLOV5N), exported).passed


def test_segmentation_predicts_validates_and_exports(shared, converted, tmp_path):
    path = converted(shared("v7.0_seg"), target="ultralytics")
    assert len(YOLO(path)(BUS, imgsz=96, conf=0.001, verbose=False)[0].masks) > 0
    for kind in ("images", "labels"):
        (tmp_path / kind).mkdir()
    shutil.copy(BUS, tmp_path / "images")
    (tmp_path / "labels" / "bus.txt").write_text("1 0.1 0.2 0.9 0.2 0.9 0.7 0.1 0.7\n")
    (tmp_path / "data.yaml").write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnames: [a, b]\n")
    assert "metrics/mAP50(M)" in YOLO(path).val(data=tmp_path / "data.yaml", imgsz=96, **QUIET).results_dict
    report = yolosurgery.verify(shared("v7.0_seg"), YOLO(path).export(format="onnx", imgsz=128, simplify=False))
    assert report.passed and "mask prototypes" in [measure.name for measure in report.outputs]


def test_the_yolo_command_needs_no_set_up(shared, converted):
    command = [Path(sys.executable).with_name("yolo"), "predict", f"source={BUS}", "save=False"]
    result = subprocess.run(
        [*command, f"model={converted(shared(material.YOLOV5N), target='ultralytics')}"], capture_output=True, text=True
    )
    assert result.returncode == 0 and "1 bus" in result.stdout


def test_training_an_adapted_model_is_refused_clearly(shared, converted, few_images):
    with pytest.raises(RequestError, match="cannot train this model.*--target v7.0"):
        YOLO(converted(shared(material.YOLOV5N), target="ultralytics")).train(data=few_images, epochs=1, **QUIET)
    with pytest.raises(RequestError, match="strip=True"):
        converted(shared(material.MIDRUN), target="ultralytics")


def train(model, data, folder, **options):
    settings = {"epochs": 1, "imgsz": 64, "batch": 4, "nbs": 4, "val": False, "save_period": 1, "optimizer": "AdamW"}
    model.train(data=data, project=folder, name="run", exist_ok=True, **{**settings, **QUIET, **options})
    return folder / "run" / "weights"


@pytest.fixture(scope="module")
def own_model(few_images, tmp_path_factory):
    """ultralytics' yolov5n.yaml, seeded so that its signal lives, from the first of two epochs."""
    folder = tmp_path_factory.mktemp("own")
    model = YOLO("yolov5n.yaml")
    dfl = model.model.model[-1].dfl.conv.weight.clone()
    yolosurgery.commands.demo.seed_weights(Network(model.model))
    model.model.model[-1].dfl.conv.weight.data = dfl
    model.save(folder / "seeded.pt")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ultralytics.data.utils.check_font", lambda *arguments: None)
        return train(YOLO(folder / "seeded.pt"), few_images, folder, epochs=2, lr0=1e-5, warmup_epochs=0) / "epoch0.pt"


def columns_of(model):
    with torch.no_grad():
        return [model.float().eval()(tiny.images())[0].transpose(1, 2)]


def test_our_forward_is_ultralytics_own(own_model):
    assert yolosurgery.inspect(own_model).release == "the ultralytics package"
    material.assert_agree(columns_of(yolosurgery.load(own_model).model), columns_of(YOLO(own_model).model))


@pytest.mark.parametrize(
    "options",
    [{"stem": "focus", "spp": "spp", "c3": "full"}, {"stem": "conv2-3", "spp": "pool3", "upsample": "deconv"}],
    ids=str,
)
def test_its_own_model_rebuilds_with_every_tensor(own_model, converted, options):
    model = YOLO(converted(own_model, **options)).model
    rebuilt = ultralytics.nn.tasks.DetectionModel(model.yaml, verbose=False)
    rebuilt.load_state_dict(model.state_dict())
    for network in (model, rebuilt):
        material.assert_agree(columns_of(network), columns_of(YOLO(own_model).model))


def test_its_own_model_resumes_and_exports(own_model, converted, tmp_path):
    new = converted(own_model, stem="focus", c3="full")
    assert yolosurgery.verify(own_model, YOLO(new).export(format="onnx", imgsz=64, simplify=False)).passed
    for raw_heads in (False, True):
        assert yolosurgery.export(new, tmp_path / "ours.onnx", imgsz=64, raw_heads=raw_heads, force=True).passed
    model = YOLO(new)
    model.train(resume=True)
    assert model.trainer.start_epoch == 1 and type(model.model.model[0]).__name__ == "Focus"


def test_its_own_model_has_no_yolov5_target(own_model, converted):
    with pytest.raises(RequestError, match="anchor-free YOLOv5 .* no YOLOv5 release has its head"):
        converted(own_model, target="v7.0")
    assert YOLO(converted(own_model, classes="dog,person", strip=True)).names == {0: "dog", 1: "person"}
    # Its head has a class loss, so one class needs no copy for training.
    assert list(yolosurgery.load(converted(own_model, classes="dog", strip=True)).models) == ["model"]


def test_a_live_yolo_trains_as_rewritten(few_images, tmp_path):
    yolosurgery.register()
    model = YOLO("yolov5n.yaml")
    yolosurgery.rewrite(model, stem="focus", c3="full-fresh", allow_lossy=True)
    assert {"Focus", "FullBottleneck"} <= set(tiny.classes(train(model, few_images, tmp_path) / "last.pt"))


def test_its_yaml(converted, tmp_path):
    source = shutil.copy(Path(ultralytics.__file__).parent / "cfg/models/v5/yolov5.yaml", tmp_path / "yolov5s.yaml")
    new = converted(Path(source), c3="full").rename(tmp_path / "yolov5s-full.yaml")
    assert sum(p.numel() for p in YOLO(new).model.parameters()) == converted.report.cost_after.parameters


def test_its_own_model_is_pruned_and_recovered(own_model, converted, photos, brief):
    options = {"act": "relu", "prune": 0.2, "recover": photos, "steps": 2, "batch": 4}
    new, live = converted(own_model, **options), YOLO(own_model)
    for recovery in (converted.report.recovery, yolosurgery.rewrite(live, **options).recovery):
        assert recovery.image_size == [64, 64] and 1 - recovery.after.score < 0.8 * (1 - recovery.before.score)
    for model in (YOLO(new).model, live.model):
        with pytest.MonkeyPatch.context() as patch:  # a yaml's activation becomes the default of the whole process
            patch.setattr(ultralytics.nn.modules.Conv, "default_act", ultralytics.nn.modules.Conv.default_act)
            rebuilt = ultralytics.nn.tasks.DetectionModel(model.yaml, verbose=False)
        rebuilt.load_state_dict(model.state_dict())
        material.assert_agree(columns_of(rebuilt), columns_of(model))
