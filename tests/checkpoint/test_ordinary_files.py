"""Files as people really save and name them give the same result as clean ones."""

import pytest
import yaml

import yolosurgery
from tests import tiny
from yolosurgery import InputError
from yolosurgery.data.dataset import Dataset

pytestmark = pytest.mark.slow

NAMES = ["Kätzchen", "犬", "птица"]
SAVED_AS = {
    "byte-order mark": lambda text: b"\xef\xbb\xbf" + text.encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "comments": lambda text: ("# modèle 🚀\n---\n" + text.replace("\n", "  # note\n")).encode(),
}


@pytest.mark.parametrize("variant", SAVED_AS)
def test_a_model_yaml_as_editors_save_it(tmp_path, converted, variant):
    text = yaml.safe_dump(tiny.config(names=NAMES), allow_unicode=True)
    (tmp_path / "clean.yaml").write_bytes(text.encode())
    (tmp_path / "mein Modell é.YML").write_bytes(SAVED_AS[variant](text))
    expected = converted(tmp_path / "clean.yaml", c3="full")
    found = converted(tmp_path / "mein Modell é.YML", c3="full")
    assert found.read_bytes() == expected.read_bytes()
    assert yolosurgery.inspect(found).names == NAMES


@pytest.mark.parametrize("variant", SAVED_AS)
def test_a_data_yaml_as_editors_save_it(tmp_path, few_images, variant):
    text = few_images.read_text().replace("person", NAMES[0])
    (tmp_path / "data.yml").write_bytes(SAVED_AS[variant](text))
    dataset = Dataset.read(tmp_path / "data.yml")
    assert dataset.images == Dataset.read(few_images).images
    assert dataset.names[0] == NAMES[0]


def test_another_encoding_is_named(tmp_path):
    (tmp_path / "model.yaml").write_bytes("names: [Kätzchen]\n".encode("cp1252"))
    with pytest.raises(InputError, match="Save it as UTF-8"):
        yolosurgery.inspect(tmp_path / "model.yaml")


def test_paths_with_spaces_accents_and_capital_suffixes(small, converted, tmp_path):
    folder = tmp_path / "meine Modelle 模型"
    folder.mkdir()
    (folder / "best (1) é.PT").write_bytes(small.read_bytes())
    yolosurgery.convert(folder / "best (1) é.PT", str(folder / "nouveau é.PT"))
    tiny.assert_same_content(folder / "nouveau é.PT", converted(small))
    assert yolosurgery.export(folder / "nouveau é.PT", folder / "模型.ONNX", imgsz=64).passed
