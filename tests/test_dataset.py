import shutil

import pytest
import torch

import yolosurgery
from yolosurgery import InputError
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.probes import sample_photos

NAMES = "names: [cat, dog, bird]\n"


@pytest.fixture
def root(tmp_path):
    """datasets/pets/valid, beside a yolov5 folder."""
    folder = tmp_path / "datasets" / "pets"
    for kind in ("images", "labels"):
        (folder / "valid" / kind).mkdir(parents=True)
    shutil.copy(sample_photos()[0], folder / "valid" / "images" / "a.b.jpg")
    (folder / "valid" / "labels" / "a.b.txt").write_text("1 0.5 0.5 0.2 0.4\n")
    (folder / "list.txt").write_text("./valid/images/a.b.jpg\r\n\r\n")
    (tmp_path / "yolov5" / "data").mkdir(parents=True)
    return folder


@pytest.mark.parametrize(
    ("place", "text"),
    [
        ("data.yaml", f"train: ../train/images\nval: ../valid/images\nnc: 3\n{NAMES}roboflow:\n  version: 1\n"),
        ("data.yaml", "path: .\nval: [valid/images]\nnames:\n  0: cat\n  2: bird\n  1: dog\n"),
        ("data.yaml", f"val: list.txt\n{NAMES}"),
        ("data.yaml", f"val: valid\\images\n{NAMES}"),
        ("../../yolov5/data/pets.yaml", f"path: ../datasets/pets\nval: valid/images\n{NAMES}"),
    ],
)
def test_as_each_tool_writes_it(root, place, text):
    path = (root / place).resolve()
    path.write_text(text)
    dataset = Dataset.read(path)
    assert dataset.names == ["cat", "dog", "bird"] and [image.name for image in dataset.images] == ["a.b.jpg"]
    assert torch.allclose(dataset.labels(dataset.images[0]), torch.tensor([[1, 0.4, 0.3, 0.6, 0.7]]))


def test_polygons_and_class_subsets(root):
    (root / "data.yaml").write_text(f"val: valid/images\n{NAMES}")
    (root / "valid" / "labels" / "a.b.txt").write_text("\ufeff2 0.1 0.2 0.5 0.1 0.3 0.9\r\n")
    dataset = Dataset.read(root / "data.yaml")
    assert torch.allclose(dataset.labels(dataset.images[0]), torch.tensor([[2, 0.1, 0.1, 0.5, 0.9]]))
    assert dataset.model_indices(["bird", "cat"]).tolist() == [1, -1, 0]
    assert dataset.model_indices(["bird", "hound", "cat"]).tolist() == [2, 1, 0]
    with pytest.raises(InputError, match="2 classes and the data set 3"):
        dataset.model_indices(["a", "b"])


def test_download_is_never_run_and_nothing_is_written(root, small):
    (root / "data.yaml").write_text(f"val: valid/images\n{NAMES}download: open('{root}/ran', 'w')\n")
    shutil.copy(sample_photos()[1], root / "valid" / "images" / "bad.jpg")
    (root / "valid" / "labels" / "bad.txt").write_text("0 320 240 50 50\n")
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    report = yolosurgery.verify(small, small, data=root / "data.yaml", imgsz=64)
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == before
    assert report.accuracy.overall.instances == 1 and "bad.txt" in report.skipped_images[0].reason


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"val: elsewhere\n{NAMES}download: x.zip", "not at .*elsewhere"),
        (f"train: valid/images\n{NAMES}", "no `val` entry"),
        (f"val: valid/images\nnc: 2\n{NAMES}", "as many as `nc`"),
        (f"val: valid/labels\n{NAMES}", "no labelled images"),
        ("val: [unclosed", "not valid yaml"),
    ],
)
def test_mistakes(root, text, message):
    (root / "data.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        Dataset.read(root / "data.yaml")
