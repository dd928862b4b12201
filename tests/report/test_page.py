"""The report page, in a real browser."""

import shutil
from itertools import combinations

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
from yolosurgery.report.box_labels import Rectangle, place_labels
from yolosurgery.report.private_paths import make_path_filter

# The labels, as the browser has laid them out, that leave their photo or overlap another by over half a pixel.
MISPLACED_LABELS = """[...document.querySelectorAll(".photo")].flatMap(photo => {
    const frame = photo.querySelector("image").getBBox();
    const areas = [...photo.querySelectorAll(".label")].map(label => [label.textContent, label.getBBox()]);
    const shared = (a, b, at, size) => Math.min(a[at] + a[size], b[at] + b[size]) - Math.max(a[at], b[at]);
    const overlap = (a, b) => shared(a, b, "x", "width") > 0.5 && shared(a, b, "y", "height") > 0.5;
    const inside = a => shared(a, frame, "x", "width") > a.width - 0.5
        && shared(a, frame, "y", "height") > a.height - 0.5;
    return areas.filter(([, a]) => !inside(a) || areas.some(([, b]) => a !== b && overlap(a, b))).map(([text]) => text);
})"""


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
            assert page.locator("body > :first-child h1").count() == 1, "the verdict comes first"
            assert str(path.parent) not in page.content()
            assert page.evaluate(MISPLACED_LABELS) == []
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
    assert page.locator(".photo .label.matched").count() > 10
    assert not page.locator(".chart").is_visible(), "the diagnostics of a PASS are collapsed"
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


def test_one_point_makes_no_chart(small, convert, opened, quick, tmp_path):
    convert(small, act="relu", **{**quick, "steps": 0}, report=tmp_path / "report.html")
    assert opened(tmp_path / "report.html").locator("#recovery svg").count() == 0


def test_an_int8_page_leads_with_the_detections_and_the_map(shared, crops, opened, tmp_path):
    options = {"int8": True, "images": crops, "data": crops, "report": tmp_path / "report.html"}
    report = yolosurgery.export(shared("crops_n"), tmp_path / "m.onnx", **options)
    page = opened(tmp_path / "report.html", width=380)
    shown = page.locator("body").inner_text()
    counts = report.verification.detections.counts
    mean_ap = report.verification.accuracy.overall.map50_95
    in_order = ["PASS", "48 images", f"{counts.matched} matched, {counts.lost} lost", f"{mean_ap.b:.3f}", "differ most"]
    for text in (shown, str(report) + "differ most"):
        positions = [text.index(words) for words in in_order]
        assert positions == sorted(positions)
        assert "local bias" not in text
        assert "tolerance" not in text
    assert "local bias" in page.content()
    assert "local bias" in report.to_text(verbose=True)
    assert str(material.SHARED) not in page.content()
    assert str(crops.parent) not in page.content()


def test_only_the_folders_of_paths_are_hidden(tmp_path):
    folder = tmp_path / "Jane Doe's data"
    hide = make_path_filter({"images": [{"path": str(folder / "set" / "a.jpg")}]}, ["b.pt", 3])
    assert hide(f"Skipped {folder / 'set' / 'c d.jpg'}: see {folder / 'b.txt'}.") == "Skipped c d.jpg: see b.txt."
    unchanged = f"/model.0/conv/Conv, /m/01g317, 0.1 / 0.2, runs/exp/best.pt and copy{tmp_path.as_posix()}/x"
    assert hide(unchanged) == unchanged


def test_labels_of_crowded_boxes_keep_apart():
    image = Rectangle(0, 0, 100, 60)
    boxes = [Rectangle(x, y, x + 30, y + 30) for x in (-5, 0, 80) for y in (-5, 2, 45)]
    places = [place for place in place_labels(boxes, [40] * 9, 8, image) if place]
    assert len(places) >= 7
    assert not any(a.overlaps(b) for a, b in combinations(places, 2))
    assert all(each.left >= 0 and each.top >= 0 and each.right <= 100 and each.bottom <= 60 for each in places)
    assert place_labels([Rectangle(10, 20, 50, 50)], [30], 8, image) == [Rectangle(10, 12, 40, 20)]


def test_a_page_says_what_made_it_and_what_it_compared(small, saved, convert, tmp_path):
    convert(small, act="relu", allow_lossy=True, classes=["dog", "cat"], report=tmp_path / "a.html")
    text = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert " --classes dog,cat --act relu --allow-lossy --report " in text.replace("&#34;", "")  # cmd's quotes
    assert "does not mean that it equals" in text
    fork = tiny.model()
    tiny.make_foreign(fork.model[5], "Attention")
    _, report = convert(saved(fork), classes="dog,cat", report=tmp_path / "b.html")
    assert "alone, from random features" in (tmp_path / "b.html").read_text(encoding="utf-8")
    assert "alone, from random features" in report.to_text(verbose=True)


def test_a_failed_conversion_still_gets_its_page(small, converted, opened, tmp_path, monkeypatch):
    plant_in_stem(monkeypatch, swap_phases)
    with pytest.raises(ParityError):
        converted(small, report=tmp_path / "report.html")
    page = opened(tmp_path / "report.html")
    assert "layer 0 (Focus)" in page.locator("header.fail").inner_text()
    assert page.locator(".chart .over").first.is_visible()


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
