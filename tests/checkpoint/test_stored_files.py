"""Files that a released version wrote, and that name our classes, still open and compute the same.

`stored/` holds small seeded models as each version wrote them, their outputs then, and its reports.
"""

import json

import numpy as np
import pytest
import torch
from ultralytics import YOLO

import yolosurgery
from tests import material
from tests.store import STORED, documents


@pytest.mark.parametrize("path", sorted(STORED.glob("*.pt")), ids=lambda path: path.stem)
def test_it_opens_here_and_in_ultralytics(path, convert):
    recorded = np.load(path.with_suffix(".npz"))
    images = torch.from_numpy(recorded["input"]) / 255
    here = material.our_outputs(path, images)[0]
    in_ultralytics = YOLO(path).model(images)[0]
    if isinstance(in_ultralytics, tuple):
        in_ultralytics = in_ultralytics[0]
    for found in (here, in_ultralytics):
        assert np.allclose(torch.as_tensor(found).detach(), recorded["output"], rtol=1e-4, atol=1e-4)
    _, report = convert(path, target="v7.0")
    assert report.parity.whole_model


@pytest.mark.parametrize("path", sorted(STORED.glob("*_history/*")), ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_history_still_describes_its_file(path):
    steps = yolosurgery.inspect(path).history
    commands = ["convert"] if path.suffix == ".pt" else ["convert", "export"]
    assert [(step.command, step.verdict) for step in steps] == [(command, "PASS") for command in commands]
    assert steps[0].options == {"stem": "conv7", "target": "v7.0"}
    assert yolosurgery.verify(path.with_suffix(".pt"), path, imgsz=64).passed


def keys_and_types(value, path=""):
    """Return the schema of a JSON value, as a set of (path, type). Integers count as floats, and nulls are left out."""
    has_free_keys = path.endswith(("operators", "metadata"))
    if isinstance(value, dict) and not has_free_keys:
        return {found for key, item in value.items() for found in keys_and_types(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {(path, list), *(found for item in value for found in keys_and_types(item, f"{path}[]"))}
    if value is None:
        return set()
    return {(path, float if type(value) is int else type(value))}


def format_versions(reports):
    return {report["format_version"] for report in reports.values()}


def test_the_reports_have_all_that_stored_ones_had(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    current = documents()
    paths = sorted(STORED.glob("*_reports.json"))
    assert len(paths) > 1
    for path in paths:
        stored = json.loads(path.read_text())
        assert keys_and_types(stored) - keys_and_types(current) == set(), path.name
        assert format_versions(stored) == format_versions(current)
        assert stored["sidecar"]["anchors"] == current["sidecar"]["anchors"]
