"""Stock YOLOv5 loads, rebuilds, resumes, trains and runs what we write."""

import csv
import functools
import re
import shutil

import numpy as np
import onnx
import pytest
import torch

import yolosurgery
from tests import material, stock, tiny
from yolosurgery import RequestError
from yolosurgery.data.probes import sample_photos

EDGE = {"stem": "conv2-3", "spp": "pool3", "upsample": "deconv"}
TRAINING = [*stock.TRAINING, "--nosave"]  # it still saves the last epoch, which is the only one that is read here
ALL_TRANSFERRED = r"Transferred (\d+)/\1 items"


@pytest.fixture(scope="module")
def converted_yolov5s(sample, tmp_path_factory):
    """Gives the path of yolov5s, converted with some options. Each conversion is made once, as the model is large."""

    @functools.cache
    def convert_once(**options):
        path = tmp_path_factory.mktemp("yolov5s") / "converted.pt"
        yolosurgery.convert(sample(material.YOLOV5S), path, **options)
        return path

    return convert_once


@pytest.mark.parametrize("name", ["v5.0", None])
@pytest.mark.parametrize("options", [{"stem": "conv"}, {"c3": "full"}, {"stem": "conv7"}, EDGE], ids=str)
def test_yolov5s_loads_and_rebuilds(converted_yolov5s, yolov5, name, options):
    target = {"target": name} if options is EDGE else {}
    new = converted_yolov5s(**options, **target)
    images, expected = material.reference(material.YOLOV5S)
    material.assert_agree(yolov5(name).predict(new, [images])[0], expected)
    left_out, outputs = yolov5(name).rebuild(new, images)
    assert not left_out
    material.assert_agree(outputs, expected)


def test_rows_that_releases_write_differently_get_a_note(sample, convert):
    _, report = convert(sample("v5.0"), **EDGE)
    assert any("for v7.0 and later" in note and "--target" in note for note in report.notes)


@pytest.mark.parametrize("name", ["v1.0", "v2.0", "v3.1", "v4.0", "v5.0_fused", "v6.0", "v6.1", "v6.2", "v7.0_fused"])
def test_the_output_loads_where_the_input_did(shared, converted, yolov5, name):
    source_release = yolov5(name.partition("_")[0])
    images, expected = material.reference(name)
    new = converted(shared(name), **EDGE)
    material.assert_agree(source_release.predict(new, [images], "torch.load")[0], expected)


@pytest.mark.parametrize(("name", "optimizer"), [(None, "SGD"), (None, "Adam"), (None, "AdamW"), ("v5.0", "SGD")])
def test_stepping_and_converting_commute(shared, midrun, converted, yolov5, tmp_path, name, optimizer):
    session = yolov5(name)
    if (name, optimizer) == (None, "SGD"):
        start = midrun
    else:
        start = tmp_path / "start.pt"
        session.start_training(shared("v5.0"), start, optimizer)
    session.resume_and_step(start, tmp_path / "stepped.pt", optimizer)
    stepped_first = session.training_state(converted(tmp_path / "stepped.pt"), optimizer)
    session.resume_and_step(converted(start), tmp_path / "converted_first.pt", optimizer)
    converted_first = session.training_state(tmp_path / "converted_first.pt", optimizer)

    assert len(converted_first["model.0.conv.weight"]) > 1
    for parameter, state in converted_first.items():
        for key, value in state.items():
            error = np.abs(value - stepped_first[parameter][key]).max()
            assert error <= 2e-3 * np.abs(value).max() + 1e-9, (parameter, key)


@pytest.mark.parametrize(("name", "optimizer"), [(None, "SGD"), (None, "Adam"), ("v6.0", "SGD")])
def test_optimizer_state_stays_with_its_parameter(shared, converted, yolov5, tmp_path, name, optimizer):
    """The state is set to the weights themselves, so after any rearrangement it must still equal them."""
    session = yolov5(name)
    start = tmp_path / "start.pt"
    session.start_training(shared("v6.0"), start, optimizer)
    session.copy_weights_into_state(start, optimizer)
    new = converted(start, stem="focus", c3="full")

    carried_elements = 0
    widened_tensors = 0
    for state in session.training_state(new, optimizer).values():
        first_moment = state.get("momentum_buffer", state.get("exp_avg"))
        is_carried = first_moment != 0
        assert np.array_equal(first_moment[is_carried], state["value"][is_carried])
        carried_elements += is_carried.sum()
        if optimizer == "Adam":
            assert np.array_equal(state["exp_avg_sq"][is_carried], state["value"][is_carried] ** 2)
            if is_carried.any() and not is_carried.all():  # a second moment of zero would make huge first steps
                assert (state["exp_avg_sq"][~is_carried] > 0).mean() > 0.99
                widened_tensors += 1
    if optimizer == "Adam":
        assert widened_tensors > 10
    original = session.training_state(start, optimizer)
    assert carried_elements >= sum((state["value"] != 0).sum() for state in original.values())


def test_an_optimizer_that_we_cannot_read_is_refused(sample, saved, converted):
    checkpoint = yolosurgery.load(sample(material.MIDRUN))
    checkpoint.content["optimizer"]["param_groups"][1]["params"].reverse()
    old = saved(checkpoint)
    with pytest.raises(RequestError, match="strip=True"):
        converted(old)
    assert yolosurgery.inspect(converted(old, strip=True)).training_state == []


def write_dataset_for(model, few_images, folder):
    """Copy the few images, with their labels wrapped round to the model's classes. Returns the data yaml."""
    shutil.copytree(few_images.parent / "images", folder / "images")
    (folder / "labels" / "train2017").mkdir(parents=True)
    for path in (few_images.parent / "labels" / "train2017").glob("*.txt"):
        labels = re.sub(r"(?m)^\d+", lambda index: str(int(index[0]) % model.nc), path.read_text())
        (folder / "labels" / "train2017" / path.name).write_text(labels)
    names = list(model.names.values()) if isinstance(model.names, dict) else model.names
    (folder / "data.yaml").write_text(f"path: {folder}\ntrain: images\nval: images\nnc: {model.nc}\nnames: {names}\n")
    return folder / "data.yaml"


def test_train_py_resumes(shared, converted, yolov5, few_images, saved, tmp_path):
    checkpoint = yolosurgery.load(shared(material.MIDRUN))
    data = write_dataset_for(checkpoint.model, few_images, tmp_path / "data")
    options = {**yolov5().default_training_options(), **checkpoint.content["opt"]}
    checkpoint.content["opt"] = {**options, "data": str(data), "save_dir": str(tmp_path / "run"), "imgsz": 64}
    new = converted(saved(checkpoint), stem="conv", c3="full")
    log = yolov5().run("train.py", "--resume", new, cwd=tmp_path)
    assert re.search(ALL_TRANSFERRED, log)
    assert "from epoch 2 to 3" in log
    assert "Bottleneck" in tiny.classes(tmp_path / "run" / "weights" / "last.pt")


def write_patched_train_py(release, folder, pattern, lines):
    """Copy the release's train.py into `folder`, with `lines` inserted after `pattern`. Returns the copy's path."""
    original = stock.root_of(release) / "train.py"
    patched, count = re.subn(pattern, lambda match: f"{match[0]}{lines}", original.read_text("utf-8"), count=1)
    assert count == 1
    (folder / "train.py").write_text(patched.replace("Path(__file__)", f"Path({str(original)!r})"), "utf-8")
    return folder / "train.py"


def read_documented_code(marker):
    """Return the Python block of docs/python.md that holds `marker`."""
    page = (material.PROJECT / "docs" / "python.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (block,) = (block for block in blocks if marker in block)
    return block


def test_the_documented_lines_in_train_py(shared, release, yolov5, few_images, tmp_path):
    lines = "".join(f"    {line}\n" for line in read_documented_code("# train.py, above").splitlines())
    script = write_patched_train_py(release(), tmp_path, r"(?=    # DP mode\n)", lines)
    weights = shutil.copyfile(shared(material.YOLOV5N), tmp_path / "start.pt")
    arguments = ["--weights", weights, "--data", few_images, "--epochs", 3, "--project", tmp_path]
    yolov5().run(script, *arguments, *TRAINING, cwd=tmp_path)
    trained = yolosurgery.load(tmp_path / "run" / "weights" / "last.pt").model
    assert "C3" not in [type(layer).__name__ for layer in trained.model]
    assert trained.model[3].cv2.bn.weight[16:].abs().max() > 0, "the zero-initialised channels have not trained"


def test_fresh_blocks_train_after_register(converted, release, yolov5, few_images, saved, tmp_path):
    lines = read_documented_code("# train.py, at the top")
    script = write_patched_train_py(release(), tmp_path, r"\nimport torch\n", lines)
    weights = converted(saved(tiny.model(nc=80)), c3="full-fresh", allow_lossy=True)
    arguments = ["--weights", weights, "--data", few_images, "--epochs", 8, "--project", tmp_path]
    log = yolov5().run(script, *arguments, *TRAINING, cwd=tmp_path)
    assert re.search(ALL_TRANSFERRED, log)
    with open(tmp_path / "run" / "results.csv") as results:
        _header, *epochs = csv.reader(results)
    losses = [sum(map(float, row[1:4])) for row in epochs]
    assert np.mean(losses[-3:]) < np.mean(losses[:3])


def test_a_head_fine_tuned_as_the_docs_say_shares_its_backbone(saved, release, yolov5, few_images, tmp_path):
    page = (material.PROJECT / "docs" / "extending.md").read_text()
    (documented_line,) = re.findall(r"`(model.model\[:10\].eval\(\))`", page)
    line = documented_line.replace("10", "6")  # the length of the tiny model's backbone
    script = write_patched_train_py(release(), tmp_path, r"\n        model.train\(\)\n", f"        {line}\n")
    model = tiny.model(nc=80)
    model.names = [f"old {number}" for number in range(80)]
    start = saved(model.half())
    arguments = ["--weights", start, "--data", few_images, "--epochs", 2, "--freeze", 6, "--project", tmp_path]
    yolov5().run(script, *arguments, *TRAINING, cwd=tmp_path)

    merged = tmp_path / "both.pt"
    report = yolosurgery.merge(start, tmp_path / "run" / "weights" / "last.pt", merged)
    assert report.sources[1].shared_layers == list(range(8))

    data = write_dataset_for(yolosurgery.load(merged).model, few_images, tmp_path / "data")
    arguments = ["--weights", merged, "--data", data, "--epochs", 1, "--project", tmp_path / "again"]
    log = yolov5().run("train.py", *arguments, *TRAINING, cwd=tmp_path)
    assert re.search(ALL_TRANSFERRED, log)


def test_one_class_in_detect_py(shared, converted, yolov5, tmp_path):
    weights = converted(shared(material.YOLOV5N), classes="bus")
    arguments = ["--weights", weights, "--source", sample_photos()[0].parent, "--save-txt", "--nosave"]
    yolov5().run("detect.py", *arguments, "--project", tmp_path, "--name", "run", cwd=tmp_path)
    (label_file,) = (tmp_path / "run" / "labels").iterdir()
    assert label_file.name == "bus.txt"
    (detection,) = label_file.read_text().splitlines()
    normalised_width = float(detection.split()[3])
    assert normalised_width > 0.9


def test_the_stock_model_exports_without_a_slice_on_its_input(shared, converted, yolov5, tmp_path):
    def input_consumers(path):
        yolov5().trace_to_onnx(path, tmp_path / "model.onnx")
        nodes = onnx.load(tmp_path / "model.onnx").graph.node
        return {node.op_type for node in nodes if "images" in node.input}

    assert input_consumers(shared("v5.0")) == {"Slice"}
    assert input_consumers(converted(shared("v5.0"))) == {"Conv"}


def test_sync_batch_norm_becomes_plain(saved, converted, yolov5):
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(tiny.model())
    images = tiny.images().numpy()
    new = converted(saved(model), target="v5.0")
    assert not any(isinstance(module, torch.nn.SyncBatchNorm) for module in yolosurgery.load(new).model.modules())
    material.assert_agree(yolov5("v5.0").predict(new, [images])[0], material.our_outputs(model, images))
