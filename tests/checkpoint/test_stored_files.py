"""Files that a released version wrote, and that name our classes, still open and compute the same.

`stored/` holds small seeded models as each version wrote them, their outputs then, and its reports.
"""

import json

import numpy as np
import pytest
import torch
from ultralytics import YOLO

from tests import material
from tests.store import STORED, documents


@pytest.mark.parametrize("path", sorted(STORED.glob("*.pt")), ids=lambda path: path.stem)
def test_it_opens_here_and_in_ultralytics(path, converted):
    recorded = np.load(path.with_suffix(".npz"))
    images = torch.from_numpy(recorded["input"]) / 255
    output = YOLO(path).model(images)[0]
    for found in (material.our_outputs(path, images)[0], output[0] if isinstance(output, tuple) else output):
        assert np.allclose(torch.as_tensor(found).detach(), recorded["output"], rtol=1e-4, atol=1e-4)
    converted(path, target="v7.0")
    assert converted.report.parity.whole_model


def keys_and_types(value, path=""):
    if isinstance(value, dict) and not path.endswith(("operators", "metadata")):
        return {found for key, item in value.items() for found in keys_and_types(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {(path, list), *(found for item in value for found in keys_and_types(item, f"{path}[]"))}
    return set() if value is None else {(path, float if type(value) is int else type(value))}


def test_todays_reports_have_all_that_stored_ones_had(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    today, versions = documents(), sorted(STORED.glob("*_reports.json"))
    assert len(versions) > 1
    for path in versions:
        stored = json.loads(path.read_text())
        assert keys_and_types(stored) - keys_and_types(today) == set(), path.name
        assert {report["format_version"] for report in stored.values()} == {
            report["format_version"] for report in today.values()
        }
        assert stored["sidecar"]["anchors"] == today["sidecar"]["anchors"]
