"""Data yamls, labels and image files, as real tools write them."""

import json
import shutil

import cv2
import numpy as np
import pytest
import torch

import yolosurgery
from tests import tiny
from yolosurgery import InputError
from yolosurgery.data.class_names import match_class_names
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import InputFormat, load_image, read_image
from yolosurgery.data.probes import sample_photos

NAMES = "names: [cat, dog, bird]\n"


@pytest.fixture
def root(tmp_path):
    """The folder datasets/pets, with one labelled validation image. `datasets` is beside a `yolov5` folder."""
    folder = tmp_path / "datasets" / "pets"
    for kind in ("images", "labels"):
        (folder / "valid" / kind).mkdir(parents=True)
    shutil.copy(sample_photos()[0], folder / "valid" / "images" / "a.b.jpg")
    (folder / "valid" / "labels" / "a.b.txt").write_text("1 0.5 0.5 0.2 0.4\n")
    (folder / "list.txt").write_text("./valid/images/a.b.jpg\r\n\r\n")
    (tmp_path / "yolov5" / "data").mkdir(parents=True)
    return folder


@pytest.mark.parametrize(
    ("yaml_path", "text"),
    [
        ("data.yaml", f"train: ../train/images\nval: ../valid/images\nnc: 3\n{NAMES}roboflow:\n  version: 1\n"),
        ("data.yaml", "path: .\nval: [valid/images]\nnames:\n  0: cat\n  2: bird\n  1: dog\n"),
        ("data.yaml", f"val: list.txt\n{NAMES}"),
        ("data.yaml", f"val: valid\\images\n{NAMES}"),
        ("../../yolov5/data/pets.yaml", f"path: ../datasets/pets\nval: valid/images\n{NAMES}"),
    ],
)
def test_a_data_yaml_as_each_tool_writes_it(root, yaml_path, text):
    path = (root / yaml_path).resolve()
    path.write_text(text)
    dataset = Dataset.read(path)
    assert dataset.names == ["cat", "dog", "bird"]
    assert [image.name for image in dataset.images] == ["a.b.jpg"]
    assert torch.allclose(dataset.read_labels(dataset.images[0]), torch.tensor([[1, 0.4, 0.3, 0.6, 0.7]]))


def test_polygons_and_class_subsets(root):
    (root / "data.yaml").write_text(f"val: valid/images\n{NAMES}")
    (root / "valid" / "labels" / "a.b.txt").write_bytes("\ufeff2 0.1 0.2 0.5 0.1 0.3 0.9\r\n".encode())
    dataset = Dataset.read(root / "data.yaml")
    assert torch.allclose(dataset.read_labels(dataset.images[0]), torch.tensor([[2, 0.1, 0.1, 0.5, 0.9]]))
    assert dataset.map_classes_to_model(["bird", "cat"]).tolist() == [1, -1, 0]
    assert dataset.map_classes_to_model(["bird", "hound", "cat"]).tolist() == [2, -1, 0]
    assert dataset.map_classes_to_model(["Bird ", "D_og", "CAT"]).tolist() == [2, 1, 0]
    assert dataset.map_classes_to_model(["0", "1", "2"]).tolist() == [0, 1, 2]
    with pytest.raises(InputError, match="no name is in both"):
        dataset.map_classes_to_model(["Katze", "Hund", "Vogel"])
    with pytest.raises(InputError, match="2 classes and the data set 3"):
        dataset.map_classes_to_model(["a", "b"])


def test_names_that_differ_only_in_case_can_be_two_classes():
    assert match_class_names(["a", "A", "Green Chilli"], ["green_chilli", "A", "a"]) == {0: 2, 1: 1, 2: 0}
    assert match_class_names(["crane", "crane", "x"], ["crane", "x", "y"]) == {0: 0, 2: 1}
    assert match_class_names(["x", "Crane"], ["crane", "CRANE"]) == {}


def test_a_linked_folder_leads_where_yolov5_goes(root, small, cli, tmp_path, symlink):
    """Past the link, `..` is the parent of its target. Another data set lies where the text alone would lead."""
    (root / "configs").mkdir()
    (root / "configs" / "data.yaml").write_text(f"val: ../valid/images\n{NAMES}")
    symlink(root / "configs", tmp_path / "link")
    shutil.copytree(root / "valid", tmp_path / "valid")
    (tmp_path / "valid" / "labels" / "a.b.txt").write_text("0 0.5 0.5 0.2 0.4\n2 0.2 0.2 0.1 0.1\n")
    arguments = ["verify", small, small, "--data", tmp_path / "link" / "data.yaml", "--imgsz", 64]
    assert f"validation set. It is in {root / 'valid' / 'images'}." in cli(*arguments).stdout
    assert json.loads(cli(*arguments, "--json").stdout)["accuracy"]["overall"]["instances"] == 1


def test_a_path_that_also_exists_in_the_current_folder_is_refused(root, tmp_path, monkeypatch):
    (root / "data.yaml").write_text(f"val: valid/images\n{NAMES}")
    shutil.copytree(root / "valid", tmp_path / "yolov5" / "valid")
    monkeypatch.chdir(tmp_path / "yolov5")
    with pytest.raises(InputError, match="could mean"):
        Dataset.read(root / "data.yaml")


def test_images_are_scaled_as_val_py_scales_them(yolov5):
    photo = sample_photos()[0]
    image = load_image(photo, InputFormat((320, 320), channels=3, stride=32, is_centre_cropped=False))
    pixels = (image.unpadded * 255).round().permute(1, 2, 0)
    assert np.array_equal(pixels, yolov5().validation_image(photo, 320))


@pytest.mark.parametrize("channels", [slice(None), 1], ids=["colour", "gray"])
def test_tiffs_give_the_same_pixels_or_a_reason(tmp_path, channels):
    pixels = cv2.imread(str(sample_photos()[1]))[:64, 800:896, channels]
    encodings = {
        "8": pixels,
        "16": pixels.astype(np.uint16) * 257,
        "signed": pixels.astype(np.int16) * 128,
        "float": (pixels / 255).astype(np.float32),
    }
    for name, values in encodings.items():
        cv2.imwrite(str(tmp_path / f"{name}.tif"), values)
    assert np.array_equal(read_image(tmp_path / "8.tif"), read_image(tmp_path / "16.tif"))
    for name in ("signed", "float"):
        with pytest.raises(InputError, match="8 .*bits"):
            read_image(tmp_path / f"{name}.tif")


@pytest.mark.parametrize("line", [b"nc: 80", b"nc: '3'", "# 数据集 路径".encode("gbk"), "# café".encode("cp1252")])
def test_a_line_that_val_py_ignores_is_ignored(root, line):
    (root / "data.yaml").write_bytes(line + f"\nval: valid/images\n{NAMES}".encode())
    assert Dataset.read(root / "data.yaml").names == ["cat", "dog", "bird"]


@pytest.mark.parametrize(
    ("names", "data", "instances"),
    [(["item"], NAMES, 2), (["item"], "nc: '1'", 2), (["a", "b", "c"], NAMES, 2), (["dog"], NAMES, 1)],
)
def test_a_model_of_one_class(root, saved, names, data, instances):
    (root / "data.yaml").write_text(f"val: valid/images\n{data}")
    (root / "valid" / "labels" / "a.b.txt").write_text("1 0.5 0.5 0.2 0.4\n2 0.2 0.2 0.1 0.1\n")
    model = tiny.model(nc=1)
    model.names = names
    path = saved(model)
    report = yolosurgery.verify(path, path, data=root / "data.yaml", imgsz=64)
    assert report.accuracy.overall.instances == instances


@pytest.mark.parametrize("is_progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_and_no_more(tmp_path, is_progressive):
    path = tmp_path / "a.jpg"
    read_image(sample_photos()[0]).reduce(8).save(path, progressive=is_progressive)
    whole = read_image(path)
    stored = path.read_bytes()
    path.write_bytes(stored[:-2])
    assert np.array_equal(read_image(path), whole)
    path.write_bytes(stored[:-200])
    with pytest.raises(InputError, match="cannot be read"):
        read_image(path)


def test_download_is_never_run_and_nothing_is_written(root, small):
    (root / "data.yaml").write_text(f"val: valid/images\n{NAMES}download: open('{root}/ran', 'w')\n")
    shutil.copy(sample_photos()[1], root / "valid" / "images" / "bad.jpg")
    (root / "valid" / "labels" / "bad.txt").write_text("0 320 240 50 50\n")
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    report = yolosurgery.verify(small, small, data=root / "data.yaml", imgsz=64)
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == before
    assert report.accuracy.overall.instances == 1
    assert "bad.txt" in report.skipped_images[0].reason


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"val: elsewhere\n{NAMES}download: x.zip", "not at .*elsewhere"),
        (f"train: valid/images\n{NAMES}", "no `val` entry"),
        ("val: valid/images\nnames: {1: cat}", "from 0 on"),
        (f"val: valid/labels\n{NAMES}", "no labelled images"),
        ("val: [unclosed", "not valid yaml"),
    ],
)
def test_a_mistake_in_the_yaml_is_named(root, text, message):
    (root / "data.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        Dataset.read(root / "data.yaml")
