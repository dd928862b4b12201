"""`export --calibration`: the images that it writes, and the files that it must not replace."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import yolosurgery
from yolosurgery import OutputError

pytestmark = pytest.mark.slow


@pytest.fixture
def export(detector, tmp_path):
    def run(images, folder=tmp_path / "set", **options):
        graph = tmp_path / "m.onnx"
        return yolosurgery.export(detector, graph, imgsz=64, images=images, calibration=folder, **options)

    return run


def test_images_are_letterboxed_named_uniquely_and_listed(export, photos, tmp_path):
    for name in ("a/one two.jpg", "b/one two.jpg", "b/ONE_TWO.jpeg"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(photos / "00.jpg", tmp_path / "in" / name)
    (tmp_path / "in" / "broken.png").write_text("no image")
    written = export(tmp_path / "in").calibration
    listed = list(map(Path, Path(written.list_file).read_text().splitlines()))
    assert [path.name.lower() for path in listed] == ["one_two.png", "one_two-2.png", "one_two-3.png"]
    assert [Path(image.path).name for image in written.skipped_images] == ["broken.png"]
    pixels = np.array(Image.open(listed[0]))
    assert pixels.shape == (64, 64, 3)
    assert (pixels[:5] == 114).all()
    assert (pixels[-5:] == 114).all()
    expected = np.array(Image.open(photos / "00.jpg").resize((64, 54), Image.Resampling.BOX))
    assert np.abs(pixels[5:-5] - expected.astype(int)).mean() < 6


def test_a_gray_model_gets_gray_images_and_a_folder_with_a_space_a_relative_list(export, photos, tmp_path):
    export(photos / "00.jpg", tmp_path / "my set", input="gray")
    assert Image.open(tmp_path / "my set" / "00.png").mode == "L"
    assert (tmp_path / "my set" / "list.txt").read_text() == "00.png\n"


def test_only_an_earlier_set_is_ever_replaced(export, photos, tmp_path):
    with pytest.raises(OutputError, match="one of images="):
        export(photos, photos, force=True)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(OutputError, match="not empty. Choose"):
        export(photos, tmp_path, force=True)
    export(photos / "00.jpg")
    (tmp_path / "set" / "mine.png").write_text("mine")
    (tmp_path / "m.onnx").unlink()
    with pytest.raises(OutputError, match="force=True"):
        export(photos / "01.jpg")
    export(photos / "01.jpg", force=True)
    with pytest.raises(OutputError, match="mine.png is not from an earlier"):
        export(shutil.copyfile(photos / "00.jpg", tmp_path / "mine.jpg"), force=True)
    assert sorted(path.name for path in (tmp_path / "set").iterdir()) == ["01.png", "list.txt", "mine.png"]


def test_a_set_of_the_users_own_is_not_taken_for_ours(export, photos, tmp_path):
    (tmp_path / "set").mkdir()
    Image.open(photos / "01.jpg").save(tmp_path / "set" / "own.png")
    (tmp_path / "set" / "list.txt").write_text("own.png\n")
    with pytest.raises(OutputError, match="list.txt is not from an earlier"):
        export(photos / "00.jpg", force=True)
    with pytest.raises(OutputError, match="cannot be a folder"):
        export(photos / "00.jpg", tmp_path / "m.onnx")


def test_an_earlier_set_inside_the_image_folder_is_not_used_as_a_source(export, photos, tmp_path):
    shutil.copyfile(photos / "00.jpg", tmp_path / "00.jpg")
    assert export(tmp_path, force=True).calibration.images == 1
    assert export(tmp_path, force=True).calibration.images == 1
