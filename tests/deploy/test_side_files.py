"""--force replaces a file that the user did not name only if it is still as an export wrote it."""

import shutil

import pytest

import yolosurgery
from yolosurgery import OutputError

SIDE_FILES = ["m.json", "m_decode.py", "m_decode.h"]
WITH_SIDE_FILES = {"imgsz": 64, "raw_heads": True, "decoder": True}


@pytest.fixture
def export(detector, tmp_path):
    return lambda **options: yolosurgery.export(detector, tmp_path / "m.onnx", **WITH_SIDE_FILES | options)


@pytest.fixture(scope="module")
def export_folder(detector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    yolosurgery.export(detector, folder / "m.onnx", **WITH_SIDE_FILES)
    return folder


@pytest.fixture
def earlier_export(export_folder, tmp_path):
    """Put a graph and all of its side files in the test's folder."""
    shutil.copytree(export_folder, tmp_path, dirs_exist_ok=True)


def read_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_refusal_lists_all_that_force_replaces(earlier_export, export):
    with pytest.raises(OutputError, match="m.onnx, .*m.json, .*m_decode.py and .*m_decode.h already exist"):
        export()
    assert export(force=True, imgsz=96).passed


def test_a_users_own_files_stay(export, tmp_path):
    for name in SIDE_FILES:
        (tmp_path / name).write_text("{}")
    before = read_files(tmp_path)
    with pytest.raises(OutputError) as refusal:
        export(force=True)
    for name in SIDE_FILES:
        assert f"{name} was not written by" in str(refusal.value)
    assert read_files(tmp_path) == before
    export(raw_heads=False, decoder=False)
    assert read_files(tmp_path).items() > before.items()


@pytest.mark.parametrize("name", SIDE_FILES)
def test_an_edited_file_stays(earlier_export, export, tmp_path, name):
    path = tmp_path / name
    path.write_text(path.read_text().replace("bird", "crow"))
    before = read_files(tmp_path)
    for options in ({}, {"raw_heads": False}):  # the second would remove the JSON, as out of date
        with pytest.raises(OutputError, match=f"{name} was edited"):
            export(force=True, **options)
    assert read_files(tmp_path) == before


def test_other_line_endings_are_no_edit(earlier_export, export, tmp_path):
    for name in SIDE_FILES:
        path = tmp_path / name
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert export(force=True).passed
