"""--force replaces a file that the user did not name only if it is still as an export wrote it."""

import pytest

import yolosurgery
from yolosurgery import OutputError

SIDE_FILES = ["m.json", "m_decode.py", "m_decode.h"]


@pytest.fixture
def export(small, tmp_path):
    everything = {"imgsz": 64, "raw_heads": True, "decoder": True}
    return lambda **options: yolosurgery.export(small, tmp_path / "m.onnx", **everything | options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_refusal_lists_all_that_force_replaces(export):
    export()
    with pytest.raises(OutputError, match="m.onnx, .*m.json, .*m_decode.py and .*m_decode.h already exist"):
        export()
    assert export(force=True, imgsz=96).passed


def test_a_users_own_files_stay(export, tmp_path):
    for name in SIDE_FILES:
        (tmp_path / name).write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(OutputError) as refusal:
        export(force=True)
    assert all(f"{name} was not written by" in str(refusal.value) for name in SIDE_FILES)
    assert contents(tmp_path) == before
    export(raw_heads=False, decoder=False)
    assert contents(tmp_path).items() > before.items()


@pytest.mark.parametrize("name", SIDE_FILES)
def test_an_edited_file_stays(export, tmp_path, name):
    export()
    (tmp_path / name).write_text((tmp_path / name).read_text().replace("bird", "crow"))
    before = contents(tmp_path)
    for options in ({}, {"raw_heads": False}):  # the second would remove the JSON, as out of date
        with pytest.raises(OutputError, match=f"{name} was edited"):
            export(force=True, **options)
    assert contents(tmp_path) == before


def test_other_line_endings_are_no_edit(export, tmp_path):
    export()
    for name in SIDE_FILES:
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes().replace(b"\n", b"\r\n"))
    assert export(force=True).passed
