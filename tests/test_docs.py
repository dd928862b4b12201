"""The docs' commands and examples run, and their links lead somewhere."""

import dataclasses
import re
import shlex
import shutil
import sys

import pytest
import yaml

import yolosurgery
from tests import material, option_reference, stock, tiny
from yolosurgery import results
from yolosurgery.data.probes import sample_photos
from yolosurgery.nn.stock import KINDS, _kinds_by_path

PAGES = [material.PROJECT / "README.md", *sorted((material.PROJECT / "docs").glob("*.md"))]


def blocks(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [(page.stem, block) for page in PAGES for block in pattern.findall(page.read_text("utf-8"))]


FIXES = re.findall(r"`(yolosurgery \w+ [^`]+)`", (material.PROJECT / "docs" / "errors.md").read_text("utf-8"))
SHELL = [(page, block) for page, block in blocks("sh") if block.startswith("yolosurgery")]
SHELL += [("errors", command) for command in dict.fromkeys(FIXES)]
PYTHON = [(page, block) for page, block in blocks("python") if not block.startswith("#")]


@pytest.fixture
def workplace(few_images, tmp_path, monkeypatch):
    """The files that the docs speak of."""
    monkeypatch.chdir(tmp_path)
    model = tiny.model(nc=80)
    model.names = yaml.safe_load(few_images.read_text("utf-8"))["names"]
    yolosurgery.save({"epoch": -1, "model": model.half(), "optimizer": None}, "old.pt")
    (tmp_path / "model.yaml").write_text(yaml.safe_dump(tiny.config()))
    shutil.copy(few_images, "data.yaml")
    shutil.copytree(sample_photos()[0].parent, "photos")


@pytest.mark.parametrize(("page", "block"), SHELL, ids=[page for page, _ in SHELL])
def test_commands(workplace, cli, release, request, photos, brief, tmp_path, page, block):
    if "--recover" in block:  # briefly, and on enough photos. The gate has tests of its own
        block = block.replace("--recover photos", f"--recover {photos.as_posix()} --imgsz 64 --steps 1")
        block = block.replace("--data data.yaml --max-map-drop 0.08", "")
    if "--int8" in block:
        block = block.replace("--data data.yaml", "").replace("--images photos", f"--images {photos.as_posix()}")
    if "--max-map-drop" in block or "--int8" in block:  # needs a model that finds something
        shutil.copyfile(request.getfixturevalue("shared")(material.YOLOV5N), "old.pt")
    if ".mlpackage" in block:
        request.getfixturevalue("coremltools")
    if "--repo" in block:
        block = block.replace("my-yolov5", shlex.quote(str(stock.root_of(release()))))
        block = block.replace("old-env/bin/python", shlex.quote(sys.executable))
    for line in block.replace("--imgsz 640", "").splitlines():
        arguments = shlex.split(line, comments=True)[1:]
        takes_size = arguments[0] in ("export", "bench") or "--data" in arguments
        result = cli(*arguments, *["--imgsz", 96] * (takes_size and "--imgsz" not in arguments))  # for speed
        assert result.exit_code == 0, f"{line}\n{result.output}"


def example(containing):
    (block,) = (block for _, block in blocks("python") if containing in block)
    namespace = {"__name__": "example"}
    exec(block, namespace)
    return namespace


def test_the_examples_of_the_api(workplace, capsys):
    assert len(PYTHON) == 3, "an example was added: check here what it does"
    found = example("yolosurgery.bench(")
    assert capsys.readouterr().out.startswith("Conv 6×6/2 ")
    assert found["result"].b.path == "new.onnx"
    assert yolosurgery.inspect("new.pt").names[2] == "vehicle"
    found = example("yolosurgery.focus_phases(")
    assert found["predictions"].shape == (1, 160, 85)
    assert found["top_left"].size == (405, 540)
    assert yolosurgery.load("noted.pt").content["note"] == "kept with the weights"


def test_the_example_of_a_users_rewrite(workplace):
    yolosurgery.convert("old.pt", "full.pt", c3="full")
    shutil.move("full.pt", "old.pt")
    report = example("def widen_kernels")["report"]
    assert len(report.changes) == 4
    assert report.parity.whole_model
    assert yolosurgery.load("wide.pt").model.yaml["backbone"][3] == [-1, 1, "Conv", [16, 3, 1]]


def test_the_example_of_a_new_block(saved, convert):
    kind = example("class Pair(Stock)")["Pair"]
    try:
        _, report = convert(saved(tiny.model(replace={3: [-1, 1, "Pair", [16]]})))
        assert report.parity.whole_model
        assert not report.unknown_blocks + report.notes
    finally:
        KINDS.remove(kind)
        _kinds_by_path.cache_clear()


def test_every_part_is_on_the_map():
    text = (material.PROJECT / "docs" / "architecture.md").read_text("utf-8")
    parts = [path for path in (material.PROJECT / "yolosurgery").iterdir() if not path.name.startswith(("_", "py."))]
    assert [part.name for part in parts if f"`{part.name}" not in text] == []
    assert len([part for part in parts if part.is_file() and part.suffix == ".py"]) + 2 <= 8


def test_every_name_on_the_map_exists():
    text = (material.PROJECT / "docs" / "architecture.md").read_text("utf-8")
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    paths = [
        path for part in ("yolosurgery", "tests", "benchmarks") for path in (material.PROJECT / part).rglob("*.py")
    ]
    known = {word for path in paths for word in re.findall(r"\w+", f"{path} {path.read_text('utf-8')}")}
    named = {word for span in re.findall(r"`([\w./]+)[`(]", prose) for word in re.findall(r"\w+", span)}
    assert named - known == set()


def test_every_json_key_is_documented():
    text = (material.PROJECT / "docs" / "reports.md").read_text("utf-8")
    classes = [value for value in vars(results).values() if dataclasses.is_dataclass(value)]
    assert [field.name for cls in classes for field in dataclasses.fields(cls) if f"`{field.name}`" not in text] == []


def test_the_option_reference_is_current():
    assert option_reference.PAGE.read_text("utf-8") == option_reference.render(), "run python -m tests.option_reference"


def test_links():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
        return {"", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)}

    pages = [*PAGES, material.PROJECT / "CHANGELOG.md"]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([^):]+)\)", page.read_text("utf-8"))]
    assert len(links) > 20
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), f"{page.name}: {link}"
        assert target.suffix != ".md" or anchor in anchors(target), f"{page.name}: {link}"
