"""The report page, in a real browser."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import sync_playwright

import yolosurgery
from tests import environments, material, tiny
from tests.faults import plant_in_stem, swap_phases
from yolosurgery import ParityError
from yolosurgery.data.probes import sample_photos


@pytest.fixture
def opened(chromium):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=environments.QUIET_CHROMIUM)

        def open_page(path, width=1100):
            page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
            events = []
            page.on("request", lambda request: events.append(request.url))
            page.on("console", lambda message: events.append(message.text))
            page.goto(path.as_uri())
            assert events == [path.as_uri()], "the page asked for something else, or logged an error"
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            return page

        yield open_page
        browser.close()


def test_a_conversion(shared, converted, opened, tmp_path):
    converted(shared(material.YOLOV5N), stem="focus", c3="full", layers=[13], report=tmp_path / "report.html")
    page = opened(tmp_path / "report.html")
    assert page.locator("body > :first-child h1").inner_text() == "PASS"
    assert page.locator(".change").count() == 2
    assert "256 → 192 ch" in page.locator(".change").nth(1).inner_text()
    assert page.locator(".chart rect").count() == 24
    assert page.locator(".chart .rewritten").count() == 2
    assert (page.locator(".phases img").count(), page.locator(".kernel img").count()) == (4, 16 * 5)
    assert page.locator(".photo").count() == 4
    assert page.locator(".photo .matched").count() > 10
    opened(tmp_path / "report.html", width=380)


def test_a_recovery(saved, convert, opened, quick, tmp_path):
    model = tiny.model(width_multiple=2.0, nc=2)
    model.names = ["<b>cat</b>", "dog"]
    _, report = convert(saved(model), prune=0.3, **quick, report=tmp_path / "report.html")
    page = opened(tmp_path / "report.html", width=380)
    assert page.locator("#recovery circle").count() == len(report.recovery.curve) == 2
    assert page.locator("#widths .bars").count() == len(report.widths)
    assert "→" in page.locator("#widths").inner_text()
    assert page.locator(".photo").count() == 8
    assert page.locator(".photo b").count() == 0


def test_a_page_says_what_made_it_and_what_it_compared(small, saved, convert, tmp_path):
    convert(small, act="relu", allow_lossy=True, classes=["dog", "cat"], report=tmp_path / "a.html")
    text = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert " --classes dog,cat --act relu --allow-lossy --report " in text
    assert "does not mean that it equals" in text
    fork = tiny.model()
    tiny.make_foreign(fork.model[5], "Attention")
    _, report = convert(saved(fork), classes="dog,cat", report=tmp_path / "b.html")
    assert "alone, from random features" in (tmp_path / "b.html").read_text(encoding="utf-8")
    assert "alone, from random features" in str(report)


def test_a_failed_conversion_still_gets_its_page(small, converted, opened, tmp_path, monkeypatch):
    plant_in_stem(monkeypatch, swap_phases)
    with pytest.raises(ParityError):
        converted(small, report=tmp_path / "report.html")
    page = opened(tmp_path / "report.html")
    assert "layer 0 (Focus)" in page.locator("header.fail").inner_text()
    assert page.locator(".chart .over").count() > 0


def test_names_stay_text(shared, saved, opened, few_images, tmp_path):
    hostile = "<img src=x onerror=alert(1)></svg><script>document.title='x'</script> 猫"
    model = yolosurgery.load(shared(material.YOLOV5N)).model
    model.names[0] = hostile
    (tmp_path / "images").mkdir()
    shutil.copy(sample_photos()[1], tmp_path / "images" / '<b>"bold.jpg')
    other = saved(model).rename(tmp_path / "<i>.pt")
    yolosurgery.verify(
        other, shared(material.YOLOV5N), images=tmp_path / "images" / '<b>"bold.jpg', report=tmp_path / "a.html"
    )
    yolosurgery.verify(other, other, data=few_images, imgsz=256, report=tmp_path / "b.html")
    for name, words in (("a.html", [hostile, '<b>"bold.jpg', "<i>.pt"]), ("b.html", [hostile, "mAP by class"])):
        page = opened(tmp_path / name)
        assert page.locator("script, img[src=x]").count() == 0
        assert all(text in page.locator("body").text_content() for text in words)


def test_focus_phases_are_what_focus_stacks():
    images = tiny.images()
    focus = tiny.model().model[0]
    seen = []
    focus.conv.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    focus(images)
    assert torch.equal(torch.cat(yolosurgery.focus_phases(images), 1), seen[0])
    pixels = np.arange(15, dtype=np.uint8).reshape(3, 5)
    assert [phase.tolist() for phase in yolosurgery.focus_phases(pixels)] == [[[0, 2]], [[5, 7]], [[1, 3]], [[6, 8]]]
    assert np.array(yolosurgery.focus_phases(Image.fromarray(pixels))[1]).tolist() == [[5, 7]]
    assert yolosurgery.focus_phases(sample_photos()[0])[0].size == (405, 540)
