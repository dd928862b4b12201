"""What a report says in the terminal, and how it fits there."""

from rich.console import Console
from rich.text import Text

import yolosurgery
from yolosurgery.report.terminal import as_text


def test_a_narrow_terminal_gets_the_same_words_on_shorter_lines(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = yolosurgery.verify(small, small, imgsz=64)
    shown = Text.from_ansi(as_text(report, like=Console(width=50, force_terminal=True))).plain
    assert shown.split() == report.to_text().split()
    assert max(len(line) for line in shown.splitlines() if small.name not in line) <= 50


def test_a_pass_with_no_detections_is_explained(shared):
    crops, coco = (yolosurgery.verify(path, path, imgsz=160) for path in map(shared, ("crops_n", "v61_coco_yolov5n")))
    assert crops.detections.counts.matched == 0 < coco.detections.counts.matched
    assert "Neither model finds an object" in crops.to_text()
    assert "Neither model finds an object" not in coco.to_text()
