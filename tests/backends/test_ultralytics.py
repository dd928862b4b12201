"""Files for the ultralytics package, and that package's native, anchor-free YOLOv5 as an input."""

import copy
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
from tests.store import STORED
from yolosurgery import InputError, OutputError, RequestError
from yolosurgery.data.probes import sample_photos
from yolosurgery.model.network import Network
from yolosurgery.nn import ultralytics_head
from yolosurgery.nn.roots import normalise_imagenet
from yolosurgery.nn.standin import Opaque, stand_in_class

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
    augmented = YOLO(path)(BUS, imgsz=320, rect=False, augment=True, verbose=False)[0].boxes
    assert augmented.conf[0] >= boxes.conf[0] - 1e-5, "the predictions at full size are among them"
    export_formats = ("torchscript", "ncnn", "onnx") if hasattr(torch.jit, "trace") else ("onnx",)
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


WITHOUT_YOLOSURGERY = """
import sys
sys.modules["yolosurgery"] = None  # so that importing it fails
from ultralytics import YOLO
for path in sys.argv[2:]:
    print(YOLO(path)(sys.argv[1], imgsz=320, verbose=False)[0].verbose())
"""


def test_no_task_needs_yolosurgery(adapt):
    paths = [adapt(name) for name in (material.YOLOV5N, "v7.0_seg", material.CLASSIFIER)]
    result = subprocess.run([sys.executable, "-c", WITHOUT_YOLOSURGERY, BUS, *paths], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "1 bus" in result.stdout


def packages_named_by(path):
    return {module.partition(".")[0] for module, _ in yolosurgery.load(path).pickle_globals}


def test_a_record_of_another_packages_class_is_left_out(saved, converted):
    logger = stand_in_class("some_logger", "Run", Opaque)()
    model = tiny.model()
    model.hyp = {"run": logger}
    path = converted(saved(model, opt={"loggers": [logger]}, date="today"), target="ultralytics")
    assert packages_named_by(path) <= {"ultralytics", "torch", "collections", "__builtin__"}
    assert yolosurgery.load(path).entries["date"] == "today"


@pytest.mark.parametrize("name", ["0.1.0_classify", "0.2.0_segment"])
def test_a_file_of_an_earlier_version_is_freed_of_our_classes(converted, name):
    assert "yolosurgery" in packages_named_by(STORED / f"{name}.pt")
    assert "yolosurgery" not in packages_named_by(converted(STORED / f"{name}.pt", strip=True))
    with pytest.raises(RequestError, match="cannot train this file.*--target ultralytics"):
        YOLO(STORED / f"{name}.pt").model.init_criterion()


def test_blocks_that_ultralytics_lacks_are_refused(small, converted, saved):
    with pytest.raises(RequestError, match="pip install yolosurgery.*c3=.full. makes"):
        converted(small, c3="full-fresh", allow_lossy=True, target="ultralytics")
    with pytest.raises(RequestError, match="cannot run FullBottleneck"):
        converted(converted(small, c3="full-fresh", allow_lossy=True), target="ultralytics")
    with pytest.raises(RequestError, match="ultralytics has no (FullBottleneck|FReLU|AconC|MetaAconC)"):
        converted(STORED / "0.1.0_fresh_detect.pt", strip=True)
    native = tiny.anchor_free()
    yolosurgery.rewrite(native, c3="full-fresh", allow_lossy=True, optimizer=None)
    with pytest.raises(RequestError, match="ultralytics has no FullBottleneck"):
        saved(native)


def test_a_wrong_expression_of_the_head_is_not_saved(small, converted, monkeypatch):
    monkeypatch.setattr(ultralytics_head, "_SECOND_GLU_INPUT", (1.0, 1.0, "σ(h)", "σ(w)", "x", "y", "w", "h"))
    with pytest.raises(OutputError, match="computed something else in ultralytics' classes"):
        converted(small, target="ultralytics")


def test_a_head_that_was_edited_is_not_taken_for_the_original(small, converted, tmp_path):
    model = YOLO(converted(small, target="ultralytics"))
    model.save(tmp_path / "saved.pt")
    assert yolosurgery.verify(small, tmp_path / "saved.pt").passed
    model.model.model[-1].cv2[1][-1].bias.data += 0.5
    model.save(tmp_path / "edited.pt")
    with pytest.raises(InputError, match="cannot be run without its own code"):
        yolosurgery.verify(small, tmp_path / "edited.pt")


def test_fp16(adapt):
    images = torch.from_numpy(material.reference(material.YOLOV5N)[0])
    model = YOLO(adapt(material.YOLOV5N)).model.fuse(verbose=False)
    with torch.no_grad():
        expected = model(images)[0][0]
        errors = (model.half()(images.half())[0][0] - expected).abs()
    assert errors[:4, expected[4:].amax(0) > 0.1].max() < 1
    assert errors[4:].max() < 0.01


def test_a_live_model_is_rewritten_exported_and_stays_stock(small, converted, tmp_path):
    model = YOLO(converted(small, target="ultralytics"))
    assert yolosurgery.export(model, tmp_path / "m.onnx", imgsz=64, raw_heads=True).passed
    assert yolosurgery.rewrite(model, stem="conv", classes=["bird", "cat"]).parity.whole_model
    assert {type(module).__module__.partition(".")[0] for module in model.model.modules()} == {"ultralytics", "torch"}
    assert predict_rows(model.model)[0].shape[2] == 4 + 2
    assert model.model.yaml["backbone"][0][2] == "Conv"


def test_a_name_that_ultralytics_takes_for_its_own_model_gets_a_note(small, tmp_path):
    notes = yolosurgery.convert(small, tmp_path / "yolov5s.pt", target="ultralytics").notes
    assert any("opens yolov5su.pt instead" in note for note in notes)


def tensors_that_training_drops(model):
    """Rebuild a model as the trainer does, and return the names of the tensors that it does not get."""
    rebuilt = type(model)(copy.deepcopy(model.yaml), verbose=False)
    rebuilt.load(model, verbose=False)
    kept = model.state_dict()
    return [
        name for name, value in rebuilt.state_dict().items() if not value.equal(kept.get(name, value + 1).to(value))
    ]


@pytest.mark.parametrize("name", ["v5.0_p6", "v7.0_ghost", "c3x_dwconv_coco_n", "v7.0_seg", material.CLASSIFIER])
def test_the_trainer_keeps_all_but_the_head(adapt, name):
    model = YOLO(adapt(name)).model
    layers = {int(tensor.split(".")[1]) for tensor in tensors_that_training_drops(model)}
    assert layers == (set() if name == material.CLASSIFIER else {len(model.model) - 1})


def test_one_anchor_on_each_level_trains_too(saved, converted):
    model = YOLO(converted(saved(tiny.model(anchors=[[10, 13], [30, 61]])), target="ultralytics")).model
    assert {name.split(".")[1] for name in tensors_that_training_drops(model)} == {"9"}


def test_the_report_names_the_layers_that_the_trainer_builds_differently(saved, convert):
    path, report = convert(saved(tiny.model(replace={3: [-1, 1, "BottleneckCSP", [16]]})), target="ultralytics")
    assert {name.split(".")[1] for name in tensors_that_training_drops(YOLO(path).model)} == {"3", "9"}
    assert any("The exception is layer 3," in note for note in report.notes)


def test_yolo_train_learns_an_anchor_free_head(shared, adapt, converted, few_images, tmp_path):
    trained = train(YOLO(adapt(material.YOLOV5N)), few_images, tmp_path, lr0=1e-6, warmup_epochs=0) / "last.pt"
    assert yolosurgery.inspect(trained).release == "the ultralytics package"
    assert torch.allclose(tiny.stem_of(trained), tiny.stem_of(shared(material.YOLOV5N)), atol=0.01)
    with pytest.raises(RequestError, match="strip=True"):
        converted(shared(material.MIDRUN), target="ultralytics")


def train(model, data, folder, **options):
    settings = {"epochs": 1, "imgsz": 64, "batch": 4, "nbs": 4, "val": False, "save_period": 1, "optimizer": "AdamW"}
    model.train(data=data, project=folder, name="run", exist_ok=True, **{**settings, **QUIET, **options})
    return folder / "run" / "weights"


@pytest.fixture(scope="module")
def native_model(few_images, tmp_path_factory):
    """ultralytics' yolov5n at half its width, seeded so that its activations do not vanish, after one of two epochs."""
    folder = tmp_path_factory.mktemp("native")
    stock_yaml = (Path(ultralytics.__file__).parent / "cfg/models/v5/yolov5.yaml").read_text("utf-8")
    (folder / "yolov5n.yaml").write_text(stock_yaml.replace("n: [0.33, 0.25,", "n: [0.33, 0.125,"), "utf-8")
    model = YOLO(folder / "yolov5n.yaml")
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
