"""Stock YOLOv5 loads, rebuilds, resumes, trains and runs what we write."""

import csv
import re
import shutil

import numpy as np
import onnx
import pytest
import torch

import yolosurgery
from tests import material, stock, tiny
from tests.stock import TRAINING
from yolosurgery import RequestError
from yolosurgery.data.probes import sample_photos

EDGE = {"stem": "conv2-3", "spp": "pool3", "upsample": "deconv"}


@pytest.mark.parametrize("name", ["v5.0", None])
@pytest.mark.parametrize("options", [{"stem": "conv"}, {"c3": "full"}, {"stem": "conv7"}, EDGE], ids=str)
def test_yolov5s_loads_and_rebuilds(sample, converted, yolov5, name, options):
    target = {"target": name} if options is EDGE else {}
    new = converted(sample(material.YOLOV5S), **options, **target)
    images, expected = material.reference(material.YOLOV5S)
    material.assert_agree(yolov5(name).predict(new, [images])[0], expected)
    left_out, outputs = yolov5(name).rebuild(new, images)
    assert not left_out
    material.assert_agree(outputs, expected)


def test_rows_that_releases_spell_differently_are_announced(sample, converted):
    converted(sample("v5.0"), **EDGE)
    assert any("for v7.0 and later" in note and "--target" in note for note in converted.report.notes)


@pytest.mark.parametrize("name", ["v1.0", "v2.0", "v3.1", "v4.0", "v5.0_fused", "v6.0", "v6.1", "v6.2", "v7.0_fused"])
def test_the_output_loads_where_the_input_did(shared, converted, yolov5, name):
    own_code = yolov5(name.partition("_")[0])
    images, expected = material.reference(name)
    new = converted(shared(name), **EDGE)
    material.assert_agree(own_code.predict(new, [images], "torch.load")[0], expected)


@pytest.mark.parametrize(("name", "optimizer"), [(None, "SGD"), (None, "Adam"), (None, "AdamW"), ("v5.0", "SGD")])
def test_stepping_and_converting_commute(shared, converted, yolov5, tmp_path, name, optimizer):
    start, stepped, converted_first = (tmp_path / f"{stem}.pt" for stem in "abc")
    if (name, optimizer) == (None, "SGD"):
        start = shared(material.MIDRUN)
    else:
        yolov5(name).start_training(shared("v5.0"), start, optimizer)
    yolov5(name).resume_and_step(start, stepped, optimizer)
    yolov5(name).resume_and_step(converted(start), converted_first, optimizer)
    one, other = (yolov5(name).training_state(path, optimizer) for path in (converted_first, converted(stepped)))
    assert len(one["model.0.conv.weight"]) > 1
    for parameter, entries in one.items():
        for key, value in entries.items():
            assert np.abs(value - other[parameter][key]).max() <= 2e-3 * np.abs(value).max() + 1e-9, (parameter, key)


@pytest.mark.parametrize(("name", "optimizer"), [(None, "SGD"), (None, "Adam"), ("v6.0", "SGD")])
def test_each_buffer_stays_on_its_own_parameter(shared, converted, yolov5, saved, tmp_path, name, optimizer):
    """The state is set to the weights themselves, so after any rearrangement it must still equal them."""
    yolov5(name).start_training(shared("v6.0"), tmp_path / "start.pt", optimizer)
    yolov5(name).copy_weights_into_state(tmp_path / "start.pt", optimizer)
    state = yolov5(name).training_state(converted(tmp_path / "start.pt", stem="focus", c3="full"), optimizer)
    moved = widened = 0
    for entries in state.values():
        first_moment = entries.get("momentum_buffer", entries.get("exp_avg"))
        is_carried = first_moment != 0
        assert np.array_equal(first_moment[is_carried], entries["value"][is_carried])
        moved += is_carried.sum()
        if optimizer == "Adam":
            assert np.array_equal(entries["exp_avg_sq"][is_carried], entries["value"][is_carried] ** 2)
            if is_carried.any() and not is_carried.all():  # a second moment of zero would make huge first steps
                assert (entries["exp_avg_sq"][~is_carried] > 0).mean() > 0.99
                widened += 1
    original = yolov5(name).training_state(tmp_path / "start.pt", optimizer)
    assert widened > 10 or optimizer == "SGD"
    assert moved >= sum((entries["value"] != 0).sum() for entries in original.values())


def test_an_optimizer_that_we_cannot_read_is_refused(sample, saved, converted):
    checkpoint = yolosurgery.load(sample(material.MIDRUN))
    checkpoint.content["optimizer"]["param_groups"][1]["params"].reverse()
    with pytest.raises(RequestError, match="strip=True"):
        converted(saved(checkpoint))
    assert yolosurgery.inspect(converted(saved(checkpoint), strip=True)).training_state == []


def data_for(model, few_images, folder):
    """The few images, with their labels folded onto the model's classes."""
    shutil.copytree(few_images.parent / "images", folder / "images")
    (folder / "labels" / "train2017").mkdir(parents=True)
    for path in (few_images.parent / "labels" / "train2017").glob("*.txt"):
        folded = re.sub(r"(?m)^\d+", lambda index: str(int(index[0]) % model.nc), path.read_text())
        (folder / "labels" / "train2017" / path.name).write_text(folded)
    names = list(model.names.values()) if isinstance(model.names, dict) else model.names
    (folder / "data.yaml").write_text(f"path: {folder}\ntrain: images\nval: images\nnc: {model.nc}\nnames: {names}\n")
    return folder / "data.yaml"


def test_train_py_resumes(shared, converted, yolov5, few_images, saved, tmp_path):
    checkpoint = yolosurgery.load(shared(material.MIDRUN))
    data = data_for(checkpoint.model, few_images, tmp_path / "data")
    options = {**yolov5().default_training_options(), **checkpoint.content["opt"]}
    checkpoint.content["opt"] = {**options, "data": str(data), "save_dir": str(tmp_path / "run"), "imgsz": 64}
    new = converted(saved(checkpoint), stem="conv", c3="full")
    log = yolov5().run("train.py", "--resume", new, cwd=tmp_path)
    assert re.search(r"Transferred (\d+)/\1 items", log) and "from epoch 2 to 3" in log
    assert "Bottleneck" in tiny.classes(tmp_path / "run" / "weights" / "last.pt")


def patched_train_py(release, folder, pattern, lines):
    source = (stock.root_of(release) / "train.py").read_text()
    patched, count = re.subn(pattern, lambda match: f"{match[0]}{lines}", source, count=1)
    assert count == 1
    (folder / "train.py").write_text(
        patched.replace("Path(__file__)", f"Path({str(stock.root_of(release) / 'train.py')!r})")
    )
    return folder / "train.py"


def documented(marker):
    """The Python block of docs/python.md that holds `marker`."""
    blocks = re.findall(r"```python\n(.*?)```", (material.PROJECT / "docs" / "python.md").read_text(), re.DOTALL)
    (block,) = (block for block in blocks if marker in block)
    return block


def test_the_documented_lines_in_train_py(shared, release, yolov5, few_images, tmp_path):
    lines = "".join(f"    {line}\n" for line in documented("# train.py, before").splitlines())
    script = patched_train_py(release(), tmp_path, r"(?=    # DP mode\n)", lines)
    weights = shutil.copyfile(shared(material.YOLOV5N), tmp_path / "start.pt")
    arguments = ["--weights", weights, "--data", few_images, "--epochs", 3, "--project", tmp_path]
    yolov5().run(script, *arguments, *TRAINING, cwd=tmp_path)
    trained = yolosurgery.load(tmp_path / "run" / "weights" / "last.pt").model
    assert "C3" not in [type(layer).__name__ for layer in trained.model]
    assert trained.model[3].cv2.bn.weight[16:].abs().max() > 0, "the silent lanes have not moved"


def test_fresh_blocks_train_after_register(converted, release, yolov5, few_images, saved, tmp_path):
    script = patched_train_py(release(), tmp_path, r"\nimport torch\n", documented("# train.py, at the top"))
    weights = converted(saved(tiny.model(nc=80)), c3="full-fresh", allow_lossy=True)
    arguments = ["--weights", weights, "--data", few_images, "--epochs", 8, "--project", tmp_path]
    log = yolov5().run(script, *arguments, *TRAINING, cwd=tmp_path)
    assert re.search(r"Transferred (\d+)/\1 items", log)
    with open(tmp_path / "run" / "results.csv") as results:
        losses = [sum(map(float, row[1:4])) for row in list(csv.reader(results))[1:]]
    assert np.mean(losses[-3:]) < np.mean(losses[:3])


def test_a_head_fine_tuned_as_the_docs_say_shares_its_backbone(saved, release, yolov5, few_images, tmp_path):
    (line,) = re.findall(r"`(model.model\[:10\].eval\(\))`", (material.PROJECT / "docs" / "extending.md").read_text())
    script = patched_train_py(
        release(), tmp_path, r"\n        model.train\(\)\n", f"        {line.replace('10', '6')}\n"
    )
    model = tiny.model(nc=80)
    model.names = [f"old {number}" for number in range(80)]
    arguments = ["--weights", start := saved(model.half()), "--data", few_images, "--epochs", 2, "--freeze", 6]
    yolov5().run(script, *arguments, "--project", tmp_path, *TRAINING, cwd=tmp_path)
    report = yolosurgery.merge(start, tmp_path / "run" / "weights" / "last.pt", tmp_path / "both.pt")
    assert report.sources[1].shared_layers == list(range(8))
    arguments = [
        "--weights",
        tmp_path / "both.pt",
        "--data",
        data_for(yolosurgery.load(tmp_path / "both.pt").model, few_images, tmp_path / "data"),
    ]
    log = yolov5().run("train.py", *arguments, "--epochs", 1, "--project", tmp_path / "again", *TRAINING, cwd=tmp_path)
    assert re.search(r"Transferred (\d+)/\1 items", log)


def test_one_class_in_detect_py(shared, converted, yolov5, tmp_path):
    weights = converted(shared(material.YOLOV5N), classes="bus")
    arguments = ["--weights", weights, "--source", sample_photos()[0].parent, "--save-txt", "--nosave"]
    yolov5().run("detect.py", *arguments, "--project", tmp_path, "--name", "run", cwd=tmp_path)
    (labels,) = (tmp_path / "run" / "labels").iterdir()
    assert (
        labels.name == "bus.txt"
        and float(labels.read_text().split()[3]) > 0.9
        and len(labels.read_text().splitlines()) == 1
    )


def test_the_stock_model_exports_without_a_slice_on_its_input(shared, converted, yolov5, tmp_path):
    def readers_of_input(path):
        yolov5().trace_to_onnx(path, tmp_path / "model.onnx")
        return {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node if "images" in node.input}

    assert readers_of_input(shared("v5.0")) == {"Slice"}
    assert readers_of_input(converted(shared("v5.0"))) == {"Conv"}


def test_sync_batch_norm_becomes_plain(saved, converted, yolov5):
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(tiny.model())
    new, images = converted(saved(model), target="v5.0"), tiny.images().numpy()
    assert not any(isinstance(module, torch.nn.SyncBatchNorm) for module in yolosurgery.load(new).model.modules())
    material.assert_agree(yolov5("v5.0").predict(new, [images])[0], material.our_outputs(model, images))
