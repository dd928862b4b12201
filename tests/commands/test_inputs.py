"""Inputs that are fine are taken, and the others get their true reason."""

import io
import pickle
import zipfile

import pytest
import torch
from PIL import Image

import yolosurgery
from tests import tiny
from yolosurgery import InputError, UnsafeFileError
from yolosurgery.data.probes import sample_photos

pytestmark = pytest.mark.slow


def test_images_may_be_a_list_or_a_data_yaml(small, photos, tmp_path):
    (tmp_path / "some.txt").write_text("\n".join(map(str, sorted(photos.iterdir())[:3])))
    (tmp_path / "data.yaml").write_text("train: some.txt\n")
    for source in ("some.txt", "data.yaml"):
        assert yolosurgery.verify(small, small, images=tmp_path / source, imgsz=64).images == 3


def test_a_jpeg_past_pillows_limit_is_read_at_a_fraction(small, tmp_path, monkeypatch):
    Image.open(sample_photos()[0]).save(tmp_path / "large.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100_000)
    report = yolosurgery.verify(small, small, images=[sample_photos()[0], tmp_path / "large.png"], imgsz=64)
    assert report.images == 1
    assert "too many pixels" in report.skipped_images[0].reason
    assert Image.MAX_IMAGE_PIXELS == 100_000


@pytest.mark.parametrize("command", ["convert", "export", "verify", "merge"])
def test_nan_weights_are_bad_input(saved, small, cli, tmp_path, command):
    model = tiny.model()
    model.names = ["a", "b", "c"]
    model.model[4].conv.weight.data[0] = torch.nan
    more = {"convert": ["n.pt"], "export": ["n.onnx"], "verify": [small], "merge": [small, "n.pt"]}[command]
    result = cli(command, saved(model), *(tmp_path / name for name in more))
    assert result.exit_code == 2
    assert "model.4.conv.weight" in result.stderr


def naming(path, *names):
    """Write a torch archive whose pickle names these classes."""
    content = io.BytesIO()
    content.write(pickle.PROTO + b"\x02" + pickle.MARK)
    for name in names:
        content.write(pickle.GLOBAL + "\n".join([*name.rsplit(".", 1), ""]).encode())
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", content.getvalue() + pickle.LIST + pickle.STOP)
        archive.writestr("archive/version", "3\n")
    return path


def test_an_early_yolov8_is_named_and_other_code_is_still_unsafe(tmp_path):
    early = ["ultralytics.nn.modules.C2f", "omegaconf.dictconfig.DictConfig", "typing.Any"]
    with pytest.raises(InputError, match="YOLOv8") as refusal:
        yolosurgery.inspect(naming(tmp_path / "early.pt", *early))
    assert not isinstance(refusal.value, UnsafeFileError)
    with pytest.raises(UnsafeFileError):
        yolosurgery.inspect(naming(tmp_path / "hostile.pt", *early, "os.system"))


def test_relu_comes_with_the_way_to_tensorflow(small, convert):
    _, report = convert(small, act="relu", allow_lossy=True)
    assert any("refuses ReLU" in note and "--for litert" in note for note in report.notes)
