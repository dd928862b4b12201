"""The docs' commands and examples run, and their links lead somewhere."""

import dataclasses
import re
import shlex
import shutil
import sys
import types

import pytest
import yaml

import yolosurgery
from tests import material, stock, tiny
from yolosurgery import options, results
from yolosurgery.data.probes import sample_photos

PAGES = [material.PROJECT / "README.md", *sorted((material.PROJECT / "docs").glob("*.md"))]


def blocks(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [(page.stem, block) for page in PAGES for block in pattern.findall(page.read_text())]


FIXES = re.findall(r"`(yolosurgery \w+ [^`]+)`", (material.PROJECT / "docs" / "errors.md").read_text())
SHELL = [(page, block) for page, block in blocks("sh") if block.startswith("yolosurgery")]
SHELL += [("errors", command) for command in dict.fromkeys(FIXES)]
PYTHON = [(page, block) for page, block in blocks("python") if not block.startswith("#")]


@pytest.fixture
def workplace(few_images, tmp_path, monkeypatch):
    """The files that the docs speak of."""
    monkeypatch.chdir(tmp_path)
    model = tiny.model(nc=80)
    model.names = yaml.safe_load(few_images.read_text())["names"]
    yolosurgery.save({"epoch": -1, "model": model.half(), "optimizer": None}, "old.pt")
    (tmp_path / "model.yaml").write_text(yaml.safe_dump(tiny.config()))
    shutil.copy(few_images, "data.yaml")
    shutil.copytree(sample_photos()[0].parent, "photos")


@pytest.mark.parametrize(("page", "block"), SHELL, ids=[page for page, _ in SHELL])
def test_commands(workplace, cli, release, shared, tmp_path, page, block):
    if "--max-map-drop" in block:  # needs a model that finds something
        shutil.copyfile(shared(material.YOLOV5N), "old.pt")
    if "--repo" in block:
        (tmp_path / "my-yolov5").symlink_to(stock.root_of(release()))
        block = block.replace("old-env/bin/python", sys.executable)
    for line in block.splitlines():
        result = cli(*shlex.split(line, comments=True)[1:])
        assert result.exit_code == 0, f"{line}\n{result.output}"


@pytest.mark.parametrize(("page", "block"), PYTHON, ids=[page for page, _ in PYTHON])
def test_examples(workplace, page, block):
    namespace = {}
    exec(block, namespace)
    assert "yolosurgery" in namespace


def test_the_example_of_a_new_rewrite(small, converted, monkeypatch):
    (source,) = (block for _, block in blocks("python") if block.startswith("# yolosurgery/rewrites/kernel.py"))
    module = types.ModuleType("yolosurgery.rewrites.kernel")
    exec(source, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(options, "REWRITES", (*options.REWRITES, options.Rewrite("act", ("3x3",), "kernel", "none")))
    new = converted(converted(small, c3="full"), act="3x3")
    assert len(converted.report.changes) == 4 and converted.report.parity.whole_model
    assert yolosurgery.load(new).model.yaml["backbone"][3] == [-1, 1, "Conv", [16, 3, 1]]


def test_every_json_key_is_documented():
    text = (material.PROJECT / "docs" / "reports.md").read_text()
    classes = [value for value in vars(results).values() if dataclasses.is_dataclass(value)]
    assert [field.name for cls in classes for field in dataclasses.fields(cls) if f"`{field.name}`" not in text] == []


def test_links():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {"", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)}

    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^):]+)\)", page.read_text())]
    assert len(links) > 20
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (target.suffix != ".md" or anchor in anchors(target)), f"{page.name}: {link}"
