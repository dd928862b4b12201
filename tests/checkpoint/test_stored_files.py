"""Files that a released version wrote, and that name our classes, still open and compute the same.

`stored/` holds a small seeded model as each version wrote it, and its outputs then. Add to it; never regenerate it.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from ultralytics import YOLO

from tests import material

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("path", sorted(STORED.glob("*.pt")), ids=lambda path: path.stem)
def test_it_opens_here_and_in_ultralytics(path, converted):
    recorded = np.load(path.with_suffix(".npz"))
    images = torch.from_numpy(recorded["input"]) / 255
    output = YOLO(path).model(images)[0]
    for found in (material.our_outputs(path, images)[0], output[0] if isinstance(output, tuple) else output):
        assert np.allclose(torch.as_tensor(found).detach(), recorded["output"], rtol=1e-4, atol=1e-4)
    converted(path, target="v7.0")
    assert converted.report.parity.whole_model
